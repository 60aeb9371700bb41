"""The contract check: a short random play of one environment, replayed to detect shared state or a bad copy."""

import ctypes
import functools
import importlib.machinery
import math
import random
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np

from greenroom.brains.base import Brain, RandomBrain
from greenroom.core.errors import GreenroomError
from greenroom.core.spaces import Spaces
from greenroom.core.spec import Spec
from greenroom.core.turn import Turn
from greenroom.environments.base import Environment
from greenroom.environments.reachability import SCALAR_TYPES, is_library, list_children, list_reachable_objects

MAX_STEPS = 32
MAX_SUSPECTED_STEPS = 1024
"""For an environment that can share state, which may first show in the reward at the end of an episode."""
MIN_COMPARED_STEPS = 6
PLAY_SECONDS = 0.08
"""The time budget of the first play. A comparison that finds nothing takes two to three times as long."""
CONFIRMATION_ROUNDS = 12
"""A random value passes a round with a probability of at most 1/4."""
FULL_LENGTH_ROUNDS = 4
SAMPLE_SIZE = 256

type Trace = np.ndarray
"""`[steps + 1, values]`: a summary of each turn."""


class RandomStepError(Exception):
    """The user's `step` raised `error`, which is correct if the action was illegal and the environment has no mask."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


def step_randomly(environment: Environment, brains: Mapping[str, Brain], turns: Mapping[str, Turn]) -> dict[str, Turn]:
    actions = {name: brain.decide(turns[name].requests) for name, brain in brains.items()}
    try:
        return environment.step(actions)
    except GreenroomError:
        raise
    except Exception as error:
        raise RandomStepError(error) from error


class Probe:
    """Plays `environment`, whose adapter raises if the user's code breaks the contract. `spaces` is by behavior."""

    def __init__(self, environment: Environment, spaces: Mapping[str, Spaces]) -> None:
        self._environment, self._spaces = environment, spaces
        objects = [value for value in list_reachable_objects(environment) if type(value) not in (Spaces, Spec)]
        fingerprints = [(value, _compute_fingerprint(value)) for value in objects]  # The excluded types fill caches.
        self._trace = self._record_until_timeout(MAX_STEPS)
        self.is_complete = len(self._trace) > MAX_STEPS
        """False if the time budget ended the play."""
        self._changed_objects = [value for value, before in fingerprints if _compute_fingerprint(value) != before]

    def is_affected_by(self, create_other: Callable[[], Environment], is_suspected: bool = False) -> bool:
        """Return whether creating or playing a second environment changes the results of this one.

        A slow environment is compared only if it `is_suspected`, or if its code shows a way to share state.
        """
        try:
            other = create_other()
        except GreenroomError:
            raise
        except Exception:  # The first creation succeeded, so the simulator allows only one instance.
            return True
        with other:
            is_suspected = is_suspected or self._can_share_state(other)
            if len(self._trace) <= MIN_COMPARED_STEPS:
                return is_suspected and self._compare(other, self._record(self._environment, MIN_COMPARED_STEPS + 1))
            if self._compare(other, self._trace):
                return True
            is_extended = is_suspected and self.is_complete
            return is_extended and self._compare(other, self._record_until_timeout(MAX_SUSPECTED_STEPS))

    def _compare(self, other: Environment, trace: Trace) -> bool:
        """Return whether interleaving the steps of `other` changes `trace`."""
        record_alone = functools.partial(self._record, self._environment)
        record_interleaved = functools.partial(self._record_interleaved, other)
        variant = record_interleaved(len(trace))
        if np.array_equal(variant, trace):
            return False
        # It is recorded again, because creating a second environment can change this one permanently.
        return _confirm_difference(record_alone, record_interleaved, record_alone(len(trace)), variant)

    def differs_from(self, original: Environment) -> bool:
        """Return whether `original` gives different results for the same seed and actions."""

        def record_original(row_count: int) -> Trace:
            # It always ends in the same state, which a copy may still read through a closure.
            return self._record(original, len(self._trace))[:row_count]

        record_copy = functools.partial(self._record, self._environment)
        return _confirm_difference(record_original, record_copy, record_original(len(self._trace)), self._trace)

    def _play(self, environment: Environment, seed: int) -> Iterator[np.ndarray]:
        brains = {name: RandomBrain(seed).attach(spaces) for name, spaces in self._spaces.items()}
        turns = environment.reset(seed)
        while True:
            yield np.concatenate([_summarize_turn(turns[name]) for name in brains])
            turns = step_randomly(environment, brains, turns)

    def _record(self, environment: Environment, row_count: int, seed: int = 0) -> Trace:
        return np.array(list(islice(self._play(environment, seed), row_count)))

    def _record_until_timeout(self, max_step_count: int) -> Trace:
        deadline, rows = time.perf_counter() + PLAY_SECONDS, []
        for row in islice(self._play(self._environment, seed=0), max_step_count + 1):
            rows.append(row)
            if len(rows) > 1 and time.perf_counter() > deadline:
                break
        return np.array(rows)

    def _record_interleaved(self, other: Environment, row_count: int) -> Trace:
        try:
            pairs = zip(self._play(self._environment, seed=0), self._play(other, seed=1), strict=False)
            return np.array([row for row, _ in islice(pairs, row_count)])
        except Exception:
            self._record(other, row_count, seed=1)  # An error that also occurs alone is the user's to see.
            return np.full((row_count, self._trace.shape[1]), np.nan)

    def _can_share_state(self, other: Environment) -> bool:
        changed_ids = set(map(id, self._changed_objects))
        return any(id(value) in changed_ids or _has_external_state(value) for value in list_reachable_objects(other))


