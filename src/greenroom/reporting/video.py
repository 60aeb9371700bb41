"""Encodes frames as a GIF or an MP4."""

import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image

from greenroom.brains.base import Brain
from greenroom.core.errors import GreenroomError
from greenroom.environments.factory import EnvironmentFactory
from greenroom.reporting.frames import Frame, FrameRenderer
from greenroom.rollout.episode_runner import EpisodeRunner, evaluate_brain
from greenroom.utils.atomic_files import replace_atomically
from greenroom.utils.seeding import RandomStream, create_generator, draw_environment_seed
from greenroom.utils.threads import submit_background

FORMATS = (".gif", ".mp4")
MAX_FRAMES_PER_SECOND = 30
MAX_GIF_FRAMES = 3000
"""Pillow holds a whole GIF in memory."""

PREVIEW_FRAMES = 100
MAX_PREVIEW_STEPS = 1000
MAX_PREVIEW_EPISODES = 4


def compute_frame_timing(frames_per_second: float) -> tuple[int, float]:
    """Return the steps between frames and the seconds per frame that play a video at the environment's speed."""
    step_interval = math.ceil(frames_per_second / MAX_FRAMES_PER_SECOND)
    return step_interval, step_interval / frames_per_second


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise GreenroomError(f"Cannot save a video as {path.name}. End the name with {' or '.join(FORMATS)}.")
    if not path.parent.is_dir():
        raise GreenroomError(f"The directory {path.parent} does not exist. Create it, or save elsewhere.")


def save_video(frames: Iterable[Frame], path: Path) -> None:
    with replace_atomically(path) as temporary_path:
        (_save_gif if path.suffix.lower() == ".gif" else _save_mp4)(iter(frames), temporary_path)


def save_preview(brain: Brain, factory: EnvironmentFactory, title: str, path: Path) -> None:
    """Save a few seconds of play: one long episode, sped up if necessary, or several short ones."""
    limit, agent_count = (
        min(factory.get_episode_limit(None), MAX_PREVIEW_STEPS),
        factory.capabilities.rendered_agent_count,
    )
    with factory.create_environment(agent_count, is_rendered=True) as environment:
        evaluation = evaluate_brain(brain, environment, agent_count, create_generator(RandomStream.VIDEO), limit)
        episode_length = max(int(evaluation.episodes.lengths.max()), 1)
        step_interval, seconds = compute_frame_timing(environment.frames_per_second)
        frame_count = PREVIEW_FRAMES if agent_count == 1 else PREVIEW_FRAMES * 2 // 5
        step_interval = max(step_interval, math.ceil(episode_length / frame_count))
        camera, rng = FrameRenderer(environment, [title] * agent_count), create_generator(RandomStream.VIDEO)
        episode_count = min(max(frame_count // 2 * step_interval // episode_length, 1), MAX_PREVIEW_EPISODES)
        clips = (
            camera.render_frames(
                EpisodeRunner(brain, environment, agent_count, draw_environment_seed(rng), limit),
                step_interval,
                seconds,
            )
            for _ in range(episode_count)
        )
        save_video(islice(chain.from_iterable(clips), 2 * PREVIEW_FRAMES), path)


def _save_gif(frames: Iterator[Frame], path: Path) -> None:
    quantized_frames: list[Future[Image.Image]] = []
    end_times = [0.0]
    for image, seconds in frames:
        if len(quantized_frames) == MAX_GIF_FRAMES:
            raise GreenroomError(f"A GIF may hold at most {MAX_GIF_FRAMES} frames. Save an .mp4, or fewer --episodes.")
        quantized_frames.append(
            submit_background(image.quantize, 128, Image.Quantize.FASTOCTREE, 0, None, Image.Dither.NONE)
        )
        end_times.append(end_times[-1] + seconds)
    # A GIF counts hundredths of a second. Rounding the running total avoids drift.
    durations = (np.diff(np.rint(np.array(end_times) * 100)) * 10).astype(int).tolist()
    first, *remaining = (image.result() for image in quantized_frames)
    first.save(path, save_all=True, append_images=remaining, duration=durations, loop=0, optimize=False)


def _save_mp4(frames: Iterator[Frame], path: Path) -> None:
    import imageio_ffmpeg

    # Otherwise it starts ffmpeg by a fork, which is unsafe while JAX's threads run.
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
    first = next(frames)
    writer = imageio_ffmpeg.write_frames(
        str(path.absolute()), first.image.size, fps=1 / first.seconds, macro_block_size=2, quality=7
    )
    writer.send(None)
    try:
        for image, seconds in chain([first], frames):
            for _ in range(max(round(seconds / first.seconds), 1)):
                writer.send(image.tobytes())
    finally:
        writer.close()
