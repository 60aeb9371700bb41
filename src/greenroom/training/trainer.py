"""Trains one seed of one behavior: evaluates, logs and checkpoints its updates when each is due."""

import dataclasses
import math
import time
from contextlib import suppress

import numpy as np

from greenroom.brains.model import Model
from greenroom.core.curriculum import Curriculum
from greenroom.core.errors import GreenroomError
from greenroom.core.types import JsonObject, PyTree
from greenroom.export.barracuda import upgrade_model
from greenroom.export.exporter import ValidationBatch, select_validation_rows
from greenroom.rollout.base import Collector, Learner
from greenroom.rollout.episode_runner import Evaluation
from greenroom.rollout.self_play import OpponentPool, SelfPlayState
from greenroom.training import serialization
from greenroom.training.behavior_setup import BehaviorSetup
from greenroom.training.callbacks import MetricsLogger
from greenroom.training.checkpoint import (
    REPLAY_PREFIX,
    Checkpoint,
    load_latest_checkpoint,
    rename_damaged_checkpoints,
    save_checkpoint,
)
from greenroom.training.config_layers import read_saved_settings
from greenroom.training.evaluation import EvaluationState, PolicySnapshot
from greenroom.training.metrics import MetricsWriter
from greenroom.training.run_directory import RunDirectory
from greenroom.training.statistics import TrainingStatistics
from greenroom.training.update_executor import UpdateResult, create_update_executor
from greenroom.utils.signals import EVALUATION_STOP_TIMEOUT, UPDATE_STOP_TIMEOUT, abandon_after_stop
from greenroom.utils.yaml_io import dump_yaml

CHECKPOINT_SECONDS = 45
CHECKPOINTS_PER_RUN = 10
MAX_BASELINE_PROGRESS = 0.2
"""Later training episodes never count as those of the untrained policy."""


