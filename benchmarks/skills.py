"""Ablate each training feature: train the scene that needs it, with the feature and without.

python benchmarks/skills.py [WORD ...]    the cases whose name contains a WORD; by default all

Each policy.onnx is evaluated on 1,000 new episodes. A served case trains over Unity's protocol, on Linux or macOS.
"""

import itertools
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from common import GREENROOM_COMMAND, create_served_build, matches_filters, run_json_command, train

from greenroom.environments.registry import find_target
from greenroom.utils.machine import count_cpu_cores

DEMO_FILE = "expert.demo"
PORTS = itertools.count(23_000)


class Case(NamedTuple):
    scene: str
    settings: dict
    seed_count: int = 5
    is_served: bool = False


UNTRAINED_OPPONENT_SETTINGS = {"save_steps": 10**9, "latest_share": 0}
CASES = {
    **{f"{scene}, directly": Case(scene, {}, 3) for scene in ("beacon", "signpost", "berries")},
    **{f"{scene}, served": Case(scene, {}, 3, True) for scene in ("beacon", "signpost", "berries")},
    "signpost, memory off": Case("signpost", {"memory": None}, 3),
    "rally, self-play": Case("rally", {}),
    "rally, against its untrained self only": Case("rally", {"self_play": UNTRAINED_OPPONENT_SETTINGS}),
    "gate, poca": Case("gate", {"algo": "poca"}),
    "gate, independent PPO": Case("gate", {}),
    "maze, curiosity": Case("maze", {}),
    "maze, rnd": Case("maze", {"curiosity": None, "rnd": True}),
    "maze, plain PPO": Case("maze", {"curiosity": None}),
    "car-obstacle, cloned offline": Case("car-obstacle", {"algo": "clone"}),
    "car, gail with no reward": Case("car", {"reward_scale": 0, "gail.recording": DEMO_FILE}),
    "car, no reward": Case("car", {"reward_scale": 0}),
}


def train_and_evaluate(case, seed):
    """Return the success rate and the number of training steps."""
    with tempfile.TemporaryDirectory() as directory:
        target, settings = case.scene, case.settings | {"seed": seed}
        demo_path, run_directory = str(Path(directory, DEMO_FILE)), Path(directory, "run")
        if case.settings.get("algo") == "clone" or "gail.recording" in settings:
            play_command = [*GREENROOM_COMMAND, "play", case.scene, "--record", demo_path]
            run_json_command([*play_command, "--episodes", 50, "--seed", seed, "--json"])
            settings = {name: demo_path if value == DEMO_FILE else value for name, value in settings.items()}
            target = target if "gail.recording" in settings else demo_path
        if case.is_served:
            target = create_served_build(directory, f"{case.scene} --agents 16")
            settings |= find_target(case.scene).get_preset("ppo") | {"game.port": next(PORTS)}
        train(target, run_directory, **settings)
        # Unity's protocol does not report episode success, so a served case is also evaluated on the scene directly.
        eval_command = [*GREENROOM_COMMAND, "eval", run_directory / "policy.onnx", "--on", case.scene]
        evaluation = run_json_command([*eval_command, "--episodes", 1000, "--seed", 1, "--json"])
        return evaluation["success_rate"], json.loads((run_directory / "run.json").read_text())["result"]["steps"]


def main():
    print("| Case | Steps | Success of each seed |\n|---|---|---|")
    with ThreadPoolExecutor(count_cpu_cores()) as pool:
        futures_by_case = {
            name: [pool.submit(train_and_evaluate, case, seed) for seed in range(case.seed_count)]
            for name, case in CASES.items()
            if matches_filters(name, sys.argv[1:])
        }
        for name, futures in futures_by_case.items():
            success_rates, step_counts = zip(*(future.result() for future in futures), strict=True)
            print(f"| {name} | {step_counts[0]:,} | {', '.join(f'{rate:.1%}' for rate in success_rates)} |", flush=True)


if __name__ == "__main__":
    main()
