"""Sampled parameters, curricula and reward shaping affect training, and never the evaluation."""

import jax
import numpy as np
import pytest
from helpers import read_metric_rows, train_small_run
from probes import ConstantRewardScene
from training.test_resume import assert_same_run, kill_at_fraction

from greenroom import GreenroomError
from greenroom.environments.registry import find_target
from greenroom.training.config import resolve_config
from greenroom.training.config_layers import parse_overrides


def train_and_record(target, **options):
    experiences = []
    result = train_small_run(target, on_progress=lambda progress: experiences.append(progress.experience), **options)
    return result, [jax.tree.map(np.asarray, experience) for experience in experiences if experience]


def test_parameter_is_sampled_once_per_episode_and_not_in_evaluation():
    result, (experience,) = train_and_record(
        ConstantRewardScene, steps=1, rollout=100, vary={"reward": {"uniform": [2, 4]}}
    )
    rewards = experience.rewards["game"].reshape(20, 5, 16)
    assert (rewards == rewards[:, :1]).all()
    assert len(np.unique(rewards)) == 20 * 16
    assert (rewards.min(), rewards.mean(), rewards.max()) == pytest.approx((2, 3, 4), abs=0.1)
    assert result.score == 5


def test_integer_parameter_is_rounded():
    _, (experience,) = train_and_record(ConstantRewardScene, steps=1, vary={"limit": {"uniform": [2, 3]}})
    assert set(np.diff(np.flatnonzero(experience.is_segment_end[:, 0]))) == {2, 3}


LESSONS = [{"value": 2, "until": {"progress": 0.2}}, {"uniform": [3, 4], "until": {"progress": 0.4}}, 7]


@pytest.mark.parametrize("algo", ["ppo", "actor-critic"])
def test_lesson_changes_do_not_recompile_the_scene(algo):
    traces = []

    class TraceCountingScene(ConstantRewardScene):
        def step(self, state, action, key):
            traces.append(1)
            return super().step(state, action, key)

    trace_counts = []
    train_small_run(
        TraceCountingScene,
        algo=algo,
        steps=20_480,
        vary={"reward": LESSONS},
        on_progress=lambda _: trace_counts.append(len(traces)),
    )
    assert len(set(trace_counts[1:])) == 1
    returns = [row["return"] for row in read_metric_rows() if "return" in row]
    assert (returns[0], returns[-1]) == (10, 35)
    assert any(15 < episode_return < 20 for episode_return in returns)
    assert {row["lesson/reward"] for row in read_metric_rows()} == {1, 2, 3}
    assert {row["score"] for row in read_metric_rows() if "score" in row} == {5}


def test_a_resume_in_lesson_three_is_exact():
    lessons = [*LESSONS[:2], {"value": 5, "until": {"reward": 24, "episodes": 1500}}, 6]
    train_small_run(ConstantRewardScene, "uninterrupted", steps=40_960, vary={"reward": lessons})
    kill_at_fraction(0.55, ConstantRewardScene, steps=40_960, vary={"reward": lessons})
    assert read_metric_rows()[-1]["lesson/reward"] == 3
    train_small_run(ConstantRewardScene, resume=True)
    assert read_metric_rows()[-1]["lesson/reward"] == 4
    assert_same_run("uninterrupted", "run")


@pytest.mark.parametrize("target", ["cartpole", "CartPole-v1"])
def test_shaping_changes_training_rewards_but_not_reported_returns(target):
    term = {"readings": [0, 2], "goal": [1, 0], "weight": 10}
    _, (experience,) = train_and_record(target, steps=1, shaping=term)
    distance, next_distance = (
        np.hypot(values[..., 0] - 1, values[..., 2])
        for (values,) in (experience.observations, experience.next_observations)
    )
    assert experience.rewards["game"] == pytest.approx(1 + 10 * (distance - next_distance), abs=1e-4)
    assert read_metric_rows()[-1]["return"] == read_metric_rows()[-1]["length"]


@pytest.mark.parametrize(
    ("override", "expected_names"),
    [
        ("vary=null", set()),
        ("vary.crash_reward=null", {"min_obstacle_width", "max_obstacle_width", "max_target_side"}),
        ("game.max_obstacle_width=9", {"min_obstacle_width", "crash_reward", "max_target_side"}),
    ],
)
def test_user_overrides_remove_preset_lessons(override, expected_names):
    assert (
        set(resolve_config(find_target("car-obstacle").get_preset("ppo"), parse_overrides([override])).run.vary)
        == expected_names
    )


@pytest.mark.parametrize(
    ("target", "override", "message"),
    [
        ("car", "vary.drg=1", "no parameter 'drg'. Did you mean 'drag'"),
        ("car", "vary.drag={uniform: [2, 1]}", "vary.drag .* impossible range"),
        ("car", "vary.drag={gaussian: [0.5, 1]}", "vary.drag = -2.5"),
        ("car", "vary.drag={unifrom: [1, 2]}", "vary.drag.unifrom .* not a known name"),
        ("car", "vary.drag=[1, 2]", "lesson 1 can never end"),
        ("car", "vary.drag=[{value: 1, until: {success: 80}}, 2]", "vary.drag.until .* can never end"),
        ("car", "vary.drag=[{value: 1, until: {progress: 1}}, 2]", "can never end"),
        ("car", "vary.drag=[{value: 1, until: {reward: 11}}, 2]", "Lesson 1 of vary.drag can never end: no episode"),
        ("car", "vary.drag=[{value: 1, until: {reward: 1}}]", "its last lesson"),
        ("pendulum", "vary.mass=[{value: 1, until: {success: 0.5}}, 2]", "does not report success"),
        ("car", "vary.min_distance={uniform: [5, 30]}", "min_distance = 30 is above max_distance = 25"),
        ("car", "game.max_distance=5", "min_distance = 10 is above max_distance = 5"),
        ("line", "game.min_distance=11", "longer than the line"),
        ("car-obstacle", "vary.rays=5", "changes the spec"),
        ("car-obstacle", "vary.rays_blank=1", "only a number"),
        ("CartPole-v1", "vary.gravity=5", "only the parameters of a scene"),
        ("car", "shaping={readings: [6], weight: 1}", "readings .6. of sensor 0"),
        ("car", "shaping={readings: [5]}", "shaping.weight .* incomplete"),
    ],
)
def test_invalid_curriculum_or_shaping_error_names_the_setting(target, override, message):
    with pytest.raises(GreenroomError, match=message):
        train_small_run(target, set=[override])
