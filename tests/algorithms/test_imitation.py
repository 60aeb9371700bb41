"""Demonstration files, behavioral cloning, GAIL and intrinsic rewards."""

import json
import time
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import parse_last_json, read_latest_arrays, read_metric_rows, run_cli, train_small_run
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import Mirror

import greenroom
from greenroom import GreenroomError
from greenroom.core.spec import Action, Bounds, Branch, Sensor, Spec
from greenroom.demonstrations import demo_format
from greenroom.environments.unity import images, messages, side_channels
from greenroom.environments.unity.side_channels import Statistic

SPEC = Spec([Sensor("image", (4, 3, 3), is_bytes=True), Sensor("x", 1)], [Bounds()], [Branch(4)])


def select_mirror_action(sign):
    return np.array([4.5 + 2.5 * sign[0]]), np.array([sign[0] > 0, 11])


def write_demo_file(choices=(1, 2, 3)):
    writer, image = demo_format.DemoWriter(SPEC, "Ball"), np.arange(36, dtype=np.uint8).reshape(4, 3, 3)
    pairs = [writer.create_record([image, np.zeros(1)], None, 0, None)]
    pairs += [
        writer.create_record([image, np.full(1, step)], None, step, Action(np.full(1, step / 4), np.array([choice])))
        for step, choice in enumerate(choices, 1)
    ]
    writer.add_episode(pairs, is_interrupted=False)
    writer.save(path := Path("ball.demo"))
    return path


def test_every_sample_recording_reads_as_the_official_loader_does(samples):
    expected = json.loads((samples / "expected.json").read_text())["demo"]
    assert expected
    for name, reference in expected.items():
        metadata = parse_last_json(run_cli("inspect", samples / name, "--json").stdout)
        shapes = [sorted(shape) for shape in (observation["shape"] for observation in reference["observations"])]
        assert (metadata["behavior"], metadata["records"], metadata["done_records"]) == tuple(
            map(reference.get, ("behavior_name", "steps", "done_records"))
        )
        assert metadata["reward_sum"] == pytest.approx(reference["reward_sum"])
        assert ([sorted(shape) for shape in metadata["sensors"].values()], metadata["problems"]) == (shapes, [])


@pytest.mark.parametrize("name", ["continuous-sameaction-01", "continuous-vector-02"])
def test_actions_correlate_with_the_next_tilt_in_unity_recordings(samples, name):
    transitions = demo_format.read_recording(samples / "demo" / f"{name}.demo").to_experience()
    tilt = (transitions.next_observations[0] - transitions.observations[0])[~transitions.is_segment_end, 0]
    assert np.corrcoef(tilt, transitions.action.continuous[~transitions.is_segment_end, 0].clip(-1, 1))[0, 1] > 0.98


def test_a_recording_round_trips_in_unity_units_with_actions_aligned_to_observations():
    returns = greenroom.play(Mirror, brain=select_mirror_action, record="mirror.demo", episodes=10, agents=2)
    transitions = demo_format.read_recording(Path("mirror.demo")).to_experience()
    assert transitions.action.continuous == pytest.approx(transitions.observations[0], abs=1e-6)
    assert (
        (transitions.action.discrete[:, 1] == 1).all()
        and transitions.terminal.all()
        and not transitions.masks[:, 4].any()
    )
    assert sorted(transitions.rewards["game"]) == pytest.approx(sorted(returns))
    with pytest.raises(GreenroomError, match="new .demo file"):
        greenroom.play(Mirror, record="mirror.demo")


def test_a_recording_that_was_never_closed_is_read_to_its_end():
    content = write_demo_file().read_bytes()
    Path("open.demo").write_bytes(bytes([2, 8, 1]).ljust(33, b"\0") + content[33 : -content[0]])
    assert greenroom.inspect("open.demo")["records"] == 4


def test_errors_name_the_corrupt_record_or_both_mismatched_shapes():
    Path("truncated.demo").write_bytes(write_demo_file().read_bytes()[:-60])
    with pytest.raises(GreenroomError, match="record 4 of 4 is cut short"):
        greenroom.inspect("truncated.demo")
    with pytest.raises(GreenroomError, match=r"image \[4, 3, 3\], x \[1\].*\n.*state \[4\]"):
        train_small_run("cartpole", cloning={"recording": "ball.demo"})
    with pytest.raises(GreenroomError, match=r"record 3 of 4 has the action \(0.5, 4\), which is out of range"):
        train_small_run(write_demo_file(choices=(1, 4, 3)))


MUTATIONS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 8), st.binary(max_size=6) | st.just(b"\xff\xff\xff\xff\x07")),
    min_size=1,
    max_size=4,
)


def apply_mutations(content, mutations):
    for fraction, deleted_count, inserted in mutations:
        index = int(fraction * len(content))
        content = (
            content[:index] + inserted + content[index + (deleted_count if deleted_count % 2 else len(inserted)) :]
        )
    return content


def read_recording(content):
    Path("fuzzed.demo").write_bytes(content)
    with suppress(GreenroomError):
        greenroom.inspect("fuzzed.demo")


def read_png(content):
    with suppress(ValueError):
        assert images.decode(content, (4, 9, 9), [0, 1, 2, 3, -1, -1]).shape == (4, 9, 9)


