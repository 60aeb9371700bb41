"""Builds the collectors, trainers and loops of a run from its target and configuration."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from greenroom.algorithms.registry import get_algorithm_class
from greenroom.core.curriculum import Curriculum
from greenroom.core.errors import GreenroomError, ZeroSumChange
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.core.transition import Experience
from greenroom.core.types import FloatOrder, JsonObject
from greenroom.demonstrations.dataset import load_demonstrations
from greenroom.distributed.worker import WorkerFactory
from greenroom.environments.factory import DatasetTarget, Target, require_environment
from greenroom.environments.registry import TargetReference
from greenroom.environments.watchdog import watch_for_hangs
from greenroom.rollout.base import Collector
from greenroom.rollout.dataset_collector import DatasetCollector
from greenroom.rollout.scan_collector import CompiledRollout, ScanCollector
from greenroom.rollout.self_play import SelfPlaySettings
from greenroom.rollout.step_collector import StepCollector
from greenroom.training.behavior_setup import BehaviorSetup
from greenroom.training.config import (
    RunSettings,
    TrainingConfig,
    get_algorithm_name,
    resolve_config,
    resolve_resumed_config,
)
from greenroom.training.config_layers import read_saved_settings
from greenroom.training.loop import MapLoops, TrainingLoop
from greenroom.training.run import TrainingRun
from greenroom.training.run_directory import RunDirectory
from greenroom.training.trainer import BehaviorTrainer
from greenroom.utils.devices import find_device, use_device
from greenroom.utils.threads import SeedThreadPool
from greenroom.utils.xla import configure_jax

ONLINE_ONLY_SETTINGS = (
    "agents", "episodes", "evaluate_every_episodes", "self_play",
    "reward_on_terminal", "reward_on_limit", "reward_scale", "shaping", "vary",
)  # fmt: skip

type CollectorFactory = Callable[[int, Curriculum], Collector]
"""Creates the collector of one seed."""

logger = logging.getLogger(__name__)


def resolve_run_config(
    reference: TargetReference, requested: JsonObject, run_directory: RunDirectory, resume: bool
) -> TrainingConfig:
    if resume and not run_directory.manifest.exists():
        raise GreenroomError(f"There is no run to resume in {run_directory.path}. Name its directory with --out.")
    if resume and (saved_target := run_directory.read_manifest()["target"]) != reference.name:
        raise GreenroomError(
            f"{run_directory.path} is a run on {saved_target}, not on {reference.name}. Check the target and --out."
        )
    # A run that has neither was killed while it wrote its first files.
    if resume and (run_directory.settings.exists() or run_directory.checkpoints.exists()):
        return resolve_resumed_config(read_saved_settings(run_directory), requested)
    return resolve_config(reference.get_preset(get_algorithm_name(requested)), requested)


@contextmanager
def open_run(
    reference: TargetReference,
    config: TrainingConfig,
    run_directory: RunDirectory,
    resume: bool = False,
    has_media: bool = False,
    create_worker: WorkerFactory | None = None,
) -> Iterator[TrainingRun]:
    """Yield a run that is ready to train. With `create_worker`, the environment's processes run on a cluster."""
    with ExitStack() as resources:
        resources.enter_context(configure_jax())
        resources.enter_context(watch_for_hangs(config.run.game_timeout))
        arguments, float_order = config.run.game, _get_float_order(config)
        if float_order != "auto" and reference.kind.default_algorithm == "clone":
            arguments = arguments | {"float_order": float_order}
        target = reference.create_target(arguments, config.run.seed, create_worker)
        resources.callback(target.close)
        target.check_run_settings({name: value for name, value in config.run if name in config.user_set_names})
        if create_worker and not target.capabilities.supports_remote_workers:
            raise GreenroomError(
                f"{target.name} runs in one process, so --ray can only spread its seeds. Add --seeds, or remove --ray."
            )
        if not get_algorithm_class(config.run.algo).is_offline:
            target.check_random_play()
        config = _resolve_teams(target, config, is_resumed=resume and run_directory.settings.exists())
        if has_media:
            target.check_rendering()
        device = find_device(config.run.device, config.benefits_from_gpu(target.spaces.spec))
        resources.enter_context(use_device(device))
        if target.behavior_names:
            run = _build_multi_behavior_run(target, config, run_directory, resume, resources)
        else:
            config = config.resolve(target.capabilities.fixed_agent_count)
            run = _build_single_behavior_run(target, config, run_directory, resume, resources)
        run.start(resume, has_media, resources)
        yield run


def _resolve_teams(target: Target, config: TrainingConfig, is_resumed: bool) -> TrainingConfig:
    """Assign the teams that the run needs. A new run on a zero-sum game uses self-play, unless the user has chosen."""
    if get_algorithm_class(config.run.algo).is_offline:
        if target.is_zero_sum():
            target.assign_teams()
    elif not (is_resumed or config.run.self_play or "self_play" in config.user_set_names):
        target.monitor_zero_sum()
        config = _set_self_play(config, target.is_zero_sum())
    if config.run.self_play:
        target.assign_teams()
    return config


def revise_self_play(config: TrainingConfig, change: ZeroSumChange) -> TrainingConfig:
    """Return the configuration with which to resume a run that `change` has stopped."""
    if not change.is_zero_sum:
        logger.warning("The sum of the agents' returns has varied, so training continues without self-play.")
    return _set_self_play(config, change.is_zero_sum)


