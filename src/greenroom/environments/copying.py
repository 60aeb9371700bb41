"""Copies a user's environment instance with the changes that were made to it after its construction."""

import copy
from collections.abc import Callable
from typing import Any

from greenroom.core.errors import GreenroomError

_FACTORY_REMEDY = "Pass a function that creates and configures the environment instead of an instance."


class InstanceCopier:
    """A picklable factory of copies of `instance` as it is now."""

    def __init__(self, instance: object) -> None:
        self.original = instance
        """None after pickling."""
        try:
            self._snapshot = preserve_attributes(copy.deepcopy(preserve_attributes(instance)))
        except Exception as error:  # A native object can raise any type.
            raise GreenroomError(
                f"Each agent needs a separate environment, and this instance cannot be copied ({error}). "
                f"{_FACTORY_REMEDY}"
            ) from None

    def __call__(self) -> Any:
        return copy.deepcopy(self._snapshot)

    def __getstate__(self) -> dict[str, object]:
        return {"snapshot": self._snapshot}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.original, self._snapshot = None, preserve_attributes(state["snapshot"])


def create_copy_error(name: str) -> GreenroomError:
    return GreenroomError(
        f"Each agent needs a separate environment, but a copy of the instance {name} returns other observations or "
        f"rewards than the instance does for the same seed and actions. {_FACTORY_REMEDY}"
    )


def preserve_attributes(source: object) -> object:
    """Return an object that is copied or unpickled as `source`, with the attributes that EzPickle would lose.

    EzPickle, which MuJoCo, Box2D, Atari and PettingZoo environments use, keeps only the constructor's arguments.
    """
    unwrapped = None if isinstance(source, type) else getattr(source, "unwrapped", None)
    if "_ezpickle_args" not in getattr(unwrapped, "__dict__", ()):
        return source
    attributes = {name: value for name, value in vars(unwrapped).items() if _is_copyable(value, unwrapped)}
    return _InstanceWithAttributes(source, attributes)


class _InstanceWithAttributes:
    def __init__(self, instance: object, attributes: dict[str, object]) -> None:
        self._arguments = instance, attributes

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return _restore_attributes, self._arguments


def _restore_attributes(instance: Any, attributes: dict[str, object]) -> object:
    vars(instance.unwrapped).update(attributes)
    return instance


def _is_copyable(value: object, owner: object) -> bool:
    """Serialize `value` first: a failed `deepcopy` leaves partial Box2D objects, whose destructors print errors."""
    import cloudpickle

    try:
        cloudpickle.dumps(value)
        copy.deepcopy(value, {id(owner): owner})
    except Exception:
        return False
    return True
