"""Time Stable-Baselines3's PPO on one workload, passed as JSON. Runs in the `sb3` peer environment."""

import json
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

workload = json.loads(sys.argv[1])
torch.set_num_threads(1)  # One thread is faster for networks this small.
ppo = PPO(
    "MlpPolicy",
    VecNormalize(make_vec_env(workload["environment"], workload["agents"], seed=0)),
    n_steps=workload["rollout"],
    batch_size=workload["minibatch"],
    n_epochs=workload["epochs"],
    policy_kwargs={
        "net_arch": workload["hidden"],
        "activation_fn": {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}[workload["activation"]],
    },
    seed=0,
    device="cpu",
)
ppo.learn(1)
start_time = time.perf_counter()
ppo.learn(workload["steps"])
print(json.dumps({"steps_per_second": ppo.num_timesteps / (time.perf_counter() - start_time)}))
