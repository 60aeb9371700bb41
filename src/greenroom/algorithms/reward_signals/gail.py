"""Generative adversarial imitation learning (GAIL; Ho and Ermon, 2016): a discriminator's output as the reward."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.algorithms.base import UpdateMetrics
from greenroom.algorithms.batching import gather_rows
from greenroom.algorithms.reward_signals.base import RewardSignal, SignalInputs, SignalState, normalize_batch
from greenroom.algorithms.reward_signals.settings import GAILSettings
from greenroom.core.spec import Spec
from greenroom.core.transition import Experience
from greenroom.core.types import Array, Observations
from greenroom.demonstrations.dataset import load_demonstrations
from greenroom.networks.distributions import encode_action
from greenroom.networks.encoders import Normalizer, ObservationEncoder, update_normalizer
from greenroom.networks.layers import HiddenLayers, Layer, dense, init_linear_layer
from greenroom.networks.settings import NetworkSettings

GRADIENT_PENALTY_COEFFICIENT = 10
MAX_REWARD = 16
BOTTLENECK_WIDTH = 128
TARGET_KL = 0.5
"""The information constraint of the variational bottleneck (VAIL), in nats."""
MULTIPLIER_LEARNING_RATE = 5e-4


class Discriminator(NamedTuple):
    encoder: ObservationEncoder
    hidden: HiddenLayers
    bottleneck: tuple[Layer, Array] | None
    """The layer that gives its mean, and its log standard deviation."""
    head: Layer

    def __call__(
        self, observations: Observations, action_features: Array, key: jax.Array | None = None
    ) -> tuple[Array, Array]:
        """Return each row's logit of being a demonstration, and the bottleneck's mean KL divergence."""
        features: Array = self.hidden(jnp.concatenate([self.encoder(observations)[0], action_features], axis=1))
        kl: Array = jnp.zeros(())
        if self.bottleneck is not None:
            mean_layer, log_std = self.bottleneck
            features = dense(features, *mean_layer)
            kl = ((features**2 + jnp.exp(2 * log_std) - 1) / 2 - log_std).sum(axis=1).mean()
            if key is not None:
                features = features + jnp.exp(log_std) * jax.random.normal(key, features.shape)
        return dense(features, *self.head)[:, 0], kl


class GAIL(RewardSignal[Discriminator]):
    settings: GAILSettings
    demonstrations: Experience

    def __init__(self, spec: Spec, settings: GAILSettings, policy_settings: NetworkSettings) -> None:
        super().__init__(spec, settings, policy_settings)
        self.is_episodic = settings.pays_for_living
        self.demonstrations = jax.device_put(load_demonstrations(settings.recording, spec, settings.float_order))

    def build_network(self, rng: np.random.Generator) -> Discriminator:
        spec, settings = self.spec, self.network_settings
        encoder = ObservationEncoder(spec, settings, rng)
        action_width = len(spec.continuous) + spec.choices + 1 if self.settings.use_actions else 0
        hidden = HiddenLayers([encoder.width + action_width, *settings.hidden], settings, rng)
        if not self.settings.use_vail:
            return Discriminator(encoder, hidden, None, init_linear_layer(hidden.width, 1, 0.2, rng))
        bottleneck = init_linear_layer(hidden.width, BOTTLENECK_WIDTH, 0.1, rng), np.zeros(BOTTLENECK_WIDTH)
        return Discriminator(encoder, hidden, bottleneck, init_linear_layer(BOTTLENECK_WIDTH, 1, 0.2, rng))

    def init_state(self, rng: np.random.Generator) -> SignalState:
        state = super().init_state(rng)
        return state._replace(normalizer=jax.jit(update_normalizer)(state.normalizer, self.demonstrations.observations))

    def update_normalizer(self, normalizer: Normalizer, batch: Experience) -> Normalizer:
        """Keep the demonstrations' statistics, so that a transition's reward does not drift with the policy."""
        return normalizer

    def _get_discriminator_inputs(self, batch: Experience) -> tuple[Observations, Array]:
        action_features = jnp.concatenate([encode_action(self.spec, batch.action), batch.terminal[:, None]], axis=1)
        return batch.observations, action_features if self.settings.use_actions else action_features[:, :0]

    def compute_rewards(self, network: Discriminator, batch: Experience, strength: Array) -> jax.Array:
        logits, _ = network(*self._get_discriminator_inputs(batch))
        return jnp.minimum(jax.nn.softplus(logits), MAX_REWARD)

    def compute_loss(
        self, network: Discriminator, batch: Experience, state: SignalState, inputs: SignalInputs, key: jax.Array
    ) -> tuple[Array, UpdateMetrics]:
        assert inputs.demonstrations is not None
        sample_key, policy_key, expert_key, interpolation_key = jax.random.split(key, 4)
        row_count, demonstration_count = len(batch.is_segment_end), len(inputs.demonstrations.is_segment_end)
        expert_indices = jax.random.randint(sample_key, (row_count,), 0, demonstration_count)
        expert_batch = normalize_batch(state.normalizer, gather_rows(inputs.demonstrations, expert_indices))
        policy_inputs, expert_inputs = map(self._get_discriminator_inputs, (batch, expert_batch))
        policy_logits, policy_kl = network(*policy_inputs, policy_key)
        expert_logits, expert_kl = network(*expert_inputs, expert_key)
        cross_entropy = (jax.nn.softplus(policy_logits) + jax.nn.softplus(-expert_logits)).mean()

        fractions = jax.random.uniform(interpolation_key, (row_count,))
        interpolated = jax.tree.map(
            lambda start, end: start + fractions.reshape(-1, *[1] * (start.ndim - 1)) * (end - start),
            policy_inputs,
            expert_inputs,
        )
        gradients = jax.grad(lambda point: jax.nn.sigmoid(network(*point)[0]).sum())(interpolated)
        squared_norms = sum(jnp.square(array).sum(axis=range(1, array.ndim)) for array in jax.tree.leaves(gradients))
        gradient_penalty = GRADIENT_PENALTY_COEFFICIENT * jnp.square(jnp.sqrt(squared_norms + 1e-7) - 1).mean()

        kl = (policy_kl + expert_kl) / 2
        metrics: UpdateMetrics = {
            "gail_loss": cross_entropy,
            "gail_penalty": gradient_penalty,
            "gail_policy": jax.nn.sigmoid(policy_logits).mean(),
            "gail_expert": jax.nn.sigmoid(expert_logits).mean(),
        }
        if self.settings.use_vail:
            metrics |= {"gail_kl": kl, "gail_beta": state.multiplier}
        return cross_entropy + gradient_penalty + state.multiplier * kl, metrics

    def update(
        self, state: SignalState, batch: Experience, minibatch_indices: Array, inputs: SignalInputs, key: jax.Array
    ) -> tuple[SignalState, UpdateMetrics]:
        """Train the discriminator, then take a dual ascent step on the bottleneck's multiplier."""
        state, metrics = super().update(state, batch, minibatch_indices, inputs, key)
        step = len(minibatch_indices) * MULTIPLIER_LEARNING_RATE * (metrics.get("gail_kl", 0) - TARGET_KL)
        return state._replace(multiplier=jnp.maximum(state.multiplier + step, 0)), metrics
