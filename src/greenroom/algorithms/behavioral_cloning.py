"""Behavioral cloning: supervised learning of a policy from demonstrations, without an environment."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.algorithms.base import Algorithm, AlgorithmSettings, Schedule, UpdateMetrics, evaluate_schedule
from greenroom.algorithms.batching import flatten_time_axis, map_arrays
from greenroom.algorithms.cloning_loss import CloningLoss
from greenroom.algorithms.optimizer import OptimizerState
from greenroom.core.fields import Count, Name, Positive
from greenroom.core.spec import Spec
from greenroom.core.transition import Experience
from greenroom.core.types import Array, FloatOrder
from greenroom.networks.encoders import update_normalizer
from greenroom.networks.policy import Policy, PolicyParams
from greenroom.utils.xla import jit_with_tuning

GRADIENT_STEPS_PER_UPDATE = 32


class BehavioralCloningSettings(AlgorithmSettings):
    recording: Name | None = None
    """Demonstrations: a `.demo` file or a directory of them (`demo_path` in ML-Agents). Omit it if it is the target."""
    float_order: FloatOrder = "auto"
    """Axis order of uncompressed images in the demonstrations: `hwc` from ML-Agents 3.0.0 to 4.0.0, `chw` from later
    ones."""
    minibatch: Count = 128
    """Minibatch size (`batch_size` in ML-Agents). `steps` counts the sampled demonstration steps."""
    learning_rate: Positive = 3e-3
    """Initial learning rate of Adam."""
    schedule: Schedule = "linear"
    """Learning rate schedule: `constant`, or `linear` or `cosine` decay to 0."""

    def get_minibatch_size(self) -> int:
        return self.minibatch

    def get_demonstration_path(self) -> str | None:
        return self.recording


class CloningState(NamedTuple):
    policy: PolicyParams
    optimizer_state: OptimizerState


class CloningInputs(NamedTuple):
    learning_rate: Array
    seed: Array


class BehavioralCloning(Algorithm[CloningState, CloningInputs]):
    """`update` takes the whole dataset, `[rows, 1, ...]`. `rollout_length` is the number of rows that it samples."""

    settings_class = BehavioralCloningSettings
    is_offline = True

    def __init__(self, spec: Spec, settings: BehavioralCloningSettings, agent_count: int) -> None:
        self.settings, self.policy = settings, Policy(spec, settings)
        self._loss = CloningLoss(self.policy, settings.minibatch)
        self.rollout_length, self.agent_count = GRADIENT_STEPS_PER_UPDATE * self._loss.minibatch_size, 1
        self._jitted_update = jit_with_tuning(self._update)

    def init_state(self, rng: np.random.Generator) -> CloningState:
        policy = self.policy.init_params(rng)
        return CloningState(policy, self._loss.optimizer.init_state(policy.weights))

    def make_update_inputs(self, progress: float, rng: np.random.Generator) -> CloningInputs:
        learning_rate = evaluate_schedule(self.settings.schedule, progress, self.settings.learning_rate)
        return CloningInputs(np.array(learning_rate, np.float32), rng.integers(2**32, size=1, dtype=np.uint32))

    def update(
        self, state: CloningState, experience: Experience, inputs: CloningInputs
    ) -> tuple[CloningState, UpdateMetrics]:
        state, metrics = self._jitted_update(state, experience, inputs)
        return state, metrics

    def _update(
        self, state: CloningState, experience: Experience, inputs: CloningInputs
    ) -> tuple[CloningState, UpdateMetrics]:
        demonstrations, normalizer = flatten_time_axis(experience), map_arrays(jnp.asarray, state.policy.normalizer)
        # The dataset never changes, so only the first update fits the normalizer.
        fitted_normalizer = jax.lax.cond(
            state.optimizer_state.count == 0,
            lambda: update_normalizer(normalizer, demonstrations.observations),
            lambda: normalizer,
        )
        policy, optimizer_state, metrics = self._loss.update_policy(
            state.policy._replace(normalizer=fitted_normalizer),
            state.optimizer_state,
            demonstrations,
            GRADIENT_STEPS_PER_UPDATE,
            inputs.learning_rate,
            jax.random.wrap_key_data(jnp.asarray(inputs.seed), impl="philox2x32"),
        )
        return CloningState(policy, optimizer_state), metrics | {"learning_rate": inputs.learning_rate}
