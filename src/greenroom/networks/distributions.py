"""The action distribution (a diagonal Gaussian and one categorical per branch), action masking and action scaling."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.spaces import shrink_to_float32
from greenroom.core.spec import Action, Bounds, Spec
from greenroom.core.types import Array

# Finite, because Unity runs a model once with every choice masked.
MASKED_LOGIT = -1e8
_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution(NamedTuple):
    mean: jax.Array
    """`[batch, continuous]`, in normalized units: -1 and 1 are each action's bounds."""
    log_std: Array
    """`[continuous]`, or `[batch, continuous]` if it depends on the observation."""
    logits: tuple[jax.Array, ...]
    """Masked logits. Adjacent branches of equal size share one array, `[batch, branches, size]`."""

    def reparameterize(self, normal_noise: Array) -> jax.Array:
        """Transform standard normal noise into a sample of the Gaussian."""
        return self.mean + jnp.exp(self.log_std) * normal_noise

    def sample(self, noise: Array) -> Action:
        """Sample with `noise` from `draw_action_noise`. Discrete actions use the Gumbel-max trick."""
        widths = [self.mean.shape[1], *(math.prod(logits.shape[1:]) for logits in self.logits)]
        normal_noise, *gumbel_noises = split_columns(noise, widths)
        choices = [
            (logits + gumbel_noise.reshape(logits.shape)).argmax(axis=2)
            for logits, gumbel_noise in zip(self.logits, gumbel_noises, strict=True)
        ]
        continuous = self.reparameterize(normal_noise)
        return Action(continuous, jnp.concatenate([jnp.zeros((len(noise), 0), jnp.int32), *choices], axis=1))

    def log_probabilities(self, action: Action) -> jax.Array:
        """Return `[batch, continuous + branches]`. The components are independent, so their sum is the joint value."""
        z_scores = (action.continuous - self.mean) * jnp.exp(-self.log_std)
        log_probs = [-0.5 * z_scores**2 - self.log_std - _LOG_SQRT_TWO_PI]
        grouped_choices = split_columns(action.discrete, [logits.shape[1] for logits in self.logits])
        for logits, choices in zip(self.logits, grouped_choices, strict=True):
            is_chosen = choices[..., None] == jnp.arange(logits.shape[2])
            log_probs.append(jnp.where(is_chosen, jax.nn.log_softmax(logits), 0).sum(axis=2))
        return jnp.concatenate(log_probs, axis=1)

    def entropy(self, action_reach: float = 1, averaged: bool = False) -> jax.Array:
        """Return `[batch]`, in the network's output units, where the action bounds are at `action_reach`.

        The continuous actions' entropies are summed, or if `averaged` their mean is used.
        """
        continuous = (self.log_std + math.log(action_reach) + 0.5 + _LOG_SQRT_TWO_PI).sum(axis=-1)
        entropies: jax.Array = continuous / max(self.mean.shape[1] * averaged, 1) + self.branch_entropies().sum(axis=1)
        return entropies

    def branch_entropies(self) -> jax.Array:
        """Return the entropy of each categorical, `[batch, branches]`."""
        grouped_log_probs = map(jax.nn.log_softmax, self.logits)
        entropies = [-(jnp.exp(log_probs) * log_probs).sum(axis=2) for log_probs in grouped_log_probs]
        return jnp.concatenate([jnp.zeros((len(self.mean), 0)), *entropies], axis=1)

    def probabilities(self) -> jax.Array:
        """Return the probability of each choice of each branch, `[batch, choices]`."""
        probabilities = [jax.nn.softmax(logits).reshape(len(logits), -1) for logits in self.logits]
        return jnp.concatenate([jnp.zeros((len(self.mean), 0)), *probabilities], axis=1)


def one_hot(spec: Spec, discrete: Array) -> Array:
    """Encode `[..., branches]` as `[..., choices]`, with one 1.0 per branch."""
    branch_indices = np.repeat(np.arange(len(spec.branches)), [branch.size for branch in spec.branches])
    choice_indices = (discrete + spec.branch_offsets)[..., branch_indices]
    encoded: Array = (choice_indices == np.arange(spec.choices)).astype(np.float32)
    return encoded


def encode_action(spec: Spec, action: Action) -> jax.Array:
    """Return an action as a network input: continuous values clipped as for the environment, and choices one-hot."""
    limits = np.array([np.where(np.isfinite(bounds), (-1, 1), bounds) for bounds in spec.continuous], np.float32)
    return jnp.concatenate([jnp.clip(action.continuous, *limits.reshape(-1, 2).T), one_hot(spec, action.discrete)], -1)


