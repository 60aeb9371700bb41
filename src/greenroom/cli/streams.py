"""Keeps a run alive after its terminal or output pipe has been closed."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO, cast

# A closed pipe, a closed terminal, and a closed pipe on Windows.
_DISCONNECTED_ERRNOS = (errno.EPIPE, errno.EIO, errno.EINVAL)


class _DisconnectableStream:
    """Discards all further output once the other end has closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._discard_if_disconnected():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discard_if_disconnected():
            self._stream.flush()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    @contextmanager
    def _discard_if_disconnected(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _DISCONNECTED_ERRNOS:
                raise
            with open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), self._stream.fileno())


def tolerate_closed_output() -> None:
    sys.stdout, sys.stderr = (cast(TextIO, _DisconnectableStream(stream)) for stream in (sys.stdout, sys.stderr))
