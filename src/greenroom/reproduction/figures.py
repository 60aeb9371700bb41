"""The figures of the reproduction, as PNG data. Each line is the median over seeds, and its band is the range."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from greenroom.reporting.curves import encode_png, format_axes, plot_series
from greenroom.reporting.run_record import RunRecord
from greenroom.reproduction.experiments import PAPER, PRESET, Experiment
from greenroom.reproduction.findings import ExperimentResults, RecipeResult
from greenroom.scenes.canvas import BLUE, GREEN, ORANGE

RECIPE_COLORS = {PAPER: ORANGE, PRESET: BLUE}


def plot_episode_lengths(record: RunRecord) -> bytes:
    figure, (axes,) = _create_panels(1, 1)
    series = [np.stack([np.arange(len(lengths)) + 1, lengths]) for _, lengths in record.get_series("length")]
    plot_series(axes, series, BLUE, "episode length", width=1)
    format_axes(axes, "Length of each training episode", "steps", "episode")
    return encode_png(figure)


def plot_experiment(results_by_recipe: Mapping[str, RecipeResult]) -> bytes:
    figure, (return_axes, success_axes) = _create_panels(1, 2)
    for recipe, result in results_by_recipe.items():
        plot_series(return_axes, result.record.get_series("score"), RECIPE_COLORS[recipe], recipe, marker="o")
        plot_series(success_axes, result.record.get_series("success_rate"), RECIPE_COLORS[recipe], recipe, marker="o")
    training_returns = results_by_recipe[PAPER].record.get_series("return")
    plot_series(return_axes, training_returns, GREEN, "paper's recipe, while exploring", width=1)
    format_axes(return_axes, "Cumulative reward", "", "decisions")
    format_axes(success_axes, "Success", "", "decisions")
    success_axes.set_ylim(-0.03, 1.03)
    return_axes.legend(frameon=False, fontsize=9)
    return encode_png(figure)


def plot_agent_count_comparison(experiments: Mapping[str, Experiment], results: ExperimentResults) -> bytes:
    """Plot the return with one agent and with many, against environment steps and against agent decisions."""
    figure, (step_axes, decision_axes) = _create_panels(1, 2)
    for name, color in (("line-one", ORANGE), ("line-many", GREEN)):
        series, experiment = results[name][PAPER].record.get_series("return"), experiments[name]
        plot_series(
            step_axes, [seed / np.array([[experiment.agents], [1]]) for seed in series], color, experiment.title
        )
        plot_series(decision_axes, series, color, experiment.title)
    format_axes(step_axes, "Cumulative reward, paper's recipe", "", "steps of the whole scene")
    format_axes(decision_axes, "The same runs", "", "decisions")
    step_axes.set_xscale("log")
    decision_axes.legend(frameon=False, fontsize=9)
    return encode_png(figure)


def plot_overview(experiments: Mapping[str, Experiment], results: ExperimentResults) -> bytes:
    figure, panels = _create_panels(2, 2)
    for axes, name in zip(panels, ("line-one", "space", "car", "obstacle-behind"), strict=True):
        for recipe, result in results[name].items():
            plot_series(axes, result.record.get_series("success_rate"), RECIPE_COLORS[recipe], recipe, marker="o")
        format_axes(axes, experiments[name].scene, "success", "decisions")
        axes.set_ylim(-0.03, 1.03)
    panels[0].legend(frameon=False, fontsize=9, loc="lower right")
    return encode_png(figure)


def _create_panels(row_count: int, column_count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure((9, 3.2 if row_count == 1 else 5.2), dpi=110)
    figure.subplots_adjust(0.08, 0.17 / row_count + 0.01, 0.98, 1 - 0.12 / row_count, 0.2, 0.55)
    return figure, list(figure.subplots(row_count, column_count, squeeze=False).flat)
