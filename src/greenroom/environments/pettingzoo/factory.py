"""The factory for a PettingZoo parallel environment, with one of its behaviors selected."""

import copy
import functools
import math
import sys
from collections.abc import Hashable
from contextlib import closing, suppress
from typing import Self

import numpy as np

from greenroom.brains.base import Brain, RandomBrain
from greenroom.core.errors import GreenroomError, ZeroSumChange, suggest_name
from greenroom.core.spec import Action
from greenroom.core.turn import Requests
from greenroom.core.types import JsonObject
from greenroom.environments.base import Environment
from greenroom.environments.copying import create_copy_error
from greenroom.environments.factory import Capabilities, EnvironmentFactory, assign_evaluated_slots
from greenroom.environments.gymnasium.construction import get_original_instance
from greenroom.environments.gymnasium.single import check_distinct_instances
from greenroom.environments.gymnasium.types import Constructor
from greenroom.environments.opponents import FixedOpponentEnvironment
from greenroom.environments.pettingzoo.behaviors import group_agents_by_behavior, infer_teams_from_names
from greenroom.environments.pettingzoo.game import ByAgent, ParallelEnv
from greenroom.environments.pettingzoo.parallel import PettingZooEnvironment
from greenroom.environments.pettingzoo.zero_sum import ReturnBalance, play_random_games
from greenroom.environments.probe import Probe, RandomStepError, create_shared_state_error
from greenroom.environments.randomness import GeneratorUsage

ADAPTER_ARGUMENTS = ("behavior", "teams")
"""The `game.*` arguments that this adapter reads. The environment receives one only if it declares that parameter."""
MAX_ENVIRONMENTS = 4096


