import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from greenroom import GreenroomError
from greenroom.brains.base import RandomBrain
from greenroom.core.spaces import Spaces
from greenroom.core.turn import Requests
from greenroom.environments.gymnasium.spaces import convert_gymnasium_spaces

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
leaves = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 10)),
    st.builds(spaces.MultiDiscrete, st.sampled_from([[2], [3, 3, 4], [[2, 3], [4, 2]]])),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    st.builds(
        spaces.Box,
        st.sampled_from([-np.inf, -3.0, 0.1]),
        st.sampled_from([0.7, 7.0, np.inf]),
        shapes,
        st.sampled_from([np.float32, np.float64]),
    ),
    st.builds(spaces.Box, st.just(-2), st.just(9), shapes, st.just(np.int32)),
)
any_space = st.recursive(
    leaves,
    lambda parts: st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
        st.lists(parts, min_size=1, max_size=3).map(
            lambda subspaces: spaces.Dict(list(zip("zam", subspaces, strict=False)))
        ),
    ),
    max_leaves=4,
)


def round_trip_spaces(observation_space, action_space):
    spaces_as_json = convert_gymnasium_spaces(observation_space, action_space)
    return Spaces(*json.loads(json.dumps([spaces_as_json.observation, spaces_as_json.action], allow_nan=False)))


@given(any_space)
def test_observations_flatten_as_gymnasium_flattens_them(space):
    space.seed(0)
    observation = space.sample()
    flattened = np.concatenate(round_trip_spaces(space, spaces.Discrete(2)).encode([observation]), axis=1)[0]
    assert flattened == pytest.approx(spaces.flatten(space, observation), rel=1e-6)


@given(any_space)
def test_decoded_actions_lie_in_the_space(space):
    converter = round_trip_spaces(spaces.Discrete(2), space)
    requests = Requests(np.arange(3), (), np.zeros(3), converter.encode_masks([None] * 3))
    assert all(space.contains(action) for action in converter.decode(RandomBrain().attach(converter).decide(requests)))


@pytest.mark.parametrize(
    ("shape", "to_channels_first"),
    [((6, 8, 3), lambda x: x.transpose(2, 0, 1)), ((4, 6, 8), lambda x: x), ((6, 8), lambda x: x[None])],
)
def test_image_is_encoded_channels_first_as_uint8(shape, to_channels_first):
    space = spaces.Box(0, 255, shape, np.uint8, seed=0)
    image = space.sample()
    (encoded,) = round_trip_spaces(space, spaces.Discrete(2)).encode([image])
    assert encoded.dtype == np.uint8
    assert np.array_equal(encoded[0], to_channels_first(image))


TWO_BRANCHES = spaces.MultiDiscrete([2, 3])


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(3), [True, False, True], [1, 0, 1]),
        (TWO_BRANCHES, np.array([1, 0, 0, 1, 1]), [1, 0, 0, 1, 1]),
        (TWO_BRANCHES, (np.array([1, 0]), np.array([0, 1, 1])), [1, 0, 0, 1, 1]),
        (spaces.MultiDiscrete([2, 2]), np.array([[1, 0], [0, 1]]), [1, 0, 0, 1]),
        (spaces.MultiBinary(3), np.array([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Discrete(2))]), {"a": [0, 1]}, [1, 1, 0, 1]),
        (spaces.Tuple([spaces.Box(0, 1), spaces.Discrete(2)]), (None, [0, 1]), [0, 1]),
        (spaces.Tuple([spaces.Box(0, 1), spaces.Discrete(2)]), [0, 1], [0, 1]),
    ],
)
def test_flat_and_nested_action_masks_are_encoded(space, mask, expected):
    assert round_trip_spaces(spaces.Discrete(2), space).encode_masks([mask]).tolist() == [expected]


@pytest.mark.parametrize(("mask", "message"), [([1, 1], "does not fit"), ([1, 1, 0, 0, 0], "every value")])
def test_invalid_action_mask_raises(mask, message):
    with pytest.raises(GreenroomError, match=message):
        round_trip_spaces(spaces.Discrete(2), TWO_BRANCHES).encode_masks([mask])


def test_discrete_observation_outside_its_space_raises():
    with pytest.raises(GreenroomError, match="holds -1"):
        round_trip_spaces(spaces.Discrete(4), spaces.Discrete(2)).encode([-1])
