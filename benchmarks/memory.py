"""Measure the peak memory of a short and a long run, including their videos and reports. Linux and macOS.

python benchmarks/memory.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import GREENROOM_COMMAND, build_train_command, create_served_build

# The target, its settings, and the step counts of the short and the long run.
RUNS = [
    ("pendulum", {}, (300_000, 10_000_000)),
    ("pendulum", {"algo": "actor-critic"}, (100_000, 2_000_000)),
    ("CartPole-v1", {"workers": 0}, (100_000, 2_000_000)),
]
FAKE_PLAYER_SCRIPT = Path(__file__).absolute().parents[1] / "tests" / "fake_player.py"


def build_train_command_with_media(target, settings, directory):
    return [argument for argument in build_train_command(target, directory, **settings) if argument != "--no-media"]


def build_spawning_command(total_agent_count, directory):
    """`learn` on a fake build that destroys its 500 agents after three steps, and spawns others with new ids."""
    executable, config_path = Path(directory, "game"), Path(directory, "config.yaml")
    executable.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{FAKE_PLAYER_SCRIPT}" --agents 500 "$@"\n')
    executable.chmod(0o755)
    step_count = 3 * total_agent_count
    config_path.write_text(f"default_settings: {{max_steps: {step_count}, network_settings: {{hidden_units: 32}}}}")
    return [*GREENROOM_COMMAND, "learn", config_path, "--env", executable, "--results-dir", directory]


def build_camera_command(directory):
    """`learn` with ML-Agents' default buffer of 10,240 steps, on images of 84 x 84 x 3, for five updates."""
    config_path = Path(directory, "config.yaml")
    config_path.write_text("default_settings: {max_steps: 52000}")
    executable = create_served_build(directory, "beacon --set game.pixels=84")
    return [*GREENROOM_COMMAND, "learn", config_path, "--env", executable, "--results-dir", directory]


def measure_peak_megabytes(build_command, *arguments):
    with tempfile.TemporaryDirectory() as directory:
        command = build_command(*arguments, directory)
        # An empty compilation cache each time, since compilation uses the most memory.
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{directory}/cache"}
        process = subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(f"{command} failed with exit code {os.waitstatus_to_exitcode(wait_status)}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    print("| Run | Short | Long |\n|---|---|---|")
    for target, settings, step_counts in RUNS:
        cells = []
        for step_count in step_counts:
            peak = measure_peak_megabytes(build_train_command_with_media, target, settings | {"steps": step_count})
            cells.append(f"{peak:.0f} MB at {step_count:,} steps")
        print(f"| {target}, {settings.get('algo', 'ppo')} | {' | '.join(cells)} |", flush=True)
    cells = [
        f"{measure_peak_megabytes(build_spawning_command, agent_count):.0f} MB at {agent_count:,} agents"
        for agent_count in (50_000, 1_000_000)
    ]
    print(f"| learn, agents spawned and destroyed | {' | '.join(cells)} |")
    print(f"| learn, a buffer of 10,240 camera frames | {measure_peak_megabytes(build_camera_command):.0f} MB | |")


if __name__ == "__main__":
    main()
