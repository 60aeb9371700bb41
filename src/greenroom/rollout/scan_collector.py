"""Collects each rollout of a JAX environment in one compiled `lax.scan`."""

import functools
import time
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.algorithms.base import TrainState, UpdateMetrics
from greenroom.core.samplers import Sampler
from greenroom.core.spec import DEFAULT_BEHAVIOR, EXTRINSIC_REWARD
from greenroom.core.transition import Decisions, Episodes, Experience
from greenroom.core.types import Array, PyTree
from greenroom.environments.jax.base import JaxEnvironment, ResetInputs, StepResult
from greenroom.environments.jax.batch import check_finite, reset_finished_agents
from greenroom.networks.distributions import draw_action_noise, scale_action
from greenroom.networks.policy import PolicyParams
from greenroom.rollout.base import MAX_ONLINE_STEPS, Collector, Learner, Rollout, ShouldStop, SomeAlgorithm, WarmUp
from greenroom.rollout.reward_shaping import RewardShaping
from greenroom.utils.seeding import RandomStream, create_generator
from greenroom.utils.xla import call_as_one_kernel, jit_with_tuning

MAX_TINY_STEP_MULTIPLICATIONS = 150_000
"""Up to this size, such as 32 agents through two layers of 64, a rollout is compiled as one kernel."""


class ScanState(NamedTuple):
    environment: PyTree
    memory: Array | None
    """The policy's recurrent state, `[agents, size]`."""


class RolloutRandomness(NamedTuple):
    """All random inputs of a rollout, `[time, agents, ...]`, drawn on the host beforehand."""

    action_noise: Array
    step_keys: Array
    reset_inputs: ResetInputs


class ScanOutput(NamedTuple):
    state: ScanState
    experience: Experience
    episodes: Episodes
    """An entry for every transition. Only those at `experience.is_segment_end` are finished episodes."""


type OnlineLog = tuple[Experience, Episodes, UpdateMetrics]


class OnlineCarry(NamedTuple):
    step: Array
    episode_count: Array
    train_state: TrainState
    scan_state: ScanState
    log: OnlineLog


