"""Whole `learn` runs against fake builds and a fake Editor."""

import json
import re
import signal
from pathlib import Path

import pytest
import yaml
from helpers import (
    NOT_ON_WINDOWS,
    list_checkpoints,
    parse_last_json,
    read_events,
    read_latest_arrays,
    read_metric_rows,
    run_cli,
)
from unity_helpers import create_build, find_free_port, is_alive, read_player_log

import greenroom
from greenroom import GreenroomError
from greenroom.environments.unity import server
from greenroom.training.inventory import INVENTORY_NAME

pytestmark = NOT_ON_WINDOWS
PICK = Path("results/ppo/Pick")


def write_config(name="Pick", top_level=None, **changes):
    hyperparameters = {"batch_size": 64, "buffer_size": 256, "learning_rate": 3e-3}
    behavior = {"trainer_type": "ppo", "hyperparameters": hyperparameters, "network_settings": {"hidden_units": 16}}
    behavior |= {"max_steps": 1500, "summary_freq": 500} | changes
    Path("c.yaml").write_text(yaml.safe_dump({"behaviors": {name: behavior}} | (top_level or {})))


def create_argv(*flags, game=()):
    return [
        "c.yaml",
        "--env",
        create_build(),
        "--base-port",
        find_free_port(),
        "--no-media",
        *flags,
        "--env-args",
        *map(str, game),
    ]


def run_learn(*flags, game=()):
    return greenroom.learn(*create_argv(*flags, game=game))


def assert_saved_and_no_player_left():
    assert greenroom.inspect("results/ppo/Pick.onnx")["problems"] == []
    assert list_checkpoints(PICK)
    assert not is_alive(read_player_log()[0]["pid"])


