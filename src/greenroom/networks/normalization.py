"""Means and standard deviations for normalizing observations, returns and advantages, at any float32 scale."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.types import Array

MIN_RELATIVE_SCALE = 1e-6
"""Variation below this fraction of the mean is rounding error, which must not be amplified to unit size."""
CONSTANT_SCALE = 1e-5
"""The divisor for a value that has never varied."""


def compute_root_mean_square(values: Array) -> jax.Array:
    """Reduce axis 0. The values are rescaled first, because a square above 1e38 or below 1e-38 is not a float32."""
    largest = jnp.abs(values).max(axis=0)
    return largest * jnp.sqrt(jnp.square(values / jnp.where(largest > 0, largest, 1)).mean(axis=0))


class RunningStatistics(NamedTuple):
    """The field names are checkpoint keys."""

    samples: Array
    """The number of samples so far, a scalar."""
    mean: Array
    std: Array

    @staticmethod
    def create(shape: tuple[int, ...]) -> "RunningStatistics":
        """Return mean 0 and standard deviation 1, which the first batch replaces."""
        return RunningStatistics(np.zeros((), np.float32), np.zeros(shape, np.float32), np.ones(shape, np.float32))

    @property
    def scale(self) -> jax.Array:
        """The divisor of `normalize`: `std`, but never 0."""
        return jnp.where(self.std > 0, jnp.maximum(self.std, MIN_RELATIVE_SCALE * jnp.abs(self.mean)), CONSTANT_SCALE)

    def normalize(self, values: Array) -> jax.Array:
        normalized: jax.Array = (values - self.mean) / self.scale
        return normalized

    def denormalize(self, normalized: Array) -> jax.Array:
        values: jax.Array = normalized * self.scale + self.mean
        return values

    def update(self, batch: Array) -> "RunningStatistics":
        """Return the statistics including `batch`, `[rows, *shape]`.

        Chan's parallel algorithm adds only squares, so the variance cannot become negative.
        """
        # Shift by a value near the data, so that float32 resolves small noise on a large offset.
        origin = jnp.where(self.samples > 0, self.mean, batch[0])
        offsets = batch - origin
        delta = offsets.mean(axis=0)
        sample_count = self.samples + len(batch)
        fraction = len(batch) / sample_count
        old_weight, new_weight = jnp.sqrt(1 - fraction), jnp.sqrt(fraction)
        std_within = jnp.hypot(old_weight * self.std, new_weight * compute_root_mean_square(offsets - delta))
        std = jnp.hypot(std_within, old_weight * new_weight * delta)
        return RunningStatistics(sample_count, origin + fraction * delta, std)
