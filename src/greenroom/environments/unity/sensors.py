"""Encodes and decodes a sensor's observations in Unity's format, which the protocol and `.demo` files share."""

import functools
import math
import re
from collections.abc import Sequence

import numpy as np

from greenroom.core.errors import GreenroomError, create_not_finite_error
from greenroom.core.spec import Sensor
from greenroom.core.types import Array, FloatOrder, HostObservations
from greenroom.environments.unity import images, messages
from greenroom.environments.unity.messages import PlayerError, ProtoMessage

MAX_SENSOR_SIZE = 2**24
"""Values in one observation: a color image of about 2,300 x 2,300."""
DIMENSION_PROPERTIES = {"vector": [1], "entities": [4, 1], "image": [1, 2, 2]}
"""Unity's flags for each axis: 1 is none, 2 is translational equivariance, and 4 is variable size."""
CHANNELS_LAST_PROPERTIES = [2, 2, 1]
PNG_COMPRESSION = 1


class SensorReader:
    """Decodes one sensor's observations. Images are returned channels first, whichever order they were sent in."""

    def __init__(self, first_observation: ProtoMessage, index: int, package: str, float_order: FloatOrder) -> None:
        """`package` is the version of the game's ML-Agents package, or empty if that is unknown."""
        name, shape = first_observation.name or f"sensor {index}", list(first_observation.shape)
        is_image = len(shape) == 3
        is_valid = 1 <= len(shape) <= 3 and min(shape) >= int(is_image) and math.prod(shape) <= MAX_SENSOR_SIZE
        if not is_valid or (first_observation.compression and not is_image):
            raise PlayerError(
                f"declared the shape {shape[:5]} for the sensor '{name:.60}', "
                f"which is invalid or over {MAX_SENSOR_SIZE:,} values"
            )
        self._is_sent_channels_last = False
        self.is_order_unknown = False
        """Whether the values depend on `float_order`, and neither it nor `package` gives the order."""
        # The protocol has no sensor type. Unity's grid component appends `-OneHot` to the name that the user gives it.
        self._may_be_grid = name.endswith("-OneHot") or not re.search("(?i)cam|eye|render|texture", name)
        if is_image:
            properties, version = list(first_observation.dimensions), _parse_version(package)
            is_legacy = version < (3,) if version else shape[2] < shape[0]
            is_declared_channels_last = properties == CHANNELS_LAST_PROPERTIES or (
                properties != DIMENSION_PROPERTIES["image"] and is_legacy
            )
            if is_declared_channels_last:
                shape = [shape[2], *shape[:2]]
            if float_order == "auto":
                float_order = get_float_order(package)
            self._is_sent_channels_last = is_declared_channels_last or float_order == "hwc"
            has_two_orders = not (is_declared_channels_last or first_observation.compression)
            self.is_order_unknown = float_order == "auto" and has_two_orders and 1 < shape[0] < math.prod(shape)
        self.sensor = Sensor(
            name,
            tuple(shape),
            is_goal=first_observation.kind == messages.GOAL_SIGNAL,
            is_bytes=first_observation.compression == PNG_COMPRESSION,
        )

    def read(self, observations: Sequence[ProtoMessage]) -> np.ndarray:
        """Return `[len(observations), *sensor.shape]`: uint8 for compressed images, and otherwise float32."""
        sensor = self.sensor
        if sensor.is_bytes:
            return self._read_compressed_images(observations)
        buffers = [observation.floats.data for observation in observations]
        if not set(map(len, buffers)) <= {4 * sensor.size}:
            raise _create_size_mismatch_error(sensor)
        values = np.frombuffer(b"".join(buffers), "<f4")
        if not np.isfinite(values).all():
            raise create_not_finite_error(f"sensor '{sensor.name}'")
        if self._is_sent_channels_last:
            return np.ascontiguousarray(values.reshape(-1, *sensor.shape[1:], sensor.shape[0]).transpose(0, 3, 1, 2))
        return values.reshape(len(buffers), *sensor.shape)

    def _read_compressed_images(self, observations: Sequence[ProtoMessage]) -> np.ndarray:
        sensor = self.sensor
        pixels = np.empty((len(observations), *sensor.shape), np.uint8)
        try:
            for row, observation in enumerate(observations):
                mapping = list(observation.mapping)
                pixels[row] = images.decode(observation.pngs, sensor.shape, mapping, self._merge_planes)
        except ValueError as error:
            raise GreenroomError(
                f"The image '{sensor.name}', of {sensor.shape[0]} channel(s) {sensor.shape[1]} high and "
                f"{sensor.shape[2]} wide, is damaged: {error}. Check that sensor, or set its compression to None."
            ) from None
        return pixels

    def _merge_planes(self, planes: np.ndarray) -> np.ndarray:
        """A one-channel grid sensor fills only red. Any green or blue identifies a grayscale camera from then on."""
        self._may_be_grid = self._may_be_grid and not planes[1:].any()
        return planes[0] if self._may_be_grid else images.average_planes(planes)


def get_float_order(package: str) -> FloatOrder:
    """Return the order of uncompressed images that are declared channels first, or "auto" if `package` has none.

    Packages 3.0.0 to 4.0.0 send them channels last.
    """
    version = _parse_version(package)
    return "auto" if version < (3,) else "hwc" if version < (4, 0, 1) else "chw"


def read_observations(readers: Sequence[SensorReader], records: Sequence[ProtoMessage]) -> HostObservations:
    """Return one `[len(records), ...]` array per sensor."""
    agent_observations = [record.observations for record in records]
    if not set(map(len, agent_observations)) <= {len(readers)}:
        raise _create_size_mismatch_error(readers[0].sensor)
    return tuple(
        reader.read([observations[index] for observations in agent_observations])
        for index, reader in enumerate(readers)
    )


def write_observation(record: ProtoMessage, sensor: Sensor, values: Array) -> None:
    """Append one observation to `record`, channels first, as packages from 4.0.1 do."""
    observation = record.observations.add()
    observation.MergeFromString(_serialize_sensor(sensor))
    if sensor.is_bytes and not sensor.is_grid:  # A reader would scale the cell codes in a PNG as pixels.
        observation.compression = PNG_COMPRESSION
        observation.pngs, observation.mapping[:] = images.encode(np.asarray(values))
    else:
        observation.floats.data = values.astype("<f4", copy=False).tobytes()


@functools.lru_cache(1024)
def _serialize_sensor(sensor: Sensor) -> bytes:
    """Return the fields that all observations of `sensor` share."""
    observation = messages.Pair().record.observations.add(
        shape=sensor.shape, dimensions=DIMENSION_PROPERTIES[sensor.kind], name=sensor.name, kind=int(sensor.is_goal)
    )
    serialized: bytes = observation.SerializeToString()
    return serialized


def _parse_version(package: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", package)[:3]))


def _create_size_mismatch_error(sensor: Sensor) -> GreenroomError:
    return GreenroomError(
        f"An agent's sensor '{sensor.name}' does not hold the {sensor.size} values that the first agent's "
        "did. Agents that share a Behavior Name must have the same sensors."
    )
