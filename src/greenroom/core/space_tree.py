"""The JSON description of a space, and traversal of its Dict and Tuple nodes."""

from collections.abc import Iterator
from typing import Any

from greenroom.core.types import JsonObject

type Space = JsonObject
"""`type` is Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple; docs/model-file.md has the other keys."""
type NativeValue = Any
"""An observation, action or action mask as the environment represents it: nested dicts, tuples, arrays or numbers."""
type LeafPath = tuple[str | int, ...]
"""The Dict keys and Tuple indices that lead to a leaf of a space."""


def iterate_leaves(space: Space, path: LeafPath = ()) -> Iterator[tuple[LeafPath, Space]]:
    if "parts" not in space:
        yield path, space
    for key, subspace in space.get("parts", ()):
        yield from iterate_leaves(subspace, (*path, key))


def unflatten_leaves(space: Space, leaves: Iterator[object]) -> NativeValue:
    if "parts" not in space:
        return next(leaves)
    values = {key: unflatten_leaves(subspace, leaves) for key, subspace in space["parts"]}
    return values if space["type"] == "Dict" else tuple(values.values())


def format_path(path: LeafPath) -> str:
    return ".".join(map(str, path)) or "observation"
