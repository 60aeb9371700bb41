"""The search loop: one thread per worker runs jobs, while the calling thread runs the final checks."""

import threading
import time
from collections.abc import Callable

from greenroom.core.errors import GreenroomError
from greenroom.distributed.worker import Worker
from greenroom.tuning import plan
from greenroom.tuning.context import SearchContext
from greenroom.tuning.final_check import FinalCheck, run_final_check
from greenroom.tuning.job_executor import MAX_TRAINING_CALL_SECONDS, JobExecutor
from greenroom.tuning.scheduler import POLL_INTERVAL_SECONDS, Scheduler
from greenroom.tuning.search_space import SearchSpace
from greenroom.tuning.study import Attempt, Candidate
from greenroom.utils.signals import EVALUATION_STOP_TIMEOUT, abandon_after_stop


class Search:
    def __init__(
        self,
        context: SearchContext,
        search_space: SearchSpace,
        create_worker: Callable[[], Worker],
        workers: list[Worker],
        on_message: Callable[[str], None],
    ) -> None:
        self._context, self._candidates, self._on_message = context, context.study.candidates, on_message
        self._scheduler = Scheduler(context, search_space, len(workers))
        self._executors = [JobExecutor(context, workers, index, create_worker) for index in range(len(workers))]
        self._threads = [
            threading.Thread(target=self._run_jobs, args=[executor], daemon=True) for executor in self._executors
        ]
        self._fatal_error: Exception | None = None

    def run(self, should_stop: Callable[[], bool]) -> FinalCheck:
        """Return the first final check that reaches the goal, or else the check of the best attempt."""
        with abandon_after_stop(EVALUATION_STOP_TIMEOUT):
            if check := self._search_and_check(should_stop):
                return check
        if should_stop():
            raise KeyboardInterrupt("Repeat the command with --resume to continue.")
        errors = [candidate.error for candidate in self._candidates if candidate.error]
        raise GreenroomError(f"No trial finished. {errors[-1] if errors else 'Increase --budget.'}")

    def _search_and_check(self, should_stop: Callable[[], bool]) -> FinalCheck | None:
        context = self._context
        for thread in self._threads:
            thread.start()
        try:
            while self._should_keep_waiting() and not should_stop():
                with context.condition:
                    context.condition.wait(POLL_INTERVAL_SECONDS)
                    messages = self._scheduler.pop_messages()
                    attempt_to_check = plan.find_attempt_to_check(self._candidates, context.config.goal)
                for message in messages:
                    self._on_message(message)
                for executor in self._executors:
                    if executor.is_timed_out:
                        executor.worker.kill()
                if attempt_to_check and (check := self._check_attempt(*attempt_to_check, should_stop)).is_goal_reached:
                    return check
        finally:
            self._stop_workers()
        if self._fatal_error:
            raise self._fatal_error
        best_attempt = plan.find_best_attempt(self._candidates)
        return self._check_attempt(*best_attempt, should_stop) if best_attempt else None

    def _run_jobs(self, executor: JobExecutor) -> None:
        try:
            while job := self._scheduler.wait_for_job():
                self._scheduler.record_result(job, *executor.run_job(job))
        except Exception as error:
            if not self._context.is_stopped:
                self._fatal_error = error

    def _should_keep_waiting(self) -> bool:
        """A trial that the budget cuts off gets a grace period to export its policy, longer if there is no other."""
        budget_seconds = self._context.config.budget_seconds
        grace_seconds = 0.02 * budget_seconds if plan.find_best_attempt(self._candidates) else 0.1 * budget_seconds + 30
        return (
            self._fatal_error is None
            and self._context.remaining_seconds > -grace_seconds
            and any(thread.is_alive() for thread in self._threads)
        )

    def _check_attempt(self, candidate: Candidate, attempt: Attempt, should_stop: Callable[[], bool]) -> FinalCheck:
        check = run_final_check(self._context, candidate, attempt, should_stop)
        low, high = map(self._context.config.goal.format_objective, check.interval)
        episode_count = len(check.episodes.returns)
        self._on_message(
            f"final check of trial {candidate.number}: {low} to {high}, on {episode_count:,} fresh episodes"
        )
        return check

    def _stop_workers(self) -> None:
        self._scheduler.stop_jobs()
        timeout_seconds = min(1.5 * MAX_TRAINING_CALL_SECONDS, max(self._context.remaining_seconds, 0.2))
        deadline = time.perf_counter() + timeout_seconds
        for thread, executor in zip(self._threads, self._executors, strict=True):
            thread.join(max(deadline - time.perf_counter(), 0))
            if thread.is_alive():
                executor.worker.kill()
