"""The contract check of a Gymnasium environment or vector environment, which also measures its step time."""

import pickle
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from greenroom.core.errors import GreenroomError
from greenroom.core.spaces import Spaces
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.environments.base import Environment
from greenroom.environments.contract import create_contract_error
from greenroom.environments.copying import create_copy_error
from greenroom.environments.gymnasium.construction import get_original_instance
from greenroom.environments.gymnasium.envpool import find_env_pools
from greenroom.environments.gymnasium.single import GymnasiumEnvironment, check_distinct_instances
from greenroom.environments.gymnasium.spaces import convert_gymnasium_spaces
from greenroom.environments.gymnasium.types import Constructor, GymEnv, GymVectorEnv, Info
from greenroom.environments.gymnasium.vector import GymnasiumVectorEnvironment
from greenroom.environments.probe import Probe, create_shared_state_error
from greenroom.environments.randomness import GeneratorUsage
from greenroom.utils.global_generators import GLOBAL_GENERATOR_NAMES


class CheckResult(NamedTuple):
    has_shared_state: bool = False
    generator_usage: GeneratorUsage = GeneratorUsage()
    step_seconds: float = 0
    cpu_fraction: float = 1


def check_environment(name: str, prototype: GymEnv, constructor: Constructor, spaces: Spaces) -> CheckResult:
    """Play `prototype`, and compare it with the user's instance and with a second result of `constructor`."""
    monitor = _StepMonitor(prototype)

    def create_second_env() -> GymEnv:
        env: GymEnv = constructor(False)
        check_distinct_instances([prototype.unwrapped, env.unwrapped])
        return env

    with GymnasiumEnvironment(lambda: monitor, spaces, range(1)) as environment:
        probe = Probe(environment, {DEFAULT_BEHAVIOR: spaces})
        usage, step_time = environment.measure_generator_usage(), monitor.measure_step_time()
        if not probe.is_complete:  # Assuming more than is used changes no result, and costs a slow step little.
            usage = usage._replace(global_names=GLOBAL_GENERATOR_NAMES)
        if (original := get_original_instance(constructor)) is not None:
            with _borrow_env(original, spaces) as original_environment:
                if probe.differs_from(original_environment):
                    raise create_copy_error(name)
        was_overwritten_alone = monitor.is_observation_overwritten
        has_shared_state = probe.is_affected_by(lambda: GymnasiumEnvironment(create_second_env, spaces, range(1)))
    has_shared_state |= monitor.is_observation_overwritten and not was_overwritten_alone
    return CheckResult(has_shared_state, usage, *step_time)


def check_isolation(name: str, create_environment: Callable[[], Environment], spaces: Spaces) -> None:
    """Raise if environments in separate processes still share state."""
    with ExitStack() as resources:
        first, second = (resources.enter_context(create_environment()) for _ in range(2))
        first.reset(0)  # Waits for the process to start, which must not count toward the probe's time budget.

        def start_second() -> Environment:
            second.reset(0)
            return second

        if Probe(first, {DEFAULT_BEHAVIOR: spaces}).is_affected_by(start_second, is_suspected=True):
            raise create_shared_state_error(
                name, "Separate processes do not isolate them, so give each instance its own port, file or server."
            )


