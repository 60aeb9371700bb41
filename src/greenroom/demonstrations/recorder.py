"""An environment wrapper that records the played episodes as an ML-Agents demonstration."""

from collections.abc import Mapping

import numpy as np

from greenroom.core.spec import DEFAULT_BEHAVIOR, Action
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.demonstrations.demo_format import DemoWriter
from greenroom.environments.base import Environment
from greenroom.environments.unity.messages import ProtoMessage
from greenroom.networks.distributions import unscale_action


class RecordingEnvironment(Environment):
    """Records the first episode after each reset in the first `recorded_agent_count` slots.

    Episodes are buffered, so that `writer` receives each one whole, however many agents play at once.
    """

    def __init__(self, environment: Environment, writer: DemoWriter, recorded_agent_count: int) -> None:
        self._environment, self._writer, self._recorded_agent_count = environment, writer, recorded_agent_count
        self.specs, self.agent_count = environment.specs, environment.agent_count
        self.frames_per_second = environment.frames_per_second
        self._episodes: dict[int, list[ProtoMessage]] = {}
        """The records of each unfinished episode, by slot."""
        self._finished_slots: set[int] = set()
        self._request_slots: list[int] = []
        self._previous_actions: dict[int, Action] = {}

    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        self.flush_episodes()
        self._finished_slots, self._previous_actions = set(), {}
        return self._record_turns(self._environment.reset(seed, once))

    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        action = unscale_action(self.specs[DEFAULT_BEHAVIOR], actions[DEFAULT_BEHAVIOR])
        for row, slot in enumerate(self._request_slots):
            self._previous_actions[slot] = Action(action.continuous[row], action.discrete[row])
        return self._record_turns(self._environment.step(actions))

    def render(self, slot: int, width: int) -> np.ndarray | None:
        return self._environment.render(slot, width)

    def flush_episodes(self, slots: list[int] | None = None) -> None:
        """Pass the unfinished episodes in `slots`, by default all, to the writer as interrupted."""
        for slot in list(self._episodes) if slots is None else slots:
            if len(records := self._episodes.pop(slot, [])) > 1:
                self._writer.add_episode(records, is_interrupted=True)

    def _record_turns(self, turns: dict[str, Turn]) -> dict[str, Turn]:
        endings, requests, abandoned = turns[DEFAULT_BEHAVIOR]
        if abandoned is not None:
            self.flush_episodes(abandoned.tolist())
        if endings is not None:
            self._record_endings(endings)
        self._record_requests(requests)
        return turns

    def _record_endings(self, endings: Endings) -> None:
        for row, slot in enumerate(endings.slots.tolist()):
            if records := self._episodes.pop(slot, None):
                observations, action = [values[row] for values in endings.observations], self._previous_actions[slot]
                records.append(self._writer.create_record(observations, None, endings.rewards[row], action))
                self._writer.add_episode(records, is_interrupted=not endings.terminal[row])
                self._finished_slots.add(slot)

    def _record_requests(self, requests: Requests) -> None:
        self._request_slots = requests.slots.tolist()
        for row, slot in enumerate(self._request_slots):
            if slot < self._recorded_agent_count and slot not in self._finished_slots:
                records = self._episodes.setdefault(slot, [])
                observations = [values[row] for values in requests.observations]
                reward, action = (requests.rewards[row], self._previous_actions[slot]) if records else (0, None)
                records.append(self._writer.create_record(observations, requests.masks[row], reward, action))
