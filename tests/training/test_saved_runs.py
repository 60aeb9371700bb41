"""Run directories that released versions wrote are restored completely. saved_runs/README.md lists the fixtures.

`read_checkpoint` migrates a checkpoint of any format to the current keys.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest
import yaml
from safetensors.numpy import load_file
from unity_helpers import create_build, find_free_port

import greenroom
from greenroom.training.checkpoint import read_checkpoint

FIXTURE_ROOT = Path(__file__).parent.with_name("saved_runs")
RUN_DIRECTORY = Path("run")
TARGET_FILES = {
    "saved_games.py": FIXTURE_ROOT / "saved_games.py",
    "toy_games.py": Path(__file__).parent.with_name("toy_games.py"),
}
TRAIN_FIXTURES = sorted(path.parent.relative_to(FIXTURE_ROOT).as_posix() for path in FIXTURE_ROOT.glob("*/*/run.json"))
LEARN_FIXTURES = ["format-1/unity", "format-2/unity"]
STUDY_FIXTURE = "format-2/auto"
STUDY_BUDGET_SECONDS = 160
BATCH_SIZE = 64

requires_posix_shell = pytest.mark.skipif(sys.platform == "win32", reason="the Unity build is a shell script")


def flatten_state(state, prefix=""):
    if not isinstance(state, dict):
        return {prefix: state}
    return {path: leaf for key in state for path, leaf in flatten_state(state[key], f"{prefix}/{key}").items()}


def find_latest_checkpoint(directory):
    return max(directory.glob("checkpoints/step-*.safetensors"))


def find_trainer_directories(fixture):
    """Returns the relative path of each seed or behavior that has checkpoints."""
    root = FIXTURE_ROOT / fixture
    directories = [path.parent.relative_to(root) for path in [*root.glob("checkpoints"), *root.glob("*/checkpoints")]]
    assert directories
    return sorted(directories)


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def read_manifest(directory):
    return json.loads((directory / "run.json").read_text())


def copy_fixture(fixture):
    """Sets every modification time to 0, so that `assert_rewritten` can detect the files that a resume writes."""
    shutil.copytree(FIXTURE_ROOT / fixture, RUN_DIRECTORY)
    shutil.copy(FIXTURE_ROOT / "cartpole.demo", ".")
    for path in RUN_DIRECTORY.rglob("*"):
        os.utime(path, (0, 0))


def get_target(fixture):
    target = read_manifest(FIXTURE_ROOT / fixture)["target"]
    file_name, _, class_name = target.partition(":")
    return f"{TARGET_FILES[file_name]}:{class_name}" if class_name else target


def resume_train(fixture, **settings):
    return greenroom.train(get_target(fixture), out=RUN_DIRECTORY, resume=True, no_media=True, **settings)


def resume_learn(max_steps):
    config = yaml.safe_load((RUN_DIRECTORY / "configuration.yaml").read_text())
    (config["behaviors"].get("Pick") or config["default_settings"])["max_steps"] = max_steps
    config["checkpoint_settings"]["run_id"] = RUN_DIRECTORY.name
    Path("config.yaml").write_text(yaml.safe_dump(config))
    return greenroom.learn(
        "config.yaml", "--resume", "--env", create_build(), "--base-port", find_free_port(), "--no-media"
    )


def compute_model_outputs(path):
    """Returns the deterministic actions and the recurrent state, for inputs that depend only on the input shapes."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session, rng, inputs = onnxruntime.InferenceSession(path), np.random.default_rng(0), {}
    for node in sorted(session.get_inputs(), key=lambda node: node.name):
        shape = (BATCH_SIZE, *node.shape[1:])
        values = rng.random(shape) < 0.9 if node.name == "action_masks" else rng.standard_normal(shape)
        inputs[node.name] = values.astype(np.float32)
    names = [node.name for node in session.get_outputs() if node.name.startswith(("deterministic_", "recurrent_"))]
    assert names
    return dict(zip(names, session.run(names, inputs), strict=True))


def assert_rewritten(path):
    assert path.stat().st_mtime > 0, f"the resume did not write {path}, so it shows nothing about the restored state"


def assert_same_actions(saved_model, exported_model):
    assert_rewritten(exported_model)
    expected, actual = compute_model_outputs(saved_model), compute_model_outputs(exported_model)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-6, err_msg=name)


