"""The interface of a learned reward signal."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import numpy as np

from greenroom.algorithms.base import UpdateMetrics
from greenroom.algorithms.optimizer import Optimizer, OptimizerState
from greenroom.algorithms.reward_signals.settings import SignalSettings
from greenroom.core.spec import Spec
from greenroom.core.transition import Experience
from greenroom.core.types import Array
from greenroom.networks.encoders import Normalizer, init_normalizer, normalize_observations, update_normalizer
from greenroom.networks.layers import ParameterLayout
from greenroom.networks.settings import NetworkSettings


class SignalState(NamedTuple):
    weights: Array
    optimizer_state: OptimizerState
    normalizer: Normalizer
    multiplier: Array
    """The Lagrange multiplier, for a signal with a constraint."""


class SignalInputs(NamedTuple):
    """One signal's inputs to one update."""

    strength: Array
    learning_rate: Array
    demonstrations: Experience | None

    @staticmethod
    def create(strength: float, learning_rate: float, demonstrations: Experience | None) -> "SignalInputs":
        return SignalInputs(np.array(strength, np.float32), np.array(learning_rate, np.float32), demonstrations)


class RewardSignal[Network](ABC):
    is_episodic = False
    """Otherwise its value is bootstrapped past a termination, so it biases the agent neither toward nor against one."""
    demonstrations: Experience | None = None

    def __init__(self, spec: Spec, settings: SignalSettings, policy_settings: NetworkSettings) -> None:
        self.spec, self.settings = spec, settings
        normalize = settings.normalize_observations
        self.network_settings = NetworkSettings(
            hidden=settings.hidden,
            image_encoder=settings.image_encoder,
            normalize_observations=policy_settings.normalize_observations if normalize is None else normalize,
            activation="swish",
            goal_conditioning="none",
            attention=policy_settings.attention,
            read_as=policy_settings.read_as,
            encoder=policy_settings.encoder,
        )
        self.layout, self._optimizer = ParameterLayout(self.build_network), Optimizer(spec, None)

    @abstractmethod
    def build_network(self, rng: np.random.Generator) -> Network: ...

    @abstractmethod
    def compute_rewards(self, network: Network, batch: Experience, strength: Array) -> jax.Array:
        """Return `[rows]`, not yet multiplied by `strength`. The observations are normalized."""

    @abstractmethod
    def compute_loss(
        self, network: Network, batch: Experience, state: SignalState, inputs: SignalInputs, key: jax.Array
    ) -> tuple[Array, UpdateMetrics]:
        """The observations are normalized."""

    def init_state(self, rng: np.random.Generator) -> SignalState:
        weights, normalizer = self.layout.init_weights(rng), init_normalizer(self.spec, self.network_settings)
        return SignalState(weights, self._optimizer.init_state(weights), normalizer, np.zeros((), np.float32))

    def compute_scaled_rewards(self, state: SignalState, batch: Experience, inputs: SignalInputs) -> Array:
        """Return the rewards times `strength`, or zeros before the model's first update."""
        network = self.layout.unpack(state.weights)
        rewards = self.compute_rewards(network, normalize_batch(state.normalizer, batch), inputs.strength)
        is_trained: Array = state.optimizer_state.count > 0
        return rewards * inputs.strength * is_trained

    def update(
        self, state: SignalState, batch: Experience, minibatch_indices: Array, inputs: SignalInputs, key: jax.Array
    ) -> tuple[SignalState, UpdateMetrics]:
        state = state._replace(normalizer=self.update_normalizer(state.normalizer, batch))

        def compute_loss(weights: Array, indexed_minibatch: tuple[Experience, Array]) -> tuple[Array, UpdateMetrics]:
            minibatch, row_indices = indexed_minibatch
            minibatch_key = jax.random.fold_in(key, row_indices[0])
            network = self.layout.unpack(weights)
            return self.compute_loss(
                network, normalize_batch(state.normalizer, minibatch), state, inputs, minibatch_key
            )

        indexed_batch: tuple[Experience, Array] = batch, np.arange(len(batch.is_segment_end))
        weights, optimizer_state, metrics = self._optimizer.run_gradient_steps(
            compute_loss, state.weights, state.optimizer_state, inputs.learning_rate, indexed_batch, minibatch_indices
        )
        return state._replace(weights=weights, optimizer_state=optimizer_state), metrics

    def update_normalizer(self, normalizer: Normalizer, batch: Experience) -> Normalizer:
        return update_normalizer(normalizer, batch.observations)


def normalize_batch(normalizer: Normalizer, batch: Experience) -> Experience:
    return batch._replace(
        observations=normalize_observations(normalizer, batch.observations),
        next_observations=normalize_observations(normalizer, batch.next_observations),
    )
