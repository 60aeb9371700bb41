"""What training, evaluation and playback need from any kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from greenroom.brains.base import Brain
from greenroom.core.errors import GreenroomError
from greenroom.core.spaces import Spaces
from greenroom.core.spec import KeyBindings
from greenroom.core.types import JsonObject, PyTree
from greenroom.environments.base import Environment

if TYPE_CHECKING:
    from greenroom.core.curriculum import LessonSequence
    from greenroom.core.transition import Experience
    from greenroom.environments.jax.base import JaxEnvironment

DEFAULT_EPISODE_LIMIT = 10_000
"""Steps after which an evaluation episode is truncated if the environment states no time limit."""

type EvaluationSource = Literal["episodes", "training_returns", "demonstrations"]


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """Everything that other packages may know about a kind of target."""

    description: str
    """The kind's name in messages and in `inspect`, such as "Gymnasium environment"."""
    evaluation_source: EvaluationSource = "episodes"
    time_limit: int | None = None
    fixed_agent_count: int | None = None
    is_shared: bool = False
    """Every `create_environment` returns the same running game, so an evaluation interrupts training's episodes."""
    has_own_window: bool = False
    supports_remote_workers: bool = False
    has_success: bool | None = None
    """None if that is unknown until an episode ends."""
    max_evaluation_agents: int = 16
    rendered_agent_count: int = 1
    key_bindings: KeyBindings = field(default_factory=dict)


class Target(ABC):
    """A configured source of experience: an `EnvironmentFactory` or a `DatasetTarget`."""

    name: str
    arguments: JsonObject
    """The arguments that define the task, which models record."""
    parameters: JsonObject
    """All known arguments, defaults included."""
    spaces: Spaces
    capabilities: Capabilities
    behavior_names: tuple[str, ...] = ()
    """Empty unless there are several behaviors, which train together."""
    team_count: int | None = 1
    """None if that is unknown until the game is played."""
    random_step_error: Exception | None = None
    """What `step` raised for a random action. A heuristic, a model or a player may never take that action."""

    def check_random_play(self) -> None:
        """Raise the environment's own exception if it cannot take random actions, as training does."""
        if self.random_step_error:
            raise self.random_step_error

    def select_behavior(self, behavior_name: str) -> Self:
        """Return this target as one of `behavior_names` sees it. Both share `behavior_brains` and any running game."""
        return self

    def check_run_settings(self, user_settings: Mapping[str, object]) -> None:  # noqa: B027
        """Raise if the user set a run setting that this target would ignore, such as `game_timeout`."""

    def check_curriculum(self, lessons: "Mapping[str, LessonSequence]", step_budget: int) -> None:
        if lessons:
            raise GreenroomError(
                f"vary.{next(iter(lessons))} is not supported: only the parameters of a scene or a Unity game can vary "
                "during training. A Gymnasium environment can sample its own in reset()."
            )

    def choose_worker_count(self, requested_count: int | None, agent_count: int, step_count: int) -> int:
        """Return the number of worker processes that should help to take `step_count` steps."""
        if requested_count:
            raise GreenroomError(
                f"{self.name} does not use workers, which step Gymnasium environments. Remove that setting. "
                "For more copies of a Unity build, set game.num_envs."
            )
        return 0

    def assign_teams(self) -> None:  # noqa: B027
        """Divide the agents into teams, for self-play or an opponent, if the game does not."""

    def is_zero_sum(self) -> bool:
        """Return whether random play shows that the agents' returns have a constant sum, so their mean is no score."""
        return False

    def monitor_zero_sum(self) -> None:  # noqa: B027
        """Make training environments raise `ZeroSumChange` once their games contradict `is_zero_sum`."""

    def check_rendering(self) -> bool:
        """Render one frame if that is cheap, so that an error shows before training. Return whether there was one."""
        return False

    def close(self) -> None:  # noqa: B027
        pass


class EnvironmentFactory(Target):
    """A target that can be played."""

    heuristic: Callable[[PyTree], PyTree] | None = None
    opponent: Brain | None = None
    """Plays the other teams in evaluations and videos. By default the heuristic does, or else a random brain."""
    behavior_brains: dict[str, Brain]
    """If there are several behaviors: who plays each in the others' evaluations and videos. By default, random."""

    @abstractmethod
    def create_environment(self, agent_count: int, worker_count: int = 0, is_rendered: bool = False) -> Environment:
        """Return an environment with one behavior, `DEFAULT_BEHAVIOR`. Other brains play any other agents."""

    def create_training_environment(self, agent_count: int, worker_count: int = 0) -> Environment:
        """Return an environment with every team, and with `behavior_names` if there are several."""
        return self.create_environment(agent_count, worker_count)

    def create_evaluation_environment(self, episode_count: int, worker_count: int = 0) -> Environment:
        return self.create_environment(min(episode_count, self.capabilities.max_evaluation_agents), worker_count)

    def create_jax_environment(self) -> "JaxEnvironment[PyTree] | None":
        """Return the environment as pure functions, if it has that form."""
        return None

    def get_episode_limit(self, requested_limit: int | None) -> int:
        return requested_limit or self.capabilities.time_limit or DEFAULT_EPISODE_LIMIT

    def describe(self) -> JsonObject:
        """Return the keys that `inspect` adds for this kind."""
        return {}


class DatasetTarget(Target):
    """A target of recorded transitions, `[rows, ...]`, with no game."""

    training_data: "Experience"
    held_out_data: "Experience"


def require_environment(target: Target) -> EnvironmentFactory:
    if not isinstance(target, EnvironmentFactory):
        raise GreenroomError(f"{target.name} is a recording, and cannot be played. Name its game with --on.")
    return target


def assign_evaluated_slots(teams: Sequence[int], agent_count: int) -> np.ndarray:
    """Return `[games, players]`, true for at least `agent_count` evaluated players. Each game takes the next team."""
    is_in_team = np.equal.outer(sorted(set(teams)), teams)
    games = np.resize(is_in_team, (agent_count, len(teams)))
    return games[: np.searchsorted(games.sum(axis=1).cumsum(), agent_count) + 1]
