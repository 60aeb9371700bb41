"""Dense layers, weight initializers, the multilayer perceptron, and the flat parameter vector."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.types import Array
from greenroom.networks.fused_ops import FusedOp, jit_as_fused_op
from greenroom.networks.settings import NetworkSettings

MAX_WEIGHTS = 10**8
MIN_GAIN_AFTER_LSTM = 0.3
"""An LSTM's initial outputs are small, so a smaller head would delay the gradient that reaches it."""
MIN_ROWS_TO_TRANSPOSE = 48
MAX_COLUMNS_TO_TRANSPOSE = 256

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "swish": jax.nn.silu,
}

type Layer = tuple[Array, Array]
"""A weight, `[inputs, outputs]`, and a bias, `[outputs]`."""


@jit_as_fused_op(FusedOp("dense"))
def dense(inputs: Array, weight: Array, bias: Array) -> jax.Array:
    """Apply a fully connected layer to `[batch, inputs]`."""
    return jnp.asarray(inputs @ weight + bias)


def _is_faster_transposed(row_count: object, column_count: int) -> bool:
    """Return whether to compute a batch as `[features, batch]`.

    XLA's fast matrix products cannot transpose their left operand, and the gradient of a weight needs the transpose
    of a `[batch, features]` input. During export `row_count` is symbolic, not an int.
    """
    return (
        isinstance(row_count, int) and row_count >= MIN_ROWS_TO_TRANSPOSE and column_count <= MAX_COLUMNS_TO_TRANSPOSE
    )


def _materialize_transpose(matrix: Array) -> jax.Array:
    """Transpose in memory. The barrier stops XLA from folding the transpose into the product that reads it."""
    transposed: jax.Array = jax.lax.optimization_barrier(matrix.T)
    return transposed


@jax.custom_vjp
def _dense_transposed(inputs: Array, weight: Array, bias: Array) -> jax.Array:
    """Like `dense`, from `[inputs, batch]` to `[outputs, batch]`."""
    return _materialize_transpose(weight) @ inputs + bias[:, None]


def _dense_transposed_forward(inputs: Array, weight: Array, bias: Array) -> tuple[jax.Array, tuple[Array, Array]]:
    return _dense_transposed(inputs, weight, bias), (inputs, weight)


def _dense_transposed_backward(residuals: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array, ...]:
    inputs, weight = residuals
    return weight @ gradient, inputs @ gradient.T, gradient.sum(axis=1)


_dense_transposed.defvjp(_dense_transposed_forward, _dense_transposed_backward)


def init_hidden_layer(input_size: int, output_size: int, settings: NetworkSettings, rng: np.random.Generator) -> Layer:
    _check_layer_size(input_size, output_size)
    if settings.initializer == "normal":
        return rng.normal(0, 0.1, (input_size, output_size)), np.full(output_size, 0.1)
    shape = input_size, output_size
    # An orthogonal matrix with more outputs than inputs shrinks each feature, by the square root of their ratio.
    is_orthogonal = settings.initializer == "orthogonal"
    weight = _draw_orthogonal(shape, rng) if is_orthogonal else init_linear_layer(*shape, 1, rng)[0]
    # With zero biases the mean observation, which normalizes to 0, would give no gradient to any weight.
    # Before an LSTM with open input gates, biases would accumulate in its cells and hide the observations.
    bias_std = 0 if settings.memory and not is_orthogonal else 0.2
    return math.sqrt(2) * weight, rng.normal(0, bias_std, output_size)


def init_output_layer(
    input_size: int, output_size: int, gain: float, settings: NetworkSettings, rng: np.random.Generator
) -> Layer:
    if settings.initializer == "normal":
        return init_hidden_layer(input_size, output_size, settings, rng)
    if settings.initializer == "he" and settings.memory and gain:
        gain = max(gain, MIN_GAIN_AFTER_LSTM)
    return gain * _draw_orthogonal((input_size, output_size), rng), np.zeros(output_size)


def init_linear_layer(input_size: int, output_size: int, gain: float, rng: np.random.Generator) -> Layer:
    """Return LeCun-normal weights scaled by `gain`, and zero biases."""
    _check_layer_size(input_size, output_size)
    return rng.normal(0, gain / math.sqrt(input_size), (input_size, output_size)), np.zeros(output_size)


def _check_layer_size(input_size: int, output_size: int) -> None:
    if input_size * output_size > MAX_WEIGHTS:
        raise GreenroomError(
            f"A layer with {input_size:,} inputs and {output_size:,} outputs has {input_size * output_size:,} weights, "
            f"over the limit of {MAX_WEIGHTS:,}. Reduce the setting hidden or the observation size."
        )


