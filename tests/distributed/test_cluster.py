"""A real two-node Ray cluster. Ray probes external addresses at startup, so it runs with only a loopback device."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import parse_last_json

# A PID namespace too, so that no Ray process outlives the test.
UNSHARE_COMMAND = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--kill-child",
    "--mount-proc",
    "sh",
    "-c",
    'ip link set lo up && "$@"',
    "sh",
]


@pytest.fixture
def run_isolated():
    has_tools = importlib.util.find_spec("ray") and shutil.which("unshare")
    if not has_tools or subprocess.run([*UNSHARE_COMMAND, "true"], capture_output=True).returncode:
        pytest.skip("it needs Ray, and a network namespace")
    return lambda *argv: subprocess.run(
        [*UNSHARE_COMMAND, sys.executable, *argv], capture_output=True, text=True, timeout=400
    )


@pytest.mark.long
@pytest.mark.parametrize("job", ["search", "gymnasium", "unity", "seeds"])
def test_job_survives_node_loss(run_isolated, job):
    process = run_isolated(Path(__file__).parent.with_name("cluster_trial.py"), job)
    assert process.returncode == 0, process.stderr
    outcome = parse_last_json(process.stdout)[job]
    assert outcome["result"] is True
    assert job == "seeds" or any("was lost" in message for message in outcome["log_messages"])


def test_unreachable_cluster_address_fails_immediately(run_isolated):
    process = run_isolated("-m", "greenroom", "auto", "cartpole", "--ray", "127.0.0.1:6399")
    assert (process.returncode, "There is no Ray cluster at 127.0.0.1:6399" in process.stderr) == (1, True)
