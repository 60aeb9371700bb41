"""A 2D raycast sensor for scenes, and the shapes that its rays can hit."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from greenroom.core.spec import Sensor
from greenroom.core.types import Array
from greenroom.scenes.canvas import LIGHT_GRAY, RED, Canvas

MISS = -1.0


class Shape(Protocol):
    def hit(self, origin: Array, x: Array, y: Array) -> Array:
        """Return each ray's distance to the shape along the unit vector (x, y): 0 from inside, infinity on a miss."""


class Box(NamedTuple):
    """An axis-aligned rectangle."""

    centre: Array
    size: Array

    def hit(self, origin: Array, x: Array, y: Array) -> Array:
        entry_distance, exit_distance = jnp.zeros_like(x), jnp.full_like(x, jnp.inf)
        for axis, direction in enumerate((x, y)):
            # A ray parallel to a side is tilted slightly, to avoid a division by zero.
            inverse = 1 / jnp.where(jnp.abs(direction) < 1e-12, 1e-12, direction)
            slab_center, slab_half_width = (
                (self.centre[axis] - origin[axis]) * inverse,
                self.size[axis] / 2 * jnp.abs(inverse),
            )
            entry_distance, exit_distance = (
                jnp.maximum(entry_distance, slab_center - slab_half_width),
                jnp.minimum(exit_distance, slab_center + slab_half_width),
            )
        return jnp.where(entry_distance <= exit_distance, entry_distance, jnp.inf)

    def distance(self, point: Array) -> Array:
        axis_distances = jnp.maximum(jnp.abs(point - self.centre) - self.size / 2, 0)
        return jnp.sqrt(axis_distances[0] ** 2 + axis_distances[1] ** 2)


class Circle(NamedTuple):
    centre: Array
    radius: Array | float

    def hit(self, origin: Array, x: Array, y: Array) -> Array:
        offset = self.centre - origin
        projection = offset[0] * x + offset[1] * y
        half_chord_squared = self.radius**2 - (offset[0] * y - offset[1] * x) ** 2
        half_chord = jnp.sqrt(jnp.maximum(half_chord_squared, 0))
        intersects = (half_chord_squared >= 0) & (projection + half_chord >= 0)
        return jnp.where(intersects, jnp.maximum(projection - half_chord, 0), jnp.inf)


@dataclass(frozen=True)
class Rays:
    """`count` rays, from right to left over `degrees`. Each reads its hit's distance / `length`, or -1."""

    count: int = 11
    length: float = 15.0
    degrees: float = 180.0

    def sensor(self, name: str = "rays") -> Sensor:
        return Sensor(name, (self.count,))

    @property
    def angles(self) -> Array:
        """Each ray's angle in radians, counterclockwise from the heading."""
        fractions = np.linspace(-0.5, 0.5, self.count) if self.count > 1 else np.zeros(1)
        return self.degrees * (fractions * np.pi / 180).astype(np.float32)

    def read(self, origin: Array, heading: Array, *shapes: Shape) -> Array:
        """Return `[count]`: the distance to the nearest shape divided by `length`, or `MISS`."""
        # Rotating the fan takes one sine and one cosine, however many rays it has.
        cos, sin, ahead, left = jnp.cos(heading), jnp.sin(heading), jnp.cos(self.angles), jnp.sin(self.angles)
        x, y = cos * ahead - sin * left, sin * ahead + cos * left
        nearest = jnp.full(self.count, jnp.inf)
        for shape in shapes:
            nearest = jnp.minimum(nearest, shape.hit(origin, x, y))
        return jnp.where(nearest <= self.length, nearest / self.length, MISS)

    def draw(self, canvas: Canvas, origin: Array, heading: Array, readings: Array) -> None:
        for angle, reading in zip(heading + self.angles, np.asarray(readings), strict=True):
            end = origin + self.length * abs(reading) * np.array([np.cos(angle), np.sin(angle)])
            canvas.line([origin, end], LIGHT_GRAY if reading == MISS else RED, 1)
            if reading != MISS:
                canvas.dot(end, 3, RED)
