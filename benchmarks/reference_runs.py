"""Checks that a change to Greenroom leaves the results of training unchanged.

    PYTHONPATH=OLD_CHECKOUT/src python benchmarks/reference_runs.py record before
    python benchmarks/reference_runs.py record after
    python benchmarks/reference_runs.py compare before after

`record` trains short seeded runs through the command line. `compare` runs their exported models on the same random
inputs, and compares their metrics. Results are bitwise reproducible only on one machine with the same library versions.
Both commands take run names after the directories, to select a subset. The Unity runs need a POSIX shell.
"""

import argparse
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

BATCH_SIZE = 256
COMMAND_TIMEOUT_SECONDS = 600

GAMES_SOURCE = '''\
import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces


class MaskedHybridEnv(gymnasium.Env):
    observation_space = spaces.Dict(position=spaces.Box(-1, 1, (2,)), cell=spaces.Discrete(3))
    action_space = spaces.Tuple([spaces.Box(-2, 2, (1,)), spaces.Discrete(3)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_observation()

    def step(self, action):
        reward = float(action[1] == self.cell) - abs(float(action[0][0] - self.position[0]))
        self.step_count += 1
        observation, info = self._sample_observation()
        return observation, reward, bool(self.position[1] > 0.8), self.step_count == 6, info

    def _sample_observation(self):
        self.position, self.cell = self.np_random.uniform(-1, 1, 2).astype(np.float32), self.np_random.integers(3)
        info = {"action_mask": np.arange(3) != self.np_random.integers(3)}
        return {"position": self.position, "cell": self.cell}, info


def make_vector_environment():
    return gymnasium.make_vec("Pendulum-v1", num_envs=4, vectorization_mode="sync", max_episode_steps=20)


class SignEnv(pettingzoo.ParallelEnv):
    """Rewards each agent for matching its observation. `mover` is a second behavior, and terminates early."""

    metadata = {}

    def __init__(self, has_mover=False):
        self.possible_agents = ["player_0", "player_1", *(["mover"] if has_mover else [])]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if agent == "mover" else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.step_count = list(self.possible_agents), 0
        return self._sample_observations(), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards = {}
        for agent, action in actions.items():
            target = self.observations[agent][0]
            rewards[agent] = float(-abs(action[0] - target) if agent == "mover" else action == (target > 0))
        self.step_count += 1
        observations = self._sample_observations()
        terminations = {agent: agent == "mover" and self.step_count == 3 for agent in actions}
        truncations = dict.fromkeys(actions, self.step_count == 5)
        self.agents = [agent for agent in actions if not (terminations[agent] or truncations[agent])]
        return observations, rewards, terminations, truncations, {agent: {} for agent in actions}

    def _sample_observations(self):
        self.observations = {agent: self.rng.uniform(-1, 1, 2).astype(np.float32) for agent in self.agents}
        return self.observations
'''

LEARN_CONFIG = """\
default_settings:
  trainer_type: ppo
  hyperparameters: {batch_size: 32, buffer_size: 128, num_epoch: 2}
  network_settings: {normalize: true, hidden_units: 8}
  time_horizon: 16
  summary_freq: 250
  max_steps: 750
environment_parameters:
  paddle_speed:
    curriculum:
      - {name: fast, value: 0.2, completion_criteria: {measure: progress, behavior: Left, threshold: 0.3}}
      - {name: slow, value: 0.1}
"""

# The arguments of `greenroom serve` that each build script passes.
BUILDS = {"car-build": "car --agents 4 --set game.limit=20", "rally-build": "rally --agents 4 --behavior Left,Right"}

BASE = "--seed 3 --no-media --set hidden=[8] --set final_episodes=4"
COMMON = f"{BASE} --set evaluations=2 --set evaluation_episodes=2"
PPO_UPDATES = "--steps 512 --set rollout=32 --set minibatch=32 --set epochs=2"
PPO = f"{COMMON} {PPO_UPDATES} --set agents=4"
SAC = f"{COMMON} --algo sac --steps 384 --set agents=4 --set minibatch=16 --set learning_starts=64 --set replay=256"
RECORD = "play cartpole --episodes 12 --set game.limit=20 --record DEMO"
SELF_PLAY = "--set 'self_play={save_steps: 100, team_change: 300, swap_steps: 50, window: 3}'"
LESSONS = "--set 'vary.gravity=[{value: 5, until: {progress: 0.2}}, {uniform: [8, 12], until: {progress: 0.6}}, 10]'"

