"""The layouts of action masks: as an environment returns one, and as a key of a Dict observation."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from greenroom.core.space_tree import LeafPath, NativeValue, Space, iterate_leaves

# Keys are matched in lower case and without separators.
_EXPLICIT_KEY = re.compile(r"(legal|valid|allowed|avail|available)?(action|move)s?masks?|(legal|valid)masks?")
_AMBIGUOUS_KEY = re.compile(r"(legal|valid|allowed|avail|available)(action|move)s")
"""These can also hold indices or embeddings, so they count only for a binary space."""
_BARE_MASK_SIBLINGS = frozenset({"obs", "observation", "observations", "state", "agentid"})
"""`mask` can also mark padding or visited cells, so it counts only beside these keys, which is Tianshou's layout."""


class MaskPart(NamedTuple):
    """An observation leaf that holds some columns of the flat action mask."""

    path: LeafPath
    start: int
    width: int


class ObservationMask(NamedTuple):
    path: LeafPath
    parts: list[MaskPart]
    """Empty if the key names an action mask, but its space does not fit the action space."""


def find_observation_mask(observation: Space, action: Space) -> ObservationMask | None:
    """Return the action mask that the observation space declares at any depth, preferring explicit keys."""
    if not _get_mask_width(action):
        return None
    candidates = sorted(_iterate_mask_candidates(observation, ()), key=lambda candidate: not candidate[2])
    for path, space, _ in candidates:
        if parts := _match_mask(space, action, path, 0):
            return ObservationMask(path, parts)
    return next((ObservationMask(path, []) for path, _, is_explicit in candidates if is_explicit), None)


def _iterate_mask_candidates(space: Space, path: LeafPath) -> Iterator[tuple[LeafPath, Space, bool]]:
    """Yield the path and the space of each key that may name a mask, and whether it can name nothing else."""
    names = [re.sub(r"[\W_]", "", str(key).lower()) for key, _ in space.get("parts", ())]
    has_bare_mask = len(names) > 1 and set(names) - _BARE_MASK_SIBLINGS == {"mask"}
    for name, (key, subspace) in zip(names, space.get("parts", ()), strict=True):
        if _EXPLICIT_KEY.fullmatch(name):
            yield (*path, key), subspace, True
        elif (_AMBIGUOUS_KEY.fullmatch(name) or (name == "mask" and has_bare_mask)) and _is_binary(subspace):
            yield (*path, key), subspace, False
        else:
            yield from _iterate_mask_candidates(subspace, (*path, key))


def _is_binary(space: Space) -> bool:
    return all(leaf.get("binary") or set(leaf.get("sizes", ())) == {2} for _, leaf in iterate_leaves(space))


def _match_mask(mask: Space, action: Space, path: LeafPath, start: int) -> list[MaskPart]:
    """Return the parts of `mask`, or an empty list if it does not fit `action`, whose columns begin at `start`."""
    parts = []
    if mask["type"] == action["type"] == "Dict":
        submasks, subactions = dict(mask["parts"]), dict(action["parts"])
        for key, subaction in subactions.items():
            if key in submasks and _get_mask_width(subaction):
                if not (matched_parts := _match_mask(submasks[key], subaction, (*path, key), start)):
                    return []
                parts += matched_parts
            start += _get_mask_width(subaction)
        return parts if submasks.keys() <= subactions.keys() else []
    leaves, width, end = list(iterate_leaves(mask, path)), _get_mask_width(action), start
    if mask["type"] == "Dict" and len(leaves) > 1:  # Gymnasium sorts the keys, so their order identifies no branch.
        return []
    for leaf_path, leaf in leaves:
        is_stacked = len(leaves) == 1 and len(leaf["shape"]) > 1 and math.prod(leaf["shape"][1:]) == width
        parts.append(MaskPart(leaf_path, end, width if is_stacked else math.prod(leaf["shape"])))
        end += parts[-1].width
    return parts if end - start == width else []


def flatten_mask(space: Space, mask: NativeValue) -> Iterator[np.ndarray]:
    """Yield the parts of a mask that is flat, or nested in the way that Gymnasium's `Space.sample` takes it."""
    if "parts" in space and (isinstance(mask, Mapping) or _is_nested(mask, len(space["parts"]))):
        for key, subspace in space["parts"]:
            yield from flatten_mask(subspace, mask.get(key) if isinstance(mask, Mapping) else mask[key])
    elif mask is None:
        yield np.ones(_get_mask_width(space), bool)
    elif space["type"] == "MultiBinary" and np.shape(mask) == tuple(space["shape"]):
        forced_values = np.ravel(mask)  # 0 and 1 force that value, and 2 allows both.
        yield np.stack([forced_values != 1, forced_values != 0], axis=1).ravel()
    elif _is_nested(mask, len(mask)):
        for branch_mask in mask:
            yield from flatten_mask({"type": "Discrete"}, branch_mask)
    else:
        yield np.ravel(mask)


def _get_mask_width(space: Space) -> int:
    return sum(sum(leaf.get("sizes", ())) for _, leaf in iterate_leaves(space))


def _is_nested(mask: object, length: int) -> bool:
    if not isinstance(mask, tuple | list) or len(mask) != length:
        return False
    return not all(np.isscalar(part) for part in mask)