@pytest.mark.parametrize("threaded", [False, True])
def test_learn_trains_and_leaves_the_mlagents_layout(threaded):
    write_config(max_steps=6000, checkpoint_interval=1000, keep_checkpoints=2, threaded=threaded)
    result = run_cli(
        "learn",
        *[argument for argument in create_argv("--json", "--seed", 5, "--no-graphics") if argument != "--no-media"],
    )
    assert result.exit_code == 0, result.output
    assert "Pick. Step: 500. Time Elapsed: " in result.stdout
    learned = parse_last_json(result.stdout)["behaviors"]["Pick"]
    assert (learned["scored_on"], learned["score"] > 1.5) == ("recent training episodes", True)
    for model in ("results/ppo/Pick.onnx", "results/ppo/Pick/best.onnx", "results/ppo"):
        amount, choice = greenroom.load(model).act([-1], mask=[1, 1, 0])
        assert (amount[0], choice) == (pytest.approx(-0.5, abs=0.15), 0)

    status = json.loads(Path("results/ppo/run_logs/training_status.json").read_text())["Pick"]
    assert sorted(map(str, PICK.glob("Pick-*.onnx"))) == [item["file_path"] for item in status["checkpoints"]]
    assert [item["steps"] // 1000 for item in status["checkpoints"]] == [5, 6]
    assert greenroom.learn("results/ppo/configuration.yaml", "--check").configuration["env_settings"]["seed"] == 5
    assert all(Path("results/ppo", name).is_file() for name in ("report.html", "run_logs/timers.json"))
    log = read_player_log()
    assert log[0]["argv"][:3] == ["-nographics", "-batchmode", "--mlagents-port"]
    assert (log[1]["seed"], log[2], log[-1]) == (5, {"time_scale": 20}, {"quit": True})

    logged = {value.tag: value for event in read_events(PICK) if event.step == 1000 for value in event.summary.value}
    assert logged.keys() >= {
        *("Environment/Cumulative Reward", "Environment/Cumulative Reward_hist", "Policy/Entropy", "Policy/Beta"),
        *("Policy/Epsilon", "Policy/Learning Rate", "Policy/Extrinsic Reward", "Policy/Extrinsic Value Estimate"),
        *("Losses/Policy Loss", "Losses/Value Loss", "d_hist"),
    }
    assert [logged[tag].simple_value for tag in ("Environment/Episode Length", "a", "b")] == [2, 2, 3]
    assert logged["c"].simple_value > 100
    assert 0.17 < logged["Policy/Epsilon"].simple_value < 0.2


def test_players_step_independently_and_a_late_behavior_is_trained_and_waited_for():
    write_config(
        top_level={
            "default_settings": {
                "trainer_type": "ppo",
                "max_steps": 600,
                "hyperparameters": {"buffer_size": 128, "batch_size": 32},
            }
        }
    )
    result = run_learn("--num-envs", 2, "--num-areas", 4, "--seed", 1, game=["--late", 50])
    assert {name: item.ended for name, item in result.behaviors.items()} == {"Pick": "budget", "Late": "budget"}
    assert 1500 <= result.behaviors["Pick"].steps < 1800
    assert result.behaviors["Late"].score is None
    assert [read_player_log(index)[1] for index in (0, 1)] == [{"seed": 1, "areas": 4}, {"seed": 2, "areas": 4}]
    assert greenroom.report("results/ppo") == Path("results/ppo/report.html")


def create_lesson(value, **criteria):
    return {"name": f"at {value}", "value": value} | (
        {"completion_criteria": {"behavior": "Pick", **criteria}} if criteria else {}
    )


def test_lessons_reach_the_game_and_a_resume_loses_nothing(caplog):
    sampled = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 3, "max_value": 4}}
    lessons = [
        create_lesson(1, measure="progress", threshold=0.2),
        create_lesson(2, threshold=-5, min_lesson_length=200, require_reset=True),
        create_lesson(sampled, threshold=100),
        create_lesson(9),
    ]
    parameters = {"environment_parameters": {"wind": {"curriculum": lessons}, "mass": 6}}
    write_config(top_level=parameters, max_steps=2000)
    first = run_learn().behaviors["Pick"]
    sent = [event for event in read_player_log() if event.get("parameter") == "wind"]
    assert [event.get("value") or event["uniform"] for event in sent] == [1, 2, [3, 4]]
    assert [message for message in caplog.messages if message.startswith("Parameter")] == [
        "Parameter 'wind' is in lesson 'at 1' and has the value 1.",
        "Parameter 'wind' is in lesson 'at 2' and has the value 2.",
        f"Parameter 'wind' is in lesson 'at {sampled}' and has the value uniform [3.0, 4.0].",
    ]
    assert sent[1]["step"] * 3 > 400 and (sent[2]["step"] - sent[1]["step"]) * 3 >= 600
    assert [event["reset"] for event in read_player_log() if "reset" in event] == [1, sent[2]["step"] + 1]
    assert sum(event.get("parameter") == "mass" for event in read_player_log()) == 1
    updates = read_latest_arrays(PICK)["train_state/actor_optimizer_state/count"]

    with pytest.raises(GreenroomError, match="--resume"):
        run_learn()
    write_config(top_level=parameters, max_steps=3000, network_settings={"hidden_units": 8})
    with pytest.raises(GreenroomError, match="hidden_units or num_layers has changed"):
        run_learn("--resume")
    write_config(top_level=parameters, max_steps=3000)
    second = run_learn("--resume").behaviors["Pick"]
    assert [(e["step"], e["uniform"]) for e in read_player_log() if e.get("parameter") == "wind"] == [(0, [3, 4])]
    assert 3000 <= second.steps < 3300
    # A resume measures the score again, so it can fall by sampling error.
    assert second.score > first.score - 3 * (first.standard_error + second.standard_error)
    assert updates < read_latest_arrays(PICK)["train_state/actor_optimizer_state/count"] < 2 * updates
    steps = [row["step"] for row in read_metric_rows(PICK)]
    assert steps == sorted(set(steps)) and {500, 2500} <= set(steps)


