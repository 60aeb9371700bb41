"""Resolving names, paths and objects to environment kinds."""

import pickle
import subprocess
import sys

import pytest
from helpers import TOY_ENVIRONMENTS_FILE

from greenroom import GreenroomError
from greenroom.environments.kinds import SceneKind
from greenroom.environments.registry import find_recorded_target, find_target, register_environment_kind


@pytest.mark.parametrize(
    ("target", "kind_name", "recorded_name", "default_algorithm"),
    [
        ("cartpole", "scene", "cartpole", "ppo"),
        ("greenroom.scenes.line:Line", "scene", "greenroom.scenes.line:Line", "ppo"),
        ("unity", "unity", "unity", "ppo"),
        ("demos/Walk.demo", "recording", "recording:Walk", "clone"),
        ("CartPole-v1", "python", "CartPole-v1", "ppo"),
        (f"{TOY_ENVIRONMENTS_FILE}:Endless", "python", "toy_games.py:Endless", "ppo"),
    ],
)
def test_target_resolves_to_its_kind_and_is_picklable(target, kind_name, recorded_name, default_algorithm):
    reference = pickle.loads(pickle.dumps(find_target(target)))
    kind = reference.kind
    assert (kind.name, reference.name, kind.default_algorithm) == (kind_name, recorded_name, default_algorithm)
    assert kind.starts_process == (kind_name == "unity")


def test_finding_a_gymnasium_id_does_not_import_jax():
    script = """
import sys
from greenroom.environments.registry import find_target
find_target("CartPole-v1")
print("jax" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize("name", ["game.py:Game", "package:Game-v0", "unity:Build", "./build", "Walk.demo"])
def test_recorded_target_that_would_run_code_or_open_a_file_raises(name):
    with pytest.raises(GreenroomError, match="never runs code"):
        find_recorded_target(name, "run")


def test_built_in_kind_cannot_be_replaced():
    with pytest.raises(GreenroomError, match="'scene' is built in"):
        register_environment_kind(SceneKind())
