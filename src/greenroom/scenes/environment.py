"""Adapts a scene to `Environment`, which is stepped turn by turn from the host, so that any brain can play it."""

from collections.abc import Mapping

import jax
import numpy as np

from greenroom.core.samplers import Sampler
from greenroom.core.spec import DEFAULT_BEHAVIOR, Action
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.core.types import Array, Observations, PyTree
from greenroom.environments.base import Environment
from greenroom.environments.jax.base import ResetInputs, StepResult
from greenroom.environments.jax.batch import check_finite, reset_finished_agents
from greenroom.scenes.base import Scene
from greenroom.scenes.canvas import Canvas
from greenroom.scenes.stepper import EnvironmentState, Stepper
from greenroom.utils.arrays import to_numpy

MAX_TRAIL_LENGTH = 300


class SceneEnvironment(Environment):
    """`game_count` independent copies of a scene, each with one agent."""

    _state: EnvironmentState

    def __init__(self, scene: Scene, game_count: int, is_rendered: bool = False) -> None:
        self._scene, self._spec, self._stepper = scene, scene.spec, Stepper(scene)
        self.specs = {DEFAULT_BEHAVIOR: self._spec}
        self.agent_count = self.game_count = game_count
        self.frames_per_second = scene.frames_per_second
        self._samplers: Mapping[str, Sampler] = {}
        self._compiled_reset = jax.jit(self._stepper.reset)
        self._compiled_observe = jax.jit(self._stepper.observe)
        self._compiled_step = jax.jit(self._step_and_observe)
        self._compiled_autoreset = jax.jit(self._autoreset)
        self._is_rendered = is_rendered
        self._trails: PyTree = None
        """The latest scene states, `[time, games, ...]`."""

    def set_parameters(self, samplers: Mapping[str, Sampler], seed: int = 0) -> None:
        """Sample these parameters for each episode that starts from now on, with the generator that `reset` seeds."""
        self._samplers = dict(samplers)

    def reset(self, seed: int, once: bool = False) -> dict[str, Turn]:
        self._reset_games(seed, once)
        self._active_slots = np.arange(self.agent_count)
        observations, masks = self._compiled_observe(self._state)
        return {DEFAULT_BEHAVIOR: Turn(None, self._create_requests(observations, masks, np.zeros(self.agent_count)))}

    def step(self, actions: Mapping[str, Action]) -> dict[str, Turn]:
        active_slots = self._active_slots
        result, (observations, masks), successes = self._compiled_step(
            self._state, self._pad_action(actions[DEFAULT_BEHAVIOR]), self._draw_step_keys()
        )
        self._state, rewards, endings = result.state, np.asarray(result.reward), None
        is_done = np.asarray(result.is_done)[active_slots]
        if is_done.any():
            slots = active_slots[is_done]
            final_observations = tuple(np.asarray(values)[slots] for values in observations)
            check_finite(self._spec, final_observations, rewards[slots])
            terminated = np.asarray(result.terminated)[slots]
            final_successes, final_masks = np.asarray(successes)[slots], np.asarray(masks)[slots]
            endings = Endings(slots, final_observations, rewards[slots], terminated, final_successes, masks=final_masks)
            if self._is_single_episode:
                self._active_slots = active_slots[~is_done]
            else:
                self._reset_finished_games(result)
                observations, masks = self._compiled_observe(self._state)
        return {DEFAULT_BEHAVIOR: Turn(endings, self._create_requests(observations, masks, rewards))}

    def render(self, slot: int, width: int) -> np.ndarray | None:
        if not self._scene.overrides_method("draw"):
            return None
        episode_length = int(np.asarray(self._state.length)[slot])
        trail = jax.tree.map(lambda leaf: leaf[-1 - episode_length :, slot], self._trails)
        canvas = Canvas(width, width * 2 // 3)
        self._scene.draw(canvas, jax.tree.map(lambda leaf: leaf[-1], trail), trail)
        return canvas.pixels()

    def _step_and_observe(
        self, state: EnvironmentState, action: Action, keys: Array
    ) -> tuple[StepResult[EnvironmentState], tuple[Observations, Array], Array]:
        result = self._stepper.step(state, action, keys)
        return result, self._stepper.observe(result.state), self._stepper.compute_successes(result.state)

    def _autoreset(self, result: StepResult[EnvironmentState], inputs: ResetInputs) -> EnvironmentState:
        return reset_finished_agents(result, self._stepper.reset(inputs))

    def _reset_games(self, seed: int, once: bool) -> None:
        self._rng, self._is_single_episode = np.random.default_rng(seed), once
        self._state = self._compiled_reset(self._draw_reset_inputs())

    def _reset_finished_games(self, result: StepResult[EnvironmentState]) -> None:
        # Episodes that began before a parameter had a sampler keep the scene's value of it.
        defaults: dict[str, Array] = {
            name: self._scene.cast_parameter(name, np.full(self.game_count, getattr(self._scene, name)))
            for name in self._samplers
        }
        result = result._replace(state=result.state._replace(parameters=defaults | result.state.parameters))
        self._state = self._compiled_autoreset(result, self._draw_reset_inputs())

    def _draw_reset_inputs(self) -> ResetInputs:
        return self._stepper.draw_reset_inputs(self._samplers, self._rng, (self.game_count,))

    def _draw_step_keys(self) -> np.ndarray:
        return self._stepper.draw_step_keys(self._rng, (self.game_count,))

    def _pad_action(self, action: Action) -> Action:
        """Add zeros for the inactive agents. They are stepped too, and ignored, so that the shapes never change."""

        def pad_rows(values: Array) -> np.ndarray:
            padded = np.zeros((self.agent_count, values.shape[1]), np.float32 if values.dtype.kind == "f" else np.int32)
            padded[self._active_slots] = values
            return padded

        return Action(pad_rows(action.continuous), pad_rows(action.discrete))

    def _create_requests(self, observations: Observations, masks: Array, rewards: np.ndarray) -> Requests:
        """Select the active agents from arrays of `[agents, ...]`."""
        slots = self._active_slots
        if self._is_rendered:
            self._extend_trails()
        active_observations = tuple(np.asarray(values)[slots] for values in observations)
        check_finite(self._spec, active_observations, rewards[slots])
        active_masks = np.asarray(masks)[slots]
        self._spec.check_masks(active_masks)
        return Requests(slots, active_observations, rewards[slots], active_masks)

    def _extend_trails(self) -> None:
        trails = jax.tree.map(lambda leaf: to_numpy(leaf)[None], self._state.state)
        if self._trails is not None and np.asarray(self._state.length).any():
            trails = jax.tree.map(lambda *leaves: np.concatenate(leaves)[-MAX_TRAIL_LENGTH:], self._trails, trails)
        self._trails = trails