class BehaviorTrainer:
    """The constructor reads the run directory when resuming, but nothing is written before `start`."""

    is_search_trial = False
    """Set by `auto`, whose time budget limits the steps. It changes only the advice of findings."""

    def __init__(
        self,
        setup: BehaviorSetup,
        learner: Learner,
        collector: Collector,
        curriculum: Curriculum,
        run_directory: RunDirectory,
        resume: bool,
        initial_checkpoint: Checkpoint | None = None,
        logger: MetricsLogger | None = None,
    ) -> None:
        """`initial_checkpoint` is another run's, from which only the weights and optimizer states are taken."""
        self.setup, self.learner, self.curriculum, self.run_directory = setup, learner, curriculum, run_directory
        self._collector, self._logger = collector, logger or MetricsLogger()
        self.executor = create_update_executor(learner, collector.can_overlap_updates)
        self.evaluator = setup.create_evaluator(learner)
        self.statistics = TrainingStatistics(first_returns=None if initial_checkpoint else [])
        self.validation_batch = setup.first_batch
        self.training_seconds = self.restored_seconds = 0.0
        self._saved_metrics: JsonObject | None = None
        self._first_evaluation: Evaluation | None = None
        self._needs_first_checkpoint = True
        if initial_checkpoint:
            tensors = initial_checkpoint.tensors
            self._restore_train_state({key: tensors[key] for key in tensors if not key.startswith(REPLAY_PREFIX)}, None)
        self.untrained_model = self.evaluator.best_model = self.export_model()
        if resume and (checkpoint := load_latest_checkpoint(run_directory.list_checkpoints())):
            self._restore_checkpoint(checkpoint)
            self._resume_evaluator()
        elif resume and run_directory.policy.exists():
            raise GreenroomError(
                f"{run_directory.checkpoints} holds no checkpoint, so the run cannot be resumed. Its models are "
                "unchanged. Start a new run in another directory."
            )
        else:
            self._first_evaluation = self._evaluate_model(self.untrained_model)
        learner.is_learning &= not self.is_finished

    @property
    def is_finished(self) -> bool:
        return self.evaluator.has_reached_threshold or self.learner.progress >= 1

    def start(self) -> None:
        self.write_settings()
        self.run_directory.inventory.remove_temporary_files()
        rename_damaged_checkpoints(self.run_directory, self.learner.step_count)
        self.metrics = MetricsWriter(self.run_directory, self.learner.step_count, self._saved_metrics)
        self._saved_progress = self._previous_progress = self.learner.progress
        self._saved_time = time.monotonic()
        if self._first_evaluation is not None:
            self._logger.write_row(self, self.evaluator.get_logged_evaluation(self._first_evaluation))
        if self.evaluator.state.resumed_returns:  # A worse model may replace it, since it cannot be measured again.
            path = self.run_directory.path / f"before-resume-{self.evaluator.state.best_step}.onnx"
            self.run_directory.write_file(path, self.evaluator.best_model.content)
        if self._needs_first_checkpoint:
            self.save_checkpoint()

    def write_settings(self) -> None:
        config = self.setup.config.replace_run_settings(seed=self.learner.seed, seeds=1, steps=self.learner.step_budget)
        self.run_directory.write_settings(self.setup.target.name, dump_yaml(config.to_dict()))

    def switch_to_inference(self, temporary_directory: RunDirectory) -> None:
        """Act without learning and without a budget, and write only to `temporary_directory`."""
        self.run_directory, self._saved_metrics, self._first_evaluation = temporary_directory, None, None
        self.learner.is_learning, self.learner.step_budget, self.evaluator.reward_threshold = False, 2**62, None

    def record_update(self, result: UpdateResult) -> dict[str, float] | None:
        """Evaluate, log and save, each if it is due. Return the new row of metrics, if there is one."""
        evaluator = self.evaluator
        self._record_statistics(result)
        previous_best, model, evaluation, row = evaluator.best_model, None, None, None
        if self.is_finished or evaluator.is_due():
            model = self.export_model(candidate := evaluator.get_candidate())
            # A collector with a state resumes bit for bit, which needs every evaluation.
            with abandon_after_stop(math.inf if self._collector.get_state() else UPDATE_STOP_TIMEOUT):
                evaluation = self._evaluate_model(model)
            model = None if candidate else model
        if self._logger.is_row_due(self, evaluation is not None and evaluator.is_independent_of_training):
            row = self._logger.write_row(self, evaluator.get_logged_evaluation(evaluation))
        has_new_best = evaluator.best_model is not previous_best and evaluator.is_independent_of_training
        if self.is_finished or has_new_best or self._is_checkpoint_due():
            self.save_checkpoint(model)
        self._previous_progress = self.learner.progress
        self.learner.is_learning &= not self.is_finished
        return row

    def discard_scores(self) -> None:
        """Stop comparing training returns with earlier ones, because the task has changed."""
        if not self.is_finished:
            self.evaluator.discard_scores()
            self.statistics.discard_returns()

    def export_model(self, policy: PolicySnapshot | None = None) -> Model:
        """Export `policy`, by default the current one."""
        target = self.setup.target
        params, step_count = policy or (self.learner.state.policy, self.learner.step_count)
        metadata = {"target": target.name, "game": target.arguments, "steps": step_count}
        metadata |= {"evaluation_limit": self.setup.config.run.evaluation_limit}
        batch = select_validation_rows(self.validation_batch)
        return self.setup.exporter.export(params, metadata, batch)

    def save_checkpoint(self, latest_model: Model | None = None) -> Model:
        """The checkpoint is written first and contains the best model, so a kill between the files loses nothing."""
        learner, best_model, pool = self.learner, self.evaluator.best_model, self.learner.opponent_pool
        latest_model = latest_model or self.export_model()
        metadata = {
            "step_count": learner.step_count,
            "episode_count": learner.episode_count,
            "update_count": learner.update_count,
            "training_seconds": self.training_seconds,
            "evaluation": dataclasses.asdict(self.evaluator.state),
            "curriculum": self.curriculum.state,
            "metrics": self.metrics.get_state(),
            "statistics": dataclasses.asdict(self.statistics),
            "self_play": dataclasses.asdict(pool.state) if pool else None,
            "settings": self.setup.config.to_dict(),
        }
        arrays = {
            "train_state": learner.algorithm.get_checkpoint_state(learner.state),
            "collector": self._collector.get_state(),
            "opponents": pool and {"snapshots": pool.snapshots, "early_snapshots": pool.early_snapshots},
            "best_model": np.frombuffer(best_model.content, np.uint8),
        }
        self.executor.wait_for_replay_writes()
        save_checkpoint(
            self.run_directory, learner.step_count, Checkpoint(serialization.flatten_tree(arrays), metadata)
        )
        self.run_directory.write_file(self.run_directory.policy, best_model.content)
        self.run_directory.write_file(self.run_directory.last, latest_model.content)
        self._saved_progress, self._saved_time = learner.progress, time.monotonic()
        return latest_model

    def evaluate_after_stop(self, latest_model: Model) -> None:
        """Let the latest policy become the best. No checkpoint records this, so that training resumes exactly."""
        if self.evaluator.state.evaluated_step != self.learner.step_count:
            candidate = self.evaluator.get_candidate()
            with abandon_after_stop(EVALUATION_STOP_TIMEOUT):
                self._evaluate_model(self.export_model(candidate) if candidate else latest_model)
            self.run_directory.write_file(self.run_directory.policy, self.evaluator.best_model.content)

    def _record_statistics(self, result: UpdateResult) -> None:
        self._logger.record_update(result)
        learner, episodes, metrics, experience = self.learner, result.episodes, result.metrics, result.experience
        if experience is not None:
            self.validation_batch = ValidationBatch(experience.observations, experience.masks, experience.memory)
        scored_episodes = episodes
        if result.group_returns is not None and len(result.group_returns):
            metrics = metrics | {"group_return": float(result.group_returns.mean())}
            if learner.algorithm.uses_groups or self.evaluator.is_independent_of_training:
                scored_episodes = episodes._replace(returns=episodes.returns + result.group_returns)
            if self.evaluator.is_independent_of_training:  # Evaluations count group rewards, so training does too.
                episodes = scored_episodes
        self.evaluator.record_update(scored_episodes, has_new_policy=experience is not None)
        is_untrained = learner.update_count == (experience is not None)
        if is_untrained or learner.progress <= MAX_BASELINE_PROGRESS:
            agent_count = self.setup.target.capabilities.fixed_agent_count or learner.algorithm.agent_count
            self.statistics.record_first_returns(scored_episodes, is_untrained, agent_count)
        self.statistics.record(scored_episodes, experience, result.step_count)
        if self.curriculum.advance(episodes, learner.progress):
            self._collector.set_parameters(self.curriculum.current_lessons)
            self.discard_scores()
        self.metrics.add(episodes, metrics)

    def _evaluate_model(self, model: Model) -> Evaluation:
        evaluation = self.evaluator.evaluate_model(model)
        if self.evaluator.is_independent_of_training and self.setup.target.capabilities.is_shared:
            self._collector.restart(self.learner.update_count)
        return evaluation

    def _is_checkpoint_due(self) -> bool:
        """Looks one update ahead, so that a kill during the next one still loses less than one interval."""
        next_progress = 2 * self.learner.progress - self._previous_progress
        is_time = time.monotonic() - self._saved_time > CHECKPOINT_SECONDS
        return is_time or next_progress - self._saved_progress > 1 / CHECKPOINTS_PER_RUN

    def _restore_train_state(self, tensors: dict[str, np.ndarray], reinitialized_parts: set[str] | None) -> None:
        self.learner.state = serialization.restore_train_state(self.learner.state, tensors, reinitialized_parts)
        if self_play := self.setup.config.run.self_play:
            self.learner.opponent_pool = OpponentPool.create(self_play, self.learner.state.policy)

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        (tensors, metadata), learner = checkpoint, self.learner
        saved_settings = metadata.get("settings") or read_saved_settings(self.run_directory)
        reinitialized_parts = serialization.find_reinitialized_parts(saved_settings, self.setup.config.to_dict())
        self._restore_train_state(tensors, reinitialized_parts)
        has_models = self.run_directory.policy.exists() and self.run_directory.last.exists()
        self._needs_first_checkpoint = bool(reinitialized_parts - {"replay"}) or not has_models
        learner.step_count, learner.episode_count = metadata["step_count"], metadata["episode_count"]
        learner.update_count = metadata["update_count"]
        self.training_seconds = self.restored_seconds = metadata["training_seconds"]
        if (pool := learner.opponent_pool) and metadata["self_play"]:
            pool.state = SelfPlayState(**metadata["self_play"])
            templates: PyTree = {
                "snapshots": pool.snapshots * len(pool.state.snapshot_ratings),
                "early_snapshots": pool.early_snapshots * pool.state.early_snapshot_count,
            }
            opponents = serialization.restore_tree("opponents", templates, tensors)
            pool.snapshots, pool.early_snapshots = opponents["snapshots"], opponents["early_snapshots"]
        self._collector.set_state(serialization.restore_tree("collector", self._collector.get_state(), tensors))
        self.evaluator.best_model = self._load_model(tensors["best_model"].tobytes())
        self.evaluator.state = EvaluationState(**metadata["evaluation"])
        self.curriculum.state, self._saved_metrics = metadata["curriculum"], metadata["metrics"]
        self.statistics = TrainingStatistics(**metadata["statistics"])

    def _load_model(self, content: bytes) -> Model:
        return upgrade_model(Model(content)).attach(self.setup.target.spaces, self.setup.target.name)

    def _resume_evaluator(self) -> None:
        evaluator, path, newer_model = self.evaluator, self.run_directory.policy, None
        if path.is_file() and (content := path.read_bytes()) != evaluator.best_model.content:
            with suppress(GreenroomError):  # A damaged file is replaced from the checkpoint.
                if (model := self._load_model(content)).metadata.get("steps", 0) > evaluator.state.best_step:
                    newer_model = model
        if self.setup.target.behavior_names and evaluator.is_independent_of_training:
            # Each behavior keeps its latest model, and a score depends on the others', which are not restored yet.
            if newer_model:
                evaluator.best_model, evaluator.state.best_step = newer_model, newer_model.metadata["steps"]
        elif evaluator.resume(newer_model, self.export_model):
            self.statistics.discard_returns()
            self._needs_first_checkpoint = True
