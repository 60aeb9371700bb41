"""The contract check, and environments that use Gymnasium's API loosely."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from contract_helpers import (
    Walk,
    create_target,
    evaluate_random_brain,
    list_rewards,
    play_turns,
    replace_value,
    vectorize,
)
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers import TimeLimit
from helpers import list_checkpoints, parse_last_json, run_cli

import greenroom
from greenroom import GreenroomError


@pytest.mark.parametrize("valid_step_count", [0, 200])
@pytest.mark.parametrize(
    ("modify_result", "message"),
    [
        (replace_value(1, None), r"step\(\) returned None \(NoneType\) as the reward. Expected one number"),
        (replace_value(1, [1, 2]), r"returned \[1, 2\] \(list\) as the reward"),
        (replace_value(2, np.zeros(2, bool)), r"\(ndarray\) as terminated. Expected one bool"),
        (replace_value(3, "no"), r"'no' \(str\) as truncated"),
        (replace_value(4, None), r"None \(NoneType\) as info. Expected a dict"),
        (replace_value(4, {"is_success": [True, False]}), r'as info\["is_success"\]. Expected one bool'),
        (lambda result: result[:4], "returned 4 values. Expected 5 values"),
        (lambda result: sys.exit(0), r"step\(\) called sys.exit\(0\) at .*test_contract.py"),
    ],
)
def test_invalid_step_result_raises_in_the_check_or_later(modify_result, message, valid_step_count):
    with pytest.raises(GreenroomError, match=message):
        play_turns(lambda: Walk(modify_result, valid_step_count), step_count=valid_step_count and 210)


@pytest.mark.parametrize(
    ("create_env", "message"),
    [
        (lambda: TimeLimit(Walk(lambda result: result[:4]), 9), r"expected 5, got 4\). Expected \(observation"),
        (lambda: vectorize(lambda: Walk(replace_value(4, None))), r"None \(NoneType\) as info"),
        (lambda: vectorize(lambda: Walk(replace_value(4, None), 100)), "a dict as info"),
        (lambda: vectorize(lambda: Walk(replace_value(1, None), 100)), "returned None"),
    ],
)
def test_invalid_result_inside_a_wrapper_raises(create_env, message):
    with pytest.raises(GreenroomError, match=message):
        play_turns(create_env, 150)


def test_reset_without_seed_raises_in_inspect():
    class NoSeed(Walk):
        def reset(self):
            return super().reset()

    with pytest.raises(GreenroomError, match=r"signature reset\(self, \*, seed=None, options=None\)"):
        greenroom.inspect(NoSeed)


@pytest.mark.parametrize("wrap", [lambda create_env: create_env(), vectorize])
def test_success_array_of_one_element_is_read(wrap):
    modify_result = replace_value(4, {"is_success": np.array([True])})
    assert evaluate_random_brain(lambda: wrap(lambda: Walk(modify_result))).success_rate == 1


class Masked(Walk):
    """Allows one value of each branch, which depends on the step."""

    action_space = spaces.MultiDiscrete([3, 2])

    def action_masks(self):
        return [value == self.step_count % size for size in (3, 2) for value in range(size)]

    def compute_reward(self, action):
        return float(action.tolist() == [(self.step_count - 1) % size for size in (3, 2)])


@pytest.mark.parametrize(
    ("create_env", "has_final_mask"),
    [
        (lambda: TimeLimit(Masked(), 9), True),
        (lambda: vectorize(Masked), True),
        (lambda: vectorize(Masked, "Disabled"), True),
        (lambda: vectorize(Masked, "SameStep"), False),
        pytest.param(lambda: AsyncVectorEnv([Masked] * 2), True, marks=pytest.mark.long),
    ],
)
def test_action_masks_method_gives_request_and_final_masks(create_env, has_final_mask):
    turns = play_turns(create_env, 8)
    assert list_rewards([*turns[1:5], *turns[7:]]) == [[1, 1]] * 6
    assert turns[5].endings.masks.tolist() == [[False, False, has_final_mask, False, has_final_mask]] * 2


def test_vector_environment_that_truncates_observations_raises():
    class Fractional(Walk):
        observation_space = spaces.Box(0, 9, (1,), np.int64)

        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0] + 0.5, {}

    with pytest.raises(GreenroomError, match="casts to it"):
        create_target(lambda: vectorize(Fractional))


def test_environment_that_raises_for_an_illegal_action_accepts_a_heuristic():
    class Strict(Walk):
        def compute_reward(self, action):
            if action:
                raise ValueError("illegal action")
            return 1.0

    assert greenroom.evaluate(Strict, brain=lambda observation: 0, episodes=2).score == 5
    with pytest.raises(ValueError, match="illegal action"):
        greenroom.inspect(Strict)
    with pytest.raises(ValueError, match="illegal action"):
        greenroom.train(Strict, out="run")
    assert not Path("run/settings.yaml").exists()


def test_acrobot_prints_no_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        create_target("Acrobot-v1")
    assert not caught


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 1])
def test_exit_in_step_saves_and_reports_an_error(workers):
    Path("exiting.py").write_text(
        "import sys, gymnasium, itertools\n"
        "def create():\n"
        "    counter = itertools.count()\n"
        "    env = gymnasium.make('CartPole-v1')\n"
        "    return gymnasium.wrappers.TransformReward(env, lambda r: r if next(counter) < 300 else sys.exit(0))\n"
    )
    result = run_cli("train", "exiting.py:create", "--out", "run", "--json", "--set", f"workers={workers}")
    assert (result.exit_code, bool(list_checkpoints())) == (1, True)
    assert "sys.exit(0)" in parse_last_json(result.stdout)["error"]
