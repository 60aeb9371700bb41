"""A small PettingZoo environment."""

import numpy as np
import pettingzoo
from gymnasium import spaces


class Signals(pettingzoo.ParallelEnv):
    """Each agent is rewarded for matching the sign that it observes.

    The scout has a different action space, and terminates after one step.
    """

    metadata = {}

    def __init__(self, with_scout=False):
        self.possible_agents = ["player_0", "player_1", *["scout"] * with_scout]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Box(-2, 2, (1,)) if agent == "scout" else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed) if seed is not None else self.rng
        self.agents, self.episode_length = list(self.possible_agents), 0
        return self._sample_observations()

    def _sample_observations(self):
        self.signs = {agent: self.rng.choice([-1.0, 1.0], 1) for agent in self.agents}
        infos = {agent: {"action_mask": np.array([1, 1, 0])} if agent != "scout" else {} for agent in self.agents}
        return self.signs, infos

    def _compute_reward(self, agent, action):
        sign = self.signs[agent]
        return float(-abs(action - sign)[0] if agent == "scout" else action == (sign[0] > 0))

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(action != 2 for agent, action in actions.items() if agent != "scout")
        rewards = {agent: self._compute_reward(agent, action) for agent, action in actions.items()}
        observations, infos = self._sample_observations()
        self.episode_length += 1
        terminated = {agent: agent == "scout" for agent in actions}
        truncated = dict.fromkeys(actions, self.episode_length == 3)
        self.agents = [agent for agent in actions if not (terminated[agent] or truncated[agent])]
        return observations, rewards, terminated, truncated, infos
