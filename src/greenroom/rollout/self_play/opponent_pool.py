"""One behavior's policy snapshots, and their Elo ratings."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from greenroom.rollout.self_play.settings import SelfPlaySettings

if TYPE_CHECKING:
    from greenroom.networks.policy import PolicyParams

EARLY_SNAPSHOT_COUNT = 2
"""The fixed evaluation opponents: the untrained policy and the first snapshot."""


@dataclass
class SelfPlayState:
    """The ratings and counters of an `OpponentPool`. Checkpoints store these fields by name."""

    rating: float
    """The Elo rating of the current policy."""
    snapshot_ratings: list[float]
    """Oldest first."""
    early_snapshot_count: int = 1
    steps_since_snapshot: int = 0
    steps_since_team_change: int = 0
    learning_team: int | None = None


@dataclass
class OpponentPool:
    settings: SelfPlaySettings
    snapshots: "list[PolicyParams]"
    """The latest `settings.window` snapshots, oldest first."""
    early_snapshots: "list[PolicyParams]"
    state: SelfPlayState
    opponent: "PolicyParams | None" = None
    """Controls this behavior's agents on the teams that are not learning. None means the current policy."""
    opponent_index: int | None = None
    """The index of `opponent` in `snapshots`, if it is there."""
    wins_by_metric: dict[str, list[bool]] = field(default_factory=dict)
    """Whether each game since the last `pop_metrics` was won."""

    @staticmethod
    def create(settings: SelfPlaySettings, params: "PolicyParams") -> "OpponentPool":
        return OpponentPool(settings, [params], [params], SelfPlayState(settings.first_rating, [settings.first_rating]))

    @property
    def opponent_rating(self) -> float:
        return self.state.rating if self.opponent_index is None else self.state.snapshot_ratings[self.opponent_index]

    def add_snapshot(self, params: "PolicyParams") -> None:
        state, index = self.state, self.opponent_index
        dropped_count = max(len(self.snapshots) + 1 - self.settings.window, 0)
        self.snapshots = [*self.snapshots, params][dropped_count:]
        state.snapshot_ratings = [*state.snapshot_ratings, state.rating][dropped_count:]
        self.opponent_index = None if index is None or index < dropped_count else index - dropped_count
        self.early_snapshots = [*self.early_snapshots, params][:EARLY_SNAPSHOT_COUNT]
        state.steps_since_snapshot, state.early_snapshot_count = 0, len(self.early_snapshots)

    def sample_opponent(self, rng: np.random.Generator) -> None:
        uses_latest = rng.random() < self.settings.latest_share
        self.opponent_index = None if uses_latest else int(rng.integers(len(self.snapshots)))
        self.opponent = None if self.opponent_index is None else self.snapshots[self.opponent_index]

    def select_early_opponent(self, evaluation_index: int) -> None:
        self.opponent, self.opponent_index = self.early_snapshots[evaluation_index % len(self.early_snapshots)], None

    def pop_metrics(self) -> dict[str, float]:
        """Return the rating, and the win rates since the previous call."""
        wins_by_metric, self.wins_by_metric = self.wins_by_metric, {}
        return {"rating": self.state.rating} | {name: float(np.mean(wins)) for name, wins in wins_by_metric.items()}
