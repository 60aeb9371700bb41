"""Runs an algorithm's updates. All threads that overlap updates with collection, or with each other, start here."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import NamedTuple

import jax
import numpy as np

from greenroom.algorithms.base import TrainState, UpdateMetrics
from greenroom.algorithms.replay_buffer import ReplayBuffer
from greenroom.core.errors import NotFiniteError
from greenroom.core.transition import Episodes, Experience
from greenroom.core.types import PyTree
from greenroom.networks.policy import PolicyParams
from greenroom.rollout.base import Learner, Rollout
from greenroom.utils.signals import UPDATE_STOP_TIMEOUT, abandon_after_stop
from greenroom.utils.threads import submit_background, wait_for_any

MAX_INLINE_UPDATE_SECONDS = 0.25
"""A longer update runs in a thread, because Python handles no signal until a compiled call returns."""


class UpdateResult(NamedTuple):
    step_count: int
    episodes: Episodes
    metrics: dict[str, float]
    experience: Experience | None
    """The batch of the latest update, or None if there was no update."""
    group_returns: np.ndarray | None


class _Update(NamedTuple):
    state: TrainState
    metrics: UpdateMetrics
    experience: Experience | None


class UpdateExecutor:
    """Updates once for each rollout while the environment waits. The actor and the critic get a thread each."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._is_update_slow = learner, True
        self._thread = ThreadPoolExecutor(1, "update")
        self._job: Future[_Update] | None = None

    def run_update(self, rollout: Rollout) -> UpdateResult | None:
        """Learn from `rollout`, and advance the learner's counters. Return None if there is nothing to report yet."""
        learner = self._learner
        if rollout.experience is None or rollout.updated_state is not None:
            state = learner.state if rollout.updated_state is None else rollout.updated_state
            return self._store(rollout, _Update(state, rollout.metrics or {}, rollout.experience))
        environment_seconds = learner.environment_seconds
        arguments = learner.state, rollout.experience, learner.make_update_inputs(), rollout.prefetch_next
        if self._is_update_slow:
            self._start_job(self._update, *arguments)
            update = self._pop_update()
        else:
            update = self._update(*arguments)
        learner.update_seconds -= learner.environment_seconds - environment_seconds  # The prefetched rollout.
        return self._store(rollout, update)

    def finish_pending_update(self) -> None:
        """Wait for an update that is running in the background, and store its result."""

    def wait_for_replay_writes(self) -> None:
        """Wait until no update is writing the replay buffer, which is modified in place."""
        if self._job and any(isinstance(leaf, ReplayBuffer) for leaf in jax.tree.leaves(self._learner.state)):
            wait([self._job])

    def _start_job[*Args](self, function: Callable[[*Args], _Update], *arguments: *Args) -> Future[_Update]:
        context = copy_context()  # It holds the stop timeout.
        self._job = self._thread.submit(lambda: context.run(function, *arguments))
        return self._job

    def _pop_update(self) -> _Update:
        """Wait for the running update. If there is none, return one that changes nothing."""
        if (job := self._job) is None:
            return _Update(self._learner.state, {}, None)
        wait_for_any(job)
        self._job = None
        return job.result()

    def _update(
        self,
        state: TrainState,
        experience: Experience,
        inputs: PyTree,
        on_policy_updated: Callable[[PolicyParams], None] | None = None,
    ) -> _Update:
        """If the new policy is final before the critic is, call `on_policy_updated` with it."""
        start_time, algorithm = time.perf_counter(), self._learner.algorithm
        if (split_update := algorithm.create_split_update(state, experience, inputs)) is None:
            state, metrics = algorithm.update(state, experience, inputs)
        else:
            on_policy_updated = on_policy_updated if split_update.is_policy_final else None
            # An image encoder uses every core by itself, so the policy is ready sooner if the critic waits.
            is_critic_deferred = on_policy_updated is not None and not algorithm.policy.has_only_vector_inputs
            critic_job = None if is_critic_deferred else submit_background(split_update.update_critic)
            params = split_update.update_actor()
            if on_policy_updated:
                on_policy_updated(jax.block_until_ready(params))
            if critic_job is None:
                split_update.update_critic()
            else:
                critic_job.result()
            state, metrics = split_update.finish()
        jax.block_until_ready(metrics.get("policy_loss"))  # JAX dispatches large inputs asynchronously.
        self._learner.update_seconds += (seconds := time.perf_counter() - start_time)
        self._is_update_slow = seconds > MAX_INLINE_UPDATE_SECONDS
        return _Update(state, metrics, experience)

    def _store(self, rollout: Rollout, update: _Update) -> UpdateResult:
        """Store the new state and counters in the learner, unless the update produced a NaN."""
        # Converting a JAX scalar through NumPy is three times as fast as `float` alone.
        learner, metrics = self._learner, {name: float(np.asarray(value)) for name, value in update.metrics.items()}
        arrays = (leaf for leaf in jax.tree.leaves(update.state) if not isinstance(leaf, ReplayBuffer))
        if metrics and not all(np.isfinite(array).all() for array in [list(metrics.values()), *arrays]):
            raise NotFiniteError(
                f"The gradient became NaN or infinite after step {learner.step_count:,}. Lower learning_rate, "
                "or look for very large rewards or observations."
            )
        if update.state is not learner.state:
            learner.state, learner.pending_policy_params = update.state, None
        learner.step_count += rollout.step_count
        learner.episode_count += len(rollout.episodes.returns)
        learner.update_count += update.experience is not None
        metrics |= learner.opponent_pool.pop_metrics() if learner.opponent_pool else {}
        return UpdateResult(rollout.step_count, rollout.episodes, metrics, update.experience, rollout.group_returns)


