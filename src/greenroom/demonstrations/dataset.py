"""Loads demonstrations as transitions for imitation learning."""

from pathlib import Path

import jax
import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.spec import Sensor, Spec
from greenroom.core.transition import Experience
from greenroom.core.types import FloatOrder, HostObservations, Observations
from greenroom.demonstrations import demo_format


def load_demonstrations(path: str | Path, spec: Spec, float_order: FloatOrder = "auto") -> Experience:
    """Return the transitions of a `.demo` file or a directory of them, `[rows, ...]`, in recorded order."""
    datasets = [
        _convert_to_spec(demo_format.read_recording(file, float_order), spec)
        for file in demo_format.list_demo_files(Path(path))
    ]
    experience: Experience = jax.tree.map(lambda *columns: np.concatenate(columns), *datasets)
    return experience


def _convert_to_spec(recording: demo_format.Recording, spec: Spec) -> Experience:
    if _get_shapes(recording.spec) != _get_shapes(spec):
        raise GreenroomError(
            f"{recording.path} does not match the behavior.\n  The recording {recording.spec}.\n  The agent {spec}.\n"
            "Record it again with the current agent."
        )
    if sensor := next((reader.sensor for reader in recording.readers if reader.is_order_unknown), None):
        raise GreenroomError(
            f"{recording.path} does not record the axis order of its uncompressed image '{sensor.name}' "
            f"{list(sensor.shape)}. Set float_order to hwc if ML-Agents 3.0.0 to 4.0.0 recorded it, and to chw for a "
            "later package: --set float_order=hwc for --algo clone or a recording as the target, "
            "--set cloning.float_order=hwc, --set gail.float_order=hwc, or --demo-float-order hwc for learn."
        )
    transitions = recording.to_experience()
    row_count = len(transitions.is_segment_end)
    return transitions._replace(
        observations=_convert_observations(transitions.observations, spec, row_count),
        next_observations=_convert_observations(transitions.next_observations, spec, row_count),
    )


def _get_shapes(spec: Spec) -> tuple[list[tuple[int, ...]], int, list[int]]:
    """Ignore empty sensors, which old recordings have, and action bounds, since recorded actions are in [-1, 1]."""
    sensor_shapes = [sensor.shape for sensor in spec.sensors if sensor.size]
    return sensor_shapes, len(spec.continuous), [branch.size for branch in spec.branches]


def _convert_observations(observations: Observations, spec: Spec, row_count: int) -> HostObservations:
    """Return `observations` with the empty sensors and the dtypes of `spec`."""
    nonempty_arrays = (np.asarray(values) for values in observations if values.size)
    return tuple(
        _convert_dtype(
            next(nonempty_arrays) if sensor.size else np.zeros((row_count, *sensor.shape), np.float32), sensor
        )
        for sensor in spec.sensors
    )


def _convert_dtype(values: np.ndarray, sensor: Sensor) -> np.ndarray:
    """Convert between uint8 pixels and floats in [0, 1]. A grid's cell codes are not scaled."""
    if values.dtype == sensor.dtype or sensor.is_grid:
        return values.astype(sensor.dtype, copy=False)
    converted: np.ndarray = (
        np.rint(values.clip(0, 1) * 255).astype(np.uint8) if sensor.is_bytes else values / np.float32(255)
    )
    return converted
