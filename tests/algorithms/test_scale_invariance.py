"""The units of rewards and observations do not change what the on-policy algorithms learn."""

import functools

import jax
import numpy as np
import pytest
from helpers import collect_rollout, create_collector, create_learner
from test_poca import create_experience

from greenroom.algorithms.poca import POCA
from greenroom.algorithms.ppo_settings import PPOSettings
from greenroom.core.spec import EXTRINSIC_REWARD
from greenroom.networks.normalization import RunningStatistics
from greenroom.scenes.pendulum import Pendulum
from greenroom.scenes.signpost import Signpost

EXTREME_SCALES = 1e-25, 1e-9, 1e9, 1e25


@functools.cache
def create_case(name):
    """Return an algorithm and one rollout."""
    if name == "poca":
        return POCA(Signpost.spec, PPOSettings(rollout=12, hidden=[16]), 1), create_experience()
    settings = {"ppo": {}, "actor-critic": {"algo": "actor-critic"}, "rnd": {"rnd": {}}}[name]
    learner = create_learner(Pendulum.spec, **settings)
    rollout = collect_rollout(create_collector(Pendulum(), learner, 16, live=name == "actor-critic"), learner)
    return learner.algorithm, jax.tree.map(np.asarray, rollout.experience)


def compute_weight_change(name, reward_scale=1.0, reward_offset=0.0, observation_scale=1.0):
    algorithm, experience = create_case(name)
    experience = experience._replace(
        rewards={EXTRINSIC_REWARD: experience.rewards[EXTRINSIC_REWARD] * reward_scale + reward_offset},
        observations=(experience.observations[0] * observation_scale,),
        next_observations=(experience.next_observations[0] * observation_scale,),
    )
    rng = np.random.default_rng(0)
    state = initial_state = algorithm.init_state(rng)
    for _ in range(3):
        state, metrics = algorithm.update(state, experience, algorithm.make_update_inputs(0.9, rng))
        assert np.isfinite(list(metrics.values())).all()
    return np.asarray(state.policy.weights) - initial_state.policy.weights


def assert_nearly_equal(change, expected_change):
    assert np.linalg.norm(change - expected_change) < 0.05 * np.linalg.norm(expected_change)


@pytest.mark.parametrize("name", ["ppo", "poca", "actor-critic"])
def test_the_reward_scale_does_not_change_the_update(name):
    for scale in EXTREME_SCALES:
        assert_nearly_equal(compute_weight_change(name, reward_scale=scale), compute_weight_change(name))


def test_the_observation_scale_does_not_change_the_update():
    for scale in EXTREME_SCALES:
        assert_nearly_equal(compute_weight_change("ppo", observation_scale=scale), compute_weight_change("ppo"))


def test_a_reward_offset_does_not_change_the_update_without_terminations():
    for offset in (-1e4, 1e4):
        assert_nearly_equal(compute_weight_change("ppo", reward_offset=offset), compute_weight_change("ppo"))


@pytest.mark.long
def test_extreme_extrinsic_rewards_neither_drown_nor_are_drowned_by_an_intrinsic_reward():
    assert_nearly_equal(compute_weight_change("rnd", reward_scale=1e-9), compute_weight_change("rnd", reward_scale=1e9))


def standardize(values):
    return RunningStatistics.create(values.shape[1:]).update(values).normalize(values)


@pytest.mark.parametrize("scale", EXTREME_SCALES)
def test_statistics_neither_overflow_nor_underflow(scale):
    values = np.float32([1, 3, 5, 7]) * scale
    statistics = RunningStatistics.create(()).update(values[:2]).update(values[2:])
    assert float(statistics.std) / scale == pytest.approx(5**0.5)
    assert np.asarray(standardize(values)) == pytest.approx(np.array([-3, -1, 1, 3]) / 5**0.5, rel=1e-5)


def test_a_constant_is_standardized_to_zero():
    assert not standardize(np.float32([[0, 0.1, 1e30]] * 3)).any()
