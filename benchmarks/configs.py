"""Check that every ML-Agents configuration in a directory trains: three updates per behavior on a stub, and an export.

python benchmarks/configs.py DIRECTORY [WORD ...]    the files whose path contains a WORD; by default all

To finish in minutes, buffer_size is capped at 1,024, batch_size at 512 or one sequence, buffer_init_steps at 256 and
the self-play intervals at 1,000. Every other setting is unchanged, except the paths of demonstrations and weights.
"""

import itertools
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
from common import GREENROOM_COMMAND, create_served_build, matches_filters, run_json_command

import greenroom
from greenroom import Arena, Bounds, Branch, GreenroomError, Outcome, Sensor, Spec
from greenroom.utils.machine import count_cpu_cores

PORTS = itertools.count(24_000)
HYPERPARAMETER_LIMITS = {"buffer_size": 1024, "batch_size": 512, "buffer_init_steps": 256}
# A substring of a configuration's file name -> the stub's `extra_sensors`.
EXTRA_SENSORS = {
    "Visual": "camera",
    "Match3": "camera",
    "FoodCollector": "camera",
    "GridWorld": "goal",
    "Sorter": "set",
}


class StubArena(Arena):
    """Two teams of two agents, with continuous and masked discrete actions."""

    teams = (0, 0, 1, 1)
    limit: int = 20
    extra_sensors: str = "none"

    @property
    def spec(self):
        camera, goal = Sensor("camera", (3, 36, 36), is_bytes=True), Sensor("goal", 2, is_goal=True)
        sensors_by_kind = {"camera": [camera], "goal": [camera, goal], "set": [Sensor("set", (5, 3))]}
        return Spec([*sensors_by_kind.get(self.extra_sensors, []), Sensor("vector", 4)], [Bounds()], [Branch(3)])

    def start(self, key):
        return jax.random.uniform(key, (4, 4))

    def observe(self, state):
        return {
            sensor.name: jax.vmap(lambda agent_state, shape=sensor.shape: jnp.resize(agent_state, shape))(state)
            for sensor in self.spec.sensors
        }

    def allowed(self, state):
        return (state[:, :3] < 0.8).at[:, 0].set(True)

    def step(self, state, action, key):
        return Outcome(self.start(key), action[0][:, 0] * (state[:, 0] - 0.5), state[0, 1] < 0.1)


def shorten_training(behavior):
    hyperparameters = behavior["hyperparameters"]
    for name, limit in HYPERPARAMETER_LIMITS.items():
        if name in hyperparameters:
            hyperparameters[name] = min(hyperparameters[name], limit)
    sequence_length = (behavior["network_settings"]["memory"] or {}).get("sequence_length", 1)
    hyperparameters["batch_size"] = max(hyperparameters["batch_size"], sequence_length)
    if self_play := behavior["self_play"]:
        self_play |= {name: min(self_play[name], 1000) for name in ("save_steps", "swap_steps", "team_change")}
    return behavior | {"max_steps": 3 * 1024 + 500, "summary_freq": 1000, "init_path": None}


def train_configuration(path):
    """Return a description of the outcome. Raises `SystemExit` or `AssertionError` if training fails."""
    try:
        config = greenroom.learn(path, "--check").configuration
    except GreenroomError as error:
        return f"rejected: {error}"
    if not (config["behaviors"] or config["default_settings"]):
        return "lists no behavior, so neither trainer has anything to train"
    extra_sensors = next((kind for substring, kind in EXTRA_SENSORS.items() if substring in path.stem), "none")
    scene, scene_override = f"{Path(__file__).absolute()}:StubArena", f"game.extra_sensors={extra_sensors}"
    behaviors = config["behaviors"] or {"Agent": config["default_settings"]}
    config["behaviors"] = {name: shorten_training(behavior) for name, behavior in behaviors.items()}
    with tempfile.TemporaryDirectory() as directory:
        demo_path, config_path = Path(directory, "expert.demo"), Path(directory, "config.yaml")
        for behavior in config["behaviors"].values():
            for section in filter(None, (behavior["reward_signals"].get("gail"), behavior["behavioral_cloning"])):
                section["demo_path"] = str(demo_path)
                if not demo_path.exists():
                    greenroom.play(scene, record=demo_path, episodes=20, set=[scene_override])
        config_path.write_text(
            json.dumps({name: config[name] for name in ("behaviors", "environment_parameters", "engine_settings")})
        )
        for behavior_names in itertools.batched(behaviors, 2):  # One behavior per team.
            executable = create_served_build(
                directory, f"{scene} --agents 12 --behavior '{','.join(behavior_names)}' --set {scene_override}"
            )
            command = [*GREENROOM_COMMAND, "learn", config_path, "--env", executable, "--results-dir", directory]
            command += ["--base-port", next(PORTS), "--no-media", "--json", "--force"]
            for name, result in run_json_command(command)["behaviors"].items():
                rows = map(json.loads, Path(result["out"], "metrics.jsonl").read_text().splitlines())
                assert sum("policy_loss" in row for row in rows) >= 2, name
                assert greenroom.inspect(Path(directory, "ppo", f"{name}.onnx"))["problems"] == []
    return "trained"


def try_configuration(path):
    try:
        return train_configuration(path)
    except (SystemExit, AssertionError) as error:
        return f"FAILED: {error!s}"


if __name__ == "__main__":
    paths = [path for path in sorted(Path(sys.argv[1]).rglob("*.yaml")) if matches_filters(str(path), sys.argv[2:])]
    with ThreadPoolExecutor(count_cpu_cores()) as pool:
        for path, outcome in zip(paths, pool.map(try_configuration, paths), strict=True):
            print(f"{path.relative_to(sys.argv[1])}: {outcome}", flush=True)
