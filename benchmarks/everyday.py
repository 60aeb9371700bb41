"""Measure the wall-clock time of the commands other than training, at a typical size and at 10x: the best of 3 runs.

python benchmarks/everyday.py
"""

import subprocess
import tempfile
import time
from pathlib import Path

from common import GREENROOM_COMMAND


def time_command(arguments, directory):
    if "--record" in arguments:  # A recording is never overwritten.
        Path(directory, arguments.partition("--record")[2].split()[0]).unlink(missing_ok=True)
    start_time = time.perf_counter()
    subprocess.run([*GREENROOM_COMMAND, *arguments.split()], cwd=directory, check=True, capture_output=True)
    return time.perf_counter() - start_time


def create_cases(scale):
    """Return each case's commands by name: any setup commands, then the timed one."""
    return {
        "--help": ["--help"],
        "eval of a scene, 100 episodes": [
            f"train car --out car{scale} --steps {scale}50k",
            f"eval car{scale} --episodes {scale}00",
        ],
        "eval in Gymnasium, 100 episodes": [
            f"train CartPole-v1 --out gym{scale} --steps {scale}00k",
            f"eval gym{scale} --episodes {scale}00",
        ],
        "play --save a GIF, 2 episodes": [f"play car{scale} --save car.gif --episodes {2 * scale}"],
        "play --save an MP4, 2 episodes": [f"play car{scale} --save car.mp4 --episodes {2 * scale}"],
        "report on 2 runs": [f"report {f'car{scale} gym{scale} ' * scale}"],
        "inspect a run of 100k steps": [f"inspect gym{scale}"],
        "--resume a finished run of 100k steps": [f"train CartPole-v1 --out gym{scale} --resume --no-media"],
        "--resume SAC with 2k steps to replay": [
            f"train pendulum --algo sac --out sac{scale} --steps {2 * scale}k --no-media",
            f"train pendulum --out sac{scale} --resume --no-media",
        ],
        "play --record, 50 episodes": [f"play car-obstacle --record {scale}.demo --episodes {50 * scale}"],
        "inspect the recording": [f"inspect {scale}.demo"],
    }


def measure_best_seconds(commands, directory):
    """Run the setup commands once, and return the shortest of 3 runs of the last command."""
    *setup_commands, timed_command = commands
    for arguments in setup_commands:
        time_command(arguments, directory)
    return min(time_command(timed_command, directory) for _ in range(3))


def main():
    with tempfile.TemporaryDirectory() as directory:
        print("| Command | Typical size | 10x size |\n|---|---|---|")
        for name in create_cases(1):
            typical_seconds, scaled_seconds = (
                measure_best_seconds(create_cases(scale)[name], directory) for scale in (1, 10)
            )
            print(f"| {name} | {typical_seconds:.2f} | {scaled_seconds:.2f} |", flush=True)
        print("\n| Target | Seconds that the GIFs and the report add |\n|---|---|")
        for target in ("cartpole", "car-obstacle", "CartPole-v1", "Pendulum-v1"):
            seconds_with_media, seconds_without_media = (
                measure_best_seconds([f"train {target} --steps 20k --force {flag}"], directory)
                for flag in ("", "--no-media")
            )
            print(f"| {target} | {seconds_with_media - seconds_without_media:.1f} |", flush=True)


if __name__ == "__main__":
    main()
