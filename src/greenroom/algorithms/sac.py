"""Soft actor-critic (Haarnoja et al., 2018): replay and gradient steps. The losses are in `sac_losses`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from greenroom.algorithms.base import Algorithm, Scalar, UpdateMetrics, evaluate_schedule, pack_hyperparameters
from greenroom.algorithms.batching import flatten_time_axis, make_window_indices, map_arrays, round_down_to_windows
from greenroom.algorithms.n_step import STEP_COUNT, convert_to_n_step
from greenroom.algorithms.optimizer import Optimizer, OptimizerState
from greenroom.algorithms.replay_buffer import NOT_STORED, ReplayBuffer, count_bytes, create_blank_transition
from greenroom.algorithms.return_scale import ReturnScale
from greenroom.algorithms.reward_signals.collection import RewardSignalInputs, RewardSignals, RewardSignalStates
from greenroom.algorithms.sac_losses import LossInputs, Minibatch, SACLosses, SACNetworks
from greenroom.algorithms.sac_settings import SACSettings
from greenroom.core.errors import GreenroomError
from greenroom.core.spec import EXTRINSIC_REWARD, Spec
from greenroom.core.transition import Experience
from greenroom.core.types import Array
from greenroom.networks.batch_norm import UnitStatistics
from greenroom.networks.encoders import update_normalizer
from greenroom.networks.policy import Policy, PolicyParams
from greenroom.utils.machine import check_memory
from greenroom.utils.signals import check_stop_timeout
from greenroom.utils.xla import jit_with_tuning

DEFAULT_REPLAY_BYTES = 2**30
MAX_BYTES_PER_CALL = 64 * 2**20
"""Sampled experience that one compiled call receives."""
LOG_ENTROPY_WEIGHT_BOUNDS = -14, 10
"""A coefficient whose target entropy is unreachable would otherwise diverge, and take as long again to recover."""


class Trainables[Value](NamedTuple):
    """A weight vector, gradient or optimizer state for each part that is trained."""

    actor: Value
    critics: Value
    log_entropy_weights: Value


class BatchNormState(NamedTuple):
    actor_scales: Array
    actor_statistics: UnitStatistics
    critic_statistics: UnitStatistics


NO_BATCH_NORM = BatchNormState(np.zeros(0, np.float32), *[UnitStatistics(*np.zeros((2, 0), np.float32))] * 2)


class SACState(NamedTuple):
    policy: PolicyParams
    """With the actor's batch normalization folded in."""
    critics: Array
    target_critics: Array
    log_entropy_weights: Array
    """Log entropy coefficients: one for all continuous actions, then one for each branch."""
    optimizer_states: Trainables[OptimizerState]
    reward_signals: RewardSignalStates
    replay: ReplayBuffer | None
    """None inside compiled code, and in a checkpoint without `save_replay`."""
    batch_norm: BatchNormState | None
    return_scale: ReturnScale | None
    """None inside compiled code, and without `normalize_returns`."""


type _Carry = tuple[SACNetworks, Trainables[OptimizerState]]


class Hyperparameters(NamedTuple):
    learning_rate: Scalar
    tau: Scalar


class SACInputs(NamedTuple):
    seed: np.int64
    """For this update's replay samples and action noise."""
    hyperparameters: Array
    """Packed `Hyperparameters`."""
    reward_signals: RewardSignalInputs


