"""Graceful shutdown on the signals that ask the process to stop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import FrameType

UPDATE_STOP_TIMEOUT = 1.0
EVALUATION_STOP_TIMEOUT = 4.0
"""Seconds after a stop request at which the update in progress, and the final evaluations, are abandoned."""

# A closed terminal, Ctrl-\, Ctrl-Break on Windows, and the warnings that batch schedulers send before a time limit.
_OPTIONAL_SIGNAL_NAMES = ("SIGHUP", "SIGQUIT", "SIGBREAK", "SIGXCPU", "SIGUSR1")

_stop_request_time: float | None = None
_stop_timeout = ContextVar("stop_timeout", default=math.inf)


class _StopTimeout(KeyboardInterrupt):
    """Unwinds to the enclosing `abandon_after_stop`."""


@contextmanager
def handle_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether a stop has been requested.

    After the request, Ctrl-C raises KeyboardInterrupt. Other signals are absorbed while the run saves, because shells,
    `timeout` and systemd each send more than one.
    """
    global _stop_request_time
    is_requested = threading.Event()
    previous_handlers = {number: signal.getsignal(number) or signal.SIG_DFL for number in _get_stop_signals()}

    def request_stop(number: int, frame: FrameType | None) -> None:
        global _stop_request_time
        _stop_request_time = _stop_request_time or time.monotonic()
        is_requested.set()
        signal.signal(signal.SIGINT, previous_handlers[signal.SIGINT])

    for number in previous_handlers:
        signal.signal(number, request_stop)
    try:
        yield is_requested.is_set
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if is_requested.is_set():
            _stop_request_time = None


@contextmanager
def abandon_after_stop(seconds: float) -> Iterator[None]:
    """Leave the block at the first `check_stop_timeout` that runs more than `seconds` after a stop request."""
    token = _stop_timeout.set(seconds)
    try:
        with suppress(_StopTimeout):
            yield
    finally:
        _stop_timeout.reset(token)


def check_stop_timeout() -> None:
    """Mark a point at which long work can be abandoned. It has no effect outside `abandon_after_stop`."""
    if (request_time := _stop_request_time) and time.monotonic() - request_time > _stop_timeout.get():
        raise _StopTimeout


def _get_stop_signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []  # Only the main thread can set handlers.
    optional = [getattr(signal, name) for name in _OPTIONAL_SIGNAL_NAMES if hasattr(signal, name)]
    # A signal that is ignored, as under nohup, or that the caller handles, would not have ended the process.
    return [
        signal.SIGINT,
        signal.SIGTERM,
        *(number for number in optional if signal.getsignal(number) == signal.SIG_DFL),
    ]


@contextmanager
def ignore_sigint_in_children() -> Iterator[None]:
    """Make child processes started in this block ignore Ctrl-C, which a terminal sends to the whole job."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
