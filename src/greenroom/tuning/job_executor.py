"""Runs training jobs on one worker, with pruning, early stopping and a timeout. The worker holds a `TrialRunner`."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from greenroom.core.errors import GreenroomError, WriteError
from greenroom.core.transition import Episodes
from greenroom.distributed.worker import Worker, WorkerLostError, serialize_for_worker
from greenroom.training.config import get_algorithm_name, resolve_config
from greenroom.training.config_layers import merge_layers
from greenroom.tuning.context import SearchContext, get_attempt_run
from greenroom.tuning.goal import NoSuccessError
from greenroom.tuning.scheduler import TrainingJob
from greenroom.tuning.search_space import convert_to_settings
from greenroom.tuning.study import Attempt
from greenroom.tuning.trial_runner import TrialReport

RUNG_COUNT = 8
"""Pruning decisions per trial."""
VALIDATION_EPISODE_COUNT = 200
MAX_TRAINING_CALL_SECONDS = 1.0
"""Bounds the delay until a worker stops after the search has ended."""


class JobExecutor:
    def __init__(
        self, context: SearchContext, workers: list[Worker], worker_index: int, create_worker: Callable[[], Worker]
    ) -> None:
        """A lost worker is replaced in `workers`, so that the owner of that list closes the replacement."""
        self._context, self._config = context, context.config
        self._workers, self._worker_index, self._create_worker = workers, worker_index, create_worker
        self._deadline = math.inf

    @property
    def worker(self) -> Worker:
        return self._workers[self._worker_index]

    @property
    def is_timed_out(self) -> bool:
        return self._context.elapsed_seconds > self._deadline

    def run_job(self, job: TrainingJob) -> tuple[Attempt | None, Exception | None]:
        """Return the attempt, or the error that failed it. Errors that would fail every job are raised."""
        try:
            return self._train_attempt(job), None
        except (NoSuccessError, WriteError):
            raise
        except (GreenroomError, RuntimeError) as error:
            is_timed_out, self._deadline = self.is_timed_out, math.inf
            if isinstance(error, WorkerLostError) and not self._context.is_stopped:
                self.worker.close()
                self._workers[self._worker_index] = self._create_worker()
            return None, GreenroomError("The trial timed out, and its worker was killed.") if is_timed_out else error
        finally:
            self._deadline = math.inf

    def _train_attempt(self, job: TrainingJob) -> Attempt | None:
        """Return None if the job was pruned, or is a repeat that ran out of time."""
        context, goal, (candidate, trial) = self._context, self._config.goal, job
        start_seconds, seed = context.elapsed_seconds, context.allocate_seed()
        self._start_training(job, seed)
        training_start_seconds, attempt = context.elapsed_seconds, None
        for rung, report in self._train_by_rung():
            if trial is None or not math.isfinite(report.score):
                continue
            objective = candidate.objective = goal.compute_objective(report.score, report.success_rate)
            if goal.is_met_by(objective) and not context.factory.capabilities.is_shared:
                if (attempt := self._validate_policy(seed, report, start_seconds)).meets_goal:
                    break
                attempt = None
            trial.report(objective, rung)
            if not report.is_finished and trial.should_prune():
                return None
        if context.is_stopped or (trial is None and not report.is_finished):
            return None
        training_seconds = context.elapsed_seconds - training_start_seconds
        files = self._call_worker("finish_trial")
        attempt = attempt or self._validate_policy(seed, report, start_seconds)
        attempt_run = get_attempt_run(self._config.run_directory, attempt)
        self._config.run_directory.inventory.add_nested_run(attempt_run.path)
        attempt_run.write_files(files)
        if trial is not None:
            # Repeats of a trial that stopped early get twice its steps, to allow for a slower seed.
            stopped_early = attempt.meets_goal and not report.is_finished
            candidate.steps = min(report.step_budget, 2 * report.steps) if stopped_early else report.steps
            total_seconds = context.elapsed_seconds - start_seconds
            candidate.seconds = total_seconds + training_seconds * (candidate.steps / max(report.steps, 1) - 1)
            context.trial_overhead_seconds = total_seconds - training_seconds
        return attempt

    def _start_training(self, job: TrainingJob, seed: int) -> None:
        config, candidate = self._config, job.candidate
        settings = merge_layers(
            config.fixed_settings,
            convert_to_settings(candidate.changes),
            config.get_worker_settings(self._worker_index),
            {"seed": seed} if job.trial else {"seed": seed, "steps": candidate.steps},
        )
        training_config = resolve_config(config.get_base_settings(get_algorithm_name(settings)), settings)
        # All trials get the same time, but the baseline also stops at its default step budget.
        seconds = None if "steps" in training_config.user_set_names else config.trial_seconds
        max_steps = None if candidate.changes else training_config.run.steps
        self._call_worker("start_trial", serialize_for_worker(training_config, ""), seconds, max_steps)

    def _train_by_rung(self) -> Iterator[tuple[int, TrialReport]]:
        """Yield a report at each rung, until the run finishes or the search ends."""
        rung_seconds = self._config.trial_seconds / RUNG_COUNT
        calls_per_rung = math.ceil(rung_seconds / MAX_TRAINING_CALL_SECONDS)
        for call_count in itertools.count(1):
            report: TrialReport = self._call_worker("train_for", rung_seconds / calls_per_rung)
            is_last = report.is_finished or self._context.remaining_seconds <= 0 or self._context.is_stopped
            if call_count % calls_per_rung == 0 or is_last:
                yield math.ceil(call_count / calls_per_rung), report
            if is_last:
                return

    def _validate_policy(self, seed: int, report: TrialReport, start_seconds: float) -> Attempt:
        goal = self._config.goal
        episodes: Episodes = self._call_worker(
            "evaluate", VALIDATION_EPISODE_COUNT, self._context.allocate_seed(), self._config.trial_seconds / 10
        )
        objective = goal.compute_objective(float(episodes.returns.mean()), episodes.success_rate)
        # This predicts the final check, whose interval for the same success rate is narrower: it has more episodes.
        extrapolated = Episodes.concatenate([episodes] * (3 if goal.is_success_rate else 1))
        meets_goal = goal.value is not None and goal.compute_interval(extrapolated)[0] >= goal.value
        return Attempt(seed, objective, meets_goal, report.steps, self._context.elapsed_seconds - start_seconds)

    def _call_worker(self, method_name: str, *arguments: object) -> Any:
        self._deadline = self._context.elapsed_seconds + max(4 * self._config.trial_seconds, 60)
        return self.worker.call(method_name, *arguments)
