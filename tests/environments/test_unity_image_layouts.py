"""One-channel PNG sensors, and the axis order of uncompressed images in recordings."""

from pathlib import Path

import numpy as np
import pytest
from helpers import run_cli

import greenroom
from greenroom import GreenroomError
from greenroom.core.spec import Action, Branch, Sensor, Spec
from greenroom.core.turn import Requests
from greenroom.demonstrations import demo_format
from greenroom.demonstrations.dataset import load_demonstrations
from greenroom.demonstrations.target import DemonstrationTarget
from greenroom.environments.unity import images, messages
from greenroom.environments.unity.sensors import SensorReader
from greenroom.rollout.camera_check import MAX_BLANK_TURNS, CameraCheck

IMAGE = np.random.default_rng(0).random((3, 20, 24), np.float32)
CHANNELS_LAST = IMAGE.transpose(1, 2, 0)


def write_unity_recording(**observation):
    """Write a recording in which every record has `observation`, and return its spec and its path."""
    writer, pairs = demo_format.DemoWriter(Spec([Sensor("x", 1)], [], [Branch(2)]), "Agent"), []
    for step in range(12):
        pairs.append(writer.create_record([np.zeros(1)], None, 0, Action(np.zeros(0), np.array([step % 2]))))
        del pairs[-1].record.observations[:]
        pairs[-1].record.observations.add(**observation)
    writer.add_episode(pairs, is_interrupted=False)
    writer.save(path := Path("unity.demo"))
    path.write_bytes(path.read_bytes().replace(demo_format.WRITER_NAME.encode(), b"UnityDemo"))
    return demo_format.read_recording(path).spec, path


def write_float_recording(values, shape=IMAGE.shape, dimensions=(1, 2, 2)):
    return write_unity_recording(name="eye", shape=shape, dimensions=dimensions, floats={"data": values.tobytes()})


@pytest.mark.parametrize(
    ("name", "color", "frame_count", "expected"),
    [
        ("GridSensor-OneHot", (255, 0, 0), 1, 255),
        ("CameraRadar-OneHot", (255, 0, 0), 1, 255),
        ("StackingSensor_size2_Radar-OneHot", (255, 0, 0), 2, 255),
        ("Occupancy", (120, 0, 0), 1, 120),
        ("CameraSensor", (255, 0, 0), 1, 85),
        ("StackingSensor_size2_Eye", (255, 0, 0), 2, 85),
        ("GridCamera", (255, 0, 0), 1, 85),
        ("GridView", (30, 60, 120), 1, 70),
    ],
)
def test_one_channel_png_is_red_for_a_grid_and_the_mean_for_a_camera(name, color, frame_count, expected):
    png = images.encode(np.tile(np.uint8(color)[:, None, None], (1, 4, 5)))[0]
    fields = {"name": name, "shape": (frame_count, 4, 5), "dimensions": (1, 2, 2), "compression": 1}
    fields |= {"pngs": png * frame_count, "mapping": [0, 0, 0, 1, 1, 1] if frame_count == 2 else []}
    observation = messages.Pair().record.observations.add(**fields)
    assert (SensorReader(observation, 0, "3.0.0", "auto").read([observation]) == expected).all()
    spec, path = write_unity_recording(**fields)
    assert (load_demonstrations(path, spec).observations[0] == expected).all()


def test_camera_that_has_shown_other_colors_stays_averaged_on_a_red_frame():
    fields = {"name": "TopView", "shape": (1, 4, 5), "dimensions": (1, 2, 2), "compression": 1}
    pngs = [images.encode(np.tile(np.uint8(color)[:, None, None], (1, 4, 5)))[0] for color in ((0, 0, 90), (90, 0, 0))]
    observations = [messages.Pair().record.observations.add(pngs=png, **fields) for png in pngs]
    assert (SensorReader(observations[0], 0, "3.0.0", "auto").read(observations) == 30).all()


def test_empty_grid_with_a_custom_name_is_not_a_blank_camera():
    check = CameraCheck(Spec([Sensor("Radar-OneHot", (1, 20, 20), is_bytes=True)], [], [Branch(2)]))
    requests = Requests(np.arange(1), (np.zeros((1, 1, 20, 20), np.uint8),), np.zeros(1), np.ones((1, 2), bool))
    for _ in range(MAX_BLANK_TURNS + 1):
        check.check_frames(requests)


@pytest.mark.parametrize(("values", "float_order"), [(CHANNELS_LAST, "hwc"), (IMAGE, "chw")])
def test_recording_from_package_3_or_later_requires_float_order(values, float_order):
    spec, path = write_float_recording(values)
    with pytest.raises(GreenroomError, match=r"axis order of its uncompressed image 'eye'.*cloning\.float_order=hwc"):
        load_demonstrations(path, spec)
    assert np.array_equal(load_demonstrations(path, spec, float_order).observations[0][0], IMAGE)
    target = DemonstrationTarget("unity.demo", path, {"float_order": float_order})
    assert np.array_equal(target.training_data.observations[0][0], IMAGE)
    assert greenroom.inspect(path)["problems"] == []


@pytest.mark.parametrize("float_order", ["auto", "chw"])
def test_recording_with_only_one_possible_order_needs_no_setting(float_order):
    spec, path = write_float_recording(CHANNELS_LAST, CHANNELS_LAST.shape, (2, 2, 1))
    assert np.array_equal(load_demonstrations(path, spec, float_order).observations[0][0], IMAGE)
    spec, path = write_float_recording(IMAGE[:1], IMAGE[:1].shape)
    assert np.array_equal(load_demonstrations(path, spec, float_order).observations[0][0], IMAGE[:1])


@pytest.mark.long
def test_train_on_a_recording_accepts_the_setting_that_its_error_names():
    _, path = write_float_recording(CHANNELS_LAST)
    command = ["train", path, "--no-media", "--steps", 100, "--set", "minibatch=4", "--set", "hidden=[8]"]
    assert "--set float_order=hwc" in run_cli(*command).stderr
    result = run_cli(*command, "--set", "float_order=hwc")
    assert result.exit_code == 0, result.output
    result = run_cli(*command, "--resume")
    assert result.exit_code == 0, result.output


def test_recorded_grid_keeps_its_cell_codes():
    spec, codes = Spec([Sensor("board", (2, 3, 3), is_bytes=True, is_grid=True)], [], [Branch(2)]), np.arange(18)
    writer, board = demo_format.DemoWriter(spec, "Agent"), codes.astype(np.uint8).reshape(2, 3, 3)
    writer.add_episode([writer.create_record([board], None, 0, None) for _ in range(3)], is_interrupted=False)
    writer.save(path := Path("board.demo"))
    for reading_spec in (spec, demo_format.read_recording(path).spec):
        values = load_demonstrations(path, reading_spec).observations[0][0]
        assert np.array_equal(reading_spec.sensors[0].to_model_input(values), board)
