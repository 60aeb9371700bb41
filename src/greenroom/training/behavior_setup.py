"""Builds what the seeds of one behavior share: the algorithm's compiled functions, the exporter and the evaluation."""

from contextlib import ExitStack

import numpy as np

from greenroom.algorithms.registry import get_algorithm_class
from greenroom.core.errors import GreenroomError
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.environments.factory import DatasetTarget, Target, require_environment
from greenroom.export.exporter import Exporter, ValidationBatch
from greenroom.networks.layers import MAX_WEIGHTS
from greenroom.rollout.base import Learner
from greenroom.rollout.reward_shaping import RewardShaping
from greenroom.rollout.self_play import OpponentPool
from greenroom.training.config import TrainingConfig
from greenroom.training.evaluation import DemonstrationEvaluator, EpisodeEvaluator, Evaluator
from greenroom.training.grid_detection import resolve_grids
from greenroom.training.run_directory import RunDirectory
from greenroom.training.training_return_evaluator import TrainingReturnEvaluator
from greenroom.utils.machine import check_memory
from greenroom.utils.seeding import RandomStream, create_generator


class BehaviorSetup:
    def __init__(
        self, target: Target, config: TrainingConfig, resources: ExitStack, resumed_run: RunDirectory | None = None
    ) -> None:
        self.target, self.config = target, config
        run, spaces, spec = config.run, target.spaces, target.spaces.spec
        _check_size(target, config)
        target.check_curriculum(run.vary, max(run.steps, config.steps_per_update))
        self.reward_shaping = RewardShaping(run.reward_on_terminal, run.reward_on_limit, run.shaping, run.reward_scale)
        self.reward_shaping.check_spec(spec)
        _check_target(target, config)
        self.worker_count = target.choose_worker_count(run.workers, run.agents, run.steps)
        if run.workers is None:
            self.worker_count = -(-self.worker_count // run.seeds)

        # The first export is checked on the first observations, or on zeros if the target cannot be played for that.
        observations = tuple(np.zeros((1, *sensor.shape), sensor.dtype) for sensor in spec.sensors)
        masks: np.ndarray = np.ones((1, spec.choices), bool)
        if target.capabilities.evaluation_source == "episodes":
            episode_count = max(run.evaluation_episodes, run.final_episodes // 8)
            environment = require_environment(target).create_evaluation_environment(episode_count, self.worker_count)
            self._evaluation_environment = resources.enter_context(environment)
            spaces = resolve_grids(spaces, environment, resumed_run)
            requests = environment.reset(0)[DEFAULT_BEHAVIOR].requests
            observations, masks = requests.observations, requests.masks
        self.first_batch = ValidationBatch(tuple(sensor[None] for sensor in observations), masks[None])

        self.algorithm = get_algorithm_class(run.algo)(spaces.spec, config.algorithm, run.agents)
        self.exporter = Exporter(self.algorithm.policy, spaces)

    def create_learner(self, seed: int) -> Learner:
        run, state = self.config.run, self.algorithm.init_state(create_generator(RandomStream.WEIGHTS, seed))
        opponent_pool = OpponentPool.create(run.self_play, state.policy) if run.self_play else None
        return Learner(self.algorithm, state, seed, run.steps, run.episodes, self.reward_shaping, opponent_pool)

    def create_evaluator(self, learner: Learner) -> Evaluator:
        target, run = self.target, self.config.run
        keeps_latest = run.self_play is not None or bool(target.behavior_names)
        if isinstance(target, DatasetTarget):
            return DemonstrationEvaluator(run, learner, target.held_out_data)
        if target.capabilities.evaluation_source == "training_returns":
            return TrainingReturnEvaluator(run, learner, keeps_latest, target.capabilities.fixed_agent_count or 1)
        episode_limit = require_environment(target).get_episode_limit(run.evaluation_limit)
        return EpisodeEvaluator(run, learner, keeps_latest, self._evaluation_environment, episode_limit)


def _check_target(target: Target, config: TrainingConfig) -> None:
    if target.capabilities.is_shared and config.run.seeds > 1:
        raise GreenroomError(
            "This game cannot be shared between seeds. Train them one by one, or pass a function that creates it."
        )
    if config.run.self_play and target.team_count == 1:
        raise GreenroomError(
            f"self_play needs teams, and {target.name} has one. In a PettingZoo game, name them with game.teams."
        )


def _check_size(target: Target, config: TrainingConfig) -> None:
    spec = target.spaces.spec
    input_size = sum(sensor.size for sensor in spec.sensors if sensor.kind == "vector")
    widths = [max(input_size, 1), *config.algorithm.hidden, len(spec.continuous) + spec.choices]
    if (weight_count := int(np.dot(widths[:-1], widths[1:]))) > MAX_WEIGHTS:
        raise GreenroomError(
            f"Layers of {widths} make {weight_count:,} weights, over the limit of {MAX_WEIGHTS:,}. "
            "Lower hidden, or shrink the observations."
        )
    check_memory(
        get_algorithm_class(config.run.algo).estimate_memory_bytes(spec, config.algorithm, config.run.agents),
        f"One update of {config.steps_per_update:,} steps, with {spec.observation_bytes:,} bytes of "
        f"{spec.describe_sensors()} in each,",
        "Lower agents, rollout or minibatch (in an ML-Agents file, buffer_size or batch_size)",
    )
