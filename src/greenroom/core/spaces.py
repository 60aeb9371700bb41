"""Conversion between an environment's native observations and actions and the arrays of a `Spec`.

A space is JSON data here, so that a model file can store it and be used without Gymnasium.
"""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from greenroom.core.action_masks import find_observation_mask, flatten_mask
from greenroom.core.errors import GreenroomError
from greenroom.core.observation_encoding import create_sensor, decode_leaf, encode_leaf
from greenroom.core.space_tree import LeafPath, NativeValue, Space, format_path, iterate_leaves, unflatten_leaves
from greenroom.core.spec import Action, Bounds, Branch, Spec
from greenroom.core.types import HostObservations


class Spaces:
    """An observation space and an action space, flattened into leaves in their declared order."""

    def __init__(self, observation: Space, action: Space) -> None:
        self.observation, self.action = observation, action
        self._observation_leaves = list(iterate_leaves(observation))
        self._action_leaves = list(iterate_leaves(action))
        self.spec = Spec(
            sensors=tuple(create_sensor(format_path(path), leaf) for path, leaf in self._observation_leaves),
            continuous=tuple(
                Bounds(-math.inf if low is None else low, math.inf if high is None else high)
                for _, leaf in self._action_leaves
                if leaf["type"] == "Box"
                for low, high in zip(leaf["low"], leaf["high"], strict=True)
            ),
            branches=tuple(branch for _, leaf in self._action_leaves for branch in _list_branches(leaf)),
        )
        # The mask is also a sensor, because it is information about the state.
        self.observation_mask = find_observation_mask(observation, action)
        paths = [path for path, _ in self._observation_leaves]
        parts = self.observation_mask.parts if self.observation_mask else []
        self._mask_parts = [(paths.index(path), start, width) for path, start, width in parts]
        self.has_observation_mask = bool(parts)

    @staticmethod
    def from_spec(spec: Spec) -> "Spaces":
        """Return the simplest spaces with this spec: one leaf is not nested, and several form a Dict or a Tuple."""
        boxes: list[Space] = [
            {"type": "Box", "shape": list(sensor.shape), "dtype": sensor.dtype.name, "unflattened": True}
            for sensor in spec.sensors
        ]
        named_boxes = [[sensor.name, box] for sensor, box in zip(spec.sensors, boxes, strict=True)]
        actions = []
        if spec.continuous:
            actions.append(create_box_space([len(spec.continuous)], "float32", spec.continuous))
        if spec.branches:
            space_type, shape = ("Discrete", []) if len(spec.branches) == 1 else ("MultiDiscrete", [len(spec.branches)])
            actions.append(create_discrete_space(space_type, shape, "int64", spec.branches))
        spaces = Spaces(
            boxes[0] if len(boxes) == 1 else {"type": "Dict", "parts": named_boxes},
            actions[0] if len(actions) == 1 else {"type": "Tuple", "parts": list(map(list, enumerate(actions)))},
        )
        spaces.spec = spec
        return spaces

    def encode(self, observations: Sequence[NativeValue]) -> HostObservations:
        """Validate one native observation for each agent, and return one array for each sensor."""
        return tuple(
            encode_leaf(leaf, sensor, [_get_leaf(value, path) for value in observations] if path else observations)
            for (path, leaf), sensor in zip(self._observation_leaves, self.spec.sensors, strict=True)
        )

    def encode_batch(self, batch: NativeValue, rows: np.ndarray) -> HostObservations:
        """Like `encode`, for the `rows` of a vector environment's observation, whose leaves are already stacked."""
        return tuple(
            encode_leaf(leaf, sensor, np.asarray(_get_leaf(batch, path))[rows])
            for (path, leaf), sensor in zip(self._observation_leaves, self.spec.sensors, strict=True)
        )

    def decode_observations(self, observations: HostObservations) -> list[NativeValue]:
        """Invert `encode`: return one native observation for each agent."""
        leaves = [
            decode_leaf(leaf, values) for (_, leaf), values in zip(self._observation_leaves, observations, strict=True)
        ]
        return _unbatch_leaves(self.observation, leaves)

    def encode_actions(self, actions: Sequence[NativeValue], masks: np.ndarray | None = None) -> Action:
        """Invert `decode`. Continuous values are clipped to their bounds, and discrete values are validated."""
        continuous_parts: list[np.ndarray] = [np.zeros((len(actions), 0))]
        discrete_parts = continuous_parts.copy()
        try:
            for path, leaf in self._action_leaves:
                values = np.array([functools.reduce(operator.getitem, path, action) for action in actions], np.float64)
                parts = continuous_parts if leaf["type"] == "Box" else discrete_parts
                parts.append(values.reshape(len(actions), math.prod(leaf["shape"])))
            continuous, discrete = np.concatenate(continuous_parts, axis=1), np.concatenate(discrete_parts, axis=1)
            sizes, starts = np.array(self.spec.branches, int).reshape(-1, 2).T
            is_valid = (
                np.isfinite(continuous).all()
                and (np.floor(discrete - starts).clip(0, sizes - 1) + starts == discrete).all()
            )
        except (KeyError, IndexError, TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise GreenroomError(
                f"The action {actions!r:.80} does not fit the action space. Expected {self.spec.describe_actions()}."
            )
        discrete = discrete.astype(np.int64)
        if masks is not None and not np.take_along_axis(masks, discrete - starts + self.spec.branch_offsets, 1).all():
            raise GreenroomError(
                f"The action {actions!r:.80} is masked. Take a `mask` parameter, and return an action that it allows."
            )
        low, high = np.array([shrink_to_float32(*bounds) for bounds in self.spec.continuous]).reshape(-1, 2).T
        return Action(continuous.clip(low, high).astype(np.float32), discrete)

    def decode_batch(self, action: Action) -> NativeValue:
        """Return the batched action that a vector environment takes."""
        return unflatten_leaves(self.action, iter(self._decode_action_leaves(action)))

    def decode(self, action: Action) -> list[NativeValue]:
        """Return one native action for each agent."""
        return _unbatch_leaves(self.action, self._decode_action_leaves(action))

    def _decode_action_leaves(self, action: Action) -> list[np.ndarray]:
        offsets, leaves = [0, 0], []
        for _, leaf in self._action_leaves:
            part_index = 0 if leaf["type"] == "Box" else 1
            start = offsets[part_index]
            end = offsets[part_index] = start + math.prod(leaf["shape"])
            values = np.asarray(action[part_index])[:, start:end].reshape(-1, *leaf["shape"])
            if part_index == 0 and not leaf["dtype"].startswith("float"):
                values = np.rint(values)
            leaves.append(values.astype(leaf["dtype"]))
        return leaves

    def encode_masks(
        self, masks: Sequence[NativeValue], observations: HostObservations = (), is_final: bool = False
    ) -> np.ndarray:
        """Combine each agent's mask, or None, with the mask in its encoded observation, if the space declares one.

        Return bool `[agents, choices]`, true where allowed. The mask of a final observation may allow nothing.
        """
        is_allowed = np.ones((len(masks), self.spec.choices), bool)
        masked_rows = [row for row, mask in enumerate(masks) if mask is not None]
        mask_parts = self._mask_parts if observations and len(masks) else []
        if not (masked_rows or mask_parts) or not self.spec.branches:
            return is_allowed
        if masked_rows:
            flat_masks = np.array([self._flatten_mask(masks[row]) for row in masked_rows])
            if not flat_masks.min() >= 0:  # An additive mask, 0 or -inf, would otherwise be inverted.
                raise _create_mask_value_error("The action mask", flat_masks.min())
            is_allowed[masked_rows] = flat_masks
        for sensor_index, start, width in mask_parts:
            leaf, values = self._observation_leaves[sensor_index][1], observations[sensor_index]
            if leaf["type"] == "MultiDiscrete" or "image" in leaf:
                values = decode_leaf(leaf, values)
            values = values.reshape(len(masks), -1)[:, -width:]  # The last frame, if they are stacked.
            if (is_invalid := (is_set := values != 0) != values).any():
                name = self.spec.sensors[sensor_index].name
                raise _create_mask_value_error(f"The observation's action mask '{name}'", values[is_invalid][0])
            is_allowed[:, start : start + width] &= is_set
        if not is_final:
            self.spec.check_masks(is_allowed)
        return is_allowed

    def _flatten_mask(self, mask: NativeValue) -> np.ndarray:
        if type(mask) is np.ndarray and mask.shape == (self.spec.choices,) and mask.dtype.kind in "biuf":
            return mask
        try:
            flat_mask: np.ndarray = np.concatenate(list(flatten_mask(self.action, mask))).astype(np.float64)
        except (KeyError, IndexError, TypeError, ValueError):
            flat_mask = np.zeros(0)
        if len(flat_mask) != self.spec.choices:
            raise GreenroomError(
                f"The action mask {mask!r:.80} does not fit the action space. Expected one 0 or 1 for each "
                f"value of each discrete action: {[branch.size for branch in self.spec.branches]} values."
            )
        return flat_mask


def _create_mask_value_error(mask_label: str, value: float) -> GreenroomError:
    return GreenroomError(f"{mask_label} holds {value:g}. Expected 1 for an allowed action and 0 for any other.")


def shrink_to_float32(low: float, high: float) -> tuple[np.float32, np.float32]:
    """Return the widest float32 bounds that lie within `[low, high]`."""
    low32, high32 = np.float32(low), np.float32(high)
    return (
        np.nextafter(low32, high32) if float(low32) < low else low32,
        np.nextafter(high32, low32) if float(high32) > high else high32,
    )


def create_box_space(shape: list[int], dtype: str, bounds: Sequence[Bounds]) -> Space:
    """Return a Box action space. An infinite bound is stored as None, because JSON has no infinity."""
    low, high = ([limit if math.isfinite(limit) else None for limit in limits] for limits in zip(*bounds, strict=True))
    return {"type": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}


def create_discrete_space(space_type: str, shape: list[int], dtype: str, branches: Sequence[Branch]) -> Space:
    """Return a Discrete, MultiDiscrete or MultiBinary space."""
    sizes, starts = map(list, zip(*branches, strict=True))
    return {"type": space_type, "shape": shape, "dtype": dtype, "sizes": sizes, "starts": starts}


def _unbatch_leaves(space: Space, batches: list[np.ndarray]) -> list[NativeValue]:
    """Convert one batch for each leaf to one nested value for each agent, with the types of `Space.sample`."""
    leaves: list[list[object]] = [
        list(values) if leaf["type"] == "Discrete" else [values[row, ...] for row in range(len(values))]
        for (_, leaf), values in zip(iterate_leaves(space), batches, strict=True)
    ]
    if "parts" not in space:
        return leaves[0]
    return [unflatten_leaves(space, iter(agent_leaves)) for agent_leaves in zip(*leaves, strict=True)]


def _get_leaf(observation: NativeValue, path: LeafPath) -> NativeValue:
    try:
        for key in path:
            observation = observation[key]
    except (KeyError, IndexError, TypeError):
        raise GreenroomError(
            f"An observation lacks the part '{format_path(path)}' that the observation space declares. "
            "Fix the observation or the space."
        ) from None
    return observation


def _list_branches(leaf: Space) -> list[Branch]:
    return [Branch(size, start) for size, start in zip(leaf.get("sizes", ()), leaf.get("starts", ()), strict=True)]
