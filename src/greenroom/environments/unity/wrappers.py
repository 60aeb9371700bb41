"""Views of a running Unity game that expose some of its behaviors. The other behaviors act with zeros.

Closing a view leaves the game running, because its factory hands it out several times.
"""

import time
from collections.abc import Mapping, Sequence

from greenroom.core.errors import GreenroomError, suggest_name
from greenroom.core.samplers import Sampler
from greenroom.core.spec import DEFAULT_BEHAVIOR, Action
from greenroom.core.turn import Turn
from greenroom.environments.base import Environment
from greenroom.environments.unity.environment import UnityEnvironment


class SingleBehaviorEnvironment(Environment):
    """Exposes one behavior as `DEFAULT_BEHAVIOR`. `step` returns no turn if none of its agents sent a record.

    An empty turn would advance the trainer's action noise, and so make a seeded run depend on the game's timing.
    """

    def __init__(self, environment: UnityEnvironment, behavior_name: str, timeout_seconds: float) -> None:
        self._environment, self._behavior_name, self._timeout_seconds = environment, behavior_name, timeout_seconds
        self._initial_turns: dict[str, Turn] | None = None
        self._initial_turns = self.reset(0)
        self.specs = {DEFAULT_BEHAVIOR: environment.specs[behavior_name]}
        self.agent_count = len(self._initial_turns[DEFAULT_BEHAVIOR].requests.slots)

    def set_parameters(self, samplers: Mapping[str, Sampler], seed: int = 0) -> None:
        if samplers:
            self._environment.set_parameters(samplers, seed)
            self._initial_turns = None

    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        """Reset the game, and step it until an agent of this behavior requests a decision."""
        if self._initial_turns is not None:
            return self._initial_turns
        environment, name = self._environment, self._behavior_name
        turns, deadline = environment.reset(seed), time.monotonic() + self._timeout_seconds
        while name not in turns or not len(turns[name].requests.slots):
            if time.monotonic() > deadline:
                raise GreenroomError(
                    f"No agent of '{name}' asked for a decision within {self._timeout_seconds:g} s."
                    f"{suggest_name(name, environment.specs)} The game has: {', '.join(environment.specs)}."
                )
            turns = environment.step({})
        return {DEFAULT_BEHAVIOR: turns[name]}

    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        self._initial_turns = None
        name = self._behavior_name
        turns = self._environment.step({name: actions[DEFAULT_BEHAVIOR]} if DEFAULT_BEHAVIOR in actions else {})
        return {DEFAULT_BEHAVIOR: turns[name]} if name in turns else {}

    def create_empty_turn(self) -> Turn:
        return self._environment.create_empty_turn(self._behavior_name)


class EmptyTurnWrapper(Environment):
    """Returns an empty turn instead of none, for evaluation and playback, which expect a turn on every step."""

    def __init__(self, environment: SingleBehaviorEnvironment) -> None:
        self._environment, self._empty_turn = environment, environment.create_empty_turn()
        self.specs, self.agent_count = environment.specs, environment.agent_count

    def set_parameters(self, samplers: Mapping[str, Sampler], seed: int = 0) -> None:
        self._environment.set_parameters(samplers, seed)

    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        return self._environment.reset(seed, once)

    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        return self._environment.step(actions) or {DEFAULT_BEHAVIOR: self._empty_turn}


class MultiBehaviorEnvironment(Environment):
    """Exposes `behavior_names` under their names, and drops the turns of behaviors that appear later."""

    def __init__(self, environment: UnityEnvironment, behavior_names: Sequence[str]) -> None:
        self._environment = environment
        self.specs = {name: environment.specs[name] for name in behavior_names}
        self.agent_count = environment.agent_count

    def set_parameters(self, samplers: Mapping[str, Sampler], seed: int = 0) -> None:
        self._environment.set_parameters(samplers, seed)

    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        return self._filter_turns(self._environment.reset(seed))

    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        return self._filter_turns(self._environment.step(actions))

    def _filter_turns(self, turns: Mapping[str, Turn]) -> dict[str, Turn]:
        return {name: turn for name, turn in turns.items() if name in self.specs}
