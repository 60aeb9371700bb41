"""Assembles one behavior's turns, in which any subset of the agents may act, into fixed-shape rollouts."""

from typing import NamedTuple

import jax
import numpy as np

from greenroom.core.transition import Decisions, Experience, Teammates
from greenroom.core.turn import Endings, Requests, Turn, grow_table
from greenroom.core.types import HostObservations
from greenroom.rollout.group_tracker import GroupOutcome, GroupTracker
from greenroom.rollout.reward_shaping import RewardShaping

NO_DECISION = -1


class Outcomes(NamedTuple):
    """The second half of transitions: the reward and the next observation that followed each decision."""

    decision_indices: np.ndarray
    """Rows in the concatenated decisions, or NO_DECISION for the first observation of an episode."""
    slots: np.ndarray
    observations: HostObservations
    masks: np.ndarray
    rewards: np.ndarray
    terminal: np.ndarray
    ended: np.ndarray
    """Terminated or truncated."""
    teammates: Teammates | None


class RolloutBuffer:
    """Produces `Experience` with the shape `[rollout_length, column_count, ...]`.

    A turn only appends to the lists of decisions and outcomes. `pop_rollout` joins them, for all rows at once.
    """

    def __init__(
        self,
        rollout_length: int,
        column_count: int,
        reward_shaping: RewardShaping,
        group_tracker: GroupTracker | None = None,
    ) -> None:
        self._rollout_length, self._column_count = rollout_length, column_count
        self._reward_shaping, self._group_tracker = reward_shaping, group_tracker
        self._pending_decisions = np.full(column_count, NO_DECISION)
        """By slot, the index of the decision that has no outcome yet."""
        self._decisions: list[Decisions] = []
        self._outcomes: list[Outcomes] = []
        self._decision_count = self._transition_count = 0
        self.step_count = 0
        """Transitions completed since construction, including those already popped."""

    @property
    def is_full(self) -> bool:
        return self._transition_count >= self._rollout_length * self._column_count

    def record_turn(self, turn: Turn) -> None:
        """Complete the pending transitions of the agents in `turn`."""
        endings, requests, abandoned = turn
        if abandoned is not None:
            self._pending_decisions[abandoned[abandoned < len(self._pending_decisions)]] = NO_DECISION
        endings_group, requests_group = self._group_tracker.record_turn(turn) if self._group_tracker else (None, None)
        if endings is not None:
            masks = endings.masks
            if masks is None:
                masks = np.zeros((len(endings.slots), requests.masks.shape[1]), bool)
            self._record_outcomes(endings, masks, endings.terminal, np.ones(len(endings.slots), bool), endings_group)
        all_false = np.zeros(len(requests.slots), bool)
        self._record_outcomes(requests, requests.masks, all_false, all_false, requests_group)

    def _record_outcomes(
        self,
        batch: Requests | Endings,
        masks: np.ndarray,
        terminal: np.ndarray,
        ended: np.ndarray,
        group_outcome: GroupOutcome | None,
    ) -> None:
        self._pending_decisions = grow_table(self._pending_decisions, batch.slots, NO_DECISION)
        decision_indices = self._pending_decisions[batch.slots]
        self._pending_decisions[batch.slots] = NO_DECISION
        completed_count = int(np.count_nonzero(decision_indices != NO_DECISION))
        self._transition_count += completed_count
        self.step_count += completed_count
        rewards = batch.rewards if batch.group_rewards is None else batch.rewards + batch.group_rewards
        teammates = None
        if group_outcome is not None:
            teammates, teammate_rewards = group_outcome
            rewards = rewards + teammate_rewards
        self._outcomes.append(
            Outcomes(decision_indices, batch.slots, batch.observations, masks, rewards, terminal, ended, teammates)
        )

    def record_decisions(self, slots: np.ndarray, decisions: Decisions) -> None:
        """Start a transition for each of `slots`."""
        self._pending_decisions[slots] = np.arange(self._decision_count, self._decision_count + len(slots))
        self._decision_count += len(slots)
        if self._group_tracker:
            decisions = decisions._replace(teammates=self._group_tracker.record_actions(slots, decisions.action))
        self._decisions.append(decisions)

    def pop_experience(self) -> Experience:
        """Remove and return the oldest complete transitions. Later ones and pending decisions stay in the buffer."""
        decisions, outcomes = _concatenate_batches(self._decisions), _concatenate_batches(self._outcomes)
        self._decisions, self._outcomes = [], []  # Free them now: with images, every copy is large.
        is_selected = self._select_outcomes(outcomes)
        experience = self._assemble_experience(decisions, outcomes, np.flatnonzero(is_selected))
        self._keep_remainder(decisions, _gather_rows(outcomes, np.flatnonzero(~is_selected)))
        return experience

    def _select_outcomes(self, outcomes: Outcomes) -> np.ndarray:
        """Return which outcomes leave the buffer. For each slot, they are the oldest."""
        return np.cumsum(outcomes.decision_indices != NO_DECISION) <= self._rollout_length * self._column_count

    def _assemble_experience(self, decisions: Decisions, outcomes: Outcomes, rows: np.ndarray) -> Experience:
        """Sort the outcomes at `rows` by slot, and split them into columns. If they are too few, they are repeated."""
        rows_by_slot = rows[np.argsort(outcomes.slots[rows], kind="stable")]
        is_transition = outcomes.decision_indices[rows_by_slot] != NO_DECISION
        # A first observation starts a new segment, whether or not the previous segment had an ending.
        rows, segment_ids = (
            np.resize(values[is_transition], (self._column_count, self._rollout_length)).T
            for values in (rows_by_slot, np.cumsum(~is_transition))
        )
        outcomes = _gather_rows(outcomes, rows)
        decisions = _gather_rows(decisions, outcomes.decision_indices)
        is_segment_end = outcomes.ended.copy()
        is_segment_end[:-1] |= (outcomes.slots[:-1] != outcomes.slots[1:]) | (segment_ids[:-1] != segment_ids[1:])
        is_segment_end[:-1] |= rows[1:] <= rows[:-1]  # A repetition starts.
        rewards = self._reward_shaping.shape_rewards(
            outcomes.rewards.astype(np.float32),
            decisions.observations,
            outcomes.observations,
            outcomes.terminal,
            outcomes.ended,
        )
        next_masks = np.where(outcomes.masks.any(axis=-1, keepdims=True), outcomes.masks, decisions.masks)
        experience = decisions.to_experience(
            rewards, outcomes.observations, next_masks, outcomes.terminal, is_segment_end
        )
        return experience._replace(next_teammates=outcomes.teammates)

    def _keep_remainder(self, decisions: Decisions, outcomes: Outcomes) -> None:
        """Keep `outcomes`, their decisions and the pending decisions, and renumber those from 0."""
        is_pending, is_transition = self._pending_decisions != NO_DECISION, outcomes.decision_indices != NO_DECISION
        kept_indices = np.concatenate([outcomes.decision_indices[is_transition], self._pending_decisions[is_pending]])
        self._decision_count, self._transition_count = len(kept_indices), int(is_transition.sum())
        outcomes.decision_indices[is_transition] = np.arange(self._transition_count)
        self._pending_decisions[is_pending] = np.arange(self._transition_count, self._decision_count)
        self._decisions, self._outcomes = [_gather_rows(decisions, kept_indices)], [outcomes]


def _concatenate_batches[Batch: (Decisions, Outcomes)](batches: list[Batch]) -> Batch:
    if batches[0].teammates is not None:  # Groups may have grown between batches.
        teammate_count = max(batch.teammates.present.shape[1] for batch in batches if batch.teammates)
        batches = [
            batch._replace(teammates=batch.teammates and _pad_teammates(batch.teammates, teammate_count))
            for batch in batches
        ]
    concatenated: Batch = jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
    return concatenated


def _pad_teammates(teammates: Teammates, teammate_count: int) -> Teammates:
    if padding := teammate_count - teammates.present.shape[1]:
        teammates = jax.tree.map(
            lambda array: np.pad(array, [(0, 0), (0, padding), *[(0, 0)] * (array.ndim - 2)]), teammates
        )
    return teammates


def _gather_rows[Batch: (Decisions, Outcomes)](batch: Batch, indices: np.ndarray) -> Batch:
    gathered: Batch = jax.tree.map(lambda array: array[indices], batch)
    return gathered
