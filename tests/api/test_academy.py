"""Collectors and evaluation record exactly the transitions and episodes that the environment produced."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import collect_rollout, create_collector, create_learner
from hypothesis import given
from hypothesis import strategies as st
from probes import ConstantRewardScene
from toy_games import Counter, Endless

from greenroom.brains.base import RandomBrain
from greenroom.core.spaces import Spaces
from greenroom.core.spec import DEFAULT_BEHAVIOR, EXTRINSIC_REWARD, Branch, Sensor, Spec
from greenroom.core.transition import Episodes
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.environments.base import Environment
from greenroom.environments.registry import find_target
from greenroom.rollout.episode_runner import evaluate_brain
from greenroom.rollout.step_collector import StepCollector


def create_environment(source):
    return find_target(source).create_target({}).create_environment(2)


def collect_rollouts(collector, learner, rollout_count):
    return [collect_rollout(collector, learner) for _ in range(rollout_count)]


def evaluate_random_brain(environment, episode_count, episode_limit):
    brain = RandomBrain().attach(Spaces.from_spec(environment.specs[DEFAULT_BEHAVIOR]))
    return evaluate_brain(brain, environment, episode_count, np.random.default_rng(0), episode_limit)


@pytest.mark.parametrize("mode", [None, *AutoresetMode], ids=str)
def test_autoreset_modes_store_identical_transitions(mode):
    def create_vector_environment():
        return SyncVectorEnv([lambda: Counter(reuse=False)] * 2, autoreset_mode=mode)

    environment = create_environment(Counter if mode is None else create_vector_environment)
    learner = create_learner(environment.specs[DEFAULT_BEHAVIOR], agents=2, rollout=7)
    rollouts = collect_rollouts(StepCollector(environment, 0), learner, 3)
    episodes = Episodes.concatenate([rollout.episodes for rollout in rollouts])

    def get_column(select_field):
        return np.concatenate([select_field(rollout.experience)[:, 1] for rollout in rollouts]).tolist()

    expected = [divmod(row, 3) for row in range(21)]
    assert get_column(lambda batch: batch.observations[0]) == [[episode, step] for episode, step in expected]
    assert get_column(lambda batch: batch.next_observations[0]) == [[episode, step + 1] for episode, step in expected]
    assert get_column(lambda batch: batch.action.discrete) == [[step] for _, step in expected]
    assert get_column(lambda batch: batch.rewards[EXTRINSIC_REWARD]) == [1] * 21
    assert get_column(lambda batch: batch.is_segment_end) == [step == 2 for _, step in expected]
    assert get_column(lambda batch: batch.terminal) == [step == 2 and episode % 2 == 0 for episode, step in expected]
    assert episodes.returns.tolist() == episodes.lengths.tolist() == [3] * 14
    assert episodes.success_rate == 4 / 7


def test_scan_collector_episode_statistics_are_correct_after_first_episode():
    learner = create_learner(ConstantRewardScene.spec, agents=2, rollout=7)
    collector = create_collector(ConstantRewardScene(limit=3), learner, 2, live=False)
    episodes = Episodes.concatenate([rollout.episodes for rollout in collect_rollouts(collector, learner, 3)])
    assert episodes.returns.tolist() == episodes.lengths.tolist() == [3] * 14


class RaggedEnvironment(Environment):
    """Two behaviors, one of which appears late. Agents request decisions, end and are abandoned at random.

    An agent observes `(episode_id, decision_count)`, and its reward equals `decision_count`.
    """

    agent_count = 4
    specs = dict.fromkeys(["early", "late"], Spec((Sensor("count", (2,)),), branches=(Branch(2),)))

    def reset(self, seed, once=False):
        self.rng, self.episodes, self.request_counts = np.random.default_rng(seed), {}, {}
        self.next_episode_id = self.step_count = 0
        return self.step({})

    def step(self, actions):
        assert {name: len(action.discrete) for name, action in actions.items()} == self.request_counts
        self.step_count += 1
        turns = {name: self.create_turn(name) for name in self.specs if name == "early" or self.step_count > 5}
        self.request_counts = {name: len(turn.requests.slots) for name, turn in turns.items()}
        return turns

    def create_turn(self, name):
        ending_rows, request_rows, abandoned_slots = [], [], []
        for slot in range(9):
            if self.rng.random() < 0.03 and self.episodes.pop((name, slot), None):
                abandoned_slots.append(slot)
            if self.rng.random() < 0.15:
                ending_rows.append((slot, *self.episodes.pop((name, slot), (-1, 0))))
            if self.rng.random() < 0.4:
                self.next_episode_id += 1
                episode_id, decision_count = self.episodes.get((name, slot), (self.next_episode_id, 0))
                request_rows.append((slot, episode_id, decision_count))
                self.episodes[name, slot] = episode_id, decision_count + 1
        ending_count = len(ending_rows)
        endings = Endings(*split_columns(ending_rows), np.ones(ending_count, bool), np.full(ending_count, np.nan))
        requests = Requests(*split_columns(request_rows), np.ones((len(request_rows), 2), bool))
        return Turn(endings, requests, np.array(abandoned_slots, int))


def split_columns(rows):
    """Convert `(slot, episode_id, decision_count)` rows to slots, observations and rewards."""
    table = np.array(rows, int).reshape(-1, 3)
    return table[:, 0], (table[:, 1:].astype(np.float32),), table[:, 2].astype(float)


RAGGED_LEARNERS = {name: create_learner(spec, agents=4, rollout=3) for name, spec in RaggedEnvironment.specs.items()}


@given(st.integers(0, 10**6))
def test_ragged_agents_of_several_behaviors_are_packed_without_loss_or_mixing(seed):
    batches_by_behavior = {name: [] for name in RAGGED_LEARNERS}
    collector = StepCollector(RaggedEnvironment(), seed)
    while min(map(len, batches_by_behavior.values())) < 8:
        for name, rollout in collector.collect_rollouts(RAGGED_LEARNERS, lambda: False).items():
            batches_by_behavior[name].append(rollout.experience)
            lengths = rollout.episodes.lengths
            assert (rollout.episodes.returns == lengths * (lengths + 1) / 2).all()
    for batches in batches_by_behavior.values():
        counts_by_episode = {}
        for batch in batches:
            (observations,), (next_observations,) = batch.observations, batch.next_observations
            assert observations.shape == (3, 4, 2)
            assert (next_observations == observations + np.array([0, 1])).all()
            assert (batch.rewards[EXTRINSIC_REWARD] == next_observations[..., 1]).all()
            assert ((next_observations[:-1] == observations[1:]).all(axis=2) == ~batch.is_segment_end[:-1]).all()
            for episode_id, decision_count in observations.reshape(-1, 2):
                counts_by_episode.setdefault(episode_id, []).append(decision_count)
        assert all(sorted(counts) == list(range(len(counts))) for counts in counts_by_episode.values())


@pytest.mark.parametrize("mode", AutoresetMode, ids=str)
def test_evaluation_takes_equally_many_short_and_long_episodes(mode):
    factories = [lambda limit=limit: gymnasium.wrappers.TimeLimit(Endless(), limit) for limit in (1, 100)]
    evaluation = evaluate_random_brain(create_environment(SyncVectorEnv(factories, autoreset_mode=mode)), 10, 1000)
    assert sorted(evaluation.episodes.returns) == [1] * 5 + [100] * 5


def test_endless_episode_is_truncated_and_counted():
    evaluation = evaluate_random_brain(create_environment(Endless), 3, 50)
    assert (evaluation.mean_return, evaluation.truncated_count) == (50, 3)
    assert evaluation.episodes.lengths.tolist() == [50] * 3
