"""Captured traffic of Unity's C# runtime, replayed against the server over real gRPC."""

import base64
import gc
import gzip
import json
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import grpc
import numpy as np
import pytest
from helpers import create_learner
from unity_helpers import find_free_port

from greenroom import Bounds, GreenroomError, Sensor, Spec
from greenroom.core.errors import EnvironmentClosedError
from greenroom.core.samplers import Sampler
from greenroom.core.spec import Action
from greenroom.environments.unity import messages, side_channels
from greenroom.environments.unity.agent_records import AgentTracker
from greenroom.environments.unity.builds import find_program
from greenroom.environments.unity.environment import UnityEnvironment
from greenroom.environments.unity.player import LaunchConfig
from greenroom.environments.unity.sensors import SensorReader
from greenroom.rollout.behavior_collector import BehaviorCollector

SAMPLER_FACTORIES = {
    "set_float_parameter": lambda call: Sampler(value=call["value"]),
    "set_uniform_sampler_parameters": lambda call: Sampler(uniform=(call["min_value"], call["max_value"])),
    "set_gaussian_sampler_parameters": lambda call: Sampler(gaussian=(call["mean"], call["st_dev"])),
    "set_multirangeuniform_sampler_parameters": lambda call: Sampler(ranges=call["intervals"]),
}


def load_capture(name):
    """Return the exchanges of a capture. Each has the request, the reply, and what mlagents-envs decoded."""
    with gzip.open(Path(__file__).parent.with_name("captures") / f"{name}.jsonl.gz", "rt") as file:
        exchanges = [json.loads(line) for line in file]
    return [exchange | {key: base64.b64decode(exchange[key]) for key in ("request", "reply")} for exchange in exchanges]


def replay_requests(port, exchanges):
    replies = []
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        call = channel.unary_unary("/communicator_objects.UnityToExternalProto/Exchange")
        for exchange in exchanges:
            replies.append(messages.Message.FromString(call(exchange["request"], timeout=20)))
            if replies[-1].header.status != 200:
                break
    return replies


def listen_for_editor():
    port = find_free_port()
    return UnityEnvironment(
        LaunchConfig(program=None, port=port, log_directory=Path(), seed=2, timeout_seconds=20)
    ), port


def parse_reply(exchange):
    return messages.Message.FromString(exchange["reply"])


def get_parameters(exchange):
    return {
        call["key"]: (SAMPLER_FACTORIES[call["call"]](call), call.get("seed", 0))
        for call in exchange.get("settings", [])
        if "key" in call
    }


def get_serial_number(observations):
    """Each captured agent writes a unique number at the start of its last sensor's latest frame."""
    return int(observations[-1][-8 if len(observations[-1]) == 24 else 0])


def get_expected_agents(exchange, behavior_name, step_kind):
    """Return what mlagents-envs decoded for all teams of a behavior, by serial number."""
    agents = {}
    for key, steps in exchange["decoded"].items():
        step = steps[step_kind]
        for row, agent_id in enumerate(step["agent_id"] if key.partition("?")[0] == behavior_name else ()):
            observations = [np.array(sensor[row], np.float32) for sensor in step["obs"]]
            masks = [flag for branch in step.get("action_mask") or () for flag in branch[row]]
            agents[get_serial_number(observations)] = {
                "key": key,
                "id": agent_id,
                "observations": observations,
                "rewards": [step["reward"][row], step["group_reward"][row]],
                "flags": masks if step_kind == "decision" else [step["interrupted"][row]],
            }
    return agents


def assert_agents_match(agents, flags, expected_agents):
    """Return the serial numbers of `agents`, in row order. Unity's flags are the inverse of `flags`."""
    rows = {get_serial_number([values[row] for values in agents.observations]): row for row in range(len(agents.slots))}
    assert rows.keys() == expected_agents.keys()
    for serial_number, row in rows.items():
        expected = expected_agents[serial_number]
        for values, expected_values in zip(agents.observations, expected["observations"], strict=True):
            assert np.array_equal(values[row], expected_values)
        assert [agents.rewards[row], agents.group_rewards[row]] == expected["rewards"]
        assert np.ravel(~flags[row]).tolist() == expected["flags"]
    return list(rows)


def get_captured_action(exchange, spec, agents):
    actions = [exchange["actions"][agent["key"]][str(agent["id"])] for agent in agents]
    continuous = np.array([action["continuous"] for action in actions]).reshape(len(actions), len(spec.continuous))
    discrete = np.array([action["discrete"] for action in actions]).reshape(len(actions), len(spec.branches))
    return Action(continuous, discrete.astype(int))


def pop_statistics(environment):
    statistics = {}
    while environment.statistics:
        name, value, aggregation = environment.statistics.popleft()
        statistics.setdefault(name, []).append([value, aggregation])
    return statistics


def summarize_reply(reply):
    """Return the fields that Unity reads."""
    step = reply.input.step
    actions = {
        entry.key: [(action.continuous, list(action.discrete)) for action in entry.value.actions]
        for entry in step.behaviors
        if entry.value.actions
    }
    return reply.header.status, reply.input.HasField("step"), step.command, actions


