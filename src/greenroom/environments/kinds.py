"""The built-in environment kinds.

Each imports its implementation only when it creates a target, so that finding a Gymnasium id does not import JAX.
Scenes and demonstrations are packages above this one, and are reached by import strings.
"""

import dataclasses
import functools
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from greenroom.core.errors import GreenroomError, suggest_name
from greenroom.core.types import JsonObject
from greenroom.distributed.worker import WorkerFactory
from greenroom.environments.factory import Target
from greenroom.environments.importing import (
    find_local_file,
    get_module_attribute,
    import_named_module,
    load_object_from_file,
)
from greenroom.environments.registry import (
    EnvironmentKind,
    TargetReference,
    create_object_reference,
    get_unity_target_name,
    list_environment_kinds,
)
from greenroom.environments.unity import builds


def _load_target_class(import_path: str) -> Callable[..., Target]:
    target_class: type[Target] = pkgutil.resolve_name(import_path)
    return target_class


def _get_built_in_scenes() -> Mapping[str, str]:
    import_paths: Mapping[str, str] = importlib.import_module("greenroom.scenes").BUILT_IN_SCENES
    return import_paths


class SceneKind(EnvironmentKind):
    """A built-in scene, or a subclass or an instance of `Scene`."""

    name = "scene"

    def list_target_names(self) -> Collection[str]:
        return _get_built_in_scenes().keys()

    def matches_object(self, source: object) -> bool:
        scene_module = sys.modules.get("greenroom.scenes.base")  # No scene can exist before this is imported.
        source_class = source if isinstance(source, type) else type(source)
        return scene_module is not None and issubclass(source_class, scene_module.Scene)

    def resolve_string(self, text: str) -> TargetReference:
        return TargetReference(text, pkgutil.resolve_name(_get_built_in_scenes()[text]), self)

    def get_default_arguments(self, reference: TargetReference) -> JsonObject:
        """Return the parameters in which a scene instance differs from the defaults of its class."""
        if isinstance(reference.source, type):
            return {}
        return {
            field.name: value
            for field in dataclasses.fields(reference.source)
            if (value := getattr(reference.source, field.name)) is not field.default
            and repr(value) != repr(field.default)
        }

    def get_preset(self, reference: TargetReference, algorithm_name: str) -> JsonObject:
        return dict(reference.source.presets.get(algorithm_name, {}))

    def is_recorded_as(self, reference: TargetReference, recorded_name: str) -> bool:
        # An instance carries its parameters, which a model's recorded arguments must not override.
        return isinstance(reference.source, type) and super().is_recorded_as(reference, recorded_name)

    def create_target(
        self, reference: TargetReference, arguments: JsonObject, seed: int, create_worker: WorkerFactory | None
    ) -> Target:
        return _load_target_class("greenroom.scenes.factory:SceneFactory")(reference.name, reference.source, arguments)


class RecordingKind(EnvironmentKind):
    """A `.demo` file, or a directory of them."""

    name = "recording"
    default_algorithm = "clone"
    target_example = "TARGET"

    def matches_path(self, path: str) -> bool:
        if Path(path).suffix.lower() == ".demo":
            return True
        return any(Path(path).glob("*.demo")) and not Path(path, "run.json").exists()

    def resolve_string(self, text: str) -> TargetReference:
        return TargetReference(f"{self.name}:{Path(text).stem}", Path(text), self)

    def create_target(
        self, reference: TargetReference, arguments: JsonObject, seed: int, create_worker: WorkerFactory | None
    ) -> Target:
        target_class = _load_target_class("greenroom.demonstrations.target:DemonstrationTarget")
        return target_class(reference.name, reference.source, arguments)


