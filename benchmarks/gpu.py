"""Check that every algorithm and sensor kind trains on an NVIDIA GPU, and compare its throughput with the CPU's.

python benchmarks/gpu.py [check] [speed] [--only SUBSTRING ...] [--rejax-python EXECUTABLE]

`check` runs its cases in parallel. Training compares every exported model with its policy and fails if they differ,
so a case that passes has also passed the export check. `speed` runs one process at a time and needs an idle machine.
Both print Markdown tables. The exit status is 1 if a case failed. Linux only.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

GREENROOM_COMMAND = [sys.executable, "-m", "greenroom"]
REJAX_SCRIPT = Path(__file__).absolute().parent / "peers" / "rejax_ppo.py"
REJAX_ENVIRONMENTS = {"cartpole": "CartPole-v1", "pendulum": "Pendulum-v1"}
RECORDING_NAME = "recording.demo"

CHECK_DEFAULTS = {"steps": 20_480, "evaluations": 4, "evaluation_episodes": 4, "final_episodes": 16}
SAC_SETTINGS = {"algo": "sac", "steps": 4096, "update_every": 4}
# Case name: (target, settings).
TRAIN_CASES = {
    "ppo, image": ("beacon", {}),
    "ppo, image, resnet": ("beacon", {"image_encoder": "resnet", "steps": 4096}),
    "sac, image": ("beacon", SAC_SETTINGS),
    "ppo, entity set": ("berries", {}),
    "ppo, memory": ("signpost", {}),
    "sac, memory": ("signpost", SAC_SETTINGS),
    "poca": ("gate", {"algo": "poca", "steps": 8192}),
    "self-play": ("rally", {"agents": 64}),
    "curiosity": ("maze", {}),
    "rnd": ("maze", {"curiosity": None, "rnd": True}),
    "gail": ("car", {"gail.recording": RECORDING_NAME}),
    "clone": ("car", {"algo": "clone", "recording": RECORDING_NAME}),
    "ppo, vector, discrete": ("cartpole", {"steps": 40_960}),
    "ppo, vector, continuous": ("pendulum", {"hidden": [256, 256], "activation": "relu", "steps": 61_440}),
    "ppo, 4 seeds": ("cartpole", {"seeds": 4, "steps": 4096}),
    "sac, vector": ("pendulum", SAC_SETTINGS | {"steps": 12_288}),
    "actor-critic": ("cartpole", {"algo": "actor-critic", "steps": 2048}),
    "Gymnasium, ppo": ("CartPole-v1", {"steps": 8192, "workers": 0}),
    "Gymnasium, goal": ("Pendulum-v1", {"steps": 8192, "workers": 0, "read_as.observation": "goal"}),
}
LEARN_CASES = {"learn, image": "beacon", "learn, vector": "car"}


def create_ppo_settings(agents, rollout, minibatch, epochs, hidden=(64, 64), seeds=1):
    batch_shape = {"agents": agents, "rollout": rollout, "minibatch": minibatch, "epochs": epochs}
    return batch_shape | {"hidden": hidden, "activation": "tanh", "seeds": seeds}


IMAGE_SETTINGS = {"game": {"pixels": 84}, "image_encoder": "nature_cnn", "shared_critic": True}
# Case name: (target, settings, updates for rejax or None if it is not compared).
SPEED_CASES = {
    "16 agents": ("cartpole", create_ppo_settings(16, 128, 256, 10), 100),
    "4,096 agents": ("cartpole", create_ppo_settings(4096, 32, 16_384, 2), 200),
    "65,536 agents": ("cartpole", create_ppo_settings(65_536, 32, 262_144, 2), 30),
    "256 seeds": ("cartpole", create_ppo_settings(4, 128, 128, 4, seeds=256), 100),
    "256 agents": ("cartpole", create_ppo_settings(256, 32, 1024, 2), None),
    "wide, 2x512": ("pendulum", create_ppo_settings(1024, 16, 2048, 2, hidden=(512, 512)), 200),
    "wide, 2x256, 16 agents": ("pendulum", create_ppo_settings(16, 128, 256, 10, hidden=(256, 256)), None),
    "sac, 2x64": ("pendulum", {"algo": "sac", "replay": 100_000}, None),
    "sac, 2x256": ("pendulum", {"algo": "sac", "replay": 100_000, "hidden": [256, 256]}, None),
    "image, 84x84": ("beacon", create_ppo_settings(8, 128, 256, 4) | IMAGE_SETTINGS, None),
}


class JobError(Exception):
    """A subprocess failed, timed out or returned an unexpected result."""


class MeasurementComplete(BaseException):
    """Stops training from the progress callback, before the final export and evaluation."""


@contextlib.contextmanager
def start_process(command, directory, **options):
    """Start `command` in its own process group, and kill that group on exit."""
    with subprocess.Popen(list(map(str, command)), cwd=directory, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_job(command, directory, timeout):
    """Return the JSON object on the last line of the command's standard output."""
    with start_process(command, directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise JobError(f"timeout after {timeout:g} s") from None
    if process.returncode:
        print(f"{' '.join(process.args)}\n{stderr[-3000:]}", file=sys.stderr, flush=True)
        last_line = (stdout.strip() or stderr.strip()).rpartition("\n")[2]
        raise JobError(f"exit status {process.returncode}: {last_line[:200]}")
    return json.loads(stdout.splitlines()[-1])


def query_gpu(field):
    """Return an `nvidia-smi` field of the first GPU, or None if it is unavailable."""
    command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.strip()
    return None


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def select_cases(cases, substrings):
    return {name: case for name, case in cases.items() if any(substring in name for substring in substrings)}


def run_training(target, settings, device, directory, timeout, *flags):
    command = [*GREENROOM_COMMAND, "train", target, "--out", "run", "--device", device, "--no-media", "--json", *flags]
    for name, value in (CHECK_DEFAULTS | settings).items():
        command += ["--set", f"{name}={json.dumps(value)}"]
    result = run_job(command, directory, timeout)
    if not Path(directory, "run", "policy.onnx").exists():
        raise JobError("policy.onnx was not written")
    return result


def check_training(target, settings, device, directory, timeout):
    if RECORDING_NAME in settings.values():
        command = [*GREENROOM_COMMAND, "play", target, "--record", RECORDING_NAME, "--episodes", 10, "--json"]
        run_job(command, directory, timeout)
    result = run_training(target, settings, device, directory, timeout)
    return f"score {result['score']:.4g} after {result['steps']:,} steps"


def check_checkpoint_transfer(settings, device, directory, timeout):
    """Train on `device`, resume on the CPU, and resume on `device` again."""
    stages = []
    for index, stage_device in enumerate([device, "cpu", device]):
        step_count, flags = 2048 * (index + 1), ["--resume"] if index else []
        result = run_training("cartpole", settings | {"steps": step_count}, stage_device, directory, timeout, *flags)
        if result["steps"] != step_count:
            raise JobError(f"expected {step_count} steps on {stage_device}, got {result['steps']}")
        stages.append(f"{stage_device} {result['score']:.4g}")
    return f"scores: {', '.join(stages)}"


def check_learn(scene, device, directory, timeout):
    """Run `learn` with `greenroom serve` as the Unity build."""
    build_path = Path(directory, "game.x86_64")
    build_path.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m greenroom serve {scene} "$@"\n')
    build_path.chmod(0o755)
    hyperparameters = {"batch_size": 128, "buffer_size": 2048}
    behavior = {"trainer_type": "ppo", "max_steps": 6000, "hyperparameters": hyperparameters}
    Path(directory, "config.yaml").write_text(json.dumps({"behaviors": {scene: behavior}}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [*GREENROOM_COMMAND, "learn", "config.yaml", "--env", build_path, "--base-port", port, "--seed", 0]
    run_job([*command, "--run-id", "run", "--torch-device", device, "--no-media", "--json"], directory, timeout)
    if not Path(directory, "results", "run", f"{scene}.onnx").exists():
        raise JobError(f"{scene}.onnx was not written")
    return "exported"


def check_gpu_memory(device, directory, timeout):
    """The result includes other processes' allocations, so this check must run alone."""
    result = run_measurement("cartpole", {}, device, 1, directory, timeout)
    return f"{result['gpu_memory_mib']} of {query_gpu('memory.total')} MiB"


def run_check(name, check, arguments):
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        try:
            has_passed, detail = True, check(arguments.device, directory, arguments.check_timeout)
        except JobError as error:
            has_passed, detail = False, error
    print_row(name, "passed" if has_passed else "FAILED", f"{time.perf_counter() - start_time:.0f}", detail)
    return has_passed


def run_checks(arguments):
    checks = {
        "checkpoint, ppo": partial(check_checkpoint_transfer, {}),
        "checkpoint, sac": partial(check_checkpoint_transfer, SAC_SETTINGS),
        **{name: partial(check_learn, scene) for name, scene in LEARN_CASES.items()},
        **{name: partial(check_training, *case) for name, case in TRAIN_CASES.items()},
    }
    print_header("Check", "Result", "Seconds", "Detail")
    results = []
    for group in (checks, {"GPU memory": check_gpu_memory}):
        selected = select_cases(group, arguments.only)
        with ThreadPoolExecutor(arguments.jobs) as executor:
            results += executor.map(partial(run_check, arguments=arguments), selected, selected.values())
    return all(results)


def measure_throughput(target, settings, device, duration):
    """Train in this process for `duration` seconds, excluding compilation, evaluation and the first two updates."""
    initial_memory = query_gpu("memory.used")
    import jax.numpy as jnp

    import greenroom

    samples, result = [], {}

    def record_progress(progress):
        if progress.stage != "training" or not progress.steps_per_second:
            return
        samples.append((progress.steps, progress.steps / progress.steps_per_second))
        if len(samples) < 3:
            return
        (first_steps, first_seconds), (last_steps, last_seconds) = samples[1], samples[-1]
        if last_seconds - first_seconds >= duration:
            result["steps_per_second"] = (last_steps - first_steps) / (last_seconds - first_seconds)
            result["platform"] = jnp.zeros(()).device.platform
            result["gpu_memory_mib"] = initial_memory and int(query_gpu("memory.used")) - int(initial_memory)
            raise MeasurementComplete

    defaults = {"steps": 2 * 10**9, "evaluations": 1, "evaluation_episodes": 1, "evaluation_limit": 10}
    with contextlib.suppress(MeasurementComplete):
        greenroom.train(
            target,
            out="run",
            force=True,
            no_media=True,
            device=device,
            on_progress=record_progress,
            **defaults | settings,
        )
    return result


def run_measurement(target, settings, device, duration, directory, timeout):
    command = [sys.executable, Path(__file__).absolute(), "--worker", json.dumps([target, settings, device, duration])]
    return run_job(command, directory, timeout)


def run_rejax(executable, target, settings, update_count, directory, timeout):
    step_count = update_count * settings["agents"] * settings["rollout"]
    workload = settings | {"environment": REJAX_ENVIRONMENTS[target], "steps": step_count}
    return run_job([executable, REJAX_SCRIPT, json.dumps(workload)], directory, timeout)


def try_measurement(measure, timeout):
    with tempfile.TemporaryDirectory() as directory:
        try:
            return measure(directory, timeout)
        except JobError as error:
            return {"error": str(error)}


def format_throughput(result):
    return f"{result['steps_per_second']:,.0f}" if "steps_per_second" in result else result.get("error", "")


def run_speed_case(name, target, settings, rejax_update_count, arguments):
    def measure_on(device):
        measure = partial(run_measurement, target, settings, device, arguments.duration)
        return try_measurement(measure, arguments.speed_timeout)

    # The run with `device: auto` is also the measurement of the device that it selects.
    auto_result = measure_on("auto")
    auto_platform = auto_result.get("platform", "unknown")
    gpu_result = auto_result if auto_platform == "gpu" else measure_on(arguments.device)
    cpu_result = auto_result if auto_platform == "cpu" else measure_on("cpu")
    rejax_result = {}
    if arguments.rejax_python and rejax_update_count:
        measure = partial(run_rejax, arguments.rejax_python, target, settings, rejax_update_count)
        rejax_result = try_measurement(measure, arguments.speed_timeout)
    ratio, auto_cell = "", auto_platform
    if "error" not in gpu_result | cpu_result:
        speedup = gpu_result["steps_per_second"] / cpu_result["steps_per_second"]
        is_faster = auto_platform == ("gpu" if speedup > 1 else "cpu")
        ratio, auto_cell = f"{speedup:.2f}x", f"{auto_platform} ({'faster' if is_faster else 'SLOWER'})"
    throughputs = map(format_throughput, (gpu_result, cpu_result, rejax_result))
    print_row(name, *throughputs, ratio, auto_cell, gpu_result.get("gpu_memory_mib") or "")
    return "error" not in auto_result | gpu_result | cpu_result | rejax_result


def run_speed_cases(arguments):
    print_header("Case", "GPU steps/s", "CPU steps/s", "rejax GPU steps/s", "GPU / CPU", "auto selects", "GPU MiB")
    results = [
        run_speed_case(name, *case, arguments) for name, case in select_cases(SPEED_CASES, arguments.only).items()
    ]
    return all(results)


def main():
    parts = {"check": run_checks, "speed": run_speed_cases}
    core_count = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=list(parts), help="default: both")
    parser.add_argument("--only", nargs="+", default=[""], metavar="SUBSTRING", help="select cases by name")
    parser.add_argument("--device", default="gpu", choices=["gpu", "cpu"], help="cpu tests this script without a GPU")
    parser.add_argument("--jobs", type=int, default=core_count, help="parallel processes in check")
    parser.add_argument("--duration", type=float, default=2, help="seconds of training per measurement")
    parser.add_argument("--check-timeout", type=float, default=180, help="seconds per process in check")
    parser.add_argument("--speed-timeout", type=float, default=90, help="seconds per process in speed")
    parser.add_argument(
        "--rejax-python", metavar="EXECUTABLE", help="absolute path of a Python with rejax and CUDA JAX"
    )
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        print(json.dumps(measure_throughput(*arguments.worker)))
        return 0
    gpu_name = query_gpu("name")
    if arguments.device == "gpu" and not gpu_name:
        parser.error("nvidia-smi found no GPU. Pass --device cpu to test this script without one.")
    print(f"GPU: {gpu_name}. CPU cores: {core_count}.")
    results = [parts[name](arguments) for name in arguments.parts or parts]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
