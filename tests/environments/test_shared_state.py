"""Instances of an environment that share state."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
from contract_helpers import (
    GlobalRandom,
    ModuleRandom,
    SpaceRandom,
    Walk,
    create_target,
    evaluate_random_brain,
    run_check,
    vectorize,
)

from greenroom import GreenroomError
from greenroom.environments import probe


class Accumulator(Walk):
    """All instances append to one list. Alone, the reward is 1."""

    history = []

    def reset(self, *, seed=None, options=None):
        self.history.clear()
        return super().reset(seed=seed)

    def compute_reward(self, action):
        self.history.append(action)
        return len(self.history) / self.step_count


class Noisy(Walk):
    def compute_reward(self, action):
        return os.urandom(1)[0] % 2


class CallCounter(Walk):
    call_count = 0

    def compute_reward(self, action):
        CallCounter.call_count += 1
        return float(action)


@pytest.mark.parametrize("create_env", [Noisy, CallCounter, ModuleRandom, GlobalRandom, SpaceRandom])
def test_independent_instances_are_not_reported_as_shared(create_env):
    assert not any(run_check(create_env).has_shared_state for _ in range(3))


@pytest.mark.parametrize("sleep_seconds", [0, pytest.param(0.05, marks=pytest.mark.long)])
def test_shared_state_is_detected(sleep_seconds):
    assert run_check(lambda: Accumulator(sleep_seconds=sleep_seconds)).has_shared_state


def test_shared_observation_buffer_is_detected():
    buffer = np.zeros(1, np.float32)

    def write_buffer(result):
        buffer[:] = result[0] + random.random()
        return buffer, *result[1:]

    assert run_check(lambda: Walk(write_buffer)).has_shared_state


def test_slow_environment_is_checked_with_one_step():
    prototype = Walk(sleep_seconds=0.1)
    envs = iter([prototype, Walk()])
    run_check(lambda: next(envs))
    assert prototype.valid_step_count == -1


@pytest.mark.long
def test_instances_that_share_state_run_in_separate_processes():
    result = evaluate_random_brain(Accumulator, episodes=2)
    assert (result.score, result.standard_error) == (5, 0)


@pytest.mark.long
def test_state_that_processes_share_raises():
    class FileBacked(Walk):
        def reset(self, *, seed=None, options=None):
            Path("state").write_text("")
            return super().reset(seed=seed)

        def compute_reward(self, action):
            return Path("state").write_text(Path("state").read_text() + "x")

    with pytest.raises(GreenroomError, match="Separate processes do not isolate them"):
        create_target(FileBacked)


def test_shared_state_in_a_vector_environment_raises():
    with pytest.raises(GreenroomError, match="share state"):
        create_target(lambda: vectorize(Accumulator))


def test_shared_state_that_only_the_final_reward_shows_is_detected(monkeypatch):
    class FinalScore(Accumulator):
        def step(self, action):
            self.step_count += 1
            self.history.append(action)
            is_over = self.step_count == 40
            return np.zeros(1, np.float32), is_over * len(self.history), is_over, False, {}

    monkeypatch.setattr(probe, "PLAY_SECONDS", 60)
    monkeypatch.setattr(probe, "MAX_SUSPECTED_STEPS", 64)
    assert run_check(FinalScore).has_shared_state