class OnlineUpdateExecutor(UpdateExecutor):
    """For an algorithm that updates after every step: reports about an episode's worth of updates as one."""

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        self._rollouts: list[Rollout] = []
        self._metrics: list[UpdateMetrics] = []

    def run_update(self, rollout: Rollout) -> UpdateResult | None:
        learner = self._learner
        if rollout.experience is None or rollout.updated_state is not None:
            return super().run_update(rollout)
        if not self._rollouts:
            self._state, self._inputs = learner.state, learner.make_update_inputs()
            self._remaining_steps, self._remaining_episodes = learner.get_online_limits()
        self._state, metrics, _ = self._update(self._state, rollout.experience, self._inputs)
        learner.pending_policy_params = self._state.policy
        self._rollouts.append(rollout._replace(experience=None))
        self._metrics.append(metrics)
        self._remaining_steps -= 1
        self._remaining_episodes -= len(rollout.episodes.returns)
        if self._remaining_steps > 0 and self._remaining_episodes > 0:
            return None
        rollouts, rows, self._rollouts, self._metrics = self._rollouts, self._metrics, [], []
        means: UpdateMetrics = {name: np.mean([np.asarray(row[name]) for row in rows]) for name in metrics}
        return self._store(_merge_rollouts(rollouts), _Update(self._state, means, rollout.experience))


class _BackgroundUpdateExecutor(UpdateExecutor):
    def finish_pending_update(self) -> None:
        if self._job:
            with abandon_after_stop(UPDATE_STOP_TIMEOUT):
                self._store(Rollout(0, Episodes.concatenate([]), None), self._pop_update())


class PipelinedUpdateExecutor(_BackgroundUpdateExecutor):
    """Each update runs during the next rollout, and takes effect when that ends, so a seed still repeats a run."""

    def run_update(self, rollout: Rollout) -> UpdateResult:
        learner = self._learner
        update = self._pop_update() if self._is_result_due(rollout) else _Update(learner.state, {}, None)
        progress, result = learner.progress, self._store(rollout, update)
        if rollout.experience is not None:
            inputs = learner.make_update_inputs(progress)
            self._start_job(self._update_in_background, learner.state, rollout.experience, inputs)
        return result

    def _is_result_due(self, rollout: Rollout) -> bool:
        return rollout.experience is not None

    def _update_in_background(self, state: TrainState, experience: Experience, inputs: PyTree) -> _Update:
        return self._update(state, experience, inputs)


class ThreadedUpdateExecutor(PipelinedUpdateExecutor):
    """ML-Agents' `threaded`: an update takes effect as soon as it is done, so a run depends on timing."""

    def _is_result_due(self, rollout: Rollout) -> bool:
        return rollout.experience is not None or (self._job is not None and self._job.done())

    def _update_in_background(self, state: TrainState, experience: Experience, inputs: PyTree) -> _Update:
        update = self._update(state, experience, inputs)
        self._learner.pending_policy_params = update.state.policy
        return update


class PolicyFirstUpdateExecutor(_BackgroundUpdateExecutor):
    """The environment waits only for the actor. It learns the same, but saves a critic one update old."""

    def run_update(self, rollout: Rollout) -> UpdateResult | None:
        if rollout.experience is None:
            return super().run_update(rollout)
        learner, previous, new_params = self._learner, self._pop_update(), Future[PolicyParams]()
        arguments = previous.state, rollout.experience, learner.make_update_inputs(), new_params.set_result
        wait_for_any(new_params, self._start_job(self._update, *arguments))
        if not new_params.done():
            return self._store(rollout, self._pop_update()._replace(experience=rollout.experience))
        state = learner.algorithm.replace_policy_params(previous.state, new_params.result())
        return self._store(rollout, _Update(state, previous.metrics, rollout.experience))

    def _pop_update(self) -> _Update:
        # The update was counted when its policy was stored.
        return super()._pop_update()._replace(experience=None)


def create_update_executor(learner: Learner, can_overlap_collection: bool = False) -> UpdateExecutor:
    if learner.is_threaded:
        return ThreadedUpdateExecutor(learner)
    if learner.algorithm.updates_in_background and can_overlap_collection:
        return PipelinedUpdateExecutor(learner)
    if learner.algorithm.is_online:
        return OnlineUpdateExecutor(learner)
    if learner.overlaps_critic_update:
        return PolicyFirstUpdateExecutor(learner)
    return UpdateExecutor(learner)


def compile_update(learner: Learner, blank_experience: Experience) -> None:
    inputs = learner.make_update_inputs()
    for job in submit_jobs(learner.algorithm.prepare_compilation(learner.state, blank_experience, inputs)):
        job.result()


def submit_jobs(jobs: Sequence[Callable[[], object]]) -> list[Future[object]]:
    return [submit_background(job) for job in jobs]


def _merge_rollouts(rollouts: list[Rollout]) -> Rollout:
    group_returns = [
        np.zeros(len(rollout.episodes.returns)) if rollout.group_returns is None else rollout.group_returns
        for rollout in rollouts
    ]
    return Rollout(
        sum(rollout.step_count for rollout in rollouts),
        Episodes.concatenate([rollout.episodes for rollout in rollouts]),
        None,
        None if rollouts[-1].group_returns is None else np.concatenate(group_returns),
    )
