"""The paper's first scene: slide along a line to a target."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.fields import Count, NonNegative, Number, Positive
from greenroom.core.spec import Bounds, KeyBindings, Sensor, Spec
from greenroom.core.types import Array
from greenroom.scenes.base import Outcome, Presets, Scene
from greenroom.scenes.canvas import BLUE, FOREGROUND, GREEN, LIGHT_GRAY, RED, Canvas, blend_color


class LineState(NamedTuple):
    position: Array
    target: Array
    first_distance: Array


class Line(Scene):
    spec = Spec(sensors=(Sensor("offset", (1,)),), continuous=(Bounds(),))
    presets: ClassVar[Presets] = {"ppo": {"steps": 24_576}}
    keys: ClassVar[KeyBindings] = {"left": (0, -1), "right": (0, 1)}
    frames_per_second: ClassVar[float] = 15
    agents_shown: ClassVar[int] = 4

    limit: Count = 100
    extent: Positive = 5.0
    """The agent and the target start within this of the origin."""
    min_distance: Positive = 1.0
    speed: Positive = 0.2
    arrival_distance: Positive = 0.25
    arrival_reward: Number = 1.0
    stray_distance: NonNegative = 1.0
    """The agent strays once its distance to the target exceeds the initial distance by this much."""
    stray_reward: Number = -0.1

    def conflict(self) -> str | None:
        is_line_too_short = self.min_distance > 2 * self.extent
        return (
            f"min_distance = {self.min_distance:g} is longer than the line, 2 x extent" if is_line_too_short else None
        )

    def highest_score(self) -> float:
        return max(self.arrival_reward, 0) + max(self.stray_reward, 0) * self.limit

    def start(self, key: jax.Array) -> LineState:
        # Two points on a shortened line, pushed apart: exactly uniform over the pairs that are far enough apart.
        first, second = jax.random.uniform(key, (2,)) * (2 * self.extent - self.min_distance) - self.extent
        position, target = first + self.min_distance * (first > second), second + self.min_distance * (first <= second)
        return LineState(position, target, abs(target - position))

    def observe(self, state: LineState) -> Array:
        return state.target - state.position

    def step(self, state: LineState, action: Array, key: jax.Array) -> Outcome:
        state = state._replace(position=state.position + self.speed * action[0])
        strayed = jnp.abs(state.target - state.position) > state.first_distance + self.stray_distance
        arrived = self.succeeded(state)
        return Outcome(state, self.stray_reward * strayed + self.arrival_reward * arrived, arrived)

    def succeeded(self, state: LineState) -> Array:
        return jnp.abs(state.target - state.position) < self.arrival_distance

    def heuristic(self, observation: np.ndarray) -> np.ndarray:
        return np.asarray(observation / self.speed).clip(-1, 1)

    def draw(self, canvas: Canvas, state: LineState, trail: LineState) -> None:
        """The trail is drawn below the line, older positions lower, so that oscillation is visible."""
        edge = self.extent * 1.3
        canvas.view((-edge, edge), (-0.85 * edge, 0.35 * edge))
        max_distance = state.first_distance + self.stray_distance
        for side in (-1, 1):
            canvas.box(
                (state.target + side * (max_distance + 2 * edge), 0), (4 * edge, 0.06 * edge), blend_color(RED, 0.25)
            )
        canvas.box((state.target, -edge), (2 * self.arrival_distance, 2 * edge), blend_color(GREEN, 0.15))
        canvas.line([(-2 * edge, 0), (2 * edge, 0)], FOREGROUND, 1.5)
        for mark_position in np.linspace(-self.extent, self.extent, 11):
            canvas.line([(mark_position, 0.03 * edge), (mark_position, 0.07 * edge)], LIGHT_GRAY, 1.5)
        depths = np.arange(1 - len(trail.position), 1) * edge / 40
        canvas.trail(np.stack([trail.position, depths], axis=1), BLUE)
        canvas.flag((state.target, 0))
        canvas.dot((state.position, 0), 7, BLUE)
