"""Reward shaping: changes to the training reward in any environment. Reported returns never include them."""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from greenroom.core.errors import GreenroomError
from greenroom.core.fields import Integer, Number, SettingsModel
from greenroom.core.spec import Spec
from greenroom.core.types import Array, Observations


class Shaping(SettingsModel):
    """A shaping term that rewards the decrease in Euclidean distance from part of an observation to `goal`."""

    readings: Annotated[tuple[Annotated[Integer, Field(ge=0)], ...], Field(min_length=1)]
    """Indices, from 0, of the observation's components that the distance is measured on."""
    weight: Number
    """Reward for each unit by which the distance decreases."""
    sensor: Annotated[Integer, Field(ge=0)] = 0
    """Index, from 0, of the vector sensor that holds the components."""
    goal: tuple[Number, ...] | None = None
    """Target value of each component. By default all zeros."""

    @model_validator(mode="after")
    def _validate_goal_length(self) -> Self:
        if self.goal is not None and len(self.goal) != len(self.readings):
            raise ValueError("needs one number in goal for each of its readings")
        return self

    def compute_distance(self, observations: Observations) -> Array:
        components = observations[self.sensor][..., np.array(self.readings)]
        distance: Array = ((components - np.array(self.goal or 0, np.float32)) ** 2).sum(axis=-1) ** 0.5
        return distance


@dataclass(frozen=True)
class RewardShaping:
    """The run settings of the same names."""

    reward_on_terminal: float | None = None
    reward_on_limit: float | None = None
    shaping: tuple[Shaping, ...] = ()
    reward_scale: float = 1

    def check_spec(self, spec: Spec) -> None:
        """Raise if a shaping term refers to a sensor or a component that `spec` lacks."""
        for term in self.shaping:
            sensor = spec.sensors[term.sensor] if term.sensor < len(spec.sensors) else None
            if sensor is None or sensor.kind != "vector" or max(term.readings) >= sensor.size:
                raise GreenroomError(
                    f"shaping names readings {list(term.readings)} of sensor {term.sensor}, but the sensors are "
                    f"{spec.describe_sensors()}. Both indices start at 0, and the sensor must be a vector."
                )

    def shape_rewards(
        self, rewards: Array, observations: Observations, next_observations: Observations, terminal: Array, ended: Array
    ) -> Array:
        """Return the training rewards. This uses only arithmetic operators, so it works on NumPy and JAX arrays."""
        rewards = rewards * np.float32(self.reward_scale)
        truncated = ended & ~terminal
        for override, mask in ((self.reward_on_terminal, terminal), (self.reward_on_limit, truncated)):
            if override is not None:
                rewards = rewards * ~mask + np.float32(override) * mask
        for term in self.shaping:
            decrease = term.compute_distance(observations) - term.compute_distance(next_observations)
            rewards = rewards + np.float32(term.weight) * decrease
        return rewards
