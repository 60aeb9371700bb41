"""Small Gymnasium environments, each of which exposes one kind of bug."""

import contextlib
import os
import time
from collections import OrderedDict

import gymnasium
import numpy as np
from gymnasium import spaces


def box(size, low=-np.inf, high=np.inf):
    return spaces.Box(low, high, (size,), np.float32)


class Counter(gymnasium.Env):
    """Observes (episode, step) through one reused buffer. After three steps, even episodes terminate, odd truncate."""

    observation_space, action_space = box(2), spaces.Discrete(3)

    def __init__(self, reuse=True):
        self.observation, self.reuses_buffer = np.array([-1, 0], np.float32), reuse

    def reset(self, *, seed=None, options=None):
        self.observation = self.observation if self.reuses_buffer else self.observation.copy()
        self.observation[:] = self.observation[0] + 1, 0
        return self.observation, self.get_info()

    def step(self, action):
        assert self.get_info()["action_mask"][action]
        self.observation[1] += 1
        is_done, is_even = bool(self.observation[1] == 3), bool(self.observation[0] % 2 == 0)
        info = self.get_info() | {"is_success": is_even}
        return self.observation, 1.0, is_done and is_even, is_done and not is_even, info

    def get_info(self):
        return {"action_mask": np.eye(4, 3, dtype=np.int8)[int(self.observation[1])]}


class Bandit(gymnasium.Env):
    """Each episode has one step. An action outside the action space is an error."""

    observation_space = box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_context()

    def sample_context(self):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = float(self.compute_reward(action))
        return self.sample_context()[0], reward, True, False, {}


class StartsAtTen(Bandit):
    action_space = spaces.Discrete(3, start=10)

    def compute_reward(self, action):
        return action == 12


class TwoToSeven(Bandit):
    action_space = box(2, 2, 7)

    def compute_reward(self, action):
        return action[0] - abs(action[1] - 3)


class Unsorted(Bandit):
    action_space = spaces.Dict(
        OrderedDict(
            zebra=spaces.Discrete(4),
            mango=spaces.Tuple([box(1, -4, 0), spaces.MultiBinary(2)]),
            apple=spaces.MultiDiscrete([3, 5], start=[0, -2]),
        )
    )

    def compute_reward(self, action):
        matches = [action["zebra"] == 3, *(action["apple"] == [1, -2]), *(action["mango"][1] == [1, 0])]
        return sum(map(int, matches)) - abs(action["mango"][0][0] + 1)


class Forbidden(Bandit):
    """The highest unmasked action is rewarded. The mask is not part of the observation."""

    action_space = spaces.Discrete(5)

    def sample_context(self):
        self.mask = (self.np_random.random(5) < 0.5).astype(np.int8)
        self.mask[self.np_random.integers(5)] = 1
        return np.zeros(1, np.float32), {"action_mask": self.mask}

    def compute_reward(self, action):
        if not self.mask[action]:
            raise ValueError("illegal move")
        return action == np.flatnonzero(self.mask)[-1]


class NearAThousand(Bandit):
    """The observation is 1000 or 1000.1, which a policy can distinguish only after normalization."""

    action_space = spaces.Discrete(2)

    def sample_context(self):
        self.correct_action = self.np_random.integers(2)
        return np.array([1000 + 0.1 * self.correct_action], np.float32), {}

    def compute_reward(self, action):
        return action == self.correct_action


class EverySense(Bandit):
    """Has four types of sensor. The correct action is the index of the one that is active."""

    observation_space = spaces.Dict(
        OrderedDict(
            view=spaces.Box(0, 255, (6, 8, 3), np.uint8),
            cell=spaces.Discrete(2, start=5),
            extra=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
        )
    )
    action_space = spaces.Discrete(4)

    def sample_context(self):
        self.correct_action = self.np_random.integers(4)
        view = np.zeros((6, 8, 3), np.uint8)
        view[..., 2] = 255 * (self.correct_action == 0)
        extra = np.array([0, 2 * (self.correct_action == 2)]), np.array([self.correct_action == 3, 0], np.int8)
        return {"extra": extra, "cell": 5 + int(self.correct_action == 1), "view": view}, {}

    def compute_reward(self, action):
        return action == self.correct_action


class Faulty(gymnasium.Env):
    """Works for `after` steps and then injects `fault`. Each step sleeps for `step_seconds`."""

    observation_space, action_space = spaces.Dict(fine=box(1), speed=box(2)), box(1, -1, 1)

    def __init__(self, fault="none", after=0, step_seconds=0.0):
        self.fault, self.steps_until_fault, self.step_seconds = fault, after, step_seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_length = 0
        return {"fine": np.zeros(1), "speed": self.np_random.random(2)}, {}

    def step(self, action):
        assert np.isfinite(action).all()
        time.sleep(self.step_seconds)
        self.steps_until_fault -= 1
        self.episode_length += 1
        fault = self.fault if self.steps_until_fault < 0 else "none"
        if fault == "exit":
            os._exit(3)
        while fault == "hang":
            with contextlib.suppress(Exception):  # Like an environment that retries a socket.
                time.sleep(60)
        if fault == "print":
            print("output from the environment")
        speed = {"nan": [0, np.nan], "shape": [0, 0, 0]}.get(fault, self.np_random.random(2))
        reward = {"reward": np.nan, "huge": 3e38}.get(fault, action[0]) * (1 // (fault != "crash"))
        return {"fine": np.zeros(1), "speed": np.array(speed)}, reward, False, self.episode_length == 5, {}


class Endless(gymnasium.Env):
    observation_space, action_space = box(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), 1, False, False, {}


class Wordy(Endless):
    observation_space = spaces.Text(5)


class OldGym(Endless):
    def reset(self, *, seed=None, options=None):
        return np.zeros(1)


def four_cartpoles(mode="NextStep"):
    return gymnasium.make_vec("CartPole-v1", 4, "sync", vector_kwargs={"autoreset_mode": mode})
