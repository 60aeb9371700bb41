"""The classic control scenes against Gymnasium, and the presets of all scenes."""

import gymnasium
import jax
import numpy as np
import pytest

from greenroom.environments.registry import find_target
from greenroom.scenes import BUILT_IN_SCENES
from greenroom.scenes.cartpole import CartPole
from greenroom.scenes.pendulum import Pendulum, PendulumState
from greenroom.training.config import resolve_config

KEY = jax.random.key(0)


@pytest.mark.parametrize("seed", range(20))
def test_cartpole_follows_gymnasium_through_whole_episodes(seed):
    scene, reference, rng = CartPole(), gymnasium.make("CartPole-v1"), np.random.default_rng(seed)
    state, _ = reference.reset(seed=seed)
    step, done = jax.jit(scene.step), False
    while not done:
        action = int(rng.integers(2))
        state, reward, terminal = step(state, action, KEY)
        observation, expected_reward, done, _, _ = reference.step(action)
        assert np.asarray(scene.observe(state)) == pytest.approx(observation, abs=1e-3)
        assert (reward, terminal) == (expected_reward, done)
    assert scene.limit == reference.spec.max_episode_steps


def test_cartpole_terminates_at_gymnasium_position_limit():
    reference = gymnasium.make("CartPole-v1").unwrapped
    for position in (2.37, 2.39, -2.37, -2.43):
        reference.reset()
        reference.state = state = np.array([position, 1, 0, 0])
        assert CartPole().step(state, 1, KEY).terminal == reference.step(1)[2]


@pytest.mark.parametrize("seed", range(5))
def test_pendulum_matches_gymnasium_at_every_step(seed):
    scene, reference, rng = Pendulum(), gymnasium.make("Pendulum-v1"), np.random.default_rng(seed)
    reference.reset(seed=seed)
    step = jax.jit(scene.step)
    for _ in range(scene.limit):
        torque = rng.uniform(-2, 2, 1).astype(np.float32) if seed else np.full(1, 2, np.float32)
        state, reward, terminal = step(PendulumState(*reference.unwrapped.state, 0.0), torque, KEY)
        observation, expected_reward, terminated, truncated, _ = reference.step(torque)
        assert np.asarray(scene.observe(state)) == pytest.approx(observation, abs=1e-4)
        assert (float(reward), terminal) == (pytest.approx(expected_reward, abs=1e-3), terminated)
    assert truncated


def test_initial_states_cover_gymnasium_ranges():
    keys = jax.random.split(KEY, 5000)
    cartpole_states, pendulum_states = jax.vmap(CartPole().start)(keys), jax.vmap(Pendulum().start)(keys)
    for values, bound in ((cartpole_states, 0.05), (pendulum_states.angle, np.pi), (pendulum_states.spin, 1)):
        assert (float(values.min()), float(values.max())) == pytest.approx((-bound, bound), rel=0.01)


@pytest.mark.parametrize("name", BUILT_IN_SCENES)
def test_every_preset_resolves(name):
    target_reference = find_target(name)
    for algo, preset in target_reference.source.presets.items():
        assert (
            target_reference.create_target(resolve_config(preset, {"algo": algo}).run.game).capabilities.time_limit > 0
        )
