"""Scenes for learning_curves_unity.py, of the kinds that ML-Agents' examples have and the built-in scenes lack."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.spec import Bounds, Branch, Sensor, Spec
from greenroom.scenes.base import Outcome, Scene


class Ball(Scene):
    """Tilt a platform to keep a ball on it. The rewards are those of ML-Agents' 3DBall."""

    spec = Spec((Sensor("state", (6,)),), (Bounds(), Bounds()))
    limit = 1000

    def start(self, key):
        """The rows are the tilt in radians, the ball's position and its velocity."""
        return jax.random.uniform(key, (3, 2), minval=-1, maxval=1) * np.float32([[0.17], [1.5], [0]])

    def observe(self, state):
        return state.ravel()

    def step(self, state, action, key):
        tilt, position, velocity = state
        tilt = jnp.clip(tilt + 0.17 * action, -0.5, 0.5)
        velocity = velocity + 0.1 * 7 * jnp.sin(tilt)
        position = position + 0.1 * velocity
        has_fallen = jnp.abs(position).max() > 3
        return Outcome(jnp.stack([tilt, position, velocity]), jnp.where(has_fallen, -1, 0.1), has_fallen)


GRID_SIZE = 5
MOVES = np.array([(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)], np.int32)


class Grid(Scene):
    """Reach the goal and avoid the pit. Moves into a wall are masked, as in ML-Agents' GridWorld."""

    spec = Spec((Sensor("offsets", (6,)),), branches=(Branch(len(MOVES)),))
    limit = 100

    def start(self, key):
        """The rows are the cells of the agent, the goal and the pit."""
        return jnp.stack(jnp.divmod(jax.random.permutation(key, GRID_SIZE**2)[:3], GRID_SIZE), axis=1)

    def observe(self, state):
        return jnp.concatenate([state[0] - GRID_SIZE // 2, (state[1:] - state[0]).ravel()]) / 2

    def allowed(self, state):
        return ((state[0] + MOVES >= 0) & (state[0] + MOVES < GRID_SIZE)).all(axis=1)

    def step(self, state, action, key):
        state = state.at[0].add(jnp.asarray(MOVES)[action])
        is_at_goal, is_in_pit = (state[1:] == state[0]).all(axis=1)
        return Outcome(state, 1.0 * is_at_goal - is_in_pit - 0.01, is_at_goal | is_in_pit)


class RecallState(NamedTuple):
    cue: jax.Array
    steps_since_cue: jax.Array


class Recall(Scene):
    """One long episode of 25 rounds. Each round shows a cue, and asks for it `delay` steps later."""

    spec = Spec((Sensor("view", (2,)),), branches=(Branch(2),))
    limit = 175
    delay: int = 6

    def start(self, key):
        return RecallState(jax.random.rademacher(key, ()), jnp.int32(0))

    def observe(self, state):
        return jnp.stack([state.cue * (state.steps_since_cue == 0), state.steps_since_cue == self.delay])

    def step(self, state, action, key):
        is_asked = state.steps_since_cue == self.delay
        advanced = state._replace(steps_since_cue=state.steps_since_cue + 1)
        next_state = jax.tree.map(lambda new, old: jnp.where(is_asked, new, old), self.start(key), advanced)
        return Outcome(next_state, is_asked * state.cue * (2 * action - 1))
