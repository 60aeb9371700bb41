"""A wrapper for evaluation and playback that exposes a subset of the agents, while fixed brains control the rest."""

from collections.abc import Mapping

import numpy as np

from greenroom.brains.base import Brain, derive_seed
from greenroom.core.spec import DEFAULT_BEHAVIOR, Action
from greenroom.core.turn import Turn, merge_actions, select_agents
from greenroom.environments.base import Environment


class FixedOpponentEnvironment(Environment):
    """Exposes the slots of `behavior_name` where `is_exposed` is true, renumbered from 0, as `DEFAULT_BEHAVIOR`.

    `fixed_brains`, keyed by behavior name, control every other agent.
    """

    def __init__(
        self, environment: Environment, behavior_name: str, is_exposed: np.ndarray, fixed_brains: Mapping[str, Brain]
    ) -> None:
        self._environment = environment
        self._behavior_name = behavior_name
        self._fixed_brains = fixed_brains
        self._is_exposed = is_exposed
        self._inner_slots = np.flatnonzero(is_exposed)
        self._outer_slots = np.cumsum(is_exposed) - 1
        self._inner_turns: dict[str, Turn] = {}
        self.specs = {DEFAULT_BEHAVIOR: environment.specs[behavior_name]}
        self.agent_count = len(self._inner_slots)
        self.frames_per_second = environment.frames_per_second

    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        for name, brain in self._fixed_brains.items():
            brain.reset_recurrent_state(None)
            brain.reseed(derive_seed(seed, f"opponent {name}"))
        return self._select_exposed_agents(self._environment.reset(seed, once))

    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        inner_actions = {
            name: self._fixed_brains[name].decide_turn(turn)
            for name, turn in self._inner_turns.items()
            if name != self._behavior_name
        }
        inner_actions[self._behavior_name] = self._add_opponent_actions(actions[DEFAULT_BEHAVIOR])
        return self._select_exposed_agents(self._environment.step(inner_actions))

    def _add_opponent_actions(self, action: Action) -> Action:
        """Merge in the actions of the hidden agents that have the exposed behavior."""
        if self._is_exposed.all():
            return action
        turn, opponent = self._inner_turns[self._behavior_name], self._fixed_brains[self._behavior_name]
        if vacated_slots := turn.vacated_slots:
            opponent.reset_recurrent_state(vacated_slots)
        is_exposed = self._is_exposed[turn.requests.slots]
        if is_exposed.all():
            return action
        return merge_actions(is_exposed, action, opponent.decide(select_agents(turn.requests, ~is_exposed)))

    def _select_exposed_agents(self, turns: dict[str, Turn]) -> dict[str, Turn]:
        self._inner_turns = turns
        endings, requests, _ = turns[self._behavior_name].select(self._is_exposed.take)
        endings = endings and endings._replace(slots=self._outer_slots[endings.slots])
        return {DEFAULT_BEHAVIOR: Turn(endings, requests._replace(slots=self._outer_slots[requests.slots]))}

    def render(self, slot: int, width: int) -> np.ndarray | None:
        return self._environment.render_behavior(self._behavior_name, int(self._inner_slots[slot]), width)

    def close(self) -> None:
        self._environment.close()
