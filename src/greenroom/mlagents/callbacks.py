"""What `mlagents-learn` does between updates, as callbacks of the training loop."""

import statistics

from greenroom.environments.unity.environment import UnityEnvironment
from greenroom.mlagents.config import Configuration
from greenroom.mlagents.curriculum import ParameterCurriculum
from greenroom.mlagents.results import ResultsDirectory
from greenroom.mlagents.translation import get_behavior_config
from greenroom.training.callbacks import Callback
from greenroom.training.trainer import BehaviorTrainer
from greenroom.training.update_executor import UpdateResult


class NumberedCheckpointCallback(Callback):
    """Keeps a numbered model and checkpoint at every `checkpoint_interval`, and at the end."""

    def __init__(
        self, configuration: Configuration, results: ResultsDirectory, curriculum: ParameterCurriculum
    ) -> None:
        self._configuration, self._results, self._curriculum = configuration, results, curriculum

    def on_update(self, trainer: BehaviorTrainer, result: UpdateResult) -> None:
        interval = get_behavior_config(self._configuration, trainer.run_directory.path.name).checkpoint_interval
        step_count = trainer.learner.step_count
        if step_count // interval > (step_count - result.step_count) // interval:
            trainer.save_checkpoint()
            self._save_numbered_copy(trainer)

    def on_stop(self, trainer: BehaviorTrainer) -> None:
        self._save_numbered_copy(trainer)

    def _save_numbered_copy(self, trainer: BehaviorTrainer) -> None:
        name, returns = trainer.run_directory.path.name, trainer.evaluator.state.recent_returns
        self._results.save_numbered_checkpoint(
            trainer.run_directory,
            trainer.learner.step_count,
            statistics.fmean(returns) if returns else None,
            get_behavior_config(self._configuration, name).keep_checkpoints,
        )
        if pool := trainer.learner.opponent_pool:
            self._results.status[name]["elo"] = pool.state.rating
        self._results.write_status(self._curriculum.state)


class CurriculumCallback(Callback):
    def __init__(
        self, curriculum: ParameterCurriculum, environment: UnityEnvironment, results: ResultsDirectory
    ) -> None:
        self._curriculum, self._environment, self._results = curriculum, environment, results
        self._trainers: dict[str, BehaviorTrainer] = {}

    def on_update(self, trainer: BehaviorTrainer, result: UpdateResult) -> None:
        name = trainer.run_directory.path.name
        self._trainers[name] = trainer
        if self._curriculum.advance(name, result.episodes, trainer.learner.progress, self._environment):
            self._results.write_status(self._curriculum.state)
            for affected_trainer in self._trainers.values():  # A lesson changes the game for every behavior.
                affected_trainer.discard_scores()
