"""Trains each seed of one run on its own worker of a cluster."""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from greenroom.distributed.ray_cluster import RayCluster
from greenroom.distributed.worker import Worker, WorkerLostError, serialize_for_worker
from greenroom.environments.registry import TargetReference
from greenroom.training.config import TrainingConfig
from greenroom.training.run_directory import RunDirectory
from greenroom.tuning.trial_runner import UNTRAINED_MODEL_NAME, TrialRunner
from greenroom.utils.signals import handle_stop_signals
from greenroom.utils.yaml_io import dump_yaml

MAX_ATTEMPTS = 3


def train_remote_seeds(
    reference: TargetReference, config: TrainingConfig, run_directory: RunDirectory, resume: bool, cluster: RayCluster
) -> None:
    """Write a finished run to each `seed-N` that has none. A seed whose node is lost restarts on another."""
    seeds = range(config.run.seed, config.run.seed + config.run.seeds)
    reference.create_target(config.run.game, config.run.seed).close()  # An error shows before anything is replaced.
    for seed in seeds:
        run_directory.check_nested_run(run_directory.get_seed_run(seed))
    create_runner = serialize_for_worker(functools.partial(TrialRunner, reference), "Remove --ray.")
    if not resume:
        run_directory.clear()
        run_directory.write_settings(reference.name, dump_yaml(config.to_dict()))
    workers: list[Worker] = []
    is_cancelled = False

    def train_seed(seed: int, remaining_attempts: int = MAX_ATTEMPTS) -> None:
        if should_stop():
            return
        workers.append(worker := cluster.create_worker(create_runner))
        try:
            with closing(worker):
                seed_config = serialize_for_worker(config.replace_run_settings(seed=seed, seeds=1), "")
                worker.call("start_trial", seed_config, None, None)
                while not worker.call("train_for", 1).is_finished and not should_stop():
                    pass
                files = worker.call("finish_trial")
        except WorkerLostError:
            if remaining_attempts == 1 or is_cancelled:
                raise
            train_seed(seed, remaining_attempts - 1)
            return
        del files[UNTRAINED_MODEL_NAME]
        run_directory.inventory.add_nested_run(run_directory.get_seed_run(seed).path)
        run_directory.get_seed_run(seed).write_files(files)

    pool = ThreadPoolExecutor(cluster.core_count)
    with handle_stop_signals() as should_stop:
        try:
            list(
                pool.map(train_seed, [seed for seed in seeds if not run_directory.get_seed_run(seed).manifest.exists()])
            )
        finally:
            is_cancelled = True
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in workers:
                worker.kill()
    if should_stop():
        raise KeyboardInterrupt("The seeds were saved. Repeat the command with --resume to continue.")
