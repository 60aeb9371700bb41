"""JAX configuration, and the XLA tuning that makes small networks fast on a CPU.

`XLA_TUNINGS` lists all of it, under the names that `GREENROOM_DISABLE_TUNING` accepts (see `utils.process_tuning`).
Importing this module changes no JAX setting.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol, cast

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from greenroom.core.errors import GreenroomError
from greenroom.core.types import Array
from greenroom.utils.process_tuning import (
    DISABLE_TUNING_VARIABLE,
    PROCESS_TUNINGS,
    get_disabled_tuning_names,
    is_tuning_enabled,
)

XLA_TUNINGS = {
    "no_gpu_preallocation": "By default JAX reserves 75% of a GPU's memory, which the environment needs too.",
    "synchronous_dispatch": "Kernels last microseconds, so dispatching each to a thread costs more than it hides.",
    "compilation_cache": "Compiled programs are stored on disk, so that later runs start sooner.",
    "wide_vectors": "512-bit SIMD instructions are used where the CPU has them.",
    "sequential_schedule": "The default schedule makes many kernels ready at once, which XLA moves to extra threads.",
    "no_library_kernels": "Tiny matrix products skip threaded Eigen and YNNPACK, which are built for large ones.",
    "single_kernel_loop": "A loop of tiny operations is compiled to one kernel. Requires no_library_kernels.",
    "single_kernel_copy": "A loop's initial state is copied in one kernel, so the loop stays on the calling thread.",
}

MAX_CACHE_BYTES = 256 * 2**20
MAX_SINGLE_KERNEL_JAX_VERSION = (0, 12)
"""The newest JAX tested with single kernels. XLA aborts the process if it cannot emit one that was requested."""

type CompilerOptions = tuple[tuple[str, bool | int | str], ...]

_COMPILER_OPTIONS: dict[str, CompilerOptions] = {
    "wide_vectors": (("xla_cpu_prefer_vector_width", 512),),
    "sequential_schedule": (("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"),),
    "no_library_kernels": (("xla_cpu_multi_thread_eigen", False), ("xla_cpu_experimental_ynn_fusion_type", "")),
}

# The primitives that XLA can emit in a single kernel. A sort, a scatter or a library call would abort the process.
_SINGLE_KERNEL_PRIMITIVES = frozenset(
    """abs acos add and argmax argmin asin atan atan2 bitcast_convert_type broadcast_in_dim ceil clamp concatenate
    convert_element_type copy cos custom_jvp_call custom_vjp_call div dynamic_slice eq erf_inv exp expm1
    floor gather ge gt integer_pow iota is_finite jit le log log1p logistic lt max min mul ne neg nextafter not or pad
    philox2x32 pow random_bits random_fold_in random_split random_unwrap random_wrap reduce_and reduce_max reduce_min
    reduce_or reduce_sum rem reshape rev round rsqrt scan select_n shift_left shift_right_logical sign sin slice split
    sqrt square squeeze stack stop_gradient sub tan tanh transpose unstack xor""".split()  # noqa: SIM905
)

_configuration_lock = threading.Lock()
_configuration_depth = 0
_configuration_cleanup = ExitStack()


class JittedFunction[**Parameters, Result](Protocol):
    """The result of `jax.jit`, with the signature of the function that it wraps."""

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def lower(self, *args: object, **kwargs: object) -> jax.stages.Lowered: ...


@contextmanager
def configure_jax() -> Iterator[None]:
    """Apply Greenroom's JAX settings to the whole process, and restore the previous ones when the last block exits.

    Blocks may nest, and may overlap across threads. JAX reads the dispatch mode and GPU preallocation only when it
    creates its backends, so those two apply only if the process's first JAX computation is inside a block.
    """
    global _configuration_depth, _configuration_cleanup
    with _configuration_lock:
        if not _configuration_depth:
            _configuration_cleanup = _apply_jax_settings()
        _configuration_depth += 1
    try:
        yield
    finally:
        with _configuration_lock:
            _configuration_depth -= 1
            if not _configuration_depth:
                _configuration_cleanup.close()


def _apply_jax_settings() -> ExitStack:
    """Return the callbacks that restore the previous settings."""
    _check_disabled_tuning_names()
    with ExitStack() as cleanup:
        if is_tuning_enabled("no_gpu_preallocation") and "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ:
            os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
            cleanup.callback(os.environ.pop, "XLA_PYTHON_CLIENT_PREALLOCATE", None)
        if is_tuning_enabled("synchronous_dispatch"):
            cleanup.enter_context(override_jax_config("jax_cpu_enable_async_dispatch", False))
        if is_tuning_enabled("compilation_cache") and not jax.config.values["jax_compilation_cache_dir"]:
            _enable_compilation_cache(cleanup)
        return cleanup.pop_all()


def _check_disabled_tuning_names() -> None:
    valid_names = [*XLA_TUNINGS, *PROCESS_TUNINGS]
    if unknown_names := get_disabled_tuning_names().difference(valid_names):
        raise GreenroomError(
            f"Invalid {DISABLE_TUNING_VARIABLE}: unknown name {min(unknown_names)!r}. "
            f"Expected 1, or a comma-separated list of: {', '.join(valid_names)}."
        )


def _enable_compilation_cache(cleanup: ExitStack) -> None:
    cache_directory = platformdirs.user_cache_path("greenroom") / "compiled"
    try:
        cache_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    except OSError:
        return  # A read-only home directory only costs compilation time.
    if not os.access(cache_directory, os.W_OK):
        return
    # JAX initializes its cache once, possibly in an earlier compilation, and ignores the settings until it is reset.
    cleanup.callback(compilation_cache.reset_cache)
    cleanup.enter_context(override_jax_config("jax_compilation_cache_max_size", MAX_CACHE_BYTES))
    cleanup.enter_context(override_jax_config("jax_persistent_cache_min_compile_time_secs", 0))
    cleanup.enter_context(override_jax_config("jax_compilation_cache_dir", str(cache_directory)))
    compilation_cache.reset_cache()


@contextmanager
def override_jax_config(name: str, value: object) -> Iterator[None]:
    """Set a JAX option in every thread until the block exits. JAX's context managers affect only the calling thread."""
    previous_value = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, previous_value)


