"""Converts a run's settings to an ML-Agents configuration: the inverse of `translation`."""

from collections.abc import Mapping

from greenroom.core.types import JsonObject
from greenroom.mlagents.name_mapping import INTRINSIC_REWARD_SIGNALS, rename_to_mlagents
from greenroom.training.config import resolve_config

_IMAGE_ENCODERS = {"auto": "simple", "none": "fully_connected"}


def create_mlagents_config(values: Mapping[str, object], behavior_name: str) -> JsonObject:
    config = resolve_config(values, {})
    settings = config.to_dict()
    _convert_network(settings)
    if not settings["memory"]:
        del settings["memory"], settings["sequence"]
    for name in ("schedule", "entropy_schedule", "clip_schedule"):
        if settings.get(name, "constant") != "constant":
            settings[name] = "linear"  # ML-Agents has no other decay.
    if config.run.algo == "sac":
        settings["replay"] = settings["replay"] or min(config.run.steps, 10**6)
        del settings["save_replay"], settings["signals_update_every"]
    else:
        settings["horizon"] = settings["horizon"] or settings["rollout"]
        settings["rollout"] = config.steps_per_update  # buffer_size counts the steps of all agents.
        if not settings["shared_critic"]:
            del settings["shared_critic"]
    for name in INTRINSIC_REWARD_SIGNALS:
        if signal := settings[name]:
            _convert_network(signal)
            if signal["normalize_observations"] is None:
                signal["normalize_observations"] = settings["normalize_observations"]
    if cloning := settings["cloning"]:
        cloning["fade"] = round((cloning["fade"] or 0) * config.run.steps)
        cloning["samples"] = cloning["samples"] or 0

    configuration: JsonObject = {"behaviors": {behavior_name: rename_to_mlagents(settings)}}
    if parameters := config.run.game.get("parameters"):
        configuration["environment_parameters"] = parameters
    return configuration


def _convert_network(settings: JsonObject) -> None:
    """Convert in place. All hidden layers of an ML-Agents network have the same width."""
    settings["hidden"] = {"width": max(settings["hidden"], default=64), "depth": len(settings["hidden"])}
    settings["image_encoder"] = _IMAGE_ENCODERS.get(settings["image_encoder"], settings["image_encoder"])
