"""One running copy of a Unity game, the Editor or a build: its connection, its process and its restarts."""

import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.request import getproxies

from greenroom.core.errors import EnvironmentClosedError, GreenroomError
from greenroom.core.types import FloatOrder
from greenroom.distributed.worker import WorkerFactory
from greenroom.environments.unity.builds import BuildProcess
from greenroom.environments.unity.messages import PlayerError, ProtoMessage
from greenroom.environments.unity.remote import PlayerNodeLostError, RemoteBuild, RemoteBuildProxy
from greenroom.environments.unity.server import PlayerEvent, PlayerQuitError, Server
from greenroom.environments.unity.side_channels import EngineConfig

EDITOR_PORT = 5004
FIRST_BUILD_PORT = 5005
QUIT_TIMEOUT_SECONDS = 5
EDITOR_STOPPED = "Play was stopped in the Unity Editor"

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    """How to start a game and connect to it."""

    program: Path | None
    """The build's executable, or None for the Editor."""
    port: int
    """The port of the first player. The others use the following ports."""
    log_directory: Path
    """The directory for the players' log files."""
    player_count: int = 1
    area_count: int = 1
    """The number of training areas in each player."""
    seed: int = 0
    arguments: tuple[str, ...] = ()
    graphics: Literal["all", "first", "none"] = "all"
    """Which players render."""
    engine: EngineConfig = field(default_factory=EngineConfig)
    float_order: FloatOrder = "auto"
    create_worker: WorkerFactory | None = None
    """Creates the workers that run the builds. With None they run on this machine."""
    timeout_seconds: float = 60
    """Seconds to wait for the connection, and for each step."""
    max_lifetime_restarts: int = 10
    """The maximum number of restarts of each player, or -1 for no limit."""
    max_restarts_per_period: int = 1
    """The maximum number of restarts of each player within `restart_period_seconds`, or -1 for no limit."""
    restart_period_seconds: float = 60


