"""Swing a pendulum upright with too little torque to lift it. The physics and rewards are Gymnasium's."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.fields import Count, Number, Positive
from greenroom.core.spec import Bounds, Sensor, Spec
from greenroom.core.types import Array
from greenroom.scenes.base import Outcome, Presets, Scene
from greenroom.scenes.canvas import BLUE, FOREGROUND, GREEN, LIGHT_GRAY, ORANGE, Canvas

MAX_TORQUE = 2.0


class PendulumState(NamedTuple):
    angle: Array
    """Counterclockwise from upright, in radians."""
    spin: Array
    """The angular velocity."""
    torque: Array
    """The last torque applied, kept for rendering."""


class Pendulum(Scene):
    spec = Spec(sensors=(Sensor("state", (3,)),), continuous=(Bounds(-MAX_TORQUE, MAX_TORQUE),))
    presets: ClassVar[Presets] = {"ppo": {"steps": 300_000}}
    frames_per_second: ClassVar[float] = 20

    limit: Count = 200
    gravity: Number = 10.0
    mass: Positive = 1.0
    length: Positive = 1.0
    max_spin: Positive = 8.0
    time_step: Positive = 0.05

    def start(self, key: jax.Array) -> PendulumState:
        angle, spin = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        return PendulumState(angle * jnp.pi, spin, jnp.zeros(()))

    def observe(self, state: PendulumState) -> Array:
        return jnp.stack([jnp.cos(state.angle), jnp.sin(state.angle), state.spin])

    def step(self, state: PendulumState, action: Array, key: jax.Array) -> Outcome:
        torque = action[0]
        angle_error = (state.angle + jnp.pi) % (2 * jnp.pi) - jnp.pi
        cost = angle_error**2 + 0.1 * state.spin**2 + 0.001 * torque**2
        angular_acceleration = 1.5 * self.gravity / self.length * jnp.sin(state.angle) + 3 * torque / (
            self.mass * self.length**2
        )
        spin = jnp.clip(state.spin + angular_acceleration * self.time_step, -self.max_spin, self.max_spin)
        return Outcome(PendulumState(state.angle + spin * self.time_step, spin, torque), reward=-cost)

    def highest_score(self) -> float:
        return 0

    def heuristic(self, observation: np.ndarray) -> np.ndarray:
        """Pump in the energy that standing upright takes, then balance."""
        cos, sin, spin = observation
        if cos > 0.9:
            return np.array([-10 * np.arctan2(sin, cos) - 2 * spin])
        energy_deficit = 1.5 * self.gravity / self.length * (1 - cos) - spin**2 / 2
        return np.array([np.copysign(1, spin) * energy_deficit])

    def draw(self, canvas: Canvas, state: PendulumState, trail: PendulumState) -> None:
        def compute_arc_points(angles: Array, radius: float) -> np.ndarray:
            return radius * np.stack([-np.sin(angles), np.cos(angles)], axis=-1)

        canvas.view((-1.3, 1.3), (-1.3, 1.3))
        canvas.line(compute_arc_points(np.linspace(0, 2 * np.pi, 73), 1), LIGHT_GRAY, 1)
        canvas.line(compute_arc_points(np.linspace(-0.15, 0.15, 7), 1), GREEN, 4)
        canvas.line(compute_arc_points(state.angle + np.linspace(0, state.torque, 16), 0.25), BLUE, 5)
        canvas.trail(compute_arc_points(np.linspace(trail.angle[-8:][0], state.angle, 24), 1), ORANGE)
        canvas.line([(0, 0), compute_arc_points(state.angle, 1)], ORANGE, 10)
        canvas.circle(compute_arc_points(state.angle, 1), 0.11, ORANGE)
        canvas.circle((0, 0), 0.06, FOREGROUND)
