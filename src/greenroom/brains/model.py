"""The internal brain: inference on an exported model with ONNX Runtime. It does not import JAX."""

import json
import os
from typing import Any, Self

import numpy as np

from greenroom.brains.base import Brain
from greenroom.core import model_format
from greenroom.core.errors import GreenroomError
from greenroom.core.spaces import Spaces
from greenroom.core.spec import Action, Bounds, Branch, Sensor, Spec
from greenroom.core.turn import Requests
from greenroom.core.types import Array, JsonObject, Observations

# ONNX Runtime's official builds send telemetry to Microsoft unless this is set before the import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

onnxruntime.disable_telemetry_events()


class Model(Brain):
    """A trained policy. `act` takes and returns values in the environment's format."""

    def __init__(self, content: bytes, name: str = "the model") -> None:
        """`content` is a serialized ONNX model. `name` is for error messages."""
        self.content = content
        self.name = name
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Idle threads spin, which would slow the environment.
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
            raise GreenroomError(
                f"{name} is corrupt or is not an ONNX model ({str(error).strip():.200}). Use a run's policy.onnx."
            ) from None
        self.inputs = {tensor.name: tensor for tensor in self._session.get_inputs()}
        self.outputs = {tensor.name: tensor for tensor in self._session.get_outputs()}
        try:
            self.metadata = self._read_metadata()
            stored_spaces = self.metadata.get("spaces")
            self.spaces = Spaces(**stored_spaces) if stored_spaces else Spaces.from_spec(self._infer_spec())
        except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            raise GreenroomError(f"The metadata of {name} is corrupt ({error!r}). Export the model again.") from None
        self.spec = self.spaces.spec
        self.has_memory = model_format.MEMORY_IN in self.inputs
        self._rng = np.random.default_rng()
        self._memory_by_slot: dict[int, np.ndarray] = {}
        self._observation_names = [model_format.get_observation_name(index) for index in range(len(self.spec.sensors))]

        self._sampled_output_names: list[str] = []
        greedy_output_names = []
        if self.spec.continuous:
            self._sampled_output_names.append(model_format.CONTINUOUS)
            greedy_output_names.append(model_format.GREEDY_CONTINUOUS)
        if self.spec.branches:
            self._sampled_output_names.append(model_format.DISCRETE)
            greedy_output_names.append(model_format.GREEDY_DISCRETE)
        self.is_greedy = self.outputs.keys() >= set(greedy_output_names)
        """False for an older ML-Agents file, which has no deterministic outputs and is always sampled."""
        self._greedy_output_names = greedy_output_names if self.is_greedy else self._sampled_output_names

    def _read_metadata(self) -> JsonObject:
        properties = self._session.get_modelmeta().custom_metadata_map
        metadata: JsonObject = json.loads(properties.get(model_format.METADATA_KEY, "{}"))
        if metadata.get("format", 0) > model_format.METADATA_FORMAT:
            raise GreenroomError(f"{self.name} was exported by a newer Greenroom. Upgrade Greenroom to open it.")
        return metadata

    def _infer_spec(self) -> Spec:
        """Derive the spec from the graph, for a file from another trainer, which has no Greenroom metadata."""
        names = [model_format.get_observation_name(index) for index in range(len(self.inputs))]
        sensors = tuple(Sensor(name, tuple(self.inputs[name].shape[1:])) for name in names if name in self.inputs)
        shape_names = [
            name for name in (model_format.CONTINUOUS_SHAPE, model_format.DISCRETE_SHAPE) if name in self.outputs
        ]
        if not sensors or not shape_names:
            raise GreenroomError(
                f"{self.name} is not a policy in ML-Agents' version 3 format: it lacks the input obs_0 or the "
                "action outputs. Use a model exported by Greenroom or by a current ML-Agents release."
            )
        sizes = {name: values.ravel().astype(int).tolist() for name, values in self.run_on_zeros(shape_names).items()}
        continuous = (Bounds(),) * sum(sizes.get(model_format.CONTINUOUS_SHAPE, []))
        return Spec(sensors, continuous, tuple(map(Branch, sizes.get(model_format.DISCRETE_SHAPE, []))))

    def attach(self, spaces: Spaces, environment_name: str = "the environment") -> Self:
        if not self.spec.fits(spaces.spec):
            raise GreenroomError(
                f"{self.name} does not fit {environment_name}.\n"
                f"  The model {self.spec}.\n  The environment {spaces.spec}.\n"
                "Use the environment that it was trained on, with the same --set game.NAME=VALUE arguments."
            )
        return self

    def act(self, observation: object, mask: object = None) -> Any:
        """Return the greedy action for one observation.

        `mask` is the environment's `info["action_mask"]` or `action_masks()`. One in the observation is always applied.
        """
        observations = self.spaces.encode([observation])
        action = self.compute_actions(observations, self.spaces.encode_masks([mask], observations))
        return self.spaces.decode(action)[0]

    def reset(self) -> None:
        """Reset the recurrent state. Call this at the start of each episode."""
        self.reset_recurrent_state()

    def reseed(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def reset_recurrent_state(self, slots: list[int] | None = None) -> None:
        for slot in list(self._memory_by_slot) if slots is None else slots:
            self._memory_by_slot.pop(slot, None)

    def decide(self, requests: Requests) -> Action:
        if len(requests.slots):
            return self.compute_actions(requests.observations, requests.masks, slots=requests.slots)
        return Action(np.zeros((0, len(self.spec.continuous)), np.float32), np.zeros((0, len(self.spec.branches)), int))

    def compute_actions(
        self, observations: Observations, masks: Array, greedy: bool = True, slots: np.ndarray | None = None
    ) -> Action:
        """Return a batch of actions. The recurrent state is stored by slot; `slots` defaults to the row indices."""
        if not self.has_memory:
            return self.run(observations, masks, None, greedy)[0]
        row_slots = range(len(masks)) if slots is None else slots.tolist()
        initial_memory = np.zeros(self.inputs[model_format.MEMORY_IN].shape[1:], np.float32)
        memory = np.stack([self._memory_by_slot.get(slot, initial_memory) for slot in row_slots])
        action, next_memory = self.run(observations, masks, memory, greedy)
        assert next_memory is not None
        self._memory_by_slot |= zip(row_slots, next_memory, strict=True)
        return action

    def run(
        self, observations: Observations, masks: Array, memory: Array | None, greedy: bool = True
    ) -> tuple[Action, np.ndarray | None]:
        """Return the actions and the next recurrent state, `[batch, 1, memory_size]`, without storing it."""
        batch_size = len(masks)
        inputs = {
            name: sensor.to_model_input(values)
            for name, sensor, values in zip(self._observation_names, self.spec.sensors, observations, strict=True)
        }
        output_names = self._greedy_output_names if greedy else self._sampled_output_names
        if model_format.MASKS in self.inputs:
            inputs[model_format.MASKS] = masks.astype(np.float32)
        if noise_input := self.inputs.get(model_format.NOISE):
            noise_shape = batch_size, noise_input.shape[1]
            inputs[model_format.NOISE] = self._rng.standard_normal(noise_shape, np.float32)
        if memory is not None:
            inputs[model_format.MEMORY_IN] = memory.reshape(batch_size, *self.inputs[model_format.MEMORY_IN].shape[1:])
            output_names = [*output_names, model_format.MEMORY_OUT]
        try:
            outputs = self._session.run(output_names, inputs)
        except Exception as error:
            raise GreenroomError(
                f"{self.name} failed to run: {error!s:.200} Use `greenroom inspect` for details."
            ) from None
        next_memory = None if memory is None else outputs.pop()
        continuous = outputs[0] if self.spec.continuous else np.empty((batch_size, 0), np.float32)
        discrete = outputs[-1] if self.spec.branches else np.empty((batch_size, 0), np.int64)
        return Action(continuous, discrete), next_memory

    def run_on_zeros(self, output_names: list[str], batch_size: int = 1) -> dict[str, np.ndarray]:
        """Return the named outputs for all-zero inputs. Unity does this when it loads a model."""
        inputs = {
            name: np.zeros(
                [batch_size, *(size if isinstance(size, int) else 1 for size in tensor.shape[1:])], np.float32
            )
            for name, tensor in self.inputs.items()
        }
        try:
            return dict(zip(output_names, self._session.run(output_names, inputs), strict=True))
        except Exception as error:
            raise GreenroomError(f"{self.name} failed to run on a batch of {batch_size}: {error!s:.200}") from None
