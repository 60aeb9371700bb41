"""From observations to one feature vector: normalization, an encoder per sensor, and attention over entity sets."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.errors import GreenroomError, suggest_name
from greenroom.core.spec import Sensor, Spec
from greenroom.core.types import Array, Observations
from greenroom.networks.attention import EntityEncoder
from greenroom.networks.cnn import MIN_IMAGE_SIZE, ConvNet, ResNet, create_image_encoder
from greenroom.networks.custom_encoder import CustomEncoder
from greenroom.networks.normalization import RunningStatistics
from greenroom.networks.settings import NetworkSettings

OBSERVATION_CLIP = 5.0
MAX_FLAT_GRID_SIZE = 4096
"""`auto` flattens a grid of up to this many values, because strided convolutions drop its last rows and columns."""

type Normalizer = tuple[RunningStatistics | None, ...]
"""One entry per sensor; None for a sensor that is not normalized."""
type SensorEncoder = ConvNet | ResNet | CustomEncoder | None
"""None flattens the observation and has no weights."""


def init_normalizer(spec: Spec, settings: NetworkSettings) -> Normalizer:
    return tuple(
        RunningStatistics.create(sensor.shape)
        if sensor.is_grid
        or (settings.normalize_observations and sensor.kind == "vector" and resolved.kind != "entities")
        else None
        for sensor, resolved in zip(spec.sensors, resolve_sensors(spec, settings), strict=True)
    )


def normalize_observations(normalizer: Normalizer, observations: Observations) -> Observations:
    """Return the input of both actor and critic: pixels scaled to [0, 1], vectors and grids standardized."""
    normalized = []
    for statistics, values in zip(normalizer, observations, strict=True):
        if statistics is not None:
            values = jnp.clip(statistics.normalize(values), -OBSERVATION_CLIP, OBSERVATION_CLIP)
        elif values.dtype == jnp.uint8:
            values = values * np.float32(1 / 255)
        normalized.append(values)
    return tuple(normalized)


def update_normalizer(normalizer: Normalizer, observations: Observations) -> Normalizer:
    """Return `normalizer` updated with a batch of raw observations."""
    return tuple(
        None if statistics is None else statistics.update(values.astype(np.float32))
        for statistics, values in zip(normalizer, observations, strict=True)
    )


def resolve_sensors(spec: Spec, settings: NetworkSettings) -> tuple[Sensor, ...]:
    """Return the sensors as the network reads them: with `read_as` applied, and Gymnasium images unflattened."""
    _check_sensor_names(spec.sensors, settings.read_as, "read_as")
    return tuple(_resolve_sensor(sensor, settings) for sensor in spec.sensors)


def _resolve_sensor(sensor: Sensor, settings: NetworkSettings) -> Sensor:
    requested_kind = settings.read_as.get(sensor.name)
    original_shape = sensor.unflattened_shape or sensor.shape
    sensor = dataclasses.replace(sensor, is_goal=sensor.is_goal or requested_kind == "goal")
    if len(original_shape) == 3 and sensor.unflattened_shape:
        shape = (original_shape[2], *original_shape[:2]) if _has_channels_last(sensor) else original_shape
        is_detected_image = settings.image_encoder != "none" and min(shape[1:]) >= MIN_IMAGE_SIZE["simple"]
        if requested_kind == "image" or is_detected_image:
            sensor = dataclasses.replace(sensor, shape=shape)
    elif len(original_shape) == 2 and requested_kind in ("entities", "image"):
        channel_axis = (1,) if requested_kind == "image" else ()
        sensor = dataclasses.replace(sensor, shape=(*channel_axis, *original_shape))
    if requested_kind not in (None, "goal", sensor.kind):
        raise GreenroomError(
            f"read_as.{sensor.name} = {requested_kind} is invalid: the sensor has the shape {list(original_shape)}. "
            "Entities need two axes, and an image two or three."
        )
    return sensor


def _needs_image_encoder(sensor: Sensor, settings: NetworkSettings) -> bool:
    is_flat_grid = sensor.is_grid and sensor.size <= MAX_FLAT_GRID_SIZE and sensor.name not in settings.read_as
    kind = "none" if is_flat_grid and settings.image_encoder == "auto" else settings.image_encoder
    return sensor.kind == "image" and kind != "none"


def _has_channels_last(sensor: Sensor) -> bool:
    return len(sensor.unflattened_shape) == 3 and sensor.unflattened_shape[2] <= sensor.unflattened_shape[0]


def _reshape_observation(sensor: Sensor, values: Array) -> Array:
    """Return `[batch, *sensor.shape]` for a resolved sensor. Images become channels-first."""
    if sensor.kind == "image" and _has_channels_last(sensor):
        return values.reshape(values.shape[0], *sensor.unflattened_shape).transpose(0, 3, 1, 2)
    return values.reshape(values.shape[0], *sensor.shape)


def _check_sensor_names(sensors: Sequence[Sensor], names: Iterable[object], setting_name: str) -> None:
    sensor_names = [sensor.name for sensor in sensors]
    for name in names:
        if name not in sensor_names:
            raise GreenroomError(
                f"Invalid {setting_name}: unknown sensor '{name}'.{suggest_name(str(name), sensor_names)} "
                f"Expected one of: {', '.join(sensor_names)}."
            )


class ObservationEncoder(eqx.Module):
    """The feature extractor: concatenates the encoding of every sensor."""

    encoders: tuple[SensorEncoder, ...]
    entity_encoder: EntityEncoder | None
    sensor_groups: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    """For each of `encoders`, the indices of the sensors that it reads."""
    entity_sensor_indices: tuple[int, ...] = eqx.field(static=True)
    goal_group_indices: tuple[int, ...] = eqx.field(static=True)
    sensors: tuple[Sensor, ...] = eqx.field(static=True)
    width: int = eqx.field(static=True)
    goal_width: int = eqx.field(static=True)

    def __init__(self, spec: Spec, settings: NetworkSettings, rng: np.random.Generator) -> None:
        self.sensors = sensors = resolve_sensors(spec, settings)
        groups: list[tuple[tuple[int, ...], SensorEncoder, int]] = []
        entity_indices = []
        custom_setting = settings.encoder or {}
        if isinstance(custom_setting, Mapping):
            _check_sensor_names(sensors, custom_setting, "encoder")
            sensor_names = [sensor.name for sensor in sensors]
            custom_modules = {sensor_names.index(name): module for name, module in custom_setting.items()}
            image_width = settings.hidden[0] if settings.hidden else 64
            for index, sensor in enumerate(sensors):
                if index in custom_modules:
                    custom_encoder = CustomEncoder(custom_modules[index], [sensor], rng)
                    groups.append(((index,), custom_encoder, custom_encoder.width))
                elif _needs_image_encoder(sensor, settings):
                    image_encoder = create_image_encoder(sensor, settings.image_encoder, image_width, rng)
                    groups.append(((index,), image_encoder, image_width))
                elif sensor.kind == "entities" and settings.attention and sensor.size:
                    entity_indices.append(index)
                elif sensor.size:
                    groups.append(((index,), None, sensor.size))
        else:
            custom_encoder = CustomEncoder(custom_setting, sensors, rng)
            groups.append((tuple(range(len(sensors))), custom_encoder, custom_encoder.width))

        self.sensor_groups = tuple(indices for indices, _, _ in groups)
        self.encoders = tuple(encoder for _, encoder, _ in groups)
        widths = [width for _, _, width in groups]
        self.entity_sensor_indices = tuple(entity_indices)
        self.goal_group_indices = tuple(
            group_index
            for group_index, indices in enumerate(self.sensor_groups)
            if all(sensors[index].is_goal for index in indices)
        )
        entity_sizes = [sensors[index].shape[1] for index in entity_indices]
        self.entity_encoder = (
            EntityEncoder(entity_sizes, sum(widths), settings.attention, rng) if entity_indices else None
        )
        self.width = sum(widths) + (settings.attention if entity_indices else 0)
        self.goal_width = sum(widths[index] for index in self.goal_group_indices)

    @property
    def has_only_vector_inputs(self) -> bool:
        return not self.entity_sensor_indices and all(encoder is None for encoder in self.encoders)

    def __call__(self, observations: Observations) -> tuple[jax.Array, jax.Array | None]:
        """Return all features, `[batch, width]`, and those of the goal sensors, `[batch, goal_width]`."""
        inputs = [_reshape_observation(*pair) for pair in zip(self.sensors, observations, strict=True)]
        features = [
            inputs[indices[0]].reshape(inputs[0].shape[0], -1)
            if encoder is None
            else encoder(*(inputs[index] for index in indices))
            for indices, encoder in zip(self.sensor_groups, self.encoders, strict=True)
        ]
        goal_features = [features[index] for index in self.goal_group_indices]
        goal = jnp.concatenate(goal_features, axis=1) if goal_features else None
        if self.entity_encoder is not None:
            context = jnp.concatenate(features, axis=1) if features else None
            features.append(self.entity_encoder([inputs[index] for index in self.entity_sensor_indices], context))
        return jnp.concatenate(features, axis=1), goal