def _draw_orthogonal(shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Use NumPy, because JAX would compile a QR factorization for each shape before training could start."""
    q, r = np.linalg.qr(rng.normal(size=(max(shape), min(shape))))
    q *= np.sign(np.diag(r))
    return q if shape[0] >= shape[1] else q.T


def layer_norm(values: jax.Array) -> jax.Array:
    """Normalize the last axis, with no learned scale or offset."""
    centered = values - values.mean(axis=-1, keepdims=True)
    return centered / jnp.sqrt((centered * centered).mean(axis=-1, keepdims=True) + 1e-5)


class HiddenLayers(eqx.Module):
    """Dense layers, each followed by the activation."""

    layers: tuple[Layer, ...]
    activation: str = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def __init__(self, widths: Sequence[int], settings: NetworkSettings, rng: np.random.Generator) -> None:
        """`widths[0]` is the input size."""
        self.layers = tuple(init_hidden_layer(*shape, settings, rng) for shape in pairwise(widths))
        self.activation = settings.activation
        self.width = widths[-1]

    def __call__(self, batch: jax.Array) -> jax.Array:
        return self.apply_with_head(batch, None)[0]

    @overload
    def apply_with_head(self, batch: jax.Array, head: Layer) -> tuple[jax.Array, jax.Array]: ...
    @overload
    def apply_with_head(self, batch: jax.Array, head: None) -> tuple[jax.Array, None]: ...
    def apply_with_head(self, batch: jax.Array, head: Layer | None) -> tuple[jax.Array, jax.Array | None]:
        """Return the features, `[batch, width]`, and the result of the output layer `head` on them."""
        is_transposed = _is_faster_transposed(*batch.shape)
        apply_layer: Callable[[Array, Array, Array], jax.Array] = _dense_transposed if is_transposed else dense

        def switch_layout(values: jax.Array) -> jax.Array:
            return _materialize_transpose(values) if is_transposed else values

        features = switch_layout(batch)
        for layer in self.layers:
            features = ACTIVATIONS[self.activation](apply_layer(features, *layer))
        return switch_layout(features), None if head is None else switch_layout(apply_layer(features, *head))


class MLP(eqx.Module):
    """A multilayer perceptron: hidden layers and a linear output layer."""

    hidden: HiddenLayers
    head: Layer

    def __init__(self, widths: Sequence[int], gain: float, settings: NetworkSettings, rng: np.random.Generator) -> None:
        """`widths` runs from the input size to the output size. `gain` scales the output layer's weights."""
        self.hidden = HiddenLayers(widths[:-1], settings, rng)
        self.head = init_output_layer(widths[-2], widths[-1], gain, settings, rng)

    def __call__(self, batch: jax.Array) -> jax.Array:
        return self.hidden.apply_with_head(batch, self.head)[1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _split_weights(weights: jax.Array, edges: tuple[int, ...]) -> list[jax.Array]:
    return jnp.split(weights, edges)


def _split_weights_backward(edges: tuple[int, ...], _: None, gradients: list[jax.Array]) -> tuple[jax.Array]:
    """Write slice by slice. XLA fuses a concatenation with the sums that feed it, and can then be 100 times slower."""
    flat_gradient = jnp.zeros(edges[-1] + len(gradients[-1]), gradients[-1].dtype)
    for start, gradient in zip((0, *edges), gradients, strict=True):
        flat_gradient = jax.lax.dynamic_update_slice(flat_gradient, gradient, (start,))
    return (flat_gradient,)


_split_weights.defvjp(lambda weights, edges: (jnp.split(weights, edges), None), _split_weights_backward)


class ParameterLayout[Network]:
    """Stores a network's weights as one flat vector, so that an optimizer step is one kernel, not one per array."""

    def __init__(self, build_network: Callable[[np.random.Generator], Network]) -> None:
        self._build_network = build_network
        self.example = build_network(np.random.default_rng(0))
        """An instance of the network, for reading its structure."""
        leaves, self._tree_structure = jax.tree.flatten(self.example)
        self._shapes = [leaf.shape for leaf in leaves]
        self.size: int = sum(leaf.size for leaf in leaves)
        self.edges: tuple[int, ...] = tuple(np.cumsum([leaf.size for leaf in leaves])[:-1].tolist())
        """The offset of each array but the first."""

    def init_weights(self, rng: np.random.Generator) -> np.ndarray:
        """Return newly initialized weights, `[size]`."""
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(self._build_network(rng))], dtype=np.float32)

    def unpack(self, weights: Array) -> Network:
        """Return the network whose arrays are slices of `weights`."""
        slices: Sequence[Array] = (
            np.split(weights, self.edges) if isinstance(weights, np.ndarray) else _split_weights(weights, self.edges)
        )
        leaves = [values.reshape(shape) for values, shape in zip(slices, self._shapes, strict=True)]
        network: Network = jax.tree.unflatten(self._tree_structure, leaves)
        return network
