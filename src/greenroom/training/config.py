"""The settings of a training run: their declarations, and their resolution from layers."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Self

from pydantic import AfterValidator, Field, ValidationError

from greenroom.algorithms.base import AlgorithmSettings
from greenroom.algorithms.registry import get_algorithm_class, list_algorithm_names
from greenroom.core.curriculum import LessonSequence
from greenroom.core.errors import GreenroomError
from greenroom.core.fields import Count, Device, Integer, Number, Positive, SettingsModel, convert_validation_error
from greenroom.core.spec import Spec
from greenroom.core.types import JsonObject
from greenroom.environments.watchdog import GAME_TIMEOUT
from greenroom.rollout.reward_shaping import Shaping
from greenroom.rollout.self_play import SelfPlaySettings
from greenroom.training.config_layers import OPTIONAL_GROUPS, merge_layers
from greenroom.training.setting_names import NameIndex, explain_name, find_unknown_names, index_settings

MIN_MULTIPLICATIONS_FOR_GPU = 2 * 10**7
"""Multiplications in the forward pass of one minibatch: a few milliseconds of CPU time."""

FIXED_ON_RESUME = (
    "algo", "agents", "seed", "seeds", "game", "vary", "evaluation_episodes", "evaluation_limit",
    "hidden", "activation", "initializer", "action_reach", "normalize_observations", "normalize_returns",
    "image_encoder", "attention", "goal_conditioning", "memory", "read_as", "encoder", "shared_critic", "batch_norm",
    "n_step",
)  # fmt: skip
"""A change to one of these would invalidate the saved weights or the best evaluation score."""


def _validate_algorithm_name(name: str) -> str:
    get_algorithm_class(name)  # Raises for a name that is not registered.
    return name


class RunSettings(SettingsModel):
    algo: Annotated[str, AfterValidator(_validate_algorithm_name)] = "ppo"
    """The algorithm: `ppo`, `actor-critic`, `sac`, `poca`, `clone` or a registered one (`trainer_type` in
    ML-Agents)."""
    steps: Annotated[Count, Field(le=10**13)] = 1_000_000
    """Environment steps to train for, over all agents, rounded up to a whole update. For SAC, by default 200,000
    (`total_timesteps` in Stable-Baselines3 and CleanRL, `n_timesteps` in RL Zoo, `max_steps` in ML-Agents)."""
    episodes: Count | None = None
    """Also stop after this many training episodes. Setting `steps` removes a preset's episode limit."""
    until: Number | None = None
    """Early stopping: stop once an evaluation reaches this mean return and `final_episodes` more episodes confirm it
    (`reward_threshold` in Stable-Baselines3)."""
    agents: Annotated[Count, Field(le=2**16)] = 16
    """Number of environments, or of agents, that step in parallel. A vector environment fixes its own number
    (`n_envs` in Stable-Baselines3, `num_envs` in CleanRL)."""
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    """Random seed of the whole run."""
    seeds: Annotated[Count, Field(le=256)] = 1
    """Number of seeds to train in parallel, counting up from `seed`."""
    game: JsonObject = Field(default_factory=dict)
    """A scene's parameters, or an environment's constructor arguments. Set one as `game.NAME` (`env_kwargs` in
    Stable-Baselines3)."""
    workers: Annotated[Integer, Field(ge=0, le=256)] | None = None
    """Worker processes that step Gymnasium environments besides the main process. By default, chosen by timing the
    environment (like `SubprocVecEnv` in Stable-Baselines3)."""
    game_timeout: Annotated[Positive, Field(le=10**6)] = GAME_TIMEOUT
    """Timeout in seconds for one step of a Gymnasium or PettingZoo environment, also in `eval` and `play`."""
    device: Device = "auto"
    """`cpu`, `gpu` or `gpu:N`. By default a GPU, if there is one, only for images and for large minibatches
    (`cuda` in CleanRL)."""
    reward_on_terminal: Number | None = None
    """In training only: replaces the last reward of an episode that terminates."""
    reward_on_limit: Number | None = None
    """In training only: replaces the last reward of an episode that is truncated at its time limit."""
    reward_scale: Number = 1
    """In training only: multiplies the environment's rewards. Its magnitude matters only without `normalize_returns`
    (the extrinsic `strength` in ML-Agents)."""
    shaping: tuple[Shaping, ...] = ()
    """Reward shaping, in training only: rewards for moving elements of an observation closer to a goal."""
    vary: dict[str, LessonSequence] = Field(default_factory=dict)
    """Domain randomization and curriculum, in training only: environment parameters that are held at another value,
    sampled, or moved through lessons (`environment_parameters` in ML-Agents)."""
    self_play: SelfPlaySettings | None = None
    """Self-play in a game with teams: one team learns at a time, against policy snapshots. By default on for a
    zero-sum PettingZoo game."""
    evaluations: Annotated[Count, Field(le=10_000)] | None = None
    """Number of evaluations over the run, more frequent early on. By default 20, or fewer if they would cost half of
    its steps (the budget / `eval_freq` in Stable-Baselines3)."""
    evaluate_every_episodes: Count | None = None
    """Evaluation interval in training episodes. Overrides `evaluations`."""
    evaluation_episodes: Annotated[Count, Field(le=10**6)] = 16
    """Episodes in each evaluation, which selects the best policy. A Unity game has no evaluations (`n_eval_episodes`
    in Stable-Baselines3)."""
    final_episodes: Annotated[Count, Field(le=10**6)] = 100
    """Episodes in the final evaluation, which gives the reported score."""
    evaluation_limit: Count | None = None
    """Steps after which an evaluation episode is truncated. By default the environment's time limit, or 10,000 if it
    states none."""


