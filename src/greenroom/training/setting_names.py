"""Explains a name that is not a setting: another library's name for one, another algorithm's setting, or a typo.

Other libraries' names come from the settings' docstrings, as in "(`gamma` in Stable-Baselines3 and ML-Agents)".
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

from pydantic import BaseModel

from greenroom.core.errors import find_misspelled_name

_LIBRARY_NOTE = re.compile(r"\([^()]*(?:Stable-Baselines3|CleanRL|ML-Agents)[^()]*\)")


class Setting(NamedTuple):
    name: str
    """With its group, as in `curiosity.discount`."""
    description: str


type NameIndex = dict[str, Setting]
"""Each setting under its own name, and under its names in other libraries."""


def index_settings(*settings_classes: type[BaseModel], prefix: str = "") -> NameIndex:
    own_names: NameIndex = {}
    foreign_names: NameIndex = {}
    for settings_class in settings_classes:
        for name, field in settings_class.model_fields.items():
            setting = own_names[prefix + name] = Setting(prefix + name, _get_description(settings_class, name))
            for foreign_name in re.findall(r"`([\w.]+)`", "".join(_LIBRARY_NOTE.findall(setting.description))):
                foreign_names.setdefault(prefix + foreign_name, setting)
            for member in get_args(field.annotation) if field.default is None else ():
                if isinstance(member, type) and issubclass(member, BaseModel):
                    own_names |= index_settings(member, prefix=f"{name}.")
    return own_names | {name: setting for name, setting in foreign_names.items() if name not in own_names}


def find_unknown_names(values: Mapping[str, object], index: NameIndex, prefix: str = "") -> Iterator[str]:
    """Yield the dotted path of each value that is not a setting. An unknown section yields its entries."""
    for key, value in values.items():
        name = f"{prefix}{key}"
        is_own = name in index and index[name].name == name and "." not in str(key)
        is_group = _is_group(name, index) if is_own else name not in index
        if is_group and value and isinstance(value, Mapping):
            yield from find_unknown_names(value, index, f"{name}.")
        elif not is_own:
            yield name


def find_setting(name: str, index: NameIndex) -> Setting | None:
    """Return the setting that `name` stands for. Sections that only other libraries have are skipped."""
    *sections, key = name.replace("-", "_").split(".")
    for section in filter(index.__contains__, sections):
        if _is_group(own_name := index[section].name, index):
            return index.get(f"{own_name}.{key}")
        if own_name != section:  # Such as `env_kwargs`, whose entries are the user's.
            return index[section]
    return index.get(key)


def explain_name(name: str, algorithm_name: str, indices: Mapping[str, NameIndex]) -> str:
    """Return what to use instead of `name`, as sentences with a leading space, or "". `indices` is by algorithm."""
    index = indices[algorithm_name]
    if setting := find_setting(name, index):
        return f" Use '{setting.name}': {setting.description}"
    for other_name, other_index in indices.items():
        if setting := find_setting(name, other_index):
            subject = "It is" if setting.name == name else f"It corresponds to '{setting.name}',"
            return f" {subject} a setting of {other_name}, not of {algorithm_name}. Remove it, or change --algo."
    group, _, key = name.rpartition(".")
    siblings = {other.rpartition(".")[2]: index[other] for other in index if other.rpartition(".")[0] == group}
    intended = find_misspelled_name(key, siblings)
    return f" Did you mean '{siblings[intended].name}'?" if intended else ""


def _is_group(name: str, index: NameIndex) -> bool:
    return any(other.startswith(f"{name}.") for other in index)


def _get_description(settings_class: type[BaseModel], name: str) -> str:
    """A subclass that only changes a default inherits the description."""
    fields = (base.model_fields.get(name) for base in settings_class.__mro__ if issubclass(base, BaseModel))
    return next((" ".join(field.description.split()) for field in fields if field and field.description), "")
