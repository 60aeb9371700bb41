"""Writes the reproduction's report, with its charts and videos."""

from collections.abc import Mapping
from pathlib import Path

from greenroom.reporting import page
from greenroom.reproduction import figures
from greenroom.reproduction.article import EpisodeRecorder, save_episode_video
from greenroom.reproduction.experiments import EXPERIMENTS, PAPER, PAPER_SETTINGS, PRESET
from greenroom.reproduction.findings import (
    ExperimentResults,
    Finding,
    RecipeResult,
    assess_article,
    assess_paper,
    format_count,
)
from greenroom.training.run_directory import RunDirectory

ARTICLE_VIDEO_NAMES = ("first-ten.gif", "last-ten.gif")


def list_output_paths(root: RunDirectory) -> list[Path]:
    """Return every path that `write_report` writes."""
    chart_names = [*(experiment.name for experiment in EXPERIMENTS), "article", "ticks", "overview"]
    filenames = [*ARTICLE_VIDEO_NAMES, *(f"{name}.png" for name in chart_names)]
    return [root.report, *(root.path / filename for filename in filenames)]


def write_report(
    root: RunDirectory,
    article_result: RecipeResult,
    episode_recorder: EpisodeRecorder,
    results: ExperimentResults,
    video_paths: Mapping[str, Mapping[str, Path]],
    seed_count: int,
    is_full_budget: bool,
) -> list[Finding]:
    """Write the report into `root`, and return its findings. `video_paths` is keyed like `results`."""
    experiments = {experiment.name: experiment for experiment in EXPERIMENTS}
    first_video_path, last_video_path = (root.path / name for name in ARTICLE_VIDEO_NAMES)
    root.inventory.add_files(root.report, first_video_path, last_video_path)
    save_episode_video(episode_recorder.first_episodes, first_video_path)
    save_episode_video(episode_recorder.last_episodes, last_video_path)
    charts = {name: figures.plot_experiment(results[name]) for name in experiments} | {
        "article": figures.plot_episode_lengths(article_result.record),
        "ticks": figures.plot_agent_count_comparison(experiments, results),
        "overview": figures.plot_overview(experiments, results),
    }
    for name, chart in charts.items():
        root.write_file(root.path / f"{name}.png", chart)
    findings = [assess_article(article_result), *assess_paper(experiments, results)]
    page.write_page(
        "reproduction.html",
        root.report,
        findings=findings,
        experiments=experiments,
        results=results,
        charts=charts,
        video_paths=video_paths,
        out=root.path,
        seeds=seed_count,
        full=is_full_budget,
        format_count=format_count,
        paper_settings=PAPER_SETTINGS,
        recipes=(PAPER, PRESET),
    )
    return findings
