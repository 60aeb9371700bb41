"""Atomic file writes, so that a killed process leaves either the old file or the new one, and directory locks."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from greenroom.core.errors import GreenroomError

TEMPORARY_PREFIX = ".partial-"
REPLACE_TIMEOUT_SECONDS = 10


@contextmanager
def replace_atomically(path: Path, is_durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` when the block exits without an error."""
    temporary_path = path.with_name(TEMPORARY_PREFIX + path.name)
    try:
        yield temporary_path
        if is_durable:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        _replace_with_retries(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _replace_with_retries(temporary_path: Path, path: Path) -> None:
    """On Windows, replacing fails while another program, such as an editor or a virus scanner, has the file open."""
    for _ in range(REPLACE_TIMEOUT_SECONDS * 20 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            temporary_path.replace(path)
            return
        time.sleep(0.05)
    temporary_path.replace(path)


def remove_unless_in_use(path: Path) -> None:
    """Delete an obsolete file. If a program on Windows has it open, leave it rather than end the run."""
    with suppress(PermissionError):
        path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, is_durable: bool = True) -> None:
    with replace_atomically(path, is_durable) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` for one run. The operating system releases the lock if the process is killed."""
    import filelock

    lock = filelock.FileLock(directory / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise GreenroomError(
            f"{directory} is in use by another run. Wait for it to end, or choose another run directory."
        ) from None
    try:
        yield
    finally:
        lock.release()
