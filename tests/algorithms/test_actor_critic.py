"""One-step actor-critic, and the article's CartPole configuration."""

import numpy as np
import pytest
from helpers import create_learner, read_metric_rows, train_small_run

from greenroom.core.spec import Action
from greenroom.core.transition import Decisions
from greenroom.rollout.reward_shaping import RewardShaping
from greenroom.scenes.cartpole import ARTICLE_PRESET, CartPole
from greenroom.training.config import resolve_config

OBSERVATION, NEXT_OBSERVATION = np.array([[0.1, -0.2, 0.05, 0.3], [0.2, 0.1, -0.1, 0.4]], np.float32)


def create_article_learner():
    settings = resolve_config(ARTICLE_PRESET, {"algo": "actor-critic"}).algorithm
    return create_learner(CartPole.spec, "actor-critic", 1, **settings.model_dump())


def create_transition(reward, terminal):
    action = Action(np.zeros((1, 1, 0), np.float32), np.ones((1, 1, 1), np.int32))
    masks, is_done = np.ones((1, 1, 2), bool), np.full((1, 1), terminal)
    decisions = Decisions((OBSERVATION[None, None],), masks, action, np.zeros((1, 1, 1), np.float32))
    rewards = np.full((1, 1), reward, np.float32)
    return decisions.to_experience(rewards, (NEXT_OBSERVATION[None, None],), masks, is_done, is_done)


def run_reference_network(weights, observation):
    """A 4-20-N ReLU network in NumPy."""
    edges = [80, 100, len(weights) - (len(weights) - 100) // 21]
    hidden_weights, hidden_bias, output_weights, output_bias = np.split(np.asarray(weights), edges)
    features = np.maximum(observation @ hidden_weights.reshape(4, 20) + hidden_bias, 0)
    return features @ output_weights.reshape(20, -1) + output_bias


@pytest.mark.parametrize("terminal", [False, True])
def test_one_update_matches_the_article_except_that_termination_stops_the_bootstrap(terminal):
    learner = create_article_learner()
    before = learner.state
    after, metrics = learner.algorithm.update(before, create_transition(1, terminal), learner.make_update_inputs())
    logits = run_reference_network(before.policy.weights, OBSERVATION)
    value = run_reference_network(before.critic.weights, OBSERVATION)
    next_value = run_reference_network(before.critic.weights, NEXT_OBSERVATION)
    td_error = (1 + 0.95 * next_value * (not terminal) - value).item()
    assert metrics["value_loss"] == pytest.approx(td_error**2, rel=1e-4)
    assert metrics["policy_loss"] == pytest.approx(-(logits[1] - np.log(np.exp(logits).sum())) * td_error, rel=1e-4)
    # Adam's first step moves a weight by exactly the learning rate.
    assert np.abs(after.policy.weights - before.policy.weights).max() == pytest.approx(0.001, rel=1e-3)
    assert np.abs(after.critic.weights - before.critic.weights).max() == pytest.approx(0.01, rel=1e-3)


def test_the_target_critic_is_refreshed_every_five_updates():
    learner = create_article_learner()
    state, is_refreshed = learner.state, []
    for _ in range(10):
        state, _ = learner.algorithm.update(state, create_transition(1, False), learner.make_update_inputs())
        is_refreshed.append(np.array_equal(state.critic.weights, state.target_critic.weights))
    assert is_refreshed == [False, False, False, False, True] * 2


def test_the_final_reward_is_replaced_for_training():
    terminal, is_segment_end = np.array([False, True, False]), np.array([False, True, True])
    assert RewardShaping(-20, 20).shape_rewards(np.ones(3), (), (), terminal, is_segment_end).tolist() == [1, -20, 20]


def test_the_article_preset_logs_200_episodes_with_unshaped_returns():
    result = train_small_run("cartpole", algo="actor-critic", evaluate_every_episodes=3, evaluation_episodes=16)
    episodes = [row for row in read_metric_rows() if "return" in row]
    assert [row["episodes"] for row in episodes] == list(range(1, 201))
    assert all(row["return"] == row["length"] <= 200 for row in episodes)
    assert result.steps == sum(row["length"] for row in episodes)
    assert result.score > 150


def test_setting_steps_removes_the_presets_episode_limit():
    assert resolve_config(ARTICLE_PRESET, {"algo": "actor-critic", "steps": 5}).run.episodes is None


def test_it_learns_a_gymnasium_environment():
    assert train_small_run("CartPole-v1", algo="actor-critic", steps=40_000).score > 150
