"""Independent random streams.

A generator is a function of the run's seed and a counter, so a checkpoint needs no random state.
"""

from enum import IntEnum

import numpy as np


class RandomStream(IntEnum):
    """The purpose of a generator. The values are part of its seed, so changing one changes seeded runs."""

    WEIGHTS = 1
    RESETS = 2
    ACTIONS = 3
    UPDATES = 4
    SELECTION = 5
    CONFIRMATION = 6
    FINAL = 7
    EVAL = 8
    VIDEO = 9
    SEARCH_CHECK = 10


def create_generator(stream: RandomStream, seed: int = 0, counter: int = 0) -> np.random.Generator:
    return np.random.default_rng([stream, seed, counter])


def draw_environment_seed(rng: np.random.Generator) -> int:
    """Return a seed that still fits in 31 bits after an environment adds each agent's index to it."""
    return int(rng.integers(2**31 - 2**20))
