import json
import struct
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event
from typer.testing import CliRunner

import greenroom
from greenroom.algorithms.registry import get_algorithm_class
from greenroom.cli.commands import app
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.rollout.base import Learner
from greenroom.rollout.scan_collector import CompiledRollout, ScanCollector
from greenroom.rollout.step_collector import StepCollector
from greenroom.scenes.environment import SceneEnvironment
from greenroom.scenes.stepper import Stepper
from greenroom.training.update_executor import create_update_executor

TOY_ENVIRONMENTS_FILE = Path(__file__).with_name("toy_games.py")
NOT_ON_WINDOWS = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals or scripts")
SMALL_RUN_OPTIONS = {"no_media": True, "evaluation_episodes": 4, "final_episodes": 4, "evaluations": 4}


def train_small_run(target, out="run", **options):
    return greenroom.train(target, out=out, **SMALL_RUN_OPTIONS | options)


def run_cli(*argv):
    return CliRunner().invoke(app, [str(argument) for argument in argv])


def parse_last_json(text):
    return json.loads(text.splitlines()[-1])


def read_metric_rows(run="run"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def read_events(run="run"):
    data = max(Path(run).glob("events.out.tfevents.*")).read_bytes()
    while data:
        (size,) = struct.unpack("Q", data[:8])
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


def list_checkpoints(run="run"):
    return sorted(Path(run).glob("checkpoints/step-*"))


def read_latest_arrays(run="run"):
    return load_file(list_checkpoints(run)[-1])


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def create_learner(spec, algo="ppo", agents=16, steps=10**6, **settings):
    algorithm_class = get_algorithm_class(algo)
    algorithm = algorithm_class(spec, algorithm_class.settings_class(**settings), agents)
    return Learner(algorithm, algorithm.init_state(np.random.default_rng(0)), 0, steps)


def create_collector(scene, learner, agents, live):
    if live:
        return StepCollector(SceneEnvironment(scene, agents), 0)
    return ScanCollector(CompiledRollout(Stepper(scene), learner.algorithm, learner.reward_shaping), {}, 0)


def collect_rollout(collector, learner):
    return collector.collect_rollouts({DEFAULT_BEHAVIOR: learner}, lambda: False)[DEFAULT_BEHAVIOR]


def update_learner(learner, rollout):
    """Returns None until an online algorithm has a result to report."""
    if "executor" not in vars(learner):
        learner.executor = create_update_executor(learner)
    return learner.executor.run_update(rollout)


def train_in_memory(scene, algo, steps, live=False, agents=16, **settings):
    learner = create_learner(scene.spec, algo, agents, steps, **settings)
    collector = create_collector(scene, learner, agents, live)
    while learner.progress < 1:
        update_learner(learner, collect_rollout(collector, learner))
    return learner
