"""Curriculum learning: each environment parameter moves through a sequence of lessons during training.

Nothing here depends on the kind of environment that reads the parameters.
"""

import math
from collections.abc import Mapping
from typing import Annotated, NotRequired, Self, TypedDict

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from greenroom.core.errors import GreenroomError
from greenroom.core.fields import Count, NonNegative, Number
from greenroom.core.samplers import OneOf, Sampler
from greenroom.core.spec import DEFAULT_BEHAVIOR, LEFT_EARLY
from greenroom.core.transition import Episodes


class LessonState(TypedDict):
    """One parameter's position in its lessons. Checkpoints store these keys."""

    lesson: int
    """Index of the current lesson."""
    stale: int
    """Number of episodes still to skip, because they started in the previous lesson."""
    recent: list[float]
    """Returns or successes of the current lesson's latest episodes."""
    smoothed: NotRequired[float]
    """Moving average of the measure, for `signal_smoothing` in ML-Agents."""


class LessonCompletion(OneOf):
    """The criterion that ends a lesson (`completion_criteria` in ML-Agents)."""

    reward: Number | None = None
    """Threshold on the mean return of the latest training episodes (`measure: reward` in ML-Agents)."""
    success: NonNegative | None = None
    """Threshold on the success rate of the latest training episodes."""
    progress: NonNegative | None = None
    """Threshold on the fraction of the training budget used (`measure: progress` in ML-Agents)."""
    episodes: Annotated[Count, Field(le=100_000)] | None = None
    """Minimum lesson length in episodes, and the averaging window (`min_lesson_length` in ML-Agents). By default 100,
    or 0 for `progress`."""

    @model_validator(mode="after")
    def _validate_threshold(self) -> Self:
        self._require_one_of("reward", "success", "progress")
        if (self.success or 0) > 1 or (self.progress or 0) >= 1:
            raise ValueError("can never end: success must be at most 1, and progress less than 1")
        return self

    @property
    def window(self) -> int:
        """Number of episodes that the mean is taken over."""
        return self.episodes or (100 if self.progress is None else 0)

    def applies_to(self, behavior: str) -> bool:
        """Return whether the episodes of `behavior` count toward this criterion."""
        return True

    def is_met(self, state: LessonState, progress: float) -> bool:
        if len(state["recent"]) < self.window:
            return False
        threshold = self.reward if self.success is None else self.success
        return progress >= (self.progress or 0) and (threshold is None or bool(np.mean(state["recent"]) >= threshold))


class Lesson(Sampler):
    """One stage of a curriculum: the parameter's distribution, and the criterion for moving on."""

    until: LessonCompletion | None = None
    """The criterion that ends the lesson (`completion_criteria` in ML-Agents). The last lesson has none."""


def _coerce_to_lessons(value: object) -> list[object]:
    """Treat a number or a single sampler as a sequence of one lesson."""
    lessons = value if isinstance(value, list | tuple) else [value]
    return [lesson if isinstance(lesson, Mapping | Lesson) else {"value": lesson} for lesson in lessons]


def _validate_lesson_sequence(lessons: tuple[Lesson, ...]) -> tuple[Lesson, ...]:
    for number, lesson in enumerate(lessons[:-1], 1):
        if lesson.until is None:
            raise ValueError(
                f"is a list of lessons, and lesson {number} can never end. Give it an until, "
                "or write a range as {uniform: [low, high]}"
            )
    if lessons[-1].until is not None:
        raise ValueError("has an until on its last lesson, which has no next lesson")
    return lessons


LessonSequence = Annotated[
    tuple[Lesson, ...],
    Field(min_length=1),
    BeforeValidator(_coerce_to_lessons),
    AfterValidator(_validate_lesson_sequence),
]


def check_lessons_can_end(
    lessons_by_parameter: Mapping[str, LessonSequence], steps: int, highest_score: float, has_success: bool
) -> None:
    """Raise if a completion criterion cannot be met in a run of `steps` steps with returns up to `highest_score`."""
    for name, lessons in lessons_by_parameter.items():
        for number, criterion in enumerate((lesson.until for lesson in lessons if lesson.until), 1):
            if criterion.success is not None and not has_success:
                reason = "the environment does not report success"
            elif (criterion.reward or -math.inf) > highest_score:
                reason = f"no episode returns more than {highest_score:g}"
            elif criterion.window >= steps:
                reason = f"{criterion.window:,} episodes do not fit in {steps:,} steps"
            else:
                continue
            raise GreenroomError(f"Lesson {number} of vary.{name} can never end: {reason}. Change its until.")


class Curriculum:
    """Tracks the current lesson of each parameter. `state` is JSON data, for checkpoints."""

    def __init__(self, lessons_by_parameter: Mapping[str, LessonSequence], agent_count: int) -> None:
        self._lessons_by_parameter = lessons_by_parameter
        self._agent_count = agent_count
        self.state = {name: LessonState(lesson=0, stale=0, recent=[]) for name in lessons_by_parameter}

    @property
    def current_lessons(self) -> dict[str, Lesson]:
        return {name: lessons[self.state[name]["lesson"]] for name, lessons in self._lessons_by_parameter.items()}

    @property
    def lesson_numbers(self) -> dict[str, int]:
        """The current lesson, counting from 1, of each parameter that has several."""
        return {
            name: self.state[name]["lesson"] + 1
            for name, lessons in self._lessons_by_parameter.items()
            if len(lessons) > 1
        }

    def advance(self, episodes: Episodes, progress: float, behavior: str = DEFAULT_BEHAVIOR) -> list[str]:
        """Record finished episodes, and return the names of the parameters that moved to their next lesson."""
        advanced_names = []
        for name, lesson in self.current_lessons.items():
            if (criterion := lesson.until) is None or not criterion.applies_to(behavior):
                continue
            state = self.state[name]
            results = (
                episodes.returns
                if criterion.success is None
                else np.nan_to_num(episodes.successes[episodes.successes != LEFT_EARLY])
            )
            # About one episode per agent was in progress when the lesson began, so that many are skipped.
            results, state["stale"] = results[state["stale"] :], max(state["stale"] - len(results), 0)
            state["recent"] = [*state["recent"], *results.tolist()][-criterion.window :] if criterion.window else []
            if criterion.is_met(state, progress):
                self.state[name] = LessonState(lesson=state["lesson"] + 1, stale=self._agent_count, recent=[])
                advanced_names.append(name)
        return advanced_names
