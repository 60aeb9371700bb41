"""Settings as users type or paste them: other libraries' names, Windows paths, invisible characters, old layouts."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import run_cli

import greenroom
from greenroom import GreenroomError
from greenroom.api.training import merge_requested_settings
from greenroom.mlagents.name_mapping import get_name_mapping
from greenroom.training.config import index_settings_by_algorithm, resolve_config
from greenroom.training.config_layers import parse_overrides, read_config_file, read_settings_file
from greenroom.training.setting_names import find_setting
from greenroom.utils.yaml_io import dump_yaml


def write_file(text, name="input.yaml"):
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def check_learn_file(text, *flags):
    return greenroom.learn(write_file(text), "--check", *flags).configuration


def get_error_message(function, *arguments):
    with pytest.raises(GreenroomError) as error:
        function(*arguments)
    return str(error.value)


FOREIGN_NAMES = {
    "ppo": {
        "gamma": "discount", "ent_coef": "entropy", "n_steps": "rollout", "num_steps": "rollout", "n_epochs": "epochs",
        "batch_size": "minibatch", "buffer_size": "rollout", "num_minibatches": "minibatch", "clip_coef": "clip",
        "update_epochs": "epochs", "total_timesteps": "steps", "num_envs": "agents", "anneal_lr": "schedule",
        "policy_kwargs.net_arch": "hidden", "env_kwargs.g": "game", "curiosity.gamma": "curiosity.discount",
    },
    "sac": {
        "buffer_size": "replay", "train_freq": "rollout", "ent_coef": "entropy", "net_arch": "hidden",
        "alpha": "entropy", "q_lr": "learning_rate", "gradient_steps": "update_every",
    },
    "actor-critic": {"beta": "entropy", "max_grad_norm": "gradient_limit"},
    "clone": {"demo_path": "recording"},
}  # fmt: skip


@pytest.mark.parametrize("algo", FOREIGN_NAMES)
def test_foreign_name_error_gives_our_name(algo):
    for name, expected in FOREIGN_NAMES[algo].items():
        message = get_error_message(resolve_config, {}, parse_overrides([f"algo={algo}", f"{name}=1"]))
        assert message.startswith(f"There is no setting '{name}'. Use '{expected}':")


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_docstrings_declare_every_mlagents_name(algo):
    index = index_settings_by_algorithm()[algo]
    for name, path in get_name_mapping(algo).items():
        assert find_setting(path, index).name == re.sub(r"\.(width|depth)$", "", name), path


@pytest.mark.parametrize("name", ["vf_coef", "target_kl", "clip_range_vf", "normalize_advantage", "use_sde", "policy"])
def test_name_with_no_equivalent_gets_no_suggestion(name):
    assert get_error_message(resolve_config, {}, {name: 1}).startswith(f"There is no setting '{name}'.\nThe settings")


def test_all_unknown_names_are_explained_together():
    requested = {"algo": "actor-critic", "n_steps": 5, "gama": 1, "policy_kwargs": {"net_arch": [8]}}
    first, second, third = get_error_message(resolve_config, {}, requested).splitlines()
    assert "'rollout', a setting of ppo, not of actor-critic" in first
    assert second.endswith("Did you mean 'discount'?")
    assert "Use 'hidden'" in third


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train cartpole --n-steps 8", "Use --set rollout=VALUE"),
        ("auto cartpole --gamma=0.9", "Use --set discount=VALUE"),
        ("train pendulum --buffer-size 9 --algo sac", "Use --set replay=VALUE"),
        ("train cartpole --learning-rate 1", "Use --set learning_rate=VALUE"),
        ("train cartpole --total-timesteps 9", "Use --steps VALUE"),
        ("train cartpole --stpes 9", "Did you mean '--steps'?"),
    ],
)
def test_unknown_flag_error_gives_the_setting(arguments, expected):
    result = run_cli(*arguments.split())
    assert (result.exit_code, expected in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ("hyperparameters: {gamma: 0.9}", "reward_signals.extrinsic.gamma"),
        ("hyperparameters: {ent_coef: 0.1}", "hyperparameters.beta"),
        ("hidden_units: 8", "network_settings.hidden_units"),
    ],
)
def test_learn_error_gives_the_mlagents_key(section, expected):
    message = get_error_message(check_learn_file, f"behaviors:\n  Ball:\n    trainer_type: ppo\n    {section}")
    assert message.endswith(f"use {expected}.")


@pytest.mark.parametrize("command", [greenroom.train, greenroom.auto])
@pytest.mark.parametrize("text", ["behaviors: {Ball: {max_steps: 9}}", "Ball: {trainer: ppo}"])
def test_mlagents_file_points_to_learn(command, text):
    for call in (lambda: command("cartpole", config=write_file(text)), lambda: command("input.yaml")):
        assert get_error_message(call).endswith("greenroom learn input.yaml")


@pytest.mark.parametrize("text", ["steps: 9\nreplay: 9", "curiosity: {learning_rate: 0.1}", "game.g: 3"])
def test_settings_file_points_to_train(text):
    assert get_error_message(check_learn_file, text).endswith("greenroom train TARGET --config input.yaml")


def test_unused_setting_beside_a_saved_file_is_rejected():
    path = write_file(dump_yaml(resolve_config({"final_clip": 0.1}, {}).to_dict()))
    reference = SimpleNamespace(default_arguments={})
    assert merge_requested_settings(reference, path, ["sequence=8", "memory=4"], {})["final_clip"] == 0.1
    for overrides, keywords in ((["sequence=8"], {}), ((), {"sequence": 8})):
        assert "without memory" in get_error_message(merge_requested_settings, reference, path, overrides, keywords)


@pytest.mark.parametrize(
    "path",
    [r"Builds\new\test.exe", r"C:\Users\me", "D:\\Games\\", r"out\x64", r"..\bin", r"\\nas\t1.exe", r"a\UFFFFFFFF"],
)
def test_double_quoted_windows_path_error_names_backslashes(path):
    messages = [
        get_error_message(check_learn_file, f'env_settings:\n  env_path: "{path}"\n  seed: "1"\n'),
        get_error_message(read_config_file, write_file(f'game:\n  levels: ["{path}"]\n')),
        get_error_message(parse_overrides, [f'game.level="{path}"']),
    ]
    assert all("backslashes" in message and f"'{path}'" in message for message in messages)
    assert all("line 2" in message for message in messages[:2])
    for typed in (f"'{path}'", path, json.dumps(path)):
        assert check_learn_file(f"env_settings:\n  env_path: {typed}")["env_settings"]["env_path"] == path


def test_intended_escapes_and_non_ascii_text_are_kept():
    typed = [
        'game.map="SF\\nFG"',
        r'game.path="C:\\Jos\xE9\\a.exe"',
        "game.title=\u8ff7\u3000\u8def",
        r'game.x="\u00A0"',
    ]
    expected = {"map": "SF\nFG", "path": "C:\\Jos\xe9\\a.exe", "title": "\u8ff7\u3000\u8def", "x": "\xa0"}
    assert parse_overrides(typed) == {"game": expected}
    saved = {"game": {"text": "a\tbc\u200bd \xa0"}}
    assert read_settings_file(write_file(dump_yaml(saved))) == saved


@pytest.mark.parametrize("character", "\xa0\u200b\ufeff\u202f\u3000\u202a\xad", ids=ascii)
def test_invisible_character_is_ignored_or_named(character):
    space = character if character.isspace() else f" {character}"
    text = f"algo:{space}sac{character}\ngame:\n{space * 2}size{character}: [1,{space}2] # a{character}b\n"
    assert read_config_file(write_file(text)) == {"algo": "sac", "game": {"size": [1, 2]}}
    assert parse_overrides([f"{character}seed{character}={character}3{character}"]) == {"seed": 3}
    for text in (f"behaviors:\n  My{character}Ball: {{}}", f'env_settings:\n  env_path: "{character}Game"'):
        assert re.search(rf"line 2: .* U\+{ord(character):04X}", get_error_message(check_learn_file, text))


LEGACY_YAML = """
default:
  trainer: ppo
  batch_size: 32
  max_steps: 5.0e4
  hidden_units: 48
  use_recurrent: false
  memory_size: 16
  sequence_length: 8
  gamma: 0.9
