"""The arguments of a search, which are stored with it and reused when it is resumed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from greenroom.core.types import JsonObject


@dataclass(frozen=True, kw_only=True)
class SearchRequest:
    """Field names are keys in study.db. None means that the user did not set the argument."""

    goal: float | str | None
    budget: float | str | None
    no_preset: bool | None
    fixed: JsonObject | None
    """Settings that every trial uses."""
    search: JsonObject | None
    """Overrides of the search space."""

    def fill_unset(self, saved: JsonObject) -> "SearchRequest":
        return replace(self, **{name: saved[name] for name, value in vars(self).items() if value is None})

    def to_json(self) -> JsonObject:
        """Return the stored form. A tuple becomes a range string, since JSON would turn it into a list of choices."""
        ranges = {
            name: "..".join(map(str, values)) if isinstance(values, tuple) else values
            for name, values in (self.search or {}).items()
        }
        stored: JsonObject = json.loads(json.dumps(vars(self) | {"search": ranges or None}, default=_encode_value))
        return stored


def _encode_value(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else type(value).__name__
