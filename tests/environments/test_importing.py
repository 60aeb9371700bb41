"""Targets in the user's own files and packages."""

import functools
import json
import shutil
import sys
from contextlib import closing
from pathlib import Path

import cloudpickle
import pytest

from greenroom import GreenroomError
from greenroom.distributed.process_worker import ProcessWorker
from greenroom.distributed.worker import serialize_for_worker
from greenroom.environments.registry import find_target

GAME_SOURCE = """
class Game:
    def get_size(self):
        return SIZE

    def close(self):
        pass
"""


@pytest.fixture(autouse=True)
def _restore_import_state(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    loaded_names = set(sys.modules)
    yield
    for name in sys.modules.keys() - loaded_names:
        if tmp_path.name in repr(sys.modules[name]) or name in ("arcade", "src"):
            del sys.modules[name]


def write_project(game_path, import_statement, *other_paths):
    for path in map(Path, (game_path, *other_paths)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("SIZE = 7\n")
    Path(game_path).write_text(f"{import_statement} import SIZE\n{GAME_SOURCE}")


@pytest.mark.parametrize("is_dotted", [False, True])
@pytest.mark.parametrize(
    "layout",
    [
        ("arcade/level.py", "from .", "arcade/__init__.py"),
        ("arcade/level.py", "from .rules", "arcade/rules.py"),
        ("arcade/level.py", "from rules", "arcade/rules.py", "arcade/__init__.py"),
        ("arcade/level.py", "from arcade.rules", "arcade/rules.py"),
        ("arcade/arcade.py", "from .rules", "arcade/rules.py"),
        ("arcade/__init__.py", "from .rules", "arcade/rules.py"),
        ("arcade/maps/level.py", "from ..rules", "arcade/rules.py", "arcade/maps/__init__.py"),
        ("src/arcade/level.py", "from arcade", "src/arcade/__init__.py"),
        ("arcade-2/level.py", "from .rules", "arcade-2/rules.py"),
        ("json/level.py", "from .", "json/__init__.py"),
        ("json.py", "from rules", "rules.py"),
    ],
    ids=lambda layout: " ".join(layout[:2]),
)
def test_local_target_is_imported_and_shadows_nothing(layout, is_dotted):
    write_project(*layout)
    module_name = layout[0].removeprefix("src/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    assert find_target(f"{module_name if is_dotted else layout[0]}:Game").source().get_size() == 7
    assert sys.modules["json"] is json


@pytest.mark.parametrize(("directory", "target"), [("arcade", "arcade.level:Game"), ("json", "json/level.py:Game")])
def test_worker_process_can_create_the_target(directory, target):
    write_project(f"{directory}/level.py", "from .rules", f"{directory}/rules.py")
    with closing(ProcessWorker(serialize_for_worker(functools.partial(find_target(target).source), ""))) as worker:
        assert worker.call("get_size") == 7


def test_installed_module_takes_precedence():
    Path("fractions.py").write_text("Fraction = None")
    assert find_target("fractions:Fraction").source(1, 2) == 0.5


def test_file_and_module_name_record_the_same_target():
    write_project("arcade/level.py", "from .", "arcade/__init__.py")
    assert find_target("arcade.level:Game").is_recorded_as("level.py:Game")
    assert not find_target("arcade.level:Game").is_recorded_as("other.level:Game")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("arcade.absent:Game", "arcade/absent.py is not in the working directory"),
        ("arcade.level:Game", "imports 'absent_dependency', which is not installed"),
        ("arcade:SIZ", "defines no 'SIZ'. Did you mean 'SIZE'"),
    ],
)
def test_import_error_names_the_cause(target, message):
    write_project("arcade/level.py", "from absent_dependency", "arcade/__init__.py")
    with pytest.raises(GreenroomError, match=message):
        find_target(target)


def test_module_level_random_value_is_the_same_in_a_worker():
    Path("arcade.py").write_text(f"import random\nSIZE = random.random()\n{GAME_SOURCE}")
    game_class = find_target("arcade:Game").source
    with closing(ProcessWorker(serialize_for_worker(game_class, ""))) as worker:
        assert worker.call("get_size") == game_class().get_size()


def test_reference_sent_by_value_loads_without_the_files(monkeypatch):
    write_project("arcade/level.py", "from .rules", "arcade/rules.py")
    monkeypatch.setattr(cloudpickle.cloudpickle, "_PICKLE_BY_VALUE_MODULES", set())
    reference = find_target("arcade.level:Game")
    reference.send_by_value()
    shutil.rmtree("arcade")
    with closing(ProcessWorker(serialize_for_worker(reference.source, ""))) as worker:
        assert worker.call("get_size") == 7
