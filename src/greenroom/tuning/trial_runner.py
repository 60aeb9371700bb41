"""Trains one run at a time inside a worker, in short intervals, so that the search can prune it between them."""

import logging
import pickle
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from greenroom.core.transition import Episodes
from greenroom.environments.registry import TargetReference
from greenroom.training.run_directory import WORKER_DIRECTORY_PREFIX, RunDirectory

if TYPE_CHECKING:
    from greenroom.brains.model import Model
    from greenroom.environments.factory import Target

UNTRAINED_MODEL_NAME = "untrained.onnx"


class TrialReport(NamedTuple):
    steps: int
    step_budget: int
    is_finished: bool
    score: float
    success_rate: float | None
    """Both are of the best evaluation so far."""


class TrialRunner:
    def __init__(self, reference: TargetReference, temporary_root: Path | None = None) -> None:
        logging.getLogger("greenroom").setLevel(logging.ERROR)
        self._reference, self._temporary_root, self._resources = reference, temporary_root, ExitStack()

    def start_trial(self, serialized_config: bytes, seconds: float | None, max_steps: int | None) -> None:
        """With `seconds`, the step budget is whatever fits in that time, up to `max_steps`.

        The configuration comes from `serialize_for_worker`, because it may contain the user's encoder.
        """
        from greenroom.training.builder import open_run

        self.close()
        self._start_time, self._time_budget, self._max_steps = time.perf_counter(), seconds, max_steps
        self._elapsed_seconds = 0.0
        self._first_update: tuple[float, int] | None = None
        directory = tempfile.TemporaryDirectory(
            prefix=WORKER_DIRECTORY_PREFIX, dir=self._temporary_root, ignore_cleanup_errors=True
        )
        self._run_directory = RunDirectory(self._resources.enter_context(directory))
        config = pickle.loads(serialized_config)
        self._run = self._resources.enter_context(open_run(self._reference, config, self._run_directory))
        self._trainer = self._run.best_trainer
        self._trainer.is_search_trial = seconds is not None  # Otherwise `steps` sets its length, as in `train`.

    def train_for(self, seconds: float) -> TrialReport:
        start_time, learner, evaluator = time.perf_counter(), self._trainer.learner, self._trainer.evaluator
        self._run.train(
            lambda: time.perf_counter() - start_time >= seconds,
            lambda progress: self._fit_step_budget(self._elapsed_seconds + time.perf_counter() - start_time),
        )
        self._elapsed_seconds += time.perf_counter() - start_time
        return TrialReport(
            learner.step_count,
            learner.step_budget,
            self._trainer.is_finished,
            evaluator.best_score_so_far,
            evaluator.state.best_success_rate,
        )

    def _fit_step_budget(self, elapsed_seconds: float) -> None:
        """The first update may have compiled, so the speed is measured from its end."""
        learner, time_budget = self._trainer.learner, self._time_budget
        self._first_update = first_seconds, first_steps = self._first_update or (elapsed_seconds, learner.step_count)
        if time_budget and not self._trainer.is_finished and elapsed_seconds - first_seconds > time_budget / 50:
            steps_per_second = (learner.step_count - first_steps) / (elapsed_seconds - first_seconds)
            step_budget = int(learner.step_count + (time_budget - elapsed_seconds) * steps_per_second)
            learner.step_budget = max(min(step_budget, self._max_steps or 10**13), learner.step_count + 1)

    def evaluate(self, episode_count: int, seed: int, seconds: float) -> Episodes:
        model, episode_limit = self._trainer.evaluator.best_model, self._trainer.setup.config.run.evaluation_limit
        return run_greedy_episodes(model, self._run.target, episode_limit, episode_count, seed, seconds)

    def finish_trial(self) -> dict[str, bytes]:
        """Return the files of the run directory, by relative path."""
        self._trainer.write_settings()  # The step budget may have changed.
        self._run.finish(self._start_time)
        return self._run_directory.read_files() | {UNTRAINED_MODEL_NAME: self._trainer.untrained_model.content}

    def close(self) -> None:
        self._resources.close()


def run_greedy_episodes(
    model: "Model",
    target: "Target",
    episode_limit: int | None,
    max_episodes: int,
    seed: int,
    seconds: float,
    should_stop: Callable[[], bool] = lambda: False,
) -> Episodes:
    """Play fresh episodes in batches, until there are `max_episodes`, `seconds` have passed or `should_stop()`."""
    from greenroom.environments.factory import require_environment
    from greenroom.rollout.episode_runner import evaluate_brain
    from greenroom.utils.seeding import RandomStream, create_generator

    factory, capabilities = require_environment(target), target.capabilities
    rng, deadline = create_generator(RandomStream.SEARCH_CHECK, seed), time.perf_counter() + seconds
    batches: list[Episodes] = []
    batch_size = max(min(max_episodes, 16 if capabilities.is_shared else capabilities.max_evaluation_agents), 2)
    with factory.create_evaluation_environment(batch_size) as environment:
        while not batches or (len(batches) * batch_size < max_episodes and time.perf_counter() < deadline):
            evaluation = evaluate_brain(model, environment, batch_size, rng, factory.get_episode_limit(episode_limit))
            batches.append(evaluation.episodes)
            if should_stop():
                break
    return Episodes.concatenate(batches)
