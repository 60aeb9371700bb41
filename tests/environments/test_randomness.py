"""The seeding of an environment's random generators."""

import pickle
import random

import gymnasium
import numpy as np
import pytest
from contract_helpers import (
    GlobalRandom,
    ModuleRandom,
    OwnRandom,
    SpaceRandom,
    Walk,
    create_target,
    evaluate_random_brain,
    iterate_turns,
    list_rewards,
    play_turns,
)
from gymnasium.vector import AsyncVectorEnv

import greenroom
from greenroom.environments import probe
from greenroom.rollout.episode_runner import EpisodeRunner


@pytest.mark.parametrize("create_env", [GlobalRandom, ModuleRandom, OwnRandom, SpaceRandom])
def test_every_generator_follows_the_seed_and_ignores_evaluation(create_env):
    expected_rewards = list_rewards(play_turns(create_env, 8))
    assert expected_rewards[1][0] != expected_rewards[1][1]
    assert list_rewards(play_turns(create_env, 1, seed=9))[1] != expected_rewards[1]
    target = create_target(create_env)
    with target.create_environment(2) as training, target.create_environment(1) as evaluation:
        turns, rewards = iterate_turns(target, training, 0), []
        for _ in expected_rewards:
            rewards += list_rewards([next(turns)])
            EpisodeRunner(greenroom.RandomBrain().attach(target.spaces), evaluation, 1, 77, 9).run()
    assert rewards == expected_rewards


@pytest.mark.long
def test_generators_in_an_async_vector_environment_follow_the_seed():
    def create_env():
        return AsyncVectorEnv([OwnRandom] * 2)

    first, second, third = (list_rewards(play_turns(create_env, 1, seed))[1] for seed in (10, 20, 10))
    assert first == third
    assert len({*first, *second}) == 4


def test_global_generators_are_restored_for_the_caller():
    states = pickle.dumps((random.getstate(), np.random.get_state()))
    evaluate_random_brain(GlobalRandom)
    assert pickle.dumps((random.getstate(), np.random.get_state())) == states


class GaussianRandom(Walk):
    """Both generators cache a second normal sample."""

    def compute_reward(self, action):
        return random.gauss() + np.random.randn()


@pytest.mark.parametrize("create_env", [GlobalRandom, GaussianRandom, ModuleRandom])
def test_shared_generators_do_not_depend_on_the_batch(create_env):
    batches = [list_rewards(play_turns(create_env, 8, agent_count=count)) for count in (1, 3)]
    assert [rewards[0] for rewards in batches[0]] == [rewards[0] for rewards in batches[1]]


@pytest.mark.parametrize("wrap", [lambda pool: pool, gymnasium.vector.VectorWrapper])
def test_envpool_follows_the_seed(wrap):
    envpool = pytest.importorskip("envpool")
    target = create_target(lambda: wrap(envpool.make_gymnasium("CartPole-v1", num_envs=2, seed=5)))
    with target.create_environment(2) as environment:
        first, second, third = (next(iterate_turns(target, environment, seed)) for seed in (10, 20, 10))
    assert first.requests.observations[0].tolist() == third.requests.observations[0].tolist()
    assert first.requests.observations[0].tolist() != second.requests.observations[0].tolist()


@pytest.mark.parametrize("module", [random, np.random])
def test_rewards_do_not_depend_on_the_time_budget_of_the_check(monkeypatch, module):
    class LateRandom(Walk):
        def compute_reward(self, action):
            return module.random() if self.step_count == 3 else 0.0

    rewards = []
    for seconds in (60, 0):
        monkeypatch.setattr(probe, "PLAY_SECONDS", seconds)
        rewards.append(list_rewards(play_turns(LateRandom, 10)))
    assert rewards[0] == rewards[1]


def test_constant_seed_in_reset_gives_its_own_sequence():
    class FixedLevel(Walk):
        def reset(self, *, seed=None, options=None):
            random.seed(7)
            np.random.seed(7)
            return super().reset(seed=seed)

        def compute_reward(self, action):
            return random.random() + np.random.rand()

    env = FixedLevel()
    env.reset()
    assert evaluate_random_brain(FixedLevel).score == pytest.approx(sum(env.step(0)[1] for _ in range(5)))


def test_np_random_that_every_reset_replaces_follows_the_seed():
    class Reseeding(Walk):
        def reset(self, *, seed=None, options=None):
            self.np_random, _ = gymnasium.utils.seeding.np_random(seed)
            return super().reset()

        def compute_reward(self, action):
            return self.np_random.random()

    assert list_rewards(play_turns(Reseeding, 8)) == list_rewards(play_turns(Reseeding, 8))


def test_evaluation_does_not_reuse_the_levels_that_init_draws_for_training():
    levels = []

    def create_env():
        levels.append(random.random())
        return Walk()

    target = create_target(create_env)
    levels.clear()
    with target.create_training_environment(2), target.create_evaluation_environment(2):
        assert len(set(levels)) == 4
