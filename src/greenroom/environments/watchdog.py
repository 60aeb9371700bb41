"""Interrupts a run when a Python environment's `step` or `reset` hangs. A Unity game has a separate timeout."""

import _thread
import functools
import itertools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from greenroom.core.errors import GreenroomError
from greenroom.environments.contract import explain_exception

GAME_TIMEOUT = 120
POLLS_PER_TIMEOUT = 10
"""A call times out after this many polls. Counting polls, not seconds, ignores time spent suspended."""

if sys.platform == "win32":
    _TIMEOUT_SIGNAL = signal.SIGABRT  # Only simulated: Windows has no user-defined signal.

    def _interrupt_thread(thread_id: int) -> None:
        _thread.interrupt_main(_TIMEOUT_SIGNAL)
else:
    _TIMEOUT_SIGNAL = signal.SIGUSR2

    def _interrupt_thread(thread_id: int) -> None:
        signal.pthread_kill(thread_id, _TIMEOUT_SIGNAL)


_active_calls: dict[int, tuple[str, int] | None] = {}
"""By thread id: the method name and the unique id of the innermost watched call in progress."""
_call_ids = itertools.count()


class HangInterrupt(KeyboardInterrupt):
    """A KeyboardInterrupt, so that an `except Exception` in the environment cannot catch it."""


def mark_watched[**Parameters, Result](method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a method that calls the user's `step` or `reset`, so that `watch_for_hangs` can time it out.

    It also converts `sys.exit`, and the exceptions that a breach of the API causes, to a GreenroomError.
    """
    method_name = method.__name__

    @functools.wraps(method)
    def call_marked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        thread_id = threading.get_ident()
        outer_call = _active_calls.get(thread_id)
        try:
            _active_calls[thread_id] = method_name, next(_call_ids)
            return method(*args, **kwargs)
        except (SystemExit, TypeError, ValueError, AttributeError) as error:
            if explanation := explain_exception(method_name, error):
                raise explanation from None
            raise
        finally:
            _active_calls[thread_id] = outer_call

    return call_marked


@contextmanager
def watch_for_hangs(seconds: float) -> Iterator[None]:
    """Raise a GreenroomError if one `mark_watched` call lasts `seconds`. Only the main thread can be interrupted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    thread_id, stopped, timed_out = threading.get_ident(), threading.Event(), threading.Event()
    _active_calls[thread_id] = None  # An earlier interrupt can have arrived just before a marker was cleared.

    def poll_active_call() -> None:
        previous_call, poll_count = None, 0
        while not stopped.wait(seconds / POLLS_PER_TIMEOUT):
            call = _active_calls[thread_id]
            poll_count = poll_count + 1 if call and call == previous_call else 0
            previous_call = call
            if poll_count >= POLLS_PER_TIMEOUT:
                timed_out.set()
                _interrupt_thread(thread_id)

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if not timed_out.is_set():
            raise KeyboardInterrupt  # Another process sent the signal.
        if (call := _active_calls[thread_id]) and not sys.gettrace():  # A debugger may pause the call for any time.
            raise HangInterrupt(
                f"The game has hung: its {call[0]}() has not returned for {seconds:g} s. "
                "If it is only slow, raise game_timeout."
            )

    previous_handler = signal.signal(_TIMEOUT_SIGNAL, handle_signal) or signal.SIG_DFL
    poller = threading.Thread(target=poll_active_call, name="watchdog", daemon=True)
    poller.start()
    try:
        yield
    except HangInterrupt as interrupt:
        raise GreenroomError(str(interrupt)) from None
    finally:
        stopped.set()
        poller.join()
        signal.signal(_TIMEOUT_SIGNAL, previous_handler)
