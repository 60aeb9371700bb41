"""The value function of the on-policy algorithms, with one output for each reward signal."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from greenroom.algorithms.base import OnPolicySettings, UpdateMetrics
from greenroom.algorithms.batching import make_recurrent_input
from greenroom.core.transition import Experience
from greenroom.core.types import Array
from greenroom.networks.encoders import normalize_observations
from greenroom.networks.layers import Layer, ParameterLayout, dense, init_output_layer
from greenroom.networks.normalization import RunningStatistics
from greenroom.networks.policy import Policy, PolicyParams
from greenroom.networks.torso import RecurrentInput, Torso

ORDINARY_RETURN_RANGE = 1e-4, 1e6
"""The sizes of extrinsic returns at which the `strength` of another reward signal is in the environment's units."""


class CriticParams(NamedTuple):
    weights: Array
    returns: RunningStatistics
    """The network predicts returns that are normalized by these statistics."""

    def get_signal_weights(self) -> Array:
        """Return each signal's weight in the advantage: 1, unless extrinsic returns must be rescaled to a size of 1."""
        if (signal_count := len(self.returns.mean)) == 1:
            return np.ones(1, np.float32)
        size, (low, high) = jnp.hypot(self.returns.mean[0], self.returns.std[0]), ORDINARY_RETURN_RANGE
        is_extreme = (size > 0) & ((size < low) | (size > high))
        return jnp.ones(signal_count).at[0].set(jnp.where(is_extreme, 1 / size, 1))


class ValueEstimates(NamedTuple):
    """Denormalized values with shape `[rows, signals]`."""

    values: Array
    next_values: Array
    baselines: Array
    """Subtracted from the returns to give the advantages."""
    terminated: Array
    """`[rows]`: true where `next_values` must not be bootstrapped."""
    memory: Array | None
    """The critic's recurrent state after each row."""


class ValueNetwork[TorsoType](NamedTuple):
    torso: TorsoType
    head: Layer


class Critic[TorsoType](ABC):
    """With `memory`, it has its own LSTM, which starts each window from the recurrent state in the batch."""

    def __init__(self, policy: Policy, settings: OnPolicySettings, signal_count: int, window_length: int = 1) -> None:
        def build_network(rng: np.random.Generator) -> ValueNetwork[TorsoType]:
            torso, width = self._build_torso(rng)
            # A zero output layer keeps the first returns at the scale of the rewards, however small that is.
            return ValueNetwork(torso, init_output_layer(width, signal_count, 0.0, settings, rng))

        self._policy, self._settings = policy, settings
        self._signal_count, self._window_length = signal_count, window_length
        self.layout = ParameterLayout(build_network)

    @abstractmethod
    def _build_torso(self, rng: np.random.Generator) -> tuple[TorsoType, int]:
        """Return the torso and its output width."""

    @abstractmethod
    def estimate_values(self, params: CriticParams, policy_params: PolicyParams, batch: Experience) -> ValueEstimates:
        """`policy_params` provides the observation normalizer."""

    @abstractmethod
    def compute_loss(
        self, weights: Array, policy_params: PolicyParams, batch: Experience, targets: Array
    ) -> tuple[Array, UpdateMetrics]:
        """`targets` are normalized returns, `[rows, signals]`."""

    def init_params(self, rng: np.random.Generator) -> CriticParams:
        return CriticParams(self.layout.init_weights(rng), RunningStatistics.create((self._signal_count,)))

    def estimate_value_offset(self, params: CriticParams, rewards: Array, discounts: Array) -> Array:
        """Return what to add to each signal's values: before the first update, the constant with a mean TD error of 0.

        Values would otherwise need dozens of updates to absorb an offset in the rewards. `rewards` and `discounts`
        are `[rows, signals]`, and a discount is 0 at a termination.
        """
        if not self._settings.normalize_returns:
            return np.zeros(self._signal_count, np.float32)
        leakage = (1 - discounts).mean(axis=0)
        # Under a constant step penalty, as in Acrobot, values that start at 0 are optimistic and drive exploration.
        is_step_penalty = ((rewards == rewards.min(axis=0)) & (rewards < 0)).mean(axis=0) > 0.9
        is_applied = (params.returns.samples == 0) & (leakage > 0) & ~is_step_penalty
        return jnp.where(is_applied, rewards.mean(axis=0) / leakage, 0)

    def update_return_statistics(self, params: CriticParams, returns: Array) -> CriticParams:
        """PopArt (van Hasselt et al., 2016): update the statistics, and rescale the head so that no value changes."""
        if not self._settings.normalize_returns:
            return params
        old, new = params.returns, params.returns.update(returns)
        torso_weights, head_weights, head_bias = jnp.split(params.weights, (0, *self.layout.edges)[-2:])
        head_weights = (head_weights.reshape(-1, self._signal_count) * old.scale / new.scale).ravel()
        rescaled = jnp.concatenate([torso_weights, head_weights, new.normalize(old.denormalize(head_bias))])
        return CriticParams(jnp.where(old.samples > 0, rescaled, params.weights), new)


class StateValueCritic(Critic[Torso | None]):
    """V(s) from one agent's observations."""

    def _build_torso(self, rng: np.random.Generator) -> tuple[Torso | None, int]:
        torso = Torso(self._policy.spec, self._settings, rng)
        return torso, torso.width

    def estimate_values(self, params: CriticParams, policy_params: PolicyParams, batch: Experience) -> ValueEstimates:
        network, normalizer = self.layout.unpack(params.weights), policy_params.normalizer
        torso = network.torso or self._policy.layout.unpack(policy_params.weights).torso
        observations = normalize_observations(normalizer, batch.observations)
        _, values, memory = torso(observations, make_recurrent_input(batch, self._window_length), network.head)
        next_observations = normalize_observations(normalizer, batch.next_observations)
        _, next_values, _ = torso(next_observations, RecurrentInput(memory), network.head)
        assert values is not None and next_values is not None
        values, next_values = params.returns.denormalize(values), params.returns.denormalize(next_values)
        return ValueEstimates(values, next_values, values, batch.terminal, memory)

    def compute_loss(
        self, weights: Array, policy_params: PolicyParams, batch: Experience, targets: Array
    ) -> tuple[Array, UpdateMetrics]:
        torso, head = self.layout.unpack(weights)
        assert torso is not None
        observations = normalize_observations(policy_params.normalizer, batch.observations)
        _, values, _ = torso(observations, make_recurrent_input(batch, self._window_length), head)
        assert values is not None
        return _compute_value_loss(values, targets)


class SharedCritic(StateValueCritic):
    """A value head on the actor's torso."""

    def _build_torso(self, rng: np.random.Generator) -> tuple[None, int]:
        return None, self._policy.layout.example.torso.width

    def compute_head_loss(self, weights: Array, actor_features: Array, targets: Array) -> tuple[Array, UpdateMetrics]:
        return _compute_value_loss(dense(actor_features, *self.layout.unpack(weights).head), targets)


def _compute_value_loss(values: Array, targets: Array) -> tuple[Array, UpdateMetrics]:
    mean_squared_error = jnp.square(values - targets).mean()
    return mean_squared_error / 2, {"value_loss": mean_squared_error}
