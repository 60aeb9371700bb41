"""Batch normalization with unit-norm weights, as in CrossQ (Bhatt et al., 2024) and XQC (Palenicka et al., 2025).

It is a reparameterization of an ordinary network. Training normalizes each hidden unit by its minibatch's statistics.
Everything else, export included, uses the ordinary network into whose dense layers the running statistics are folded.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.types import Array
from greenroom.networks.layers import ACTIVATIONS, HiddenLayers, Layer, ParameterLayout, dense

MOMENTUM = 0.99
VARIANCE_EPSILON = 1e-3


class UnitStatistics(NamedTuple):
    """Of each normalized unit's pre-activation, `[units]`."""

    mean: Array
    variance: Array

    def update(self, batch_statistics: "UnitStatistics") -> "UnitStatistics":
        return UnitStatistics(
            *(old + (1 - MOMENTUM) * (new - old) for old, new in zip(self, batch_statistics, strict=True))
        )


class _TrainingLayers:
    """Stands in for `HiddenLayers` during training, and appends each layer's batch statistics to `recorded`."""

    def __init__(self, hidden: HiddenLayers, scales: Sequence[Array], recorded: list[UnitStatistics]) -> None:
        self._hidden, self._scales, self._recorded = hidden, scales, recorded

    def __call__(self, batch: jax.Array) -> jax.Array:
        for (weight, bias), scale in zip(self._hidden.layers, self._scales, strict=True):
            mean = (batch := batch @ weight).mean(axis=0)
            variance = jnp.square(batch := batch - mean).mean(axis=0)
            self._recorded.append(UnitStatistics(mean, variance))
            batch = ACTIVATIONS[self._hidden.activation](batch * _compute_gain(scale, variance) + bias)
        return batch

    def apply_with_head(self, batch: jax.Array, head: Layer | None) -> tuple[jax.Array, jax.Array | None]:
        features = self(batch)
        return features, None if head is None else dense(features, *head)


def _compute_gain(scale: Array, variance: Array) -> jax.Array:
    return jax.lax.rsqrt(variance + VARIANCE_EPSILON) * scale


class BatchNorm[Network]:
    """A trainable vector is the weights of `layout`, followed by one scale for each normalized unit."""

    def __init__(
        self,
        layout: ParameterLayout[Network],
        select_hidden_layers: Callable[[Network], Sequence[HiddenLayers]],
        select_heads: Callable[[Network], Sequence[Layer]],
    ) -> None:
        """The selected layers are normalized. Their weights, and those of the selected heads, keep unit norm."""
        self._layout, self._select_hidden_layers = layout, select_hidden_layers
        offsets = layout.unpack(np.arange(layout.size))
        self._layers = [layer for hidden in select_hidden_layers(offsets) for layer in hidden.layers]
        """Like `_heads`, with each value replaced by its index in the vector."""
        self._heads = list(select_heads(offsets))
        self._unit_edges = np.cumsum([0, *(len(bias) for _, bias in self._layers)]).tolist()
        self.unit_count: int = self._unit_edges[-1]

    def init(self, weights: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, UnitStatistics]:
        """Return a trainable vector, with the selected layers of `weights` drawn again, and initial statistics."""
        vector = np.concatenate([weights, np.ones(self.unit_count, np.float32)])
        for weight_indices, bias_indices in self._layers + self._heads:
            weight = rng.normal(size=weight_indices.shape)
            vector[weight_indices], vector[bias_indices] = weight / np.linalg.norm(weight, axis=0), 0
        return vector, UnitStatistics(np.zeros(self.unit_count, np.float32), np.ones(self.unit_count, np.float32))

    def split(self, vector: Array) -> tuple[Array, Array]:
        """Return the weights and the scales."""
        return vector[: self._layout.size], vector[self._layout.size :]

    def unpack_for_training(self, vector: Array) -> tuple[Network, Callable[[], UnitStatistics]]:
        """Return the network, and a function that returns the batch statistics once it has been called exactly once."""
        weights, scales = self.split(vector)
        network, layer_scales = self._layout.unpack(weights), iter(self._split_units(scales))
        recorded: list[UnitStatistics] = [UnitStatistics(jnp.zeros(0), jnp.zeros(0))]
        if self._layers:
            replacements = [
                _TrainingLayers(hidden, [next(layer_scales) for _ in hidden.layers], recorded)
                for hidden in self._select_hidden_layers(network)
            ]
            network = eqx.tree_at(self._select_hidden_layers, network, replacements)
        return network, lambda: UnitStatistics(*map(jnp.concatenate, zip(*recorded, strict=True)))

    def fold(self, vector: Array, statistics: UnitStatistics) -> Array:
        """Return the weights of the ordinary network that normalizes by `statistics`."""
        weights, scales = self.split(vector)
        gains = _compute_gain(scales, statistics.variance)
        return self._transform_units(weights, gains, -statistics.mean * gains)

    def unfold(self, weights: Array, scales: Array, statistics: UnitStatistics) -> Array:
        """Invert `fold`."""
        gains = _compute_gain(scales, statistics.variance)
        return jnp.concatenate([self._transform_units(weights, 1 / gains, statistics.mean * gains), scales])

    def normalize_weights(self, vector: Array) -> Array:
        """Rescale each unit's incoming weights to norm 1. As they grew, the effective learning rate would decay."""
        for weight_indices, _ in self._layers + self._heads:
            weight = _read(vector, weight_indices)
            vector = _write(vector, weight_indices, weight * jax.lax.rsqrt(jnp.square(weight).sum(axis=0)))
        return vector

    def _transform_units(self, weights: Array, factors: Array, shifts: Array) -> Array:
        """Multiply each unit's incoming weights by its factor, and add its shift to its bias."""
        units = zip(self._layers, self._split_units(factors), self._split_units(shifts), strict=True)
        for (weight_indices, bias_indices), factor, shift in units:
            weights = _write(weights, weight_indices, _read(weights, weight_indices) * factor)
            weights = _write(weights, bias_indices, _read(weights, bias_indices) + shift)
        return weights

    def _split_units(self, values: Array) -> list[Array]:
        return [values[start:end] for start, end in pairwise(self._unit_edges)]


def _read(vector: Array, indices: Array) -> Array:
    """`vector[indices]` for consecutive `indices`, as a slice and not a gather."""
    start = indices.item(0)
    return vector[start : start + indices.size].reshape(indices.shape)


def _write(vector: Array, indices: Array, values: Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(vector, values.ravel(), (indices.item(0),))
