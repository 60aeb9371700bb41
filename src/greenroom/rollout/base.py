"""The interface between collectors and the training loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from greenroom.algorithms.base import Algorithm, TrainState, UpdateMetrics
from greenroom.core.samplers import Sampler
from greenroom.core.transition import Episodes, Experience
from greenroom.core.types import PyTree
from greenroom.networks.policy import PolicyParams
from greenroom.rollout.reward_shaping import RewardShaping
from greenroom.rollout.self_play import OpponentPool
from greenroom.utils.seeding import RandomStream, create_generator

MAX_ONLINE_STEPS = 500
"""An algorithm that updates after every step reports after at most this many steps of each agent."""

type ShouldStop = Callable[[], bool]
type SomeAlgorithm = Algorithm[Any, Any]


@dataclass
class Learner:
    """One behavior's algorithm, training state and counters."""

    algorithm: SomeAlgorithm
    state: TrainState
    seed: int
    step_budget: int
    episode_budget: int | None = None
    reward_shaping: RewardShaping = field(default_factory=RewardShaping)
    opponent_pool: OpponentPool | None = None

    is_learning: bool = True
    """False during inference, and once this behavior has finished while others still train."""
    is_greedy: bool = False
    is_threaded: bool = False
    """The agents keep acting with the previous policy during an update."""
    overlaps_critic_update: bool = False
    """The agents act with the new policy while the critic is still being updated."""
    report_interval: int | None = None
    """Steps after which a rollout is reported even if no update is due. Steps then count as they are taken."""

    pending_policy_params: PolicyParams | None = None
    """The result of an update that has not yet been stored in `state`."""
    step_count: int = 0
    episode_count: int = 0
    update_count: int = 0
    environment_seconds: float = 0
    update_seconds: float = 0
    """Both are measured in this process only."""

    @property
    def policy_params(self) -> PolicyParams:
        return self.pending_policy_params or self.state.policy

    @property
    def progress(self) -> float:
        return min(1, max(self.step_count / self.step_budget, self.episode_count / (self.episode_budget or math.inf)))

    def make_update_inputs(self, progress: float | None = None) -> PyTree:
        rng = create_generator(RandomStream.UPDATES, self.seed, self.update_count)
        return self.algorithm.make_update_inputs(self.progress if progress is None else progress, rng)

    def get_online_limits(self) -> tuple[int, int]:
        """Return the steps per agent and the episodes after which an online algorithm reports, whichever is first."""
        agent_count = self.algorithm.agent_count
        remaining_steps = max(math.ceil((self.step_budget - self.step_count) / agent_count), 1)
        step_limit = min(MAX_ONLINE_STEPS, max(self.step_budget // (20 * agent_count), 1), remaining_steps)
        return step_limit, min(agent_count, max((self.episode_budget or 2**31) - self.episode_count, 1))


class Rollout(NamedTuple):
    """What one behavior's agents experienced since their previous rollout."""

    step_count: int
    episodes: Episodes
    experience: Experience | None
    """The batch for one update, or None if this only reports episodes."""
    group_returns: np.ndarray | None = None
    """The group reward of each episode, if the agents are in groups."""
    metrics: UpdateMetrics | None = None
    updated_state: TrainState | None = None
    """Set if the updates were compiled into the rollout, as for an online algorithm on a JAX environment."""
    prefetch_next: Callable[[PolicyParams], None] | None = None
    """Collects the next rollout with the updated policy, so that it can overlap with the critic's update."""


class WarmUp(NamedTuple):
    blank_experience: dict[str, Experience]
    """By behavior: a batch of the shape that updates will receive."""
    compile_jobs: tuple[Callable[[], object], ...] = ()


class Collector(ABC):
    """Produces rollouts. The defaults suit a collector that has no state."""

    can_overlap_updates: ClassVar[bool] = False
    """Its steps take time, and its episodes restart on a resume, so an update in flight costs no exactness."""

    @abstractmethod
    def collect_rollouts(self, learners: Mapping[str, Learner], should_stop: ShouldStop) -> dict[str, Rollout]:
        """Step until at least one behavior has a rollout, or until `should_stop()`."""

    @abstractmethod
    def prepare_warm_up(self, learners: Mapping[str, Learner]) -> WarmUp:
        """Return what is needed to compile before the first rollout. This must not change any result."""

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:  # noqa: B027
        """Set the distributions of the environment parameters for episodes that start from now on."""

    def get_state(self) -> PyTree:
        """Return the arrays that a checkpoint needs to continue the current episodes."""
        return ()

    def set_state(self, state: PyTree) -> None:  # noqa: B027
        pass

    def restart(self, update_count: int) -> None:  # noqa: B027
        """Start new episodes, seeded by `update_count`, if the current ones cannot be continued from `get_state`."""
