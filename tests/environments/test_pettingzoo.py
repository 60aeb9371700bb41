"""The PettingZoo adapter: its contract, action masks, zero-sum games, opponents and fresh evaluation games."""

import random
import sys
import time
from contextlib import closing

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils import EzPickle
from helpers import train_small_run
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

import greenroom
from greenroom import GreenroomError, HeuristicBrain, RandomBrain
from greenroom.core.errors import ZeroSumChange
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.environments.pettingzoo import zero_sum
from greenroom.environments.registry import find_target
from greenroom.rollout.episode_runner import evaluate_brain
from greenroom.training.config_layers import read_saved_settings
from greenroom.training.run_directory import RunDirectory


class Bids(ParallelEnv):
    """Each agent bids 0 to 3 for `length` steps. By default its reward is its bid."""

    metadata = {}
    possible_agents = ["agent_0", "agent_1"]
    length = 3

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents, self.step_count = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def compute_rewards(self, bids):
        return bids

    def step(self, actions):
        self.step_count += 1
        rewards = dict(zip(actions, self.compute_rewards(list(map(float, actions.values()))), strict=True))
        truncations = dict.fromkeys(actions, self.step_count >= self.length)
        self.agents = [agent for agent in actions if not truncations[agent]]
        return dict.fromkeys(actions, 0), rewards, dict.fromkeys(actions, False), truncations, {}


def create_game(**members):
    return type("Game", (Bids,), members)


def replace_result(index, replace_value):
    def step(self, actions):
        result = list(Bids.step(self, actions))
        result[index] = replace_value(result[index])
        return tuple(result)

    return create_game(step=step)


def compute_margins(self, bids):
    return [bids[0] - bids[1], bids[1] - bids[0]]


def create_target(game):
    return closing(find_target(game).create_target({}, 0))


def bid_highest(observation, mask):
    return int(np.flatnonzero(mask)[-1])


def evaluate_highest_bids(game, **options):
    return greenroom.evaluate(game, brain=bid_highest, episodes=8, **options)


class EarlyExit(Bids):
    """`agent_0` terminates after 1 step and `agent_1` after 3, and both stay in `agents`."""

    def step(self, actions):
        self.step_count += 1
        terminations = {"agent_0": True, "agent_1": self.step_count == 3}
        assert list(actions) == self.agents[self.step_count > 1 :]
        return dict.fromkeys(self.agents, 0), self.compute_rewards(actions), terminations, {}, {}


def test_terminated_agents_that_stay_in_agents_play_no_more():
    assert evaluate_highest_bids(EarlyExit).score == (3 + 9) / 2
    with create_target(EarlyExit) as target, target.create_training_environment(2) as environment:
        brain, turn, slots = RandomBrain().attach(target.spaces), environment.reset(0)[DEFAULT_BEHAVIOR], []
        for _ in range(4):
            turn = environment.step({DEFAULT_BEHAVIOR: brain.decide(turn.requests)})[DEFAULT_BEHAVIOR]
            slots.append(turn.requests.slots.tolist())
    assert slots == [[1], [1], [0, 1], [1]]


def reset(self):
    return Bids.reset(self)


def share_total(self, bids, total=[0]):  # noqa: B006 (the shared state under test)
    total[0] = sum(bids) + (total[0] if self.step_count > 1 else 0)
    return [total[0]] * 2


@pytest.mark.parametrize(
    ("game", "expected_message"),
    [
        (create_game(step=lambda self, actions: Bids.step(self, actions)[:4]), r"step\(\) returned 4 values.*trunc"),
        (create_game(reset=lambda self, seed: Bids.reset(self)[0]), r"reset\(\) returned .*\(observations, infos\)"),
        (create_game(reset=reset), "Expected the signature reset"),
        (create_game(reset=lambda self, seed: ({}, {})), "left `agents` unset or empty"),
        (create_game(action_space=spaces.Discrete(4)), r"Expected a method action_space\(self, agent\)"),
        (create_game(action_mask=lambda self, agent, board: None), r"Expected action_mask\(self, agent\)"),
        (create_game(step=lambda self, actions: sys.exit(0)), r"sys.exit\(0\)"),
        (create_game(compute_rewards=share_total), "share state"),
        (replace_result(1, lambda rewards: 1.0), r"1.0 \(float\) as rewards. Expected a dict"),
        (replace_result(1, dict.fromkeys), "None .* as the reward"),
        (replace_result(2, lambda flags: False), "as terminations. Expected a dict"),
        (replace_result(2, lambda flags: dict.fromkeys(flags, np.ones(2))), "as a termination"),
        (replace_result(4, lambda infos: {"agent_0": {"is_success": [1, 0]}}), "is_success"),
        (
            type("Game", (EarlyExit,), {"compute_rewards": lambda self, bids: {a: bids[a] for a in self.agents}}),
            r"\['agent_0'\] are still in `agents`.*KeyError",
        ),
        (
            type("Game", (EarlyExit,), {"compute_rewards": lambda self, bids: dict.fromkeys(self.agents, 1)}),
            r"\['agent_0'\] are still in `agents`.*a reward of 1",
        ),
    ],
)
def test_contract_check_names_the_fault(game, expected_message):
    with pytest.raises(GreenroomError, match=expected_message):
        create_target(game)