def read_side_channel(content):
    with suppress(side_channels.struct.error):
        for _, payload in side_channels.iterate_frames(content):
            side_channels.read_statistic(payload)


@pytest.mark.parametrize("read", [read_recording, read_png, read_side_channel])
def test_corrupt_input_neither_crashes_a_reader_nor_exhausts_time_or_memory(read):
    valid_content = {
        read_recording: write_demo_file().read_bytes(),
        read_png: images.encode(np.zeros((4, 9, 9), np.uint8))[0],
        read_side_channel: 3 * side_channels.encode_statistic_frame(Statistic("name", 1, 0)),
    }[read]
    read(valid_content)

    @settings(max_examples=400)
    @given(MUTATIONS)
    def check_reader(mutations):
        content, start_time = apply_mutations(valid_content, mutations), time.process_time()
        tracemalloc.start()
        try:
            read(content)
            assert tracemalloc.get_traced_memory()[1] < 2**22
        finally:
            tracemalloc.stop()
        assert time.process_time() - start_time < 2

    check_reader()


def test_a_recording_of_huge_images_is_rejected_before_they_are_decoded():
    pair = messages.Pair(action={"discrete": [0]})
    pair.record.observations.add(shape=[3, 2300, 2300], compression=1, pngs=b"x")
    header = demo_format.serialize_delimited(messages.RecordingHeader(version=1)).ljust(33, b"\0")
    behavior = demo_format.serialize_delimited(messages.BehaviorSpec(name="Big", actions={"branches": [2]}))
    Path("big.demo").write_bytes(header + behavior + 50_000 * demo_format.serialize_delimited(pair))
    assert "50,000 records" in greenroom.inspect("big.demo")["problems"][0]


def test_fifty_episodes_cloned_offline_drive_around_the_obstacle():
    assert run_cli("play", "car-obstacle", "--record", "expert.demo", "--episodes", 50).exit_code == 0
    assert -0.1 < train_small_run("expert.demo", steps=500_000).score < 0
    assert greenroom.evaluate("run", on="car-obstacle").success_rate >= 0.8


@pytest.mark.long
def test_gail_and_cloning_each_teach_the_car_without_an_extrinsic_reward():
    greenroom.play("car", record="car.demo", episodes=30)
    options = {"reward_scale": 0, "final_episodes": 50, "evaluation_episodes": 8}
    assert train_small_run("car", "gail", steps=100_000, gail={"recording": "car.demo"}, **options).success_rate >= 0.8
    assert (
        train_small_run(
            "car", "cloned", steps=40_000, cloning={"recording": "car.demo", "strength": 3}, **options
        ).success_rate
        >= 0.8
    )
    assert train_small_run("car", "neither", steps=40_000, **options).success_rate < 0.5


@pytest.mark.long
@pytest.mark.parametrize(
    ("signals", "expected_success_rate"),
    [({}, 1), ({"curiosity": None, "rnd": True}, 1), ({"curiosity": None}, 0)],
)
def test_the_maze_needs_an_intrinsic_reward(signals, expected_success_rate):
    assert train_small_run("maze", **signals).success_rate == expected_success_rate


@pytest.mark.long
@pytest.mark.parametrize("algo", ["sac", "actor-critic"])
def test_all_reward_signals_and_cloning_learn_together(algo):
    """Without an extrinsic reward, only the demonstrations can teach the policy to copy the sign."""
    greenroom.play(Mirror, brain=select_mirror_action, record="expert.demo", episodes=40)
    model = {"hidden": [8], "learning_rate": 3e-3}
    train_small_run(
        Mirror,
        algo=algo,
        steps=6400,
        hidden=[8],
        learning_rate=3e-3,
        reward_scale=0,
        curiosity=model,
        rnd=model,
        gail={"recording": "expert.demo", "use_vail": True, **model},
        cloning={"recording": "expert.demo", "strength": 3},
    )
    first, *_, last = rows = [row for row in read_metric_rows() if "rnd_loss" in row]
    for name in ("rnd_loss", "curiosity_forward_loss", "cloning_loss"):
        assert last[name] < first[name] / 2, name
    assert min(last[f"{name}_reward"] for name in ("curiosity", "rnd", "gail")) > 0
    assert max(row["gail_expert"] - row["gail_policy"] for row in rows) > 0.1
    assert "gail_kl" in last
    for sign in (-1, 1):
        _, choices = greenroom.load("run").act([sign], mask=[1, 1, 1, 1, 0])
        assert choices.tolist() == [sign > 0, 11]


@pytest.mark.long
def test_a_resume_may_add_a_signal_and_cloning_and_keeps_the_policy(caplog):
    greenroom.play(Mirror, record="expert.demo", episodes=20)
    train_small_run(Mirror, steps=1, hidden=[4])
    before = read_latest_arrays()["train_state/policy/weights"]
    train_small_run(
        Mirror, resume=True, steps=3000, learning_rate=1e-9, rnd={"hidden": [4]}, cloning={"recording": "expert.demo"}
    )
    assert "critic, critic_optimizer_state, cloning, rnd" in caplog.text
    assert np.allclose(read_latest_arrays()["train_state/policy/weights"], before, atol=1e-6)
