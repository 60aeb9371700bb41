"""The training loop of `train`, `learn` and `auto`: collect rollouts, update, record."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence

from greenroom.brains.model import Model
from greenroom.core.errors import EnvironmentClosedError, EnvironmentDisconnectedError, NotFiniteError
from greenroom.rollout.base import Collector, Learner, ShouldStop
from greenroom.training.callbacks import Callback
from greenroom.training.final_result import write_final_result
from greenroom.training.results import Progress, TrainingResult
from greenroom.training.trainer import BehaviorTrainer
from greenroom.training.update_executor import UpdateResult, compile_update, submit_jobs
from greenroom.utils.signals import UPDATE_STOP_TIMEOUT, abandon_after_stop

type Updates = list[tuple[BehaviorTrainer, UpdateResult]]
type MapLoops = Callable[[Callable[[TrainingLoop], Updates], Sequence[TrainingLoop]], Iterable[Updates]]

logger = logging.getLogger(__name__)


class TrainingLoop:
    """One collector, and a trainer for each of its behaviors. A run has one loop for each seed."""

    def __init__(
        self,
        collector: Collector,
        trainers: dict[str, BehaviorTrainer],
        callbacks: Sequence[Callback] = (),
        create_trainer: Callable[[str], BehaviorTrainer] | None = None,
    ) -> None:
        """`create_trainer` is called for a behavior that first appears during training."""
        self.trainers, self.callbacks = trainers, callbacks
        self._collector, self._create_trainer = collector, create_trainer
        self._learners = _LearnerCache(self._get_or_create_trainer)
        self._learners.update({name: trainer.learner for name, trainer in trainers.items()})
        self._active_trainers: list[BehaviorTrainer] = []
        self._last_saves: dict[BehaviorTrainer, tuple[tuple[int, int], Model]] = {}
        """By trainer: the step and update counts at its last `save_trainer`, and the model that it returned."""
        collector.restart(sum(learner.update_count for learner in self._learners.values()))

    @property
    def is_finished(self) -> bool:
        return bool(self.trainers) and all(trainer.is_finished for trainer in self.trainers.values())

    def warm_up(self) -> None:
        """Compile the rollout and the updates, so that an error shows before anything is written."""
        blank_experience, compile_jobs = self._collector.prepare_warm_up(self._learners)
        jobs = submit_jobs(compile_jobs)
        for name, experience in blank_experience.items():
            compile_update(self._learners[name], experience)
        for job in jobs:
            job.result()

    def collect_and_update(self, should_stop: ShouldStop) -> Updates:
        """Run until at least one behavior has a result to record. Loops of different seeds can do this in parallel."""
        updates: Updates = []
        with abandon_after_stop(UPDATE_STOP_TIMEOUT):
            while not updates and (rollouts := self._collector.collect_rollouts(self._learners, should_stop)):
                self._active_trainers = [trainer for trainer in self.trainers.values() if not trainer.is_finished]
                for name, rollout in rollouts.items():
                    trainer = self.trainers[name]
                    if trainer not in self._active_trainers:  # It only acts, for the behaviors that still train.
                        updates.append((trainer, UpdateResult(0, rollout.episodes, {}, None, rollout.group_returns)))
                    elif result := trainer.executor.run_update(rollout):
                        updates.append((trainer, result))
        return updates

    def record_updates(self, updates: Updates, seconds: float) -> list[dict[str, float]]:
        """Return the new rows of metrics."""
        rows = []
        for trainer in self._active_trainers:
            trainer.training_seconds += seconds
        for trainer, result in updates:
            if trainer in self._active_trainers and (row := trainer.record_update(result)):
                rows.append(row)
            for callback in self.callbacks:
                callback.on_update(trainer, result)
        return rows

    def save_trainer(self, trainer: BehaviorTrainer) -> Model:
        """Write a checkpoint at a stop, unless nothing has changed since the last stop. Return the latest model."""
        trainer.executor.finish_pending_update()
        counts = trainer.learner.step_count, trainer.learner.update_count
        if trainer not in self._last_saves or self._last_saves[trainer][0] != counts:
            latest_model = trainer.save_checkpoint()
            for callback in self.callbacks:
                callback.on_stop(trainer)
            self._last_saves[trainer] = counts, latest_model
        return self._last_saves[trainer][1]

    def _get_or_create_trainer(self, name: str) -> BehaviorTrainer:
        if name not in self.trainers and self._create_trainer:
            self.trainers[name] = self._create_trainer(name)
        return self.trainers[name]


class _LearnerCache(dict[str, Learner]):
    def __init__(self, get_trainer: Callable[[str], BehaviorTrainer]) -> None:
        self._get_trainer = get_trainer

    def __missing__(self, name: str) -> Learner:
        return self.setdefault(name, self._get_trainer(name).learner)


def run_training(
    loops: Sequence[TrainingLoop],
    should_stop: ShouldStop,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    map_loops: MapLoops = map,
) -> bool:
    """Train until every loop has finished or `should_stop()`. Return whether the user closed the game first.

    Any exception saves a checkpoint before it propagates, except after a NaN.
    """
    try:
        while (active_loops := [loop for loop in loops if not loop.is_finished]) and not should_stop():
            start_time = time.perf_counter()
            try:
                updates = list(map_loops(lambda loop: loop.collect_and_update(should_stop), active_loops))
            except EnvironmentDisconnectedError as error:
                _save_and_select_models(loops)
                error.wait_for_reconnection(should_stop)
                continue
            seconds = (time.perf_counter() - start_time) / len(active_loops)
            pairs = zip(active_loops, updates, strict=True)
            rows = [row for loop, loop_updates in pairs for row in loop.record_updates(loop_updates, seconds)]
            on_progress(measure_progress(loops, rows, updates[0]))
    except EnvironmentClosedError as error:
        logger.warning("%s", error)
        return True
    except NotFiniteError:
        raise
    except (Exception, KeyboardInterrupt, SystemExit):
        _save_after_error(loops)
        raise
    return False


def _save_after_error(loops: Sequence[TrainingLoop]) -> None:
    """A trainer that fails to save neither stops the others from saving nor hides the original error."""
    for loop in loops:
        for trainer in loop.trainers.values():
            try:
                loop.save_trainer(trainer)
            except Exception as error:
                logger.warning("%s keeps its previous checkpoint: %s", trainer.run_directory.path, error)


def finish_training(loops: Sequence[TrainingLoop], start_time: float) -> dict[BehaviorTrainer, TrainingResult]:
    """Save every trainer, then evaluate its best model on episodes that neither training nor model selection saw."""
    is_interrupted = not all(loop.is_finished for loop in loops)
    _save_and_select_models(loops)
    results = {}
    for trainer in list_trainers(loops):
        run = trainer.setup.config.run
        episode_count = min(run.final_episodes, run.evaluation_episodes) if is_interrupted else run.final_episodes
        results[trainer] = write_final_result(trainer, episode_count, start_time, len(loops[0].trainers) > 1)
    return results


def _save_and_select_models(loops: Sequence[TrainingLoop]) -> None:
    latest_models = {trainer: loop.save_trainer(trainer) for loop in loops for trainer in loop.trainers.values()}
    for trainer, latest_model in latest_models.items():
        trainer.evaluate_after_stop(latest_model)


def list_trainers(loops: Sequence[TrainingLoop]) -> list[BehaviorTrainer]:
    return [trainer for loop in loops for trainer in loop.trainers.values()]


def measure_progress(loops: Sequence[TrainingLoop], rows: list[dict[str, float]], updates: Updates) -> Progress:
    if not (trainers := list_trainers(loops)):
        return Progress("training")
    run, step_count = trainers[0].setup.config.run, sum(trainer.learner.step_count for trainer in trainers)
    # The behaviors of one loop train during the same seconds. Seeds divide the seconds between them.
    seconds = sum(max(trainer.training_seconds for trainer in loop.trainers.values()) for loop in loops)
    best_score = max(trainer.evaluator.state.best_score for trainer in trainers)
    return Progress(
        "training",
        fraction=sum(1 if trainer.is_finished else trainer.learner.progress for trainer in trainers) / len(trainers),
        steps=step_count,
        steps_per_second=step_count / seconds if seconds else None,
        best=best_score if best_score > -math.inf else None,
        rows=rows,
        experience=updates[0][1].experience if updates else None,
        counts_episodes=run.episodes is not None and run.agents == run.seeds == 1,
    )
