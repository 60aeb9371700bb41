"""The hooks through which a command changes what the training loop logs and saves."""

import math
from typing import TYPE_CHECKING

from greenroom.rollout.episode_runner import Evaluation
from greenroom.training.metrics import LESSON_PREFIX, ROWS_PER_RUN, convert_to_tensorboard_tags
from greenroom.training.update_executor import UpdateResult

if TYPE_CHECKING:
    from greenroom.training.trainer import BehaviorTrainer


class Callback:
    def on_update(self, trainer: "BehaviorTrainer", result: UpdateResult) -> None:
        """Called after the trainer has recorded `result`, and also for the episodes of a finished behavior."""

    def on_stop(self, trainer: "BehaviorTrainer") -> None:
        """Called after the trainer's last checkpoint, also if an error ended training."""


class MetricsLogger:
    """Decides when a trainer writes a row of metrics, and what goes to TensorBoard."""

    def record_update(self, result: UpdateResult) -> None:
        pass

    def is_row_due(self, trainer: "BehaviorTrainer", has_evaluation: bool) -> bool:
        learner, (last_step, last_episode) = trainer.learner, trainer.metrics.last_row_position
        step_fraction = (learner.step_count - last_step) / learner.step_budget
        episode_fraction = (learner.episode_count - last_episode) / (learner.episode_budget or math.inf)
        return has_evaluation or trainer.is_finished or max(step_fraction, episode_fraction) >= 1 / ROWS_PER_RUN

    def write_row(self, trainer: "BehaviorTrainer", evaluation: Evaluation | None) -> dict[str, float]:
        learner = trainer.learner
        values = self._get_row_values(trainer, evaluation)
        row = trainer.metrics.write_row(learner.step_count, learner.episode_count, **values)
        scalars = [{"tag": tag, "simple_value": value} for tag, value in convert_to_tensorboard_tags(row).items()]
        trainer.metrics.write_events(learner.step_count, scalars)
        return row

    def _get_row_values(self, trainer: "BehaviorTrainer", evaluation: Evaluation | None) -> dict[str, float | None]:
        values: dict[str, float | None] = {"seconds": round(trainer.training_seconds, 4)}
        if evaluation and len(evaluation.episodes.returns):
            values |= {"score": evaluation.mean_return, "success_rate": evaluation.episodes.success_rate}
        return values | {LESSON_PREFIX + name: number for name, number in trainer.curriculum.lesson_numbers.items()}
