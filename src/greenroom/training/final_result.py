"""Evaluates and diagnoses a trainer's best model once training has stopped."""

import time

import numpy as np

from greenroom.core.transition import Episodes
from greenroom.export.exporter import select_validation_rows
from greenroom.rollout.episode_runner import Evaluation
from greenroom.training import random_baseline
from greenroom.training.advice import Advisor
from greenroom.training.diagnostics import MIN_STEPS, DiagnosticInputs, describe_time_shares, diagnose_run
from greenroom.training.metrics import read_rows
from greenroom.training.results import TrainingResult
from greenroom.training.statistics import MIN_SAMPLE_SIZE
from greenroom.training.trainer import BehaviorTrainer
from greenroom.utils.signals import EVALUATION_STOP_TIMEOUT, abandon_after_stop


def write_final_result(
    trainer: BehaviorTrainer, episode_count: int, start_time: float, has_other_behaviors: bool
) -> TrainingResult:
    evaluator, learner, run_directory = trainer.evaluator, trainer.learner, trainer.run_directory
    target, run = trainer.setup.target, trainer.setup.config.run
    is_stationary = not (has_other_behaviors or run.self_play)
    is_same_task = is_stationary and not run.vary and target.team_count == 1
    evaluation, stall, is_diagnosed = Evaluation(Episodes.concatenate([]), 0), None, False
    with abandon_after_stop(EVALUATION_STOP_TIMEOUT):
        evaluation = evaluator.evaluate_best_model(episode_count)
        is_same_task &= not evaluation.truncated_count
        is_solved = evaluator.has_reached_threshold or (evaluation.episodes.success_rate or 0) >= 0.9
        is_diagnosed = not (is_solved or learner.algorithm.is_offline or run.reward_scale == 0)
        if is_diagnosed and trainer.statistics.steps >= MIN_STEPS:
            stall = _compare_with_random_play(trainer, evaluation.episodes.returns, is_stationary, is_same_task)
    inputs = _collect_diagnostic_inputs(trainer, evaluation, stall, is_same_task)
    result = TrainingResult(
        **evaluation.summarize(),
        findings=diagnose_run(inputs) if is_diagnosed else {},
        time=describe_time_shares(inputs),
        steps=learner.step_count,
        seconds=time.perf_counter() - start_time,
        out=run_directory.path,
        steps_per_second=inputs.steps_per_second,
        seed=learner.seed,
        best_step=evaluator.state.best_step,
        until=evaluator.reward_threshold,
        ended="until" if evaluator.has_reached_threshold else "budget" if trainer.is_finished else "interrupted",
        scored_on=evaluator.scored_on,
    )
    run_directory.write_manifest(trainer.setup.target.name, result.to_json())
    return result


def _compare_with_random_play(
    trainer: BehaviorTrainer, final_returns: np.ndarray, is_stationary: bool, is_same_task: bool
) -> random_baseline.Stall | None:
    """`is_stationary`: no other learner affects the training returns. `is_same_task`: nor do they have another task."""
    statistics, evaluator = trainer.statistics, trainer.evaluator
    is_improved = random_baseline.is_clearly_improved(final_returns, statistics)
    if not evaluator.is_independent_of_training:
        return random_baseline.compare_training_episodes(statistics) if is_stationary and not is_improved else None
    if len(final_returns) < MIN_SAMPLE_SIZE or (is_same_task and is_improved):
        return None
    random_play = evaluator.evaluate_random_play(len(final_returns))
    if random_play is None or len(random_play.episodes.returns) < len(final_returns):
        return None
    random_returns = random_play.episodes.returns[: len(final_returns)]
    return random_baseline.compare_paired_episodes(final_returns, random_returns, statistics if is_same_task else None)


def _create_advisor(trainer: BehaviorTrainer) -> Advisor:
    algorithm, capabilities = trainer.learner.algorithm, trainer.setup.target.capabilities
    is_unity = not trainer.evaluator.is_independent_of_training
    has_workers = capabilities.supports_remote_workers and not (
        capabilities.is_shared or capabilities.fixed_agent_count
    )
    is_applicable = {
        "train_longer": trainer.is_finished and not trainer.is_search_trial,
        "search_longer": trainer.is_search_trial,
        "add_workers": has_workers and not trainer.is_search_trial,
        "add_players": is_unity,
        "add_memory": not algorithm.is_online,
        "lower_entropy": not algorithm.is_entropy_tuned,
        "use_sac": trainer.setup.config.run.algo != "sac" and not algorithm.uses_groups,
    }
    excluded_remedies = frozenset(name for name in is_applicable if not is_applicable[name])
    # Only `learn` keeps a behavior's latest model outside its directory.
    is_learn = trainer.run_directory.last.parent != trainer.run_directory.path
    return Advisor(trainer.setup.config.to_dict(), is_learn, excluded_remedies)


def _compute_max_discrete_entropy(trainer: BehaviorTrainer) -> float:
    masks, branches = np.asarray(trainer.validation_batch.masks), trainer.learner.algorithm.policy.spec.branches
    branch_masks = np.split(masks, np.cumsum([branch.size for branch in branches], dtype=int), axis=-1)[:-1]
    return sum(float(np.log(mask.sum(axis=-1).clip(1)).mean()) for mask in branch_masks)


def _collect_diagnostic_inputs(
    trainer: BehaviorTrainer, evaluation: Evaluation, stall: random_baseline.Stall | None, is_same_task: bool
) -> DiagnosticInputs:
    learner, algorithm, config = trainer.learner, trainer.learner.algorithm, trainer.setup.config
    evaluator, metric_rows = trainer.evaluator, read_rows(trainer.run_directory.metrics)
    batch = select_validation_rows(trainer.validation_batch)
    memory = algorithm.policy.init_recurrent_state(len(batch.masks)) if batch.memory is None else batch.memory
    return DiagnosticInputs(
        spec=algorithm.policy.spec,
        statistics=trainer.statistics,
        metric_rows=metric_rows,
        final_episodes=evaluation.episodes,
        is_comparable=evaluator.is_independent_of_training and is_same_task,
        stall=stall,
        has_missed_threshold=evaluator.reward_threshold is not None and learner.progress >= 1,
        advisor=_create_advisor(trainer),
        max_discrete_entropy=_compute_max_discrete_entropy(trainer),
        ignores_group_rewards=not algorithm.uses_groups and any(row.get("group_return") for row in metric_rows),
        greedy_actions=np.asarray(evaluator.best_model.run(batch.observations, batch.masks, memory)[0].continuous),
        is_entropy_averaged=algorithm.is_entropy_averaged,
        is_entropy_tuned=algorithm.is_entropy_tuned,
        action_reach=config.algorithm.action_reach,
        environment_seconds=learner.environment_seconds,
        update_seconds=learner.update_seconds,
        training_seconds=trainer.training_seconds - trainer.restored_seconds,
        steps_per_second=learner.step_count / trainer.training_seconds if trainer.training_seconds else 0,
    )
