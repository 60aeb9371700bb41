"""Reads, writes and clears a run directory. Every write goes through its inventory."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from greenroom.core.errors import GreenroomError
from greenroom.core.types import JsonObject
from greenroom.training.inferred_inventory import CHECKPOINT_NAME_PATTERN, SEED_DIRECTORY_PATTERN, RunKind
from greenroom.training.inventory import INVENTORY_NAME, Inventory
from greenroom.training.migrations import RUN_FORMAT
from greenroom.training.run_layout import RunLayout
from greenroom.utils.atomic_files import TEMPORARY_PREFIX, lock_directory

EVENTS_PATTERN = "events.out.tfevents.*"
WORKER_DIRECTORY_PREFIX = f"{TEMPORARY_PREFIX}greenroom-"


class RunDirectory(RunLayout):
    def __init__(
        self, path: str | Path, is_learn_behavior: bool = False, is_member: bool = False, kind: RunKind = "train"
    ) -> None:
        """`is_member` marks one behavior of a `train` run, which is replaced along with that run.

        `kind` is the command that is going to write here.
        """
        super().__init__(Path(path), is_learn_behavior)
        self._is_member = is_member
        self.inventory = Inventory(self.path, kind)

    def list_behavior_runs(self) -> "list[RunDirectory]":
        """Return the nested run of each behavior, or this run if it has none."""
        if self.inventory.kind == "learn":
            return self.list_nested_runs() or [self]
        nested_runs = [] if self.policy.exists() else self.list_nested_runs(is_learn_behavior=False)
        return [run for run in nested_runs if run.read_manifest().get("is_member")] or [self]

    def list_nested_runs(self, is_learn_behavior: bool = True) -> "list[RunDirectory]":
        nested_runs = [RunDirectory(path, is_learn_behavior) for path in self.inventory.list_nested_runs()]
        return [run for run in nested_runs if run.manifest.is_file()]

    def get_single_behavior_run(self) -> "RunDirectory":
        first_run, *other_runs = self.list_behavior_runs()
        if other_runs:
            raise GreenroomError(f"{self.path} holds several behaviors. Name one, as in {first_run.path}.")
        return first_run

    def get_seed_run(self, seed: int) -> "RunDirectory":
        return RunDirectory(self.path / f"seed-{seed}")

    def list_seed_runs(self) -> "list[RunDirectory]":
        seed_runs = [
            run
            for run in self.list_nested_runs(is_learn_behavior=False)
            if run.path.parent == self.path and re.fullmatch(SEED_DIRECTORY_PATTERN, run.path.name)
        ]
        return sorted(seed_runs, key=lambda run: int(run.path.name.removeprefix("seed-")))

    def list_checkpoints(self) -> list[Path]:
        """Return this run's checkpoints, oldest first."""
        return [path for path in _select_checkpoints(self.inventory.list_files()) if path.is_file()]

    def read_manifest(self) -> JsonObject:
        if not self.manifest.is_file():
            raise GreenroomError(f"There is no run in {self.path}. Name a directory that `greenroom train` wrote.")
        try:
            manifest: JsonObject = json.loads(self.manifest.read_bytes())
            is_newer_format, _ = manifest["format"] > RUN_FORMAT, manifest["target"]
        except (ValueError, KeyError, TypeError):
            raise GreenroomError(f"{self.manifest} is damaged. The run's .onnx files can still be used.") from None
        if is_newer_format:
            raise GreenroomError(f"{self.path} was written by a newer Greenroom. Upgrade Greenroom to open it.")
        return manifest | {"result": _set_output_paths(manifest.get("result"), self.path)}

    def write_manifest(self, target_name: str, result: Mapping[str, object] | None = None) -> None:
        """Write run.json without the result's `out` paths, so that the run can move. `read_manifest` restores them."""
        manifest: JsonObject = {"format": RUN_FORMAT, "target": target_name, "result": _set_output_paths(result, None)}
        if self._is_member:
            manifest["is_member"] = True
        self.write_file(self.manifest, json.dumps(manifest, indent=2).encode())

    def write_settings(self, target_name: str, text: str) -> None:
        """Write settings.yaml and the manifest.

        To survive a kill, a new directory is marked as a run first, and an older format is marked as upgraded last.
        """
        if not self.manifest.exists():
            self.write_manifest(target_name)
        self.write_file(self.settings, text.encode())
        self.write_manifest(target_name)

    def write_file(self, path: Path, content: bytes) -> None:
        self._get_inventory(path).write_file(path, content)

    def read_files(self) -> dict[str, bytes]:
        """Return the content of each of this run's files, by relative path."""
        paths = filter(Path.is_file, self.inventory.list_files())
        return {path.relative_to(self.path).as_posix(): path.read_bytes() for path in paths}

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Write what `read_files` returned, in an order that can be resumed after a kill at any point."""
        self.write_manifest(json.loads(files["run.json"])["target"])
        for name in sorted(files, key=lambda name: (name == "run.json", name.endswith(".onnx"), "/" in name)):
            self.write_file(self.path / name, files[name])

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory. If no run has written to it, remove the lock file and a directory it created."""
        is_new, lock_file = not self.path.exists(), self.path / ".lock"
        if not is_new and not self.path.is_dir():
            raise GreenroomError(f"{self.path} is a file. Name a directory with --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        had_lock_file = lock_file.exists()
        with lock_directory(self.path):
            try:
                yield
            finally:
                if not had_lock_file and not (self.inventory.kind and (self.path / INVENTORY_NAME).exists()):
                    with suppress(OSError):
                        lock_file.unlink()
                        if is_new:
                            self.path.rmdir()

    def check_can_start(self, resume: bool, force: bool) -> None:
        self.inventory.check_can_start(resume, force)

    def check_no_conflicts(self, has_media: bool = False) -> None:
        """Raise if training here would overwrite a file that this run did not write."""
        checkpoints = _select_checkpoints(self.checkpoints.glob("*"))
        paths = [self.manifest, self.settings, self.policy, self.metrics, self.checkpoints / "step", *checkpoints]
        self.inventory.check_writable([*paths, *(self.media if has_media else ())])
        self._get_inventory(self.last).check_writable([self.last])

    def check_nested_run(self, nested_run: "RunDirectory", has_media: bool = False) -> None:
        self.inventory.check_nested_run(nested_run.path)
        nested_run.check_no_conflicts(has_media)

    def clear(self) -> None:
        self.inventory.clear()

    def clear_search(self) -> None:
        self.inventory.clear(should_keep=lambda path: not self._is_search_file(path))

    def clear_training(self) -> None:
        self.inventory.clear(should_keep=lambda path: self._is_search_file(path) or path == self.manifest)

    def clear_media(self) -> None:
        """Remove the plots, videos and report, which would describe a policy that is about to be replaced."""
        self.inventory.remove(self.media)

    def remove_worker_directories(self) -> None:
        """Remove the temporary directories that killed search workers left."""
        for directory in self.attempts.glob(f"{WORKER_DIRECTORY_PREFIX}*"):
            shutil.rmtree(directory, ignore_errors=True)

    def _get_inventory(self, path: Path) -> Inventory:
        """The latest model of a `learn` behavior is in the parent directory."""
        return self.inventory if path.is_relative_to(self.path) else Inventory(path.parent, "learn")

    def _is_search_file(self, path: Path) -> bool:
        return path.parent == self.attempts or path in self.search_files


def _set_output_paths(result: object, path: Path | None) -> object:
    """Return `result` with the `out` of each run in it relocated under `path`, or removed if `path` is None."""
    if not isinstance(result, Mapping):
        return result
    values: JsonObject = {key: value for key, value in result.items() if key != "out"}
    if path:
        values["out"] = str(path)
    if seeds := values.get("seeds"):
        values["seeds"] = [_set_output_paths(seed, path and path / f"seed-{seed['seed']}") for seed in seeds]
    if behaviors := values.get("behaviors"):
        values["behaviors"] = {name: _set_output_paths(run, path and path / name) for name, run in behaviors.items()}
    return values


def _select_checkpoints(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if re.fullmatch(CHECKPOINT_NAME_PATTERN, path.name)]
