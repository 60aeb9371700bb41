"""The article's videos: the first ten and the last ten training episodes of CartPole."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from greenroom.reporting import video
from greenroom.reporting.frames import Frame, add_caption
from greenroom.scenes.canvas import Canvas
from greenroom.scenes.cartpole import ARTICLE_PRESET, CartPole
from greenroom.training.results import Progress

EPISODES_PER_VIDEO = 10
FRAMES_PER_SECOND = 30
CANVAS_SIZE = 320, 130


class RecordedEpisode(NamedTuple):
    number: int
    states: np.ndarray
    """Shape `[time, 4]`."""


class EpisodeRecorder:
    """Records the first seed's episodes. In this run, each rollout is one episode and observations are states."""

    def __init__(self) -> None:
        self.first_episodes: list[RecordedEpisode] = []
        self.last_episodes: deque[RecordedEpisode] = deque(maxlen=EPISODES_PER_VIDEO)
        self._episode_count = 0

    def record_progress(self, progress: Progress) -> None:
        if progress.experience is not None and self._episode_count < ARTICLE_PRESET["episodes"]:
            self._episode_count += 1
            states = np.array(progress.experience.next_observations[0][:, 0])
            self.last_episodes.append(RecordedEpisode(self._episode_count, states))
            if self._episode_count == EPISODES_PER_VIDEO:
                self.first_episodes = list(self.last_episodes)


def save_episode_video(episodes: Iterable[RecordedEpisode], path: Path) -> None:
    video.save_video(_render_frames(episodes), path)


def _render_frames(episodes: Iterable[RecordedEpisode]) -> Iterator[Frame]:
    scene = CartPole()
    for number, states in episodes:
        for step, state in enumerate(states, 1):
            canvas = Canvas(*CANVAS_SIZE)
            scene.draw(canvas, state, states[:step])
            image = add_caption(Image.fromarray(canvas.pixels()), f"episode {number}    step {step}")
            yield Frame(image, 1 / FRAMES_PER_SECOND)