class SAC(Algorithm[SACState, SACInputs]):
    settings_class = SACSettings
    is_entropy_tuned = True

    def __init__(self, spec: Spec, settings: SACSettings, agent_count: int) -> None:
        if not np.isfinite(spec.continuous).all():
            raise GreenroomError(
                "SAC needs both bounds of every continuous action to be finite. Bound the actions, or use --algo ppo."
            )
        super().__init__(spec, settings, agent_count)
        self.settings = settings = settings.resolve(agent_count)
        self.updates_in_background = settings.background_updates
        self._spec, step_count = spec, self.rollout_length * agent_count
        self._window_length = min(settings.sequence, self.rollout_length) if settings.memory else 1
        self._blank_transition = create_blank_transition(spec, settings.memory or 0)
        self._n_step = settings.get_n_step(spec)
        if self._n_step > 1:
            self._blank_transition.rewards[STEP_COUNT] = np.zeros((), np.float32)
        row_bytes = count_bytes(self._blank_transition)
        self._capacity = max(settings.replay or min(10**6, DEFAULT_REPLAY_BYTES // row_bytes), step_count)
        check_memory(
            self._capacity * row_bytes,
            f"A replay buffer of {self._capacity:,} steps, at {row_bytes:,} bytes each for {spec.describe_sensors()},",
            "Lower replay (in an ML-Agents file, buffer_size)",
        )
        self._minibatch_size = round_down_to_windows(settings.minibatch, self._window_length)
        gradient_steps = max(round(step_count / settings.update_every), 1)
        max_steps_per_call = min(gradient_steps, max(MAX_BYTES_PER_CALL // (row_bytes * self._minibatch_size), 1))
        self._steps_per_call = max(count for count in range(1, max_steps_per_call + 1) if gradient_steps % count == 0)
        self._calls_per_update = gradient_steps // self._steps_per_call
        self.policy = Policy(spec, settings, is_squashed=True)
        self.reward_signals = RewardSignals(
            self.policy,
            settings,
            settings.learning_rate,
            self._minibatch_size,
            self._steps_per_call,
            limit_cloning_steps=True,
        )
        self.losses = SACLosses(self.policy, settings, self.reward_signals, self._window_length)
        self._optimizer = Optimizer(spec, settings.gradient_limit, self._window_length)
        self._jitted_gradient_steps = jit_with_tuning(self._run_gradient_steps)
        self._update_normalizer = jax.jit(
            lambda normalizer, observations: update_normalizer(normalizer, flatten_time_axis(observations))
        )

    def init_state(self, rng: np.random.Generator) -> SACState:
        policy, losses = self.policy.init_params(rng), self.losses
        critics, critic_statistics = losses.critic_norm.init(losses.critic_layout.init_weights(rng), rng)
        actor, actor_statistics = losses.actor_norm.init(np.asarray(policy.weights), rng)
        actor_weights, actor_scales = losses.actor_norm.split(actor)
        log_entropy_weights = np.full(1 + len(self._spec.branches), math.log(self.settings.entropy or 1), np.float32)
        window_count = -(-self._capacity // self._window_length)
        return SACState(
            policy=policy._replace(weights=actor_weights),
            critics=critics,
            target_critics=critics,
            log_entropy_weights=log_entropy_weights,
            optimizer_states=Trainables(*map(self._optimizer.init_state, (actor, critics, log_entropy_weights))),
            reward_signals=self.reward_signals.init_states(rng),
            replay=ReplayBuffer.create(self._blank_transition, window_count, self._window_length),
            batch_norm=BatchNormState(actor_scales, actor_statistics, critic_statistics)
            if self.settings.batch_norm
            else None,
            return_scale=ReturnScale.create() if self.settings.normalize_returns else None,
        )

    def get_checkpoint_state(self, state: SACState) -> SACState:
        return state if self.settings.save_replay else state._replace(replay=None)

    def make_update_inputs(self, progress: float, rng: np.random.Generator) -> SACInputs:
        settings = self.settings
        final_learning_rate = settings.learning_rate * settings.final_learning_rate_ratio
        learning_rate = evaluate_schedule(settings.schedule, progress, settings.learning_rate, final_learning_rate)
        hyperparameters = pack_hyperparameters(Hyperparameters(learning_rate=learning_rate, tau=settings.tau))
        return SACInputs(rng.integers(2**63), hyperparameters, self.reward_signals.make_update_inputs(progress, rng))

    def update(self, state: SACState, experience: Experience, inputs: SACInputs) -> tuple[SACState, UpdateMetrics]:
        assert state.replay is not None
        normalizer = self._update_normalizer(state.policy.normalizer, experience.observations)
        window_indices = make_window_indices(self.rollout_length, self.agent_count, self._window_length)
        time_and_column = np.divmod(window_indices, self.agent_count)
        stored_fields = experience._replace(log_probabilities=NOT_STORED)
        if self._n_step > 1:
            stored_fields = convert_to_n_step(stored_fields, self._n_step, self.settings.discount)
        replay = state.replay.add(map_arrays(lambda array: np.asarray(array)[time_and_column], stored_fields))
        state = state._replace(policy=state.policy._replace(normalizer=normalizer), replay=replay)
        if state.return_scale:
            rewards, discount = experience.rewards[EXTRINSIC_REWARD], self.settings.discount
            state = state._replace(return_scale=state.return_scale.update(rewards, experience.terminal, discount))
        required_steps = min(max(self.settings.learning_starts, self._minibatch_size), self._capacity)
        if replay.size * self._window_length < required_steps:
            return state, {}
        return self._train_from_replay(state, replay, inputs, self._calls_per_update)

    def prepare_compilation(
        self, state: SACState, blank_experience: Experience, inputs: SACInputs
    ) -> list[Callable[[], object]]:
        # Not through `update`, which would add the blank experience to the real buffer.
        self._update_normalizer(state.policy.normalizer, blank_experience.observations)
        self._train_from_replay(state, ReplayBuffer.create(self._blank_transition, 1, self._window_length), inputs, 1)
        return []

    def _train_from_replay(
        self, state: SACState, replay: ReplayBuffer, inputs: SACInputs, call_count: int
    ) -> tuple[SACState, UpdateMetrics]:
        settings, rng = self.settings, np.random.default_rng(inputs.seed)
        return_scale, row_count = state.return_scale, self._steps_per_call * self._minibatch_size
        reward_divisor = np.array(return_scale.divisor if return_scale else 1, np.float32)
        state = state._replace(replay=None, return_scale=None)
        signal_update_ratio = settings.update_every / (settings.signals_update_every or settings.update_every)
        for _ in range(call_count):
            check_stop_timeout()
            batch = replay.sample(rng.random(row_count // self._window_length))
            noise = rng.standard_normal((row_count, 2, len(self._spec.continuous)), np.float32)
            state, metrics = self._jitted_gradient_steps(
                state, Minibatch(batch, noise), inputs.hyperparameters, inputs.reward_signals, reward_divisor
            )
            if self.reward_signals.is_used:
                signal_steps = max(round(self._steps_per_call * signal_update_ratio), 1)
                indices = (np.arange(signal_steps * self._minibatch_size) % row_count).reshape(signal_steps, -1)
                policy, signal_states, signal_metrics = self.reward_signals.update(
                    state.policy, state.reward_signals, batch, indices, inputs.reward_signals
                )
                state = state._replace(policy=policy, reward_signals=signal_states)
                metrics |= signal_metrics
        metrics["learning_rate"] = np.asarray(Hyperparameters(*inputs.hyperparameters).learning_rate)
        return state._replace(replay=replay, return_scale=return_scale), metrics

    def _run_gradient_steps(
        self,
        state: SACState,
        batch: Minibatch,
        hyperparameters: Array,
        signal_inputs: RewardSignalInputs,
        reward_divisor: Array,
    ) -> tuple[SACState, UpdateMetrics]:
        """Take one gradient step for each minibatch of `batch`, `[steps x minibatch, ...]`."""
        losses, optimizer, (learning_rate, tau) = self.losses, self._optimizer, Hyperparameters(*hyperparameters)
        inputs = LossInputs(state.policy.normalizer, state.reward_signals, signal_inputs, reward_divisor)

        def train_critics(carry: _Carry, previous: SACNetworks, indices: Array) -> tuple[_Carry, UpdateMetrics]:
            networks, optimizer_states = carry
            gradient, metrics = optimizer.compute_gradient(
                lambda weights, minibatch: losses.compute_critic_loss(weights, previous, minibatch, inputs),
                networks.critics,
                batch,
                indices,
            )
            critics, optimizer_state = optimizer.apply_gradient(
                gradient, networks.critics, optimizer_states.critics, learning_rate
            )
            critics = losses.critic_norm.normalize_weights(critics)
            networks = networks._replace(
                critics=critics,
                target_critics=optax.incremental_update(critics, networks.target_critics, tau),
                critic_statistics=networks.critic_statistics.update(_pop_batch_statistics(metrics)),
            )
            return (networks, optimizer_states._replace(critics=optimizer_state)), metrics

        def train_actor(carry: _Carry, indices: Array) -> tuple[_Carry, UpdateMetrics]:
            networks, optimizer_states = carry
            (actor_gradient, entropy_gradient), metrics = optimizer.compute_gradient(
                lambda weights, minibatch: losses.compute_actor_loss(weights, networks, minibatch, inputs),
                (networks.actor, networks.log_entropy_weights),
                batch,
                indices,
            )
            actor, actor_state = optimizer.apply_gradient(
                actor_gradient, networks.actor, optimizer_states.actor, learning_rate
            )
            log_entropy_weights, entropy_state = optimizer.apply_gradient(
                entropy_gradient, networks.log_entropy_weights, optimizer_states.log_entropy_weights, learning_rate
            )
            networks = networks._replace(
                actor=losses.actor_norm.normalize_weights(actor),
                log_entropy_weights=log_entropy_weights.clip(*LOG_ENTROPY_WEIGHT_BOUNDS),
                actor_statistics=networks.actor_statistics.update(_pop_batch_statistics(metrics)),
            )
            return (networks, optimizer_states._replace(actor=actor_state, log_entropy_weights=entropy_state)), metrics

        def take_step(carry: _Carry, step: tuple[Array, Array]) -> tuple[_Carry, tuple[UpdateMetrics, UpdateMetrics]]:
            indices, trains_actor = step
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(train_actor, carry, indices)[1])
            updated, actor_metrics = jax.lax.cond(
                trains_actor, train_actor, lambda carry, _: (carry, zeros), carry, indices
            )
            updated, critic_metrics = train_critics(updated, carry[0], indices)
            return updated, (actor_metrics, critic_metrics)

        indices = jnp.arange(len(batch.noise)).reshape(-1, self._minibatch_size)
        trains_actor = np.arange(len(indices)) % self.settings.actor_update_every == 0
        (networks, optimizer_states), (actor_metrics, critic_metrics) = jax.lax.scan(
            take_step, (self._get_networks(state), state.optimizer_states), (indices, trains_actor)
        )
        metrics = map_arrays(lambda values: values.sum() / trains_actor.sum(), actor_metrics)
        state = self._replace_networks(state, networks)._replace(optimizer_states=optimizer_states)
        return state, metrics | map_arrays(jnp.mean, critic_metrics)

    def _get_networks(self, state: SACState) -> SACNetworks:
        scales, *statistics = state.batch_norm or NO_BATCH_NORM
        actor = self.losses.actor_norm.unfold(state.policy.weights, scales, statistics[0])
        return SACNetworks(actor, state.critics, state.target_critics, state.log_entropy_weights, *statistics)

    def _replace_networks(self, state: SACState, networks: SACNetworks) -> SACState:
        actor_norm = self.losses.actor_norm
        _, scales = actor_norm.split(networks.actor)
        return state._replace(
            policy=state.policy._replace(weights=actor_norm.fold(networks.actor, networks.actor_statistics)),
            critics=networks.critics,
            target_critics=networks.target_critics,
            log_entropy_weights=networks.log_entropy_weights,
            batch_norm=state.batch_norm
            and BatchNormState(scales, networks.actor_statistics, networks.critic_statistics),
        )


def _pop_batch_statistics(metrics: UpdateMetrics) -> UnitStatistics:
    return UnitStatistics(*(metrics.pop(name) for name in UnitStatistics._fields))
