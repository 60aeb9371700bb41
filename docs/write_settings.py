"""Generates settings.md from the settings' declarations."""

import json
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from greenroom.algorithms.base import RLSettings
from greenroom.algorithms.registry import get_algorithm_class
from greenroom.algorithms.reward_signals.settings import (
    CloningSettings,
    CuriositySettings,
    GAILSettings,
    SignalSettings,
)
from greenroom.networks.settings import NetworkSettings
from greenroom.rollout.self_play import SelfPlaySettings
from greenroom.training.config import RunSettings

INTRODUCTION = """# Settings

Later sources override earlier ones: the defaults below, the scene's preset, `--config FILE`, then `--set KEY=VALUE` and
the other flags. A file is YAML with the same names, like a run's `settings.yaml`. Counts may be written as `300k`,
`1e6` or `1_000_000`. [Training aids](aids.md) explains `shaping` and `vary`.

`poca` has the settings of `ppo`. `rnd` has the settings of `curiosity`, and `gail` has them as well as its own. Set a
nested setting as `gail.NAME`.
"""

# Each section's title, its settings class, and the base class whose settings an earlier section lists.
SECTIONS: list[tuple[str, type[BaseModel], type[BaseModel] | None]] = [
    ("Run", RunSettings, None),
    ("Network", NetworkSettings, None),
    ("All algorithms except clone", RLSettings, NetworkSettings),
    *((name, get_algorithm_class(name).settings_class, RLSettings) for name in ("ppo", "actor-critic", "sac")),
    ("clone", get_algorithm_class("clone").settings_class, NetworkSettings),
    ("self_play", SelfPlaySettings, None),
    ("curiosity", CuriositySettings, None),
    ("cloning", CloningSettings, None),
    ("gail", GAILSettings, SignalSettings),
]


def format_row(name: str, field: FieldInfo, base_fields: Mapping[str, FieldInfo]) -> str:
    default = "required" if field.is_required() else json.dumps(field.get_default(call_default_factory=True)).strip('"')
    description = field.description or base_fields[name].description or ""
    return f"| `{name}` | `{default}` | {' '.join(description.split())} |\n"


def format_section(title: str, settings_class: type[BaseModel], base_class: type[BaseModel] | None) -> str:
    """Return a table of the settings that `base_class` lacks, or has with another default."""
    base_fields = base_class.model_fields if base_class else {}
    rows = [
        format_row(name, field, base_fields)
        for name, field in settings_class.model_fields.items()
        if name not in base_fields or field.default != base_fields[name].default
    ]
    return f"\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"


def format_page() -> str:
    return INTRODUCTION + "".join(format_section(*section) for section in SECTIONS)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(format_page(), encoding="utf-8")