def test_until_initialize_from_force_and_inference():
    write_config(max_steps=10**6)
    assert run_learn("--until", 1.5).behaviors["Pick"].ended == "until"
    before = {path: path.read_bytes() for path in Path("results/ppo").rglob("*") if path.is_file()}

    summaries = []

    def interrupt_at_first_summary(line):
        summaries.append(line)
        signal.raise_signal(signal.SIGINT)

    assert (
        greenroom.learn(*create_argv("--inference", "--resume"), on_summary=interrupt_at_first_summary).ended
        == "interrupted"
    )
    assert summaries[0].endswith("Not Training.")
    assert float(summaries[0].split("Mean Reward: ")[1][:4]) > 1.2
    assert {path: path.read_bytes() for path in Path("results/ppo").rglob("*") if path.is_file()} == before

    write_config(max_steps=300)
    initialized = run_learn("--initialize-from", "ppo", "--run-id", "second").behaviors["Pick"]
    assert initialized.score > 1.2 and initialized.steps < 600
    write_config(max_steps=300, init_path=str(max(PICK.glob("Pick-*.safetensors"))))
    assert run_learn("--run-id", "third").behaviors["Pick"].score > 1.2
    write_config(max_steps=300)
    assert run_learn("--force").behaviors["Pick"].score < 0.8
    assert len(list(PICK.glob("Pick-*.onnx"))) == 1


@pytest.mark.parametrize("flags", [["--resume"], ["--force"], ["--initialize-from", "ppo", "--run-id", "new"]])
@pytest.mark.parametrize("file", ["Pick/checkpoint.pt", "Pick.onnx"])
def test_mlagents_run_is_rejected_and_left_untouched(flags, file):
    write_config()
    PICK.mkdir(parents=True)
    (PICK.parent / file).write_bytes(b"theirs")
    with pytest.raises(GreenroomError, match="a run of mlagents-learn"):
        run_learn(*flags)
    assert {path.name for path in Path("results").rglob("*")} == {"ppo", "Pick", Path(file).name}


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (["--fault", "never connects"], "started, but did not connect within 3 s"),
        (["--fault", "version"], "speaks protocol 2.0.0"),
        (["--fault", "no agents"], "no agent asked for a decision"),
        (["--fault", "crash"], "(?s)exited with status 7 before any agent.*Player-0.log.*injected_fault"),
        (["--name", "Pickle"], "'Pickle', which the file does not list. Did you mean 'Pick'"),
        (["--name", "../out"], "cannot be a directory name"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_failed_start_names_its_stage_and_the_run_id_stays_free(game, message):
    write_config()
    with pytest.raises(GreenroomError, match=message):
        run_learn("--timeout-wait", 3, game=game)
    assert not is_alive(read_player_log()[0]["pid"])
    assert {path.name for path in Path("results/ppo").iterdir()} <= {"run_logs", ".lock", INVENTORY_NAME}


def test_build_that_is_missing_or_not_executable_and_a_run_id_that_escapes():
    write_config()
    with pytest.raises(GreenroomError, match="no Unity build"):
        greenroom.learn("c.yaml", "--env", "absent")
    create_build().chmod(0o644)
    with pytest.raises(GreenroomError, match="chmod"):
        greenroom.learn("c.yaml", "--env", "game")
    with pytest.raises(GreenroomError, match="outside"):
        greenroom.learn("c.yaml", "--run-id", "../up")


@pytest.mark.parametrize(
    ("fault", "notice"),
    [
        ("crash", "exited with status 7"),
        ("hang", "stopped answering"),
        ("garbage", "not ML-Agents' protocol"),
        ("huge", "over the limit"),
    ],
)
def test_player_that_fails_is_restarted(fault, notice, caplog, monkeypatch):
    monkeypatch.setattr(server, "MAX_MESSAGE_BYTES", 2**20)
    write_config(top_level={"environment_parameters": {"mass": 6}})
    result = run_learn("--timeout-wait", 4, game=["--fault", fault, "--after", 100, "--once", "fault-marker"])
    assert result.ended == "finished"
    assert notice in caplog.text and "Restarting" in caplog.text
    assert {"parameter": "mass", "step": 0, "value": 6} in read_player_log()
    assert {row["length"] for row in read_metric_rows(PICK) if "length" in row} == {3}
    assert_saved_and_no_player_left()


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ([], "restarts_rate_limit_n = 1"),
        (["--restarts-rate-limit-n", -1, "--max-lifetime-restarts", 2], "max_lifetime_restarts = 2"),
    ],
)
def test_final_crash_leaves_a_checkpoint_and_a_model(flags, limit):
    write_config(max_steps=10**6)
    with pytest.raises(GreenroomError, match=f"(?s){limit} allows no restart.*injected_fault"):
        run_learn(*flags, game=["--fault", "crash", "--after", 200])
    assert greenroom.load("results/ppo/Pick.onnx").metadata["steps"] > 900
    assert greenroom.inspect(PICK)["ended"] == "interrupted"
    assert_saved_and_no_player_left()


