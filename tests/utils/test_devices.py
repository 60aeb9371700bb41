"""The tests have no GPU, so a second CPU device substitutes for one."""

import json
import os
import subprocess
import sys

import pytest
from helpers import run_cli

from greenroom.core.spec import Bounds, Sensor, Spec
from greenroom.training.config import resolve_config

TRAIN_ON_FAKE_GPU = """
import json, os, jax, greenroom
from greenroom.algorithms.ppo import PPO
from greenroom.utils import devices

devices.list_gpus = lambda: jax.devices()[1:]
device_ids, preallocation_values = set(), set()

def record_devices(update):
    def update_and_record(self, state, *arguments):
        for weights in (state.policy.weights, state.critic.weights):
            if isinstance(weights, jax.Array):  # The initial weights are on the host.
                device_ids.add(weights.device.id)
        preallocation_values.add(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))
        return update(self, state, *arguments)
    return update_and_record

PPO.update, PPO.create_split_update = record_devices(PPO.update), record_devices(PPO.create_split_update)
results = {}
for device in ("auto", "cuda:0"):
    score = greenroom.train("cartpole", steps=4096, device=device, out=device[:4], no_media=True).score
    results[device] = [score, sorted(device_ids)]
    device_ids.clear()
print(json.dumps([results, list(preallocation_values), jax.numpy.zeros(1).device.id]))
"""


def test_both_networks_train_on_the_selected_device_and_the_default_is_restored():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    output = subprocess.check_output([sys.executable, "-c", TRAIN_ON_FAKE_GPU], env=environment)
    results, preallocation_values, final_device_id = json.loads(output)
    assert results["auto"][1] == [0] and results["cuda:0"][1] == [1]
    assert results["auto"][0] == pytest.approx(results["cuda:0"][0], rel=0.2)
    assert (preallocation_values, final_device_id) == (["false"], 0)


@pytest.mark.parametrize(("device", "message"), [("gpu:99", "is not available"), ("mps", "should be auto, cpu or gpu")])
def test_unusable_device_is_an_error(device, message, tmp_path):
    result = run_cli("train", "cartpole", "--device", device)
    assert result.exit_code == 1 and message in result.output
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("shape", "settings", "expected"),
    [((8,), {}, False), ((3, 84, 84), {}, True), ((8,), {"hidden": [256, 256], "minibatch": 2048}, True)],
)
def test_only_large_workloads_use_a_gpu_by_default(shape, settings, expected):
    spec = Spec((Sensor("observation", shape),), (Bounds(),), ())
    assert resolve_config({}, settings).benefits_from_gpu(spec) == expected
