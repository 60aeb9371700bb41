from pathlib import Path

import pytest
from helpers import read_latest_arrays, read_metric_rows, train_small_run

from greenroom import GreenroomError
from greenroom.algorithms.registry import get_algorithm_class
from greenroom.networks.settings import NetworkSettings
from greenroom.training.config import RunSettings, find_changed_fixed_setting, resolve_config
from greenroom.training.config_layers import read_config_file, read_settings_file

CANONICAL_YAML = (
    "steps: 1000000\nlearning_rate: 0.0003\nnormalize_returns: true\nhidden: [8, 8]\ngame:\n  gravity: 10\n"
)


def resolve_file_content(content):
    Path("settings.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve_config({}, read_config_file(Path("settings.yaml"))).to_dict()


@pytest.mark.parametrize(
    "variant",
    [
        CANONICAL_YAML.encode("utf-8-sig"),
        CANONICAL_YAML.encode("utf-16"),
        CANONICAL_YAML.replace("\n", "\r\n"),
        CANONICAL_YAML.replace("1000000", "1e6").replace("0.0003", "3e-4"),
        CANONICAL_YAML.replace("1000000", "1_000_000").replace("true", "yes"),
        CANONICAL_YAML.replace("1000000", "1M").replace("true", "True"),
        CANONICAL_YAML.replace("game:\n  gravity: 10", "game.gravity: 010"),
    ],
)
def test_encoding_and_notation_do_not_change_settings(variant):
    assert resolve_file_content(variant) == resolve_file_content(CANONICAL_YAML)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("epochs: 3\nepochs: 4\n", "line 2: 'epochs' is given twice"),
        ("game:\n\tgravity: 3\n", "line 2: YAML allows no tab"),
        ("learning\xa0rate: 3\nsteps: 9", "no-break space"),
        ("epochs:3", "space after each colon"),
        ("a: &a [*a]", "aliases"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "aliases"),
        ("a: " + "[" * 5000, "nested"),
        ("a: !!python/object/apply:os.getcwd []", "line 1"),
        ("#" * 300_000, "too large"),
        ("# caf\xe9".encode("latin-1") + b"\nepochs: 3", "UTF-8"),
        ("epochs: true", "should be a number"),
        ("steps: 1.5", "steps = 1.5"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_reports_cause(content, expected_message):
    with pytest.raises(GreenroomError, match=expected_message):
        resolve_file_content(content)


def test_flags_override_file_and_file_overrides_preset():
    Path("custom.yaml").write_text("episodes: 2\ndiscount: 0.5\nentropy: 0.1\ngame: {force: 5}")
    train_small_run("cartpole", algo="actor-critic", config="custom.yaml", set=["entropy=0.2", "game.gravity=1"])
    saved = read_settings_file(Path("run/settings.yaml"))
    assert (saved["hidden"], saved["discount"], saved["entropy"]) == ([20], 0.5, 0.2)
    assert saved["game"] == {"limit": 200, "force": 5, "gravity": 1}


def test_saved_settings_reproduce_run():
    train_small_run("pendulum", steps=5000, agents=4, seed=7, hidden=[8], learning_rate=3e-5)
    train_small_run("pendulum", "again", config="run/settings.yaml")
    assert Path("again/policy.onnx").read_bytes() == Path("run/policy.onnx").read_bytes()


UNUSED_SETTINGS = [{"sequence": 8}, {"final_clip": 0.1}, {"final_entropy": 0.1}]


@pytest.mark.parametrize("unused", UNUSED_SETTINGS, ids=str)
def test_unused_setting_is_rejected_if_user_sets_it(unused):
    with pytest.raises(GreenroomError, match=next(iter(unused))):
        resolve_config({}, unused)


@pytest.mark.parametrize("unused", UNUSED_SETTINGS, ids=str)
def test_unused_setting_is_accepted_in_saved_settings(unused):
    saved = resolve_config(unused, {}).to_dict()
    assert saved.items() >= unused.items()
    assert resolve_config({}, saved).to_dict() == saved


def test_find_changed_fixed_setting():
    saved = {"seed": 0, "hidden": [8], "steps": 100}
    assert find_changed_fixed_setting(saved, saved | {"steps": 200}) is None
    changed = saved | {"seed": 1, "hidden": [4]}
    assert find_changed_fixed_setting(saved, changed) == "seed"
    assert find_changed_fixed_setting(saved, changed, ignored={"seed"}) == "hidden"


CHANGED_VALUES = {
    "steps": 1000, "episodes": 3, "until": 1, "agents": 3, "seed": 1, "game": {"limit": 12, "force": 3},
    "reward_on_terminal": -5, "reward_on_limit": 5, "evaluations": 1, "evaluate_every_episodes": 40,
    "evaluation_episodes": 2, "final_episodes": 3, "evaluation_limit": 4,
    "hidden": [5], "activation": "relu", "initializer": "normal", "normalize_observations": False,
    "discount": 0.5, "schedule": "cosine", "gradient_limit": 1e-3, "normalize_returns": False,
    "horizon": 2, "reward_scale": -1, "action_reach": 3, "final_clip": 1e-3, "final_entropy": 1, "per_action": True,
    "shaping": {"readings": [0], "weight": 9}, "vary": {"force": 1},
    "rollout": 9, "minibatch": 16, "epochs": 2, "learning_rate": 0.1, "gae_lambda": 0.1, "clip": 1e-3,
    "clip_schedule": "linear", "entropy": 0.5, "entropy_schedule": "linear",
    "critic_learning_rate": 0.1, "target_refresh": 2,
    "align_sequences": False, "recompute_advantages": True,
    "memory": 4, "sequence": 2, "shared_critic": True, "read_as": {"state": "goal"}, "goal_conditioning": "none",
    "update_every": 4, "replay": 100, "learning_starts": 500, "tau": 0.5, "batch_norm": False,
    "final_learning_rate_ratio": 1, "actor_update_every": 1, "entropy_per_action": 0.6, "discrete_entropy_ratio": 1,
    "n_step": 2, "twin_reduction": "min",
}  # fmt: skip
TESTED_ELSEWHERE = {
    "algo",
    "seeds",
    "workers",
    "image_encoder",
    "attention",
    "encoder",
    "save_replay",
    "self_play",
    "signals_update_every",
    "background_updates",
    "curiosity",
    "rnd",
    "gail",
    "cloning",
    "device",
    "game_timeout",
}
# All algorithms use the same networks, so these are tested with one.
NETWORK_SETTING_NAMES = set(NetworkSettings.model_fields)
SETTING_CASES = [("ppo", name) for name in RunSettings.model_fields if name not in TESTED_ELSEWHERE] + [
    pytest.param(algo, name, marks=[] if algo == "ppo" else pytest.mark.long)
    for algo in ("ppo", "actor-critic", "sac")
    for name in get_algorithm_class(algo).settings_class.model_fields
    if name not in TESTED_ELSEWHERE
    and (algo == "ppo" or name not in NETWORK_SETTING_NAMES)
    and (algo, name) != ("sac", "sequence")
]
PREREQUISITES = {
    "sequence": {"memory": 4, "rollout": 8},
    "align_sequences": {"memory": 4, "sequence": 4},
    "goal_conditioning": {"read_as": {"state": "goal"}},
    "action_reach": {"scene": "pendulum"},
    "per_action": {"scene": "car"},
    "entropy_per_action": {"scene": "pendulum"},
    "final_clip": {"clip_schedule": "linear"},
    "final_entropy": {"entropy_schedule": "linear"},
}
_baselines = {}


def compute_fingerprint(run_directory, algo, scene="cartpole", **changes):
    small_run_settings = {
        "steps": 640,
        "agents": 4,
        "hidden": [4],
        "game": {"limit": 12},
        "evaluation_episodes": 1,
        "evaluations": 20,
    }
    algorithm_settings = (
        {"rollout": 8, "clip": 0.01} if algo == "ppo" else get_algorithm_class(algo).settings_class().model_dump()
    )
    algorithm_settings |= {"minibatch": 8, "learning_starts": 64} if algo == "sac" else {}
    result = train_small_run(scene, run_directory, algo=algo, **algorithm_settings | small_run_settings | changes)
    weights = [
        array.tobytes() for name, array in sorted(read_latest_arrays(run_directory).items()) if name.endswith("weights")
    ]
    return weights, [(row["step"], row.get("score")) for row in read_metric_rows(run_directory)], result.episodes


@pytest.mark.long
@pytest.mark.parametrize(("algo", "name"), SETTING_CASES)
def test_every_setting_has_an_effect(algo, name):
    if name in PREREQUISITES:
        assert compute_fingerprint(
            "changed", algo, **PREREQUISITES[name], **{name: CHANGED_VALUES[name]}
        ) != compute_fingerprint("first", algo, **PREREQUISITES[name])
        return
    if algo not in _baselines:
        _baselines[algo] = compute_fingerprint("first", algo)
        assert compute_fingerprint("second", algo) == _baselines[algo]
    assert compute_fingerprint("changed", algo, **{name: CHANGED_VALUES[name]}) != _baselines[algo]
