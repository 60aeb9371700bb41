"""Kill `train`, `learn` and `auto` repeatedly, validate every file after each kill, and resume. Not on Windows.

python benchmarks/kills.py [KILLS]    by default 200

Half of the kills come at a random time, including during startup, and half as soon as a temporary file appears.
"""

import json
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import psutil
from common import GREENROOM_COMMAND, create_served_build

import greenroom
from greenroom.training.checkpoint import read_checkpoint
from greenroom.utils.atomic_files import TEMPORARY_PREFIX
from greenroom.utils.yaml_io import read_yaml

KILLS_PER_RUN = 10
BEHAVIOR_CONFIG = {
    "trainer_type": "ppo",
    "hyperparameters": {"batch_size": 64, "buffer_size": 512},
    "checkpoint_interval": 2000,
}


class Job(NamedTuple):
    arguments: str
    resume_marker: str
    """The file that exists once there is a run to resume."""
    max_kill_delay_seconds: float


SCENE_JOB_NAME = "train, a scene"
JOBS = {
    SCENE_JOB_NAME: Job("train cartpole --steps 2M --out run --no-media", "run/run.json", 3),
    "learn": Job("learn c.yaml --env game --results-dir . --run-id run --base-port 5105", "run/configuration.yaml", 4),
    "train, Gymnasium": Job("train CartPole-v1 --steps 300k --set workers=1 --out run", "run/run.json", 3),
    "auto": Job("auto cartpole --budget 40s --set steps=20k --out run --no-media", "run/study.db", 6),
}


def start_job(job, directory):
    resume_flags = ["--resume"] if (directory / job.resume_marker).exists() else []
    command = [*GREENROOM_COMMAND, *job.arguments.split(), *resume_flags]
    with (directory / "log").open("w") as log_file:
        return psutil.Popen(command, cwd=directory, stdout=log_file, stderr=subprocess.STDOUT)


def list_run_paths(directory):
    with suppress(FileNotFoundError):
        return list((directory / "run").rglob("*"))
    return []


def is_temporary_file(path):
    return path.name.startswith(TEMPORARY_PREFIX) and path.is_file()


def wait_for_write(process, directory):
    existing_paths, deadline = set(list_run_paths(directory)), time.monotonic() + 5
    while process.poll() is None and time.monotonic() < deadline:
        if any(map(is_temporary_file, set(list_run_paths(directory)) - existing_paths)):
            return
        time.sleep(0.0005)


def kill_trainer(process):
    """Kill only the trainer process. Return whether any of its descendants was still running 15 seconds later."""
    children = process.children(recursive=True)
    process.kill()
    process.wait()
    deadline = time.monotonic() + 15
    while (orphans := [child for child in children if is_running(child)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    for orphan in orphans:
        orphan.kill()
    return bool(orphans)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def validate_run_files(directory):
    for path in (path for path in list_run_paths(directory) if TEMPORARY_PREFIX not in str(path)):
        match path.suffix:
            case ".onnx":
                greenroom.load(path)
            case ".safetensors":
                assert read_checkpoint(path), path
            case ".json":
                json.loads(path.read_bytes())
            case ".yaml":
                assert read_yaml(path).values, path
            case ".db":
                with closing(sqlite3.connect(path)) as connection:
                    assert connection.execute("pragma integrity_check").fetchone() == ("ok",)


def wait_for_success(process, directory):
    assert process.wait() == 0, (directory / "log").read_text()
    validate_run_files(directory)


def run_with_kills(job, directory, counts, rng):
    create_served_build(directory, "cartpole --wait 5")
    (directory / "c.yaml").write_text(json.dumps({"default_settings": BEHAVIOR_CONFIG | {"max_steps": 60_000}}))
    for kill_index in range(KILLS_PER_RUN):
        process = start_job(job, directory)
        with suppress(psutil.TimeoutExpired):
            process.wait(rng.uniform(0.1, job.max_kill_delay_seconds))
        if kill_index % 2:
            wait_for_write(process, directory)
        if process.poll() is not None:
            wait_for_success(process, directory)
            break
        counts.update(kills=1, orphans=kill_trainer(process))
        counts["kills_during_write"] += any(map(is_temporary_file, list_run_paths(directory)))
        validate_run_files(directory)
    wait_for_success(start_job(job, directory), directory)
    counts["runs"] += 1
    counts["runs_with_temporary_files"] += any(TEMPORARY_PREFIX in path.name for path in list_run_paths(directory))


def main():
    kill_count = int(sys.argv[1]) if sys.argv[1:] else 200
    counts_by_job, rng = {job_name: Counter() for job_name in JOBS}, random.Random(0)
    with tempfile.TemporaryDirectory() as directory:
        wait_for_success(start_job(JOBS[SCENE_JOB_NAME], Path(directory)), Path(directory))
        distinct_models = {Path(directory, "run", "last.onnx").read_bytes()}
    for job_name, job in cycle(JOBS.items()):
        if sum(counts["kills"] for counts in counts_by_job.values()) >= kill_count:
            break
        with tempfile.TemporaryDirectory() as directory:
            run_with_kills(job, Path(directory), counts_by_job[job_name], rng)
            if job_name == SCENE_JOB_NAME:
                distinct_models.add(Path(directory, "run", "last.onnx").read_bytes())
        print(job_name, dict(counts_by_job[job_name]), file=sys.stderr)
    assert len(distinct_models) == 1, "last.onnx of a resumed scene run differs from that of an uninterrupted run"
    print("| Command | Kills | During a write | Runs finished | With temporary files left | Orphan processes |")
    print("|---" * 6 + "|")
    for job_name, counts in counts_by_job.items():
        keys = ("kills", "kills_during_write", "runs", "runs_with_temporary_files", "orphans")
        print("|", " | ".join([job_name, *(str(counts[key]) for key in keys)]), "|")


if __name__ == "__main__":
    main()
