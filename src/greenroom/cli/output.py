"""Prints a command's result or error, and sets its exit status."""

import json
import logging
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Self, TextIO

import typer

from greenroom.api.learning import LearnResult
from greenroom.api.reproduction import ReproductionResult
from greenroom.cli import formatting
from greenroom.core.errors import GreenroomError
from greenroom.training.results import EvaluationResult, SearchResult, TrainingInterrupted, TrainingResult
from greenroom.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from greenroom.core.types import JsonObject

# Exit statuses.
FAILED = 1
NOT_REACHED = 3
INTERRUPTED = 130


class Output:
    """Writes results to standard output, and log messages and errors to standard error.

    As a context manager, it converts an exception to an error message and an exit status.
    """

    def __init__(self, prints_json: bool, log_file: Path | None = None) -> None:
        self._prints_json = prints_json
        self._log_handler = (
            _StderrLogHandler() if log_file is None else logging.FileHandler(log_file, "w", "utf-8", delay=True)
        )

    def __enter__(self) -> Self:
        logging.getLogger("greenroom").addHandler(self._log_handler)
        return self

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        logging.getLogger("greenroom").removeHandler(self._log_handler)
        if error is None or isinstance(error, typer.Exit | SystemExit):
            return
        if isinstance(error, TrainingInterrupted):
            if isinstance(error.result, SearchResult):
                self.print_search_result(error.result)
            else:
                self.print_training_result(error.result)
        elif isinstance(error, KeyboardInterrupt):
            self._print_error(f"Interrupted. {error}".strip())
        elif isinstance(error, GreenroomError):
            self._print_error(str(error))
        elif isinstance(error, OSError) and not _find_first_user_frame(trace):
            path = f" ({error.filename})" if error.filename else ""
            self._print_error(f"{error.strerror or error}{path}. Check the path, its permissions and the free space.")
        else:
            traceback.print_exception(type(error), error, _find_first_user_frame(trace) or trace)
            self._print_json({"error": f"{type(error).__name__}: {error}"})
        raise typer.Exit(INTERRUPTED if isinstance(error, KeyboardInterrupt) else FAILED)

    def print_line(self, text: str) -> None:
        _print_escaped(text, sys.stdout)

    def print_notice(self, text: str) -> None:
        _print_escaped(text, sys.stderr)

    def print_training_result(self, result: TrainingResult) -> None:
        self._print_summary(formatting.format_training_rows(result), result.to_json())

    def print_search_result(self, result: SearchResult) -> None:
        self._print_summary(formatting.format_search_rows(result), result.to_json())
        if result.goal and not result.reached and result.ended != "interrupted":
            raise typer.Exit(NOT_REACHED)

    def print_evaluation_result(self, result: EvaluationResult) -> None:
        rows = formatting.format_score_rows(result) | {"Played": f"{result.steps:,} steps in {result.seconds:.1f} s"}
        self._print_summary(rows, result.to_json())

    def print_play_result(self, returns: list[float], video_path: Path | None, recording_path: Path | None) -> None:
        rows = {
            f"Episode {number}": f"score {formatting.format_number(episode_return)}"
            for number, episode_return in enumerate(returns, 1)
        }
        paths = {"out": str(video_path)} if video_path else {}
        if recording_path and recording_path.exists():
            rows["Recorded"] = paths["recording"] = str(recording_path)
        if video_path:
            rows["Saved"] = str(video_path)
        self._print_summary(rows, {"scores": returns, **paths})

    def print_reproduction_result(self, result: ReproductionResult) -> None:
        rows = {finding.experiment: f"published claim: {finding.verdict}" for finding in result.findings}
        self._print_summary(rows | {"Page": f"{result.page} (after {result.seconds:.0f} s)"}, result.to_json())

    def print_learn_result(self, result: LearnResult) -> None:
        if result.ended == "checked" and not self._prints_json:
            from greenroom.utils.yaml_io import dump_yaml

            self.print_line(dump_yaml(result.configuration, compact=False).rstrip())
        for name, behavior_result in result.behaviors.items():
            self.print_line(f"\n{name}")
            self._print_rows(formatting.format_behavior_rows(behavior_result))
        report_path = RunDirectory(result.out).report if result.out and result.behaviors else None
        rows = {"Report": str(report_path)} if report_path and report_path.exists() else {}
        if result.behaviors:
            self.print_line("")
            rows |= {} if result.ended == "finished" else formatting.format_resume_row()
        self._print_summary(rows, result.to_json())
        if result.ended == "interrupted":
            raise typer.Exit(INTERRUPTED)

    def print_served_steps(self, step_count: int) -> None:
        self._print_summary({"Served": f"{step_count:,} steps"}, {"steps": step_count})

    def print_report_path(self, path: Path) -> None:
        self._print_summary({"Report": str(path)}, {"out": str(path)})

    def print_inspection(self, description: "JsonObject") -> None:
        self._print_summary(formatting.format_inspection_rows(description), description)
        if description.get("problems"):
            raise typer.Exit(FAILED)

    def _print_summary(self, rows: Mapping[str, str], json_result: Mapping[str, object]) -> None:
        self._print_rows(rows)
        self._print_json(json_result)

    def _print_rows(self, rows: Mapping[str, str]) -> None:
        label_width = max(map(len, rows), default=0) + 2
        for label, text in rows.items():
            self.print_line(label.ljust(label_width) + text.replace("\n", "\n" + " " * label_width))

    def _print_error(self, message: str) -> None:
        self.print_notice(f"Error: {message}")
        self._print_json({"error": message})

    def _print_json(self, json_result: Mapping[str, object]) -> None:
        if self._prints_json:
            print(json.dumps(json_result))


class _StderrLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_escaped(record.getMessage(), sys.stderr)


def _print_escaped(text: str, stream: TextIO) -> None:
    """Escape control characters, because names come from untrusted files, and characters that `stream` lacks."""
    escaped = "".join(char if char == "\n" or char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = stream.encoding or "utf-8"
    print(escaped.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _find_first_user_frame(trace: TracebackType | None) -> TracebackType | None:
    """Return the first frame outside Greenroom, the standard library and the installed packages."""
    library_prefixes = (str(Path(__file__).parents[1]), str(Path(json.__file__).parents[1]), "<frozen")
    while trace:
        filename = trace.tb_frame.f_code.co_filename
        is_installed = "site-packages" in filename or "dist-packages" in filename
        if not (filename.startswith(library_prefixes) or is_installed):
            return trace
        trace = trace.tb_next
    return None
