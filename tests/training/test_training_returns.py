"""The window of training returns that scores a Unity game, on synthetic episodes."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

from greenroom.core.transition import Episodes
from greenroom.training.config import RunSettings
from greenroom.training.training_return_evaluator import TrainingReturnEvaluator


class SyntheticRun:
    """Each policy is represented by the number of updates that produced it."""

    def __init__(self, agent_count=1, until=None):
        self.learner = SimpleNamespace(
            state=SimpleNamespace(policy=0), step_count=0, episode_count=0, step_budget=10**5, progress=0
        )
        self._arguments = RunSettings(until=until), self.learner, False, agent_count
        self.evaluator = TrainingReturnEvaluator(*self._arguments)

    def play_and_update(self, returns, episode_length):
        learner, evaluator, count = self.learner, self.evaluator, len(returns)
        learner.state.policy += 1
        learner.step_count += count * episode_length
        learner.episode_count += count
        episodes = Episodes(np.array(returns, float), np.full(count, episode_length), np.full(count, np.nan))
        evaluator.record_update(episodes, has_new_policy=True)
        if evaluator.is_due():
            policy, steps = evaluator.get_candidate() or (learner.state.policy, learner.step_count)
            evaluator.evaluate_model(SimpleNamespace(policy=policy, metadata={"steps": steps}))

    def play_phase(self, mean, update_count, episode_count=50, episode_length=20):
        for _ in range(update_count):
            noise = np.random.default_rng(self.learner.state.policy).normal(0, 0.3, episode_count)
            self.play_and_update(mean + noise, episode_length)

    def resume(self):
        saved, self.evaluator = self.evaluator, TrainingReturnEvaluator(*self._arguments)
        self.evaluator.state, self.evaluator.best_model = copy.deepcopy(saved.state), saved.best_model
        self.evaluator.resume(None, None)

    def get_score(self):
        return self.evaluator.evaluate_best_model(0).mean_return


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize(("agent_count", "final_episode_count"), [(1, 6), (12, 36)])
def test_long_episodes_score_the_final_policy(agent_count, final_episode_count, scale):
    run, rng = SyntheticRun(agent_count, until=95 * scale), np.random.default_rng(0)
    for mean in np.geomspace(2, 50, 100):
        episode_return = min(rng.exponential(mean), 100)
        run.play_and_update([episode_return * scale], int(10 * episode_return) + 1)
    assert not run.evaluator.has_reached_threshold
    for _ in range(final_episode_count):
        run.play_and_update([100 * scale], 1000)
    assert run.get_score() == pytest.approx(100 * scale, rel=0.03)
    assert run.evaluator.has_reached_threshold


@pytest.mark.parametrize(("success_rate", "episode_length"), [(0.1, 1000), (0.5, 1000), (0.5, 5)])
def test_lucky_streak_neither_selects_nor_stops(success_rate, episode_length):
    run, rng = SyntheticRun(until=success_rate + 0.3), np.random.default_rng(1)
    for _ in range(400):
        run.play_and_update(rng.random(2) < success_rate, episode_length)
        assert not run.evaluator.has_reached_threshold
    assert run.get_score() == pytest.approx(success_rate, abs=0.16)


def test_window_covers_all_agents_when_episodes_end_in_order_of_success():
    run = SyntheticRun(agent_count=400, until=0.9)
    for episode_return in [1, 0] * 4:
        run.play_and_update([episode_return] * 200, 50)
    assert (run.get_score(), run.evaluator.has_reached_threshold) == (0.5, False)


def test_update_that_destroys_the_policy_is_not_the_best_model():
    run = SyntheticRun()
    for episode_return in [100] * 6 + [3] * 6:
        run.play_and_update([episode_return] * 12, 1000)
    assert (run.get_score(), run.evaluator.best_model.policy) == (100, 5)


@pytest.mark.parametrize(
    ("before", "after", "expected_score"),
    [([4], [0, 3], 3), ([4, 2], [0, 3], 3), ([4, 2], [2, 3], 3), ([4, 2], [2, 2], 4)],
    ids=["changed", "changed after a collapse", "changed with equal chance returns", "unchanged after a collapse"],
)
def test_resume_scores_the_game_as_it_is_now(before, after, expected_score):
    run = SyntheticRun()
    for mean in before:
        run.play_phase(mean, 6)
    run.resume()
    for mean in after:
        run.play_phase(mean, 6)
    assert run.get_score() == pytest.approx(expected_score, abs=0.15)


def test_score_on_a_plateau_is_not_the_maximum_window():
    run = SyntheticRun()
    run.play_phase(1, 300)
    assert np.mean(run.evaluator.state.best_returns) > 1.06
    assert run.get_score() == pytest.approx(1, abs=0.05)


def test_until_is_confirmed_again_after_a_resume():
    run = SyntheticRun(until=3.5)
    run.play_phase(4, 2)
    assert run.evaluator.has_reached_threshold
    run.resume()
    for mean, expected in ((1, False), (4, True)):
        assert not run.evaluator.has_reached_threshold
        run.play_phase(mean, 2)
        assert run.evaluator.has_reached_threshold == expected


def test_easier_lesson_does_not_keep_the_best_model():
    run = SyntheticRun()
    run.play_phase(9, 4)
    run.evaluator.discard_scores()
    run.play_phase(2, 4)
    assert run.get_score() == pytest.approx(2, abs=0.15)
