"""Random functions, fresh episodes, final masks and pixel ranges in scenes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import greenroom
from greenroom import Arena, Branch, GreenroomError, HeuristicBrain, Outcome, RandomBrain, Scene, Sensor, Spec
from greenroom.rollout.episode_runner import evaluate_brain
from greenroom.scenes.factory import SceneFactory


class Arrivals(Scene):
    """The key that `start` stores must also suit `poisson`."""

    spec = Spec([Sensor("zero", 1)], branches=[Branch(2)])
    limit = 1

    def start(self, key):
        return key

    def observe(self, state):
        return jnp.zeros(1)

    def step(self, state, action, key):
        return Outcome(key, jax.random.poisson(state, 4.0))

    def allowed(self, state):
        return jnp.array([False, True])


class Digits(Arena):
    """A player's return encodes all of its opponent's actions."""

    spec = Spec([Sensor("zero", 1)], branches=[Branch(4)])
    limit = 11

    def start(self, key):
        return 1

    def observe(self, state):
        return jnp.zeros((2, 1))

    def step(self, state, action, key):
        return Outcome(4 * state, state * action[::-1])

    def allowed(self, state):
        return jnp.tile(jnp.arange(4) < jnp.where(state < 4**self.limit, 4, 1), (2, 1))


def test_scene_can_use_poisson():
    result = greenroom.evaluate(Arrivals, brain="random", episodes=1000)
    assert (result.score, 1000 * result.standard_error**2) == pytest.approx((4, 4), abs=0.6)


def test_arena_opponent_depends_on_the_seed_and_nothing_else():
    factory = SceneFactory("digits", Digits, {})
    brain, environment = HeuristicBrain(lambda observation: 0).attach(factory.spaces), factory.create_environment(4)
    first, second, repeated = (
        evaluate_brain(brain, environment, 12, np.random.default_rng(seed), 100).episodes.returns.tolist()
        for seed in (1, 2, 1)
    )
    assert len({*first, *second}) == 24
    assert first == repeated


@pytest.mark.parametrize(("scene", "expected_mask"), [(Arrivals, [False, True]), (Digits, [True, False, False, False])])
def test_endings_hold_the_final_masks(scene, expected_mask):
    with greenroom.Academy(scene) as academy:
        while not (endings := academy.step(RandomBrain()).endings):
            pass
    assert endings.masks.tolist() == [expected_mask]


@pytest.mark.parametrize("value", [200.0, 300])
def test_pixels_that_uint8_cannot_hold_are_rejected(value):
    class Camera(Scene):
        spec = Spec([Sensor("camera", (20, 20, 1), is_bytes=True)], branches=[Branch(2)])

        def start(self, key):
            return 0

        def observe(self, state):
            return jnp.full((20, 20, 1), value)

        def step(self, state, action, key):
            return Outcome(state, 0.0)

    with pytest.raises(GreenroomError, match=f"to {value:g} for the image 'camera'. Expected floats from 0 to 1"):
        SceneFactory("camera", Camera, {})