def assert_state_restored(saved_directory, resumed_directory):
    """The new checkpoint may have additional keys, but every saved key must have exactly its saved value."""
    checkpoint = find_latest_checkpoint(resumed_directory)
    assert_rewritten(checkpoint)
    expected_arrays, expected_state = read_checkpoint(find_latest_checkpoint(saved_directory))
    stored_arrays = load_file(find_latest_checkpoint(saved_directory))
    stored_arrays |= {key: (stored_arrays[key] + 1e-10) ** 0.5 for key in stored_arrays if key.endswith("/variance")}
    assert sorted(array.tobytes() for array in expected_arrays.values()) == sorted(
        array.tobytes() for array in stored_arrays.values()
    ), "the migration must only rename arrays, and convert variances to standard deviations"
    arrays, state = read_checkpoint(checkpoint)
    missing_keys = sorted(expected_arrays.keys() - arrays.keys())
    assert not missing_keys, f"arrays are missing from {checkpoint}: {missing_keys}"
    for key, expected in expected_arrays.items():
        np.testing.assert_array_equal(arrays[key], expected, strict=True, err_msg=key)
    expected_values = flatten_state(expected_state)
    # A resume measures the best model again, and rounding can change the length of an episode.
    expected_values["/evaluation/best_score"] = pytest.approx(expected_values["/evaluation/best_score"], rel=0.01)
    assert {key: value for key, value in flatten_state(state).items() if key in expected_values} == expected_values
    assert read_metrics(resumed_directory) == read_metrics(saved_directory)


def assert_training_continued(saved_directory, resumed_directory):
    """Returns the rows of metrics that the resume appended."""
    saved_rows, rows = read_metrics(saved_directory), read_metrics(resumed_directory)
    assert rows[: len(saved_rows)] == saved_rows
    new_rows = rows[len(saved_rows) :]
    assert new_rows[0]["step"] > saved_rows[-1]["step"]
    assert new_rows[-1]["episodes"] > saved_rows[-1]["episodes"]
    assert any("policy_loss" in row for row in new_rows)
    assert find_latest_checkpoint(resumed_directory).name > find_latest_checkpoint(saved_directory).name
    assert read_manifest(resumed_directory)["format"] == 3
    return new_rows


def assert_run_readable(fixture):
    """A run with several behaviors has no model of its own, so each behavior is inspected and evaluated."""
    has_model = (RUN_DIRECTORY / "policy.onnx").exists()
    for directory in [RUN_DIRECTORY] if has_model else [RUN_DIRECTORY / d for d in find_trainer_directories(fixture)]:
        assert greenroom.inspect(directory)["problems"] == []
        assert greenroom.evaluate(directory, on=get_target(fixture), episodes=2).episodes == 2


def read_study():
    """Returns the state, parameters and value of each Optuna trial in the run's study."""
    storage = optuna.storages.RDBStorage(f"sqlite:///{RUN_DIRECTORY.as_posix()}/study.db")
    try:
        study = optuna.load_study(study_name=None, storage=storage)
        return [(trial.state, trial.params, trial.value) for trial in study.trials if trial.state.is_finished()]
    finally:
        storage.remove_session()
        storage.engine.dispose()


@pytest.mark.parametrize("fixture", TRAIN_FIXTURES)
def test_resume_restores_every_array_and_counter(fixture):
    """With no steps left, a resume writes its checkpoint and last.onnx from the state that it restored."""
    copy_fixture(fixture)
    assert_run_readable(fixture)
    resume_train(fixture)
    for directory in find_trainer_directories(fixture):
        assert_state_restored(FIXTURE_ROOT / fixture / directory, RUN_DIRECTORY / directory)
    for saved_model in [*(FIXTURE_ROOT / fixture).glob("last.onnx"), *(FIXTURE_ROOT / fixture).glob("*/last.onnx")]:
        directory = RUN_DIRECTORY / saved_model.parent.relative_to(FIXTURE_ROOT / fixture)
        assert_same_actions(saved_model, directory / "last.onnx")
        assert (directory / "policy.onnx").read_bytes() == saved_model.with_name("policy.onnx").read_bytes()


