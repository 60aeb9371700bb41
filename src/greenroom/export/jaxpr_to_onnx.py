"""Converts a traced JAX computation (a jaxpr) to ONNX nodes, so that no network is defined twice.

Only operators that Unity's runtimes support are emitted, in their opset 9 forms. Booleans are stored as 0.0 and 1.0.
"""

from collections.abc import Callable

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from greenroom.core.errors import GreenroomError
from greenroom.export.graph import Graph, Value
from greenroom.export.primitives import (
    COMPOSITE_PRIMITIVES,
    ELEMENTWISE_PRIMITIVES,
    SHAPE_PRIMITIVES,
    TENSOR_PRIMITIVES,
    Equation,
    is_static_shape,
)
from greenroom.networks.fused_ops import FUSED_OPS, LEAKY_RELU_SLOPE, FusedOp

_CALL_PRIMITIVES = ("jit", "pjit", "custom_jvp_call", "custom_vjp_call")


def convert_jaxpr(graph: Graph, jaxpr: Jaxpr, *arguments: Value) -> list[Value]:
    """Add `jaxpr`, applied to `arguments`, to `graph` and return its outputs. Its batch size must be symbolic."""
    values: dict[Var, Value] = dict(zip(jaxpr.constvars, map(np.asarray, jaxpr.consts), strict=True))
    values |= zip(jaxpr.invars, arguments, strict=True)

    def get_value(atom: Var | Literal) -> Value:
        return np.asarray(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _convert_equation(graph, equation, *map(get_value, equation.invars))
        if results is None:
            raise GreenroomError(
                f"The policy uses the JAX operation '{equation.primitive.name}' in a form that Unity's ONNX operators "
                "cannot express. Build the network from other operations."
            )
        values |= zip(equation.outvars, results if isinstance(results, list) else [results], strict=True)
    return [get_value(atom) for atom in jaxpr.outvars]


def _convert_equation(graph: Graph, jaxpr_equation: JaxprEqn, *operands: Value) -> Value | list[Value] | None:
    """Return the equation's result or results, or None if it is unsupported."""
    equation = Equation(graph, jaxpr_equation)
    name, params = jaxpr_equation.primitive.name, jaxpr_equation.params
    has_one_output = len(jaxpr_equation.outvars) == 1
    if has_one_output and 0 in equation.output.shape:
        return ""  # Belongs to a kind of action or sensor that the spec lacks, so no graph output depends on it.
    if (inner_jaxpr := params.get("jaxpr") or params.get("call_jaxpr")) is not None:
        if (fused_op := FUSED_OPS.get(params.get("name", ""))) is not None:
            return _convert_fused_op(graph.add_node, fused_op, *operands)
        return convert_jaxpr(graph, inner_jaxpr, *operands) if name in _CALL_PRIMITIVES else None
    is_constant = not any(isinstance(operand, str) for operand in operands)
    if name in ELEMENTWISE_PRIMITIVES:
        operator, fold_constants = ELEMENTWISE_PRIMITIVES[name]
        if is_constant:
            return np.asarray(fold_constants(*operands), equation.output.dtype)
        return graph.add_node(operator, *operands)
    if name in SHAPE_PRIMITIVES:
        return SHAPE_PRIMITIVES[name](equation, *operands)
    if is_constant and has_one_output and is_static_shape(equation.output.shape):
        return np.asarray(jaxpr_equation.primitive.bind(*operands, **params))
    if name in COMPOSITE_PRIMITIVES:
        return COMPOSITE_PRIMITIVES[name](graph.add_node, *operands)
    return TENSOR_PRIMITIVES[name](equation, *operands) if name in TENSOR_PRIMITIVES else None


def _convert_fused_op(add_node: Callable[..., str], op: FusedOp, *operands: Value) -> str:
    match op.kind:
        case "dense":
            return add_node("Gemm", *operands)
        case "leaky_relu":
            return add_node("LeakyRelu", *operands, alpha=LEAKY_RELU_SLOPE)
        case "max_pool":
            return add_node("MaxPool", *operands, kernel_shape=[3, 3], strides=[2, 2])
        case "attention_softmax":
            return add_node("Softmax", *operands, axis=3)
        case "convolution":
            output = add_node("Conv", *operands, strides=[op.stride] * 2, pads=[op.padding] * 4)
            return add_node("LeakyRelu", output, alpha=LEAKY_RELU_SLOPE) if op.has_leaky_relu else output
