"""The observation and action specification of a behavior."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.types import Array

type KeyBindings = Mapping[str, tuple[int, float]]
"""Keyboard bindings: key name to (action index, value). Continuous actions are indexed first."""

DEFAULT_BEHAVIOR = "agent"
"""The behavior name in an environment that has only one."""
LEFT_EARLY = -1
"""The success value of an agent whose episode ended before its group's did."""
EXTRINSIC_REWARD = "game"
"""The name of the reward signal that comes from the environment."""


@dataclass(frozen=True)
class Sensor:
    """One observation. A vector is `(size,)`, an image `(channels, height, width)`, entities `(entities, size)`."""

    name: str
    shape: tuple[int, ...]
    is_goal: bool = False
    """Whether the environment marks this observation as a goal signal."""
    is_bytes: bool = False
    """Whether this is a uint8 image, which networks scale to the range 0 to 1."""
    unflattened_shape: tuple[int, ...] = ()
    """The shape that a Gymnasium observation had before it was flattened."""
    is_grid: bool = False
    """Whether this uint8 image holds cell codes, which networks standardize instead of scaling."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(np.ravel(self.shape).tolist()))  # So that 4 and [4] mean (4,).

    @property
    def kind(self) -> Literal["vector", "entities", "image"]:
        return ("vector", "entities", "image")[len(self.shape) - 1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.is_bytes else np.float32)

    def to_model_input(self, values: Array) -> Array:
        """Return float32 values for an exported model: pixels from 0 to 1, and anything else unscaled."""
        if values.dtype != np.uint8:
            return values
        return values.astype(np.float32) if self.is_grid else values / np.float32(255)


class Bounds(NamedTuple):
    """The range of one continuous action, in the environment's units. Either bound may be infinite."""

    low: float = -1.0
    high: float = 1.0


class Branch(NamedTuple):
    """One discrete action, with the `size` values from `start` to `start + size - 1`."""

    size: int
    start: int = 0


@dataclass(frozen=True)
class Spec:
    """The observations and actions of one behavior."""

    sensors: tuple[Sensor, ...]
    continuous: tuple[Bounds, ...] = ()
    branches: tuple[Branch, ...] = ()

    def __post_init__(self) -> None:
        for name, item_type in (("sensors", Sensor), ("continuous", Bounds), ("branches", Branch)):
            value = getattr(self, name)
            items = tuple(value) if type(value) in (list, tuple) else (value,)
            if not all(isinstance(item, item_type) for item in items):
                raise GreenroomError(
                    f"A spec's {name} must be a list of {item_type.__name__}, not {value!r:.60}. An example is "
                    'Spec(sensors=[Sensor("position", 4)], continuous=[Bounds(-1, 1)], branches=[Branch(3)]).'
                )
            object.__setattr__(self, name, items)

    @cached_property
    def choices(self) -> int:
        """The width of an action mask: the sum of the branch sizes."""
        return sum(branch.size for branch in self.branches)

    @cached_property
    def branch_offsets(self) -> np.ndarray:
        """The index in an action mask at which each branch starts."""
        return np.cumsum([0, *(branch.size for branch in self.branches)])[:-1]

    @cached_property
    def observation_bytes(self) -> int:
        return sum(sensor.size * sensor.dtype.itemsize for sensor in self.sensors)

    def fits(self, other: "Spec") -> bool:
        """Return whether one policy is compatible with both specs. Sensor names are ignored."""
        return (
            [sensor.shape for sensor in self.sensors] == [sensor.shape for sensor in other.sensors]
            and self.branches == other.branches
            and len(self.continuous) == len(other.continuous)
            and np.allclose(self.continuous, other.continuous)
        )

    def check_masks(self, masks: np.ndarray) -> None:
        """Raise if `masks`, bool `[..., choices]`, allows no value of some branch."""
        if masks.all():
            return
        has_allowed_value = np.logical_or.reduceat(masks, self.branch_offsets, axis=-1)
        if not has_allowed_value.all():
            raise GreenroomError(
                f"The action mask forbids every value of discrete action {np.argwhere(~has_allowed_value)[0, -1]}. "
                "Allow at least one, or end the episode."
            )

    def __str__(self) -> str:
        return f"observes {self.describe_sensors()}; acts with {self.describe_actions()}"

    def describe_sensors(self) -> str:
        return ", ".join(f"{sensor.name} {list(sensor.shape)}" for sensor in self.sensors)

    def describe_actions(self) -> str:
        labels = [f"continuous in [{low:g}, {high:g}]" for low, high in self.continuous]
        labels += [f"discrete from {start} to {start + size - 1}" for size, start in self.branches]
        return ", ".join(f"{labels.count(label)} {label}" for label in dict.fromkeys(labels))


class Action(NamedTuple):
    """A batch of actions. A part that the spec lacks has width 0."""

    continuous: Array
    """float32 `[..., continuous]`"""
    discrete: Array
    """integer `[..., branches]`"""