# Each run is a sequence of commands. NAME, DEMO and PORT are replaced, and `train` is given its --out.
RUNS = {
    "ppo-seeds": [f"train cartpole {PPO} --seeds 2"],
    "ppo-lessons-shaping-resume": [
        f"train pendulum {PPO} {LESSONS} --set game.limit=20 --set 'shaping=[{{readings: [1], weight: 1}}]'",
        "train pendulum --resume --steps 1024 --no-media",
    ],
    "ppo-memory-rnd": [f"train signpost {PPO} --set memory=8 --set sequence=8 --set rnd.hidden=[8]"],
    "ppo-images-shared-critic": [f"train beacon {PPO} --set shared_critic=true"],
    "ppo-entities": [f"train berries {PPO} --set attention=8"],
    "ppo-gail-cloning": [
        RECORD,
        f"train cartpole {PPO} --set gail.recording=DEMO --set gail.hidden=[8] --set cloning.recording=DEMO",
    ],
    "sac-scene": [f"train pendulum {SAC} --set game.limit=20"],
    "actor-critic-scene": [f"train cartpole {COMMON} --algo actor-critic --steps 2000 --set agents=2"],
    "self-play-arena": [f"train rally {PPO} --steps 768 --set game.limit=40 {SELF_PLAY}"],
    "poca-arena": [f"train gate {PPO} --algo poca --set agents=6 --set attention=8"],
    "clone-recording": [RECORD, f"train DEMO {COMMON} --steps 20000"],
    "sac-gymnasium-hybrid-resume": [
        f"train games.py:MaskedHybridEnv {SAC}",
        "train games.py:MaskedHybridEnv --resume --steps 640 --no-media",
    ],
    "curiosity-gymnasium": [f"train CartPole-v1 {PPO} --set curiosity.hidden=[8]"],
    "ppo-vector-environment": [f"train games.py:make_vector_environment {PPO}"],
    "pettingzoo-one-behavior": [f"train games.py:SignEnv {PPO}"],
    "pettingzoo-two-behaviors": [f"train games.py:SignEnv {PPO} --set game.has_mover=true"],
    "unity-train": [f"train ./car-build {BASE} {PPO_UPDATES} --set game.port=PORT"],
    "unity-learn": [
        "learn learn.yaml --env ./rally-build --base-port PORT --seed 3 --results-dir runs --run-id NAME --no-media"
    ],
}


def write_inputs(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "games.py").write_text(GAMES_SOURCE)
    (directory / "learn.yaml").write_text(LEARN_CONFIG)
    for name, arguments in BUILDS.items():
        build = directory / name
        build.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m greenroom serve {arguments} "$@"\n')
        build.chmod(0o755)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def record_run(directory: Path, name: str) -> bool:
    """Returns whether every command of the run succeeded. An earlier recording of the run is replaced."""
    start_time = time.perf_counter()
    (directory / f"{name}.demo").unlink(missing_ok=True)
    # The commands run in `directory`, where a relative PYTHONPATH would silently select the installed Greenroom.
    import_paths = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    for command in RUNS[name]:
        command = command.replace("NAME", name).replace("DEMO", f"{name}.demo").replace("PORT", str(find_free_port()))
        argv = shlex.split(command)
        if argv[0] == "train":
            argv += ["--out", f"runs/{name}"]
        if argv[0] != "play" and "--resume" not in argv:
            argv.append("--force")
        process = subprocess.run(
            [sys.executable, "-m", "greenroom", *argv],
            cwd=directory,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)},
            capture_output=True,
            text=True,
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
        if process.returncode != 0:
            print(f"{name:<30} FAILED: greenroom {shlex.join(argv)}\n{process.stderr[-3000:]}", flush=True)
            return False
    print(f"{name:<30} {time.perf_counter() - start_time:5.1f} s", flush=True)
    return True


def record_runs(directory: Path, names: list[str], job_count: int) -> bool:
    write_inputs(directory)
    with ThreadPoolExecutor(job_count) as executor:
        successes = list(executor.map(lambda name: record_run(directory, name), names))
    return all(successes)


