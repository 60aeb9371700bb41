"""A network up to its output layer: the observation encoder, hidden layers, goal conditioning and the LSTM."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from greenroom.core.spec import Spec
from greenroom.core.types import Array, Observations
from greenroom.networks.encoders import ObservationEncoder
from greenroom.networks.layers import ACTIVATIONS, HiddenLayers, Layer, dense, init_linear_layer, layer_norm
from greenroom.networks.lstm import LSTM, NO_RECURRENT_INPUT, RecurrentInput
from greenroom.networks.settings import NetworkSettings

__all__ = ["LSTM", "NO_RECURRENT_INPUT", "RecurrentInput", "Torso", "TorsoOutput"]


class TorsoOutput(NamedTuple):
    features: jax.Array
    """`[rows, width]`"""
    outputs: jax.Array | None
    """The result of the output layer, if `head` was passed."""
    memory: jax.Array | None
    """The recurrent state after each row, if there is an LSTM."""


class HyperLayer(eqx.Module):
    """A hidden layer whose weights a hypernetwork generates from the goal."""

    goal_encoder: HiddenLayers
    weight_generator: Layer
    bias: Array

    def __init__(
        self, goal_width: int, input_size: int, width: int, settings: NetworkSettings, rng: np.random.Generator
    ) -> None:
        self.goal_encoder = HiddenLayers([goal_width, width, width], settings, rng)
        self.weight_generator = init_linear_layer(width, input_size * width, 1 / math.sqrt(input_size), rng)
        self.bias = np.zeros(width)

    def __call__(self, features: jax.Array, goal: jax.Array) -> jax.Array:
        weights = dense(layer_norm(self.goal_encoder(goal)), *self.weight_generator)
        weights = weights.reshape(*features.shape, len(self.bias))
        return ACTIVATIONS[self.goal_encoder.activation]((features[:, :, None] * weights).sum(axis=1) + self.bias)


class Torso(eqx.Module):
    encoder: ObservationEncoder
    hidden: HiddenLayers
    hyper_layer: HyperLayer | None
    lstm: LSTM | None
    width: int = eqx.field(static=True)

    def __init__(
        self, spec: Spec, settings: NetworkSettings, rng: np.random.Generator, has_hidden_layers: bool = True
    ) -> None:
        """The hidden layers are omitted unless `has_hidden_layers`."""
        self.encoder = encoder = ObservationEncoder(spec, settings, rng)
        widths = [encoder.width, *(settings.hidden if has_hidden_layers else ())]
        is_conditioned = bool(encoder.goal_group_indices) and settings.goal_conditioning == "hyper" and len(widths) > 1
        self.hidden = HiddenLayers(widths[:-1] if is_conditioned else widths, settings, rng)
        self.hyper_layer = (
            HyperLayer(encoder.goal_width, widths[-2], widths[-1], settings, rng) if is_conditioned else None
        )
        self.lstm = LSTM(widths[-1], settings, rng) if settings.memory else None
        self.width = settings.memory // 2 if settings.memory else widths[-1]

    def __call__(
        self,
        observations: Observations,
        recurrent_input: RecurrentInput = NO_RECURRENT_INPUT,
        head: Layer | None = None,
    ) -> TorsoOutput:
        """Run on normalized observations. `head` is an optional output layer."""
        features, goal = self.encoder(observations)
        if self.hyper_layer is None and self.lstm is None:
            features, outputs = self.hidden.apply_with_head(features, head)
            return TorsoOutput(features, outputs, None)
        features, memory = self.hidden(features), None
        if self.hyper_layer is not None:
            assert goal is not None
            features = self.hyper_layer(features, goal)
        if self.lstm is not None:
            memory = self.lstm(features, recurrent_input)
            features = jax.lax.slice_in_dim(memory, 0, self.width, axis=1)
        return TorsoOutput(features, None if head is None else dense(features, *head), memory)
