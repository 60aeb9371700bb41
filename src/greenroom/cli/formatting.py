"""Formats results as the labeled rows of a command's summary."""

import json
import shlex
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

from greenroom.training.results import EvaluationResult, SearchResult, TrainingResult
from greenroom.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from greenroom.core.types import JsonObject

type Rows = dict[str, str]
"""Text by label, in print order."""

_ENDING_SUFFIXES = {"budget": "", "until": ", reached the --until score", "interrupted": ", interrupted"}


def format_number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def format_training_rows(result: TrainingResult) -> Rows:
    rows = format_score_rows(result)
    if spread := result.spread:
        scores = ", ".join(format_number(seed.score) for seed in result.seeds)
        rows["Seeds"] = f"{scores}; median {format_number(spread['median'])}; kept seed {result.seed}"
    rows["Trained"] = f"{_format_throughput(result)}, {result.seconds:.1f} s in all{_ENDING_SUFFIXES[result.ended]}"
    if result.ended == "budget" and result.until is not None:
        rows["Until"] = f"not reached: the budget ran out before a confirmed {result.until:g}"
    if result.behaviors:
        del rows["Score"]
        for name, behavior_result in result.behaviors.items():
            rows[name] = f"{format_score_rows(behavior_result)['Score']}\n{RunDirectory(behavior_result.out).policy}"
    else:
        rows["Model"] = f"{RunDirectory(result.out).policy} (the best, from step {result.best_step:,})"
    return rows | _format_closing_rows(result)


def format_search_rows(result: SearchResult) -> Rows:
    run_directory, is_success_rate = RunDirectory(result.out), (result.goal or "").endswith("success")
    low, high, *repeats = (
        f"{min(max(value, 0), 1):.1%}" if is_success_rate else f"{value:,.4g}"
        for value in (*result.interval, *result.repeats)
    )
    changes = ", ".join(f"{name} = {value}" for name, value in result.changes.items()) or "the defaults"
    settings_paths = [path for path in (run_directory.settings, run_directory.mlagents) if path.exists()]
    rows = {"Goal": f"{result.goal}: {'reached' if result.reached else 'NOT reached'}"} if result.goal else {}
    rows |= format_score_rows(result)
    rows |= {
        "Interval": f"{low} to {high}, at {100 * result.confidence:g}% confidence",
        "Winner": f"trial {result.trial} of {result.trials}, in {result.seconds:.0f} s: {changes}",
        "Repeats": f"{', '.join(repeats)} on fresh seeds" if repeats else "none: there was no time for fresh seeds",
        "Settings": " and ".join(map(str, settings_paths)),
        "Model": str(run_directory.policy),
        "Trials": str(run_directory.search),
    }
    return rows | _format_closing_rows(result)


def format_behavior_rows(result: TrainingResult) -> Rows:
    """Return the rows for one behavior of a `learn` run."""
    run_directory = RunDirectory(result.out, is_learn_behavior=True)
    rows = {
        "Trained": _format_throughput(result),
        "Model": str(run_directory.last),
        "Best": f"{run_directory.policy}, from step {result.best_step:,}",
    }
    return rows | format_score_rows(result) | _format_diagnostic_rows(result)


def format_score_rows(result: EvaluationResult) -> Rows:
    if result.score is None:
        return {"Score": "none: it stopped before the scored episodes had ended. greenroom eval measures the model."}
    error = "" if result.standard_error is None else f" +/- {format_number(result.standard_error)}"
    success = "" if result.success_rate is None else f", {result.success_rate:.0%} success"
    rows = {"Score": f"{format_number(result.score)}{error} on {result.episodes:,} {result.scored_on}{success}"}
    if result.cut_episodes:
        rows["Cut"] = f"{result.cut_episodes} of them had not ended. --set evaluation_limit=N allows more steps."
    return rows


def format_inspection_rows(description: "JsonObject") -> Rows:
    rows = {name.replace("_", " ").capitalize(): _format_value(value) for name, value in description.items()}
    if "findings" in description:
        rows["Findings"] = "\n".join(description["findings"].values()) or "none"
    if "seeds" in description:
        rows["Seeds"] = ", ".join(format_number(seed["score"]) for seed in description["seeds"])
    if "problems" in description:
        is_recording = description["kind"] == "recording"
        no_problems = "none" if is_recording else "none: it passes the checklist for Unity's loader"
        rows["Problems"] = "\n".join(description["problems"]) or no_problems
    return rows


def format_resume_row() -> Rows:
    replaced_flag = " in place of --force" if "--force" in sys.argv else ""
    return {"Continue": f"repeat the command with --resume{replaced_flag}"}


def _format_throughput(result: TrainingResult) -> str:
    return f"{result.steps:,} steps at {result.steps_per_second:,.0f} a second"


def _format_closing_rows(result: TrainingResult) -> Rows:
    """Return the diagnostics, the report's path and the command to run next."""
    run_directory, rows = RunDirectory(result.out), _format_diagnostic_rows(result)
    if run_directory.report.exists():
        rows["Report"] = str(run_directory.report)
    if result.ended == "interrupted":
        rows |= format_resume_row()
    else:
        path_argument = _quote_argument(run_directory.path.as_posix())
        rows["Watch"] = f"greenroom play {path_argument}{_format_on_flag(run_directory)}"
    return rows


def _format_diagnostic_rows(result: TrainingResult) -> Rows:
    results_by_prefix = {f"{name}: ": behavior for name, behavior in (result.behaviors or {}).items()} or {"": result}
    findings = [
        textwrap.fill(prefix + text, 100)
        for prefix, behavior_result in results_by_prefix.items()
        for text in behavior_result.findings.values()
    ]
    rows = {"Time": textwrap.fill(result.time or "", 100), "Look into": "\n".join(findings)}
    return {label: text for label, text in rows.items() if text}


def _format_on_flag(run_directory: RunDirectory) -> str:
    """Return `--on` with the target as the user typed it, if `play` requires that flag for this run."""
    target_name = run_directory.read_manifest()["target"]
    if target_name.startswith("recording:"):
        return " --on TARGET"
    if ":" not in target_name:
        return ""
    matches = (argument for argument in sys.argv[1:] if target_name.removeprefix("unity:") in argument)
    return f" --on {_quote_argument(next(matches, target_name))}"


def _quote_argument(argument: str) -> str:
    return subprocess.list2cmdline([argument]) if sys.platform == "win32" else shlex.quote(argument)


def _format_value(value: object) -> str:
    if isinstance(value, Mapping):
        return "\n".join(f"{name}: {json.dumps(item, ensure_ascii=False)}" for name, item in value.items()) or "none"
    return format_number(value) if value is None or isinstance(value, float) else str(value)
