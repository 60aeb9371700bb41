"""Self-play: one team learns at a time, and snapshots of earlier policies control the other teams."""

from greenroom.rollout.self_play.league import League, SelfPlayBehavior
from greenroom.rollout.self_play.opponent_pool import OpponentPool, SelfPlayState
from greenroom.rollout.self_play.settings import SelfPlaySettings

__all__ = ["League", "OpponentPool", "SelfPlayBehavior", "SelfPlaySettings", "SelfPlayState"]