@dataclass(frozen=True)
class TrainingConfig:
    run: RunSettings
    algorithm: AlgorithmSettings
    user_set_names: frozenset[str]
    """The settings that come from the user, not from a default or a preset."""

    @property
    def steps_per_update(self) -> int:
        return self.run.agents * self.algorithm.get_rollout_length()

    def benefits_from_gpu(self, spec: Spec) -> bool:
        """A GPU takes about 300 microseconds to launch a gradient step's kernels, however small they are."""
        layer_widths = [sum(sensor.size for sensor in spec.sensors), *self.algorithm.hidden]
        weight_count = sum(inputs * outputs for inputs, outputs in pairwise(layer_widths))
        multiplication_count = (self.algorithm.get_minibatch_size() or 1) * weight_count
        has_images = any(sensor.kind == "image" for sensor in spec.sensors)
        return has_images or multiplication_count >= MIN_MULTIPLICATIONS_FOR_GPU

    def to_dict(self) -> JsonObject:
        return self.run.model_dump(mode="json") | self.algorithm.model_dump(mode="json")

    def replace_run_settings(self, **changes: object) -> Self:
        return replace(self, run=self.run.model_copy(update=changes))

    def resolve(self, fixed_agent_count: int | None) -> Self:
        """Return a copy with the settings that depend on the number of agents filled in."""
        if fixed_agent_count and "agents" in self.user_set_names and self.run.agents != fixed_agent_count:
            raise GreenroomError(
                f"agents = {self.run.agents}, but the environment has a fixed number of {fixed_agent_count}. "
                "Remove --agents."
            )
        agent_count = fixed_agent_count or self.run.agents
        return replace(self.replace_run_settings(agents=agent_count), algorithm=self.algorithm.resolve(agent_count))


def get_algorithm_name(values: Mapping[str, object]) -> str:
    return _validate_algorithm_name(str(values.get("algo", RunSettings.model_fields["algo"].default)))


