"""End-to-end training runs on Gymnasium environments."""

import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import toy_games
from helpers import TOY_ENVIRONMENTS_FILE, read_latest_arrays, train_small_run

import greenroom
from greenroom import GreenroomError
from greenroom.environments.gymnasium import single
from greenroom.environments.registry import find_target


def test_exported_model_solves_cartpole_in_gymnasium():
    result = train_small_run("CartPole-v1", until=475, final_episodes=20)
    assert result.ended == "until"
    assert result.steps < 100_000
    model, environment = greenroom.load("run"), gymnasium.make("CartPole-v1")
    lengths = []
    for seed in range(5):
        observation, _ = environment.reset(seed=seed)
        lengths.append(0)
        done = False
        while not done:
            observation, _, terminated, truncated, _ = environment.step(model.act(observation))
            done, lengths[-1] = terminated or truncated, lengths[-1] + 1
    assert np.mean(lengths) > 400


def test_discrete_start_offsets_actions():
    assert train_small_run(toy_games.StartsAtTen, steps=4096).score == 1
    assert greenroom.load("run").act([0]) == 12


def test_action_bounds_apply_in_training_export_and_evaluation():
    train_small_run(toy_games.TwoToSeven, steps=60_000, learning_rate=3e-3)
    assert greenroom.load("run").act([0]) == pytest.approx([7, 3], abs=0.2)
    assert greenroom.evaluate("run", on=toy_games.TwoToSeven).score > 6.7


def test_actions_keep_the_order_of_their_space():
    train_small_run(toy_games.Unsorted, steps=30_000)
    action = greenroom.load("run").act([0])
    assert list(action) == ["zebra", "mango", "apple"]
    assert (action["zebra"], action["apple"].tolist(), action["mango"][1].tolist()) == (3, [1, -2], [1, 0])
    assert action["mango"][0] == pytest.approx([-1], abs=0.3)


@pytest.mark.parametrize("algo", ["ppo", "actor-critic"])
def test_action_masks_apply_in_training_evaluation_and_videos(algo):
    train_small_run(f"{TOY_ENVIRONMENTS_FILE}:Forbidden", algo=algo, steps=20_000, no_media=False)
    assert greenroom.evaluate("run/policy.onnx", on=f"{TOY_ENVIRONMENTS_FILE}:Forbidden").score == 1


def test_every_sensor_type_reaches_the_policy():
    assert train_small_run(toy_games.EverySense, steps=10_000, final_episodes=40, evaluation_episodes=16).score == 1
    inputs = {name: node.shape[1:] for name, node in greenroom.load("run").inputs.items()}
    assert inputs == {"obs_0": [3, 6, 8], "obs_1": [2], "obs_2": [5], "obs_3": [2], "action_masks": [4]}


