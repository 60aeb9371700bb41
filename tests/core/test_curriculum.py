import numpy as np
import pytest
from pydantic import TypeAdapter

from greenroom.core.curriculum import Curriculum, Lesson, LessonSequence
from greenroom.core.transition import Episodes


def test_gaussian_sampler_is_clipped_at_three_standard_deviations():
    samples = Lesson(gaussian=(5, 2)).draw(np.random.default_rng(0), (50_000,))
    assert (samples.mean(), samples.std(), samples.min(), samples.max()) == pytest.approx((5, 2, -1, 11), abs=0.03)


def test_multi_range_sampler_weights_ranges_by_length():
    samples = Lesson(ranges=[(0, 1), (10, 13)]).draw(np.random.default_rng(0), (50_000,))
    assert np.histogram(samples, [0, 1, 10, 13])[0] / 50_000 == pytest.approx([0.25, 0, 0.75], abs=0.01)


@pytest.mark.parametrize("until", [{"reward": 3, "episodes": 4}, {"success": 0.75, "episodes": 4}])
def test_lesson_ends_on_the_mean_of_its_latest_episodes(until):
    lessons = TypeAdapter(LessonSequence).validate_python(
        [{"value": 1, "until": until}, {"value": 2, "until": until}, 3]
    )
    curriculum, lesson_numbers = Curriculum({"x": lessons}, agent_count=2), []
    for success in [1, 1, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0]:
        curriculum.advance(Episodes(np.array([4.0 * success]), np.ones(1), np.array([float(success)])), 0.5)
        lesson_numbers.append(curriculum.lesson_numbers["x"])
    assert lesson_numbers == [1] * 6 + [2] * 6 + [3] * 2
