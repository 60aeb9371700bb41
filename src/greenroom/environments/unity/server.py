"""The gRPC server for one player. Each call from the game blocks until the trainer sends a reply."""

import errno
import itertools
import os
import queue
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from google.protobuf.message import DecodeError

from greenroom.core.errors import GreenroomError
from greenroom.environments.unity import messages
from greenroom.environments.unity.messages import PlayerError, ProtoMessage

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC reads this when it is imported.
import grpc

MAX_MESSAGE_BYTES = 256 * 2**20
SHUTDOWN_TIMEOUT_SECONDS = 2
TRAINER_PACKAGE_VERSION = "1.1.0"
"""The version of the `mlagents` Python package that the server reports to Unity."""

type PlayerEvent = ProtoMessage | PlayerError


class PlayerQuitError(PlayerError):
    """The game closed the connection in an orderly way."""


class Connection:
    """Passes the trainer's replies to the thread that communicates with the game."""

    def __init__(self) -> None:
        self.package = ""
        """The version of the game's ML-Agents package."""
        self._replies, self._is_closing = queue.SimpleQueue[bytes | None](), False

    def send_reply(self, reply: ProtoMessage) -> None:
        self._replies.put(reply.SerializeToString())

    def request_shutdown(self) -> None:
        """Tell the game to quit, in reply to its pending or next call."""
        self._is_closing = True
        self._replies.put(None)


class Server(Connection):
    """`on_event` receives each message or error, on a gRPC thread. Each message needs exactly one `send_reply`."""

    def __init__(
        self, port: int, seed: int, area_count: int, on_event: Callable[[PlayerEvent], None], is_editor: bool = False
    ) -> None:
        """With `is_editor`, the game may connect again after it has quit."""
        super().__init__()
        self._on_event, self._is_editor = on_event, is_editor
        self._seeds, self._area_count = itertools.count(seed), area_count
        self._peer: str | None = None
        self._disconnected = threading.Event()
        self._executor = ThreadPoolExecutor(2, "unity")
        # Unity's call is unary. A stream has the same wire format, and lets the handler detect an oversized message.
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            messages.METHOD: grpc.stream_unary_rpc_method_handler(self._handle_call)
        }
        self._server = grpc.server(
            self._executor,
            [grpc.method_handlers_generic_handler(messages.SERVICE, handlers)],
            options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)],
        )
        for address in _find_loopback_addresses(port, is_editor):
            self._server.add_insecure_port(address)
        self._server.start()
        _live_servers.add(self)

    def close(self, graceful: bool) -> None:
        """With `graceful`, first wait until the game has been told to quit."""
        self.request_shutdown()
        if sys.is_finalizing():  # Called from a destructor. Stopping needs a new thread, which would never start.
            return
        if graceful and self._peer:
            self._disconnected.wait(SHUTDOWN_TIMEOUT_SECONDS)
        self._server.stop(0.5).wait()
        self._executor.shutdown()

    def _handle_call(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        try:
            message = messages.Message.FromString(next(requests))
        except DecodeError:
            return self._disconnect(PlayerError("sent a message that is not ML-Agents' protocol"))
        except (grpc.RpcError, StopIteration):
            return self._disconnect(
                PlayerError(f"sent a message that was incomplete, or over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
            )
        if message.header.status != messages.OK:
            return self._disconnect(PlayerQuitError("has quit"))  # The Editor is frozen until this returns.
        is_step = message.output.HasField("step")
        if not is_step:
            if self._peer not in (None, context.peer()):
                return _serialize_message(
                    messages.create_shutdown_message()
                )  # A second game, which must not disturb the first.
            if message.output.initialization_output.version:
                return self._handle_handshake(message.output.initialization_output, context.peer())
        if not self._is_closing:
            self._on_event(message)
            if (reply := self._replies.get()) is not None:
                return reply
        self._disconnected.set()
        # Before the first reset, closing the connection would leave the game running, so it is sent QUIT.
        return _serialize_message(
            messages.create_shutdown_message() if is_step else messages.create_reply(messages.QUIT)
        )

    def _handle_handshake(self, handshake: ProtoMessage, peer: str) -> bytes:
        self._peer, self.package = peer, handshake.package
        if handshake.version.partition(".")[0] != messages.VERSION.partition(".")[0]:
            self._is_closing = True
            self._on_event(
                PlayerError(
                    f"speaks protocol {handshake.version:.20} (package {handshake.package:.20}), but Greenroom "
                    f"expects {messages.VERSION}. Use the com.unity.ml-agents package, version 2.0 or later"
                )
            )
        return _create_handshake_reply(next(self._seeds), self._area_count)

    def _disconnect(self, error: PlayerError) -> bytes:
        if self._is_editor and isinstance(error, PlayerQuitError) and not self._is_closing:
            self._peer = None  # The port stays open, because Unity tries to connect only once after Play.
        else:
            self._is_closing = True
            self._disconnected.set()
        self._on_event(error)
        return _serialize_message(messages.create_shutdown_message())


def _serialize_message(message: ProtoMessage) -> bytes:
    serialized: bytes = message.SerializeToString()
    return serialized


def _create_handshake_reply(seed: int, area_count: int) -> bytes:
    reply = messages.Message(header={"status": messages.OK})
    settings = reply.input.initialization_input
    settings.seed, settings.areas = seed % 2**31, area_count
    settings.version, settings.package = messages.VERSION, TRAINER_PACKAGE_VERSION
    for name, is_supported in messages.CAPABILITIES.items():
        setattr(settings.capabilities, name, is_supported)
    return _serialize_message(reply)


def _find_loopback_addresses(port: int, is_editor: bool) -> list[str]:
    """Return the IPv4 and, if available, the IPv6 address, since Unity's `localhost` may resolve to either."""
    addresses = []
    for family, host, url_host in ((socket.AF_INET, "127.0.0.1", "127.0.0.1"), (socket.AF_INET6, "::1", "[::1]")):
        try:
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            if family == socket.AF_INET6 and error.errno != errno.EADDRINUSE:
                continue
            problem = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error.strerror})"
            remedy = (
                "The Unity Editor connects only to that port, so stop the process that listens on it, usually "
                "another trainer. Or use a build, which can connect to any port"
                if is_editor
                else "Stop the other trainer, or choose another port: --base-port with learn, and --set game.port=N "
                "otherwise"
            )
            raise GreenroomError(f"Port {port} {problem}. {remedy}.") from None
        addresses.append(f"{url_host}:{port}")
    return addresses


def _shut_down_live_servers() -> None:
    for server in list(_live_servers):
        server.request_shutdown()


_live_servers = weakref.WeakSet[Server]()
# Python joins the executor's threads before it runs `atexit`, so a script that left its game open would never exit.
threading._register_atexit(_shut_down_live_servers)  # type: ignore[attr-defined]