@pytest.mark.parametrize("fixture", TRAIN_FIXTURES)
def test_resume_continues_training(fixture):
    """A permuted layout of critic weights or replay columns survives a round trip, but changes the next losses."""
    copy_fixture(fixture)
    step_count = 2 * read_manifest(RUN_DIRECTORY)["result"]["steps"]
    assert resume_train(fixture, steps=step_count).steps >= step_count
    expected_metrics = json.loads((FIXTURE_ROOT / "first_resumed_metrics.json").read_text())
    for directory in find_trainer_directories(fixture):
        first_row = assert_training_continued(FIXTURE_ROOT / fixture / directory, RUN_DIRECTORY / directory)[0]
        expected = expected_metrics[(fixture / directory).as_posix()]
        assert {key: first_row.get(key) for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert_run_readable(fixture)
    assert greenroom.report(RUN_DIRECTORY).is_file()


@requires_posix_shell
@pytest.mark.parametrize("fixture", LEARN_FIXTURES)
def test_learn_restores_every_array_and_counter(fixture):
    copy_fixture(fixture)
    assert greenroom.inspect(RUN_DIRECTORY)["problems"] == []
    resume_learn(max_steps=500)
    assert_state_restored(FIXTURE_ROOT / fixture / "Pick", RUN_DIRECTORY / "Pick")
    assert_same_actions(FIXTURE_ROOT / fixture / "Pick.onnx", RUN_DIRECTORY / "Pick.onnx")
    assert (RUN_DIRECTORY / "Pick/best.onnx").read_bytes() == (FIXTURE_ROOT / fixture / "Pick/best.onnx").read_bytes()


@requires_posix_shell
@pytest.mark.parametrize("fixture", LEARN_FIXTURES)
def test_learn_continues_training(fixture):
    copy_fixture(fixture)
    assert 1000 <= resume_learn(max_steps=1000).behaviors["Pick"].steps < 1400
    assert_training_continued(FIXTURE_ROOT / fixture / "Pick", RUN_DIRECTORY / "Pick")
    assert greenroom.inspect(RUN_DIRECTORY)["problems"] == []
    assert (
        greenroom.evaluate(RUN_DIRECTORY, on=create_build(), episodes=2, set={"game.port": find_free_port()}).episodes
        == 2
    )
    assert greenroom.report(RUN_DIRECTORY).is_file()


@pytest.mark.parametrize("extra_seconds", [0, 0.01], ids=["ended", "continued"])
def test_auto_restores_its_trials(extra_seconds):
    """A larger budget reopens the study. It is too small for a trial, so the saved trials must select the winner."""
    copy_fixture(STUDY_FIXTURE)
    expected, expected_trials = read_manifest(RUN_DIRECTORY)["result"], read_study()
    assert len(expected_trials) > 1
    budget = STUDY_BUDGET_SECONDS + extra_seconds
    result = greenroom.auto("cartpole", out=RUN_DIRECTORY, resume=True, no_media=True, budget=budget)
    actual = read_manifest(RUN_DIRECTORY)["result"]
    for key in ("goal", "reached", "trial", "trials", "changes", "repeats", "seed", "steps"):
        assert actual[key] == expected[key], key
    assert (result.trial, result.trials, result.changes) == (expected["trial"], expected["trials"], expected["changes"])
    assert result.seconds >= 0.9 * expected["seconds"]
    assert read_study()[: len(expected_trials)] == expected_trials
    assert (RUN_DIRECTORY / "policy.onnx").read_bytes() == (FIXTURE_ROOT / STUDY_FIXTURE / "policy.onnx").read_bytes()
    if extra_seconds:
        assert_rewritten(RUN_DIRECTORY / "search.html")
        # Each final check halves the significance level, so this shows that the count of checks was restored.
        assert 1 - actual["confidence"] == pytest.approx((1 - expected["confidence"]) / 2)
    assert_run_readable(STUDY_FIXTURE)
    assert greenroom.report(RUN_DIRECTORY).is_file()


def test_resumed_search_keeps_a_better_earlier_winner():
    copy_fixture(STUDY_FIXTURE)
    storage = optuna.storages.RDBStorage(f"sqlite:///{RUN_DIRECTORY.as_posix()}/study.db")
    study = optuna.load_study(study_name=None, storage=storage)
    metadata = study.user_attrs["facts"]
    metadata["result"] |= {"score": 10**6, "ended": "interrupted"}
    study.set_user_attr("facts", metadata)
    storage.engine.dispose()
    result = greenroom.auto("cartpole", out=RUN_DIRECTORY, resume=True, no_media=True, budget=10)
    assert (result.score, result.ended) == (10**6, "budget")
    assert (RUN_DIRECTORY / "policy.onnx").stat().st_mtime == 0
