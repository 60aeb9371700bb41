"""`inspect` explains each common mistake in a user's scene."""

from pathlib import Path

import pytest

import greenroom

SCENE_SOURCE = """
import math, random
import jax, jax.numpy as jnp, numpy as np
from greenroom import *

class Custom(Scene):
    spec = Spec(sensors=[Sensor("position", 2)], branches=[Branch(2)])
    limit = 7
    speed: float = 1.0

    def start(self, key):
        return jnp.zeros(2)

    def observe(self, state):
        return state

    def step(self, state, action, key):
        reward = 1.0
        return Outcome(state, reward)
"""


def write_scene_file(old, new):
    assert old in SCENE_SOURCE
    Path("custom.py").write_text(SCENE_SOURCE.replace(old, new))
    return "custom.py:Custom"


def test_valid_scene_passes_and_unannotated_limit_applies():
    description = greenroom.inspect(write_scene_file("", ""))
    assert (description["random_score"], description["game"], description["draws"]) == (
        7,
        {"limit": 7, "speed": 1},
        False,
    )


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("reward = 1.0 if action == 1 else 0.0", "jnp.where"),
        ("reward = max(state[0], 0)", "jnp.maximum"),
        ("reward = np.sin(state[0])", "jnp. instead of np."),
        ("reward = math.sqrt(state[0])", "math module"),
        ("reward = [0, 1][action]", "jnp.array(items)[index]"),
        ("reward = {0: 1, 1: 2}[action]", "jnp.array(items)[index]"),
        ("reward = state[state > 0].sum()", "changes a shape"),
        ("state[0] = reward = 1", ".at[index].set"),
        ("self.count = reward = 1", "Put it in the state"),
    ],
)
def test_jax_mistake_is_reported_with_source_line_and_advice(line, advice):
    with pytest.raises(greenroom.GreenroomError) as error:
        greenroom.inspect(write_scene_file("reward = 1.0", line))
    assert all(part in str(error.value) for part in ("Custom.step()", "custom.py, line 18", line, advice))


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("return jnp.zeros(2)", "return np.random.rand(2)", "start.* Draw from its key"),
        ("reward = 1.0", "reward = state[0] * random.random()", "step.* Draw from its key"),
        (
            "return state\n",
            "return state[:1]\n",
            r"observe.. returns shape \[1\], but the spec declares position \[2\]",
        ),
        ("reward = 1.0", "reward = state", "one value as its reward"),
        ("Outcome(state, reward)", "state, reward, False, False, {}", "must return Outcome"),
        ("Outcome(state, reward)", "Outcome((state, 1), reward)", "same tree structure"),
        ("Outcome(state, reward)", "Outcome(state.astype(int), reward)", r"from float32\[2\] into int32\[2\]"),
        ("def observe", "def misnamed_observe", "must define: observe"),
        ("action, key)", "action)", r"must take \(self, state, action, key\)"),
        ("speed: float = 1.0", "speed: float", "needs a default"),
        ("speed: float = 1.0", "def allowed(self, state): return jnp.ones(3)", "allowed.* 2 boolean"),
        ("speed: float = 1.0", "def allowed(self, state): return jnp.zeros(2)", "forbids every value"),
        ("speed: float = 1.0", "def draw(self, canvas, state): pass", "canvas, state, trail"),
        ("Branch(2)", "Branch(0)", "spec is invalid"),
        ("Branch(2)", "2", "must be a list of Branch"),
        ("limit = 7", "limit = 0", "Custom.limit = 0"),
    ],
)
def test_invalid_scene_is_rejected_before_training(old, new, expected_message):
    with pytest.raises(greenroom.GreenroomError, match=expected_message):
        greenroom.train(write_scene_file(old, new), steps=1, no_media=True)
    assert not Path("runs/Custom").exists()


def test_branch_on_parameter_is_valid_unless_parameter_varies():
    target = write_scene_file("reward = 1.0", "reward = 2.0 if self.speed > 0 else 0.0")
    assert greenroom.inspect(target)["random_score"] == 14
    with pytest.raises(greenroom.GreenroomError, match="jnp.where"):
        greenroom.train(target, vary={"speed": 2})
