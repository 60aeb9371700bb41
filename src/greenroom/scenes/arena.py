"""Multi-agent scenes, and the `Environment` that steps them."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.spec import DEFAULT_BEHAVIOR, LEFT_EARLY, Action
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.core.types import Array, PyTree
from greenroom.environments.jax.base import StepResult
from greenroom.environments.jax.batch import check_finite
from greenroom.scenes.base import Scene
from greenroom.scenes.environment import SceneEnvironment
from greenroom.scenes.stepper import EnvironmentState, bind_parameters


class Arena(Scene):
    """Observations, masks, actions and rewards have a leading axis of players. `terminal` ends the game for all."""

    teams: ClassVar[tuple[int, ...]] = (0, 1)
    """Each player's team. The players of one team are a group."""

    @property
    def player_shape(self) -> tuple[int, ...]:
        return (len(self.teams),)

    def playing(self, state: PyTree) -> Array:
        """Return whether each player is still in the game. A player who leaves does not return in that episode."""
        return jnp.ones(self.player_shape, bool)

    def group_reward(self, state: PyTree) -> Array | float:
        """Return the reward, for reaching `state`, of each active player's group: a scalar, or one for each player."""
        return 0.0


class _PlayerView[ArrayType: Array](NamedTuple):
    """What an arena's state means for each player, `[games * players, ...]`."""

    observations: tuple[ArrayType, ...]
    masks: ArrayType
    is_playing: ArrayType
    group_rewards: ArrayType
    successes: ArrayType


class ArenaEnvironment(SceneEnvironment):
    """Independent copies of an arena. An agent's slot is `game_index * player_count + player_index`.

    In an evaluation (`once=True`), a player who leaves also receives its group's later rewards, and ends with it.
    """

    def __init__(self, scene: Arena, game_count: int, is_rendered: bool = False) -> None:
        super().__init__(scene, game_count, is_rendered)
        self._arena, self._player_count = scene, len(scene.teams)
        self.agent_count = game_count * self._player_count
        self._teams = np.tile(scene.teams, game_count)
        self.groups = 1 + np.arange(self.agent_count) // self._player_count * (max(scene.teams) + 1) + self._teams
        self._compiled_view = jax.jit(self._compute_view)
        self._compiled_step = jax.jit(self._step_and_view)

    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        self._reset_games(seed, once)
        self._is_unfinished, self._pending_rewards = np.ones(self.agent_count, bool), np.zeros(self.agent_count)
        view = _copy_to_host(self._compiled_view(self._state))
        requests = self._create_group_requests(view, self._pending_rewards, self._pending_rewards)
        return {DEFAULT_BEHAVIOR: Turn(None, requests)}

    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        result, device_view = self._compiled_step(
            self._state, self._pad_action(actions[DEFAULT_BEHAVIOR]), self._draw_step_keys()
        )
        self._state, view = result.state, _copy_to_host(device_view)
        is_done = np.repeat(np.asarray(result.is_done), self._player_count)
        terminated = np.repeat(np.asarray(result.terminated), self._player_count)
        has_acted = np.isin(np.arange(self.agent_count), self._active_slots)
        rewards, group_rewards, endings = np.asarray(result.reward).ravel(), view.group_rewards, None
        if self._is_single_episode:
            self._pending_rewards += rewards * has_acted + group_rewards
            rewards, group_rewards = self._pending_rewards, np.zeros(self.agent_count)
            has_ended, self._is_unfinished = self._is_unfinished & is_done, self._is_unfinished & ~is_done
            view = view._replace(is_playing=view.is_playing & self._is_unfinished)
            self._pending_rewards = np.where(view.is_playing, 0, self._pending_rewards)
        else:
            has_ended = has_acted & (is_done | ~view.is_playing)
        if len(slots := np.flatnonzero(has_ended)):
            final_observations = tuple(values[slots] for values in view.observations)
            check_finite(self._spec, final_observations, rewards[slots] + group_rewards[slots])
            endings = Endings(
                slots,
                final_observations,
                rewards[slots],
                (terminated | ~is_done)[slots],
                np.where(is_done, view.successes, LEFT_EARLY)[slots],
                group_rewards[slots],
                view.masks[slots],
            )
        if is_done.any() and not self._is_single_episode:
            self._reset_finished_games(result)
            view = _copy_to_host(self._compiled_view(self._state))
        return {DEFAULT_BEHAVIOR: Turn(endings, self._create_group_requests(view, rewards, group_rewards))}

    def render_behavior(self, behavior: str, slot: int, width: int) -> np.ndarray | None:
        return self.render(slot // self._player_count, width)

    def _compute_view(self, state: EnvironmentState) -> _PlayerView[Array]:
        def compute_group_status(game_state: EnvironmentState) -> tuple[jax.Array, jax.Array]:
            arena = bind_parameters(self._arena, game_state.parameters)
            is_playing = jnp.asarray(arena.playing(game_state.state), bool)
            return is_playing, jnp.broadcast_to(arena.group_reward(game_state.state), arena.player_shape)

        view: _PlayerView[Array] = _PlayerView(
            *self._stepper.observe(state),
            *jax.vmap(compute_group_status)(state),
            self._stepper.compute_successes(state),
        )
        flat_view: _PlayerView[Array] = jax.tree.map(lambda leaf: leaf.reshape(self.agent_count, *leaf.shape[2:]), view)
        return flat_view

    def _step_and_view(
        self, state: EnvironmentState, action: Action, keys: Array
    ) -> tuple[StepResult[EnvironmentState], _PlayerView[Array]]:
        action = Action(*(values.reshape(self.game_count, self._player_count, values.shape[1]) for values in action))
        result = self._stepper.step(state, action, keys)
        return result, self._compute_view(result.state)

    def _create_group_requests(
        self, view: _PlayerView[np.ndarray], rewards: np.ndarray, group_rewards: np.ndarray
    ) -> Requests:
        slots = self._active_slots = np.flatnonzero(view.is_playing)
        return self._create_requests(view.observations, view.masks, rewards)._replace(
            group_rewards=group_rewards[slots], groups=self.groups[slots], teams=self._teams[slots]
        )


def _copy_to_host(view: _PlayerView[Array]) -> _PlayerView[np.ndarray]:
    host_view: _PlayerView[np.ndarray] = jax.tree.map(np.asarray, view)
    return host_view


def get_teams(scene: Scene) -> tuple[int, ...]:
    """Return each player's team. A scene that is not an arena has one player."""
    return scene.teams if isinstance(scene, Arena) else (0,)


def create_scene_environment(scene: Scene, game_count: int) -> SceneEnvironment:
    """Return an environment that exposes every player of `game_count` copies of `scene`."""
    return ArenaEnvironment(scene, game_count) if isinstance(scene, Arena) else SceneEnvironment(scene, game_count)
