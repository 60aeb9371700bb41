"""Conversion between Gymnasium's spaces and the JSON descriptions that `Spaces` reads."""

import functools
from typing import Any, Literal, cast

import numpy as np
from gymnasium import spaces

from greenroom.core.errors import GreenroomError
from greenroom.core.space_tree import Space, format_path
from greenroom.core.spaces import Spaces, create_box_space, create_discrete_space
from greenroom.core.spec import Bounds, Branch
from greenroom.environments.gymnasium.types import GymSpace

UNBOUNDED_THRESHOLD = 1e30
"""Bounds of at least this magnitude count as infinite, because environments use the largest float for "no bound"."""
MIN_CAMERA_SIZE = 20
"""A uint8 image with a shorter side is a grid. Training tells larger ones apart by their values."""


def convert_gymnasium_spaces(observation_space: object, action_space: object) -> Spaces:
    """Convert a pair of Gymnasium spaces, raising if either is unsupported or empty."""
    result = Spaces(_describe_space(observation_space, "observation"), _describe_space(action_space, "action"))
    if not result.spec.sensors or not (result.spec.continuous or result.spec.branches):
        raise GreenroomError("The observation space or the action space is empty. An agent needs both.")
    if result.observation_mask and not result.has_observation_mask:
        path = result.observation_mask.path
        mask_space = functools.reduce(lambda space, key: space[key], path, cast(Any, observation_space))
        raise GreenroomError(
            f"The observation's action mask '{format_path(path)}' is {mask_space!r:.80}, which does not fit the action "
            f"space {action_space!r:.80}. Expected one 0 or 1 for each value of each discrete action, as in "
            f"MultiBinary({result.spec.choices}). If it is not such a mask, rename the key."
        )
    return result


def _describe_space(space: object, role: Literal["observation", "action"]) -> Space:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[key, _describe_space(part, role)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        parts = [[index, _describe_space(part, role)] for index, part in enumerate(space.spaces)]
        return {"type": "Tuple", "parts": parts}
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) or 0 in (
        space.shape or ()
    ):
        raise GreenroomError(
            f"The {role} space {space!r:.80} is not supported. Use Gymnasium's Box, Discrete, MultiDiscrete or "
            "MultiBinary, none of them empty, or a Dict or Tuple of those; a wrapper can convert it."
        )
    shape, dtype = [int(size) for size in space.shape or ()], np.dtype(space.dtype).name
    if isinstance(space, spaces.MultiBinary):
        return create_discrete_space("MultiBinary", shape, dtype, [Branch(2)] * int(np.prod(shape)))
    if isinstance(space, spaces.Discrete):
        return create_discrete_space("Discrete", shape, dtype, [Branch(int(space.n), int(space.start))])
    if isinstance(space, spaces.MultiDiscrete):
        branches = map(Branch, space.nvec.ravel().tolist(), space.start.ravel().tolist())
        return create_discrete_space("MultiDiscrete", shape, dtype, list(branches))
    if role == "action":
        return create_box_space(
            shape, dtype, list(map(Bounds, _flatten_bounds(space.low), _flatten_bounds(space.high)))
        )
    binary_flag = {"binary": True} if (space.low == 0).all() and (space.high == 1).all() else {}
    return {"type": "Box", "shape": shape, "dtype": dtype, **binary_flag, **_detect_image_layout(space)}


def create_gymnasium_space(space: Space) -> GymSpace:
    """Create the Gymnasium space for a description that `Spaces.from_spec` produced."""
    if "parts" in space:
        parts = [(key, create_gymnasium_space(part)) for key, part in space["parts"]]
        return spaces.Dict(parts) if space["type"] == "Dict" else spaces.Tuple(part for _, part in parts)
    if space["type"] == "Discrete":
        return spaces.Discrete(space["sizes"][0], start=space["starts"][0])
    if space["type"] == "MultiDiscrete":
        return spaces.MultiDiscrete(space["sizes"], start=space["starts"])
    if space["dtype"] == "uint8":
        return spaces.Box(0, 255, space["shape"], np.uint8)
    max_float = float(np.finfo(np.float32).max)  # Gymnasium's checker warns about infinite bounds.
    if "low" not in space:
        return spaces.Box(-max_float, max_float, space["shape"])
    low, high = np.array(space["low"], np.float32), np.array(space["high"], np.float32)
    return spaces.Box(np.nan_to_num(low, nan=-max_float), np.nan_to_num(high, nan=max_float))


def _flatten_bounds(bounds: np.ndarray) -> list[float]:
    values = bounds.ravel().astype(np.float64)
    return list(map(float, np.where(np.abs(values) < UNBOUNDED_THRESHOLD, values, np.copysign(np.inf, values))))


def _detect_image_layout(space: spaces.Box) -> Space:
    """A uint8 Box up to 255 with two or three axes is an image. Its channel axis is the shorter outer axis."""
    if space.dtype != np.uint8 or len(space.shape) not in (2, 3) or (space.high != 255).any():
        return {}
    layout = "HW" if len(space.shape) == 2 else "CHW" if space.shape[0] < space.shape[2] else "HWC"
    return {"image": layout, "grid": min(space.shape[layout.index(axis)] for axis in "HW") < MIN_CAMERA_SIZE}
