"""ML-Agents' `.demo` files: length-prefixed protobuf messages for a header, the behavior, and each observation."""

import io
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf import proto
from google.protobuf.message import DecodeError

from greenroom.core.errors import GreenroomError
from greenroom.core.spec import EXTRINSIC_REWARD, Action, Spec
from greenroom.core.transition import Experience
from greenroom.core.types import Array, FloatOrder, HostObservations
from greenroom.environments.unity import messages
from greenroom.environments.unity.agent_records import read_masks, read_spec
from greenroom.environments.unity.messages import PlayerError, ProtoMessage
from greenroom.environments.unity.sensors import SensorReader, read_observations, write_observation
from greenroom.utils.atomic_files import write_atomically
from greenroom.utils.machine import check_memory

SUFFIX = ".demo"
MAX_FILE_BYTES = 2**31
MAX_RECORDS = 5_000_000
BEHAVIOR_SPEC_OFFSET = 33
"""The header is padded to this many bytes."""
WRITER_NAME = "Greenroom"
"""The name in the header of the files that `DemoWriter` saves, whose images are known to be channels first."""


@dataclass(frozen=True)
class Recording:
    """A parsed `.demo` file."""

    path: Path
    behavior: str
    spec: Spec
    readers: Sequence[SensorReader]
    pairs: Sequence[ProtoMessage]
    """Each is an agent record and an action."""
    is_action_in_same_record: bool
    """Whether a pair holds the action taken on its observation, instead of the action that led to it."""

    @property
    def rewards(self) -> np.ndarray:
        return np.array([pair.record.reward for pair in self.pairs])

    @property
    def done(self) -> np.ndarray:
        return np.array([pair.record.done for pair in self.pairs])

    def to_experience(self) -> Experience:
        """Return the transitions, `[rows, ...]`. None crosses an episode boundary."""
        spec, done, records = self.spec, self.done, [pair.record for pair in self.pairs]
        indices, action_offset = np.flatnonzero(~done[:-1]), int(not self.is_action_in_same_record)
        if len(indices) and indices[-1] + action_offset == len(done) - 1 and not self.pairs[-1].action.ByteSize():
            indices = indices[:-1]
        if not len(indices):
            raise GreenroomError(f"{self.path} holds no step with an action. Record for longer.")
        check_memory(
            3 * len(records) * (spec.observation_bytes + spec.choices),
            f"The {len(records):,} records of {self.path}",
            "Record less",
        )
        if not np.isfinite(rewards := self.rewards).all():
            raise self._create_record_error(int(np.argmin(np.isfinite(rewards))), "has a reward that is not finite")
        observations, all_masks = self._read_observations(records), read_masks(spec, records)
        action, masks, next_indices = self._read_actions(indices + action_offset), all_masks[indices], indices + 1
        # A human demonstrator may have chosen a masked action.
        np.put_along_axis(masks, np.asarray(action.discrete) + spec.branch_offsets.astype(int), True, axis=1)
        is_segment_end = done[next_indices]
        terminal = is_segment_end & ~np.array([records[index].interrupted for index in next_indices])
        is_segment_end[-1] = True
        return Experience(
            observations=tuple(values[indices] for values in observations),
            masks=masks,
            action=action,
            log_probabilities=None,  # type: ignore[arg-type]  # The demonstrator's policy is unknown.
            memory=None,
            teammates=None,
            rewards={EXTRINSIC_REWARD: rewards[next_indices].astype(np.float32)},
            next_observations=tuple(values[next_indices] for values in observations),
            next_masks=all_masks[next_indices],
            terminal=terminal,
            is_segment_end=is_segment_end,
        )

    def _read_observations(self, records: Sequence[ProtoMessage]) -> HostObservations:
        try:
            return read_observations(self.readers, records)
        except GreenroomError:
            for index, record in enumerate(records):  # Find the invalid record, for the message.
                try:
                    read_observations(self.readers, [record])
                except GreenroomError as error:
                    raise GreenroomError(f"{self.path}, record {index + 1:,}: {error}") from None
            raise

    def _read_actions(self, indices: np.ndarray) -> Action:
        spec, rows = self.spec, []
        continuous_size, branch_sizes = len(spec.continuous), np.array([branch.size for branch in spec.branches])
        for index in indices.tolist():
            action = self.pairs[index].action
            float_bytes, choices = action.continuous, action.discrete
            if not (float_bytes or choices):
                float_bytes = action.legacy_values
            if len(float_bytes) % 4 or len(float_bytes) // 4 + len(choices) != continuous_size + len(branch_sizes):
                raise self._create_record_error(
                    index, f"does not hold the actions that the file declares: {spec.describe_actions()}"
                )
            rows.append(float_bytes + np.array(choices, "<f4").tobytes() if choices else float_bytes)
        values = np.frombuffer(b"".join(rows), "<f4").reshape(len(rows), -1)
        continuous, discrete = np.split(values, [continuous_size], axis=1)
        is_valid = np.isfinite(continuous).all(axis=1)
        is_valid &= (np.floor(discrete).clip(0, branch_sizes - 1) == discrete).all(axis=1)
        if not is_valid.all():
            row = int(is_valid.argmin())
            action_text = ", ".join(f"{value:g}" for value in values[row, :20])
            raise self._create_record_error(
                indices[row], f"has the action ({action_text}), which is out of range for {spec.describe_actions()}"
            )
        return Action(continuous, discrete.astype(np.int32))

    def _create_record_error(self, index: int, problem: str) -> GreenroomError:
        return GreenroomError(f"{self.path}: record {index + 1:,} of {len(self.pairs):,} {problem}. Record it again.")


class _ExactReader(io.BytesIO):
    """Raises `EOFError` on a short read, which distinguishes an incomplete file from a corrupt one."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size and min(size, sys.maxsize))  # A corrupt length prefix can exceed ssize_t.
        if size is not None and len(data) < size:
            raise EOFError
        return data


def list_demo_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, and otherwise the `.demo` files in that directory."""
    paths = [path] if path.is_file() else sorted(path.glob(f"*{SUFFIX}"))
    if not paths:
        raise GreenroomError(
            f"There is no recording at {path}. Name a {SUFFIX} file or a directory of them, relative to the working "
            "directory."
        )
    return paths


def read_recording(path: Path, float_order: FloatOrder = "auto") -> Recording:
    """Parse one `.demo` file. Observations and actions are decoded later, by `Recording`."""
    if list_demo_files(path)[0].stat().st_size > MAX_FILE_BYTES:
        raise GreenroomError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB for a recording. Record several.")
    content = path.read_bytes()
    stream = _ExactReader(content)
    try:
        header = _parse_delimited(messages.RecordingHeader, stream)
        stream.seek(BEHAVIOR_SPEC_OFFSET)
        behavior_spec = _parse_delimited(messages.BehaviorSpec, stream)
        if header.version not in (0, 1) or not 0 <= header.records <= MAX_RECORDS:
            raise DecodeError
    except (DecodeError, EOFError):
        raise GreenroomError(
            f"{path} is not an ML-Agents recording of up to {MAX_RECORDS:,} records, or its header is damaged. "
            "Record it again."
        ) from None
    pairs = _read_pairs(path, stream, len(content), header.records)
    try:
        spec, readers = read_spec(
            behavior_spec, pairs[0].record, "", "chw" if header.name == WRITER_NAME else float_order
        )
    except PlayerError as error:
        raise GreenroomError(f"{path} is damaged: it {error}. Record it again.") from None
    is_action_in_same_record = (
        bool(header.records) and stream.tell() == len(content) and not pairs[-1].action.ByteSize()
    )
    return Recording(path, behavior_spec.name, spec, readers, pairs, is_action_in_same_record)


def _read_pairs(path: Path, stream: _ExactReader, file_size: int, record_count: int) -> list[ProtoMessage]:
    """`record_count` is 0 in a recording that was never closed, which is read to the end of the file."""
    pairs: list[ProtoMessage] = []
    while (len(pairs) < record_count) if record_count else (stream.tell() < file_size):
        offset = stream.tell()
        try:
            pair = _parse_delimited(messages.Pair, stream)
            if not pair.record.observations or len(pairs) == MAX_RECORDS:
                raise DecodeError
        except (DecodeError, EOFError) as error:
            problem = "is cut short" if isinstance(error, EOFError) else "is damaged"
            total = f" of {record_count:,}" if record_count else ""
            raise GreenroomError(
                f"{path}: record {len(pairs) + 1:,}{total} {problem}, at byte {offset:,}. "
                "Copy the file or record it again."
            ) from None
        pairs.append(pair)
    if not pairs:
        raise GreenroomError(f"{path} holds no records. Record it again, with at least a few decisions.")
    return pairs


def _parse_delimited(message_class: ProtoMessage, stream: _ExactReader) -> ProtoMessage:
    """Never returns None, because `stream` raises `EOFError` at the end of the file."""
    return proto.parse_length_prefixed(message_class, stream)


def serialize_delimited(message: ProtoMessage) -> bytes:
    """Return `message` with its length prefix."""
    buffer = io.BytesIO()
    proto.serialize_length_prefixed(message, buffer)
    return buffer.getvalue()


class DemoWriter:
    """Collects whole episodes in memory, and saves them as one `.demo` file."""

    def __init__(self, spec: Spec, behavior_name: str) -> None:
        self._spec, self._behavior_name = spec, behavior_name
        self._serialized_pairs: list[bytes] = []
        self._reward_sum = 0.0
        self.episodes = 0
        """The number of episodes added so far."""

    def create_record(
        self, observations: Sequence[Array], mask: np.ndarray | None, reward: float, previous_action: Action | None
    ) -> ProtoMessage:
        """Return one step for `add_episode`. `previous_action` led to it, and is in [-1, 1] with choices from 0."""
        pair, spec = messages.Pair(), self._spec
        pair.record.reward = reward
        pair.record.masked_actions = b"" if mask is None else (~mask).tobytes()
        for sensor, values in zip(spec.sensors, observations, strict=True):
            write_observation(pair.record, sensor, values)
        action = previous_action or Action(np.zeros(len(spec.continuous)), np.zeros(len(spec.branches), int))
        pair.action.continuous = action.continuous.astype("<f4").tobytes()
        pair.action.discrete[:] = action.discrete.tolist()
        return pair

    def add_episode(self, pairs: Sequence[ProtoMessage], is_interrupted: bool) -> None:
        pairs[-1].record.done, pairs[-1].record.interrupted = True, bool(is_interrupted)
        self._serialized_pairs += map(serialize_delimited, pairs)
        self._reward_sum += sum(pair.record.reward for pair in pairs)
        self.episodes += 1

    def save(self, path: Path) -> None:
        episode_count = self.episodes + 1  # Unity counts one more when it closes a recording.
        header = messages.RecordingHeader(
            version=1,
            name=WRITER_NAME,
            records=len(self._serialized_pairs),
            episodes=episode_count,
            mean_reward=self._reward_sum / episode_count,
        )
        behavior_spec = messages.BehaviorSpec(
            name=f"{self._behavior_name}?team=0", actions=messages.encode_action_spec(self._spec)
        )
        prefix = serialize_delimited(header).ljust(BEHAVIOR_SPEC_OFFSET, b"\0") + serialize_delimited(behavior_spec)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, b"".join([prefix, *self._serialized_pairs, header.SerializeToString()]))
