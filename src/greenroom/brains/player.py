"""The player brain: keyboard control. The window reports key presses and releases to it."""

import string
from typing import Self

import numpy as np

from greenroom.brains.base import Brain
from greenroom.core.errors import GreenroomError
from greenroom.core.spaces import Spaces, shrink_to_float32
from greenroom.core.spec import Action, KeyBindings, Spec
from greenroom.core.turn import Requests

# The keys for the low and the high bound of each continuous action.
_AXIS_KEYS = [("left", "right"), ("down", "up"), ("a", "d"), ("s", "w"), ("j", "l"), ("k", "i"), ("f", "h"), ("g", "t")]
# The choice that each arrow key selects, if the first action is discrete.
_ARROW_CHOICES_BY_BRANCH_SIZE = {2: {"left": 0, "right": 1}, 3: {"left": 0, "right": 2}}
_DEFAULT_ARROW_CHOICES = {"left": 1, "up": 2, "right": 3, "down": 4}


class PlayerBrain(Brain):
    """`keys` maps a key name to an action index (continuous actions first) and the value that the key sets.

    The default is the scene's key bindings, or else bindings generated from the arrows, digits and letters.
    """

    def __init__(self, keys: KeyBindings | None = None) -> None:
        self._custom_keys = keys
        self.environment_keys: KeyBindings = {}
        self._held_keys: list[str] = []
        self._tapped_keys: list[str] = []

    def attach(self, spaces: Spaces, environment_name: str = "the environment") -> Self:
        spec = spaces.spec
        self.keys = self._custom_keys or self.environment_keys or _create_default_keys(spec)
        ranges = [*spec.continuous, *((start, start + size - 1) for size, start in spec.branches)]
        for key, (index, value) in self.keys.items():
            if not (0 <= index < len(ranges) and ranges[index][0] <= value <= ranges[index][1]):
                raise GreenroomError(
                    f"Invalid keys: '{key}' sets action {index} to {value}, "
                    f"but the actions of {environment_name} are {spec.describe_actions()}."
                )
        return super().attach(spaces, environment_name)

    @property
    def legend(self) -> str:
        return ", ".join(f"{key}: action {index} = {value:g}" for key, (index, value) in self.keys.items())

    @property
    def has_pressed_keys(self) -> bool:
        return bool(self._held_keys or self._tapped_keys)

    def press(self, key: str) -> None:
        if key in self.keys:
            self._held_keys.append(key)
            self._tapped_keys.append(key)  # A key that is released before the next decision still applies once.

    def release(self, key: str) -> None:
        self._held_keys = [held_key for held_key in self._held_keys if held_key != key]

    def decide(self, requests: Requests) -> Action:
        spec, agent_count = self.spaces.spec, len(requests.slots)
        values = [_get_neutral_value(*bounds) for bounds in spec.continuous]
        # With three choices (left, none, right), the middle one is neutral.
        values += [branch.start + (branch.size == 3) for branch in spec.branches]
        for key in [*self._tapped_keys, *self._held_keys]:
            index, value = self.keys[key]
            values[index] = value
        self._tapped_keys.clear()
        continuous = [
            np.clip(value, *shrink_to_float32(*bounds)) for value, bounds in zip(values, spec.continuous, strict=False)
        ]
        discrete = np.tile(np.array(values[len(continuous) :], np.int64), (agent_count, 1))
        masks = requests.masks
        for choices, (size, start) in zip(discrete.T, spec.branches, strict=True):
            # A masked choice is replaced by the first allowed one.
            is_masked = ~masks[np.arange(agent_count), choices - start]
            choices[is_masked] = masks[is_masked, :size].argmax(axis=1) + start
            masks = masks[:, size:]
        return Action(np.tile(np.array(continuous, np.float32), (agent_count, 1)), discrete)


def _get_neutral_value(low: float, high: float) -> float:
    return min(max(0, low), high)


def _create_default_keys(spec: Spec) -> KeyBindings:
    keys: dict[str, tuple[int, float]] = {}
    for index, (key_pair, bounds) in enumerate(zip(_AXIS_KEYS, spec.continuous, strict=False)):
        for key, bound, direction in zip(key_pair, bounds, (-1, 1), strict=True):
            keys[key] = index, bound if np.isfinite(bound) else _get_neutral_value(*bounds) + direction
    unused_keys = [key for key in string.digits + string.ascii_lowercase if key not in keys]
    for index, (size, start) in enumerate(spec.branches, len(spec.continuous)):
        if index == 0:
            arrow_choices = _ARROW_CHOICES_BY_BRANCH_SIZE.get(size, _DEFAULT_ARROW_CHOICES)
            keys |= {key: (0, start + choice) for key, choice in arrow_choices.items() if choice < size}
        keys |= {key: (index, start + choice) for choice, key in enumerate(unused_keys[:size])}
        unused_keys = unused_keys[size:]
    return keys
