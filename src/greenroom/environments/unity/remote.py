"""A build on a cluster node. It connects to a server on that node's loopback, whose messages are relayed here."""

import queue
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from greenroom.core.errors import GreenroomError
from greenroom.distributed.worker import NodeLostError, WorkerFactory, serialize_for_worker
from greenroom.environments.unity import messages
from greenroom.environments.unity.builds import BuildProcess, require_program
from greenroom.environments.unity.messages import PlayerError
from greenroom.environments.unity.server import Connection, PlayerEvent, Server

POLL_SECONDS = 0.2
JOIN_TIMEOUT_SECONDS = 5


class PlayerNodeLostError(PlayerError):
    """The cluster node that ran the player is gone."""


class RemoteBuild:
    """Runs in the worker, and owns the build's process and its server."""

    def __init__(
        self, program: Path, port: int, seed: int, area_count: int, has_graphics: bool, arguments: tuple[str, ...]
    ) -> None:
        self._events = queue.SimpleQueue[PlayerEvent]()
        self._log_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        program = require_program(program)
        self._server = Server(port, seed, area_count, self._events.put)
        log_path = Path(self._log_directory.name, "Player.log")
        self._process = BuildProcess(program, port, has_graphics, log_path, arguments)

    def exchange_messages(self, reply: bytes | None) -> tuple[bytes | PlayerError | None, str, int | None]:
        """Send `reply`. Return the next event if one arrives in time, the package version, and the exit status."""
        if reply is not None:
            self._server.send_reply(messages.Message.FromString(reply))
        try:
            event = self._events.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return None, "", self._process.exit_status
        return event if isinstance(event, PlayerError) else event.SerializeToString(), self._server.package, None

    def terminate(self, timeout_seconds: float) -> str:
        """Stop the build, and return the tail of its log."""
        self._server.close(graceful=timeout_seconds > 0)
        self._process.terminate(timeout_seconds)
        return self._process.read_log_tail()

    def close(self) -> None:
        self.terminate(0)
        self._log_directory.cleanup()


class RemoteBuildProxy(Connection):
    """Runs in the trainer, with the interfaces of both `Server` and `BuildProcess`."""

    def __init__(
        self,
        create_worker: WorkerFactory,
        create_build: Callable[[], RemoteBuild],
        on_event: Callable[[PlayerEvent], None],
    ) -> None:
        super().__init__()
        self._worker = create_worker(serialize_for_worker(create_build, ""))
        self._log_tail = ""
        self.exit_status: int | None = None
        self._thread = threading.Thread(target=self._relay_messages, args=[on_event], daemon=True)
        self._thread.start()

    def _relay_messages(self, on_event: Callable[[PlayerEvent], None]) -> None:
        reply = None
        while not self._is_closing:
            try:
                event, package, self.exit_status = self._worker.call("exchange_messages", reply)
                reply = None
            except (GreenroomError, RuntimeError) as error:
                error_class = PlayerNodeLostError if isinstance(error, NodeLostError) else PlayerError
                event, package = error_class(f"failed on the cluster: {str(error).rstrip('.')}"), ""
            if event is not None:
                self.package = package
                on_event(event if isinstance(event, PlayerError) else messages.Message.FromString(event))
                reply = self._replies.get()

    def close(self, graceful: bool) -> None:
        self.request_shutdown()
        self._thread.join(JOIN_TIMEOUT_SECONDS)

    def terminate(self, timeout_seconds: float) -> None:
        with suppress(GreenroomError, RuntimeError):
            self._log_tail = self._worker.call("terminate", timeout_seconds)
        self._worker.close()

    def read_log_tail(self) -> str:
        return self._log_tail
