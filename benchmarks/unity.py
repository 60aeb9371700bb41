"""Compare `greenroom learn` with `mlagents-learn` on the same served scene and configuration. Linux only.

python benchmarks/unity.py [CASE,CASE... [SEEDS]]

`mlagents-learn` listens on every interface, so both run in a network namespace that has only loopback.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import GREENROOM_COMMAND, UNSHARE_NETWORK_COMMAND, create_served_build
from installing import ensure_peer_python

import greenroom

DEMO_FILE = "expert.demo"
# Twelve agents and two layers of 128, as in ML-Agents' 3DBall example.
PPO_HYPERPARAMETERS = {"batch_size": 128, "buffer_size": 2048, "learning_rate": 3e-4, "beta": 0.001}
NETWORK_SETTINGS = {"normalize": True, "hidden_units": 128, "num_layers": 2}
BEHAVIOR_CONFIG = {
    "trainer_type": "ppo",
    "hyperparameters": PPO_HYPERPARAMETERS,
    "network_settings": NETWORK_SETTINGS,
    "time_horizon": 64,
    "summary_freq": 10_000,
}
CROWD_HYPERPARAMETERS = PPO_HYPERPARAMETERS | {"batch_size": 1024, "buffer_size": 20_480}
SAC_HYPERPARAMETERS = {"batch_size": 128, "steps_per_update": 10, "init_entcoef": 0.5}


def create_reward_signal_config(name, **settings):
    return {"reward_signals": {"extrinsic": {}, name: {"strength": 0.05, **settings}}}


# Case name -> (arguments of `greenroom serve`, max_steps, overrides of BEHAVIOR_CONFIG).
CASES = {
    "cartpole": ("cartpole", 60_000, {}),
    "players": ("cartpole", 60_000, {}),
    "crowd": ("cartpole --agents 1000", 300_000, {"hyperparameters": CROWD_HYPERPARAMETERS}),
    "car": ("car", 150_000, {}),
    "images": ("beacon --set game.pixels=84", 24_000, {}),
    "memory": ("signpost", 60_000, {"network_settings": NETWORK_SETTINGS | {"memory": {"sequence_length": 16}}}),
    "sac": ("car", 40_000, {"trainer_type": "sac", "hyperparameters": SAC_HYPERPARAMETERS}),
    "poca": ("gate", 60_000, {"trainer_type": "poca"}),
    "self-play": ("rally", 60_000, {"self_play": {}}),
    "curiosity": ("maze", 60_000, create_reward_signal_config("curiosity")),
    "rnd": ("maze", 60_000, create_reward_signal_config("rnd")),
    "gail": ("car", 60_000, create_reward_signal_config("gail", demo_path=DEMO_FILE, use_actions=True)),
    "cloning": ("car", 60_000, {"behavioral_cloning": {"demo_path": DEMO_FILE, "strength": 0.5}}),
}


def build_trainer_command(trainer):
    if trainer == "mlagents":
        return [ensure_peer_python(trainer).with_name("mlagents-learn")]
    if trainer == "idle":
        return [sys.executable, Path(__file__).absolute().parent / "peers" / "idle_trainer.py"]
    return [*GREENROOM_COMMAND, "learn"]


def run_case(trainer, case_name, seed, is_scored=True):
    """Return the trainer process's wall-clock seconds, and the final model's score on 1,000 episodes of the scene."""
    serve_arguments, step_count, overrides = CASES[case_name]
    scene, *flags = serve_arguments.split()
    with tempfile.TemporaryDirectory() as working_directory:
        config_path = Path(working_directory, "config.yaml")
        behavior_config = BEHAVIOR_CONFIG | overrides | {"max_steps": step_count}
        config_path.write_text(json.dumps({"behaviors": {scene: behavior_config}}))
        if DEMO_FILE in str(overrides):
            greenroom.play(scene, record=Path(working_directory, DEMO_FILE), episodes=50)
        executable = create_served_build(working_directory, serve_arguments)
        command = [*UNSHARE_NETWORK_COMMAND, *build_trainer_command(trainer), config_path]
        command += ["--env", executable, "--seed", str(seed)]
        command += ["--num-envs", "4"] if case_name == "players" else []
        start_time = time.perf_counter()
        process = subprocess.run(command, cwd=working_directory, capture_output=True, text=True)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            sys.exit(process.stdout + process.stderr)
        if not is_scored:
            return seconds, None
        model_path = Path(working_directory, "results", "ppo", f"{scene}.onnx")
        scene_overrides = [flag for flag in flags if flag.startswith("game.")]
        return seconds, greenroom.evaluate(model_path, on=scene, episodes=1000, set=scene_overrides).score


def main():
    print("| Case, steps | Trainer | Seconds of each seed | Score of each seed |\n|---|---|---|---|")
    for case_name in sys.argv[1].split(",") if sys.argv[1:] else CASES:
        runs_by_trainer = {"greenroom": [], "mlagents": []}
        for seed in range(int(sys.argv[2]) if sys.argv[2:] else 3):
            for trainer, runs in runs_by_trainer.items():
                runs.append(run_case(trainer, case_name, seed))
        for trainer, runs in runs_by_trainer.items():
            durations = ", ".join(f"{seconds:.1f}" for seconds, _ in runs)
            scores = ", ".join(f"{score:.2f}" for _, score in runs)
            print(f"| {case_name}, {CASES[case_name][1]:,} | {trainer} | {durations} | {scores} |")
        greenroom_seconds, mlagents_seconds = (
            statistics.median(seconds for seconds, _ in runs) for runs in runs_by_trainer.values()
        )
        print(f"| | ratio of medians | {mlagents_seconds / greenroom_seconds:.1f}x | |", flush=True)


if __name__ == "__main__":
    main()
