"""Time Gymnasium's environments with no trainer: stepped sequentially, with actions sampled in advance."""

import json
import sys
import time

import gymnasium

workload = json.loads(sys.argv[1])
environments = [gymnasium.make(workload["environment"]) for _ in range(workload["agents"])]
actions = [environments[0].action_space.sample() for _ in range(workload["steps"])]
for seed, environment in enumerate(environments):
    environment.reset(seed=seed)
start_time = time.perf_counter()
for step, action in enumerate(actions):
    environment = environments[step % len(environments)]
    if any(environment.step(action)[2:4]):
        environment.reset()
print(json.dumps({"steps_per_second": len(actions) / (time.perf_counter() - start_time)}))
