"""The behavioral cloning loss and its gradient steps, for the `clone` algorithm and the `cloning` setting."""

import jax
import jax.numpy as jnp

from greenroom.algorithms.base import Scalar, UpdateMetrics
from greenroom.algorithms.batching import make_recurrent_input, round_down_to_windows
from greenroom.algorithms.optimizer import Optimizer, OptimizerState
from greenroom.core.transition import Experience
from greenroom.core.types import Array
from greenroom.networks.policy import Policy, PolicyParams

WINDOW_LENGTH = 32
"""The unroll length for a recurrent policy."""


class CloningLoss:
    def __init__(self, policy: Policy, minibatch_size: int) -> None:
        self._policy, self._window_length = policy, WINDOW_LENGTH if policy.recurrent_state_size else 1
        self.minibatch_size = round_down_to_windows(minibatch_size, self._window_length)
        self.optimizer = Optimizer(policy.spec, None, self._window_length)

    def update_policy(
        self,
        params: PolicyParams,
        optimizer_state: OptimizerState,
        demonstrations: Experience,
        step_count: int,
        learning_rate: Scalar,
        key: jax.Array,
    ) -> tuple[PolicyParams, OptimizerState, UpdateMetrics]:
        """Take `step_count` gradient steps on random minibatches of `demonstrations`, `[rows, ...]`."""
        row_count, window_length = len(demonstrations.is_segment_end), self._window_length
        starts = jax.random.randint(key, (step_count, self.minibatch_size // window_length, 1), 0, row_count)
        if self._policy.recurrent_state_size:
            # Demonstrations store no recurrent state, so a window that starts early in an episode moves to its start.
            is_episode_start = jnp.roll(demonstrations.is_segment_end, 1)
            episode_starts = jax.lax.cummax(jnp.where(is_episode_start, jnp.arange(row_count), 0))[starts]
            starts = jnp.where(starts - episode_starts < window_length, episode_starts, starts)
        indices = ((starts + jnp.arange(window_length)) % row_count).reshape(step_count, self.minibatch_size)

        def compute_loss(weights: Array, minibatch: Experience) -> tuple[Array, UpdateMetrics]:
            loss = self.compute_row_losses(params._replace(weights=weights), minibatch).mean()
            return loss, {"cloning_loss": loss}

        weights, optimizer_state, metrics = self.optimizer.run_gradient_steps(
            compute_loss, params.weights, optimizer_state, learning_rate, demonstrations, indices
        )
        return params._replace(weights=weights), optimizer_state, metrics

    def compute_row_losses(self, params: PolicyParams, batch: Experience) -> jax.Array:
        """Return `[rows]`: the expected squared error of continuous actions plus the cross-entropy of discrete ones."""
        policy, continuous_count = self._policy, len(self._policy.spec.continuous)
        batch = batch._replace(memory=policy.init_recurrent_state(len(batch.is_segment_end)))
        recurrent_input = make_recurrent_input(batch, self._window_length)
        distribution = policy.get_distribution(params, batch.observations, batch.masks, recurrent_input).distribution
        squared_bias = jnp.square(policy.squash_action(distribution.mean) - batch.action.continuous)
        squared_error = (squared_bias + jnp.exp(2 * distribution.log_std)).sum(axis=1)
        return squared_error - distribution.log_probabilities(batch.action)[:, continuous_count:].sum(axis=1)
