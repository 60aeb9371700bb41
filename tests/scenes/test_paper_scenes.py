"""The paper's scenes against values computed from their rules."""

import math
import warnings

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import train_small_run

import greenroom
import greenroom.envs
from greenroom.scenes import ARENAS, BUILT_IN_SCENES
from greenroom.scenes.car import Car, CarState
from greenroom.scenes.car_obstacle import CarObstacle
from greenroom.scenes.line import Line, LineState
from greenroom.scenes.rays import Box
from greenroom.scenes.space import Space, SpaceState

KEY = jax.random.key(0)


def sample_initial_states(scene):
    return jax.tree.map(np.asarray, jax.vmap(scene.start)(jax.random.split(KEY, 20_000)))


def covers_range(values, low, high):
    return (values.min(), values.max()) == pytest.approx((low, high), abs=0.01 * (high - low))


@pytest.mark.parametrize(
    ("position", "action", "offset", "reward", "terminal"),
    [(0, 0.5, 1.9, 0, False), (1.6, 1, 0.2, 1, True), (1.5, 1, 0.3, 0, False), (-0.9, -1, 3.1, -0.1, False)],
)
def test_line_step_matches_its_rules(position, action, offset, reward, terminal):
    outcome = Line().step(LineState(position, 2.0, 2.0), np.array([action]), KEY)
    assert (float(Line().observe(outcome.state)), float(outcome.reward)) == pytest.approx((offset, reward))
    assert outcome.terminal == terminal


def test_line_and_space_start_uniformly_among_pairs_far_enough_apart():
    line, space = sample_initial_states(Line()), sample_initial_states(Space())
    assert covers_range(line.position, -5, 5) and covers_range(line.target, -5, 5)
    assert covers_range(space.position, -5, 5) and covers_range(space.target, -5, 5)
    assert 1 - 1e-5 <= line.first_distance.min() < 1.01
    assert line.first_distance.mean() == pytest.approx(1 + 9 / 3, abs=0.05)
    assert 2 <= np.linalg.norm(space.target - space.position, axis=1).min() < 2.05


@pytest.mark.parametrize(
    ("action", "direction"),
    [((-1, 0.3), (0, 0, 1)), ((1, 0), (0, 0, -1)), ((0, 0), (1, 0, 0)), ((0, 0.5), (0, 1, 0)), ((0, -1), (-1, 0, 0))],
)
def test_space_moves_along_its_two_angles(action, direction):
    start, target = np.array([1.0, 2, 3]), np.array([-2.0, -2, 3])
    state, reward, terminal = Space().step(SpaceState(start, target, 5.0, 0), np.array(action), KEY)
    position = start + 0.3 * np.array(direction)
    assert np.asarray(Space().observe(state)) == pytest.approx([*position, *(target - position)], abs=1e-6)
    assert (float(reward), terminal) == (pytest.approx(-math.dist(position, target) / (5 * 200)), False)


def test_space_rewards_remaining_steps_on_arrival_and_penalizes_leaving_bounds():
    up, target = np.array([-1.0, 0]), np.array([0.0, 0, 1])
    _, reward, terminal = Space().step(SpaceState(np.zeros(3), target, 5.0, 29), up, KEY)
    assert (float(reward), terminal) == (pytest.approx(170 - 0.7 / 1000), True)
    state, reward, terminal = Space().step(SpaceState(np.array([0, 0, 7.9]), target, 5.0, 29), up, KEY)
    assert (float(reward), terminal, Space().succeeded(state)) == (pytest.approx(-1 - 7.2 / 1000), True, False)


def test_car_follows_bicycle_model():
    scene, target = Car(), np.array([-20.0, 9])
    state, step = scene.create_initial_state(target), jax.jit(scene.step)
    x = y = heading = speed = 0
    for throttle, steering in [(1, 0.6)] * 15 + [(-1, -1)] * 25:
        state, reward, terminal = step(state, np.array([throttle, steering], np.float32), KEY)
        speed += (5 * throttle - 0.5 * speed) * 0.1
        heading += speed / 2.5 * math.tan(math.radians(35 * steering)) * 0.1
        x, y = x + speed * math.cos(heading) * 0.1, y + speed * math.sin(heading) * 0.1
        offset = complex(target[0] - x, target[1] - y) * complex(math.cos(heading), -math.sin(heading))
        expected = [speed, throttle, steering, offset.real, offset.imag, abs(offset)]
        assert np.asarray(scene.observe(state)) == pytest.approx(expected, abs=1e-3)
        assert (float(reward), terminal) == (pytest.approx(-abs(offset) / math.hypot(*target) / 300, rel=1e-4), False)
    assert speed < 0


