"""The adapter for a user's Gymnasium vector environment, in any of the three autoreset modes."""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from greenroom.core.errors import GreenroomError, NotFiniteError
from greenroom.core.spaces import Spaces
from greenroom.core.spec import DEFAULT_BEHAVIOR, Action
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.core.types import HostObservations
from greenroom.distributed.process_worker import CLOSE_TIMEOUT_SECONDS
from greenroom.environments.base import Environment
from greenroom.environments.contract import (
    MASK_KEY,
    RESET_VALUES,
    STEP_VALUES,
    SUCCESS_KEY,
    check_info,
    create_contract_error,
    encode_success,
    unpack_result,
)
from greenroom.environments.gymnasium.envpool import EnvPoolSeeder
from greenroom.environments.gymnasium.masks import find_vector_mask_function
from greenroom.environments.gymnasium.single import try_render
from greenroom.environments.gymnasium.types import GymVectorEnv, Info, UserValue
from greenroom.environments.randomness import EnvironmentGenerators, seed_environment
from greenroom.environments.watchdog import mark_watched


class GymnasiumVectorEnvironment(Environment):
    """With `is_borrowed`, the vector environment belongs to the user, and `close` leaves it open."""

    def __init__(
        self,
        create_vector_env: Callable[[], GymVectorEnv],
        spaces: Spaces,
        is_borrowed: bool,
        is_training: bool = False,
    ) -> None:
        self._generators = EnvironmentGenerators(is_training=is_training)
        vector_env = self._generators.create(create_vector_env, 0)
        self.specs = {DEFAULT_BEHAVIOR: spaces.spec}
        self.agent_count = vector_env.num_envs
        self.frames_per_second = vector_env.metadata.get("render_fps") or self.frames_per_second
        self._vector_env, self._spaces, self._is_borrowed = vector_env, spaces, is_borrowed
        # The attribute takes precedence: Gymnasium can share one metadata dictionary between vector environments.
        declared_mode = vector_env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._autoreset_mode = AutoresetMode(getattr(vector_env.unwrapped, "autoreset_mode", declared_mode))
        self._all_slots: np.ndarray = np.arange(self.agent_count)
        self._requesting_slots = self._all_slots
        self._last_action: Action
        self._get_masks: Callable[[np.ndarray], list[object]] | None = None
        self._pool_seeder = EnvPoolSeeder(self)
        if isinstance(vector_env.unwrapped, AsyncVectorEnv):
            vector_env.unwrapped.call("has_wrapper_attr", _CallWhenUnpickled(_detach_from_terminal))

    @mark_watched
    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        self._generators.seed(seed)
        self._pool_seeder.seed(seed)
        if isinstance(unwrapped := self._vector_env.unwrapped, AsyncVectorEnv):
            calls = [_CallWhenUnpickled(_seed_worker, seed + slot) for slot in range(self.agent_count)]
            unwrapped.set_attr("_greenroom_seeding", calls)
        observations, infos = unpack_result("reset", self._vector_env.reset(seed=seed), RESET_VALUES)
        if isinstance(infos, list | tuple):
            raise GreenroomError(
                "A vector environment's infos must be a dictionary. Remove the DictInfoToList wrapper."
            )
        check_info("reset", infos)
        self._get_masks = find_vector_mask_function(self._vector_env) if self._spaces.spec.branches else None
        self._requesting_slots = self._all_slots
        return {DEFAULT_BEHAVIOR: Turn(None, self._create_requests(observations, np.zeros(self.agent_count), infos))}

    @mark_watched
    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        if len(self._requesting_slots) == self.agent_count:
            self._last_action = Action(*map(np.array, actions[DEFAULT_BEHAVIOR]))
        else:
            # A sub-environment that is about to reset ignores its action, so it receives its previous one again.
            for last_values, new_values in zip(self._last_action, actions[DEFAULT_BEHAVIOR], strict=True):
                last_values[self._requesting_slots] = new_values
        self._generators.activate()
        try:
            result = self._vector_env.step(self._spaces.decode_batch(self._last_action))
        except (EOFError, ConnectionError):
            if not isinstance(self._vector_env.unwrapped, AsyncVectorEnv):
                raise
            raise GreenroomError(
                "The process of a sub-environment ended during step(), through sys.exit or a crash. "
                "Use a SyncVectorEnv to see the cause."
            ) from None
        observations, rewards, terminated, truncated, infos = unpack_result("step", result, STEP_VALUES)
        if type(infos) is not dict:
            check_info("step", infos)
        rewards = self._convert_batch("the rewards", rewards, np.float64)
        if not np.isfinite(rewards).all():
            raise NotFiniteError(
                "The environment's step() returned None, a NaN or an infinity in a reward. Expected one finite number "
                "for each sub-environment. Look for a missing return statement, a division by zero or an overflow."
            )
        terminated = self._convert_batch("terminated", terminated, bool)
        is_done = terminated | self._convert_batch("truncated", truncated, bool)
        resets_next_step = self._autoreset_mode is AutoresetMode.NEXT_STEP
        self._requesting_slots = np.flatnonzero(~is_done) if resets_next_step else self._all_slots
        if not is_done.any():
            return {DEFAULT_BEHAVIOR: Turn(None, self._create_requests(observations, rewards, infos))}

        done_slots = np.flatnonzero(is_done)
        if self._autoreset_mode is AutoresetMode.SAME_STEP:
            final_observations = self._spaces.encode([infos["final_obs"][slot] for slot in done_slots])
            final_infos = infos.get("final_info", {})
        else:
            final_observations, final_infos = self._spaces.encode_batch(observations, done_slots), infos
        successes = np.array([encode_success(_get_info_value(final_infos, SUCCESS_KEY, slot)) for slot in done_slots])
        final_masks = self._encode_final_masks(done_slots, final_observations, final_infos, terminated[done_slots])
        endings = Endings(
            done_slots, final_observations, rewards[done_slots], terminated[done_slots], successes, masks=final_masks
        )
        if self._autoreset_mode is not AutoresetMode.DISABLED:
            return {DEFAULT_BEHAVIOR: Turn(endings, self._create_requests(observations, rewards, infos))}

        # A partial reset reports only on the sub-environments that it resets, so its rows are merged into the step's.
        encoded = self._spaces.encode_batch(observations, self._all_slots)
        masks = np.empty((self.agent_count, self._spaces.spec.choices), bool)
        active_slots = np.flatnonzero(~is_done)
        masks[active_slots] = self._encode_masks(active_slots, tuple(values[active_slots] for values in encoded), infos)
        observations, infos = self._vector_env.reset(options={"reset_mask": is_done})
        reset_observations = self._spaces.encode_batch(observations, done_slots)
        for values, reset_values in zip(encoded, reset_observations, strict=True):
            values[done_slots] = reset_values
        masks[done_slots] = self._encode_masks(done_slots, reset_observations, infos)
        return {DEFAULT_BEHAVIOR: Turn(endings, Requests(self._all_slots, encoded, rewards, masks))}

    def _convert_batch(self, name: str, values: UserValue, dtype: type) -> np.ndarray:
        try:
            return np.array(values, dtype).reshape(self.agent_count)
        except (TypeError, ValueError):
            raise create_contract_error("step", name, values, f"an array of shape ({self.agent_count},)") from None

    def _create_requests(self, observations: object, rewards: np.ndarray, infos: Info) -> Requests:
        slots = self._requesting_slots
        encoded = self._spaces.encode_batch(observations, slots)
        return Requests(slots, encoded, rewards[slots], self._encode_masks(slots, encoded, infos))

    def _encode_masks(
        self, slots: np.ndarray, observations: HostObservations, infos: Info, is_final: bool = False
    ) -> np.ndarray:
        masks: list[object] = [None] * len(slots)
        if MASK_KEY in infos:
            masks = [_get_info_value(infos, MASK_KEY, slot) for slot in slots]
        if self._get_masks and any(mask is None for mask in masks):
            pairs = zip(masks, self._get_masks(slots), strict=True)
            masks = [method_mask if mask is None else mask for mask, method_mask in pairs]
        return self._spaces.encode_masks(masks, observations, is_final)

    def _encode_final_masks(
        self, slots: np.ndarray, observations: HostObservations, infos: Info, is_terminal: np.ndarray
    ) -> np.ndarray:
        """Only a truncation needs its final mask. After a same-step reset, `action_masks()` no longer gives it."""
        masks = np.zeros((len(slots), self._spaces.spec.choices), bool)
        is_reset = self._autoreset_mode is AutoresetMode.SAME_STEP
        is_known = not is_reset if self._get_masks else MASK_KEY in infos or self._spaces.has_observation_mask
        if is_known and len(rows := np.flatnonzero(~is_terminal)):
            masks[rows] = self._encode_masks(slots[rows], tuple(values[rows] for values in observations), infos, True)
        return masks

    def render(self, slot: int, width: int) -> np.ndarray | None:
        frames = try_render(self._vector_env)
        return None if frames is None else np.asarray(frames[slot])

    def close(self) -> None:
        self._generators.release()
        self._pool_seeder.restore()
        if self._is_borrowed:
            return
        if isinstance(self._vector_env.unwrapped, AsyncVectorEnv):
            try:
                self._vector_env.close(timeout=CLOSE_TIMEOUT_SECONDS)  # Without a timeout, it waits for a hung step.
            except (EOFError, ConnectionError):  # A worker has died, which `step` has reported.
                self._vector_env.unwrapped.closed = True
                for process in self._vector_env.unwrapped.processes:
                    process.terminate()
        else:
            self._vector_env.close()


class _CallWhenUnpickled:
    """Calls a function in a worker of an AsyncVectorEnv, which has no hook for initializing workers.

    A worker that the fork server starts, or that the user has already started, inherits no signal handler from us.
    """

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


def _seed_worker(seed: int) -> None:
    """The sub-environment is accessible only as a local variable of the worker's main loop."""
    envs = (frame.f_locals["env"] for frame, _ in traceback.walk_stack(sys._getframe()) if "env" in frame.f_locals)
    seed_environment(next(envs, None), seed)


def _detach_from_terminal() -> str:
    """Stop Ctrl-C and a hangup from reaching this process. Return an attribute name for the call that carried it."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    elif os.getpgrp() != os.getpid():
        os.setsid()
    return "spec"


def _get_info_value(infos: Info, key: str, slot: int | np.integer) -> object:
    """Return one sub-environment's value from batched infos, or None if the mask `_key` says that it has none."""
    if key not in infos or (f"_{key}" in infos and not infos[f"_{key}"][slot]):
        return None
    values = infos[key]
    if isinstance(values, dict):
        return {name: _get_info_value(values, name, slot) for name in values if not str(name).startswith("_")}
    return values[slot]
