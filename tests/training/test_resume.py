import json
import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    list_checkpoints,
    parse_last_json,
    read_latest_arrays,
    read_metric_rows,
    run_cli,
    train_small_run,
    wait_until,
)
from probes import ConstantRewardScene

import greenroom
from greenroom import Branch, GreenroomError, Outcome, Sensor, Spec
from greenroom.training import trainer
from greenroom.training.update_executor import UpdateExecutor

SMALL = ["--no-media", "--json", "--set", "evaluation_episodes=4", "--set", "final_episodes=4"]


class SimulatedKill(BaseException):
    pass


def kill_at_fraction(fraction, target, out="run", **options):
    def on_progress(progress):
        if progress.fraction >= fraction:
            raise SimulatedKill

    with pytest.raises(SimulatedKill):
        train_small_run(target, out, on_progress=on_progress, **options)


def assert_same_run(first, second):
    for name in ("policy.onnx", "last.onnx"):
        assert Path(first, name).read_bytes() == Path(second, name).read_bytes()
    actual, expected = read_latest_arrays(first), read_latest_arrays(second)
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)
    assert [row | {"seconds": 0} for row in read_metric_rows(first)] == [
        row | {"seconds": 0} for row in read_metric_rows(second)
    ]


@pytest.mark.parametrize(
    ("target", "options"),
    [("pendulum", {"steps": 60_000}), ("cartpole", {"algo": "actor-critic", "episodes": 60})],
)
def test_scene_resumes_bit_for_bit(target, options):
    uninterrupted = train_small_run(target, "uninterrupted", **options)
    kill_at_fraction(0.55, target, **options)
    assert greenroom.train(target, out="run", resume=True, no_media=True).score == uninterrupted.score
    assert_same_run("uninterrupted", "run")


@pytest.mark.long
@pytest.mark.skipif(sys.platform == "win32", reason="a test cannot send Ctrl-C to one process on Windows")
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_real_signal_then_a_resume_changes_nothing(start_cli, signal_name):
    argv = ["train", "pendulum", "--steps", "800k", *SMALL]
    process = start_cli(*argv, "--out", "run")
    wait_until(lambda: len(list_checkpoints()) >= 3)
    process.send_signal(getattr(signal, signal_name))
    stdout, stderr = process.communicate()
    if signal_name == "SIGINT":
        result = parse_last_json(stdout)
        assert (process.returncode, result["ended"]) == (130, "interrupted")
        assert greenroom.load("run/last.onnx").metadata["steps"] == result["steps"] < 800_000
        assert "Traceback" not in stderr
    assert run_cli(*argv, "--out", "run", "--resume").exit_code == 0
    assert run_cli(*argv, "--out", "uninterrupted").exit_code == 0
    assert_same_run("uninterrupted", "run")


def test_live_game_resumes_with_its_counters_rates_and_statistics():
    kill_at_fraction(0.6, "CartPole-v1", steps=20_480)
    before = read_latest_arrays()
    done = int(before["train_state/policy/normalizer/0/samples"])
    assert train_small_run("CartPole-v1", resume=True).steps == 20_480
    after = read_latest_arrays()
    assert 0 < done < after["train_state/policy/normalizer/0/samples"] == 20_480
    assert after["train_state/actor_optimizer_state/count"] == 10 * 10 * 8
    assert [row["step"] for row in read_metric_rows()] == list(range(0, 20_481, 2048))
    assert [row["learning_rate"] for row in read_metric_rows()[1:]] == pytest.approx(np.linspace(1e-3, 1e-4, 10))


def test_kill_loses_at_most_a_tenth():
    losses = []

    def on_progress(progress):
        if progress.stage == "training":
            losses.append(progress.steps + 2048 - int(list_checkpoints()[-1].stem[5:]))

    train_small_run("cartpole", steps=150_000, evaluations=1, on_progress=on_progress)
    assert 2048 < max(losses) <= 15_000
    assert len(list_checkpoints()) == 3


