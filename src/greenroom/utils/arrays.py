"""Conversion of JAX arrays, including PRNG keys, to NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.types import Array


def to_numpy(array: Array) -> np.ndarray:
    """Return `array` on the host. A PRNG key becomes its raw uint32 data, because NumPy has no key dtype."""
    return np.asarray(jax.random.key_data(array) if is_random_key(array) else array)


def is_random_key(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
