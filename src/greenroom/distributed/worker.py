"""The interface of a worker, and the server that runs in the worker's process."""

import errno
import pickle
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from greenroom.core.errors import GreenroomError, WriteError
from greenroom.utils.global_generators import seed_global_generators


class WorkerLostError(GreenroomError):
    """The worker's process or node died, or it exceeded a timeout."""


class NodeLostError(WorkerLostError):
    """The worker's cluster node was lost. The work itself did not fail, so it can be retried on another node."""


class Worker(ABC):
    """Calls methods of a remote object, which a pickled factory creates. One `receive` follows each `send`."""

    @abstractmethod
    def send(self, method_name: str, *arguments: object) -> None:
        """Start a call without waiting for it."""

    @abstractmethod
    def receive(self) -> Any:
        """Wait for the call, and return its result or raise its exception."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def kill(self) -> None:
        """Terminate the worker, from any thread. A pending `receive` then raises."""

    def call(self, method_name: str, *arguments: object) -> Any:
        self.send(method_name, *arguments)
        return self.receive()


type WorkerFactory = Callable[[bytes], Worker]
"""Starts a worker from the result of `serialize_for_worker`."""


@dataclass(frozen=True)
class ErrorReply:
    error: Exception


class WorkerServer:
    """Runs in the worker. It creates the object at the first call, so that a constructor's error is a reply too."""

    def __init__(self, serialized_factory: bytes) -> None:
        self._serialized_factory = serialized_factory
        self._instance: Any = None

    def call(self, method_name: str, arguments: tuple[object, ...]) -> object:
        """Return the method's result, or an `ErrorReply`."""
        try:
            if self._instance is None:
                self._instance = deserialize_in_worker(self._serialized_factory)()
            return getattr(self._instance, method_name)(*arguments)
        except GreenroomError as error:
            return ErrorReply(error)
        except Exception as error:
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                return ErrorReply(WriteError.from_path(error.filename or "A file", error.strerror))
            # The user's exception class may not be importable in the main process, so the traceback is sent as text.
            return ErrorReply(RuntimeError(f"The game failed in a worker process:\n\n{traceback.format_exc()}"))

    def close(self) -> None:
        if self._instance is not None:
            self._instance.close()


def unwrap_reply(reply: object) -> object:
    if isinstance(reply, ErrorReply):
        raise reply.error
    return reply


def serialize_for_worker(value: object, remedy: str) -> bytes:
    """Pickle a worker's factory, or an argument that holds user code. `remedy` ends the message of a failure."""
    import cloudpickle

    try:
        serialized_value: bytes = cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError) as error:
        raise GreenroomError(f"The environment cannot be sent to a worker process ({error}). {remedy}") from None
    return serialized_value


@seed_global_generators(0)
def deserialize_in_worker(serialized_value: bytes) -> Any:
    """Invert `serialize_for_worker`. This imports the user's modules, with the seed that the main process used."""
    return pickle.loads(serialized_value)
