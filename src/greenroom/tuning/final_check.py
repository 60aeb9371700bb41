"""The final check: a significance test of one policy against the goal, on episodes that no selection has used."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from greenroom.brains.model import Model
from greenroom.core.transition import Episodes
from greenroom.tuning.context import SearchContext, get_attempt_run
from greenroom.tuning.study import Attempt, Candidate
from greenroom.tuning.trial_runner import run_greedy_episodes

MAX_EPISODE_COUNT = 1000
FIRST_SIGNIFICANCE_LEVEL = 0.05


class FinalCheck(NamedTuple):
    candidate: Candidate
    attempt: Attempt
    episodes: Episodes
    interval: tuple[float, float]
    confidence: float
    is_goal_reached: bool


def evaluate_model_file(context: SearchContext, path: Path, should_stop: Callable[[], bool]) -> Episodes:
    """Play fresh episodes, for at most 1/30 of the budget."""
    config, model = context.config, Model(path.read_bytes()).attach(context.factory.spaces)
    available_seconds = config.budget_seconds - context.elapsed_seconds - config.reserved_seconds / 2
    return run_greedy_episodes(
        model,
        context.factory,
        config.fixed_settings.get("evaluation_limit"),
        MAX_EPISODE_COUNT,
        context.allocate_seed(),
        max(min(config.budget_seconds / 30, available_seconds), 0),
        should_stop,
    )


def run_final_check(
    context: SearchContext, candidate: Candidate, attempt: Attempt, should_stop: Callable[[], bool]
) -> FinalCheck:
    """Each check halves the significance level, so that repeated testing cannot by itself make a policy pass."""
    config, metadata = context.config, context.study.metadata
    with context.condition:
        check_count = metadata["checks"] = metadata.get("checks", 0) + 1
        context.save_candidate(candidate)
    episodes = evaluate_model_file(context, get_attempt_run(config.run_directory, attempt).policy, should_stop)
    confidence = 1 - FIRST_SIGNIFICANCE_LEVEL / 2 ** (check_count - 1)
    interval = config.goal.compute_interval(episodes, confidence)
    is_goal_reached = config.goal.value is not None and interval[0] >= config.goal.value
    with context.condition:
        attempt.failed_final_check = not is_goal_reached
        context.save_candidate(candidate)
    return FinalCheck(candidate, attempt, episodes, interval, confidence, is_goal_reached)
