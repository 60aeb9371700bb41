"""Thread pools for background work, and for training several seeds in parallel."""

import atexit
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from greenroom.utils.machine import count_cpu_cores
from greenroom.utils.signals import check_stop_timeout

POLL_INTERVAL_SECONDS = 0.1

_are_all_cores_busy = ContextVar("are_all_cores_busy", default=False)


@functools.cache
def _get_background_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_cpu_cores(), "background")


def submit_background[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Future[Result]:
    """Run `function` in a background thread, or inline if the caller's `SeedThreadPool` already uses every core."""
    if not _are_all_cores_busy.get():
        return _get_background_executor().submit(function, *arguments)
    future: Future[Result] = Future()
    future.set_result(function(*arguments))
    return future


def wait_for_any(*jobs: Future[Any]) -> None:
    """Wait until one of `jobs` is done. `abandon_after_stop` can end the wait, and the jobs then keep running."""
    while not wait(jobs, POLL_INTERVAL_SECONDS, FIRST_COMPLETED).done:
        check_stop_timeout()


@contextmanager
def exit_without_joining_threads(status: int) -> Iterator[None]:
    """If the block exits with `status`, end the process now: a compiled call in a thread cannot be cancelled."""
    try:
        yield
    except SystemExit as exit_request:
        if exit_request.code != status:
            raise
        atexit._run_exitfuncs()  # An environment may stop its simulator in one.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


class SeedThreadPool(ThreadPoolExecutor):
    """A thread pool for `job_count` jobs of equal cost, with at most one thread for each core."""

    def __init__(self, job_count: int) -> None:
        core_count = count_cpu_cores()
        self._thread_count = min(job_count, core_count)
        super().__init__(
            self._thread_count,
            thread_name_prefix="seed",
            initializer=_are_all_cores_busy.set,
            initargs=(job_count >= core_count,),
        )

    def map_batched[Job, Result](self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        """Like `map`, with one task for each thread: waking the caller after every job would delay the workers."""
        results: dict[int, Result] = {}
        pending_jobs = iter(list(enumerate(jobs)))

        def run_pending_jobs() -> None:
            for index, job in pending_jobs:
                results[index] = function(job)

        tasks = [self.submit(run_pending_jobs) for _ in range(self._thread_count)]
        try:
            for task in tasks:
                task.result()
        finally:
            wait(tasks)  # After an error, the caller saves what the jobs modify.
        return [results[index] for index in range(len(jobs))]
