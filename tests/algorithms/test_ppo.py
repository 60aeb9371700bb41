"""GAE, running statistics, and PPO's objective and update."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import collect_rollout, create_collector, create_learner, train_in_memory, update_learner
from hypothesis import given
from hypothesis import strategies as st
from probes import ConstantRewardScene, Mirror

from greenroom.algorithms import ppo
from greenroom.algorithms.base import evaluate_schedule
from greenroom.algorithms.gae import compute_gae
from greenroom.networks.layers import MIN_ROWS_TO_TRANSPOSE, MLP
from greenroom.networks.normalization import RunningStatistics
from greenroom.networks.settings import NetworkSettings
from greenroom.scenes.beacon import Beacon
from greenroom.scenes.car import Car
from greenroom.scenes.pendulum import Pendulum
from greenroom.training.update_executor import PolicyFirstUpdateExecutor, UpdateExecutor

STEP_COUNT = 7
jitted_gae = jax.jit(compute_gae)


def collect_experience(scene, learner, live=False):
    return collect_rollout(create_collector(scene, learner, 16, live), learner).experience


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("end", range(STEP_COUNT))
def test_gae_equals_the_direct_sum_wherever_an_episode_ends(end, is_terminal):
    rewards, values, next_values = np.random.default_rng(end).normal(size=(3, STEP_COUNT, 1))
    is_segment_end = np.arange(STEP_COUNT)[:, None] == end
    terminated = is_segment_end & is_terminal
    td_errors = (rewards + 0.9 * ~terminated * next_values - values)[:, 0]
    expected = [
        sum((0.9 * 0.8) ** (k - t) * td_errors[k] for k in range(t, end + 1 if t <= end else STEP_COUNT))
        for t in range(STEP_COUNT)
    ]
    advantages = jitted_gae(rewards, values, next_values, terminated, is_segment_end, 0.9, 0.8)
    assert np.ravel(advantages) == pytest.approx(expected, abs=1e-5)


def test_an_advantage_does_not_cross_a_truncation():
    rewards, values, next_values = np.random.default_rng(0).normal(size=(3, STEP_COUNT, 1))
    steps = np.arange(STEP_COUNT)[:, None]
    original, changed = (
        jitted_gae(rewards + bonus, values, next_values, np.zeros_like(steps, bool), steps == 3, 0.9, 0.8)
        for bonus in (0, 9 * (steps > 3))
    )
    assert np.array_equal(original[:4], changed[:4])
    assert not np.allclose(original[4:], changed[4:])


def test_running_statistics_of_small_noise_on_a_large_offset_match_float64():
    data = (1800 + 0.01 * np.random.default_rng(0).normal(size=(200, 64, 3))).astype(np.float32)
    statistics = RunningStatistics.create((3,))
    for batch in data:
        statistics = jax.jit(RunningStatistics.update)(statistics, batch)
    exact = data.reshape(-1, 3).astype(np.float64)
    assert np.asarray(statistics.mean) == pytest.approx(exact.mean(axis=0), abs=1e-3)
    assert np.asarray(statistics.std) == pytest.approx(exact.std(axis=0), rel=0.01)


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=12, max_size=12), st.sampled_from([1, 3, 12]))
def test_running_statistics_do_not_depend_on_the_batch_size(numbers, batch_size):
    statistics = RunningStatistics.create(())
    for batch in np.array(numbers, np.float32).reshape(-1, batch_size):
        statistics = statistics.update(batch)
    assert statistics.std >= 0
    assert float(statistics.std) ** 2 == pytest.approx(np.var(numbers), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("algo", ["ppo", "actor-critic"])
@pytest.mark.parametrize("live", [False, True])
def test_the_normalizers_count_each_transition_once(algo, live):
    learner = train_in_memory(ConstantRewardScene(), algo, 4096, live)
    state = learner.state
    assert state.critic.returns.samples == state.policy.normalizer[0].samples == learner.step_count == 4096


def test_a_rollout_one_step_longer_than_a_minibatch_stays_finite():
    learner = train_in_memory(Mirror(), "ppo", 330, agents=1, rollout=33, minibatch=32)
    assert np.isfinite(learner.state.policy.weights).all()


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("scene", [Mirror(), Pendulum()], ids=["hybrid", "pendulum"])
def test_the_first_ratio_of_every_update_is_one(scene, live):
    learner = create_learner(scene.spec, epochs=1, rollout=16, minibatch=256, learning_rate=0.05)
    collector = create_collector(scene, learner, 16, live)
    for _ in range(4):
        metrics = update_learner(learner, collect_rollout(collector, learner)).metrics
        assert metrics["kl"] == pytest.approx(0, abs=1e-6)
        assert metrics["clipped"] == 0


@pytest.mark.parametrize("algo", ["ppo", "actor-critic"])
def test_the_actor_the_critic_and_the_bootstrap_all_receive_normalized_observations(algo):
    """Shifting the observations and the normalizer together must not change the update."""
    learner = train_in_memory(Pendulum(), algo, 2048)
    algorithm, state, experience = learner.algorithm, learner.state, collect_experience(Pendulum(), learner, live=True)
    shifted_experience = experience._replace(
        observations=(experience.observations[0] + 8,), next_observations=(experience.next_observations[0] + 8,)
    )
    (statistics,) = state.policy.normalizer
    shifted_params = state.policy._replace(normalizer=(statistics._replace(mean=statistics.mean + 8),))
    inputs = algorithm.make_update_inputs(0, np.random.default_rng(0))
    original, _ = algorithm.update(state, experience, inputs)
    shifted, _ = algorithm.update(algorithm.replace_policy_params(state, shifted_params), shifted_experience, inputs)
    assert np.abs(original.policy.weights - state.policy.weights).mean() > 1e-5
    assert np.abs(original.policy.weights - shifted.policy.weights).mean() < 1e-6
    assert np.abs(original.critic.weights - shifted.critic.weights).mean() < 1e-6


def test_a_ratio_beyond_the_clip_range_has_no_gradient():
    learner = create_learner(ConstantRewardScene.spec, epochs=1, entropy=0, rollout=16, minibatch=256, discount=0)
    experience = collect_experience(ConstantRewardScene(), learner)
    is_rewarded = np.asarray(experience.action.discrete[..., 0] == 1)
    experience = experience._replace(rewards={"game": is_rewarded.astype(np.float32)})

    def measure_weight_change(rewarded_ratio):
        log_ratios = np.where(is_rewarded, 1, -1)[..., None] * np.log(rewarded_ratio, dtype=np.float32)
        stale = experience._replace(log_probabilities=experience.log_probabilities - log_ratios)
        state, _ = learner.algorithm.update(learner.state, stale, learner.make_update_inputs())
        return np.abs(state.policy.weights - learner.state.policy.weights).max()

    assert measure_weight_change(1.3) == 0
    assert measure_weight_change(1.1) > 0
    assert measure_weight_change(0.5) > 0


def test_schedules_interpolate_from_one_to_zero():
    values = [evaluate_schedule(name, 0.25) for name in ("constant", "linear", "cosine")]
    assert values == pytest.approx([1, 0.75, 0.85355339])


def test_per_action_clips_each_ratio_separately_and_averages_the_entropy():
    """Two ratios of 1.15 are each within a clip range of 0.2, but their product is not."""
    metrics = {}
    for per_action in (False, True):
        learner = create_learner(Car.spec, epochs=1, rollout=16, minibatch=256, per_action=per_action, action_reach=3)
        experience = collect_experience(Car(), learner)
        stale = experience._replace(log_probabilities=experience.log_probabilities - np.float32(np.log(1.15)))
        _, metrics[per_action] = learner.algorithm.update(learner.state, stale, learner.make_update_inputs())
    assert float(np.std(experience.action.continuous)) == pytest.approx(1 / 3, abs=0.03)
    assert (metrics[False]["clipped"], metrics[True]["clipped"]) == (1, 0)
    assert (metrics[False]["entropy"], metrics[True]["entropy"]) == pytest.approx((2.8379, 1.4189), abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("live", [False, True])
def test_reusing_values_as_next_values_does_not_change_the_update(live, monkeypatch):
    def get_third_update_metrics(min_cost):
        monkeypatch.setattr(ppo, "MIN_COST_TO_REUSE_VALUES", min_cost)
        scene = Pendulum(limit=7)
        learner = create_learner(scene.spec, epochs=2, rollout=40, hidden=[8])
        collector = create_collector(scene, learner, 16, live)
        for _ in range(3):
            result = update_learner(learner, collect_rollout(collector, learner))
        return result.metrics

    assert get_third_update_metrics(0) == pytest.approx(get_third_update_metrics(10**12), rel=1e-3, abs=1e-6)


def test_a_transposed_batch_has_the_gradient_of_its_rows():
    network = MLP([5, 16, 16, 3], 1, NetworkSettings(), np.random.default_rng(0))
    batch = np.random.default_rng(1).normal(size=(2 * MIN_ROWS_TO_TRANSPOSE, 5))

    def compute_loss(network, batch, chunk_count):
        return sum((network(chunk) ** 2).sum() for chunk in jnp.split(batch, chunk_count))

    compute_gradient = jax.jit(jax.grad(compute_loss, argnums=(0, 1)), static_argnums=2)
    transposed, chunked = compute_gradient(network, batch, 1), compute_gradient(network, batch, 4)
    for actual, expected in zip(jax.tree.leaves(transposed), jax.tree.leaves(chunked), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_split_update_in_either_order_equals_the_sequential_one():
    learner = create_learner(Mirror.spec, epochs=2, rollout=16, hidden=[8])
    arguments = learner.state, collect_experience(Mirror(), learner), learner.make_update_inputs()
    split_update = learner.algorithm.create_split_update(*arguments)
    split_update.update_critic()
    params = split_update.update_actor()
    state, metrics = learner.algorithm.update(*arguments)
    assert split_update.is_policy_final
    np.testing.assert_equal(*jax.device_get(((params, *split_update.finish()), (state.policy, state, metrics))))


def test_collecting_while_the_critic_trains_does_not_change_the_result():
    def train_with(executor_class, report_interval):
        learner = create_learner(Beacon().spec, agents=4, rollout=8, epochs=1, hidden=[8], steps=96)
        learner.report_interval = report_interval
        collector, executor = create_collector(Beacon(), learner, 4, live=True), executor_class(learner)
        policy_weights = []
        while learner.progress < 1:
            executor.run_update(collect_rollout(collector, learner))
            policy_weights.append(learner.state.policy.weights)
        executor.finish_pending_update()
        return jax.device_get((learner.update_count, policy_weights, learner.state.critic.weights))

    np.testing.assert_equal(train_with(PolicyFirstUpdateExecutor, 10**6), train_with(UpdateExecutor, None))


def test_recomputed_advantages_change_the_actor_but_not_the_critic():
    settings = {"epochs": 2, "rollout": 16, "minibatch": 128, "hidden": [4], "learning_rate": 0.05}
    learners = [create_learner(Pendulum.spec, recompute_advantages=value, **settings) for value in (False, True)]
    experience = collect_experience(Pendulum(), learners[0])
    plain, recomputed = (
        learner.algorithm.update(learner.state, experience, learner.make_update_inputs())[0] for learner in learners
    )
    assert recomputed.critic_optimizer_state.count == recomputed.actor_optimizer_state.count == 4
    assert np.asarray(recomputed.critic.weights) == pytest.approx(np.asarray(plain.critic.weights), abs=1e-5)
    assert np.abs(recomputed.policy.weights - plain.policy.weights).max() > 1e-3
