"""Seeds the random generators that `reset(seed)` does not reach.

These are the global ones of `random`, NumPy and PyTorch, and those in an environment's attributes or module variables.
Each batch of environments has its own states of them. They are swapped only when another batch runs, so that an
evaluation does not disturb training.
"""

import itertools
import random
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from greenroom.environments.reachability import is_library, list_reachable_objects
from greenroom.utils.global_generators import (
    GeneratorHandle,
    get_global_generators,
    overwrite_global_seeds,
    seed_generators,
    seed_global_generators,
)

TRAINING_CREATION_SEED = 2**20
"""Differs from evaluation's, so that a level that `__init__` draws for training does not recur there."""
_GYMNASIUM_SEEDING_NAMES = frozenset({"seeding"})
_SEEDING_NAMES = _GYMNASIUM_SEEDING_NAMES | {"seed", "manual_seed", "default_rng", "RandomState", "Random"}
_NUMPY_BY_REFERENCE = GeneratorHandle(np.random.get_bit_generator, np.random.set_bit_generator, np.random.seed)
"""Replacing the global bit generator is many times faster than copying its state."""
_RANDOM_BY_SEED = GeneratorHandle(lambda: random.getrandbits(64), random.seed, random.seed)
"""Three times as fast as copying the state, but it changes the sequence that follows the user's own `random.seed`."""


class GeneratorUsage(NamedTuple):
    """What the contract check saw an environment use, apart from `np_random`."""

    global_names: tuple[str, ...] = ()
    reseeds_generator: bool = False
    """Its code seeds a generator, which an unseeded `reset` would then seed from the operating system."""


def _adapt_generator(value: Any) -> GeneratorHandle | None:
    value_type = type(value)
    if value_type is random.Random:
        return GeneratorHandle(value.getstate, value.setstate, value.seed)
    if value_type is np.random.RandomState:
        return GeneratorHandle(lambda: value.get_state(legacy=False), value.set_state, value.seed)
    if not issubclass(value_type, np.random.Generator):
        return None
    bits = value.bit_generator
    return GeneratorHandle(
        lambda: bits.state,
        lambda state: setattr(bits, "state", state),
        lambda seed: setattr(bits, "state", type(bits)(seed).state),
    )