class CompiledRollout:
    """The compiled functions. They hold no state, so the seeds of one run share them."""

    def __init__(
        self, environment: JaxEnvironment[PyTree], algorithm: SomeAlgorithm, reward_shaping: RewardShaping
    ) -> None:
        self.environment, self.algorithm, self._reward_shaping = environment, algorithm, reward_shaping
        policy = algorithm.policy
        multiplications = algorithm.agent_count * policy.layout.size
        is_tiny = policy.has_only_vector_inputs and multiplications <= MAX_TINY_STEP_MULTIPLICATIONS
        self.reset = jax.jit(environment.reset)
        self.scan_rollout = jit_with_tuning(self._scan_as_one_kernel if is_tiny else self._scan_rollout, is_tiny)
        self.train_online = jax.jit(self._train_online)

    def _scan_as_one_kernel(self, params: PolicyParams, state: ScanState, randomness: RolloutRandomness) -> ScanOutput:
        return call_as_one_kernel(self._scan_rollout, params, state, randomness)

    def _scan_rollout(self, params: PolicyParams, state: ScanState, randomness: RolloutRandomness) -> ScanOutput:
        environment, policy = self.environment, self.algorithm.policy
        sample_action = policy.create_sampler(params)

        def step(
            state: ScanState, inputs: tuple[Array, Array, PyTree]
        ) -> tuple[ScanState, tuple[Decisions, StepResult[PyTree]]]:
            noise, keys, fresh_state = inputs
            observations, masks = environment.observe(state.environment)
            action, log_probabilities, memory = sample_action(observations, masks, noise, state.memory)
            result = environment.step(state.environment, scale_action(policy.spec, action), keys)
            memory = None if memory is None else jnp.where(result.is_done[:, None], 0, memory)
            decisions = Decisions(observations, masks, action, log_probabilities, state.memory)
            return ScanState(reset_finished_agents(result, fresh_state), memory), (decisions, result)

        # Resets and next observations are computed outside the loop, for all time steps at once.
        fresh_states = jax.vmap(environment.reset)(randomness.reset_inputs)
        inputs: PyTree = randomness.action_noise, randomness.step_keys, fresh_states
        outputs: tuple[Decisions, StepResult[PyTree]]
        state, outputs = jax.lax.scan(step, state, inputs)
        decisions, result = outputs
        next_observations, next_masks = jax.vmap(environment.observe)(result.state)
        rewards = self._reward_shaping.shape_rewards(
            result.reward, decisions.observations, next_observations, result.terminated, result.is_done
        )
        experience = decisions.to_experience(rewards, next_observations, next_masks, result.terminated, result.is_done)
        return ScanOutput(state, experience, jax.vmap(environment.get_episodes)(result.state))

    def _train_online(
        self,
        train_state: TrainState,
        scan_state: ScanState,
        randomness: RolloutRandomness,
        update_inputs: PyTree,
        step_limit: int,
        episode_limit: int,
    ) -> OnlineCarry:
        """Alternate one step and one update, until either limit is reached."""

        def step_and_update(
            train_state: TrainState, scan_state: ScanState, step: Array | int
        ) -> tuple[TrainState, ScanState, OnlineLog]:
            step_randomness = jax.tree.map(lambda array: array[step][None], randomness)
            scan_state, experience, episodes = self._scan_rollout(train_state.policy, scan_state, step_randomness)
            train_state, metrics = self.algorithm.update(train_state, experience, update_inputs)
            return train_state, scan_state, (experience, episodes, jax.tree.map(lambda value: value[None], metrics))

        def advance(carry: OnlineCarry) -> OnlineCarry:
            train_state, scan_state, row = step_and_update(carry.train_state, carry.scan_state, carry.step)
            log = jax.tree.map(lambda column, entry: column.at[carry.step].set(entry[0]), carry.log, row)
            episode_count = carry.episode_count + row[0].is_segment_end.sum()
            return OnlineCarry(carry.step + 1, episode_count, train_state, scan_state, log)

        row, length = jax.eval_shape(step_and_update, train_state, scan_state, 0)[2], len(randomness.action_noise)
        empty_log = jax.tree.map(lambda entry: jnp.zeros((length, *entry.shape[1:]), entry.dtype), row)
        zero = jnp.zeros((), jnp.int32)
        return jax.lax.while_loop(
            lambda carry: (carry.step < step_limit) & (carry.episode_count < episode_limit),
            advance,
            OnlineCarry(zero, zero, train_state, scan_state, empty_log),
        )


