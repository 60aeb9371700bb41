"""Encoders, attention, goal conditioning and the LSTM: numerical properties, and export in every combination."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from gymnasium import spaces
from helpers import create_learner, train_small_run
from hypothesis import example, given, settings
from hypothesis import strategies as st

import greenroom
from greenroom import Bounds, Branch, GreenroomError, Sensor, Spec
from greenroom.core.spaces import Spaces
from greenroom.environments.gymnasium.spaces import convert_gymnasium_spaces
from greenroom.export.exporter import Exporter, ValidationBatch
from greenroom.export.unity_validation import find_unity_problems
from greenroom.networks import cnn
from greenroom.networks.distributions import scale_action
from greenroom.networks.encoders import resolve_sensors
from greenroom.networks.policy import Policy
from greenroom.networks.settings import NetworkSettings

VECTOR, GOAL, ENTITIES = Sensor("vector", 3), Sensor("goal", 2, is_goal=True), Sensor("set", (4, 3))
CAMERA, GRID = Sensor("camera", (3, 37, 41), is_bytes=True), Sensor("grid", (2, 36, 36), is_goal=True)
SENSORS = [VECTOR, GOAL, ENTITIES, Sensor("more", (2, 5)), CAMERA, GRID, Sensor("empty", 0)]


def draw_inputs(spec, rng, agent_count=5):
    def draw_observation(sensor):
        if sensor.is_bytes:
            return rng.integers(256, size=(agent_count, *sensor.shape), dtype=np.uint8)
        values = rng.normal(size=(agent_count, *sensor.shape)).astype(np.float32)
        return values * (rng.random((agent_count, sensor.shape[0], 1)) < 0.5) if sensor.kind == "entities" else values

    masks = rng.random((agent_count, spec.choices)) < 0.6
    masks[:, spec.branch_offsets.astype(int)] = True
    return tuple(map(draw_observation, spec.sensors)), masks


def init_perturbed_params(policy, rng):
    """Return initial parameters with added noise, so that the output layer is not nearly zero."""
    params = policy.init_params(rng)
    return params._replace(weights=params.weights + rng.normal(0, 0.03, params.weights.shape).astype(np.float32))


def assert_exports_and_matches_over_episodes(policy):
    spec, rng = policy.spec, np.random.default_rng(0)
    params = init_perturbed_params(policy, rng)
    model = Exporter(policy, Spaces.from_spec(spec)).export(params, {}, ValidationBatch(*draw_inputs(spec, rng)))
    onnx.checker.check_model(onnx.load_from_string(model.content), full_check=True)
    assert find_unity_problems(model) == []

    @jax.jit
    def compute_greedy_action(observations, masks, memory):
        noise = jnp.zeros((5, len(spec.continuous) + spec.choices))
        action, _, memory = policy.create_sampler(params)(observations, masks, noise, memory)
        return scale_action(spec, action), memory

    memory = policy.init_recurrent_state(5)
    for _ in range(12):
        inputs, is_done = draw_inputs(spec, rng), rng.random(5) < 0.2
        (expected, memory), actual = compute_greedy_action(*inputs, memory), model.compute_actions(*inputs)
        assert actual.continuous == pytest.approx(np.asarray(expected.continuous), abs=2e-4)
        assert np.array_equal(actual.discrete, expected.discrete)
        model.reset_recurrent_state(np.flatnonzero(is_done).tolist())
        memory = None if memory is None else np.asarray(memory) * ~is_done[:, None]
    return model


@pytest.mark.long
@settings(max_examples=10)
@given(
    st.lists(st.sampled_from(SENSORS), min_size=1, max_size=4, unique=True).filter(lambda s: sum(x.size for x in s)),
    st.sampled_from([(2, ()), (0, (3, 2)), (1, (2,))]),
    st.sampled_from([None, 6]),
    st.sampled_from(["ppo", "sac", "actor-critic"]),
    st.sampled_from(list(cnn.MIN_IMAGE_SIZE)),
)
@example(SENSORS, (1, (2, 3)), 6, "sac", "simple")
@example([ENTITIES], (1, ()), 6, "ppo", "simple")
@example([CAMERA], (1, ()), None, "ppo", "resnet")
@example([GRID], (1, ()), None, "ppo", "nature_cnn")
@example([CAMERA], (1, ()), None, "ppo", "match3")
def test_exported_model_matches_policy_for_any_architecture(sensors, actions, memory, algo, image_encoder):
    spec = Spec(sensors, [Bounds(-2, 3)] * actions[0], list(map(Branch, actions[1])))
    small_settings = {"hidden": (6, 5), "attention": 8} | ({"replay": 64} if algo == "sac" else {})
    learner = create_learner(spec, algo, memory=memory, image_encoder=image_encoder, **small_settings)
    assert_exports_and_matches_over_episodes(learner.algorithm.policy)


@pytest.mark.parametrize(("inputs", "outputs", "size", "stride", "padding"), [(3, 16, 8, 4, 0), (2, 9, 3, 1, 1)])
def test_convolution_matches_xla(inputs, outputs, size, stride, padding):
    rng = np.random.default_rng(0)
    image, kernel = (
        rng.normal(size=s).astype(np.float32) for s in [(2, inputs, 21, 26), (outputs, inputs, size, size)]
    )
    expected = jax.lax.conv(image, kernel, (stride, stride), "SAME" if padding else "VALID")
    assert np.allclose(cnn.create_convolution(stride, padding)(image, kernel, np.zeros(outputs)), expected, atol=1e-4)


def test_attention_is_invariant_to_order_and_padding_but_flattening_is_not():
    rng, rows = np.random.default_rng(0), np.zeros((3, 4, 3), np.float32)
    rows[0, :2] = rows[1, [3, 1]] = rng.normal(size=(2, 3))
    rows[2, 0] = rows[0, 0]
    for attention, is_invariant in ((8, True), (0, False)):
        policy = Policy(Spec([ENTITIES], [Bounds()]), NetworkSettings(attention=attention))
        mean = jax.jit(policy.get_distribution)(
            init_perturbed_params(policy, rng), (rows,), np.ones((3, 0))
        ).distribution.mean[:, 0]
        assert (abs(mean[0] - mean[1]) < 1e-5, abs(mean[0] - mean[2]) > 1e-3) == (is_invariant, True)


def test_gymnasium_observations_are_unflattened():
    subspaces = {
        "rows": spaces.Box(-1, 1, (5, 3)),
        "depth": spaces.Box(0, 1, (24, 30, 2)),
        "board": spaces.Box(0, 1, (8, 8, 3)),
    }
    spec = convert_gymnasium_spaces(spaces.Dict(subspaces), spaces.Discrete(2)).spec
    network_settings = NetworkSettings(read_as={"rows": "entities"}, attention=4, hidden=(4,))
    assert {s.name: s.shape for s in resolve_sensors(spec, network_settings)} == {
        "rows": (5, 3),
        "depth": (2, 24, 30),
        "board": (192,),
    }
    assert_exports_and_matches_over_episodes(Policy(spec, network_settings))


class CustomImageEncoder(eqx.Module):
    convolution: eqx.nn.Conv2d
    norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __init__(self, key):
        self.convolution = eqx.nn.Conv2d(3, 4, 5, stride=3, padding=1, key=key)
        self.norm, self.mlp = eqx.nn.LayerNorm(4), eqx.nn.MLP(4, 6, 8, 1, jax.nn.gelu, key=key)

    def __call__(self, image):
        pooled = eqx.nn.AvgPool2d(2)(eqx.nn.MaxPool2d(2, 2)(jax.nn.leaky_relu(self.convolution(image))))
        features = self.mlp(self.norm(pooled.mean(axis=(1, 2))))
        return jnp.concatenate([jax.nn.softmax(features[:3]), jax.nn.elu(features[3:]), jnp.ones(1), features[0][None]])


def test_custom_encoders_export():
    attention = eqx.nn.MultiheadAttention(1, 3, key=jax.random.key(0))
    custom_encoders = {
        "camera": CustomImageEncoder,
        "set": eqx.nn.Lambda(lambda rows: attention(rows, rows, rows).max(axis=0)),
    }
    assert_exports_and_matches_over_episodes(
        Policy(Spec([VECTOR, CAMERA, ENTITIES], [Bounds()]), NetworkSettings(encoder=custom_encoders))
    )


@pytest.mark.parametrize(
    "name", ["dense", "leaky", "leaky_relu", "max_pool", "_attention_softmax", "convolve", "convolution"]
)
def test_jitted_user_function_named_like_a_fused_op_exports_its_body(name):
    def activation(values):
        return jnp.tanh(values) * 2

    activation.__name__ = name
    network_settings = NetworkSettings(hidden=(), encoder=eqx.nn.Lambda(jax.jit(activation)))
    assert_exports_and_matches_over_episodes(Policy(Spec([VECTOR], [Bounds()]), network_settings))


def test_custom_encoder_is_trained_and_required_to_resume():
    def encoder(key):
        return eqx.nn.MLP(4, 8, 8, 1, key=key)

    assert train_small_run("cartpole", encoder=encoder, hidden=[], steps=20_000, learning_rate=0.01).score > 100
    with pytest.raises(GreenroomError, match="name the encoder encoder.*Pass the module"):
        greenroom.train("cartpole", out="run", resume=True, steps=22_000)
    assert train_small_run("cartpole", encoder=encoder, resume=True, steps=22_000).steps == 22_528


@pytest.mark.parametrize(
    ("encoder", "expected_message"),
    [
        (eqx.nn.Lambda(jnp.cumsum), "operation 'cumsum'"),
        (CustomImageEncoder, r"CustomImageEncoder fails on one observation of state \[4\]"),
        (3, "not 3"),
    ],
)
def test_invalid_encoder_is_reported_before_any_file_is_written(encoder, expected_message):
    with pytest.raises(GreenroomError, match=expected_message):
        train_small_run("cartpole", encoder=encoder)
    assert not Path("run").exists()
