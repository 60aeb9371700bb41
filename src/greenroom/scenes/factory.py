"""The `EnvironmentFactory` of a scene."""

import dataclasses
import math
from collections.abc import Mapping
from itertools import islice, product

from greenroom.brains.base import HeuristicBrain, RandomBrain
from greenroom.core.curriculum import LessonSequence, check_lessons_can_end
from greenroom.core.errors import GreenroomError
from greenroom.core.spaces import Spaces
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.core.types import JsonObject
from greenroom.environments.base import Environment
from greenroom.environments.factory import Capabilities, EnvironmentFactory, assign_evaluated_slots
from greenroom.environments.opponents import FixedOpponentEnvironment
from greenroom.environments.watchdog import GAME_TIMEOUT
from greenroom.scenes.arena import Arena, ArenaEnvironment, create_scene_environment, get_teams
from greenroom.scenes.base import Scene
from greenroom.scenes.environment import SceneEnvironment
from greenroom.scenes.stepper import Stepper
from greenroom.scenes.validation import check_scene, instantiate_scene

MAX_CHECKED_COMBINATIONS = 64
"""Combinations of the varied parameters' extremes that are checked for conflicts, for each checked lesson."""


class SceneFactory(EnvironmentFactory):
    def __init__(self, name: str, scene: Scene | type[Scene], arguments: Mapping[str, object]) -> None:
        self.name, self.arguments = name, dict(arguments)
        self.scene = (instantiate_scene(scene) if isinstance(scene, type) else scene).with_parameters(arguments)
        check_scene(self.scene)
        self.parameters = self.scene.get_parameters()
        self.spaces = Spaces.from_spec(self.scene.spec)
        self.team_count = len(set(get_teams(self.scene)))
        self.heuristic = self.scene.heuristic if self.scene.overrides_method("heuristic") else None
        self.behavior_brains = {}
        self.capabilities = Capabilities(
            description="scene",
            time_limit=self.scene.limit,
            has_success=self.scene.overrides_method("succeeded"),
            max_evaluation_agents=1024,
            rendered_agent_count=self.scene.agents_shown,
            key_bindings=self.scene.keys,
        )

    def create_environment(self, agent_count: int, worker_count: int = 0, is_rendered: bool = False) -> Environment:
        if not isinstance(self.scene, Arena):
            return SceneEnvironment(self.scene, agent_count, is_rendered)
        is_evaluated = assign_evaluated_slots(self.scene.teams, agent_count)
        opponent = self.opponent or (HeuristicBrain(self.heuristic) if self.heuristic else RandomBrain())
        return FixedOpponentEnvironment(
            ArenaEnvironment(self.scene, len(is_evaluated), is_rendered),
            DEFAULT_BEHAVIOR,
            is_evaluated.ravel(),
            {DEFAULT_BEHAVIOR: opponent.attach(self.spaces, self.name)},
        )

    def create_training_environment(self, agent_count: int, worker_count: int = 0) -> Environment:
        return create_scene_environment(self.scene, math.ceil(agent_count / len(get_teams(self.scene))))

    def create_jax_environment(self) -> Stepper | None:
        # An arena's players leave mid-episode and form groups, which `JaxEnvironment` does not express.
        return None if isinstance(self.scene, Arena) else Stepper(self.scene)

    def describe(self) -> JsonObject:
        return {"draws": self.check_rendering(), "has_heuristic": self.heuristic is not None}

    def check_rendering(self) -> bool:
        environment = self.create_environment(self.capabilities.rendered_agent_count, is_rendered=True)
        environment.reset(0)
        return environment.render(0, 240) is not None

    def check_run_settings(self, user_settings: Mapping[str, object]) -> None:
        if user_settings.get("game_timeout") not in (None, GAME_TIMEOUT):
            raise GreenroomError(
                f"game_timeout is not supported: {self.name} is a scene, and takes no live steps. Remove that setting."
            )

    def check_curriculum(self, lessons: Mapping[str, LessonSequence], step_budget: int) -> None:
        if not lessons:
            return
        max_return, example_values = self.scene.highest_score(), {}
        for name, sequence in lessons.items():
            if type(self.parameters.get(name, 0)) not in (int, float):
                raise GreenroomError(
                    f"vary.{name} is invalid: only a number can vary. Set a constant with game.{name}."
                )
            for extreme in (extreme for lesson in sequence for extreme in lesson.ends):
                value = self.scene.validate_parameter(name, self._round_if_integer(name, extreme), "vary")
                varied_scene = dataclasses.replace(self.scene, **{name: value})
                if varied_scene.spec != self.scene.spec:
                    raise GreenroomError(
                        f"vary.{name} is invalid: it changes the spec. Set a constant with game.{name}."
                    )
                max_return = max(max_return, varied_scene.highest_score())
                example_values[name] = self.scene.cast_parameter(name, extreme)
        # Each parameter advances independently, so only the first lessons and the last are certain to coincide.
        for lesson_index in (0, -1):
            combinations = product(*(set(sequence[lesson_index].ends) for sequence in lessons.values()))
            for extremes in islice(combinations, MAX_CHECKED_COMBINATIONS):
                values = dict(zip(lessons, map(self._round_if_integer, lessons, extremes), strict=True))
                max_return = max(max_return, self.scene.with_parameters(values, "vary").highest_score())
        check_scene(self.scene, example_values)
        check_lessons_can_end(lessons, step_budget, max_return, self.scene.overrides_method("succeeded"))

    def _round_if_integer(self, name: str, value: float) -> float:
        cast_value = self.scene.cast_parameter(name, value)
        return int(cast_value) if cast_value.dtype.kind == "i" else value