def compute_model_outputs(path: Path) -> dict[str, np.ndarray]:
    """Returns the deterministic actions and the recurrent state, for inputs that depend only on the input shapes."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    rng, inputs = np.random.default_rng(0), {}
    for node in sorted(session.get_inputs(), key=lambda node: node.name):
        shape = (BATCH_SIZE, *node.shape[1:])
        if node.name == "action_masks":
            values = rng.random(shape) < 0.9
        elif len(shape) == 4:  # An image.
            values = rng.random(shape)
        else:
            values = rng.standard_normal(shape)
        inputs[node.name] = values.astype(np.float32)
    names = [node.name for node in session.get_outputs() if node.name.startswith(("deterministic_", "recurrent_"))]
    return dict(zip(names, session.run(names, inputs), strict=True))


def compute_max_difference(first_model: Path, second_model: Path) -> float:
    """Returns infinity if the names or shapes of the outputs differ, or if an output is NaN."""
    first, second = compute_model_outputs(first_model), compute_model_outputs(second_model)
    if first.keys() != second.keys() or any(first[name].shape != second[name].shape for name in first):
        return np.inf
    return max(float(np.nan_to_num(np.abs(first[name] - second[name]), nan=np.inf).max()) for name in first)


def read_metrics(path: Path) -> list[dict[str, str]]:
    """Returns the rows without `seconds`. Values are strings, so that NaN equals NaN."""
    rows = map(json.loads, path.read_text().splitlines())
    return [{key: repr(float(value)) for key, value in row.items() if key != "seconds"} for row in rows]


def find_metrics_difference(first_path: Path, second_path: Path) -> str | None:
    first_rows, second_rows = read_metrics(first_path), read_metrics(second_path)
    for index, (first, second) in enumerate(zip(first_rows, second_rows, strict=False)):
        for key in sorted(first.keys() | second.keys()):
            if first.get(key) != second.get(key):
                return f"row {index}, {key}: {first.get(key)} != {second.get(key)}"
    return None if len(first_rows) == len(second_rows) else f"row count: {len(first_rows)} != {len(second_rows)}"


def list_compared_files(run_directory: Path) -> set[Path]:
    paths = [*run_directory.rglob("*.onnx"), *run_directory.rglob("metrics.jsonl")]
    return {path.relative_to(run_directory) for path in paths}


def compare_run(first_run: Path, second_run: Path) -> bool:
    """Prints one line for the run and one for each difference. Returns whether the runs are identical."""
    first_files, second_files = list_compared_files(first_run), list_compared_files(second_run)
    details = [f"{path} is missing from {second_run}" for path in sorted(first_files - second_files)]
    details += [f"{path} is missing from {first_run}" for path in sorted(second_files - first_files)]
    models = sorted(path for path in first_files & second_files if path.suffix == ".onnx")
    metrics_files = sorted(path for path in first_files & second_files if path.suffix == ".jsonl")
    if not models or not metrics_files:
        print(f"{first_run.name:<30} MISSING: {first_run} and {second_run} have no model or no metrics in common")
        return False
    differences = {path: compute_max_difference(first_run / path, second_run / path) for path in models}
    max_difference = max(differences.values())
    details += [f"{path}: max difference {difference:.3g}" for path, difference in differences.items() if difference]
    metrics_details = [
        f"{path}: {difference}"
        for path in metrics_files
        if (difference := find_metrics_difference(first_run / path, second_run / path))
    ]
    print(
        f"{first_run.name:<30} actions {'DIFFER' if max_difference else 'identical'} "
        f"({len(models)} models, max difference {max_difference:.3g}), "
        f"metrics {'DIFFER' if metrics_details else 'equal'}"
    )
    for line in details + metrics_details:
        print(f"    {line}")
    return not (details or metrics_details)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    record = commands.add_parser("record", help="train the runs into DIRECTORY/runs")
    record.add_argument("directory", type=Path)
    record.add_argument("--jobs", type=int, default=2, help="runs to train concurrently (default: 2)")
    compare = commands.add_parser("compare", help="exit with status 1 if two recordings differ")
    compare.add_argument("directories", type=Path, nargs=2, metavar="directory")
    for command in (record, compare):
        command.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(RUNS)}")
    arguments = parser.parse_args()
    if unknown_names := [name for name in arguments.names if name not in RUNS]:
        parser.error(f"unknown run {unknown_names[0]!r}; choose from {', '.join(RUNS)}")
    names = list(dict.fromkeys(arguments.names or RUNS))
    if arguments.command == "record":
        return 0 if record_runs(arguments.directory, names, arguments.jobs) else 1
    first, second = arguments.directories
    matches = [compare_run(first / "runs" / name, second / "runs" / name) for name in names]
    return 0 if all(matches) else 1


if __name__ == "__main__":
    sys.exit(main())
