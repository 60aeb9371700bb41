"""Measure how well the default settings learn within a budget of steps. Needs the mujoco, Box2D and mpe2 packages.

python benchmarks/sample_efficiency.py [CASE,CASE... [SEED,SEED... [NAME=VALUE ...]]]

NAME=VALUE overrides a setting, for an ablation. Each run is appended to results/sample_efficiency.jsonl, and a stored
run is not repeated: delete its line to run it again. The score is the exported file's, on fresh episodes.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from common import train

RESULTS_PATH = Path(__file__).absolute().parent / "results" / "sample_efficiency.jsonl"


class Case(NamedTuple):
    target: str
    algo: str
    steps: int
    final_episodes: int = 32


CASES = {
    "HalfCheetah": Case("HalfCheetah-v5", "sac", 100_000),
    "Hopper": Case("Hopper-v5", "sac", 100_000),
    "Walker2d": Case("Walker2d-v5", "sac", 100_000),
    "Ant": Case("Ant-v5", "sac", 150_000),
    "BipedalWalker": Case("BipedalWalker-v3", "sac", 150_000),
    "LunarLander": Case("LunarLander-v3", "sac", 60_000, 100),
    "LunarLanderContinuous": Case("LunarLanderContinuous-v3", "sac", 40_000, 100),
    "Pendulum": Case("Pendulum-v1", "sac", 8_000, 100),
    "CartPole": Case("CartPole-v1", "sac", 15_000, 100),
    "Acrobot": Case("Acrobot-v1", "sac", 20_000, 100),
    "Reacher": Case("Reacher-v5", "sac", 20_000, 100),
    "ppo-HalfCheetah": Case("HalfCheetah-v5", "ppo", 1_000_000),
    "ppo-Taxi": Case("Taxi-v4", "ppo", 200_000, 1000),
    "ppo-simple_spread": Case("mpe2.simple_spread_v3:parallel_env", "ppo", 500_000, 600),
}


def read_runs():
    return list(map(json.loads, RESULTS_PATH.read_text().splitlines())) if RESULTS_PATH.exists() else []


def find_runs(case_name, overrides):
    return {run["seed"]: run for run in read_runs() if (run["case"], run["overrides"]) == (case_name, overrides)}


def read_evaluations(run_directory):
    rows = map(json.loads, Path(run_directory, "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if "score" in row]


def record_run(case_name, seed, overrides):
    target, algo, steps, final_episodes = CASES[case_name]
    # A run rounds its budget up to a whole update.
    settings = {"algo": algo, "steps": steps - steps % (64 if algo == "sac" else 2048), "seed": seed, "workers": 0}
    with tempfile.TemporaryDirectory() as run_directory:
        result = train(target, run_directory, **settings | {"final_episodes": final_episodes} | overrides)
        curve = [[row["step"], round(row["score"], 1)] for row in read_evaluations(run_directory)]
    run = {"case": case_name, "overrides": overrides, "seed": seed, "score": round(result["score"], 2), "curve": curve}
    with RESULTS_PATH.open("a") as file:
        print(json.dumps(run, separators=(",", ":")), file=file)


def main():
    case_names = sys.argv[1].split(",") if sys.argv[1:] else CASES
    seeds = list(map(int, sys.argv[2].split(","))) if sys.argv[2:] else range(3)
    overrides = {name: json.loads(value) for name, value in (text.split("=") for text in sys.argv[3:])}
    print("| Case | Steps | Median | Each seed |\n|---|---|---|---|")
    for case_name in case_names:
        for seed in seeds:
            if seed not in find_runs(case_name, overrides):
                record_run(case_name, seed, overrides)
        scores = [find_runs(case_name, overrides)[seed]["score"] for seed in seeds]
        cells = f"{CASES[case_name].steps:,}", f"{statistics.median(scores):g}", ", ".join(f"{s:g}" for s in scores)
        print(f"| {case_name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
