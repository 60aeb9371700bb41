"""Errors whose messages name the cause and the remedy, and so need no traceback."""

import difflib
import re
from collections.abc import Callable, Iterable


class GreenroomError(Exception):
    """An error that the user can fix. The command line prints only the message."""


class NotFiniteError(GreenroomError):
    """An observation, a reward or a gradient contains a NaN or an infinity."""


class WriteError(GreenroomError):
    """A file could not be written, because of its permissions or a full disk."""

    @classmethod
    def from_path(cls, path: object, reason: object) -> "WriteError":
        return cls(f"{path} cannot be written ({reason}). Check its permissions and the free space.")


class EnvironmentClosedError(GreenroomError):
    """The user closed the environment. Training handles this by saving and stopping."""


class EnvironmentDisconnectedError(EnvironmentClosedError):
    """The user stopped an environment that can reconnect. Training saves, waits for it and continues."""

    def __init__(self, message: str, wait_for_reconnection: Callable[[Callable[[], bool]], None]) -> None:
        """`wait_for_reconnection` takes a `should_stop` function, and raises `EnvironmentClosedError` on timeout."""
        super().__init__(message)
        self.wait_for_reconnection = wait_for_reconnection


class ZeroSumChange(GreenroomError):
    """Training games contradict the random games that decided whether to use self-play."""

    def __init__(self, message: str, is_zero_sum: bool = False) -> None:
        super().__init__(message)
        self.is_zero_sum = is_zero_sum


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the closest valid name, or "" if none is close."""
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(name.lower(), names_by_lowercase, n=1)
    return f" Did you mean '{names_by_lowercase[matches[0]]}'?" if matches else ""


def create_not_finite_error(source: str) -> NotFiniteError:
    return NotFiniteError(
        f"The environment returned a NaN or an infinity in {source}. "
        "Look for a division by zero or an overflow in the code that computes it."
    )


def find_misspelled_name(name: str, valid_names: Iterable[str]) -> str | None:
    """Return the valid name that `name` is a typo of. Unlike `suggest_name`, this rejects a merely similar name."""

    def normalize_name(name: str) -> str:
        return re.sub(r"[-_ ]", "", name.lower())

    key = normalize_name(name)
    candidates = {normalize_name(valid): valid for valid in valid_names}
    similar_lengths = [candidate for candidate in candidates if abs(len(candidate) - len(key)) <= 1]
    matches = difflib.get_close_matches(key, similar_lengths, n=1, cutoff=0.8)
    return candidates[matches[0]] if matches else None
