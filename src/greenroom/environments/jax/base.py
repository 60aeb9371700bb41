"""The interface of an environment made of pure JAX functions, whose rollouts compile into one call."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from greenroom.core.samplers import Sampler
from greenroom.core.spec import Action, Spec
from greenroom.core.transition import Episodes
from greenroom.core.types import Array, Observations


class ResetInputs(NamedTuple):
    """The randomness of new episodes, drawn on the host."""

    keys: Array
    parameters: dict[str, Array]
    """The sampled environment parameters. They are arrays, so new values compile nothing."""


class StepResult[State](NamedTuple):
    """The outcome of one step, before any automatic reset."""

    state: State
    reward: Array
    terminated: Array
    is_done: Array
    """Terminated, or truncated by the time limit."""


class JaxEnvironment[State](Protocol):
    """Pure functions over a leading axis of agents. `State` is a tree of arrays, which checkpoints store."""

    @property
    def spec(self) -> Spec: ...

    def draw_reset_inputs(
        self, samplers: Mapping[str, Sampler], rng: np.random.Generator, shape: tuple[int, ...]
    ) -> ResetInputs: ...

    def draw_step_keys(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array: ...

    def reset(self, inputs: ResetInputs) -> State: ...

    def observe(self, state: State) -> tuple[Observations, Array]:
        """Return the observations and the action masks."""

    def step(self, state: State, action: Action, keys: Array) -> StepResult[State]: ...

    def get_episodes(self, state: State) -> Episodes:
        """Return each agent's return, length and success if its episode ended in `state`."""
