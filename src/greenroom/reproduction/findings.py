"""Tests each published claim against the runs. Every verdict is computed from their data."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from greenroom.core.types import JsonObject
from greenroom.reporting.run_record import RunRecord
from greenroom.reproduction.experiments import PAPER, PRESET, Experiment

STEADY_SUCCESS_RATE = 0.95
"""A seed is steady from the first evaluation after which its success rate never falls below this."""
ARTICLE_GOAL_LENGTH = 195
ARTICLE_WINDOW_EPISODES = 10
MIN_EFFECT_SIZE = 0.1
"""The threshold for a difference in success rate, or for a drop in return as a fraction of its range."""

HOLDS, FAILS, PARTLY, UNTESTED = "holds", "does not hold", "holds in part", "not settled"

type Assessment = tuple[str, str]
"""A verdict and its reason."""


@dataclass(frozen=True)
class RecipeResult:
    """All seeds of one recipe in one experiment."""

    record: RunRecord
    seed_results: list[JsonObject]
    ablation_success_rates: Mapping[str, list[float]]
    """By ablation name, each seed's success rate."""

    @property
    def steps(self) -> int:
        return max(int(result["steps"]) for result in self.seed_results)

    @property
    def success_rates(self) -> list[float]:
        return [result["success_rate"] for result in self.seed_results]

    @property
    def convergence_step(self) -> float:
        """The median over seeds of the step from which a seed is steady. Infinite if most seeds never are."""
        convergence_steps = []
        for steps, success_rates in self.record.get_series("success_rate"):
            unsteady_indices = np.flatnonzero(success_rates < STEADY_SUCCESS_RATE)
            convergence_steps.append(np.append(steps, np.inf)[unsteady_indices[-1] + 1 if len(unsteady_indices) else 0])
        return float(statistics.median(convergence_steps))

    def __str__(self) -> str:
        step = self.convergence_step
        convergence = f"steady from {format_count(step)}" if np.isfinite(step) else "not steady"
        return f"{_format_rates(self.success_rates)} success in {format_count(self.steps)} decisions; {convergence}"


type ExperimentResults = Mapping[str, Mapping[str, RecipeResult]]
"""By experiment name, then by recipe."""


class Finding(NamedTuple):
    """Field names are `--json` keys."""

    experiment: str
    published: str
    """The published claim."""
    theirs: str
    """The result of the published recipe in this reproduction."""
    ours: str
    """The result of Greenroom's preset."""
    verdict: str
    reason: str


def format_count(count: float) -> str:
    divisor, suffix = (1e6, "M") if count >= 999_500 else (1e3, "k") if count >= 1e3 else (1, "")
    return f"{count / divisor:.3g}{suffix}"


def assess_article(result: RecipeResult) -> Finding:
    window, goal_sum = np.ones(ARTICLE_WINDOW_EPISODES), ARTICLE_GOAL_LENGTH * ARTICLE_WINDOW_EPISODES
    moving_sums = [np.convolve(lengths, window, "valid") for _, lengths in result.record.get_series("length")]
    seed_count = len(moving_sums)
    reached_count = sum(sums.max() >= goal_sum for sums in moving_sums)
    converged_count = sum(sums[-1] >= goal_sum for sums in moving_sums)
    all_converged = converged_count == seed_count
    scores = ", ".join(f"{seed_result['score']:.0f}" for seed_result in result.seed_results)
    return Finding(
        experiment="cartpole, one-step actor-critic",
        published="learns to balance for 200 steps within 200 episodes",
        theirs=f"{reached_count} of {seed_count} seeds reached a ten-episode mean of {ARTICLE_GOAL_LENGTH}; "
        f"{converged_count} ended there",
        ours=f"keeping the best policy scores {scores} of 200",
        verdict=HOLDS if all_converged else PARTLY if reached_count else FAILS,
        reason="Every seed ends at the goal." if all_converged else "The last policy is not reliably a good one.",
    )


