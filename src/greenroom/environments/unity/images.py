"""Unity's compressed images: concatenated PNG files with three channels each."""

import io
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
CHUNK_OVERHEAD_BYTES = 12
"""The length, type and CRC of a PNG chunk."""


def average_planes(planes: np.ndarray) -> np.ndarray:
    mean: np.ndarray = np.rint(planes.mean(axis=0, dtype=np.float32))
    return mean


def decode(
    data: bytes,
    shape: Sequence[int],
    channel_mapping: Sequence[int],
    merge_planes: Callable[[np.ndarray], np.ndarray] = average_planes,
) -> np.ndarray:
    """Return uint8 `[channels, height, width]`, or raise a `ValueError` that says what is wrong with `data`.

    `channel_mapping` gives the output channel of each PNG channel, or -1 to drop it. `merge_planes` combines those
    with the same output channel.
    """
    channel_count, height, width = shape
    expected_count = -(-(len(channel_mapping) or channel_count) // 3)
    decoded_files = []
    for png_file in _split_png_files(data):
        decoded_files.append(_decode_png(png_file, height, width))
        if len(decoded_files) == expected_count:
            break
    if len(decoded_files) < expected_count:
        raise ValueError(f"it holds {len(decoded_files)} PNG file(s), and its channels need {expected_count}")
    planes = decoded_files[0] if expected_count == 1 else np.concatenate(decoded_files)
    mapping = channel_mapping or ([0, 0, 0] if channel_count == 1 else range(channel_count))
    if list(mapping[:channel_count]) == list(range(channel_count)) and max(mapping[channel_count:], default=-1) < 0:
        return planes[:channel_count]
    output_channels = np.array(mapping)
    if not np.array_equal(np.unique(output_channels[output_channels >= 0]), np.arange(channel_count)):
        raise ValueError(f"its channel mapping {list(mapping)[:12]} does not give {channel_count} channels")
    plane_groups = (planes[np.flatnonzero(output_channels == channel)] for channel in range(channel_count))
    return np.stack([merge_planes(group) for group in plane_groups]).astype(np.uint8)


def encode(image: np.ndarray) -> tuple[bytes, list[int]]:
    """Return the PNG files and the channel mapping for uint8 `[channels, height, width]`."""
    from PIL import Image

    padding_count, buffer = -len(image) % 3, io.BytesIO()
    planes = np.pad(image, [(0, padding_count), (0, 0), (0, 0)]) if padding_count else image
    for rgb_planes in planes.reshape(-1, 3, *image.shape[1:]):
        Image.merge("RGB", [Image.fromarray(plane) for plane in rgb_planes]).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue(), [*range(len(image)), *[-1] * padding_count]


def _split_png_files(data: bytes) -> Iterator[bytes]:
    """Follow the chunk lengths, since the signature can also occur inside compressed pixels."""
    end = 0
    while (start := data.find(PNG_SIGNATURE, end)) >= 0:
        end, chunk_type = start + len(PNG_SIGNATURE), b""
        while chunk_type != b"IEND":
            if end + CHUNK_OVERHEAD_BYTES > len(data):
                raise ValueError(f"a PNG is cut short after {len(data) - start:,} bytes")
            size, chunk_type = struct.unpack_from(">I4s", data, end)
            crc_start, end = end + 4, end + size + CHUNK_OVERHEAD_BYTES
            if end <= len(data) and zlib.crc32(data[crc_start : end - 4]) != int.from_bytes(data[end - 4 : end]):
                raise ValueError(f"a PNG of {len(data) - start:,} bytes fails its checksum")
        yield data[start:end]


def _decode_png(png_file: bytes, height: int, width: int) -> np.ndarray:
    from PIL.PngImagePlugin import PngImageFile

    try:
        image = PngImageFile(io.BytesIO(png_file))
        if image.size == (width, height):
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1)
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        raise ValueError(f"a PNG of {len(png_file):,} bytes cannot be decoded ({error})") from None
    raise ValueError(f"a PNG is {image.height} high and {image.width} wide")
