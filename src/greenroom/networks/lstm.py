"""The LSTM. Its recurrent state, `memory`, is the hidden state followed by the cell state, as in ML-Agents."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.types import Array
from greenroom.networks.distributions import split_columns
from greenroom.networks.layers import Layer, dense, init_linear_layer
from greenroom.networks.settings import NetworkSettings


class RecurrentInput(NamedTuple):
    memory: Array | None = None
    """`[rows, memory_size]`: the recurrent state before each row, as stored during the rollout."""
    is_sequence_start: Array | None = None
    """`[sequences, length]` if the rows are consecutive steps: true where `memory` replaces the carried state."""


NO_RECURRENT_INPUT = RecurrentInput()


class LSTM(eqx.Module):
    """The columns of each weight are the input gate, forget gate, output gate and candidate, in that order."""

    input_layer: Layer
    recurrent_weight: Array

    def __init__(self, input_size: int, settings: NetworkSettings, rng: np.random.Generator) -> None:
        assert settings.memory is not None
        unit_count = settings.memory // 2
        # Chrono initialization (Tallec and Ollivier): the cells' time constants range from two steps to hundreds.
        forget_bias = np.linspace(0, 5, unit_count)
        input_bias, recurrent_gain = -forget_bias / 2, 0.5
        if settings.initializer == "he":
            # ML-Agents' gates, which pass more of their input, so that a small learning rate finds a cue sooner.
            forget_bias, input_bias, recurrent_gain = np.full(unit_count, 2.0), np.zeros(unit_count), 1
        self.input_layer = (
            init_linear_layer(input_size, 4 * unit_count, 1, rng)[0],
            np.concatenate([input_bias, forget_bias, np.zeros(2 * unit_count)]),
        )
        self.recurrent_weight = init_linear_layer(unit_count, 4 * unit_count, recurrent_gain, rng)[0]

    def __call__(self, features: Array, recurrent_input: RecurrentInput) -> jax.Array:
        """Return the recurrent state after each row, `[rows, memory_size]`."""
        stored_memory, is_sequence_start = recurrent_input
        assert stored_memory is not None, "A recurrent network needs RecurrentInput.memory."
        projected_inputs = dense(features, *self.input_layer)
        if is_sequence_start is None:
            return self._step(projected_inputs, stored_memory)
        sequence_shape = is_sequence_start.shape

        def to_time_major(rows: Array) -> Array:
            return rows.reshape(*sequence_shape, -1).swapaxes(0, 1)

        def scan_step(memory: Array, step: tuple[Array, Array, Array]) -> tuple[Array, jax.Array]:
            projected_input, initial_memory, is_start = step
            next_memory = self._step(projected_input, jnp.where(is_start, initial_memory, memory))
            return next_memory, next_memory

        steps = to_time_major(projected_inputs), to_time_major(stored_memory), to_time_major(is_sequence_start)
        _, memories = jax.lax.scan(scan_step, steps[1][0], steps)
        return memories.swapaxes(0, 1).reshape(stored_memory.shape)

    def _step(self, projected_inputs: Array, memory: Array) -> jax.Array:
        unit_count = len(self.recurrent_weight)
        hidden, cell = split_columns(memory, [unit_count] * 2)
        gates = projected_inputs + dense(hidden, self.recurrent_weight, np.zeros(4 * unit_count, np.float32))
        input_gate, forget_gate, output_gate, candidate = split_columns(gates, [unit_count] * 4)
        cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
        return jnp.concatenate([jax.nn.sigmoid(output_gate) * jnp.tanh(cell), cell], axis=1)
