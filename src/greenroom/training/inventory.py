"""The list of files that a run has written. A run overwrites and removes only the files in its list."""

import json
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from greenroom.core.errors import GreenroomError
from greenroom.training.inferred_inventory import CHECKPOINT_NAME_PATTERN, RUN_KINDS, RunKind, infer_inventory
from greenroom.utils.atomic_files import TEMPORARY_PREFIX, lock_directory, remove_unless_in_use, write_atomically

INVENTORY_NAME = ".greenroom-files.json"
_MARKER_FILES = ("run.json", "configuration.yaml")

_write_lock = threading.Lock()


class _Contents(NamedTuple):
    kind: RunKind | None
    entries: frozenset[str]
    """Relative POSIX paths. One that ends in a slash is a nested run, which has a separate inventory."""


class Inventory:
    """Every method reads the file again, so any number of instances can describe one directory."""

    def __init__(self, directory: Path, new_kind: RunKind = "train") -> None:
        """`new_kind` is recorded with the first file if `directory` holds no run yet."""
        self.directory, self._new_kind = directory, new_kind
        self._path = directory / INVENTORY_NAME

    @property
    def kind(self) -> RunKind | None:
        """The command that created the run, or None if the directory holds no run."""
        return self._read_contents().kind

    def list_files(self) -> list[Path]:
        return [self.directory / entry for entry in sorted(self._read_contents().entries) if not entry.endswith("/")]

    def list_nested_runs(self) -> list[Path]:
        return [self.directory / entry for entry in sorted(self._read_contents().entries) if entry.endswith("/")]

    def find_parent_run(self) -> "Inventory | None":
        """Return the run that has this directory as one of its seeds, behaviors or attempts."""
        directory = self.directory.resolve()
        for parent in map(Inventory, directory.parents[:2]):
            with suppress(PermissionError):
                if parent.kind != "reproduce" and directory in parent.list_nested_runs():
                    return parent
        return None

    def check_can_start(self, resume: bool, force: bool) -> None:
        """Raise unless the command `new_kind` may write here. Only a run of the same kind is ever replaced."""
        kind, flag = self.kind, "--run-id" if self._new_kind == "learn" else "--out"
        if (parent := self.find_parent_run()) and not (resume and parent.kind == self._new_kind == "train"):
            raise GreenroomError(f"{self.directory} is part of the run in {parent.directory}. Choose another {flag}.")
        resumes_best_trial = resume and (kind, self._new_kind) == ("auto", "train")
        if kind not in (None, self._new_kind) and not resumes_best_trial:
            raise GreenroomError(
                f"{self.directory} holds a run of `greenroom {kind}`, which `greenroom {self._new_kind}` does not "
                f"replace. Choose another {flag}."
            )
        if kind and not (resume or force):
            raise GreenroomError(
                f"{self.directory} already holds a run. Continue it with --resume, replace it with --force, "
                f"or choose another {flag}."
            )

    def check_writable(self, paths: Iterable[Path]) -> None:
        """Raise if writing one of `paths` would overwrite a file that this run did not write."""
        entries = self._read_contents().entries
        for path in paths:
            if self._get_entry(path) not in entries and path.exists(follow_symlinks=False):
                raise GreenroomError(
                    f"The run would overwrite {path}, which it did not write. "
                    "Move that file, or choose another run directory."
                )
            if path.parent.is_file():
                raise GreenroomError(
                    f"The run needs the directory {path.parent}, which is a file. "
                    "Move that file, or choose another run directory."
                )

    def check_nested_run(self, directory: Path) -> None:
        if directory not in self.list_nested_runs() and (Inventory(directory).kind or directory.is_file()):
            raise GreenroomError(
                f"The run would overwrite {directory}, which is not part of it. "
                "Move that, or choose another run directory."
            )

    def add_files(self, *paths: Path) -> None:
        """Record `paths` before they are written, so that a killed process leaves no unlisted file."""
        self.check_writable(paths)
        self._update_entries(added=set(map(self._get_entry, paths)))

    def add_nested_run(self, directory: Path) -> None:
        self.check_nested_run(directory)
        directory.mkdir(parents=True, exist_ok=True)
        self._update_entries(added={f"{self._get_entry(directory)}/"})

    def write_file(self, path: Path, content: bytes) -> None:
        self.add_files(path)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content)

    def remove(self, paths: Iterable[Path]) -> None:
        """Remove those of `paths` that are in the inventory: files, or nested runs."""
        entries, removed = self._read_contents().entries, set()
        for path in paths:
            if not self._is_removable(path):
                removed |= {self._get_entry(path), f"{self._get_entry(path)}/"}
            elif (entry := self._get_entry(path)) in entries:
                remove_unless_in_use(path)
                remove_unless_in_use(path.with_name(TEMPORARY_PREFIX + path.name))
                if not path.exists():
                    removed.add(entry)
            elif f"{entry}/" in entries:
                _remove_nested_run(path)
                removed.add(f"{entry}/")
        self._update_entries(removed=removed)

    def clear(self, should_keep: Callable[[Path], bool] = lambda path: False) -> None:
        # run.json and configuration.yaml identify the run, so they are removed last.
        files = sorted(self.list_files(), key=lambda path: path.name in _MARKER_FILES)
        paths = [path for path in [*self.list_nested_runs(), *files] if not should_keep(path)]
        self.remove(paths)
        for directory in {path.parent for path in paths} - {self.directory}:
            _remove_if_empty(directory)

    def remove_temporary_files(self) -> None:
        """Remove what a killed process left of the files that it was writing."""
        for path in self.list_files():
            remove_unless_in_use(path.with_name(TEMPORARY_PREFIX + path.name))

    def _is_removable(self, path: Path) -> bool:
        """Nothing is removed through a symbolic link that leaves the run, except checkpoints kept on another disk."""
        directory = path if path.is_dir() else path.parent
        is_checkpoint = path.parent == self.directory / "checkpoints" and re.fullmatch(
            CHECKPOINT_NAME_PATTERN, path.name
        )
        return bool(is_checkpoint) or directory.resolve().is_relative_to(self.directory.resolve())

    def _get_entry(self, path: Path) -> str:
        return path.relative_to(self.directory).as_posix()

    def _read_contents(self) -> _Contents:
        try:
            stored = json.loads(self._path.read_bytes())
            kind, entries = stored["kind"], frozenset(filter(_is_inside_directory, stored["files"]))
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return _Contents(*infer_inventory(self.directory))
        markers = (entry for entry in entries if entry in _MARKER_FILES or entry.endswith("/"))
        if kind in RUN_KINDS and any((self.directory / marker).exists() for marker in markers):
            return _Contents(kind, entries)
        # The run was deleted, or its game never started and left only player logs.
        return _Contents(None, frozenset(entry for entry in entries if entry.startswith("run_logs/")))

    def _update_entries(self, added: Iterable[str] = (), removed: Iterable[str] = ()) -> None:
        with _write_lock:
            kind, entries = self._read_contents()
            updated = entries.union(added).difference(removed)
            if not updated and removed:
                self._path.unlink(missing_ok=True)
            elif updated != entries or (added and not self._path.exists()):
                content = json.dumps({"kind": kind or self._new_kind, "files": sorted(updated)}, indent=2)
                # A list that a power failure damages is inferred again, so it needs no fsync.
                write_atomically(self._path, content.encode(), is_durable=False)


def _is_inside_directory(entry: str) -> bool:
    """A downloaded run must not be able to list files outside itself."""
    path = PureWindowsPath(entry)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def _remove_nested_run(directory: Path) -> None:
    if directory.is_dir():
        with lock_directory(directory):
            Inventory(directory).clear()
        (directory / ".lock").unlink(missing_ok=True)
        _remove_if_empty(directory)


def _remove_if_empty(directory: Path) -> None:
    if directory.is_dir() and not directory.is_symlink() and not any(directory.iterdir()):
        directory.rmdir()
