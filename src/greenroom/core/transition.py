"""Fixed-shape batches of transitions, and the results of finished episodes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from greenroom.core.spec import EXTRINSIC_REWARD, LEFT_EARLY, Action
from greenroom.core.types import Array, Observations


class Teammates(NamedTuple):
    """The other members of an agent's group, `[..., teammates, ...]`, padded to a fixed count."""

    observations: Observations
    present: Array
    """bool `[..., teammates]`, false for padding."""
    action: Action | None = None


class Experience(NamedTuple):
    """Transitions, `[time, column, ...]`. A column is a concatenation of trajectory segments.

    The order of the fields is the layout of the replay buffer.
    """

    observations: Observations
    masks: Array
    """Action masks, bool `[..., choices]`, true where a value was allowed."""
    action: Action
    """As the policy sampled it: before clipping, scaling and each branch's `start`."""
    log_probabilities: Array
    """`[..., continuous + branches]`: one for each action dimension."""
    memory: Array | None
    """The recurrent state before this step, if the policy is recurrent."""
    teammates: Teammates | None
    """For algorithms with a centralized critic."""
    rewards: dict[str, Array]
    """By reward signal name."""
    next_observations: Observations
    """After an episode's last action, this is its final observation."""
    next_masks: Array
    terminal: Array
    """The episode terminated, so its value is not bootstrapped. False when it was truncated by a time limit."""
    is_segment_end: Array
    """The next time step belongs to another segment, so the GAE recursion restarts. True at truncations too."""
    next_teammates: Teammates | None = None


class Decisions(NamedTuple):
    """The fields of `Experience` that are known when the agents act."""

    observations: Observations
    masks: Array
    action: Action
    log_probabilities: Array
    memory: Array | None = None
    teammates: Teammates | None = None

    def to_experience(
        self, rewards: Array, next_observations: Observations, next_masks: Array, terminal: Array, is_segment_end: Array
    ) -> Experience:
        return Experience(*self, {EXTRINSIC_REWARD: rewards}, next_observations, next_masks, terminal, is_segment_end)


class Episodes(NamedTuple):
    """Finished episodes, one entry each."""

    returns: np.ndarray
    """Undiscounted sums of the environment's rewards, without shaping."""
    lengths: np.ndarray
    successes: np.ndarray
    """1 or 0, NaN where the environment does not report success, or `LEFT_EARLY`."""

    @staticmethod
    def concatenate(batches: "Iterable[Episodes]") -> "Episodes":
        empty = Episodes(np.zeros(0), np.zeros(0, np.int64), np.zeros(0))
        return Episodes(*map(np.concatenate, zip(empty, *batches, strict=True)))

    def select(self, indices: np.ndarray | slice) -> "Episodes":
        return Episodes(*(column[indices] for column in self))

    @property
    def success_rate(self) -> float | None:
        """None if no episode reports success or failure. Otherwise an episode that reports neither is a failure."""
        successes = self.successes[self.successes != LEFT_EARLY]
        return None if np.isnan(successes).all() else float(np.nan_to_num(successes).mean())