def test_exported_model_contains_frozen_normalizer_and_loads_without_jax():
    train_small_run(toy_games.NearAThousand, steps=12_000, evaluation_episodes=16)
    model_bytes = Path("run/policy.onnx").read_bytes()
    script = """
import sys, greenroom
model = greenroom.load("run")
act_twice = lambda: [int(model.act([value])) for value in (1000, 1000.1)]
first = act_twice()
[model.act([5000]) for _ in range(100)]
print(first, act_twice(), {"jax", "gymnasium"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[0, 1] [0, 1] set()"
    assert Path("run/policy.onnx").read_bytes() == model_bytes


def test_evaluation_does_not_update_the_normalizer():
    result = train_small_run(toy_games.NearAThousand, steps=4096, evaluation_episodes=100)
    assert read_latest_arrays()["train_state/policy/normalizer/0/samples"] == result.steps


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_vector_factory_trains_in_each_autoreset_mode(mode):
    assert train_small_run(f"{TOY_ENVIRONMENTS_FILE}:four_cartpoles", steps=15_000, game={"mode": mode}).score > 150


def test_vector_instance_is_not_closed():
    environment = gymnasium.make_vec("CartPole-v1", 8)
    assert train_small_run(environment, steps=20_000, no_media=False).score > 150
    assert not environment.closed
    with pytest.raises(greenroom.GreenroomError, match="fixed number of 8"):
        train_small_run(environment, agents=3, force=True)


def test_environment_instance_is_copied_with_its_wrappers():
    environment = gymnasium.wrappers.TransformReward(toy_games.StartsAtTen(), lambda reward: 3 * reward)
    assert train_small_run(environment, steps=4096).score == 3


def test_constructor_arguments_are_kept_for_evaluation():
    train_small_run("Pendulum-v1", steps=1, set=["game.g=0", "game.max_episode_steps=7"])
    assert greenroom.evaluate("run/policy.onnx", episodes=3).steps == 21
    assert greenroom.evaluate("run", episodes=3, set={"game.max_episode_steps": 2}).steps == 6


def test_worker_count_does_not_change_the_model(capfd):
    class Local(toy_games.Faulty):
        """A worker cannot import this class, so it must be pickled by value."""

    for workers in (0, 2):
        train_small_run(lambda: Local("print", after=300), f"run{workers}", steps=6000, workers=workers)
    assert Path("run0/last.onnx").read_bytes() == Path("run2/last.onnx").read_bytes()


def test_workers_are_chosen_only_for_a_slow_environment():
    assert find_target(toy_games.Endless).create_target({}).choose_worker_count(None, 16, 10**5) == 0
    slow_target = find_target(toy_games.Faulty).create_target({"step_seconds": 0.005})
    assert slow_target.choose_worker_count(None, 16, 10**5) == 15
    assert slow_target.choose_worker_count(None, 16, 50) == 0


def test_file_can_share_a_module_name_and_import_sibling_files():
    Path("my games").mkdir()
    Path("my games/sibling_of_random.py").write_text("REWARD = 4")
    Path("my games/random.py").write_text(
        "from sibling_of_random import REWARD\nimport toy_games\n"
        "class Game(toy_games.StartsAtTen):\n    def compute_reward(self, action):\n        return REWARD\n"
    )
    assert train_small_run("my games/random.py:Game", steps=1, workers=1).score == 4


@pytest.mark.parametrize(
    ("create_env", "wrapper"),
    [
        (
            lambda: gymnasium.wrappers.TimeLimit(gymnasium.wrappers.NormalizeObservation(toy_games.Endless()), 5),
            "NormalizeObservation",
        ),
        (lambda: gymnasium.wrappers.vector.NormalizeReward(toy_games.four_cartpoles()), "NormalizeReward"),
        (lambda: gymnasium.wrappers.vector.DictInfoToList(toy_games.four_cartpoles()), "DictInfoToList"),
    ],
)
def test_unsupported_wrapper_raises(create_env, wrapper):
    with pytest.raises(greenroom.GreenroomError, match=f"Remove the {wrapper} wrapper"):
        train_small_run(create_env, steps=1)


def test_failing_renderer_is_called_once_and_video_is_still_written(monkeypatch, caplog):
    attempts = []

    class NeedsDisplay(toy_games.StartsAtTen):
        metadata = {"render_modes": ["rgb_array"]}

        def render(self):
            attempts.append(1)
            raise RuntimeError("no display")

    monkeypatch.setattr(single, "_failed_renderers", set())
    train_small_run(NeedsDisplay, steps=1, no_media=False)
    assert (len(attempts), Path("run/after.gif").exists(), "show its sensors" in caplog.text) == (1, True, True)


class EzPickleEnv(toy_games.Endless, gymnasium.utils.EzPickle):
    def __init__(self):
        gymnasium.utils.EzPickle.__init__(self)
        self.reward = 1

    def step(self, action):
        return np.zeros(1), self.reward, False, False, {"is_success": None}


def test_copied_instance_keeps_its_attributes_and_time_limit():
    environment = EzPickleEnv()
    environment.reward = 5
    with greenroom.Academy(gymnasium.wrappers.TimeLimit(environment, 3)) as academy:
        assert (academy.limit, academy.evaluate(greenroom.RandomBrain(), 2).score) == (3, 15)


def test_normalization_wrapper_inside_vector_environment_raises():
    wrappers = [gymnasium.wrappers.NormalizeObservation]
    with pytest.raises(GreenroomError, match="Remove the NormalizeObservation"):
        train_small_run(lambda: gymnasium.make_vec("Pendulum-v1", 2, "sync", wrappers=wrappers))


def test_misspelled_argument_of_a_forwarding_factory_raises():
    with pytest.raises(GreenroomError, match="takes no argument 'rewrad'"):
        train_small_run(lambda **kwargs: EzPickleEnv(**kwargs), game={"rewrad": 1})
