"""The configuration and the mutable state that all threads of a search share."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from greenroom.core.types import JsonObject
from greenroom.environments.factory import EnvironmentFactory
from greenroom.training.run_directory import RunDirectory
from greenroom.tuning.goal import Goal
from greenroom.tuning.study import Attempt, Candidate, Study

TRIALS_PER_WORKER = 20
MIN_TRIAL_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    goal: Goal
    budget_seconds: float
    reserved_seconds: float
    """The part of the budget that is reserved for the final check and the reports."""
    seed: int
    fixed_settings: JsonObject
    get_base_settings: Callable[[str], Mapping[str, object]]
    """Return the settings that `fixed_settings` override, for an algorithm name."""
    get_worker_settings: Callable[[int], Mapping[str, object]]
    """Return the settings that depend on the worker's index."""
    run_directory: RunDirectory

    @property
    def trial_seconds(self) -> float:
        """The training time of one trial."""
        return max(self.budget_seconds / TRIALS_PER_WORKER, MIN_TRIAL_SECONDS)


class SearchContext:
    def __init__(self, config: SearchConfig, study: Study, factory: EnvironmentFactory, start_time: float) -> None:
        self.config, self.study, self.factory = config, study, factory
        self.condition = threading.Condition()
        """Guards `study` and `is_stopped`, and is notified when a job ends."""
        self.is_stopped = False
        self.trial_overhead_seconds = 0.0
        """The time that the latest trial spent on setup, export and validation."""
        self._start_time = start_time - study.metadata.get("spent", 0)

    @property
    def elapsed_seconds(self) -> float:
        """Includes the time before a resume."""
        return time.perf_counter() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        """The time that is left for training."""
        return self.config.budget_seconds - self.config.reserved_seconds - self.elapsed_seconds

    def allocate_seed(self) -> int:
        """Return a seed that this search has not used."""
        with self.condition:
            seed_count = self.study.metadata["seeds"] = self.study.metadata.get("seeds", 0) + 1
            return self.config.seed % 2**40 * 100_000 + seed_count

    def save_candidate(self, candidate: Candidate) -> None:
        """The caller must hold `condition`."""
        self.study.metadata["spent"] = self.elapsed_seconds
        self.study.save(candidate)


def get_attempt_run(search_directory: RunDirectory, attempt: Attempt) -> RunDirectory:
    return RunDirectory(search_directory.attempts / f"seed-{attempt.seed}")
