"""Evaluates exported models during training, and keeps the best."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from greenroom.brains.base import Brain, RandomBrain
from greenroom.brains.model import Model
from greenroom.core.transition import Episodes, Experience
from greenroom.environments.base import Environment
from greenroom.networks.policy import PolicyParams
from greenroom.rollout.base import Learner
from greenroom.rollout.episode_runner import Evaluation, evaluate_brain
from greenroom.training.config import RunSettings
from greenroom.training.return_statistics import compute_z_score, get_tolerance
from greenroom.utils.seeding import RandomStream, create_generator

DEFAULT_EVALUATION_COUNT = 20
CHANGE_Z_SCORE = 3
"""Standard errors by which a policy's return must differ after a resume to show that the environment has changed."""

logger = logging.getLogger(__name__)


class PolicySnapshot(NamedTuple):
    params: PolicyParams
    step_count: int


@dataclass
class EvaluationState:
    """Stored in checkpoints under these field names."""

    best_score: float = -math.inf
    best_success_rate: float | None = None
    best_step: int = 0
    confirmed_score: float = -math.inf
    """The best model's score on further episodes, measured only once it has reached `until`."""
    evaluated_step: int = 0
    evaluated_episode: int = 0
    evaluation_cost: int = 0
    """The environment steps that the latest evaluation took."""
    recent_returns: list[float] = field(default_factory=list)
    best_returns: list[float] = field(default_factory=list)
    """Training returns, now and when the best model was exported. Only `TrainingReturnEvaluator` uses them."""
    resumed_returns: list[float] = field(default_factory=list)
    """`recent_returns` at a resume, while the best model is one that has not played since."""


class Evaluator(ABC):
    scored_on: str
    """Completes "scored on N ..." in a result."""
    is_independent_of_training: ClassVar[bool] = True
    """If so, each evaluation gets a row of metrics and each new best model a checkpoint."""

    best_model: Model

    def __init__(self, settings: RunSettings, learner: Learner, keeps_latest: bool) -> None:
        """`keeps_latest` is for opponents that change too, where an earlier score says nothing about a later policy."""
        self._settings, self._learner, self._keeps_latest = settings, learner, keeps_latest
        self.state, self.reward_threshold = EvaluationState(), settings.until

    @property
    def has_reached_threshold(self) -> bool:
        return self.reward_threshold is not None and self.state.confirmed_score >= self.reward_threshold

    @property
    def best_score_so_far(self) -> float:
        return self.state.best_score

    @abstractmethod
    def is_due(self) -> bool:
        """Depends on steps alone, never on the clock, so that a run is reproducible."""

    @abstractmethod
    def evaluate_model(self, model: Model) -> Evaluation:
        """Evaluate the model of `get_candidate()`, and keep it if it is the best."""

    @abstractmethod
    def evaluate_best_model(self, episode_count: int) -> Evaluation:
        """Return the evaluation that the run reports."""

    @abstractmethod
    def resume(self, newer_model: Model | None, export_latest_model: Callable[[], Model]) -> bool:
        """Revise the restored scores for the environment as it is now. Return whether that may have changed.

        `newer_model` became the best after the checkpoint was written, at a stop.
        """

    def evaluate_random_play(self, episode_count: int) -> Evaluation | None:
        """Play the episodes of `evaluate_best_model` with random actions, if the target allows that."""
        return None

    def get_candidate(self) -> PolicySnapshot | None:
        """Return the policy to evaluate next, or None for the current one."""
        return None

    def record_update(self, episodes: Episodes, has_new_policy: bool) -> None:  # noqa: B027
        pass

    def discard_scores(self) -> None:  # noqa: B027
        """Called when the training task changes, as at a new lesson."""

    def get_logged_evaluation(self, evaluation: Evaluation | None) -> Evaluation | None:
        return evaluation


