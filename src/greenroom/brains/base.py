"""The Brain interface, and the random, heuristic and ensemble brains."""

import inspect
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.spaces import Spaces, shrink_to_float32
from greenroom.core.spec import Action
from greenroom.core.turn import Requests, Turn, select_agents


class Brain(ABC):
    """Chooses the actions of every agent that is attached to it."""

    spaces: Spaces

    def attach(self, spaces: Spaces, environment_name: str = "the environment") -> Self:
        """Called before the first `decide` in an environment. `environment_name` is for error messages."""
        self.spaces = spaces
        return self

    @abstractmethod
    def decide(self, requests: Requests) -> Action:
        """Return one action per requesting agent, in the environment's units."""

    def reset_recurrent_state(self, slots: list[int] | None) -> None:  # noqa: B027 (most brains are stateless)
        """Called when the episodes of the agents in `slots` end. None means all agents."""

    def reseed(self, seed: int) -> None:  # noqa: B027 (most brains are deterministic)
        """Called before each batch of evaluation episodes, with a seed for any random choices in them."""

    def decide_turn(self, turn: Turn) -> Action:
        """Reset the agents whose episodes ended, then return the actions for `turn.requests`."""
        if vacated_slots := turn.vacated_slots:
            self.reset_recurrent_state(vacated_slots)
        return self.decide(turn.requests)


def derive_seed(seed: int, role: str) -> int:
    """Return a seed for the brain in `role`, independent of the environment's `seed` and of the other roles."""
    return random.Random(f"{role} {seed}").getrandbits(32)


class RandomBrain(Brain):
    """Samples uniformly from the allowed actions. An action with an infinite bound is sampled from a normal."""

    def __init__(self, seed: int = 0) -> None:
        self._seed, self._rng = seed, np.random.default_rng(seed)

    def reseed(self, seed: int) -> None:
        self._rng = np.random.default_rng([self._seed, seed])

    def decide(self, requests: Requests) -> Action:
        agent_count, spec = len(requests.slots), self.spaces.spec
        continuous = np.zeros((agent_count, len(spec.continuous)), np.float32)
        for index, bounds in enumerate(spec.continuous):
            low, high = shrink_to_float32(*bounds)
            is_bounded = np.isfinite([low, high]).all()
            samples = self._rng.uniform(low, high, agent_count) if is_bounded else self._rng.normal(size=agent_count)
            continuous[:, index] = samples.clip(low, high)
        # An allowed choice scores in [1, 2) and a masked one 0, so the argmax is uniform over the allowed choices.
        scores = (1 + self._rng.random(requests.masks.shape)) * requests.masks
        discrete = np.zeros((agent_count, len(spec.branches)), np.int64)
        for index, (size, start) in enumerate(spec.branches):
            discrete[:, index] = scores[:, :size].argmax(axis=1) + start
            scores = scores[:, size:]
        return Action(continuous, discrete)


class HeuristicBrain(Brain):
    """Calls a function from one observation to one action, both in the environment's format.

    If the function has a parameter named `mask`, it also receives a flat array that is true for each allowed choice.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        if not callable(function) or not inspect.signature(function).parameters:
            raise GreenroomError(
                f"Invalid heuristic: expected a function that takes an observation, not {function!r:.80}."
            )
        self._function = function
        self._accepts_mask = "mask" in inspect.signature(function).parameters

    def decide(self, requests: Requests) -> Action:
        observations = self.spaces.decode_observations(requests.observations)
        actions = [
            self._function(observation, mask=mask) if self._accepts_mask else self._function(observation)
            for observation, mask in zip(observations, requests.masks, strict=True)
        ]
        return self.spaces.encode_actions(actions, requests.masks)


class Ensemble(Brain):
    """Several brains in one environment. Agents are assigned round-robin by slot."""

    def __init__(self, brains: Sequence[Brain]) -> None:
        self.brains = brains

    def attach(self, spaces: Spaces, environment_name: str = "the environment") -> Self:
        for brain in self.brains:
            brain.attach(spaces, environment_name)
        return super().attach(spaces, environment_name)

    def reset_recurrent_state(self, slots: list[int] | None) -> None:
        for brain in self.brains:
            brain.reset_recurrent_state(slots)

    def reseed(self, seed: int) -> None:
        for index, brain in enumerate(self.brains):
            brain.reseed(derive_seed(seed, f"member {index}"))

    def decide(self, requests: Requests) -> Action:
        agent_count, spec = len(requests.slots), self.spaces.spec
        continuous = np.zeros((agent_count, len(spec.continuous)), np.float32)
        discrete = np.zeros((agent_count, len(spec.branches)), int)
        for index, brain in enumerate(self.brains):
            is_assigned = requests.slots % len(self.brains) == index
            if is_assigned.any():
                continuous[is_assigned], discrete[is_assigned] = brain.decide(select_agents(requests, is_assigned))
        return Action(continuous, discrete)
