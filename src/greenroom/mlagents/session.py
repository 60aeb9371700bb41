"""Configures the training loop as `mlagents-learn` would: its game, results directory, lessons and summaries."""

import logging
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from greenroom.core.errors import GreenroomError, NotFiniteError
from greenroom.core.types import FloatOrder
from greenroom.distributed.ray_cluster import RayCluster
from greenroom.distributed.worker import WorkerFactory
from greenroom.environments.registry import get_unity_target_name
from greenroom.environments.unity.builds import require_program
from greenroom.environments.unity.environment import UnityEnvironment
from greenroom.environments.unity.player import EDITOR_PORT, FIRST_BUILD_PORT, LaunchConfig
from greenroom.environments.unity.side_channels import EngineConfig
from greenroom.mlagents import translation
from greenroom.mlagents.config import Configuration
from greenroom.mlagents.curriculum import ParameterCurriculum
from greenroom.mlagents.flags import LearnRequest
from greenroom.mlagents.results import ResultsDirectory, open_results_directory
from greenroom.training.results import TrainingResult

if TYPE_CHECKING:
    from greenroom.training.trainer import BehaviorTrainer

logger = logging.getLogger(__name__)


class LearnSession:
    def __init__(self, request: LearnRequest, on_summary: Callable[[str], None], resources: ExitStack) -> None:
        """Start the game. This imports no JAX, so that the caller can import it while the game loads."""
        self._request, self._on_summary, self._resources = request, on_summary, resources
        self._start_time, configuration = time.perf_counter(), request.configuration
        self._is_inference = configuration.checkpoint_settings.inference
        translation.check_configuration(configuration)
        self.results = open_results_directory(configuration.checkpoint_settings, not request.no_media, resources)
        seed = configuration.env_settings.seed
        self._seed = random.randrange(10_000) if seed == -1 else seed
        logger.debug("The seed is %d.", self._seed)
        self._curriculum = ParameterCurriculum(configuration, self._seed, self.results.get_saved_lessons())
        self._output = self.results
        if self._is_inference:  # It reads the run, and writes only to a temporary directory.
            self._output = ResultsDirectory(resources.enter_context(tempfile.TemporaryDirectory()), "inference")
            self._output.path.mkdir()
        create_worker = resources.enter_context(closing(RayCluster(request.ray))).create_worker if request.ray else None
        launch = _create_launch_config(configuration, self._seed, self._output.logs, request.float_order, create_worker)
        self._target_name = get_unity_target_name(launch.program)
        if launch.program:
            self._output.add_player_logs(configuration.env_settings.num_envs)
        self._environment = resources.enter_context(UnityEnvironment(launch))
        self._curriculum.send_parameters(self._environment)

    def prepare(self) -> None:
        """Wait for the game, and check every behavior that it starts with before anything is written or removed."""
        from greenroom.mlagents.callbacks import CurriculumCallback, NumberedCheckpointCallback
        from greenroom.mlagents.trainer_factory import TrainerFactory
        from greenroom.rollout.step_collector import StepCollector
        from greenroom.training.loop import TrainingLoop
        from greenroom.utils.xla import configure_jax

        self._resources.enter_context(configure_jax())
        configuration, environment = self._request.configuration, self._environment
        collector = StepCollector(environment, self._seed)
        environment.reset(self._seed)
        factory = TrainerFactory(
            self._request, self._target_name, environment, collector, self.results, self._seed, self._resources
        )

        def create_trainer(name: str) -> "BehaviorTrainer":
            return factory.create_trainer(name, self._curriculum, self._on_summary, self._start_time)

        trainers = {name: create_trainer(name) for name in environment.specs}
        if configuration.checkpoint_settings.force and not self._is_inference:
            self.results.clear()
        self._output.write_configuration(configuration)
        for trainer in trainers.values():
            self._start_trainer(trainer)
        callbacks = [
            NumberedCheckpointCallback(configuration, self._output, self._curriculum),
            CurriculumCallback(self._curriculum, environment, self._output),
        ]
        self._loop = TrainingLoop(
            collector,
            trainers,
            [] if self._is_inference else callbacks,
            lambda name: self._start_trainer(create_trainer(name)),
        )
        # Steps count as they are taken, so a resume needs new action noise even if no update has happened.
        collector.restart(sum(trainer.learner.step_count for trainer in trainers.values()))
        self._curriculum.log_current_lessons()

    def train(self, should_stop: Callable[[], bool]) -> bool:
        """Train until every behavior seen so far has finished. Return whether the user stopped the game first."""
        from greenroom.training.loop import run_training

        try:
            return run_training([self._loop], should_stop)
        except NotFiniteError:
            raise
        except GreenroomError:
            with suppress(GreenroomError, OSError):
                self.finish()  # Scoring does not need the game, so a run whose game failed still gets its results.
            raise

    def finish(self) -> dict[str, TrainingResult]:
        from greenroom.training.loop import finish_training

        self._environment.close()  # First, so that the Editor is not blocked while the run is saved.
        if self._is_inference or not (trainers := self._loop.trainers):
            return {}
        results = finish_training([self._loop], self._start_time)
        seconds = {name: trainer.training_seconds / len(trainers) for name, trainer in trainers.items()}
        self._output.write_timers(max(time.perf_counter() - self._start_time, sum(seconds.values())), seconds)
        return {name: results[trainer] for name, trainer in trainers.items()}

    def _start_trainer(self, trainer: "BehaviorTrainer") -> "BehaviorTrainer":
        from greenroom.mlagents.summary import write_hyperparameters

        name = trainer.run_directory.path.name
        if self._is_inference:
            trainer.switch_to_inference(self._output.get_behavior_run(name))
        self._output.root.inventory.add_nested_run(trainer.run_directory.path)
        trainer.start()
        self._resources.callback(trainer.metrics.close)
        write_hyperparameters(trainer, translation.get_behavior_config(self._request.configuration, name))
        return trainer


def _create_launch_config(
    configuration: Configuration,
    seed: int,
    log_directory: Path,
    float_order: FloatOrder,
    create_worker: WorkerFactory | None,
) -> LaunchConfig:
    env, engine = configuration.env_settings, configuration.engine_settings
    if not env.env_path and env.base_port not in (EDITOR_PORT, FIRST_BUILD_PORT):
        logger.warning("base_port = %d applies only to builds. The Editor uses port %d.", env.base_port, EDITOR_PORT)
    return LaunchConfig(
        program=require_program(env.env_path) if env.env_path else None,
        port=env.base_port if env.env_path else EDITOR_PORT,
        log_directory=log_directory,
        player_count=env.num_envs,
        area_count=env.num_areas,
        seed=seed,
        arguments=tuple(env.env_args or ()),
        graphics="none" if engine.no_graphics else "first" if engine.no_graphics_monitor else "all",
        engine=EngineConfig(**engine.model_dump(exclude={"no_graphics", "no_graphics_monitor"})),
        float_order=float_order,
        create_worker=create_worker,
        timeout_seconds=env.timeout_wait,
        max_lifetime_restarts=env.max_lifetime_restarts,
        max_restarts_per_period=env.restarts_rate_limit_n,
        restart_period_seconds=env.restarts_rate_limit_period_s,
    )
