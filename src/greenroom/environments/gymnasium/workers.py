"""An environment whose agents are sharded across this process and worker processes or cluster nodes."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.spec import DEFAULT_BEHAVIOR, Action, Spec
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.distributed.process_worker import ProcessWorker
from greenroom.distributed.worker import NodeLostError, WorkerFactory, WorkerLostError, serialize_for_worker
from greenroom.environments.base import Environment
from greenroom.environments.watchdog import mark_watched

MAX_WORKER_REPLACEMENTS = 100

logger = logging.getLogger(__name__)


class MultiprocessEnvironment(Environment):
    """Each worker steps one shard of the slots, and this process the last. Results do not depend on `worker_count`.

    If `worker_count` equals `agent_count`, every slot has its own process, and this one steps none.
    """

    def __init__(
        self,
        create_shard: Callable[[range], Environment],
        spec: Spec,
        agent_count: int,
        worker_count: int,
        create_worker: WorkerFactory | None = None,
    ) -> None:
        shard_count = min(worker_count + 1, agent_count)
        boundaries = (np.arange(shard_count + 1) * agent_count // shard_count).tolist()
        shards = list(map(range, boundaries, boundaries[1:]))
        self._worker_slots = shards[:worker_count]
        self._serialized_factories = [
            serialize_for_worker(functools.partial(create_shard, slots), "Use --set workers=0.")
            for slots in self._worker_slots
        ]
        self._create_worker: WorkerFactory = create_worker or ProcessWorker
        self._workers = list(map(self._create_worker, self._serialized_factories))
        self._replacement_count = 0
        self._request_counts: list[int] = []
        try:
            self._local_shard = create_shard(shards[-1]) if shard_count > worker_count else None
        except BaseException:
            self._close_workers()
            raise
        self.specs, self.agent_count = {DEFAULT_BEHAVIOR: spec}, agent_count

    @mark_watched
    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        self._seed, self._once = seed, once
        return self._call_shards("reset", [(seed, once)] * (len(self._workers) + 1))

    @mark_watched
    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        continuous, discrete = actions[DEFAULT_BEHAVIOR]
        start, shard_arguments = 0, []
        for request_count in self._request_counts:
            rows = slice(start, start + request_count)
            shard_arguments.append(({DEFAULT_BEHAVIOR: Action(continuous[rows], discrete[rows])},))
            start = rows.stop
        return self._call_shards("step", shard_arguments)

    def _call_shards(self, method_name: str, shard_arguments: Sequence[tuple[object, ...]]) -> dict[str, Turn]:
        try:
            for worker, arguments in zip(self._workers, shard_arguments, strict=False):
                worker.send(method_name, *arguments)
            local_turns = []
            if self._local_shard:
                local_turns.append(getattr(self._local_shard, method_name)(*shard_arguments[-1])[DEFAULT_BEHAVIOR])
            turns = [*map(self._receive_turn, range(len(self._workers))), *local_turns]
        except WorkerLostError as error:
            remedy = " Add --set workers=0 to run the game in the main process and see the cause."
            raise GreenroomError(f"{error}{remedy if self._local_shard else ''}") from None
        self._request_counts = [len(turn.requests.slots) for turn in turns]
        return {DEFAULT_BEHAVIOR: _concatenate_turns(turns)}

    def _receive_turn(self, index: int) -> Turn:
        """Cluster nodes can be removed at any time, so a worker lost with its node is replaced and its slots reset."""
        try:
            turn: Turn = self._workers[index].receive()[DEFAULT_BEHAVIOR]
            return turn
        except NodeLostError as error:
            if self._replacement_count >= MAX_WORKER_REPLACEMENTS:
                raise
            logger.warning("%s Replacing it.", error)
        self._workers[index] = self._create_worker(self._serialized_factories[index])
        self._replacement_count += 1
        seed = (self._seed + self._replacement_count * self.agent_count) % 2**30
        self._workers[index].send("reset", seed, self._once)
        return self._receive_turn(index)._replace(abandoned=np.array(self._worker_slots[index]))

    def render(self, slot: int, width: int) -> np.ndarray | None:
        for worker, slots in zip(self._workers, self._worker_slots, strict=True):
            if slot in slots:
                frame: np.ndarray | None = worker.call("render", slot, width)
                return frame
        return self._local_shard.render(slot, width) if self._local_shard else None

    def _close_workers(self) -> None:
        for worker in self._workers:
            worker.close()

    def close(self) -> None:
        self._close_workers()
        if self._local_shard:
            self._local_shard.close()


def _concatenate_turns(turns: Sequence[Turn]) -> Turn:
    endings = [turn.endings for turn in turns if turn.endings is not None]
    abandoned = [turn.abandoned for turn in turns if turn.abandoned is not None]
    return Turn(
        Endings._make(map(_concatenate_field, zip(*endings, strict=True))) if endings else None,
        Requests._make(map(_concatenate_field, zip(*(turn.requests for turn in turns), strict=True))),
        np.concatenate(abandoned) if abandoned else None,
    )


def _concatenate_field(values: Sequence[np.ndarray]) -> object:
    """Concatenate one field across shards. It can also be None in all of them, or a tuple of arrays in all."""
    if values[0] is None:
        return None
    if isinstance(values[0], np.ndarray):
        return np.concatenate(values)
    return tuple(map(np.concatenate, zip(*values, strict=True)))
