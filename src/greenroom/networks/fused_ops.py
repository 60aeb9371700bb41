"""Operations that are exported as standard ONNX operators, however JAX computes them.

Each is jitted under a unique name, by which the exporter finds it in a jaxpr.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax

LEAKY_RELU_SLOPE = 0.01


class FusedOp(NamedTuple):
    """The kind of operation. The other fields apply to a convolution only."""

    kind: Literal["dense", "leaky_relu", "max_pool", "attention_softmax", "convolution"]
    stride: int = 1
    padding: int = 0
    has_leaky_relu: bool = False


FUSED_OPS: dict[str, FusedOp] = {}
"""By jit function name. Filled by `jit_as_fused_op` and read by the exporter."""


def jit_as_fused_op[**P](op: FusedOp) -> Callable[[Callable[P, jax.Array]], Callable[P, jax.Array]]:
    """Return a decorator that jits a function and registers it as `op`."""

    def decorate(function: Callable[P, jax.Array]) -> Callable[P, jax.Array]:
        # The dots make this an invalid identifier, so no function that a user defines has the same name.
        function.__name__ = ".".join(["greenroom", *map(str, op)])
        FUSED_OPS[function.__name__] = op
        return jax.jit(function)

    return decorate
