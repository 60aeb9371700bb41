"""Turns an id, a class, a factory function or an instance into a picklable constructor of environments."""

import functools
import inspect
import warnings
from collections.abc import Callable, Collection

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from greenroom.core.errors import GreenroomError, suggest_name
from greenroom.core.types import JsonObject
from greenroom.environments.contract import explain_exception
from greenroom.environments.copying import InstanceCopier
from greenroom.environments.gymnasium.types import Constructor, GymEnv, UserValue
from greenroom.utils.global_generators import seed_global_generators

TIME_LIMIT_KEY = "max_episode_steps"
# box2d-py has no wheel for Python 3.14, and the swig package cannot import itself in pip's isolated build environment.
BOX2D_INSTALL_ADVICE = (
    "Building it requires a C++ compiler. Install it with: "
    'pip install setuptools swig && pip install "gymnasium[box2d]" --no-build-isolation'
)
_EXTRAS_BY_FAMILY = {"box2d": "box2d", "mujoco": "mujoco", "phys2d": "jax", "tabular": "jax"}


def list_declared_parameters(source: object) -> Collection[str] | None:
    """Return the parameter names of `source`, or None for a Gymnasium id, which receives every argument."""
    if isinstance(source, EnvSpec):
        return None
    return inspect.signature(source).parameters.keys() if callable(source) else ()


def create_constructor(name: str, source: object, arguments: JsonObject) -> Constructor:
    """Validate `arguments` and return a function from `is_rendered` to a new environment."""
    time_limit = arguments.get(TIME_LIMIT_KEY, 1)
    if type(time_limit) is not int or time_limit < 1:
        raise GreenroomError(f"game.{TIME_LIMIT_KEY} = {time_limit} is invalid: expected an integer above 0.")
    if isinstance(source, EnvSpec):
        _check_arguments(name, _load_entry_point(source), {**source.kwargs, **arguments})
        return functools.partial(_create_from_spec, source, arguments)
    if isinstance(source, VectorEnv):
        _check_arguments(name, lambda: None, arguments)
        return functools.partial(_create_from_factory, lambda: source, arguments)
    is_instance = isinstance(source, gymnasium.Env) or (hasattr(source, "possible_agents") and not callable(source))
    factory = InstanceCopier(source) if is_instance else source
    if not callable(factory):
        return lambda is_rendered: source
    _check_arguments(name, factory, arguments)
    return functools.partial(_create_from_factory, factory, arguments)


def get_original_instance(constructor: Constructor) -> UserValue:
    """Return the user's instance that `constructor` copies, or None if it creates its environments."""
    factory = constructor.args[0] if isinstance(constructor, functools.partial) else None
    return factory.original if isinstance(factory, InstanceCopier) else None


def _load_entry_point(spec: EnvSpec) -> Callable[..., object]:
    if spec.entry_point is None:
        raise GreenroomError(
            f"{spec.id} is registered only as a vector environment. Pass a function that calls make_vec with it."
        )
    try:
        return load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        family = str(spec.entry_point).removeprefix("gymnasium.envs.").replace(":", ".").split(".")[0]
        extra = _EXTRAS_BY_FAMILY.get(family)
        if extra is None:
            raise GreenroomError(f"{spec.id} needs a package that is not installed: {error}") from None
        advice = BOX2D_INSTALL_ADVICE if extra == "box2d" else f'Install it with: pip install "gymnasium[{extra}]"'
        raise GreenroomError(f"{spec.id} needs Gymnasium's '{extra}' extra. {advice}") from None


def _check_arguments(name: str, factory: Callable[..., object], arguments: JsonObject) -> None:
    parameters = inspect.signature(factory).parameters
    named_parameters = {
        key: parameter
        for key, parameter in parameters.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    valid_keys = list(dict.fromkeys([*named_parameters, TIME_LIMIT_KEY]))
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in arguments:
            if key not in valid_keys:
                raise GreenroomError(
                    f"{name} takes no argument '{key}'.{suggest_name(key, valid_keys)} "
                    f"Expected one of: {', '.join(valid_keys)}."
                )
    for key, parameter in named_parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise GreenroomError(f"{name} needs the argument '{key}'. Pass it with --set game.{key}=VALUE.")


@seed_global_generators(None)
def _create_from_spec(spec: EnvSpec, arguments: JsonObject, is_rendered: bool) -> GymEnv:
    # A deprecation inside Gymnasium's own environments is not the user's to fix.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"gymnasium\.envs\.(?!registration)")
    # Gymnasium's checker only warns, and slows each step. Every observation is validated when it is encoded.
    options = {"disable_env_checker": True, **arguments}
    entry_point = _load_entry_point(spec)
    if is_rendered and _supports_rgb_rendering(entry_point):
        options["render_mode"] = "rgb_array"
    try:
        environment = gymnasium.make(spec, **options)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise GreenroomError(f"{spec.id} cannot be created on this machine: {error}") from None
    return _enable_rendering(environment) if is_rendered else environment


@seed_global_generators(None)
def _create_from_factory(factory: Callable[..., UserValue], arguments: JsonObject, is_rendered: bool) -> UserValue:
    options, parameters = dict(arguments), inspect.signature(factory).parameters
    time_limit = None if TIME_LIMIT_KEY in parameters else options.pop(TIME_LIMIT_KEY, None)
    # PettingZoo's factories accept any keyword argument and forward it.
    accepts_render_mode = "render_mode" in parameters or getattr(factory, "__module__", "").startswith("pettingzoo")
    if is_rendered and accepts_render_mode and (not isinstance(factory, type) or _supports_rgb_rendering(factory)):
        options["render_mode"] = "rgb_array"
    try:
        environment = factory(**options)
    except TypeError as error:
        # A factory with **kwargs rejects an argument only when called, and a TypeError has no field that names it.
        if key := next((key for key in arguments if f"unexpected keyword argument '{key}'" in str(error)), None):
            raise GreenroomError(f"The game takes no argument '{key}'. Check the spelling of game.{key}.") from None
        raise
    except SystemExit as error:
        raise explain_exception("__init__", error) or error from None
    if not isinstance(environment, gymnasium.Env) or isinstance(environment, VectorEnv):  # An EnvPool is both.
        if is_rendered and hasattr(environment, "possible_agents") and _supports_rgb_rendering(environment):
            environment.render_mode = environment.unwrapped.render_mode = "rgb_array"
        if time_limit:
            raise GreenroomError(
                f"game.{TIME_LIMIT_KEY} cannot be applied to a vector or PettingZoo environment. "
                "Set the time limit in the function that creates it."
            )
        return environment
    environment = TimeLimit(environment, time_limit) if time_limit else environment
    return _enable_rendering(environment) if is_rendered else environment


def _supports_rgb_rendering(environment_or_class: object) -> bool:
    metadata = getattr(environment_or_class, "metadata", None)
    return isinstance(metadata, dict) and "rgb_array" in metadata.get("render_modes", ())


def _enable_rendering(environment: GymEnv) -> GymEnv:
    """Set the render mode of an environment whose factory has no `render_mode` parameter."""
    if environment.render_mode is None and _supports_rgb_rendering(environment):
        environment.unwrapped.render_mode = "rgb_array"
    return environment
