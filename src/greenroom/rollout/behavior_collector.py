"""Selects the actions of one behavior's agents in one batch, and records their transitions and episodes."""

import jax
import numpy as np

from greenroom.core.errors import NotFiniteError
from greenroom.core.spec import Action
from greenroom.core.transition import Episodes, Experience
from greenroom.core.turn import Requests, Turn, merge_actions, select_agents
from greenroom.networks.policy import PolicyParams
from greenroom.rollout.base import Learner, Rollout
from greenroom.rollout.camera_check import CameraCheck
from greenroom.rollout.episode_statistics import EpisodeStatistics
from greenroom.rollout.group_tracker import GroupTracker
from greenroom.rollout.policy_runner import PolicyRunner
from greenroom.rollout.rollout_buffer import RolloutBuffer
from greenroom.rollout.self_play import League, SelfPlayBehavior
from greenroom.rollout.trajectory_buffer import TrajectoryBuffer


class BehaviorCollector:
    def __init__(self, learner: Learner, rng: np.random.Generator, league: League | None = None) -> None:
        algorithm, spec = learner.algorithm, learner.algorithm.policy.spec
        self._learner, self._policy_runner = learner, PolicyRunner(algorithm.policy, rng)
        groups = GroupTracker(spec) if algorithm.uses_groups else None
        arguments = algorithm.rollout_length, algorithm.agent_count, learner.reward_shaping, groups
        # Only if steps count as they are taken, as in `learn`, may a rollout hold fewer of them than its size.
        lengths = algorithm.get_trajectory_lengths() if learner.report_interval else None
        self._buffer = TrajectoryBuffer(*arguments, *lengths) if lengths else RolloutBuffer(*arguments)
        pool = learner.opponent_pool
        self._self_play = SelfPlayBehavior(pool, league or League(rng)) if pool else None
        self._statistics = EpisodeStatistics()
        self._group_statistics: EpisodeStatistics | None = None
        self._camera_check = CameraCheck(spec)
        self._initial_params = learner.policy_params
        self._initial_params_on_device: PolicyParams = jax.device_put(self._initial_params)
        self._reported_step_count = 0
        self._episodes: list[Episodes] = []
        self._group_returns: list[np.ndarray] = []

    def record_turn(self, turn: Turn) -> None:
        learning_turn, was_learning = turn, None
        if self._self_play:
            learning_turn, was_learning = self._self_play.record_turn(turn, self._get_params())
        self._buffer.record_turn(learning_turn)
        self._policy_runner.record_turn(turn)
        self._camera_check.check_frames(turn.requests, self._buffer.is_full)
        if self._group_statistics is None and turn.requests.groups is not None and turn.requests.groups.any():
            self._group_statistics = self._statistics.copy_for_group_rewards()
            self._group_returns = [np.zeros(len(episodes.returns)) for episodes in self._episodes]
        finished = self._statistics.record_turn(turn)
        finished_groups = self._group_statistics.record_turn(turn) if self._group_statistics else None
        if finished:
            slots, episodes = finished
            counted = slice(None) if was_learning is None else was_learning[slots]
            self._episodes.append(episodes.select(counted))
            self._group_returns += [finished_groups[1].returns[counted]] if finished_groups else []

    def select_actions(self, requests: Requests) -> Action:
        if self._self_play is None or (is_learning := self._self_play.is_learning(requests.slots)).all():
            return self._select_learner_actions(requests)
        opponent_params = self._self_play.opponent_pool.opponent or self._get_params()
        _, opponent_actions = self._policy_runner.sample_actions(
            opponent_params, select_agents(requests, ~is_learning), self._learner.is_greedy
        )
        learner_actions = self._select_learner_actions(select_agents(requests, is_learning))
        return merge_actions(is_learning, learner_actions, opponent_actions)

    def pop_rollout(self) -> Rollout | None:
        """Return a rollout if the buffer holds a full batch or a report is due."""
        learner, interval = self._learner, self._learner.report_interval
        experience = self._buffer.pop_experience() if self._buffer.is_full else None
        unreported_count = self._buffer.step_count - self._reported_step_count
        if experience is None and (interval is None or unreported_count < interval):
            return None
        step_count = unreported_count if interval else learner.algorithm.rollout_length * learner.algorithm.agent_count
        self._reported_step_count += step_count
        episodes = Episodes.concatenate(self._episodes)
        group_returns = np.concatenate([np.zeros(0), *self._group_returns]) if self._group_statistics else None
        self._episodes, self._group_returns = [], []
        return Rollout(step_count, episodes, experience if learner.is_learning else None, group_returns)

    def create_blank_experience(self, requests: Requests) -> Experience:
        """Return zeros in the shape of a batch. This also compiles the policy, without using the run's generator."""
        algorithm = self._learner.algorithm
        runner = PolicyRunner(algorithm.policy, np.random.default_rng(0))
        decisions, _ = runner.sample_actions(self._get_params(), requests)
        flags = np.zeros(0, bool)
        row = decisions.to_experience(np.zeros(0, np.float32), requests.observations, requests.masks, flags, flags)
        if algorithm.uses_groups:
            groups = GroupTracker(algorithm.policy.spec)
            _, after_requests = groups.record_turn(Turn(None, requests))
            row = row._replace(
                teammates=groups.record_actions(requests.slots, decisions.action),
                next_teammates=after_requests[0] if after_requests else None,
            )
        shape = algorithm.rollout_length, algorithm.agent_count
        blank: Experience = jax.tree.map(lambda column: np.zeros((*shape, *column.shape[1:]), column.dtype), row)
        return blank

    def _select_learner_actions(self, requests: Requests) -> Action:
        decisions, actions = self._policy_runner.sample_actions(self._get_params(), requests, self._learner.is_greedy)
        if not np.isfinite(np.asarray(decisions.log_probabilities)).all():
            raise NotFiniteError(
                f"The policy gave a NaN action after step {self._learner.step_count:,}, so its gradient has diverged. "
                "Lower learning_rate, or look for very large rewards or observations."
            )
        self._buffer.record_decisions(requests.slots, decisions)
        return actions

    def _get_params(self) -> PolicyParams:
        """Initial and restored parameters are NumPy arrays, which would be transferred at every step."""
        params = self._learner.policy_params
        return self._initial_params_on_device if params is self._initial_params else params
