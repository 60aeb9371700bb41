"""One model file computes the same actions in ONNX Runtime and under an emulation of Barracuda's importer."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from greenroom import Bounds, Model, Sensor, Spec
from greenroom.core.spaces import Spaces
from greenroom.export import exporter
from greenroom.export.barracuda import find_barracuda_problems, upgrade_model
from greenroom.export.exporter import Exporter, ValidationBatch
from greenroom.export.graph import LAYOUT_PERMUTATIONS
from greenroom.export.unity_validation import find_unity_problems
from greenroom.networks.policy import Policy
from greenroom.networks.settings import NetworkSettings

ROW_COUNT = 3
ENTITIES, IMAGE = Sensor("entities", (5, 3)), Sensor("image", (4, 7, 10))


def export_random_policy(sensors, **settings):
    """Return a model, which the exporter has verified against its policy, and the observations that it used."""
    spec, rng = Spec(sensors, [Bounds(-np.inf, np.inf)] * 2), np.random.default_rng(0)
    policy = Policy(spec, NetworkSettings(hidden=(), **settings))
    params = policy.init_params(rng)
    params = params._replace(weights=rng.normal(0, 0.3, params.weights.shape).astype(np.float32))
    observations = tuple(rng.normal(size=(ROW_COUNT, *sensor.shape)).astype(np.float32) for sensor in sensors)
    batch = ValidationBatch(observations, np.ones((ROW_COUNT, 0), bool))
    return Exporter(policy, Spaces.from_spec(spec)).export(params, {}, batch), observations


def compute_actions(model, observations):
    return model.compute_actions(observations, np.ones((ROW_COUNT, 0), bool)).continuous


def compute_barracuda_actions(model, observations):
    """Emulate Barracuda: no integer casts, reversed window attributes, and rank-3 inputs stored with swapped axes."""
    proto = onnx.load_from_string(model.content)
    for node in proto.graph.node:
        for attribute in node.attribute:
            if attribute.name == "to":
                attribute.i = TensorProto.FLOAT
            elif attribute.name in ("kernel_shape", "strides"):
                attribute.ints.reverse()
    stored = tuple(
        values.reshape(ROW_COUNT, *values.shape[:0:-1]).transpose(0, 2, 1).copy() if values.ndim == 3 else values
        for values in observations
    )
    return compute_actions(Model(proto.SerializeToString()), stored)


def find_layout_conversions(model):
    """Return the nodes that Barracuda would remove as conversions from or to TensorFlow's layout."""
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model.content)).graph
    shapes = {
        tensor.name: [dimension.dim_value for dimension in tensor.type.tensor_type.shape.dim]
        for tensor in (*graph.input, *graph.value_info)
    }

    def is_conversion(node):
        if node.op_type == "Reshape" and len(output_shape := shapes[node.output[0]]) == 4:
            input_shape = [*shapes[node.input[0]], 1, 1, 1]
            return any(output_shape[1:] == [input_shape[axis] for axis in axes[1:]] for axes in LAYOUT_PERMUTATIONS)
        return node.op_type == "Transpose" and list(node.attribute[0].ints) in LAYOUT_PERMUTATIONS

    return [node.name for node in graph.node if is_conversion(node)]


def assert_same_in_barracuda(model, observations):
    assert find_unity_problems(model) == find_layout_conversions(model) == []
    assert np.array_equal(compute_barracuda_actions(model, observations), compute_actions(model, observations))


def test_one_model_serves_both_runtimes_with_entity_sensors_and_a_camera():
    sensors = [ENTITIES, Sensor("square", (2, 2)), Sensor("vector", 2), IMAGE]
    assert_same_in_barracuda(*export_random_policy(sensors, attention=8, image_encoder="match3"))


def test_upgrade_adds_the_entity_layout_to_an_old_model(monkeypatch):
    monkeypatch.setattr(exporter, "add_entity_layout_nodes", lambda graph, spec: None)
    old_model, observations = export_random_policy([ENTITIES], attention=0)
    expected = compute_actions(old_model, observations)
    assert not np.allclose(compute_barracuda_actions(old_model, observations), expected, atol=0.01)
    model = upgrade_model(old_model)
    assert_same_in_barracuda(model, observations)
    assert np.array_equal(compute_actions(model, observations), expected)
    assert upgrade_model(model) is model


def pool_and_reduce(image):
    blocks = image.reshape(2, 2, 7, 10)
    features = [
        jax.nn.softmax(image[0, 0]),
        jax.nn.softmax(image, axis=1),
        image.max(axis=(1, 2)),
        eqx.nn.MaxPool2d((2, 3), (1, 2), (0, 1))(image - 9),  # Negative values reveal padding with zeros.
        eqx.nn.MaxPool1d(3, 2, 1)(image[0]),
        eqx.nn.AvgPool2d((3, 2), (2, 1), 1)(image),
        eqx.nn.MaxPool3d(2, 2)(blocks),
        image.mean(),
        blocks.sum(axis=2),
        image.transpose(1, 2, 0),
        jnp.einsum("abij,abkj->abik", blocks, blocks) / 10,
    ]
    return jnp.concatenate([values.ravel() for values in features])


def convolve_with_groups_and_strides(image):
    rng, features = np.random.default_rng(0), []
    for kernel_shape, strides, padding, dilations, group_count in [
        ((3, 4, 2, 3), (1, 2), [(1, 1), (0, 2)], (1, 1), 1),
        ((6, 2, 2, 2), (4, 2), "VALID", (1, 2), 2),
        ((4, 1, 3, 3), (1, 1), "SAME", (1, 1), 4),
    ]:
        kernel = rng.normal(size=kernel_shape).astype(np.float32)
        output = jax.lax.conv_general_dilated(
            image[None], kernel, strides, padding, rhs_dilation=dilations, feature_group_count=group_count
        )
        features.append(output.ravel())
    return jnp.concatenate(features)


@pytest.mark.parametrize("encode", [pool_and_reduce, convolve_with_groups_and_strides])
def test_custom_encoder_is_the_same_in_barracuda(encode):
    assert_same_in_barracuda(*export_random_policy([IMAGE], encoder=eqx.nn.Lambda(encode)))


@pytest.mark.parametrize(
    ("operator", "rank", "attributes", "expected_cause"),
    [
        ("MaxPool", 4, {"kernel_shape": [1, 4]}, "non-square kernel_shape [1, 4]"),
        ("MaxPool", 4, {"kernel_shape": [2, 2], "pads": [0, 1, 0, 1]}, "unequal top and left padding"),
        ("Conv", 4, {"strides": [1, 2]}, "unequal strides [1, 2]"),
        ("Conv", 4, {"group": 2}, "2 groups"),
        ("ReduceSum", 4, {"axes": [1, 2, 3], "keepdims": 0}, "axes [1, 2, 3]"),
        ("ReduceSum", 5, {"axes": [1], "keepdims": 0}, "rank 5"),
        ("MatMul", 5, {}, "rank 5"),
        ("Transpose", 7, {}, "rank 7"),
    ],
)
def test_validation_names_a_node_that_barracuda_mishandles(operator, rank, attributes, expected_cause):
    node = helper.make_node(operator, ["x"] * (1 + (operator in ("Conv", "MatMul"))), ["y"], **attributes)
    graph = helper.make_graph([node], "graph", [helper.make_tensor_value_info("x", TensorProto.FLOAT, [4] * rank)], [])
    (problem,) = find_barracuda_problems(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 9)]))
    assert operator in problem
    assert expected_cause in problem
