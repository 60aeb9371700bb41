"""Distributions from which an environment parameter is sampled for each episode (domain randomization)."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from greenroom.core.fields import NonNegative, Number, SettingsModel
from greenroom.core.types import JsonObject

GAUSSIAN_CLIP_STDS = 3
"""Gaussian samples are clipped at this many standard deviations, so that their range can be checked before training."""


class OneOf(SettingsModel):
    """Settings with mutually exclusive fields. Fields that are None are omitted when serialized."""

    def _require_one_of(self, *names: str) -> None:
        if sum(getattr(self, name) is not None for name in names) != 1:
            raise ValueError(f"needs exactly one of: {', '.join(names)}")

    @model_serializer(mode="wrap")
    def _omit_null_fields(self, serialize: SerializerFunctionWrapHandler) -> JsonObject:
        return {name: value for name, value in serialize(self).items() if value is not None}


class Sampler(OneOf):
    """The distribution of one environment parameter."""

    value: Number | None = None
    """A constant (the `constant` sampler in ML-Agents)."""
    uniform: tuple[Number, Number] | None = None
    """Minimum and maximum of a uniform distribution (the `uniform` sampler in ML-Agents)."""
    gaussian: tuple[Number, NonNegative] | None = None
    """Mean and standard deviation of a Gaussian, clipped at 3 standard deviations (`gaussian` in ML-Agents)."""
    ranges: Annotated[tuple[tuple[Number, Number], ...], Field(min_length=1)] | None = None
    """Intervals whose union is sampled uniformly (the `multirangeuniform` sampler in ML-Agents)."""

    @model_validator(mode="after")
    def _validate_distribution(self) -> Self:
        self._require_one_of("value", "uniform", "gaussian", "ranges")
        if any(low > high for low, high in self.intervals):
            raise ValueError("is an impossible range: expected [low, high] with low <= high")
        return self

    @property
    def intervals(self) -> tuple[tuple[float, float], ...]:
        """The support of the distribution, as (low, high) pairs."""
        if self.gaussian:
            mean, half_width = self.gaussian[0], GAUSSIAN_CLIP_STDS * self.gaussian[1]
            return ((mean - half_width, mean + half_width),)
        return self.ranges or (self.uniform or (self.value or 0, self.value or 0),)

    @property
    def ends(self) -> tuple[float, float]:
        """The minimum and the maximum of the support."""
        return float(np.min(self.intervals)), float(np.max(self.intervals))

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Return independent samples with the shape `shape`."""
        if self.gaussian:
            return rng.normal(*self.gaussian, shape).clip(*self.ends)
        lows, highs = np.array(self.intervals).T
        lengths = highs - lows + 1e-30
        interval_indices = rng.choice(len(lows), shape, p=lengths / lengths.sum()) if len(lows) > 1 else 0
        return rng.uniform(lows[interval_indices], highs[interval_indices], shape)
