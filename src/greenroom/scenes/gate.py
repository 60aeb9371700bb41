"""A cooperative task: the gate opens only when one of three agents steps into the trap, and leaves the game."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.fields import Count, Number, Positive
from greenroom.core.spec import Branch, KeyBindings, Sensor, Spec
from greenroom.core.types import Array
from greenroom.scenes.arena import Arena
from greenroom.scenes.base import Outcome, Presets
from greenroom.scenes.canvas import BLUE, FOREGROUND, GREEN, LIGHT_GRAY, RED, Canvas, blend_color

PRESET = {"steps": 307_200, "agents": 96, "hidden": [32, 32], "learning_rate": 2e-3, "entropy": 0.02}
PRESET |= {"epochs": 4, "discount": 0.97}
EXIT = 1.6
TEAMMATE_INDICES = np.array([(1, 2), (2, 0), (0, 1)])


class GateState(NamedTuple):
    positions: Array
    """The trap is at -1, the gate at 1, and the exit at EXIT."""
    is_in: Array
    facing: Array
    """1 or -1: half the halls are mirrored."""


class Gate(Arena):
    """The agent that leaves is penalized, and its episode ends before the group is rewarded."""

    spec = Spec((Sensor("hall", (5,)),), branches=(Branch(3),))
    teams: ClassVar[tuple[int, ...]] = (0, 0, 0)
    presets: ClassVar[Presets] = {"poca": PRESET, "ppo": PRESET}
    keys: ClassVar[KeyBindings] = {"left": (0, 0), "right": (0, 2)}
    frames_per_second: ClassVar[float] = 6

    limit: Count = 30
    speed: Positive = 0.35
    trap_reward: Number = -0.1

    def highest_score(self) -> float:
        return 1 + max(self.trap_reward, 0)

    def start(self, key: jax.Array) -> GateState:
        order_key, shift_key, mirror_key = jax.random.split(key, 3)
        base_positions = jax.random.permutation(order_key, jnp.array([-0.4, 0, 0.4]))
        return GateState(
            base_positions + jax.random.uniform(shift_key, (3,), minval=-0.15, maxval=0.15),
            jnp.ones(3, bool),
            jax.random.rademacher(mirror_key, (), jnp.float32),
        )

    def observe(self, state: GateState) -> Array:
        """The player's position, its teammates' lowest and highest, the number who have left, and the gate's side."""
        positions = state.facing * state.positions
        teammate_positions = positions[TEAMMATE_INDICES]
        return jnp.column_stack(
            [
                positions,
                teammate_positions.min(axis=1),
                teammate_positions.max(axis=1),
                jnp.full(3, (~state.is_in).sum()),
                jnp.full(3, state.facing),
            ]
        )

    def step(self, state: GateState, action: Array, key: jax.Array) -> Outcome:
        positions = jnp.clip(
            state.positions + self.speed * state.facing * (action - 1) * state.is_in,
            -1,
            jnp.where(state.is_in.all(), 1, EXIT),
        )
        has_fallen, state = state.is_in & (positions == -1), GateState(positions, positions > -1, state.facing)
        return Outcome(state, self.trap_reward * has_fallen, self._has_group_exited(state) | ~state.is_in.any())

    def _has_group_exited(self, state: GateState) -> Array:
        return ~jnp.all(state.is_in) & jnp.all(~state.is_in | (state.positions == EXIT))

    def playing(self, state: GateState) -> Array:
        return state.is_in

    def group_reward(self, state: GateState) -> Array:
        return self._has_group_exited(state) * state.is_in.sum() / 2

    def succeeded(self, state: GateState) -> Array:
        return self.group_reward(state) == 1

    def heuristic(self, observation: np.ndarray) -> int:
        position, leftmost, rightmost, _, facing = observation
        return 0 if (position < leftmost if facing > 0 else position < rightmost) else 2

    def draw(self, canvas: Canvas, state: GateState, trail: GateState) -> None:
        side = state.facing
        canvas.view((-1.9, 1.9), (-0.8, 0.8))
        canvas.box((0.4 * side, 0), (2.8, 1.2), blend_color(LIGHT_GRAY, 0.4))
        canvas.box((-1.1 * side, 0), (0.3, 1.2), blend_color(RED, 0.5))
        canvas.box((1.15 * side, 0), (0.1, 1.2), FOREGROUND if state.is_in.all() else blend_color(GREEN, 0.3))
        canvas.flag((EXIT * side, 0.6))
        for lane, position, is_in in zip((0.4, 0, -0.4), state.positions, state.is_in, strict=True):
            canvas.circle((position * side, lane), 0.09, BLUE if is_in else RED)
