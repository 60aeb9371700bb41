"""The exported ONNX model: its format, its agreement with the policy, and the Unity checks."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from core.test_spaces import any_space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from hypothesis import given, settings
from hypothesis import strategies as st

import greenroom
from greenroom import Bounds, Branch, GreenroomError, Model, Sensor, Spec
from greenroom.core import model_format
from greenroom.core.spaces import Spaces
from greenroom.core.spec import Action
from greenroom.environments.gymnasium.spaces import convert_gymnasium_spaces
from greenroom.export import exporter
from greenroom.export.exporter import Exporter, ValidationBatch
from greenroom.export.unity_validation import find_unity_problems
from greenroom.networks import layers
from greenroom.networks.distributions import draw_action_noise, scale_action
from greenroom.networks.encoders import update_normalizer
from greenroom.networks.policy import Policy
from greenroom.networks.settings import NetworkSettings

SCALAR_SENSORS = (Sensor("number", (1,)),)


def export_constant_policy(spec, outputs, log_std=()):
    """Export a network with no hidden layers that returns `outputs` for every observation."""
    policy = Policy(spec, NetworkSettings(hidden=()))
    weights = np.array([*np.zeros(len(outputs)), *outputs, *log_std], np.float32)
    params = policy.init_params(np.random.default_rng(0))._replace(weights=weights)
    inputs = (np.zeros((1, 1), np.float32),), np.ones((1, spec.choices), bool)
    return policy, params, Exporter(policy, Spaces.from_spec(spec)).export(params, {}, ValidationBatch(*inputs))


@settings(max_examples=15)
@given(any_space, any_space, st.sampled_from(list(layers.ACTIVATIONS)), st.booleans())
def test_any_export_has_valid_format_and_matches_policy(observation_space, action_space, activation, normalize):
    spaces, rng = convert_gymnasium_spaces(observation_space, action_space), np.random.default_rng(0)
    spec = spaces.spec
    policy = Policy(spec, NetworkSettings(hidden=(8, 5), activation=activation, normalize_observations=normalize))
    observation_space.seed(0)
    typical_observations = spaces.encode([observation_space.sample() for _ in range(17)])
    params = policy.init_params(rng)
    params = params._replace(
        weights=rng.normal(size=params.weights.shape).astype(np.float32),
        normalizer=jax.jit(update_normalizer)(params.normalizer, typical_observations),
    )
    masks = rng.random((17, spec.choices)) < 0.5
    masks[:, np.cumsum([branch.size for branch in spec.branches], dtype=int) - 1] = True
    model = Exporter(policy, spaces).export(params, {}, ValidationBatch(typical_observations, masks))

    proto = onnx.load_from_string(model.content)
    onnx.checker.check_model(proto, full_check=True)
    assert (proto.ir_version, proto.opset_import[0].version, find_unity_problems(model)) == (4, 9, [])

    @jax.jit
    def compute_greedy_action(observations):
        action, *_ = policy.create_sampler(params)(
            observations, masks, jnp.zeros((17, len(spec.continuous) + spec.choices))
        )
        return scale_action(spec, action)

    for observations in (typical_observations, tuple(1e4 * (values - 0.3) for values in typical_observations)):
        policy_action = compute_greedy_action(observations)
        for batch_size in (1, 17):
            model_inputs = tuple(values[:batch_size] for values in observations), masks[:batch_size]
            model_action = model.compute_actions(*model_inputs)
            assert model_action.continuous == pytest.approx(
                np.asarray(policy_action.continuous[:batch_size]), rel=1e-3, abs=1e-3
            )
            assert np.array_equal(model_action.discrete, policy_action.discrete[:batch_size])
            for action in (model_action, model.compute_actions(*model_inputs, greedy=False)):
                assert all(action_space.contains(value) for value in model.spaces.decode(action))


def test_greedy_choice_with_all_negative_logits():
    _, _, model = export_constant_policy(Spec(SCALAR_SENSORS, branches=(Branch(3),)), [-3, -1, -2])
    assert model.act([0]) == 1
    assert model.act([0], mask=[1, 0, 1]) == 2


def export_linear_policy(observation_space, action_space, weights):
    spaces = convert_gymnasium_spaces(observation_space, action_space)
    spec, policy = spaces.spec, Policy(spaces.spec, NetworkSettings(hidden=(), normalize_observations=False))
    params = policy.init_params(np.random.default_rng(0))._replace(weights=np.float32(weights))
    batch = ValidationBatch(spaces.encode([observation_space.sample()]), np.ones((1, spec.choices), bool))
    return Model(Exporter(policy, spaces).export(params, {}, batch).content)


def test_act_combines_the_observation_mask_with_the_argument():
    model = export_linear_policy(Dict(action_mask=MultiBinary(3)), Discrete(3), [*[0] * 9, 3, 2, 1])
    assert [model.act({"action_mask": mask}) for mask in ([1, 1, 1], [0, 1, 1])] == [0, 1]
    assert model.act({"action_mask": [0, 1, 1]}, mask=[1, 0, 1]) == 2


def test_grid_reaches_the_graph_unscaled():
    model = export_linear_policy(Box(0, 255, (3, 3, 1), np.uint8), Box(-np.inf, np.inf, (1,)), [0.1, *[0] * 10])
    assert model.spec.sensors[0].is_grid
    assert model.act(np.full((3, 3, 1), 3, np.uint8)) == pytest.approx([0.3])


def test_reseed_repeats_the_noise_input_of_an_older_mlagents_model():
    _, _, model = export_constant_policy(Spec(SCALAR_SENSORS, (Bounds(),)), [0], [-3])
    proto = onnx.load_from_string(model.content)
    proto.graph.input.append(onnx.helper.make_tensor_value_info(model_format.NOISE, onnx.TensorProto.FLOAT, ["n", 1]))
    noise_node = next(node for node in proto.graph.node if node.op_type == "RandomNormalLike")
    noise_node.CopyFrom(onnx.helper.make_node("Identity", [model_format.NOISE], noise_node.output))
    model = Model(proto.SerializeToString())

    def sample_action(seed):
        model.reseed(seed)
        return model.compute_actions((np.float32([[0]]),), np.ones((1, 0), bool), greedy=False).continuous.item()

    assert sample_action(1) == sample_action(1) != sample_action(2)


def test_model_and_policy_sample_the_expected_distribution():
    spec = Spec(SCALAR_SENSORS, (Bounds(0, 20),), (Branch(3), Branch(3)))
    policy, params, model = export_constant_policy(spec, [0.2, *np.log([0.1, 0.2, 0.7, 0.5, 0.4, 0.1])], [np.log(0.1)])
    observations, masks = (np.zeros((20_000, 1), np.float32),), np.tile(np.arange(6) != 3, (20_000, 1))
    noise = draw_action_noise(spec, np.random.default_rng(0), 20_000)
    policy_action = scale_action(spec, policy.create_sampler(params)(observations, masks, noise)[0])
    for continuous, discrete in (policy_action, model.compute_actions(observations, masks, greedy=False)):
        assert (float(continuous.mean()), float(continuous.std())) == pytest.approx((12, 1), abs=0.05)
        frequencies = np.array([np.bincount(column, minlength=3) / 20_000 for column in np.asarray(discrete).T])
        assert frequencies == pytest.approx(np.array([[0.1, 0.2, 0.7], [0, 0.8, 0.2]]), abs=0.025)
        assert frequencies[1, 0] == 0

    distribution = policy.get_distribution(params, observations, masks).distribution
    action = Action(np.full((20_000, 1), 0.3, np.float32), np.full((20_000, 2), 2))
    assert distribution.log_probabilities(action)[0].sum() == pytest.approx(np.log(2.41971 * 0.7 * 0.2), abs=1e-4)
    assert distribution.entropy()[0] == pytest.approx(-0.88365 + 0.80182 + 0.50040, abs=1e-4)


def test_graph_has_the_inputs_and_outputs_that_unity_requires():
    _, _, model = export_constant_policy(Spec(SCALAR_SENSORS, (Bounds(),), (Branch(2), Branch(1))), [0] * 4, [0])
    graph = onnx.load_from_string(model.content).graph
    assert [tensor.name for tensor in graph.input] == ["obs_0", "action_masks"]
    assert [tensor.name for tensor in graph.output] == [
        "version_number",
        "memory_size",
        "continuous_actions",
        "continuous_action_output_shape",
        "deterministic_continuous_actions",
        "discrete_actions",
        "discrete_action_output_shape",
        "deterministic_discrete_actions",
    ]
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor).tolist() for tensor in graph.initializer}
    identity_inputs = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}
    assert constants[identity_inputs["version_number"]] == [3]
    assert constants[identity_inputs["memory_size"]] == [0]
    assert constants[identity_inputs["continuous_action_output_shape"]] == [1]
    assert constants[identity_inputs["discrete_action_output_shape"]] == [[2, 1]]


def test_export_fails_if_model_differs_from_policy(monkeypatch):
    serialize_model = exporter.Exporter._serialize_model
    monkeypatch.setattr(
        exporter.Exporter,
        "_serialize_model",
        lambda self, params, metadata: serialize_model(self, params._replace(weights=-params.weights), metadata),
    )
    for spec in (Spec(SCALAR_SENSORS, branches=(Branch(2),)), Spec(SCALAR_SENSORS, (Bounds(), Bounds()))):
        with pytest.raises(GreenroomError, match="outputs differ from"):
            export_constant_policy(spec, [0.5, 0], [0, 0] if spec.continuous else [])


def test_error_names_unsupported_operation(monkeypatch):
    monkeypatch.setitem(layers.ACTIVATIONS, "tanh", jnp.sin)
    policy = Policy(spec := Spec(SCALAR_SENSORS, (Bounds(),)), NetworkSettings())
    with pytest.raises(GreenroomError, match="'sin'"):
        Exporter(policy, Spaces.from_spec(spec)).export(policy.init_params(np.random.default_rng(0)), {}, None)


def test_unity_validation_reports_bad_operator_and_missing_output():
    proto = onnx.load_from_string(export_constant_policy(Spec(SCALAR_SENSORS, (Bounds(),)), [0], [0])[2].content)
    next(node for node in proto.graph.node if node.output[0] == model_format.CONTINUOUS).op_type = "Softplus"
    del proto.graph.output[1]
    assert find_unity_problems(Model(proto.SerializeToString())) == [
        "the operator Softplus is not known to load in Unity",
        "the output memory_size is missing",
    ]


def test_ml_agents_models_pass_unity_validation(samples):
    files = sorted(samples.glob("onnx/*.onnx"))
    assert files
    assert {file.name: greenroom.inspect(file)["problems"] for file in files} == {file.name: [] for file in files}
