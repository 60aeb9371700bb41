"""Masks in observations, values that contradict their space, and the types of actions."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from greenroom import GreenroomError
from greenroom.core.spaces import Spaces
from greenroom.core.spec import Action, Branch, Sensor, Spec
from greenroom.environments.gymnasium.spaces import convert_gymnasium_spaces

POSITION = Box(-1, 1, (2,))
HYBRID_ACTION = Dict(jump=Discrete(2), speed=POSITION, turn=Discrete(3))


def encode_mask(mask_spaces, mask_values, action_space, info_mask=None, **options):
    spaces = convert_gymnasium_spaces(Dict(obs=POSITION, **mask_spaces), action_space)
    observations = spaces.encode([{"obs": [0, 0], **mask_values}])
    return spaces.encode_masks([info_mask], observations, **options)[0].tolist()


@pytest.mark.parametrize(
    "key", ["action_mask", "action_masks", "actionMask", "legal_moves", "avail_actions", "valid_action_mask", "mask"]
)
def test_mask_key_is_recognized(key):
    assert encode_mask({key: MultiBinary(3)}, {key: [0, 1, 1]}, Discrete(3)) == [0, 1, 1]


@pytest.mark.parametrize(
    ("mask_space", "mask", "action_space", "expected"),
    [
        (Box(-np.inf, np.inf, (3,)), [1.0, 0.0, 1.0], Discrete(3), [1, 0, 1]),
        (Box(0, 1, (3,), bool), [False, True, False], Discrete(3, start=4), [0, 1, 0]),
        (MultiDiscrete([2, 2, 2]), [1, 1, 0], Discrete(3), [1, 1, 0]),
        (Box(0, 255, (2, 2, 1), np.uint8), [[[0], [1]], [[0], [0]]], Discrete(4), [0, 1, 0, 0]),
        (Box(0, 1, (2, 3)), [[1, 0, 0], [0, 0, 1]], Discrete(3), [0, 0, 1]),
        (Tuple([MultiBinary(2), MultiBinary(3)]), ([1, 0], [0, 1, 1]), MultiDiscrete([2, 3]), [1, 0, 0, 1, 1]),
        (MultiBinary(5), [1, 0, 0, 1, 1], HYBRID_ACTION, [1, 0, 0, 1, 1]),
        (Dict(turn=MultiBinary(3)), {"turn": [0, 0, 1]}, HYBRID_ACTION, [1, 1, 0, 0, 1]),
    ],
)
def test_mask_layout_is_flattened(mask_space, mask, action_space, expected):
    assert encode_mask({"action_mask": mask_space}, {"action_mask": mask}, action_space) == expected


def test_nested_mask_is_combined_with_the_info_mask():
    mask_spaces, mask_values = {"rules": Dict(action_mask=MultiBinary(3))}, {"rules": {"action_mask": [1, 1, 0]}}
    assert encode_mask(mask_spaces, mask_values, Discrete(3), info_mask=[0, 1, 1]) == [0, 1, 0]


@pytest.mark.parametrize(
    "spaces",
    [
        {"mask": MultiBinary(3), "cities": Box(0, 1, (3,))},
        {"legal_actions": Box(-1, 2, (3,), int)},
        {"invalid_action_mask": MultiBinary(3)},
    ],
)
def test_ambiguous_key_is_only_a_sensor(spaces):
    assert encode_mask(spaces, dict.fromkeys(spaces, (0, 0, 1)), Discrete(3)) == [1, 1, 1]


@pytest.mark.parametrize(
    ("mask", "message"), [([1, 1], r"does not fit.*MultiBinary\(3\)"), ([0, 0, 0], "every value"), ([0, -9, 0], "-9")]
)
def test_invalid_observation_mask_raises(mask, message):
    with pytest.raises(GreenroomError, match=message):
        encode_mask({"action_mask": Box(-9, 1, (len(mask),))}, {"action_mask": mask}, Discrete(3))


def test_additive_info_mask_raises():
    with pytest.raises(GreenroomError, match="holds -inf"):
        encode_mask({}, {}, Discrete(2), info_mask=[0, -np.inf])


def test_final_mask_may_allow_nothing():
    assert encode_mask({"action_mask": MultiBinary(2)}, {"action_mask": [0, 0]}, Discrete(2), is_final=True) == [0, 0]


def encode_pixels(values):
    spaces = convert_gymnasium_spaces(Box(0, 255, (1, 2), np.uint8), Discrete(2))
    return spaces.encode([[values]])[0].ravel().tolist()


@pytest.mark.parametrize(
    ("values", "expected"),
    [([3.6, 254.9], [4, 255]), ([0.0, 1.0], [0, 1]), ([7, 255], [7, 255]), ([True, False], [1, 0])],
)
def test_other_dtypes_are_rounded_to_uint8(values, expected):
    assert encode_pixels(values) == expected


@pytest.mark.parametrize("values", [[0.25, 1.0], [-1.0, 1.0], [-1, 4], [0, 256]])
def test_values_that_uint8_cannot_hold_raise(values):
    with pytest.raises(GreenroomError, match=rf"\d+ values from {values[0]:g} to {values[1]:g}, .* declares uint8"):
        encode_pixels(values)


def test_floats_for_a_camera_must_be_from_0_to_1():
    spaces = Spaces.from_spec(Spec([Sensor("camera", (1, 1, 1), is_bytes=True)], branches=[Branch(2)]))
    assert spaces.encode([[[[0.5]]]])[0].item() == 0.5
    with pytest.raises(GreenroomError, match="floats from 0 to 1"):
        spaces.encode([[[[200.0]]]])


def test_fraction_for_a_discrete_observation_raises():
    with pytest.raises(GreenroomError, match=r"holds 1\.5.*integers from 0 to 3"):
        convert_gymnasium_spaces(Discrete(4), Discrete(2)).encode([1.5])


def describe_types(value):
    if isinstance(value, dict | tuple):
        return type(value), [describe_types(part) for part in (value.values() if isinstance(value, dict) else value)]
    return type(value), value.dtype, value.shape


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3),
        Discrete(3, dtype=np.int32),
        Tuple([Discrete(2), Dict(a=MultiBinary(2), b=MultiDiscrete([2, 3], np.uint8), c=Discrete(4))]),
        Dict(a=Box(0, 1, (), np.float64), b=Box(0, 5, (2, 2), np.int16), c=Box(0, 1, (2,), bool)),
    ],
)
def test_action_has_the_types_of_a_sample(space):
    spaces = convert_gymnasium_spaces(POSITION, space)
    action = Action(
        np.zeros((1, len(spaces.spec.continuous)), np.float32), np.zeros((1, len(spaces.spec.branches)), int)
    )
    assert describe_types(spaces.decode(action)[0]) == describe_types(space.sample())