def test_car_target_bearing_is_uniform():
    x, y = sample_initial_states(Car()).target.T
    assert covers_range(np.hypot(x, y), 10, 25)
    assert np.histogram(np.arctan2(y, x), 8)[0] / len(x) == pytest.approx([1 / 8] * 8, abs=0.01)


def test_obstacle_and_target_ranges_in_both_placements():
    state, beside_state = sample_initial_states(CarObstacle()), sample_initial_states(CarObstacle(target_beside=True))
    (ahead, lateral_offset), (depth, width) = state.obstacle.centre.T, state.obstacle.size.T
    assert covers_range(ahead, 8, 12) and covers_range(width, 4, 8) and (depth == 2).all() and not lateral_offset.any()
    assert covers_range(state.target[:, 0] - ahead, 6, 10) and covers_range(abs(state.target[:, 1]), 1, 5)
    assert (state.target[:, 1] > 0).mean() == pytest.approx(0.5, abs=0.02)
    assert (beside_state.target[:, 0] == ahead).all() and covers_range(abs(beside_state.target[:, 1]) - width / 2, 3, 7)


def create_stationary_car(x, y):
    box = Box(np.array([10.0, 0]), np.array([2.0, 6]))
    return CarState(np.array([x, y], float), 0.0, 0.0, np.zeros(2), np.array([18.0, 3]), 18.0, box)


@pytest.mark.parametrize(
    ("x", "y", "reward"), [(7.9, 0, 0), (8.1, 0, -10), (10, 3.9, -10), (8.2, 3.8, 0), (8.4, 3.6, -10), (16.1, 3, 10)]
)
def test_crash_occurs_within_crash_distance_of_obstacle(x, y, reward):
    state, actual_reward, terminal = CarObstacle().step(create_stationary_car(x, y), np.zeros(2), KEY)
    assert (float(actual_reward), terminal) == (pytest.approx(reward, abs=0.01), reward != 0)
    assert CarObstacle().succeeded(state) == (reward > 0)


def test_car_rays_are_ordered_right_to_left():
    oblique_readings = 4 / 15 / math.cos(math.radians(18)), 4 / 15 / math.cos(math.radians(36))
    rays = np.asarray(CarObstacle().observe(create_stationary_car(5, 2))["rays"])
    assert rays == pytest.approx([-1, -1, -1, oblique_readings[1], oblique_readings[0], 4 / 15, -1, -1, -1, -1, -1])
    assert CarObstacle().observe(create_stationary_car(12, 3))["rays"][5] == -1
    assert CarObstacle(rays_hit_target=True).observe(create_stationary_car(12, 3))["rays"][5] == pytest.approx(5 / 15)
    assert (CarObstacle(rays_blank=True).observe(create_stationary_car(5, 2))["rays"] == -1).all()


@pytest.mark.parametrize("name", [name for name in BUILT_IN_SCENES if name != "signpost"])
def test_heuristic_reaches_threshold(name):
    result = greenroom.evaluate(name, brain="heuristic", episodes=50)
    assert result.score > -200 if name == "pendulum" else result.success_rate >= (0.3 if name == "rally" else 0.96)


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("line", None),
        pytest.param("space", None, marks=pytest.mark.long),
        ("car", None),
        ("beacon", 30_000),
        pytest.param("car-obstacle", 400_000, marks=pytest.mark.long),
        pytest.param("berries", 60_000, marks=pytest.mark.long),
    ],
)
def test_preset_learns(name, steps):
    budget = {"steps": steps} if steps else {}
    result = train_small_run(name, evaluation_episodes=16, final_episodes=200, **budget)
    assert (result.success_rate >= 0.9, result.findings) == (True, {})


@pytest.mark.parametrize("name", [name for name in gymnasium.registry if name.startswith("greenroom/")])
def test_scene_passes_gymnasium_env_checker(name):
    environment = gymnasium.make(name, render_mode="rgb_array", limit=3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*symmetric and normalized")  # Pendulum's torque range is Gymnasium's.
        check_env(environment.unwrapped)
    environment.reset(seed=0)
    flags = [environment.step(environment.action_space.sample())[2:4] for _ in range(3)]
    assert flags == [(False, False), (False, False), (False, True)]


def test_model_trained_on_scene_solves_its_gymnasium_environment():
    assert len([name for name in gymnasium.registry if name.startswith("greenroom/")]) == len(BUILT_IN_SCENES) - len(
        ARENAS
    )
    train_small_run("line")
    assert greenroom.evaluate("run", on="greenroom/Line-v0", episodes=16).success_rate == 1
