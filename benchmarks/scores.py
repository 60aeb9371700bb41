"""Check that the default settings learn: train several seeds of each case, and evaluate each model in Gymnasium.

python benchmarks/scores.py [WORD ...]    the cases whose name contains a WORD; by default all
"""

import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from common import evaluate_in_gymnasium, matches_filters, train

from greenroom.algorithms.ppo_settings import STEPS_PER_UPDATE
from greenroom.utils.machine import count_cpu_cores


class Case(NamedTuple):
    target: str
    environment_id: str
    goal: float
    settings: dict
    environment_arguments: dict | None = None
    seed_count: int = 5


def limit_steps(max_steps):
    """Return the `steps` setting, rounded down because a run rounds its budget up to a whole update."""
    return {"steps": max_steps - max_steps % STEPS_PER_UPDATE}


CASES = {
    "CartPole-v1": Case("CartPole-v1", "CartPole-v1", 475, limit_steps(100_000)),
    "Acrobot-v1": Case("Acrobot-v1", "Acrobot-v1", -90, limit_steps(300_000)),
    "Pendulum-v1": Case("Pendulum-v1", "Pendulum-v1", -200, limit_steps(300_000)),
    "LunarLander-v3": Case("LunarLander-v3", "LunarLander-v3", 200, limit_steps(1_000_000)),
    "LunarLanderContinuous-v3": Case(
        "LunarLanderContinuous-v3", "LunarLanderContinuous-v3", 200, limit_steps(1_000_000)
    ),
    "scene cartpole": Case("cartpole", "CartPole-v1", 475, limit_steps(100_000)),
    "scene pendulum": Case("pendulum", "Pendulum-v1", -200, limit_steps(300_000)),
    "scene cartpole, the article's actor-critic": Case(
        "cartpole", "CartPole-v1", 195, {"algo": "actor-critic"}, {"max_episode_steps": 200}, seed_count=10
    ),
}


def train_and_evaluate(case, seed):
    with tempfile.TemporaryDirectory() as run_directory:
        train(case.target, run_directory, seed=seed, workers=0, **case.settings)
        return evaluate_in_gymnasium(run_directory, case.environment_id, **case.environment_arguments or {})


def main():
    print("| Case | Goal | Median | Seeds at the goal | Each seed |\n|---|---|---|---|---|")
    has_failed = False
    for name, case in CASES.items():
        if matches_filters(name, sys.argv[1:]):
            with ThreadPoolExecutor(count_cpu_cores()) as pool:
                scores = list(pool.map(train_and_evaluate, [case] * case.seed_count, range(case.seed_count)))
            median, solved_count = statistics.median(scores), sum(score >= case.goal for score in scores)
            seed_scores = ", ".join(f"{score:.0f}" for score in scores)
            cells = name, str(case.goal), f"{median:.1f}", f"{solved_count} of {case.seed_count}", seed_scores
            print("|", " | ".join(cells), "|", flush=True)
            has_failed |= solved_count <= case.seed_count / 2
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
