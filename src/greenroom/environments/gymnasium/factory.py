"""The factory for a Gymnasium environment or vector environment, and the choice of its worker count."""

import dataclasses
import functools
import logging
import pickle

import cloudpickle
import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit

from greenroom.core.errors import GreenroomError
from greenroom.core.types import JsonObject
from greenroom.distributed.worker import WorkerFactory
from greenroom.environments.base import Environment
from greenroom.environments.factory import Capabilities, EnvironmentFactory
from greenroom.environments.gymnasium.check import (
    CheckResult,
    check_environment,
    check_isolation,
    check_vector_environment,
)
from greenroom.environments.gymnasium.construction import TIME_LIMIT_KEY
from greenroom.environments.gymnasium.masks import iterate_wrappers
from greenroom.environments.gymnasium.single import GymnasiumEnvironment
from greenroom.environments.gymnasium.spaces import convert_gymnasium_spaces
from greenroom.environments.gymnasium.types import Constructor, GymEnv, GymVectorEnv
from greenroom.environments.gymnasium.vector import GymnasiumVectorEnvironment
from greenroom.environments.gymnasium.workers import MultiprocessEnvironment
from greenroom.environments.probe import RandomStepError, create_shared_state_error
from greenroom.utils.machine import count_cpu_cores
from greenroom.utils.signals import ignore_sigint_in_children

MAX_ENVIRONMENTS = 4096
MAX_ISOLATED_ENVIRONMENTS = 128
ISOLATED_EVALUATION_AGENTS = 4

# A worker must save more time on each step than its messages cost, and more over the run than its startup.
WORKER_STEP_OVERHEAD_SECONDS = 150e-6
WORKER_STARTUP_SECONDS = 1.0
MAX_IO_BOUND_WORKERS = 15

logger = logging.getLogger(__name__)


