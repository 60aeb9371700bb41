"""Off-screen drawing in a scene's coordinates. The parameter names of `Canvas` are public."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from greenroom.core.types import Array

type Scalar = float | np.floating | Array
type Point = Sequence[Scalar] | Array

BACKGROUND = "#f6f4ee"
FOREGROUND = "#23303b"
LIGHT_GRAY = "#d5d3ca"
GREEN = "#1f8a5b"
ORANGE = "#e8833a"
BLUE = "#3273b8"
RED = "#cc4444"

# Pillow does not antialias, so the canvas is drawn larger and downsampled.
_OVERSAMPLING = 2


@functools.lru_cache(1024)
def blend_color(color: str, opacity: float, background: str = BACKGROUND) -> str:
    """Return `color` composited over `background` with this opacity."""
    channel_pairs = zip(ImageColor.getrgb(color), ImageColor.getrgb(background), strict=False)
    return "#" + "".join(f"{round(opacity * upper + (1 - opacity) * lower):02x}" for upper, lower in channel_pairs)


@functools.cache
def load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


class Canvas:
    """x runs right and y up. Positions and radii are in the scene's units; line widths and text in pixels."""

    def __init__(self, width: int = 480, height: int = 320) -> None:
        self._image = Image.new("RGB", (width * _OVERSAMPLING, height * _OVERSAMPLING), BACKGROUND)
        self._image_draw = ImageDraw.Draw(self._image)
        self.view((0, width), (0, height))

    def view(self, x: tuple[Scalar, Scalar], y: tuple[Scalar, Scalar]) -> None:
        """Show at least these ranges, centered, at one scale on both axes."""
        self._scale = min(self._image.width / float(x[1] - x[0]), self._image.height / float(y[1] - y[0]))
        self._view_center = float(x[0] + x[1]) / 2, float(y[0] + y[1]) / 2

    def _to_pixels(self, point: Point) -> tuple[float, float]:
        return (
            self._image.width / 2 + (float(point[0]) - self._view_center[0]) * self._scale,
            self._image.height / 2 - (float(point[1]) - self._view_center[1]) * self._scale,
        )

    def follow(self, points: Iterable[Point], margin: float) -> None:
        """Show all of these points, with a margin around them."""
        coordinates = np.array(list(points), float)
        low, high = coordinates.min(axis=0) - margin, coordinates.max(axis=0) + margin
        self.view((low[0], high[0]), (low[1], high[1]))

    def grid(self, spacing: float) -> None:
        half_extent = np.array(self._image.size) / 2 / self._scale
        low, high = self._view_center - half_extent, self._view_center + half_extent
        spacing *= np.ceil(half_extent[0] / spacing / 15)  # Zoomed far out, the lines would merge.
        for x in np.arange(np.ceil(low[0] / spacing) * spacing, high[0], spacing):
            self.line([(x, low[1]), (x, high[1])], blend_color(LIGHT_GRAY, 0.45), 1)
        for y in np.arange(np.ceil(low[1] / spacing) * spacing, high[1], spacing):
            self.line([(low[0], y), (high[0], y)], blend_color(LIGHT_GRAY, 0.45), 1)

    def trail(self, points: Array, colour: str = BLUE) -> None:
        """Draw a path that fades toward its oldest point."""
        boundaries = np.linspace(0, len(points) - 1, 7).astype(int)
        for opacity, start, end in zip(np.linspace(0.3, 0.9, 6), boundaries, boundaries[1:], strict=False):
            if end > start:
                self.line(points[start : end + 1], blend_color(colour, opacity), 2.5)

    def flag(self, at: Point, colour: str = GREEN) -> None:
        units_per_pixel = _OVERSAMPLING / self._scale
        self.polygon(np.asarray(at) + units_per_pixel * np.array([(0, 24), (15, 18), (0, 12)]), colour)
        self.line(np.asarray(at) + units_per_pixel * np.array([(0, 0), (0, 24)]), FOREGROUND, 1.5)

    def dot(self, centre: Point, pixels: float, colour: str = FOREGROUND) -> None:
        self._image_draw.circle(self._to_pixels(centre), pixels * _OVERSAMPLING, colour)

    def line(self, points: Iterable[Point], colour: str = FOREGROUND, width: float = 2) -> None:
        corners = [self._to_pixels(point) for point in (points.tolist() if isinstance(points, np.ndarray) else points)]
        # Rounding a corner is slow, and a long path's corners are too gentle to show.
        self._image_draw.line(corners, colour, round(width * _OVERSAMPLING), "curve" if len(corners) <= 12 else None)

    def polygon(self, points: Iterable[Point], colour: str = FOREGROUND) -> None:
        self._image_draw.polygon([self._to_pixels(point) for point in points], colour)

    def circle(self, centre: Point, radius: Scalar, colour: str = FOREGROUND) -> None:
        self._image_draw.circle(self._to_pixels(centre), float(radius) * self._scale, colour)

    def box(self, centre: Point, size: Point, colour: str = FOREGROUND, angle: Scalar = 0.0) -> None:
        """Fill a rectangle, rotated counterclockwise by `angle` radians about its center."""
        corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * np.asarray(size) / 2
        cos, sin = np.cos(angle), np.sin(angle)
        self.polygon(corners @ np.array([(cos, sin), (-sin, cos)]) + np.asarray(centre), colour)

    def text(self, at: Point, words: str, colour: str = FOREGROUND, size: int = 13) -> None:
        """Draw text that starts at `at`, vertically centered."""
        self._image_draw.text(self._to_pixels(at), words, colour, load_font(size * _OVERSAMPLING), anchor="lm")

    def image(self, centre: Point, side: float, pixels: np.ndarray) -> None:
        """Fill a square with `pixels`, `uint8 [3, height, width]`."""
        size = max(round(side * self._scale), 1)
        resized = Image.fromarray(pixels.transpose(1, 2, 0)).resize((size, size), Image.Resampling.NEAREST)
        x, y = self._to_pixels(centre)
        self._image.paste(resized, (round(x - size / 2), round(y - size / 2)))

    def pixels(self) -> np.ndarray:
        """Return the image, `uint8 [height, width, 3]`."""
        return np.asarray(self._image.reduce(_OVERSAMPLING))
