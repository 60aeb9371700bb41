"""The networks and losses of SAC, with exact expectations over discrete actions (Christodoulou, 2019)."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from greenroom.algorithms.base import UpdateMetrics
from greenroom.algorithms.batching import make_recurrent_input
from greenroom.algorithms.n_step import STEP_COUNT
from greenroom.algorithms.reward_signals.collection import RewardSignalInputs, RewardSignals, RewardSignalStates
from greenroom.algorithms.sac_settings import SACSettings
from greenroom.core.spec import Spec
from greenroom.core.transition import Experience
from greenroom.core.types import Array, Observations
from greenroom.networks.batch_norm import BatchNorm, UnitStatistics
from greenroom.networks.distributions import Distribution, one_hot, split_columns
from greenroom.networks.encoders import Normalizer, normalize_observations
from greenroom.networks.layers import MLP, Layer, ParameterLayout
from greenroom.networks.policy import ActorNetwork, Policy
from greenroom.networks.torso import RecurrentInput, Torso


class CriticInputs(NamedTuple):
    features: Array
    """The output of the critics' torso."""
    continuous_actions: Array
    probabilities: Array
    """Of the discrete choices, `[rows, choices]`. One-hot for an action that was taken."""


class TwinCritics(eqx.Module):
    """Two Q-functions on one torso. A Q-value is a term for the continuous actions plus a term for each branch."""

    torso: Torso
    heads: tuple[MLP, ...]

    def __init__(self, spec: Spec, settings: SACSettings, signal_count: int, rng: np.random.Generator) -> None:
        self.torso = Torso(spec, settings, rng, bool(settings.memory))
        widths = [self.torso.width + len(spec.continuous), *settings.hidden, signal_count * (1 + spec.choices)]
        self.heads = tuple(MLP(widths, 0.1, settings, rng) for _ in range(2))

    def __call__(self, features: Array, continuous_actions: Array, probabilities: Array) -> list[Array]:
        """Return each critic's Q-values `[rows, signals]`, in expectation over the discrete `probabilities`."""
        inputs = jnp.concatenate([features, continuous_actions], axis=1)
        term_weights = jnp.pad(probabilities, [(0, 0), (1, 0)], constant_values=1)
        return [
            (head(inputs).reshape(len(inputs), -1, term_weights.shape[1]) * term_weights[:, None]).sum(axis=2)
            for head in self.heads
        ]


class SACNetworks(NamedTuple):
    """What the losses read. `actor` and the critics are trainable vectors of `BatchNorm`."""

    actor: Array
    critics: Array
    target_critics: Array
    log_entropy_weights: Array
    actor_statistics: UnitStatistics
    critic_statistics: UnitStatistics


class Minibatch(NamedTuple):
    experience: Experience
    noise: Array
    """`[rows, 2, continuous]`: for the next action, and for the actor's."""


class LossInputs(NamedTuple):
    """Constant during one compiled call."""

    normalizer: Normalizer
    signal_states: RewardSignalStates
    signal_inputs: RewardSignalInputs
    reward_divisor: Array