def check_vector_environment(
    name: str, prototype: GymVectorEnv, constructor: Constructor, spaces: Spaces, is_borrowed: bool
) -> None:
    """Check a sub-environment where there is one, because batching hides what it returned."""
    unwrapped, behavior_spaces = prototype.unwrapped, {DEFAULT_BEHAVIOR: spaces}
    if isinstance(unwrapped, AsyncVectorEnv):
        if not is_borrowed:
            prototype.close()  # Its sub-environments may hold a resource, such as a port, that the next one needs.
            _check_sub_environment(unwrapped.env_fns[0], None)
        return
    if isinstance(unwrapped, SyncVectorEnv):
        first_env, *other_envs = unwrapped.envs
        create_other = (lambda: _StepMonitor(other_envs[0])) if other_envs else unwrapped.env_fns[0]
        if _check_sub_environment(
            lambda: _StepMonitor(first_env), None if is_borrowed and not other_envs else create_other
        ):
            raise create_shared_state_error(
                name, "Pass the function that creates one environment, and each will run in a separate process."
            )
        return
    with GymnasiumVectorEnvironment(lambda: prototype, spaces, is_borrowed=True) as environment:
        probe = Probe(environment, behavior_spaces)
        if is_borrowed or find_env_pools(prototype):
            return
        if probe.is_affected_by(lambda: GymnasiumVectorEnvironment(lambda: constructor(False), spaces, False)):
            raise create_shared_state_error(name, "Pass one instance, which then also serves evaluation.")


def _check_sub_environment(create_env: Callable[[], GymEnv], create_other: Callable[[], GymEnv] | None) -> bool:
    """Return whether the two share state. Their spaces can differ from those of a wrapped vector environment."""
    with closing(create_env()) as env:
        try:
            spaces = convert_gymnasium_spaces(env.observation_space, env.action_space)
        except GreenroomError:  # A vector wrapper converts this space.
            return False
        with _borrow_env(env, spaces) as environment:
            probe = Probe(environment, {DEFAULT_BEHAVIOR: spaces})
            _check_cast(env, spaces)
            return create_other is not None and probe.is_affected_by(
                lambda: GymnasiumEnvironment(create_other, spaces, range(1))
            )


def _check_cast(env: GymEnv, spaces: Spaces) -> None:
    """A vector environment casts each observation to the dtype of its space."""
    space, (observation, _) = env.observation_space, env.reset(seed=0)
    cast_observation = gymnasium.spaces.unflatten(space, gymnasium.spaces.flatten(space, observation))
    for values, cast_values in map(tuple, spaces.encode([observation, cast_observation])):
        if not np.allclose(values, cast_values, rtol=1e-2, atol=1e-4):
            expected = f"values that the dtype of {space!r:.80} holds, because a vector environment casts to it"
            raise create_contract_error("reset", "the observation", observation, expected)


def _borrow_env(env: GymEnv, spaces: Spaces) -> Environment:
    return GymnasiumEnvironment(lambda: _StepMonitor(env), spaces, range(1))


class _StepMonitor(gymnasium.Wrapper[object, object, object, object]):
    """Observes the steps of an environment that it does not own, and so does not close."""

    def __init__(self, environment: GymEnv) -> None:
        super().__init__(environment)
        self._durations: list[float] = []
        self._cpu_seconds = 0.0
        self._last_observation: tuple[object, bytes] | None = None
        self.is_observation_overwritten = False
        """True if an observation changed between two steps, as in a buffer that all instances write."""

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[object, Info]:
        self._last_observation = None
        return self.env.reset(seed=seed)  # The user's `reset` need not accept `options`.

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, Info]:
        if self._last_observation:
            self.is_observation_overwritten |= pickle.dumps(self._last_observation[0]) != self._last_observation[1]
        start_cpu_time, start_time = time.process_time(), time.perf_counter()
        result = self.env.step(action)
        self._durations.append(time.perf_counter() - start_time)
        self._cpu_seconds += time.process_time() - start_cpu_time
        with suppress(Exception):  # The adapter reports an invalid result, and an observation need not be picklable.
            self._last_observation = result[0], pickle.dumps(result[0])
        return result

    def close(self) -> None:
        pass

    def measure_step_time(self) -> tuple[float, float]:
        """Return the median duration of `step` in seconds, and the fraction of it spent on the CPU."""
        total_seconds = sum(self._durations)
        # The resolution of CPU time on Windows is 1/64 s.
        return statistics.median(self._durations), self._cpu_seconds / total_seconds if total_seconds > 0.03 else 1