def assess_paper(experiments: Mapping[str, Experiment], results: ExperimentResults) -> list[Finding]:
    paper = {name: results_by_recipe[PAPER] for name, results_by_recipe in results.items()}
    claims = {
        "line-one": ("steady after 2.5M steps", assess_convergence(paper["line-one"], 2_500_000)),
        "line-many": (
            "steady after 25k steps, 100 times sooner",
            assess_parallel_speedup(paper["line-one"], paper["line-many"], experiments["line-many"].agents),
        ),
        "space": ("steady after 1.5M steps", assess_convergence(paper["space"], 1_500_000)),
        "car": ("reward rises fast, then falls and settles, because of targets behind", assess_car(paper["car"])),
        "obstacle-beside": (
            "learns to pass, using the rays",
            assess_obstacle(paper["obstacle-beside"], experiments["obstacle-beside"].full_steps),
        ),
        "obstacle-behind": (
            "the same claim, on a placement it did not try",
            assess_obstacle(paper["obstacle-behind"], experiments["obstacle-behind"].full_steps),
        ),
    }
    return [
        Finding(experiments[name].title, claim, str(paper[name]), str(results[name][PRESET]), *assessment)
        for name, (claim, assessment) in claims.items()
    ]


def assess_convergence(result: RecipeResult, published_steps: int) -> Assessment:
    if result.convergence_step <= published_steps:
        return HOLDS, f"It takes {format_count(result.convergence_step)} decisions here."
    if result.steps < published_steps:
        return UNTESTED, f"It is not steady yet, but this budget is below {format_count(published_steps)}. Use --full."
    success_rate = statistics.median(
        float(np.interp(published_steps, steps, rates)) for steps, rates in result.record.get_series("success_rate")
    )
    return FAILS, (
        f"At {format_count(published_steps)} decisions the median seed succeeds in {success_rate:.0%}, "
        f"not a steady {STEADY_SUCCESS_RATE:.0%}."
    )


def assess_parallel_speedup(single_agent: RecipeResult, many_agents: RecipeResult, agent_count: int) -> Assessment:
    if not np.isfinite(single_agent.convergence_step + many_agents.convergence_step):
        return UNTESTED, "One of the two runs was not steady within its budget. Use --full."
    speedup = max(single_agent.convergence_step, 1) / max(many_agents.convergence_step, 1)
    reason = (
        f"Counting steps of the whole scene, it is {speedup * agent_count:.0f} times sooner. "
        f"Counting decisions, {speedup:.1f} times."
    )
    return HOLDS if speedup >= 10 else PARTLY if speedup * agent_count >= 10 else FAILS, reason


def assess_car(result: RecipeResult) -> Assessment:
    return_drops = []
    for _, returns in result.record.get_series("return"):
        bin_means = np.array([chunk.mean() for chunk in np.array_split(returns, min(10, len(returns)))])
        return_drops.append((bin_means.max() - bin_means[-1]) / (np.ptp(bin_means) or 1))
    return_drop = statistics.median(return_drops)
    ahead_rate, behind_rate = (statistics.median(result.ablation_success_rates[name]) for name in ("ahead", "behind"))
    confirmed_count = int(return_drop > MIN_EFFECT_SIZE) + int(ahead_rate - behind_rate > MIN_EFFECT_SIZE)
    reason = (
        f"Reward ends {return_drop:.0%} of its rise below its peak. "
        f"Success is {ahead_rate:.0%} with the target ahead and {behind_rate:.0%} with it behind."
    )
    return (FAILS, PARTLY, HOLDS)[confirmed_count], reason


def assess_obstacle(result: RecipeResult, full_steps: int) -> Assessment:
    rate_pairs = list(zip(result.success_rates, result.ablation_success_rates["blank"], strict=True))
    solved_pairs = [(rate, ablated_rate) for rate, ablated_rate in rate_pairs if rate >= STEADY_SUCCESS_RATE]
    if not solved_pairs:
        verdict = FAILS if result.steps >= full_steps else UNTESTED
        return verdict, f"No seed learns to pass in {format_count(result.steps)} decisions."
    uses_rays = all(rate - ablated_rate > MIN_EFFECT_SIZE for rate, ablated_rate in solved_pairs)
    ablated_rates = _format_rates([ablated_rate for _, ablated_rate in solved_pairs])
    reason = (
        f"{len(solved_pairs)} of {len(rate_pairs)} seeds learn to pass. With their rays blanked they arrive in "
        f"{ablated_rates} of episodes{'' if uses_rays else ', so rays are not needed'}."
    )
    return HOLDS if uses_rays and len(solved_pairs) == len(rate_pairs) else PARTLY, reason


def _format_rates(rates: list[float]) -> str:
    return ", ".join(f"{rate:.0%}" if rate in (0, 1) else f"{rate:.1%}" for rate in rates)