class SACLosses:
    """Each loss returns its network's batch statistics among the metrics, so that microbatches average them."""

    def __init__(self, policy: Policy, settings: SACSettings, signals: RewardSignals, window_length: int) -> None:
        self._policy, self._settings, self._signals, self._window_length = policy, settings, signals, window_length
        self.critic_layout = ParameterLayout(lambda rng: TwinCritics(policy.spec, settings, signals.count, rng))
        is_normalized = settings.batch_norm and bool(settings.hidden)

        def select_actor_heads(actor: ActorNetwork) -> list[Layer]:
            # The outputs of an LSTM or a hypernetwork have no learned scale, so the head must provide it.
            return [actor.head] if is_normalized and not (actor.torso.lstm or actor.torso.hyper_layer) else []

        def select_critics(critics: TwinCritics) -> tuple[MLP, ...]:
            return critics.heads if is_normalized else ()

        self.actor_norm = BatchNorm(
            policy.layout, lambda actor: [actor.torso.hidden] if is_normalized else [], select_actor_heads
        )
        self.critic_norm = BatchNorm(
            self.critic_layout,
            lambda critics: [critic.hidden for critic in select_critics(critics)],
            lambda critics: [critic.head for critic in select_critics(critics)],
        )

    def compute_critic_loss(
        self, weights: Array, networks: SACNetworks, minibatch: Minibatch, inputs: LossInputs
    ) -> tuple[Array, UpdateMetrics]:
        """Return the squared error of the critics with the trainable vector `weights`, against soft Bellman targets."""
        batch, signals = minibatch.experience, self._signals
        observations, recurrent_input = self._prepare_observations(batch, inputs)
        next_observations = normalize_observations(inputs.normalizer, batch.next_observations)
        actor = self._policy.layout.unpack(self.actor_norm.fold(networks.actor, networks.actor_statistics))
        critics, get_statistics = self.critic_norm.unpack_for_training(weights)
        target_critics, _ = self.critic_norm.unpack_for_training(networks.target_critics)

        def advance_memory(torso: Torso) -> RecurrentInput:
            return RecurrentInput(None if batch.memory is None else torso(observations, recurrent_input).memory)

        next_distribution = actor(next_observations, batch.next_masks, advance_memory(actor.torso)).distribution
        next_actions, next_entropies = _sample_squashed_action(next_distribution, minibatch.noise[:, 0])
        next_features = target_critics.torso(next_observations, advance_memory(target_critics.torso)).features
        next_inputs = CriticInputs(next_features, next_actions, next_distribution.probabilities())
        features = critics.torso(observations, recurrent_input).features
        current_inputs = CriticInputs(
            features, batch.action.continuous, one_hot(self._policy.spec, batch.action.discrete)
        )
        if self.critic_norm.unit_count:
            # The buffer's actions and the policy's differ in distribution. As one batch, they share their statistics.
            current_inputs = next_inputs = CriticInputs(
                *map(jnp.concatenate, zip(current_inputs, next_inputs, strict=True))
            )

        row_count = len(batch.terminal)
        next_q_values = self._combine_twins(*target_critics(*next_inputs))[-row_count:]
        entropy_bonus = next_entropies @ self._get_entropy_coefficients(networks)
        next_values = jnp.where(signals.get_terminated(batch.terminal), 0, next_q_values + entropy_bonus[:, None])
        rewards, metrics = signals.compute_rewards(inputs.signal_states, batch, inputs.signal_inputs)
        discounts = inputs.signal_inputs.discounts
        if STEP_COUNT in batch.rewards:
            discounts = discounts ** batch.rewards[STEP_COUNT][:, None]
        targets = jax.lax.stop_gradient(rewards / inputs.reward_divisor + discounts * next_values)
        q1_loss, q2_loss = (jnp.square(values[:row_count] - targets).mean() for values in critics(*current_inputs))
        value_loss = (q1_loss + q2_loss) / 2
        metrics |= {"value_loss": value_loss, "q1_loss": q1_loss, "q2_loss": q2_loss}
        return value_loss, metrics | get_statistics()._asdict()

    def compute_actor_loss(
        self, weights: tuple[Array, Array], networks: SACNetworks, minibatch: Minibatch, inputs: LossInputs
    ) -> tuple[Array, UpdateMetrics]:
        """Return the sum of the losses of `weights`: the actor's trainable vector and the log entropy coefficients."""
        batch, spec, (actor_weights, log_entropy_weights) = minibatch.experience, self._policy.spec, weights
        observations, recurrent_input = self._prepare_observations(batch, inputs)
        actor, get_statistics = self.actor_norm.unpack_for_training(actor_weights)
        critics = self.critic_layout.unpack(self.critic_norm.fold(networks.critics, networks.critic_statistics))
        distribution = actor(observations, batch.masks, recurrent_input).distribution
        actions, entropies = _sample_squashed_action(distribution, minibatch.noise[:, 1])
        features = critics.torso(observations, recurrent_input).features
        q_values = self._combine_twins(*critics(features, actions, distribution.probabilities()))
        entropy_coefficients = self._get_entropy_coefficients(networks)
        policy_loss = -(q_values.mean() + (entropies @ entropy_coefficients).mean())
        target_entropies = compute_target_entropies(spec, self._settings, batch.masks)
        excess_entropies = jax.lax.stop_gradient(entropies - target_entropies).mean(axis=0)

        metrics = self._signals.summarize_values(q_values * inputs.reward_divisor)
        metrics |= {"policy_loss": policy_loss, "entropy": entropies.sum(axis=1).mean()}
        if spec.continuous:
            metrics["continuous_entropy_weight"] = entropy_coefficients[0]
        if spec.branches:
            metrics["discrete_entropy_weight"] = entropy_coefficients[1:].mean()
        return policy_loss + log_entropy_weights @ excess_entropies, metrics | get_statistics()._asdict()

    def _combine_twins(self, first: Array, second: Array) -> Array:
        reduction = self._settings.twin_reduction or ("min" if self._policy.spec.continuous else "mean")
        return jnp.minimum(first, second) if reduction == "min" else (first + second) / 2

    def _prepare_observations(self, batch: Experience, inputs: LossInputs) -> tuple[Observations, RecurrentInput]:
        observations = normalize_observations(inputs.normalizer, batch.observations)
        return observations, make_recurrent_input(batch, self._window_length)

    def _get_entropy_coefficients(self, networks: SACNetworks) -> jax.Array:
        return jnp.exp(networks.log_entropy_weights) * (self._settings.entropy > 0)


def compute_target_entropies(spec: Spec, settings: SACSettings, masks: Array) -> jax.Array:
    """Return `[rows, 1 + branches]`: the target of all continuous actions, then a fraction of each masked maximum."""
    allowed_counts = [mask.sum(axis=1) for mask in split_columns(masks, [branch.size for branch in spec.branches])]
    discrete_targets = [settings.discrete_entropy_ratio * jnp.log(jnp.maximum(count, 1)) for count in allowed_counts]
    continuous_target = jnp.full(len(masks), float(settings.entropy_per_action * len(spec.continuous)))
    return jnp.stack([continuous_target, *discrete_targets], axis=1)


def _sample_squashed_action(distribution: Distribution, noise: Array) -> tuple[jax.Array, jax.Array]:
    """Return a tanh-squashed continuous action and entropies `[rows, 1 + branches]`, the first estimated from it."""
    unsquashed = distribution.reparameterize(noise)
    log_jacobian = 2 * (math.log(2) - unsquashed - jax.nn.softplus(-2 * unsquashed))
    negative_log_prob = (noise**2 / 2 + distribution.log_std + math.log(2 * math.pi) / 2 + log_jacobian).sum(axis=1)
    return jnp.tanh(unsquashed), jnp.concatenate([negative_log_prob[:, None], distribution.branch_entropies()], axis=1)
