"""Words the remedies of findings for the command, the algorithm and the settings of one run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Remedy(NamedTuple):
    setting_name: str
    text: str
    """Names a setting as `--set`, settings.yaml and Python keywords do."""
    mlagents_text: str
    """Names the key of an ML-Agents file, within its behavior."""


REMEDIES = {
    "train_longer": Remedy("steps", "raise steps", "raise max_steps"),
    "search_longer": Remedy("steps", "raise budget (and steps, if it is set)", ""),
    "lower_learning_rate": Remedy("learning_rate", "lower learning_rate", "lower hyperparameters.learning_rate"),
    "raise_entropy": Remedy("entropy", "raise entropy", "raise hyperparameters.beta"),
    "lower_entropy": Remedy("entropy", "lower entropy", "lower hyperparameters.beta"),
    "add_curiosity": Remedy("curiosity", "set curiosity to true", "add reward_signals.curiosity"),
    "add_demonstrations": Remedy(
        "cloning", "set cloning.recording to a .demo file", "set behavioral_cloning.demo_path to a .demo file"
    ),
    "add_memory": Remedy("memory", "set memory to 64 in a new run", "add network_settings.memory in a new run"),
    "use_sac": Remedy("algo", "set algo to sac in a new run", "add --algo sac, in a new run"),
    "use_poca": Remedy("algo", "set algo to poca in a new run", "set trainer_type to poca in a new run"),
    "add_workers": Remedy("workers", "raise workers", ""),
    "add_players": Remedy(
        "game", "train a build with a higher game.num_envs in a new run", "train a build with a higher --num-envs"
    ),
}


@dataclass(frozen=True)
class Advisor:
    settings: Mapping[str, object]
    """The run's resolved settings."""
    uses_mlagents_names: bool
    excluded_remedies: frozenset[str] = frozenset()

    def suggest_remedies(self, *names: str, condition: str = "") -> str:
        """Return a sentence with those of the named remedies that apply, or "" if none does."""
        remedies = [REMEDIES[name] for name in names if self._is_applicable(name)]
        texts = [remedy.mlagents_text if self.uses_mlagents_names else remedy.text for remedy in remedies]
        sentence = f"{condition} {', or '.join(texts)}.".lstrip()
        return sentence[0].upper() + sentence[1:] if texts else ""

    def _is_applicable(self, name: str) -> bool:
        setting_name = REMEDIES[name].setting_name
        is_applied = setting_name in ("curiosity", "cloning", "memory") and self.settings.get(setting_name)
        is_at_minimum = name == "lower_entropy" and not self.settings.get(setting_name)
        return setting_name in self.settings and not (is_applied or is_at_minimum or name in self.excluded_remedies)
