"""Seeds and restores the global random generators of `random`, NumPy and, if it is imported, PyTorch."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

GLOBAL_GENERATOR_NAMES = ("random", "numpy", "torch")


class GeneratorHandle(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def get_global_generators() -> dict[str, GeneratorHandle]:
    generators = {
        "random": GeneratorHandle(random.getstate, random.setstate, random.seed),
        "numpy": GeneratorHandle(_get_numpy_state, _set_numpy_state, np.random.seed),
    }
    if torch_generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generators["torch"] = GeneratorHandle(
            torch_generator.get_state, torch_generator.set_state, torch_generator.manual_seed
        )
    return generators


def _get_numpy_state() -> dict[str, Any]:
    return {"bit_generator": np.random.get_bit_generator(), "state": np.random.get_state(legacy=False)}


def _set_numpy_state(state: dict[str, Any]) -> None:
    np.random.set_bit_generator(state["bit_generator"])
    np.random.set_state(state["state"])


def seed_generators(generators: list[GeneratorHandle], stream: random.Random) -> None:
    """Each gets a different seed, because two generators of one type would otherwise be correlated."""
    for generator in generators:
        generator.seed(stream.getrandbits(32))


def overwrite_global_seeds(seed: int) -> None:
    seed_generators(list(get_global_generators().values()), random.Random(f"global {seed}"))


@contextmanager
def seed_global_generators(seed: int | None) -> Iterator[None]:
    """Seed the global generators, unless `seed` is None, and restore their states after the block."""
    states = [(generator, generator.get_state()) for generator in get_global_generators().values()]
    try:
        if seed is not None:
            overwrite_global_seeds(seed)
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
