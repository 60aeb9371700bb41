"""Process-wide speed tuning, and the switch that disables it. `utils.xla` has the tuning that needs JAX.

`GREENROOM_DISABLE_TUNING=1` disables all tuning. A comma-separated list of names, from `PROCESS_TUNINGS` here and
`XLA_TUNINGS` there, disables only those, so that each can be measured alone.
"""

import atexit
import gc
import os
from collections.abc import Callable

DISABLE_TUNING_VARIABLE = "GREENROOM_DISABLE_TUNING"

_DISABLE_ALL = "1"


def get_disabled_tuning_names() -> set[str]:
    """Return the names that the environment variable lists. "0" and "1" are not names."""
    return _parse_switch() - {"", "0", _DISABLE_ALL}


def is_tuning_enabled(name: str | None = None) -> bool:
    """Return whether the tuning `name` is enabled, or with no name, whether tuning as a whole is."""
    return _parse_switch().isdisjoint((_DISABLE_ALL, name))


def _parse_switch() -> set[str]:
    return {value.strip() for value in os.environ.get(DISABLE_TUNING_VARIABLE, "").split(",")}


def _reduce_garbage_collection() -> None:
    """Importing JAX creates a million long-lived objects. Scanning them, then and at exit, costs half a second."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


PROCESS_TUNINGS: dict[str, Callable[[], None]] = {
    "reduce_garbage_collection": _reduce_garbage_collection,
}


def tune_process() -> None:
    """Apply the enabled `PROCESS_TUNINGS`. They last until exit, so only the command line calls this."""
    for name, apply_tuning in PROCESS_TUNINGS.items():
        if is_tuning_enabled(name):
            apply_tuning()
