"""`greenroom.reproduce`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from greenroom.api.models import load
from greenroom.api.training import train
from greenroom.core.errors import GreenroomError
from greenroom.training.results import Progress, TrainingInterrupted
from greenroom.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from greenroom.core.types import JsonObject
    from greenroom.reproduction.experiments import Experiment
    from greenroom.reproduction.findings import Finding, RecipeResult


@dataclass(frozen=True)
class ReproductionResult:
    out: Path
    page: Path
    seconds: float
    findings: "list[Finding]"

    def to_json(self) -> "JsonObject":
        findings = [finding._asdict() for finding in self.findings]
        return {"out": str(self.out), "page": str(self.page), "seconds": self.seconds, "findings": findings}


def reproduce(
    *,
    seeds: int = 3,
    full: bool = False,
    out: str | Path = "runs/reproduce",
    resume: bool = False,
    force: bool = False,
    on_run: Callable[[str], None] = lambda title: None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> ReproductionResult:
    """Run the experiments of the article and the paper, and write a report that compares them with the publications."""
    start_time, output_directory = time.perf_counter(), Path(out)
    from greenroom.reproduction import report
    from greenroom.reproduction.article import EpisodeRecorder
    from greenroom.reproduction.experiments import EXPERIMENTS, PAPER, RECIPE_SUFFIXES

    if resume and force:
        raise GreenroomError("--resume continues the experiments and --force replaces them. Choose one.")
    root, episode_recorder = RunDirectory(output_directory, kind="reproduce"), EpisodeRecorder()

    def train_recipe(
        name: str, scene: str, settings: "JsonObject", callback: Callable[[Progress], None], may_resume: bool
    ) -> RunDirectory:
        run_directory = RunDirectory(output_directory / name)
        root.inventory.add_nested_run(run_directory.path)
        is_resumed = may_resume and run_directory.manifest.exists()
        try:
            train(
                scene,
                out=run_directory.path,
                seeds=seeds,
                no_media=True,
                on_progress=callback,
                resume=is_resumed,
                force=not is_resumed,
                **settings,
            )
        except TrainingInterrupted:
            raise KeyboardInterrupt("Repeat the command with --resume to continue.") from None
        return run_directory

    def record_article_progress(progress: Progress) -> None:
        episode_recorder.record_progress(progress)
        on_progress(progress)

    with root.lock():
        root.check_can_start(resume, force)
        root.inventory.check_writable(report.list_output_paths(root))
        run_names = [f"{experiment.name}-{suffix}" for experiment in EXPERIMENTS for suffix in RECIPE_SUFFIXES.values()]
        for run_name in ("article", *run_names):
            root.check_nested_run(RunDirectory(output_directory / run_name), has_media=True)

        # This run is never resumed: it takes seconds, and its videos need every episode.
        on_run("the article's CartPole")
        article_run = train_recipe("article", "cartpole", {"algo": "actor-critic"}, record_article_progress, False)
        article_result = _read_recipe_result(article_run)

        results: dict[str, dict[str, RecipeResult]] = {experiment.name: {} for experiment in EXPERIMENTS}
        video_paths: dict[str, dict[str, Path]] = {experiment.name: {} for experiment in EXPERIMENTS}
        for experiment in EXPERIMENTS:
            for recipe, settings in experiment.get_recipes(full).items():
                on_run(f"{experiment.title}: {recipe}")
                run_name = f"{experiment.name}-{RECIPE_SUFFIXES[recipe]}"
                run_directory = train_recipe(run_name, experiment.scene, settings, on_progress, resume)
                results[experiment.name][recipe] = _read_recipe_result(
                    run_directory, evaluates_ablations=recipe == PAPER
                )
                video_paths[experiment.name][recipe] = _write_video(run_directory, experiment, recipe)

        on_progress(Progress("drawing"))
        findings = report.write_report(root, article_result, episode_recorder, results, video_paths, seeds, full)
    return ReproductionResult(output_directory, root.report, time.perf_counter() - start_time, findings)


def _read_recipe_result(run_directory: RunDirectory, evaluates_ablations: bool = False) -> "RecipeResult":
    from greenroom.api.academy import Academy
    from greenroom.reporting.run_record import RunRecord
    from greenroom.reproduction.experiments import ABLATIONS, FINAL_EPISODE_COUNT
    from greenroom.reproduction.findings import RecipeResult

    record = RunRecord.read(run_directory)
    assert record.result
    seed_results = record.result.get("seeds", [record.result])
    ablations = ABLATIONS.get(record.target, {}) if evaluates_ablations else {}
    ablation_success_rates = {}
    for name, parameters in ablations.items():
        academy = Academy(record.target, game=record.settings["game"] | parameters)
        ablation_success_rates[name] = [
            academy.evaluate(load(seed_result["out"]), FINAL_EPISODE_COUNT).success_rate or 0
            for seed_result in seed_results
        ]
    return RecipeResult(record, seed_results, ablation_success_rates)


def _write_video(run_directory: RunDirectory, experiment: "Experiment", recipe: str) -> Path:
    from greenroom.api.academy import Academy
    from greenroom.api.jax_context import configure_jax_if_used
    from greenroom.reporting import video

    run_directory.inventory.add_files(run_directory.after)
    factory = Academy(experiment.scene, game=experiment.game).factory
    with configure_jax_if_used(factory):
        video.save_preview(load(run_directory.path), factory, recipe, run_directory.after)
    return run_directory.after
