"""A Unity game, in the Editor or a build, as the target of `train`, `eval`, `play` and `learn`."""

import copy
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, ValidationError

from greenroom.core.errors import GreenroomError, suggest_name
from greenroom.core.fields import Count, Name, Number, Positive, SettingsModel, convert_validation_error
from greenroom.core.samplers import Sampler
from greenroom.core.spaces import Spaces
from greenroom.core.types import FloatOrder
from greenroom.distributed.worker import WorkerFactory
from greenroom.environments.base import Environment
from greenroom.environments.factory import Capabilities, EnvironmentFactory
from greenroom.environments.unity.environment import UnityEnvironment
from greenroom.environments.unity.player import EDITOR_PORT, FIRST_BUILD_PORT, LaunchConfig
from greenroom.environments.unity.side_channels import EngineConfig
from greenroom.environments.unity.wrappers import EmptyTurnWrapper, MultiBehaviorEnvironment, SingleBehaviorEnvironment
from greenroom.environments.watchdog import GAME_TIMEOUT

if TYPE_CHECKING:
    from greenroom.core.curriculum import LessonSequence

REAL_TIME_ENGINE_CONFIG = EngineConfig(width=1280, height=720, time_scale=1, target_frame_rate=60, capture_frame_rate=0)


class UnityArguments(SettingsModel):
    behavior: Name | None = None
    """The behavior to train or play if the game has several. The others act with zeros. By default all are trained."""
    parameters: dict[str, Number] = Field(default_factory=dict)
    """Environment parameters, by name."""
    time_scale: Annotated[Number, Field(ge=1, le=10**6)] = 20
    """Unity's time scale. At 1, the default of `play`, the game runs in real time in a full-sized window."""
    no_graphics: bool = False
    """Start a build without rendering."""
    num_envs: Annotated[Count, Field(le=256)] = 1
    """Number of environments: copies of a build that run in parallel."""
    num_areas: Annotated[Count, Field(le=10**6)] = 1
    """Number of training areas in each copy."""
    port: Annotated[Count, Field(le=65_000)] | None = None
    """The first gRPC port. By default 5004 for the Editor, and 5005 for builds."""
    timeout_wait: Positive = 60
    """Timeout in seconds for the game to connect, and for each step."""
    float_order: FloatOrder = "auto"
    """Axis order of uncompressed images: `hwc`, `chw`, or `auto` to infer it from the game's package version."""
    env_args: tuple[str, ...] = ()
    """Command-line arguments for a build."""


