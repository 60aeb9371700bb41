"""The mapping between Greenroom's setting names and those of an ML-Agents behavior, used in both directions.

Names are dotted paths. Only the names are mapped here: `translation` and `config_writer` convert the values whose
meaning differs. `hidden.width` and `hidden.depth` stand for the list `hidden`.
"""

from collections.abc import Iterable
from functools import reduce
from operator import getitem

from greenroom.core.types import JsonObject

INTRINSIC_REWARD_SIGNALS = ("curiosity", "rnd", "gail")

_NETWORK_NAMES = {
    "normalize_observations": "network_settings.normalize",
    "hidden.width": "network_settings.hidden_units",
    "hidden.depth": "network_settings.num_layers",
    "image_encoder": "network_settings.vis_encode_type",
}
_REWARD_SIGNAL_NAMES = {"discount": "gamma", "strength": "strength", "learning_rate": "learning_rate", **_NETWORK_NAMES}
_COMMON_NAMES = {
    "algo": "trainer_type",
    "minibatch": "hyperparameters.batch_size",
    "learning_rate": "hyperparameters.learning_rate",
    "schedule": "hyperparameters.learning_rate_schedule",
    **_NETWORK_NAMES,
    "goal_conditioning": "network_settings.goal_conditioning_type",
    "memory": "network_settings.memory.memory_size",
    "sequence": "network_settings.memory.sequence_length",
    "discount": "reward_signals.extrinsic.gamma",
    "reward_scale": "reward_signals.extrinsic.strength",
    **{
        f"{signal}.{name}": f"reward_signals.{signal}.{mlagents_name}"
        for signal in INTRINSIC_REWARD_SIGNALS
        for name, mlagents_name in _REWARD_SIGNAL_NAMES.items()
    },
    "gail.recording": "reward_signals.gail.demo_path",
    "gail.use_actions": "reward_signals.gail.use_actions",
    "gail.use_vail": "reward_signals.gail.use_vail",
    "steps": "max_steps",
}
_PPO_NAMES = {
    "rollout": "hyperparameters.buffer_size",
    "epochs": "hyperparameters.num_epoch",
    "gae_lambda": "hyperparameters.lambd",
    "entropy": "hyperparameters.beta",
    "entropy_schedule": "hyperparameters.beta_schedule",
    "clip": "hyperparameters.epsilon",
    "clip_schedule": "hyperparameters.epsilon_schedule",
    "shared_critic": "hyperparameters.shared_critic",
    "horizon": "time_horizon",
}
_SAC_NAMES = {
    "replay": "hyperparameters.buffer_size",
    "learning_starts": "hyperparameters.buffer_init_steps",
    "tau": "hyperparameters.tau",
    "update_every": "hyperparameters.steps_per_update",
    "entropy": "hyperparameters.init_entcoef",
    "save_replay": "hyperparameters.save_replay_buffer",
    "signals_update_every": "hyperparameters.reward_signal_steps_per_update",
}
_OPTIONAL_SECTION_NAMES = {
    "self_play.save_steps": "self_play.save_steps",
    "self_play.team_change": "self_play.team_change",
    "self_play.swap_steps": "self_play.swap_steps",
    "self_play.window": "self_play.window",
    "self_play.latest_share": "self_play.play_against_latest_model_ratio",
    "self_play.first_rating": "self_play.initial_elo",
    "cloning.recording": "behavioral_cloning.demo_path",
    "cloning.strength": "behavioral_cloning.strength",
    "cloning.fade": "behavioral_cloning.steps",
    "cloning.samples": "behavioral_cloning.samples_per_update",
    "cloning.minibatch": "behavioral_cloning.batch_size",
    "cloning.epochs": "behavioral_cloning.num_epoch",
}


def get_name_mapping(trainer_type: str) -> dict[str, str]:
    """Return ML-Agents' path for each of Greenroom's."""
    return _COMMON_NAMES | (_SAC_NAMES if trainer_type == "sac" else _PPO_NAMES) | _OPTIONAL_SECTION_NAMES


def rename_to_mlagents(settings: JsonObject) -> JsonObject:
    return _copy_paths(settings, get_name_mapping(settings["algo"]).items())


def rename_from_mlagents(behavior: JsonObject) -> JsonObject:
    mapping = get_name_mapping(behavior["trainer_type"])
    return _copy_paths(behavior, zip(mapping.values(), mapping, strict=True))


def _copy_paths(source: JsonObject, path_pairs: Iterable[tuple[str, str]]) -> JsonObject:
    """Copy each (source path, target path) to a new dictionary. A missing key or a null section is skipped."""
    target: JsonObject = {}
    for source_path, target_path in path_pairs:
        try:
            value = reduce(getitem, source_path.split("."), source)
        except (KeyError, TypeError):
            continue
        *section_names, key = target_path.split(".")
        section = target
        for name in section_names:
            section = section.setdefault(name, {})
        section[key] = value
    return target
