"""Timing out calls into an environment."""

import threading
import time

import pytest

from greenroom import GreenroomError
from greenroom.environments.watchdog import mark_watched, watch_for_hangs

TIMEOUT_SECONDS = 0.3


def sleep_in_slices(seconds):
    """Windows delivers the interrupt only between two sleeps."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(0.002)


@mark_watched
def step(seconds):
    sleep_in_slices(seconds)


@mark_watched
def reset(seconds):
    step(0)
    sleep_in_slices(seconds)


@pytest.mark.parametrize("method", [step, reset])
def test_long_call_raises_and_names_the_method(method):
    with pytest.raises(GreenroomError, match=rf"its {method.__name__}\(\) has not"), watch_for_hangs(TIMEOUT_SECONDS):
        method(30)


def test_timeout_applies_to_each_call_separately():
    with watch_for_hangs(TIMEOUT_SECONDS):
        deadline = time.monotonic() + 3 * TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            step(0.002)


def test_unmarked_code_and_other_threads_do_not_time_out():
    thread = threading.Thread(target=step, args=[3 * TIMEOUT_SECONDS])
    with watch_for_hangs(TIMEOUT_SECONDS):
        step(0)
        thread.start()
        thread.join()
