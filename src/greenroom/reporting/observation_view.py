"""Renders an agent's observations, for an environment that cannot render itself."""

import numpy as np
from PIL import Image

from greenroom.core.spec import Sensor
from greenroom.core.types import Observations
from greenroom.scenes.canvas import BLUE, LIGHT_GRAY, Canvas

MAX_BARS = 16


class ObservationView:
    """Shows the first image sensor or, if there is none, a bar for each of the first observation values."""

    def __init__(self, sensors: tuple[Sensor, ...]) -> None:
        self._sensors = sensors
        self._labels = [
            f"{sensor.name:.18} {index}" for sensor in sensors for index in range(min(sensor.size, MAX_BARS))
        ][:MAX_BARS]
        self._max_magnitudes = np.ones(len(self._labels))

    def render(self, observations: Observations) -> Image.Image:
        for sensor, values in zip(self._sensors, observations, strict=True):
            if sensor.kind == "image":
                channels = values if len(values) == 3 else values[[-1, -1, -1]]
                scale: float = 1 if values.dtype == np.uint8 else 255
                scale = 255 / max(int(values.max()), 1) if sensor.is_grid else scale
                return Image.fromarray((np.transpose(channels, (1, 2, 0)) * scale).astype(np.uint8))
        readings = np.concatenate([values.ravel()[:MAX_BARS] for values in observations])[:MAX_BARS]
        self._max_magnitudes = np.maximum(self._max_magnitudes, np.abs(readings))
        canvas = Canvas(480, 24 * len(readings) + 24)
        for row, (label, value, fraction) in enumerate(
            zip(self._labels, readings, readings / self._max_magnitudes, strict=True)
        ):
            y = 24 * (len(readings) - row)
            canvas.text((12, y), label)
            canvas.box((280, y), (240, 14), LIGHT_GRAY)
            canvas.box((280 + 60 * fraction, y), (120 * abs(fraction) + 1, 14), BLUE)
            canvas.text((410, y), f"{value:.4g}")
        return Image.fromarray(canvas.pixels())
