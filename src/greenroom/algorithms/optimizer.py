"""Minibatch gradient descent with Adam, for every network that is trained."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from greenroom.algorithms.base import Scalar, UpdateMetrics
from greenroom.algorithms.batching import gather_rows, map_arrays
from greenroom.core.spec import Spec
from greenroom.core.types import Array
from greenroom.utils.xla import copy_in_one_kernel

MAX_MICROBATCH_VALUES = 650_000
"""Observation values in one microbatch: about 32 camera frames, whose activations still fit in a CPU's cache."""
UNLIMITED = 2**31

type OptimizerState = optax.ScaleByAdamState
type LossFunction[Weights, Batch] = Callable[[Weights, Batch], tuple[Array, UpdateMetrics]]
"""Maps weights and a batch to the mean loss and its metrics."""
type _Carry = tuple[tuple[Array, ...], tuple[OptimizerState, ...]]


class OptimizerResult(NamedTuple):
    weights: Array
    optimizer_state: OptimizerState
    metrics: UpdateMetrics


class Optimizer:
    """Gradient clipping and Adam on a weight vector. The learning rate is an argument of each step."""

    def __init__(
        self, spec: Spec, max_gradient_norm: float | None, window_length: int = 1, max_microbatch_size: int = UNLIMITED
    ) -> None:
        self._clip = optax.identity() if max_gradient_norm is None else optax.clip_by_global_norm(max_gradient_norm)
        self._adam = optax.scale_by_adam()
        self._window_length = window_length
        observation_size = sum(sensor.size for sensor in spec.sensors)
        self._microbatch_size = min(max(MAX_MICROBATCH_VALUES // observation_size, 16), max_microbatch_size)

    def init_state(self, weights: Array) -> OptimizerState:
        """Built with NumPy, because `optax` would compile a kernel for each shape before training starts."""
        return optax.ScaleByAdamState(np.zeros((), np.int32), np.zeros_like(weights), np.zeros_like(weights))

    def get_microbatch_size(self, row_count: int, preferred_limit: int = UNLIMITED) -> int:
        """Return how many rows to compute at once: whole windows, and a divisor of `row_count`."""
        sizes = range(min(self._microbatch_size, preferred_limit, row_count), row_count + 1)
        return next(size for size in sizes if row_count % size == 0 and size % self._window_length == 0)

    def compute_gradient[Weights, Batch](
        self, compute_loss: LossFunction[Weights, Batch], weights: Weights, batch: Batch, indices: Array
    ) -> tuple[Weights, UpdateMetrics]:
        """Return the gradient and the metrics on rows `indices` of `batch`, accumulated over microbatches."""

        def differentiate(indices: Array) -> tuple[Weights, UpdateMetrics]:
            gradient, metrics = jax.grad(compute_loss, has_aux=True)(weights, gather_rows(batch, indices))
            return gradient, metrics

        microbatches = indices.reshape(-1, self.get_microbatch_size(len(indices)))
        if len(microbatches) == 1:
            return differentiate(indices)
        zeros: tuple[Weights, UpdateMetrics] = jax.tree.map(
            jnp.zeros_like, jax.eval_shape(differentiate, microbatches[0])
        )
        total, _ = jax.lax.scan(
            lambda total, microbatch: (jax.tree.map(jnp.add, total, differentiate(microbatch)), None),
            zeros,
            microbatches,
        )
        return map_arrays(lambda array: array / len(microbatches), total)

    def apply_gradient(
        self, gradient: Array, weights: Array, optimizer_state: OptimizerState, learning_rate: Scalar
    ) -> tuple[Array, OptimizerState]:
        # Not `optax.chain`, whose nested state would become part of the checkpoint keys.
        gradient, _ = self._clip.update(gradient, optax.EmptyState())
        direction, optimizer_state = self._adam.update(gradient, optimizer_state)
        return weights - learning_rate * direction, optimizer_state

    def run_gradient_steps[Batch](
        self,
        compute_loss: LossFunction[Array, Batch],
        weights: Array,
        optimizer_state: OptimizerState,
        learning_rate: Scalar,
        batch: Batch,
        minibatch_indices: Array,
    ) -> OptimizerResult:
        """Take one step for each row of `minibatch_indices`, `[steps, minibatch]`. The metrics are their means."""
        (result,) = self.run_joint_gradient_steps(
            lambda weights, minibatch: compute_loss(weights[0], minibatch),
            (weights,),
            (optimizer_state,),
            learning_rate,
            batch,
            minibatch_indices,
        )
        return result

    def run_joint_gradient_steps[Batch](
        self,
        compute_loss: LossFunction[tuple[Array, ...], Batch],
        weights: tuple[Array, ...],
        optimizer_states: tuple[OptimizerState, ...],
        learning_rate: Scalar,
        batch: Batch,
        minibatch_indices: Array,
    ) -> list[OptimizerResult]:
        """`run_gradient_steps` for several networks with one loss. Each has its own clipping and Adam state."""
        metric_names: list[str] = []

        def take_step(carry: _Carry, indices: Array) -> tuple[_Carry, jax.Array]:
            gradients, metrics = self.compute_gradient(compute_loss, carry[0], batch, indices)
            metric_names[:] = metrics
            packed_metrics = jnp.stack(list(metrics.values()))  # One array needs only one kernel.
            updated = [self.apply_gradient(*network, learning_rate) for network in zip(gradients, *carry, strict=True)]
            new_weights, new_optimizer_states = zip(*updated, strict=True)
            return (new_weights, new_optimizer_states), packed_metrics

        carry: _Carry = weights, optimizer_states
        if len(minibatch_indices) == 1:
            carry, packed_metrics = take_step(carry, minibatch_indices[0])
        else:
            carry, step_metrics = jax.lax.scan(take_step, copy_in_one_kernel(carry, learning_rate), minibatch_indices)
            packed_metrics = step_metrics.mean(axis=0)
        metrics: UpdateMetrics = dict(zip(metric_names, packed_metrics, strict=True))
        return [OptimizerResult(*network, metrics) for network in zip(*carry, strict=True)]
