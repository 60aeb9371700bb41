"""The rollout buffer of a recurrent policy under an ML-Agents file, whose `buffer_size` counts padded sequences."""

import numpy as np

from greenroom.core.turn import Endings, Requests, Turn, grow_table
from greenroom.rollout.group_tracker import GroupOutcome, GroupTracker
from greenroom.rollout.reward_shaping import RewardShaping
from greenroom.rollout.rollout_buffer import NO_DECISION, Outcomes, RolloutBuffer

MIN_TRAJECTORY_LIMIT = 128
"""A longer horizon adds little to GAE, and waiting for it would let the transitions become stale."""


class TrajectoryBuffer(RolloutBuffer):
    """Holds back an agent's transitions until its episode ends or they reach the horizon, so no update splits them.

    Such a trajectory counts as a whole number of sequences. Short episodes therefore fill the buffer in fewer steps,
    as in ML-Agents. The rollout keeps its shape by repeating them, where ML-Agents pads with zeros.
    """

    def __init__(
        self,
        rollout_length: int,
        column_count: int,
        reward_shaping: RewardShaping,
        group_tracker: GroupTracker | None,
        sequence_length: int,
        horizon: int,
    ) -> None:
        super().__init__(rollout_length, column_count, reward_shaping, group_tracker)
        self._sequence_length, self._sequence_count = sequence_length, rollout_length * column_count // sequence_length
        self._max_length = min(horizon, MIN_TRAJECTORY_LIMIT + -MIN_TRAJECTORY_LIMIT % sequence_length)
        self._open_lengths = np.zeros(0, int)
        """By slot, the transitions of the trajectory that is still open."""
        self._sequences: list[tuple[int, int]] = []
        """The slot and the length of each sequence of the closed trajectories, oldest first."""

    @property
    def is_full(self) -> bool:
        return len(self._sequences) >= self._sequence_count

    def record_turn(self, turn: Turn) -> None:
        if turn.abandoned is not None:
            self._close_trajectories(turn.abandoned[turn.abandoned < len(self._open_lengths)])
        super().record_turn(turn)

    def _record_outcomes(
        self,
        batch: Requests | Endings,
        masks: np.ndarray,
        terminal: np.ndarray,
        ended: np.ndarray,
        group_outcome: GroupOutcome | None,
    ) -> None:
        super()._record_outcomes(batch, masks, terminal, ended, group_outcome)
        self._open_lengths = grow_table(self._open_lengths, batch.slots, 0)
        self._open_lengths[batch.slots] += self._outcomes[-1].decision_indices != NO_DECISION
        self._close_trajectories(batch.slots[ended | (self._open_lengths[batch.slots] >= self._max_length)])

    def _close_trajectories(self, slots: np.ndarray) -> None:
        for slot in slots.tolist():
            remaining_lengths = range(self._open_lengths[slot], 0, -self._sequence_length)
            self._sequences += [(slot, min(length, self._sequence_length)) for length in remaining_lengths]
            self._open_lengths[slot] = 0

    def _select_outcomes(self, outcomes: Outcomes) -> np.ndarray:
        slots, lengths = zip(*self._sequences[: self._sequence_count], strict=True)
        del self._sequences[: self._sequence_count]
        selected_counts = np.bincount(slots, lengths, minlength=len(self._open_lengths))
        order = np.argsort(outcomes.slots, kind="stable")
        sorted_slots = outcomes.slots[order]
        transition_counts = np.cumsum(np.append(False, outcomes.decision_indices[order] != NO_DECISION))
        counts_in_slot = transition_counts[1:] - transition_counts[np.searchsorted(sorted_slots, sorted_slots)]
        is_selected = np.empty(len(order), bool)
        is_selected[order] = counts_in_slot <= selected_counts[sorted_slots]
        return is_selected
