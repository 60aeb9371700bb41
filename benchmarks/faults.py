"""Inject faults: full disks, read-only directories and oversized inputs. Linux only: it uses a mount namespace.

python benchmarks/faults.py
"""

import json
import resource
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import GREENROOM_COMMAND, create_served_build
from kills import validate_run_files

UNSHARE_MOUNT_COMMAND = ["unshare", "--map-root-user", "--mount"]
MEMORY_LIMIT_BYTES = 3 * 2**30
# 3 is `auto` finishing without reaching its goal.
COMPLETED_EXIT_CODES = (0, 3)
# The arguments, and the flags that extend the budget of the finished run.
JOBS = {
    "train": ("train cartpole --out run --steps 20k --no-media", "--steps 60k"),
    "learn": ("learn c.yaml --env game --results-dir . --run-id run --base-port 5305", ""),
    "auto": ("auto cartpole --out run --set steps=10k --no-media --budget 10s", "--budget 20s"),
}
FREE_SPACE_KIB = (0, 8, 30, 60, 120)


def run_cli(arguments):
    return subprocess.run([*GREENROOM_COMMAND, *arguments.split()], capture_output=True, text=True)


def has_clear_error(process, *expected_fragments):
    """Return whether `process` exited with code 1 and an expected message, without a traceback. If not, print why."""
    has_expected_message = any(fragment in process.stderr for fragment in expected_fragments)
    is_clear = process.returncode == 1 and has_expected_message and "Traceback" not in process.stderr
    if not is_clear:
        print(process.args, process.returncode, process.stderr[-1500:], file=sys.stderr)
    return is_clear


def write_config(max_steps):
    Path("c.yaml").write_text(json.dumps({"default_settings": {"max_steps": max_steps, "checkpoint_interval": 1000}}))


def mount_tmpfs(options):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", "run"], check=True)


def inject_disk_faults(job_name):
    """Resume a finished run on a nearly full or read-only file system, then again after the fault is removed."""
    arguments, extension_flags = JOBS[job_name]
    resume_arguments = f"{arguments} {extension_flags} --resume"
    write_config(max_steps=2000)
    assert run_cli(arguments).returncode == 0
    write_config(max_steps=4000)
    snapshot_directory = Path(shutil.move("run", f"{job_name}-snapshot"))
    Path("run").mkdir()
    counts = {"failed": 0, "clear_errors": 0, "resumed": 0}
    for free_kib in (*FREE_SPACE_KIB, None):
        mount_tmpfs("size=100m")
        shutil.copytree(snapshot_directory, "run", dirs_exist_ok=True)
        used_bytes = shutil.disk_usage("run").used
        mount_tmpfs("remount,ro" if free_kib is None else f"remount,size={used_bytes + 1024 * free_kib}")
        if (process := run_cli(resume_arguments)).returncode not in COMPLETED_EXIT_CODES:
            counts["failed"] += 1
            counts["clear_errors"] += has_clear_error(process, "free space")
            mount_tmpfs("remount,rw,size=100m")
            validate_run_files(Path())
            retry = run_cli(resume_arguments)
            counts["resumed"] += retry.returncode in COMPLETED_EXIT_CODES or has_clear_error(retry)
        subprocess.run(["umount", "run"], check=True)
    Path("run").rmdir()
    return counts


def create_sparse_file(name, byte_count):
    with Path(name).open("wb") as file:
        file.truncate(byte_count)


def create_oversized_inputs():
    """Write the input files. Return each case's arguments and a fragment of its expected error, by name."""
    create_sparse_file("large.yaml", 2**32)
    create_sparse_file("large.onnx", 2**32)
    create_sparse_file("large.demo", 2**36)
    Path("deep.yaml").write_text("a: " + "[" * 100_000)
    alias_lines = [
        f"a{depth}: &a{depth} [{', '.join([f'*a{depth - 1}' if depth else '0'] * 10)}]" for depth in range(12)
    ]
    Path("aliases.yaml").write_text("\n".join(alias_lines))
    Path("bad_length.demo").write_bytes(b"\xff\xff\xff\xff\x07" + struct.pack("40x"))
    create_served_build(".", "beacon --agents 1 --set game.pixels=84")
    Path("buffer.yaml").write_text("default_settings: {trainer_type: ppo, hyperparameters: {buffer_size: 100000000}}")
    return {
        "A settings file of 4 GiB": ("train cartpole --config large.yaml", "too large"),
        "YAML nested 100,000 deep": ("learn deep.yaml", "nested"),
        "Aliases that expand to 10^12 values": ("learn aliases.yaml", "aliases"),
        "A model of 4 GiB": ("inspect large.onnx", "limit"),
        "A recording of 64 GiB": ("inspect large.demo", "limit"),
        "A recording whose length prefix declares a record of 2 GiB": ("inspect bad_length.demo", "bad_length.demo"),
        "Layers of 134M weights": ("train cartpole --set hidden=[8192,8192,8192]", "limit"),
        "A buffer of 100M images": ("learn buffer.yaml --env game --base-port 5305", "GiB"),
        **{
            f"A player's {description}": (
                f"learn c.yaml --env player --base-port 5305 --env-args --fault {fault}",
                fragment,
            )
            for description, fault, fragment in (
                ("message of 300 MiB", "enormous", "limit"),
                ("oversized image", "vast", "values"),
            )
        },
    }


def main():
    create_served_build(".", "cartpole")
    print("| Command | Runs stopped by the disk | With a clear error | Intact and resumed |\n|---|---|---|---|")
    for job_name in JOBS:
        print("|", " | ".join([job_name, *map(str, inject_disk_faults(job_name).values())]), "|", flush=True)
    fake_player_script = Path(__file__).absolute().parents[1] / "tests" / "fake_player.py"
    Path("player").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{fake_player_script}" "$@"\n')
    Path("player").chmod(0o755)
    print("\n| Input | Rejected with a clear error | Seconds |\n|---|---|---|")
    cases = create_oversized_inputs()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    for name, (arguments, expected_fragment) in cases.items():
        start_time = time.perf_counter()
        is_rejected = has_clear_error(run_cli(arguments), expected_fragment)
        print(f"| {name} | {is_rejected} | {time.perf_counter() - start_time:.1f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] != ["inside"]:
        with tempfile.TemporaryDirectory() as working_directory:
            command = [*UNSHARE_MOUNT_COMMAND, sys.executable, Path(__file__).absolute(), "inside"]
            sys.exit(subprocess.call(command, cwd=working_directory))
    main()
