"""The divisor that brings an off-policy algorithm's returns to order 1, whatever the scale of the rewards."""

import math
from typing import NamedTuple

import numpy as np

from greenroom.core.types import Array

MAX_NORMALIZED_RETURN = 5


class ReturnScale(NamedTuple):
    """Statistics of the discounted sum of past rewards, as float64 scalars. The field names are checkpoint keys."""

    discounted_return: np.ndarray
    samples: np.ndarray
    total: np.ndarray
    squared_total: np.ndarray
    largest: np.ndarray

    @staticmethod
    def create() -> "ReturnScale":
        return ReturnScale(*(np.zeros(()) for _ in ReturnScale._fields))

    @property
    def divisor(self) -> float:
        """The standard deviation, or more if a return would exceed `MAX_NORMALIZED_RETURN`. 1 before any reward."""
        if not self.largest:
            return 1
        variance = self.squared_total / self.samples - (self.total / self.samples) ** 2
        return max(math.sqrt(max(float(variance), 0)), float(self.largest) / MAX_NORMALIZED_RETURN)

    def update(self, rewards: Array, terminal: Array, discount: float) -> "ReturnScale":
        """Include a rollout, `[time, column]`.

        Its columns are read end to end as one stream. Each agent's own return would need agents that act in lockstep,
        and has about the same magnitude.
        """
        discounted_return, returns = float(self.discounted_return), []
        for reward, is_terminal in zip(*(np.ravel(array, "F").tolist() for array in (rewards, terminal)), strict=True):
            returns.append(reward + discount * discounted_return)
            discounted_return = 0 if is_terminal else returns[-1]
        return ReturnScale(
            np.array(discounted_return, float),
            self.samples + len(returns),
            self.total + np.sum(returns),
            self.squared_total + np.square(returns).sum(),
            np.maximum(self.largest, np.abs(returns).max()),
        )
