"""The progress reports and the results that a run returns to its caller."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from greenroom.core.types import JsonObject

if TYPE_CHECKING:
    from greenroom.core.transition import Experience


@dataclass(frozen=True)
class Progress:
    stage: Literal["starting", "training", "saving", "scoring", "drawing"]
    fraction: float = 0
    steps: int = 0
    """Environment steps, over all seeds."""
    steps_per_second: float | None = None
    best: float | None = None
    """The best evaluation score so far."""
    rows: Sequence[Mapping[str, float]] = ()
    """The rows that have just been added to metrics.jsonl, one for each seed that added one."""
    counts_episodes: bool = False
    experience: "Experience | None" = None
    """The rollout of the latest update of the first unfinished seed."""


@dataclass(frozen=True, kw_only=True)
class EvaluationResult:
    score: float | None
    """The mean return. None only if the run was stopped before any scored episode had ended."""
    scored_on: str = "fresh episodes"
    """Fresh episodes use greedy actions, and were used for neither training nor model selection."""
    standard_error: float | None
    episodes: int
    success_rate: float | None
    cut_episodes: int
    """The number of episodes that were truncated at `evaluation_limit`."""
    steps: int
    seconds: float
    out: Path | None

    def to_json(self) -> JsonObject:
        values = dataclasses.asdict(self) | {"out": self.out and str(self.out)}
        return {
            name: value for name, value in values.items() if value is not None or name in ("score", "standard_error")
        }


@dataclass(frozen=True, kw_only=True)
class TrainingResult(EvaluationResult):
    """With several seeds, this describes the one whose policy was kept, and `seeds` holds them all."""

    out: Path
    steps_per_second: float
    """Throughput of collection and updates, without start-up, compilation or evaluation. Over all seeds."""
    seed: int
    best_step: int
    """The step at which the best policy was saved."""
    ended: Literal["budget", "until", "goal", "interrupted"]
    until: float | None = None
    findings: Mapping[str, str] = field(default_factory=dict)
    """Diagnostic messages, each a problem and its remedy, by name."""
    time: str | None = None
    """The shares of the training time spent on environment steps and on updates."""
    seeds: tuple["TrainingResult", ...] = ()
    behaviors: Mapping[str, "TrainingResult"] | None = None
    """Each behavior's result, if there are several. The other fields then describe the first."""

    @property
    def spread(self) -> dict[str, float]:
        """Statistics of the seeds' scores."""
        scores = [seed.score for seed in self.seeds if seed.score is not None]
        if not scores:
            return {}
        averages = {"mean": statistics.mean(scores), "median": statistics.median(scores)}
        return averages | {"deviation": statistics.stdev(scores), "min": min(scores), "max": max(scores)}

    def to_json(self) -> JsonObject:
        values = super().to_json()
        del values["seeds"]
        if self.behaviors:
            values["behaviors"] = {name: result.to_json() for name, result in self.behaviors.items()}
        if self.seeds:
            values |= {"seeds": [seed.to_json() for seed in self.seeds], "spread": self.spread}
        return values


@dataclass(frozen=True, kw_only=True)
class SearchResult(TrainingResult):
    """The best trial's run, with the score of its final evaluation and the duration of the whole search."""

    reached: bool
    """The lower bound of `interval` meets the goal. False if there was no goal."""
    goal: str | None
    interval: tuple[float, float]
    """The confidence interval of the score, or of the success rate if that is the goal."""
    confidence: float
    trial: int
    trials: int
    changes: Mapping[str, object]
    """The best trial's settings that differ from the defaults."""
    repeats: tuple[float, ...]
    """The score of those settings on each new seed."""


class TrainingInterrupted(KeyboardInterrupt):
    """Ctrl-C, raised again once the run has been saved and exported."""

    def __init__(self, result: TrainingResult) -> None:
        super().__init__(f"The run was saved in {result.out}.")
        self.result = result
