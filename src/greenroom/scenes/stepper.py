"""Adapts a scene to `JaxEnvironment`: batches it over agents, and adds the time limit and the episode return."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.samplers import Sampler
from greenroom.core.spec import Action, Sensor, Spec
from greenroom.core.transition import Episodes
from greenroom.core.types import Array, Observations, PyTree
from greenroom.environments.jax.base import ResetInputs, StepResult
from greenroom.scenes.base import Scene

DEFAULT_JAX_PRNG = "threefry2x32"


class EnvironmentState(NamedTuple):
    """Every agent's current episode, `[agents, ...]`. The field names are checkpoint keys."""

    parameters: dict[str, Array]
    """The values that were sampled for this episode, of the parameters that vary."""
    state: PyTree
    """The scene's state."""
    length: Array
    score: Array
    """The episode's return so far."""


class Stepper:
    """The `JaxEnvironment` of a scene. Keys are raw key data, `uint32 [agents, 1]`."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.spec = scene, scene.spec

    def draw_reset_inputs(
        self, samplers: Mapping[str, Sampler], rng: np.random.Generator, shape: tuple[int, ...]
    ) -> ResetInputs:
        parameters: dict[str, Array] = {
            name: self.scene.cast_parameter(name, sampler.draw(rng, shape)) for name, sampler in samplers.items()
        }
        return ResetInputs(self.draw_step_keys(rng, shape), parameters)

    def draw_step_keys(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        # NumPy draws keys many times faster than JAX splits them.
        return rng.integers(2**32, size=(*shape, 1), dtype=np.uint32)

    def reset(self, inputs: ResetInputs) -> EnvironmentState:
        return jax.vmap(self._reset_agent)(inputs)

    def observe(self, state: EnvironmentState) -> tuple[Observations, Array]:
        return jax.vmap(self._observe_agent)(state)

    def step(self, state: EnvironmentState, action: Action, keys: Array) -> StepResult[EnvironmentState]:
        return jax.vmap(self._step_agent)(state, action, keys)

    def get_episodes(self, state: EnvironmentState) -> Episodes:
        # `Episodes` declares host arrays. These stay on the device until the collector copies them.
        return Episodes._make((state.score, state.length, self.compute_successes(state)))

    def compute_successes(self, state: EnvironmentState) -> jax.Array:
        """Return 1 or 0 for each agent, or NaN if the scene does not define success."""
        return jax.vmap(self._compute_agent_success)(state)

    def _reset_agent(self, inputs: ResetInputs) -> EnvironmentState:
        scene = bind_parameters(self.scene, inputs.parameters)
        scene_state = jax.tree.map(_remove_weak_type, scene.start(wrap_key(self.scene, inputs.keys)))
        return EnvironmentState(
            inputs.parameters, scene_state, jnp.zeros((), jnp.int32), jnp.zeros(scene.player_shape, jnp.float32)
        )

    def _observe_agent(self, state: EnvironmentState) -> tuple[Observations, Array]:
        scene = bind_parameters(self.scene, state.parameters)
        allowed = scene.allowed(state.state)
        shape = (*scene.player_shape, self.spec.choices)
        masks = jnp.ones(shape, bool) if allowed is None else jnp.asarray(allowed, bool).reshape(shape)
        return encode_observation(self.spec, scene.observe(state.state)), masks

    def _step_agent(self, state: EnvironmentState, action: Action, key: Array) -> StepResult[EnvironmentState]:
        scene = bind_parameters(self.scene, state.parameters)
        scene_state, reward, terminated = scene.step(
            state.state, decode_action(self.spec, action), wrap_key(self.scene, key)
        )
        reward = jnp.asarray(reward, jnp.float32).reshape(scene.player_shape)
        terminated = jnp.asarray(terminated, bool).reshape(())
        next_state = state._replace(
            state=jax.tree.map(_remove_weak_type, scene_state), length=state.length + 1, score=state.score + reward
        )
        return StepResult(next_state, reward, terminated, terminated | (next_state.length >= scene.limit))

    def _compute_agent_success(self, state: EnvironmentState) -> jax.Array:
        succeeded = bind_parameters(self.scene, state.parameters).succeeded(state.state)
        success = jnp.asarray(jnp.nan if succeeded is None else succeeded, jnp.float32).squeeze()
        return jnp.broadcast_to(success, self.scene.player_shape)


def bind_parameters[SceneType: Scene](scene: SceneType, parameters: Mapping[str, PyTree]) -> SceneType:
    """Return `scene` with the parameter values of one agent's episode, which are traced arrays."""
    return dataclasses.replace(scene, **parameters)


def encode_observation(spec: Spec, observation: PyTree) -> Observations:
    """Convert the result of `Scene.observe` to one array for each sensor, in that sensor's dtype."""
    names = [sensor.name for sensor in spec.sensors]
    if not isinstance(observation, Mapping) and len(names) == 1:
        observation = {names[0]: observation}
    if not isinstance(observation, Mapping) or sorted(observation) != sorted(names):
        raise GreenroomError(f"observe() must return a dictionary with an array for each sensor: {', '.join(names)}.")
    return tuple(
        _cast_to_sensor_dtype(sensor, jnp.atleast_1d(jnp.asarray(observation[sensor.name]))) for sensor in spec.sensors
    )


def decode_action(spec: Spec, action: Action) -> Array | tuple[Array, Array]:
    """Convert `action` to the form that `Scene.step` takes."""
    discrete = action.discrete[..., 0] if len(spec.branches) == 1 else action.discrete
    if spec.continuous and spec.branches:
        return action.continuous, discrete
    return action.continuous if spec.continuous else discrete


def _cast_to_sensor_dtype(sensor: Sensor, values: jax.Array) -> jax.Array:
    if sensor.is_bytes and jnp.issubdtype(values.dtype, jnp.floating):
        values = jnp.rint(values.clip(0, 1) * 255)
    return values.astype(sensor.dtype)


def wrap_key(scene: Scene, key_data: Array) -> jax.Array:
    """Convert `uint32 [1]` to a key of the scene's implementation."""
    words = jnp.asarray(key_data)
    if scene.prng_implementation == DEFAULT_JAX_PRNG:
        words = jnp.pad(words, (1, 0))
    key: jax.Array = jax.random.wrap_key_data(words, impl=scene.prng_implementation)
    return key


def _remove_weak_type(value: Array | float) -> jax.Array:
    # A weakly typed leaf would make the second rollout compile again.
    return jnp.asarray(value, jnp.result_type(value))
