"""An algorithm defined outside the package: REINFORCE with a mean baseline, selected with `algo="reinforce"`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.algorithms.base import Algorithm, AlgorithmSettings
from greenroom.algorithms.batching import flatten_time_axis
from greenroom.algorithms.registry import register_algorithm
from greenroom.core.fields import Count, Fraction, Positive
from greenroom.core.spec import EXTRINSIC_REWARD
from greenroom.networks.policy import Policy, PolicyParams


class ReinforceSettings(AlgorithmSettings):
    rollout: Count = 16
    """Steps per agent in one update."""
    discount: Fraction = 0.9
    """Discount factor."""
    step_size: Positive = 0.5
    """Learning rate of plain gradient descent."""

    def get_rollout_length(self):
        return self.rollout


class ReinforceState(NamedTuple):
    policy: PolicyParams


class Reinforce(Algorithm):
    settings_class = ReinforceSettings

    def __init__(self, spec, settings, agent_count):
        super().__init__(spec, settings, agent_count)
        self.settings, self.policy = settings, Policy(spec, settings)
        self._compiled_update = jax.jit(self._update)

    def init_state(self, rng):
        return ReinforceState(self.policy.init_params(rng))

    def make_update_inputs(self, progress, rng):
        return np.float32(self.settings.step_size)

    def update(self, state, experience, inputs):
        return self._compiled_update(state, experience, inputs)

    def _update(self, state, experience, step_size):
        def accumulate_return(next_return, step):
            reward, is_segment_end = step
            discounted_return = reward + self.settings.discount * jnp.where(is_segment_end, 0, next_return)
            return discounted_return, discounted_return

        steps = experience.rewards[EXTRINSIC_REWARD], experience.is_segment_end
        _, returns = jax.lax.scan(accumulate_return, jnp.zeros(self.agent_count), steps, reverse=True)
        advantages, batch = (returns - returns.mean()).ravel(), flatten_time_axis(experience)

        def compute_loss(weights):
            params = state.policy._replace(weights=weights)
            distribution = self.policy.get_distribution(params, batch.observations, batch.masks).distribution
            return -(distribution.log_probabilities(batch.action).sum(axis=-1) * advantages).mean()

        loss, gradient = jax.value_and_grad(compute_loss)(state.policy.weights)
        weights = state.policy.weights - step_size * gradient
        return ReinforceState(state.policy._replace(weights=weights)), {"policy_loss": loss}


register_algorithm("reinforce", Reinforce)
