"""One-step actor-critic: each network takes one gradient step after every environment step, from the TD error."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.algorithms.base import (
    Algorithm,
    OnPolicySettings,
    Scalar,
    UpdateMetrics,
    evaluate_schedule,
    pack_hyperparameters,
)
from greenroom.algorithms.batching import flatten_time_axis
from greenroom.algorithms.critic import CriticParams, StateValueCritic
from greenroom.algorithms.optimizer import Optimizer, OptimizerState
from greenroom.algorithms.reward_signals.collection import RewardSignalInputs, RewardSignals, RewardSignalStates
from greenroom.core.fields import Count, NonNegative, Positive
from greenroom.core.spec import Spec
from greenroom.core.transition import Experience
from greenroom.core.types import Array
from greenroom.networks.encoders import update_normalizer
from greenroom.networks.policy import Policy, PolicyParams
from greenroom.networks.torso import RecurrentInput


class ActorCriticSettings(OnPolicySettings):
    learning_rate: Positive = 3e-4
    """Initial learning rate of the actor."""
    critic_learning_rate: Positive = 3e-3
    """Initial learning rate of the critic."""
    target_refresh: Count = 5
    """Updates between copies of the critic to its target network, which provides the bootstrap value."""
    entropy: NonNegative = 0.001
    """Entropy coefficient in the policy loss (`ent_coef` in Stable-Baselines3, `beta` in ML-Agents)."""


class ActorCriticState(NamedTuple):
    policy: PolicyParams
    critic: CriticParams
    target_critic: CriticParams
    actor_optimizer_state: OptimizerState
    critic_optimizer_state: OptimizerState
    updates_since_target_refresh: Array
    reward_signals: RewardSignalStates


class Hyperparameters(NamedTuple):
    actor_learning_rate: Scalar
    critic_learning_rate: Scalar
    entropy_coefficient: Scalar
    target_refresh_interval: Scalar


class ActorCriticInputs(NamedTuple):
    hyperparameters: Array
    """Packed `Hyperparameters`."""
    reward_signals: RewardSignalInputs


class ActorCritic(Algorithm[ActorCriticState, ActorCriticInputs]):
    settings_class = ActorCriticSettings
    is_online = True

    def __init__(self, spec: Spec, settings: ActorCriticSettings, agent_count: int) -> None:
        super().__init__(spec, settings, agent_count)
        self.settings = settings
        self.policy = Policy(spec, settings)
        self.reward_signals = RewardSignals(
            self.policy, settings, settings.learning_rate, max(agent_count, 32), 1, limit_cloning_steps=True
        )
        self.critic = StateValueCritic(self.policy, settings, self.reward_signals.count)
        self._optimizer = Optimizer(spec, settings.gradient_limit)
        self._jitted_update = jax.jit(self._update)

    def init_state(self, rng: np.random.Generator) -> ActorCriticState:
        policy, critic = self.policy.init_params(rng), self.critic.init_params(rng)
        return ActorCriticState(
            policy,
            critic,
            target_critic=critic,
            actor_optimizer_state=self._optimizer.init_state(policy.weights),
            critic_optimizer_state=self._optimizer.init_state(critic.weights),
            updates_since_target_refresh=np.zeros((), np.int32),
            reward_signals=self.reward_signals.init_states(rng),
        )

    def make_update_inputs(self, progress: float, rng: np.random.Generator) -> ActorCriticInputs:
        settings, decay = self.settings, evaluate_schedule(self.settings.schedule, progress)
        hyperparameters = Hyperparameters(
            actor_learning_rate=settings.learning_rate * decay,
            critic_learning_rate=settings.critic_learning_rate * decay,
            entropy_coefficient=settings.entropy,
            target_refresh_interval=settings.target_refresh,
        )
        signal_inputs = self.reward_signals.make_update_inputs(progress, rng)
        return ActorCriticInputs(pack_hyperparameters(hyperparameters), signal_inputs)

    def update(
        self, state: ActorCriticState, experience: Experience, inputs: ActorCriticInputs
    ) -> tuple[ActorCriticState, UpdateMetrics]:
        state, metrics = self._jitted_update(state, experience, inputs)
        return state, metrics

    def _update(
        self, state: ActorCriticState, experience: Experience, inputs: ActorCriticInputs
    ) -> tuple[ActorCriticState, UpdateMetrics]:
        hyperparameters, signals = Hyperparameters(*inputs.hyperparameters), self.reward_signals
        batch, minibatch_indices = flatten_time_axis(experience), np.arange(self.agent_count)[None]
        next_values = self.critic.estimate_values(state.target_critic, state.policy, batch).next_values
        rewards, reward_metrics = signals.compute_rewards(state.reward_signals, batch, inputs.reward_signals)
        next_values = jnp.where(signals.get_terminated(batch.terminal), 0, next_values)
        returns = rewards + inputs.reward_signals.discounts * next_values
        critic_params = self.critic.update_return_statistics(state.critic, returns)
        values = self.critic.estimate_values(critic_params, state.policy, batch).values
        signal_weights, statistics = critic_params.get_signal_weights(), critic_params.returns
        total_std = (signal_weights * jnp.where(statistics.std > 0, statistics.scale, 0)).sum()
        td_errors = (signal_weights * (returns - values)).sum(axis=1) / jnp.where(total_std > 0, total_std, 1)

        def compute_critic_loss(weights: Array, minibatch: tuple[Experience, Array]) -> tuple[Array, UpdateMetrics]:
            half_squared_error, metrics = self.critic.compute_loss(weights, state.policy, *minibatch)
            return 2 * half_squared_error, metrics

        def compute_actor_loss(weights: Array, minibatch: tuple[Experience, Array]) -> tuple[Array, UpdateMetrics]:
            rows, td_errors = minibatch
            distribution = self.policy.get_distribution(
                state.policy._replace(weights=weights), rows.observations, rows.masks, RecurrentInput(rows.memory)
            ).distribution
            loss = -(distribution.log_probabilities(rows.action).sum(axis=1) * td_errors).mean()
            entropy = distribution.entropy(self.settings.action_reach).mean()
            return loss - hyperparameters.entropy_coefficient * entropy, {"policy_loss": loss, "entropy": entropy}

        critic = self._optimizer.run_gradient_steps(
            compute_critic_loss,
            critic_params.weights,
            state.critic_optimizer_state,
            hyperparameters.critic_learning_rate,
            (batch, critic_params.returns.normalize(returns)),
            minibatch_indices,
        )
        actor = self._optimizer.run_gradient_steps(
            compute_actor_loss,
            state.policy.weights,
            state.actor_optimizer_state,
            hyperparameters.actor_learning_rate,
            (batch, td_errors),
            minibatch_indices,
        )
        critic_params = critic_params._replace(weights=critic.weights)
        is_refresh_due = state.updates_since_target_refresh + 1 >= hyperparameters.target_refresh_interval
        state = ActorCriticState(
            PolicyParams(actor.weights, update_normalizer(state.policy.normalizer, batch.observations)),
            critic_params,
            jax.tree.map(lambda new, old: jnp.where(is_refresh_due, new, old), critic_params, state.target_critic),
            actor.optimizer_state,
            critic.optimizer_state,
            jnp.where(is_refresh_due, 0, state.updates_since_target_refresh + 1),
            state.reward_signals,
        )
        metrics = actor.metrics | critic.metrics | reward_metrics | signals.summarize_values(values)
        metrics["learning_rate"] = jnp.asarray(hyperparameters.actor_learning_rate)
        if signals.is_used:
            policy, signal_states, signal_metrics = signals.update(
                state.policy, state.reward_signals, batch, minibatch_indices, inputs.reward_signals
            )
            state = state._replace(policy=policy, reward_signals=signal_states)
            metrics |= signal_metrics
        return state, metrics
