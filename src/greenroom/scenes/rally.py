"""A two-player zero-sum game: each player returns a ball with a paddle, and every return makes it faster."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.fields import Count, Positive
from greenroom.core.spec import Branch, KeyBindings, Sensor, Spec
from greenroom.core.types import Array
from greenroom.scenes.arena import Arena
from greenroom.scenes.base import Outcome, Presets
from greenroom.scenes.canvas import BLUE, FOREGROUND, LIGHT_GRAY, ORANGE, Canvas, blend_color

SIDES = np.array([-1, 1], np.float32)


class RallyState(NamedTuple):
    ball: Array
    velocity: Array
    paddles: Array
    winner: Array
    """-1 for the left, 1 for the right, 0 while the ball is in play."""


class Rally(Arena):
    spec = Spec((Sensor("court", (6,)),), branches=(Branch(3),))
    presets: ClassVar[Presets] = {
        "ppo": {"steps": 3_002_368, "agents": 256, "epochs": 4, "discount": 0.97, "self_play": {}}
    }
    keys: ClassVar[KeyBindings] = {"down": (0, 0), "up": (0, 2)}
    frames_per_second: ClassVar[float] = 12

    limit: Count = 300
    paddle_reach: Positive = 0.25
    """Half the paddle's length. The court spans -1 to 1 on both axes."""
    paddle_speed: Positive = 0.1
    serve_speed: Positive = 0.12
    speed_up: Positive = 1.08
    steepest: Positive = 1.5
    """The slope of a return from the paddle's very end."""

    def highest_score(self) -> float:
        return 1

    def start(self, key: jax.Array) -> RallyState:
        side, slope, height = jax.random.uniform(key, (3,), minval=-1, maxval=1)
        velocity = self.serve_speed * jnp.stack([jnp.where(side < 0, -1, 1), 0.5 * slope])
        return RallyState(jnp.stack([0, 0.3 * height]), velocity, jnp.zeros(2), jnp.float32(0))

    def observe(self, state: RallyState) -> Array:
        """The observation is mirrored, so that each player is on the left."""
        (x, y), (velocity_x, velocity_y) = state.ball, state.velocity
        features = [-SIDES * x, y, -SIDES * velocity_x, velocity_y, state.paddles, state.paddles[::-1]]
        return jnp.stack(jnp.broadcast_arrays(*features), axis=1)

    def step(self, state: RallyState, action: Array, key: jax.Array) -> Outcome:
        paddles = jnp.clip(state.paddles + self.paddle_speed * (action - 1), -1, 1)
        (x, y), (velocity_x, velocity_y) = state.ball + state.velocity, state.velocity
        y, velocity_y = jnp.where(abs(y) > 1, 2 * jnp.sign(y) - y, y), jnp.where(abs(y) > 1, -velocity_y, velocity_y)
        offset = (y - paddles[(x > 0).astype(int)]) / self.paddle_reach
        returned, missed = (abs(x) >= 1) & (abs(offset) <= 1), (abs(x) >= 1) & (abs(offset) > 1)
        return_velocity_x = -velocity_x * self.speed_up
        velocity = jnp.where(
            returned,
            jnp.stack([return_velocity_x, abs(return_velocity_x) * self.steepest * offset]),
            jnp.stack([velocity_x, velocity_y]),
        )
        winner = -jnp.sign(x) * missed
        return Outcome(
            RallyState(jnp.stack([x.clip(-1, 1), y]), velocity.clip(-1, 1), paddles, winner), SIDES * winner, missed
        )

    def succeeded(self, state: RallyState) -> Array:
        return state.winner == SIDES

    def heuristic(self, observation: np.ndarray) -> int:
        """Move the paddle toward the ball's next height."""
        _, height, _, velocity_y, paddle_height, _ = observation
        return 1 + int(np.clip(np.rint((height + velocity_y - paddle_height) / self.paddle_speed), -1, 1))

    def draw(self, canvas: Canvas, state: RallyState, trail: RallyState) -> None:
        canvas.view((-1.2, 1.2), (-1.3, 1.3))
        canvas.box((0, 0), (2, 2), blend_color(LIGHT_GRAY, 0.4))
        canvas.line([(0, -1), (0, 1)], LIGHT_GRAY)
        canvas.trail(trail.ball[-10:], FOREGROUND)
        for side, height, color in zip(SIDES, state.paddles, (BLUE, ORANGE), strict=True):
            canvas.box((1.04 * side, height), (0.08, 2 * self.paddle_reach), color)
        canvas.dot(state.ball, 5, FOREGROUND)
