"""What a run records about its training episodes and observations, for its diagnosis."""

import math
from dataclasses import dataclass, field

import numpy as np

from greenroom.core.spec import EXTRINSIC_REWARD
from greenroom.core.transition import Episodes, Experience

MAX_TRACKED_ELEMENTS = 16
"""A larger observation counts as constant only if all of its elements are."""
MIN_SAMPLE_SIZE = 20
MAX_SAMPLE_SIZE = 500
"""The bounds on the number of episodes in a comparison with random play."""


@dataclass
class TrainingStatistics:
    """Tracks what has been constant so far. A checkpoint stores all fields. What has varied costs no more time."""

    steps: int = 0
    returns: list[float] = field(default_factory=list)
    """The minimum and the maximum."""
    rewards: list[float] = field(default_factory=list)
    """The minimum and the maximum, until they differ."""
    constant: dict[str, list[float | None]] = field(default_factory=dict)
    """By sensor index: the constant value of each tracked element, or None where it has varied."""
    first_returns: list[float] | None = None
    """The returns of the untrained policy. None if the run began with trained weights, or the task has changed."""
    last_returns: list[float] = field(default_factory=list)
    episode_count: int = 0
    """The episodes since the task last changed."""

    def discard_returns(self) -> None:
        self.first_returns, self.last_returns, self.returns, self.episode_count = None, [], [], 0

    def get_last_returns(self, fraction: float) -> list[float]:
        """Return the last `fraction` of the returns, within the bounds of the sample size."""
        return self.last_returns[-max(int(fraction * self.episode_count), MIN_SAMPLE_SIZE) :]

    def record_first_returns(self, episodes: Episodes, is_untrained: bool, agent_count: int) -> None:
        """Several episodes of each agent are needed even after an update, because the shortest ones end first."""
        first_returns = self.first_returns
        if first_returns is not None and (is_untrained or len(first_returns) < max(MIN_SAMPLE_SIZE, 3 * agent_count)):
            first_returns += episodes.returns[: MAX_SAMPLE_SIZE - len(first_returns)].tolist()

    def record(self, episodes: Episodes, experience: Experience | None, step_count: int) -> None:
        if len(episodes.returns):
            self.returns = _extend_range(self.returns, episodes.returns)
            self.last_returns = (self.last_returns + episodes.returns[-MAX_SAMPLE_SIZE:].tolist())[-MAX_SAMPLE_SIZE:]
            self.episode_count += len(episodes.returns)
        self.steps += step_count
        if experience is None:
            return
        is_first_update = not self.rewards
        if len(set(self.rewards)) < 2:
            self.rewards = _extend_range(self.rewards, np.asarray(experience.rewards[EXTRINSIC_REWARD]))
        for sensor_index, observations in enumerate(experience.observations):
            if math.prod(observations.shape) and (is_first_update or str(sensor_index) in self.constant):
                self._record_observations(str(sensor_index), np.asarray(observations))

    def _record_observations(self, sensor_key: str, observations: np.ndarray) -> None:
        """`observations` has shape `[time, agents, ...]`."""
        rows = observations.reshape(observations.shape[0] * observations.shape[1], -1)
        is_constant, first_row = rows.min(axis=0) == rows.max(axis=0), rows[0].astype(float)
        # It is normal for one pixel, or one element of a one-hot vector, to stay constant.
        if len(first_row) > MAX_TRACKED_ELEMENTS or np.isin(rows, (0, 1)).all():
            first_row = first_row[:MAX_TRACKED_ELEMENTS]
            is_constant = np.full(len(first_row), is_constant.all())
        previous_values = self.constant.pop(sensor_key, first_row.tolist())
        constant_values = [
            value if is_element_constant and value == previous else None
            for value, is_element_constant, previous in zip(
                first_row.tolist(), is_constant, previous_values, strict=True
            )
        ]
        if any(value is not None for value in constant_values):
            self.constant[sensor_key] = constant_values


def _extend_range(bounds: list[float], values: np.ndarray) -> list[float]:
    return [min([*bounds, float(values.min())]), max([*bounds, float(values.max())])]
