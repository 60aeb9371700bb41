"""The settings of PPO and POCA."""

from collections.abc import Collection
from typing import Annotated, Self

from pydantic import Field

from greenroom.algorithms.base import OnPolicySettings, Schedule, SequenceLength
from greenroom.algorithms.batching import round_up_to_windows
from greenroom.core.errors import GreenroomError
from greenroom.core.fields import Count, Fraction, NonNegative, Positive

STEPS_PER_UPDATE = 2048
MIN_ROLLOUT_LENGTH = 16


class PPOSettings(OnPolicySettings):
    rollout: Count | None = None
    """Steps per agent per update (`n_steps` in Stable-Baselines3, `num_steps` in CleanRL, `buffer_size` / agents in
    ML-Agents). By default 2048 / `agents`, and at least 16."""
    minibatch: Count = 256
    """Minibatch size (`batch_size` in Stable-Baselines3 and ML-Agents, `minibatch_size`, or the rollout's size /
    `num_minibatches`, in CleanRL). Each epoch drops a random remainder."""
    epochs: Annotated[Count, Field(le=1000)] = 10
    """Epochs over each rollout (`n_epochs` in Stable-Baselines3, `update_epochs` in CleanRL, `num_epoch` in
    ML-Agents)."""
    sequence: SequenceLength = 32
    """With `memory`, the LSTM's unroll length (`sequence_length` in ML-Agents). Rounds `rollout` up to a multiple."""
    align_sequences: bool = True
    """Count `sequence` and `horizon` from each episode's start, as ML-Agents does, instead of from the rollout's."""
    shared_critic: bool = False
    """The critic is a value head on the actor's network, which halves the computation with images."""
    learning_rate: Positive = 1e-3
    """Initial learning rate of Adam."""
    gae_lambda: Fraction = 0.95
    """GAE lambda: 0 is one-step TD, 1 is Monte Carlo (`gae_lambda` in Stable-Baselines3, `lambd` in ML-Agents)."""
    recompute_advantages: bool = False
    """The actor waits for the critic's first epoch, and trains on the advantages of the improved critic."""
    horizon: Count | None = None
    """Steps after which GAE bootstraps from the critic (`time_horizon` in ML-Agents). By default `rollout`."""
    clip: Positive = 0.2
    """Clip range of the probability ratio (`clip_range` in Stable-Baselines3, `clip_coef` in CleanRL, `epsilon` in
    ML-Agents)."""
    clip_schedule: Schedule = "constant"
    """Schedule from `clip` to `final_clip` (`epsilon_schedule` in ML-Agents)."""
    final_clip: NonNegative = 0
    """Clip range at the end of the run. Requires a `clip_schedule` other than `constant`."""
    entropy: NonNegative = 0.005
    """Entropy coefficient in the policy loss (`ent_coef` in Stable-Baselines3, `beta` in ML-Agents)."""
    entropy_schedule: Schedule = "constant"
    """Schedule from `entropy` to `final_entropy` (`beta_schedule` in ML-Agents)."""
    final_entropy: NonNegative = 0
    """Entropy coefficient at the end of the run. Requires an `entropy_schedule` other than `constant`."""
    per_action: bool = False
    """Clip each action's probability ratio separately and average the continuous entropies, as ML-Agents does."""

    def resolve(self, agent_count: int) -> Self:
        rollout_length = self.rollout or max(-(-STEPS_PER_UPDATE // agent_count), MIN_ROLLOUT_LENGTH)
        if self.memory:
            rollout_length = round_up_to_windows(rollout_length, self.sequence)
        step_count = rollout_length * agent_count
        if self.minibatch > step_count and "minibatch" in self.model_fields_set:
            raise GreenroomError(
                f"minibatch = {self.minibatch} is more than the {step_count} steps of one update "
                f"({agent_count} agents x rollout {rollout_length}). Lower minibatch, or raise rollout."
            )
        resolved = {
            "rollout": rollout_length,
            "minibatch": min(self.minibatch, step_count),
            "recompute_advantages": self.recompute_advantages and not self.shared_critic,
        }
        return self.model_copy(update=resolved)

    def get_rollout_length(self) -> int:
        return self.rollout or 1

    def get_minibatch_size(self) -> int:
        return self.minibatch

    def get_epoch_count(self) -> int:
        return self.epochs

    def check_unused(self, user_set_names: Collection[str]) -> None:
        if not self.memory:
            self._reject_if_changed("sequence", user_set_names, "without memory", "Set memory")
            if not self.horizon:
                self._reject_if_changed("align_sequences", user_set_names, "without memory or horizon", "Set one")
        if self.shared_critic:
            self._reject_if_changed("recompute_advantages", user_set_names, "with shared_critic", "Unset shared_critic")
        for name, schedule in (("clip", self.clip_schedule), ("entropy", self.entropy_schedule)):
            if schedule == "constant":
                reason, remedy = f"with {name}_schedule = constant", f"Set {name}_schedule to linear or cosine"
                self._reject_if_changed(f"final_{name}", user_set_names, reason, remedy)
