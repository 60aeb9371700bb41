"""Integer grids whose space is that of an image."""

import copy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers import train_small_run

import greenroom
from greenroom.core.spaces import Spaces
from greenroom.environments.registry import find_target
from greenroom.networks.encoders import init_normalizer, normalize_observations, update_normalizer
from greenroom.networks.settings import NetworkSettings
from greenroom.training.grid_detection import resolve_grids
from greenroom.training.run_directory import RunDirectory


class MarkedCorner(gymnasium.Env):
    """Rewards naming the marked corner, for 4 steps. The board is empty after a reset."""

    action_space = Discrete(2)

    def __init__(self, size=24, code=3):
        self.observation_space, self.code = Box(0, 255, (size, size), np.uint8), code

    def create_board(self, corner):
        board = np.zeros(self.observation_space.shape, np.uint8)
        board[-corner, -corner] = self.code
        return board

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.corner = 0, None
        return self.create_board(0) * 0, {}

    def step(self, action):
        reward = float(action == self.corner)
        self.step_count, self.corner = self.step_count + 1, self.np_random.integers(2)
        return self.create_board(self.corner), reward, self.step_count == 5, False, {}


def resolve_spec(resumed_run=None, **arguments):
    target = find_target(MarkedCorner).create_target(arguments)
    with target.create_environment(2) as environment:
        return resolve_grids(target.spaces, environment, resumed_run).spec


@pytest.mark.parametrize(
    ("size", "code", "expected_input"), [(5, 2, 2), (5, 255, 255), (24, 9, 9), (24, 255, 1), (24, 0, 0)]
)
def test_model_takes_raw_codes_and_scaled_pixels(size, code, expected_input):
    (sensor,) = resolve_spec(size=size, code=code).sensors
    assert sensor.is_grid == (expected_input > 1)
    assert sensor.to_model_input(np.uint8([code])) == expected_input


def test_grid_is_standardized():
    spec = resolve_spec(size=1)
    observations = (np.uint8([4, 2]).reshape(2, 1, 1, 1),)
    normalizer = update_normalizer(init_normalizer(spec, NetworkSettings()), observations)
    assert normalize_observations(normalizer, observations)[0].ravel().tolist() == pytest.approx([1, -1])


@pytest.mark.long
def test_grid_is_learned_and_stays_a_grid_on_resume():
    train_small_run(MarkedCorner, steps=4096)
    model, game = greenroom.load("run"), MarkedCorner()
    assert [model.act(game.create_board(corner)) for corner in (0, 1)] == [0, 1]
    assert resolve_spec(RunDirectory(Path("run")), code=200).sensors[0].is_grid


class OneLegalAction(gymnasium.Env):
    observation_space = Dict(observations=Discrete(1), action_mask=MultiBinary(40))
    action_space = Discrete(40)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = np.eye(40, dtype=np.int8)[self.np_random.integers(40)]
        return {"observations": 0, "action_mask": self.mask}, {}

    def step(self, action):
        assert type(action) is np.int64
        assert self.mask[action]
        return {"observations": 0, "action_mask": self.mask * 0}, 1.0, True, False, {}


@pytest.mark.long
def test_observation_mask_applies_in_training_and_in_act():
    train_small_run(OneLegalAction, steps=2048)
    game = OneLegalAction()
    assert game.step(greenroom.load("run").act(game.reset()[0]))[1] == 1


@pytest.mark.parametrize("run_format", [1, 2])
def test_released_run_keeps_reading_its_small_image_as_pixels(run_format):
    run_directory = RunDirectory(Path(__file__).parents[1] / "saved_runs" / f"format-{run_format}" / "senses")
    saved_spaces = greenroom.load(run_directory.policy).spaces
    current_space = copy.deepcopy(saved_spaces.observation)
    dict(current_space["parts"])["view"]["grid"] = True
    assert resolve_grids(Spaces(current_space, saved_spaces.action), None, run_directory).spec == saved_spaces.spec
