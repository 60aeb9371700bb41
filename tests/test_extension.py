"""Adding an environment kind or an algorithm from outside the package takes one file and one registration."""

import functools
import importlib
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import read_metric_rows, train_small_run
from probes import TwoOrFive

import greenroom
from greenroom.algorithms import registry as algorithm_registry
from greenroom.distributed.process_worker import ProcessWorker
from greenroom.distributed.worker import serialize_for_worker
from greenroom.environments import registry as environment_registry
from greenroom.environments.registry import find_target

EXTENSIONS = ("toy_environment_kind", "toy_algorithm")


@pytest.fixture
def extensions(monkeypatch):
    """Import the extensions into copies of the registries, which are discarded after the test."""
    monkeypatch.setattr(environment_registry, "_registered_kinds", dict(environment_registry._registered_kinds))
    monkeypatch.setattr(algorithm_registry, "_algorithms", dict(algorithm_registry._algorithms))
    monkeypatch.syspath_prepend(Path(__file__).with_name("extensions"))
    for module_name in EXTENSIONS:
        importlib.import_module(module_name)
    yield
    for module_name in EXTENSIONS:
        del sys.modules[module_name]


@pytest.mark.parametrize("algo", ["ppo", "reinforce"])
def test_registered_environment_kind_trains_and_exports(extensions, algo):
    # A random policy scores 1/3.
    assert train_small_run("bandit:3", algo=algo, steps=10_000, final_episodes=32).score == 1
    model = greenroom.load("run")
    assert [model.act(context) for context in np.eye(3)] == [0, 1, 2]
    assert greenroom.evaluate("run", on="bandit:3", episodes=32).success_rate == 1


def test_registered_algorithm_trains_on_a_scene_and_resumes(extensions):
    train_small_run(TwoOrFive, algo="reinforce", step_size=0.1, steps=2048)
    result = train_small_run(TwoOrFive, resume=True, steps=8192)
    assert (result.steps, result.score) == (8192, 5)
    # The training score includes exploration, and is 3.5 for a random policy.
    assert [row["score"] for row in read_metric_rows() if "score" in row][-1] > 4.5
    assert greenroom.evaluate("run/policy.onnx", on=TwoOrFive, episodes=4).score == 5


def test_reference_to_registered_kind_creates_its_target_in_a_worker(extensions):
    create_target = functools.partial(find_target("bandit:3").create_target, {})
    with closing(ProcessWorker(serialize_for_worker(create_target, ""))) as worker:
        assert worker.call("get_episode_limit", None) == 1


def test_extensions_are_unknown_without_registration():
    assert "reinforce" not in algorithm_registry.list_algorithm_names()
    assert "bandit" not in [kind.name for kind in environment_registry.list_environment_kinds()]
