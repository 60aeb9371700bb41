"""Greenroom against itself, on the speed table's workloads. Linux and macOS.

python benchmarks/compare.py baseline SRC [WORD ...]    this checkout against the `src` directory of another
python benchmarks/compare.py tuning [NAME ...]          each XLA or process tuning, enabled against disabled

A WORD selects the rows whose name contains it. REPEATS in the environment sets the number of runs, by default 3.

The two sides run at once, and take turns on the processor every 25 ms, so both see the same background load. Each is
stopped for half of its measured time, so only the ratio is meaningful.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import train
from speed import MINIMAL_EVALUATION, REPEATS, ROWS, compute_speedup


def measure_short_command(seed):
    with tempfile.TemporaryDirectory() as run_directory:
        start_time = time.perf_counter()
        train("cartpole", run_directory, steps=10_000, **MINIMAL_EVALUATION)
        return time.perf_counter() - start_time


SLICE_SECONDS = 0.025
WORKLOADS = {name: (row.unit, row.measure_greenroom) for name, row in ROWS.items()}
EXTRA_WORKLOADS = {"Short run": ("s", measure_short_command)}
TUNING_WORKLOADS = {
    "synchronous_dispatch": "Gymnasium, narrow",
    "compilation_cache": "Short run",
    "wide_vectors": "Scene, our defaults",
    "sequential_schedule": "SAC, 64x64",
    "no_library_kernels": "Scene, pendulum",
    "single_kernel_loop": "Scene, pendulum",
    "single_kernel_copy": "Scene, narrow",
    "reduce_garbage_collection": "Short run",
}


def measure_pair(workload_name, seed, environments):
    command = [sys.executable, __file__, "measure", workload_name, str(seed)]
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    processes = [subprocess.Popen(command, env=os.environ | variables, **options) for variables in environments]

    def signal_group(process, number):
        if process.poll() is None:
            os.killpg(process.pid, number)

    try:
        while any(process.poll() is None for process in processes):
            for running, stopped in (processes, processes[::-1]):
                signal_group(stopped, signal.SIGSTOP)
                signal_group(running, signal.SIGCONT)
                time.sleep(SLICE_SECONDS)
    finally:
        for process in processes:
            signal_group(process, signal.SIGKILL)
    return [float(process.stdout.read()) for process in processes]


def compare_environments(label, workload_name, variables, baseline_variables):
    """Print one table row. For a timed command, each side has its own compilation cache, which the first run fills."""
    unit, _ = (WORKLOADS | EXTRA_WORKLOADS)[workload_name]
    with tempfile.TemporaryDirectory() as directory:
        environments = [variables, baseline_variables]
        if unit == "s":
            environments = [side | {"XDG_CACHE_HOME": f"{directory}/{i}"} for i, side in enumerate(environments)]
        pairs = [measure_pair(workload_name, seed, environments) for seed in range(REPEATS)]
    speedups = [compute_speedup(unit, [value], [baseline_value]) for value, baseline_value in pairs]
    cells = f"{statistics.median(speedups):.2f}x", ", ".join(f"{speedup:.2f}" for speedup in speedups)
    print(f"| {label} | {' | '.join(cells)} |", flush=True)
    return statistics.median(speedups)


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Runs the `finally` that kills the stopped children.
    if sys.argv[1:2] == ["measure"]:
        print((WORKLOADS | EXTRA_WORKLOADS)[sys.argv[2]][1](int(sys.argv[3])))
    elif sys.argv[1:2] == ["tuning"]:
        print("| Tuning, workload | Speedup | Each run |\n|---|---|---|")
        for name in sys.argv[2:] or TUNING_WORKLOADS:
            workload_name = TUNING_WORKLOADS[name]
            compare_environments(f"`{name}`, {workload_name}", workload_name, {}, {"GREENROOM_DISABLE_TUNING": name})
    elif sys.argv[1:2] == ["baseline"] and sys.argv[2:]:
        print("| Workload | Speedup | Each run |\n|---|---|---|")
        sources = [Path(__file__).absolute().parents[1] / "src", Path(sys.argv[2]).absolute()]
        names = [name for name in WORKLOADS if any(word in name for word in sys.argv[3:] or [""])]
        speedups = [
            compare_environments(name, name, *({"PYTHONPATH": str(path)} for path in sources)) for name in names
        ]
        print(f"\nGeometric mean {statistics.geometric_mean(speedups):.2f}x, lowest {min(speedups):.2f}x")
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
