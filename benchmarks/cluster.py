"""Measure the round-trip cost to an environment worker, through a pipe and through Ray. Linux only.

python benchmarks/cluster.py    re-executes itself in a network namespace that has only loopback
"""

import os
import sys
import tempfile

from common import UNSHARE_NETWORK_COMMAND

if sys.argv[1:] != ["isolated"]:
    os.execvp(UNSHARE_NETWORK_COMMAND[0], [*UNSHARE_NETWORK_COMMAND, sys.executable, __file__, "isolated"])
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray
from ray.cluster_utils import Cluster

import greenroom

AGENT_COUNT = 16
SETTINGS = {"steps": 50_000, "evaluations": 1, "final_episodes": 2}
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
cluster.add_node(num_cpus=1)
ray.init(cluster.address, log_to_driver=False)
print("| CartPole-v1's 16 environments | Steps per second | Milliseconds per batch step |\n|---|---|---|")
try:
    for name, options in {
        "All in the learner's process": {"workers": 0},
        "Half in a local worker": {"workers": 1},
        "Half in a worker on Ray": {"workers": 1, "ray": cluster.address},
    }.items():
        with tempfile.TemporaryDirectory() as run_directory:
            result = greenroom.train("CartPole-v1", out=run_directory, no_media=True, **SETTINGS, **options)
        throughput = result.steps_per_second
        print(f"| {name} | {throughput:,.0f} | {1000 * AGENT_COUNT / throughput:.2f} |", flush=True)
finally:
    ray.shutdown()
    cluster.shutdown()