class _ModelEvaluator(Evaluator):
    """Runs the exported file."""

    @abstractmethod
    def _run_model(self, model: Model, episode_count: int, rng: np.random.Generator) -> Evaluation: ...

    def is_due(self) -> bool:
        settings, state, learner = self._settings, self.state, self._learner
        if settings.evaluate_every_episodes:
            return learner.episode_count - state.evaluated_episode >= settings.evaluate_every_episodes
        growth_rate, cost_factor = (1.0, 2.0) if self.reward_threshold is None else (0.2, 0.5)
        max_interval = learner.step_budget / (settings.evaluations or DEFAULT_EVALUATION_COUNT)
        interval = min(max_interval, growth_rate * state.evaluated_step)
        interval = interval if settings.evaluations else max(interval, cost_factor * state.evaluation_cost)
        return learner.step_count - state.evaluated_step >= interval

    def evaluate_model(self, model: Model) -> Evaluation:
        """Every evaluation uses the same seeds, so that chance does not select the model. Ties go to the later one."""
        state, learner = self.state, self._learner
        evaluation = self._run_selection(model)
        self._keep_if_best(model, evaluation)
        state.evaluated_step, state.evaluated_episode = learner.step_count, learner.episode_count
        state.evaluation_cost = int(evaluation.episodes.lengths.sum())
        return evaluation

    def evaluate_best_model(self, episode_count: int) -> Evaluation:
        return self._run_model(self.best_model, episode_count, self._create_final_generator())

    def resume(self, newer_model: Model | None, export_latest_model: Callable[[], Model]) -> bool:
        """An unchanged environment repeats the saved score, and then the state stays exactly as it was saved."""
        state, evaluation = self.state, self._run_selection(self.best_model)
        saved_score, returns = state.best_score, evaluation.episodes.returns
        if has_changed := abs(evaluation.mean_return - saved_score) > get_tolerance(returns):
            state.best_score = -math.inf
            self._keep_if_best(self.best_model, evaluation)
        if newer_model:
            self._keep_if_best(newer_model, self._run_selection(newer_model))
        if has_changed and not self.has_reached_threshold and state.best_step < self._learner.step_count:
            latest_model = export_latest_model()
            self._keep_if_best(latest_model, self._run_selection(latest_model))
        if has_changed and abs(compute_z_score(returns, [saved_score] * 2)) > CHANGE_Z_SCORE:
            message = "The saved best policy scored %.4g, and scores %.4g on the environment as it is now."
            logger.warning(message, saved_score, evaluation.mean_return)
        return has_changed

    def _run_selection(self, model: Model) -> Evaluation:
        return self._run_model(model, self._settings.evaluation_episodes, create_generator(RandomStream.SELECTION))

    def _create_final_generator(self) -> np.random.Generator:
        return create_generator(RandomStream.FINAL, self._learner.seed)

    def _keep_if_best(self, model: Model, evaluation: Evaluation) -> None:
        state, learner, confirmed_score, is_confirmed = self.state, self._learner, -math.inf, False
        if self.reward_threshold is not None and evaluation.mean_return >= self.reward_threshold:
            rng = create_generator(RandomStream.CONFIRMATION, learner.seed, learner.update_count)
            confirmed_score = self._run_model(model, self._settings.final_episodes, rng).mean_return
            is_confirmed = confirmed_score >= self.reward_threshold
        if self._keeps_latest or is_confirmed or evaluation.mean_return >= state.best_score:
            self.best_model, state.best_score, state.best_step = model, evaluation.mean_return, model.metadata["steps"]
            state.confirmed_score, state.best_success_rate = confirmed_score, evaluation.episodes.success_rate


class EpisodeEvaluator(_ModelEvaluator):
    scored_on = "fresh episodes"

    def __init__(
        self, settings: RunSettings, learner: Learner, keeps_latest: bool, environment: Environment, episode_limit: int
    ) -> None:
        super().__init__(settings, learner, keeps_latest)
        self._environment, self._episode_limit = environment, episode_limit

    def evaluate_random_play(self, episode_count: int) -> Evaluation:
        brain = RandomBrain(self._learner.seed).attach(self.best_model.spaces)
        return self._run_model(brain, episode_count, self._create_final_generator())

    def _run_model(self, model: Brain, episode_count: int, rng: np.random.Generator) -> Evaluation:
        return evaluate_brain(model, self._environment, episode_count, rng, self._episode_limit)


class DemonstrationEvaluator(_ModelEvaluator):
    scored_on = "held-out steps, as minus their error"

    def __init__(self, settings: RunSettings, learner: Learner, held_out_data: Experience) -> None:
        super().__init__(settings, learner, keeps_latest=False)
        self._data = held_out_data

    def _run_model(self, model: Model, episode_count: int, rng: np.random.Generator) -> Evaluation:
        """The error of a step is the squared error of its continuous actions, plus 1 for each wrong discrete one."""
        data, errors = self._data, []
        batch_size = 1 if model.has_memory else 256
        model.reset()
        for rows in (slice(start, start + batch_size) for start in range(0, len(data.is_segment_end), batch_size)):
            observations = tuple(np.asarray(sensor[rows]) for sensor in data.observations)
            continuous, discrete = model.compute_actions(observations, np.asarray(data.masks[rows]))
            squared_errors = np.square(continuous - data.action.continuous[rows].clip(-1, 1)).sum(axis=1)
            errors.append(squared_errors + (discrete != data.action.discrete[rows]).sum(axis=1))
            if data.is_segment_end[rows][-1]:
                model.reset()
        return create_evaluation(-np.concatenate(errors), episode_length=1)


def create_evaluation(returns: np.ndarray, episode_length: int) -> Evaluation:
    return Evaluation(Episodes(returns, np.full(len(returns), episode_length), np.full(len(returns), np.nan)), 0)
