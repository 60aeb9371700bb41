"""Accumulates the return and the length of each agent's current episode."""

import numpy as np

from greenroom.core.transition import Episodes
from greenroom.core.turn import Endings, Requests, Turn, grow_table


class EpisodeStatistics:
    """`returns` and `request_counts` are indexed by slot."""

    def __init__(self) -> None:
        self._sums_group_rewards = False
        self.returns = np.zeros(0)
        self.request_counts = np.zeros(0, np.int64)
        """Actions requested in the current episode, including the pending one."""

    def copy_for_group_rewards(self) -> "EpisodeStatistics":
        """Return statistics that follow the same episodes from now on, and sum their group rewards instead."""
        statistics = EpisodeStatistics()
        statistics._sums_group_rewards = True
        statistics.returns = np.zeros_like(self.returns)
        statistics.request_counts = self.request_counts.copy()
        return statistics

    def record_turn(self, turn: Turn) -> tuple[np.ndarray, Episodes] | None:
        """Return the slots whose episodes end in this turn and those episodes, or None if it has no endings."""
        finished = None
        if turn.abandoned is not None:
            self._grow_tables(turn.abandoned)
            self.returns[turn.abandoned] = self.request_counts[turn.abandoned] = 0
        if (endings := turn.endings) is not None:
            self._grow_tables(endings.slots)
            has_acted = self.request_counts[endings.slots] > 0
            slots = endings.slots[has_acted]
            returns = self.returns[slots] + self._get_rewards(endings)[has_acted]
            finished = slots, Episodes(returns, self.request_counts[slots], endings.successes[has_acted])
            self.returns[slots] = self.request_counts[slots] = 0
        slots = turn.requests.slots
        self._grow_tables(slots)
        request_counts = self.request_counts[slots]
        self.returns[slots] += self._get_rewards(turn.requests) * (request_counts > 0)
        self.request_counts[slots] = request_counts + 1
        return finished

    def _get_rewards(self, batch: Requests | Endings) -> np.ndarray:
        if not self._sums_group_rewards:
            return batch.rewards
        return np.zeros_like(batch.rewards) if batch.group_rewards is None else batch.group_rewards

    def _grow_tables(self, slots: np.ndarray) -> None:
        if slots.max(initial=-1) >= len(self.returns):
            self.returns, self.request_counts = grow_table(self.returns, slots), grow_table(self.request_counts, slots)
