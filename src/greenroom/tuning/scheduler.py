"""Assigns jobs to idle workers and records their results in the study."""

import math
from typing import NamedTuple

from optuna import Trial
from optuna.trial import TrialState

from greenroom.distributed.worker import NodeLostError
from greenroom.tuning import plan
from greenroom.tuning.context import SearchContext, get_attempt_run
from greenroom.tuning.search_space import SearchSpace
from greenroom.tuning.study import Attempt, Candidate

POLL_INTERVAL_SECONDS = 0.1
_OPTUNA_STATES = {"finished": TrialState.COMPLETE, "failed": TrialState.FAIL, "pruned": TrialState.PRUNED}


class TrainingJob(NamedTuple):
    candidate: Candidate
    trial: Trial | None
    """None for a repeat on a fresh seed."""


class Scheduler:
    """All public methods are thread-safe."""

    def __init__(self, context: SearchContext, search_space: SearchSpace, worker_count: int) -> None:
        self._context, self._search_space, self._worker_count = context, search_space, worker_count
        self._study = context.study
        self._messages: list[str] = []

    def wait_for_job(self) -> TrainingJob | None:
        """Block until there is a job. Return None if there will be no more."""
        context = self._context
        with context.condition:
            while not context.is_stopped:
                job = plan.choose_next_job(
                    self._study.candidates,
                    context.config.goal,
                    context.remaining_seconds,
                    context.config.trial_seconds + context.trial_overhead_seconds,
                    self._worker_count,
                )
                if isinstance(job, Candidate):
                    job.started_repeat_count += 1
                    return TrainingJob(job, None)
                if job == "trial":
                    return self._create_trial()
                if job == "done":
                    break
                context.condition.wait(POLL_INTERVAL_SECONDS)
        return None

    def record_result(self, job: TrainingJob, attempt: Attempt | None, error: Exception | None) -> None:
        """With neither `attempt` nor `error`, a trial was pruned or a repeat ran out of time."""
        with self._context.condition:
            if not self._context.is_stopped:
                if job.trial is None:
                    self._record_repeat(job.candidate, attempt, error)
                else:
                    self._record_trial(job.candidate, job.trial, attempt, error)
                self._context.save_candidate(job.candidate)
                self._remove_eliminated_runs()
            self._context.condition.notify_all()

    def pop_messages(self) -> list[str]:
        """Return one line for each job that has ended since the last call."""
        with self._context.condition:
            messages, self._messages = self._messages, []
        return messages

    def stop_jobs(self) -> None:
        with self._context.condition:
            self._context.is_stopped = True
            for candidate in self._study.candidates:
                if candidate.state == "running":
                    candidate.state = "stopped"
                    self._context.save_candidate(candidate)

    def _create_trial(self) -> TrainingJob:
        baseline = plan.find_baseline(self._study.candidates)
        if baseline and baseline is self._study.candidates[-1]:
            attempt = baseline.first_attempt
            steps_per_second = attempt.steps / attempt.seconds if attempt else math.inf
            for parameters in self._search_space.list_initial_trials(steps_per_second):
                self._study.optuna.enqueue_trial(parameters, skip_if_exists=True)
        trial = self._study.optuna.ask()
        candidate = Candidate(trial.number, self._search_space.suggest_parameters(trial) if baseline else {})
        self._study.candidates.append(candidate)
        self._context.save_candidate(candidate)
        return TrainingJob(candidate, trial)

    def _record_trial(
        self, candidate: Candidate, trial: Trial, attempt: Attempt | None, error: Exception | None
    ) -> None:
        candidate.first_attempt = attempt
        if attempt:
            candidate.state, candidate.objective = "finished", attempt.objective
        elif error:
            candidate.state, candidate.objective, candidate.error = "failed", None, str(error)
        else:
            candidate.state = "pruned"
        self._study.optuna.tell(trial, attempt.objective if attempt else None, _OPTUNA_STATES[candidate.state])
        changes = " ".join(f"{name}={value}".replace(" ", "") for name, value in candidate.changes.items())
        result = self._format_result(candidate.objective, error)
        self._add_message(f"trial {candidate.number} {candidate.state}: {result}   {changes or 'the defaults'}")

    def _record_repeat(self, candidate: Candidate, attempt: Attempt | None, error: Exception | None) -> None:
        if attempt:
            candidate.repeats.append(attempt)
        elif isinstance(error, NodeLostError):
            candidate.started_repeat_count -= 1  # The settings are not the cause, so the repeat is scheduled again.
        elif error and candidate.first_attempt:
            # A failure on any seed ranks the settings last.
            objectives = [other.objective for other in self._study.candidates if other.objective is not None]
            candidate.objective, candidate.error = min(objectives), str(error)
            candidate.first_attempt.meets_goal = False
        result = self._format_result(attempt.objective if attempt else None, error)
        self._add_message(f"trial {candidate.number} on a fresh seed: {result}")

    def _format_result(self, objective: float | None, error: Exception | None) -> str:
        if error:
            return str(error).strip().rpartition("\n")[2]
        return "no score" if objective is None else self._context.config.goal.format_objective(objective)

    def _add_message(self, text: str) -> None:
        self._messages.append(f"{self._context.elapsed_seconds:>5.0f} s   {text}")

    def _remove_eliminated_runs(self) -> None:
        """Remove the run directory of each first attempt that can no longer win."""
        run_directory = self._context.config.run_directory
        attempts = [candidate.first_attempt for candidate in self._study.candidates if candidate.first_attempt]
        best_attempt = max(attempts, key=lambda attempt: attempt.objective, default=None)
        for attempt in attempts:
            if attempt is not best_attempt and not attempt.meets_goal:
                run_directory.inventory.remove([get_attempt_run(run_directory, attempt).path])
