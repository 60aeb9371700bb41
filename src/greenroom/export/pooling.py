"""Pooling along one axis, in forms that all of Unity's runtimes compute alike.

Barracuda reads a MaxPool's `kernel_shape` and `strides` in reverse order, and its Burst backend uses the top padding
for the left as well. Each of these is therefore equal on both axes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from greenroom.export.graph import Graph, Value


class Window(NamedTuple):
    size: int
    stride: int = 1
    padding: tuple[int, int] = (0, 0)


def add_pooling(graph: Graph, value: Value, shape: Sequence[int], windows: Mapping[int, Window], is_max: bool) -> Value:
    """Return the maximum or the sum over `windows`, which are keyed by axis. `shape` is that of `value`."""
    shape = list(shape)
    for axis, window in windows.items():
        if window == Window(1):
            continue
        # The symbolic batch axis goes first and the pooled axis last; the others become channels.
        other_axes = sorted(set(range(len(shape))) - {axis}, key=lambda other: (isinstance(shape[other], int), other))
        permutation = [*other_axes, axis]
        channel_count = math.prod(shape[other] for other in other_axes[1:])
        length, (low, high) = shape[axis], window.padding
        starts = np.arange(-low, length + high - window.size + 1, window.stride)
        value = graph.transpose(value, permutation)
        if is_max:
            value = graph.add_node(
                "MaxPool",
                graph.reshape(value, (-1, channel_count, 1, length)),
                kernel_shape=[window.size] * 2,
                strides=[window.stride] * 2,
                pads=[low, low, window.size - 1 - low, high],  # The single row is padded to the window's height.
            )
        else:
            offsets = np.arange(length)[:, None] - starts
            is_in_window = (offsets >= 0) & (offsets < window.size)
            value = graph.add_node("MatMul", graph.reshape(value, (-1, channel_count, length)), is_in_window)
        shape[axis] = len(starts)
        value = graph.reshape(value, [shape[index] for index in permutation])
        value = graph.transpose(value, np.argsort(permutation).tolist())
    return value
