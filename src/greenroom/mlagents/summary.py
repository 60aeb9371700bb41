"""Logs a behavior every `summary_freq` steps, with the console line and the TensorBoard tags of ML-Agents."""

import math
import time
from collections.abc import Callable, Mapping

import numpy as np

from greenroom.core.types import JsonObject
from greenroom.environments.unity.side_channels import Aggregation, Statistic
from greenroom.mlagents.config import BehaviorConfig
from greenroom.mlagents.curriculum import ParameterCurriculum
from greenroom.rollout.episode_runner import Evaluation
from greenroom.training.callbacks import MetricsLogger
from greenroom.training.metrics import LESSON_PREFIX, convert_to_tensorboard_tags
from greenroom.training.trainer import BehaviorTrainer
from greenroom.training.update_executor import UpdateResult
from greenroom.utils.yaml_io import dump_yaml

MAX_HISTOGRAM_VALUES = 100_000
MAX_STATISTIC_NAMES = 10_000


class SummaryLogger(MetricsLogger):
    def __init__(
        self,
        name: str,
        behavior: BehaviorConfig,
        curriculum: ParameterCurriculum,
        on_summary: Callable[[str], None],
        start_time: float,
        poll_statistics: Callable[[], None],
    ) -> None:
        """`poll_statistics` passes the game's new statistics to `add_statistic`."""
        self._name, self._behavior, self._curriculum = name, behavior, curriculum
        self._on_summary, self._start_time, self._poll_statistics = on_summary, start_time, poll_statistics
        self.has_started = False
        self._reset_window()

    def _reset_window(self) -> None:
        self._returns: list[float] = []
        self._group_returns: list[float] = []
        self._statistics: dict[str, tuple[int, float, int]] = {}
        self._histograms: dict[str, list[float]] = {}

    def record_update(self, result: UpdateResult) -> None:
        self.has_started = True
        self._poll_statistics()
        self._returns += result.episodes.returns.tolist()
        self._group_returns += [] if result.group_returns is None else result.group_returns.tolist()
        del self._returns[:-MAX_HISTOGRAM_VALUES], self._group_returns[:-MAX_HISTOGRAM_VALUES]

    def add_statistic(self, statistic: Statistic) -> None:
        name, value, aggregation = statistic
        if not math.isfinite(value) or (name not in self._statistics and len(self._statistics) >= MAX_STATISTIC_NAMES):
            return
        _, total, count = self._statistics.get(name, (aggregation, 0, 0))
        is_latest = aggregation == Aggregation.MOST_RECENT
        self._statistics[name] = (aggregation, value, 1) if is_latest else (aggregation, total + value, count + 1)
        if aggregation == Aggregation.HISTOGRAM and count < MAX_HISTOGRAM_VALUES:
            self._histograms.setdefault(name, []).append(value)

    def is_row_due(self, trainer: BehaviorTrainer, has_evaluation: bool) -> bool:
        interval, last_step = self._behavior.summary_freq, trainer.metrics.last_row_position[0]
        return trainer.is_finished or trainer.learner.step_count // interval > last_step // interval

    def write_row(self, trainer: BehaviorTrainer, evaluation: Evaluation | None) -> dict[str, float]:
        learner = trainer.learner
        rounded_step = learner.step_count - learner.step_count % self._behavior.summary_freq
        step = rounded_step if rounded_step > trainer.metrics.last_row_position[0] else learner.step_count
        lessons = {LESSON_PREFIX + name: index + 1 for name, index in self._curriculum.lesson_indices.items()}
        row = trainer.metrics.write_row(
            step, learner.episode_count, **self._get_row_values(trainer, evaluation) | lessons
        )
        trainer.metrics.write_events(step, self._create_summary_values(row, learner.algorithm.is_entropy_tuned))
        if step:
            self._on_summary(self._format_line(step, learner.is_learning, row.get("rating")))
        self._reset_window()
        return row

    def _format_line(self, step: int, is_training: bool, rating: float | None) -> str:
        parts = [self._name, f"Step: {step}", f"Time Elapsed: {time.perf_counter() - self._start_time:.3f} s"]
        if not self._returns:
            parts.append("No episode was completed since last summary")
        elif self._group_returns:
            parts.append(f"Mean Reward: {np.mean(self._returns):.3f}")
            parts.append(f"Mean Group Reward: {np.mean(self._group_returns):.3f}")
        else:
            parts += [f"Mean Reward: {np.mean(self._returns):.3f}", f"Std of Reward: {np.std(self._returns):.3f}"]
        parts += ["Training" if is_training else "Not Training", *([] if rating is None else [f"ELO: {rating:.3f}"])]
        return ". ".join(parts) + "."

    def _create_summary_values(self, row: Mapping[str, float], is_sac: bool) -> list[JsonObject]:
        from tensorboardX.summary import histogram

        scalars = convert_to_tensorboard_tags({name: value for name, value in row.items() if name != "score"})
        if "length" in row:
            extrinsic = self._behavior.reward_signals.extrinsic
            scalars["Environment/Episode Length"] = row["length"] - 1
            scalars["Policy/Extrinsic Reward"] = row["return"] * (extrinsic.strength if extrinsic else 1)
        if "policy_loss" in row and is_sac:
            scalars["Policy/Extrinsic Value"] = scalars.pop("Policy/Extrinsic Value Estimate")
        elif "policy_loss" in row:
            scalars["Losses/Policy Loss"] = abs(row["policy_loss"])
        scalars |= {f"Environment/Lesson Number/{name}": i for name, i in self._curriculum.lesson_indices.items()}
        for name, (aggregation, total, count) in self._statistics.items():
            scalars[name] = total if aggregation == Aggregation.SUM else total / count
        histograms = self._histograms | {
            "Environment/Cumulative Reward": self._returns,
            "Environment/Group Cumulative Reward": self._group_returns,
        }
        values: list[JsonObject] = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        for name, samples in histograms.items():
            if samples:
                values.append({"tag": f"{name}_hist", "histo": histogram("_", np.array(samples), 30).value[0].histo})
        return values


def write_hyperparameters(trainer: BehaviorTrainer, behavior: BehaviorConfig) -> None:
    from tensorboardX.summary import text

    lines = dump_yaml(behavior.model_dump(mode="json"), compact=False).splitlines()
    summary = text("Hyperparameters", "".join(f"\t{line}\n" for line in lines))
    trainer.metrics.write_events(trainer.learner.step_count, summary.value)
