"""The `Scene` base class, which a user subclasses to write an environment in JAX."""

import dataclasses
import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self, dataclass_transform, get_type_hints

import jax
import numpy as np

from greenroom.core.errors import GreenroomError, suggest_name
from greenroom.core.fields import Count, validate_value
from greenroom.core.spec import KeyBindings, Spec
from greenroom.core.types import Array, JsonObject, PyTree
from greenroom.scenes.canvas import Canvas

type Presets = Mapping[str, Mapping[str, object]]
"""Settings, by algorithm name."""


class Outcome(NamedTuple):
    """The result of `Scene.step`."""

    state: PyTree
    reward: Array | float
    terminal: Array | bool = False
    """Whether the episode terminated. Reaching `limit` is a truncation, which the caller handles."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
class _FrozenParameters:
    """Makes each subclass a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A dataclass would ignore a bare `limit = 200` and keep the parent's, and would take `spec: Spec` for a field.
        inherited = {name: field.type for name, field in getattr(cls, "__dataclass_fields__", {}).items()}
        overridden = {name: annotation for name, annotation in inherited.items() if name in vars(cls)}
        declared = {name: annotation for name, annotation in inspect.get_annotations(cls).items() if name != "spec"}
        cls.__annotations__ = declared | overridden
        try:
            dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        except ValueError as error:
            raise GreenroomError(
                f"A parameter of {cls.__name__} is a list or an array ({error}). Make it a number or a tuple, "
                "or drop its annotation to keep it as a constant."
            ) from None


class Scene(_FrozenParameters, ABC):
    """A single-agent environment, as pure functions of a state. Annotated class attributes are its parameters."""

    presets: ClassVar[Presets] = {}
    """Default settings for this scene, by algorithm name."""
    keys: ClassVar[KeyBindings] = {}
    """The player brain's key bindings: by key name, the action index (continuous ones first) and its value."""
    frames_per_second: ClassVar[float] = 30
    agents_shown: ClassVar[int] = 1
    """The default number of agents that a video shows side by side."""
    prng_implementation: ClassVar[str] = "philox2x32"
    """On a CPU it is about five times as fast as JAX's default. `check_scene` replaces it if the scene needs that."""

    limit: Count = 1000
    """Steps after which an episode is truncated."""

    @property
    @abstractmethod
    def spec(self) -> Spec:
        """The sensors and the actions. A subclass may define it as a plain class attribute."""

    @abstractmethod
    def start(self, key: jax.Array) -> PyTree:
        """Return the initial state of an episode: any tree of arrays."""

    @abstractmethod
    def observe(self, state: PyTree) -> PyTree:
        """Return an array or, with several sensors, a dictionary of arrays by sensor name."""

    @abstractmethod
    def step(self, state: PyTree, action: PyTree, key: jax.Array) -> Outcome:
        """`action` is the continuous vector, the discrete choice (a vector if several), or a pair of both."""

    def allowed(self, state: PyTree) -> Array | None:
        """Return the action mask: for each value of each branch, whether it may be chosen."""
        return None

    def succeeded(self, state: PyTree) -> Array | None:
        """Return whether an episode that ends in `state` is a success, or None if success is undefined."""
        return None

    def draw(self, canvas: Canvas, state: PyTree, trail: PyTree) -> None:
        """Render a state of NumPy arrays. `trail` is the episode's latest states, stacked, ending with this one."""

    def heuristic(self, observation: PyTree) -> PyTree:
        """Return a scripted policy's action for one observation of NumPy arrays. This is not compiled."""

    def conflict(self) -> str | None:
        """Return why the parameters are inconsistent, or None if they are valid."""
        return None

    def highest_score(self) -> float:
        """Return an upper bound on the episode return, so that an unreachable lesson threshold is rejected."""
        return math.inf

    @property
    def player_shape(self) -> tuple[int, ...]:
        """The leading shape of observations, actions and rewards: `(players,)` in an arena."""
        return ()

    def overrides_method(self, method_name: str) -> bool:
        """Return whether the subclass overrides this optional method."""
        return getattr(type(self), method_name) is not getattr(Scene, method_name)

    def get_parameters(self) -> JsonObject:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def cast_parameter(self, name: str, values: np.ndarray | float) -> np.ndarray:
        """Return sampled `values` as float32, or rounded to int32 if the parameter is an integer."""
        is_integer = _get_parameter_types(type(self)).get(name) is int
        return np.asarray(np.rint(values), np.int32) if is_integer else np.asarray(values, np.float32)

    def validate_parameter(self, name: str, value: object, group: str) -> PyTree:
        """Return `value` converted to the parameter's declared type. An error names it `group.name`."""
        if name not in (known := self.get_parameters()):
            raise GreenroomError(
                f"{type(self).__name__} has no parameter '{name}'.{suggest_name(name, known)} "
                f"Expected one of: {', '.join(known)}."
            )
        return validate_value(get_type_hints(type(self), include_extras=True)[name], f"{group}.{name}", value)

    def with_parameters(self, values: Mapping[str, object], group: str = "game") -> Self:
        """Return a copy with these parameter values, which are validated."""
        validated = {name: self.validate_parameter(name, value, group) for name, value in values.items()}
        scene = dataclasses.replace(self, **validated)
        if conflict := scene.conflict():
            raise GreenroomError(f"The parameters in '{group}' are inconsistent: {conflict}.")
        return scene


_get_parameter_types = functools.cache(get_type_hints)


def find_inverted_range(scene: Scene, *range_names: str) -> str | None:
    """Return a `conflict` message for the first range whose `min_NAME` is above its `max_NAME`."""
    for name in range_names:
        low, high = getattr(scene, f"min_{name}"), getattr(scene, f"max_{name}")
        if low > high:
            return f"min_{name} = {low:g} is above max_{name} = {high:g}"
    return None
