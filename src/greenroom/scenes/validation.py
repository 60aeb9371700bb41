"""Traces a scene before it is used, checks it against its spec, and explains common JAX mistakes."""

import dataclasses
import inspect
import math
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import errors
from jax.extend.core import Jaxpr, Literal

from greenroom.core.errors import GreenroomError
from greenroom.core.spec import Action, Spec
from greenroom.core.types import PyTree
from greenroom.scenes.base import Scene
from greenroom.scenes.stepper import DEFAULT_JAX_PRNG, bind_parameters, decode_action, encode_observation, wrap_key


class _KnownMistake(NamedTuple):
    error_type: type[Exception]
    advice: str
    message_fragment: str = ""
    """Needed where JAX raises a built-in exception, whose type does not identify the mistake."""


_KNOWN_MISTAKES = [
    _KnownMistake(
        errors.TracerBoolConversionError,
        "Python's `if`, `while`, `and`, `or`, `not`, `min` and `max` need a concrete value, and this one is traced. "
        "Write jnp.where(condition, a, b), & | ~ with parentheses, and jnp.minimum or jnp.maximum.",
    ),
    _KnownMistake(
        errors.TracerArrayConversionError, "NumPy cannot take a traced value. Write jnp. instead of np. here."
    ),
    _KnownMistake(
        errors.TracerIntegerConversionError,
        "A traced value cannot index a Python list or bound a range. Write jnp.array(items)[index], or use jax.lax.",
    ),
    _KnownMistake(
        errors.NonConcreteBooleanIndexError, "Indexing by a boolean mask changes a shape. Use jnp.where(mask, a, b)."
    ),
    _KnownMistake(
        errors.ConcretizationTypeError,
        "float(), int(), the math module and shapes need a concrete value, and this one is traced. "
        "Use jnp's functions and .astype(), and keep shapes fixed.",
    ),
    _KnownMistake(dataclasses.FrozenInstanceError, "A scene cannot store a value on `self`. Put it in the state."),
    _KnownMistake(TypeError, "JAX's arrays cannot be changed in place. Write x = x.at[index].set(value).", "immutable"),
    _KnownMistake(TypeError, "A traced value cannot be a dictionary key. Write jnp.array(items)[index].", "unhashable"),
]


def instantiate_scene(scene_class: type[Scene]) -> Scene:
    if missing := sorted(scene_class.__abstractmethods__):
        raise GreenroomError(f"The scene {scene_class.__name__} must define: {', '.join(missing)}.")
    try:
        return scene_class()
    except TypeError as error:
        raise GreenroomError(f"Each parameter of {scene_class.__name__} needs a default value ({error}).") from None


def check_scene(scene: Scene, varied_parameters: Mapping[str, np.ndarray] | None = None) -> None:
    """Raise if a method of `scene` cannot be compiled, or disagrees with the spec.

    `varied_parameters` holds an example of each parameter that will be a traced value.
    """
    _check_spec(scene)
    if scene.overrides_method("draw") and len(inspect.signature(scene.draw).parameters) != 3:
        raise _create_method_error(scene, "draw", "must take (self, canvas, state, trail).")
    try:
        _check_methods(scene, varied_parameters or {})
    except Exception:
        if scene.prng_implementation == DEFAULT_JAX_PRNG:
            raise
    else:
        return
    # Some functions, such as `jax.random.poisson`, accept only JAX's default keys. Any other error occurs again.
    object.__setattr__(scene, "prng_implementation", DEFAULT_JAX_PRNG)
    _check_methods(scene, varied_parameters or {})


def _check_methods(scene: Scene, parameters: Mapping[str, np.ndarray]) -> None:
    spec, key = scene.spec, jax.eval_shape(lambda: wrap_key(scene, np.zeros(1, np.uint32)))
    state = _trace_method(scene, parameters, "start", key)
    _check_observations(scene, parameters, state)
    _check_optional_methods(scene, parameters, state)
    zero_action = Action(
        np.zeros((*scene.player_shape, len(spec.continuous)), np.float32),
        np.zeros((*scene.player_shape, len(spec.branches)), np.int32),
    )
    _check_outcome(scene, state, _trace_method(scene, parameters, "step", state, decode_action(spec, zero_action), key))
    if any(sensor.is_bytes for sensor in spec.sensors) and not parameters:
        _check_pixel_ranges(scene)


