"""Conversion between one leaf of an observation space and the array of its `Sensor`."""

import math
from collections.abc import Sequence

import numpy as np

from greenroom.core.errors import GreenroomError, create_not_finite_error
from greenroom.core.spec import Sensor
from greenroom.core.types import JsonObject

# The axis permutation that makes a batch of images channels-first, by the environment's layout.
_TO_CHANNELS_FIRST = {"HWC": (0, 3, 1, 2), "CHW": (0, 1, 2, 3)}
_PIXEL_TOLERANCE = 1e-3


def create_sensor(name: str, leaf: JsonObject) -> Sensor:
    shape = _get_sensor_shape(leaf)
    is_flattened = len(shape) == 1 < len(leaf["shape"]) and not _is_one_hot(leaf)
    is_bytes = len(shape) == 3 and leaf["dtype"] == "uint8"
    unflattened_shape = tuple(leaf["shape"]) if is_flattened else ()
    return Sensor(name, shape, is_bytes=is_bytes, unflattened_shape=unflattened_shape, is_grid=bool(leaf.get("grid")))


def encode_leaf(leaf: JsonObject, sensor: Sensor, batch: Sequence[object] | np.ndarray) -> np.ndarray:
    """Validate one observation for each agent, and return them as `[agents, *sensor.shape]`."""
    layout, shape, agent_count = leaf.get("image"), tuple(leaf["shape"]), len(batch)
    try:
        # Always a copy, because environments reuse their buffers.
        values = np.array(batch, np.float64 if _is_one_hot(leaf) else None if sensor.is_bytes else np.float32)
        if values.dtype.kind not in "biuf":
            values = values.astype(np.float32)
    except (TypeError, ValueError):
        raise _create_shape_error(sensor, shape, batch) from None
    if agent_count and values.shape[1:] != shape and not (values.size == agent_count and math.prod(shape) == 1):
        raise _create_shape_error(sensor, shape, batch)
    if values.dtype != np.uint8 and not np.isfinite(values).all():
        raise create_not_finite_error(f"sensor '{sensor.name}'")
    if sensor.is_bytes and values.dtype != np.uint8 and values.size:
        values = _convert_pixels(sensor, values, allows_unit_floats=not layout)
    if layout in _TO_CHANNELS_FIRST:
        values = values.reshape(agent_count, *shape).transpose(_TO_CHANNELS_FIRST[layout])
    elif _is_one_hot(leaf):
        values = _encode_one_hot(leaf, sensor, values.reshape(agent_count, len(leaf["sizes"])))
    is_bytes = layout or values.dtype == np.uint8
    return np.ascontiguousarray(values.reshape(agent_count, *sensor.shape), np.uint8 if is_bytes else np.float32)


def decode_leaf(leaf: JsonObject, values: np.ndarray) -> np.ndarray:
    """Invert `encode_leaf`."""
    if leaf.get("image") == "HWC":
        values = values.transpose(0, 2, 3, 1)
    elif _is_one_hot(leaf):
        one_hots = np.split(values, np.cumsum(leaf["sizes"])[:-1], axis=1)
        values = np.stack([one_hot.argmax(axis=1) for one_hot in one_hots], axis=1) + leaf["starts"]
    return values.reshape(-1, *leaf["shape"]).astype(leaf["dtype"])


def _convert_pixels(sensor: Sensor, values: np.ndarray, allows_unit_floats: bool) -> np.ndarray:
    """Round `values` to uint8, or raise if that would lose the image.

    With `allows_unit_floats`, as for a scene's or Unity's camera, floats must be from 0 to 1 and are returned as is.
    """
    low, high, is_float = values.min(), values.max(), values.dtype.kind == "f"
    if allows_unit_floats and is_float:
        if low >= -_PIXEL_TOLERANCE and high <= 1 + _PIXEL_TOLERANCE:
            return values
        remedy = "Pass uint8 values from 0 to 255, or floats from 0 to 1."
    else:
        rounded = np.rint(values) if is_float else values
        if low > -0.5 and high < 255.5 and (high > 1 + _PIXEL_TOLERANCE or (rounded == values).all()):
            return rounded.astype(np.uint8)
        remedy = f"Convert the observation, or declare its real range with dtype={values.dtype} in the Box."
    raise GreenroomError(
        f"An observation of sensor '{sensor.name}' holds {values.dtype} values from {float(low):g} to {float(high):g}, "
        f"but the observation space declares uint8, which holds integers from 0 to 255. {remedy}"
    )


def _is_one_hot(leaf: JsonObject) -> bool:
    return leaf["type"] in ("Discrete", "MultiDiscrete")


def _get_sensor_shape(leaf: JsonObject) -> tuple[int, ...]:
    if layout := leaf.get("image"):
        axis_sizes = dict(zip(layout, leaf["shape"], strict=True))
        return axis_sizes.get("C", 1), axis_sizes["H"], axis_sizes["W"]
    if leaf.get("unflattened"):
        return tuple(leaf["shape"])
    return (sum(leaf["sizes"]) if _is_one_hot(leaf) else math.prod(leaf["shape"]),)


def _encode_one_hot(leaf: JsonObject, sensor: Sensor, values: np.ndarray) -> np.ndarray:
    sizes, indices = np.array(leaf["sizes"]), (integers := values.astype(np.int64)) - leaf["starts"]
    is_out_of_range = (indices < 0) | (indices >= sizes) | (integers != values)
    if is_out_of_range.any():
        raise GreenroomError(
            f"Sensor '{sensor.name}' holds {values[is_out_of_range][0]:.15g}, which is outside its {leaf['type']} "
            f"space. Expected integers from {min(leaf['starts'])} to {(sizes + leaf['starts']).max() - 1}. "
            "Widen the observation space, or fix the observation."
        )
    one_hot = np.zeros((len(values), sensor.size), np.float32)
    one_hot[np.arange(len(values))[:, None], indices + sizes.cumsum() - sizes] = 1
    return one_hot


def _create_shape_error(
    sensor: Sensor, expected_shape: tuple[int, ...], batch: Sequence[object] | np.ndarray
) -> GreenroomError:
    invalid = next((value for value in batch if np.array(value, object).shape != expected_shape), batch[0])
    shape = np.array(invalid, object).shape
    problem = f"is {invalid!r:.60}, not numbers" if shape in (expected_shape, ()) else f"has shape {shape}"
    return GreenroomError(
        f"An observation of sensor '{sensor.name}' {problem}, but the observation space declares "
        f"shape {expected_shape}. Fix the observation or the space."
    )
