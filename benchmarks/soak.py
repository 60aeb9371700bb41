"""Soak test: train on each kind of target concurrently, monitoring memory, open files and processes. Not on Windows.

python benchmarks/soak.py [MINUTES]    by default 20
"""

import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import GREENROOM_COMMAND, create_served_build
from kills import is_running

TESTS_DIRECTORY = Path(__file__).absolute().parents[1] / "tests"
LONG_RUN_FLAGS = "--steps 1e10 --set evaluations=10000"
RUNS = {
    "Scene": f"train car-obstacle {LONG_RUN_FLAGS} --out scene".split(),
    "Gymnasium, with a worker": f"train Pendulum-v1 {LONG_RUN_FLAGS} --set workers=1 --out gym".split(),
    "PettingZoo": ["train", f"{TESTS_DIRECTORY / 'toy_zoo.py'}:Signals", *f"{LONG_RUN_FLAGS} --out zoo".split()],
    "Unity, with a camera": ["learn", "c.yaml", "--env", "game", "--base-port", "5205"],
}
BEHAVIOR_CONFIG = {"max_steps": 10**9, "checkpoint_interval": 10_000}


def measure_resource_usage(trainer):
    """Return the megabytes, open files, threads and processes of `trainer` and its descendants."""
    usages = [
        (process.memory_info().rss / 2**20, process.num_fds(), process.num_threads(), 1)
        for process in [trainer, *trainer.children(recursive=True)]
    ]
    return [round(sum(column)) for column in zip(*usages, strict=True)]


def main():
    seconds = 60 * (float(sys.argv[1]) if sys.argv[1:] else 20)
    with tempfile.TemporaryDirectory() as directory:
        create_served_build(directory, "beacon")
        Path(directory, "c.yaml").write_text(json.dumps({"default_settings": BEHAVIOR_CONFIG}))
        popen_options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "cwd": directory, "text": True}
        processes = {
            name: psutil.Popen([*GREENROOM_COMMAND, *arguments, "--json"], **popen_options)
            for name, arguments in RUNS.items()
        }
        samples = []
        for _ in range(4):
            time.sleep(seconds / 4)
            samples.append({name: measure_resource_usage(process) for name, process in processes.items()})
            print(samples[-1], file=sys.stderr)
        print("| Target | Steps | MB at each quarter | Open files | Threads | Processes | Orphan processes |")
        print("|---" * 7 + "|")
        for name, process in processes.items():
            children = process.children(recursive=True)
            process.send_signal(signal.SIGTERM)
            result = json.loads(process.communicate()[0].splitlines()[-1])
            step_count = sum(behavior["steps"] for behavior in (result.get("behaviors") or {"": result}).values())
            cells = [", ".join(map(str, column)) for column in zip(*(sample[name] for sample in samples), strict=True)]
            orphan_count = sum(map(is_running, children))
            print("|", " | ".join([name, f"{step_count:,}", *cells, str(orphan_count)]), "|")


if __name__ == "__main__":
    main()
