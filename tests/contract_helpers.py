"""Small environments and helpers for the tests of the contract check."""

import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import greenroom
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.environments.gymnasium.check import check_environment
from greenroom.environments.gymnasium.spaces import convert_gymnasium_spaces
from greenroom.environments.registry import find_target


class Walk(gymnasium.Env):
    """Has five steps. After `valid_step_count` steps in all, `modify_result` is applied to the result of `step`."""

    observation_space, action_space = spaces.Box(-100, 100, (1,)), spaces.Discrete(3)

    def __init__(self, modify_result=None, valid_step_count=0, sleep_seconds=0.0):
        self.modify_result, self.valid_step_count, self.sleep_seconds = modify_result, valid_step_count, sleep_seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        time.sleep(self.sleep_seconds)
        self.step_count += 1
        self.valid_step_count -= 1
        result = np.float32([self.step_count]), self.compute_reward(action), False, self.step_count == 5, {}
        return self.modify_result(result) if self.modify_result and self.valid_step_count < 0 else result

    def compute_reward(self, action):
        return 1.0


def replace_value(index, value):
    return lambda result: (*result[:index], value, *result[index + 1 :])


def create_target(source):
    return find_target(source).create_target({})


def run_check(create_env):
    env = create_env()
    env_spaces = convert_gymnasium_spaces(env.observation_space, env.action_space)
    return check_environment("test", env, lambda is_rendered: create_env(), env_spaces)


def iterate_turns(target, environment, seed):
    brain = greenroom.RandomBrain().attach(target.spaces)
    turn = environment.reset(seed)[DEFAULT_BEHAVIOR]
    while True:
        yield turn
        turn = environment.step({DEFAULT_BEHAVIOR: brain.decide(turn.requests)})[DEFAULT_BEHAVIOR]


def play_turns(source, step_count, seed=0, agent_count=2, worker_count=0):
    target = create_target(source)
    with target.create_environment(agent_count, worker_count) as environment:
        turns = iterate_turns(target, environment, seed)
        return [next(turns) for _ in range(step_count + 1)]


def list_rewards(turns):
    return [turn.requests.rewards.tolist() for turn in turns]


def evaluate_random_brain(source, episodes=4, seed=0):
    with greenroom.Academy(source, seed=seed) as academy:
        return academy.evaluate(greenroom.RandomBrain(), episodes)


def vectorize(create_env, mode="NextStep"):
    return SyncVectorEnv([create_env] * 2, autoreset_mode=mode)


MODULE_GENERATOR = np.random.default_rng(3)


class ModuleRandom(Walk):
    def compute_reward(self, action):
        return MODULE_GENERATOR.random()


class OwnRandom(Walk):
    def __init__(self):
        super().__init__()
        self.parts = {"generator": random.Random(3)}

    def compute_reward(self, action):
        return self.parts["generator"].random()


class GlobalRandom(Walk):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset()

    def compute_reward(self, action):
        return random.random() + np.random.rand()


class SpaceRandom(Walk):
    def compute_reward(self, action):
        return float(self.observation_space.sample()[0])
