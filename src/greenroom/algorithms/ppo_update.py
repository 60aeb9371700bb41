"""The state and inputs of PPO, and the order in which one update runs its compiled functions."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from greenroom.algorithms.base import Scalar, UpdateMetrics
from greenroom.algorithms.batching import flatten_time_axis
from greenroom.algorithms.critic import CriticParams
from greenroom.algorithms.optimizer import OptimizerResult, OptimizerState
from greenroom.algorithms.reward_signals.collection import RewardSignalInputs, RewardSignalStates
from greenroom.core.transition import Experience
from greenroom.core.types import Array
from greenroom.networks.policy import PolicyParams

if TYPE_CHECKING:
    from greenroom.algorithms.ppo import PPO


class PPOState(NamedTuple):
    policy: PolicyParams
    critic: CriticParams
    actor_optimizer_state: OptimizerState
    critic_optimizer_state: OptimizerState
    reward_signals: RewardSignalStates


class Hyperparameters(NamedTuple):
    learning_rate: Scalar
    clip_range: Scalar
    entropy_coefficient: Scalar
    gae_lambda: Scalar


class PPOInputs(NamedTuple):
    minibatch_indices: Array
    """Row indices in the flattened rollout, `[gradient steps, minibatch]`."""
    hyperparameters: Array
    """Packed `Hyperparameters`."""
    reward_signals: RewardSignalInputs
    window_seed: Array | None
    """Set if the windows depend on where episodes start. They then replace `minibatch_indices`."""


class Batch(NamedTuple):
    experience: Experience
    advantages: Array
    """`[rows]`, normalized."""
    value_targets: Array
    """`[rows, signals]`: the returns, normalized by the critic's statistics."""
    critic_memory: Array | None
    """`[rows, size]`: the critic's recurrent state before each row."""


class PPOUpdate:
    """One update in progress. It implements `SplitUpdate`: the actor and the critic share nothing while they train."""

    def __init__(self, ppo: "PPO", state: PPOState, experience: Experience, inputs: PPOInputs) -> None:
        if not ppo.policy.has_only_vector_inputs:
            experience = jax.device_put(experience)  # Transfer once, not for each function that reads it.
        inputs = ppo.align_windows(experience, inputs)
        advantages, targets, critic_memory, critic, self._normalizer, self._metrics = ppo.jitted_compute_advantages(
            state, experience, inputs
        )
        self._ppo, self._inputs, self._batch = ppo, inputs, Batch(experience, advantages, targets, critic_memory)
        # Training keeps the old normalizer, as in the rollout, so an unchanged policy has a probability ratio of 1.
        # The first rollout had no statistics, so its observations would be trained on at the wrong scale.
        is_first = any(
            statistics is not None and not np.asarray(statistics.samples) for statistics in state.policy.normalizer
        )
        policy = state.policy._replace(normalizer=self._normalizer) if is_first else state.policy
        self._state = state._replace(policy=policy, critic=critic)
        self.is_policy_final = not ppo.reward_signals.is_used  # Cloning changes the policy again in `finish`.
        self._critic_inputs, self._critic_metrics = ppo.split_critic_inputs(inputs), list[UpdateMetrics]()
        if ppo.settings.recompute_advantages:
            self._train_critic(self._critic_inputs.pop(0))
            advantages, *_ = ppo.jitted_compute_advantages(self._state, experience, inputs)
            self._batch = self._batch._replace(advantages=advantages)

    def update_actor(self) -> PolicyParams:
        self._actor: OptimizerResult = self._ppo.jitted_train_actor(self._state, self._batch, self._inputs)
        return PolicyParams(jax.block_until_ready(self._actor.weights), self._normalizer)

    def update_critic(self) -> None:
        for inputs in self._critic_inputs:
            self._train_critic(inputs)

    def _train_critic(self, inputs: PPOInputs) -> None:
        self._store_critic(self._ppo.jitted_train_critic(self._state, self._batch, inputs))

    def _store_critic(self, result: OptimizerResult) -> None:
        critic = self._state.critic._replace(weights=result.weights)
        self._state = self._state._replace(critic=critic, critic_optimizer_state=result.optimizer_state)
        self._critic_metrics.append(result.metrics)

    def update_jointly(self) -> None:
        self._actor, critic = self._ppo.jitted_train_jointly(self._state, self._batch, self._inputs)
        self._store_critic(critic)

    def update_reward_signals(self, policy: PolicyParams) -> tuple[PolicyParams, RewardSignalStates, UpdateMetrics]:
        signals, states, inputs = self._ppo.reward_signals, self._state.reward_signals, self._inputs
        if not signals.is_used:
            return policy, states, {}
        rows = flatten_time_axis(self._batch.experience)
        return signals.update(policy, states, rows, inputs.minibatch_indices, inputs.reward_signals)

    def finish(self) -> tuple[PPOState, UpdateMetrics]:
        actor, inputs = self._actor, self._inputs
        policy, signal_states, signal_metrics = self.update_reward_signals(
            PolicyParams(actor.weights, self._normalizer)
        )
        critic_metrics = self._critic_metrics[-1]
        if len(self._critic_metrics) > 1:
            critic_metrics = jax.tree.map(lambda *values: np.mean(values), *self._critic_metrics)
        metrics = self._metrics | actor.metrics | critic_metrics | signal_metrics
        hyperparameters = Hyperparameters(*inputs.hyperparameters)
        metrics["learning_rate"] = np.asarray(hyperparameters.learning_rate)
        metrics["clip"] = np.asarray(hyperparameters.clip_range)
        metrics["entropy_weight"] = np.asarray(hyperparameters.entropy_coefficient)
        state = self._state._replace(policy=policy, actor_optimizer_state=actor.optimizer_state)
        return state._replace(reward_signals=signal_states), metrics
