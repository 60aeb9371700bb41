"""Creates the trainer of one behavior from its ML-Agents settings."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from greenroom.core.curriculum import Curriculum
from greenroom.core.errors import GreenroomError
from greenroom.environments.unity.environment import UnityEnvironment
from greenroom.environments.unity.factory import UnityFactory
from greenroom.mlagents import translation
from greenroom.mlagents.curriculum import ParameterCurriculum
from greenroom.mlagents.flags import LearnRequest
from greenroom.mlagents.results import ResultsDirectory, reads_saved_run
from greenroom.mlagents.summary import SummaryLogger
from greenroom.rollout.base import Collector
from greenroom.training.behavior_setup import BehaviorSetup
from greenroom.training.checkpoint import Checkpoint, load_latest_checkpoint, read_checkpoint
from greenroom.training.config import TrainingConfig, find_changed_fixed_setting, resolve_config
from greenroom.training.config_layers import read_saved_settings
from greenroom.training.run_directory import RunDirectory
from greenroom.training.trainer import BehaviorTrainer
from greenroom.utils.devices import find_device, use_device

MAX_REPORT_INTERVAL = 250
"""Steps between checks of the lessons, the summaries and the step budget."""
SETTINGS_FREE_ON_RESUME = ("seed", "agents", "image_encoder", "attention", "goal_conditioning", "shared_critic")
"""A file sets these even where the game has no use for them. A change that matters alters the checkpoint's shapes."""

logger = logging.getLogger(__name__)


class TrainerFactory:
    def __init__(
        self,
        request: LearnRequest,
        target_name: str,
        environment: UnityEnvironment,
        collector: Collector,
        results: ResultsDirectory,
        seed: int,
        resources: ExitStack,
    ) -> None:
        self._request, self._target_name, self._environment = request, target_name, environment
        self._collector, self._results, self._seed, self._resources = collector, results, seed, resources
        self._checkpoint_settings = request.configuration.checkpoint_settings
        self._loggers: list[SummaryLogger] = []
        self._is_on_gpu = False

    def create_trainer(
        self, name: str, curriculum: ParameterCurriculum, on_summary: Callable[[str], None], start_time: float
    ) -> BehaviorTrainer:
        environment, run_directory = self._environment, self._results.get_behavior_run(name)
        if not self._checkpoint_settings.inference:
            self._results.root.check_nested_run(run_directory)
        behavior = translation.get_behavior_config(self._request.configuration, name)
        logger.debug("%s %s.", name, environment.specs[name])
        demo_order = environment.float_order if (order := self._request.demo_float_order) == "auto" else order
        values = translation.translate_behavior_config(
            behavior, self._seed, self._request.until, environment.count_agents(name), demo_order
        )
        if self._request.uses_tuned_sac:
            values = translation.replace_with_tuned_sac(values, environment.count_agents(name))
        if reads_saved_run(self._checkpoint_settings) and run_directory.settings.exists():
            saved = read_saved_settings(run_directory)
            if saved.get("algo") == values["algo"]:
                values |= {key: saved[key] for key in translation.SETTINGS_KEPT_ON_RESUME if key in saved}
        config = resolve_config(values | {"device": translation.get_device_name(self._request.configuration)}, {})
        config = config.resolve(None)
        self._select_device(config, name)
        target = UnityFactory.from_environment(self._target_name, environment, name)
        setup = BehaviorSetup(target, config, self._resources)
        learner = setup.create_learner(self._seed)
        learner.is_greedy, learner.is_threaded = behavior.network_settings.deterministic, behavior.threaded
        learner.overlaps_critic_update = not setup.algorithm.policy.has_only_vector_inputs
        learner.report_interval = min(behavior.summary_freq, MAX_REPORT_INTERVAL)

        resume = self._should_resume(name, run_directory, config)
        initial_checkpoint = None if resume else self._load_initial_checkpoint(name, behavior.init_path)
        self._loggers.append(SummaryLogger(name, behavior, curriculum, on_summary, start_time, self._share_statistics))
        return BehaviorTrainer(
            setup,
            learner,
            self._collector,
            Curriculum({}, 0),
            run_directory,
            resume,
            initial_checkpoint,
            self._loggers[-1],
        )

    def _select_device(self, config: TrainingConfig, name: str) -> None:
        """All behaviors share one device. One that appears during training does not change it."""
        if not self._is_on_gpu and not any(summary_logger.has_started for summary_logger in self._loggers):
            device = find_device(config.run.device, config.benefits_from_gpu(self._environment.specs[name]))
            self._resources.enter_context(use_device(device))
            self._is_on_gpu = device.platform == "gpu"

    def _should_resume(self, name: str, run_directory: RunDirectory, config: TrainingConfig) -> bool:
        if not reads_saved_run(self._checkpoint_settings):
            return False
        if run_directory.path not in [run.path for run in self._results.list_behavior_runs()]:
            logger.warning("%s is new to this run, so it starts untrained.", name)
            return False
        current = config.to_dict()
        stored = read_saved_settings(run_directory) if run_directory.settings.exists() else current
        saved = current | stored
        if (is_tuned_sac := bool(stored.get("batch_norm"))) != self._request.uses_tuned_sac:
            raise GreenroomError(
                f"{name} was trained {'with' if is_tuned_sac else 'without'} --algo sac. "
                "Resume it the same way, or choose another --run-id."
            )
        if changed := find_changed_fixed_setting(saved, current, SETTINGS_FREE_ON_RESUME):
            raise GreenroomError(
                f"{name} cannot be resumed: {translation.get_mlagents_name(changed)} has changed from {saved[changed]} "
                f"to {current[changed]}. Change it back, or choose another --run-id."
            )
        if not saved.get("save_replay", True):
            logger.warning("The replay buffer of %s starts empty. To keep it, set save_replay_buffer: true.", name)
        return True

    def _load_initial_checkpoint(self, name: str, init_path: str | None) -> Checkpoint | None:
        settings, source_run = self._checkpoint_settings, None
        if settings.initialize_from:
            source_run = ResultsDirectory(settings.results_dir, settings.initialize_from).get_behavior_run(name)
        if init_path is None:
            return _load_checkpoint(source_run.path, name) if source_run else None
        is_bare_name = Path(init_path).name == init_path
        return _load_checkpoint(source_run.path / init_path if source_run and is_bare_name else Path(init_path), name)

    def _share_statistics(self) -> None:
        """The game's own statistics belong to no behavior, so each behavior's summary gets all of them."""
        while self._environment.statistics:
            statistic = self._environment.statistics.popleft()
            for summary_logger in self._loggers:
                summary_logger.add_statistic(statistic)


def _load_checkpoint(source: Path, name: str) -> Checkpoint:
    if source.suffix == ".pt":
        raise GreenroomError(
            f"init_path of {name} is {source}, a PyTorch checkpoint, which Greenroom cannot read. "
            "Name one of a Greenroom run's .safetensors files, or remove init_path."
        )
    if source.is_dir():
        paths = RunDirectory(source).list_checkpoints() or sorted(source.glob("step-*.safetensors"))
        checkpoint = load_latest_checkpoint(paths)
    else:
        checkpoint = read_checkpoint(source) if source.is_file() else None
    if checkpoint is None:
        raise GreenroomError(f"{name} cannot start from {source}: there is no intact checkpoint there. Check the path.")
    return checkpoint
