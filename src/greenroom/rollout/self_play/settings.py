"""The `self_play` settings."""

import math
from typing import Annotated, Self

from pydantic import Field

from greenroom.core.fields import Count, Fraction, Number, SettingsModel


class SelfPlaySettings(SettingsModel):
    save_steps: Count = 20_000
    """Training steps between policy snapshots for the opponent pool (`save_steps` in ML-Agents)."""
    team_change: Count = 100_000
    """Training steps between changes of the learning team (`team_change` in ML-Agents)."""
    swap_steps: Count = 2000
    """Opponent steps between samples of a new opponent (`swap_steps` in ML-Agents)."""
    window: Annotated[Count, Field(le=1000)] = 10
    """Number of snapshots in the opponent pool (`window` in ML-Agents)."""
    latest_share: Fraction = 0.5
    """Probability that the opponent is the current policy (`play_against_latest_model_ratio` in ML-Agents)."""
    first_rating: Number = 1200
    """Initial Elo rating (`initial_elo` in ML-Agents)."""

    @classmethod
    def create_for_budget(cls, step_count: int) -> Self:
        """Return the defaults, with shorter intervals in a short run, so that every team learns."""
        defaults = cls()
        scale = min(1, step_count / (10 * defaults.team_change))
        names = ("save_steps", "team_change", "swap_steps")
        return defaults.model_copy(update={name: math.ceil(scale * getattr(defaults, name)) for name in names})
