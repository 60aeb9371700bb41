"""Tensor names and constants of the ONNX model format, which is version 3 of the Unity ML-Agents format."""

VERSION = 3
OPSET = 9
IR_VERSION = 4

METADATA_KEY = "greenroom"
METADATA_FORMAT = 1

MASKS = "action_masks"
NOISE = "epsilon"
MEMORY_IN, MEMORY_OUT = "recurrent_in", "recurrent_out"
CONTINUOUS = "continuous_actions"
DISCRETE = "discrete_actions"
GREEDY_CONTINUOUS = "deterministic_continuous_actions"
GREEDY_DISCRETE = "deterministic_discrete_actions"
CONTINUOUS_SHAPE = "continuous_action_output_shape"
DISCRETE_SHAPE = "discrete_action_output_shape"
VERSION_NUMBER = "version_number"
MEMORY_SIZE = "memory_size"

OPERATORS = frozenset(
    "Add ArgMax Cast Clip Concat Constant Conv Div Exp Gemm Identity LeakyRelu Less Log LSTM MatMul MaxPool Mul "  # noqa: SIM905
    "Multinomial Pow RandomNormalLike ReduceMean ReduceSum Relu Reshape Sigmoid Slice Softmax Sqrt Squeeze Sub "
    "Tanh Transpose Unsqueeze".split()
)
"""The ONNX operators that occur in models exported by ML-Agents, and are therefore known to load in Unity."""


def get_observation_name(sensor_index: int) -> str:
    return f"obs_{sensor_index}"