@pytest.mark.parametrize("scenario", ["lockstep", "ragged", "teams"])
def test_replayed_capture_matches_mlagents_envs(scenario):
    exchanges, (environment, port), slots = load_capture(scenario), listen_for_editor(), {}
    with ThreadPoolExecutor(1) as executor, environment:
        replay = executor.submit(replay_requests, port, exchanges)
        environment.set_seeded_parameters(get_parameters(exchanges[1]))
        turns = environment.reset(0)
        for number, exchange in enumerate(exchanges[2:], 3):
            assert pop_statistics(environment) == exchange.get("stats", {})
            actions = {}
            for name, spec in environment.specs.items():
                decisions = get_expected_agents(exchange, name, "decision")
                endings = get_expected_agents(exchange, name, "terminal")
                if (scenario, number, name) == ("ragged", 55, "Ragged"):
                    # The episode ended right after a request: one ending with both rewards, and no decision.
                    serial_number = next(key for key, agent in decisions.items() if agent["id"] == 0)
                    endings[serial_number]["rewards"][0] += decisions.pop(serial_number)["rewards"][0]
                # An agent that never requested a decision has no episode to end.
                endings = {key: agent for key, agent in endings.items() if key in slots}
                if name not in turns:
                    assert not decisions and not endings
                    continue
                turn = turns[name]
                if turn.abandoned is not None:
                    assert (scenario, number, sorted(turn.abandoned)) == ("lockstep", 42, [0, 1, 2, 3])
                    slots.clear()
                assert (turn.endings is None) == (not endings)
                if endings:
                    serial_numbers = assert_agents_match(turn.endings, turn.endings.terminal, endings)
                    assert [slots.pop(key) for key in serial_numbers] == list(turn.endings.slots)
                serial_numbers = assert_agents_match(turn.requests, turn.requests.masks, decisions)
                for serial_number, slot in zip(serial_numbers, turn.requests.slots, strict=True):
                    assert slots.setdefault(serial_number, slot) == slot
                if exchange["actions"] is not None:
                    actions[name] = get_captured_action(exchange, spec, [decisions[key] for key in serial_numbers])
            if number == len(exchanges):
                break
            environment.set_seeded_parameters(get_parameters(exchange))
            if parse_reply(exchange).input.step.command == messages.RESET:
                environment.request_reset()
            try:
                turns = environment.step(actions)
            except EnvironmentClosedError:
                assert (scenario, number) == ("ragged", len(exchanges) - 1)
                break
        environment.close()

        replies = replay.result()
        assert len(replies) == len(exchanges)
        assert replies[0].input.initialization_input.version == "1.5.0"
        assert (
            replies[0].input.initialization_input.capabilities
            == parse_reply(exchanges[0]).input.initialization_input.capabilities
        )
        for number, (reply, exchange) in enumerate(zip(replies, exchanges, strict=True), 1):
            expected = summarize_reply(parse_reply(exchange))
            if (scenario, number) == ("ragged", 55):
                expected[3]["Ragged?team=0"][0] = bytes(8), [0, 0]
            assert summarize_reply(reply) == expected, number


def get_captured_frames(exchange, channel_id):
    side_channel = parse_reply(exchange).input.step.side_channel
    return [frame for frame in side_channels.iterate_frames(side_channel) if frame[0] == channel_id]


def test_side_channel_bytes_match_mlagents_envs():
    exchanges = load_capture("lockstep")
    for exchange in (exchanges[1], exchanges[20], exchanges[40]):
        parameters = get_parameters(exchange)
        encoded = b"".join(side_channels.encode_parameter_frame(name, *value) for name, value in parameters.items())
        assert list(side_channels.iterate_frames(encoded)) == get_captured_frames(exchange, side_channels.PARAMETERS)
        decoded = [side_channels.read_parameter(payload) for _, payload in side_channels.iterate_frames(encoded)]
        assert {name: (sampler, seed) for name, sampler, seed in decoded} == parameters
    engine_frames = side_channels.iterate_frames(side_channels.EngineConfig().encode_frames())
    assert set(engine_frames) == set(get_captured_frames(exchanges[1], side_channels.ENGINE))
    assert messages.create_reply().SerializeToString().hex() == "0a0308c8011a020a00"


def test_specs_are_read_from_the_first_record():
    environment, port = listen_for_editor()
    with ThreadPoolExecutor(1) as executor, environment:
        executor.submit(replay_requests, port, load_capture("teams")[:3])
        environment.reset(0)
    spec = environment.specs["Teams"]
    assert spec.sensors == (Sensor("goal", 2, is_goal=True), Sensor("Others", (6, 3)), Sensor("VectorSensor_size6", 6))
    assert ([branch.size for branch in spec.branches], environment.agent_count) == ([3, 2], 6)


def compute_expected_pixels(observations, row, channel_count, height, width):
    """Apply the formula that generated the captured images, before any channel mapping."""
    serial_number, _, action_count = observations[-1][row, :3].astype(int)
    channel, y, x = np.ogrid[:channel_count, :height, :width]
    return (17 * serial_number + 3 * action_count + 29 * y + 7 * x + 53 * channel) % 256


