"""Reads layers of settings, from files and from KEY=VALUE pairs, and merges them."""

from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from greenroom.core.errors import GreenroomError
from greenroom.core.types import JsonObject
from greenroom.training.migrations import migrate_settings
from greenroom.training.run_directory import RunDirectory
from greenroom.utils.yaml_input import normalize_spaces
from greenroom.utils.yaml_io import parse_yaml, read_yaml

OPTIONAL_GROUPS = {"curiosity", "rnd", "gail", "cloning", "self_play"}
"""Groups that are disabled until they are set. `true` enables one with its defaults."""
GROUPS = {"game", "vary", "read_as", *OPTIONAL_GROUPS}
NAME_KEYS = ("behavior", "env_args", "recording")
"""Keys whose values stay strings even if they look like numbers."""
MLAGENTS_SECTIONS = {"behaviors", "default_settings", "default", "env_settings", "engine_settings"}

type Pairs = Mapping[str, object] | Iterable[str]
"""KEY=VALUE strings from the command line, or a mapping from Python."""


class _ReplacementGroup(UserDict[str, object]):
    """A group that replaces those in earlier layers instead of merging with them."""


def read_config_file(path: Path) -> JsonObject:
    """Read the file of `--config`."""
    values = read_yaml(path, name_keys=NAME_KEYS, is_user_input=True).values
    sections = [section for name, section in values.items() if isinstance(section, dict) and name not in GROUPS]
    if MLAGENTS_SECTIONS & values.keys() or any({"trainer", "trainer_type"} & section.keys() for section in sections):
        raise GreenroomError(
            f"{path} is an ML-Agents configuration, but --config expects Greenroom's settings, as in a run's "
            f"settings.yaml. Train a Unity game with it by: greenroom learn {path}"
        )
    return merge_layers(values)


def read_settings_file(path: Path) -> JsonObject:
    """Read a file that Greenroom wrote."""
    return merge_layers(read_yaml(path, name_keys=NAME_KEYS).values)


def read_saved_settings(run_directory: RunDirectory) -> JsonObject:
    """Return a run's settings, migrated to the current format."""
    run_format = run_directory.read_manifest()["format"]
    return migrate_settings(read_settings_file(run_directory.settings), run_format)


def parse_overrides(overrides: Pairs) -> JsonObject:
    """Return the values of `--set` as one layer."""
    return merge_layers(*({name: value} for name, value in _iterate_pairs(overrides, "--set")))


def parse_pairs(pairs: Pairs, flag: str) -> JsonObject:
    """Return the pairs with dotted keys left as they are. `flag` is for error messages."""
    return dict(_iterate_pairs(pairs, flag))


def _iterate_pairs(pairs: Pairs, flag: str) -> Iterator[tuple[str, object]]:
    if isinstance(pairs, Mapping):
        yield from pairs.items()
        return
    for pair in [pairs] if isinstance(pairs, str) else pairs:
        key, separator, text = normalize_spaces(pair).partition("=")
        if not separator or not key.strip() or not text.strip():
            example = "epochs=4" if flag == "--set" else "epochs=[4,10]"
            raise GreenroomError(f"{flag} {pair} is not of the form KEY=VALUE. An example is {flag} {example}.")
        value, _ = parse_yaml(text, f"{flag} {pair}", name_keys=NAME_KEYS, key=key.strip(), is_user_input=True)
        yield key.strip(), None if text.strip() == "None" else value


def merge_layers(*layers: Mapping[str, object]) -> JsonObject:
    """Later layers override earlier ones. A group merges by entry, `GROUP.NAME` is one entry, and null clears it."""
    merged: JsonObject = {}
    for layer in layers:
        for key, value in layer.items():
            group, is_entry, entry_name = str(key).partition(".")
            if group not in GROUPS:
                merged[str(key)] = value
            elif is_entry:
                _update_group(merged, group, {entry_name: value})
            elif group in OPTIONAL_GROUPS and (value is None or value is False):
                merged[group] = None
            elif value is None or isinstance(value, _ReplacementGroup):
                merged[group] = _ReplacementGroup(value or {})
            elif isinstance(value, Mapping):
                _update_group(merged, group, dict(value))
            elif group in OPTIONAL_GROUPS and value is True:
                _update_group(merged, group, {})
            else:
                raise GreenroomError(
                    f"Invalid {group} = {value}: expected values by name, as in --set {group}.NAME=VALUE."
                )
    return merged


def _update_group(merged: JsonObject, group: str, entries: JsonObject) -> None:
    merged[group] = entries if merged.get(group) is None else merged[group] | entries
