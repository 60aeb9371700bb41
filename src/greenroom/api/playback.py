"""Implements `Academy.play`: renders episodes to a window or a video, and records demonstrations."""

import itertools
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from greenroom.brains.base import Brain
from greenroom.brains.player import PlayerBrain
from greenroom.core.errors import EnvironmentClosedError, GreenroomError
from greenroom.core.spec import Spec
from greenroom.environments.base import Environment
from greenroom.environments.factory import EnvironmentFactory
from greenroom.environments.watchdog import HangInterrupt
from greenroom.reporting import frames, video
from greenroom.rollout.episode_runner import EpisodeRunner
from greenroom.utils.seeding import RandomStream, create_generator, draw_environment_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PlaybackOptions:
    video_path: Path | None
    recording_path: Path | None
    behavior_name: str
    """The name stored in the recording."""
    agent_count: int | None
    episode_count: int | None
    """Per agent. By default 1, or unlimited in a window."""
    episode_limit: int
    speed: float
    seed: int

    def check_supported(self, factory: EnvironmentFactory) -> None:
        if not 0.01 <= self.speed <= 100:
            raise GreenroomError(f"speed = {self.speed} is invalid. Expected a value from 0.01 to 100.")
        if self.speed != 1 and factory.capabilities.has_own_window:
            raise GreenroomError(
                f"speed = {self.speed} is not supported: a Unity game controls its own clock. "
                "Use --time-scale in place of --speed."
            )
        if self.video_path is not None:
            video.check_destination(self.video_path)


def run_playback(
    factory: EnvironmentFactory, brain: Brain, members: Sequence[Brain], options: PlaybackOptions
) -> list[float]:
    """Play episodes with `brain`, which consists of `members`, and return the return of each finished episode."""
    players = [member for member in members if isinstance(member, PlayerBrain)]
    agent_count = _choose_agent_count(factory, len(members), bool(players), options)
    writes_file = options.video_path is not None or options.recording_path is not None
    uses_game_window = factory.capabilities.has_own_window and not players and not writes_file
    opens_window = (bool(players) or not (writes_file or uses_game_window)) and _check_display(bool(players))
    if uses_game_window:
        agent_count = factory.capabilities.max_evaluation_agents
    episode_count = options.episode_count or (None if opens_window or uses_game_window else 1)
    returns: list[float] = []
    with ExitStack() as resources:
        environment = resources.enter_context(factory.create_environment(agent_count, is_rendered=True))
        if options.recording_path is not None:
            environment = resources.enter_context(
                _record_demonstration(
                    environment, factory.spaces.spec, options.behavior_name, agent_count, options.recording_path
                )
            )
        titles = [_format_title(members[slot % len(members)]) for slot in range(min(agent_count, frames.MAX_AGENTS))]
        camera = frames.FrameRenderer(environment, titles)
        rng = create_generator(RandomStream.VIDEO, options.seed)

        def generate_frames() -> Iterator[frames.Frame]:
            for _ in itertools.islice(itertools.count(), episode_count):
                seed = draw_environment_seed(rng)
                runner = EpisodeRunner(brain, environment, agent_count, seed, options.episode_limit)
                if opens_window or options.video_path is not None:
                    yield from camera.render_frames(
                        runner, *video.compute_frame_timing(environment.frames_per_second * options.speed)
                    )
                else:
                    runner.run()
                returns.extend(runner.get_evaluation().episodes.returns.tolist())

        frame_stream = generate_frames()
        if opens_window:
            frame_stream = _show_in_window(frame_stream, factory.name, players, environment.frames_per_second)
        if options.video_path is None:
            try:
                deque(frame_stream, maxlen=0)
            except HangInterrupt:
                raise
            except (EnvironmentClosedError, KeyboardInterrupt):
                pass  # Closing the window or pressing Ctrl-C is the normal way to end.
        else:
            video.save_video(frame_stream, options.video_path)
    return returns


def _choose_agent_count(
    factory: EnvironmentFactory, brain_count: int, has_player: bool, options: PlaybackOptions
) -> int:
    if options.agent_count:
        agent_count = options.agent_count
    elif has_player or brain_count > 1:
        agent_count = brain_count
    else:
        agent_count = 1 if options.recording_path else factory.capabilities.rendered_agent_count
    max_agent_count = min(frames.MAX_AGENTS, factory.capabilities.fixed_agent_count or frames.MAX_AGENTS)
    if agent_count > max_agent_count:
        raise GreenroomError(f"agents = {agent_count} is invalid: at most {max_agent_count} can be shown side by side.")
    return agent_count


def _check_display(is_required: bool) -> bool:
    """Return whether a window can be opened. If not, log a warning, or raise if `is_required`."""
    from greenroom.reporting import window

    if window.is_window_available():
        return True
    if is_required:
        raise GreenroomError("A player needs a window, and there is no display. Use the heuristic brain instead.")
    log.warning("There is no display to open a window on. To watch the episodes, add --save play.gif.")
    return False


def _show_in_window(
    frame_stream: Iterator[frames.Frame], target_name: str, players: Sequence[PlayerBrain], frames_per_second: float
) -> Iterator[frames.Frame]:
    from greenroom.reporting import window

    for player in players:
        log.warning("Press a key to begin, and Escape to stop. %s", player.legend)
    is_turn_based = 1 / frames_per_second >= window.TURN_BASED_FROM_SECONDS
    return window.display_frames(frame_stream, f"{target_name} - Greenroom", players, is_turn_based)


@contextmanager
def _record_demonstration(
    environment: Environment, spec: Spec, behavior_name: str, agent_count: int, path: Path
) -> Iterator[Environment]:
    """Yield a recording wrapper of `environment`. The steps played so far are saved even after an exception."""
    from greenroom.demonstrations.demo_format import SUFFIX, DemoWriter
    from greenroom.demonstrations.recorder import RecordingEnvironment

    if path.suffix != SUFFIX or path.exists():
        raise GreenroomError(f"--record {path} is invalid. Expected the path of a new {SUFFIX} file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = DemoWriter(spec, behavior_name)
    recording_environment = RecordingEnvironment(environment, writer, agent_count)
    try:
        yield recording_environment
    finally:
        recording_environment.flush_episodes()
        if writer.episodes:
            writer.save(path)


def _format_title(brain: Brain) -> str:
    return type(brain).__name__.removesuffix("Brain").lower()
