"""Measure whether `greenroom auto` reaches hard goals, and compare its best settings with those of RL Zoo's tuner.

python benchmarks/auto.py goals [WORD ...]    three attempts at each goal whose target contains a WORD
python benchmarks/auto.py zoo [SECONDS]       each tuner for SECONDS, by default 120; then 5 new seeds of its best trial
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import GREENROOM_COMMAND, build_train_command, evaluate_in_gymnasium, matches_filters, run_json_command
from installing import ensure_peer_python

from greenroom.utils.machine import count_cpu_cores

GOALS = {"MountainCarContinuous-v0": "90", "MountainCar-v0": "-115", "space": "95%", "car-obstacle": "95%"}
GOAL_NOT_REACHED_EXIT_CODE = 3
HELD_OUT_SEEDS = range(101, 106)
ZOO_STEP_COUNT = 100_000
ZOO_RESULTS_SCRIPT = Path(__file__).absolute().parent / "peers" / "zoo_results.py"
ATTEMPT_COUNT = int(os.environ.get("ATTEMPTS", 3))


def run_search(target, output_directory, *flags):
    command = [*GREENROOM_COMMAND, "auto", target, "--no-preset", "--out", output_directory, "--json", *map(str, flags)]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if process.returncode not in (0, GOAL_NOT_REACHED_EXIT_CODE):
        sys.exit(f"{command} failed with exit code {process.returncode}")
    return json.loads(process.stdout.splitlines()[-1])


def benchmark_goals(filters):
    print("| Target, goal | Reached | Seconds | Trials | Interval | Best settings |\n|---|---|---|---|---|---|")
    for target, goal in GOALS.items():
        if not matches_filters(target, filters):
            continue
        for seed in range(ATTEMPT_COUNT):
            with tempfile.TemporaryDirectory() as output_directory:
                result = run_search(target, output_directory, f"--goal={goal}", "--seed", seed)
            interval = "{:.4g} to {:.4g}".format(*result["interval"])
            cells = [result["reached"], round(result["seconds"]), result["trials"], interval, result["changes"]]
            print(f"| {target}, {goal} | {' | '.join(map(str, cells))} |", flush=True)


def tune_with_greenroom(environment_id, seconds, working_directory):
    """Return a summary of the trials, and the score of the best settings on each of `HELD_OUT_SEEDS`."""
    search_directory = f"{working_directory}/search"
    result = run_search(environment_id, search_directory, "--budget", seconds, "--no-media")

    def train_and_evaluate(seed):
        run_directory = f"{working_directory}/{seed}"
        command = build_train_command(environment_id, run_directory, seed=seed)
        run_json_command([*command, "--config", f"{search_directory}/settings.yaml"])
        return evaluate_in_gymnasium(run_directory, environment_id)

    with ThreadPoolExecutor(count_cpu_cores()) as pool:
        return f"{result['trials']} in {result['seconds']:.0f} s", list(pool.map(train_and_evaluate, HELD_OUT_SEEDS))


def tune_with_zoo(environment_id, seconds, working_directory):
    """Like `tune_with_greenroom`, with RL Zoo's search space, sampler and pruner, and one process per core."""
    python, storage = ensure_peer_python("sb3"), f"sqlite:///{working_directory}/zoo.db"
    base_command = [python, "-m", "rl_zoo3.train", "--algo", "ppo", "--env", environment_id, "-n", str(ZOO_STEP_COUNT)]
    base_command += ["--num-threads", "1", "--storage", storage, "--study-name", "study", "--device", "cpu"]
    study_code = f"import optuna; optuna.create_study(storage={storage!r}, study_name='study', direction='maximize')"
    subprocess.run([python, "-c", study_code], check=True, capture_output=True)
    tune_command = [*base_command, "-optimize", "--n-trials", "10000", "--n-evaluations", "4"]
    tune_command += ["--n-startup-trials", "2", "--no-optim-plots"]
    processes = [
        subprocess.Popen(tune_command, cwd=working_directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for _ in range(count_cpu_cores())
    ]
    time.sleep(seconds)
    for process in processes:
        process.kill()
        process.wait()
    study = run_json_command([python, ZOO_RESULTS_SCRIPT, "study", storage])

    def train_and_evaluate(seed):
        log_directory = f"{working_directory}/zoo-{seed}"
        flags = ["--trial-id", str(study["best"]), "--seed", str(seed), "-f", log_directory, "--eval-freq", "10000"]
        subprocess.run([*base_command, *flags], cwd=working_directory, check=True, capture_output=True)
        run_directory = f"{log_directory}/ppo/{environment_id}_1"
        return run_json_command([python, ZOO_RESULTS_SCRIPT, "score", run_directory, environment_id])["score"]

    with ThreadPoolExecutor(count_cpu_cores()) as pool:
        return study["trials"], list(pool.map(train_and_evaluate, HELD_OUT_SEEDS))


def compare_tuners(seconds):
    print("| Environment | Tuner | Trials | Median | Each new seed |\n|---|---|---|---|---|")
    for environment_id in ("Pendulum-v1", "Acrobot-v1"):
        for tuner_name, tune in (("RL Zoo", tune_with_zoo), ("greenroom auto", tune_with_greenroom)):
            with tempfile.TemporaryDirectory() as working_directory:
                trial_summary, scores = tune(environment_id, seconds, working_directory)
            seed_scores = ", ".join(f"{score:.0f}" for score in scores)
            cells = environment_id, tuner_name, trial_summary, f"{statistics.median(scores):.1f}", seed_scores
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["zoo"]:
        compare_tuners(int(sys.argv[2]) if sys.argv[2:] else 120)
    else:
        benchmark_goals(sys.argv[2:])
