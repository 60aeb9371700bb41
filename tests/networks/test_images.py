"""Unity's image encodings, and the errors for invalid images and image settings."""

import io

import gymnasium
import numpy as np
import pytest
from helpers import train_small_run
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from greenroom import GreenroomError, Sensor
from greenroom.environments.unity import images, messages
from greenroom.environments.unity.sensors import SensorReader, write_observation

IMAGE_CHW = np.arange(2 * 3 * 4, dtype=np.float32).reshape(2, 3, 4)


def create_observation(**fields):
    return messages.Message().output.step.behaviors.add().value.records.add().observations.add(**fields)


@pytest.mark.parametrize(
    ("package", "dimensions", "declared_order", "sent_order", "float_order"),
    [
        ("2.3.0-exp.1", [2, 2, 1], "hwc", "hwc", "auto"),
        ("2.0.1", [], "hwc", "hwc", "auto"),
        ("3.0.0-exp.1", [1, 2, 2], "chw", "hwc", "auto"),
        ("4.0.0", [0, 0, 0], "chw", "hwc", "auto"),
        ("4.0.1", [1, 2, 2], "chw", "chw", "auto"),
        ("3.0.0", [1, 2, 2], "chw", "chw", "chw"),
        ("4.1.0", [1, 2, 2], "chw", "hwc", "hwc"),
    ],
)
def test_float_images_are_read_in_each_package_versions_axis_order(
    package, dimensions, declared_order, sent_order, float_order
):
    layouts = {"chw": IMAGE_CHW, "hwc": IMAGE_CHW.transpose(1, 2, 0)}
    observation = create_observation(
        shape=layouts[declared_order].shape, dimensions=dimensions, floats={"data": layouts[sent_order].tobytes()}
    )
    assert np.array_equal(SensorReader(observation, 0, package, float_order).read([observation])[0], IMAGE_CHW)


@given(st.integers(1, 8), st.integers(1, 9), st.integers(1, 9))
def test_uint8_images_round_trip(channels, height, width):
    image = np.random.default_rng(0).integers(256, size=(channels, height, width), dtype=np.uint8)
    record = messages.Message().output.step.behaviors.add().value.records.add()
    write_observation(record, sensor := Sensor("eye", image.shape, is_goal=True, is_bytes=True), image)
    reader = SensorReader(record.observations[0], 0, "4.0.1", "auto")
    assert reader.sensor == sensor
    assert np.array_equal(reader.read(record.observations)[0], image)


def test_one_channel_without_a_mapping_is_the_mean_of_three():
    Image.new("RGB", (2, 1), (30, 60, 120)).save(file := io.BytesIO(), "PNG")
    assert images.decode(file.getvalue(), (1, 1, 2), []).tolist() == [[[70, 70]]]


VALID_PNG = images.encode(np.zeros((3, 5, 7), np.uint8))[0]


@pytest.mark.parametrize(
    ("data", "shape", "expected_message"),
    [
        (
            VALID_PNG[:-20],
            (3, 5, 7),
            r"3 channel\(s\) 5 high and 7 wide, is damaged: a PNG is cut short after \d+ bytes",
        ),
        (VALID_PNG[:45] + b"?" + VALID_PNG[46:], (3, 5, 7), "fails its checksum"),
        (VALID_PNG, (3, 6, 7), "6 high and 7 wide, is damaged: a PNG is 5 high and 7 wide"),
        (VALID_PNG, (4, 5, 7), "holds 1 PNG file.*need 2"),
    ],
)
def test_corrupt_png_error_reports_image_sizes(data, shape, expected_message):
    observation = create_observation(shape=shape, dimensions=[1, 2, 2], compression=1, pngs=data)
    with pytest.raises(GreenroomError, match=expected_message):
        SensorReader(observation, 0, "4.0.0", "auto").read([observation])


class BlankCameraEnvironment(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (20, 20, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.full((20, 20, 3), 205, np.uint8), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def test_blank_camera_stops_run_within_one_rollout():
    with pytest.raises(GreenroomError, match=r"is blank: its first \d\d\d frames.*graphics are off"):
        train_small_run(BlankCameraEnvironment, rollout=32)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"image_encoder": "nature_cnn"}, "'camera' is 28 x 28, but the encoder nature_cnn needs at least 36 x 36"),
        ({"algo": "sac", "replay": 10**10}, r"10,000,000,000 steps, at 4,7\d\d bytes each for camera \[3, 28, 28\]"),
        ({"rollout": 10**8}, "1,600,000,000 steps, with 2,352 bytes"),
        ({"read_as": {"camera": "entities"}}, "Entities need two axes"),
        ({"read_as": {"camra": "goal"}}, "Did you mean 'camera'"),
    ],
)
def test_invalid_image_settings_error_reports_sizes(settings, expected_message):
    with pytest.raises(GreenroomError, match=expected_message):
        train_small_run("beacon", **settings)
