"""POCA's value and counterfactual baseline, on a cooperative game whose true values are known."""

import numpy as np
import pytest
from probes import ConstantRewardScene

from greenroom import GreenroomError
from greenroom.algorithms.batching import flatten_time_axis
from greenroom.algorithms.poca import POCA
from greenroom.algorithms.ppo_settings import PPOSettings
from greenroom.core.spec import EXTRINSIC_REWARD, Action
from greenroom.core.transition import Experience, Teammates

# Each of three states, with each of the four joint actions of an agent and its teammate.
STATES, AGENT_ACTIONS, TEAMMATE_ACTIONS = np.indices((3, 2, 2)).reshape(3, -1)
UPDATE_COUNT = 60


def create_experience():
    """Return `[12, 1, ...]` transitions, in each of which the agent terminates.

    State 0: both terminate, and the reward is the agent's action plus twice the teammate's.
    State 1: the reward is 0, and the teammate continues alone in state 2.
    State 2: there is no teammate, and the reward is 4.
    """
    observations, next_observations = (np.float32(states).reshape(-1, 1, 1) for states in (STATES, STATES + 1))
    rewards = np.choose(STATES, [AGENT_ACTIONS + 2 * TEAMMATE_ACTIONS, 0, 4])
    masks, is_done = np.ones((12, 1, 2), bool), np.ones((12, 1), bool)
    teammate_action = Action(np.zeros((12, 1, 1, 0), np.float32), np.int32(TEAMMATE_ACTIONS).reshape(-1, 1, 1, 1))
    return Experience(
        observations=(observations,),
        masks=masks,
        action=Action(np.zeros((12, 1, 0), np.float32), np.int32(AGENT_ACTIONS).reshape(-1, 1, 1)),
        log_probabilities=np.full((12, 1, 1), np.log(0.5), np.float32),
        memory=None,
        teammates=Teammates((observations[:, :, None],), (STATES < 2).reshape(-1, 1, 1), teammate_action),
        rewards={EXTRINSIC_REWARD: np.float32(rewards)[:, None]},
        next_observations=(next_observations,),
        next_masks=masks,
        terminal=is_done,
        is_segment_end=is_done,
        next_teammates=Teammates((next_observations[:, :, None],), (STATES == 1).reshape(-1, 1, 1)),
    )


def test_the_value_credits_an_agent_that_left_and_the_baseline_marginalizes_only_its_action():
    settings = PPOSettings(rollout=12, hidden=[16], discount=0.5, learning_rate=0.01)
    poca, rng, experience = POCA(ConstantRewardScene.spec, settings, 1), np.random.default_rng(0), create_experience()
    state = poca.init_state(rng)
    for update_index in range(UPDATE_COUNT):
        state, _ = poca.update(state, experience, poca.make_update_inputs(update_index / UPDATE_COUNT, rng))

    estimates = poca.critic.estimate_values(state.critic, state.policy, flatten_time_axis(experience))
    expected_baselines = np.choose(STATES, [0.5 + 2 * TEAMMATE_ACTIONS, 0.5 * 4, 4])
    assert np.ravel(estimates.values) == pytest.approx(np.choose(STATES, [1.5, 0.5 * 4, 4]), abs=0.05)
    assert np.ravel(estimates.baselines) == pytest.approx(expected_baselines, abs=0.05)
    assert np.array_equal(estimates.terminated, STATES != 1)

    # The teammate's action changes the reward more than the agent's does, yet it does not reach the advantages.
    advantages, *_ = poca.jitted_compute_advantages(state, experience, poca.make_update_inputs(1, rng))
    contributions = np.where(STATES == 0, AGENT_ACTIONS - 0.5, 0)
    assert np.asarray(advantages) == pytest.approx(contributions / contributions.std(), abs=0.15)


def test_a_shared_critic_is_rejected():
    with pytest.raises(GreenroomError, match="shared_critic"):
        POCA(ConstantRewardScene.spec, PPOSettings(shared_critic=True), 1)