@pytest.mark.parametrize(
    ("scenario", "dtypes_by_shape"),
    [
        ("images", {(3, 4, 6): "float32", (5, 5, 5): "uint8"}),
        ("images_chw", {(4, 5, 7): "uint8", (2, 3, 4): "uint8", (3, 4, 6): "uint8"}),
        ("images_refused", {(4, 5, 7): "uint8"}),
    ],
)
def test_captured_images_are_decoded_channels_first(scenario, dtypes_by_shape):
    (environment, port), exchanges, image_count = listen_for_editor(), load_capture(scenario), 0
    with ThreadPoolExecutor(1) as executor, environment:
        executor.submit(replay_requests, port, exchanges)
        turns = environment.reset(0)
        for exchange in exchanges[2:]:
            ((name, turn),) = turns.items()
            for observations in (agents.observations for agents in (turn.endings, turn.requests) if agents):
                assert {images.shape[1:]: images.dtype.name for images in observations[:-1]} == dtypes_by_shape
                for images, row in product(observations[:-1], range(len(observations[0]))):
                    expected = compute_expected_pixels(observations, row, *images.shape[1:])
                    if images.shape[1] == 2:  # Two grayscale channels, each the mean of three.
                        rgb_planes = compute_expected_pixels(observations, row, 6, 3, 4).reshape(2, 3, 3, 4)
                        expected = np.rint(rgb_planes.mean(axis=1))
                    assert images[row] * (1 if images.dtype == np.uint8 else 255) == pytest.approx(expected, abs=1e-4)
                    image_count += 1
            if exchange is not exchanges[-1]:
                agent_count = len(turn.requests.slots)
                turns = environment.step({name: Action(np.zeros((agent_count, 0)), np.zeros((agent_count, 1), int))})
    assert image_count >= 2 * len(dtypes_by_shape) * (len(exchanges) - 2)


def test_closing_before_the_first_reset_sends_quit():
    """Closing the connection at that point would not stop Unity."""
    environment, port = listen_for_editor()
    with ThreadPoolExecutor(1) as executor, environment:
        replay = executor.submit(replay_requests, port, load_capture("lockstep")[:2])
        environment._events.get(timeout=20)
    assert summarize_reply(replay.result()[1])[:3] == (200, True, messages.QUIT)


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="reads Linux's socket table")
def test_server_listens_on_loopback_only_and_does_not_share_its_port():
    environment, port = listen_for_editor()
    with environment:
        rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
        hosts = {row[1].partition(":")[0] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"}
        assert hosts and hosts <= {"0100007F", "0" * 16 + "FFFF00000100007F", "0" * 24 + "01000000"}
        with pytest.raises(GreenroomError, match=f"Port {port} is in use"):
            UnityEnvironment(LaunchConfig(program=None, port=port, log_directory=Path()))
    socket.create_server(("127.0.0.1", port)).close()


def test_memory_usage_is_constant_while_agents_are_spawned_and_destroyed():
    spec = Spec([Sensor("x", 1)], [Bounds()])
    records = messages.Message().output.step.behaviors.add().value.records
    for index in range(1000):
        records.add(done=index < 500).observations.add(shape=[1]).floats.data = bytes(4)
    tracker = AgentTracker(spec, [SensorReader(records[0].observations[0], 0, "", "auto")])
    learner = create_learner(spec, agents=1, rollout=2000, epochs=1, hidden=[4])
    collector, step_count = BehaviorCollector(learner, np.random.default_rng(0)), 0

    def measure_memory_after(generations):
        nonlocal step_count
        for generation in generations:
            for index, record in enumerate(records):
                record.id = 500 * generation + index
            tracker.add_records("player", records)
            collector.record_turn(turn := tracker.pop_turn())
            if rollout := collector.pop_rollout():
                step_count += rollout.step_count
            collector.select_actions(turn.requests)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    measure_memory_after(range(20))
    tracemalloc.start()
    try:
        early_bytes, late_bytes = measure_memory_after(range(20, 40)), measure_memory_after(range(40, 140))
    finally:
        tracemalloc.stop()
    assert (len(tracker.slots), max(tracker.slots.values()), step_count) == (500, 499, 68_000)
    assert late_bytes - early_bytes < 100_000


@pytest.mark.parametrize(
    ("platform", "files", "build_path", "expected"),
    [
        ("linux", ["My Game.x86_64", "My Game"], "My Game.exe", "My Game.x86_64"),
        ("linux", ["v1.2"], "v1.2", "v1.2"),
        ("darwin", ["Game.app/Contents/MacOS/Other"], "Game", "Game.app/Contents/MacOS/Other"),
        ("darwin", ["G.app/Contents/MacOS/A", "G.app/Contents/MacOS/G"], "G.app", "G.app/Contents/MacOS/G"),
        ("win32", ["Game.exe"], "Game", "Game.exe"),
        ("win32", ["Build/UnityCrashHandler64.exe", "Build/Zoo.exe"], "Build", "Build/Zoo.exe"),
    ],
)
def test_find_program_on_each_platform(platform, files, build_path, expected):
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    assert find_program(build_path, platform) == Path(expected).absolute()
