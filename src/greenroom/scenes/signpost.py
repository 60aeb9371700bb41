"""Requires a recurrent policy: a sign at the start of a corridor says which way to turn at its end."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.fields import Count
from greenroom.core.spec import Branch, KeyBindings, Sensor, Spec
from greenroom.core.types import Array
from greenroom.scenes.base import Outcome, Presets, Scene, find_inverted_range
from greenroom.scenes.canvas import BLUE, GREEN, LIGHT_GRAY, ORANGE, RED, Canvas, blend_color


class SignpostState(NamedTuple):
    side: Array
    """-1 or 1."""
    length: Array
    walked: Array
    turned: Array


class Signpost(Scene):
    """The agent moves automatically, so its position cannot encode the sign. Without memory, success is 50%."""

    spec = Spec((Sensor("view", (2,)),), branches=(Branch(2),))
    presets: ClassVar[Presets] = {
        "ppo": {"steps": 40_960, "memory": 32, "epochs": 4},
        "sac": {"steps": 20_480, "memory": 32, "update_every": 8},
    }
    keys: ClassVar[KeyBindings] = {"down": (0, 0), "up": (0, 1)}
    frames_per_second: ClassVar[float] = 6

    min_length: Count = 6
    max_length: Count = 14

    def conflict(self) -> str | None:
        return find_inverted_range(self, "length")

    def highest_score(self) -> float:
        return 1

    def start(self, key: jax.Array) -> SignpostState:
        side_key, length_key = jax.random.split(key)
        length = jax.random.randint(length_key, (), self.min_length, self.max_length + 1)
        return SignpostState(jax.random.rademacher(side_key, ()), length, jnp.int32(0), jnp.int32(0))

    def observe(self, state: SignpostState) -> Array:
        return jnp.stack([state.side * (state.walked == 0), state.walked == state.length])

    def step(self, state: SignpostState, action: Array, key: jax.Array) -> Outcome:
        is_at_end = state.walked == state.length
        state = state._replace(walked=state.walked + ~is_at_end, turned=is_at_end * (2 * action - 1))
        return Outcome(state, state.turned * state.side, is_at_end)

    def succeeded(self, state: SignpostState) -> Array:
        return state.turned == state.side

    def heuristic(self, observation: np.ndarray) -> int:
        """A memoryless baseline, which succeeds at chance level."""
        return 1

    def draw(self, canvas: Canvas, state: SignpostState, trail: SignpostState) -> None:
        canvas.view((-2, state.length + 2), (-3, 3))
        canvas.box((state.length / 2, 0), (state.length + 1, 1), LIGHT_GRAY)
        canvas.box((state.length, 0), (1, 5), LIGHT_GRAY)
        for side in (-1, 1):
            canvas.box((state.length, 2 * side), (1, 1), blend_color(GREEN if side == state.side else RED, 0.6))
        arrow = [(-0.5, 1.5 - state.side / 2), (0.5, 1.5 - state.side / 2), (0, 1.5 + state.side / 2)]
        canvas.polygon(arrow, ORANGE if state.walked == 0 else blend_color(ORANGE, 0.2))
        canvas.circle((state.walked, 2 * state.turned), 0.4, BLUE)
