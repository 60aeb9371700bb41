"""Serves a scene over Unity's ML-Agents protocol, so that the Unity path can be exercised without Unity."""

import logging
import math
import os
import struct
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.samplers import Sampler
from greenroom.core.spec import DEFAULT_BEHAVIOR, Action
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.environments.unity import messages, side_channels
from greenroom.environments.unity.sensors import write_observation
from greenroom.environments.unity.side_channels import Aggregation, Statistic
from greenroom.scenes.arena import ArenaEnvironment, create_scene_environment, get_teams
from greenroom.scenes.base import Scene
from greenroom.utils.signals import handle_stop_signals

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
import grpc

type _Proto = Any
"""A protobuf message or repeated field. Their classes are built at run time."""
type _Exchange = grpc.UnaryUnaryMultiCallable[_Proto, _Proto]

PACKAGE_VERSION = "4.0.1"
"""The version of Unity's ML-Agents package that the server reports."""
CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.initial_reconnect_backoff_ms", 100),
]

log = logging.getLogger(__name__)


class SceneServer:
    """Like a Unity game, it takes continuous actions in [-1, 1] and choices from 0, whatever the scene's ranges are."""

    def __init__(self, scene: Scene, behavior: str, agent_count: int) -> None:
        """`behavior` is one Behavior Name, or a comma-separated name for each team."""
        self._scene, self._spec, self._agent_count = scene, scene.spec, agent_count
        self._teams = get_teams(scene)
        team_ids, names = sorted(set(self._teams)), behavior.split(",")
        if len(names) not in (1, len(team_ids)):
            raise GreenroomError(
                f"--behavior gives {len(names)} names for {len(team_ids)} team(s). Give one, or one for each team."
            )
        self._behavior_keys = {team: f"{names[index % len(names)]}?team={team}" for index, team in enumerate(team_ids)}
        low, high = np.array(self._spec.continuous, np.float32).reshape(-1, 2).T
        is_bounded = np.isfinite(low) & np.isfinite(high)
        self._scale_low, self._scale_high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
        self._action_bounds = low, high
        self._branch_starts = np.array([branch.start for branch in self._spec.branches], int)
        self._samplers: dict[str, Sampler] = {}
        self._time_scale, self._is_real_time = 1.0, True
        self._action_indices = np.zeros(0, int)
        """For each pending request, the index of its action in the trainer's reply, which is ordered by team."""
        self.step_count = 0

    def serve(self, port: int, timeout_seconds: float) -> None:
        """Connect to the trainer within `timeout_seconds`, and serve it until it quits or disconnects."""
        with grpc.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS) as channel:
            exchange = channel.unary_unary(
                f"/{messages.SERVICE}/{messages.METHOD}",
                messages.Message.SerializeToString,
                messages.Message.FromString,
            )
            handshake = _create_output_message(
                initialization_output={
                    "name": "AcademySingleton",
                    "version": messages.VERSION,
                    "package": PACKAGE_VERSION,
                    "capabilities": messages.CAPABILITIES,
                }
            )
            try:
                initialization = exchange(
                    handshake, timeout=timeout_seconds, wait_for_ready=True
                ).input.initialization_input
            except grpc.RpcError:
                raise GreenroomError(
                    f"No trainer answered on port {port} within {timeout_seconds:g} s. Start `greenroom learn` too."
                ) from None
            try:
                # A KeyboardInterrupt inside a call can leave gRPC's lock held, which deadlocks the next call.
                with handle_stop_signals() as should_stop:
                    self._serve_steps(exchange, initialization, should_stop)
            except grpc.RpcError:
                log.warning("The trainer disconnected.")

    def _serve_steps(self, exchange: _Exchange, initialization: _Proto, should_stop: Callable[[], bool]) -> None:
        game_count = math.ceil(self._agent_count / len(self._teams)) * max(initialization.areas, 1)
        self._environment = create_scene_environment(self._scene, game_count)
        rng = np.random.default_rng(initialization.seed % 2**31)
        reply = exchange(messages.Message(header={"status": messages.OK}))
        is_first_step, next_step_time = True, 0.0
        while reply.header.status == messages.OK and (step_input := reply.input.step).command != messages.QUIT:
            if should_stop():
                exchange.future(messages.create_shutdown_message(), timeout=2).exception()  # As the Editor's Stop does.
                raise KeyboardInterrupt
            self._apply_side_channel(step_input.side_channel)
            if is_first_step or step_input.command == messages.RESET:
                turn = self._environment.reset(int(rng.integers(2**31)))[DEFAULT_BEHAVIOR]
            else:
                turn = self._environment.step({DEFAULT_BEHAVIOR: self._decode_actions(step_input)})[DEFAULT_BEHAVIOR]
                self.step_count += len(self._action_indices)
            if self._is_real_time:
                time.sleep(max(next_step_time - time.monotonic(), 0))
                next_step_time = time.monotonic() + 1 / (self._scene.frames_per_second * self._time_scale)
            reply, is_first_step = exchange(self._encode_turn(turn, is_first_step)), False

    def _apply_side_channel(self, data: bytes) -> None:
        for channel, payload in side_channels.iterate_frames(data):
            if channel == side_channels.ENGINE and payload[0] == side_channels.TIME_SCALE:
                self._time_scale = max(struct.unpack_from("<f", payload, 4)[0], 1)
            elif channel == side_channels.ENGINE and payload[0] == side_channels.CAPTURE_FRAME_RATE:
                # With a capture rate, Unity's clock runs as fast as the machine allows.
                self._is_real_time = struct.unpack_from("<i", payload, 4)[0] <= 0
            elif channel == side_channels.PARAMETERS:
                name, sampler, _ = side_channels.read_parameter(payload)
                if type(self._scene.get_parameters().get(name)) in (int, float):
                    self._samplers[name] = sampler
                    self._environment.set_parameters(self._samplers)
                else:
                    log.warning("The scene has no numeric parameter '%s', so it is ignored.", name)

    def _decode_actions(self, step_input: _Proto) -> Action:
        """Return the trainer's actions in the order of the requests and in the scene's units."""
        spec, request_count = self._spec, len(self._action_indices)
        actions_by_key = {entry.key: entry.value.actions for entry in step_input.behaviors}
        actions = [action for key in self._behavior_keys.values() for action in actions_by_key.get(key, ())]
        actions = actions[:request_count]
        continuous: np.ndarray = np.zeros((request_count, len(spec.continuous)), np.float32)
        discrete: np.ndarray = np.zeros((request_count, len(spec.branches)), int)
        if actions:
            try:
                packed = b"".join(action.continuous for action in actions)
                continuous = np.frombuffer(packed, "<f4").reshape(continuous.shape)
                discrete = np.array([action.discrete[:] for action in actions], int).reshape(discrete.shape)
            except ValueError:
                raise GreenroomError(
                    f"The trainer's actions do not fit {request_count} agents with {spec.describe_actions()}."
                ) from None
        if spec.continuous:
            continuous = self._scale_low + (continuous.clip(-1, 1) + 1) / 2 * (self._scale_high - self._scale_low)
            continuous = continuous.clip(*self._action_bounds)
        discrete = discrete + self._branch_starts
        return Action(continuous[self._action_indices], discrete[self._action_indices])

    def _encode_turn(self, turn: Turn, is_first_step: bool) -> _Proto:
        message, teams = _create_output_message(), np.array(self._teams)
        output = message.output
        self._action_indices = np.argsort(np.argsort(teams[turn.requests.slots % len(teams)], kind="stable"))
        for team, key in self._behavior_keys.items():
            if is_first_step:
                output.initialization_output.behaviors.add(
                    name=key, is_training=True, actions=messages.encode_action_spec(self._spec)
                )
            team_turn = turn
            if len(self._behavior_keys) > 1:
                team_turn = turn.select(np.tile(teams == team, self._environment.game_count).take)
            self._write_turn(output.step.behaviors.add(key=key).value.records, team_turn)
        if turn.endings is not None:
            successes = turn.endings.successes[turn.endings.successes >= 0].tolist()
            statistics = [Statistic("Scene/Success", success, Aggregation.AVERAGE) for success in successes]
            output.step.side_channel = b"".join(map(side_channels.encode_statistic_frame, statistics))
        return message

    def _write_turn(self, records: _Proto, turn: Turn) -> None:
        endings, requests, _ = turn
        if endings is not None:
            for record, terminal in zip(self._add_records(records, endings), endings.terminal.tolist(), strict=True):
                record.done, record.interrupted = True, not terminal
        restarted_slots = set() if endings is None else set(endings.slots.tolist())
        for record, mask in zip(self._add_records(records, requests), requests.masks, strict=True):
            record.masked_actions = (~mask).tobytes()
            if record.id in restarted_slots:
                record.reward = record.group_reward = 0  # The ending's record already carries them.

    def _add_records(self, records: _Proto, batch: Requests | Endings) -> list[_Proto]:
        """Append a record for each agent in `batch`, and return the new records."""
        new_records = [
            records.add(id=slot, reward=reward)
            for slot, reward in zip(batch.slots.tolist(), batch.rewards.tolist(), strict=True)
        ]
        if isinstance(self._environment, ArenaEnvironment) and batch.group_rewards is not None:
            for record, group_reward in zip(new_records, batch.group_rewards.tolist(), strict=True):
                has_teammates = self._teams.count(self._teams[record.id % len(self._teams)]) > 1
                record.group = int(self._environment.groups[record.id]) if has_teammates else 0
                record.group_reward = group_reward
        for sensor, values in zip(self._spec.sensors, batch.observations, strict=True):
            for record, row in zip(new_records, values, strict=True):
                write_observation(record, sensor, row)
        return new_records


def _create_output_message(**output: object) -> _Proto:
    return messages.Message(header={"status": messages.OK}, output=output)
