"""The scheduling rules of a search, as pure functions of its candidates."""

import math
from collections.abc import Sequence
from typing import Literal

from greenroom.tuning.goal import Goal
from greenroom.tuning.study import Attempt, Candidate

REPEAT_COUNT = 4
FINALIST_COUNT = 2
MAX_CONSECUTIVE_FAILURES = 12
"""After this many failed trials, the cause is unlikely to be a setting."""

type Job = Candidate | Literal["trial", "wait", "done"]
"""A candidate means: repeat it on a fresh seed."""


def choose_next_job(
    candidates: Sequence[Candidate], goal: Goal, remaining_seconds: float, trial_seconds: float, worker_count: int
) -> Job:
    """Return the job for an idle worker. `trial_seconds` includes a trial's setup and validation."""
    if (baseline := find_baseline(candidates)) is None:
        return "trial"
    if baseline.state == "running" or find_attempt_to_check(candidates, goal):
        return "wait"  # Either may end the search.
    finished = [candidate for candidate in candidates if candidate.first_attempt]
    finished.sort(key=lambda candidate: candidate.objective or 0, reverse=True)
    repeatable = [candidate for candidate in finished if candidate.seconds < remaining_seconds]

    # Candidates that appear to meet the goal are repeated first, one at a time, since that may end the search.
    if passing := [candidate for candidate in repeatable if _meets_goal(candidate) and _needs_repeats(candidate)]:
        return max(passing, key=lambda candidate: candidate.started_repeat_count)
    has_running_repeats = len(baseline.repeats) < baseline.started_repeat_count
    if _meets_goal(baseline) and has_running_repeats and baseline is candidates[-1]:
        return "wait"

    pending_repeat_seconds = sum(
        max(REPEAT_COUNT - finalist.started_repeat_count, 0) * finalist.seconds
        for finalist in finished[:FINALIST_COUNT]
    )
    reserved_seconds = min(pending_repeat_seconds, FINALIST_COUNT * REPEAT_COUNT * trial_seconds) / worker_count
    has_time_for_trial = remaining_seconds - reserved_seconds > trial_seconds or (
        not finished and remaining_seconds > 0
    )
    keeps_failing = len(candidates) >= MAX_CONSECUTIVE_FAILURES and all(
        candidate.state == "failed" for candidate in candidates[-MAX_CONSECUTIVE_FAILURES:]
    )
    if has_time_for_trial and not keeps_failing:
        return "trial"
    if finalists := list(filter(_needs_repeats, repeatable[:FINALIST_COUNT])):
        return min(finalists, key=lambda candidate: candidate.started_repeat_count)
    if keeps_failing or not repeatable:
        return "wait" if any(candidate.state == "running" for candidate in candidates) else "done"
    repeated = [candidate for candidate in repeatable if candidate.repeats]
    return max(repeated, key=lambda candidate: candidate.median_objective, default=repeatable[0])


def find_baseline(candidates: Sequence[Candidate]) -> Candidate | None:
    """Return the trial of the default settings, unless the search was killed while it ran."""
    return next((candidate for candidate in candidates if not candidate.changes and candidate.state != "stopped"), None)


def find_attempt_to_check(candidates: Sequence[Candidate], goal: Goal) -> tuple[Candidate, Attempt] | None:
    """Return a candidate that met the goal on at least half of its repeats, with its best unchecked attempt."""
    for candidate in candidates:
        successful = [attempt for attempt in candidate.repeats if goal.is_met_by(attempt.objective)]
        unchecked = [attempt for attempt in successful if attempt.meets_goal and not attempt.failed_final_check]
        if unchecked and REPEAT_COUNT <= len(candidate.repeats) <= 2 * len(successful):
            return candidate, max(unchecked, key=lambda attempt: attempt.objective)
    return None


def find_best_attempt(candidates: Sequence[Candidate]) -> tuple[Candidate, Attempt] | None:
    """Prefer attempts that meet the goal, then repeats, ranked by their candidate's median objective."""

    def get_rank(pair: tuple[Candidate, Attempt]) -> tuple[bool, bool, float, float]:
        candidate, attempt = pair
        is_repeat = attempt is not candidate.first_attempt
        return (
            attempt.meets_goal and not attempt.failed_final_check,
            is_repeat,
            candidate.median_objective if is_repeat else -math.inf,
            attempt.objective,
        )

    pairs = [
        (candidate, attempt)
        for candidate in candidates
        for attempt in [candidate.first_attempt, *candidate.repeats]
        if attempt
    ]
    return max(pairs, key=get_rank, default=None)


def _meets_goal(candidate: Candidate) -> bool:
    return candidate.first_attempt is not None and candidate.first_attempt.meets_goal


def _needs_repeats(candidate: Candidate) -> bool:
    return candidate.started_repeat_count < REPEAT_COUNT
