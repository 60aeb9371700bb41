"""The reward signals of a run, the extrinsic reward first, and auxiliary cloning. Unused ones cost nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.algorithms.base import RLSettings, UpdateMetrics
from greenroom.algorithms.cloning_loss import CloningLoss
from greenroom.algorithms.optimizer import UNLIMITED, OptimizerState
from greenroom.algorithms.reward_signals.base import RewardSignal, SignalInputs, SignalState
from greenroom.core.spec import EXTRINSIC_REWARD, Spec
from greenroom.core.transition import Experience
from greenroom.core.types import Array
from greenroom.networks.policy import Policy, PolicyParams
from greenroom.utils.xla import JittedFunction

CLONING = "cloning"

type RewardSignalStates = dict[str, SignalState | OptimizerState]
"""Each learned signal's state by name, and the optimizer state of cloning under `CLONING`."""
type _SignalsByName = dict[str, RewardSignal[Any]]


class RewardSignalInputs(NamedTuple):
    discounts: Array
    """`[signals]`."""
    by_name: dict[str, SignalInputs]
    seed: Array | None


class RewardSignals:
    def __init__(
        self,
        policy: Policy,
        settings: RLSettings,
        learning_rate: float,
        minibatch_size: int,
        gradient_steps: int,
        limit_cloning_steps: bool = False,
    ) -> None:
        """The numbers describe the algorithm's update. `limit_cloning_steps` caps cloning at `gradient_steps`."""
        self._policy, self._settings, self._learning_rate = policy, settings, learning_rate
        self._signals = _create_signals(policy.spec, settings)
        self.count = 1 + len(self._signals)
        self.is_used = bool(self._signals or settings.cloning)
        if cloning := settings.cloning:
            from greenroom.demonstrations.dataset import load_demonstrations

            demonstrations = load_demonstrations(cloning.recording, policy.spec, cloning.float_order)
            self._demonstrations: Experience = jax.device_put(demonstrations)
            row_count = min(len(demonstrations.is_segment_end), cloning.samples or UNLIMITED)
            self._cloning_loss = CloningLoss(policy, min(cloning.minibatch or minibatch_size, row_count))
            cloning_steps = cloning.epochs * max(row_count // self._cloning_loss.minibatch_size, 1)
            self._cloning_steps = min(cloning_steps, gradient_steps) if limit_cloning_steps else cloning_steps
        self.update: JittedFunction[..., tuple[PolicyParams, RewardSignalStates, UpdateMetrics]] = jax.jit(self._update)

    def init_states(self, rng: np.random.Generator) -> RewardSignalStates:
        states: RewardSignalStates = {name: signal.init_state(rng) for name, signal in self._signals.items()}
        if self._settings.cloning:
            states[CLONING] = self._cloning_loss.optimizer.init_state(np.zeros(self._policy.layout.size, np.float32))
        return states

    def make_update_inputs(self, progress: float, rng: np.random.Generator) -> RewardSignalInputs:
        discounts = [self._settings.discount, *(signal.settings.discount for signal in self._signals.values())]
        by_name = {
            name: SignalInputs.create(signal.settings.strength, signal.settings.learning_rate, signal.demonstrations)
            for name, signal in self._signals.items()
        }
        if cloning := self._settings.cloning:
            decay = max(1 - progress / cloning.fade, 0) if cloning.fade else 1
            by_name[CLONING] = SignalInputs.create(
                1, self._learning_rate * cloning.strength * decay, self._demonstrations
            )
        seed = rng.integers(2**32, size=1, dtype=np.uint32) if by_name else None
        return RewardSignalInputs(np.array(discounts, np.float32), by_name, seed)

    def summarize_values(self, values: Array) -> UpdateMetrics:
        """Return the mean value of each signal, from `[..., signals]`."""
        names = ["value", *(f"{name}_value" for name in self._signals)]
        return {name: values[..., index].mean() for index, name in enumerate(names)}

    def get_terminated(self, terminal: Array) -> Array:
        """Return `[..., signals]`: true where a signal's next value is not bootstrapped."""
        return terminal[..., None] & np.array([True, *(signal.is_episodic for signal in self._signals.values())])

    def compute_rewards(
        self, states: RewardSignalStates, batch: Experience, inputs: RewardSignalInputs
    ) -> tuple[jax.Array, UpdateMetrics]:
        """Return the rewards `[rows, signals]` under the current models, and the mean of each learned one."""
        learned_rewards = {
            name: signal.compute_scaled_rewards(states[name], batch, inputs.by_name[name])
            for name, signal in self._signals.items()
        }
        metrics: UpdateMetrics = {f"{name}_reward": rewards.mean() for name, rewards in learned_rewards.items()}
        return jnp.stack([batch.rewards[EXTRINSIC_REWARD], *learned_rewards.values()], axis=1), metrics

    def _update(
        self,
        policy_params: PolicyParams,
        states: RewardSignalStates,
        batch: Experience,
        minibatch_indices: Array,
        inputs: RewardSignalInputs,
    ) -> tuple[PolicyParams, RewardSignalStates, UpdateMetrics]:
        """Train each signal's model on `batch`, `[rows, ...]`, and then the policy on the demonstrations."""
        assert inputs.seed is not None
        states, key = dict(states), jax.random.wrap_key_data(jnp.asarray(inputs.seed), impl="philox2x32")
        metrics: UpdateMetrics = {}
        for name, signal in self._signals.items():
            signal_key = jax.random.fold_in(key, states[name].optimizer_state.count)
            states[name], signal_metrics = signal.update(
                states[name], batch, minibatch_indices, inputs.by_name[name], signal_key
            )
            metrics |= signal_metrics
        if self._settings.cloning:
            _, learning_rate, demonstrations = inputs.by_name[CLONING]
            optimizer_state = states[CLONING]
            assert demonstrations is not None and not isinstance(optimizer_state, SignalState)
            cloning_key = jax.random.fold_in(key, optimizer_state.count)
            policy_params, states[CLONING], cloning_metrics = self._cloning_loss.update_policy(
                policy_params, optimizer_state, demonstrations, self._cloning_steps, learning_rate, cloning_key
            )
            metrics |= cloning_metrics
        return policy_params, states, metrics


def _create_signals(spec: Spec, settings: RLSettings) -> _SignalsByName:
    signals: _SignalsByName = {}
    if not (settings.curiosity or settings.rnd or settings.gail):
        return signals
    # Imported here, because most runs use none of them.
    from greenroom.algorithms.reward_signals.gail import GAIL
    from greenroom.algorithms.reward_signals.intrinsic import RND, Curiosity

    if settings.curiosity:
        signals["curiosity"] = Curiosity(spec, settings.curiosity, settings)
    if settings.rnd:
        signals["rnd"] = RND(spec, settings.rnd, settings)
    if settings.gail:
        signals["gail"] = GAIL(spec, settings.gail, settings)
    return signals