class ScanCollector(Collector):
    def __init__(self, compiled: CompiledRollout, samplers: Mapping[str, Sampler], seed: int) -> None:
        self._compiled, self._environment, self._samplers = compiled, compiled.environment, samplers
        self._agent_count = compiled.algorithm.agent_count
        rng = create_generator(RandomStream.RESETS, seed)
        self._state = ScanState(
            compiled.reset(self._environment.draw_reset_inputs(samplers, rng, (self._agent_count,))),
            jax.device_put(compiled.algorithm.policy.init_recurrent_state(self._agent_count)),
        )
        self._prefetched: ScanOutput | None = None
        self._rollout_start: tuple[Learner, int, ScanState] | None = None

    def get_state(self) -> ScanState:
        """If an error interrupted the latest rollout's update, return the state from before that rollout."""
        if self._rollout_start is None:
            return self._state
        learner, update_count, previous_state = self._rollout_start
        return previous_state if learner.update_count == update_count else self._state

    def set_state(self, state: PyTree) -> None:
        self._state, self._prefetched = state, None

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        if samplers != self._samplers:
            self._samplers, self._prefetched = samplers, None

    def prepare_warm_up(self, learners: Mapping[str, Learner]) -> WarmUp:
        learner = learners[DEFAULT_BEHAVIOR]
        if learner.algorithm.is_online:
            return WarmUp({}, (functools.partial(self._train_online, learner),))
        randomness = self._draw_randomness(learner, learner.algorithm.rollout_length, learner.update_count)
        arguments = learner.policy_params, self._state, randomness
        shapes = jax.eval_shape(self._compiled.scan_rollout, *arguments).experience
        blank = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)
        return WarmUp({DEFAULT_BEHAVIOR: blank}, (functools.partial(self._compiled.scan_rollout, *arguments),))

    def collect_rollouts(self, learners: Mapping[str, Learner], should_stop: ShouldStop) -> dict[str, Rollout]:
        learner = learners[DEFAULT_BEHAVIOR]
        self._rollout_start = learner, learner.update_count, self._state
        if learner.algorithm.is_online:
            carry = self._train_online(learner)
            experience, episodes, metrics = jax.tree.map(lambda log: np.asarray(log)[: int(carry.step)], carry.log)
            rollout = self._create_rollout(ScanOutput(carry.scan_state, experience, episodes))._replace(
                metrics={name: values.mean() for name, values in metrics.items()}, updated_state=carry.train_state
            )
            return {DEFAULT_BEHAVIOR: rollout}

        def prefetch_next(params: PolicyParams) -> None:
            self._prefetched = self._scan_rollout(learner, params, learner.update_count + 1)

        output = self._prefetched or self._scan_rollout(learner, learner.policy_params, learner.update_count)
        self._prefetched = None
        can_prefetch = learner.algorithm.policy.has_only_vector_inputs  # Two rollouts of images take too much memory.
        return {
            DEFAULT_BEHAVIOR: self._create_rollout(output)._replace(
                prefetch_next=prefetch_next if can_prefetch else None
            )
        }

    def _create_rollout(self, output: ScanOutput) -> Rollout:
        self._check_environment_outputs(output.experience)
        self._state = output.state
        is_done = np.asarray(output.experience.is_segment_end)
        return Rollout(is_done.size, Episodes(*map(np.asarray, output.episodes)).select(is_done), output.experience)

    def _scan_rollout(self, learner: Learner, params: PolicyParams, update_index: int) -> ScanOutput:
        start_time = time.perf_counter()
        randomness = self._draw_randomness(learner, learner.algorithm.rollout_length, update_index)
        output: ScanOutput = self._compiled.scan_rollout(params, self._state, randomness)
        jax.block_until_ready(output.experience.is_segment_end)  # JAX dispatches large inputs asynchronously.
        learner.environment_seconds += time.perf_counter() - start_time
        return output

    def _train_online(self, learner: Learner) -> OnlineCarry:
        max_transitions = min(2**16, 2**27 // self._environment.spec.observation_bytes)
        length = max(1, min(MAX_ONLINE_STEPS, max_transitions // self._agent_count))
        randomness = self._draw_randomness(learner, length, learner.update_count)
        step_limit, episode_limit = learner.get_online_limits()
        carry: OnlineCarry = self._compiled.train_online(
            learner.state, self._state, randomness, learner.make_update_inputs(), min(step_limit, length), episode_limit
        )
        return carry

    def _draw_randomness(self, learner: Learner, length: int, update_index: int) -> RolloutRandomness:
        rng, shape = create_generator(RandomStream.ACTIONS, learner.seed, update_index), (length, self._agent_count)
        return RolloutRandomness(
            draw_action_noise(self._environment.spec, rng, *shape),
            self._environment.draw_step_keys(rng, shape),
            self._environment.draw_reset_inputs(self._samplers, rng, shape),
        )

    def _check_environment_outputs(self, experience: Experience) -> None:
        """Attribute a NaN to the environment only if it precedes the first NaN action, which the policy caused."""
        is_finite = np.asarray(np.isfinite(np.asarray(experience.log_probabilities)).all(axis=(1, 2)))
        length = len(is_finite) if is_finite.all() else int(is_finite.argmin())
        spec, rewards = self._environment.spec, np.asarray(experience.rewards[EXTRINSIC_REWARD])[:length]
        check_finite(spec, tuple(np.asarray(sensor)[: length + 1] for sensor in experience.observations), rewards)
        check_finite(spec, tuple(np.asarray(sensor)[:length] for sensor in experience.next_observations), rewards)
        spec.check_masks(np.asarray(experience.masks)[:length])
