"""Validated field types for settings and scene parameters, and their error messages."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from greenroom.core.errors import GreenroomError

_REASONS_BY_ERROR_TYPE = {
    "extra_forbidden": "is not a known name",
    "missing": "is incomplete",
    "tuple_type": "should be a list, such as [1, 2]",
    "too_short": "has too few items",
    "too_long": "has too many items",
    "model_type": "should be of the form {name: value}",
}
_SUFFIX_MULTIPLIERS = {"k": 10**3, "m": 10**6, "": 1}


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _parse_integer(value: object) -> object:
    """Accept `100k`, `1.5M` and `1e6` where an integer is expected."""
    if isinstance(value, str) and (match := re.fullmatch(r"([\d_]*\d\.?\d*(?:e\+?\d\d?)?)([km]?)", value.lower())):
        return Decimal(match[1]) * _SUFFIX_MULTIPLIERS[match[2]]
    return _reject_boolean(value)


def _parse_device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|(gpu|cuda)(:\d{1,3})?", name := name.lower()):
        raise ValueError("should be auto, cpu or gpu, or gpu:N for the GPU with index N")
    return name


Device = Annotated[str, AfterValidator(_parse_device_name)]
Name = Annotated[str, Field(coerce_numbers_to_str=True)]
Integer = Annotated[int, BeforeValidator(_parse_integer)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_parse_integer)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_reject_boolean)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_reject_boolean)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_reject_boolean)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_reject_boolean)]


class SettingsModel(BaseModel):
    """A group of settings. Flags, file keys, the saved run and the docs all derive from its fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)


def validate_value(annotation: Any, name: str, value: object) -> Any:
    """Return `value` converted to the type `annotation`, or raise a `GreenroomError` about the setting `name`."""
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise convert_validation_error(error, name) from None


def convert_validation_error(error: ValidationError, prefix: str = "") -> GreenroomError:
    """Return an error with one line for each of Pydantic's problems, under the name that the user typed."""
    lines: list[str] = []
    for problem in error.errors():
        if problem["type"] == "too_short" and lines:
            continue  # The list is too short only because its items were invalid.
        name = prefix + ".".join(part for part in problem["loc"] if isinstance(part, str))
        if problem["type"] == "missing" and isinstance(problem["input"], dict):
            lines.append(f"{name} is missing, which leaves the setting incomplete. Give it a value.")
            continue
        reason = describe_validation_problem(problem)
        lines.append(f"{name} = {problem['input']!s:.60} is invalid: it {reason}." if name else reason)
    return GreenroomError("\n".join(dict.fromkeys(lines)))


def describe_validation_problem(problem: ErrorDetails) -> str:
    """Return the predicate of a sentence whose subject is the setting, such as "should be a number"."""
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    reason = _REASONS_BY_ERROR_TYPE.get(problem["type"], message)
    return reason[0].lower() + reason[1:]
