"""The paper's second scene: fly to a target in three dimensions, by choosing two angles."""

from itertools import combinations, product
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.fields import Count, Number, Positive
from greenroom.core.spec import Bounds, KeyBindings, Sensor, Spec
from greenroom.core.types import Array
from greenroom.scenes.base import Outcome, Presets, Scene
from greenroom.scenes.canvas import BACKGROUND, BLUE, FOREGROUND, GREEN, LIGHT_GRAY, Canvas, blend_color

CAMERA_DISTANCE = 4.5
"""In half widths of the cube."""
CAMERA_ELEVATION = 0.38
CAMERA_BEARING = 0.55


# The paper's arrival reward is hundreds of times the other rewards, so its variance hides which way to fly.
# Training replaces it with a shaping reward for progress toward the target, which scores each step independently.
PRESET = {
    "steps": 149_504,
    "discount": 0,
    "entropy": 0.02,
    "evaluations": 20,
    "evaluation_episodes": 100,
    "shaping": [{"readings": [3, 4, 5], "weight": 1}],
    "vary": {"reward_per_step_left": 0},
}


class SpaceState(NamedTuple):
    position: Array
    target: Array
    first_distance: Array
    steps: Array


class Space(Scene):
    spec = Spec(sensors=(Sensor("state", (6,)),), continuous=(Bounds(), Bounds()))
    presets: ClassVar[Presets] = {"ppo": PRESET}
    keys: ClassVar[KeyBindings] = {
        "up": (0, -0.7),
        "down": (0, 0.7),
        "right": (1, 0.5),
        "left": (1, -0.5),
        "space": (1, 1),
    }
    frames_per_second: ClassVar[float] = 15
    agents_shown: ClassVar[int] = 4

    limit: Count = 200
    extent: Positive = 5.0
    """The agent and the target start within this of the origin, on each axis."""
    min_distance: Positive = 2.0
    speed: Positive = 0.3
    arrival_distance: Positive = 0.75
    reward_per_step_left: Number = 1.0
    """The arrival reward for each step that remains before the limit."""
    bound: Positive = 8.0
    escape_reward: Number = -1.0

    def conflict(self) -> str | None:
        if self.min_distance > 2 * self.extent:
            return f"min_distance = {self.min_distance:g} is wider than the starting cube, 2 x extent"
        return f"extent = {self.extent:g} is beyond bound = {self.bound:g}" if self.extent > self.bound else None

    def highest_score(self) -> float:
        return max(self.reward_per_step_left * self.limit, 0) + max(self.escape_reward, 0)

    def start(self, key: jax.Array) -> SpaceState:
        """Sample uniformly among pairs at least `min_distance` apart: first their offset, then their location."""

        def compute_offset(uniforms: jax.Array) -> jax.Array:
            # The difference of two uniform numbers is triangular.
            return 2 * self.extent * jnp.sign(uniforms) * (1 - jnp.sqrt(1 - jnp.abs(uniforms)))

        def is_too_close(carry: tuple[jax.Array, jax.Array]) -> Array:
            return (_compute_norm(carry[1]) < self.min_distance) & (carry[0] < 1000)

        def resample_offset(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return carry[0] + 1, compute_offset(jax.random.uniform(jax.random.fold_in(key, carry[0]), (3,), minval=-1))

        position_uniforms, offset_uniforms = jnp.split(jax.random.uniform(key, (6,), minval=-1), 2)
        _, offset = jax.lax.while_loop(
            is_too_close, resample_offset, (jnp.zeros((), int), compute_offset(offset_uniforms))
        )
        position = position_uniforms * (self.extent - jnp.abs(offset) / 2) - offset / 2
        return SpaceState(position, position + offset, _compute_norm(offset), jnp.zeros((), int))

    def observe(self, state: SpaceState) -> Array:
        return jnp.concatenate([state.position, state.target - state.position])

    def step(self, state: SpaceState, action: Array, key: jax.Array) -> Outcome:
        theta_and_phi = jnp.stack([(action[0] + 1) * jnp.pi / 2, action[1] * jnp.pi])
        sin, cos = jnp.sin(theta_and_phi), jnp.cos(theta_and_phi)
        direction = jnp.stack([sin[0] * cos[1], sin[0] * sin[1], cos[0]])
        state = state._replace(position=state.position + self.speed * direction, steps=state.steps + 1)
        x, y, z = jnp.abs(state.position) > self.bound
        arrived, escaped = self.succeeded(state), x | y | z
        reward = -_compute_norm(state.target - state.position) / (state.first_distance * self.limit)
        reward += jnp.where(
            arrived, self.reward_per_step_left * (self.limit - state.steps), escaped * self.escape_reward
        )
        return Outcome(state, reward, arrived | escaped)

    def succeeded(self, state: SpaceState) -> Array:
        return _compute_norm(state.target - state.position) < self.arrival_distance

    def heuristic(self, observation: np.ndarray) -> np.ndarray:
        x, y, z = observation[3:]
        return np.array([np.arctan2(np.hypot(x, y), z) * 2 / np.pi - 1, np.arctan2(y, x) / np.pi])

    def draw(self, canvas: Canvas, state: SpaceState, trail: SpaceState) -> None:
        """The camera orbits slowly, and everything casts a shadow on the floor, so that depth is visible."""
        bearing = CAMERA_BEARING + 0.006 * int(state.steps)
        camera_direction = np.array([np.cos(bearing), np.sin(bearing), np.tan(CAMERA_ELEVATION)]) * np.cos(
            CAMERA_ELEVATION
        )
        right = np.array([-np.sin(bearing), np.cos(bearing), 0])
        axes, edge = np.stack([right, np.cross(camera_direction, right)], axis=1), self.bound

        def compute_perspective_scale(points: Array) -> np.ndarray:
            return np.asarray(CAMERA_DISTANCE / (CAMERA_DISTANCE - np.asarray(points) @ camera_direction / edge))

        def project(points: Array) -> np.ndarray:
            return np.asarray(np.asarray(points) @ axes * compute_perspective_scale(points)[..., None])

        def project_shadow(points: Array) -> np.ndarray:
            return project(points * np.array([1, 1, 0]) - np.array([0, 0, edge]))

        canvas.view((-1.6 * edge, 1.6 * edge), (-1.7 * edge, 1.1 * edge))
        canvas.polygon(
            project_shadow(edge * np.array([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)])),
            blend_color(LIGHT_GRAY, 0.5),
        )
        for mark in np.linspace(-edge, edge, 9):
            canvas.line(project_shadow(np.array([(mark, -edge, 0), (mark, edge, 0)])), LIGHT_GRAY, 1)
            canvas.line(project_shadow(np.array([(-edge, mark, 0), (edge, mark, 0)])), LIGHT_GRAY, 1)
        for ends in combinations(product((-edge, edge), repeat=3), 2):
            if np.count_nonzero(np.subtract(*ends)) == 1:
                canvas.line(project(np.array(ends)), blend_color(FOREGROUND, 0.3), 1)
        canvas.line(project_shadow(trail.position), blend_color(FOREGROUND, 0.3), 1.5)
        canvas.trail(project(trail.position), BLUE)
        spheres = [(state.target, self.arrival_distance, GREEN), (state.position, 0.06 * edge, BLUE)]
        for center, radius, color in sorted(spheres, key=lambda sphere: float(compute_perspective_scale(sphere[0]))):
            size = radius * compute_perspective_scale(center)
            canvas.line([project_shadow(center), project(center)], blend_color(color, 0.45), 1)
            canvas.dot(project_shadow(center), 3, blend_color(color, 0.6))
            canvas.circle(project(center), size, color)
            canvas.circle(
                project(center) + size * np.array([-0.3, 0.35]), size / 4, blend_color(BACKGROUND, 0.6, color)
            )


def _compute_norm(vector: Array) -> Array:
    return (vector[0] ** 2 + vector[1] ** 2 + vector[2] ** 2) ** 0.5
