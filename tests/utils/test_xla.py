import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from greenroom import GreenroomError
from greenroom.utils import process_tuning, xla
from greenroom.utils.process_tuning import DISABLE_TUNING_VARIABLE

ALL_COMPILER_OPTIONS = {
    "xla_cpu_prefer_vector_width",
    "xla_cpu_scheduler_type",
    "xla_cpu_multi_thread_eigen",
    "xla_cpu_experimental_ynn_fusion_type",
}


@pytest.fixture(autouse=True)
def _enable_tuning(monkeypatch):
    monkeypatch.delenv(DISABLE_TUNING_VARIABLE, raising=False)


def run_python(source):
    """Run `source` in a process with JAX's default settings, and with Greenroom's cache in ./cache."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    redirect_cache = "import pathlib, platformdirs\nplatformdirs.user_cache_path = lambda _: pathlib.Path('cache')\n"
    result = subprocess.run(
        [sys.executable, "-c", redirect_cache + source], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_importing_every_module_changes_no_jax_setting_and_starts_no_thread():
    run_python("""
import importlib, os, pkgutil, threading
import jax
from jax._src import xla_bridge

def get_variables():
    return {name: value for name, value in os.environ.items() if name.startswith(("JAX_", "XLA_"))}

settings, variables = dict(jax.config.values), get_variables()
import greenroom
for module in pkgutil.walk_packages(greenroom.__path__, "greenroom."):
    if module.name != "greenroom.__main__":
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:  # An optional dependency.
            assert not error.name.startswith("greenroom"), error
        assert {name: jax.config.values[name] for name in settings} == settings, module.name
        assert get_variables() == variables, module.name
        assert threading.active_count() == 1, module.name
        # A backend that was created at import would ignore configure_jax.
        assert not xla_bridge.backends_are_initialized(), module.name
""")


def test_configure_jax_makes_dispatch_synchronous_and_restores_the_settings():
    run_python("""
import os, jax, numpy as np
from greenroom.utils.xla import configure_jax

settings = dict(jax.config.values)
with configure_jax():
    with configure_jax():
        pass
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    multiply = jax.jit(lambda matrix: jax.lax.fori_loop(0, 20, lambda _, value: value @ matrix, matrix))
    assert multiply(np.eye(500, dtype=np.float32)).is_ready()
assert dict(jax.config.values) == settings and "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
""")


def test_compilation_cache_is_used_only_inside_configure_jax_even_after_an_earlier_compilation():
    run_python("""
import jax
from greenroom.utils.xla import configure_jax

def compile_function(name):
    function = lambda value: value + 1
    function.__name__ = name
    jax.jit(function)(1)

compile_function("before")
with configure_jax():
    compile_function("first")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
compile_function("between")
with configure_jax():
    compile_function("second")
""")
    assert {path.name.partition("-")[0] for path in Path("cache/compiled").glob("jit_*")} == {"jit_first", "jit_second"}


def test_switch_disables_every_jax_setting(monkeypatch):
    monkeypatch.setenv(DISABLE_TUNING_VARIABLE, "1")
    run_python("""
import os, jax
from greenroom.utils.xla import configure_jax

settings, variables = dict(jax.config.values), dict(os.environ)
with configure_jax():
    assert (dict(jax.config.values), dict(os.environ)) == (settings, variables)
""")
    assert not Path("cache").exists()


def test_unknown_tuning_name_is_an_error(monkeypatch):
    monkeypatch.setenv(DISABLE_TUNING_VARIABLE, "reduce_garbage_collection,wide_vector")
    with pytest.raises(GreenroomError, match="unknown name 'wide_vector'.*wide_vectors"):
        xla._apply_jax_settings()


@pytest.mark.parametrize(("switch", "expected"), [("", ["a", "b"]), ("0", ["a", "b"]), ("a, c", ["b"]), ("1", [])])
def test_switch_selects_process_tunings(switch, expected, monkeypatch):
    applied = []
    monkeypatch.setenv(DISABLE_TUNING_VARIABLE, switch)
    monkeypatch.setattr(
        process_tuning, "PROCESS_TUNINGS", {name: functools.partial(applied.append, name) for name in "ab"}
    )
    process_tuning.tune_process()
    assert applied == expected


def test_installed_jax_supports_every_compiler_option():
    options = xla._get_compiler_options(is_tiny=True)
    assert set(dict(options)) == ALL_COMPILER_OPTIONS
    assert xla._are_options_supported(options)


def test_unsupported_compiler_option_is_omitted(monkeypatch):
    monkeypatch.setitem(xla._COMPILER_OPTIONS, "wide_vectors", (("xla_no_such_option", True),))
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_no_such_option"):
        jax.jit(lambda number: 2 * number, compiler_options={"xla_no_such_option": True})(3)
    assert xla.jit_with_tuning(lambda number: 2 * number, is_tiny=True)(3) == 6


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        ("", ALL_COMPILER_OPTIONS),
        ("wide_vectors,no_library_kernels", {"xla_cpu_scheduler_type"}),
        ("1", set()),
    ],
)
def test_tuned_jit_passes_the_enabled_compiler_options(switch, expected, monkeypatch):
    monkeypatch.setenv(DISABLE_TUNING_VARIABLE, switch)
    monkeypatch.setattr(xla, "_are_options_supported", lambda options: True)
    monkeypatch.setattr(jax, "jit", lambda function, compiler_options: set(compiler_options or ()))
    assert xla.jit_with_tuning(abs, is_tiny=True) == expected


def create_loop(step):
    return lambda initial: jax.lax.scan(lambda carry, _: (step(carry), carry.sum()), initial, length=5)


def apply_dense_layer(inputs):
    return jnp.tanh(inputs @ np.full((8, 8), 0.1, np.float32))


@pytest.mark.parametrize(
    ("step", "switch", "is_one_kernel"),
    [
        (apply_dense_layer, "", True),
        (apply_dense_layer, "single_kernel_loop", False),
        (apply_dense_layer, "no_library_kernels", False),
        (apply_dense_layer, "1", False),
        (lambda x: jnp.sort(-x), "", False),
        (lambda x: x.at[x.argmax(axis=1) % 4].add(1), "", False),
        (lambda x: jnp.linalg.solve(x @ x.T + jnp.eye(4), x), "", False),
    ],
)
def test_loop_is_one_kernel_only_where_supported_and_gives_the_same_result(step, switch, is_one_kernel, monkeypatch):
    monkeypatch.setenv(DISABLE_TUNING_VARIABLE, switch)
    initial = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
    tuned = xla.jit_with_tuning(functools.partial(xla.call_as_one_kernel, create_loop(step)), is_tiny=True)
    assert ("xla_cpu_small_call" in tuned.lower(initial).as_text()) == is_one_kernel
    for actual, expected in zip(tuned(initial), create_loop(step)(initial), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("switch", "is_one_kernel"), [("", True), ("single_kernel_copy", False)])
def test_copy_in_one_kernel_preserves_values(switch, is_one_kernel, monkeypatch):
    monkeypatch.setenv(DISABLE_TUNING_VARIABLE, switch)
    carry = (np.arange(3, dtype=np.float32), np.int32(7))
    copy_carry = xla.jit_with_tuning(lambda *arguments: xla.copy_in_one_kernel(*arguments))
    assert ("xla_cpu_small_call" in copy_carry.lower(carry, 0.1).as_text()) == is_one_kernel
    assert [array.tolist() for array in copy_carry(carry, 0.1)] == [[0, 1, 2], 7]
