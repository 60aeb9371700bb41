"""The interface that every algorithm implements, and the settings that algorithms share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, ClassVar, Literal, Protocol, Self

import numpy as np
from pydantic import Field

from greenroom.algorithms.reward_signals.settings import CloningSettings, CuriositySettings, GAILSettings, RNDSettings
from greenroom.core.errors import GreenroomError
from greenroom.core.fields import Count, Fraction, Positive
from greenroom.core.spec import Spec
from greenroom.core.transition import Experience
from greenroom.core.types import Array
from greenroom.networks.policy import Policy, PolicyParams
from greenroom.networks.settings import NetworkSettings

Schedule = Literal["constant", "linear", "cosine"]
SequenceLength = Annotated[Count, Field(le=4096)]
type UpdateMetrics = dict[str, Array]
type Scalar = float | Array


class AlgorithmSettings(NetworkSettings):
    """The base class of every algorithm's settings."""

    default_run_settings: ClassVar[Mapping[str, object]] = {}
    """Overrides of the run settings' defaults, such as `steps`."""

    def resolve(self, agent_count: int) -> Self:
        """Fill in the defaults that depend on the number of agents."""
        return self

    def get_rollout_length(self) -> int:
        """Return the steps per agent in one update. The settings must be resolved."""
        return 1

    def get_minibatch_size(self) -> int | None:
        """Return the rows in one gradient step, or None if each step uses the whole rollout."""
        return None

    def get_epoch_count(self) -> int:
        return 1

    def get_demonstration_path(self) -> str | None:
        """Return the path of the demonstrations that an offline algorithm trains on."""
        return None

    def check_unused(self, user_set_names: Collection[str]) -> None:
        """Raise if the user set a value that would have no effect."""

    def _reject_if_changed(self, name: str, user_set_names: Collection[str], reason: str, remedy: str) -> None:
        # A saved settings.yaml lists every default and is a valid --config file, so a default is always accepted.
        if name in user_set_names and (value := dict(self)[name]) != type(self).model_fields[name].default:
            raise GreenroomError(f"{name} = {value} has no effect {reason}. {remedy}, or remove {name}.")


class RLSettings(AlgorithmSettings):
    """The settings of every algorithm that learns from rewards."""

    discount: Fraction = 0.99
    """Discount factor (`gamma` in Stable-Baselines3 and ML-Agents)."""
    schedule: Schedule = "linear"
    """Learning rate decay to 0: `linear`, `cosine`, or `constant` for none (`anneal_lr` in CleanRL,
    `learning_rate_schedule` in ML-Agents)."""
    gradient_limit: Positive | None = 0.5
    """Gradient clipping: maximum norm for each network, or `null` for none (`max_grad_norm` in Stable-Baselines3)."""
    curiosity: CuriositySettings | None = None
    """Intrinsic curiosity module (ICM): rewards a forward model's error (`reward_signals.curiosity` in ML-Agents)."""
    rnd: RNDSettings | None = None
    """Random network distillation: rewards novel observations (`reward_signals.rnd` in ML-Agents)."""
    gail: GAILSettings | None = None
    """Generative adversarial imitation learning from demonstrations (`reward_signals.gail` in ML-Agents)."""
    cloning: CloningSettings | None = None
    """Behavioral cloning steps on demonstrations after each update (`behavioral_cloning` in ML-Agents)."""


class OnPolicySettings(RLSettings):
    normalize_returns: bool = True
    """Normalize the critic's targets by their running mean and standard deviation (PopArt), for any reward scale
    (like `norm_reward` in Stable-Baselines3)."""


class TrainState(Protocol):
    """Everything that an algorithm learns: a NamedTuple of array trees, whose field names are checkpoint keys."""

    @property
    def policy(self) -> PolicyParams: ...

    def _replace(self, *, policy: PolicyParams) -> Self: ...


class SplitUpdate[State](Protocol):
    """An update whose advantages are computed. `update_actor` and `update_critic` may run in parallel threads."""

    is_policy_final: bool
    """Whether the result of `update_actor` may be used for collection before `finish` is called."""

    def update_actor(self) -> PolicyParams: ...

    def update_critic(self) -> None: ...

    def finish(self) -> tuple[State, UpdateMetrics]:
        """Return what `Algorithm.update` would. Both `update_actor` and `update_critic` must have returned."""


