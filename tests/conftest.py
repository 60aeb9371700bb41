import gc
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Tests compile afresh unless a cache is named, and leave the user's own cache alone.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# Compilation is most of the suite's time, and the tests' networks are too small to gain from more optimization.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
os.environ.pop("DISPLAY", None)
os.environ.pop("WAYLAND_DISPLAY", None)

gc.set_threshold(100_000)  # As the command does: tracing makes a great many objects.

# A child inherits ignored signals, as under nohup or in a background job, but not handlers.
for _name in ("SIGHUP", "SIGQUIT"):
    if hasattr(signal, _name) and signal.getsignal(getattr(signal, _name)) == signal.SIG_IGN:
        signal.signal(getattr(signal, _name), lambda number, frame: None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)  # An earlier video may have set it.


@pytest.fixture
def samples():
    directory = Path(__file__).parents[2] / "shared" / "unity" / "samples"
    if not directory.is_dir():
        pytest.skip("other people's files are not kept in the project")
    return directory


@pytest.fixture(scope="session", autouse=True)
def _configure_jax():
    """Tests that build collectors and algorithms directly run under the same JAX settings as training."""
    from greenroom.utils.xla import configure_jax

    with configure_jax():
        yield


@pytest.fixture
def start_cli():
    """Starts the command in a process of its own, which is killed if the test leaves it running."""
    processes = []

    def start_process(*argv, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([sys.executable, "-m", "greenroom", *map(str, argv)], **pipes | options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()