class EnvironmentGenerators:
    """The generators of one batch of environments, each of which has an index."""

    active: ClassVar["EnvironmentGenerators | None"] = None

    def __init__(self, usage: GeneratorUsage | None = None, is_training: bool = False) -> None:
        usage = usage or GeneratorUsage()
        self._creation_seed = TRAINING_CREATION_SEED if is_training else 0
        self._globals = get_global_generators()
        self.seeds_every_episode = usage.reseeds_generator
        self._switches_numpy = "numpy" in usage.global_names
        handles = self._globals | {"numpy": _NUMPY_BY_REFERENCE}
        handles |= {} if usage.reseeds_generator else {"random": _RANDOM_BY_SEED}
        self.shared_generators = [handles[name] for name in usage.global_names if name in handles]
        """The generators that several environments of the batch use. `select` gives each its own state of them."""
        self._states_by_index: dict[int, list[Any]] = {}
        self._selected_states: list[Any] = []
        self._generators = list(self._globals.values())
        self._inactive_states = [generator.get_state() for generator in self._generators]
        """This batch's states while it is inactive, and the caller's while it is active."""
        self._generators_by_index: dict[int, list[GeneratorHandle]] = {}
        self._streams: dict[int, random.Random] = {}
        self._found_by_id: dict[int, tuple[object, GeneratorHandle]] = {}
        self._seeded_states: dict[str, object] = {}

    def create[Env](self, create_env: Callable[[], Env], index: int) -> Env:
        """Create an environment with the global generators seeded by `index`, and find its generators."""
        with seed_global_generators(self._creation_seed + index):
            env = create_env()
        release_generators()
        generators = self._generators_by_index[index] = []
        standard_values, other_values = _find_generators(env)
        for value in other_values:
            if (found := self._found_by_id.get(id(value))) and found[1] not in self.shared_generators:
                self.shared_generators.append(found[1])
        for value in standard_values + other_values:
            if id(value) not in self._found_by_id and (generator := _adapt_generator(value)):
                self._found_by_id[id(value)] = value, generator
                self._generators.append(generator)
                self._inactive_states.append(generator.get_state())
            generators.append(self._found_by_id[id(value)][1])
        return env

    def activate(self) -> None:
        if EnvironmentGenerators.active is not self:
            release_generators()
            self._swap_states()
            EnvironmentGenerators.active = self

    def release(self) -> None:
        if EnvironmentGenerators.active is self:
            EnvironmentGenerators.active = None
            self._swap_states()

    def _swap_states(self) -> None:
        states, self._inactive_states = self._inactive_states, [generator.get_state() for generator in self._generators]
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def seed(self, seed: int) -> None:
        """Activate this batch, and seed each environment's generators from `seed` plus its index."""
        self.activate()
        for index, generators in self._generators_by_index.items():
            if self._switches_numpy:
                np.random.set_bit_generator(np.random.MT19937(0))
            overwrite_global_seeds(seed + index)
            self._streams[index] = random.Random(f"environment {seed + index}")
            seed_generators(generators, self._streams[index])
            self._states_by_index[index] = [generator.get_state() for generator in self.shared_generators]
        self._selected_states = [None] * len(self.shared_generators)
        self._seeded_states = {name: generator.get_state() for name, generator in self._globals.items()}

    def select(self, index: int) -> None:
        """Load one environment's states of the shared generators, so that it does not depend on the batch."""
        previous_states, self._selected_states = self._selected_states, self._states_by_index[index]
        for position, (get_state, set_state, _) in enumerate(self.shared_generators):
            previous_states[position] = get_state()
            set_state(self._selected_states[position])

    def draw_episode_seed(self, index: int) -> int:
        return self._streams[index].getrandbits(31)

    def measure_usage(self, env: object) -> GeneratorUsage:
        """Return what `env` has used since `seed`."""
        self.activate()
        names = [
            name for name, state in self._seeded_states.items() if _differs(state, self._globals[name].get_state())
        ]
        code_names = _SEEDING_NAMES if names or _find_generators(env)[1] else _GYMNASIUM_SEEDING_NAMES
        return GeneratorUsage(
            tuple(names), any(_uses_names(value, code_names) for value in list_reachable_objects(env))
        )


def seed_environment(env: object, seed: int) -> None:
    """Seed every generator for an environment that is alone in its process."""
    overwrite_global_seeds(seed)
    generators = filter(None, map(_adapt_generator, itertools.chain(*_find_generators(env))))
    seed_generators(list(generators), random.Random(f"environment {seed}"))


def release_generators() -> None:
    """Restore the states that the generators had before an environment ran."""
    if EnvironmentGenerators.active:
        EnvironmentGenerators.active.release()


def _find_generators(env: object) -> tuple[list[object], list[object]]:
    """Return the `np_random` of each Gymnasium environment and space that `env` can reach, and all other generators."""
    from gymnasium import Env, Space, Wrapper

    objects = list_reachable_objects(env)
    owners = [value for value in objects if issubclass(type(value), Env | Space) and not isinstance(value, Wrapper)]
    standard = [generator for owner in owners if _adapt_generator(generator := getattr(owner, "np_random", None))]
    standard_ids = set(map(id, standard))
    return standard, [value for value in objects if id(value) not in standard_ids and _adapt_generator(value)]


def _uses_names(value: object, names: frozenset[str]) -> bool:
    """Return whether `value` is a user's function, other than `__init__`, whose code has one of `names`."""
    if type(value) is not FunctionType or value.__name__ == "__init__" or is_library(value.__module__):
        return False
    return not names.isdisjoint(value.__code__.co_names)


def _differs(state: Any, other_state: Any) -> bool:
    if isinstance(state, dict):
        return any(_differs(value, other_state[key]) for key, value in state.items())
    return bool(np.any(np.asarray(state != other_state)))
