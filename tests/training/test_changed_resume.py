"""Resuming after the environment or the reward signals have changed."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml
from helpers import NOT_ON_WINDOWS, create_learner, list_checkpoints, train_small_run
from unity_helpers import FAKE_PLAYER, create_build, find_free_port

import greenroom
from greenroom import Bounds, Sensor, Spec
from greenroom.training import serialization
from greenroom.training.checkpoint import read_checkpoint, save_checkpoint
from greenroom.training.run_directory import RunDirectory


class SignEnvironment(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2)
    is_reversed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._sign = self.np_random.choice([-1, 1])
        return np.array([self._sign], np.float32), {}

    def step(self, action):
        is_correct = (action == (self._sign > 0)) != self.is_reversed
        return self.reset()[0], is_correct * (0.5 if self.is_reversed else 1.0), True, False, {}


def test_resume_measures_the_best_policy_again(monkeypatch, caplog):
    options = {"hidden": [8], "rollout": 8, "learning_rate": 0.02, "entropy": 0.3, "schedule": "constant"}
    first = train_small_run(
        SignEnvironment, steps=2000, until=0.9, evaluation_episodes=16, final_episodes=16, **options
    )
    assert (first.score, first.ended) == (1, "until")
    assert greenroom.train(SignEnvironment, out="run", resume=True, no_media=True).steps == first.steps
    assert "as it is now" not in caplog.text

    monkeypatch.setattr(SignEnvironment, "is_reversed", True)
    finished = greenroom.train(SignEnvironment, out="run", resume=True, no_media=True, steps=first.steps)
    assert (finished.score, finished.ended) == (0, "budget")
    assert "scored 1, and scores 0 on the environment as it is now" in caplog.text
    result = greenroom.train(SignEnvironment, out="run", resume=True, no_media=True, steps=2000)
    assert (result.score, result.ended) == (0.5, "budget")
    assert greenroom.load("run/policy.onnx").act(np.ones(1, np.float32)) == 0


def learn_sign_game(player, *flags, max_steps, learning_rate=3e-3):
    hyperparameters = {"batch_size": 64, "buffer_size": 256, "learning_rate": learning_rate}
    hyperparameters |= {"learning_rate_schedule": "constant", "beta": 0.2, "beta_schedule": "constant"}
    behavior = {"hyperparameters": hyperparameters, "network_settings": {"hidden_units": 16}, "max_steps": max_steps}
    Path("c.yaml").write_text(yaml.safe_dump({"behaviors": {"Pick": {"trainer_type": "ppo"} | behavior}}))
    build_flags = "--env", create_build(program=f'"{player}"'), "--base-port", find_free_port(), "--seed", 0
    return greenroom.learn("c.yaml", *build_flags, "--no-media", *flags).behaviors["Pick"]


@pytest.mark.long
@NOT_ON_WINDOWS
def test_learn_scores_a_changed_game_and_detects_chance():
    first = learn_sign_game(FAKE_PLAYER, "--until", 1.2, max_steps=4000)
    assert (first.ended, first.findings) == ("until", {})
    Path("changed.py").write_text(
        FAKE_PLAYER.read_text().replace("(choice == (sign > 0))", "(choice == (sign > 0)) - 5")
    )
    second = learn_sign_game(Path("changed.py").absolute(), "--until", 1.2, "--resume", max_steps=4000)
    assert (second.ended, second.findings) == ("budget", {})
    assert second.best_step > first.best_step
    assert second.score == pytest.approx(first.score - 15, abs=1.5)
    findings = learn_sign_game(FAKE_PLAYER, "--force", max_steps=3000, learning_rate=0).findings
    assert "raise max_steps, or lower hyperparameters.learning_rate" in findings["no_better_than_random"]


@pytest.mark.long
@NOT_ON_WINDOWS
def test_learn_keeps_a_copy_of_a_best_model_that_it_cannot_measure_again():
    first = learn_sign_game(FAKE_PLAYER, max_steps=1500)
    best_content = (first.out / "best.onnx").read_bytes()
    path = list_checkpoints(first.out)[-1]
    checkpoint = read_checkpoint(path)
    evaluation = checkpoint.metadata["evaluation"]
    evaluation |= {"best_score": 50, "best_returns": [50] * 100, "recent_returns": [-50] * 100}
    save_checkpoint(RunDirectory(first.out, is_learn_behavior=True), first.steps, checkpoint)
    second = learn_sign_game(FAKE_PLAYER, "--resume", max_steps=3000)
    assert (first.out / f"before-resume-{first.best_step}.onnx").read_bytes() == best_content
    assert second.best_step > first.best_step and second.score < 10


@pytest.mark.parametrize("algo", ["ppo", "poca", "actor-critic", "sac"])
def test_replacing_curiosity_with_rnd_reinitializes_the_critic(algo):
    spec, settings = Spec((Sensor("x", 1),), (Bounds(),)), [{"curiosity": {"hidden": [4]}}, {"rnd": {"hidden": [4]}}]
    saved, fresh = (create_learner(spec, algo, hidden=[4], **values).state for values in settings)
    tensors = serialization.flatten_tree({"train_state": saved})
    tensors = {name: np.full_like(array, 7) for name, array in tensors.items() if "/replay/" not in name}
    parts = serialization.find_reinitialized_parts(settings[0] | {"save_replay": False}, settings[1])
    restored = serialization.flatten_tree(serialization.restore_train_state(fresh, tensors, parts))
    critic_arrays = {name: array for name, array in serialization.flatten_tree(fresh).items() if "critic" in name}
    assert critic_arrays
    assert (restored["policy/weights"] == 7).all()
    for name, expected in critic_arrays.items():
        np.testing.assert_array_equal(restored[name], expected, err_msg=name)
