"""`train`, `eval`, `play` and the Gymnasium interface on Unity targets, including scenes served as Unity games."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import NOT_ON_WINDOWS, parse_last_json, read_metric_rows, run_cli
from unity_helpers import create_build, find_free_port

import greenroom
from greenroom import GreenroomError
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.core.turn import Requests
from greenroom.environments.unity.environment import UnityEnvironment
from greenroom.environments.unity.factory import UnityFactory
from greenroom.environments.unity.player import LaunchConfig

pytestmark = NOT_ON_WINDOWS


def create_scene_build(scene, options=""):
    return create_build(f"{scene}-build", f"-m greenroom serve {scene} {options}")


def test_train_then_eval_and_play_on_a_build():
    build, port_option = create_build(), ["--set", f"game.port={find_free_port()}"]
    train_options = ["--steps", "10k", "--set", "rollout=128", "--set", "action_reach=3", "--out", "run"]
    training = parse_last_json(run_cli("train", build, *train_options, *port_option, "--json").stdout)
    assert (training["scored_on"], training["score"] > 1.5) == ("recent training episodes", True)
    assert "recent training episodes" in Path("run/report.html").read_text(encoding="utf-8")
    assert "Specify the target again" in run_cli("eval", "run").stderr

    options = ["--on", build, *port_option, "--set", f"game.env_args=[-logFile, {Path('log').absolute()}]", "--json"]
    evaluation = parse_last_json(run_cli("eval", "run", "--episodes", 20, "--time-scale", 3, *options).stdout)
    assert (evaluation["episodes"], evaluation["steps"], evaluation["score"] > training["score"]) == (20, 60, True)
    assert '"time_scale": 3.0' in Path("log").read_text()
    playback = parse_last_json(run_cli("play", "run", "--episodes", 2, *options).stdout)
    assert len(playback["scores"]) == 6
    assert '"time_scale": 1.0' in Path("log").read_text()
    assert run_cli("play", "run", "--on", build, "--save", "sensors.gif", *port_option).exit_code == 0
    assert greenroom.inspect(build, set=port_option[1:])["sensors"] == {"sign": [1]}


def test_evaluating_a_game_with_several_behaviors_requires_a_behavior_name():
    game = {"port": find_free_port(), "env_args": ["--late", "1"]}
    with (
        pytest.raises(GreenroomError, match="Pick, Late. Choose one"),
        greenroom.Academy(create_build(), game=game) as academy,
    ):
        academy.evaluate(greenroom.RandomBrain(), episodes=1)
    with greenroom.Academy(create_build(), game=game | {"behavior": "Late"}, evaluation_limit=4) as academy:
        result = academy.evaluate(greenroom.RandomBrain(), episodes=1)
    assert (result.score, result.cut_episodes) == (4, 1)


def test_train_learns_every_behavior_that_is_present_at_the_start():
    build, player_arguments = create_build(), ["--second-name", "Match", "--late", "20"]
    game = {"port": find_free_port(), "env_args": player_arguments}
    result = greenroom.train(build, game=game, steps=10_000, rollout=128, action_reach=3, out="run", no_media=True)
    assert list(result.behaviors) == ["Pick", "Match"]
    assert not Path("run/Late").exists()
    for name, behavior_result in result.behaviors.items():
        assert behavior_result.score > 1.5  # A random policy's return is below 0, and the maximum is 3.
        assert greenroom.load(f"run/{name}").metadata["game"] == {"behavior": name}
    evaluation = greenroom.evaluate(
        "run/Match", on=build, episodes=8, set={f"game.{key}": value for key, value in game.items()}
    )
    assert evaluation.score > 2


def test_closing_a_view_or_a_selected_behavior_leaves_the_game_running():
    arguments = {"port": find_free_port(), "env_args": ["--second-name", "Match"], "parameters": {"mass": 2}}
    with closing(UnityFactory("unity:game", create_build(), arguments, seed=0)) as factory:
        assert (factory.behavior_names, factory.capabilities.fixed_agent_count) == (("Pick", "Match"), None)
        selected = [factory.select_behavior(name) for name in factory.behavior_names]
        assert [target.capabilities.fixed_agent_count for target in selected] == [3, 4]
        assert selected[1].arguments == {"parameters": {"mass": 2}, "behavior": "Match"}
        with pytest.raises(GreenroomError, match="no behavior 'Pik'.*Pick, Match"):
            factory.select_behavior("Pik")
        selected[1].create_environment(1).close()
        selected[1].close()
        factory.create_training_environment(1).close()
        environment = factory.create_training_environment(1)
        environment.reset(0)
        while not (turns := environment.step({})):
            pass
        assert {name: len(turn.requests.slots) for name, turn in turns.items()} == {"Pick": 3, "Match": 4}


def test_only_evaluation_receives_empty_turns():
    arguments = {"port": find_free_port(), "env_args": ["--late", "1"], "behavior": "Late"}
    with closing(UnityFactory("unity:game", create_build(), arguments, seed=0)) as factory:
        # `Late` requests a decision on the first step, and then on every second one.
        training_environment, evaluation_environment = (
            factory.create_training_environment(1),
            factory.create_environment(1),
        )
        assert training_environment.step({}) == {}
        while not training_environment.step({}):
            pass
        assert len(evaluation_environment.step({})[DEFAULT_BEHAVIOR].requests.slots) == 0


def test_from_environment_selects_late_behaviors_and_does_not_close_the_game():
    config = LaunchConfig(
        program=create_build(), port=find_free_port(), log_directory=Path("logs"), arguments=("--late", "3")
    )
    with UnityEnvironment(config) as environment:
        environment.reset(0)
        factory = UnityFactory.from_environment("unity:game", environment)
        factory.close()
        while "Late" not in environment.specs:
            environment.step({})
        selected = factory.select_behavior("Late")
    assert (selected.arguments, selected.capabilities.fixed_agent_count) == ({"behavior": "Late"}, None)
    assert selected.spaces.spec == environment.specs["Late"]


def test_model_scores_the_same_on_a_scene_and_over_grpc():
    greenroom.train("car", steps=60_000, out="run", no_media=True)
    direct = greenroom.evaluate("run", episodes=200)
    build = create_scene_build("car", "--agents 50")
    served = greenroom.evaluate("run", on=build, episodes=200, set={"game.port": find_free_port()})
    assert served.score == pytest.approx(direct.score, abs=0.3)
    assert served.steps == pytest.approx(direct.steps, rel=0.15)


def test_served_scene_receives_parameters_and_lessons():
    lessons = [{"value": 2, "until": {"progress": 0.4}}, 4]
    game = {"port": find_free_port(), "num_areas": 2, "parameters": {"limit": 5}}
    probes_file = Path(__file__).parent.with_name("probes.py")
    build = create_build("constant-reward", f'-m greenroom serve "{probes_file}:ConstantRewardScene"')
    result = greenroom.train(build, game=game, vary={"reward": lessons}, steps=10_000, out="run", no_media=True)
    returns = [row["return"] for row in read_metric_rows() if "return" in row]
    assert (returns[0], returns[-1], result.score) == (10, 20, 20)
    assert "agents: 24" in Path("run/settings.yaml").read_text()


def test_unity_game_as_a_gymnasium_vector_environment():
    with closing(greenroom.UnityVectorEnv(create_build(), port=find_free_port())) as environment:
        observations, infos = environment.reset()
        assert (environment.num_envs, infos["action_mask"].tolist()) == (3, [[1, 1, 0]] * 3)
        for step in range(1, 10):
            assert environment.observation_space.contains(observations)
            actions = observations / 2 + np.array([[0], [0.25], [0]], np.float32), (observations[:, 0] > 0).astype(int)
            observations, rewards, terminated, truncated, infos = environment.step(actions)
            assert rewards.tolist() == [1, 0.75, 1]
            assert (terminated.tolist(), truncated.any()) == ([step % 3 == 0] * 3, False)
            assert ("final_obs" in infos) == (step % 3 == 0)


def test_serve_reports_a_missing_trainer_and_a_target_that_is_not_a_scene():
    assert "No trainer answered" in run_cli("serve", "line", "--mlagents-port", find_free_port(), "--wait", 0.3).stderr
    assert "not a scene" in run_cli("serve", "CartPole-v1").stderr


def test_mlagents_models_run_and_keep_a_recurrent_state_per_agent(samples):
    for file in sorted(samples.glob("onnx/*.onnx")):
        model, rng = greenroom.load(file), np.random.default_rng(0)
        observations = tuple(
            np.repeat(rng.random((1, *sensor.shape), np.float32), 2, 0) for sensor in model.spec.sensors
        )
        requests = Requests(np.array([3, 7]), observations, np.zeros(2), np.ones((2, model.spec.choices), bool))
        assert len(model.spaces.decode(model.decide(requests))) == 2
        if "recurrent" in file.name:
            assert any(node.op_type == "LSTM" for node in onnx.load(file).graph.node)
            model.reset_recurrent_state([7])
            state_after_one_step = model._memory_by_slot[3]
            model.decide(requests)
            assert np.allclose(model._memory_by_slot[7], state_after_one_step, atol=1e-6)
            assert not np.allclose(model._memory_by_slot[3], state_after_one_step, atol=1e-6)


def test_script_exits_without_closing_its_game():
    constructor = f"greenroom.UnityVectorEnv({str(create_build())!r}, port={find_free_port()})"
    script = f"import greenroom; environment = {constructor}; environment.reset()"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
