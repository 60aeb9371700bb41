"""SAC against theory, and its replay buffer."""

import threading

import numpy as np
import pytest
from helpers import (
    collect_rollout,
    create_collector,
    create_learner,
    read_latest_arrays,
    train_in_memory,
    train_small_run,
)
from probes import ConstantRewardScene, Corridor, Mirror
from test_learning import export_model

from greenroom import Bounds, Branch, GreenroomError, Sensor, Spec
from greenroom.algorithms.n_step import STEP_COUNT, convert_to_n_step
from greenroom.algorithms.registry import PLAIN_SAC_SETTINGS
from greenroom.algorithms.replay_buffer import ReplayBuffer, create_blank_transition
from greenroom.algorithms.return_scale import ReturnScale
from greenroom.algorithms.sac import SAC
from greenroom.algorithms.sac_losses import compute_target_entropies
from greenroom.algorithms.sac_settings import SACSettings
from greenroom.core.transition import Episodes
from greenroom.networks.encoders import normalize_observations
from greenroom.rollout.base import Learner, Rollout
from greenroom.training.update_executor import create_update_executor

SMALL = {"hidden": [16], "minibatch": 32, "learning_rate": 0.01, "learning_starts": 256}


class OneAllowedAction(ConstantRewardScene):
    spec = Spec([Sensor("number", 1)], branches=[Branch(3)])
    limit: int = 2
    reward: float = 0.0

    def allowed(self, state):
        return np.array([1, 0, 0])


def measure_metrics(learner):
    state = learner.state
    return learner.algorithm._train_from_replay(state, state.replay, learner.make_update_inputs(), 1)[1]


def test_truncation_bootstraps_the_value():
    learner = train_in_memory(ConstantRewardScene(), "sac", 6000, discount=0.9, entropy=0, tau=0.1, **SMALL)
    assert measure_metrics(learner)["value"] == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize("variant", [{}, PLAIN_SAC_SETTINGS], ids=["default", "plain"])
def test_a_delayed_reward_is_discounted_and_termination_stops_the_bootstrap(variant):
    settings = SMALL | variant | {"discount": 0.5, "entropy": 0, "tau": 0.1, "final_learning_rate_ratio": 0}
    learner = train_in_memory(Corridor(), "sac", 6000, **settings)
    state, losses = learner.state, learner.algorithm.losses
    networks = learner.algorithm._get_networks(state)
    critics = losses.critic_layout.unpack(losses.critic_norm.fold(networks.critics, networks.critic_statistics))
    divisor = state.return_scale.divisor if state.return_scale else 1
    observations = normalize_observations(learner.state.policy.normalizer, (np.float32([[0], [1], [2]]),))
    q_values = critics(critics.torso(observations).features, np.zeros((3, 0)), np.full((3, 2), 0.5))
    assert divisor * np.asarray(q_values)[..., 0] == pytest.approx(np.array([[0.25, 0.5, 1]] * 2), abs=0.03)


@pytest.mark.parametrize("live", [False, True])
def test_hybrid_masked_actions_are_learned_and_the_entropy_converges_to_its_target(live):
    learner = train_in_memory(Mirror(), "sac", 6000, live, **SMALL)
    model = export_model(learner)
    for sign in (-1, 1):
        (continuous,), discrete = model.act([sign], mask=[1, 1, 1, 1, 0])
        assert (continuous, *discrete) == pytest.approx((4.5 + sign, int(sign > 0), 11), abs=0.25)
    assert measure_metrics(learner)["entropy"] == pytest.approx(-0.48 + 2 * 0.2 * np.log(2), abs=0.15)


def test_target_entropies_follow_the_action_count_and_the_masks():
    spec = Spec([Sensor("x", 1)], [Bounds()] * 3, [Branch(4)])
    targets = compute_target_entropies(
        spec, SACSettings(entropy_per_action=-1), np.array([[1, 1, 1, 1], [0, 1, 0, 0]], bool)
    )
    assert np.asarray(targets) == pytest.approx(np.array([[-3, 0.2 * np.log(4)], [-3, 0]]))


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_return_scale_is_a_fifth_of_the_largest_return_or_its_standard_deviation(scale):
    rewards, never = np.full((500, 2), scale, np.float32), np.zeros((500, 2), bool)
    assert ReturnScale.create().update(0 * rewards, never, 0.9).divisor == 1
    assert ReturnScale.create().update(rewards, never, 0.9).divisor / scale == pytest.approx(10 / 5)
    assert ReturnScale.create().update(rewards * [1, -1], ~never, 0.9).divisor / scale == pytest.approx(1)


