"""Validation of the values that a Gymnasium or PettingZoo environment returns.

Adapters call these functions off their fast path, so a fault gets the same message in the contract check and mid-run.
"""

import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.turn import check_rewards

MASK_KEY = "action_mask"
SUCCESS_KEY = "is_success"
RESET_SIGNATURE = "reset(self, *, seed=None, options=None)"
RESET_VALUES = ("observation", "info")
STEP_VALUES = ("observation", "reward", "terminated", "truncated", "info")
_NUMBER_TYPES = (float, int, np.floating, np.integer, np.bool_)


def create_contract_error(method_name: str, name: str, received: object, expected: str) -> GreenroomError:
    return GreenroomError(
        f"The environment's {method_name}() returned {received!r:.80} ({type(received).__name__}) as {name}. "
        f"Expected {expected}."
    )


def explain_exception(method_name: str, error: BaseException) -> GreenroomError | None:
    """Return the error for an exception that has no useful traceback, or None for any other."""
    *_, (frame, line_number) = traceback.walk_tb(error.__traceback__)
    if isinstance(error, SystemExit):
        return GreenroomError(
            f"The environment's {method_name}() called sys.exit({error.code!r}) at {frame.f_code.co_filename}:"
            f"{line_number}. Expected it to return. To end an episode, return terminated=True."
        )
    module_name = frame.f_globals.get("__name__", "")
    is_in_wrapper = bool(re.match(r"gymnasium\.(core|wrappers|vector\.(sync_)?vector_env)", module_name))
    is_in_caller = is_in_wrapper or module_name.startswith(("greenroom.", "pettingzoo.utils", "gymnasium.vector"))
    if is_in_caller and re.search(r"reset\(\) (got an unexpected|missing \d+ required)", str(error)):
        return GreenroomError(f"The environment's {error}. Expected the signature {RESET_SIGNATURE}.")
    if is_in_wrapper and re.search("unpack|has no attribute '(items|keys|get)'|'NoneType'|truth value", str(error)):
        return GreenroomError(
            f"Gymnasium's {frame.f_code.co_qualname} cannot use the result of the environment's {method_name}(): "
            f"{error}. Expected ({', '.join(STEP_VALUES)}) from step() and ({', '.join(RESET_VALUES)}) from reset(), "
            "with a number as reward, bools as flags and a dict as info."
        )
    return None


def unpack_result(method_name: str, result: object, names: Sequence[str]) -> Sequence[Any]:
    """Return `result`, after checking that it has one value for each of `names`."""
    if isinstance(result, tuple | list) and len(result) == len(names):
        return result
    received = f"{len(result)} values" if isinstance(result, tuple | list) else f"{result!r:.80}"
    raise GreenroomError(
        f"The environment's {method_name}() returned {received}. Expected {len(names)} values: ({', '.join(names)}). "
        "If it was written for the old Gym or PettingZoo API, update it."
    )


def check_info(method_name: str, info: object) -> Mapping[str, Any]:
    if not isinstance(info, Mapping):
        raise create_contract_error(method_name, "info", info, "a dict, which may be empty: {}")
    return info


def encode_rewards(rewards: Sequence[object]) -> np.ndarray:
    """Return float64 `[agents]`, after checking that each reward is one finite number."""
    return check_rewards(np.array([reward if type(reward) is float else read_reward(reward) for reward in rewards]))


def read_reward(value: object) -> float:
    return _read_number("the reward", value, "one number, on every path through the code that computes it")


def read_flag(name: str, value: object) -> bool:
    """Convert `terminated` or `truncated`. None is false, as a predicate with no final `return` intends."""
    return value is not None and bool(_read_number(name, value, "one bool"))


def read_success(info: Mapping[str, object]) -> float:
    return encode_success(info.get(SUCCESS_KEY))


def encode_success(value: object) -> float:
    """Convert `info["is_success"]`. NaN stands for an episode that reports none."""
    return np.nan if value is None else _read_number(f'info["{SUCCESS_KEY}"]', value, "one bool")


def _read_number(name: str, value: Any, expected: str) -> float:
    if isinstance(value, _NUMBER_TYPES):
        return float(value)
    try:
        if not isinstance(value, str | bytes):
            return float(np.asarray(value).item())
    except (TypeError, ValueError):
        pass
    raise create_contract_error("step", name, value, expected)
