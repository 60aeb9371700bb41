"""The ray sensor against brute-force ray marching."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom.scenes.rays import Box, Circle, Rays

RAYS = Rays(count=7, length=10, degrees=270)
read_rays = jax.jit(RAYS.read)


@settings(max_examples=100)
@given(st.integers(0, 2**32))
def test_readings_match_ray_marching(seed):
    rng = np.random.default_rng(seed)
    origin, box_center, circle_center = rng.uniform(-5, 5, (3, 2))
    size, radius, heading = rng.uniform(1, 6, 2), rng.uniform(0.5, 3), rng.uniform(-7, 7)
    distances = np.linspace(0, 10, 20_001)
    expected = []
    for angle in heading + np.radians(np.linspace(-135, 135, 7)):
        points = origin + distances[:, None] * np.array([np.cos(angle), np.sin(angle)])
        is_inside = (abs(points - box_center) <= size / 2).all(axis=1) | (
            np.hypot(*(points - circle_center).T) <= radius
        )
        expected.append(distances[is_inside.argmax()] / 10 if is_inside.any() else -1)
    readings = read_rays(origin, heading, Box(box_center, size), Circle(circle_center, radius))
    assert np.asarray(readings) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("y", "reading"), [(0, 0.4), (0.99, 0.4), (1.01, -1)])
def test_ray_parallel_to_box_side(y, reading):
    box = Box(np.array([5.0, 0]), np.array([2.0, 2]))
    assert np.asarray(Rays(1, 10).read(np.array([0.0, y]), 0.0, box)) == pytest.approx([reading])
