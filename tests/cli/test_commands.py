"""End-to-end tests of the commands."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import toy_games
from helpers import parse_last_json, read_events, read_metric_rows, run_cli, train_small_run
from PIL import Image, ImageSequence

import greenroom
from greenroom.algorithms.registry import list_algorithm_names
from greenroom.training.evaluation import EpisodeEvaluator


def read_frames(path):
    with Image.open(path) as video:
        return [(np.asarray(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(video)]


def test_train_eval_and_inspect_on_cartpole(start_cli):
    process = start_cli("train", "cartpole", "--json")
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    result, run = parse_last_json(stdout), Path("runs/cartpole")
    assert result["score"] >= 475
    assert result["success_rate"] >= 0.9
    assert result["steps"] / result["steps_per_second"] < result["seconds"]
    assert Path(result["out"]) == run
    assert "evaluation" in stderr
    assert len(read_frames(run / "after.gif")) > len(read_frames(run / "before.gif")) > 5
    assert Image.open(run / "curve.png").width > 600
    page = (run / "report.html").read_text(encoding="utf-8")
    assert [source[:14] for source in re.findall(r'src="(.*?)"', page)].count("data:image/gif") == 2
    assert not re.search(r'(src|href)="(?!data:)', page)

    assert parse_last_json(run_cli("eval", run / "policy.onnx", "--on", "CartPole-v1", "--json").stdout)["score"] >= 475
    description = parse_last_json(run_cli("inspect", run, "--json").stdout)
    assert (description["score"], description["problems"], description["sensors"]) == (
        result["score"],
        [],
        {"observation": [4]},
    )


def test_cli_import_skips_slow_modules():
    script = "import sys, greenroom.cli; print({'jax', 'numpy', 'gymnasium', 'pydantic'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_eval_on_gymnasium_environment_does_not_import_jax():
    train_small_run("CartPole-v1", steps=1)
    script = "import sys, greenroom; greenroom.evaluate('run', episodes=2); print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_train_help_lists_registered_algorithms():
    assert "|".join(list_algorithm_names()) in run_cli("train", "--help").stdout


def test_best_policy_is_kept_and_evaluated_on_fresh_episodes():
    gravity_curriculum = {"gravity": [{"value": 10, "until": {"progress": 0.5}}, -30]}
    result = train_small_run("pendulum", steps=200_000, vary=gravity_curriculum, schedule="constant", evaluations=20)
    evaluations = {row["step"]: row["score"] for row in read_metric_rows() if "score" in row}
    assert result.best_step == max(evaluations, key=evaluations.get) == greenroom.load("run").metadata["steps"]
    assert result.best_step < result.steps == greenroom.load("run/last.onnx").metadata["steps"]
    assert result.score not in evaluations.values()


def test_until_ignores_unconfirmed_evaluation(monkeypatch):
    run_model = EpisodeEvaluator._run_model

    def inflate_selection_returns(self, model, episode_count, rng):
        evaluation = run_model(self, model, episode_count, rng)
        evaluation.episodes.returns[:] += 5000 * (episode_count == 4)
        return evaluation

    monkeypatch.setattr(EpisodeEvaluator, "_run_model", inflate_selection_returns)
    assert train_small_run("pendulum", steps=6000, until=0, final_episodes=8).ended == "budget"


def test_tensorboard_events_match_metrics():
    train_small_run("cartpole", steps=6000)
    logged = {
        event.step: value.simple_value
        for event in read_events()
        for value in event.summary.value
        if value.tag.endswith("Cumulative Reward")
    }
    assert logged == pytest.approx({row["step"]: row["return"] for row in read_metric_rows() if "return" in row})


@pytest.mark.long
def test_metric_row_count_is_bounded():
    train_small_run("cartpole", steps=32 * 3000, agents=2, rollout=16, epochs=1)
    assert 400 < len(read_metric_rows()) < 550


@pytest.mark.parametrize("target", ["pendulum", "Pendulum-v1"])
def test_gif_plays_in_real_time(target):
    assert run_cli("play", target, "--save", "video.gif").exit_code == 0
    frames = read_frames("video.gif")
    assert len(frames) == 201
    assert sum(duration for _, duration in frames[:-1]) == pytest.approx(
        200_000 / (20 if target == "pendulum" else 30), abs=20
    )
    assert not np.array_equal(frames[0][0][:-30], frames[20][0][:-30])


def test_mp4_does_not_need_ffmpeg_on_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    greenroom.play("pendulum", save="my video.mp4")
    assert imageio_ffmpeg.count_frames_and_secs("my video.mp4")[1] == pytest.approx(10.6, abs=0.2)


def test_environment_without_rendering_shows_observations():
    greenroom.play(toy_games.Faulty, save="video.gif")
    first, second = (image[:-30] for image, _ in read_frames("video.gif")[:2])
    assert not np.array_equal(first, second)


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms always have a display")
def test_play_without_display_prints_scores_and_suggests_save():
    result = run_cli("play", "cartpole", "--episodes", "2", "--json")
    assert len(parse_last_json(result.stdout)["scores"]) == 2
    assert "--save" in result.stderr


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs a virtual display")
def test_play_with_display_opens_window():
    script = """
import greenroom, pygame
sizes, flip = [], pygame.display.flip
pygame.display.flip = lambda: (flip(), sizes.append((pygame.display.get_driver(), pygame.display.get_window_size())))
print(len(greenroom.play("cartpole", episodes=2, set={"game.limit": 40})), len(sizes) > 8, set(sizes))
"""
    stdout = subprocess.check_output(["xvfb-run", "-a", sys.executable, "-c", script], text=True)
    assert stdout.splitlines()[-1] == "2 True {('x11', (480, 344))}"


def test_report_compares_runs_and_escapes_names():
    special_name = "_a&b $x^$ 游戏"
    train_small_run("cartpole", special_name, steps=4096, seeds=2)
    train_small_run("cartpole", "other", steps=4096, epochs=3)
    manifest = Path("other/run.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"target": "<script>\x1b[31m"}))
    assert run_cli("report", special_name, "other").exit_code == 0
    page = Path("report.html").read_text(encoding="utf-8")
    assert "_a&amp;b $x^$ 游戏" in page
    assert "<script>" not in page
    assert re.search(r'class="differs"><td><code>epochs', page)
    assert "\x1b" not in run_cli("inspect", "other").stdout


def test_inspect_describes_target():
    description = greenroom.inspect("Pendulum-v1")
    assert (description["actions"], description["time_limit"]) == ("1 continuous in [-2, 2]", 200)
    assert -1800 < description["random_score"] < -800
