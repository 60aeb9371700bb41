"""Renders episodes as a stream of add_caption frames, with several agents side by side."""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.core.turn import Turn
from greenroom.core.types import Observations
from greenroom.environments.base import Environment
from greenroom.reporting.observation_view import ObservationView
from greenroom.rollout.episode_runner import EpisodeRunner
from greenroom.scenes.canvas import BACKGROUND, FOREGROUND, GREEN, LIGHT_GRAY, RED, load_font
from greenroom.utils.machine import may_have_display

CAPTION_HEIGHT = 24
CAPTION_FONT_SIZE = 13
MAX_AGENTS = 16
LAST_FRAME_SECONDS = 0.6
TILE_GAP = 2


class Frame(NamedTuple):
    image: Image.Image
    seconds: float
    """The display duration."""


def add_caption(image: Image.Image, caption: str, title: str = "", color: str = FOREGROUND) -> Image.Image:
    """Return `image` above a bar of `color`, with `caption` on the left and, if it fits, `title` on the right."""
    frame = Image.new("RGB", (image.width, image.height + CAPTION_HEIGHT), color)
    frame.paste(image)
    image_draw, font, title_mask = ImageDraw.Draw(frame), load_font(CAPTION_FONT_SIZE), _render_title_mask(title)
    image_draw.text((8, image.height + CAPTION_HEIGHT / 2), caption, BACKGROUND, font, anchor="lm")
    if image_draw.textlength(caption, font) + title_mask.width < image.width - 28:
        frame.paste(LIGHT_GRAY, (image.width - 8 - title_mask.width, image.height), title_mask)
    return frame


@functools.lru_cache(MAX_AGENTS)
def _render_title_mask(title: str) -> Image.Image:
    font = load_font(CAPTION_FONT_SIZE)
    mask = Image.new("L", (math.ceil(font.getlength(title)) + 1, CAPTION_HEIGHT))
    ImageDraw.Draw(mask).text((0, CAPTION_HEIGHT / 2), title, 255, font, anchor="lm")
    return mask


class FrameRenderer:
    """Renders an environment's first agents, one for each title, or their observations if it cannot render."""

    def __init__(self, environment: Environment, titles: Sequence[str]) -> None:
        # Gymnasium renders with pygame, which would otherwise print a banner and open an audio device.
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        if not may_have_display():
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        self._environment, self._titles = environment, titles
        self._column_count = math.ceil(math.sqrt(len(titles)))
        tile_widths = {1: (320, 480, 640), 2: (360, 360, 360)}.get(self._column_count, (240, 240, 240))
        self._min_width, self._preferred_width, self._max_width = tile_widths
        self._observation_view = ObservationView(environment.specs[DEFAULT_BEHAVIOR].sensors)
        self._latest_observations: dict[int, Observations] = {}
        self._tile_size: tuple[int, int] | None = None

    def render_frames(self, runner: EpisodeRunner, step_interval: int, frame_seconds: float) -> Iterator[Frame]:
        """Yield a frame every `step_interval` steps, and at the last. A finished agent keeps its last image."""
        tiles: dict[int, Image.Image] = {}
        was_playing = np.zeros_like(runner.is_playing)
        for turn in runner:
            was_playing |= runner.is_playing
            self._record_observations(turn)
            is_frame_due = runner.is_finished or runner.step_count % step_interval == 0
            for slot in np.flatnonzero(was_playing if is_frame_due else was_playing & ~runner.is_playing).tolist():
                tiles[slot] = self._render_tile(runner, slot)
            was_playing = runner.is_playing.copy()
            if is_frame_due:
                yield Frame(self._arrange_tiles(tiles), max(frame_seconds, LAST_FRAME_SECONDS * runner.is_finished))

    def _record_observations(self, turn: Turn) -> None:
        """An agent need not appear on every turn. A final observation overrides the next episode's first."""
        for batch in (turn.requests, turn.endings or turn.requests):
            for row in np.flatnonzero(batch.slots < len(self._titles)):
                self._latest_observations[batch.slots[row]] = tuple(values[row] for values in batch.observations)

    def _render_tile(self, runner: EpisodeRunner, slot: int) -> Image.Image:
        image = self._render_agent(slot)
        if self._tile_size is None:
            scale = np.clip(image.width, self._min_width, self._max_width) / image.width
            # The video codec needs an even width and height.
            self._tile_size = round(image.width * scale / 2) * 2, max(round(image.height * scale / 2), 1) * 2
        is_upscaled = image.width <= self._tile_size[0]
        image = image.resize(self._tile_size, Image.Resampling.NEAREST if is_upscaled else Image.Resampling.BILINEAR)
        runner.get_evaluation()  # Updates `runner.episodes` with the unfinished episodes.
        episode_return, length, success = (column[slot] for column in runner.episodes)
        caption = f"step {length}    reward {episode_return:,.{1 if abs(episode_return) >= 100 else 2}f}"
        return add_caption(image, caption, self._titles[slot], {1.0: GREEN, 0.0: RED}.get(float(success), FOREGROUND))

    def _render_agent(self, slot: int) -> Image.Image:
        if (pixels := self._environment.render(slot, self._preferred_width)) is not None:
            return Image.fromarray(np.ascontiguousarray(pixels, np.uint8)).convert("RGB")
        return self._observation_view.render(self._latest_observations[slot])

    def _arrange_tiles(self, tiles: dict[int, Image.Image]) -> Image.Image:
        if len(self._titles) == 1:
            return tiles[0]
        cell_width, cell_height = tiles[0].width + TILE_GAP, tiles[0].height + TILE_GAP
        row_count = math.ceil(len(self._titles) / self._column_count)
        grid = Image.new(
            "RGB", (self._column_count * cell_width - TILE_GAP, row_count * cell_height - TILE_GAP), LIGHT_GRAY
        )
        for slot, tile in tiles.items():
            row, column = divmod(slot, self._column_count)
            grid.paste(tile, (column * cell_width, row * cell_height))
        return grid
