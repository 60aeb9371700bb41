"""Time rejax's PPO on one workload, passed as JSON. Runs in the `rejax` peer environment."""

import json
import sys
import time

import jax
from rejax import PPO

workload = json.loads(sys.argv[1])
ppo = PPO.create(
    env=workload["environment"],
    agent_kwargs={"activation": workload["activation"], "hidden_layer_sizes": workload["hidden"]},
    num_envs=workload["agents"],
    num_steps=workload["rollout"],
    num_minibatches=workload["agents"] * workload["rollout"] // workload["minibatch"],
    num_epochs=workload["epochs"],
    total_timesteps=workload["steps"],
    eval_freq=workload["steps"],
    skip_initial_evaluation=True,
    normalize_observations=True,
).replace(eval_callback=lambda *_: ())

keys = jax.random.split(jax.random.PRNGKey(0), workload["seeds"])
train, key = (jax.vmap(ppo.train), keys) if len(keys) > 1 else (ppo.train, keys[0])
train = jax.jit(train).lower(key).compile()
start_time = time.perf_counter()
jax.block_until_ready(train(key))
print(json.dumps({"steps_per_second": len(keys) * workload["steps"] / (time.perf_counter() - start_time)}))
