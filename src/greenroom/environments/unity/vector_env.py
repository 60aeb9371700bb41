"""A Unity game as a Gymnasium vector environment."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from greenroom.core.errors import GreenroomError
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.core.turn import Endings, Requests
from greenroom.core.types import PyTree
from greenroom.environments.contract import MASK_KEY
from greenroom.environments.factory import require_environment
from greenroom.environments.gymnasium.spaces import create_gymnasium_space
from greenroom.environments.registry import find_target

type Infos = dict[str, Any]


class UnityVectorEnv(VectorEnv[PyTree, PyTree, np.ndarray]):
    """Each agent of one behavior is a sub-environment. All agents must request their decisions on the same steps.

    `target` is "unity" for the Editor, or a build's path. `seed` is passed here because Unity accepts a seed only when
    it connects.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012 (as Gymnasium declares it)

    def __init__(self, target: str | Path = "unity", seed: int = 0, **arguments: object) -> None:
        reference = find_target(target)
        if reference.kind.name != "unity" or arguments.get("num_envs", 1) != 1:
            raise GreenroomError("Name 'unity' or one copy of a Unity build. For more agents, use num_areas.")
        self._factory = require_environment(reference.create_target(arguments, seed))
        try:
            self._environment = self._factory.create_environment(1)
        except BaseException:
            self._factory.close()
            raise
        self._spaces = self._factory.spaces
        self.num_envs = self._environment.agent_count
        self.single_observation_space = create_gymnasium_space(self._spaces.observation)
        self.single_action_space = create_gymnasium_space(self._spaces.action)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Infos | None = None) -> tuple[PyTree, Infos]:
        super().reset(seed=seed)
        return self._convert_requests(self._environment.reset(0)[DEFAULT_BEHAVIOR].requests, {})

    def step(self, actions: PyTree) -> tuple[PyTree, np.ndarray, np.ndarray, np.ndarray, Infos]:
        actions_by_slot = list(iterate(self.action_space, actions))
        action = self._spaces.encode_actions([actions_by_slot[slot] for slot in self._request_slots])
        rewards, (terminated, truncated) = np.zeros(self.num_envs), np.zeros((2, self.num_envs), bool)
        infos: Infos = {}
        while True:  # Episodes can end in separate messages, between decisions.
            endings, requests, abandoned = self._environment.step({DEFAULT_BEHAVIOR: action})[DEFAULT_BEHAVIOR]
            if abandoned is not None:
                raise GreenroomError("The game restarted in the middle of an episode. Call reset().")
            if endings is not None:
                rewards[endings.slots] = _sum_rewards(endings)
                terminated[endings.slots], truncated[endings.slots] = endings.terminal, ~endings.terminal
                final_observations = self._spaces.decode_observations(endings.observations)
                for slot, final_observation in zip(endings.slots, final_observations, strict=True):
                    infos = self._add_info(infos, {"final_obs": final_observation, "final_info": {}}, slot)
            if len(requests.slots):
                break
        observations, infos = self._convert_requests(requests, infos)
        is_ongoing = ~(terminated | truncated)[requests.slots]
        rewards[requests.slots[is_ongoing]] = _sum_rewards(requests)[is_ongoing]
        return observations, rewards, terminated, truncated, infos

    def close_extras(self, **_: object) -> None:
        self._factory.close()

    def _convert_requests(self, requests: Requests, infos: Infos) -> tuple[PyTree, Infos]:
        """Return the batched observations in slot order, and `infos` with the action masks."""
        self._request_slots, order = requests.slots, np.argsort(requests.slots)
        if not np.array_equal(requests.slots[order], np.arange(self.num_envs)):
            raise GreenroomError(
                f"{len(order)} of {self.num_envs} agents asked for a decision. A vector environment needs the same "
                "agents on every step; greenroom.Academy supports agents that join, leave or decide at different times."
            )
        if self._spaces.spec.branches:
            infos |= {MASK_KEY: requests.masks[order].astype(np.int8), f"_{MASK_KEY}": np.ones(self.num_envs, bool)}
        observations = self._spaces.decode_observations(tuple(values[order] for values in requests.observations))
        batch: PyTree = create_empty_array(self.single_observation_space, self.num_envs)
        return concatenate(self.single_observation_space, observations, batch), infos


def _sum_rewards(agents: Requests | Endings) -> np.ndarray:
    """Return each agent's individual reward plus its group's."""
    return agents.rewards if agents.group_rewards is None else np.add(agents.rewards, agents.group_rewards)
