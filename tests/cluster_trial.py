"""Run by test_cluster.py, inside a network namespace: two Ray nodes, of which one is killed during each job."""

import json
import logging
import os
import sys
import threading
from pathlib import Path

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import psutil
import ray
from ray.cluster_utils import Cluster
from unity_helpers import create_build

import greenroom

# By default a dead node is detected only after 30 seconds.
FAST_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}
cluster = Cluster(
    initialize_head=True,
    head_node_args={
        "_system_config": FAST_HEALTH_CHECKS,
        "num_cpus": 1,
        "include_dashboard": False,
        "object_store_memory": 2**27,
    },
)
ray.init(cluster.address, log_to_driver=False)
log_messages, results = [], {}
handler = logging.Handler()
handler.emit = lambda record: log_messages.append(record.getMessage())
logging.getLogger("greenroom").addHandler(handler)
SMALL_RUN_OPTIONS = {"no_media": True, "hidden": [4], "ray": cluster.address}


def add_killable_node():
    """Add a node, and return an idempotent function that kills it and its workers."""
    nodes = [cluster.add_node(num_cpus=1, object_store_memory=2**27)]

    def kill_node(*_):
        for node in nodes:
            for child in psutil.Process(node.all_processes["raylet"][0].process.pid).children():
                child.kill()
            cluster.remove_node(node, allow_graceful=False)
        nodes.clear()

    return kill_node


def run_gymnasium_job():
    kill_node = add_killable_node()
    result = greenroom.train(
        "CartPole-v1",
        out="gym",
        steps=8192,
        agents=32,
        workers=2,
        evaluations=1,
        final_episodes=2,
        on_progress=lambda progress: progress.steps and kill_node(),
        **SMALL_RUN_OPTIONS,
    )
    return result.steps == 8192


def run_unity_job():
    Path("c.yaml").write_text(
        "default_settings: {trainer_type: ppo, max_steps: 3000, summary_freq: 500, hyperparameters: "
        "{buffer_size: 512, batch_size: 256}}"
    )
    flags = ["--env", create_build(), "--num-envs", 2, "--ray", cluster.address, "--no-media"]
    return greenroom.learn("c.yaml", *flags, on_summary=add_killable_node()).behaviors["Pick"].steps >= 3000


def run_search_job():
    kill_node, target = add_killable_node(), f"{Path(__file__).with_name('probes.py')}:TwoOrFive"
    result = greenroom.auto(
        target,
        goal=4.9,
        budget="10m",
        out="auto",
        steps=4096,
        on_news=lambda line: log_messages.append(line) or kill_node(),
        **SMALL_RUN_OPTIONS,
    )
    return result.reached and len(result.repeats) >= 4


def run_seeds_job():
    threading.Timer(3, add_killable_node()).start()
    result = greenroom.train("cartpole", out="seeds", seeds=2, steps=4096, **SMALL_RUN_OPTIONS)
    greenroom.train("cartpole", out="alone", seed=1, steps=4096, **SMALL_RUN_OPTIONS | {"ray": None})
    return (
        len(result.seeds) == 2
        and Path("alone/policy.onnx").read_bytes() == Path("seeds/seed-1/policy.onnx").read_bytes()
    )


JOBS = {"gymnasium": run_gymnasium_job, "unity": run_unity_job, "search": run_search_job, "seeds": run_seeds_job}
try:
    for job in sys.argv[1:]:
        log_messages.clear()
        results[job] = {"result": JOBS[job](), "log_messages": list(log_messages)}
finally:
    ray.shutdown()
    cluster.shutdown()
print(json.dumps(results))