class GymnasiumFactory(EnvironmentFactory):
    """`prototype` is one result of `constructor`. It is checked and closed, unless it is the user's instance."""

    def __init__(
        self,
        name: str,
        source: object,
        arguments: JsonObject,
        constructor: Constructor,
        prototype: object,
        create_worker: WorkerFactory | None = None,
    ) -> None:
        if not isinstance(prototype, gymnasium.Env | VectorEnv):
            raise GreenroomError(
                f"{name} gives a {type(prototype).__name__}, which is not a game. "
                "Expected a scene, a gymnasium.Env or VectorEnv, a pettingzoo.ParallelEnv with possible_agents, "
                "or a function that returns one."
            )
        self.name = name
        self.arguments = self.parameters = arguments
        self.behavior_brains = {}
        self._constructor = constructor
        self._create_worker = create_worker
        fixed_agent_count = prototype.num_envs if isinstance(prototype, VectorEnv) else None
        self.capabilities = Capabilities(
            description="Gymnasium environment",
            time_limit=arguments.get(TIME_LIMIT_KEY) or _find_time_limit(prototype),
            fixed_agent_count=fixed_agent_count,
            is_shared=isinstance(source, VectorEnv),
            supports_remote_workers=not fixed_agent_count,
        )
        self._frames_per_second = prototype.metadata.get("render_fps") or Environment.frames_per_second
        self._check_result = CheckResult()
        try:
            _check_no_normalization_wrappers(prototype)
            prefix = "single_" if fixed_agent_count else ""
            self.spaces = convert_gymnasium_spaces(
                getattr(prototype, f"{prefix}observation_space", None),
                getattr(prototype, f"{prefix}action_space", None),
            )
            if isinstance(prototype, VectorEnv):
                check_vector_environment(name, prototype, constructor, self.spaces, self.capabilities.is_shared)
            else:
                self._check_result = check_environment(name, prototype, constructor, self.spaces)
        except RandomStepError as failure:
            self.random_step_error = failure.error
        finally:
            if not self.capabilities.is_shared:
                prototype.close()
        if self._check_result.has_shared_state:
            self._isolate_instances()

    def _isolate_instances(self) -> None:
        if not _is_picklable(self._constructor):
            remedy = "Define it at the top level of a file, so that each instance can run in a separate process."
            raise create_shared_state_error(self.name, remedy)
        check_isolation(self.name, lambda: self.create_environment(1), self.spaces)
        self.capabilities = dataclasses.replace(self.capabilities, max_evaluation_agents=ISOLATED_EVALUATION_AGENTS)
        logger.warning("The instances of %s share state, so each runs in a separate process.", self.name)

    def create_environment(self, agent_count: int, worker_count: int = 0, is_rendered: bool = False) -> Environment:
        return self._create_batch(agent_count, worker_count, is_rendered, is_training=False)

    def create_training_environment(self, agent_count: int, worker_count: int = 0) -> Environment:
        return self._create_batch(agent_count, worker_count, is_rendered=False, is_training=True)

    def _create_batch(self, agent_count: int, worker_count: int, is_rendered: bool, is_training: bool) -> Environment:
        create_env = functools.partial(self._constructor, is_rendered)
        if self.capabilities.fixed_agent_count:
            with ignore_sigint_in_children():
                return GymnasiumVectorEnvironment(create_env, self.spaces, self.capabilities.is_shared, is_training)
        has_shared_state, generator_usage, *_ = self._check_result
        if agent_count > (max_count := MAX_ISOLATED_ENVIRONMENTS if has_shared_state else MAX_ENVIRONMENTS):
            raise GreenroomError(f"agents = {agent_count} is over the limit of {max_count} Gymnasium environments.")
        create_shard = functools.partial(
            GymnasiumEnvironment, create_env, self.spaces, usage=generator_usage, is_training=is_training
        )
        worker_count = agent_count if has_shared_state else min(worker_count, agent_count - 1)
        if not worker_count:
            return create_shard(range(agent_count))
        environment = MultiprocessEnvironment(
            create_shard, self.spaces.spec, agent_count, worker_count, self._create_worker
        )
        environment.frames_per_second = self._frames_per_second
        return environment

    def choose_worker_count(self, requested_count: int | None, agent_count: int, step_count: int) -> int:
        if self._check_result.has_shared_state:
            return agent_count
        is_vector = bool(self.capabilities.fixed_agent_count)
        if requested_count and is_vector:
            raise GreenroomError(
                f"workers = {requested_count} is invalid: a vector environment steps its sub-environments itself. "
                "Remove that setting."
            )
        if requested_count and requested_count >= agent_count:
            raise GreenroomError(
                f"workers = {requested_count} needs at least {requested_count + 1} agents. Raise --agents."
            )
        if requested_count is not None or is_vector:
            return requested_count or 0
        step_seconds, cpu_fraction = self._check_result.step_seconds, self._check_result.cpu_fraction
        max_count = count_cpu_cores() - 1
        # An environment that mostly waits, as on a socket, gains from more workers than cores.
        if cpu_fraction <= 0.25:
            max_count = max(max_count, MAX_IO_BOUND_WORKERS)
        useful_process_count = min(
            agent_count * step_seconds / WORKER_STEP_OVERHEAD_SECONDS,
            step_count * step_seconds / WORKER_STARTUP_SECONDS,
        )
        worker_count = max(0, min(agent_count - 1, max_count, int(useful_process_count) - 1))
        return worker_count if worker_count and _is_picklable(self._constructor) else 0


def _find_time_limit(environment: GymEnv | GymVectorEnv) -> int | None:
    wrappers = [wrapper for wrapper in iterate_wrappers(environment) if isinstance(wrapper, TimeLimit)]
    limits = [wrapper._max_episode_steps for wrapper in wrappers]
    return min(limits) if limits else getattr(environment.spec, TIME_LIMIT_KEY, None)


def _check_no_normalization_wrappers(environment: GymEnv | GymVectorEnv) -> None:
    """Also check each sub-environment of a vector environment, which may be in another process."""
    wrapper_names = [type(wrapper).__name__ for wrapper in iterate_wrappers(environment)]
    unwrapped = environment.unwrapped
    for name, attribute in (("NormalizeObservation", "obs_rms"), ("NormalizeReward", "return_rms")):
        if name in wrapper_names or (
            isinstance(unwrapped, SyncVectorEnv | AsyncVectorEnv) and any(unwrapped.call("has_wrapper_attr", attribute))
        ):
            raise GreenroomError(
                f"Remove the {name} wrapper. Its statistics would not be exported with the model, so the score would "
                "be meaningless. Greenroom normalizes observations and returns itself."
            )


def _is_picklable(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError):
        return False
    return True