def _check_pixel_ranges(scene: Scene) -> None:
    """Raise if the cast to uint8 would ruin the first image. Noise slightly outside 0 to 1 is only clipped."""

    def observe_images() -> dict[str, jax.Array]:
        observation = scene.observe(scene.start(wrap_key(scene, np.zeros(1, np.uint32))))
        images = {
            sensor.name: jnp.asarray(observation[sensor.name] if isinstance(observation, Mapping) else observation)
            for sensor in scene.spec.sensors
            if sensor.is_bytes
        }
        return {name: image for name, image in images.items() if image.dtype not in (np.uint8, np.bool_)}

    if not jax.eval_shape(observe_images):
        return
    for name, image in jax.device_get(jax.jit(observe_images)()).items():
        low, high = (-0.5, 2) if jnp.issubdtype(image.dtype, jnp.floating) else (0, 255)
        if image.min() < low or image.max() > high:
            raise _create_method_error(
                scene,
                "observe",
                f"returns {image.dtype} values from {image.min():g} to {image.max():g} for the image '{name}'. "
                "Expected floats from 0 to 1, or integers from 0 to 255.",
            )


def _trace_method(
    scene: Scene,
    parameters: Mapping[str, np.ndarray],
    method_name: str,
    *arguments: object,
    convert_result: Callable[[PyTree], PyTree] = lambda result: result,
) -> PyTree:
    """Return the shapes and dtypes of the method's converted result. It is traced twice, to detect impurity."""

    def call_method(traced_parameters: Mapping[str, jax.Array], *traced_arguments: object) -> PyTree:
        return convert_result(getattr(bind_parameters(scene, traced_parameters), method_name)(*traced_arguments))

    try:
        first_jaxpr, shapes = jax.make_jaxpr(call_method, return_shape=True)(parameters, *arguments)
        # JAX caches traces by function, so the second trace needs a new one.
        second_jaxpr = jax.make_jaxpr(lambda *inputs: call_method(*inputs))(parameters, *arguments)
    except Exception as error:
        raise _explain_error(scene, method_name, error) from None
    if _list_constants(first_jaxpr) != _list_constants(second_jaxpr):
        raise _create_method_error(
            scene,
            method_name,
            "gave a different result when it was traced again, so it uses `random`, `np.random` or a mutable global. "
            "Compiling would freeze one value. Draw from its key with jax.random.",
        )
    return shapes


def _check_spec(scene: Scene) -> None:
    spec, scene_name = scene.spec, type(scene).__name__
    if not isinstance(spec, Spec):
        raise GreenroomError(f"{scene_name}.spec must be a greenroom.Spec, not {spec!r:.60}.")
    sensor_names = [sensor.name for sensor in spec.sensors]
    invalid_parts = [
        *(sensor for sensor in spec.sensors if not 1 <= len(sensor.shape) <= 3 or min(sensor.shape) < 1),
        *(sensor for sensor in spec.sensors if sensor.is_bytes and len(sensor.shape) != 3),
        *(sensor for index, sensor in enumerate(spec.sensors) if sensor.name in sensor_names[:index]),
        *(bounds for bounds in spec.continuous if not bounds.low <= bounds.high),
        *(branch for branch in spec.branches if branch.size < 1),
    ]
    if invalid_parts or not spec.sensors or not (spec.continuous or spec.branches):
        location = f" at {invalid_parts[0]}" if invalid_parts else ""
        raise GreenroomError(
            f"{scene_name}.spec is invalid{location}. Expected sensors with unique names and 1 to 3 axes "
            "(3 for bytes), and at least one action, each with a non-empty range."
        )
    scene.validate_parameter("limit", scene.limit, scene_name)


