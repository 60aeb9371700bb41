"""Paths with special characters, untrusted names, and unwritable directories and files."""

import json
import os
import sys
from pathlib import Path

import pytest
import sqlalchemy
from helpers import NOT_ON_WINDOWS, run_cli, train_small_run
from unity_helpers import create_build, find_free_port

import greenroom
from greenroom.core.errors import WriteError
from greenroom.tuning.study import Study, convert_storage_errors
from greenroom.utils import atomic_files

SPECIAL_NAME = "my 游戏 [v2] 100%25 #1"
MARKUP = "<img src=x onerror=a>[red]$^$"


def test_path_with_special_characters_produces_identical_model():
    Path(SPECIAL_NAME).mkdir()
    for directory in (SPECIAL_NAME, "."):
        Path(directory, "设置 1.yaml").write_text("steps: 2048\nhidden: [4]")
        train_small_run("cartpole", Path(directory, "run"), config=Path(directory, "设置 1.yaml"))
    run = Path(SPECIAL_NAME, "run")
    assert (run / "policy.onnx").read_bytes() == Path("run/policy.onnx").read_bytes()
    assert train_small_run("cartpole", run, resume=True, steps=4096).steps == 4096
    assert greenroom.inspect(run)["problems"] == []
    greenroom.play(run, save=Path(SPECIAL_NAME, "影片 1.mp4"), set={"evaluation_limit": 5})
    assert Path(SPECIAL_NAME, "影片 1.mp4").stat().st_size > 1000


@pytest.mark.parametrize("name", [SPECIAL_NAME, pytest.param("what?", marks=NOT_ON_WINDOWS)])
def test_study_path_may_contain_url_characters(name):
    Path(name).mkdir()
    Study(Path(name, "study.db"), 0).close()
    assert [path.as_posix() for path in Path().rglob("*") if path.is_file()] == [f"{name}/study.db"]


def test_unwritable_study_raises_write_error():
    with pytest.raises(WriteError, match="free space"):
        Study(Path("missing", "study.db"), 0)
    study = Study(Path("study.db"), 0)
    sqlalchemy.event.listen(study._storage.engine, "checkout", lambda db, *_: db.execute("pragma max_page_count = 1"))
    study.metadata["target"] = "x" * 100_000
    with pytest.raises(WriteError, match="disk is full"), convert_storage_errors(Path("study.db")):
        study.save()
    study.close()


def run_learn(behavior_name, *flags):
    Path("c.yaml").write_text(json.dumps({"default_settings": {"max_steps": 250, "summary_freq": 250}}))
    build_arguments = ["--env", create_build(), "--base-port", find_free_port()]
    return run_cli("learn", "c.yaml", *build_arguments, *flags, "--env-args", "--name", behavior_name)


@NOT_ON_WINDOWS
@pytest.mark.parametrize("name", ["../../out", "/tmp/out", "..\\out", "..", "red\x1b[31m"])
def test_behavior_name_cannot_escape_results_directory(name):
    result = run_learn(name)
    assert result.exit_code == 1 and "cannot be a directory name" in result.output and "\x1b" not in result.output
    assert {path.name for path in Path().iterdir()} <= {"c.yaml", "game", "results"}


@NOT_ON_WINDOWS
def test_names_are_escaped_in_terminal_and_report():
    result = run_learn(MARKUP, "--run-id", run_id := f"{MARKUP}\x1b[2J")
    assert result.exit_code == 0 and MARKUP in result.output and "\x1b" not in result.output
    page = Path("results", run_id, "report.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page and "&lt;img src=x onerror=a&gt;" in page


def test_train_with_unwritable_home_and_ascii_console(start_cli):
    Path("home").write_text("a file, so that not even root can create a directory in it")
    home_variables = dict.fromkeys(
        ["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "LOCALAPPDATA"], str(Path("home").absolute())
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")} | home_variables
    arguments = ["train", "line", "--steps", "1", "--out", SPECIAL_NAME]
    process = start_cli(*arguments, env=environment | {"PYTHONIOENCODING": "ascii"})
    stdout, stderr = process.communicate()
    assert process.returncode == 0 and "\\u6e38" in stdout and "Traceback" not in stderr
    assert Path(SPECIAL_NAME, "report.html").is_file()


def test_atomic_replace_retries_after_permission_error_on_windows(monkeypatch):
    errors, replace = [PermissionError(), PermissionError()], Path.replace

    def replace_or_raise(temporary_path, path):
        if errors:
            raise errors.pop()
        return replace(temporary_path, path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_raise)
        patch.setattr(sys, "platform", "win32")
        atomic_files.write_atomically(Path("policy.onnx"), b"new")
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("policy.onnx", b"new")]
