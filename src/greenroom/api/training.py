"""`greenroom.train`."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from greenroom.core.errors import GreenroomError, ZeroSumChange
from greenroom.core.types import JsonObject
from greenroom.training.results import Progress, TrainingInterrupted, TrainingResult
from greenroom.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from greenroom.distributed.ray_cluster import RayCluster
    from greenroom.environments.registry import TargetReference
    from greenroom.training.config import TrainingConfig
    from greenroom.training.run import TrainingRun
    from greenroom.training.trainer import BehaviorTrainer


def train(
    target: object,
    *,
    config: str | Path | None = None,
    set: Mapping[str, object] | Iterable[str] = (),
    out: str | Path | None = None,
    resume: bool = False,
    force: bool = False,
    no_media: bool = False,
    ray: str | None = None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    **settings: object,
) -> TrainingResult:
    """Train on `target`, write a run directory, and return the result.

    `target` is what the command takes, or a scene, an environment, or a function that creates an environment.
    Any setting is a keyword: `train("pendulum", steps=100_000, hidden=[32, 32], game={"gravity": 5})`.
    Ctrl-C saves and exports, and then raises KeyboardInterrupt.
    """
    start_time = time.perf_counter()
    from greenroom.environments.registry import find_target

    if resume and force:
        raise GreenroomError("--resume continues a run and --force replaces it. Choose one.")
    check_not_settings_file(target)
    reference = find_target(target)
    requested = merge_requested_settings(reference, config, set, settings)
    default_algorithm = reference.kind.default_algorithm
    requested = requested if resume else {"algo": default_algorithm} | requested
    on_progress(Progress("starting"))

    from greenroom.training.builder import open_run, resolve_run_config, revise_self_play
    from greenroom.training.config import get_algorithm_name
    from greenroom.utils.signals import handle_stop_signals

    algorithm_name = get_algorithm_name({"algo": default_algorithm} | requested)
    suffix = "" if algorithm_name == default_algorithm else f"-{algorithm_name}"
    run_directory = RunDirectory(out or Path("runs", reference.directory_name + suffix))
    with run_directory.lock(), ExitStack() as resources:
        run_directory.check_can_start(resume, force)
        run_config = resolve_run_config(reference, requested, run_directory, resume)
        run_directory.check_no_conflicts(has_media=not no_media)
        cluster, create_worker = open_cluster(ray, reference, resources), None
        if cluster and run_config.run.seeds > 1 and not reference.kind.starts_process:
            from greenroom.tuning.remote_seeds import train_remote_seeds

            train_remote_seeds(reference, run_config, run_directory, resume, cluster)
            resume = True  # The seeds are now finished runs, which this process only combines.
        elif cluster:
            create_worker = cluster.create_worker
            if run_config.run.workers is None and not reference.kind.starts_process:
                run_config = run_config.replace_run_settings(workers=min(cluster.core_count, run_config.run.agents - 1))
        run_resources = resources.enter_context(ExitStack())

        def start_run(config: "TrainingConfig", resume: bool) -> "TrainingRun":
            run_resources.close()
            return run_resources.enter_context(
                open_run(reference, config, run_directory, resume, not no_media, create_worker)
            )

        run = start_run(run_config, resume)
        with handle_stop_signals() as should_stop:
            try:
                run.train(should_stop, on_progress)
            except ZeroSumChange as change:  # The loop has saved, and a resumed run never raises this.
                run = start_run(revise_self_play(run_config, change), resume=True)
                run.train(should_stop, on_progress)
            on_progress(Progress("saving" if should_stop() else "scoring"))
            result = run.finish(start_time)
            if not no_media:
                on_progress(Progress("drawing"))
                _write_media(run_directory, [] if should_stop() else run.exported_trainers)
            result = dataclasses.replace(result, seconds=time.perf_counter() - start_time)
            run_directory.write_manifest(reference.name, result.to_json())
    if should_stop():
        raise TrainingInterrupted(result)
    return result


def check_not_settings_file(target: object) -> None:
    if isinstance(target, str | Path) and str(target).lower().endswith((".yaml", ".yml")):
        raise GreenroomError(
            f"{target} is a settings file, but the target must be an environment. Pass Greenroom's settings as "
            f"--config {target}, or for an ML-Agents configuration, run: greenroom learn {target}"
        )


def merge_requested_settings(
    reference: "TargetReference",
    config_path: str | Path | None,
    overrides: Mapping[str, object] | Iterable[str],
    keywords: Mapping[str, object],
) -> JsonObject:
    """Later layers win: a scene object's own parameters, the --config file, --set, then flags or keywords."""
    from greenroom.training.config_layers import merge_layers, parse_overrides, read_config_file

    file_settings = {} if config_path is None else read_config_file(Path(config_path))
    object_settings = {"game": reference.default_arguments} if reference.default_arguments else {}
    override_settings = parse_overrides(overrides)
    requested = merge_layers(object_settings, file_settings, override_settings, keywords)
    if file_settings and (override_settings or keywords):
        from greenroom.training.config import check_unused_beside_saved

        check_unused_beside_saved(requested, {*override_settings, *keywords})
    return requested


def open_cluster(address: str | None, reference: "TargetReference", resources: ExitStack) -> "RayCluster | None":
    if address is None:
        return None
    from greenroom.distributed.ray_cluster import RayCluster

    reference.send_by_value()
    return resources.enter_context(closing(RayCluster(address)))


def _write_media(run_directory: RunDirectory, trainers: "list[BehaviorTrainer]") -> None:
    """Write the videos of `trainers`, unless a stop request interrupts them, and the report."""
    from greenroom.reporting import media
    from greenroom.utils.signals import abandon_after_stop

    for trainer in trainers:
        directory, evaluator = run_directory if len(trainers) == 1 else trainer.run_directory, trainer.evaluator
        with abandon_after_stop(0):
            media.write_videos(
                directory,
                trainer.setup.target,
                trainer.untrained_model,
                evaluator.best_model,
                evaluator.state.best_step,
            )
    media.write_report(run_directory)