def test_nan_from_the_game_stops_the_run():
    write_config()
    with pytest.raises(GreenroomError, match="NaN or an infinity in"):
        run_learn(game=["--fault", "nan", "--after", 200])
    assert_saved_and_no_player_left()


def test_ctrl_c_saves_and_leaves_no_player(start_cli):
    write_config(max_steps=10**8)
    process = start_cli("learn", *create_argv("--json"))
    assert "Step: 500" in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate(timeout=30)
    assert (process.returncode, parse_last_json(stdout)["ended"]) == (130, "interrupted")
    assert re.fullmatch(r"[^\n]*The player on port \d+ has connected\.\n", stderr)
    assert read_player_log()[-1] == {"quit": True}
    assert_saved_and_no_player_left()


def test_sac_with_memory_learns_and_keeps_its_replay_buffer_if_asked():
    hyperparameters = {
        "batch_size": 32,
        "learning_rate": 0.01,
        "save_replay_buffer": True,
        "init_entcoef": 0.1,
        "steps_per_update": 2,
    }
    network = {"hidden_units": 16, "memory": {"memory_size": 16, "sequence_length": 4}}
    write_config(trainer_type="sac", hyperparameters=hyperparameters, network_settings=network)
    assert run_learn().behaviors["Pick"].score > 1
    assert_saved_and_no_player_left()
    kept = read_latest_arrays(PICK)["train_state/replay/0"]
    write_config(trainer_type="sac", hyperparameters=hyperparameters, network_settings=network, max_steps=2000)
    run_learn("--resume")
    assert len(kept) > 300 and (read_latest_arrays(PICK)["train_state/replay/0"][: len(kept)] == kept).all()
    assert {"Losses/Q1 Loss", "Policy/Discrete Entropy Coeff"} < {
        v.tag for event in read_events(PICK) for v in event.summary.value
    }


def test_algo_sac_replaces_the_trainer_and_keeps_the_task():
    write_config(reward_signals={"extrinsic": {"gamma": 0.5}}, max_steps=1700)
    assert run_learn("--algo", "sac").behaviors["Pick"].score > 1
    saved = yaml.safe_load((PICK / "settings.yaml").read_text())
    expected = {"algo": "sac", "batch_norm": True, "hidden": [128, 128], "discount": 0.5, "steps": 1700}
    assert saved.items() >= expected.items()
    with pytest.raises(GreenroomError, match="trained with --algo sac"):
        run_learn("--resume")


def test_two_behaviors_play_each_other_in_turn_and_are_rated():
    write_config(self_play={"save_steps": 400, "team_change": 500, "swap_steps": 100}, max_steps=1000)
    both = dict.fromkeys(["Left", "Right"], yaml.safe_load(Path("c.yaml").read_text())["behaviors"]["Pick"])
    Path("c.yaml").write_text(yaml.safe_dump({"behaviors": both}))
    game, lines = create_build("rally", "-m greenroom serve rally --behavior Left,Right"), []
    result = greenroom.learn(
        "c.yaml", "--env", game, "--base-port", find_free_port(), "--no-media", on_summary=lines.append
    )
    status = json.loads(Path("results/ppo/run_logs/training_status.json").read_text())
    assert min(item.steps for item in result.behaviors.values()) >= 1000
    assert status["Left"]["elo"] != 1200 != status["Right"]["elo"]
    assert all("ELO: " in line for line in lines)


def test_threaded_run_learns_from_its_last_batch():
    write_config(max_steps=256, threaded=True)
    run_learn()
    assert read_latest_arrays(PICK)["train_state/actor_optimizer_state/count"] == 3 * 256 // 64
