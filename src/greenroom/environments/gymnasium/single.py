"""Gymnasium environments, one for each agent, stepped sequentially in this process."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.spaces import Spaces
from greenroom.core.spec import DEFAULT_BEHAVIOR, Action
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.core.types import Observations
from greenroom.environments.base import Environment
from greenroom.environments.contract import (
    MASK_KEY,
    RESET_VALUES,
    STEP_VALUES,
    SUCCESS_KEY,
    check_info,
    encode_rewards,
    encode_success,
    read_flag,
    unpack_result,
)
from greenroom.environments.gymnasium.envpool import EnvPoolSeeder
from greenroom.environments.gymnasium.masks import find_mask_function
from greenroom.environments.gymnasium.types import GymEnv, UserValue
from greenroom.environments.randomness import EnvironmentGenerators, GeneratorUsage
from greenroom.environments.watchdog import mark_watched

# Plain tuples, because one is created for every agent at every step.
type RequestRow = tuple[int, object, object, object]
"""Slot, observation, action mask, reward."""
type EndingRow = tuple[int, Observations, object, bool, object]
"""Slot, encoded final observation, reward, terminated, success."""

logger = logging.getLogger(__name__)
_failed_renderers: set[str] = set()
"""Packages whose renderer is never retried: MuJoCo aborts the process on its second failure."""


class GymnasiumEnvironment(Environment):
    def __init__(
        self,
        create_env: Callable[[], GymEnv],
        spaces: Spaces,
        slots: range,
        usage: GeneratorUsage | None = None,
        is_training: bool = False,
    ) -> None:
        self.specs = {DEFAULT_BEHAVIOR: spaces.spec}
        self.agent_count = len(slots)
        self._spaces = spaces
        self._generators = EnvironmentGenerators(usage, is_training)
        self._envs = {slot: self._generators.create(create_env, slot) for slot in slots}
        check_distinct_instances([env.unwrapped for env in self._envs.values()])
        self.frames_per_second = self._envs[slots[0]].metadata.get("render_fps") or self.frames_per_second
        self._pool_seeder = EnvPoolSeeder(self._envs)
        self._mask_functions: dict[int, Callable[[], object] | None] = {}
        self._requesting_slots: list[int] = []
        self._should_autoreset = True

    @mark_watched
    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        self._should_autoreset = not once
        self._generators.seed(seed)
        self._pool_seeder.seed(seed + min(self._envs))
        rows = [self._reset_slot(slot, seed + slot) for slot in self._envs]
        return {DEFAULT_BEHAVIOR: Turn(None, self._create_requests(rows))}

    @mark_watched
    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        generators = self._generators
        generators.activate()
        request_rows: list[RequestRow] = []
        ending_rows: list[EndingRow] = []
        final_masks: dict[int, np.ndarray] = {}
        for slot, action in zip(self._requesting_slots, self._spaces.decode(actions[DEFAULT_BEHAVIOR]), strict=True):
            if generators.shared_generators:
                generators.select(slot)
            result = self._envs[slot].step(action)
            try:
                observation, reward, terminated, truncated, info = result
                mask, needs_validation = info.get(MASK_KEY), bool(terminated or truncated)
            except (TypeError, ValueError, AttributeError):
                needs_validation = True
            if needs_validation:
                observation, reward, terminated, truncated, info = unpack_result("step", result, STEP_VALUES)
                mask = check_info("step", info).get(MASK_KEY)
                terminated, truncated = read_flag("terminated", terminated), read_flag("truncated", truncated)
            # A terminal state needs no mask, and the user's method may not work in one.
            if mask is None and (get_mask := self._mask_functions[slot]) and not terminated:
                mask = get_mask()
            if not (terminated or truncated):
                request_rows.append((slot, observation, mask, reward))
                continue
            # Encode it now, because `reset` may overwrite the same buffer.
            final_observation = self._spaces.encode([observation])
            if not terminated and (mask is not None or self._spaces.has_observation_mask):
                final_masks[len(ending_rows)] = self._spaces.encode_masks([mask], final_observation, is_final=True)[0]
            ending_rows.append((slot, final_observation, reward, terminated, info.get(SUCCESS_KEY)))
            if self._should_autoreset:
                seed = generators.draw_episode_seed(slot) if generators.seeds_every_episode else None
                request_rows.append(self._reset_slot(slot, seed))
        endings = self._create_endings(ending_rows, final_masks) if ending_rows else None
        return {DEFAULT_BEHAVIOR: Turn(endings, self._create_requests(request_rows))}

    def _reset_slot(self, slot: int, seed: int | None) -> RequestRow:
        env = self._envs[slot]
        self._generators.select(slot)
        observation, info = unpack_result("reset", env.reset(seed=seed), RESET_VALUES)
        mask = check_info("reset", info).get(MASK_KEY)
        if slot not in self._mask_functions:  # The first `reset` can create an `action_masks` attribute.
            self._mask_functions[slot] = find_mask_function(env) if self._spaces.spec.branches else None
        if mask is None and (get_mask := self._mask_functions[slot]):
            mask = get_mask()
        return slot, observation, mask, 0.0

    def _create_endings(self, rows: list[EndingRow], masks_by_row: dict[int, np.ndarray]) -> Endings:
        masks = np.zeros((len(rows), self._spaces.spec.choices), bool)
        for row, mask in masks_by_row.items():
            masks[row] = mask
        return create_endings(rows, masks)

    def _create_requests(self, rows: list[RequestRow]) -> Requests:
        slots, native_observations, native_masks, rewards = zip(*rows, strict=True) if rows else ((), (), (), ())
        self._requesting_slots = list(slots)
        observations = self._spaces.encode(native_observations)
        masks = self._spaces.encode_masks(native_masks, observations)
        return Requests(np.array(slots, np.intp), observations, encode_rewards(rewards), masks)

    def measure_generator_usage(self) -> GeneratorUsage:
        return self._generators.measure_usage(self._envs)

    def render(self, slot: int, width: int) -> np.ndarray | None:
        frame = try_render(self._envs[slot])
        return None if frame is None else np.asarray(frame)

    def close(self) -> None:
        self._generators.release()
        self._pool_seeder.restore()
        for env in self._envs.values():
            env.close()


def check_distinct_instances(envs: Sequence[object]) -> None:
    if len(set(map(id, envs))) < len(envs):
        raise GreenroomError("The factory returns the same environment on every call. It must create a new one.")


def try_render(env: UserValue) -> UserValue:
    """Return `env.render()`, or None if that fails: a renderer that needs a display must not prevent the report."""
    module_name = type(getattr(env, "unwrapped", env)).__module__
    package_name = module_name.rpartition(".")[0] or module_name
    if env.render_mode != "rgb_array" or package_name in _failed_renderers:
        return None
    try:
        return env.render()
    except Exception as error:
        _failed_renderers.add(package_name)
        logger.warning("The game's render() failed (%r), so the videos show its sensors.", error)
        return None


def create_endings(rows: Sequence[EndingRow], masks: np.ndarray | None = None) -> Endings:
    slots, final_observations, rewards, terminated, successes = zip(*rows, strict=True)
    observations = tuple(map(np.concatenate, zip(*final_observations, strict=True)))
    return Endings(
        np.array(slots, np.intp),
        observations,
        encode_rewards(rewards),
        np.array(terminated),
        np.array(list(map(encode_success, successes))),
        masks=masks,
    )
