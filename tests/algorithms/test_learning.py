"""The on-policy algorithms, with each collector, learn the values and actions that theory predicts."""

import numpy as np
import pytest
from helpers import train_in_memory
from probes import ConstantRewardScene, Corridor, DelayedRewardScene, Mirror, TwoOrFive

from greenroom.core.spaces import Spaces
from greenroom.core.transition import Experience
from greenroom.export.exporter import Exporter, ValidationBatch

EVERY_ALGORITHM = pytest.mark.parametrize("algo", ["ppo", "actor-critic"])
EVERY_COLLECTOR = pytest.mark.parametrize("live", [False, True], ids=["scan", "step"])


def estimate_values(learner, *observed_numbers):
    observations = (np.array(observed_numbers, np.float32)[:, None],)
    empty = Experience(*[None] * len(Experience._fields))
    batch = empty._replace(observations=observations, next_observations=observations)
    estimates = learner.algorithm.critic.estimate_values(learner.state.critic, learner.state.policy, batch)
    return np.asarray(estimates.values)[:, 0]


def export_model(learner):
    policy = learner.algorithm.policy
    batch = ValidationBatch((np.zeros((1, 1), np.float32),), np.ones((1, policy.spec.choices), bool))
    return Exporter(policy, Spaces.from_spec(policy.spec)).export(learner.state.policy, {}, batch)


@EVERY_ALGORITHM
@EVERY_COLLECTOR
def test_truncation_bootstraps_the_value(algo, live):
    learner = train_in_memory(ConstantRewardScene(), algo, 80_000, live, discount=0.9)
    assert estimate_values(learner, 0) == pytest.approx([10], abs=0.2)


@EVERY_ALGORITHM
@EVERY_COLLECTOR
def test_a_delayed_reward_is_discounted_and_termination_stops_the_bootstrap(algo, live):
    learner = train_in_memory(Corridor(), algo, 30_000, live, discount=0.5)
    assert estimate_values(learner, 0, 1, 2) == pytest.approx([0.25, 0.5, 1], abs=0.03)


@EVERY_ALGORITHM
@pytest.mark.parametrize("reward_scale", [*(pytest.param(s, marks=pytest.mark.long) for s in (1e-3, 1)), 1e4])
def test_rewards_are_not_clipped_and_their_scale_does_not_matter(algo, reward_scale):
    learner = train_in_memory(TwoOrFive(reward=reward_scale), algo, 40_000)
    assert export_model(learner).act([0]) == 1
    assert estimate_values(learner, 0) == pytest.approx([5 * reward_scale], rel=0.05)


@EVERY_ALGORITHM
@pytest.mark.parametrize(("discount", "optimal_action"), [(0.9, 1), (0.2, 0)])
def test_the_discount_decides_between_an_immediate_and_a_delayed_reward(algo, discount, optimal_action):
    learner = train_in_memory(DelayedRewardScene(), algo, 30_000, discount=discount)
    assert export_model(learner).act([0]) == optimal_action


@EVERY_ALGORITHM
@EVERY_COLLECTOR
def test_hybrid_and_masked_actions_follow_the_observation(algo, live):
    model = export_model(train_in_memory(Mirror(), algo, 60_000, live, learning_rate=2e-3))
    for sign in (-1, 1):
        continuous, discrete = model.act([sign], mask=[1, 1, 1, 1, 0])
        assert continuous == pytest.approx([4.5 + sign], abs=0.25)
        assert discrete.tolist() == [sign > 0, 11]
