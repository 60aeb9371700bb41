"""Ctrl-C during an update or an evaluation that would outlast it."""

import json
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import list_checkpoints, read_latest_arrays, train_small_run

import greenroom
from greenroom.training import loop, update_executor
from greenroom.training.update_executor import UpdateExecutor
from greenroom.utils.signals import abandon_after_stop, check_stop_timeout, handle_stop_signals


def test_only_a_block_whose_timeout_has_passed_is_abandoned():
    def is_abandoned(seconds):
        with abandon_after_stop(seconds):
            check_stop_timeout()
            return False
        return True

    with handle_stop_signals():
        assert not is_abandoned(0)
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.02)
        check_stop_timeout()
        assert (is_abandoned(0), is_abandoned(60)) == (True, False)
    assert not is_abandoned(0)


@pytest.mark.parametrize(
    "options",
    [{"steps": 8192}, pytest.param({"algo": "sac", "steps": 1024, "replay": 300}, marks=pytest.mark.long)],
    ids=["ppo", "sac"],
)
def test_abandoned_update_resumes_bit_for_bit(monkeypatch, options):
    train_small_run("cartpole", "uninterrupted", **options)
    run_update, is_released, stop_step = UpdateExecutor._update, threading.Event(), options["steps"] // 2

    def block_update(executor, *arguments):
        update = run_update(executor, *arguments)  # SAC has now overwritten part of its full replay buffer.
        if executor._learner.step_count == stop_step:
            signal.raise_signal(signal.SIGINT)
            if "algo" in options:
                while not is_released.wait(0.01):
                    check_stop_timeout()
            assert is_released.wait(60)
        return update

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(update_executor, "MAX_INLINE_UPDATE_SECONDS", -1)
        patch.setattr(loop, "UPDATE_STOP_TIMEOUT", 0)
        patch.setattr(UpdateExecutor, "_update", block_update)
        train_small_run("cartpole", **options)
    is_released.set()
    assert int(list_checkpoints()[-1].stem.removeprefix("step-")) == stop_step
    train_small_run("cartpole", resume=True)
    actual, expected = read_latest_arrays(), read_latest_arrays("uninterrupted")
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)


@pytest.mark.long
def test_search_stores_no_path_and_measures_its_winner_again():
    source = """import pathlib, gymnasium, numpy as np
class Constant(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
    def __init__(self):
        self.reward = float(pathlib.Path("reward.txt").read_text())
    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}
    def step(self, action):
        return np.zeros(1, np.float32), self.reward, True, False, {}
"""
    Path("constant.py").write_text(source)
    Path("reward.txt").write_text("2")
    options = {"goal": 1, "no_media": True, "steps": 2048}
    assert greenroom.auto("constant.py:Constant", out="search", budget=120, **options).score == 2
    manifests = list(Path("search").rglob("run.json"))
    assert len(manifests) > 1
    assert not any("out" in json.loads(path.read_text())["result"] for path in manifests)
    Path("search").rename("moved")
    Path("reward.txt").write_text("3")
    result = greenroom.auto("constant.py:Constant", out="moved", resume=True, **options)
    assert (result.score, result.reached, result.out) == (3, True, Path("moved"))
