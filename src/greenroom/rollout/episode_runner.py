"""Runs whole episodes without training, for evaluation and for videos."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from greenroom.brains.base import Brain, derive_seed
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.core.transition import Episodes
from greenroom.core.turn import Turn
from greenroom.core.types import JsonObject
from greenroom.environments.base import Environment
from greenroom.rollout.camera_check import CameraCheck
from greenroom.rollout.episode_statistics import EpisodeStatistics
from greenroom.utils.seeding import draw_environment_seed
from greenroom.utils.signals import check_stop_timeout

MAX_EVALUATED_AGENTS = 4096


def _compute_standard_error(returns: np.ndarray) -> float | None:
    """The shift makes the result exactly 0 for equal returns, whose mean has a rounding error."""
    return float((returns - returns[0]).std(ddof=1) / np.sqrt(len(returns))) if len(returns) > 1 else None


class Evaluation(NamedTuple):
    episodes: Episodes
    truncated_count: int
    """Episodes that had not ended at the step limit. They count with their return so far."""

    @property
    def mean_return(self) -> float:
        return float(self.episodes.returns.mean()) if len(self.episodes.returns) else -np.inf

    def summarize(self) -> JsonObject:
        """Return the statistics under the keys that `--json` prints."""
        returns = self.episodes.returns
        return {
            "score": self.mean_return if len(returns) else None,
            "standard_error": _compute_standard_error(returns),
            "episodes": len(returns),
            "success_rate": self.episodes.success_rate,
            "cut_episodes": self.truncated_count,
        }


class EpisodeRunner:
    """Runs one episode in each of the first `agent_count` slots. Iterating steps the environment and yields each turn.

    Each agent counts once, however soon it finishes, so the result is not biased toward short episodes. Where agents
    join at different times, only those that join before the first episode ends are counted.
    """

    def __init__(self, brain: Brain, environment: Environment, agent_count: int, seed: int, step_limit: int) -> None:
        self._brain, self._environment, self._seed, self._step_limit = brain, environment, seed, step_limit
        self.is_playing = np.zeros(agent_count, bool)
        self.has_joined = np.zeros(agent_count, bool)
        self.episodes = Episodes(np.zeros(agent_count), np.zeros(agent_count, np.int64), np.full(agent_count, np.nan))
        """Indexed by slot."""
        self.step_count = 0
        self._statistics = EpisodeStatistics()

    @property
    def is_finished(self) -> bool:
        if not self.is_playing.any():
            return True
        if self.step_count < self._step_limit:
            return False
        # An agent need not request an action at every step, and may have stopped requesting them altogether.
        request_counts = self._statistics.request_counts[np.flatnonzero(self.is_playing)]
        return int(request_counts.min()) > self._step_limit or self.step_count > 100 * self._step_limit

    def __iter__(self) -> Iterator[Turn]:
        turn, can_join = self._environment.reset(self._seed, once=True)[DEFAULT_BEHAVIOR], True
        camera_check = CameraCheck(self._environment.specs[DEFAULT_BEHAVIOR])
        self._brain.reset_recurrent_state(None)
        self._brain.reseed(derive_seed(self._seed, "evaluated"))
        while True:
            if turn.abandoned is not None:
                abandoned = [slot for slot in turn.abandoned if slot < len(self.is_playing) and self.is_playing[slot]]
                self.is_playing[abandoned] = self.has_joined[abandoned] = False
            if finished := self._statistics.record_turn(turn):
                self._record_episodes(*finished)
                can_join &= not len(finished[0])
            if can_join:
                slots = turn.requests.slots[turn.requests.slots < len(self.is_playing)]
                self.is_playing[slots] = self.has_joined[slots] = True
                can_join = not self.has_joined.all()
            camera_check.check_frames(turn.requests)
            yield turn
            if self.is_finished:
                return
            check_stop_timeout()
            turn = self._environment.step({DEFAULT_BEHAVIOR: self._brain.decide_turn(turn)})[DEFAULT_BEHAVIOR]
            self.step_count += 1

    def _record_episodes(self, slots: np.ndarray, episodes: Episodes) -> None:
        is_counted = np.isin(slots, np.flatnonzero(self.is_playing))
        for column, values in zip(self.episodes, episodes.select(is_counted), strict=True):
            column[slots[is_counted]] = values
        self.is_playing[slots[is_counted]] = False

    def run(self) -> Evaluation:
        for _ in self:
            pass
        return self.get_evaluation()

    def get_evaluation(self) -> Evaluation:
        """Return the results so far. Episodes in progress count as truncated, and are written to `episodes` too."""
        active_slots = np.flatnonzero(self.is_playing)
        self.episodes.returns[active_slots] = self._statistics.returns[active_slots]
        self.episodes.lengths[active_slots] = self._statistics.request_counts[active_slots] - 1
        return Evaluation(self.episodes.select(self.has_joined), len(active_slots))


def evaluate_brain(
    brain: Brain, environment: Environment, episode_count: int, rng: np.random.Generator, step_limit: int
) -> Evaluation:
    """Run `episode_count` episodes, as many at a time as the environment allows."""
    batches: list[Evaluation] = []
    while episode_count > 0:
        agent_count = min(episode_count, MAX_EVALUATED_AGENTS)
        batches.append(EpisodeRunner(brain, environment, agent_count, draw_environment_seed(rng), step_limit).run())
        episode_count -= len(batches[-1].episodes.returns)
    return Evaluation(
        Episodes.concatenate(batch.episodes for batch in batches), sum(batch.truncated_count for batch in batches)
    )
