"""The interface of a running environment.

Each agent is addressed by its slot, a small integer that the environment reuses after the agent has left.
Any subset of the agents may request a decision at any step.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Self

import numpy as np

from greenroom.core.samplers import Sampler
from greenroom.core.spec import Action, Spec
from greenroom.core.turn import Turn


class Environment(ABC):
    """A batch of agents. Specs, turns and actions are keyed by behavior name."""

    specs: Mapping[str, Spec]
    agent_count: int
    frames_per_second: float = 30

    @abstractmethod
    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        """Start a new episode for every agent. With `once`, agents need not be reset when that episode ends."""

    @abstractmethod
    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        """Apply one action, in the environment's units, for each request of the previous turn."""

    def set_parameters(self, samplers: Mapping[str, Sampler], seed: int = 0) -> None:  # noqa: B027
        """Sample these environment parameters for every later episode. Training calls this before each rollout."""

    def render(self, slot: int, width: int) -> np.ndarray | None:
        """Return one agent's RGB frame, `[height, width, 3]`, or None if that is unsupported. `width` is a hint."""
        return None

    def render_behavior(self, behavior_name: str, slot: int, width: int) -> np.ndarray | None:
        """Like `render`, for an environment in which each behavior numbers its slots separately."""
        return self.render(slot, width)

    def close(self) -> None:  # noqa: B027 (most environments hold no resources)
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
