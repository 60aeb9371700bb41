"""The run directory of `train`: one trainer, or one nested run for each of several seeds or behaviors."""

import dataclasses
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack

from greenroom.brains.model import Model
from greenroom.environments.factory import Target, require_environment
from greenroom.rollout.base import ShouldStop
from greenroom.training.config import TrainingConfig
from greenroom.training.loop import (
    MapLoops,
    TrainingLoop,
    finish_training,
    list_trainers,
    measure_progress,
    run_training,
)
from greenroom.training.results import Progress, TrainingResult
from greenroom.training.run_directory import RunDirectory
from greenroom.training.trainer import BehaviorTrainer
from greenroom.utils.yaml_io import dump_yaml

logger = logging.getLogger(__name__)


class TrainingRun:
    def __init__(
        self,
        target: Target,
        config: TrainingConfig,
        run_directory: RunDirectory,
        loops: list[TrainingLoop],
        map_loops: MapLoops,
    ) -> None:
        self.target, self._config, self._run_directory = target, config, run_directory
        self._loops, self._map_loops, self._trainers = loops, map_loops, list_trainers(loops)
        self._published_model: Model | None = None

    @property
    def best_trainer(self) -> BehaviorTrainer:
        """The best seed by the evaluations. The final scores take no part in the selection."""
        return max(self._trainers, key=lambda trainer: trainer.evaluator.state.best_score)

    @property
    def exported_trainers(self) -> list[BehaviorTrainer]:
        return self._trainers if self.target.behavior_names else [self.best_trainer]

    def start(self, resume: bool, has_media: bool, resources: ExitStack) -> None:
        """Nothing is written or removed until the environment has been reset and the first policy has exported."""
        run_directory, has_behaviors = self._run_directory, bool(self.target.behavior_names)
        nested_runs = [
            trainer.run_directory for trainer in self._trainers if trainer.run_directory is not run_directory
        ]
        for nested_run in nested_runs:
            run_directory.check_nested_run(nested_run, has_media and has_behaviors)
        if unfinished_loop := next((loop for loop in self._loops if not loop.is_finished), None):
            unfinished_loop.warm_up()
        if not resume:
            run_directory.clear()
        elif unfinished_loop:
            run_directory.clear_media()
        elif run_directory.policy.exists() or has_behaviors:
            logger.warning("This run has already reached its %s, so there is nothing to train.", self._describe_limit())
        if nested_runs:
            run_directory.write_settings(self.target.name, dump_yaml(self._config.to_dict()))
        for nested_run in nested_runs:
            run_directory.inventory.add_nested_run(nested_run.path)
            resources.enter_context(nested_run.lock())
        for trainer in self._trainers:
            trainer.start()
            resources.callback(trainer.metrics.close)
        self._publish_best_models()

    def train(self, should_stop: ShouldStop, on_progress: Callable[[Progress], None]) -> None:
        def publish_and_report(progress: Progress) -> None:
            if self.target.behavior_names or self.best_trainer.evaluator.best_model is not self._published_model:
                self._publish_best_models()
            on_progress(progress)

        run_training(self._loops, should_stop, publish_and_report, self._map_loops)

    def finish(self, start_time: float) -> TrainingResult:
        results = finish_training(self._loops, start_time)
        self._publish_best_models()
        if len(results) == 1:
            return results[self.best_trainer]
        if self.target.behavior_names:
            behaviors = {name: results[trainer] for name, trainer in self._loops[0].trainers.items()}
            result = dataclasses.replace(results[self._trainers[0]], behaviors=behaviors)
        else:
            result = dataclasses.replace(results[self.best_trainer], seeds=tuple(results.values()))
        result = dataclasses.replace(
            result,
            out=self._run_directory.path,
            seconds=time.perf_counter() - start_time,
            steps_per_second=measure_progress(self._loops, [], []).steps_per_second or 0,
            ended=result.ended if all(loop.is_finished for loop in self._loops) else "interrupted",
        )
        self._run_directory.write_manifest(self.target.name, result.to_json())
        return result

    def _publish_best_models(self) -> None:
        """Give each behavior the others' best models to be evaluated with, or copy the best seed's to the top."""
        if self.target.behavior_names:
            models = {name: trainer.evaluator.best_model for name, trainer in self._loops[0].trainers.items()}
            require_environment(self.target).behavior_brains.update(models)
            return
        trainer, run_directory = self.best_trainer, self._run_directory
        self._published_model = trainer.evaluator.best_model
        if trainer.run_directory is not run_directory:
            run_directory.write_file(run_directory.policy, self._published_model.content)
            run_directory.write_file(run_directory.last, trainer.run_directory.last.read_bytes())

    def _describe_limit(self) -> str:
        run, trainer = self._config.run, self._trainers[0]
        if trainer.evaluator.has_reached_threshold:
            return f"until = {run.until:g} (remove that with --set until=null)"
        return f"steps = {run.steps:,}" if trainer.learner.step_count >= run.steps else f"episodes = {run.episodes}"