def test_clock_also_triggers_checkpoints(monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    kill_at_fraction(20_000 / 10**9, "cartpole", steps=10**9)
    assert [int(path.stem[5:]) for path in list_checkpoints()] == [16_384, 18_432, 20_480]


def test_finished_run_can_be_extended():
    train_small_run("cartpole", steps=4096)
    assert train_small_run("cartpole", resume=True).steps == 4096
    assert train_small_run("cartpole", resume=True, steps=8192).steps == 8192


@pytest.mark.parametrize("change", [{"hidden": [32]}, {"algo": "actor-critic"}, {"game": {"gravity": 1}}])
def test_resume_names_the_setting_that_differs(change):
    train_small_run("cartpole", steps=1)
    with pytest.raises(GreenroomError, match=f"cannot be resumed with {next(iter(change))}"):
        train_small_run("cartpole", resume=True, **change)


def test_resume_rejects_an_edited_width_or_another_game():
    train_small_run("cartpole", steps=1)
    with pytest.raises(GreenroomError, match="a run on cartpole"):
        train_small_run("CartPole-v1", resume=True)
    settings = Path("run/settings.yaml")
    settings.write_text(settings.read_text().replace("[64, 64]", "[32, 64]"))
    with pytest.raises(GreenroomError, match="does not fit"):
        train_small_run("cartpole", resume=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:100],
        lambda content: b"",
        lambda content: content[:-9000] + bytes([content[-9000] ^ 1]) + content[-8999:],
    ],
    ids=["cut", "empty", "one bit"],
)
def test_damaged_checkpoint_falls_back_on_the_one_before(damage):
    train_small_run("cartpole", "uninterrupted", steps=30_000)
    kill_at_fraction(0.7, "cartpole", steps=30_000)
    *_, before, newest = list_checkpoints()
    newest.write_bytes(damage(newest.read_bytes()))
    result = run_cli("train", "cartpole", "--out", "run", "--resume", "--no-media")
    assert result.exit_code == 0
    assert f"{newest.name} is damaged. Falling back on {before.name}" in result.stderr
    assert_same_run("uninterrupted", "run")


class MaliciousPickle:
    def __reduce__(self):
        return Path("executed").touch, ()


def test_nothing_is_ever_unpickled(monkeypatch):
    payload = pickle.dumps(MaliciousPickle())
    with monkeypatch.context() as patch:
        for name in ("load", "loads"):
            patch.setattr(pickle, name, None)
        train_small_run("cartpole", steps=1)
        train_small_run("cartpole", steps=4096, resume=True)

    policy = Path("run/policy.onnx").read_bytes()
    for path in [*list_checkpoints(), Path("model.onnx")]:
        path.write_bytes(payload)
    with pytest.raises(GreenroomError, match="Every checkpoint"):
        train_small_run("cartpole", resume=True)
    with pytest.raises(GreenroomError, match="not an ONNX model"):
        greenroom.load("model.onnx")
    assert not Path("executed").exists()
    assert Path("run/policy.onnx").read_bytes() == policy


def test_run_from_a_newer_release_is_rejected():
    train_small_run("cartpole", steps=1)
    manifest = json.loads(Path("run/run.json").read_text())
    assert manifest["format"] == 3
    Path("run/run.json").write_text(json.dumps(manifest | {"format": 4}))
    with pytest.raises(GreenroomError, match="newer Greenroom"):
        train_small_run("cartpole", resume=True)


@pytest.mark.parametrize("target", ["cartpole", "CartPole-v1"])
def test_each_of_several_seeds_is_the_run_that_it_would_be_alone(target):
    if target == "cartpole":
        kill_at_fraction(0.5, target, steps=10_000, seed=3, seeds=3)
    result = train_small_run(target, steps=10_000, seed=3, seeds=3, resume=target == "cartpole")
    assert train_small_run(target, "alone", steps=10_000, seed=4).score == result.seeds[1].score
    assert_same_run("alone", "run/seed-4")
    scores = [seed.score for seed in result.seeds]
    assert result.spread["median"] == sorted(scores)[1]
    assert len({Path(seed.out, "last.onnx").read_bytes() for seed in result.seeds}) == 3
    assert Path("run/policy.onnx").read_bytes() == Path(f"run/seed-{result.seed}/policy.onnx").read_bytes()


