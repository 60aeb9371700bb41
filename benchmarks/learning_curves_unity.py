"""Compare how much `greenroom learn` and `mlagents-learn` learn from each step. Linux only.

python benchmarks/learning_curves_unity.py [TRAINER,TRAINER [CASE,CASE... [SEEDS]]]

Both trainers get the same served scene and the same file, in a network namespace that has only loopback. Each run's
curve is stored in results/unity/TRAINER.json, and a stored run is not repeated: delete its entry to run it again.
A point of a curve is a console summary: the step, the CPU seconds of the trainer and the game, and the mean reward.
"""

import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import UNSHARE_NETWORK_COMMAND, create_served_build
from unity import BEHAVIOR_CONFIG, build_trainer_command

BENCHMARK_DIRECTORY = Path(__file__).absolute().parent
RESULTS_DIRECTORY = BENCHMARK_DIRECTORY / "results" / "unity"
SCENES_FILE = BENCHMARK_DIRECTORY / "served_scenes.py"
TRAINERS = ("greenroom", "mlagents")
POINT_COUNT = 20


def create_behavior_config(trainer_type, time_horizon, gamma, network_settings, **hyperparameters):
    return {
        "trainer_type": trainer_type,
        "hyperparameters": hyperparameters,
        "network_settings": network_settings,
        "reward_signals": {"extrinsic": {"gamma": gamma}},
        "time_horizon": time_horizon,
    }


# The settings of ML-Agents' examples, where they differ from the defaults.
PPO_3DBALL = create_behavior_config(
    "ppo", 1000, 0.99, {"normalize": True}, batch_size=64, buffer_size=12_000, beta=0.001, lambd=0.99
)
PPO_GRIDWORLD = create_behavior_config("ppo", 5, 0.9, {"num_layers": 1}, batch_size=32, buffer_size=256)
PPO_HALLWAY = create_behavior_config(
    "ppo",
    64,
    0.99,
    {"memory": {"sequence_length": 64, "memory_size": 128}},
    batch_size=128,
    buffer_size=1024,
    beta=0.03,
)
SAC_3DBALL = create_behavior_config(
    "sac",
    1000,
    0.99,
    {"normalize": True, "hidden_units": 64},
    batch_size=64,
    buffer_size=200_000,
    steps_per_update=10,
    init_entcoef=0.01,  # From the Basic example. With 3DBall's 0.5, neither trainer improves in 20,000 steps.
)
POCA_DUNGEON_ESCAPE = create_behavior_config(
    "poca", 64, 0.99, {"hidden_units": 256}, beta=0.01, learning_rate_schedule="constant"
)
# Case name -> (arguments of `greenroom serve`, max_steps, behavior config).
CASES = {
    "continuous": (f"{SCENES_FILE}:Ball", 72_000, PPO_3DBALL),
    "cartpole": ("cartpole", 60_000, BEHAVIOR_CONFIG),
    "masked": (f"{SCENES_FILE}:Grid", 10_000, PPO_GRIDWORLD),
    "memory-short": ("signpost --agents 16", 5_000, PPO_HALLWAY),
    "memory-long": (f"{SCENES_FILE}:Recall", 21_000, PPO_HALLWAY),
    "sac": (f"{SCENES_FILE}:Ball", 20_000, SAC_3DBALL),
    "poca": ("gate --agents 36", 62_000, POCA_DUNGEON_ESCAPE),
}


def get_cpu_seconds(process_id):
    """Return the CPU time of a process and its running descendants."""
    try:
        threads = list(Path(f"/proc/{process_id}/task").iterdir())
        child_ids = [child for thread in threads for child in (thread / "children").read_text().split()]
        user_ticks, system_ticks = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[11:13]
    except OSError:  # The process or one of its threads has exited.
        return 0
    return (int(user_ticks) + int(system_ticks)) / 100 + sum(map(get_cpu_seconds, child_ids))


def record_curve(trainer, case_name, seed):
    """Return `[step, CPU seconds, mean reward]` for each summary. The reward is None if no episode finished."""
    serve_arguments, step_count, behavior_config = CASES[case_name]
    behavior_config = behavior_config | {"max_steps": step_count, "summary_freq": step_count // POINT_COUNT}
    curve, output, seconds = [], "", 0
    with tempfile.TemporaryDirectory() as working_directory:
        config_path = Path(working_directory, "config.yaml")
        config_path.write_text(json.dumps({"behaviors": {"Agent": behavior_config}}))
        executable = create_served_build(working_directory, f"{serve_arguments} --behavior Agent")
        command = [*UNSHARE_NETWORK_COMMAND, *build_trainer_command(trainer), config_path, "--env", executable]
        command += ["--seed", str(seed), "--timeout-wait", "600"]
        with subprocess.Popen(
            command, cwd=working_directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            for line in process.stdout:
                output += line
                if match := re.search(r"Agent\. Step: (\d+)\.", line):
                    rewards = [float(text) for text in re.findall(r"Mean (?:Group )?Reward: (-?\d+\.\d+)", line)]
                    seconds = max(seconds, round(get_cpu_seconds(process.pid), 1))
                    curve.append([int(match[1]), seconds, round(sum(rewards), 3) if rewards else None])
    if process.returncode:
        sys.exit(output)
    return [point for point in curve if point[0] <= step_count]


def compute_area(curve, step_count):
    """Return the mean reward over all steps. A summary stands for the steps since the previous one with a reward."""
    area, previous_step = 0, 0
    points = [(step, reward) for step, _, reward in curve if reward is not None]
    for step, reward in [*points, (step_count, points[-1][1])]:
        area, previous_step = area + reward * (step - previous_step), step
    return area / step_count


def read_curves(trainer):
    path = RESULTS_DIRECTORY / f"{trainer}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def write_curve(trainer, run_name, curve):
    curves = read_curves(trainer) | {run_name: curve}
    lines = [f'"{name}":{json.dumps(curves[name], separators=(",", ":"))}' for name in sorted(curves)]
    RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    (RESULTS_DIRECTORY / f"{trainer}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def format_area(trainer, case_name):
    """Return the mean area under the stored curves, its standard error and the number of seeds."""
    curves = [curve for name, curve in read_curves(trainer).items() if name.startswith(f"{case_name}/")]
    areas = [compute_area(curve, CASES[case_name][1]) for curve in curves]
    if not areas:
        return "no runs"
    standard_error = statistics.stdev(areas) / math.sqrt(len(areas)) if areas[1:] else math.nan
    return f"{statistics.mean(areas):.3f} +/- {standard_error:.3f} ({len(areas)})"


def main():
    trainers = sys.argv[1].split(",") if sys.argv[1:] else TRAINERS
    case_names = sys.argv[2].split(",") if sys.argv[2:] else CASES
    for seed in range(int(sys.argv[3]) if sys.argv[3:] else 5):
        for case_name in case_names:
            for trainer in trainers:
                if (run_name := f"{case_name}/{seed}") not in read_curves(trainer):
                    write_curve(trainer, run_name, record_curve(trainer, case_name, seed))
    print("| Case | Steps | `greenroom learn` | `mlagents-learn` |\n|---|---|---|---|")
    for case_name in case_names:
        areas = " | ".join(format_area(trainer, case_name) for trainer in TRAINERS)
        print(f"| {case_name} | {CASES[case_name][1]:,} | {areas} |")


if __name__ == "__main__":
    main()