def is_on_cpu() -> bool:
    return getattr(jax.config.values["jax_default_device"], "platform", jax.default_backend()) == "cpu"


def jit_with_tuning[**Parameters, Result](
    function: Callable[Parameters, Result], is_tiny: bool = False
) -> JittedFunction[Parameters, Result]:
    """Return `jax.jit(function)` with tuned compiler options. `is_tiny` is for a loop of tiny matrix products."""
    options = _get_compiler_options(is_tiny)
    jitted = jax.jit(function, compiler_options=dict(options) if options and _are_options_supported(options) else None)
    return cast("JittedFunction[Parameters, Result]", jitted)


def call_as_one_kernel[*Arguments, Result](function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Call `function` as one XLA kernel instead of one for each operation, if XLA can emit it.

    The enclosing function needs `jit_with_tuning` with `is_tiny`, or products and sums become library calls.
    """
    if not (is_tuning_enabled("single_kernel_loop") and is_tuning_enabled("no_library_kernels")):
        return function(*arguments)
    return _call_with_kernel_metadata(function, *arguments)


def copy_in_one_kernel[Carry](carry: Carry, learning_rate: Array | float) -> Carry:
    """Copy a loop's initial carry. With one copy for each array, XLA would move the loop to one of its threads."""
    if not is_tuning_enabled("single_kernel_copy"):
        return carry

    def copy_carry(carry: Carry, learning_rate: Array | float) -> Carry:
        # XLA would eliminate a plain copy. A learning rate is never negative, but XLA cannot know that.
        copied: Carry = jax.tree.map(lambda array: array + (learning_rate < 0), carry)
        return copied

    return _call_with_kernel_metadata(copy_carry, carry, learning_rate)


def _call_with_kernel_metadata[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    jitted = jax.jit(function)
    fits_one_kernel = _fits_one_kernel(jitted.trace(*arguments).jaxpr.jaxpr)
    (first_leaf, *other_leaves), tree_structure = jax.tree.flatten(jitted(*arguments))
    if (
        fits_one_kernel
        and is_on_cpu()
        and jax.__version_info__[:2] <= MAX_SINGLE_KERNEL_JAX_VERSION
        and _are_options_supported(_get_compiler_options(is_tiny=True))
    ):
        first_leaf = set_xla_metadata(first_leaf, xla_cpu_small_call="true", inlineable="false")
    result: Result = jax.tree.unflatten(tree_structure, [first_leaf, *other_leaves])
    return result


def _fits_one_kernel(jaxpr: Jaxpr) -> bool:
    return all(
        _is_single_kernel_operation(equation) and all(map(_fits_one_kernel, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _is_single_kernel_operation(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "dot_general":
        return equation.primitive.name in _SINGLE_KERNEL_PRIMITIVES
    if equation.params["dimension_numbers"] != (((1,), (0,)), ((), ())):
        return False
    operand, output = equation.invars[0].aval, equation.outvars[0].aval
    assert isinstance(operand, jax.core.ShapedArray) and isinstance(output, jax.core.ShapedArray)
    # For larger matrix products XLA emits a naive loop, which is thirty times slower.
    return bool(len(output.shape) == 2 and max(operand.shape[1], *output.shape) <= 128 and min(output.shape) <= 32)


def _get_compiler_options(is_tiny: bool) -> CompilerOptions:
    return tuple(
        option
        for name, options in _COMPILER_OPTIONS.items()
        if is_tuning_enabled(name) and (is_tiny or name != "no_library_kernels")
        for option in options
    )


@functools.cache
def _are_options_supported(options: CompilerOptions) -> bool:
    """XLA adds and removes options between releases."""
    try:
        jax.jit(lambda: 0).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return False
    return True