def test_unambiguous_deviations_from_the_api_work():
    assert evaluate_highest_bids(replace_result(4, lambda infos: None)).score == 9
    assert evaluate_highest_bids(replace_result(2, lambda flags: {"__all__": True})).score == 3
    infos = {agent: {"is_success": np.array([True])} for agent in Bids.possible_agents}
    assert evaluate_highest_bids(replace_result(4, lambda _: infos)).success_rate == 1


MASKS = {"agent_0": np.array([1, 1, 0, 0], np.int8), "agent_1": np.array([1, 0, 1, 0], np.int8)}


class ObservedMasks(Bids):
    def observation_space(self, agent):
        return spaces.Dict(action_mask=spaces.MultiBinary(4))

    def reset(self, seed=None, options=None):
        return {agent: {"action_mask": mask} for agent, mask in MASKS.items()}, super().reset()[1]

    def step(self, actions):
        return {agent: {"action_mask": mask} for agent, mask in MASKS.items()}, *super().step(actions)[1:]


@pytest.mark.parametrize(
    "game",
    [
        ObservedMasks,
        create_game(action_mask=lambda self, agent: MASKS[agent]),
        create_game(action_masks=lambda self: MASKS),
        create_game(action_masks=lambda self: np.stack(list(MASKS.values()))),
        create_game(action_masks=MASKS),
        lambda: BaseParallelWrapper(create_game(action_masks=lambda self, agent: MASKS[agent])()),
    ],
)
def test_masks_apply_to_requests_and_to_truncations(game):
    assert evaluate_highest_bids(game).score == 3 * (1 + 2) / 2
    with create_target(game) as target, target.create_training_environment(2) as environment:
        brain, turn = RandomBrain().attach(target.spaces), environment.reset(0)[DEFAULT_BEHAVIOR]
        while not turn.endings:
            turn = environment.step({DEFAULT_BEHAVIOR: brain.decide(turn.requests)})[DEFAULT_BEHAVIOR]
    np.testing.assert_array_equal(turn.endings.masks, list(MASKS.values()))


class Weighted(Bids, EzPickle):
    def __init__(self):
        EzPickle.__init__(self)
        self.weights = np.ones(2)

    def compute_rewards(self, bids):
        return self.weights * bids


def test_copies_keep_the_changes_to_an_instance():
    game = Weighted()
    game.weights[:] = 10
    assert evaluate_highest_bids(game).score == 90


@pytest.mark.parametrize(
    ("game", "options"),
    [
        (create_game(compute_rewards=lambda self, bids: [random.random(), np.random.rand()]), {}),
        (create_game(compute_rewards=compute_margins, length=20), {"opponent": "random"}),
    ],
)
def test_evaluation_depends_on_the_seed_and_nothing_else(game, options):
    first, repeated, other = (evaluate_highest_bids(game, seed=seed, **options).score for seed in (1, 1, 2))
    assert first == repeated != other


def test_every_batch_has_new_games_against_a_random_opponent():
    digits = create_game(length=12, compute_rewards=lambda self, bids: [bid * 4**self.step_count for bid in bids[::-1]])
    with create_target(digits) as target:
        target.assign_teams()
        brain = HeuristicBrain(bid_highest).attach(target.spaces)
        with target.create_evaluation_environment(8) as environment:
            first, second, repeated = (
                evaluate_brain(brain, environment, 40, np.random.default_rng(seed), 100).episodes.returns.tolist()
                for seed in (1, 2, 1)
            )
    assert len({*first, *second}) == 80
    assert first == repeated


