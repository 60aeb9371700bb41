"""The side channels in each message: engine settings and environment parameters to Unity, and statistics from it."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple
from uuid import UUID

from greenroom.core.samplers import Sampler

ENGINE = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
STATISTICS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le

RESOLUTION, QUALITY_LEVEL, TIME_SCALE, TARGET_FRAME_RATE, CAPTURE_FRAME_RATE = range(5)
"""The first integer of a payload on the engine channel."""
_CONSTANT, _SAMPLED = 0, 1
_UNIFORM, _GAUSSIAN, _RANGES = 0, 1, 2
_FRAME_HEADER = struct.Struct("<16sI")
"""The channel id and the payload size."""


class Aggregation(IntEnum):
    AVERAGE = 0
    MOST_RECENT = 1
    SUM = 2
    HISTOGRAM = 3


class Statistic(NamedTuple):
    """A value from Unity's `StatsRecorder`."""

    name: str
    value: float
    aggregation: int


@dataclass(frozen=True)
class EngineConfig:
    width: int = 84
    height: int = 84
    quality_level: int = 5
    time_scale: float = 20
    target_frame_rate: int = -1
    capture_frame_rate: int = 60

    def encode_frames(self) -> bytes:
        payloads = [
            struct.pack("<3i", RESOLUTION, self.width, self.height),
            struct.pack("<2i", QUALITY_LEVEL, self.quality_level),
            struct.pack("<if", TIME_SCALE, self.time_scale),
            struct.pack("<2i", TARGET_FRAME_RATE, self.target_frame_rate),
            struct.pack("<2i", CAPTURE_FRAME_RATE, self.capture_frame_rate),
        ]
        return b"".join(_encode_frame(ENGINE, payload) for payload in payloads)


def encode_parameter_frame(name: str, sampler: Sampler, seed: int) -> bytes:
    if sampler.value is not None:
        return _encode_frame(PARAMETERS, _encode_string(name) + struct.pack("<if", _CONSTANT, sampler.value))
    if sampler.ranges:
        bounds = [bound for interval in sampler.ranges for bound in interval]
        distribution = struct.pack(f"<2i{len(bounds)}f", _RANGES, len(bounds), *bounds)
    else:
        sampler_type = _UNIFORM if sampler.uniform else _GAUSSIAN
        distribution = struct.pack("<i2f", sampler_type, *(sampler.uniform or sampler.gaussian or ()))
    return _encode_frame(PARAMETERS, _encode_string(name) + struct.pack("<2i", _SAMPLED, seed % 2**31) + distribution)


def read_parameter(payload: bytes) -> tuple[str, Sampler, int]:
    """Return an environment parameter's name, sampler and seed."""
    name, body = _read_string(payload)
    if struct.unpack_from("<i", body)[0] == _CONSTANT:
        return name, Sampler(value=struct.unpack_from("<f", body, 4)[0]), 0
    seed, sampler_type = struct.unpack_from("<2i", body, 4)
    if sampler_type == _RANGES:
        return name, Sampler(ranges=tuple(struct.iter_unpack("<2f", body[16:]))), seed
    arguments = struct.unpack_from("<2f", body, 12)
    return name, Sampler(uniform=arguments) if sampler_type == _UNIFORM else Sampler(gaussian=arguments), seed


def encode_statistic_frame(statistic: Statistic) -> bytes:
    payload = _encode_string(statistic.name) + struct.pack("<fi", statistic.value, statistic.aggregation)
    return _encode_frame(STATISTICS, payload)


def read_statistic(payload: bytes) -> Statistic:
    name, body = _read_string(payload)
    return Statistic(name, *struct.unpack_from("<fi", body.ljust(8, b"\0")))


def iterate_frames(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield each frame's channel id and payload. Raises `struct.error` if the framing is invalid."""
    offset = 0
    while offset < len(data):
        channel, size = _FRAME_HEADER.unpack_from(data, offset)
        offset += _FRAME_HEADER.size + size
        if offset > len(data):
            raise struct.error("a side-channel frame is incomplete")
        yield channel, data[offset - size : offset]


def _encode_frame(channel: bytes, payload: bytes) -> bytes:
    return _FRAME_HEADER.pack(channel, len(payload)) + payload


def _encode_string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<i", len(encoded)) + encoded


def _read_string(payload: bytes) -> tuple[str, bytes]:
    """Return the length-prefixed string at the start of `payload`, and the bytes after it."""
    end = 4 + struct.unpack_from("<I", payload)[0]
    return payload[4:end].decode(errors="replace"), payload[end:]