def create_shared_state_error(name: str, remedy: str) -> GreenroomError:
    return GreenroomError(
        f"The instances of {name} share state: for the same seed and actions, one returns other observations or "
        f"rewards while a second one runs, or no second one can be created. Expected independent instances. {remedy}"
    )


def _confirm_difference(
    record_reference: Callable[[int], Trace], record_variant: Callable[[int], Trace], reference: Trace, variant: Trace
) -> bool:
    """Return whether some value of `reference` recurs in every `record_reference`, and in no `record_variant`.

    Values that no seed controls fail that test. The order is irregular, because episodes can be periodic.
    """
    is_candidate = reference != variant
    order = random.Random(0)
    for round_index in range(CONFIRMATION_ROUNDS):
        for is_variant in order.sample([False, True], 2):
            if not is_candidate.any():
                return False
            # After a few rounds the earliest candidate is enough, and its replays are the shortest.
            rows = np.flatnonzero(is_candidate.any(axis=1))
            row_count = int(rows[0 if round_index >= FULL_LENGTH_ROUNDS else -1]) + 1
            trace = (record_variant if is_variant else record_reference)(row_count)
            is_candidate[:row_count] &= (trace != reference[:row_count]) == is_variant
            is_candidate[row_count:] = False
    return bool(is_candidate.any())


def _summarize_turn(turn: Turn) -> np.ndarray:
    """Return a fixed number of values, so that traces are comparable whichever agents appear in a turn."""
    requests, endings = turn.requests, turn.endings
    values = np.concatenate([np.zeros(1, np.uint8), *(sensor.ravel() for sensor in requests.observations)])
    totals = [values.sum(dtype=np.float64), requests.rewards.sum(), requests.masks.sum(), 0, 0, 0]
    if endings:
        final_total = sum(sensor.sum(dtype=np.float64) for sensor in endings.observations)
        totals[3:] = len(endings.slots), endings.rewards.sum(), final_total
    return np.concatenate([totals, values[np.linspace(0, len(values) - 1, SAMPLE_SIZE).astype(int)]])


def _compute_fingerprint(value: Any) -> object:
    """Return a value that changes when `value` is modified in place."""
    if type(value) is np.ndarray:
        return value.flat[:: math.ceil((value.size + 1) / 4096)].tobytes()
    size = len(value) if type(value) in (list, dict, set) else 0
    return size, [child if issubclass(type(child), SCALAR_TYPES) else id(child) for child in list_children(value)]


def _has_external_state(value: Any) -> bool:
    """Return whether `value` is native code or a connection, whose state has no fingerprint."""
    if type(value) is ModuleType:
        is_native = str(vars(value).get("__file__")).endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
        return is_native and not is_library(value.__name__)
    return issubclass(type(value), ctypes.CDLL | socket.socket)
