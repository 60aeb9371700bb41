"""Selects the best model of a Unity game by its training returns."""

import math
from collections.abc import Callable

import numpy as np

from greenroom.brains.model import Model
from greenroom.core.transition import Episodes
from greenroom.rollout.base import Learner
from greenroom.rollout.episode_runner import Evaluation
from greenroom.training.config import RunSettings
from greenroom.training.evaluation import CHANGE_Z_SCORE, Evaluator, PolicySnapshot, create_evaluation
from greenroom.training.return_statistics import (
    MIN_WINDOW_EPISODES,
    MIN_WINDOW_STEPS,
    compute_z_score,
    find_stationary_window,
)


class TrainingReturnEvaluator(Evaluator):
    """For a game that cannot pause training for evaluations: selects by a window of the latest training episodes.

    The window is `final_episodes` long, and is cut at the last significant change of the mean return.
    """

    scored_on = "recent training episodes"
    is_independent_of_training = False

    def __init__(self, settings: RunSettings, learner: Learner, keeps_latest: bool, agent_count: int = 1) -> None:
        super().__init__(settings, learner, keeps_latest)
        # Fewer episodes than agents would be selected by their length.
        self._agent_count, self._capacity = agent_count, max(settings.final_episodes, 2 * agent_count)
        self._history = Episodes.concatenate([])
        self._current_policy: PolicySnapshot | None = None
        self._previous_policy: PolicySnapshot | None = None
        self._has_new_policy = False
        self._episodes_since_update = 0
        self._best_window_start = -math.inf
        """The index in the run of the first of `best_returns`."""

    @property
    def best_score_so_far(self) -> float:
        return max(self.state.best_score, self._evaluate_recent_returns().mean_return)

    def record_update(self, episodes: Episodes, has_new_policy: bool) -> None:
        state, learner = self.state, self._learner
        self._has_new_policy = has_new_policy
        self._episodes_since_update = 0 if has_new_policy else self._episodes_since_update + len(episodes.returns)
        if has_new_policy or self._current_policy is None:
            self._previous_policy = self._current_policy
            self._current_policy = PolicySnapshot(learner.state.policy, learner.step_count)
        if not len(episodes.returns):
            return
        self._history = history = Episodes.concatenate([self._history, episodes]).select(slice(-self._capacity, None))
        start = find_stationary_window(history.returns, history.lengths, self._agent_count)
        state.recent_returns = history.returns[start:].tolist()
        has_changed = abs(compute_z_score(state.recent_returns, state.resumed_returns)) > CHANGE_Z_SCORE
        if has_changed and self._get_selection_score() > -math.inf:
            state.best_score = -math.inf

    def is_due(self) -> bool:
        # An off-policy algorithm updates every few steps, and an export each time would cost more than the updates.
        interval = min(1000, self._learner.step_budget // 100)
        is_time = self._learner.step_count - self.state.evaluated_step >= interval
        return self._has_new_policy and is_time and self._is_best()

    def get_candidate(self) -> PolicySnapshot | None:
        """Return the policy before the latest update if it played most of the window: the update is unmeasured."""
        has_played = 2 * self._episodes_since_update >= len(self.state.recent_returns)
        is_scored = not self._keeps_latest and self._get_selection_score() > -math.inf
        return self._previous_policy if is_scored and not has_played else None

    def evaluate_model(self, model: Model) -> Evaluation:
        state = self.state
        if self._is_best():
            self.best_model, state.best_step, state.best_returns = model, model.metadata["steps"], state.recent_returns
            state.best_score = state.confirmed_score = self._get_selection_score()
            self._best_window_start = self._learner.episode_count - len(state.recent_returns)
            self.scored_on, state.resumed_returns = TrainingReturnEvaluator.scored_on, []
        state.evaluated_step = self._learner.step_count
        return self._evaluate_recent_returns()

    def evaluate_best_model(self, episode_count: int) -> Evaluation:
        """The best window is a maximum and so biased upward. A later one replaces it unless it is clearly lower."""
        best, latest = self.state.best_returns, self.state.recent_returns
        later_episode_count = self._learner.episode_count - self._best_window_start - len(best)
        is_independent = len(best) <= len(latest) <= later_episode_count < math.inf
        is_equivalent = is_independent and abs(compute_z_score(best, latest)) < CHANGE_Z_SCORE
        return create_evaluation(np.array(latest if is_equivalent else best), episode_length=0)

    def resume(self, newer_model: Model | None, export_latest_model: Callable[[], Model]) -> bool:
        """Only the latest policy plays, so its new returns replace the saved score, unless the best was far better.

        Then the saved score stands only while the latest policy's returns stay as they were before the resume.
        """
        state = self.state
        self.scored_on = "training episodes before the resume"
        if newer_model:
            self.best_model, state.best_step = newer_model, newer_model.metadata["steps"]
            state.best_returns, state.best_score = state.recent_returns, self._evaluate_recent_returns().mean_return
        if self._learner.progress >= 1:
            return False
        latest_returns, state.confirmed_score = state.resumed_returns or state.recent_returns, -math.inf
        # The best window is the maximum of many, which by chance is about 2 standard errors above the others.
        if compute_z_score(state.best_returns, latest_returns) > CHANGE_Z_SCORE + 1:
            state.resumed_returns = latest_returns
        else:
            state.best_score = -math.inf
        return True

    def discard_scores(self) -> None:
        self._history, self.state.best_score = Episodes.concatenate([]), -math.inf

    def get_logged_evaluation(self, evaluation: Evaluation | None) -> Evaluation:
        return self._evaluate_recent_returns()

    def _evaluate_recent_returns(self) -> Evaluation:
        return create_evaluation(np.array(self.state.recent_returns), episode_length=0)

    def _get_selection_score(self) -> float:
        """Return the window's mean, less the additional sampling error of a short one. Too short a one has no score."""
        history, returns = self._history, self.state.recent_returns
        min_count = min(max(2 * MIN_WINDOW_EPISODES, 2 * self._agent_count), self._capacity)
        is_long_enough = len(history.returns) == self._capacity or history.lengths.sum() >= MIN_WINDOW_STEPS
        if len(history.returns) < min_count or not is_long_enough:
            return -math.inf
        return float(np.mean(returns) - 3 * np.std(returns) * (len(returns) ** -0.5 - self._capacity**-0.5))

    def _is_best(self) -> bool:
        state, score = self.state, self._get_selection_score()
        if not len(self._history.returns):  # A scored model is not replaced before an episode has ended.
            return not state.best_returns
        # A window that has grown to contain the best one measures the same policy more precisely.
        window_start = self._learner.episode_count - len(state.recent_returns)
        is_superseded = (
            len(state.recent_returns) == len(self._history.returns) and window_start <= self._best_window_start
        )
        is_confirmed = self.reward_threshold is not None and score >= self.reward_threshold
        return self._keeps_latest or is_superseded or is_confirmed or score >= state.best_score
