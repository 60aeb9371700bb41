"""The paper's third scene: drive a car, as a bicycle model, to a target on any side."""

from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from greenroom.core.fields import Count, NonNegative, Number, Positive
from greenroom.core.spec import Bounds, KeyBindings, Sensor, Spec
from greenroom.core.types import Array
from greenroom.scenes.base import Outcome, Presets, Scene, find_inverted_range
from greenroom.scenes.canvas import BACKGROUND, BLUE, FOREGROUND, GREEN, Canvas, Scalar, blend_color
from greenroom.scenes.rays import Box

CAR_SENSOR = Sensor("car", (6,))
CAR_ACTION_BOUNDS = (Bounds(), Bounds())

Bearing = Annotated[NonNegative, Field(le=180)]


class CarState(NamedTuple):
    """The car starts at the origin, facing along x."""

    position: Array
    heading: Array
    speed: Array
    action: Array
    target: Array
    first_distance: Array
    obstacle: Box | None = None


class DrivingScene(Scene):
    """The car's dynamics and rewards. A subclass defines the initial state."""

    keys: ClassVar[KeyBindings] = {"up": (0, 1), "down": (0, -1), "left": (1, 1), "right": (1, -1)}
    frames_per_second: ClassVar[float] = 10
    agents_shown: ClassVar[int] = 4

    limit: Count = 300
    torque: Positive = 200.0
    acceleration_per_torque: Positive = 0.025
    drag: NonNegative = 0.5
    steering_degrees: Annotated[Positive, Field(lt=90)] = 35.0
    wheelbase: Positive = 2.5
    time_step: Positive = 0.1
    arrival_distance: Positive = 2.0
    arrival_reward: Number = 10.0

    def highest_score(self) -> float:
        return max(self.arrival_reward, 0)

    def create_initial_state(self, target: Array, obstacle: Box | None = None) -> CarState:
        return CarState(
            jnp.zeros(2), jnp.zeros(()), jnp.zeros(()), jnp.zeros(2), target, _compute_norm(target), obstacle
        )

    def observe_car(self, state: CarState) -> Array:
        """Return the speed, the last action, the target's offset ahead and to the left, and its distance."""
        x, y = offset = state.target - state.position
        cos, sin = jnp.cos(state.heading), jnp.sin(state.heading)
        return jnp.stack([state.speed, *state.action, cos * x + sin * y, cos * y - sin * x, _compute_norm(offset)])

    def step(self, state: CarState, action: Array, key: jax.Array) -> Outcome:
        acceleration = self.acceleration_per_torque * self.torque * action[0] - self.drag * state.speed
        speed = state.speed + acceleration * self.time_step
        steering = self.steering_degrees * np.pi / 180 * action[1]
        heading = state.heading + speed / self.wheelbase * jnp.tan(steering) * self.time_step
        position = state.position + speed * self.time_step * jnp.stack([jnp.cos(heading), jnp.sin(heading)])
        state = state._replace(position=position, heading=heading, speed=speed, action=action)
        arrived = self.succeeded(state)
        distance_penalty = _compute_norm(state.target - position) / (state.first_distance * self.limit)
        return Outcome(state, self.arrival_reward * arrived - distance_penalty, arrived)

    def succeeded(self, state: CarState) -> Array:
        return _compute_norm(state.target - state.position) < self.arrival_distance

    def steer_toward(self, ahead: float, left: float, bearing: float) -> np.ndarray:
        """Return the action that heads for `bearing`, or reverses if the target is inside the turning circle."""
        radius = self.wheelbase / np.tan(np.radians(self.steering_degrees))
        if np.hypot(ahead, abs(left) - radius) < radius - 0.75 * self.arrival_distance:
            return np.array([-1.0, -np.sign(left)])
        return np.array([1.0, np.clip(3 * bearing, -1, 1)])

    def draw_car(self, canvas: Canvas, state: CarState, trail: CarState) -> None:
        """Draw the target, the trail and the car, to scale and centered on its position."""
        canvas.circle(state.target, self.arrival_distance, blend_color(GREEN, 0.3))
        canvas.flag(state.target)
        canvas.trail(trail.position, BLUE)
        cos, sin = np.cos(state.heading), np.sin(state.heading)

        def draw_part(offset: tuple[float, float], size: tuple[float, float], color: str, angle: Scalar = 0) -> None:
            center = state.position + self.wheelbase * np.array([(cos, -sin), (sin, cos)]) @ offset
            canvas.box(center, self.wheelbase * np.array(size), color, state.heading + angle)

        draw_part((0, 0), (1.35, 0.5), BLUE)
        draw_part((-0.08, 0), (0.62, 0.4), blend_color(BACKGROUND, 0.75, BLUE))
        draw_part((-0.14, 0), (0.36, 0.4), blend_color(FOREGROUND, 0.3, BLUE))
        for side in (-0.33, 0.33):
            draw_part((-0.5, side), (0.36, 0.14), FOREGROUND)
            draw_part((0.5, side), (0.36, 0.14), FOREGROUND, np.radians(self.steering_degrees) * state.action[1])


class Car(DrivingScene):
    spec = Spec(sensors=(CAR_SENSOR,), continuous=CAR_ACTION_BOUNDS)
    presets: ClassVar[Presets] = {"ppo": {"steps": 149_504}}

    min_distance: Positive = 10.0
    max_distance: Positive = 25.0
    min_bearing: Bearing = 0.0
    """Degrees from straight ahead, to either side. From 90 up, the target is behind."""
    max_bearing: Bearing = 180.0

    def conflict(self) -> str | None:
        return find_inverted_range(self, "distance", "bearing")

    def start(self, key: jax.Array) -> CarState:
        distance_fraction, bearing_fraction, side = jax.random.uniform(key, (3,))
        distance = interpolate(self.min_distance, self.max_distance, distance_fraction)
        bearing = (
            interpolate(self.min_bearing, self.max_bearing, bearing_fraction)
            * np.pi
            / 180
            * jnp.where(side < 0.5, -1, 1)
        )
        return self.create_initial_state(distance * jnp.stack([jnp.cos(bearing), jnp.sin(bearing)]))

    def observe(self, state: CarState) -> Array:
        return self.observe_car(state)

    def heuristic(self, observation: np.ndarray) -> np.ndarray:
        ahead, left = observation[3:5]
        return self.steer_toward(ahead, left, np.arctan2(left, ahead))

    def draw(self, canvas: Canvas, state: CarState, trail: CarState) -> None:
        canvas.follow([(0, 0), state.target, *trail.position], margin=6)
        canvas.grid(5)
        self.draw_car(canvas, state, trail)


def interpolate(low: float, high: float, fraction: Array) -> Array:
    return low + (high - low) * fraction


def _compute_norm(vector: Array) -> Array:
    return (vector[0] ** 2 + vector[1] ** 2) ** 0.5
