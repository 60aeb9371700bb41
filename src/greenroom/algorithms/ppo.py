"""Proximal policy optimization with the clipped objective (PPO; Schulman et al., 2017)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.algorithms.base import Algorithm, Scalar, UpdateMetrics, evaluate_schedule, pack_hyperparameters
from greenroom.algorithms.batching import (
    count_steps_in_segment,
    draw_aligned_windows,
    flatten_time_axis,
    gather_rows,
    make_recurrent_input,
    make_window_indices,
    map_arrays,
    round_down_to_windows,
)
from greenroom.algorithms.critic import Critic, CriticParams, SharedCritic, StateValueCritic, ValueEstimates
from greenroom.algorithms.gae import compute_gae
from greenroom.algorithms.optimizer import UNLIMITED, Optimizer, OptimizerResult
from greenroom.algorithms.ppo_settings import PPOSettings
from greenroom.algorithms.ppo_update import Batch, Hyperparameters, PPOInputs, PPOState, PPOUpdate
from greenroom.algorithms.reward_signals.collection import RewardSignals
from greenroom.core.spec import Spec
from greenroom.core.transition import Experience
from greenroom.core.types import Array
from greenroom.networks.encoders import Normalizer, update_normalizer
from greenroom.networks.normalization import RunningStatistics
from greenroom.networks.policy import Policy, PolicyParams
from greenroom.utils.xla import is_on_cpu, jit_with_tuning

MICROBATCH_SIZE = 256
MIN_COST_TO_REUSE_VALUES = 3 * 10**7
"""Rows times weights, above which skipping a forward pass of the critic is worth a longer compilation."""


class PPO(Algorithm[PPOState, PPOInputs]):
    settings_class = PPOSettings

    def __init__(self, spec: Spec, settings: PPOSettings, agent_count: int) -> None:
        super().__init__(spec, settings, agent_count)
        self.settings = settings = settings.resolve(agent_count)
        self.is_entropy_averaged = settings.per_action
        self._window_length = min(settings.sequence, self.rollout_length) if settings.memory else 1
        self._windows = make_window_indices(self.rollout_length, agent_count, self._window_length).astype(np.int32)
        self._has_aligned_windows = settings.align_sequences and self._window_length > 1
        self._minibatch_size = round_down_to_windows(settings.minibatch, self._window_length)
        self.policy = Policy(spec, settings)
        self.reward_signals = RewardSignals(
            self.policy, settings, settings.learning_rate, self._minibatch_size, settings.epochs
        )
        self.critic = self._get_critic_class()(self.policy, settings, self.reward_signals.count, self._window_length)
        # XLA spreads a larger matrix product over its threads, which is slower while actor and critic use a core each.
        is_narrow = max(settings.hidden, default=0) <= 64 and is_on_cpu()
        max_microbatch_size = MICROBATCH_SIZE if is_narrow else UNLIMITED
        self._optimizer = Optimizer(spec, settings.gradient_limit, self._window_length, max_microbatch_size)
        self.jitted_compute_advantages = jit_with_tuning(self._compute_advantages)
        self.jitted_train_actor = jit_with_tuning(self._train_actor)
        self.jitted_train_critic = jit_with_tuning(self._train_critic)
        self.jitted_train_jointly = jit_with_tuning(self._train_jointly)

    def _get_critic_class(self) -> type[Critic[Any]]:
        return SharedCritic if self.settings.shared_critic else StateValueCritic

    def init_state(self, rng: np.random.Generator) -> PPOState:
        policy, critic = self.policy.init_params(rng), self.critic.init_params(rng)
        optimizer_states = self._optimizer.init_state(policy.weights), self._optimizer.init_state(critic.weights)
        return PPOState(policy, critic, *optimizer_states, self.reward_signals.init_states(rng))

    def make_update_inputs(self, progress: float, rng: np.random.Generator) -> PPOInputs:
        settings, window_count = self.settings, len(self._windows)
        used_count = window_count - window_count % (self._minibatch_size // self._window_length)
        permutations = np.array([rng.permutation(window_count)[:used_count] for _ in range(settings.epochs)])
        hyperparameters = Hyperparameters(
            learning_rate=evaluate_schedule(settings.schedule, progress, settings.learning_rate),
            clip_range=evaluate_schedule(settings.clip_schedule, progress, settings.clip, settings.final_clip),
            entropy_coefficient=evaluate_schedule(
                settings.entropy_schedule, progress, settings.entropy, settings.final_entropy
            ),
            gae_lambda=settings.gae_lambda,
        )
        return PPOInputs(
            self._windows.take(permutations, axis=0).reshape(-1, self._minibatch_size),
            pack_hyperparameters(hyperparameters),
            self.reward_signals.make_update_inputs(progress, rng),
            rng.integers(2**32, size=1, dtype=np.uint32) if self._has_aligned_windows else None,
        )

    def align_windows(self, experience: Experience, inputs: PPOInputs) -> PPOInputs:
        if inputs.window_seed is None:
            return inputs
        rng, epochs = np.random.default_rng(np.asarray(inputs.window_seed)), self.settings.epochs
        window_count = inputs.minibatch_indices.size // (epochs * self._window_length)
        indices = draw_aligned_windows(
            np.asarray(experience.is_segment_end), self._window_length, epochs, window_count, rng
        )
        return inputs._replace(minibatch_indices=indices.reshape(inputs.minibatch_indices.shape))

    def split_critic_inputs(self, inputs: PPOInputs) -> list[PPOInputs]:
        """Return the inputs of each call that trains the critic: one for each epoch, if advantages are recomputed."""
        call_count = self.settings.epochs if self.settings.recompute_advantages else 1
        indices = inputs.minibatch_indices.reshape(call_count, -1, self._minibatch_size)
        return [inputs._replace(minibatch_indices=call_indices) for call_indices in indices]

    def get_trajectory_lengths(self) -> tuple[int, int] | None:
        return (
            (self._window_length, self.settings.horizon or self.rollout_length) if self._has_aligned_windows else None
        )

    def update(self, state: PPOState, experience: Experience, inputs: PPOInputs) -> tuple[PPOState, UpdateMetrics]:
        """Training runs the same steps through `create_split_update`, in two threads, unless the critic is shared."""
        update = PPOUpdate(self, state, experience, inputs)
        if self.settings.shared_critic:
            update.update_jointly()
        else:
            update.update_actor()
            update.update_critic()
        return update.finish()

    def create_split_update(self, state: PPOState, experience: Experience, inputs: PPOInputs) -> PPOUpdate | None:
        return None if self.settings.shared_critic else PPOUpdate(self, state, experience, inputs)

    def _compute_advantages(
        self, state: PPOState, experience: Experience, inputs: PPOInputs
    ) -> tuple[Array, Array, Array | None, CriticParams, Normalizer, UpdateMetrics]:
        """Return the last three fields of `Batch`, the updated running statistics, and metrics."""
        estimates, rewards, metrics = self._evaluate_rollout(state, experience, inputs)
        step_indices: Array = np.arange(self.rollout_length)[:, None]
        if self.settings.horizon and self.settings.align_sequences:
            step_indices = count_steps_in_segment(experience.is_segment_end)
        is_at_horizon = (step_indices + 1) % (self.settings.horizon or self.rollout_length) == 0
        terminated = self.reward_signals.get_terminated(estimates.terminated)
        discounts = jnp.where(terminated, 0, inputs.reward_signals.discounts)
        offset = self.critic.estimate_value_offset(state.critic, *flatten_time_axis((rewards, discounts)))
        gae = compute_gae(
            rewards,
            estimates.values + offset,
            estimates.next_values + offset,
            terminated,
            (experience.is_segment_end | is_at_horizon)[..., None],
            inputs.reward_signals.discounts,
            Hyperparameters(*inputs.hyperparameters).gae_lambda,
        )
        returns = flatten_time_axis(gae + estimates.values + offset)
        advantages = flatten_time_axis(gae + (estimates.values - estimates.baselines))
        critic = self.critic.update_return_statistics(state.critic, returns)
        advantages = (advantages * critic.get_signal_weights()).sum(axis=1)
        # One array, because each reduction is a kernel. It spans the rollout, since a minibatch may hold a single step.
        columns = jnp.stack([advantages, gae[..., 0].ravel(), returns[:, 0]], axis=1)
        statistics = RunningStatistics.create((3,)).update(columns)
        advantages, (_, error_std, return_std) = statistics.normalize(columns)[:, 0], statistics.std
        metrics |= self._summarize_estimates(estimates)
        metrics["explained_variance"] = 1 - jnp.where(return_std > 0, error_std / return_std, 0) ** 2
        normalizer = update_normalizer(state.policy.normalizer, flatten_time_axis(experience.observations))
        return (
            advantages,
            critic.returns.normalize(returns),
            flatten_time_axis(estimates.memory),
            critic,
            normalizer,
            metrics,
        )

    def _evaluate_rollout(
        self, state: PPOState, experience: Experience, inputs: PPOInputs
    ) -> tuple[ValueEstimates, Array, UpdateMetrics]:
        """Return value estimates and rewards with shape `[time, agent, signals]`, and the rewards' metrics.

        The estimates' `memory` is the critic's recurrent state before each step, or the actor's at a segment's start.
        """
        rows, indices = flatten_time_axis(experience), self._windows.ravel()

        def evaluate_microbatch(
            memory: Array | None, indices: Array
        ) -> tuple[Array | None, tuple[tuple[ValueEstimates, Array], UpdateMetrics]]:
            batch = gather_rows(rows._replace(memory=memory), indices)
            rewards, metrics = self.reward_signals.compute_rewards(state.reward_signals, batch, inputs.reward_signals)
            estimates = self.critic.estimate_values(state.critic, state.policy, batch)
            if self._has_aligned_windows:
                next_indices = jnp.where(batch.is_segment_end, len(rows.terminal), indices + self.agent_count)
                memory = jnp.asarray(memory).at[next_indices].set(estimates.memory, mode="drop")
            return memory, ((estimates._replace(memory=None), rewards), metrics)

        # In microbatches, so that a whole rollout of images is never converted to floats.
        # A window that continues from another's recurrent state must be in a later microbatch.
        limit = self.agent_count * self._window_length if self._has_aligned_windows else UNLIMITED
        microbatches: Array = indices.reshape(
            -1, self._optimizer.get_microbatch_size(len(indices), min(limit, MICROBATCH_SIZE))
        )
        memory, microbatch_results = jax.lax.scan(evaluate_microbatch, rows.memory, microbatches)
        outputs, metrics = microbatch_results
        outputs = flatten_time_axis(outputs)
        if self._window_length > 1:
            outputs = gather_rows(outputs, np.argsort(indices))
        outputs = outputs[0]._replace(memory=memory), outputs[1]
        shape = experience.is_segment_end.shape
        estimates, rewards = map_arrays(lambda array: array.reshape(*shape, *array.shape[1:]), outputs)
        is_costly = len(indices) * self.policy.layout.size > MIN_COST_TO_REUSE_VALUES
        if is_costly and not (self.uses_groups or self.policy.recurrent_state_size):
            # XLA then removes the forward pass whose result is replaced.
            estimates = estimates._replace(next_values=self._compute_next_values(state, rows, estimates.values))
        return estimates, rewards, map_arrays(jnp.mean, metrics)

    def _compute_next_values(self, state: PPOState, rows: Experience, values: Array) -> Array:
        """Reuse the next step's value, and evaluate the critic only where a segment or the rollout ends."""
        row_count = len(rows.is_segment_end)
        size = self._optimizer.get_microbatch_size(MICROBATCH_SIZE, MICROBATCH_SIZE // 4)
        is_missing = rows.is_segment_end | (np.arange(row_count) >= row_count - self.agent_count)
        (missing_indices,) = jnp.nonzero(is_missing, size=row_count + size, fill_value=row_count - 1)

        def fill_microbatch(microbatch_index: jax.Array, next_values: jax.Array) -> jax.Array:
            indices = jax.lax.dynamic_slice_in_dim(missing_indices, microbatch_index * size, size)
            estimates = self.critic.estimate_values(state.critic, state.policy, gather_rows(rows, indices))
            return next_values.at[indices].set(estimates.next_values)

        next_values: jax.Array = flatten_time_axis(jnp.roll(values, -1, axis=0))
        next_values = jax.lax.fori_loop(0, -(-is_missing.sum() // size), fill_microbatch, next_values)
        return next_values.reshape(values.shape)

    def _summarize_estimates(self, estimates: ValueEstimates) -> UpdateMetrics:
        return self.reward_signals.summarize_values(estimates.values)

    def _compute_actor_loss(
        self, policy_params: PolicyParams, batch: Batch, inputs: PPOInputs
    ) -> tuple[Array, UpdateMetrics, Array]:
        """Return the clipped surrogate loss with its entropy bonus, the metrics, and the torso's features."""
        hyperparameters, experience = Hyperparameters(*inputs.hyperparameters), batch.experience
        clip_range, per_action = hyperparameters.clip_range, self.settings.per_action
        recurrent_input = make_recurrent_input(experience, self._window_length)
        distribution, _, features = self.policy.get_distribution(
            policy_params, experience.observations, experience.masks, recurrent_input
        )
        log_ratio = distribution.log_probabilities(experience.action) - experience.log_probabilities
        log_ratio = log_ratio if per_action else log_ratio.sum(axis=1, keepdims=True)
        ratio, advantages = jnp.exp(log_ratio), batch.advantages[:, None]
        surrogate = jnp.minimum(ratio * advantages, ratio.clip(1 - clip_range, 1 + clip_range) * advantages).mean()
        entropy = distribution.entropy(self.settings.action_reach, per_action).mean()
        metrics: UpdateMetrics = {
            "policy_loss": -surrogate,
            "entropy": entropy,
            "kl": (ratio - 1 - log_ratio).mean(),
            "clipped": (abs(ratio - 1) > clip_range).mean(),
        }
        return -surrogate - hyperparameters.entropy_coefficient * entropy, metrics, features

    def _train_actor(self, state: PPOState, batch: Batch, inputs: PPOInputs) -> OptimizerResult:
        def compute_loss(weights: Array, minibatch: Batch) -> tuple[Array, UpdateMetrics]:
            return self._compute_actor_loss(state.policy._replace(weights=weights), minibatch, inputs)[:2]

        return self._optimizer.run_gradient_steps(
            compute_loss, state.policy.weights, state.actor_optimizer_state, *_get_step_arguments(batch, inputs)
        )

    def _train_critic(self, state: PPOState, batch: Batch, inputs: PPOInputs) -> OptimizerResult:
        def compute_loss(weights: Array, minibatch: Batch) -> tuple[Array, UpdateMetrics]:
            experience = minibatch.experience._replace(memory=minibatch.critic_memory)
            return self.critic.compute_loss(weights, state.policy, experience, minibatch.value_targets)

        return self._optimizer.run_gradient_steps(
            compute_loss, state.critic.weights, state.critic_optimizer_state, *_get_step_arguments(batch, inputs)
        )

    def _train_jointly(self, state: PPOState, batch: Batch, inputs: PPOInputs) -> list[OptimizerResult]:
        def compute_loss(weights: tuple[Array, ...], minibatch: Batch) -> tuple[Array, UpdateMetrics]:
            assert isinstance(self.critic, SharedCritic)
            actor_weights, critic_weights = weights
            policy_params = state.policy._replace(weights=actor_weights)
            actor_loss, actor_metrics, features = self._compute_actor_loss(policy_params, minibatch, inputs)
            critic_loss, metrics = self.critic.compute_head_loss(critic_weights, features, minibatch.value_targets)
            return actor_loss + critic_loss, actor_metrics | metrics

        return self._optimizer.run_joint_gradient_steps(
            compute_loss,
            (state.policy.weights, state.critic.weights),
            (state.actor_optimizer_state, state.critic_optimizer_state),
            *_get_step_arguments(batch, inputs),
        )

    def prepare_compilation(
        self, state: PPOState, blank_experience: Experience, inputs: PPOInputs
    ) -> list[Callable[[], object]]:
        if not self.policy.has_only_vector_inputs or self.settings.recompute_advantages:
            # With images, running an update on blank experience would take longer than compiling it. With recomputed
            # advantages, it would compile one function after the other.
            lowered = self.jitted_compute_advantages.lower(state, blank_experience, inputs)
            outputs = jax.tree.map(lambda info: jax.ShapeDtypeStruct(info.shape, info.dtype), lowered.out_info[:3])
            batch = Batch(blank_experience, *outputs)
            if self.settings.shared_critic:
                return [lowered.compile, self.jitted_train_jointly.lower(state, batch, inputs).compile]
            actor = self.jitted_train_actor.lower(state, batch, inputs)
            critic = self.jitted_train_critic.lower(state, batch, self.split_critic_inputs(inputs)[0])
            return [lowered.compile, actor.compile, critic.compile]
        if (update := self.create_split_update(state, blank_experience, inputs)) is None:
            return super().prepare_compilation(state, blank_experience, inputs)
        return [update.update_actor, update.update_critic, lambda: update.update_reward_signals(state.policy)]


def _get_step_arguments(batch: Batch, inputs: PPOInputs) -> tuple[Scalar, Batch, Array]:
    """Return the optimizer's learning rate, flattened batch and minibatch indices."""
    # An aligned window may continue past the end of a column.
    is_segment_end = jnp.asarray(batch.experience.is_segment_end).at[-1].set(True)
    rows = batch._replace(experience=flatten_time_axis(batch.experience._replace(is_segment_end=is_segment_end)))
    return Hyperparameters(*inputs.hyperparameters).learning_rate, rows, inputs.minibatch_indices
