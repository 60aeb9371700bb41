"""Checks a model file against the requirements of Unity's model loader."""

from collections.abc import Iterator

import numpy as np
import onnx

from greenroom.brains.model import Model
from greenroom.core import model_format
from greenroom.core.errors import GreenroomError
from greenroom.export.barracuda import find_barracuda_problems

_FLOAT_TYPE = "tensor(float)"


def find_unity_problems(model: Model) -> list[str]:
    """Return each reason for which Unity would reject or miscompute `model` that is detectable without the game."""
    proto = onnx.load_from_string(model.content)
    problems = [
        f"the operator {operator} is not known to load in Unity"
        for operator in sorted({node.op_type for node in proto.graph.node} - model_format.OPERATORS)
    ]
    problems += find_barracuda_problems(proto)
    problems += _find_input_problems(model)
    try:
        for batch_size in (1, 3):
            problems += _find_output_problems(model, batch_size)
    except GreenroomError as error:
        problems.append(str(error))
    return list(dict.fromkeys(problems))


def _find_input_problems(model: Model) -> Iterator[str]:
    required_names = {model_format.get_observation_name(index) for index in range(len(model.spec.sensors))}
    if model.spec.branches:
        required_names.add(model_format.MASKS)
    for name in sorted(required_names - model.inputs.keys()):
        yield f"the input {name} is missing"
    for name, tensor in model.inputs.items():
        if name not in required_names | {model_format.MEMORY_IN, model_format.NOISE}:
            yield f"Unity cannot fill the input {name}"
        if tensor.type != _FLOAT_TYPE or not all(isinstance(size, int) for size in tensor.shape[1:]):
            yield f"the input {name} must be float32, with every axis but the first fixed"


def _find_output_problems(model: Model, batch_size: int) -> Iterator[str]:
    outputs = model.run_on_zeros(list(model.outputs), batch_size)
    # The dtype and shape of each output. A shape of None is not checked.
    expected: dict[str, tuple[str, tuple[int, ...] | None]] = {
        model_format.VERSION_NUMBER: ("float32", None),
        model_format.MEMORY_SIZE: ("float32", None),
    }
    if continuous_count := len(model.spec.continuous):
        expected[model_format.CONTINUOUS_SHAPE] = "float32", None
        expected[model_format.CONTINUOUS] = "float32", (batch_size, continuous_count)
        expected[model_format.GREEDY_CONTINUOUS] = expected[model_format.CONTINUOUS]
    if branch_count := len(model.spec.branches):
        expected[model_format.DISCRETE_SHAPE] = "float32", None
        expected[model_format.DISCRETE] = "int64", (batch_size, branch_count)
        expected[model_format.GREEDY_DISCRETE] = expected[model_format.DISCRETE]
    if memory_size := int(np.sum(outputs.get(model_format.MEMORY_SIZE, 0))):
        expected[model_format.MEMORY_OUT] = "float32", (batch_size, 1, memory_size)
        if model_format.MEMORY_IN not in model.inputs:
            yield f"the input {model_format.MEMORY_IN} is missing"
    if np.sum(outputs.get(model_format.VERSION_NUMBER, model_format.VERSION)) != model_format.VERSION:
        yield f"{model_format.VERSION_NUMBER} must be {model_format.VERSION}"
    for name, (dtype, shape) in expected.items():
        if name not in outputs:
            # Older files lack the greedy outputs, which Unity requires only for deterministic inference.
            if name not in (model_format.GREEDY_CONTINUOUS, model_format.GREEDY_DISCRETE):
                yield f"the output {name} is missing"
        elif outputs[name].dtype != dtype or shape not in (None, outputs[name].shape):
            yield f"the output {name} must be {dtype}" + (f", {list(shape[1:])} for each agent" if shape else "")
        elif not np.isfinite(outputs[name]).all():
            yield f"the output {name} is not finite on all-zero inputs"
