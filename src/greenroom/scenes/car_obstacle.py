"""The paper's fourth scene: the car must drive around a box, which it senses with rays."""

from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from greenroom.core.fields import Count, NonNegative, Number, Positive
from greenroom.core.spec import Spec
from greenroom.core.types import Array
from greenroom.scenes.base import Outcome, Presets, find_inverted_range
from greenroom.scenes.canvas import ORANGE, Canvas
from greenroom.scenes.car import CAR_ACTION_BOUNDS, CAR_SENSOR, CarState, DrivingScene, interpolate
from greenroom.scenes.rays import MISS, Box, Circle, Rays, Shape


def _create_lessons(*values: float) -> list[object]:
    return [*({"value": value, "until": {"success": 0.8}} for value in values[:-1]), values[-1]]


# A crash costs 10 and idling about 1, so an agent that hits the box before its first arrival learns to stand still.
# The curriculum starts with narrow boxes and no crash penalty, and ends on the default parameters.
PRESET = {
    "steps": 1_001_472,
    "vary": {
        "min_obstacle_width": _create_lessons(0, 0, 2, 4),
        "max_obstacle_width": _create_lessons(4, 6, 8),
        "max_target_side": _create_lessons(12, 8, 5),
        "crash_reward": _create_lessons(0, -1, -1, -3, -10),
    },
}


class CarObstacle(DrivingScene):
    presets: ClassVar[Presets] = {"ppo": PRESET}

    min_obstacle_distance: Positive = 8.0
    """The distance to the obstacle's center, straight ahead."""
    max_obstacle_distance: Positive = 12.0
    min_obstacle_width: NonNegative = 4.0
    max_obstacle_width: NonNegative = 8.0
    obstacle_depth: NonNegative = 2.0
    min_target_beyond: Number = 6.0
    max_target_beyond: Number = 10.0
    min_target_side: NonNegative = 1.0
    max_target_side: NonNegative = 5.0
    target_beside: bool = False
    """The paper's placement: level with the box, the side distance beyond `arrival_distance` from its end."""
    crash_distance: NonNegative = 1.0
    crash_reward: Number = -10.0
    rays: Annotated[Count, Field(le=1024)] = 11
    ray_length: Positive = 15.0
    ray_degrees: Annotated[Positive, Field(le=360)] = 180.0
    rays_hit_target: bool = False
    target_radius: Positive = 1.0
    """The radius of the circle that the rays hit if `rays_hit_target` is set."""
    rays_blank: bool = False
    """Every ray reads -1, as an ablation of the ray sensor."""

    @property
    def spec(self) -> Spec:
        return Spec(sensors=(CAR_SENSOR, self._ray_sensor.sensor()), continuous=CAR_ACTION_BOUNDS)

    @property
    def _ray_sensor(self) -> Rays:
        return Rays(self.rays, self.ray_length, self.ray_degrees)

    def conflict(self) -> str | None:
        if self.min_obstacle_distance <= self.obstacle_depth / 2 + self.crash_distance:
            return f"min_obstacle_distance = {self.min_obstacle_distance:g} would start the car in a crash"
        return find_inverted_range(self, "obstacle_distance", "obstacle_width", "target_beyond", "target_side")

    def highest_score(self) -> float:
        return max(self.arrival_reward, self.crash_reward, 0)

    def start(self, key: jax.Array) -> CarState:
        uniforms = jax.random.uniform(key, (5,))
        distance = interpolate(self.min_obstacle_distance, self.max_obstacle_distance, uniforms[0])
        width = interpolate(self.min_obstacle_width, self.max_obstacle_width, uniforms[1])
        beyond = interpolate(self.min_target_beyond, self.max_target_beyond, uniforms[2])
        side = interpolate(self.min_target_side, self.max_target_side, uniforms[3])
        if self.target_beside:
            beyond, side = jnp.zeros(()), width / 2 + self.arrival_distance + side
        target = jnp.stack([distance + beyond, jnp.where(uniforms[4] < 0.5, -side, side)])
        return self.create_initial_state(target, Box(jnp.stack([distance, 0]), jnp.stack([self.obstacle_depth, width])))

    def observe(self, state: CarState) -> dict[str, Array]:
        return {"car": self.observe_car(state), "rays": self._cast_rays(state)}

    def _cast_rays(self, state: CarState) -> Array:
        shapes: list[Shape] = [_get_obstacle(state)]
        if self.rays_hit_target:
            shapes.append(Circle(state.target, self.target_radius))
        return self._ray_sensor.read(state.position, state.heading, *([] if self.rays_blank else shapes))

    def step(self, state: CarState, action: Array, key: jax.Array) -> Outcome:
        state, reward, arrived = super().step(state, action, key)
        crashed = self._has_crashed(state)
        return Outcome(state, reward + self.crash_reward * crashed, arrived | crashed)

    def succeeded(self, state: CarState) -> Array:
        return super().succeeded(state) & ~self._has_crashed(state)

    def _has_crashed(self, state: CarState) -> Array:
        return _get_obstacle(state).distance(state.position) < self.crash_distance

    def heuristic(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        """Head for the bearing nearest the target's that passes well clear of every point that a ray has hit."""
        _, _, steering, ahead, left, distance = observation["car"]
        angles, ranges = self._ray_sensor.angles, observation["rays"] * self.ray_length
        from_target = np.hypot(ranges * np.cos(angles) - ahead, ranges * np.sin(angles) - left)
        is_obstacle_hit = (observation["rays"] != MISS) & (ranges < distance) & (from_target > 1.1 * self.target_radius)
        angles, ranges = angles[is_obstacle_hit], ranges[is_obstacle_hit]
        # The box may reach almost as far as the next ray, which missed it.
        spacing = np.radians(self.ray_degrees) / max(self.rays - 1, 1)
        clearance = np.arcsin(np.minimum(1.6 * self.crash_distance / (ranges + 1e-6), 1)) + 0.6 * spacing
        bearings = np.linspace(-np.pi, np.pi, 181)
        is_blocked = (np.abs(bearings[:, None] - angles) < clearance).any(axis=1)
        # A bias toward the current steering direction prevents switching sides at the last moment.
        cost = np.abs(bearings - np.arctan2(left, ahead)) + 0.8 * np.abs(bearings) - 0.1 * steering * bearings
        return self.steer_toward(ahead, left, bearings[np.argmin(cost + 100 * is_blocked)])

    def draw(self, canvas: Canvas, state: CarState, trail: CarState) -> None:
        box = _get_obstacle(state)
        canvas.follow(
            [(0, 0), state.target, *(box.centre + sign * box.size for sign in (-0.5, 0.5)), *trail.position], 4
        )
        canvas.grid(5)
        canvas.box(box.centre, box.size, ORANGE)
        self._ray_sensor.draw(canvas, state.position, state.heading, _compiled_cast_rays(self, state))
        self.draw_car(canvas, state, trail)


_compiled_cast_rays = jax.jit(CarObstacle._cast_rays, static_argnums=0)


def _get_obstacle(state: CarState) -> Box:
    assert state.obstacle is not None
    return state.obstacle
