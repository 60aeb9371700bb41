"""Batched policy inference for the agents that request an action, with a recurrent state for each slot."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.spec import Action
from greenroom.core.transition import Decisions
from greenroom.core.turn import Requests, Turn, grow_table
from greenroom.core.types import Array, Observations
from greenroom.networks.distributions import draw_action_noise, scale_action
from greenroom.networks.policy import Policy, PolicyParams


@functools.partial(jax.jit, static_argnums=0)
def _sample_packed_actions(
    policy: Policy, params: PolicyParams, observations: Observations, masks: Array, memory: Array | None, noise: Array
) -> tuple[jax.Array, jax.Array]:
    """Return the float outputs concatenated and the integer outputs stacked.

    Two arrays rather than six, because copying each to the host costs as much as the forward pass.
    """
    action, log_probabilities, memory = policy.create_sampler(params)(observations, masks, noise, memory)
    scaled = scale_action(policy.spec, action)
    floats = [action.continuous, scaled.continuous, log_probabilities, *([] if memory is None else [memory])]
    return jnp.concatenate(floats, axis=1), jnp.stack([action.discrete, scaled.discrete])


class PolicyRunner:
    def __init__(self, policy: Policy, rng: np.random.Generator) -> None:
        self._policy, self._rng = policy, rng
        self._compiled_batch_sizes: list[int] = []
        initial_states = policy.init_recurrent_state(0)
        self._recurrent_states = None if initial_states is None else np.asarray(initial_states)

    def record_turn(self, turn: Turn) -> None:
        """Reset the recurrent state of the agents whose episode is over."""
        if self._recurrent_states is not None:
            self._recurrent_states[[slot for slot in turn.vacated_slots if slot < len(self._recurrent_states)]] = 0

    def sample_actions(
        self, params: PolicyParams, requests: Requests, greedy: bool = False
    ) -> tuple[Decisions, Action]:
        """Return the decisions as sampled, for training, and the action scaled for the environment."""
        spec, agent_count, memory = self._policy.spec, len(requests.slots), None
        if self._recurrent_states is not None:
            self._recurrent_states = grow_table(self._recurrent_states, requests.slots)
            memory = self._recurrent_states[requests.slots]
        batch_size = self._choose_batch_size(agent_count)
        inputs = (requests.observations, requests.masks, memory)
        if batch_size > agent_count:
            inputs = jax.tree.map(lambda rows: _pad_rows(rows, batch_size), inputs)
        noise = draw_action_noise(spec, self._rng, batch_size)
        if greedy:
            noise[:] = 0
        floats, integers = map(np.asarray, _sample_packed_actions(self._policy, params, *inputs, noise))

        continuous_count, memory_start = len(spec.continuous), floats.shape[1] - self._policy.recurrent_state_size
        if self._recurrent_states is not None:
            self._recurrent_states[requests.slots] = floats[:agent_count, memory_start:]
        floats = floats[:agent_count, :memory_start].copy()
        sampled_discrete, scaled_discrete = integers[:, :agent_count].copy()
        action = Action(floats[:, :continuous_count], sampled_discrete)
        scaled_action = Action(floats[:, continuous_count : 2 * continuous_count], scaled_discrete)
        log_probabilities = floats[:, 2 * continuous_count :]
        return Decisions(requests.observations, requests.masks, action, log_probabilities, memory), scaled_action

    def _choose_batch_size(self, agent_count: int) -> int:
        """Return the smallest compiled size that fits. Sizes after the first are powers of 2, to limit recompiling."""
        sizes = self._compiled_batch_sizes
        if not sizes or agent_count > sizes[-1]:
            sizes.append(1 << (agent_count - 1).bit_length() if sizes else max(agent_count, 1))
        return next(size for size in sizes if size >= agent_count)


def _pad_rows(rows: np.ndarray, row_count: int) -> np.ndarray:
    padded = np.zeros((row_count, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded
