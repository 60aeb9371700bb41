"""A ring buffer of past experience. It stays in NumPy, so that an insertion copies only the new rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import jax
import numpy as np

from greenroom.algorithms.batching import map_arrays
from greenroom.core.spec import EXTRINSIC_REWARD, Action, Spec
from greenroom.core.transition import Experience
from greenroom.core.types import Array

NOT_STORED = cast(Array, None)
"""Stands for `log_probabilities`, which an off-policy algorithm never reads."""


def create_blank_transition(spec: Spec, recurrent_state_size: int) -> Experience:
    """Return one transition of zeros, with the fields that the buffer stores."""
    observations = tuple(np.zeros(sensor.shape, sensor.dtype) for sensor in spec.sensors)
    masks, flag = np.zeros(spec.choices, bool), np.zeros((), bool)
    return Experience(
        observations=observations,
        masks=masks,
        action=Action(np.zeros(len(spec.continuous), np.float32), np.zeros(len(spec.branches), np.int32)),
        log_probabilities=NOT_STORED,
        memory=np.zeros(recurrent_state_size, np.float32) if recurrent_state_size else None,
        teammates=None,
        rewards={EXTRINSIC_REWARD: np.zeros((), np.float32)},
        next_observations=observations,
        next_masks=masks,
        terminal=flag,
        is_segment_end=flag,
    )


def count_bytes(experience: Experience) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(experience))


@dataclass(frozen=True, eq=False)
class ReplayBuffer:
    """`add` writes in place but returns a new write position, so an update repeated from the old one is identical.

    It has no lock: the caller must not save it while an update runs.
    """

    storage: Experience
    """`[capacity, window_length, ...]`. The operating system only allocates the pages that are written."""
    added_count: int = 0
    """Windows added so far, including those since overwritten."""

    @staticmethod
    def create(transition: Experience, capacity: int, window_length: int) -> "ReplayBuffer":
        shape = capacity, window_length
        return ReplayBuffer(map_arrays(lambda array: np.zeros((*shape, *array.shape), array.dtype), transition))

    @property
    def capacity(self) -> int:
        """In windows."""
        return len(self.storage.is_segment_end)

    @property
    def size(self) -> int:
        """In windows."""
        return min(self.added_count, self.capacity)

    def add(self, windows: Experience) -> "ReplayBuffer":
        indices = (self.added_count + np.arange(len(windows.is_segment_end))) % self.capacity
        for stored, new in zip(jax.tree.leaves(self.storage), jax.tree.leaves(windows), strict=True):
            stored[indices] = new
        return ReplayBuffer(self.storage, self.added_count + len(indices))

    def sample(self, uniform_samples: np.ndarray) -> Experience:
        """Return the concatenated rows of one window for each number in [0, 1)."""
        indices = (uniform_samples * self.size).astype(np.intp)
        row_count = len(indices) * self.storage.is_segment_end.shape[1]
        return map_arrays(lambda array: array.take(indices, axis=0).reshape(row_count, *array.shape[2:]), self.storage)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return views of the filled part, by checkpoint key."""
        arrays = {str(index): array[: self.size] for index, array in enumerate(jax.tree.leaves(self.storage))}
        return arrays | {"written": np.array(self.added_count)}

    def from_arrays(self, arrays: Mapping[str, np.ndarray]) -> "ReplayBuffer":
        """Fill this empty buffer from `to_arrays`. If the capacity has changed, keep the newest windows that fit."""
        if not arrays:
            return self
        leaves = [arrays[str(index)] for index in range(len(arrays) - 1)]
        saved: Experience = jax.tree.unflatten(jax.tree.structure(self.storage), leaves)
        saved_size, added_count = len(saved.is_segment_end), int(arrays["written"])
        if saved_size == self.capacity:
            return ReplayBuffer(saved, added_count)
        newest_indices = np.arange(added_count - min(saved_size, self.capacity), added_count) % max(saved_size, 1)
        return self.add(map_arrays(lambda array: array[newest_indices], saved))
