"""Generalized advantage estimation (GAE; Schulman et al., 2016)."""

import jax
import jax.numpy as jnp

from greenroom.algorithms.base import Scalar
from greenroom.core.types import Array


def compute_gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    is_segment_end: Array,
    discount: Scalar,
    gae_lambda: Scalar,
) -> jax.Array:
    """Return generalized advantage estimates with shape `[time, ...]`.

    `terminated` zeroes the bootstrap value. `is_segment_end` resets the recursion, and is also true at truncations.
    """
    td_errors = jnp.asarray(rewards + discount * jnp.where(terminated, 0, next_values) - values)
    decays = jnp.where(is_segment_end, 0, discount * gae_lambda)

    def accumulate_advantage(next_advantage: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        td_error, decay = step
        advantage = td_error + decay * next_advantage
        return advantage, advantage

    _, advantages = jax.lax.scan(accumulate_advantage, jnp.zeros_like(td_errors[0]), (td_errors, decays), reverse=True)
    return advantages
