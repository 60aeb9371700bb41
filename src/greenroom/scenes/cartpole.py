"""Balance a pole by pushing its cart left or right. The physics and limits are Gymnasium's."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.fields import Count, Number, Positive
from greenroom.core.spec import Branch, Sensor, Spec
from greenroom.core.types import Array, JsonObject
from greenroom.scenes.base import Outcome, Presets, Scene
from greenroom.scenes.canvas import BACKGROUND, BLUE, FOREGROUND, LIGHT_GRAY, ORANGE, RED, Canvas

ARTICLE_PRESET: JsonObject = {
    "game": {"limit": 200},
    "episodes": 200,
    "agents": 1,
    "hidden": [20],
    "activation": "relu",
    "initializer": "normal",
    "learning_rate": 0.001,
    "critic_learning_rate": 0.01,
    "schedule": "constant",
    "discount": 0.95,
    "target_refresh": 5,
    "entropy": 0,
    "gradient_limit": None,
    "normalize_observations": False,
    "normalize_returns": False,
    "reward_on_terminal": -20,
    "reward_on_limit": 20,
    "evaluate_every_episodes": 3,
}
"""The settings of the tutorial article's one-step actor-critic experiment."""


class CartPole(Scene):
    """The state, which is also the observation, is position, velocity, angle and angular velocity."""

    spec = Spec(sensors=(Sensor("state", (4,)),), branches=(Branch(2),))
    presets: ClassVar[Presets] = {"ppo": {"steps": 100_000}, "actor-critic": ARTICLE_PRESET}
    frames_per_second: ClassVar[float] = 50

    limit: Count = 500
    gravity: Number = 9.8
    cart_mass: Positive = 1.0
    pole_mass: Positive = 0.1
    pole_length: Positive = 1.0
    force: Positive = 10.0
    time_step: Positive = 0.02
    max_degrees: Positive = 12.0
    max_distance: Positive = 2.4

    def start(self, key: jax.Array) -> Array:
        return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)

    def observe(self, state: Array) -> Array:
        return state

    def step(self, state: Array, action: Array, key: jax.Array) -> Outcome:
        _, velocity, angle, angular_velocity = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        total_mass, half_length = self.cart_mass + self.pole_mass, self.pole_length / 2
        force_term = (
            self.force * (2 * action - 1) + self.pole_mass * half_length * angular_velocity**2 * sin
        ) / total_mass
        angular_acceleration = (self.gravity * sin - cos * force_term) / (
            half_length * (4 / 3 - self.pole_mass * cos**2 / total_mass)
        )
        acceleration = force_term - self.pole_mass * half_length * angular_acceleration * cos / total_mass
        state = state + self.time_step * jnp.stack([velocity, acceleration, angular_velocity, angular_acceleration])
        return Outcome(state, reward=1.0, terminal=~self.succeeded(state))

    def succeeded(self, state: Array) -> Array:
        return (abs(state[0]) <= self.max_distance) & (abs(state[2]) <= self.max_degrees * np.pi / 180)

    def highest_score(self) -> float:
        return self.limit

    def heuristic(self, observation: np.ndarray) -> int:
        """Push in the direction that the pole is falling, with a small bias toward the center."""
        return int(observation @ (0.03, 0.1, 1, 0.3) > 0)

    def draw(self, canvas: Canvas, state: Array, trail: Array) -> None:
        position, angle, edge = state[0], state[2], self.max_distance
        canvas.view((-edge - 0.4, edge + 0.4), (-0.3, self.pole_length + 0.7))
        canvas.box((0, -2.21), (4 * edge + 20, 4), LIGHT_GRAY)
        for side in (-edge, edge):
            canvas.line([(side, -0.21), (side, 0.15)], RED, 3)
        canvas.box((position, 0), (0.6, 0.26), BLUE)
        for wheel in (position - 0.18, position + 0.18):
            canvas.circle((wheel, -0.13), 0.08, FOREGROUND)
        tips = np.stack([trail[:, 0], np.full(len(trail), 0.1)], 1) + self.pole_length * _compute_pole_direction(
            trail[:, 2]
        )
        canvas.trail(tips[-40:], ORANGE)
        pole_vector = _compute_pole_direction(angle) * self.pole_length
        hinge = np.array([position, 0.1])
        canvas.box(hinge + pole_vector / 2, (0.08, self.pole_length), ORANGE if self.succeeded(state) else RED, -angle)
        canvas.circle(hinge, 0.045, BACKGROUND)


def _compute_pole_direction(angle: Array) -> np.ndarray:
    return np.stack([np.sin(angle), np.cos(angle)], axis=-1)
