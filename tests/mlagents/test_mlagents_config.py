"""`learn --check`: ML-Agents' YAML and flags, read by the rules of its trainer."""

import json
from pathlib import Path

import pytest
from helpers import parse_last_json, run_cli

import greenroom
from greenroom import GreenroomError
from greenroom.mlagents import translation
from greenroom.mlagents.flags import parse_arguments
from greenroom.training.config import resolve_config

MINIMAL_YAML = """behaviors:
  Ball:
    trainer_type: ppo
    max_steps: 500000
    hyperparameters:
      learning_rate: 0.001
"""


def resolve_yaml(text=MINIMAL_YAML, *flags):
    Path("c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return greenroom.learn("c.yaml", "--check", *flags).configuration


def test_sample_files_resolve_as_in_official_trainer(samples):
    files = json.loads((samples / "expected.json").read_text())["yaml"]
    assert len(files) > 50
    for name, expected in files.items():
        assert expected["accepted"]
        resolved = {
            behavior: {
                **{key: behavior_config[key] for key in ("trainer_type", "max_steps")},
                **{
                    key: behavior_config["hyperparameters"][key]
                    for key in ("batch_size", "buffer_size", "learning_rate")
                },
                "hidden_units": behavior_config["network_settings"]["hidden_units"],
                "gamma": behavior_config["reward_signals"].get("extrinsic", {}).get("gamma"),
                "gamma_by_signal": {
                    signal: values["gamma"] for signal, values in behavior_config["reward_signals"].items()
                },
            }
            for behavior, behavior_config in greenroom.learn(samples / name, "--check")
            .configuration["behaviors"]
            .items()
        }
        assert resolved == expected["behaviors"], name


@pytest.mark.parametrize(
    "variant",
    [
        MINIMAL_YAML.encode("utf-8-sig"),
        MINIMAL_YAML.encode("utf-16"),
        MINIMAL_YAML.replace("\n", "\r\n"),
        MINIMAL_YAML.replace("500000", "5e5").replace("0.001", "1e-3"),
        MINIMAL_YAML.replace("500000", "'5.0e5'"),
        MINIMAL_YAML.replace("max_steps: 500000", "max_steps: 7\n    max_steps: 500_000"),
    ],
)
def test_encoding_and_notation_do_not_change_configuration(variant):
    assert resolve_yaml(variant) == resolve_yaml()


def test_check_output_round_trips():
    text = (
        MINIMAL_YAML + "environment_parameters:\n  wind: {sampler_type: multirangeuniform, "
        "sampler_parameters: {intervals: [!!python/tuple [1, 2]]}}"
    )
    first = resolve_yaml(text, "--seed", "3")
    assert parse_last_json(run_cli("learn", "c.yaml", "--check", "--json", "--seed=3").stdout) == first
    assert resolve_yaml(run_cli("learn", "c.yaml", "--check", "--seed", "3").stdout) == first
    assert first["environment_parameters"]["wind"]["curriculum"][0]["value"]["sampler_parameters"]["intervals"] == [
        [1, 2]
    ]
    assert not Path("results").exists()


def test_default_settings_are_completed_before_merging():
    resolved = resolve_yaml(
        "default_settings: &base\n  trainer_type: ppo\n  hyperparameters: {beta: 0.5}\n"
        "behaviors:\n  A:\n    hyperparameters: {learning_rate_schedule: constant}\n    reward_signals: {rnd: {}}\n"
        "  B:\n    <<: *base\n    even_checkpoints: true\n"
    )["behaviors"]
    assert (resolved["A"]["hyperparameters"]["beta"], resolved["A"]["hyperparameters"]["beta_schedule"]) == (
        0.5,
        "linear",
    )
    assert list(resolved["A"]["reward_signals"]) == ["extrinsic", "rnd"]
    assert resolved["B"]["checkpoint_interval"] == 100_000


def test_without_default_settings_schedules_follow_learning_rate_and_signals_replace_extrinsic():
    resolved = resolve_yaml(
        MINIMAL_YAML + "      learning_rate_schedule: constant\n    reward_signals: {curiosity: {encoding_size: 32}}"
    )
    ball = resolved["behaviors"]["Ball"]
    assert ball["hyperparameters"]["beta_schedule"] == ball["hyperparameters"]["epsilon_schedule"] == "constant"
    assert list(ball["reward_signals"]) == ["curiosity"]
    assert ball["reward_signals"]["curiosity"]["network_settings"]["hidden_units"] == 32


def test_flags_override_file():
    text = (
        MINIMAL_YAML + "checkpoint_settings: {resume: true, run_id: 7}\nengine_settings: {no_graphics: true, width: 5}"
    )
    flags = ["--initialize-from", "old", "--width=9", "--determ", "--env", "game", "--env-args", "--json", "-x", "1"]
    resolved = resolve_yaml(text, *flags)
    assert [resolved["checkpoint_settings"][key] for key in ("resume", "initialize_from", "run_id")] == [
        False,
        "old",
        "7",
    ]
    assert (resolved["engine_settings"]["no_graphics"], resolved["engine_settings"]["width"]) == (True, 9)
    assert resolved["env_settings"]["env_args"] == ["--json", "-x", "1"]
    assert resolved["behaviors"]["Ball"]["network_settings"]["deterministic"]
    assert resolve_yaml(text, "--resume", "--initialize-from", "old")["checkpoint_settings"]["initialize_from"] is None


def test_ignored_key_logs_warning(caplog):
    assert resolve_yaml(MINIMAL_YAML + "    network_settings:\n      hiden_units: 3\n") == resolve_yaml()
    assert "line 8: behaviors.Ball.network_settings.hiden_units" in caplog.text
    assert "Did you mean 'hidden_units'" in caplog.text


CURRICULUM_YAML = (
    "environment_parameters:\n  wind:\n    curriculum:\n    - {name: a, value: 1}\n    - {name: b, value: 2}\n"
)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (
            MINIMAL_YAML + "      bach_size: 3",
            "line 7: behaviors.Ball.hyperparameters.bach_size is not a setting. Did you mean 'batch_size'",
        ),
        (MINIMAL_YAML + "      lambd: 2", "line 7: behaviors.Ball.hyperparameters.lambd = 2 should be less"),
        (MINIMAL_YAML + "    time_horizon: many", "line 7: behaviors.Ball.time_horizon = many"),
        (MINIMAL_YAML + "curriculum: {}", "line 7: curriculum is not a setting"),
        (MINIMAL_YAML + "  Other:\n", "line 7: behaviors.Other must have settings"),
        (
            MINIMAL_YAML + "    reward_signals:\n      extrinsic:\n",
            "line 7: behaviors.Ball.reward_signals has nothing under extrinsic",
        ),
        (MINIMAL_YAML + "    reward_signals: {gail: {}}", "gail.demo_path is missing"),
        (MINIMAL_YAML + "    reward_signals: {extrinsic: {gama: 1}}", "Did you mean 'gamma'"),
        (MINIMAL_YAML.replace("    trainer_type: ppo\n", ""), "line 4: .* needs a trainer_type"),
        (MINIMAL_YAML.replace("ppo", "sac") + "default_settings: {}", "hyperparameters.beta is not a setting"),
        (
            MINIMAL_YAML + "    init_path: !!python/object/apply:os.getcwd []",
            "line 7: tags such as !!python are never run",
        ),
        (MINIMAL_YAML + "\tthreaded: true", "line 7: YAML allows no tab"),
        (MINIMAL_YAML + CURRICULUM_YAML, "line 10: .*curriculum.0 has no completion_criteria"),
        (MINIMAL_YAML + "env_settings: {num_envs: 2}", "needs a build"),
    ],
    ids=lambda value: value[-25:],
)
def test_error_reports_line_and_key(text, expected_message):
    with pytest.raises(GreenroomError, match=expected_message):
        resolve_yaml(text)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [(["--run_id=x"], "Did you mean '--run-id'"), (["--num-envs", "0"], "--num-envs = 0")],
)
def test_invalid_flag_is_reported(flags, expected_message):
    with pytest.raises(GreenroomError, match=expected_message):
        resolve_yaml(MINIMAL_YAML, *flags)


def test_missing_device_is_reported_before_game_starts():
    resolve_yaml(MINIMAL_YAML + "torch_settings: {device: cuda}")
    with pytest.raises(GreenroomError, match="cuda"):
        greenroom.learn("c.yaml")
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("setting_name", "expected"),
    [
        ("algo", "trainer_type"),
        ("hidden", "hidden_units or num_layers"),
        ("memory", "memory_size"),
        ("entropy", "beta"),
        ("activation", "activation"),
    ],
)
def test_get_mlagents_name(setting_name, expected):
    assert translation.get_mlagents_name(setting_name) == expected


def test_every_behavior_of_every_sample_file_translates(samples):
    expected = json.loads((samples / "expected.json").read_text())["yaml"]
    for name in (name for name, reference in expected.items() if reference["accepted"]):
        for behavior in parse_arguments([str(samples / name)]).configuration.behaviors.values():
            config = resolve_config(translation.translate_behavior_config(behavior, 0, None, 12), {}).resolve(None)
            assert (config.run.algo, config.algorithm.minibatch) == (
                behavior.trainer_type,
                behavior.hyperparameters.batch_size,
            )