def _set_self_play(config: TrainingConfig, is_zero_sum: bool) -> TrainingConfig:
    if not is_zero_sum:
        return config.replace_run_settings(self_play=None)
    logger.warning("The game is zero-sum, so it trains by self-play, and is scored against random opponents.")
    return config.replace_run_settings(self_play=SelfPlaySettings.create_for_budget(config.run.steps))


def _get_float_order(config: TrainingConfig) -> FloatOrder:
    float_order: FloatOrder = getattr(config.algorithm, "float_order", "auto")
    return float_order


def _build_single_behavior_run(
    target: Target, config: TrainingConfig, run_directory: RunDirectory, resume: bool, resources: ExitStack
) -> TrainingRun:
    run, dataset = config.run, _load_offline_dataset(target, config)
    setup = BehaviorSetup(target, config, resources, run_directory if resume else None)
    create_collector, is_thread_safe = _choose_collector(setup, dataset, resources)
    loops = []
    for seed in range(run.seed, run.seed + run.seeds):
        curriculum = Curriculum(run.vary, run.agents)
        collector = create_collector(seed, curriculum)
        directory = run_directory.get_seed_run(seed) if run.seeds > 1 else run_directory
        trainer = BehaviorTrainer(setup, setup.create_learner(seed), collector, curriculum, directory, resume)
        collector.set_parameters(curriculum.current_lessons)
        loops.append(TrainingLoop(collector, {DEFAULT_BEHAVIOR: trainer}))
    map_loops: MapLoops = map
    if is_thread_safe and run.seeds > 1:
        map_loops = resources.enter_context(SeedThreadPool(run.seeds)).map_batched
    return TrainingRun(target, config, run_directory, loops, map_loops)


def _build_multi_behavior_run(
    target: Target, config: TrainingConfig, run_directory: RunDirectory, resume: bool, resources: ExitStack
) -> TrainingRun:
    run = config.run
    is_offline = get_algorithm_class(run.algo).is_offline
    if run.seeds > 1 or run.until is not None or "behavior" in target.arguments or is_offline:
        raise GreenroomError(
            f"The behaviors of {target.name} ({', '.join(target.behavior_names)}) train together, each against the "
            "others, so seeds, until, game.behavior and --algo clone are not supported. Remove them."
        )
    setups = {}
    directories = {name: RunDirectory(run_directory.path / name, is_member=True) for name in target.behavior_names}
    for name in target.behavior_names:
        behavior_target = target.select_behavior(name)
        behavior_config = config.resolve(behavior_target.capabilities.fixed_agent_count)
        setups[name] = BehaviorSetup(behavior_target, behavior_config, resources, directories[name] if resume else None)
    environment = resources.enter_context(require_environment(target).create_training_environment(run.agents))
    collector, curriculum = StepCollector(environment, run.seed), Curriculum(run.vary, run.agents)
    trainers = {}
    for name, setup in setups.items():
        trainers[name] = BehaviorTrainer(
            setup, setup.create_learner(run.seed), collector, curriculum, directories[name], resume
        )
    collector.set_parameters(curriculum.current_lessons)
    # The top directory's settings must resolve again for every behavior, and Unity's differ in their agent counts.
    configs = [setup.config for setup in setups.values()]
    if len({resolved.algorithm.get_rollout_length() for resolved in configs}) == 1:
        config = min(configs, key=lambda resolved: resolved.steps_per_update)
    return TrainingRun(target, config, run_directory, [TrainingLoop(collector, trainers)], map)


def _choose_collector(
    setup: BehaviorSetup, dataset: Experience | None, resources: ExitStack
) -> tuple[CollectorFactory, bool]:
    """Return the factory, and whether its collectors can run in parallel threads. A user's Python code may not."""
    if dataset is not None:
        return lambda seed, curriculum: DatasetCollector(dataset), False
    factory = require_environment(setup.target)
    if not setup.algorithm.uses_groups and (jax_environment := factory.create_jax_environment()):
        compiled = CompiledRollout(jax_environment, setup.algorithm, setup.reward_shaping)
        return lambda seed, curriculum: ScanCollector(compiled, curriculum.current_lessons, seed), True

    def create_step_collector(seed: int, curriculum: Curriculum) -> Collector:
        environment = factory.create_training_environment(setup.config.run.agents, setup.worker_count)
        return StepCollector(resources.enter_context(environment), seed)

    return create_step_collector, False


def _load_offline_dataset(target: Target, config: TrainingConfig) -> Experience | None:
    """Return the transitions that an offline algorithm learns from, or None for any other algorithm."""
    run, defaults = config.run, RunSettings()
    if not get_algorithm_class(run.algo).is_offline:
        if isinstance(target, DatasetTarget):
            raise GreenroomError(f"{run.algo} needs a game. A recording alone trains with --algo clone.")
        return None
    for name in ONLINE_ONLY_SETTINGS:
        if name in config.user_set_names and getattr(run, name) != getattr(defaults, name):
            raise GreenroomError(f"{name} is not supported: {run.algo} plays no episodes to learn from. Remove it.")
    path = config.algorithm.get_demonstration_path()
    if isinstance(target, DatasetTarget) and not path:
        return target.training_data
    if path and target.capabilities.evaluation_source == "episodes":
        return load_demonstrations(path, target.spaces.spec, _get_float_order(config))
    raise GreenroomError(
        f"{run.algo} needs one recording: as the target, or for an environment, as --set recording=FILE.demo."
    )
