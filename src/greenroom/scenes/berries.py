"""A variable-length entity set: pick every ripe berry. The list also holds unripe ones, and is shuffled each step."""

from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from greenroom.core.fields import Count, Positive
from greenroom.core.spec import Bounds, KeyBindings, Sensor, Spec
from greenroom.core.types import Array
from greenroom.scenes.base import Outcome, Presets, Scene
from greenroom.scenes.canvas import BLUE, GREEN, LIGHT_GRAY, RED, Canvas, blend_color


class BerriesState(NamedTuple):
    position: Array
    berries: Array
    is_ripe: Array
    is_left: Array
    order: Array


class Berries(Scene):
    presets: ClassVar[Presets] = {"ppo": {"steps": 153_600, "epochs": 4, "discount": 0.9, "attention": 32}}
    keys: ClassVar[KeyBindings] = {"left": (0, -1), "right": (0, 1), "down": (1, -1), "up": (1, 1)}
    frames_per_second: ClassVar[float] = 10

    limit: Count = 60
    most: Annotated[Count, Field(le=256)] = 6
    """An episode has from one to this many berries. The first is ripe, and each other with probability 0.5."""
    speed: Positive = 0.2
    reach: Positive = 0.25

    @property
    def spec(self) -> Spec:
        return Spec((Sensor("position", (2,)), Sensor("berries", (self.most, 3))), (Bounds(), Bounds()))

    def highest_score(self) -> float:
        return self.most

    def start(self, key: jax.Array) -> BerriesState:
        position_key, count_key, ripeness_key, order_key = jax.random.split(key, 4)
        indices = jnp.arange(self.most)
        return BerriesState(
            jnp.zeros(2),
            jax.random.uniform(position_key, (self.most, 2), minval=-1, maxval=1),
            jax.random.bernoulli(ripeness_key, shape=(self.most,)) | (indices == 0),
            indices <= jax.random.randint(count_key, (), 0, self.most),
            jax.random.uniform(order_key, (self.most,)),
        )

    def observe(self, state: BerriesState) -> dict[str, Array]:
        rows = jnp.column_stack([state.berries - state.position, 2.0 * state.is_ripe - 1]) * state.is_left[:, None]
        return {"position": state.position, "berries": rows[jnp.argsort(state.order - state.is_left)]}

    def step(self, state: BerriesState, action: Array, key: jax.Array) -> Outcome:
        position = jnp.clip(state.position + self.speed * action, -1, 1)
        is_picked = state.is_left & state.is_ripe & (jnp.linalg.norm(state.berries - position, axis=1) < self.reach)
        state = state._replace(
            position=position, is_left=state.is_left & ~is_picked, order=jax.random.uniform(key, (self.most,))
        )
        return Outcome(state, is_picked.sum(), self.succeeded(state))

    def succeeded(self, state: BerriesState) -> Array:
        return ~jnp.any(state.is_left & state.is_ripe)

    def heuristic(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        offsets = observation["berries"][observation["berries"][:, 2] > 0, :2]
        nearest_offset = offsets[np.linalg.norm(offsets, axis=1).argmin()]
        return np.asarray(nearest_offset / self.speed).clip(-1, 1)

    def draw(self, canvas: Canvas, state: BerriesState, trail: BerriesState) -> None:
        canvas.view((-1.2, 1.2), (-1.2, 1.2))
        canvas.box((0, 0), (2.2, 2.2), blend_color(LIGHT_GRAY, 0.4))
        canvas.circle(state.position, self.reach, blend_color(BLUE, 0.2))
        for berry, is_ripe in zip(state.berries[state.is_left], state.is_ripe[state.is_left], strict=True):
            canvas.circle(berry, 0.07, RED if is_ripe else blend_color(GREEN, 0.5))
        canvas.trail(trail.position)
        canvas.dot(state.position, 6, BLUE)
