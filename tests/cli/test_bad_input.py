"""Invalid input produces a short error and a non-zero exit status, and leaves valid files intact."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    NOT_ON_WINDOWS,
    TOY_ENVIRONMENTS_FILE,
    list_checkpoints,
    parse_last_json,
    read_latest_arrays,
    run_cli,
    train_small_run,
)

import greenroom
from greenroom.training.run_directory import RunDirectory

PROBES_FILE = TOY_ENVIRONMENTS_FILE.with_name("probes.py")


def run_failing_command(*arguments):
    result = run_cli(*arguments, "--json")
    assert result.exit_code == 1
    assert "Traceback" not in result.output
    message = parse_last_json(result.stdout)["error"]
    assert f"Error: {message}" in result.stderr
    assert len(message) < 700
    return message


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["cartpol"], "Did you mean 'cartpole'?"),
        (["LunarLander-v2"], "Did you mean 'LunarLander-v3'?"),
        (["nothing.py:Game"], "nothing.py does not exist"),
        ([TOY_ENVIRONMENTS_FILE], "Say which class"),
        ([f"{TOY_ENVIRONMENTS_FILE}:Countr"], "Did you mean 'Counter'?"),
        ([f"{TOY_ENVIRONMENTS_FILE}:np"], "not a game"),
        ([f"{TOY_ENVIRONMENTS_FILE}:box"], "needs the argument 'size'"),
        ([f"{TOY_ENVIRONMENTS_FILE}:Wordy"], "The observation space Text("),
        ([f"{TOY_ENVIRONMENTS_FILE}:OldGym"], "old Gym"),
        (["no_such_package:Thing-v0"], "'no_such_package' is not installed"),
        (["cartpole", "--algo", "actorcritic"], "Did you mean 'actor-critic'?"),
        (["cartpole", "--set", "learning_rte=1"], "Did you mean 'learning_rate'?"),
        (["cartpole", "--set", "target_refresh=1"], "a setting of actor-critic"),
        (["cartpole", "--set", "discount=1.5"], "discount = 1.5 is invalid: it should be less than or equal to 1"),
        (["cartpole", "--set", "learning_rate=.nan"], "finite"),
        (["cartpole", "--set", "epochs"], "KEY=VALUE"),
        (["cartpole", "--set", "minibatch=5000"], "more than the 2048 steps"),
        (["cartpole", "--set", "rollout=1e9"], "GiB, and this machine allows"),
        (["cartpole", "--set", "hidden=[8192,8192,8192]"], "over the limit"),
        (["cartpole", "--set", "game.gravty=1"], "Did you mean 'gravity'?"),
        (["cartpole", "--set", "game.pole_mass=-1"], "game.pole_mass = -1"),
        (["cartpole", "--set", "workers=2"], "does not use workers"),
        (["cartpole", "--steps", "0"], "steps = 0"),
        (["cartpole", "--config", "absent.yaml"], "does not exist"),
        (["cartpole", "--resume"], "no run to resume"),
        (["cartpole", "--resume", "--force"], "Choose one"),
        (["Pendulum-v1", "--set", "game.gg=1"], "Did you mean 'g'?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_train_request_writes_nothing(arguments, expected_message):
    assert expected_message in run_failing_command("train", *arguments, "--out", "run")
    assert not Path("run").exists()


def test_missing_extra_error_includes_install_command(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    assert 'pip install "gymnasium[box2d]"' in run_failing_command("train", "LunarLander-v3")


def create_faulty_arguments(fault, *extra_arguments):
    game_arguments = ["--set", f"game.fault={fault}", "--set", "game.after=600"]
    return [
        "train",
        f"{TOY_ENVIRONMENTS_FILE}:Faulty",
        *game_arguments,
        "--steps",
        "20k",
        "--out",
        "run",
        "--no-media",
        *extra_arguments,
    ]


def assert_valid_run_remains():
    assert int(list_checkpoints()[-1].stem[5:]) > 0
    assert all(np.isfinite(array).all() for array in read_latest_arrays().values())
    assert greenroom.inspect("run")["problems"] == []


@pytest.mark.parametrize(
    ("fault", "workers", "expected_message"),
    [
        ("nan", 0, "NaN or an infinity in sensor 'speed'"),
        ("nan", 1, "NaN or an infinity in sensor 'speed'"),
        ("reward", 0, "NaN or an infinity in a reward"),
        ("huge", 0, "The gradient became NaN"),
        ("shape", 0, "'speed' has shape (3,), but the observation space declares shape (2,)"),
    ],
)
def test_invalid_environment_output_stops_run(fault, workers, expected_message):
    assert expected_message in run_failing_command(*create_faulty_arguments(fault, "--set", f"workers={workers}"))
    assert_valid_run_remains()


@pytest.mark.parametrize("algo", ["ppo", "actor-critic"])
@pytest.mark.parametrize(("in_reward", "expected_message"), [(False, "sensor 'number'"), (True, "a reward")])
def test_nan_error_names_scene_output(algo, in_reward, expected_message):
    arguments = [
        "--set",
        f"game.in_reward={in_reward}",
        "--set",
        "evaluation_limit=5",
        "--steps",
        "20k",
        "--algo",
        algo,
    ]
    assert expected_message in run_failing_command("train", f"{PROBES_FILE}:Poisoned", *arguments, "--out", "run")
    assert_valid_run_remains()


@pytest.mark.parametrize("algo", ["ppo", "actor-critic"])
@pytest.mark.parametrize("target", ["pendulum", "Pendulum-v1"])
def test_divergence_error_names_gradient(target, algo):
    assert "gradient" in run_failing_command(
        "train", target, "--algo", algo, "--set", "learning_rate=1e30", "--out", "run"
    )
    assert all(np.isfinite(array).all() for array in read_latest_arrays().values())


@pytest.mark.parametrize("workers", [0, 1])
def test_user_exception_prints_user_traceback(workers):
    result = run_cli(*create_faulty_arguments("crash", "--agents", "4", "--set", f"workers={workers}"))
    assert result.exit_code == 1
    assert "toy_games.py" in result.stderr
    assert "ZeroDivisionError" in result.stderr
    assert_valid_run_remains()


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=[NOT_ON_WINDOWS, pytest.mark.long])])
def test_environment_timeout_stops_run(workers, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.1)))
    arguments = create_faulty_arguments(
        "hang", "--set", f"workers={workers}", "--set", f"game_timeout={1 + 5 * workers}"
    )
    assert "has hung: its step() has not returned" in run_failing_command(*arguments)
    assert_valid_run_remains()


def test_worker_exit_is_reported():
    Path("exiting.py").write_text(
        "import os, toy_games\n"
        "def make(trainer):\n"
        "    return toy_games.Faulty('none' if os.getpid() == trainer else 'exit', 600)\n"
    )
    arguments = ["--set", f"game.trainer={os.getpid()}", "--set", "workers=1", "--steps", "20k"]
    assert "worker process died with exit status 3" in run_failing_command(
        "train", "exiting.py:make", *arguments, "--out", "run"
    )
    assert_valid_run_remains()


def test_locked_directory_is_rejected_with_force(start_cli):
    with RunDirectory("run").lock():
        process = start_cli("train", "cartpole", "--out", "run", "--force")
        assert "in use by another run" in process.communicate()[1]
    assert process.returncode == 1


def test_force_replaces_run_only_after_startup_and_keeps_other_files():
    train_small_run("cartpole", steps=1, seeds=2)
    Path("run/notes.txt").write_text("mine")
    policy = Path("run/policy.onnx").read_bytes()
    assert "--force" in run_failing_command("train", "cartpole", "--out", "run")
    run_failing_command(
        "train", f"{TOY_ENVIRONMENTS_FILE}:Faulty", "--set", "game.fault=nan", "--out", "run", "--force"
    )
    assert Path("run/policy.onnx").read_bytes() == policy
    train_small_run("pendulum", steps=1, force=True)
    assert Path("run/notes.txt").read_text() == "mine"
    assert not Path("run/seed-0").exists()


def test_user_files_are_not_overwritten():
    Path("settings.yaml").write_text("epochs: 3")
    assert "would overwrite" in run_failing_command("train", "cartpole", "--out", ".", "--force")
    assert "is a file" in run_failing_command("train", "cartpole", "--out", "settings.yaml")
    assert Path("settings.yaml").read_text() == "epochs: 3"


def test_opening_run_does_not_execute_its_python_file():
    Path("side_effect.py").write_text("open('ran', 'w').close()\nfrom toy_games import StartsAtTen as Game")
    train_small_run("side_effect.py:Game", steps=1)
    Path("ran").unlink()
    for command in ("eval", "play"):
        assert "--on side_effect.py:Game" in run_failing_command(command, "run")
    assert run_cli("inspect", "run").exit_code == run_cli("report", "run").exit_code == 0
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["eval", "absent"], "does not exist"),
        (["eval", "run", "--on", "pendulum"], "does not fit pendulum"),
        (["eval", "run", "--episodes", "0"], "episodes = 0"),
        (["eval", "run", "--set", "epochs=3"], "cannot be set here"),
        (["eval", "run/settings.yaml"], "not an ONNX model"),
        (["play", "run", "--save", "video.avi"], ".gif or .mp4"),
        (["play", "run", "--save", "absent/video.gif"], "does not exist"),
        (["play", "cartpole", "--on", "pendulum"], "leave --on out"),
        (["play", "cartpole", "--brain", "rndom"], "Did you mean 'random'?"),
        (["report", "."], "no run in"),
        (["report", "run", "--out", "run/settings.yaml"], "not a Greenroom report"),
        (["inspect", "absent.onnx"], "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_commands_reject_invalid_arguments(arguments, expected_message):
    train_small_run("cartpole", steps=1)
    assert expected_message in run_failing_command(*arguments)
