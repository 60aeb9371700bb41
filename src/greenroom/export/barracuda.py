"""Compatibility with Barracuda, the runtime of ML-Agents package 2, whose importer deviates from ONNX."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper

from greenroom.brains.model import Model
from greenroom.core import model_format
from greenroom.core.spec import Spec
from greenroom.export.graph import Graph

_LAYOUT_NODE_PREFIX = "entity_layout_"


def add_entity_layout_nodes(proto: onnx.GraphProto, spec: Spec) -> None:
    """Prepend nodes that restore the layout of each entity sensor in Barracuda, and have no effect elsewhere.

    Unity writes `[entities, size]` values into a tensor that Barracuda stores as `[size, entities]`. The graph detects
    Barracuda by casting 0.5 to an integer and back: it ignores Cast, whereas Sentis and ONNX Runtime truncate.
    """
    graph, restored_names = Graph("", 0, _LAYOUT_NODE_PREFIX), {}
    for index, sensor in enumerate(spec.sensors):
        if sensor.kind == "entities" and sensor.size:
            name = model_format.get_observation_name(index)
            probe = graph.add_node("Clip", name, min=0.5, max=0.5)
            for dtype in (TensorProto.INT64, TensorProto.FLOAT):
                probe = graph.add_node("Cast", probe, to=dtype)
            is_barracuda = graph.add_node("Mul", probe, np.array(2, np.float32))
            restored = graph.reshape(graph.transpose(name, [0, 2, 1]), (-1, *sensor.shape))
            restored_names[name] = graph.select(is_barracuda, restored, name)
    if restored_names:
        for node in proto.node:
            node.input[:] = [restored_names.get(name, name) for name in node.input]
        for node in reversed(graph.nodes):
            proto.node.insert(0, node)
        proto.initializer.extend(graph.constants)


def upgrade_model(model: Model) -> Model:
    """Return `model` with the nodes of `add_entity_layout_nodes`, which a model from run format 1 or 2 lacks."""
    proto = onnx.load_from_string(model.content)
    if not proto.graph.node[0].name.startswith(_LAYOUT_NODE_PREFIX):
        add_entity_layout_nodes(proto.graph, model.spec)
    content = proto.SerializeToString()
    return model if content == model.content else Model(content, model.name)


def find_barracuda_problems(proto: onnx.ModelProto) -> Iterator[str]:
    """Yield a description of each node that Barracuda rejects or computes incorrectly."""
    graph = onnx.shape_inference.infer_shapes(proto).graph
    tensors = *graph.input, *graph.value_info, *graph.output
    ranks = {tensor.name: len(tensor.type.tensor_type.shape.dim) for tensor in tensors}
    constant_shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        rank = max((ranks.get(name, 0) for name in node.input), default=0)
        group_count, cause = attributes.get("group", 1), None
        if len(set(attributes.get("strides", ()))) > 1:
            cause = f"the unequal strides {attributes['strides']}"
        elif node.op_type == "MaxPool" and len(set(attributes["kernel_shape"])) > 1:
            cause = f"the non-square kernel_shape {attributes['kernel_shape']}"
        elif node.op_type == "MaxPool" and rank == 4 and len(set(attributes.get("pads", ())[:2])) > 1:
            cause = f"unequal top and left padding in the pads {attributes['pads']}"
        elif group_count > 1 and constant_shapes.get(node.input[1], ())[:2] != (group_count, 1):
            cause = f"{group_count} groups that are not depthwise"
        elif attributes.get("keepdims") == 0 and (rank > 4 or len(attributes.get("axes", ())) > 2):
            cause = f"keepdims 0 on the axes {attributes.get('axes')} of an input of rank {rank}"
        elif rank > (4 if node.op_type == "MatMul" else 6):
            cause = f"an input of rank {rank}"
        if cause:
            yield f"ML-Agents package 2 (Barracuda) does not support {node.op_type} with {cause}"
