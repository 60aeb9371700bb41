"""Shared benchmark utilities: running the command line, and scoring an exported model independently of the trainer."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import gymnasium

import greenroom

GREENROOM_COMMAND = [sys.executable, "-m", "greenroom"]
# Command prefix that runs its arguments in a new network namespace with only a loopback interface.
UNSHARE_NETWORK_COMMAND = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_json_command(command, environment_variables=()):
    """Run `command` and parse the last line of its stdout as JSON. Exit if it fails."""
    process = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | dict(environment_variables)
    )
    if process.returncode:
        sys.exit(f"{command} failed with exit code {process.returncode}:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def build_train_command(target, run_directory, **settings):
    overrides = [argument for name, value in settings.items() for argument in ("--set", f"{name}={json.dumps(value)}")]
    return [*GREENROOM_COMMAND, "train", target, "--out", run_directory, "--force", "--no-media", "--json", *overrides]


def train(target, run_directory, **settings):
    """Run `greenroom train` in a subprocess and return its `--json` result."""
    return run_json_command(build_train_command(target, run_directory, **settings))


def matches_filters(name, filters):
    """Return whether `name` contains any of `filters`. An empty list matches every name."""
    return not filters or any(substring in name for substring in filters)


def evaluate_in_gymnasium(model_path, environment_id, episode_count=100, **environment_arguments):
    """Return the mean episode return in a plain Gymnasium loop, which uses none of Greenroom's evaluation code."""
    model, environment = greenroom.load(model_path), gymnasium.make(environment_id, **environment_arguments)
    returns = []
    for episode_index in range(episode_count):
        observation, _ = environment.reset(seed=2**31 + episode_index)  # Above every seed that training uses.
        episode_return, is_done = 0.0, False
        while not is_done:
            observation, reward, terminated, truncated, _ = environment.step(model.act(observation))
            episode_return, is_done = episode_return + float(reward), terminated or truncated
        returns.append(episode_return)
    return statistics.mean(returns)


def create_served_build(directory, serve_arguments):
    """Write a script that a trainer can start as a Unity build. It runs `greenroom serve` with `serve_arguments`."""
    executable = Path(directory, "game.x86_64")
    executable.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m greenroom serve {serve_arguments} "$@"\n')
    executable.chmod(0o755)
    return executable
