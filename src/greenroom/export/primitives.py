"""The ONNX conversion rule of each supported JAX primitive. A rule returns None for a use that it cannot express."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Protocol, cast

import numpy as np
from jax.extend.core import JaxprEqn
from onnx import TensorProto

from greenroom.export.graph import Graph, Value
from greenroom.export.pooling import Window, add_pooling

_ONE = np.array(1, np.float32)
_MINUS_ONE = np.array(-1, np.float32)


class ArrayType(Protocol):
    """The abstract value of a traced array. A batch dimension in `shape` is symbolic, not an int."""

    shape: tuple[int, ...]
    dtype: np.dtype


def is_static_shape(shape: Iterable[object]) -> bool:
    return all(isinstance(size, int) for size in shape)


class Equation:
    """One jaxpr equation, with a conversion method for each primitive that depends on shapes or parameters."""

    def __init__(self, graph: Graph, equation: JaxprEqn) -> None:
        self._graph = graph
        self._add_node = graph.add_node
        self._primitive_name = equation.primitive.name
        self._params = equation.params
        self._inputs = cast("list[ArrayType]", [atom.aval for atom in equation.invars])
        self._outputs = cast("list[ArrayType]", [variable.aval for variable in equation.outvars])

    @property
    def output(self) -> ArrayType:
        return self._outputs[0]

    def convert_reshape(self, value: Value) -> Value:
        if self._primitive_name == "reshape" and self._params.get("dimensions"):
            value = self._graph.transpose(value, self._params["dimensions"])
        return value if self._inputs[0].shape == self.output.shape else self._graph.reshape(value, self.output.shape)

    def convert_transpose(self, value: Value) -> Value:
        return self._graph.transpose(value, self._params["permutation"])

    def convert_broadcast(self, value: Value) -> Value | None:
        """Broadcast by adding zeros, because Expand is not a supported operator."""
        input_shape, output_shape = self._inputs[0].shape, self.output.shape
        input_sizes = dict(zip(self._params["broadcast_dimensions"], input_shape, strict=True))
        aligned_shape = tuple(input_sizes.get(axis, 1) for axis in range(len(output_shape)))
        if aligned_shape != input_shape:
            value = self._graph.reshape(value, aligned_shape)
        repeats = [1 if size == aligned else size for size, aligned in zip(output_shape, aligned_shape, strict=True)]
        static_repeats = [count if isinstance(count, int) else 1 for count in repeats]
        if math.prod(static_repeats) > 1:
            zeros = np.zeros(static_repeats, self.output.dtype)
            value = self._add_node("Add", value, zeros) if isinstance(value, str) else value + zeros
        if is_static_shape(repeats):
            return value
        if [str(count) for count in repeats if not isinstance(count, int)] != ["batch"]:
            return None
        batch_shape = [1 if isinstance(count, int) else count for count in repeats]
        return self._add_node("Add", value, self._graph.reshape(self._graph.add_batch_zeros(), batch_shape))

    def convert_element_type(self, value: Value) -> Value | None:
        input_dtype, output_dtype = self._inputs[0].dtype, self.output.dtype
        if not isinstance(value, str):
            return value.astype(output_dtype)
        is_bool_to_float = input_dtype.kind == "b" and output_dtype.kind == "f"
        return value if is_bool_to_float or input_dtype == output_dtype else None

    def convert_max_or_min(self, first: Value, second: Value) -> Value:
        limit, tensor = sorted((first, second), key=lambda operand: isinstance(operand, str))
        is_max = self._primitive_name == "max"
        if isinstance(limit, str) or limit.size > 1:
            excess = self._add_node("Relu", self._add_node("Sub", first, second))
            return self._add_node("Add", second, excess) if is_max else self._add_node("Sub", first, excess)
        if is_max and limit == 0:
            return self._add_node("Relu", tensor)
        bound = float(np.clip(limit.item(), -3e38, 3e38))
        return self._add_node("Clip", tensor, min=bound) if is_max else self._add_node("Clip", tensor, max=bound)

    def convert_integer_pow(self, value: Value) -> Value:
        return self._add_node("Pow", value, np.array(self._params["y"], np.float32))

    def convert_select(self, condition: Value, *cases: Value) -> Value | None:
        """Blend the cases by multiplication, which is invalid if a constant case is infinite or NaN."""
        if not isinstance(condition, str) and condition.min() == condition.max():
            return cases[int(condition.min())]
        has_non_finite_case = any(not isinstance(case, str) and not np.isfinite(case).all() for case in cases)
        if self._inputs[0].dtype != bool or has_non_finite_case:
            return None
        return self._graph.select(condition, cases[1], cases[0])

    def convert_concatenate(self, *values: Value) -> Value:
        nonempty = [value for value, array in zip(values, self._inputs, strict=True) if 0 not in array.shape]
        return self._add_node("Concat", *nonempty, axis=self._params["dimension"])

    def convert_slice(self, value: Value) -> Value | None:
        if set(self._params["strides"] or [1]) != {1}:
            return None
        axes = [axis for axis, size in enumerate(self.output.shape) if size != self._inputs[0].shape[axis]]
        starts = [int(self._params["start_indices"][axis]) for axis in axes]
        ends = [int(self._params["limit_indices"][axis]) for axis in axes]
        return self._add_node("Slice", value, starts=starts, ends=ends, axes=axes) if axes else value

    def convert_split(self, value: Value) -> list[Value]:
        offsets = np.cumsum([0, *self._params["sizes"]]).tolist()
        return [
            self._add_node("Slice", value, starts=[start], ends=[end], axes=[self._params["axis"]])
            for start, end in itertools.pairwise(offsets)
        ]

    def convert_reduce_sum(self, value: Value) -> Value:
        axes = [int(axis) for axis in self._params["axes"]]
        if len(axes) > 1 or (axes and len(self._inputs[0].shape) > 4):  # Barracuda drops only one of up to four axes.
            return self._graph.reshape(self._add_node("ReduceSum", value, axes=axes, keepdims=1), self.output.shape)
        return self._add_node("ReduceSum", value, axes=axes, keepdims=0) if axes else value

    def convert_reduce_max(self, value: Value) -> Value:
        """Use MaxPool, because ReduceMax is not a supported operator."""
        shape = self._inputs[0].shape
        windows = {int(axis): Window(shape[axis]) for axis in self._params["axes"]}
        return self._graph.reshape(add_pooling(self._graph, value, shape, windows, is_max=True), self.output.shape)

    def convert_dot_general(self, left: Value, right: Value) -> Value:
        """Rearrange to `[*batch, free, contracted] @ [*batch, contracted, free]`, with at most two batch axes."""
        matrices = []
        for index, value in enumerate((left, right)):
            contracted_axes, batch_axes = (axes[index] for axes in self._params["dimension_numbers"])
            shape = self._inputs[index].shape
            free_axes = [axis for axis in range(len(shape)) if axis not in (*contracted_axes, *batch_axes)]
            row_axes, column_axes = (contracted_axes, free_axes) if index else (free_axes, contracted_axes)
            value = self._graph.transpose(value, [*batch_axes, *row_axes, *column_axes])
            axis_groups = [*filter(None, (batch_axes[:1], batch_axes[1:])), row_axes, column_axes]
            matrix_shape = [math.prod(shape[axis] for axis in axes) for axes in axis_groups]
            matrices.append(self._graph.reshape(value, matrix_shape))
        return self._graph.reshape(self._add_node("MatMul", *matrices), self.output.shape)

    def convert_convolution(self, image: Value, kernel: Value) -> Value | None:
        params = self._params
        if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1 or isinstance(kernel, str):
            return None
        image_axes, kernel_axes, output_axes = params["dimension_numbers"]
        kernel, group_count = kernel.transpose(kernel_axes), params["feature_group_count"]
        if group_count > 1:  # Barracuda runs any grouped convolution as depthwise, so use a block-diagonal kernel.
            blocks = np.einsum("gh,go...->goh...", np.eye(group_count), np.array(np.split(kernel, group_count)))
            kernel = blocks.reshape(len(kernel), -1, *kernel.shape[2:])
        # Barracuda reads the strides in reverse order, so convolve with one stride for all axes, and then subsample.
        strides, dilations, padding = params["window_strides"], params["rhs_dilation"], params["padding"]
        common_stride = math.gcd(*strides)
        output = self._add_node(
            "Conv",
            self._graph.transpose(image, image_axes),
            kernel,
            strides=[common_stride] * len(strides),
            dilations=list(dilations),
            pads=[int(pair[side]) for side in (0, 1) for pair in padding],
        )
        batch_size, _, *image_shape = (self._inputs[0].shape[axis] for axis in image_axes)
        lengths = [
            (length + sum(pads) - (size - 1) * dilation - 1) // common_stride + 1
            for length, pads, size, dilation in zip(image_shape, padding, kernel.shape[2:], dilations, strict=True)
        ]
        windows = {axis: Window(1, stride // common_stride) for axis, stride in enumerate(strides, 2)}
        subsampled = add_pooling(self._graph, output, (batch_size, len(kernel), *lengths), windows, is_max=False)
        return self._graph.transpose(subsampled, np.argsort(output_axes).tolist())

    def convert_reduce_window(self, value: Value) -> Value | None:
        """Convert max or sum pooling."""
        params, is_max = self._params, self._primitive_name == "reduce_window_max"
        if {*params["base_dilation"], *params["window_dilation"]} != {1}:
            return None
        windows = dict(enumerate(map(Window, params["window_dimensions"], params["window_strides"], params["padding"])))
        return add_pooling(self._graph, value, self._inputs[0].shape, windows, is_max)


def _add_less(add_node: Callable[..., str], first: Value, second: Value) -> str:
    return add_node("Cast", add_node("Less", first, second), to=TensorProto.FLOAT)


ELEMENTWISE_PRIMITIVES: dict[str, tuple[str, Callable[..., np.ndarray]]] = {
    "add": ("Add", np.add),
    "sub": ("Sub", np.subtract),
    "mul": ("Mul", np.multiply),
    "and": ("Mul", np.multiply),
    "div": ("Div", np.divide),
    "pow": ("Pow", np.power),
    "exp": ("Exp", np.exp),
    "log": ("Log", np.log),
    "sqrt": ("Sqrt", np.sqrt),
    "tanh": ("Tanh", np.tanh),
    "logistic": ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
}
"""The equivalent operator, and the NumPy function that does constant folding."""

COMPOSITE_PRIMITIVES: dict[str, Callable[..., Value]] = {
    "copy": lambda node, x: x,
    "stop_gradient": lambda node, x: x,
    "neg": lambda node, x: node("Mul", x, _MINUS_ONE),
    "not": lambda node, x: node("Sub", _ONE, x),
    "abs": lambda node, x: node("Add", node("Relu", x), node("Relu", node("Mul", x, _MINUS_ONE))),
    "square": lambda node, x: node("Mul", x, x),
    "rsqrt": lambda node, x: node("Div", _ONE, node("Sqrt", x)),
    "log1p": lambda node, x: node("Log", node("Add", x, _ONE)),
    "expm1": lambda node, x: node("Sub", node("Exp", x), _ONE),
    "lt": _add_less,
    "gt": lambda node, x, y: _add_less(node, y, x),
    "ge": lambda node, x, y: node("Sub", _ONE, _add_less(node, x, y)),
    "le": lambda node, x, y: node("Sub", _ONE, _add_less(node, y, x)),
}
"""Elementwise primitives with no equivalent operator. Each rule takes `Graph.add_node` and the operands."""

SHAPE_PRIMITIVES: dict[str, Callable[..., Value | None]] = {
    "reshape": Equation.convert_reshape,
    "squeeze": Equation.convert_reshape,
    "transpose": Equation.convert_transpose,
    "broadcast_in_dim": Equation.convert_broadcast,
    "convert_element_type": Equation.convert_element_type,
}
"""Rules that do their own constant folding."""

TENSOR_PRIMITIVES: dict[str, Callable[..., Value | list[Value] | None]] = {
    "max": Equation.convert_max_or_min,
    "min": Equation.convert_max_or_min,
    "integer_pow": Equation.convert_integer_pow,
    "select_n": Equation.convert_select,
    "concatenate": Equation.convert_concatenate,
    "slice": Equation.convert_slice,
    "split": Equation.convert_split,
    "reduce_sum": Equation.convert_reduce_sum,
    "reduce_max": Equation.convert_reduce_max,
    "dot_general": Equation.convert_dot_general,
    "conv_general_dilated": Equation.convert_convolution,
    "reduce_window_max": Equation.convert_reduce_window,
    "reduce_window_sum": Equation.convert_reduce_window,
}
"""Rules for operands that could not be constant-folded."""
