"""Type aliases that the whole package shares. Importing this module imports neither JAX nor NumPy."""

from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import jax
    import numpy as np

type Array = np.ndarray | jax.Array
type Observations = tuple[Array, ...]
"""One array for each sensor, in the order of `Spec.sensors`."""
type HostObservations = tuple[np.ndarray, ...]
type PyTree = Any
"""Nested containers of arrays whose structure the user defines, such as a scene's state."""
type JsonValue = bool | int | float | str | list[JsonValue] | dict[str, JsonValue] | None
type JsonObject = dict[str, Any]
"""A parsed JSON or YAML mapping whose values have not been validated."""

FloatOrder = Literal["auto", "hwc", "chw"]
"""The axis order in which Unity sends an uncompressed image."""
