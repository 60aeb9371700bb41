"""Self-attention over entity sets. The result is one vector, independent of the entities' number and order."""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.types import Array
from greenroom.networks.fused_ops import FusedOp, jit_as_fused_op
from greenroom.networks.layers import Layer, dense, init_linear_layer, layer_norm

MAX_HEAD_COUNT = 4
MASKED_SCORE = -1e6


def apply_per_entity(entities: Array, layer: Layer) -> jax.Array:
    """Apply a dense layer to the last axis of `[batch, entities, size]`."""
    batch_size, entity_count, entity_size = entities.shape
    outputs = dense(entities.reshape(batch_size * entity_count, entity_size), *layer)
    return outputs.reshape(batch_size, entity_count, len(layer[1]))


@jit_as_fused_op(FusedOp("attention_softmax"))
def _attention_softmax(scores: jax.Array) -> jax.Array:
    """Normalize `[batch, heads, queries, keys]` over the keys."""
    return jax.nn.softmax(scores, axis=3)


class AttentionPooling(eqx.Module):
    """Residual multi-head self-attention, followed by a masked mean over the entities."""

    projections: tuple[Layer, ...]
    """Query, key, value and output."""

    def __init__(self, width: int, rng: np.random.Generator) -> None:
        self.projections = tuple(init_linear_layer(width, width, math.sqrt(0.125), rng) for _ in range(4))

    def __call__(self, entities: jax.Array, entity_mask: Array) -> jax.Array:
        """Pool `[batch, entities, width]` to `[batch, width]`.

        `entity_mask`, `[batch, entities]`, is 1.0 for an entity and 0.0 for padding. An empty set gives zeros.
        """
        batch_size, entity_count, width = entities.shape
        entities = layer_norm(entities)
        head_count = math.gcd(MAX_HEAD_COUNT, width)
        per_head_shape = batch_size, entity_count, head_count, width // head_count
        query, key, value = (
            apply_per_entity(entities, layer).reshape(per_head_shape).transpose(0, 2, 1, 3)
            for layer in self.projections[:3]
        )
        scores = jnp.einsum("bhqd,bhkd->bhqk", query, key) / math.sqrt(width)
        weights = _attention_softmax(scores + MASKED_SCORE * (1 - entity_mask.reshape(batch_size, 1, 1, entity_count)))
        attended = jnp.einsum("bhqk,bhkd->bhqd", weights, value).transpose(0, 2, 1, 3).reshape(entities.shape)
        outputs = layer_norm(entities + apply_per_entity(attended, self.projections[3]))
        return (outputs * entity_mask[:, :, None]).sum(axis=1) / (entity_mask.sum(axis=1, keepdims=True) + 1e-7)


class EntityEncoder(eqx.Module):
    """Embeds each entity together with the context, the features of the other sensors. All-zero rows are padding."""

    context_layer: Layer | None
    embeddings: tuple[tuple[Layer, Layer | None], ...]
    """For each entity set: the projection of an entity, and that of the context."""
    pooling: AttentionPooling

    def __init__(self, entity_sizes: Sequence[int], context_width: int, width: int, rng: np.random.Generator) -> None:
        self.context_layer = init_linear_layer(context_width, width, 1, rng) if context_width else None
        # A nonzero bias keeps layer normalization from discarding an entity's magnitude.
        self.embeddings = tuple(
            (
                (init_linear_layer(entity_size, width, 1, rng)[0], rng.normal(0, 0.5, width)),
                init_linear_layer(width, width, 1, rng) if context_width else None,
            )
            for entity_size in entity_sizes
        )
        self.pooling = AttentionPooling(width, rng)

    def __call__(self, entity_sets: Sequence[Array], context: jax.Array | None) -> jax.Array:
        """Encode sets of shape `[batch, entities, size]` as `[batch, width]`."""
        if context is not None and self.context_layer is not None:
            context = jax.nn.silu(dense(context, *self.context_layer))
        embedded = [
            jax.nn.silu(
                apply_per_entity(entities, entity_layer)
                + (0 if context is None or projection is None else dense(context, *projection)[:, None])
            )
            for entities, (entity_layer, projection) in zip(entity_sets, self.embeddings, strict=True)
        ]
        masks = [((entities * entities).sum(axis=2) > 0).astype(jnp.float32) for entities in entity_sets]
        return self.pooling(jnp.concatenate(embedded, axis=1), jnp.concatenate(masks, axis=1))
