"""The policy (actor): from raw observations to an action distribution."""

import math
from typing import NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.spec import Action, Spec
from greenroom.core.types import Array, Observations
from greenroom.networks.distributions import Distribution, mask_logits, split_columns
from greenroom.networks.encoders import Normalizer, init_normalizer, normalize_observations
from greenroom.networks.layers import Layer, ParameterLayout, init_output_layer
from greenroom.networks.lstm import NO_RECURRENT_INPUT, RecurrentInput
from greenroom.networks.settings import NetworkSettings
from greenroom.networks.torso import Torso

LOG_STD_RANGE = -20, 2


class PolicyParams(NamedTuple):
    """The learned state of a policy. The field names are checkpoint keys."""

    weights: Array
    """A flat vector, which `Policy.layout` unpacks."""
    normalizer: Normalizer


class PolicyOutput(NamedTuple):
    distribution: Distribution
    memory: jax.Array | None
    """The recurrent state after each row, if there is an LSTM."""
    features: jax.Array
    """The input of the output layer, `[rows, width]`."""


class ActionSampler(Protocol):
    def __call__(
        self, observations: Observations, masks: Array, noise: Array, memory: Array | None = None
    ) -> tuple[Action, jax.Array, jax.Array | None]:
        """Return an action in normalized units, the log-probability of each component, and the next recurrent state."""


class ActorNetwork(eqx.Module):
    torso: Torso
    head: Layer
    """Outputs the means, the logits and, for a squashed policy, the log standard deviations."""
    log_std: Array
    """State-independent log standard deviations. Empty if `head` outputs them."""
    spec: Spec = eqx.field(static=True)
    action_reach: float = eqx.field(static=True)

    def __call__(self, observations: Observations, masks: Array, recurrent_input: RecurrentInput) -> PolicyOutput:
        """Run on normalized observations."""
        features, outputs, memory = self.torso(observations, recurrent_input, self.head)
        assert outputs is not None
        continuous_count = len(self.spec.continuous)
        head_std_count = continuous_count - len(self.log_std)
        mean, logits, head_log_std = split_columns(outputs, [continuous_count, self.spec.choices, head_std_count])
        log_std = jnp.clip(head_log_std, *LOG_STD_RANGE) if head_std_count else self.log_std
        distribution = Distribution(
            mean if self.action_reach == 1 else mean / self.action_reach,
            log_std - math.log(self.action_reach),
            mask_logits(self.spec, logits, masks),
        )
        return PolicyOutput(distribution, memory, features)


class Policy:
    """The architecture of a policy. It holds no weights: its methods are pure functions of `PolicyParams`."""

    def __init__(self, spec: Spec, settings: NetworkSettings, is_squashed: bool = False) -> None:
        """If `is_squashed`, as in SAC, samples pass through tanh and the standard deviation is state-dependent."""
        continuous_count = len(spec.continuous)

        def build_network(rng: np.random.Generator) -> ActorNetwork:
            torso = Torso(spec, settings, rng)
            output_size = continuous_count * (1 + is_squashed) + spec.choices
            # A small gain makes the initial policy nearly uniform.
            head = init_output_layer(torso.width, output_size, 0.01, settings, rng)
            log_std = np.zeros(0 if is_squashed else continuous_count)
            return ActorNetwork(torso, head, log_std, spec, settings.action_reach)

        self.spec = spec
        self.is_squashed = is_squashed
        self.recurrent_state_size = settings.memory or 0
        self.layout = ParameterLayout(build_network)
        self.has_only_vector_inputs = self.layout.example.torso.encoder.has_only_vector_inputs
        self._initial_normalizer = init_normalizer(spec, settings)

    def init_params(self, rng: np.random.Generator) -> PolicyParams:
        return PolicyParams(self.layout.init_weights(rng), self._initial_normalizer)

    def init_recurrent_state(self, agent_count: int) -> np.ndarray | None:
        """Return zeros, `[agent_count, recurrent_state_size]`, or None for a feedforward policy."""
        return np.zeros((agent_count, self.recurrent_state_size), np.float32) if self.recurrent_state_size else None

    def get_distribution(
        self,
        params: PolicyParams,
        observations: Observations,
        masks: Array,
        recurrent_input: RecurrentInput = NO_RECURRENT_INPUT,
    ) -> PolicyOutput:
        """Run the forward pass on a batch of raw observations and action masks."""
        network = self.layout.unpack(params.weights)
        return network(normalize_observations(params.normalizer, observations), masks, recurrent_input)

    def squash_action(self, continuous: Array) -> Array:
        """Apply tanh to a Gaussian sample if the policy is squashed."""
        return jnp.tanh(continuous) if self.is_squashed else continuous

    def create_sampler(self, params: PolicyParams) -> ActionSampler:
        """Return a function that samples actions from `params`.

        The weights are unpacked once, here, because XLA would repeat that at every iteration of a loop.
        """
        network = self.layout.unpack(params.weights)

        def sample_action(
            observations: Observations, masks: Array, noise: Array, memory: Array | None = None
        ) -> tuple[Action, jax.Array, jax.Array | None]:
            output = network(normalize_observations(params.normalizer, observations), masks, RecurrentInput(memory))
            action = output.distribution.sample(noise)
            squashed_action = action._replace(continuous=self.squash_action(action.continuous))
            return squashed_action, output.distribution.log_probabilities(action), output.memory

        return sample_action
