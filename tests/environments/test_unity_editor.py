"""Connecting to a fake Editor or build: Play, Stop and Play again, ports, proxies and resumes."""

import logging
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest
import yaml
from helpers import NOT_ON_WINDOWS, list_checkpoints, read_metric_rows, wait_until
from unity_helpers import FAKE_PLAYER, create_build, find_free_port

import greenroom
from greenroom import GreenroomError
from greenroom.core.errors import EnvironmentClosedError, EnvironmentDisconnectedError
from greenroom.environments.unity.builds import BuildProcess
from greenroom.environments.unity.environment import UnityEnvironment
from greenroom.environments.unity.player import LaunchConfig
from greenroom.mlagents import session
from greenroom.mlagents.results import ResultsDirectory
from greenroom.rollout.policy_runner import PolicyRunner
from greenroom.training.checkpoint import read_checkpoint
from greenroom.utils import xla

pytestmark = NOT_ON_WINDOWS


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setattr(session, "EDITOR_PORT", free_port := find_free_port())
    return free_port


def write_config(max_steps=10**6):
    behavior = {
        "trainer_type": "ppo",
        "hyperparameters": {"batch_size": 64, "buffer_size": 256, "learning_rate": 3e-3},
        "network_settings": {"hidden_units": 16},
        "max_steps": max_steps,
        "summary_freq": 500,
    }
    Path("c.yaml").write_text(yaml.safe_dump({"behaviors": {"Pick": behavior}, "environment_parameters": {"mass": 6}}))


def play_then_stop(port, step_count, *flags):
    """Return the Editor's log. It fails unless its shutdown message is answered within two seconds."""
    flags = ["--mlagents-port", port, "--fault", "stop", "--after", step_count, "-logFile", "editor.log", *flags]
    subprocess.run([sys.executable, FAKE_PLAYER, *map(str, flags)], check=True, timeout=120)
    return Path("editor.log").read_text()


def play_twice(port, model_path, caplog, run_path="run"):
    """Return the steps of the model that the first Stop saved, and the log of the second Play."""
    play_then_stop(port, 300)
    wait_until(lambda: "Press Play within" in caplog.text)
    step_count = greenroom.load(model_path).metadata["steps"]
    assert read_checkpoint(list_checkpoints(run_path)[-1]).metadata["step_count"] >= step_count
    assert greenroom.load(run_path).metadata["steps"] > 0
    return step_count, play_then_stop(port, 300, "--agents", 2)


@pytest.fixture
def interrupt_at_second_stop(caplog):
    def interrupt(record):
        if "Press Play within" in record.getMessage() and "Press Play within" in caplog.text:
            signal.raise_signal(signal.SIGINT)
        return True

    logger = logging.getLogger(UnityEnvironment.__module__)
    logger.addFilter(interrupt)
    yield
    logger.removeFilter(interrupt)


def listen_for_editor(port, **options):
    return UnityEnvironment(LaunchConfig(program=None, port=port, log_directory=Path(), **options))


def step_until_stopped(environment):
    while True:
        environment.step({})


@pytest.mark.usefixtures("interrupt_at_second_stop")
def test_learn_saves_at_stop_continues_at_play_and_ends_at_ctrl_c(port, caplog, monkeypatch):
    saved_steps, save = [], ResultsDirectory.save_numbered_checkpoint
    monkeypatch.setattr(
        ResultsDirectory, "save_numbered_checkpoint", lambda *args: (saved_steps.append(args[2]), save(*args))
    )
    write_config()
    with ThreadPoolExecutor(1) as executor:
        editor = executor.submit(play_twice, port, "results/ppo/Pick.onnx", caplog, "results/ppo/Pick")
        result = greenroom.learn("c.yaml", "--no-media")
    first_step_count, second_log = editor.result()
    assert (result.ended, caplog.text.count("The Unity Editor has connected")) == ("interrupted", 2)
    assert 640 < first_step_count <= 900 and 1240 < result.behaviors["Pick"].steps <= 1500
    assert saved_steps == [first_step_count, result.behaviors["Pick"].steps]
    assert '{"parameter": "mass", "step": 0, "value": 6.0}' in second_log and '{"time_scale": 20.0}' in second_log
    assert {row["length"] for row in read_metric_rows("results/ppo/Pick") if "length" in row} == {3}