class UnityFactory(EnvironmentFactory):
    """Every environment that it creates is a view of one running game."""

    team_count: int | None = None
    _behavior_name: str | None = None
    """None while the factory stands for all of `behavior_names`."""

    def __init__(
        self,
        name: str,
        program: Path | None,
        arguments: Mapping[str, object],
        seed: int,
        create_worker: WorkerFactory | None = None,
    ) -> None:
        """Start the build `program`, or wait for the Editor if that is None. `close` stops the game."""
        settings = _validate_arguments(arguments, program)
        self.name, self.behavior_brains = name, {}
        # A model records what defines its task, and nothing about how the game was started.
        self.arguments = {key: arguments[key] for key in ("behavior", "parameters") if key in arguments}
        self.parameters = settings.model_dump(mode="json")
        self._timeout_seconds = settings.timeout_wait
        self._is_external = False
        self._behavior_view: SingleBehaviorEnvironment | None = None
        with ExitStack() as resources:
            log_directory = Path(resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            launch_config = _create_launch_config(settings, program, log_directory, seed, create_worker)
            self._environment = environment = resources.enter_context(UnityEnvironment(launch_config))
            environment.set_seeded_parameters(
                {key: (Sampler(value=value), 0) for key, value in settings.parameters.items()}
            )
            environment.reset(0)
            behavior_name = self._choose_behavior(settings.behavior)
            if behavior_name is None:
                self._set_behavior(None, agent_count=None)
            else:
                self._behavior_view = SingleBehaviorEnvironment(environment, behavior_name, self._timeout_seconds)
                self._set_behavior(behavior_name, self._behavior_view.agent_count)
            self._initial_agent_counts = {key: environment.count_agents(key) for key in self.behavior_names}
            self._resources = resources.pop_all()

    @classmethod
    def from_environment(cls, name: str, environment: UnityEnvironment, behavior: str | None = None) -> Self:
        """Describe a game that the caller has started and reset. The caller also steps it and closes it."""
        factory = cls.__new__(cls)
        factory.name, factory.behavior_brains, factory.arguments, factory.parameters = name, {}, {}, {}
        factory._environment, factory._is_external, factory._behavior_view = environment, True, None
        factory._initial_agent_counts = {key: environment.count_agents(key) for key in environment.specs}
        factory._resources = ExitStack()
        if behavior is not None:
            return factory.select_behavior(behavior)
        factory._set_behavior(factory._choose_behavior(None), agent_count=None)
        return factory

    def select_behavior(self, behavior_name: str) -> Self:
        """Accepts any behavior that has appeared so far, and neither steps nor resets the game."""
        specs = self._environment.specs
        if behavior_name not in specs:
            raise GreenroomError(
                f"{self.name} has no behavior '{behavior_name}'.{suggest_name(behavior_name, specs)} "
                f"Expected one of: {', '.join(specs)}."
            )
        selected = copy.copy(self)
        selected._resources = ExitStack()  # Only the factory that started the game stops it.
        selected.arguments = self.arguments | {"behavior": behavior_name}
        if self._is_external:
            selected.behavior_names = ()
        if behavior_name != self._behavior_name:
            selected._behavior_view = None
            selected._set_behavior(behavior_name, self._initial_agent_counts.get(behavior_name) or None)
        return selected

    def create_environment(self, agent_count: int, worker_count: int = 0, is_rendered: bool = False) -> Environment:
        """The game decides the number of agents, and renders to its own window."""
        return EmptyTurnWrapper(self._get_or_create_behavior_view())

    def create_training_environment(self, agent_count: int, worker_count: int = 0) -> Environment:
        if self.behavior_names:
            return MultiBehaviorEnvironment(self._environment, self.behavior_names)
        return self._get_or_create_behavior_view()

    def check_curriculum(self, lessons: "Mapping[str, LessonSequence]", step_budget: int) -> None:
        from greenroom.core.curriculum import check_lessons_can_end

        check_lessons_can_end(lessons, step_budget, float("inf"), has_success=False)

    def check_run_settings(self, user_settings: Mapping[str, object]) -> None:
        if user_settings.get("game_timeout") not in (None, GAME_TIMEOUT):
            raise GreenroomError("game_timeout is for Python games. For a Unity game, set game.timeout_wait.")
        for setting_name in ("evaluations", "evaluate_every_episodes"):
            if user_settings.get(setting_name):
                raise GreenroomError(
                    f"{setting_name} is not supported: a Unity game is not evaluated while it trains. Its score is "
                    "the mean return of the latest final_episodes training episodes. Remove that setting."
                )

    def close(self) -> None:
        self._resources.close()

    def _get_or_create_behavior_view(self) -> SingleBehaviorEnvironment:
        if self._is_external:
            raise GreenroomError(f"{self.name} is being trained, and cannot be opened a second time.")
        if self._behavior_name is None:
            raise GreenroomError(
                f"The game has the behaviors {', '.join(self.behavior_names)}. "
                "Choose one with --set game.behavior=NAME."
            )
        if self._behavior_view is None:
            self._behavior_view = SingleBehaviorEnvironment(
                self._environment, self._behavior_name, self._timeout_seconds
            )
        return self._behavior_view

    def _choose_behavior(self, requested_name: str | None) -> str | None:
        """Return the only behavior to use, or None after setting `behavior_names` if there are several."""
        names = tuple(self._environment.specs)
        if requested_name is not None:
            return requested_name
        if not names:
            raise GreenroomError(
                f"No agent of {self.name} asked for a decision on its first step. To wait for a behavior, name it "
                "with --set game.behavior=NAME."
            )
        if len(names) == 1:
            return names[0]
        self.behavior_names = names
        return None

    def _set_behavior(self, behavior_name: str | None, agent_count: int | None) -> None:
        """Set the attributes that depend on the behavior. With None, they describe the first of `behavior_names`."""
        spec = self._environment.specs[self.behavior_names[0] if behavior_name is None else behavior_name]
        self._behavior_name = behavior_name
        self.parameters = self.parameters | {"behavior": behavior_name}
        self.spaces = Spaces.from_spec(spec)
        self.capabilities = Capabilities(
            description="Unity game",
            evaluation_source="training_returns",
            fixed_agent_count=agent_count,
            is_shared=True,
            has_own_window=True,
            supports_remote_workers=True,
            has_success=False,
            max_evaluation_agents=4096,
        )


def _validate_arguments(arguments: Mapping[str, object], program: Path | None) -> UnityArguments:
    known_names = UnityArguments.model_fields
    for name in arguments:
        if name not in known_names:
            raise GreenroomError(
                f"A Unity game takes no argument '{name}'.{suggest_name(name, known_names)} "
                f"Expected one of: {', '.join(known_names)}."
            )
    try:
        settings = UnityArguments.model_validate(dict(arguments))
    except ValidationError as error:
        raise convert_validation_error(error, "game.") from None
    if program is None and (settings.num_envs > 1 or settings.no_graphics or settings.env_args):
        raise GreenroomError("num_envs, no_graphics and env_args need a build. Pass its path instead of 'unity'.")
    return settings


def _create_launch_config(
    settings: UnityArguments, program: Path | None, log_directory: Path, seed: int, create_worker: WorkerFactory | None
) -> LaunchConfig:
    return LaunchConfig(
        program=program,
        port=settings.port or (FIRST_BUILD_PORT if program else EDITOR_PORT),
        log_directory=log_directory,
        player_count=settings.num_envs,
        area_count=settings.num_areas,
        seed=seed,
        arguments=settings.env_args,
        graphics="none" if settings.no_graphics else "all",
        engine=REAL_TIME_ENGINE_CONFIG if settings.time_scale == 1 else EngineConfig(time_scale=settings.time_scale),
        create_worker=create_worker,
        timeout_seconds=settings.timeout_wait,
        float_order=settings.float_order,
    )
