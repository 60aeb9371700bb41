"""What an environment reports about the agents of one behavior at each step.

Agents are addressed by slot: an index that stays the same throughout an agent's episode.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from greenroom.core.errors import create_not_finite_error
from greenroom.core.spec import Action
from greenroom.core.types import HostObservations


class Requests(NamedTuple):
    """Agents that request an action (`DecisionSteps` in ML-Agents). Actions are returned in the same order."""

    slots: np.ndarray
    observations: HostObservations
    rewards: np.ndarray
    """Accumulated since each agent's previous action. Ignored on the first step of an episode."""
    masks: np.ndarray
    """Action masks, bool `[agents, choices]`, true where a value is allowed."""
    group_rewards: np.ndarray | None = None
    """The reward of each agent's group. Training adds it to the agent's reward."""
    groups: np.ndarray | None = None
    """Group ids. Agents with the same nonzero id cooperate."""
    teams: np.ndarray | None = None
    """Team ids, for self-play."""


class Endings(NamedTuple):
    """Agents whose episode has just ended (`TerminalSteps` in ML-Agents)."""

    slots: np.ndarray
    observations: HostObservations
    rewards: np.ndarray
    terminal: np.ndarray
    """True where the episode terminated, and false where it was truncated by a time limit."""
    successes: np.ndarray
    group_rewards: np.ndarray | None = None
    masks: np.ndarray | None = None
    """Action masks of the final observations, bool `[agents, choices]`, which a truncation bootstraps from. Where they
    are unknown (None, or a row that allows nothing), the mask of the agent's last decision is used."""


class Turn(NamedTuple):
    """One behavior's result of an environment step. Endings come first: a slot can end and restart in one turn."""

    endings: Endings | None
    requests: Requests
    abandoned: np.ndarray | None = None
    """Slots whose episode stopped before this turn with no ending, because of a reset or a crash."""

    def select(self, is_selected: Callable[[np.ndarray], np.ndarray]) -> "Turn":
        """Return the turn of a subset of the agents. `is_selected` maps slots to a boolean mask."""
        endings, requests, abandoned = self
        return Turn(
            endings and select_agents(endings, is_selected(endings.slots)),
            select_agents(requests, is_selected(requests.slots)),
            abandoned,
        )

    @property
    def vacated_slots(self) -> list[int]:
        """Slots whose episode was abandoned or has ended."""
        return [
            slot
            for slots in (self.abandoned, self.endings and self.endings.slots)
            if slots is not None
            for slot in slots.tolist()
        ]


def select_agents[Batch: (Requests, Endings)](batch: Batch, indices: np.ndarray) -> Batch:
    """Return the rows of `batch` that `indices`, an index array or a boolean mask, selects."""
    observations = tuple(values[indices] for values in batch.observations)
    return type(batch)._make(
        [None if column is None else observations if isinstance(column, tuple) else column[indices] for column in batch]
    )


def merge_actions(is_first: np.ndarray, first: Action, second: Action) -> Action:
    """Interleave two batches of actions in request order. `is_first` marks the requests that `first` answers."""
    order = np.argsort(np.argsort(~is_first, kind="stable"))
    return Action(*(np.concatenate(parts)[order] for parts in zip(first, second, strict=True)))


def check_rewards(rewards: np.ndarray) -> np.ndarray:
    """Return `rewards`, or raise if one of them is not finite."""
    if not np.isfinite(rewards).all():
        raise create_not_finite_error("a reward")
    return rewards


def grow_table(table: np.ndarray, slots: np.ndarray, fill_value: int = 0) -> np.ndarray:
    """Return `table`, which is indexed by slot, extended with `fill_value` if any of `slots` is out of range."""
    if (required_length := slots.max(initial=-1) + 1) <= len(table):
        return table
    return np.concatenate([table, np.full((required_length, *table.shape[1:]), fill_value, table.dtype)])
