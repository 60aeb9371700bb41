"""Recurrent policies, across episode ends, asynchronous agents and updates."""

import numpy as np
import pytest
from helpers import collect_rollout, create_collector, create_learner, train_small_run, update_learner
from probes import Mirror

import greenroom
from greenroom import Outcome
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.rollout.behavior_collector import BehaviorCollector

RECURRENT_SETTINGS = {"memory": 8, "sequence": 8, "hidden": [8], "epochs": 1, "minibatch": 64}


class MultiStepMirror(Mirror):
    limit: int = 11

    def step(self, state, action, key):
        return Outcome(0.5 - state, super().step(state, action, key).reward, action[1][0] + action[1][1] == 12)


def assert_ratios_are_one(metrics):
    """With one gradient step per update, the ratios come from the weights that collected the rollout."""
    assert (metrics["kl"], metrics["clipped"]) == pytest.approx((0, 0), abs=1e-7)


@pytest.mark.parametrize("live", [False, True])
def test_unrolling_a_rollout_reproduces_its_log_probabilities(live):
    learner = create_learner(Mirror.spec, agents=4, rollout=16, learning_rate=0.1, **RECURRENT_SETTINGS)
    collector = create_collector(MultiStepMirror(), learner, 4, live)
    for update_index in range(4):
        rollout = collect_rollout(collector, learner)
        assert_ratios_are_one(update_learner(learner, rollout).metrics)
        has_state = np.abs(rollout.experience.memory).sum(axis=2) > 0
        is_segment_end = np.asarray(rollout.experience.is_segment_end)
        assert not has_state[1:][is_segment_end[:-1]].any()
        assert has_state[1:][~is_segment_end[:-1]].all()
        assert has_state[0].any() == (update_index > 0)


def test_asynchronous_agents_keep_separate_recurrent_states():
    learner = create_learner(
        Mirror.spec, agents=1, rollout=64, learning_rate=1e-30, normalize_observations=False, **RECURRENT_SETTINGS
    )
    params, rng = learner.state.policy, np.random.default_rng(0)
    learner.state = learner.algorithm.replace_policy_params(learner.state, params._replace(weights=3 * params.weights))
    collector = BehaviorCollector(learner, rng)

    def sample_agents(probability):
        slots = np.flatnonzero(rng.random(7) < probability)
        return slots, (rng.normal(size=(len(slots), 1)).astype(np.float32),), np.zeros(len(slots))

    while learner.update_count < 4:
        ended, requesting = sample_agents(0.1), sample_agents(0.5)
        endings = Endings(*ended, np.ones(len(ended[0]), bool), np.zeros(len(ended[0])))
        requests = Requests(*requesting, np.ones((len(requesting[0]), 5), bool))
        collector.record_turn(Turn(endings, requests, sample_agents(0.03)[0]))
        if rollout := collector.pop_rollout():
            assert_ratios_are_one(update_learner(learner, rollout).metrics)
        collector.select_actions(requests)


@pytest.mark.parametrize("algo", ["ppo", pytest.param("sac", marks=pytest.mark.long)])
def test_signpost_is_solved_with_memory(algo):
    assert train_small_run("signpost", algo=algo, final_episodes=200).success_rate >= 0.95
    model = greenroom.load("run")
    for side in (1, -1, -1, 1):
        model.reset()
        actions = [model.act(observation) for observation in [[side, 0], *[[0, 0]] * 7, [0, 1]]]
        assert actions[-1] == (side > 0)


@pytest.mark.long
def test_signpost_stays_at_chance_without_memory():
    assert train_small_run("signpost", memory=None, final_episodes=1000).success_rate == pytest.approx(0.5, abs=0.06)
