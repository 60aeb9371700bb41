"""Decides whether a run ended no better than random play."""

from typing import NamedTuple

import numpy as np

from greenroom.training.return_statistics import Returns, compute_z_score, get_tolerance
from greenroom.training.statistics import MIN_SAMPLE_SIZE, TrainingStatistics

IMPROVEMENT_Z_SCORE = 2.5
CLEAR_IMPROVEMENT_Z_SCORE = 5
MAX_STALL_EFFECT_SIZE = 0.2


class Stall(NamedTuple):
    """The evidence that a run is no better than random play."""

    score: float
    random_score: float
    has_headroom: bool
    """Higher returns were shown to be possible. If not, random play may be optimal."""


def is_clearly_improved(final_returns: Returns, statistics: TrainingStatistics) -> bool:
    """Compare with the first training episodes, which costs no environment steps."""
    first_returns = statistics.first_returns or []
    is_sample_sufficient = len(first_returns) >= MIN_SAMPLE_SIZE
    return is_sample_sufficient and compute_z_score(final_returns, first_returns) > CLEAR_IMPROVEMENT_Z_SCORE


def compare_paired_episodes(
    final_returns: np.ndarray, random_returns: np.ndarray, statistics: TrainingStatistics | None
) -> Stall | None:
    """Compare episodes with the same seeds. `statistics` is None if training had another task than evaluation."""
    gains, tolerance = final_returns - random_returns, get_tolerance(final_returns, random_returns)
    z_score = compute_z_score(gains, np.zeros(2)) if np.abs(gains).max() > tolerance else 0
    # Training has more episodes, so it can show a gain that the evaluation is too small for.
    if z_score > IMPROVEMENT_Z_SCORE or (z_score > -IMPROVEMENT_Z_SCORE and statistics and _has_improved(statistics)):
        return None
    is_constant = np.ptp(final_returns) <= tolerance
    was_exceeded = statistics is not None and max(statistics.returns, default=-np.inf) > final_returns[0] + tolerance
    has_headroom = np.mean(gains < -tolerance) >= 0.05 or (is_constant and was_exceeded)
    if is_constant and not has_headroom:
        return None
    return Stall(float(final_returns.mean()), float(random_returns.mean()), bool(has_headroom))


def compare_training_episodes(statistics: TrainingStatistics) -> Stall | None:
    """Compare the last training episodes with the first, in which the untrained policy acts at random."""
    first_returns, last_returns = statistics.first_returns or [], statistics.get_last_returns(0.25)
    if min(len(first_returns), len(last_returns)) < MIN_SAMPLE_SIZE or _has_improved(statistics):
        return None
    score, random_score, (low, high) = float(np.mean(last_returns)), float(np.mean(first_returns)), statistics.returns
    is_near_maximum = high - score <= max(0.1 * (high - low), get_tolerance(statistics.returns))
    # A few first episodes can leave a real gain insignificant, so the effect size must be small too.
    has_gain = score - random_score > MAX_STALL_EFFECT_SIZE * np.std(last_returns)
    return None if is_near_maximum or has_gain else Stall(score, random_score, has_headroom=True)


def _has_improved(statistics: TrainingStatistics) -> bool:
    return any(
        compute_z_score(last_returns, statistics.first_returns or []) > IMPROVEMENT_Z_SCORE
        for fraction in (0.25, 0.05)
        if len(last_returns := statistics.get_last_returns(fraction)) >= MIN_SAMPLE_SIZE
    )
