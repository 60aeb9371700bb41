"""One PettingZoo parallel environment: validates its results, and finds its live agents and their action masks."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.environments.contract import MASK_KEY, check_info, create_contract_error, read_flag, unpack_result
from greenroom.environments.gymnasium.masks import MASK_METHOD, iterate_wrappers
from greenroom.environments.gymnasium.types import Info

type ByAgent[Value] = Mapping[Hashable, Value]

RESET_VALUES = ("observations", "infos")
STEP_VALUES = ("observations", "rewards", "terminations", "truncations", "infos")
ALL_AGENTS_KEY = "__all__"
"""RLlib's key for a flag that applies to every agent."""


class ParallelEnv(Protocol):
    """The members of `pettingzoo.ParallelEnv` that are used here. PettingZoo is an optional dependency."""

    possible_agents: list[Hashable]
    agents: list[Hashable]

    def observation_space(self, agent: Hashable) -> object: ...

    def action_space(self, agent: Hashable) -> object: ...

    def reset(self, seed: int | None) -> object: ...

    def step(self, actions: ByAgent[object]) -> object: ...

    def close(self) -> None: ...


class Game:
    """The attributes hold the result of the latest `reset` or `step`."""

    observations: ByAgent[object]
    rewards: ByAgent[Any]
    live_ids: list[Hashable]

    def __init__(self, env: ParallelEnv) -> None:
        self.env = env
        self._agent_ids = list(env.possible_agents)
        self._infos: ByAgent[Info | None] = {}
        self._finished_ids: list[Hashable] = []
        """Agents whose episode has ended, but which the environment has not removed from `agents`."""
        self._get_method_mask: Callable[[Hashable], object] | None = None
        self._has_reset = False

    def reset(self, seed: int | None) -> None:
        self.observations, self._infos = _unpack_mappings("reset", self.env.reset(seed=seed), RESET_VALUES)
        self.rewards, self._finished_ids = {}, []
        self.live_ids = list(getattr(self.env, "agents", None) or ())
        if not self.live_ids:
            raise GreenroomError(
                "The environment's reset() left `agents` unset or empty. Expected the list of live agents, "
                "as from self.agents = list(self.possible_agents)."
            )
        if not self._has_reset:  # The first `reset` can create an `action_masks` attribute.
            self._has_reset, self._get_method_mask = True, self._find_mask_function()

    def step(self, actions: ByAgent[object]) -> dict[Hashable, bool]:
        """Return, for each agent whose episode has ended, whether it terminated instead of being truncated."""
        try:
            result: Any = self.env.step(actions)
        except (KeyError, AssertionError) as error:
            if not self._finished_ids:
                raise
            raise self._create_finished_agents_error(f"raised {error!r:.80} without their actions") from None
        try:
            self.observations, self.rewards, terminations, truncations, self._infos = result
            has_flag = any(terminations.values()) or any(truncations.values())
            is_valid = type(self.observations) is type(self.rewards) is type(self._infos) is dict
            if is_valid and not (has_flag or self._finished_ids) and self.env.agents == self.live_ids:
                return {}
        except (TypeError, ValueError, AttributeError):
            pass  # `_find_endings` names the fault.
        return self._find_endings(result)

    def _find_endings(self, result: object) -> dict[Hashable, bool]:
        self.observations, self.rewards, terminations, truncations, self._infos = _unpack_mappings(
            "step", result, STEP_VALUES
        )
        listed_ids, endings = self.env.agents, {}
        are_all_terminated, are_all_truncated = terminations.get(ALL_AGENTS_KEY), truncations.get(ALL_AGENTS_KEY)
        for agent_id in self.live_ids:
            terminated, truncated = terminations.get(agent_id, False), truncations.get(agent_id, False)
            if terminated is not False or truncated is not False:
                terminated, truncated = read_flag("a termination", terminated), read_flag("a truncation", truncated)
            terminated, truncated = terminated or are_all_terminated, truncated or are_all_truncated
            if terminated or truncated or agent_id not in listed_ids:
                endings[agent_id] = bool(terminated or not truncated)
        for agent_id in self._finished_ids:
            if self.rewards.get(agent_id):
                raise self._create_finished_agents_error(f"gave {agent_id!r} a reward of {self.rewards[agent_id]}")
            if agent_id in terminations and not (terminations[agent_id] or truncations.get(agent_id)):
                raise self._create_finished_agents_error(f"reported {agent_id!r} as live again")
        self._finished_ids = [agent_id for agent_id in (*self._finished_ids, *endings) if agent_id in listed_ids]
        self.live_ids = [agent_id for agent_id in listed_ids if agent_id not in self._finished_ids]
        return endings

    def get_info(self, agent_id: Hashable) -> Mapping[str, Any]:
        info = self._infos.get(agent_id)
        return check_info("step", {} if info is None else info)

    def get_mask(self, agent_id: Hashable, is_in_space: bool) -> object:
        """Return the mask in the agent's info or observation, or else from the environment's method, or None.

        `is_in_space` means that the observation space declares a mask, which `Spaces` then reads itself.
        """
        info = self._infos.get(agent_id)
        mask = (info if type(info) is dict else self.get_info(agent_id)).get(MASK_KEY)
        if (
            mask is None
            and isinstance(observation := self.observations.get(agent_id), dict)
            and MASK_KEY in observation
        ):
            return None if is_in_space else observation[MASK_KEY]
        return self._get_method_mask(agent_id) if mask is None and self._get_method_mask else mask

    def _find_mask_function(self) -> Callable[[Hashable], object] | None:
        layers = [*iterate_wrappers(self.env), getattr(self.env, "unwrapped", None)]
        owners = ((layer, name) for layer in layers for name in (MASK_METHOD, MASK_KEY) if hasattr(layer, name))
        layer, name = next(owners, (None, ""))
        member: Any = getattr(layer, name, None)
        if isinstance(member, Mapping | list | np.ndarray):
            return lambda agent_id: self._select_mask(getattr(layer, name), agent_id)
        if not callable(member):
            return None
        if _accepts_arguments(member, 1):
            return functools.partial(member)
        if _accepts_arguments(member, 0):
            return lambda agent_id: self._select_mask(member(), agent_id)

        def raise_signature_error(agent_id: Hashable) -> None:
            raise GreenroomError(
                f"The environment's {name}{inspect.signature(member)} cannot be called. Expected {name}(self, agent), "
                f'or each agent\'s mask as "{MASK_KEY}" in its info.'
            )

        return raise_signature_error

    def _select_mask(self, masks: Any, agent_id: Hashable) -> object:
        """`masks` is a dict by agent, a row for each possible or each listed agent, or one mask for all agents."""
        if isinstance(masks, Mapping):
            return masks.get(agent_id) if not masks or any(key in self._agent_ids for key in masks) else masks
        if masks is not None and len(masks) and not np.isscalar(masks[0]):
            for agent_ids in (self._agent_ids, list(self.env.agents)):
                if len(masks) == len(agent_ids):
                    return masks[agent_ids.index(agent_id)]
        return masks

    def _create_finished_agents_error(self, problem: str) -> GreenroomError:
        return GreenroomError(
            f"The terminated or truncated agents {self._finished_ids!r:.80} are still in `agents`, and the "
            f"environment's step() {problem}. Expected step() to remove an agent from `agents` when its episode ends."
        )


def _unpack_mappings(method_name: str, result: object, names: Sequence[str]) -> Sequence[Any]:
    *values, infos = unpack_result(method_name, result, names)
    values.append({} if infos is None else infos)
    for index, value in enumerate(values):
        if not isinstance(value, Mapping):
            raise create_contract_error(method_name, names[index], value, "a dict with one entry for each agent")
    return values


def _accepts_arguments(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True
