"""A worker in a plain subprocess. A `multiprocessing` process would rerun the user's script when it starts."""

import io
import pickle
import subprocess
import sys
from contextlib import closing, suppress
from typing import IO

from greenroom.distributed.worker import Worker, WorkerLostError, WorkerServer, unwrap_reply
from greenroom.utils.machine import NEW_PROCESS_GROUP_OPTIONS

CLOSE_TIMEOUT_SECONDS = 3

# The reply pipe is duplicated before any other import, so that whatever the environment prints goes to standard error.
_BOOTSTRAP_SCRIPT = """
import os, pickle, sys
reply_pipe = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
from greenroom.distributed.process_worker import serve_requests
serve_requests(sys.stdin.buffer, reply_pipe)
"""


class ProcessWorker(Worker):
    """Exchanges pickled messages with a subprocess, which exits when its standard input is closed."""

    def __init__(self, serialized_factory: bytes) -> None:
        command = [sys.executable, "-P", "-c", _BOOTSTRAP_SCRIPT]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **NEW_PROCESS_GROUP_OPTIONS
        )
        assert self._process.stdin and self._process.stdout
        self._request_pipe, self._reply_pipe = self._process.stdin, self._process.stdout
        self._send_message(sys.path)
        self._send_message(serialized_factory)

    def send(self, method_name: str, *arguments: object) -> None:
        self._send_message((method_name, arguments))

    def _send_message(self, message: object) -> None:
        try:
            _write_message(self._request_pipe, message)
        except (OSError, ValueError):
            raise self._close_dead_process() from None

    def receive(self) -> object:
        try:
            reply = pickle.load(self._reply_pipe)
        except (EOFError, ValueError, pickle.UnpicklingError):
            raise self._close_dead_process() from None
        return unwrap_reply(reply)

    def _close_dead_process(self) -> WorkerLostError:
        """Reap the process, and return the error that reports its exit status."""
        self.close()
        return WorkerLostError(f"A worker process died with exit status {self._process.returncode}.")

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        for pipe in (self._request_pipe, self._reply_pipe):
            with suppress(OSError):
                pipe.close()
        try:
            self._process.wait(CLOSE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _write_message(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def serve_requests(request_pipe: io.BufferedReader, reply_pipe: IO[bytes]) -> None:
    """Run the worker's main loop until `request_pipe` is closed."""
    with closing(WorkerServer(pickle.load(request_pipe))) as server, suppress(OSError):
        while request_pipe.peek(1):
            _write_message(reply_pipe, server.call(*pickle.load(request_pipe)))
