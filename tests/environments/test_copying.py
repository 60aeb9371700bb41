"""Copies of a user's environment instance."""

import pickle

import gymnasium
import numpy as np
import pytest
from contract_helpers import (
    Walk,
    create_target,
    evaluate_random_brain,
)

from greenroom import GreenroomError
from greenroom.environments.registry import find_target


class Reconstructed(Walk, gymnasium.utils.EzPickle):
    def __init__(self):
        super().__init__()
        gymnasium.utils.EzPickle.__init__(self)
        self.weights, self.native_buffer = np.ones(1), memoryview(bytearray(1))

    def compute_reward(self, action):
        return self.weights[0] + self.native_buffer[0]


def test_copies_keep_a_modified_array_through_pickling():
    env = Reconstructed()
    env.weights[0] = 4
    assert evaluate_random_brain(env).score == 20
    assert evaluate_random_brain(pickle.loads(pickle.dumps(find_target(env)))).score == 20


def test_copy_that_loses_a_modification_raises():
    env = Reconstructed()
    env.native_buffer[0] = 4
    with pytest.raises(GreenroomError, match="Pass a function"):
        create_target(env)


def test_copy_that_refers_to_the_original_raises():
    env = Walk()
    with pytest.raises(GreenroomError, match="Pass a function"):
        create_target(gymnasium.wrappers.TransformReward(env, lambda reward: getattr(env, "step_count", 0)))
