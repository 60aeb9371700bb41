"""Converts what earlier releases stored to the current format. No other module knows an old format's names."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from greenroom.algorithms.registry import PLAIN_SAC_SETTINGS
from greenroom.core.types import JsonObject

if TYPE_CHECKING:
    import numpy as np

RUN_FORMAT = 3

_FORMAT_1_SETTINGS = {"image_encoder": "none", "attention": 0, "goal_conditioning": "none"}
"""Format 1 had no such settings, and read every sensor as a flat vector."""

_FORMAT_2_ARRAY_NAMES = (
    (r"^best$", "best_model"),
    (r"^academy/memory$", "collector/memory"),
    (r"^academy/", "collector/environment/"),
    (r"^opponents/pool/", "opponents/snapshots/"),
    (r"^opponents/early/", "opponents/early_snapshots/"),
    (r"^brains/agent/", "train_state/"),
    (r"^(train_state/(target_)?)values/", r"\1critic/"),
    (r"^train_state/momenta/", "train_state/optimizer_states/"),
    (r"^train_state/since_refresh$", "train_state/updates_since_target_refresh"),
    (r"^train_state/extras/", "train_state/reward_signals/"),
    (r"^(train_state/.*)momentum/", r"\1optimizer_state/"),
    (r"^((train_state|opponents)/.*)normaliser/", r"\1normalizer/"),
)
"""Applied in order."""
_FORMAT_2_SELF_PLAY_KEYS = {
    "ratings": "snapshot_ratings",
    "early": "early_snapshot_count",
    "since_save": "steps_since_snapshot",
    "since_change": "steps_since_team_change",
    "team": "learning_team",
}
_FORMAT_2_VARIANCE_EPSILON = 1e-10
_FORMAT_2_EVALUATION_KEYS = {"recent_scores": "recent_returns", "best_scores": "best_returns"}


def migrate_settings(values: Mapping[str, object], run_format: int) -> JsonObject:
    defaults: JsonObject = dict(_FORMAT_1_SETTINGS) if run_format == 1 else {}
    if run_format < 3 and "gae_lambda" in values:
        defaults["recompute_advantages"] = False
        defaults["align_sequences"] = not (values.get("memory") or values.get("horizon"))  # True has no effect here.
    if run_format < 3 and values.get("algo") == "sac":
        defaults |= PLAIN_SAC_SETTINGS
    return {**defaults, **values}


def get_checkpoint_json(header: Mapping[str, str]) -> str:
    """Return the JSON text in the metadata header of a safetensors file."""
    return header["metadata"] if "metadata" in header else header["facts"]


def migrate_checkpoint(
    tensors: "Mapping[str, np.ndarray]", metadata: JsonObject
) -> "tuple[dict[str, np.ndarray], JsonObject]":
    """Formats 1 and 2 have the same keys, and no format number."""
    if "format" in metadata:
        return dict(tensors), metadata
    arrays = {_migrate_array_name(name): array for name, array in tensors.items()}
    # Format 1 stored return statistics without an axis for reward signals.
    arrays |= {name: arrays[name].reshape(-1) for name in arrays if re.search(r"critic/returns/(mean|variance)$", name)}
    for name in [name for name in arrays if re.search(r"(normalizer/\d+|/returns)/variance$", name)]:
        arrays[name.removesuffix("variance") + "std"] = (arrays.pop(name) + _FORMAT_2_VARIANCE_EPSILON) ** 0.5
    counters, evaluation = metadata["counters"]["agent"], _rename_keys(metadata["standing"], _FORMAT_2_EVALUATION_KEYS)
    return arrays, {
        "format": RUN_FORMAT,
        "step_count": counters["steps"],
        "episode_count": counters["episodes"],
        "update_count": counters["rounds"],
        "training_seconds": evaluation.pop("training_seconds"),
        "evaluation": evaluation,
        "curriculum": metadata["curriculum"],
        "metrics": metadata["metrics"],
        "statistics": metadata.get("vitals", {}),
        "self_play": _rename_keys(metadata["ladder"], _FORMAT_2_SELF_PLAY_KEYS) if "ladder" in metadata else None,
    }


def _migrate_array_name(name: str) -> str:
    for pattern, replacement in _FORMAT_2_ARRAY_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _rename_keys(values: JsonObject, new_names: Mapping[str, str]) -> JsonObject:
    return {new_names.get(key, key): value for key, value in values.items()}
