"""Recognizes the trainer, curriculum and sampler files from before ML-Agents Release 3, and converts them."""

from collections.abc import Mapping
from pathlib import Path

from greenroom.core.errors import GreenroomError
from greenroom.core.types import JsonObject
from greenroom.mlagents import config
from greenroom.utils.yaml_io import dump_yaml

_FLAT_KEYS = {
    "trainer", "use_recurrent", "use_curiosity", "gamma", "max_steps", "time_horizon", "summary_freq", "reward_signals",
    *config.PPOHyperparameters.model_fields, *config.SACHyperparameters.model_fields, *config.Network.model_fields,
}  # fmt: skip


def check_not_legacy(values: JsonObject, path: Path | None) -> None:
    """Raise an error that ends with the converted file, if `values` has one of the old layouts."""
    omitted: list[str] = []
    sections = {name: section for name, section in values.items() if isinstance(section, dict)}
    remedy = "Add this conversion to your trainer file"
    if any("thresholds" in section for section in (values, *sections.values())):
        curricula = {Path(path or "").stem: values} if "thresholds" in values else sections  # JSON, one for each brain.
        converted: JsonObject = {"environment_parameters": _convert_curricula(curricula)}
    elif any("sampler-type" in section for section in sections.values()):
        converted = {"environment_parameters": {name: _convert_sampler(sections[name]) for name in sections}}
        omitted += values.keys() - sections.keys()
    elif entries := _find_flat_behaviors(values):
        other_sections = {name: values[name] for name in values if name in config.Configuration.model_fields}
        converted, remedy = other_sections | _convert_behaviors(entries, omitted), "Replace it with this conversion"
    else:
        return
    comment = f"# Omitted, with no equivalent: {', '.join(dict.fromkeys(omitted))}\n" if omitted else ""
    raise GreenroomError(
        f"{path} has the layout from before ML-Agents Release 3 (June 2020), which mlagents-learn no longer reads "
        f"either. {remedy}:\n\n{comment}{dump_yaml(converted).rstrip()}"
    )


def _find_flat_behaviors(values: JsonObject) -> JsonObject:
    """Return the behaviors by name, or {}. A partly upgraded file has them under `behaviors`."""
    if isinstance(entries := values.get("behaviors"), dict):
        is_flat = any(isinstance(entry, dict) and "trainer" in entry for entry in entries.values())
    else:
        entries = {name: entry for name, entry in values.items() if name not in config.Configuration.model_fields}
        is_flat = "default_settings" not in values and any(
            isinstance(entry, dict) and _FLAT_KEYS & entry.keys() for entry in entries.values()
        )
    has_new_keys = any(isinstance(entry, dict) and "hyperparameters" in entry for entry in entries.values())
    return entries if is_flat and not has_new_keys else {}


def _convert_behaviors(entries: JsonObject, omitted: list[str]) -> JsonObject:
    """Each behavior is written in full, because the old defaults were merged at the top level only."""
    behaviors, defaults = {}, _get_mapping(entries, "default")
    for name, entry in entries.items():
        # A string refers to another behavior's entry.
        flat = defaults | _get_mapping(entries, entry if isinstance(entry, str) else name)
        if str(trainer_type := flat.pop("trainer", "ppo")) in config.HYPERPARAMETERS:
            behaviors[name] = _convert_behavior(trainer_type, flat, omitted)
        else:
            omitted.append(f"{name} (trainer: {trainer_type})")
    if (default := behaviors.pop("default", None)) is None:
        return {"behaviors": behaviors}
    if not all(_overrides_all_keys(behavior, default) for behavior in behaviors.values()):
        omitted.append("default (merged into each behavior)")
        return {"behaviors": behaviors}
    return {"default_settings": default, "behaviors": behaviors}


def _overrides_all_keys(behavior: object, default: object) -> bool:
    if not isinstance(behavior, dict) or not isinstance(default, dict):
        return True
    return all(key in behavior and _overrides_all_keys(behavior[key], default[key]) for key in default)


def _convert_behavior(trainer_type: str, flat: JsonObject, omitted: list[str]) -> JsonObject:
    def pop_fields(section_class: type[config.Section], values: JsonObject = flat) -> JsonObject:
        return {name: values.pop(name) for name in section_class.model_fields if name in values}

    def keep_fields(section_class: type[config.Section], section_name: str, section: JsonObject) -> JsonObject:
        kept = pop_fields(section_class, section)
        omitted.extend(f"{section_name}.{name}" for name in section)
        return kept

    signals = _get_mapping(flat, "reward_signals") or {"extrinsic": {"strength": 1}}
    # Before 0.9, the discount factor and curiosity were flat too.
    if "gamma" in flat:
        signals["extrinsic"] = _get_mapping(signals, "extrinsic") | {"gamma": flat.pop("gamma")}
    curiosity = {"strength": flat.pop("curiosity_strength", 0.01), "encoding_size": flat.pop("curiosity_enc_size", 128)}
    if flat.pop("use_curiosity", False):
        signals["curiosity"] = curiosity
    signal_classes: dict[str, type[config.Section]] = {"curiosity": config.Curiosity, "gail": config.GAIL}
    flat["reward_signals"] = {
        name: keep_fields(signal_classes.get(name, config.RewardSignal), name, _get_mapping(signals, name))
        for name in signals
    }
    if "pretraining" in flat:
        flat["behavioral_cloning"] = flat.pop("pretraining")
    if self_play := _get_mapping(flat, "self_play"):
        if "play_against_current_self_ratio" in self_play:
            self_play["play_against_latest_model_ratio"] = self_play.pop("play_against_current_self_ratio")
        flat["self_play"] = self_play
    network, memory = pop_fields(config.Network), pop_fields(config.Memory)
    if flat.pop("use_recurrent", False):
        network["memory"] = memory
    behavior = {
        "trainer_type": trainer_type,
        "hyperparameters": pop_fields(config.HYPERPARAMETERS[trainer_type]),
        "network_settings": network,
        **pop_fields(config.BehaviorConfig),
    }
    omitted += flat
    return behavior


def _convert_curricula(curricula: Mapping[str, JsonObject]) -> JsonObject:
    parameters = {}
    for behavior_name, curriculum in curricula.items():
        criteria = {"behavior": behavior_name} | {
            name: curriculum[name] for name in config.Criteria.model_fields if name in curriculum
        }
        endings = [
            {"completion_criteria": criteria | {"threshold": threshold}}
            for threshold in _get_list(curriculum, "thresholds")
        ]
        for name in (values_by_name := _get_mapping(curriculum, "parameters")):
            lessons = zip(_get_list(values_by_name, name), [*endings, {}], strict=False)
            parameters[name] = {
                "curriculum": [
                    {"name": f"Lesson{index}", "value": value, **ending}
                    for index, (value, ending) in enumerate(lessons)
                ]
            }
    return parameters


def _convert_sampler(sampler: JsonObject) -> JsonObject:
    parameters = dict(sampler)
    sampler_type = str(parameters.pop("sampler-type", "uniform")).replace("_", "")  # multirange_uniform
    return {"sampler_type": sampler_type, "sampler_parameters": parameters}


def _get_mapping(values: JsonObject, name: str) -> JsonObject:
    """Return a copy, or {} for a value of another type."""
    return dict(values[name]) if isinstance(values.get(name), dict) else {}


def _get_list(values: JsonObject, name: str) -> list[object]:
    return list(values[name]) if isinstance(values.get(name), list) else []
