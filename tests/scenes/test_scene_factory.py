"""A scene's factory, and the `JaxEnvironment` that it creates."""

import numpy as np
import pytest

from greenroom.core.errors import GreenroomError
from greenroom.core.samplers import Sampler
from greenroom.core.spec import DEFAULT_BEHAVIOR, Action
from greenroom.environments.jax.batch import reset_finished_agents
from greenroom.scenes.cartpole import CartPole
from greenroom.scenes.factory import SceneFactory
from greenroom.scenes.gate import Gate

PUSH_RIGHT = Action(np.zeros((2, 0), np.float32), np.ones((2, 1), np.int32))


def test_time_limit_truncates_and_resets_only_finished_agents():
    environment, rng = SceneFactory("cartpole", CartPole, {}).create_jax_environment(), np.random.default_rng(0)
    inputs = environment.draw_reset_inputs({}, rng, (2,))._replace(parameters={"limit": np.array([1, 2], np.int32)})
    initial_state = environment.reset(inputs)
    result = environment.step(initial_state, PUSH_RIGHT, environment.draw_step_keys(rng, (2,)))
    assert (result.terminated.tolist(), result.is_done.tolist()) == ([False, False], [True, False])
    assert [column.tolist() for column in environment.get_episodes(result.state)] == [[1, 1], [1, 1], [1, 1]]
    state = reset_finished_agents(result, initial_state)
    assert state.length.tolist() == [0, 1]
    np.testing.assert_array_equal(state.state, [initial_state.state[0], result.state.state[1]])


def test_set_parameters_applies_from_next_episode():
    environment = SceneFactory("cartpole", CartPole, {"limit": 3}).create_environment(2)
    environment.reset(0)
    environment.set_parameters({"limit": Sampler(value=1)})
    turns = [environment.step({DEFAULT_BEHAVIOR: PUSH_RIGHT})[DEFAULT_BEHAVIOR] for _ in range(5)]
    assert [turn.endings is not None for turn in turns] == [False, False, True, True, True]


def test_arena_has_no_jax_environment_and_trains_whole_games():
    factory = SceneFactory("gate", Gate, {})
    assert factory.create_jax_environment() is None
    assert factory.create_training_environment(4).agent_count == 6
    assert factory.describe() == {"draws": True, "has_heuristic": True}


def test_non_default_game_timeout_is_rejected():
    factory = SceneFactory("cartpole", CartPole, {})
    factory.check_run_settings({"game_timeout": 120})
    with pytest.raises(GreenroomError, match="game_timeout is not supported"):
        factory.check_run_settings({"game_timeout": 5})