Maze:
  use_recurrent: true
  use_curiosity: true
  curiosity_strength: 0.2
  summary_path: old
Twin: Maze
"""


def get_conversion(text, *flags):
    explanation, _, conversion = get_error_message(check_learn_file, text, *flags).partition("\n\n")
    assert "before ML-Agents Release 3" in explanation
    return conversion


def test_legacy_trainer_file_is_converted():
    configuration = check_learn_file(conversion := get_conversion(LEGACY_YAML))
    assert conversion.startswith("# Omitted, with no equivalent: summary_path\n")
    default, maze = configuration["default_settings"], configuration["behaviors"]["Maze"]
    assert maze == configuration["behaviors"]["Twin"]
    assert (maze["max_steps"], maze["hyperparameters"]["batch_size"]) == (50_000, 32)
    assert maze["network_settings"]["memory"] == {"sequence_length": 8, "memory_size": 16}
    assert (default["network_settings"]["hidden_units"], default["network_settings"]["memory"]) == (48, None)
    signals = maze["reward_signals"]
    assert (signals["extrinsic"]["gamma"], signals["curiosity"]["strength"]) == (0.9, 0.2)


@pytest.mark.parametrize("template", ["default: {{trainer: ppo, beta: 0.1}}\nArm: {}", "behaviors: {{Arm: {}}}"])
def test_legacy_behavior_inherits_nothing_that_it_replaced(template):
    text = template.format("{trainer: sac, tau: 0.5, reward_signals: {gail: {demo_path: a.demo}}}")
    arm = check_learn_file(get_conversion(text))["behaviors"]["Arm"]
    assert (arm["trainer_type"], arm["hyperparameters"]["tau"], list(arm["reward_signals"])) == ("sac", 0.5, ["gail"])


def test_legacy_curriculum_and_sampler_files_are_converted():
    curriculum = '{"measure": "progress", "thresholds": [0.4], "parameters": {"wall": [1, 3]}}'
    for path in (write_file(curriculum, "Jump.json"), write_file(f"Jump: {curriculum}", "lessons.yaml")):
        configuration = check_learn_file(get_conversion("behaviors: {}", "--curriculum", path))
        first, last = configuration["environment_parameters"]["wall"]["curriculum"]
        assert first["completion_criteria"].items() >= {"behavior": "Jump", "threshold": 0.4}.items()
        assert last["value"]["sampler_parameters"]["value"] == 3
    sampler = "resampling-interval: 50\nmass: {sampler-type: multirange_uniform, intervals: [[1, 2]]}"
    (lesson,) = check_learn_file(get_conversion(sampler))["environment_parameters"]["mass"]["curriculum"]
    assert lesson["value"]["sampler_parameters"]["intervals"] == [[1, 2]]
