"""Each finding has an environment that triggers it. test_paper_scenes.py checks that healthy runs have none."""

import time
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import run_cli, train_small_run
from probes import ONE_NUMBER

from greenroom import Bounds, Branch, Outcome, Scene, Sensor, Spec


class RandomRewardScene(Scene):
    spec = Spec(ONE_NUMBER, branches=(Branch(2),))
    limit: int = 10

    def start(self, key):
        return jax.random.normal(key)

    def observe(self, state):
        return state

    def step(self, state, action, key):
        key, reward_key = jax.random.split(key)
        return Outcome(self.start(key), self.compute_reward(state, action, reward_key))

    def compute_reward(self, state, action, key):
        return jax.random.normal(key)


class ZeroRewardScene(RandomRewardScene):
    def compute_reward(self, state, action, key):
        return 0.0


class ConstantElementScene(RandomRewardScene):
    spec = Spec((Sensor("position", 2),), branches=(Branch(2),))

    def observe(self, state):
        return jnp.stack([state, 3])

    def compute_reward(self, state, action, key):
        return 1.0 * (action == jax.random.bernoulli(key))


class ActionRewardScene(RandomRewardScene):
    spec = Spec(ONE_NUMBER, (Bounds(),))

    def compute_reward(self, state, action, key):
        return action[0] * jax.random.normal(key)


class AlternatingActionScene(RandomRewardScene):
    """Rewards a change of action, but the last action is not observed. Only a stochastic policy is rewarded."""

    def start(self, key):
        return jnp.stack([jax.random.normal(key), 0])

    def observe(self, state):
        return state[0]

    def step(self, state, action, key):
        return Outcome(state.at[1].set(action), 1.0 * (action != state[1]))


class SlowEnvironment(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=1).astype(np.float32), {}

    def step(self, action):
        time.sleep(0.0007)
        return self.reset()[0], float(action == self.np_random.integers(2)), True, False, {}


@pytest.mark.parametrize(
    ("target", "settings", "finding", "expected_message"),
    [
        (ZeroRewardScene, {}, "no_reward", "every episode returned 0"),
        (ConstantElementScene, {}, "constant_sensor", "Element 1 (from 0) of the sensor 'position'"),
        (
            RandomRewardScene,
            {"learning_rate": 1, "clip": 100, "entropy": 0},
            "entropy_collapsed",
            "Lower learning_rate",
        ),
        (ActionRewardScene, {"learning_rate": 1, "clip": 100, "entropy": 0}, "actions_at_bound", "action 0"),
        (RandomRewardScene, {}, "blind_critic", "memory"),
        (AlternatingActionScene, {}, "greedy_is_worse", "relies on randomness"),
        (SlowEnvironment, {"steps": 2048, "workers": 0, "epochs": 1}, "slow_game", "more instances"),
    ],
)
def test_environment_triggers_finding(target, settings, finding, expected_message):
    result = train_small_run(target, **{"steps": 30_000, "hidden": [8], "final_episodes": 50} | settings)
    assert expected_message in result.findings[finding]
    assert result.findings.keys() <= {finding, "blind_critic", "no_better_than_random", "entropy_collapsed"}


def test_summary_and_report_show_findings():
    summary = run_cli(
        "train", f"{__file__}:ZeroRewardScene", "--steps", "4k", "--out", "run", "--set", "hidden=[8]"
    ).stdout
    for text in (summary, Path("run/report.html").read_text(encoding="utf-8")):
        assert "The reward never varied" in text
        assert "environment steps took" in text.lower()
