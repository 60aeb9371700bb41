"""Tracks the latest observation and action of each group member, for a centralized critic (MA-POCA)."""

import numpy as np

from greenroom.core.spec import Action, Spec
from greenroom.core.transition import Teammates
from greenroom.core.turn import Endings, Turn, grow_table
from greenroom.core.types import HostObservations

NO_GROUP = 0

type GroupOutcome = tuple[Teammates, np.ndarray]
"""Each agent's current teammates, and the sum of their rewards since its previous action."""


class GroupTracker:
    """Every table is indexed by slot."""

    def __init__(self, spec: Spec) -> None:
        self._group_ids = np.zeros(0, np.int64)
        self._observations = [np.zeros((0, *sensor.shape), sensor.dtype) for sensor in spec.sensors]
        self._actions = [np.zeros((0, len(spec.continuous)), np.float32), np.zeros((0, len(spec.branches)), np.int32)]
        self._teammate_rewards = np.zeros(0)
        """The sum of the rewards of each agent's teammates since its previous action."""
        self._max_teammate_count = 1

    def record_turn(self, turn: Turn) -> tuple[GroupOutcome | None, GroupOutcome]:
        """Return the outcome for the turn's endings, if it has any, and the outcome for its requests."""
        endings, requests, abandoned = turn
        ended_slots = np.zeros(0, np.intp) if endings is None else endings.slots
        self._grow_tables(np.concatenate([ended_slots, requests.slots, *([] if abandoned is None else [abandoned])]))
        if abandoned is not None:
            self._group_ids[abandoned] = NO_GROUP
        is_continuing = (self._group_ids[requests.slots] != NO_GROUP) & ~np.isin(requests.slots, ended_slots)
        continuing_slots = requests.slots[is_continuing]
        self._share_rewards(continuing_slots, requests.rewards[is_continuing])
        self._store_observations(continuing_slots, tuple(values[is_continuing] for values in requests.observations))
        endings_outcome = None if endings is None else self._record_endings(endings)
        self._group_ids[requests.slots] = NO_GROUP if requests.groups is None else requests.groups
        self._store_observations(requests.slots, requests.observations)
        return endings_outcome, self._pop_outcome(requests.slots, self._group_ids[requests.slots])

    def record_actions(self, slots: np.ndarray, action: Action) -> Teammates:
        """Store the actions of `slots`, and return their teammates' latest observations and actions."""
        for table, values in zip(self._actions, action, strict=True):
            table[slots] = values
        teammate_slots, is_present = self._find_teammates(slots, self._group_ids[slots])
        return Teammates(
            tuple(table[teammate_slots] for table in self._observations),
            is_present,
            Action(*(table[teammate_slots] for table in self._actions)),
        )

    def _record_endings(self, endings: Endings) -> GroupOutcome:
        self._share_rewards(endings.slots, endings.rewards)
        self._store_observations(endings.slots, endings.observations)
        group_ids = self._group_ids[endings.slots]
        # Terminated agents leave first. Truncated agents still count toward each other's bootstrap value.
        self._group_ids[endings.slots[endings.terminal]] = NO_GROUP
        outcome = self._pop_outcome(endings.slots, group_ids)
        self._group_ids[endings.slots] = NO_GROUP
        return outcome

    def _pop_outcome(self, slots: np.ndarray, group_ids: np.ndarray) -> GroupOutcome:
        teammate_slots, is_present = self._find_teammates(slots, group_ids)
        rewards, self._teammate_rewards[slots] = self._teammate_rewards[slots], 0
        return Teammates(tuple(table[teammate_slots] for table in self._observations), is_present), rewards

    def _share_rewards(self, slots: np.ndarray, rewards: np.ndarray) -> None:
        teammate_slots, is_present = self._find_teammates(slots, self._group_ids[slots])
        np.add.at(self._teammate_rewards, teammate_slots, is_present * rewards[:, None])

    def _store_observations(self, slots: np.ndarray, observations: HostObservations) -> None:
        for table, values in zip(self._observations, observations, strict=True):
            table[slots] = values

    def _find_teammates(self, slots: np.ndarray, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots of each agent's teammates and a mask that is false for padding, `[agents, teammates]`."""
        slots_by_group = np.argsort(self._group_ids, kind="stable")
        sorted_group_ids = self._group_ids[slots_by_group]
        starts = np.searchsorted(sorted_group_ids, group_ids, "left")
        ends = np.where(group_ids == NO_GROUP, starts, np.searchsorted(sorted_group_ids, group_ids, "right"))
        indices = starts[:, None] + np.arange(max((ends - starts).max(initial=0), self._max_teammate_count))
        member_slots = slots_by_group[np.minimum(indices, len(slots_by_group) - 1)]
        is_present = (indices < ends[:, None]) & (member_slots != slots[:, None])
        self._max_teammate_count = max(self._max_teammate_count, is_present.sum(axis=1).max(initial=0))
        present_first = np.argsort(~is_present, axis=1, kind="stable")[:, : self._max_teammate_count]
        return np.take_along_axis(member_slots, present_first, 1), np.take_along_axis(is_present, present_first, 1)

    def _grow_tables(self, slots: np.ndarray) -> None:
        self._group_ids = grow_table(self._group_ids, slots)
        self._teammate_rewards = grow_table(self._teammate_rewards, slots)
        self._observations = [grow_table(table, slots) for table in self._observations]
        self._actions = [grow_table(table, slots) for table in self._actions]
