"""Detects a camera sensor that renders nothing, before training wastes hours on it."""

import re

from greenroom.core.errors import GreenroomError
from greenroom.core.spec import Spec
from greenroom.core.turn import Requests

MAX_BLANK_TURNS = 100
MIN_ROLLOUT_FRAMES = 256
"""A camera that is blank at the end of a rollout is an error only after this many frames."""


class CameraCheck:
    """Checks each camera until it shows more than one uniform color. Grid sensors are exempt: they may be empty."""

    def __init__(self, spec: Spec) -> None:
        self._sensors = spec.sensors
        self._blank_colors: dict[int, bytes | None] = {
            index: None
            for index, sensor in enumerate(spec.sensors)
            if sensor.kind == "image" and not (sensor.is_grid or re.search("(?i)grid|-OneHot$", sensor.name))
        }
        """By sensor index, the color of each camera that has been blank so far. None before its first frame."""
        self._turn_count = self._frame_count = 0

    def check_frames(self, requests: Requests, is_rollout_end: bool = False) -> None:
        if not self._blank_colors or not len(requests.slots):
            return
        self._turn_count += 1
        self._frame_count += len(requests.slots)
        for index, previous_color in list(self._blank_colors.items()):
            frames, sensor = requests.observations[index], self._sensors[index]
            color = self._blank_colors[index] = frames[0, :, 0, 0].tobytes()
            if previous_color not in (None, color) or (frames != frames[:1, :, :1, :1]).any():
                del self._blank_colors[index]
            elif self._turn_count >= MAX_BLANK_TURNS or (is_rollout_end and self._frame_count >= MIN_ROLLOUT_FRAMES):
                raise GreenroomError(
                    f"The camera '{sensor.name}' {list(sensor.shape)} is blank: its first {self._frame_count:,} frames "
                    "were all one uniform color. That happens when graphics are off. Omit --no-graphics and "
                    "-nographics, and do not use a server build; with no display, run under xvfb-run."
                )
