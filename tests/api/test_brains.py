"""The Academy and the four kinds of brain, on scenes and Gymnasium environments."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import toy_games
from core.test_spaces import any_space, round_trip_spaces
from helpers import parse_last_json, run_cli
from hypothesis import given
from PIL import Image

import greenroom
from greenroom import Academy, GreenroomError, HeuristicBrain, LearningBrain, PlayerBrain, RandomBrain

BOTH_CARTPOLES = pytest.mark.parametrize("target", ["cartpole", "CartPole-v1"])


def balance_pole(observation):
    return int(observation[2] + 0.3 * observation[3] > 0)


@BOTH_CARTPOLES
def test_learning_brain_trains_incrementally_and_exports_a_model(target):
    academy, brain = Academy(target, agents=8), LearningBrain(final_episodes=4, epochs=8)
    with pytest.raises(GreenroomError, match="not learned anything"):
        academy.evaluate(brain)
    assert academy.train(brain, 4096).steps == 4096
    assert academy.train(brain, 20_480).steps == 24_576
    brain.save("saved.onnx")
    score = academy.evaluate(brain, 10).score
    assert score == academy.evaluate(greenroom.load("saved.onnx"), 10).score > 200
    assert academy.evaluate(RandomBrain(), 10).score < 50
    assert [path.name for path in Path().iterdir()] == ["saved.onnx"]


@BOTH_CARTPOLES
def test_manual_stepping_splits_agents_between_two_brains(target):
    with Academy(target, agents=4) as academy:
        assert academy.reset().requests.observations[0].shape == (4, 4)
        turns = [academy.step([HeuristicBrain(balance_pole), HeuristicBrain(lambda observation: 0)]) for _ in range(60)]
    assert {slot for turn in turns if turn.endings for slot in turn.endings.slots} == {1, 3}
    assert all(len(turn.requests.slots) == 4 for turn in turns)


def test_heuristic_loaded_from_file_receives_mask():
    Path("rule.py").write_text("def last_allowed(observation, mask):\n    return mask.nonzero()[0][-1]")
    result = run_cli("eval", f"{toy_games.__file__}:Forbidden", "--brain", "rule.py:last_allowed", "--json")
    assert parse_last_json(result.stdout)["score"] == 1


@given(any_space)
def test_heuristic_observations_and_actions_round_trip_in_environment_format(space):
    space.seed(0)
    converter, value = round_trip_spaces(space, space), space.sample()
    (observation,) = converter.decode_observations(converter.encode([value]))
    (decoded_action,) = converter.decode(converter.encode_actions([observation]))
    assert space.contains(decoded_action)
    assert np.hstack(converter.encode([decoded_action])) == pytest.approx(np.hstack(converter.encode([value])))


@pytest.mark.parametrize(
    ("target", "action", "expected_message"),
    [
        ("cartpole", 2, "does not fit"),
        ("car", [1], "does not fit"),
        ("line", None, "does not fit"),
        (toy_games.Counter, 1, "masked"),
    ],
)
def test_invalid_heuristic_action_raises(target, action, expected_message):
    with pytest.raises(GreenroomError, match=expected_message):
        Academy(target).evaluate(HeuristicBrain(lambda observation: action))


def test_player_keys_set_actions_while_held_and_a_tap_applies_once():
    academy, player = Academy("car"), PlayerBrain()

    def step_and_get_controls():
        return academy.step(player).requests.observations[0][0, 1:3].tolist()

    assert step_and_get_controls() == [0, 0]
    player.press("up"), player.press("right"), player.release("right")
    assert [step_and_get_controls(), step_and_get_controls()] == [[1, -1], [1, 0]]
    player.release("up")
    assert step_and_get_controls() == [0, 0]


@pytest.mark.parametrize(
    "environment_class", [toy_games.Unsorted, toy_games.Forbidden, toy_games.TwoToSeven, toy_games.StartsAtTen]
)
def test_default_keys_cover_every_action_and_give_valid_actions(environment_class):
    academy, player = Academy(environment_class), PlayerBrain()
    academy.step(player)
    for key in player.keys:
        player.press(key), player.release(key)
        academy.step(player)
    assert {index for index, _ in player.keys.values()} == set(
        range(len(academy.spec.continuous + academy.spec.branches))
    )


@pytest.fixture
def display_environment():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("needs Xvfb and xdotool")
    with subprocess.Popen(["Xvfb", "-displayfd", "1", "-nolisten", "tcp"], stdout=subprocess.PIPE, text=True) as server:
        yield os.environ | {"DISPLAY": f":{server.stdout.readline().strip()}"}
        server.terminate()


@pytest.mark.parametrize(("key", "sign"), [("Right", 1), ("Left", -1)])
def test_key_press_in_window_controls_agent(display_environment, start_cli, key, sign):
    Path("lever.py").write_text(
        "import probes, greenroom\n"
        "class Lever(probes.ConstantRewardScene):\n"
        "    spec = greenroom.Spec(probes.ONE_NUMBER, [greenroom.Bounds()])\n"
        "    def step(self, state, action, key):\n"
        "        return greenroom.Outcome(state, action[0])\n"
    )
    display_environment["PYTHONPATH"] = str(Path(toy_games.__file__).parent)
    arguments = ["--brain", "player", "--episodes", "1", "--save", "played.gif", "--json"]
    process = start_cli("play", "lever.py:Lever", *arguments, env=display_environment)
    window_ids = subprocess.check_output(
        ["xdotool", "search", "--sync", "--onlyvisible", "--class", "main"], env=display_environment, timeout=40
    )
    time.sleep(1)
    assert process.poll() is None, "the process should wait for the first key"
    subprocess.run(
        ["xdotool", "windowfocus", "--sync", window_ids.split()[-1], "keydown", key],
        env=display_environment,
        check=True,
    )
    stdout, stderr = process.communicate(timeout=60)
    assert parse_last_json(stdout)["scores"] == [5 * sign]
    assert "left: action 0 = -1" in stderr
    assert Image.open("played.gif").n_frames == 6


@pytest.mark.parametrize("name", ["line", "space", "car", "car-obstacle", "Pendulum-v1"])
def test_video_tiles_several_agents(name):
    scores = greenroom.play(name, agents=4, save="video.gif", set={"evaluation_limit": 6})
    with Image.open("video.gif") as video:
        video.seek(video.n_frames - 1)
        tiles = np.asarray(video.convert("RGB"))
    assert len(scores) == 4
    assert not np.array_equal(tiles[:240, :360], tiles[:240, -360:])
