"""Time Greenroom and its peers on the same workloads, in alternating runs: the speed table of docs/speed.md.

python benchmarks/speed.py [WORD ...]    the rows whose name contains a WORD; by default all

The environment variable REPEATS sets the number of runs, by default 3. The Unity rows need Linux.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import unity
from common import build_train_command, evaluate_in_gymnasium, matches_filters, run_json_command, train
from installing import ensure_peer_python

PEERS_DIRECTORY = Path(__file__).absolute().parent / "peers"
REPEATS = int(os.environ.get("REPEATS", 3))
THROUGHPUT_UNIT = "k steps/s"
# The gymnax environments that rejax trains on, by equivalent scene.
GYMNAX_IDS = {"pendulum": "Pendulum-v1", "cartpole": "CartPole-v1"}
MINIMAL_EVALUATION = {"evaluations": 1, "evaluation_episodes": 2, "final_episodes": 2, "evaluation_limit": 10}
"""Steps per second exclude evaluation, so it would only lengthen the benchmark."""


class Row(NamedTuple):
    """One workload. Each `measure_*` function takes the run index and returns a measurement in `unit`."""

    unit: str
    measure_greenroom: Callable[[int], float]
    peer: str
    measure_peer: Callable[[int], float]
    measure_environment: Callable[[int], float] | None = None
    """Measures the environment with no training, which is an upper bound on any trainer's speed."""


def run_peer_script(python, script_name, **workload):
    return run_json_command([python, PEERS_DIRECTORY / script_name, json.dumps(workload)])


def create_throughput_row(target, peer, environment_id, **workload):
    def measure_greenroom(_):
        with tempfile.TemporaryDirectory() as run_directory:
            return train(target, run_directory, **workload, **MINIMAL_EVALUATION)["steps_per_second"] / 1e3

    def measure_script(python, script_name):
        return run_peer_script(python, script_name, environment=environment_id, **workload)["steps_per_second"] / 1e3

    def measure_peer(_):
        return measure_script(ensure_peer_python(peer), f"{peer}_{workload.get('algo', 'ppo')}.py")

    def measure_environment(_):
        return measure_script(sys.executable, "idle_gymnasium.py")

    is_gymnasium_ppo = peer == "sb3" and "algo" not in workload
    return Row(
        THROUGHPUT_UNIT, measure_greenroom, peer, measure_peer, measure_environment if is_gymnasium_ppo else None
    )


def create_ppo_row(target, agents, rollout, minibatch, epochs, activation, steps, hidden=(64, 64), seeds=1):
    """Every parameter after `target` is the Greenroom setting of the same name."""
    workload = {name: value for name, value in locals().items() if name != "target"}
    gymnax_id = GYMNAX_IDS.get(target)
    return create_throughput_row(target, "rejax" if gymnax_id else "sb3", gymnax_id or target, **workload)


def create_sac_row(hidden, steps):
    workload = {"algo": "sac", "agents": 16, "rollout": 4, "minibatch": 256, "learning_starts": 256}
    workload |= {"batch_norm": False, "actor_update_every": 1, "background_updates": False}  # The peer's work.
    return create_throughput_row("Pendulum-v1", "sb3", "Pendulum-v1", hidden=hidden, steps=steps, **workload)


def create_unity_row(case_name):
    def create_timer(trainer):
        return lambda seed: unity.run_case(trainer, case_name, seed, is_scored=False)[0]

    return Row("s", create_timer("greenroom"), "mlagents", create_timer("mlagents"), create_timer("idle"))


def create_time_to_solve_row(is_first_run):
    """Time the whole process until CartPole-v1 is solved. A first run starts with an empty compilation cache."""

    def measure_greenroom(seed):
        with tempfile.TemporaryDirectory() as run_directory, tempfile.TemporaryDirectory() as empty_cache_directory:
            command = build_train_command("CartPole-v1", run_directory, seed=seed, until=475)
            if not is_first_run and not seed:
                run_json_command(command)  # Fills the compilation cache.
            start_time = time.perf_counter()
            run_json_command(command, {"XDG_CACHE_HOME": empty_cache_directory} if is_first_run else {})
            seconds = time.perf_counter() - start_time
            assert evaluate_in_gymnasium(run_directory, "CartPole-v1", 20) >= 450
            return seconds

    def measure_peer(seed):
        python, start_time = ensure_peer_python("sb3"), time.perf_counter()
        evaluation_seconds = run_peer_script(python, "sb3_solve.py", seed=seed)["evaluation_seconds"]
        return time.perf_counter() - start_time - evaluation_seconds

    return Row("s", measure_greenroom, "sb3", measure_peer)