class Player:
    """`on_event` receives the player, its `connection_id` and each event, on a background thread."""

    def __init__(
        self, config: LaunchConfig, index: int, on_event: Callable[["Player", object, PlayerEvent], None]
    ) -> None:
        self._config, self.index, self._on_event = config, index, on_event
        self.port = config.port + index
        self._restart_times: list[float] = []
        self._has_played = False
        self._start()

    def _reset_protocol_state(self) -> None:
        self.stage: Literal["connecting", "resetting", "playing"] = "connecting"
        self.behavior_specs: dict[str, ProtoMessage | None] = {}
        """By behavior key. An entry becomes None once it has been read."""
        self.outbox = self._config.engine.encode_frames()
        """Side-channel frames for the next reply."""
        self.needs_reset = False
        self.pending_requests: list[tuple[str, str, list[int]]] | None = None
        """While the game waits for a reply: the key, the name and the request rows of each behavior."""
        self.reset_deadline()

    def _start(self) -> None:
        config = self._config
        self._reset_protocol_state()
        self.connection_id = object()
        """Distinguishes this connection's events from those sent before a restart."""
        self._process: BuildProcess | RemoteBuildProxy | None = None
        seed = config.seed + self.index + config.player_count * len(self._restart_times)
        has_graphics = config.graphics == "all" or (config.graphics == "first" and self.index == 0)
        on_event = functools.partial(self._on_event, self, self.connection_id)
        self.server: Server | RemoteBuildProxy
        if config.create_worker:
            if config.program is None:
                raise GreenroomError("--ray needs a build to start on the cluster's nodes. Name one, or remove --ray.")
            create_build = functools.partial(
                RemoteBuild, config.program, self.port, seed, config.area_count, has_graphics, config.arguments
            )
            self.server = self._process = RemoteBuildProxy(config.create_worker, create_build, on_event)
            return
        self.server = Server(self.port, seed, config.area_count, on_event, is_editor=config.program is None)
        if config.program is None:
            log.warning("Listening on port %d. Press Play in the Unity Editor.", self.port)
            return
        try:
            log_path = config.log_directory / f"Player-{self.index}.log"
            self._process = BuildProcess(config.program, self.port, has_graphics, log_path, config.arguments)
        except BaseException:
            self.server.close(graceful=False)
            raise
        log.debug("Started %s on port %d.", config.program, self.port)

    def send_reply(self, reply: ProtoMessage) -> None:
        self.outbox, self.pending_requests = b"", None
        self.reset_deadline()
        self.server.send_reply(reply)

    def reset_deadline(self) -> None:
        self._deadline = time.monotonic() + self._config.timeout_seconds

    def log_connection(self) -> None:
        name = "The Unity Editor" if self._process is None else f"The player on port {self.port}"
        package = f", with ML-Agents {self.server.package:.20}" if self.server.package else ""
        log.warning("%s has connected%s.", name, package)

    def mark_playing(self) -> None:
        self.stage, self._has_played = "playing", True

    def detect_failure(self) -> PlayerError | None:
        """Return an error if a message is due and the game has exited or timed out."""
        if self.pending_requests is not None:
            return None
        if self._process and (exit_status := self._process.exit_status) is not None:
            suffix = "" if self.stage == "playing" else " before any agent asked for a decision"
            return PlayerError(f"exited with status {exit_status}{suffix}")
        if time.monotonic() < self._deadline:
            return None
        within_timeout = f"within {self._config.timeout_seconds:g} s"
        if self.stage == "connecting" and self._process is None:
            proxy_advice = ". With a proxy, set no_proxy=localhost before starting Unity" if getproxies() else ""
            return PlayerError(
                f"did not connect {within_timeout}. Press Play after starting Greenroom, or raise timeout_wait"
                + proxy_advice
            )
        if self.stage == "connecting":
            return PlayerError(
                f"started, but did not connect {within_timeout}. "
                "Check that its scene has an agent, or raise timeout_wait"
            )
        if not self._has_played:
            return PlayerError(
                f"connected, but no agent asked for a decision {within_timeout}. "
                "Give each agent a Decision Requester, and set its Behavior Type to Default"
            )
        return PlayerError(
            f"stopped answering: no message arrived {within_timeout}. If it is only slow or paused, raise timeout_wait"
        )

    def restart_or_raise(self, error: PlayerError) -> None:
        """Restart a build that has played before, within the restart limits. Otherwise report `error`."""
        if self._process is None:
            self._listen_again_or_raise(error)
            return
        config, current_time = self._config, time.monotonic()
        self.close(graceful=False)
        description, log_tail = f"The player on port {self.port} {error}", self._process.read_log_tail()
        if not self._has_played:
            raise GreenroomError(f"{description}.{log_tail}")
        if isinstance(error, PlayerNodeLostError):  # Not the game's failure, so the restart limits do not apply.
            log.warning("%s. Restarting it.", description)
            self._start()
            return
        recent_count = sum(
            current_time - restart_time < config.restart_period_seconds for restart_time in self._restart_times
        )
        for setting_name, restart_count, limit in (
            ("max_lifetime_restarts", len(self._restart_times), config.max_lifetime_restarts),
            ("restarts_rate_limit_n", recent_count, config.max_restarts_per_period),
        ):
            if 0 <= limit <= restart_count:
                raise GreenroomError(f"{description}, and {setting_name} = {limit} allows no restart.{log_tail}")
        log.warning("%s. Restarting it.%s", description, log_tail)
        self._restart_times.append(current_time)
        self._start()

    def _listen_again_or_raise(self, error: PlayerError) -> None:
        """Accept another Play after Stop in the Editor. Stop is deliberate, so the rate limit does not apply."""
        config, is_stopped = self._config, isinstance(error, PlayerQuitError)
        if is_stopped and not 0 <= config.max_lifetime_restarts <= len(self._restart_times):
            self._restart_times.append(time.monotonic())
            self._reset_protocol_state()
            return
        self.close(graceful=False)
        if is_stopped:
            raise EnvironmentClosedError(
                f"{EDITOR_STOPPED}, and max_lifetime_restarts = {config.max_lifetime_restarts} allows no restart."
            )
        if self._has_played and self.stage == "connecting":
            raise EnvironmentClosedError(f"Play was not pressed again within {config.timeout_seconds:g} s.")
        raise GreenroomError(f"The Unity Editor {error}.")

    def close(self, graceful: bool) -> None:
        """With `graceful`, give the game time to quit before it is killed."""
        is_alive = self._process is None or self._process.exit_status is None
        try:
            self.server.close(graceful and is_alive)
        finally:
            if self._process:
                self._process.terminate(QUIT_TIMEOUT_SECONDS if graceful and self.stage != "connecting" else 0)
