"""Finds the objects that an environment can use: its attributes, and the class and module variables of its code."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

MAX_OBJECTS = 3000
MAX_CONTAINER_ITEMS = 64
SCALAR_TYPES = (int, float, str, bytes, type(None))
_LIBRARIES = sys.stdlib_module_names | {
    "greenroom", "gymnasium", "pettingzoo", "numpy", "scipy", "pandas", "matplotlib", "jax", "jaxlib", "torch",
    "pygame", "PIL", "cv2", "mujoco", "ale_py", "Box2D", "pytest",
}  # fmt: skip
"""Packages whose class and module variables hold no state of an environment."""


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def list_reachable_objects(root: object) -> list[Any]:
    """Return up to `MAX_OBJECTS` objects other than scalars, breadth first. No property is evaluated."""
    objects, visited_ids = [root], {id(root)}
    for parent in objects:
        for child in list_children(parent):
            if id(child) not in visited_ids and not issubclass(type(child), SCALAR_TYPES):
                visited_ids.add(id(child))
                objects.append(child)
        if len(objects) >= MAX_OBJECTS:
            break
    return objects


def list_children(value: Any) -> Iterable[object]:
    value_type = type(value)  # `isinstance` would run the code of a proxy.
    if issubclass(value_type, dict | list | tuple | deque):
        return list(
            itertools.islice(dict.values(value) if issubclass(value_type, dict) else value, MAX_CONTAINER_ITEMS)
        )
    if value_type is FunctionType:
        return () if is_library(value.__module__) else _list_variables(value)
    if value_type is MethodType:
        return value.__self__, value.__func__
    if issubclass(value_type, type):
        return () if is_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return (value_type,)
    if issubclass(value_type, ModuleType):
        is_skipped = is_library(attributes.get("__name__"))
        return () if is_skipped else [child for name, child in attributes.items() if not name.startswith("__")]
    return [*attributes.values(), value_type]


def _list_variables(function: FunctionType) -> list[object]:
    """Return the globals that `function` names, its default arguments and its closure's values."""
    named_globals = map(function.__globals__.get, function.__code__.co_names)
    # The names include those of attributes, so `self.env` would lead to an unrelated global `env`.
    variables = [value for value in named_globals if not hasattr(type(value), "unwrapped")]
    variables += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        try:
            variables.append(cell.cell_contents)
        except ValueError:  # The variable is not assigned yet.
            continue
    return variables
