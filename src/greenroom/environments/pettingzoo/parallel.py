"""Several copies of a PettingZoo parallel environment. Agents that have the same spaces form one behavior."""

import copy
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress

import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.spaces import Spaces
from greenroom.core.spec import Action
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.environments.base import Environment
from greenroom.environments.contract import SUCCESS_KEY, encode_rewards, read_reward
from greenroom.environments.gymnasium.single import EndingRow, check_distinct_instances, create_endings, try_render
from greenroom.environments.pettingzoo.behaviors import Behavior
from greenroom.environments.pettingzoo.game import ByAgent, Game, ParallelEnv
from greenroom.environments.randomness import EnvironmentGenerators, GeneratorUsage
from greenroom.environments.watchdog import mark_watched

type RequestRow = tuple[int, object, object, object]
"""Slot, observation, reward, action mask."""


class PettingZooEnvironment(Environment):
    """Each behavior numbers its slots separately: `copy_index * len(agent_ids) + agent_index`."""

    on_rewards: Callable[[ByAgent[float], ByAgent[float] | None], None] | None = None
    """Receives the rewards of one copy's step, and the returns if that has ended its game."""

    def __init__(
        self,
        create_env: Callable[[], ParallelEnv],
        behaviors: Mapping[str, Behavior],
        copy_count: int,
        usage: GeneratorUsage | None = None,
        is_borrowed: bool = False,
        is_training: bool = False,
    ) -> None:
        self._behaviors, self._is_borrowed = behaviors, is_borrowed
        # All copies run in this process, so they can share the global generators.
        self._generators = EnvironmentGenerators(usage and usage._replace(global_names=()), is_training)
        self._envs = [self._generators.create(create_env, copy_index) for copy_index in range(copy_count)]
        check_distinct_instances(self._envs)
        self._games = list(map(Game, self._envs))
        self._returns: list[dict[Hashable, float]] = [{} for _ in self._envs]
        self.specs = {name: behavior.spaces.spec for name, behavior in behaviors.items()}
        self.agent_count = copy_count * sum(len(behavior.agent_ids) for behavior in behaviors.values())
        self.frames_per_second = getattr(self._envs[0], "metadata", {}).get("render_fps") or self.frames_per_second
        self._addresses = [
            {
                agent_id: (name, copy_index * len(behavior.agent_ids) + agent_index)
                for name, behavior in behaviors.items()
                for agent_index, agent_id in enumerate(behavior.agent_ids)
            }
            for copy_index in range(copy_count)
        ]
        """For each copy, the behavior name and the slot of each agent id."""
        self._should_autoreset = True
        self._request_rows: dict[str, list[RequestRow]] = {}
        self._ending_rows: dict[str, list[EndingRow]] = {}
        self._final_masks: dict[str, list[object]] = {}

    @mark_watched
    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        self._should_autoreset = not once
        self._generators.seed(seed)
        self._clear_rows()
        for copy_index in range(len(self._envs)):
            self._reset_copy(copy_index, seed + copy_index)
        return {name: self._create_turn(name) for name in self._behaviors}

    @mark_watched
    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        self._generators.activate()
        actions_by_copy: dict[int, dict[Hashable, object]] = {}
        for name, (spaces, agent_ids, _) in self._behaviors.items():
            for row, action in zip(self._request_rows[name], spaces.decode(actions[name]), strict=True):
                copy_index, agent_index = divmod(row[0], len(agent_ids))
                actions_by_copy.setdefault(copy_index, {})[agent_ids[agent_index]] = action
        self._clear_rows()
        for copy_index, copy_actions in actions_by_copy.items():
            self._step_copy(copy_index, copy_actions)
        return {name: self._create_turn(name) for name in self._behaviors}

    def _clear_rows(self) -> None:
        self._request_rows = {name: [] for name in self._behaviors}
        self._ending_rows = {name: [] for name in self._behaviors}
        self._final_masks = {name: [] for name in self._behaviors}

    def _reset_copy(self, copy_index: int, seed: int | None) -> None:
        self._games[copy_index].reset(seed)
        self._returns[copy_index] = {}
        self._add_requests(copy_index)

    def _step_copy(self, copy_index: int, actions: ByAgent[object]) -> None:
        game = self._games[copy_index]
        acting_ids = game.live_ids
        for agent_id, is_terminal in game.step(actions).items():
            self._add_ending(copy_index, agent_id, is_terminal)
        self._add_requests(copy_index)
        if self.on_rewards:
            returns = self._returns[copy_index]
            rewards = {agent_id: read_reward(game.rewards.get(agent_id, 0.0)) for agent_id in acting_ids}
            for agent_id, reward in rewards.items():
                returns[agent_id] = returns.get(agent_id, 0.0) + reward
            self.on_rewards(rewards, None if game.live_ids else returns)
        if not game.live_ids and self._should_autoreset:
            generators = self._generators
            seed = generators.draw_episode_seed(copy_index) if generators.seeds_every_episode else None
            self._reset_copy(copy_index, seed)

    def _add_ending(self, copy_index: int, agent_id: Hashable, is_terminal: bool) -> None:
        game, (name, slot) = self._games[copy_index], self._addresses[copy_index][agent_id]
        spaces = self._behaviors[name].spaces
        mask: object = None
        if agent_id in game.observations:
            # Encode it and copy its mask now, because `reset` may overwrite the same buffers.
            observation = spaces.encode([game.observations[agent_id]])
            if not is_terminal and spaces.spec.branches:
                with suppress(Exception):  # The user's method need not work for an agent that has left `agents`.
                    mask = game.get_mask(agent_id, spaces.has_observation_mask)
                mask = mask.copy() if isinstance(mask, np.ndarray) else copy.deepcopy(mask)
        else:
            observation = tuple(np.zeros((1, *sensor.shape), sensor.dtype) for sensor in spaces.spec.sensors)
        reward, success = game.rewards.get(agent_id, 0.0), game.get_info(agent_id).get(SUCCESS_KEY)
        self._ending_rows[name].append((slot, observation, reward, is_terminal, success))
        self._final_masks[name].append(mask)

    def _add_requests(self, copy_index: int) -> None:
        game, addresses = self._games[copy_index], self._addresses[copy_index]
        observations, rewards = game.observations, game.rewards
        for agent_id in game.live_ids:
            if agent_id not in observations or agent_id not in addresses:
                raise GreenroomError(
                    f"The agent {agent_id!r:.60} is in agents, but has no observation or is not in possible_agents."
                )
            name, slot = addresses[agent_id]
            spaces = self._behaviors[name].spaces
            mask = game.get_mask(agent_id, spaces.has_observation_mask) if spaces.spec.branches else None
            self._request_rows[name].append((slot, observations[agent_id], rewards.get(agent_id, 0.0), mask))

    def _create_turn(self, behavior_name: str) -> Turn:
        spaces, agent_ids, agent_teams = self._behaviors[behavior_name]
        ending_rows, rows = self._ending_rows[behavior_name], self._request_rows[behavior_name]
        endings = _create_endings(spaces, ending_rows, self._final_masks[behavior_name]) if ending_rows else None
        slot_numbers, native_observations, rewards, native_masks = zip(*rows, strict=True) if rows else ((), (), (), ())
        slots = np.array(slot_numbers, np.intp)
        teams = np.array(agent_teams)[slots % len(agent_ids)]
        groups = 1 + slots // len(agent_ids) * (max(agent_teams) + 1) + teams  # One for each team of each copy.
        observations = spaces.encode(native_observations)
        masks = spaces.encode_masks(native_masks, observations)
        return Turn(endings, Requests(slots, observations, encode_rewards(rewards), masks, None, groups, teams))

    def measure_generator_usage(self) -> GeneratorUsage:
        return self._generators.measure_usage(self._envs)

    def render_behavior(self, behavior_name: str, slot: int, width: int) -> np.ndarray | None:
        env = self._envs[slot // len(self._behaviors[behavior_name].agent_ids)]
        frame = try_render(env) if hasattr(env, "render_mode") else None
        return None if frame is None else np.asarray(frame)

    def close(self) -> None:
        self._generators.release()
        for env in () if self._is_borrowed else self._envs:
            env.close()


def _create_endings(spaces: Spaces, rows: list[EndingRow], native_masks: list[object]) -> Endings:
    endings = create_endings(rows)
    masks = spaces.encode_masks(native_masks, endings.observations, is_final=True)
    if not spaces.has_observation_mask:
        masks[[mask is None for mask in native_masks]] = False  # Unknown.
    return endings._replace(masks=masks)
