"""Finds the `action_masks()` method that sb3-contrib's maskable environments have."""

import functools
from collections.abc import Callable, Iterator, Sized

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from greenroom.environments.contract import create_contract_error
from greenroom.environments.gymnasium.types import GymVectorEnv, UserValue

MASK_METHOD = "action_masks"


def iterate_wrappers(environment: object) -> Iterator[object]:
    """Yield each wrapper from the outermost, and then the unwrapped environment."""
    while environment is not None:
        yield environment
        environment = getattr(environment, "__dict__", {}).get("env")


def find_mask_function(environment: object) -> Callable[[], UserValue] | None:
    """Return a function that gets the outermost `action_masks`, which may also be a property or an attribute."""
    for layer in iterate_wrappers(environment):
        if hasattr(type(layer), MASK_METHOD) or hasattr(layer, MASK_METHOD):
            return lambda: masks() if callable(masks := getattr(layer, MASK_METHOD)) else masks
    return None


def find_vector_mask_function(vector_env: GymVectorEnv) -> Callable[[np.ndarray], list[UserValue]] | None:
    """Return a function from slots to their masks, which come from the vector environment or its sub-environments."""
    unwrapped = vector_env.unwrapped
    get_masks = find_mask_function(vector_env)
    if not get_masks and isinstance(unwrapped, SyncVectorEnv):
        functions = [find_mask_function(env) or (lambda: None) for env in unwrapped.envs]
        has_masks = any(map(find_mask_function, unwrapped.envs))
        return (lambda slots: [functions[slot]() for slot in slots]) if has_masks else None
    if not get_masks and isinstance(unwrapped, AsyncVectorEnv) and all(unwrapped.call("has_wrapper_attr", MASK_METHOD)):
        get_masks = functools.partial(unwrapped.call, MASK_METHOD)
    if not get_masks:
        return None

    def select_masks(slots: np.ndarray) -> list[UserValue]:
        masks = get_masks()
        if not isinstance(masks, Sized) or len(masks) != vector_env.num_envs:
            raise create_contract_error(
                MASK_METHOD, "the masks", masks, f"{vector_env.num_envs} masks: one for each sub-environment"
            )
        rows: UserValue = masks
        return [rows[slot] for slot in slots]

    return select_masks
