"""Writes the videos, the learning curve and the report of a finished run."""

from greenroom.brains.base import Brain
from greenroom.environments.factory import EnvironmentFactory, Target
from greenroom.reporting import curves, page, video
from greenroom.reporting.run_record import RunRecord
from greenroom.training.run_directory import RunDirectory


def write_videos(run_directory: RunDirectory, target: Target, untrained: Brain, best: Brain, best_step: int) -> None:
    """Write previews of the untrained policy and of the best one, if `target` can be rendered off screen."""
    if isinstance(target, EnvironmentFactory) and not target.capabilities.has_own_window:
        run_directory.inventory.add_files(run_directory.before, run_directory.after)
        video.save_preview(untrained, target, "before training", run_directory.before)
        video.save_preview(best, target, f"after {best_step:,} steps", run_directory.after)


def write_report(run_directory: RunDirectory) -> None:
    records = [RunRecord.read(behavior_run) for behavior_run in run_directory.list_behavior_runs()]
    learning_curve = curves.render_learning_curve(records)
    run_directory.write_file(run_directory.curve, learning_curve)
    page.write_report_page(records, run_directory.report, learning_curve)
