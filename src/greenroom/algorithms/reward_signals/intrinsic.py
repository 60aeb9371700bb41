"""Intrinsic rewards: curiosity (ICM; Pathak et al., 2017) and random network distillation (Burda et al., 2019)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.algorithms.base import UpdateMetrics
from greenroom.algorithms.reward_signals.base import RewardSignal, SignalInputs, SignalState
from greenroom.core.transition import Experience
from greenroom.core.types import Array
from greenroom.networks.distributions import encode_action, mask_logits, split_columns
from greenroom.networks.layers import MLP
from greenroom.networks.torso import Torso

DYNAMICS_MODEL_WIDTH = 256


class CuriosityNetwork(NamedTuple):
    encoder: Torso
    inverse_model: MLP
    forward_model: MLP


class Curiosity(RewardSignal[CuriosityNetwork]):
    """The encoder learns features that identify the action, so what the agent cannot affect earns little reward."""

    def build_network(self, rng: np.random.Generator) -> CuriosityNetwork:
        settings = self.network_settings
        encoder, action_width = Torso(self.spec, settings, rng), len(self.spec.continuous) + self.spec.choices
        return CuriosityNetwork(
            encoder,
            MLP([2 * encoder.width, DYNAMICS_MODEL_WIDTH, action_width], 0.1, settings, rng),
            MLP([encoder.width + action_width, DYNAMICS_MODEL_WIDTH, encoder.width], 0.1, settings, rng),
        )

    def compute_rewards(self, network: CuriosityNetwork, batch: Experience, strength: Array) -> jax.Array:
        forward_errors, _ = self._compute_errors(network, batch)
        return jnp.minimum(forward_errors, 1 / jnp.abs(strength))

    def compute_loss(
        self, network: CuriosityNetwork, batch: Experience, state: SignalState, inputs: SignalInputs, key: jax.Array
    ) -> tuple[Array, UpdateMetrics]:
        forward_loss, inverse_loss = (errors.mean() for errors in self._compute_errors(network, batch))
        metrics: UpdateMetrics = {"curiosity_forward_loss": forward_loss, "curiosity_inverse_loss": inverse_loss}
        return 2 * forward_loss + 8 * inverse_loss, metrics

    def _compute_errors(self, network: CuriosityNetwork, batch: Experience) -> tuple[jax.Array, jax.Array]:
        """Return the errors of the forward model and of the inverse model, each `[rows]`."""
        spec, action_widths = self.spec, [len(self.spec.continuous), self.spec.choices]
        features = network.encoder(batch.observations).features
        next_features = network.encoder(batch.next_observations).features
        actions = encode_action(spec, batch.action)
        predicted_features = network.forward_model(jnp.concatenate([features, actions], axis=1))
        continuous, one_hot = split_columns(actions, action_widths)
        predicted_actions = network.inverse_model(jnp.concatenate([features, next_features], axis=1))
        predicted_continuous, logits = split_columns(predicted_actions, action_widths)
        log_probabilities = [
            jax.nn.log_softmax(branch_logits).reshape(len(branch_logits), -1)
            for branch_logits in mask_logits(spec, logits, jnp.ones_like(batch.masks))
        ]
        cross_entropy = -(jnp.concatenate([one_hot[:, :0], *log_probabilities], axis=1) * one_hot).sum(axis=1)
        forward_errors = jnp.square(predicted_features - next_features).sum(axis=1) / 2
        return forward_errors, jnp.square(predicted_continuous - continuous).sum(axis=1) + cross_entropy


class RNDNetwork(NamedTuple):
    target: Torso
    """Random, and never trained."""
    predictor: Torso


class RND(RewardSignal[RNDNetwork]):
    def build_network(self, rng: np.random.Generator) -> RNDNetwork:
        return RNDNetwork(Torso(self.spec, self.network_settings, rng), Torso(self.spec, self.network_settings, rng))

    def compute_rewards(self, network: RNDNetwork, batch: Experience, strength: Array) -> jax.Array:
        targets = network.target(batch.next_observations).features
        predictions = network.predictor(batch.next_observations).features
        return jnp.square(jax.lax.stop_gradient(targets) - predictions).sum(axis=1)

    def compute_loss(
        self, network: RNDNetwork, batch: Experience, state: SignalState, inputs: SignalInputs, key: jax.Array
    ) -> tuple[Array, UpdateMetrics]:
        loss = self.compute_rewards(network, batch, inputs.strength).mean()
        return loss, {"rnd_loss": loss}
