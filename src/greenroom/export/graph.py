"""A builder for an ONNX graph."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

type Value = str | np.ndarray
"""The name of a tensor in the graph, or a constant that has not been added to it yet."""

LAYOUT_PERMUTATIONS = ([0, 2, 3, 1], [0, 3, 1, 2])
"""In a graph with a convolution, Barracuda removes these transposes, and any reshape to four axes that has the same
effect on the shape: it assumes that they convert TensorFlow's layout. `Graph` emits each as two other nodes."""


class Graph:
    def __init__(self, batch_input_name: str, batch_input_size: int, name_prefix: str = "") -> None:
        """The batch size is derived from a nonempty input, which has `batch_input_size` values in each row."""
        self._batch_input_name = batch_input_name
        self._batch_input_size = batch_input_size
        self._name_prefix = name_prefix
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_constant(self, value: np.ndarray, name: str | None = None) -> str:
        """Add a float32 or int64 initializer and return its name."""
        name = name or f"{self._name_prefix}constant_{len(self.constants)}"
        converted = np.asarray(value, np.float32 if value.dtype.kind in "fb" else np.int64)
        self.constants.append(numpy_helper.from_array(converted, name))
        return name

    def add_node(self, operator: str, *operands: Value, output: str | None = None, **attributes: Any) -> str:
        """Add a node and return the name of its output."""
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        output = output or f"{self._name_prefix}{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        """A symbolic dimension in `shape` is written as -1."""
        if not isinstance(value, str):
            return value.reshape(shape)
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        if len(sizes) == 4 and min(sizes[1:]) > 0:  # See LAYOUT_PERMUTATIONS.
            if 1 in sizes[1:]:
                axis = sizes.index(1, 1)
                return self.add_node("Unsqueeze", self.reshape(value, sizes[:axis] + sizes[axis + 1 :]), axes=[axis])
            value = self.reshape(value, (sizes[0], math.prod(sizes[1:])))
        return self.add_node("Reshape", value, np.array(sizes))

    def transpose(self, value: Value, permutation: Sequence[int]) -> Value:
        if not isinstance(value, str):
            return value.transpose(permutation)
        if list(permutation) == sorted(permutation):
            return value
        if list(permutation) in LAYOUT_PERMUTATIONS:
            swap = [0, 2, 1, 3]
            value, permutation = self.transpose(value, swap), [swap[axis] for axis in permutation]
        return self.add_node("Transpose", value, perm=list(permutation))

    def select(self, condition: Value, if_true: Value, if_false: Value) -> str:
        """Blend finite values by a `condition` of 0.0 or 1.0, because Where is not a supported operator."""
        false_term = self.add_node("Mul", if_false, self.add_node("Sub", np.array(1, np.float32), condition))
        return self.add_node("Add", false_term, self.add_node("Mul", if_true, condition))

    def add_batch_zeros(self) -> str:
        """Add zeros of shape `[batch]`. No supported operator reads a shape, so they are computed from an input."""
        rows = self.reshape(self._batch_input_name, (-1, self._batch_input_size))
        row_sums = self.add_node("ReduceSum", rows, axes=[1], keepdims=0)
        return self.add_node("Mul", row_sums, np.zeros((), np.float32))

    def remove_unused(self, output_names: Sequence[str]) -> None:
        """Remove the nodes and constants that none of `output_names` depends on."""
        used_names, used_nodes = set(output_names), []
        for node in reversed(self.nodes):
            if used_names.intersection(node.output):
                used_names.update(node.input)
                used_nodes.append(node)
        self.nodes = used_nodes[::-1]
        self.constants = [constant for constant in self.constants if constant.name in used_names]
