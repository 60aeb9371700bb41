"""Operations on a batch of agents that apply to any `JaxEnvironment`."""

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.errors import create_not_finite_error
from greenroom.core.spec import Spec
from greenroom.core.turn import check_rewards
from greenroom.core.types import Array, Observations
from greenroom.environments.jax.base import StepResult


def reset_finished_agents[State](result: StepResult[State], fresh_state: State) -> State:
    """Return `result.state`, with the row of `fresh_state` for each agent whose episode is done."""

    def select_rows(fresh_leaf: Array, current_leaf: Array) -> jax.Array:
        return jnp.where(result.is_done.reshape(-1, *[1] * (current_leaf.ndim - 1)), fresh_leaf, current_leaf)

    state: State = jax.tree.map(select_rows, fresh_state, result.state)
    return state


def check_finite(spec: Spec, observations: Observations, rewards: np.ndarray) -> None:
    """Raise if an observation or a reward is NaN or infinite."""
    for sensor, values in zip(spec.sensors, observations, strict=True):
        if not sensor.is_bytes and not np.isfinite(np.asarray(values)).all():
            raise create_not_finite_error(f"sensor '{sensor.name}'")
    check_rewards(rewards)
