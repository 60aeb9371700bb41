"""Train Stable-Baselines3 on CartPole-v1 with RL Zoo's settings until it scores 475, and print the evaluation time."""

import io
import json
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


class StopWhenSolvedCallback(BaseCallback):
    evaluation_seconds = 0

    def _on_step(self):
        if self.num_timesteps % 2048:
            return True
        start_time = time.perf_counter()
        mean_return, _ = evaluate_policy(self.model, make_vec_env("CartPole-v1", 16, seed=10**6), 16)
        self.evaluation_seconds += time.perf_counter() - start_time
        return mean_return < 475


seed, callback = json.loads(sys.argv[1])["seed"], StopWhenSolvedCallback()
torch.set_num_threads(1)
ppo = PPO(
    "MlpPolicy",
    make_vec_env("CartPole-v1", 8, seed=seed),
    n_steps=32,
    batch_size=256,
    gae_lambda=0.8,
    gamma=0.98,
    n_epochs=20,
    learning_rate=lambda progress_remaining: 1e-3 * progress_remaining,
    clip_range=lambda progress_remaining: 0.2 * progress_remaining,
    seed=seed,
    device="cpu",
)
ppo.learn(100_000, callback).policy.save(io.BytesIO())
print(json.dumps({"evaluation_seconds": callback.evaluation_seconds, "steps": ppo.num_timesteps}))