@pytest.mark.long
def test_train_saves_at_stop_continues_at_play_and_ends_at_the_timeout(port, caplog):
    with ThreadPoolExecutor(1) as executor:
        editor = executor.submit(play_twice, port, "run/policy.onnx", caplog)
        game = {"port": port, "timeout_wait": 15}
        result = greenroom.train("unity", game=game, steps=10**6, rollout=32, hidden=[16], out="run", no_media=True)
    assert 0 < editor.result()[0] <= 900 < result.steps <= 1500
    assert "Play was not pressed again within 15 s" in caplog.text


def test_editor_may_be_stopped_before_its_first_decision_and_times_out_after_stop(port, monkeypatch):
    with ThreadPoolExecutor(1) as executor, listen_for_editor(port) as environment:
        executor.submit(play_then_stop, port, 0)
        second_play = executor.submit(play_then_stop, port, 2, "--package", "3.0.0")
        assert len(environment.reset(0)["Pick"].requests.slots) == 3
        with pytest.raises(EnvironmentDisconnectedError) as stop:
            step_until_stopped(environment)
        assert '"seed": 1' in second_play.result() and environment.float_order == "hwc"
        monkeypatch.setattr(environment._players[0], "reset_deadline", lambda: None)
        environment._players[0]._deadline = 0
        with pytest.raises(EnvironmentClosedError, match="not pressed again within 60 s"):
            stop.value.wait_for_reconnection(lambda: False)


def test_stop_ends_the_game_if_restarts_are_disabled(port):
    with ThreadPoolExecutor(1) as executor, listen_for_editor(port, max_lifetime_restarts=0) as environment:
        executor.submit(play_then_stop, port, 2, "--package", "4.0.1")
        environment.reset(0)
        assert environment.float_order == "auto"  # Its recordings may be from an earlier package.
        with pytest.raises(EnvironmentClosedError, match="max_lifetime_restarts = 0"):
            step_until_stopped(environment)


def test_editor_errors_give_advice_that_applies_to_the_editor(port):
    write_config()
    with socket.create_server(("127.0.0.1", port)), pytest.raises(GreenroomError, match="stop the process") as error:
        greenroom.learn("c.yaml")
    assert "--base-port" not in str(error.value)
    with pytest.raises(GreenroomError, match="Press Play after starting"):
        greenroom.learn("c.yaml", "--timeout-wait", "1")


def test_build_bypasses_the_proxy_for_loopback_and_keeps_the_users_exclusions(monkeypatch):
    for name, value in {"no_proxy": "", "no_grpc_proxy": "", "NO_PROXY": "intranet,localhost"}.items():
        monkeypatch.setenv(name, value)
    Path("game").write_text('#!/bin/sh\necho "$no_proxy $NO_PROXY $no_grpc_proxy"\n')
    Path("game").chmod(0o755)
    BuildProcess(Path("game").absolute(), 1, True, Path("player.log"), ()).terminate(20)
    assert Path("player.out").read_text().split() == ["localhost,127.0.0.1,::1,intranet"] * 3


def test_learn_disables_gpu_preallocation_before_it_queries_devices(monkeypatch):
    values = []
    monkeypatch.setattr(xla, "_configuration_depth", 0)  # The test session runs inside configure_jax.
    monkeypatch.setattr(xla, "_configuration_cleanup", None)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setattr(jax, "local_devices", lambda: values.append(os.getenv("XLA_PYTHON_CLIENT_PREALLOCATE")) or [])
    write_config()
    with pytest.raises(GreenroomError, match="cuda is not available"):
        greenroom.learn("c.yaml", "--torch-device", "cuda")
    assert values == ["false"]


@pytest.mark.long
def test_resume_draws_new_action_noise_even_before_the_first_update(port, monkeypatch):
    generator_states, initialize = [], PolicyRunner.__init__

    def record_generator(self, policy, rng):
        generator_states.append(rng.bit_generator.state["state"]["state"])
        initialize(self, policy, rng)

    monkeypatch.setattr(PolicyRunner, "__init__", record_generator)
    for max_steps, flags in ((100, []), (600, ["--resume"])):
        write_config(max_steps)
        greenroom.learn("c.yaml", "--env", create_build(), "--base-port", port, "--seed", "1", "--no-media", *flags)
    assert len(set(generator_states)) == len(generator_states) == 2
