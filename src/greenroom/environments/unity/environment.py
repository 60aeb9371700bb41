"""A Unity game: any number of players that step independently, presented as one environment."""

import functools
import logging
import queue
import re
import struct
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from greenroom.core.errors import EnvironmentDisconnectedError, GreenroomError
from greenroom.core.samplers import Sampler
from greenroom.core.spec import Action, Spec
from greenroom.core.turn import Turn
from greenroom.core.types import FloatOrder
from greenroom.environments.base import Environment
from greenroom.environments.unity import messages, side_channels
from greenroom.environments.unity.agent_records import AgentTracker, read_spec, write_actions
from greenroom.environments.unity.messages import PlayerError, ProtoMessage, get_behavior_name
from greenroom.environments.unity.player import EDITOR_STOPPED, LaunchConfig, Player
from greenroom.environments.unity.sensors import get_float_order
from greenroom.environments.unity.server import PlayerEvent
from greenroom.environments.unity.side_channels import Statistic

POLL_SECONDS = 0.2
MAX_BEHAVIORS = 256
MAX_UNREAD_STATISTICS = 100_000
PLAYER_SEED_STRIDE = 10_000

log = logging.getLogger(__name__)


class UnityEnvironment(Environment):
    """Turns are keyed by behavior name, with all teams together. `step` returns no turns after `POLL_SECONDS`."""

    def __init__(self, launch_config: LaunchConfig) -> None:
        self.specs: dict[str, Spec] = {}
        """Grows whenever a behavior sends its first agent."""
        self.agent_count = 0
        """The number of agents that requested a decision after the first reset."""
        self.statistics: deque[Statistic] = deque(maxlen=MAX_UNREAD_STATISTICS)
        self.package = ""
        """The version of the game's ML-Agents package."""
        self._launch_config, self._float_order = launch_config, launch_config.float_order
        self._trackers: dict[str, AgentTracker] = {}
        self._parameters: dict[str, tuple[Sampler, int]] = {}
        self._initial_turns: dict[str, Turn] | None = None
        """The result of `reset` until a step or a parameter change, so that resetting again costs nothing."""
        self._events = queue.SimpleQueue[tuple[Player, object, PlayerEvent]]()
        self._players: list[Player] = []
        try:
            for index in range(launch_config.player_count):
                self._players.append(Player(launch_config, index, self._enqueue_event))
        except BaseException:
            self.close()
            raise

    @property
    def float_order(self) -> FloatOrder:
        """The axis order of uncompressed images in this game's demonstrations, or "auto" if it is unknown.

        A game on package 4.0.1 or later may have been recorded before its upgrade, in the other order.
        """
        return "hwc" if self._float_order == "auto" and get_float_order(self.package) == "hwc" else self._float_order

    def count_agents(self, behavior_name: str) -> int:
        return len(self._trackers[behavior_name].slots)

    def create_empty_turn(self, behavior_name: str) -> Turn:
        return AgentTracker(self.specs[behavior_name], self._trackers[behavior_name].readers).pop_turn()

    def set_parameters(self, samplers: Mapping[str, Sampler], seed: int = 0) -> None:
        self.set_seeded_parameters(
            {name: (sampler, seed + index) for index, (name, sampler) in enumerate(samplers.items())}
        )

    def set_seeded_parameters(self, parameters: Mapping[str, tuple[Sampler, int]]) -> None:
        """Set each parameter's sampler and seed. Only changes are sent, since sending restarts a random sequence."""
        changed = {name: value for name, value in parameters.items() if self._parameters.get(name) != value}
        if not changed:
            return
        self._parameters |= changed
        for player in self._players:
            if player.stage != "connecting":
                player.outbox += _encode_parameters(changed, player)
                self._initial_turns = None

    def request_reset(self) -> None:
        """Make the next reply to each player a reset instead of actions."""
        for player in self._players:
            player.needs_reset = player.stage == "playing"

    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        """`seed` is ignored, because Unity accepts a seed only when it connects."""
        if self._initial_turns is None:
            self.request_reset()
            self._send_replies({})
            while any(player.needs_reset or player.stage != "playing" for player in self._players):
                self._receive_events(is_resetting=True)
            self._initial_turns = turns = self._pop_turns()
            self.agent_count = self.agent_count or sum(len(turn.requests.slots) for turn in turns.values())
        return self._initial_turns

    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        """A behavior that is missing from `actions` acts with zeros."""
        self._initial_turns = None
        self._send_replies(actions)
        self._receive_events()
        return self._pop_turns()

    def close(self) -> None:
        with ExitStack() as cleanup:
            for player in self._players:
                player.server.request_shutdown()
                cleanup.callback(player.close, graceful=True)
        self._players = []

    def _enqueue_event(self, player: Player, connection_id: object, event: PlayerEvent) -> None:
        self._events.put((player, connection_id, event))

    def _send_replies(self, actions: Mapping[str, Action]) -> None:
        for player in self._players:
            if player.pending_requests is None:
                continue
            if player.needs_reset:
                self._send_reset(player)
                continue
            reply = messages.create_reply(messages.STEP, player.outbox)
            for behavior_key, behavior_name, request_rows in player.pending_requests:
                if request_rows and behavior_name in actions:
                    write_actions(reply, behavior_key, request_rows, actions[behavior_name])
            player.send_reply(reply)

    def _send_reset(self, player: Player) -> None:
        self._abandon_episodes(player)
        player.stage, player.needs_reset = "resetting", False
        player.send_reply(messages.create_reply(messages.RESET, player.outbox))

    def _abandon_episodes(self, player: Player) -> None:
        for behavior_key in player.behavior_specs:
            if tracker := self._trackers.get(get_behavior_name(behavior_key)):
                tracker.abandon_episodes((player.index, behavior_key))

    def _receive_events(self, is_resetting: bool = False) -> None:
        """Wait for one player, and then drain the queue, so that all ready players share one inference batch."""
        events = []
        with suppress(queue.Empty):
            events.append(self._events.get(timeout=POLL_SECONDS))
            while len(self._players) > 1:
                events.append(self._events.get_nowait())
        for player, connection_id, event in events:
            if connection_id is not player.connection_id:
                continue  # Sent before a restart.
            try:
                if isinstance(event, PlayerError):
                    raise event
                self._handle_message(player, event, is_resetting)
            except PlayerError as error:
                self._restart_player(player, error)
        if self._events.empty():
            for player in self._players:
                if failure := player.detect_failure():
                    self._restart_player(player, failure)

    def _restart_player(self, player: Player, error: PlayerError) -> None:
        was_playing = player.stage == "playing"
        self._abandon_episodes(player)
        player.restart_or_raise(error)
        if self._launch_config.program is not None:
            return
        if was_playing:
            raise EnvironmentDisconnectedError(f"{EDITOR_STOPPED}.", self._wait_for_play)
        self._prompt_for_play()

    def _wait_for_play(self, should_stop: Callable[[], bool]) -> None:
        """Return once the Editor has connected and been reset. Its first requests come from a later `step`."""
        (editor,) = self._players
        self._prompt_for_play()
        editor.reset_deadline()
        while editor.stage == "connecting" and not should_stop():
            self._receive_events()

    def _prompt_for_play(self) -> None:
        timeout_seconds = self._launch_config.timeout_seconds
        log.warning("%s. Press Play within %g s to continue, or Ctrl-C to finish.", EDITOR_STOPPED, timeout_seconds)

    def _handle_message(self, player: Player, message: ProtoMessage, is_resetting: bool) -> None:
        output = message.output
        player.behavior_specs |= {
            behavior_spec.name: behavior_spec for behavior_spec in output.initialization_output.behaviors
        }
        if player.stage == "connecting":
            player.log_connection()
            player.outbox += _encode_parameters(self._parameters, player)
        if player.stage == "connecting" or (is_resetting and player.needs_reset):
            self._send_reset(player)
            return
        self._read_statistics(player, output.step.side_channel)
        record_lists = [(entry.key, entry.value.records) for entry in output.step.behaviors if entry.value.records]
        trackers = [self._get_or_create_tracker(player, key, records[0]) for key, records in record_lists]
        player.pending_requests = [
            (key, get_behavior_name(key), tracker.add_records((player.index, key), records, _parse_team(key)))
            for (key, records), tracker in zip(record_lists, trackers, strict=True)
        ]
        player.mark_playing()

    def _read_statistics(self, player: Player, side_channel: bytes) -> None:
        try:
            for channel, payload in side_channels.iterate_frames(side_channel):
                if channel == side_channels.STATISTICS:
                    statistic = side_channels.read_statistic(payload)
                    if player.index == 0 or statistic.aggregation != side_channels.Aggregation.MOST_RECENT:
                        self.statistics.append(statistic)
        except struct.error:
            raise PlayerError("sent a malformed side-channel message") from None

    def _get_or_create_tracker(self, player: Player, behavior_key: str, first_record: ProtoMessage) -> AgentTracker:
        if behavior_key not in player.behavior_specs or len(player.behavior_specs) > MAX_BEHAVIORS:
            raise PlayerError(
                f"sent agents of the undeclared behavior {behavior_key:.60}, or over {MAX_BEHAVIORS} behaviors"
            )
        name = get_behavior_name(behavior_key)
        if (behavior_spec := player.behavior_specs[behavior_key]) is not None:
            self.package = player.server.package
            spec, readers = read_spec(behavior_spec, first_record, self.package, self._float_order)
            player.behavior_specs[behavior_key] = None
            if name not in self._trackers:
                self.specs[name], self._trackers[name] = spec, AgentTracker(spec, readers)
            if not spec.fits(self.specs[name]):
                raise GreenroomError(
                    f"The sensors or actions of {name} differ between its teams, or changed while the game was "
                    f"stopped.\n  The first agent {self.specs[name]}.\n  This agent {spec}.\n"
                    "Give the teams different Behavior Names, or undo the change."
                )
        return self._trackers[name]

    def _pop_turns(self) -> dict[str, Turn]:
        return {name: tracker.pop_turn() for name, tracker in self._trackers.items() if tracker.has_pending_turn}


@functools.lru_cache(1024)
def _parse_team(behavior_key: str) -> int:
    return int(match[1]) if (match := re.search(r"[?&]team=(-?\d{1,10})", behavior_key)) else 0


def _encode_parameters(parameters: Mapping[str, tuple[Sampler, int]], player: Player) -> bytes:
    """Offset the seeds for each player, or all players would sample the same values."""
    seed_offset = PLAYER_SEED_STRIDE * player.index
    return b"".join(
        side_channels.encode_parameter_frame(name, sampler, seed + seed_offset)
        for name, (sampler, seed) in parameters.items()
    )
