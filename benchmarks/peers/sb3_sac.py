"""Time Stable-Baselines3's SAC on one workload, passed as JSON. Runs in the `sb3` peer environment."""

import json
import sys
import time

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

workload = json.loads(sys.argv[1])
if max(workload["hidden"]) < 256:
    torch.set_num_threads(1)  # One thread is faster for small networks.
sac = SAC(
    "MlpPolicy",
    make_vec_env(workload["environment"], workload["agents"], seed=0),
    train_freq=workload["rollout"],
    gradient_steps=-1,
    batch_size=workload["minibatch"],
    learning_starts=workload["learning_starts"] - 1,
    policy_kwargs={"net_arch": workload["hidden"]},
    seed=0,
    device="cpu",
)
start_time = time.perf_counter()
sac.learn(workload["steps"])
print(json.dumps({"steps_per_second": sac.num_timesteps / (time.perf_counter() - start_time)}))
