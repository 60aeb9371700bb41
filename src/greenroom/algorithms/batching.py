"""Reshaping and indexing of batches. A window is consecutive steps of one column, on which an LSTM is unrolled."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.transition import Experience
from greenroom.core.types import Array
from greenroom.networks.torso import RecurrentInput


def map_arrays[Tree](function: Callable[[Array], Array], tree: Tree) -> Tree:
    """`jax.tree.map` that preserves the static type."""
    return cast(Tree, jax.tree.map(function, tree))


def flatten_time_axis[Tree](tree: Tree) -> Tree:
    """Reshape every array from `[time, column, ...]` to `[time x column, ...]`."""
    return map_arrays(lambda array: array.reshape(array.shape[0] * array.shape[1], *array.shape[2:]), tree)


def gather_rows[Tree](tree: Tree, indices: Array) -> Tree:
    return map_arrays(lambda array: jnp.asarray(array).at[indices].get(mode="promise_in_bounds"), tree)


def round_up_to_windows(rollout_length: int, window_length: int) -> int:
    """Round up to a multiple of `window_length`. A shorter rollout is unchanged, and is a single window."""
    return rollout_length + -rollout_length % min(window_length, rollout_length)


def round_down_to_windows(row_count: int, window_length: int) -> int:
    """Round down to a multiple of `window_length`, but to at least one window."""
    return max(row_count // window_length, 1) * window_length


def make_window_indices(rollout_length: int, column_count: int, window_length: int) -> np.ndarray:
    """Return each window's row indices in a flattened rollout, with shape `[windows, window_length]`."""
    indices = np.arange(rollout_length * column_count)
    return indices.reshape(-1, window_length, column_count).swapaxes(1, 2).reshape(-1, window_length)


@jax.jit
def count_steps_in_segment(is_segment_end: Array) -> jax.Array:
    """Return each step's index within its segment, `[time, column]`."""
    times = jnp.arange(len(is_segment_end))[:, None]
    segment_starts = jnp.roll(jnp.where(is_segment_end, times + 1, 0), 1, axis=0) * (times > 0)
    return times - jax.lax.cummax(segment_starts)


def draw_aligned_windows(
    is_segment_end: np.ndarray, window_length: int, epoch_count: int, window_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return row indices, `[epochs, windows, window_length]`, of windows at multiples of that length in a segment.

    Instead of being padded, a window continues into the following segments, and from one column's end into the next.
    """
    rollout_length, column_count = is_segment_end.shape
    starts = np.flatnonzero(np.asarray(count_steps_in_segment(is_segment_end)).T % window_length == 0)
    drawn_starts = np.array([rng.permutation(starts)[:window_count] for _ in range(epoch_count)])
    columns, times = np.divmod(drawn_starts[..., None] + np.arange(window_length), rollout_length)
    indices: np.ndarray = (times * column_count + columns % column_count).astype(np.int32)
    return indices


def make_recurrent_input(batch: Experience, window_length: int) -> RecurrentInput:
    """For a batch of concatenated windows: the stored recurrent state is loaded where a window or a segment starts."""
    if batch.memory is None or window_length == 1:
        return RecurrentInput(batch.memory)
    follows_segment_end = jnp.roll(batch.is_segment_end.reshape(-1, window_length), 1, axis=1)
    return RecurrentInput(batch.memory, follows_segment_end.at[:, 0].set(True))
