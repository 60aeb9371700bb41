"""`greenroom.auto`."""

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from greenroom.api.evaluation import Overrides
from greenroom.api.training import check_not_settings_file, merge_requested_settings, open_cluster
from greenroom.core.errors import GreenroomError
from greenroom.training.results import SearchResult, TrainingInterrupted
from greenroom.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from greenroom.distributed.worker import Worker

MAX_WORKERS = 64


def auto(
    target: object,
    *,
    goal: float | str | None = None,
    budget: float | str | None = None,
    search: Overrides = (),
    config: str | Path | None = None,
    set: Overrides = (),
    no_preset: bool = False,
    ray: str | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    force: bool = False,
    no_media: bool = False,
    on_news: Callable[[str], None] = lambda message: None,
    **settings: object,
) -> SearchResult:
    """Search for hyperparameters that meet `goal`, a score or a success rate such as "95%", within `budget` ("10m").

    Settings from `config`, `set` and keywords stay fixed. `search` overrides the search space:
    `{"epochs": [4, 10], "learning_rate": "1e-4..1e-2"}`. `on_news` receives a message for each completed trial.
    """
    start_time = time.perf_counter()
    from greenroom.distributed.process_worker import ProcessWorker
    from greenroom.distributed.worker import serialize_for_worker
    from greenroom.environments.registry import find_target
    from greenroom.training.config_layers import parse_pairs
    from greenroom.tuning.request import SearchRequest
    from greenroom.tuning.trial_runner import TrialRunner
    from greenroom.utils.machine import count_cpu_cores

    if resume and force:
        raise GreenroomError("--resume continues a search and --force replaces it. Choose one.")
    check_not_settings_file(target)
    reference = find_target(target)
    starts_process = reference.kind.starts_process
    if reference.kind.name == "recording" or (starts_process and reference.source is None):
        raise GreenroomError(
            f"auto starts its game many times, which {reference.name} does not support. "
            "Specify a scene, an environment or a Unity build."
        )
    run_directory = RunDirectory(out or Path("runs", f"{reference.directory_name}-auto"), kind="auto")
    request = SearchRequest(
        goal=goal,
        budget=budget,
        no_preset=no_preset or None,
        fixed=merge_requested_settings(reference, config, set, settings) or None,
        search=parse_pairs(search, "--search") or None,
    )
    with run_directory.lock(), ExitStack() as resources:
        _check_run_directory(run_directory, resume, force, has_media=not no_media)
        cluster = open_cluster(ray, reference, resources)
        serialized_runner = serialize_for_worker(
            functools.partial(TrialRunner, reference, None if cluster else run_directory.attempts.absolute()),
            "Pass a function that creates it.",
        )
        create_worker = functools.partial(cluster.create_worker if cluster else ProcessWorker, serialized_runner)
        cores_per_worker = 2 if starts_process else 1  # The game's process needs a separate core.
        worker_count = cluster.core_count if cluster else max(count_cpu_cores() // cores_per_worker, 1)
        workers = [create_worker() for _ in range(min(worker_count, MAX_WORKERS))]
        resources.callback(run_directory.remove_worker_directories)
        resources.callback(_close_workers, workers)

        # These imports are slow, so they overlap with the workers' startup.
        from greenroom.api.jax_context import configure_jax_if_used
        from greenroom.tuning.session import SearchSession
        from greenroom.tuning.study import convert_storage_errors
        from greenroom.utils.signals import handle_stop_signals

        resources.enter_context(configure_jax_if_used())
        session = resources.enter_context(closing(SearchSession(reference, request, run_directory, resume, no_media)))
        with handle_stop_signals() as should_stop, convert_storage_errors(run_directory.study):
            result = session.run_search(create_worker, workers, start_time, should_stop, on_news)
    if should_stop():
        raise TrainingInterrupted(result)
    return result


def _check_run_directory(run_directory: RunDirectory, resume: bool, force: bool, has_media: bool) -> None:
    run_directory.check_can_start(resume, force)
    if resume and not (run_directory.inventory.kind and run_directory.study.exists()):
        raise GreenroomError(f"There is no search to resume in {run_directory.path}. Specify its directory with --out.")
    run_directory.check_no_conflicts(has_media=has_media)
    run_directory.inventory.check_writable([*run_directory.search_files, run_directory.attempts / "attempt"])


def _close_workers(workers: "Sequence[Worker]") -> None:
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(lambda worker: worker.close(), workers))
