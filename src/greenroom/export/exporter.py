"""Exports a policy as an ONNX model in the ML-Agents format, and verifies the model against the policy."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.typing import DTypeLike
from onnx import TensorProto, ValueInfoProto, helper

from greenroom.brains.model import Model
from greenroom.core import model_format
from greenroom.core.errors import GreenroomError
from greenroom.core.spaces import Spaces
from greenroom.core.types import Array, Observations
from greenroom.export.barracuda import add_entity_layout_nodes
from greenroom.export.graph import Graph, Value
from greenroom.export.jaxpr_to_onnx import convert_jaxpr
from greenroom.networks.distributions import Distribution, offset_discrete_action, scale_continuous_action
from greenroom.networks.encoders import Normalizer, normalize_observations
from greenroom.networks.lstm import RecurrentInput
from greenroom.networks.policy import ActorNetwork, Policy, PolicyParams

VALIDATION_ROW_COUNT = 32
TOLERANCE = 1e-3
"""The largest error allowed in an exported mean, relative to the action's range, or in the chosen logit."""


class ValidationBatch(NamedTuple):
    """The inputs on which an exported model is compared with its policy."""

    observations: Observations
    masks: Array
    memory: Array | None = None


class Exporter:
    """Traces the policy once. Each export then only inserts the weights."""

    def __init__(self, policy: Policy, spaces: Spaces) -> None:
        self._policy = policy
        self._spaces = spaces
        self._spec = spec = policy.spec
        (batch_size,) = jax.export.symbolic_shape("batch")

        def create_placeholder(*shape: int, dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((batch_size, *shape), dtype)

        def run_network(
            network: ActorNetwork, normalizer: Normalizer, observations: Observations, masks: Array, memory: Array
        ) -> tuple[Array, Distribution]:
            output = network(
                normalize_observations(normalizer, observations),
                masks,
                RecurrentInput(jnp.squeeze(memory, 1) if policy.recurrent_state_size else None),
            )
            return memory if output.memory is None else output.memory[:, None], output.distribution

        def compute_continuous_actions(mean: jax.Array, log_std: Array, normal_noise: Array) -> list[Array]:
            sampled = Distribution(mean, log_std, ()).reparameterize(normal_noise)
            return [scale_continuous_action(spec, policy.squash_action(values)) for values in (sampled, mean)]

        def compute_expected_outputs(
            params: PolicyParams, batch: ValidationBatch
        ) -> tuple[Array, tuple[jax.Array, ...], jax.Array | None]:
            with jax.default_matmul_precision("highest"):  # A GPU's default, TF32, has errors near TOLERANCE.
                distribution, memory, _ = policy.get_distribution(
                    params, batch.observations, batch.masks, RecurrentInput(batch.memory)
                )
            return scale_continuous_action(spec, policy.squash_action(distribution.mean)), distribution.logits, memory

        example_params = policy.init_params(np.random.default_rng(0))
        self._network_jaxpr, (_, distribution) = jax.make_jaxpr(run_network, return_shape=True)(
            policy.layout.unpack(example_params.weights),
            example_params.normalizer,
            tuple(create_placeholder(*sensor.shape) for sensor in spec.sensors),
            create_placeholder(spec.choices),
            create_placeholder(1, policy.recurrent_state_size),
        )
        self._logit_shapes = [logits.shape for logits in distribution.logits]
        self._continuous_jaxpr = jax.make_jaxpr(compute_continuous_actions)(
            distribution.mean, distribution.log_std, distribution.mean
        )
        self._discrete_jaxpr = jax.make_jaxpr(lambda choices: offset_discrete_action(spec, choices))(
            create_placeholder(len(spec.branches), dtype=jnp.int32)
        )
        self._compute_expected_outputs = jax.jit(compute_expected_outputs)

    def export(self, params: PolicyParams, metadata: Mapping[str, object], batch: ValidationBatch) -> Model:
        """Return the model. Raise GreenroomError if its outputs on `batch` differ from the policy's."""
        model = Model(self._serialize_model(jax.tree.map(np.asarray, params), metadata))
        if batch.memory is None:
            batch = batch._replace(memory=self._policy.init_recurrent_state(len(batch.masks)))
        self._verify_model(model, params, batch)
        return model

    def _serialize_model(self, params: PolicyParams, metadata: Mapping[str, object]) -> bytes:
        model = helper.make_model(
            self._build_graph(params),
            opset_imports=[helper.make_opsetid("", model_format.OPSET)],
            ir_version=model_format.IR_VERSION,
            producer_name="greenroom",
        )
        add_entity_layout_nodes(model.graph, self._spec)
        spaces = {"observation": self._spaces.observation, "action": self._spaces.action}
        stored_metadata = {"format": model_format.METADATA_FORMAT, "spaces": spaces, **metadata}
        helper.set_model_props(model, {model_format.METADATA_KEY: json.dumps(stored_metadata)})
        content: bytes = model.SerializeToString()
        return content

    def _build_graph(self, params: PolicyParams) -> onnx.GraphProto:
        spec, memory_size = self._spec, self._policy.recurrent_state_size
        sensors = {model_format.get_observation_name(index): sensor for index, sensor in enumerate(spec.sensors)}
        largest_input = max(sensors, key=lambda name: sensors[name].size)
        graph = Graph(largest_input, sensors[largest_input].size)
        inputs = [_describe_tensor(name, "batch", *sensor.shape) for name, sensor in sensors.items()]
        weights = jax.tree.leaves((self._policy.layout.unpack(params.weights), params.normalizer))
        memory, mean, log_std, *logits = convert_jaxpr(
            graph, self._network_jaxpr, *weights, *sensors, model_format.MASKS, model_format.MEMORY_IN
        )

        def add_constant_output(name: str, initializer_name: str, values: Sequence[object]) -> ValueInfoProto:
            # An initializer followed by an Identity is the form that all of Unity's runtimes recognize.
            array = np.array(values, np.float32)
            graph.add_node("Identity", graph.add_constant(array, initializer_name), output=name)
            return _describe_tensor(name, *array.shape)

        def add_output(name: str, value: Value, *shape: int, dtype: int = TensorProto.FLOAT) -> ValueInfoProto:
            return _describe_tensor(graph.add_node("Identity", value, output=name), "batch", *shape, dtype=dtype)

        outputs = [
            add_constant_output(model_format.VERSION_NUMBER, "version_number.1", [model_format.VERSION]),
            add_constant_output(model_format.MEMORY_SIZE, "memory_size_vector", [memory_size]),
        ]
        if continuous_count := len(spec.continuous):
            normal_noise = graph.add_node("RandomNormalLike", mean, dtype=TensorProto.FLOAT)
            sampled, greedy = convert_jaxpr(graph, self._continuous_jaxpr, mean, log_std, normal_noise)
            outputs += [
                add_output(model_format.CONTINUOUS, sampled, continuous_count),
                add_constant_output(model_format.CONTINUOUS_SHAPE, "continuous_act_size_vector", [continuous_count]),
                add_output(model_format.GREEDY_CONTINUOUS, greedy, continuous_count),
            ]
        if branch_sizes := [branch.size for branch in spec.branches]:
            inputs.append(_describe_tensor(model_format.MASKS, "batch", spec.choices))
            sampled, greedy = self._add_discrete_actions(graph, logits)
            outputs += [
                add_output(model_format.DISCRETE, sampled, len(branch_sizes), dtype=TensorProto.INT64),
                add_constant_output(model_format.DISCRETE_SHAPE, "discrete_act_size_vector", [branch_sizes]),
                add_output(model_format.GREEDY_DISCRETE, greedy, len(branch_sizes), dtype=TensorProto.INT64),
            ]
        if memory_size:
            inputs.append(_describe_tensor(model_format.MEMORY_IN, "batch", 1, memory_size))
            outputs.append(add_output(model_format.MEMORY_OUT, memory, 1, memory_size))
        graph.remove_unused([output.name for output in outputs])
        return helper.make_graph(graph.nodes, "policy", inputs, outputs, graph.constants)

    def _add_discrete_actions(self, graph: Graph, grouped_logits: list[Value]) -> tuple[Value, Value]:
        """Return the sampled and the greedy choices. ONNX has its own random operators, so these are not traced."""
        sampled_groups, greedy_groups = [], []
        for logits, (_, branch_count, size) in zip(grouped_logits, self._logit_shapes, strict=True):
            flat_logits = graph.reshape(logits, (-1, size))
            log_probs = graph.add_node("Log", graph.add_node("Softmax", flat_logits, axis=1))
            sampled = graph.add_node("Multinomial", log_probs, dtype=TensorProto.INT64, sample_size=1)
            greedy = graph.add_node("ArgMax", flat_logits, axis=1, keepdims=1)
            sampled_groups.append(graph.reshape(sampled, (-1, branch_count)) if branch_count > 1 else sampled)
            greedy_groups.append(graph.reshape(greedy, (-1, branch_count)) if branch_count > 1 else greedy)

        def concatenate_and_offset(groups: list[Value]) -> Value:
            return convert_jaxpr(graph, self._discrete_jaxpr, graph.add_node("Concat", *groups, axis=1))[0]

        return concatenate_and_offset(sampled_groups), concatenate_and_offset(greedy_groups)

    def _verify_model(self, model: Model, params: PolicyParams, batch: ValidationBatch) -> None:
        expected_continuous, grouped_logits, expected_memory = jax.tree.map(
            np.asarray, self._compute_expected_outputs(params, batch)
        )
        action, memory = model.run(*batch)
        ranges = np.array([high - low for low, high in self._spec.continuous])
        max_errors = TOLERANCE * np.where(np.isfinite(ranges), ranges, 1 + np.abs(expected_continuous))
        is_match = (np.abs(action.continuous - expected_continuous) <= max_errors).all()
        if memory is not None:
            is_match &= np.allclose(memory[:, 0], expected_memory, TOLERANCE, TOLERANCE)
        branch_logits = [group[:, index] for group in grouped_logits for index in range(group.shape[1])]
        for logits, choices, branch in zip(branch_logits, action.discrete.T, self._spec.branches, strict=True):
            # Rounding can break a tie either way, so compare the chosen logit with the maximum, not the indices.
            chosen_logits, max_logits = logits[np.arange(len(logits)), choices - branch.start], logits.max(axis=1)
            is_match &= (max_logits - chosen_logits <= TOLERANCE * (1 + np.abs(max_logits))).all()
        if not is_match:
            raise GreenroomError(
                "The exported model's outputs differ from the trained policy's, so it was discarded. "
                "If training has diverged, reduce learning_rate; otherwise this is a bug in Greenroom."
            )


def select_validation_rows(rollout: ValidationBatch) -> ValidationBatch:
    """Select evenly spaced rows from `[time, columns, ...]`. Their number is fixed, so verification compiles once."""
    step_count, column_count = rollout.masks.shape[:2]
    flat_indices = np.arange(VALIDATION_ROW_COUNT) * (step_count * column_count) // VALIDATION_ROW_COUNT
    indices = np.divmod(flat_indices, column_count)
    batch: ValidationBatch = jax.tree.map(lambda values: np.asarray(values)[indices], rollout)
    return batch


def _describe_tensor(name: str, *shape: int | str, dtype: int = TensorProto.FLOAT) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, shape)
