"""Groups, self-play and PettingZoo."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import list_checkpoints, read_metric_rows, train_small_run
from toy_zoo import Signals

import greenroom
from greenroom import Arena, Bounds, Branch, GreenroomError, Outcome, Sensor, Spec
from greenroom.core.spec import Action
from greenroom.core.transition import Decisions
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.rollout.group_tracker import GroupTracker
from greenroom.rollout.reward_shaping import RewardShaping
from greenroom.rollout.rollout_buffer import RolloutBuffer
from greenroom.rollout.self_play import League, OpponentPool, SelfPlayBehavior, SelfPlaySettings
from greenroom.training.checkpoint import read_checkpoint, write_checkpoint

SPEC = Spec([Sensor("x", 1)], [Bounds()])


def create_requests(slots, observations=None, rewards=0, groups=0, teams=0, group_rewards=0):
    slots, observations, rewards, group_rewards, groups, teams = np.broadcast_arrays(
        np.array(slots, int), slots if observations is None else observations, rewards, group_rewards, groups, teams
    )
    masks = np.ones((len(slots), 0), bool)
    return Requests(
        slots, (observations[:, None].astype(np.float32),), 1.0 * rewards, masks, 1.0 * group_rewards, groups, teams
    )


def create_endings(slots, observations=None, rewards=0, terminal=True):
    requests = create_requests(slots, observations, rewards)
    return Endings(*requests[:3], np.full(len(slots), terminal), np.full(len(slots), np.nan), requests.group_rewards)


def test_transitions_hold_teammates_and_a_terminated_agent_sees_the_remaining_ones():
    buffer = RolloutBuffer(5, 1, RewardShaping(), GroupTracker(SPEC))
    for turn in (
        Turn(None, create_requests([0, 1, 2], [10, 11, 12], groups=[7, 7, 8])),
        Turn(
            create_endings([0], [20], rewards=-1),
            create_requests([1, 2], [21, 22], rewards=[2, 50], groups=[7, 8], group_rewards=[4, 0]),
        ),
        Turn(create_endings([1, 2], [31, 32], rewards=8, terminal=False), create_requests([])),
    ):
        buffer.record_turn(turn)
        slots, (observations,), _, masks, *_ = turn.requests
        action = Action(-observations, np.zeros((len(slots), 0), int))
        buffer.record_decisions(slots, Decisions((observations,), masks, action, observations))
    experience = buffer.pop_experience()
    teammates, next_teammates = experience.teammates, experience.next_teammates

    def get_first_teammate(values, is_present):
        return (values[:, 0, 0, 0] * is_present[:, 0, 0]).tolist()

    assert experience.observations[0].ravel().tolist() == [10, 11, 21, 12, 22]
    assert get_first_teammate(teammates.observations[0], teammates.present) == [11, 10, 0, 0, 0]
    assert get_first_teammate(teammates.action.continuous, teammates.present) == [-11, -10, 0, 0, 0]
    assert get_first_teammate(next_teammates.observations[0], next_teammates.present) == [21, 0, 0, 0, 0]
    assert experience.rewards["game"].ravel().tolist() == [-1 + 2, 2 - 1 + 4, 8, 50, 8]


@pytest.mark.long
def test_poca_learns_the_sacrifice_that_independent_ppo_avoids():
    assert train_small_run("gate", algo="poca", steps=100_000, hidden=[32], final_episodes=200).success_rate >= 0.9
    assert train_small_run("gate", "independent", steps=100_000, hidden=[32], final_episodes=200).success_rate < 0.3


def create_behavior(league=None, **settings):
    """Strings and integers substitute for policy parameters, which self-play only stores."""
    opponent_pool = OpponentPool.create(SelfPlaySettings(**settings), "initial")
    return SelfPlayBehavior(opponent_pool, league or League(np.random.default_rng(0)))


def test_only_one_team_learns_and_a_win_updates_both_elo_ratings():
    behavior = create_behavior(latest_share=0, swap_steps=1, team_change=3)
    pool, requests = behavior.opponent_pool, create_requests([0, 1], teams=[0, 1])
    assert behavior.record_turn(Turn(None, requests), "current")[0].requests.slots.tolist() == [0]
    learning_turn, _ = behavior.record_turn(Turn(create_endings([0, 1], rewards=[1, -1]), requests), "current")
    assert learning_turn.endings.slots.tolist() == [0]
    assert (pool.state.rating, *pool.state.snapshot_ratings, pool.opponent) == (1200.5, 1199.5, "initial")
    behavior.record_turn(Turn(create_endings([0, 1], rewards=[1, -1], terminal=False), requests), "current")
    assert pool.pop_metrics() == {"rating": 1200.5, "win_rate": 1}
    learning_turn, _ = behavior.record_turn(Turn(None, requests), "current")
    assert (learning_turn.requests.slots.tolist(), 0 in learning_turn.abandoned) == ([1], True)


def test_elo_rating_moves_once_for_each_game_of_three_a_side():
    behavior, teams = create_behavior(latest_share=0, swap_steps=1), np.tile([0, 0, 0, 1, 1, 1], 2)
    requests = create_requests(range(12), groups=np.repeat([1, 2, 3, 4], 3), teams=teams)
    behavior.record_turn(Turn(None, requests), "current")
    # Only the scorer is rewarded in the first game, and the second is truncated.
    endings = create_endings(range(12), rewards=[0, 1, 0, -1, -1, -1] * 2, terminal=np.arange(12) < 6)
    behavior.record_turn(Turn(endings, requests), "current")
    assert behavior.opponent_pool.state.snapshot_ratings == [1199.5]
    assert behavior.opponent_pool.pop_metrics() == {"rating": 1200.5, "win_rate": 1}


@pytest.mark.parametrize(
    ("rewards", "expected_rating"), [([0, 1], 1199.5), ([1, 0], 1200.5), ([0.5, 0.5], 1200), ([0, 0], 1200)]
)
def test_elo_rating_of_a_game_without_negative_rewards(rewards, expected_rating):
    behavior, requests = create_behavior(latest_share=0, swap_steps=1), create_requests([0, 1], teams=[0, 1])
    behavior.record_turn(Turn(None, requests), "current")
    behavior.record_turn(Turn(create_endings([0, 1], rewards=rewards), requests), "current")
    assert behavior.opponent_pool.state.rating == expected_rating


def test_pool_keeps_the_latest_snapshots_and_evaluation_games_use_the_early_ones():
    league = League(np.random.default_rng(0))
    behavior, evaluation_opponents = create_behavior(league, save_steps=1, window=3), set()
    for step in range(200):
        if is_evaluating := league.evaluated_behavior is not None:
            evaluation_opponents.add(behavior.opponent_pool.opponent)
        is_learning = np.arange(2) == behavior.opponent_pool.state.learning_team
        endings = create_endings([0, 1], rewards=np.where(is_learning == is_evaluating, 1, -1)) if step else None
        behavior.record_turn(Turn(endings, create_requests([0, 1], teams=[0, 1])), step + 1)
    assert (behavior.opponent_pool.snapshots, evaluation_opponents) == ([198, 199, 200], {"initial", 1})
    metrics = behavior.opponent_pool.pop_metrics()
    assert (metrics["early_win_rate"], metrics["win_rate"]) == (1, 0)


def test_asymmetric_teams_alternate_and_are_rated_against_each_other():
    league = League(np.random.default_rng(0))
    striker, goalie = (create_behavior(league, latest_share=1, team_change=4) for _ in range(2))

    def count_learning_agents(behavior, team, step):
        endings = create_endings([0], rewards=1 - 2 * team) if step == 2 else None
        learning_turn, _ = behavior.record_turn(Turn(endings, create_requests([0], teams=team)), "current")
        return len(learning_turn.requests.slots)

    counts = [[count_learning_agents(striker, 0, step), count_learning_agents(goalie, 1, step)] for step in range(6)]
    assert (counts[0], counts[-1]) == ([1, 0], [0, 1])
    assert (striker.opponent_pool.state.rating, goalie.opponent_pool.state.rating) == (1200.5, 1199.5)


class CardDuel(Arena):
    """A zero-sum game of one step, in which the stronger card wins.

    The strongest of the 4 cards is 1 for team 0 and 2 for team 1, so each team must have a turn to learn.
    """

    spec = Spec([Sensor("team", 2)], branches=[Branch(4)])
    teams = (0, 1)

    def start(self, key):
        return jnp.zeros(2)

    def observe(self, state):
        return jnp.eye(2)

    def step(self, state, action, key):
        strengths = jnp.array([[0.0, 3, 1, 2], [1, 0, 3, 2]])[jnp.arange(2), action]
        rewards = jnp.sign(strengths - strengths[::-1])
        return Outcome(rewards, rewards, True)

    def succeeded(self, state):
        return state > 0


def test_self_play_learns_the_dominant_strategy_of_both_teams():
    self_play = {"save_steps": 500, "team_change": 1000, "swap_steps": 100}
    options = {"agents": 32, "rollout": 8, "hidden": [8], "learning_rate": 0.01, "final_episodes": 400}
    result = train_small_run(CardDuel, steps=8000, self_play=self_play, **options)
    model = greenroom.load("run")
    assert [model.act(observation) for observation in np.eye(2)] == [1, 2]
    # The strongest card beats 3 of the 4 that a random opponent plays, and draws with the fourth.
    assert result.success_rate == pytest.approx(0.75, abs=0.07)
    rows = read_metric_rows()
    assert np.mean([row["early_win_rate"] for row in rows if "early_win_rate" in row][-4:]) > 0.55
    assert [row["rating"] for row in rows if "rating" in row][-1] > 1250


@pytest.mark.long
def test_resume_restores_the_opponent_pool_and_the_ratings():
    options = {"agents": 64, "hidden": [8], "self_play": {"save_steps": 2000, "team_change": 5000, "window": 4}}
    first_steps = train_small_run("rally", steps=8000, **options).steps
    tensors, metadata = read_checkpoint(list_checkpoints()[-1])
    saved_state = metadata["self_play"]
    assert (len(saved_state["snapshot_ratings"]), saved_state["learning_team"]) == (4, 1)
    snapshots = {name: array for name, array in tensors.items() if name.startswith("opponents/")}
    assert len({snapshots[f"opponents/snapshots/{index}/weights"].tobytes() for index in range(4)}) > 1
    # Training leaves the ratings near their initial value, where a reset would go unnoticed.
    saved_state["rating"] += 1000
    saved_state["snapshot_ratings"] = [rating + 1000 for rating in saved_state["snapshot_ratings"]]
    write_checkpoint(list_checkpoints()[-1], tensors, metadata)

    frozen_schedule = {"save_steps": 10**6, "team_change": 10**6}
    result = train_small_run("rally", resume=True, steps=first_steps + 1, self_play=frozen_schedule)
    tensors, metadata = read_checkpoint(list_checkpoints()[-1])
    state = metadata["self_play"]
    assert result.steps > first_steps
    assert state["steps_since_snapshot"] >= saved_state["steps_since_snapshot"] + result.steps - first_steps
    jax.tree.map(np.testing.assert_array_equal, snapshots, {name: tensors[name] for name in snapshots})
    assert state["learning_team"] == 1
    assert 0 < abs(state["rating"] - saved_state["rating"]) < 20
    assert state["snapshot_ratings"] == pytest.approx(saved_state["snapshot_ratings"], abs=20)
    assert any("early_win_rate" in row for row in read_metric_rows())
    assert greenroom.evaluate("run", opponent="run", episodes=200).success_rate == pytest.approx(0.5, abs=0.12)


def test_self_play_without_teams_is_an_error():
    with pytest.raises(GreenroomError, match="self_play needs teams"):
        train_small_run("cartpole", self_play=True)


def test_pettingzoo_environment_with_one_behavior_is_an_ordinary_run():
    assert train_small_run(Signals, steps=4000, hidden=[8]).score == 3
    assert greenroom.load("run").act([1.0]) == 1
    train_small_run(Signals, "versus", steps=1, hidden=[8], self_play=True)
    assert [greenroom.load(run).metadata["game"] for run in ("run", "versus")] == [
        {},
        {"teams": {"player_0": 0, "player_1": 1}},
    ]


def test_several_behaviors_train_together_resume_and_are_evaluated_separately():
    result = greenroom.train(
        Signals, out="run", steps=8000, hidden=[8], final_episodes=8, game={"with_scout": True}, learning_rate=0.003
    )
    assert result.behaviors["player"].score == 3
    assert result.behaviors["scout"].score > -0.3
    assert Path("run/scout/after.gif").is_file() and "scout" in Path("run/report.html").read_text()
    assert greenroom.evaluate("run/scout", on=Signals, episodes=8).score > -0.3
    with pytest.raises(GreenroomError, match="several behaviors"):
        greenroom.load("run")
    train_small_run(Signals, resume=True, steps=9000, evaluation_episodes=16)
    assert json.loads(Path("run/scout/run.json").read_text())["result"]["steps"] == 10_240