class Algorithm[State: TrainState, Inputs](ABC):
    """The networks and the update rule. Learned values are in `State`, so one instance can serve many seeds."""

    settings_class: ClassVar[type[AlgorithmSettings]]
    is_online: ClassVar[bool] = False
    """It updates after every step. `update` must then be traceable, because it is compiled into a scene's rollout."""
    is_offline: ClassVar[bool] = False
    """It trains on demonstrations, without an environment."""
    uses_groups: ClassVar[bool] = False
    """Its experience must include each agent's teammates."""
    is_entropy_averaged: bool = False
    """The `entropy` metric is the mean over the continuous actions, not their sum."""
    is_entropy_tuned: ClassVar[bool] = False
    """The entropy coefficient adapts to a target entropy."""
    updates_in_background: bool = False
    """An update runs while the previous policy collects the next rollout."""

    policy: Policy
    """Set by the subclass's constructor."""
    rollout_length: int
    agent_count: int
    """`update` takes experience with shape `[rollout_length, agent_count, ...]`."""

    def __init__(self, spec: Spec, settings: AlgorithmSettings, agent_count: int) -> None:
        self.rollout_length = settings.resolve(agent_count).get_rollout_length()
        self.agent_count = agent_count

    @classmethod
    def estimate_memory_bytes(cls, spec: Spec, settings: AlgorithmSettings, agent_count: int) -> int:
        """Estimate the peak memory of one update from resolved settings, without building a network."""
        vector_size = sum(sensor.size for sensor in spec.sensors if sensor.kind == "vector")
        output_size = len(spec.continuous) + spec.choices
        step_count = agent_count * settings.get_rollout_length()
        # A transition holds two observations, and assembling the rollout copies it.
        transition_bytes = 5 * spec.observation_bytes + 12 * (settings.memory or 0) + 8 * output_size + 64
        index_bytes = 12 * settings.get_epoch_count()
        activation_bytes = 16 * (max(vector_size, 1) + sum(settings.hidden) + output_size)
        minibatch_size = settings.get_minibatch_size() or step_count
        return step_count * (transition_bytes + index_bytes) + minibatch_size * activation_bytes

    @abstractmethod
    def init_state(self, rng: np.random.Generator) -> State: ...

    @abstractmethod
    def make_update_inputs(self, progress: float, rng: np.random.Generator) -> Inputs:
        """Return one update's hyperparameters and randomness, as arrays so that new values cause no recompilation.

        `progress` is the completed fraction of the run.
        """

    @abstractmethod
    def update(self, state: State, experience: Experience, inputs: Inputs) -> tuple[State, UpdateMetrics]:
        """Train on one rollout. Repeating a call with the same arguments gives the same result."""

    def create_split_update(self, state: State, experience: Experience, inputs: Inputs) -> SplitUpdate[State] | None:
        """Start an update whose actor and critic train independently. On None, the caller uses `update`."""
        return None

    def get_trajectory_lengths(self) -> tuple[int, int] | None:
        """Return the sequence length and the horizon, if `update` trains on sequences that begin at episode starts."""
        return None

    def replace_policy_params(self, state: State, params: PolicyParams) -> State:
        return state._replace(policy=params)

    def get_checkpoint_state(self, state: State) -> State:
        """Return `state` without the parts that a checkpoint omits."""
        return state

    def prepare_compilation(
        self, state: State, blank_experience: Experience, inputs: Inputs
    ) -> list[Callable[[], object]]:
        """Compile what `update` runs, or return jobs that do. The caller runs the jobs in parallel."""
        self.update(state, blank_experience, inputs)
        return []


def evaluate_schedule(schedule: Schedule, progress: float, initial: float = 1, final: float = 0) -> float:
    """Return a scheduled value at `progress`, the completed fraction of the run."""
    remaining = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
    return final + (initial - final) * remaining


def pack_hyperparameters(hyperparameters: tuple[Scalar, ...]) -> np.ndarray:
    """Pack a NamedTuple into one vector, which costs one transfer per call. `Names(*vector)` restores the names."""
    return np.array(hyperparameters, np.float32)
