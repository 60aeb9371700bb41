"""The goal and time budget of a search, and the confidence interval that tests the goal."""

import math
import re
from dataclasses import dataclass

import numpy as np
from scipy import stats

from greenroom.core.errors import GreenroomError
from greenroom.core.transition import Episodes

MIN_BUDGET_SECONDS = 10
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


class NoSuccessError(GreenroomError):
    """The goal is a success rate, but the environment reports none. Every trial would fail, so the search ends."""


@dataclass(frozen=True)
class Goal:
    value: float | None = None
    """A mean return or a success rate. None maximizes the mean return."""
    is_success_rate: bool = False

    @staticmethod
    def parse(argument: object) -> "Goal":
        if argument is None:
            return Goal()
        text = str(argument).strip()
        is_success_rate = text.endswith("%")
        try:
            value = float(text.removesuffix("%")) / (100 if is_success_rate else 1)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or (is_success_rate and not 0 < value < 1):
            raise GreenroomError(
                f"--goal {text} is invalid. Expected a score, such as 200, or a success rate below 100%, such as 95%: "
                "no number of episodes can show that a policy never fails."
            )
        return Goal(value, is_success_rate)

    def __str__(self) -> str:
        if self.value is None:
            return "the best score"
        return f"{self.value * 100:g}% success" if self.is_success_rate else f"a score of {self.value:g}"

    def check_measurable(self, has_success: bool) -> None:
        if self.is_success_rate and not has_success:
            raise NoSuccessError(
                'The game does not say which episodes succeed (by succeeded(), or info["is_success"]). '
                "Set --goal to a score."
            )

    def compute_objective(self, mean_return: float, success_rate: float | None) -> float:
        """Return the value that the search maximizes. The mean return breaks ties between equal success rates."""
        self.check_measurable(success_rate is not None)
        if not self.is_success_rate or success_rate is None:
            return mean_return
        return success_rate + 1e-5 * math.copysign(math.log1p(abs(mean_return)), mean_return)

    def format_objective(self, objective: float) -> str:
        return f"{min(max(objective, 0), 1):.1%}" if self.is_success_rate else f"{objective:,.4g}"

    def is_met_by(self, objective: float) -> bool:
        # The tolerance covers the tie-breaking term of `compute_objective`.
        return self.value is not None and objective >= self.value - 2e-4 * self.is_success_rate

    def compute_interval(self, episodes: Episodes, confidence: float = 0.95) -> tuple[float, float]:
        """Return the Clopper-Pearson interval of the success rate, or the Student's t interval of the mean return."""
        episode_count = len(episodes.returns)
        if self.is_success_rate:
            success_count = round((episodes.success_rate or 0) * episode_count)
            low, high = stats.binomtest(success_count, episode_count).proportion_ci(confidence)
            return float(low), float(high)
        mean, std = float(np.mean(episodes.returns)), float(np.std(episodes.returns, ddof=1))
        margin = float(stats.t.ppf((1 + confidence) / 2, episode_count - 1)) * std / math.sqrt(episode_count)
        return mean - margin, mean + margin


def parse_budget(argument: object) -> float:
    """Return the seconds in a duration such as `90`, `10m` or `1h30m`."""
    text = str(argument).strip().lower()
    seconds = 0.0
    if re.fullmatch(r"(\d+(\.\d*)?\s*(s|min|m|h|d)\s*)+|\d+(\.\d*)?", text):
        terms = re.findall(r"(\d+\.?\d*)\s*([a-z]*)\s*", text)
        seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in terms)
    if seconds < MIN_BUDGET_SECONDS:
        raise GreenroomError(
            f"--budget {argument} is invalid. Expected at least {MIN_BUDGET_SECONDS} seconds, as in 90s, 10m or 1h30m."
        )
    return seconds
