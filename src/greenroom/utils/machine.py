"""The resources of this machine: CPU cores, memory and a display."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from greenroom.core.errors import GreenroomError

MAX_MEMORY_FRACTION = 0.8
"""The rest is left for Python, the environment and the operating system."""


class ProcessGroupOptions(TypedDict):
    start_new_session: bool
    creationflags: int


NEW_PROCESS_GROUP_OPTIONS = ProcessGroupOptions(
    start_new_session=True, creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
)
"""Keyword arguments for `Popen`, so that Ctrl-C reaches the trainer and not the child."""


def count_cpu_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def may_have_display() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def get_memory_limit() -> int:
    """Return the bytes that this process may use: physical memory, or a lower container limit or ulimit."""
    import psutil

    limits: list[int] = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def check_memory(required_bytes: int, description: str, remedy: str) -> None:
    """Raise if allocating `required_bytes` would exceed the memory limit. Call this before allocating."""
    if required_bytes > MAX_MEMORY_FRACTION * (limit := get_memory_limit()):
        raise GreenroomError(
            f"{description} would take about {required_bytes / 2**30:,.1f} GiB, and this machine allows "
            f"{limit / 2**30:,.1f} GiB in all. {remedy}, or shrink the observations."
        )
