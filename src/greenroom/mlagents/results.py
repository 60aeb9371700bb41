"""The results directory of ML-Agents. Each behavior's directory inside it is an ordinary run directory."""

import json
import re
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path, PureWindowsPath

from greenroom.core.errors import GreenroomError
from greenroom.core.types import JsonObject
from greenroom.mlagents.config import CheckpointSettings, Configuration
from greenroom.training.migrations import RUN_FORMAT
from greenroom.training.run_directory import RunDirectory
from greenroom.utils.yaml_io import dump_yaml

LOG_DIRECTORY_NAME = "run_logs"
INVALID_NAME_PATTERN = r"[/\\:\x00-\x1f]|^\.|^\s*$"
INVALID_WINDOWS_NAME_PATTERN = r'|[*?"<>|]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)'
STATUS_KEY = "greenroom"
"""The key in training_status.json for what ML-Agents does not store."""
NUMBERED_SUFFIXES = (".onnx", ".safetensors")


class ResultsDirectory:
    def __init__(self, results_dir: str, run_id: str) -> None:
        windows_path = PureWindowsPath(run_id)
        if windows_path.anchor or ".." in windows_path.parts or not Path(run_id).parts:
            raise GreenroomError(f"The run id '{run_id}' would lead outside {results_dir}. Use a plain name.")
        self.path = Path(results_dir, run_id)
        self.root = RunDirectory(self.path, kind="learn")
        self.logs, self.report = self.path / LOG_DIRECTORY_NAME, self.root.report
        self._configuration, self._timers = self.path / "configuration.yaml", self.logs / "timers.json"
        self._status_file = self.logs / "training_status.json"
        self.status: JsonObject = {}
        self._player_logs: list[Path] = []

    @property
    def has_run(self) -> bool:
        return self.root.inventory.kind == "learn"

    def list_behavior_runs(self) -> list[RunDirectory]:
        return self.root.list_nested_runs() if self.has_run else []

    def get_behavior_run(self, name: str) -> RunDirectory:
        is_reserved = name in (LOG_DIRECTORY_NAME, self.report.name, self._configuration.name)
        pattern = INVALID_NAME_PATTERN + INVALID_WINDOWS_NAME_PATTERN * (sys.platform == "win32")
        if is_reserved or re.search(pattern, name, re.IGNORECASE):
            raise GreenroomError(f"The Behavior Name {name!r:.80} cannot be a directory name. Change it in Unity.")
        return RunDirectory(self.path / name, is_learn_behavior=True)

    def check_not_mlagents_run(self) -> None:
        if self.root.inventory.kind:
            return
        if path := next(chain(self.path.glob("*/*.pt"), self.path.glob("*.onnx")), None):
            raise GreenroomError(
                f"{self.path} is a run of mlagents-learn ({path.name}). Greenroom cannot read PyTorch checkpoints, "
                "and does not change that run. Choose another --run-id; `greenroom eval` can still score its .onnx."
            )

    def check_no_conflicts(self, has_media: bool) -> None:
        paths = [self._configuration, self._status_file, self._timers]
        self.root.inventory.check_writable([*paths, *([self.report] if has_media else [])])

    def read_status(self) -> None:
        try:
            self.status = json.loads(self._status_file.read_bytes()) if self._status_file.exists() else {}
            is_newer = self.status.get(STATUS_KEY, {}).get("format", RUN_FORMAT) > RUN_FORMAT
        except (ValueError, AttributeError, TypeError):
            raise GreenroomError(
                f"{self._status_file} is damaged. Remove it to resume from the first lessons."
            ) from None
        if is_newer:
            raise GreenroomError(f"{self.path} was written by a newer Greenroom. Upgrade Greenroom to open it.")

    def get_saved_lessons(self) -> JsonObject:
        return dict(self.status.get(STATUS_KEY, {}).get("lessons", {}))

    def add_player_logs(self, player_count: int) -> None:
        names = [f"Player-{index}.{suffix}" for index in range(player_count) for suffix in ("log", "out")]
        self._player_logs = [self.logs / name for name in names]
        self.root.inventory.add_files(*self._player_logs)

    def clear(self) -> None:
        """Remove the old run, but not the logs that the new run's players are already writing."""
        self.root.inventory.clear(lambda path: path in self._player_logs)

    def write_configuration(self, configuration: Configuration) -> None:
        text = dump_yaml(configuration.model_dump(mode="json"), compact=False)
        self.root.write_file(self._configuration, text.encode())

    def write_status(self, lessons: Mapping[str, Mapping[str, object]]) -> None:
        for name, state in lessons.items():
            self.status.setdefault(name, {})["lesson_num"] = state["lesson"]
        self.status["metadata"] = {"stats_format_version": "0.3.0"}
        self.status[STATUS_KEY] = {"format": RUN_FORMAT, "lessons": lessons}
        self.root.write_file(self._status_file, json.dumps(self.status, indent=2).encode())

    def write_timers(self, total_seconds: float, behavior_seconds: Mapping[str, float]) -> None:
        children = {name: {"total": value, "count": 1, "self": value} for name, value in behavior_seconds.items()}
        self_seconds = total_seconds - sum(behavior_seconds.values())
        root = {"name": "root", "total": total_seconds, "count": 1, "self": self_seconds, "children": children}
        self.root.write_file(self._timers, json.dumps(root, indent=2).encode())

    def save_numbered_checkpoint(
        self, run_directory: RunDirectory, step_count: int, mean_return: float | None, keep_count: int
    ) -> None:
        """Copy the behavior's latest model and checkpoint under their step, and keep the last `keep_count`."""
        from greenroom.training.checkpoint import copy_without_replay

        name = run_directory.path.name
        model_path, weights_path = (run_directory.path / f"{name}-{step_count}{suffix}" for suffix in NUMBERED_SUFFIXES)
        run_directory.write_file(model_path, run_directory.last.read_bytes())
        run_directory.inventory.add_files(weights_path)
        copy_without_replay(run_directory.list_checkpoints()[-1], weights_path)
        entry: JsonObject = {
            "steps": step_count,
            "file_path": str(model_path),
            "reward": mean_return,
            "creation_time": time.time(),
            "auxillary_file_paths": [str(weights_path)],  # ML-Agents' spelling.
        }
        status = self.status.setdefault(name, {})
        entries = [*(old for old in status.get("checkpoints", []) if old["steps"] != step_count), entry]
        while 0 < keep_count < len(entries):
            stem = f"{name}-{int(entries.pop(0)['steps'])}"
            run_directory.inventory.remove(run_directory.path / (stem + suffix) for suffix in NUMBERED_SUFFIXES)
        status |= {"checkpoints": entries, "final_checkpoint": entry | {"file_path": str(run_directory.last)}}


def reads_saved_run(settings: CheckpointSettings) -> bool:
    return settings.resume or (settings.inference and not settings.initialize_from)


def open_results_directory(settings: CheckpointSettings, has_media: bool, resources: ExitStack) -> ResultsDirectory:
    """Check that `settings` can be carried out, and lock the directory unless it is only read."""
    results = ResultsDirectory(settings.results_dir, settings.run_id)
    results.check_not_mlagents_run()
    if settings.initialize_from:
        source = ResultsDirectory(settings.results_dir, settings.initialize_from)
        source.check_not_mlagents_run()
        if not source.list_behavior_runs():
            raise GreenroomError(f"There is no run to initialize from in {source.path}. Check --initialize-from.")
    if reads_saved_run(settings) and not results.has_run:
        raise GreenroomError(f"There is no run in {results.path} to resume or to play. Check --run-id.")
    if not settings.inference:
        resources.enter_context(results.root.lock())
        results.root.check_can_start(settings.resume, settings.force)
        results.check_no_conflicts(has_media)
    if reads_saved_run(settings):
        results.read_status()
    return results
