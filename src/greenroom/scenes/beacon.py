"""Requires image observations: reach the green light and avoid the red one, with a camera as the only sensor."""

from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from greenroom.core.fields import Count, Number, Positive
from greenroom.core.spec import Branch, KeyBindings, Sensor, Spec
from greenroom.core.types import Array
from greenroom.scenes.base import Outcome, Presets, Scene
from greenroom.scenes.canvas import BLUE, GREEN, LIGHT_GRAY, RED, Canvas, blend_color

MOVES = np.array([(0, 0), (-1, 0), (0, 1), (1, 0), (0, -1)], np.float32)
VIEW_RADIUS = 5.0
BACKGROUND_LEVEL = 40


class BeaconState(NamedTuple):
    position: Array
    lights: Array
    """The green one, then the red."""


class Beacon(Scene):
    presets: ClassVar[Presets] = {"ppo": {"steps": 61_440, "epochs": 4, "discount": 0.9, "shared_critic": True}}
    keys: ClassVar[KeyBindings] = {"left": (0, 1), "up": (0, 2), "right": (0, 3), "down": (0, 4)}
    frames_per_second: ClassVar[float] = 6

    limit: Count = 30
    pixels: Annotated[Count, Field(ge=8, le=512)] = 28
    """The width and height of the camera image. The camera looks down on the agent and moves with it."""
    speed: Positive = 0.7
    radius: Positive = 0.9
    """The radius of each light."""
    red_reward: Number = -1.0

    @property
    def spec(self) -> Spec:
        return Spec((Sensor("camera", (3, self.pixels, self.pixels), is_bytes=True),), branches=(Branch(len(MOVES)),))

    def highest_score(self) -> float:
        return max(1, self.red_reward)

    def start(self, key: jax.Array) -> BeaconState:
        uniforms = jax.random.uniform(key, (4,))
        bearings = 2 * np.pi * (uniforms[0] + jnp.stack([0, 0.25 + 0.5 * uniforms[1]]))
        return BeaconState(
            jnp.zeros(2), (2 + 2 * uniforms[2:, None]) * jnp.stack([jnp.cos(bearings), jnp.sin(bearings)], axis=1)
        )

    def observe(self, state: BeaconState) -> Array:
        coordinates = np.linspace(-VIEW_RADIUS, VIEW_RADIUS, self.pixels, dtype=np.float32)
        offsets = (state.lights - state.position)[:, :, None, None]
        green, red = (coordinates - offsets[:, 0]) ** 2 + (-coordinates[:, None] - offsets[:, 1]) ** 2 < self.radius**2
        agent_mask = coordinates**2 + coordinates[:, None] ** 2 < 0.25
        return jnp.where(jnp.stack([red, green, agent_mask]), 255, BACKGROUND_LEVEL).astype(jnp.uint8)

    def step(self, state: BeaconState, action: Array, key: jax.Array) -> Outcome:
        state = state._replace(position=state.position + self.speed * jnp.asarray(MOVES)[action])
        green, red = self._detect_contacts(state)
        return Outcome(state, green + self.red_reward * red, green | red)

    def _detect_contacts(self, state: BeaconState) -> Array:
        distances: jax.Array = jnp.linalg.norm(state.lights - state.position, axis=1)
        return distances < self.radius

    def succeeded(self, state: BeaconState) -> Array:
        return self._detect_contacts(state)[0]

    def heuristic(self, observation: np.ndarray) -> int:
        rows, columns = np.nonzero(observation[1] > BACKGROUND_LEVEL)
        center = (self.pixels - 1) / 2
        return int(np.argmax(MOVES @ [columns.mean() - center, center - rows.mean()])) if len(rows) else 0

    def draw(self, canvas: Canvas, state: BeaconState, trail: BeaconState) -> None:
        canvas.view((-5.5, 11), (-5.5, 5.5))
        canvas.box(state.position, (2 * VIEW_RADIUS, 2 * VIEW_RADIUS), blend_color(LIGHT_GRAY, 0.4))
        for light, color in zip(state.lights, (GREEN, RED), strict=True):
            canvas.circle(light, self.radius, color)
        canvas.trail(trail.position)
        canvas.dot(state.position, 7, BLUE)
        canvas.image((8.2, 0), 5, np.asarray(_compiled_observe(self, state)))
        canvas.text((5.7, 3), "observation")


_compiled_observe = jax.jit(Beacon.observe, static_argnums=0)