def mask_logits(spec: Spec, logits: jax.Array, masks: Array) -> tuple[jax.Array, ...]:
    """Apply action masks to `[batch, choices]`, and group the result as `Distribution.logits`."""
    if not spec.branches:
        return ()
    allowed = masks.astype(jnp.float32)
    masked = logits * allowed + MASKED_LOGIT * (1 - allowed)
    runs = _run_length_encode(branch.size for branch in spec.branches)
    groups = split_columns(masked, [size * count for size, count in runs])
    return tuple(group.reshape(-1, count, size) for group, (size, count) in zip(groups, runs, strict=True))


def draw_action_noise(spec: Spec, rng: np.random.Generator, *batch_shape: int) -> np.ndarray:
    """Return `[*batch_shape, continuous + choices]`: standard normal noise, then Gumbel noise."""
    normal_noise = rng.standard_normal((*batch_shape, len(spec.continuous)), np.float32)
    if not spec.branches:
        return normal_noise
    return np.concatenate([normal_noise, rng.gumbel(size=(*batch_shape, spec.choices))], axis=-1, dtype=np.float32)


def scale_action(spec: Spec, action: Action) -> Action:
    """Convert a sampled action to the environment's units. Training, evaluation and export all use this."""
    return Action(scale_continuous_action(spec, action.continuous), offset_discrete_action(spec, action.discrete))


def unscale_action(spec: Spec, action: Action) -> Action:
    """Invert `scale_action`: the bounds become -1 and 1, and choices count from 0."""
    scalings = [_compute_scaling(bounds) for bounds in spec.continuous]
    scales = np.array([scaling.scale for scaling in scalings], np.float32)
    offsets = np.array([scaling.offset for scaling in scalings], np.float32)
    starts = np.array([branch.start for branch in spec.branches], np.int32)
    return Action((action.continuous - offsets) / np.where(scales, scales, 1), action.discrete - starts)


def scale_continuous_action(spec: Spec, continuous: Array) -> Array:
    """Clip `[batch, continuous]` and map it to each action's bounds."""
    if not spec.continuous:
        return continuous
    clip_ranges, scales, offsets = zip(*map(_compute_scaling, spec.continuous), strict=True)
    # ONNX's Clip takes one range, so adjacent actions with the same range are clipped together.
    runs = _run_length_encode(clip_ranges)
    groups = split_columns(continuous, [count for _, count in runs])
    clipped = [jnp.clip(group, *clip_range) for group, (clip_range, _) in zip(groups, runs, strict=True)]
    return jnp.concatenate(clipped, axis=1) * np.array(scales, np.float32) + np.array(offsets, np.float32)


def offset_discrete_action(spec: Spec, discrete: Array) -> Array:
    """Add each branch's `start` to `[batch, branches]`."""
    starts = np.array([branch.start for branch in spec.branches], np.int32)
    return discrete + starts if starts.any() else discrete


class _Scaling(NamedTuple):
    """The environment receives `clip(action, *clip_range) * scale + offset`."""

    clip_range: tuple[float | None, float | None]
    scale: float
    offset: float


def _compute_scaling(bounds: Bounds) -> _Scaling:
    """Choose values for which float32 rounding never gives an action outside `bounds`."""
    low, high = shrink_to_float32(*bounds)
    if np.isinf(low) and np.isinf(high):
        return _Scaling((None, None), 1, 0)
    if np.isinf(high):
        return _Scaling((-1, None), 1, float(low + 1 if (low + 1) - 1 >= low else np.nextafter(low + 1, high)))
    if np.isinf(low):
        return _Scaling((None, 1), 1, float(high - 1 if (high - 1) + 1 <= high else np.nextafter(high - 1, low)))
    center = low / 2 + high / 2
    scale = min(high - center, center - low)
    while center + scale > high or center - scale < low:
        scale = np.nextafter(scale, np.float32(0))
    return _Scaling((-1, 1), float(scale), float(center))


def _run_length_encode[T](values: Iterable[T]) -> list[tuple[T, int]]:
    return [(value, len(list(run))) for value, run in groupby(values)]


def split_columns(matrix: Array, widths: Sequence[int]) -> Iterator[jax.Array]:
    """Yield consecutive slices of axis 1, with the specified widths."""
    start = 0
    for width in widths:
        yield jax.lax.slice_in_dim(matrix, start, start + width, axis=1)
        start += width