def _check_observations(scene: Scene, parameters: Mapping[str, np.ndarray], state: PyTree) -> None:
    spec = scene.spec
    observations = _trace_method(
        scene, parameters, "observe", state, convert_result=lambda result: encode_observation(spec, result)
    )
    if [values.shape for values in observations] != [scene.player_shape + sensor.shape for sensor in spec.sensors]:
        actual_shapes = ", ".join(str(list(values.shape)) for values in observations)
        suffix = " for each player" if scene.player_shape else ""
        raise _create_method_error(
            scene, "observe", f"returns shape {actual_shapes}, but the spec declares {spec.describe_sensors()}{suffix}."
        )


def _check_optional_methods(scene: Scene, parameters: Mapping[str, np.ndarray], state: PyTree) -> None:
    player_count = math.prod(scene.player_shape)
    sizes_by_method = {"allowed": [player_count * scene.spec.choices], "succeeded": [1, player_count]}
    if scene.player_shape:
        sizes_by_method |= {"playing": [player_count], "group_reward": [1, player_count]}
    for method_name, valid_sizes in sizes_by_method.items():
        result = _trace_method(
            scene, parameters, method_name, state, convert_result=lambda x: None if x is None else jnp.asarray(x)
        )
        if result is not None and (result.size not in valid_sizes or result.ndim > 1 + len(scene.player_shape)):
            value_type = "number(s)" if method_name == "group_reward" else "boolean(s)"
            raise _create_method_error(
                scene, method_name, f"returns shape {list(result.shape)}, but must give {valid_sizes[-1]} {value_type}."
            )


def _check_outcome(scene: Scene, state: PyTree, outcome: object) -> None:
    if not isinstance(outcome, tuple) or len(outcome) != 3:
        raise _create_method_error(scene, "step", "must return Outcome(state, reward, terminal).")
    next_state, reward, terminal = outcome
    for name, value, expected_shape in (("reward", reward, scene.player_shape), ("terminal", terminal, ())):
        if getattr(value, "size", None) != math.prod(expected_shape):
            suffix = " for each player" if expected_shape else ""
            raise _create_method_error(
                scene, "step", f"must give one value{suffix} as its {name}, not {getattr(value, 'shape', value)}."
            )
    if str(jax.tree.structure(state)) != str(jax.tree.structure(next_state)):
        raise _create_method_error(scene, "step", "must return a state with the same tree structure as start()'s.")
    for (path, leaf), next_leaf in zip(jax.tree.leaves_with_path(state), jax.tree.leaves(next_state), strict=True):
        if (leaf.shape, leaf.dtype) != (next_leaf.shape, next_leaf.dtype):
            raise _create_method_error(
                scene,
                "step",
                f"turns state{jax.tree_util.keystr(path)} from {leaf.dtype}{list(leaf.shape)} into "
                f"{next_leaf.dtype}{list(next_leaf.shape)}. It must keep the shape and dtype that start() gave it: "
                "a float starts as 0.0, not 0.",
            )


def _explain_error(scene: Scene, method_name: str, error: Exception) -> Exception:
    """Return advice, with the user's source line, for a known mistake. Return any other error unchanged."""
    library_prefixes = str(Path(jax.__file__).parents[1]), __file__, "<"
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(library_prefixes)), None)
    location = "" if frame is None else f"{frame.filename}, line {frame.lineno}:\n    {frame.line}\n"
    for mistake in _KNOWN_MISTAKES:
        if isinstance(error, mistake.error_type) and mistake.message_fragment in str(error):
            return _create_method_error(scene, method_name, f"cannot be compiled. {location}{mistake.advice}")
    if isinstance(error, TypeError) and frame is None:
        expected_parameters = ", ".join(inspect.signature(getattr(Scene, method_name, Scene.allowed)).parameters)
        return _create_method_error(
            scene, method_name, f"must take ({expected_parameters}) and return arrays or numbers. ({error})"
        )
    return error


def _list_constants(jaxpr: Jaxpr) -> list[bytes]:
    atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.jaxpr.outvars]
    literals = [atom.val for atom in atoms if isinstance(atom, Literal)]
    return [np.asarray(value).tobytes() for value in [*jaxpr.consts, *literals]]


def _create_method_error(scene: Scene, method_name: str, problem: str) -> GreenroomError:
    return GreenroomError(f"{type(scene).__name__}.{method_name}() {problem}")