def resolve_config(
    base: Mapping[str, object], requested: Mapping[str, object], is_preset: bool = True
) -> TrainingConfig:
    """Validate three layers: the defaults, then `base` (such as a preset or a saved run), then the user's settings."""
    values = _merge_requested(base, dict(requested), is_preset)
    algorithm_name = get_algorithm_name(values)
    settings_class = get_algorithm_class(algorithm_name).settings_class
    values = {**settings_class.default_run_settings, **values}
    if unknown_names := list(find_unknown_names(values, index_settings(RunSettings, settings_class))):
        raise _create_unknown_setting_error(unknown_names, algorithm_name)
    try:
        values["game"] = json.loads(json.dumps(dict(values.get("game", {}))))
    except (TypeError, ValueError) as error:
        raise GreenroomError(
            f"The arguments in game are saved with the run, so they must be plain data ({error}). "
            "Pass other objects through a function that creates the environment."
        ) from None
    try:
        run = RunSettings(**{name: values.pop(name) for name in RunSettings.model_fields if name in values})
        algorithm = settings_class(**values)
    except ValidationError as error:
        raise convert_validation_error(error) from None
    # A saved settings.yaml lists every setting, used or not, and must work as --config.
    if not settings_class.model_fields.keys() <= requested.keys():
        algorithm.check_unused(frozenset(requested))
    return TrainingConfig(run, algorithm, frozenset(requested))


def check_unused_beside_saved(requested: Mapping[str, object], typed_names: Collection[str]) -> None:
    """Check the flags and keywords that accompany a saved settings.yaml, which `resolve_config` exempts as a whole."""
    if get_algorithm_class(get_algorithm_name(requested)).settings_class.model_fields.keys() <= requested.keys():
        resolve_config({}, requested).algorithm.check_unused(typed_names)


def resolve_resumed_config(saved: Mapping[str, object], requested: Mapping[str, object]) -> TrainingConfig:
    saved_values = resolve_config(saved, {}).to_dict()
    # Another algorithm would reject the saved settings as unknown, which hides the real cause.
    is_same_algorithm = get_algorithm_name(merge_layers(saved, requested)) == saved_values["algo"]
    config = resolve_config(saved if is_same_algorithm else {}, requested, is_preset=False)
    values = config.to_dict()
    if name := find_changed_fixed_setting(saved_values, values):
        raise GreenroomError(
            f"This run cannot be resumed with {name} = {values[name]}: it was trained with "
            f"{name} = {saved_values[name]}. Remove that setting, or start a new run with another --out."
        )
    return config


def find_changed_fixed_setting(
    saved: Mapping[str, object], current: Mapping[str, object], ignored: Collection[str] = ()
) -> str | None:
    """Return the first name in `FIXED_ON_RESUME`, and not in `ignored`, whose value differs."""
    return next(
        (name for name in FIXED_ON_RESUME if name not in ignored and saved.get(name) != current.get(name)), None
    )


def _merge_requested(base: Mapping[str, object], requested: JsonObject, is_preset: bool) -> JsonObject:
    """Merge the layers, and drop the settings of `base` that those in `requested` supersede."""
    values = merge_layers(base, {"episodes": None} if is_preset and "steps" in requested else {}, requested)
    if "evaluations" in requested and "evaluate_every_episodes" not in requested:
        values.pop("evaluate_every_episodes", None)
    # A preset does not vary a parameter that the user has fixed.
    fixed_names = set(requested.get("game") or ()) - set(requested.get("vary") or ()) if is_preset else set()
    values["vary"] = {
        name: lessons
        for name, lessons in values.get("vary", {}).items()
        if lessons is not None and name not in fixed_names
    }
    shaping = values.get("shaping") or ()
    values["shaping"] = [shaping] if isinstance(shaping, Mapping) else shaping
    return values


def index_settings_by_algorithm() -> dict[str, NameIndex]:
    names = list_algorithm_names()
    return {name: index_settings(RunSettings, get_algorithm_class(name).settings_class) for name in names}


def _create_unknown_setting_error(names: list[str], algorithm_name: str) -> GreenroomError:
    indices = index_settings_by_algorithm()
    hints = {name: explain_name(name, algorithm_name, indices) for name in names}
    lines = [f"There is no setting {name!r}.{hint}" for name, hint in hints.items()]
    if name := next((name for name in names if not hints[name]), None):
        prefix = group + "." if (group := name.partition(".")[0]) in OPTIONAL_GROUPS else ""
        settings = [key for key, setting in indices[algorithm_name].items() if key == setting.name]
        siblings = [key for key in settings if key.startswith(prefix) and "." not in key.removeprefix(prefix)]
        lines.append(f"The settings are: {', '.join(siblings)}.")
        lines += [] if prefix else [f"For an argument of the environment, write game.{name}."]
    return GreenroomError("\n".join(lines))
