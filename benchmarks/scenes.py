"""Measure the paper's scenes: each preset's success rate on every seed, a ray sensor ablation, and step throughput.

python benchmarks/scenes.py
"""

import statistics
import sys
import tempfile
import time

import gymnasium
import jax
import numpy as np
from common import train

import greenroom
import greenroom.envs
from greenroom.algorithms.ppo_settings import MIN_ROLLOUT_LENGTH
from greenroom.core.spec import Action
from greenroom.environments.jax.base import ResetInputs
from greenroom.environments.jax.batch import reset_finished_agents
from greenroom.environments.registry import find_target
from greenroom.scenes.stepper import Stepper
from greenroom.utils.xla import configure_jax

STEP_BUDGETS = {"line": 25_000, "space": 150_000, "car": 150_000, "car-obstacle": 1_500_000}
SEEDS, EPISODE_COUNT, MIN_SUCCESS_RATE = range(5), 1000, 0.95
AGENT_COUNT, ROLLOUT_LENGTH = 1024, MIN_ROLLOUT_LENGTH


def evaluate_preset(scene_name, seed, **parameters):
    """Train the preset, and evaluate it in a plain Gymnasium loop.

    Returns the success rate, the mean length of successful episodes, the training steps and the training seconds.
    """
    with tempfile.TemporaryDirectory() as run_directory:
        start_time = time.perf_counter()
        step_count = train(scene_name, run_directory, seed=seed, game=parameters)["steps"]
        seconds, model = time.perf_counter() - start_time, greenroom.load(run_directory)
    environment, success_lengths = greenroom.envs.SceneEnv(scene_name, **parameters), []
    for episode_index in range(EPISODE_COUNT):
        (observation, _), length, is_done = environment.reset(seed=episode_index), 0, False
        while not is_done:
            observation, _, terminated, truncated, info = environment.step(model.act(observation))
            length, is_done = length + 1, terminated or truncated
        if info["is_success"]:
            success_lengths.append(length)
    return len(success_lengths) / EPISODE_COUNT, statistics.mean(success_lengths or [np.nan]), step_count, seconds


def measure_throughput(run_steps, step_count):
    """Return the median steps per second of `run_steps`, after one warmup call."""
    run_steps()
    durations = []
    while len(durations) < 5 or sum(durations) < 1:
        start_time = time.perf_counter()
        run_steps()
        durations.append(time.perf_counter() - start_time)
    return step_count / statistics.median(durations)


def measure_scene_throughput(scene_name):
    """Step the scene as a training rollout does, with observations, rewards and resets, but with random actions."""
    stepper, rng = Stepper(find_target(scene_name).source()), np.random.default_rng(0)
    shape = (ROLLOUT_LENGTH, AGENT_COUNT)
    continuous = rng.uniform(-1, 1, (*shape, len(stepper.spec.continuous))).astype(np.float32)
    actions = Action(continuous, rng.integers(2, size=(*shape, len(stepper.spec.branches)), dtype=np.int32))

    @jax.jit
    def compute_rollout(state, actions, keys):
        def step_agents(state, inputs):
            action, step_keys, fresh_state = inputs
            result = stepper.step(state, action, step_keys)
            state = reset_finished_agents(result, fresh_state)
            return state, (stepper.observe(state), result.reward, result.is_done)

        fresh_states = jax.vmap(stepper.reset)(ResetInputs(keys, {}))
        return jax.lax.scan(step_agents, state, (actions, keys, fresh_states))

    state = stepper.reset(stepper.draw_reset_inputs({}, rng, (AGENT_COUNT,)))

    def run_rollout():
        nonlocal state
        state, _ = jax.block_until_ready(compute_rollout(state, actions, stepper.draw_step_keys(rng, shape)))

    return measure_throughput(run_rollout, ROLLOUT_LENGTH * AGENT_COUNT)


def measure_gymnasium_throughput():
    environments = gymnasium.make_vec("CartPole-v1", AGENT_COUNT, vectorization_mode="sync")
    environments.reset(seed=0)
    actions = np.random.default_rng(0).integers(2, size=(30, AGENT_COUNT))
    return measure_throughput(lambda: [environments.step(batch) for batch in actions], actions.size)


def main():
    has_failed = False
    print("| Scene | Decisions | Success of each seed | Steps to arrive | Seconds to train |\n|---|---|---|---|---|")
    for scene_name, parameters in [*((name, {}) for name in STEP_BUDGETS), ("car-obstacle", {"rays_blank": True})]:
        results = [evaluate_preset(scene_name, seed, **parameters) for seed in SEEDS]
        success_rates, lengths, step_counts, durations = zip(*results, strict=True)
        cells = [
            f"{scene_name}, rays blanked" if parameters else scene_name,
            f"{max(step_counts):,}",
            ", ".join(f"{rate:.1%}" for rate in success_rates),
            f"{statistics.median(lengths):.1f}",
            f"{max(durations):.1f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)
        if not parameters:
            has_failed |= min(success_rates) < MIN_SUCCESS_RATE or max(step_counts) > STEP_BUDGETS[scene_name]

    baseline = measure_gymnasium_throughput()
    print(f"\n| Scene | Steps per second | Against Gymnasium's CartPole, at {baseline / 1e3:.0f}k |\n|---|---|---|")
    for scene_name in ("cartpole", "pendulum", *STEP_BUDGETS):
        throughput = measure_scene_throughput(scene_name)
        print(f"| {scene_name} | {throughput / 1e6:.0f}M | {throughput / baseline:.0f}x |", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    with configure_jax():  # The JAX settings that training uses.
        main()
