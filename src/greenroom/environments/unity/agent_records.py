"""Converts Unity's agent records, keyed by id, to turns, indexed by slot, and actions back to Unity's order."""

import heapq
from collections.abc import Hashable, Sequence

import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.spec import Action, Bounds, Branch, Spec
from greenroom.core.turn import Endings, Requests, Turn, check_rewards
from greenroom.core.types import FloatOrder, HostObservations
from greenroom.environments.unity.messages import PlayerError, ProtoMessage, get_behavior_name
from greenroom.environments.unity.sensors import SensorReader, read_observations

MAX_ACTION_SIZE = 10**6
"""Continuous actions plus discrete choices of one agent."""
NO_REQUEST = -1
"""The request row of an agent that must be sent an action although the policy is not asked for one."""


def read_spec(
    behavior_spec: ProtoMessage, first_record: ProtoMessage, package: str, float_order: FloatOrder
) -> tuple[Spec, list[SensorReader]]:
    """Return a behavior's spec and one reader per sensor. Unity declares sensors only in agent records."""
    name = get_behavior_name(behavior_spec.name)
    continuous_size, branch_sizes = behavior_spec.actions.continuous, list(behavior_spec.actions.branches)
    if not (continuous_size or branch_sizes):
        if behavior_spec.legacy_is_continuous:
            continuous_size = sum(behavior_spec.legacy_action_sizes)
        else:
            branch_sizes = list(behavior_spec.legacy_action_sizes)
    readers = [
        SensorReader(observation, index, package, float_order)
        for index, observation in enumerate(first_record.observations)
    ]
    sensors = tuple(reader.sensor for reader in readers)
    if continuous_size < 0 or min(branch_sizes, default=1) < 1 or continuous_size + sum(branch_sizes) > MAX_ACTION_SIZE:
        raise PlayerError(f"declared invalid action sizes for {name:.60}")
    if not sum(sensor.size for sensor in sensors) or not (continuous_size or branch_sizes):
        raise GreenroomError(f"{name} has no observations or no actions. Set them in its Behavior Parameters.")
    return Spec(sensors, (Bounds(),) * continuous_size, tuple(map(Branch, branch_sizes))), readers


def read_masks(spec: Spec, records: Sequence[ProtoMessage]) -> np.ndarray:
    """Return `[records, choices]`, true where allowed. Unity sends the inverse, and only once an agent has masked."""
    unmasked = bytes(spec.choices)
    flags = [record.masked_actions if len(record.masked_actions) == len(unmasked) else unmasked for record in records]
    return np.frombuffer(b"".join(flags), np.uint8).reshape(len(records), len(unmasked)) == 0


class AgentTracker:
    """One behavior's agents, over all players and teams. An agent holds a slot for one episode.

    A `source` identifies one team in one player, within which agent ids are unique.
    """

    def __init__(self, spec: Spec, readers: Sequence[SensorReader]) -> None:
        self.spec, self.readers = spec, readers
        self.slots: dict[tuple[Hashable, int], int] = {}
        """By source and agent id."""
        self._source_numbers: dict[Hashable, int] = {}
        self._free_slots: list[int] = []
        self._abandoned_slots: list[int] = []
        self._endings: list[tuple[int, ProtoMessage]] = []
        self._requests: list[tuple[int, ProtoMessage]] = []
        self._groups_and_teams: list[int] = []
        """The group and the team of each request, interleaved."""

    @property
    def has_pending_turn(self) -> bool:
        return bool(self._endings or self._requests or self._abandoned_slots)

    def add_records(self, source: Hashable, records: Sequence[ProtoMessage], team: int = 0) -> list[int]:
        """Return, for each action that Unity expects in the reply, its row among the next turn's requests."""
        requests: dict[int, tuple[int, ProtoMessage]] = {}
        action_count = 0
        for record in records:
            if not record.done:
                requests[record.id] = action_count, record
                action_count += 1
                continue
            if (dropped_request := requests.pop(record.id, None)) is not None:
                # The episode ended right after the request. Unity will discard the action, so none is computed.
                record.reward += dropped_request[1].reward
                record.group_reward += dropped_request[1].group_reward
            if (slot := self.slots.pop((source, record.id), None)) is not None:
                self._endings.append((slot, record))
                heapq.heappush(self._free_slots, slot)
        request_rows = [NO_REQUEST] * action_count
        # Each player numbers its groups independently.
        group_offset = self._source_numbers.setdefault(source, len(self._source_numbers) + 1) << 32
        for agent_id, (action_index, record) in requests.items():
            if (slot := self.slots.get((source, agent_id))) is None:
                slot = heapq.heappop(self._free_slots) if self._free_slots else len(self.slots)
                self.slots[source, agent_id] = slot
            request_rows[action_index] = len(self._requests)
            self._requests.append((slot, record))
            self._groups_and_teams += (record.group and group_offset + record.group, team)
        return request_rows

    def abandon_episodes(self, source: Hashable) -> None:
        """Free the slots of `source` without an ending, after a reset or a crash."""
        for key in [key for key in self.slots if key[0] == source]:
            self._abandoned_slots.append(slot := self.slots.pop(key))
            heapq.heappush(self._free_slots, slot)

    def pop_turn(self) -> Turn:
        """Return everything that was added since the previous call."""
        ending_records, request_records, abandoned_slots = self._endings, self._requests, self._abandoned_slots
        self._endings, self._requests, self._abandoned_slots = [], [], []
        endings = None
        if ending_records:
            slots, observations, rewards, group_rewards = self._stack_records(ending_records)
            terminal = np.array([not record.interrupted for _, record in ending_records])
            endings = Endings(slots, observations, rewards, terminal, np.full(len(slots), np.nan), group_rewards)
        slots, observations, rewards, group_rewards = self._stack_records(request_records)
        masks = read_masks(self.spec, [record for _, record in request_records])
        self.spec.check_masks(masks)
        groups, teams = np.array(self._groups_and_teams, np.int64).reshape(-1, 2).T
        self._groups_and_teams = []
        requests = Requests(slots, observations, rewards, masks, group_rewards, groups, teams)
        return Turn(endings, requests, np.array(abandoned_slots) if abandoned_slots else None)

    def _stack_records(
        self, slot_records: list[tuple[int, ProtoMessage]]
    ) -> tuple[np.ndarray, HostObservations, np.ndarray, np.ndarray]:
        """Return slots, observations, rewards and group rewards, with one row per record."""
        records = [record for _, record in slot_records]
        observations = read_observations(self.readers, records)
        rewards = check_rewards(
            np.array([[record.reward for record in records], [record.group_reward for record in records]])
        )
        return np.array([slot for slot, _ in slot_records], np.intp), observations, rewards[0], rewards[1]


def write_actions(reply: ProtoMessage, behavior_key: str, request_rows: list[int], action: Action) -> None:
    """Append the rows `request_rows` of `action` to `reply`, with zeros for `NO_REQUEST`."""
    add_action = reply.input.step.behaviors.add(key=behavior_key).value.actions.add
    continuous = np.ascontiguousarray(action.continuous, "<f4")
    continuous_bytes, row_size, discrete = continuous.tobytes(), 4 * continuous.shape[1], action.discrete.tolist()
    for row in request_rows:
        if row == NO_REQUEST:
            add_action(continuous=bytes(row_size), discrete=[0] * action.discrete.shape[1])
        else:
            add_action(continuous=continuous_bytes[row * row_size : (row + 1) * row_size], discrete=discrete[row])