def create_inference_latency_row():
    def measure_greenroom(_):
        with tempfile.TemporaryDirectory() as run_directory:
            train("CartPole-v1", run_directory, steps=2048)
            return run_peer_script(sys.executable, "one_action.py", run=run_directory)["microseconds"]

    def measure_peer(_):
        return run_peer_script(ensure_peer_python("sb3"), "one_action.py")["microseconds"]

    return Row("µs", measure_greenroom, "sb3", measure_peer)


ROWS = {
    "Scene, pendulum": create_ppo_row("pendulum", 4, 1024, 256, 2, "relu", 303_104),
    "Scene, narrow": create_ppo_row("cartpole", 4, 128, 128, 4, "tanh", 303_104),
    "Scene, wide": create_ppo_row("cartpole", 256, 32, 1024, 2, "relu", 1_048_576),
    "Scene, our defaults": create_ppo_row("pendulum", 16, 128, 256, 10, "tanh", 204_800),
    "Scene, 3 layers of 128": create_ppo_row("cartpole", 48, 64, 512, 3, "relu", 307_200, (128, 128, 128)),
    "Scene, 2 layers of 256": create_ppo_row("pendulum", 1024, 16, 2048, 2, "tanh", 327_680, (256, 256)),
    "Scene, 1 layer of 32": create_ppo_row("cartpole", 10, 100, 50, 5, "tanh", 300_000, (32,)),
    "Scene, 16 seeds of pendulum": create_ppo_row("pendulum", 4, 1024, 256, 2, "relu", 102_400, seeds=16),
    "Scene, 16 seeds of narrow": create_ppo_row("cartpole", 4, 128, 128, 4, "tanh", 51_200, seeds=16),
    "Gymnasium, narrow": create_ppo_row("CartPole-v1", 4, 128, 128, 4, "tanh", 25_600),
    "Gymnasium, 8 CartPoles": create_ppo_row("CartPole-v1", 8, 256, 256, 10, "tanh", 30_720),
    "Gymnasium, 8 Pendulums": create_ppo_row("Pendulum-v1", 8, 256, 256, 10, "tanh", 30_720),
    "Gymnasium, RL Zoo's shape": create_ppo_row("CartPole-v1", 8, 32, 256, 20, "tanh", 25_600),
    "SAC, 64x64": create_sac_row([64, 64], 2048),
    "SAC, 256x256": create_sac_row([256, 256], 1024),
    "Unity, 12 agents": create_unity_row("cartpole"),
    "Unity, 4 players": create_unity_row("players"),
    "Unity, 1,000 agents": create_unity_row("crowd"),
    "Unity, images": create_unity_row("images"),
    "Shell to solved, first run": create_time_to_solve_row(is_first_run=True),
    "Shell to solved, later runs": create_time_to_solve_row(is_first_run=False),
    "One action": create_inference_latency_row(),
}


def format_range(values):
    """Format as "median (minimum to maximum)", with 3 significant digits."""
    median, low, high = (f"{float(f'{aggregate(values):.3g}'):,g}" for aggregate in (statistics.median, min, max))
    return f"{median} ({low} to {high})"


def compute_speedup(unit, values, baseline_values):
    """Return the ratio of the medians, oriented so that above 1 means `values` is faster."""
    ratio = statistics.median(values) / statistics.median(baseline_values)
    return ratio if unit == THROUGHPUT_UNIT else 1 / ratio


def main():
    selected_rows = {name: row for name, row in ROWS.items() if matches_filters(name, sys.argv[1:])}
    for peer in {row.peer for row in selected_rows.values()}:
        ensure_peer_python(peer)
    print("| Workload | Unit | Greenroom | Peer | Ratio | Share of environment-only speed |\n|---|---|---|---|---|---|")
    for name, row in selected_rows.items():
        measures = list(filter(None, (row.measure_greenroom, row.measure_peer, row.measure_environment)))
        runs = [[measure(run_index) for measure in measures] for run_index in range(REPEATS)]
        values, peer_values, *environment_values = zip(*runs, strict=True)
        speedup = f"{compute_speedup(row.unit, values, peer_values):.1f}x"
        share = f"{compute_speedup(row.unit, values, *environment_values):.0%}" if environment_values else ""
        cells = name, row.unit, format_range(values), f"{row.peer} {format_range(peer_values)}", speedup, share
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
