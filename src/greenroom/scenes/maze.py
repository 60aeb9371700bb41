"""A sparse reward: only the far end of a maze is rewarded, and a random policy does not reach it."""

from collections import deque
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.fields import Count, Fraction
from greenroom.core.spec import Branch, KeyBindings, Sensor, Spec
from greenroom.core.types import Array
from greenroom.scenes.base import Outcome, Presets, Scene
from greenroom.scenes.canvas import BLUE, FOREGROUND, Canvas, blend_color

LAYOUT = """
#############
#S....#.....#
#.###.#.###.#
#...#...#...#
###.#####.###
#...#.....#.#
#.###.#####.#
#.#...#.....#
#.#.###.###.#
#.#.....#..G#
#############
"""
GRID = np.array([list(row) for row in LAYOUT.split()])
CELLS = np.argwhere(GRID != "#")
START, GOAL = (int(np.flatnonzero(GRID[*CELLS.T] == symbol)[0]) for symbol in "SG")
_CELL_INDICES = {tuple(cell): index for index, cell in enumerate(CELLS)}
# `[cells, actions]`: the next cell after moving left, up, right and down.
TRANSITIONS = np.array(
    [
        [_CELL_INDICES.get(tuple(cell + move), index) for move in [(0, -1), (-1, 0), (0, 1), (1, 0)]]
        for index, cell in enumerate(CELLS)
    ]
)


class Maze(Scene):
    spec = Spec((Sensor("cell", (len(CELLS),)),), branches=(Branch(4),))
    presets: ClassVar[Presets] = {
        "ppo": {"steps": 409_600, "epochs": 4, "normalize_observations": False, "curiosity": {}}
    }
    keys: ClassVar[KeyBindings] = {"left": (0, 0), "up": (0, 1), "right": (0, 2), "down": (0, 3)}
    frames_per_second: ClassVar[float] = 10

    limit: Count = 80
    slip: Fraction = 0.1
    """The probability that an action has no effect."""

    def highest_score(self) -> float:
        return 1

    def start(self, key: jax.Array) -> Array:
        return jnp.int32(START)

    def observe(self, state: Array) -> Array:
        return state == jnp.arange(len(CELLS))

    def step(self, state: Array, action: Array, key: jax.Array) -> Outcome:
        state = jnp.where(
            jax.random.uniform(key) < self.slip, state, jnp.asarray(TRANSITIONS, jnp.int32)[state, action]
        )
        return Outcome(state, state == GOAL, state == GOAL)

    def succeeded(self, state: Array) -> Array:
        return state == GOAL

    def heuristic(self, observation: np.ndarray) -> int:
        distances, frontier = {GOAL: 0}, deque([GOAL])
        while frontier:
            cell = frontier.popleft()
            unvisited = set(TRANSITIONS[cell].tolist()) - distances.keys()
            distances |= dict.fromkeys(unvisited, distances[cell] + 1)
            frontier.extend(unvisited)
        return int(np.argmin([distances[cell] for cell in TRANSITIONS[observation.argmax()].tolist()]))

    def draw(self, canvas: Canvas, state: Array, trail: Array) -> None:
        canvas.view((-0.5, GRID.shape[1] - 0.5), (0.5 - len(GRID), 0.5))
        for row, column in np.argwhere(GRID == "#").tolist():
            canvas.box((column, -row), (1, 1), blend_color(FOREGROUND, 0.75))
        coordinates = CELLS[:, ::-1] * (1, -1)
        canvas.trail(coordinates[trail])
        canvas.flag(coordinates[GOAL] - (0.1, 0.4))
        canvas.circle(coordinates[state], 0.3, BLUE)
