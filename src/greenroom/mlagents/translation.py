"""Translates an ML-Agents configuration to Greenroom's settings."""

import math

from greenroom.algorithms.registry import PLAIN_SAC_SETTINGS
from greenroom.core.errors import GreenroomError, suggest_name
from greenroom.core.fields import Device, validate_value
from greenroom.core.types import FloatOrder, JsonObject
from greenroom.mlagents.config import BehaviorConfig, Configuration
from greenroom.mlagents.name_mapping import INTRINSIC_REWARD_SIGNALS, get_name_mapping, rename_from_mlagents

# ML-Agents hard-codes these, so the hyperparameters in its files are tuned for them.
MLAGENTS_DEFAULTS: dict[str, object] = {
    "agents": 1,
    "activation": "swish",
    "initializer": "he",
    "gradient_limit": None,
    "attention": 128,
}
MLAGENTS_PPO_DEFAULTS: dict[str, object] = {
    "action_reach": 3,
    "per_action": True,
    "recompute_advantages": True,
    "final_clip": 0.1,
    "final_entropy": 1e-5,
}
SETTINGS_KEPT_ON_RESUME = ("initializer", "normalize_returns", "align_sequences", "recompute_advantages")
"""No key of a file determines these, so a resumed run keeps the values that it was started with."""
MIN_LEARNING_RATE = 1e-30
"""Replaces a learning rate of 0, which ML-Agents allows."""
MIN_SAC_ROLLOUT_LENGTH = 64
SETTINGS_KEPT_BY_TUNED_SAC = (
    "steps", "seed", "until", "discount", "reward_scale", *INTRINSIC_REWARD_SIGNALS, "cloning", "self_play",
    "memory", "sequence", "image_encoder", "goal_conditioning",
)  # fmt: skip
"""What a file says about its task, not about its trainer."""
MIN_SEQUENCES_PER_MINIBATCH = 8


def get_behavior_config(configuration: Configuration, behavior_name: str) -> BehaviorConfig:
    if behavior := configuration.behaviors.get(behavior_name, configuration.default_settings):
        return behavior
    raise GreenroomError(
        f"The game has the behavior '{behavior_name}', which the file does not list."
        f"{suggest_name(behavior_name, configuration.behaviors)} "
        f"It lists: {', '.join(configuration.behaviors) or 'none'}. "
        "Make the Behavior Name match, or add default_settings."
    )


def get_device_name(configuration: Configuration) -> str:
    name: str = validate_value(Device, "torch_settings.device", configuration.torch_settings.device or "auto")
    return name


def get_mlagents_name(setting_name: str) -> str:
    """Return the key of an ML-Agents file that determines a setting, or `setting_name` if there is none."""
    mapping = get_name_mapping("sac") | get_name_mapping("ppo")
    paths = [path for name, path in mapping.items() if name == setting_name or name.startswith(f"{setting_name}.")]
    return " or ".join(path.rpartition(".")[2] for path in paths) or setting_name


def check_configuration(configuration: Configuration) -> None:
    """Raise if training is impossible, so that no game is started in vain."""
    if (device_name := get_device_name(configuration)) not in ("auto", "cpu"):
        from greenroom.utils.devices import find_device

        find_device(device_name, True)
    if not configuration.behaviors and configuration.default_settings is None:
        raise GreenroomError("The file lists no behavior. Add behaviors, or default_settings.")


def translate_behavior_config(
    behavior: BehaviorConfig, seed: int, until: float | None, agent_count: int = 1, float_order: FloatOrder = "auto"
) -> JsonObject:
    """Return a layer of settings. `agent_count` is the behavior's number of agents at the start."""
    settings: JsonObject = MLAGENTS_DEFAULTS | rename_from_mlagents(behavior.model_dump())
    settings |= {"seed": seed, "until": until, "learning_rate": max(settings["learning_rate"], MIN_LEARNING_RATE)}
    _convert_hidden_layers(settings)
    if not behavior.reward_signals.extrinsic:
        settings |= {"discount": 0.99, "reward_scale": 0}
    if behavior.trainer_type != "sac":
        settings |= MLAGENTS_PPO_DEFAULTS
        settings["minibatch"] = min(settings["minibatch"], settings["rollout"])
    else:
        settings |= PLAIN_SAC_SETTINGS | _get_sac_schedule(settings, agent_count)
    for name in INTRINSIC_REWARD_SIGNALS:
        if name in settings:
            _convert_hidden_layers(settings[name])
    if gail := settings.get("gail"):
        gail |= {"float_order": float_order, "pays_for_living": True}
    if cloning := settings.get("cloning"):
        cloning["float_order"] = float_order
        cloning["fade"] = cloning["fade"] / behavior.max_steps or None
        cloning["epochs"] = cloning["epochs"] or 3
        cloning["samples"] = cloning["samples"] or None
    return settings


def _get_sac_schedule(settings: JsonObject, agent_count: int) -> JsonObject:
    if settings.get("memory"):  # An update waits for a whole sequence from every agent.
        return {"agents": max(agent_count, 1), "rollout": None}
    update_interval = settings["update_every"]
    return {"rollout": math.ceil(update_interval * math.ceil(MIN_SAC_ROLLOUT_LENGTH / update_interval))}


def replace_with_tuned_sac(settings: JsonObject, agent_count: int) -> JsonObject:
    """Return the settings of `learn --algo sac`, from those of `translate_behavior_config`."""
    from greenroom.algorithms.sac_settings import SACSettings  # It imports JAX, which a session defers.

    kept = {name: settings[name] for name in SETTINGS_KEPT_BY_TUNED_SAC if name in settings}
    if not kept.get("memory"):
        return kept | {"algo": "sac", "agents": 1}
    # Long sequences need a larger minibatch to be varied. Fewer gradient steps keep the cost of a step the same.
    default_size = SACSettings().minibatch
    size = max(default_size, MIN_SEQUENCES_PER_MINIBATCH * kept["sequence"])
    return kept | {"algo": "sac", "agents": max(agent_count, 1), "minibatch": size, "update_every": size / default_size}


def _convert_hidden_layers(settings: JsonObject) -> None:
    settings["hidden"] = [settings["hidden"]["width"]] * max(settings["hidden"]["depth"], 1)
