"""Writes a run's metrics as rows of JSON and as TensorBoard events."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.transition import Episodes
from greenroom.core.types import JsonObject
from greenroom.training.run_directory import EVENTS_PATTERN, RunDirectory

ROWS_PER_RUN = 500
"""Updates are averaged into about this many rows, so that the file size does not grow with the run's length."""

LESSON_PREFIX = "lesson/"
_TENSORBOARD_TAGS = {
    "return": "Environment/Cumulative Reward",
    "length": "Environment/Episode Length",
    "training_success_rate": "Environment/Success Rate",
    "score": "Evaluation/Score",
    "success_rate": "Evaluation/Success Rate",
    "policy_loss": "Losses/Policy Loss",
    "value_loss": "Losses/Value Loss",
    "entropy": "Policy/Entropy",
    "learning_rate": "Policy/Learning Rate",
    "clip": "Policy/Epsilon",
    "entropy_weight": "Policy/Beta",
    "value": "Policy/Extrinsic Value Estimate",
    "explained_variance": "Policy/Explained Variance",
    "kl": "Policy/KL Divergence",
    "clipped": "Policy/Clipped Share",
    "q1_loss": "Losses/Q1 Loss",
    "q2_loss": "Losses/Q2 Loss",
    "continuous_entropy_weight": "Policy/Continuous Entropy Coeff",
    "discrete_entropy_weight": "Policy/Discrete Entropy Coeff",
    "baseline": "Policy/Extrinsic Baseline Estimate",
    "baseline_loss": "Losses/Baseline Loss",
    "group_return": "Environment/Group Cumulative Reward",
    "curiosity_forward_loss": "Losses/Curiosity Forward Loss",
    "curiosity_inverse_loss": "Losses/Curiosity Inverse Loss",
    "curiosity_value": "Policy/Curiosity Value Estimate",
    "rnd_value": "Policy/Rnd Value Estimate",
    "gail_value": "Policy/Gail Value Estimate",
    "rnd_loss": "Losses/RND Loss",
    "gail_loss": "Losses/GAIL Loss",
    "gail_policy": "Policy/GAIL Policy Estimate",
    "gail_expert": "Policy/GAIL Expert Estimate",
    "gail_penalty": "Policy/GAIL Grad Mag Loss",
    "gail_beta": "Policy/GAIL Beta",
    "gail_kl": "Losses/GAIL KL Loss",
    "cloning_loss": "Losses/Pretraining Loss",
    "rating": "Self-play/ELO",
    "win_rate": "Self-play/Win Rate",
    "early_win_rate": "Self-play/Win Rate Against Early Opponents",
}


class MetricsWriter:
    def __init__(self, run_directory: RunDirectory, step: int, saved_state: JsonObject | None) -> None:
        """`saved_state` is the result of `get_state()` at `step`. Rows that were written after it are dropped."""
        # tensorboardX's SummaryWriter starts a thread, and chooses a file name that the inventory cannot list first.
        from tensorboardX import RecordWriter

        self._totals: dict[str, list[float]] = dict(saved_state["totals"]) if saved_state else {}
        """The sum and the count of each metric since the last row."""
        self.last_row_position: tuple[int, int] = tuple(saved_state["written_at"]) if saved_state else (0, 0)
        """The step count and the episode count of the last row."""
        events_path = run_directory.path / EVENTS_PATTERN.replace("*", f"{time.time_ns()}.greenroom")
        run_directory.inventory.add_files(run_directory.metrics, events_path)
        self._rows_file = run_directory.metrics.open("ab")
        self._rows_file.truncate(min(saved_state["bytes"] if saved_state else 0, self._rows_file.tell()))
        self._rows_file.seek(0, os.SEEK_END)

        self._event_writer = RecordWriter(str(events_path.absolute()))
        self._write_event(file_version="brain.Event:2")
        # TensorBoard purges the events of earlier files from this step on.
        self._write_event(step=step + 1 if saved_state else 0, session_log={"status": "START"})

    def add(self, episodes: Episodes, update_metrics: Mapping[str, float]) -> None:
        """Accumulate values for the means of the next row."""
        sums = {name: (value, 1) for name, value in update_metrics.items()}
        if episode_count := len(episodes.returns):
            sums["return"] = float(episodes.returns.sum(dtype=np.float64)), episode_count
            sums["length"] = float(episodes.lengths.sum()), episode_count
            if (success_rate := episodes.success_rate) is not None:
                sums["training_success_rate"] = success_rate * episode_count, episode_count
        for name, (total, count) in sums.items():
            previous_total, previous_count = self._totals.get(name, [0, 0])
            self._totals[name] = [previous_total + total, previous_count + count]

    def write_row(self, step: int, episode_count: int, **values: float | None) -> dict[str, float]:
        """Write and return a row of `values` and of the means of everything added since the last row."""
        row: dict[str, float] = {"step": step, "episodes": episode_count}
        row |= {name: value for name, value in values.items() if value is not None}
        row |= {name: total / count for name, (total, count) in self._totals.items()}
        self._totals, self.last_row_position = {}, (step, episode_count)
        self._rows_file.write(json.dumps(row).encode() + b"\n")
        self._rows_file.flush()
        return row

    def write_events(self, step: int, summary_values: Iterable[object]) -> None:
        """Write TensorBoard `Summary.Value` messages, or dictionaries of their fields."""
        self._write_event(step=step, summary={"value": summary_values})

    def get_state(self) -> JsonObject:
        """Flush the events, and return what a checkpoint stores."""
        self._event_writer.flush()
        return {"bytes": self._rows_file.tell(), "totals": self._totals, "written_at": self.last_row_position}

    def close(self) -> None:
        self._rows_file.close()
        self._event_writer.close()

    def _write_event(self, **fields: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._event_writer.write(Event(wall_time=time.time(), **fields).SerializeToString())


def convert_to_tensorboard_tags(row: Mapping[str, float]) -> dict[str, float]:
    """Return the row's values by TensorBoard tag. The tags are those of ML-Agents where it has one."""
    scalars = {tag: row[name] for name, tag in _TENSORBOARD_TAGS.items() if name in row}
    lessons = {
        name.replace(LESSON_PREFIX, "Environment/Lesson Number/"): row[name] for name in row if LESSON_PREFIX in name
    }
    intrinsic_returns = {
        f"Policy/{name.capitalize()} Reward": row[f"{name}_reward"] * row["length"]
        for name in ("curiosity", "rnd", "gail")
        if f"{name}_reward" in row and "length" in row
    }
    return scalars | lessons | intrinsic_returns


def read_rows(path: Path) -> list[dict[str, float]]:
    """A last line without a newline is skipped: it is still being written, or a kill truncated it."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    try:
        return [{name: float(value) for name, value in json.loads(line).items()} for line in lines if line.strip()]
    except (ValueError, TypeError, AttributeError):
        raise GreenroomError(f"{path} is damaged. Remove the lines that are not a JSON object of numbers.") from None
