"""The `environment_parameters` of ML-Agents, as a Greenroom curriculum."""

import itertools
import logging
from collections.abc import Mapping

import numpy as np

from greenroom.core.curriculum import Curriculum, Lesson, LessonCompletion, LessonState
from greenroom.core.errors import GreenroomError, suggest_name
from greenroom.core.transition import Episodes
from greenroom.core.types import JsonObject
from greenroom.environments.unity.environment import UnityEnvironment
from greenroom.mlagents import config

SMOOTHING_FACTOR = 0.25

logger = logging.getLogger(__name__)


class CriteriaCompletion(LessonCompletion):
    """`completion_criteria`: one behavior's measure, optionally smoothed, must be strictly above a threshold."""

    criteria: config.Criteria
    episode_count: int

    @property
    def window(self) -> int:
        return self.episode_count

    def applies_to(self, behavior: str) -> bool:
        return behavior == self.criteria.behavior

    def is_met(self, state: LessonState, progress: float) -> bool:
        criteria, returns = self.criteria, state["recent"]
        if len(returns) < criteria.min_lesson_length:
            return False
        if criteria.measure == "progress" or not returns:
            return criteria.measure == "progress" and progress > criteria.threshold
        measure = float(np.mean(returns))
        if criteria.signal_smoothing:
            # Starts at the first measure. Starting at 0, as ML-Agents does, would pass a negative threshold at once.
            measure = SMOOTHING_FACTOR * state.get("smoothed", measure) + (1 - SMOOTHING_FACTOR) * measure
            state["smoothed"] = measure
        return measure > criteria.threshold


class ParameterCurriculum:
    def __init__(self, configuration: config.Configuration, seed: int, saved_state: JsonObject) -> None:
        parameters = configuration.environment_parameters or {}
        self._lessons = {name: parameter.curriculum for name, parameter in parameters.items()}
        all_lessons = itertools.chain.from_iterable(self._lessons.values())
        self._criteria = [lesson.completion_criteria for lesson in all_lessons if lesson.completion_criteria]
        _check_measured_behaviors(configuration, self._lessons)
        default_seeds = itertools.count(seed)
        self._seeds = {
            name: [
                next(default_seeds) if (sampler_seed := lesson.value.sampler_parameters.seed) == -1 else sampler_seed
                for lesson in lessons
            ]
            for name, lessons in self._lessons.items()
        }
        sequences = {
            name: tuple(self._translate_lesson(lesson, lesson is lessons[-1]) for lesson in lessons)
            for name, lessons in self._lessons.items()
        }
        self._curriculum = Curriculum(sequences, 0)
        self.state = self._curriculum.state
        for name in sequences.keys() & saved_state.keys():
            last_index = len(sequences[name]) - 1  # The file may have fewer lessons than when the run was saved.
            self.state[name] = saved_state[name] | {"lesson": min(saved_state[name]["lesson"], last_index)}

    @property
    def lesson_indices(self) -> dict[str, int]:
        return {name: state["lesson"] for name, state in self.state.items()}

    def send_parameters(self, environment: UnityEnvironment) -> None:
        indices, lessons = self.lesson_indices, self._curriculum.current_lessons
        environment.set_seeded_parameters({name: (lessons[name], self._seeds[name][indices[name]]) for name in lessons})

    def log_current_lessons(self) -> None:
        for name in self._curriculum.lesson_numbers:
            self._log_lesson(name)

    def advance(self, behavior: str, episodes: Episodes, progress: float, environment: UnityEnvironment) -> bool:
        """Return whether any parameter moved to its next lesson."""
        advanced_names = self._curriculum.advance(episodes, progress, behavior)
        for name in advanced_names:
            completed = self._lessons[name][self.lesson_indices[name] - 1]
            self._log_lesson(name)
            if completed.completion_criteria and completed.completion_criteria.require_reset:
                environment.request_reset()
        if advanced_names:
            for state in self.state.values():
                state["recent"] = []  # One parameter's change invalidates the returns of every parameter's lesson.
            self.send_parameters(environment)
        return bool(advanced_names)

    def _log_lesson(self, name: str) -> None:
        sampler = self._curriculum.current_lessons[name].model_dump(mode="json", exclude={"until"})
        ((sampler_type, arguments),) = sampler.items()
        value = f"{arguments:g}" if sampler_type == "value" else f"{sampler_type} {arguments}"
        lesson = self._lessons[name][self.lesson_indices[name]]
        logger.warning("Parameter '%s' is in lesson '%s' and has the value %s.", name, lesson.name, value)

    def _translate_lesson(self, lesson: config.Lesson, is_last: bool) -> Lesson:
        completion, parameters = None, lesson.value.sampler_parameters
        if (criteria := lesson.completion_criteria) and not is_last:
            lengths = [other.min_lesson_length for other in self._criteria if other.behavior == criteria.behavior]
            completion = CriteriaCompletion.model_construct(criteria=criteria, episode_count=max(1, *lengths))
        sampler: JsonObject
        match parameters:
            case config.Constant():
                sampler = {"value": parameters.value}
            case config.Uniform():
                sampler = {"uniform": (parameters.min_value, parameters.max_value)}
            case config.Gaussian():
                sampler = {"gaussian": (parameters.mean, parameters.st_dev)}
            case _:
                sampler = {"ranges": parameters.intervals}
        return Lesson(**sampler).model_copy(update={"until": completion})


def _check_measured_behaviors(configuration: config.Configuration, lessons: Mapping[str, list[config.Lesson]]) -> None:
    for lesson in (lesson for sequence in lessons.values() for lesson in sequence[:-1]):
        criteria = lesson.completion_criteria
        if criteria and criteria.behavior not in configuration.behaviors and configuration.default_settings is None:
            raise GreenroomError(
                f"A lesson can never end: it measures the behavior '{criteria.behavior}', which the file does not "
                f"list.{suggest_name(criteria.behavior, configuration.behaviors)}"
            )