def test_run_whose_checkpoints_were_removed_is_not_started_again():
    train_small_run("cartpole", steps=4096)
    policy = Path("run/policy.onnx").read_bytes()
    shutil.rmtree("run/checkpoints")
    with pytest.raises(GreenroomError, match="holds no checkpoint"):
        train_small_run("cartpole", resume=True)
    assert Path("run/policy.onnx").read_bytes() == policy


def test_resume_says_when_there_is_nothing_to_do_and_otherwise_drops_stale_pictures(caplog):
    train_small_run("cartpole", steps=4096, no_media=False)
    train_small_run("cartpole", resume=True)
    assert "already reached its steps = 4,096" in caplog.text
    assert Path("run/curve.png").exists()
    train_small_run("cartpole", resume=True, steps=8192)
    assert not Path("run/curve.png").exists()


class RandomKeyScene(ConstantRewardScene):
    """A random key in its state, and sensors with several axes."""

    spec = Spec([Sensor("grid", (3, 2)), Sensor("view", (1, 4, 4))], branches=[Branch(2)])

    def start(self, key):
        return {"key": key}

    def observe(self, state):
        return {"grid": jax.random.normal(state["key"], (3, 2)), "view": jax.random.uniform(state["key"], (1, 4, 4))}

    def step(self, state, action, key):
        return Outcome({"key": jax.random.fold_in(state["key"], 1)}, self.reward * action)


@pytest.mark.long
def test_scene_object_with_a_key_and_several_axes_resumes_and_keeps_its_parameters():
    train_small_run(RandomKeyScene(reward=3), "uninterrupted", steps=12_000, no_media=False)
    kill_at_fraction(0.5, RandomKeyScene(reward=3), steps=12_000)
    with pytest.raises(GreenroomError, match="cannot be resumed with game"):
        train_small_run(RandomKeyScene(reward=4), resume=True)
    train_small_run(RandomKeyScene(reward=3), resume=True)
    assert_same_run("uninterrupted", "run")
    assert greenroom.evaluate("run", on=RandomKeyScene).score == pytest.approx(15, abs=0.5)
    assert greenroom.evaluate("run", on=RandomKeyScene()).score == pytest.approx(5, abs=0.2)


@pytest.mark.skipif(sys.platform == "win32", reason="sends Ctrl-C to a process group")
def test_ctrl_c_from_a_terminal_spares_a_vector_environments_processes(start_cli):
    Path("many.py").write_text(
        "import gymnasium\ndef make():\n    return gymnasium.make_vec('CartPole-v1', 2, 'async')"
    )
    process = start_cli("train", "many.py:make", "--out", "run", *SMALL, start_new_session=True)
    wait_until(lambda: len(list_checkpoints()) >= 2)
    os.killpg(process.pid, signal.SIGINT)
    stdout, stderr = process.communicate(timeout=60)
    assert parse_last_json(stdout)["ended"] == "interrupted"
    assert "Traceback" not in stderr


def test_error_during_an_update_saves_a_checkpoint_that_resumes_exactly(monkeypatch):
    train_small_run("cartpole", "uninterrupted", steps=30_000)
    store_update = UpdateExecutor._store

    def fail_at_sixth_update(executor, *arguments):
        if executor._learner.update_count == 5:
            raise KeyboardInterrupt
        return store_update(executor, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(UpdateExecutor, "_store", fail_at_sixth_update)
        train_small_run("cartpole", steps=30_000)
    assert int(list_checkpoints()[-1].stem.removeprefix("step-")) == 5 * 2048
    train_small_run("cartpole", resume=True)
    assert_same_run("uninterrupted", "run")


def test_seeds_resume_without_their_model_files():
    train_small_run("cartpole", steps=2048, seeds=2)
    for path in Path("run").rglob("*.onnx"):
        path.unlink()
    assert train_small_run("cartpole", resume=True, steps=4096).steps == 4096
