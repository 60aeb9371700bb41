"""Significance tests on episode returns. Every result is independent of the reward scale."""

import math
from collections.abc import Sequence

import numpy as np

type Returns = Sequence[float] | np.ndarray

RELATIVE_TOLERANCE = 1e-6
"""Returns that differ by less than this fraction of their magnitude differ by float32 rounding."""
MIN_WINDOW_EPISODES = 5
MIN_WINDOW_STEPS = 2000
"""A window shorter than the requested one must span this many steps, so short episodes always fill it."""
CHANGE_POINT_Z_SCORES = 5.0, 2.5
"""The threshold of the first change point, which is tested after every episode, and of those within its window."""


def get_tolerance(*samples: Returns) -> float:
    return RELATIVE_TOLERANCE * max(float(np.abs(sample).max(initial=0)) for sample in samples)


def compute_z_score(returns: Returns, baseline: Returns) -> float:
    """Return the difference of the means in standard errors (Welch), or 0 if a sample has fewer than 2 episodes."""
    if min(len(returns), len(baseline)) < 2:
        return 0
    error = math.sqrt(sum(np.var(sample, ddof=1) / len(sample) for sample in (returns, baseline)))
    return float(np.mean(returns) - np.mean(baseline)) / (error + get_tolerance(returns, baseline) or 1)


def find_stationary_window(returns: np.ndarray, lengths: np.ndarray, min_count: int) -> int:
    """Return the index of the first episode after the last significant change of the mean return."""
    start, tolerance = 0, get_tolerance(returns) or 1
    tail_steps = np.cumsum(lengths[::-1])[::-1]
    last_split = min(
        len(returns) - max(min_count, MIN_WINDOW_EPISODES), int(np.sum(tail_steps >= MIN_WINDOW_STEPS)) - 1
    )
    while len(old_counts := np.arange(3, last_split - start + 1)):
        values = returns[start:] - returns[start:].mean()
        sums, squares, new_counts = np.cumsum(values), np.cumsum(values**2), len(values) - old_counts
        old_sums, old_squares = sums[old_counts - 1], squares[old_counts - 1]
        old_variances = (old_squares - old_sums**2 / old_counts).clip(0) / (old_counts - 1)
        new_variances = (squares[-1] - old_squares - old_sums**2 / new_counts).clip(0) / (new_counts - 1)
        differences = np.abs(old_sums / old_counts + old_sums / new_counts)
        # The test uses the larger variance, because that of a streak of successes is 0. The location uses each side's.
        test_scores, location_scores = (
            differences / (np.sqrt(old_variances / old_counts + variances / new_counts) + tolerance)
            for variances in (np.maximum(old_variances, new_variances), new_variances)
        )
        if not (is_significant := test_scores >= CHANGE_POINT_Z_SCORES[start > 0]).any():
            break
        start += int(old_counts[(location_scores * is_significant).argmax()])
    return start
