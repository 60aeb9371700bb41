"""Finds the executable of a Unity build, and starts and terminates its process."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from greenroom.core.errors import GreenroomError
from greenroom.utils.machine import NEW_PROCESS_GROUP_OPTIONS

SUFFIXES = (".x86_64", ".x86", ".exe", ".app")
LOG_TAIL_LINES = 12
LOG_TAIL_BYTES = 4096
NO_PROXY_VARIABLES = ("no_grpc_proxy", "no_proxy", "NO_PROXY")


def find_program(build_path: str | Path, platform: str = sys.platform) -> Path | None:
    """Return the executable of `build_path`, which may have no suffix or that of another platform."""
    path = Path(build_path).expanduser().absolute()
    base_path = path.with_suffix("") if path.suffix in SUFFIXES else path
    if platform == "darwin":
        bundle_directory = Path(f"{base_path}.app", "Contents", "MacOS")
        candidates = [bundle_directory / base_path.name, *sorted(bundle_directory.glob("*")), base_path]
    elif platform == "win32":
        executables = [
            file for file in sorted(base_path.glob("*.exe")) if not file.name.startswith("UnityCrashHandler")
        ]
        candidates = [Path(f"{base_path}.exe"), *executables, base_path]
    else:
        executables = sorted(base_path.glob("*.x86_64"))
        candidates = [Path(f"{base_path}.x86_64"), Path(f"{base_path}.x86"), base_path, *executables]
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def is_executable(path: Path) -> bool:
    return path.suffix.lower() in (".exe", ".bat", ".cmd") if sys.platform == "win32" else os.access(path, os.X_OK)


def require_program(build_path: str | Path) -> Path:
    if (program := find_program(build_path)) is None:
        raise GreenroomError(
            f"There is no Unity build for this system at {build_path}. Check the path and the build's platform."
        )
    if not os.access(program, os.X_OK):
        raise GreenroomError(f"The build {program} is not executable. Allow it with: chmod +x '{program}'")
    return program


def _create_proxy_exclusions() -> dict[str, str]:
    """Return variables that add loopback to the user's exclusions. Which one gRPC reads depends on its version."""
    host_lists = ["localhost,127.0.0.1,::1", *(os.environ.get(name, "") for name in NO_PROXY_VARIABLES)]
    hosts = ",".join(dict.fromkeys(host for hosts in host_lists for host in hosts.split(",") if host))
    # Windows names are case-insensitive, and `os.environ` holds them in upper case.
    return {name.upper() if sys.platform == "win32" else name: hosts for name in NO_PROXY_VARIABLES}


class BuildProcess:
    """A running build, in its own process group."""

    def __init__(self, program: Path, port: int, has_graphics: bool, log_path: Path, arguments: Sequence[str]) -> None:
        options = [*([] if has_graphics else ["-nographics", "-batchmode"]), "--mlagents-port", str(port)]
        log_flag_index = next((index for index, flag in enumerate(arguments) if flag.lower() == "-logfile"), None)
        if log_flag_index is None:
            options += ["-logFile", str(log_path.absolute())]
            self._log_path = log_path
        else:
            self._log_path = Path(*arguments[log_flag_index + 1 : log_flag_index + 2])
        log_path.parent.mkdir(parents=True, exist_ok=True)
        self._output_path = log_path.with_suffix(".out")
        try:
            with self._output_path.open("wb") as output:
                self._process = subprocess.Popen(
                    [program, *options, *arguments],
                    env=os.environ | _create_proxy_exclusions(),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    **NEW_PROCESS_GROUP_OPTIONS,
                )
        except OSError as error:
            raise GreenroomError(
                f"The build {program} cannot be run here ({error.strerror}). Check its platform."
            ) from None

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def terminate(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for the process to exit, and then kill it."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_seconds)
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)  # The whole group, because a build may be a script.
        self._process.wait()

    def read_log_tail(self) -> str:
        """Return the last lines of Unity's log and, since a player can exit before opening that, of its output."""
        tails = []
        for path in (self._log_path, self._output_path):
            if path.is_file() and (size := path.stat().st_size):
                with path.open("rb") as file:
                    file.seek(max(size - LOG_TAIL_BYTES, 0))
                    lines = file.read().decode(errors="replace").splitlines()[-LOG_TAIL_LINES:]
                tails.append(f"\nThe end of {path}:" + "".join(f"\n  {line:.200}" for line in lines))
        return "".join(tails)
