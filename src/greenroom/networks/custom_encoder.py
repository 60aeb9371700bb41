"""Adapts a user's Equinox module, the setting `encoder`, to a batched observation encoder."""

from collections.abc import Callable, Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.spec import Sensor
from greenroom.core.types import Array, PyTree


class CustomEncoder(eqx.Module):
    """The module takes one unbatched observation: an array, or for several sensors a dict of arrays by name."""

    weights: PyTree
    encode: Callable[..., jax.Array] = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def __init__(self, module_or_factory: object, sensors: Sequence[Sensor], rng: np.random.Generator) -> None:
        module = _create_module(module_or_factory, jax.random.key(rng.integers(2**31)))
        weights, static_fields = eqx.partition(eqx.nn.inference_mode(module), eqx.is_inexact_array)

        def encode(weights: PyTree, *observations: Array) -> jax.Array:
            by_name = {sensor.name: values for sensor, values in zip(sensors, observations, strict=True)}
            inputs = observations[0] if len(observations) == 1 else by_name
            return jnp.ravel(eqx.combine(weights, static_fields)(inputs))

        abstract_inputs = [jax.ShapeDtypeStruct(sensor.shape, jnp.float32) for sensor in sensors]
        try:
            abstract_output = jax.eval_shape(encode, weights, *abstract_inputs)
        except Exception as error:
            shapes = ", ".join(f"{sensor.name} {list(sensor.shape)}" for sensor in sensors)
            raise GreenroomError(
                f"The encoder {type(module).__name__} fails on one observation of {shapes}: {error!s:.300}\n"
                "It must take the observation as its only argument, with no batch axis, key or state, "
                "and return an array."
            ) from error
        self.weights = jax.tree.map(np.asarray, weights)
        self.encode = encode
        self.width = abstract_output.size

    def __call__(self, *batches: Array) -> jax.Array:
        return jax.vmap(lambda *observations: self.encode(self.weights, *observations))(*batches)


def _create_module(module_or_factory: object, key: jax.Array) -> eqx.Module:
    if isinstance(module_or_factory, str):
        raise GreenroomError(
            f"The settings name the encoder {module_or_factory:.80}, but a settings file cannot contain its code. "
            "Pass the module from Python: greenroom.train(..., encoder=...)."
        )
    module = module_or_factory
    if callable(module) and not isinstance(module, eqx.Module | Mapping):
        module = module(key)
    if not isinstance(module, eqx.Module):
        raise GreenroomError(
            f"Invalid encoder: expected an Equinox module, or a function from a random key to one, not {module!r:.60}."
        )
    return module
