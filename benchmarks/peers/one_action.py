"""Time greedy inference on one CartPole observation: Greenroom's if the JSON key `run` is set, otherwise SB3's."""

import functools
import json
import sys
import timeit

import numpy as np

CALL_COUNT = 5000

if run_directory := json.loads(sys.argv[1]).get("run"):
    import greenroom

    compute_action = greenroom.load(run_directory).act
else:
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    compute_action = functools.partial(PPO("MlpPolicy", "CartPole-v1", device="cpu").predict, deterministic=True)
observation = np.array([0.01, 0.2, -0.03, 0.1], np.float32)
compute_action(observation)
seconds = timeit.timeit(lambda: compute_action(observation), number=CALL_COUNT)
print(json.dumps({"microseconds": 1e6 * seconds / CALL_COUNT}))