@pytest.mark.parametrize(
    ("compute_rewards", "expected"),
    [
        (compute_margins, True),
        (lambda self, bids: [1e-9 * margin for margin in compute_margins(self, bids)], True),
        (lambda self, bids: [bids[0] > bids[1], bids[0] <= bids[1]], True),
        (lambda self, bids: [0, 0], False),
        (lambda self, bids: [-1, -2], False),
        (lambda self, bids: [min(bids) == 3] * 2, False),
        (lambda self, bids: [margin + (min(bids) == 3) for margin in compute_margins(self, bids)], False),
        (lambda self, bids: [bid // 2 * 2 - 1 for bid in bids], False),
    ],
)
def test_zero_sum_detection(compute_rewards, expected):
    with create_target(create_game(compute_rewards=compute_rewards, length=1)) as target:
        assert target.is_zero_sum() == expected


def test_random_play_of_a_game_without_rewards_takes_a_fixed_number_of_steps():
    calls = []
    with create_target(create_game(compute_rewards=lambda self, bids: calls.append(bids) or [0, 0])) as target:
        calls.clear()
        assert not target.is_zero_sum()
    assert len(calls) == zero_sum.MAX_PROBE_STEPS


def test_zero_sum_game_is_detected_before_it_ends():
    with create_target(create_game(compute_rewards=compute_margins, length=10**6)) as target:
        assert target.is_zero_sum()
        target.assign_teams()
        assert target.team_count == 2


def test_teams_are_inferred_from_returns_where_names_give_one_team():
    game = create_game(
        possible_agents=[f"agent_{index}" for index in range(4)],
        compute_rewards=lambda self, bids: compute_margins(self, bids) * 2,
    )
    assert greenroom.inspect(game)["game"] == {"teams": {"agent_0": 0, "agent_1": 1, "agent_2": 0, "agent_3": 1}}


def create_sparse_game(is_zero_sum):
    """Random play almost never bids 3 for 12 steps, which wins from the other agent, or else earns a shared bonus."""

    def compute_rewards(self, bids):
        self.total = bids[0] + (self.total if self.step_count > 1 else 0)
        bonus = float(self.total == 36)
        return [bonus, -bonus] if is_zero_sum else [margin + bonus for margin in compute_margins(self, bids)]

    return create_game(compute_rewards=compute_rewards, length=12)


@pytest.mark.parametrize("is_zero_sum", [True, False])
def test_training_games_correct_the_result_of_random_play(is_zero_sum):
    with create_target(create_sparse_game(is_zero_sum)) as target:
        assert target.is_zero_sum() != is_zero_sum
        target.monitor_zero_sum()
        brain = HeuristicBrain(bid_highest).attach(target.spaces)
        with target.create_training_environment(64) as environment, pytest.raises(ZeroSumChange) as change:
            evaluate_brain(brain, environment, 64, np.random.default_rng(0), 100)
    assert change.value.is_zero_sum == is_zero_sum


@pytest.mark.long
def test_zero_sum_game_trains_by_self_play_and_resumes_as_it_was():
    game, options = create_game(compute_rewards=compute_margins), {"hidden": [8], "learning_rate": 0.01}
    # A bid of 3 beats a random one by 1.5 in each of 3 steps.
    assert train_small_run(game, steps=4096, final_episodes=400, **options).score == pytest.approx(4.5, abs=0.4)
    assert train_small_run(game, "joint", steps=1, self_play=False, **options).score == 0
    assert train_small_run(game, "joint", resume=True, steps=4096).score == 0


@pytest.mark.long
def test_run_switches_to_self_play_when_training_shows_a_zero_sum_game(monkeypatch):
    monkeypatch.setattr(zero_sum, "MAX_PROBE_STEPS", 1)
    game = create_game(compute_rewards=compute_margins)
    result = train_small_run(game, steps=4096, hidden=[8], learning_rate=0.01, final_episodes=400)
    assert result.score == pytest.approx(4.5, abs=0.4)
    assert read_saved_settings(RunDirectory("run"))["self_play"]


@pytest.mark.long
def test_run_leaves_self_play_when_training_finds_a_shared_bonus():
    result = train_small_run(create_sparse_game(is_zero_sum=False), steps=16384, hidden=[8], learning_rate=0.01)
    assert (result.score, greenroom.evaluate("run", on=create_sparse_game(is_zero_sum=False)).score) == (1, 1)
    assert read_saved_settings(RunDirectory("run"))["self_play"] is None


@pytest.mark.long
def test_opponent_is_a_model_of_another_behavior():
    game = create_game(
        possible_agents=["red", "blue"],
        action_space=lambda self, agent: spaces.Discrete(4 if agent == "red" else 2),
        compute_rewards=compute_margins,
    )
    train_small_run(game, steps=4096, hidden=[8], learning_rate=0.01)
    assert greenroom.evaluate("run/red", on=game, opponent="run/blue", episodes=4).score == 6
    assert greenroom.evaluate("run/blue", on=lambda: game(), opponent="run/red", episodes=4).score == -6
    with pytest.raises(GreenroomError, match="opposing behavior blue"):
        greenroom.evaluate("run/red", on=game, opponent="run/red")


def test_opponent_need_only_fit_the_opposing_behavior():
    class BlueBrain(HeuristicBrain):
        def attach(self, spaces, environment_name=""):
            if spaces.spec.choices != 2:
                raise GreenroomError("It does not fit.")
            return super().attach(spaces)

    game = create_game(
        action_space=lambda self, agent: spaces.Discrete(4 if agent == "agent_0" else 2),
        compute_rewards=compute_margins,
    )
    assert evaluate_highest_bids(game, opponent=BlueBrain(bid_highest)).score == 3 * (3 - 1)


@pytest.mark.parametrize(("command", "options"), [(greenroom.evaluate, {}), (greenroom.play, {"record": "a.demo"})])
def test_eval_and_play_time_out_a_hung_step(command, options):
    def compute_rewards(self, bids):
        time.sleep(30 * (self.step_count == 100))
        return bids

    game = create_game(compute_rewards=compute_rewards, length=100)
    with pytest.raises(GreenroomError, match=r"step\(\) has not returned for 0.2 s"):
        command(game, brain="random", set={"game_timeout": 0.2}, **options)