class PettingZooFactory(EnvironmentFactory):
    """`prototype` is one result of `constructor`. It is checked and closed."""

    capabilities = Capabilities(description="PettingZoo environment", max_evaluation_agents=32)

    def __init__(self, name: str, constructor: Constructor, prototype: ParallelEnv, arguments: JsonObject) -> None:
        if hasattr(prototype, "agent_iter"):
            raise _create_turn_based_error(name, prototype)
        self.name = name
        self._constructor = constructor
        self._is_monitored = False
        self._generator_usage = GeneratorUsage()
        with closing(prototype):
            self._behaviors = group_agents_by_behavior(prototype, arguments.get("teams"))
            self._spaces_by_behavior = {name: behavior.spaces for name, behavior in self._behaviors.items()}
            try:
                self._check_contract(prototype)
            except RandomStepError as failure:
                self.random_step_error = failure.error
        self.behavior_names = tuple(self._behaviors) if len(self._behaviors) > 1 else ()
        self.behavior_brains = {}
        self._apply_arguments(arguments)

    def _check_contract(self, prototype: ParallelEnv) -> None:
        """Play `prototype`, and compare it with the user's instance and with a second result of the constructor."""

        def borrow_env(env: ParallelEnv) -> PettingZooEnvironment:
            return PettingZooEnvironment(lambda: env, self._behaviors, 1, is_borrowed=True)

        def create_second_env() -> ParallelEnv:
            env: ParallelEnv = self._constructor(False)
            check_distinct_instances([prototype, env])
            return env

        with borrow_env(prototype) as environment:
            probe = Probe(environment, self._spaces_by_behavior)
            self._generator_usage = environment.measure_generator_usage()
            if (original := get_original_instance(self._constructor)) is not None:
                with borrow_env(original) as original_environment:
                    if probe.differs_from(original_environment):
                        raise create_copy_error(self.name)
            if probe.is_affected_by(lambda: PettingZooEnvironment(create_second_env, self._behaviors, 1)):
                remedy = "Keep the game's state in attributes of the instance, not of its class or module."
                raise create_shared_state_error(self.name, remedy)

    def _apply_arguments(self, arguments: JsonObject) -> None:
        self.arguments = self.parameters = arguments
        self.team_count = len({team for behavior in self._behaviors.values() for team in behavior.teams})
        self._behavior_name = str(arguments.get("behavior", next(iter(self._behaviors))))
        if self._behavior_name not in self._behaviors:
            raise GreenroomError(
                f"{self.name} has no behavior '{self._behavior_name}'."
                f"{suggest_name(self._behavior_name, self._behaviors)} Expected one of: {', '.join(self._behaviors)}."
            )
        self.spaces = self._behaviors[self._behavior_name].spaces

    def assign_teams(self) -> None:
        """Record the teams in `arguments`, so that later evaluations of the model use the same teams."""
        if "teams" in self.arguments:
            return
        teams = self._infer_teams()
        self._behaviors = {
            name: behavior._replace(teams=[teams[str(agent_id)] for agent_id in behavior.agent_ids])
            for name, behavior in self._behaviors.items()
        }
        self._apply_arguments({**self.arguments, "teams": teams})

    @property
    def _agent_ids(self) -> list[Hashable]:
        return [agent_id for behavior in self._behaviors.values() for agent_id in behavior.agent_ids]

    @functools.cached_property
    def _balance(self) -> ReturnBalance:
        balance = ReturnBalance(self._agent_ids)
        with self._create_copies(1) as environment, suppress(RandomStepError):
            environment.on_rewards = balance.record_step
            play_random_games(environment, self._spaces_by_behavior, balance)
        return balance

    def _infer_teams(self) -> dict[str, int]:
        """Use the names, or if they give one team, as `agent_0` and `agent_1` do, group equal returns."""
        teams = infer_teams_from_names(self._agent_ids)
        if any(teams.values()) or len(teams) == 1:
            return teams
        has_evidence = self._balance.has_varying_sum or self._balance.decisive_count
        return dict(zip(teams, self._balance.reward_groups if has_evidence else range(len(teams)), strict=True))

    def _can_mix_teams(self) -> bool:
        """Return whether a behavior's score may average opposing teams, which the user has not told apart."""
        if "teams" in self.arguments:
            return False
        teams = infer_teams_from_names(self._agent_ids)
        return any(
            len({teams[str(agent_id)] if any(teams.values()) else agent_id for agent_id in behavior.agent_ids}) > 1
            for behavior in self._behaviors.values()
        )

    def is_zero_sum(self) -> bool:
        return self._can_mix_teams() and self._balance.is_zero_sum

    def monitor_zero_sum(self) -> None:
        self._is_monitored = self._can_mix_teams() and not self._balance.has_varying_sum

    def _monitor_games(self, environment: PettingZooEnvironment) -> None:
        """Random play can miss sparse rewards, or end too few games, so training adds its own to the evidence."""
        balance, was_zero_sum = self._balance, self._balance.is_zero_sum

        def record_step(rewards: ByAgent[float], final_returns: ByAgent[float] | None) -> None:
            balance.record_step(rewards, final_returns)
            if balance.is_zero_sum != was_zero_sum:
                finding, value = ("is not zero-sum", "false") if was_zero_sum else ("is zero-sum", "true")
                message = f"Training shows that {self.name} {finding}, so it needs --set self_play={value}."
                raise ZeroSumChange(message, balance.is_zero_sum)
            if balance.has_varying_sum:
                environment.on_rewards = None

        environment.on_rewards = record_step

    def select_behavior(self, behavior_name: str) -> Self:
        view = copy.copy(self)
        view._apply_arguments({**self.arguments, "behavior": behavior_name})
        return view

    def get_fixed_brain(self, behavior_name: str) -> Brain:
        """Return the brain for a behavior's agents that are not evaluated: the opponent, its model, or a random one."""
        if self.opponent and behavior_name in (opposing_names := self._list_opponent_behaviors(self.opponent)):
            # A brain holds the spaces of one behavior.
            return self.opponent if len(opposing_names) == 1 else copy.copy(self.opponent)
        is_selected = behavior_name == self._behavior_name
        return RandomBrain() if is_selected else self.behavior_brains.get(behavior_name) or RandomBrain()

    def _list_opponent_behaviors(self, opponent: Brain) -> list[str]:
        """Return the behaviors that oppose an evaluated agent and that `opponent` fits. Raise if it fits none."""
        evaluated_teams, names, errors = set(self._behaviors[self._behavior_name].teams), [], []
        for name, behavior in self._behaviors.items():
            if len(evaluated_teams | set(behavior.teams)) > 1:
                try:
                    copy.copy(opponent).attach(behavior.spaces, f"the opposing behavior {name}")
                    names.append(name)
                except GreenroomError as error:
                    errors.append(error)
        if errors and not names:
            raise errors[0]
        return names

    def create_environment(self, agent_count: int, worker_count: int = 0, is_rendered: bool = False) -> Environment:
        is_evaluated = assign_evaluated_slots(self._behaviors[self._behavior_name].teams, agent_count)
        environment = self._create_copies(len(is_evaluated), is_rendered)
        fixed_brains = {
            name: _LateBoundBrain(self, name).attach(behavior.spaces) for name, behavior in self._behaviors.items()
        }
        return FixedOpponentEnvironment(environment, self._behavior_name, np.ravel(is_evaluated), fixed_brains)

    def create_training_environment(self, agent_count: int, worker_count: int = 0) -> Environment:
        min_agents_per_copy = min(len(behavior.agent_ids) for behavior in self._behaviors.values())
        environment = self._create_copies(math.ceil(agent_count / min_agents_per_copy), is_training=True)
        if self._is_monitored:
            self._monitor_games(environment)
        return environment

    def _create_copies(
        self, copy_count: int, is_rendered: bool = False, is_training: bool = False
    ) -> PettingZooEnvironment:
        if copy_count > MAX_ENVIRONMENTS:
            raise GreenroomError(
                f"That many agents need {copy_count} environments, over the limit of {MAX_ENVIRONMENTS}. "
                "Lower --agents."
            )
        create_env = functools.partial(self._constructor, is_rendered)
        return PettingZooEnvironment(
            create_env, self._behaviors, copy_count, self._generator_usage, is_training=is_training
        )


def _create_turn_based_error(name: str, env: ParallelEnv) -> GreenroomError:
    module = sys.modules.get(type(getattr(env, "unwrapped", env)).__module__)
    has_parallel_form = getattr(env, "metadata", {}).get("is_parallelizable") and hasattr(module, "parallel_env")
    remedy = "Pass its parallel_env instead." if has_parallel_form else "Turn-based games are not supported."
    return GreenroomError(f"{name} uses PettingZoo's turn-based AEC API. {remedy}")


class _LateBoundBrain(Brain):
    """Delegates to `factory.get_fixed_brain`, looked up at each reset because training replaces those brains."""

    def __init__(self, factory: PettingZooFactory, behavior_name: str) -> None:
        self._factory, self._behavior_name = factory, behavior_name

    def reset_recurrent_state(self, slots: list[int] | None) -> None:
        if slots is None:
            brain = self._factory.get_fixed_brain(self._behavior_name)
            self._brain = brain.attach(self.spaces, f"the behavior {self._behavior_name}")
        self._brain.reset_recurrent_state(slots)

    def reseed(self, seed: int) -> None:
        self._brain.reseed(seed)

    def decide(self, requests: Requests) -> Action:
        return self._brain.decide(requests)
