"""Detects common failures of a training run, and suggests remedies."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from greenroom.core.spec import Spec
from greenroom.core.transition import Episodes
from greenroom.training.advice import Advisor
from greenroom.training.random_baseline import Stall
from greenroom.training.return_statistics import compute_z_score, get_tolerance
from greenroom.training.statistics import MIN_SAMPLE_SIZE, TrainingStatistics

MIN_STEPS = 2000
"""A shorter run has too little data for a diagnosis."""


class DiagnosticInputs(NamedTuple):
    spec: Spec
    statistics: TrainingStatistics
    metric_rows: Sequence[Mapping[str, float]]
    final_episodes: Episodes
    """The final evaluation of the best policy."""
    is_comparable: bool
    """`final_episodes` are whole episodes with greedy actions, in the same environment as training."""
    stall: Stall | None
    has_missed_threshold: bool
    """The budget ended before the run reached `until`."""
    advisor: Advisor
    max_discrete_entropy: float
    """The mean entropy of a uniform choice among the actions that the latest masks allowed."""
    ignores_group_rewards: bool
    greedy_actions: np.ndarray
    """The best policy's continuous actions on recent observations, `[rows, actions]`."""
    is_entropy_averaged: bool
    """The entropy metric is the mean over the continuous actions, not the sum."""
    is_entropy_tuned: bool
    """The algorithm adjusts its entropy coefficient toward a target entropy."""
    action_reach: float
    environment_seconds: float
    update_seconds: float
    training_seconds: float
    """Wall-clock time of training in this process."""
    steps_per_second: float

    def average_late_metric(self, name: str) -> float:
        """Return a metric's mean over the second half of the rows that have it."""
        values = [row[name] for row in self.metric_rows if name in row]
        return float(np.mean(values[len(values) // 2 :])) if values else math.nan


def diagnose_run(inputs: DiagnosticInputs) -> dict[str, str]:
    """Return the message of each finding, by name."""
    has_choice = inputs.max_discrete_entropy > 0 or any(low < high for low, high in inputs.spec.continuous)
    if inputs.statistics.steps < MIN_STEPS or not has_choice:
        return {}
    messages = {name: " ".join(filter(None, detect(inputs))) for name, detect in _DETECTORS.items()}
    findings = {name: message for name, message in messages.items() if message}
    success_rate = inputs.final_episodes.success_rate
    has_failed = inputs.stall or inputs.has_missed_threshold or (success_rate is not None and success_rate < 0.5)
    # The other findings are symptoms that a solved task can have too.
    if not (has_failed or findings.keys() & {"no_reward", "greedy_is_worse"}):
        return {}
    return {name: message for name, message in findings.items() if not findings.keys() & _CAUSES.get(name, set())}


def describe_time_shares(inputs: DiagnosticInputs) -> str | None:
    """A slow environment also gets its remedy here, because a run that is doing well has no findings."""
    # With parallel seeds, or updates that overlap collection, the sum exceeds the wall-clock time.
    total_seconds = max(inputs.training_seconds, inputs.environment_seconds + inputs.update_seconds, 1e-9)
    environment_share, update_share = inputs.environment_seconds / total_seconds, inputs.update_seconds / total_seconds
    if not environment_share:
        return None
    shares = f"environment steps took {environment_share:.0%} of the training time, and updates {update_share:.0%}"
    remedy = _is_environment_slow(inputs) and inputs.advisor.suggest_remedies(
        "add_workers", "add_players", condition="To train faster,"
    )
    return f"{shares}. {remedy}" if remedy else shares


def _is_environment_slow(inputs: DiagnosticInputs) -> bool:
    return inputs.environment_seconds > 0.85 * inputs.training_seconds > 1 and inputs.steps_per_second < 2000


def _detect_constant_reward(inputs: DiagnosticInputs) -> Iterator[str]:
    """A constant positive return is not reported, because it is also what a solved task gives."""
    statistics, advisor = inputs.statistics, inputs.advisor
    if inputs.ignores_group_rewards and not any(statistics.rewards):
        yield f"Every reward is a group reward, which {advisor.settings['algo']} does not learn from."
        yield advisor.suggest_remedies("use_poca")
        return
    values = [*statistics.returns, *inputs.final_episodes.returns] if statistics.returns else statistics.rewards
    is_imitating = advisor.settings.get("gail") or advisor.settings.get("cloning")
    if not values or max(values) > 0 or np.ptp(values) > get_tolerance(values) or is_imitating:
        return
    if len(set(statistics.rewards)) == 1 or (statistics.returns and not any(values)):
        subject = "every episode returned" if statistics.returns else "every step's reward was"
        yield f"The reward never varied: {subject} {values[0]:g}. Check the environment's reward function."
        yield advisor.suggest_remedies("add_curiosity", "add_demonstrations", condition="If the reward is sparse,")


def _detect_random_performance(inputs: DiagnosticInputs) -> Iterator[str]:
    if (stall := inputs.stall) and stall.has_headroom:
        yield f"The policy is no better than random play: it scores {stall.score:.4g}, and random actions"
        yield f"{stall.random_score:.4g}. Check that the observations contain what determines the best action, and"
        yield "that the environment applies the actions."
        yield inputs.advisor.suggest_remedies(
            "train_longer", "search_longer", "lower_learning_rate", condition="If both hold,"
        )


def _detect_constant_sensor(inputs: DiagnosticInputs) -> Iterator[str]:
    for sensor_key, values in inputs.statistics.constant.items():
        indices = [str(index) for index, value in enumerate(values) if value is not None]
        subject = "The" if len(indices) == len(values) else f"Element {', '.join(indices)} (from 0) of the"
        yield f"{subject} sensor '{inputs.spec.sensors[int(sensor_key)].name}' never changed."
    if inputs.statistics.constant:
        yield "Check that the environment sets it, or remove it."


def _detect_entropy_collapse(inputs: DiagnosticInputs) -> Iterator[str]:
    spec = inputs.spec
    # 5% of the maximum discrete entropy, and a standard deviation of 2.5% of each continuous range.
    min_entropy = 0.05 * inputs.max_discrete_entropy
    gaussian_count = min(len(spec.continuous), 1) if inputs.is_entropy_averaged else len(spec.continuous)
    min_entropy += gaussian_count * math.log(0.05 * inputs.action_reach * math.sqrt(2 * math.pi * math.e))
    if inputs.average_late_metric("entropy") < min_entropy and not inputs.is_entropy_tuned:
        yield "The entropy collapsed: the policy stopped exploring before it improved."
        yield inputs.advisor.suggest_remedies("lower_learning_rate", "raise_entropy")


def _detect_saturated_actions(inputs: DiagnosticInputs) -> Iterator[str]:
    low, high = np.array(inputs.spec.continuous).reshape(-1, 2).T
    margin = 0.005 * np.where(np.isfinite(high - low), high - low, 0)
    is_at_low = (inputs.greedy_actions <= low + margin).mean(axis=0) >= 0.97
    is_at_high = (inputs.greedy_actions >= high - margin).mean(axis=0) >= 0.97
    is_saturated = (low < high) & (is_at_low | is_at_high)
    if is_saturated.any():
        indices = ", ".join(map(str, np.flatnonzero(is_saturated)))
        yield f"Continuous action {indices} (from 0) is saturated at a bound, whatever the observation."
        yield inputs.advisor.suggest_remedies("lower_learning_rate", condition="If that is not optimal,")


def _detect_low_explained_variance(inputs: DiagnosticInputs) -> Iterator[str]:
    stall, explained_variance = inputs.stall, inputs.average_late_metric("explained_variance")
    # With the same reward for every action, the returns vary only with the episode's length.
    if stall and (stall.has_headroom or len(set(inputs.statistics.rewards)) > 1) and explained_variance < 0.05:
        yield f"The critic's explained variance is {max(explained_variance, 0):.0%}, so the policy learns from noise."
        yield "Check that the observations contain what determines the reward."
        yield inputs.advisor.suggest_remedies("add_memory", condition="If the history matters,")


def _detect_worse_greedy_policy(inputs: DiagnosticInputs) -> Iterator[str]:
    greedy_returns, sampled_returns = inputs.final_episodes.returns, inputs.statistics.get_last_returns(0.1)
    if not inputs.is_comparable or min(len(greedy_returns), len(sampled_returns)) < MIN_SAMPLE_SIZE:
        return
    greedy_return, sampled_return = greedy_returns.mean(), np.mean(sampled_returns)
    min_gap = max(0.3 * max(abs(sampled_return), abs(greedy_return)), 0.15 * np.ptp(inputs.statistics.returns))
    if sampled_return - greedy_return > min_gap and compute_z_score(sampled_returns, greedy_returns) > 4:
        yield f"Greedy actions score {greedy_return:.4g}, far below the {sampled_return:.4g} of sampled actions:"
        yield "the policy relies on randomness. Use the model's sampled outputs."
        yield inputs.advisor.suggest_remedies(
            "train_longer", "search_longer", "lower_entropy", "add_memory", condition="For a better greedy policy,"
        )


def _detect_slow_environment(inputs: DiagnosticInputs) -> Iterator[str]:
    if _is_environment_slow(inputs):
        yield "The environment takes nearly all the time, so its speed limits the training."
        yield inputs.advisor.suggest_remedies("add_workers", "add_players", condition="For more instances in parallel,")
        yield inputs.advisor.suggest_remedies("use_sac", condition="To need fewer steps,")


_DETECTORS: dict[str, Callable[[DiagnosticInputs], Iterator[str]]] = {
    "no_reward": _detect_constant_reward,
    "no_better_than_random": _detect_random_performance,
    "constant_sensor": _detect_constant_sensor,
    "entropy_collapsed": _detect_entropy_collapse,
    "actions_at_bound": _detect_saturated_actions,
    "blind_critic": _detect_low_explained_variance,
    "greedy_is_worse": _detect_worse_greedy_policy,
    "slow_game": _detect_slow_environment,
}
"""Each yields the parts of its message, or nothing. The keys are public: they are those of a result's `findings`."""

_CAUSES = {
    "no_better_than_random": {"no_reward", "greedy_is_worse"},
    "entropy_collapsed": {"no_reward"},
    "blind_critic": {"no_reward", "greedy_is_worse"},
}
"""By finding: the findings that explain it, and so replace it."""
