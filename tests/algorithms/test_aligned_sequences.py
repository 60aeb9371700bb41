"""Sequences that begin at episode starts, and the buffer that counts them as ML-Agents does."""

import jax
import numpy as np
import pytest
from helpers import collect_rollout, create_collector, create_learner, update_learner
from test_memory import RECURRENT_SETTINGS, MultiStepMirror

from greenroom.algorithms.batching import count_steps_in_segment, draw_aligned_windows, flatten_time_axis
from greenroom.algorithms.critic import StateValueCritic
from greenroom.core.spec import EXTRINSIC_REWARD, Action
from greenroom.core.transition import Decisions
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.rollout.reward_shaping import RewardShaping
from greenroom.rollout.trajectory_buffer import TrajectoryBuffer

IS_SEGMENT_END = np.array([[0, 0, 1, 0, 0, 0], [1, 0, 0, 0, 0, 1]], bool).T


def test_steps_are_counted_from_each_segment_start():
    assert np.asarray(count_steps_in_segment(IS_SEGMENT_END)).T.tolist() == [[0, 1, 2, 0, 1, 2], [0, 0, 1, 2, 3, 4]]


def test_windows_start_at_multiples_of_their_length_and_continue_into_the_next_column():
    (windows,) = draw_aligned_windows(IS_SEGMENT_END, 3, 1, 5, np.random.default_rng(0))
    assert sorted(windows.tolist()) == [[0, 2, 4], [1, 3, 5], [3, 5, 7], [6, 8, 10], [9, 11, 0]]


def play_until_full(buffer, episode_lengths, abandon_at=None):
    """Each agent observes its step in the episode, and is rewarded with its slot. Return the number of steps."""
    slots, steps = np.arange(len(episode_lengths)), np.zeros(len(episode_lengths), np.float32)
    masks, empty = np.ones((len(slots), 2), bool), np.zeros((len(slots), 0))
    for step_count in range(100):
        has_ended = steps == episode_lengths
        ended = slots[has_ended]
        endings = Endings(ended, (steps[ended, None],), 1.0 * ended, has_ended[ended], np.zeros(len(ended)))
        steps = np.where(has_ended, 0, steps)
        abandoned = slots if step_count == abandon_at else None
        buffer.record_turn(Turn(endings, Requests(slots, (steps[:, None],), 1.0 * slots, masks), abandoned))
        if buffer.is_full:
            return step_count
        buffer.record_decisions(slots, Decisions((steps[:, None],), masks, Action(empty, empty), empty))
        steps = steps + 1
    return None


def create_buffer(horizon=64):
    return TrajectoryBuffer(8, 1, RewardShaping(), None, sequence_length=4, horizon=horizon)


def test_short_episodes_count_as_whole_sequences_and_are_repeated_while_open_ones_wait():
    buffer = create_buffer()
    assert play_until_full(buffer, [3, 2, 50]) == 3
    experience = buffer.pop_experience()
    assert experience.observations[0].ravel().tolist() == [0, 1, 2, 0, 1, 0, 1, 2]
    assert experience.rewards[EXTRINSIC_REWARD].ravel().tolist() == [0, 0, 0, 1, 1, 0, 0, 0]
    assert np.flatnonzero(experience.is_segment_end).tolist() == [2, 4, 7]
    assert not buffer.is_full


def test_a_long_trajectory_is_split_between_rollouts_at_a_sequence_boundary():
    buffer = create_buffer()
    assert play_until_full(buffer, [14]) == 14
    assert buffer.pop_experience().observations[0].ravel().tolist() == list(range(8))
    assert buffer.pop_experience().observations[0].ravel().tolist() == [8, 9, 10, 11, 12, 13, 8, 9]


def test_a_trajectory_closes_at_the_horizon_or_when_its_agent_is_abandoned():
    buffer = create_buffer(horizon=3)
    assert play_until_full(buffer, [50]) == 6
    assert np.flatnonzero(buffer.pop_experience().is_segment_end).tolist() == [5]
    assert play_until_full(create_buffer(), [50, 50], abandon_at=3) == 3


@pytest.mark.long
def test_the_critic_carries_its_own_recurrent_state_across_windows():
    scene = MultiStepMirror()
    learner = create_learner(scene.spec, agents=4, rollout=16, learning_rate=0.1, **RECURRENT_SETTINGS)
    collector, algorithm = create_collector(scene, learner, 4, live=False), learner.algorithm
    for _ in range(2):
        experience = update_learner(learner, collect_rollout(collector, learner)).experience
    state = learner.state
    _, _, critic_memory, *_ = algorithm.jitted_compute_advantages(state, experience, learner.make_update_inputs())
    # The reference unrolls each column as a single window.
    columns = flatten_time_axis(jax.tree.map(lambda array: np.asarray(array).swapaxes(0, 1), experience))
    critic = StateValueCritic(algorithm.policy, algorithm.settings, 1, window_length=16)
    expected = np.asarray(jax.jit(critic.estimate_values)(state.critic, state.policy, columns).memory)
    expected = expected.reshape(4, 16, -1).swapaxes(0, 1)[:-1]
    is_continued = ~np.asarray(experience.is_segment_end)[:-1]
    assert is_continued[7].any()
    actual = np.asarray(critic_memory).reshape(16, 4, -1)[1:]
    assert actual[is_continued] == pytest.approx(expected[is_continued], abs=1e-5)