class UnityKind(EnvironmentKind):
    """The Unity Editor, whose source is None, or a Unity build, whose source is the path of its executable."""

    name = "unity"
    starts_process = True
    target_example = "the build's path, or --on unity"

    def list_target_names(self) -> Collection[str]:
        return (self.name,)

    def matches_path(self, path: str) -> bool:
        build_path = Path(path)
        if ":" in build_path.name or build_path.suffix == ".py":
            return False
        if build_path.suffix in builds.SUFFIXES or build_path.is_absolute() or path.startswith((".", "~")):
            return True
        # A bare name matches only an existing executable, so that a misspelled target still gets a suggestion.
        program = builds.find_program(build_path)
        return program is not None and (program.suffix in builds.SUFFIXES or builds.is_executable(program))

    def resolve_string(self, text: str) -> TargetReference:
        program = None if text == self.name else builds.require_program(text)
        return TargetReference(get_unity_target_name(program), program, self)

    def is_recorded_as(self, reference: TargetReference, recorded_name: str) -> bool:
        return recorded_name.partition(":")[0] == self.name

    def create_target(
        self, reference: TargetReference, arguments: JsonObject, seed: int, create_worker: WorkerFactory | None
    ) -> Target:
        from greenroom.environments.unity.factory import UnityFactory

        return UnityFactory(reference.name, reference.source, arguments, seed, create_worker)


class PythonKind(EnvironmentKind):
    """A Gymnasium or PettingZoo environment: an id, a class, a factory function or an instance.

    As the fallback, it also resolves `file.py:Name` and `package:Name`, whose object can be of any kind.
    """

    name = "python"
    target_example = "file.py:Name"

    def matches_object(self, source: object) -> bool:
        return True

    def resolve_string(self, text: str) -> TargetReference:
        location, _, name = text.rpartition(":")
        if location.endswith(".py"):
            return create_object_reference(f"{Path(location).name}:{name}", load_object_from_file(Path(location), name))
        if text.endswith(".py"):
            raise GreenroomError(f"Say which class or function in {text} is the game, as in {text}:MyGame.")
        module = None
        if location or name.startswith("greenroom/"):
            module = import_named_module(location or "greenroom.envs")  # Importing it registers its Gymnasium ids.
        import gymnasium

        if name in gymnasium.registry:
            return TargetReference(text, gymnasium.registry[name], self)
        if module and name.isidentifier():
            # An installed module that lacks the attribute can have the same name as the user's file.
            if not hasattr(module, name) and (local_file := find_local_file(location)):
                return create_object_reference(text, load_object_from_file(local_file, name))
            return create_object_reference(text, get_module_attribute(module, name, f"The module {location}"))
        if "/" in name and importlib.util.find_spec("pettingzoo"):
            pettingzoo = importlib.import_module("pettingzoo")
            if name in getattr(pettingzoo, "parallel_registry", ()):
                return TargetReference(text, functools.partial(pettingzoo.make, "parallel", name), self)
        fixed_names = [fixed_name for kind in list_environment_kinds() for fixed_name in kind.list_target_names()]
        raise GreenroomError(
            f"There is no target '{text}'.{suggest_name(name, [*gymnasium.registry, *fixed_names])} A target is a "
            f"built-in scene ({', '.join(_get_built_in_scenes())}), a Gymnasium id, package:Name, file.py:Name, "
            "unity for the Editor, or the path of a Unity build."
        )

    def create_target(
        self, reference: TargetReference, arguments: JsonObject, seed: int, create_worker: WorkerFactory | None
    ) -> Target:
        """Create one environment, which is the only way to tell a Gymnasium factory from a PettingZoo one."""
        from greenroom.environments.gymnasium.construction import create_constructor, list_declared_parameters
        from greenroom.environments.gymnasium.factory import GymnasiumFactory
        from greenroom.environments.pettingzoo.factory import ADAPTER_ARGUMENTS, PettingZooFactory

        name, source = reference.name, reference.source
        declared_names = list_declared_parameters(source)
        constructor_arguments = {
            key: value
            for key, value in arguments.items()
            if key not in ADAPTER_ARGUMENTS or declared_names is None or key in declared_names
        }
        constructor = create_constructor(name, source, constructor_arguments)
        prototype = constructor(False)
        if hasattr(prototype, "possible_agents"):
            return PettingZooFactory(name, constructor, prototype, arguments)
        if len(constructor_arguments) < len(arguments):  # Gymnasium has no adapter arguments, so it receives them all.
            constructor = create_constructor(name, source, arguments)
            prototype = constructor(False)
        return GymnasiumFactory(name, source, arguments, constructor, prototype, create_worker)
