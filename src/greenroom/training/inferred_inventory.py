"""Infers which files a run wrote if it has no inventory, from the exact names that Greenroom gives them."""

import json
import re
from contextlib import closing
from pathlib import Path
from typing import Literal, get_args

from greenroom.core.errors import GreenroomError
from greenroom.core.types import JsonObject

RunKind = Literal["train", "auto", "learn", "reproduce"]
RUN_KINDS = get_args(RunKind)
REPORT_SIGNATURE = b'<meta name="generator" content="Greenroom">'
CHECKPOINT_NAME_PATTERN = r"step-\d{14}\.safetensors"
SEED_DIRECTORY_PATTERN = r"seed-\d+"


def infer_inventory(directory: Path) -> tuple[RunKind | None, frozenset[str]]:
    """Return the kind of run in `directory` and its inventory entries, or None and no entries."""
    if manifest := _read_manifest(directory):
        entries = _infer_training_entries(directory, manifest)
        if not _is_study(directory / "study.db"):
            return "train", entries
        attempts = {f"attempts/{name}/" for name in _find_runs(directory / "attempts", SEED_DIRECTORY_PATTERN)}
        return "auto", entries | attempts | _find_files(directory, r"study\.db(-journal)?|search\.html|mlagents\.yaml")
    if (directory / "configuration.yaml").is_file():
        behaviors = [name for name in _find_runs(directory, r".+") if _is_learn_behavior(directory / name)]
        if behaviors:
            logs = _find_files(directory, r"(timers|training_status)\.json|Player-\d+\.(log|out)", "run_logs")
            models = {f"{name}.onnx" for name in behaviors if (directory / f"{name}.onnx").is_file()}
            nested = {f"{name}/" for name in behaviors}
            return "learn", logs | models | nested | {"configuration.yaml"} | _find_report(directory)
    if _read_manifest(directory / "article").get("target") == "cartpole":
        experiments = _find_runs(directory, r"article|.+-(paper|preset)")
        if len(experiments) > 1:
            charts = [name.removesuffix("-paper") for name in experiments] + ["ticks", "overview"]
            pattern = rf"({'|'.join(map(re.escape, charts))})\.png|(first|last)-ten\.gif"
            images = _find_files(directory, pattern) if _find_report(directory) else frozenset()
            return "reproduce", images | _find_report(directory) | {f"{name}/" for name in experiments}
    return None, frozenset()


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return REPORT_SIGNATURE in file.read(1000)


def _infer_training_entries(directory: Path, manifest: JsonObject) -> frozenset[str]:
    pattern = r"run\.json|settings\.yaml|metrics\.jsonl|events\.out\.tfevents\.\d+\.greenroom"
    if _is_learn_behavior(directory):
        pattern += rf"|best\.onnx|{re.escape(directory.resolve().name)}-\d+\.(onnx|safetensors)"
    else:
        pattern += r"|(policy|last)\.onnx"
    if manifest["target"].partition(":")[0] == "unity":
        pattern += r"|barracuda\.onnx"  # Formats 1 and 2 wrote this second model for ML-Agents package 2.
    if _find_report(directory) or _find_report(directory.resolve().parent):
        pattern += r"|curve\.png|(before|after)\.gif"
    members = [name for name in _find_runs(directory, r".+") if _read_manifest(directory / name).get("is_member")]
    return (
        _find_files(directory, pattern)
        | _find_files(directory, f"(damaged-)?{CHECKPOINT_NAME_PATTERN}", "checkpoints")
        | _find_report(directory)
        | {f"{name}/" for name in _find_seeds(directory, manifest["target"])}
        | {f"{name}/" for name in members if not (directory / "policy.onnx").exists()}
    )


def _find_seeds(directory: Path, target_name: str) -> list[str]:
    if not (names := _find_runs(directory, SEED_DIRECTORY_PATTERN)):
        return []
    from greenroom.utils.yaml_io import read_yaml

    try:
        settings = read_yaml(directory / "settings.yaml").values
        seeds = range(settings["seed"], settings["seed"] + settings["seeds"])
    except (GreenroomError, KeyError, TypeError):
        return []
    names = [name for name in names if len(seeds) > 1 and int(name.removeprefix("seed-")) in seeds]
    return [name for name in names if _read_manifest(directory / name)["target"] == target_name]


def _is_learn_behavior(directory: Path) -> bool:
    is_unity = _read_manifest(directory).get("target", "").partition(":")[0] == "unity"
    return is_unity and (directory / "best.onnx").is_file() and not (directory / "policy.onnx").exists()


def _is_study(path: Path) -> bool:
    if not path.is_file():
        return False
    import sqlite3

    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as database:
            return database.execute("select 1 from studies where study_name = 'auto'").fetchone() is not None
    except sqlite3.Error:
        return False


def _read_manifest(directory: Path) -> JsonObject:
    """Return an empty dictionary unless `run.json` is Greenroom's."""
    try:
        manifest = json.loads((directory / "run.json").read_bytes())
        is_valid = type(manifest["format"]) is int and isinstance(manifest["target"], str) and "result" in manifest
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return dict(manifest) if is_valid else {}


def _find_runs(directory: Path, pattern: str) -> list[str]:
    names = sorted(path.parent.name for path in directory.glob("*/run.json"))
    return [name for name in names if re.fullmatch(pattern, name) and _read_manifest(directory / name)]


def _find_files(directory: Path, pattern: str, subdirectory: str = "") -> frozenset[str]:
    paths = (path for path in (directory / subdirectory).glob("*") if re.fullmatch(pattern, path.name))
    return frozenset(path.relative_to(directory).as_posix() for path in paths if path.is_file())


def _find_report(directory: Path) -> frozenset[str]:
    return frozenset({"report.html"} if is_report(directory / "report.html") else ())