def test_n_step_transitions_stop_at_the_end_of_a_segment_and_of_the_rollout():
    batch = ReplayBuffer.create(create_blank_transition(ConstantRewardScene.spec, 0), 6, 1).storage
    batch.rewards["game"][:, 0], batch.next_observations[0][:, 0, 0] = 8 * np.arange(1, 7), np.arange(6)
    batch.terminal[1] = batch.is_segment_end[1] = True
    converted = convert_to_n_step(batch, 3, 0.5)
    assert converted.rewards["game"].ravel().tolist() == [8 + 8, 16, 24 + 16 + 10, 32 + 20 + 12, 40 + 24, 48]
    assert converted.rewards[STEP_COUNT].ravel().tolist() == [2, 1, 3, 3, 2, 1]
    assert converted.next_observations[0].ravel().tolist() == [1, 1, 4, 5, 5, 5]
    assert converted.terminal.ravel().tolist() == [True, True, False, False, False, False]


def test_rewards_of_any_scale_give_the_same_policy():
    learner = create_learner(Mirror().spec, "sac", 16, 6000, **SMALL)
    collector = create_collector(Mirror(), learner, 16, False)
    batches = [collect_rollout(collector, learner).experience for _ in range(6)]

    def train_policy(scale):
        state = learner.algorithm.init_state(np.random.default_rng(0))
        for batch in batches:
            scaled = batch._replace(rewards={"game": np.asarray(batch.rewards["game"]) * np.float32(scale)})
            state, metrics = learner.algorithm.update(state, scaled, learner.make_update_inputs())
        return np.asarray(state.policy.weights), metrics["value"] / scale

    expected_weights, expected_value = train_policy(1)
    for scale in (2.0**-30, 2.0**30):
        weights, value = train_policy(scale)
        assert np.array_equal(weights, expected_weights) and value == expected_value


def test_masked_actions_do_not_enter_the_value_at_a_truncation():
    learner = train_in_memory(OneAllowedAction(), "sac", 3000, live=True, discount=0.9, **SMALL | {"entropy": 0.3})
    assert measure_metrics(learner)["value"] == pytest.approx(0, abs=0.05)


def test_background_update_overlaps_collection_and_takes_effect_after_one_rollout():
    release = threading.Event()

    class CountingAlgorithm:
        updates_in_background = True

        def make_update_inputs(self, progress, rng):
            return None

        def create_split_update(self, *arguments):
            return None

        def update(self, state, experience, inputs):
            assert release.wait(30)
            return state + experience, {}

    learner = Learner(CountingAlgorithm(), 0, seed=0, step_budget=100)
    executor, episodes = create_update_executor(learner, can_overlap_collection=True), Episodes.concatenate([])
    executor.run_update(Rollout(1, episodes, 1))  # It returns although the update is blocked.
    release.set()
    executor._job.result()
    executor.run_update(Rollout(1, episodes, None))
    assert learner.state == 0  # A finished update still waits for the next rollout, so timing changes nothing.
    executor.run_update(Rollout(1, episodes, 10))
    assert learner.state == 1
    executor.finish_pending_update()
    assert (learner.state, learner.update_count, learner.step_count) == (11, 2, 3)


def test_an_unbounded_action_is_rejected():
    with pytest.raises(GreenroomError, match="both bounds"):
        SAC(Spec([Sensor("x", 1)], [Bounds(0, np.inf)]), SACSettings(), 1)


@pytest.mark.parametrize(("capacity", "expected"), [(5, [2, 3, 4, 5, 6]), (3, [4, 5, 6]), (9, [2, 3, 4, 5, 6])])
def test_the_replay_buffer_keeps_the_newest_transitions_when_its_capacity_changes(capacity, expected):
    transition = create_blank_transition(ConstantRewardScene.spec, 0)
    replay, window = ReplayBuffer.create(transition, 5, 1), ReplayBuffer.create(transition, 1, 1).storage
    for reward in range(7):
        window.rewards["game"][:] = reward
        replay = replay.add(window)
    restored = ReplayBuffer.create(transition, capacity, 1).from_arrays(replay.to_arrays())
    assert sorted(set(restored.sample(np.linspace(0, 0.999, 50)).rewards["game"])) == expected


def test_a_resumed_run_equals_an_uninterrupted_one_including_replay_and_entropy_coefficient():
    options = {"algo": "sac", "memory": 4, "sequence": 4, "replay": 700, "schedule": "constant", **SMALL}
    train_small_run("pendulum", "uninterrupted", steps=2048, **options)
    train_small_run("pendulum", steps=1024, **options)
    train_small_run("pendulum", steps=2048, resume=True)
    expected, resumed = read_latest_arrays("uninterrupted"), read_latest_arrays("run")
    del expected["best_model"]
    assert {"train_state/log_entropy_weights", "train_state/replay/0"} < expected.keys()
    assert all(np.array_equal(array, resumed[name]) for name, array in expected.items())
    train_small_run("pendulum", steps=2200, resume=True, save_replay=False)
    assert not any("replay" in name for name in read_latest_arrays())
