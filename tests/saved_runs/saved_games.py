"""The environments that the fixtures were trained on. A change to their spaces invalidates the fixtures."""

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces

EPISODE_LENGTH = 4


class MaskedHybridEnv(gymnasium.Env):
    """Has one continuous action and one discrete branch, of which a random choice is masked on each step."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Tuple([spaces.Box(-2, 2, (1,)), spaces.Discrete(3)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_observation()

    def step(self, action):
        continuous_action, discrete_action = action
        reward = float(discrete_action == 0) - abs(float(continuous_action[0] - self.observation[0]))
        self.step_count += 1
        observation, info = self._sample_observation()
        return observation, reward, bool(observation[1] > 0.7), self.step_count == EPISODE_LENGTH, info

    def _sample_observation(self):
        self.observation = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.observation, {"action_mask": np.arange(3) != self.np_random.integers(3)}


class TwoBehaviorEnv(pettingzoo.ParallelEnv):
    """`chooser` has a discrete action and `mover` a continuous one, so each is a behavior."""

    metadata = {}
    possible_agents = ["chooser", "mover"]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2) if agent == "chooser" else spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.step_count = list(self.possible_agents), 0
        return self._sample_observations(), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards = {
            "chooser": float(actions["chooser"] == (self.observations["chooser"][0] > 0)),
            "mover": -abs(float(actions["mover"][0] - self.observations["mover"][0])),
        }
        self.step_count += 1
        is_truncated = self.step_count == EPISODE_LENGTH
        self.agents = [] if is_truncated else self.agents
        terminations, truncations = dict.fromkeys(actions, False), dict.fromkeys(actions, is_truncated)
        return self._sample_observations(), rewards, terminations, truncations, {agent: {} for agent in actions}

    def _sample_observations(self):
        self.observations = {agent: self.rng.uniform(-1, 1, 2).astype(np.float32) for agent in self.possible_agents}
        return self.observations
