"""The registry of environment kinds, which resolves a name, a path or a Python object to a target."""

import functools
import inspect
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenroom.core.errors import GreenroomError
from greenroom.core.types import JsonObject
from greenroom.distributed.worker import WorkerFactory
from greenroom.environments.copying import preserve_attributes
from greenroom.environments.factory import Target
from greenroom.environments.importing import register_local_modules_by_value

_BUILT_IN_KINDS = (
    "greenroom.environments.kinds:SceneKind",
    "greenroom.environments.kinds:RecordingKind",
    "greenroom.environments.kinds:UnityKind",
    "greenroom.environments.kinds:PythonKind",
)
"""In order of precedence. The last is the fallback for whatever no other kind recognizes."""


class EnvironmentKind(ABC):
    """A family of targets. A subclass recognizes its targets by name, path or object, and implements `create_target`.

    Instances are pickled for worker processes, as part of a `TargetReference`.
    """

    name: str
    default_algorithm = "ppo"
    starts_process = False
    """True if `create_target` starts an external program."""
    target_example: str | None = None
    """What the user passes to `--on` for a run whose recorded target is `<name>:...`."""

    def list_target_names(self) -> Collection[str]:
        """Return the fixed names of this kind's targets. A run that records one reopens it without `--on`."""
        return ()

    def matches_path(self, path: str) -> bool:
        """Return whether `path`, or any other string that is not a fixed name, denotes a target of this kind."""
        return False

    def matches_object(self, source: object) -> bool:
        """Return whether `source`, passed from Python or loaded from `file.py:Name`, is a target of this kind."""
        return False

    def resolve_string(self, text: str) -> "TargetReference":
        """Return the reference for one of `list_target_names`, or for a string that `matches_path` accepts."""
        return TargetReference(text, None, self)

    def get_default_arguments(self, reference: "TargetReference") -> JsonObject:
        """Return the `game.*` arguments that the source itself sets."""
        return {}

    def get_preset(self, reference: "TargetReference", algorithm_name: str) -> JsonObject:
        """Return the target's tuned settings for an algorithm."""
        return {}

    def is_recorded_as(self, reference: "TargetReference", recorded_name: str) -> bool:
        """Compare the names, treating a class as the same whether it came from an object, a file or a module."""
        recorded_location, _, recorded_attribute = recorded_name.rpartition(":")
        location, _, attribute = reference.name.rpartition(":")
        locations = (recorded_location, location)
        is_same_location = (
            recorded_location == location
            or ("python" in locations and all(locations))
            or any(f"{module_name.rpartition('.')[2]}.py" in locations for module_name in locations)
        )
        return recorded_attribute == attribute and is_same_location

    @abstractmethod
    def create_target(
        self, reference: "TargetReference", arguments: JsonObject, seed: int, create_worker: WorkerFactory | None
    ) -> Target:
        """Configure the target with the `game.*` arguments. `create_worker` is set when running on a cluster."""


@dataclass(frozen=True)
class TargetReference:
    """A target that has been found but not configured. It is picklable, so that workers can create the target."""

    name: str
    """The name that a run records. It contains a colon whenever opening the target would run the user's code."""
    source: Any
    """What `kind` creates the target from: a class, a function, an instance, a path or None."""
    kind: EnvironmentKind

    def __reduce__(self) -> tuple[object, ...]:
        return TargetReference, (self.name, preserve_attributes(self.source), self.kind)

    @property
    def directory_name(self) -> str:
        # Every PettingZoo module names its factory function `parallel_env`.
        name = self.name.removesuffix(".py:parallel_env").removesuffix(":parallel_env")
        return re.sub(r"[^\w-]+", "-", name.rpartition(":")[2]).strip("-")

    @property
    def default_arguments(self) -> JsonObject:
        return self.kind.get_default_arguments(self)

    def get_preset(self, algorithm_name: str) -> JsonObject:
        return self.kind.get_preset(self, algorithm_name)

    def is_recorded_as(self, recorded_name: object) -> bool:
        """Return whether a model that records `recorded_name` was trained on this target, so its arguments apply."""
        return self.kind.is_recorded_as(self, str(recorded_name))

    def send_by_value(self) -> None:
        """Pickle the user's files by value, because the other nodes of a cluster cannot import them."""
        is_file = self.name.partition(":")[0].endswith(".py")
        register_local_modules_by_value(inspect.getmodule(self.source) if is_file else None)

    def create_target(self, arguments: JsonObject, seed: int = 0, create_worker: WorkerFactory | None = None) -> Target:
        """Configure the target. A kind with `starts_process` starts its program here, which requires the seed."""
        return self.kind.create_target(self, arguments, seed, create_worker)


_registered_kinds: dict[str, EnvironmentKind] = {}


def register_environment_kind(kind: EnvironmentKind) -> None:
    """Add a kind, with precedence over the built-in kinds. It replaces a registered kind that has the same name."""
    if any(kind.name == built_in.name for built_in in _load_built_in_kinds()):
        raise GreenroomError(f"The environment kind '{kind.name}' is built in. Choose another name.")
    _registered_kinds[kind.name] = kind


def list_environment_kinds() -> list[EnvironmentKind]:
    """Return every kind, in order of precedence."""
    return [*_registered_kinds.values(), *_load_built_in_kinds()]


@functools.cache
def _load_built_in_kinds() -> tuple[EnvironmentKind, ...]:
    return tuple(pkgutil.resolve_name(import_path)() for import_path in _BUILT_IN_KINDS)


def find_target(target: object) -> TargetReference:
    """Resolve a name, a path or a Python object. This can import the user's code, but creates no environment."""
    if isinstance(target, TargetReference):
        return target
    if not isinstance(target, str | Path):
        return create_object_reference(f"python:{getattr(target, '__name__', type(target).__name__)}", target)
    text = str(target)
    kind = _find_kind_by_name(text) or _find_kind_by_path(text) or _load_built_in_kinds()[-1]
    return kind.resolve_string(text)


def create_object_reference(name: str, source: object) -> TargetReference:
    """Return a reference whose kind is the first that recognizes `source`."""
    return TargetReference(name, source, next(kind for kind in list_environment_kinds() if kind.matches_object(source)))


def _find_kind_by_name(name: str) -> EnvironmentKind | None:
    return next((kind for kind in list_environment_kinds() if name in kind.list_target_names()), None)


def _find_kind_by_path(path: str) -> EnvironmentKind | None:
    return next((kind for kind in list_environment_kinds() if kind.matches_path(path)), None)


def find_recorded_target(name: object, recorded_in: str) -> TargetReference:
    """Resolve the target that a run or a model records, unless that would run code that the file selects."""
    if not isinstance(name, str):
        raise GreenroomError(f"{recorded_in} does not record its target. Specify one with --on TARGET.")
    if not _find_kind_by_name(name) and (":" in name or _find_kind_by_path(name)):
        examples = {kind.name: kind.target_example for kind in list_environment_kinds()}
        raise GreenroomError(
            f"{recorded_in} was trained on {name}, and opening a model never runs code by itself. "
            f"Specify the target again, as in --on {examples.get(name.partition(':')[0]) or name}."
        )
    return find_target(name)


def get_unity_target_name(program: Path | None) -> str:
    """Return the name that a run records for a Unity build, or for the Editor if `program` is None."""
    return f"unity:{program.stem}" if program else "unity"
