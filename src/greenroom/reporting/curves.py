"""Renders learning curves and training diagnostics as PNG."""

import io
import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.typing import ColorType

from greenroom.reporting.run_record import RunRecord
from greenroom.scenes.canvas import BLUE, FOREGROUND, GREEN, ORANGE, RED
from greenroom.training.metrics import LESSON_PREFIX

DIAGNOSTIC_TITLES = {
    "rating": "Elo rating",
    "early_win_rate": "Win rate against fixed early opponents",
    "cloning_loss": "Cloning loss",
    "training_success_rate": "Success rate in training",
    "length": "Episode length",
    "entropy": "Entropy",
    "value_loss": "Value loss",
    "kl": "KL divergence per update",
    "value": "Mean value estimate",
}


def render_learning_curve(records: Sequence[RunRecord]) -> bytes:
    figure = Figure((9, 4.2), dpi=110)
    figure.subplots_adjust(0.09, 0.13, 0.98, 0.9)
    if len(records) == 1:
        record, axes = records[0], figure.subplots()
        plot_series(axes, record.get_series("return"), BLUE, "training episodes", width=1)
        plot_series(axes, record.get_series("score"), ORANGE, _describe_score(records), marker="o")
        if record.result and record.result["score"] is not None and len(record.seeds) == 1:
            best_point = [record.result["best_step"]], [record.result["score"]]
            axes.plot(
                *best_point,
                "*",
                color=GREEN,
                markersize=15,
                label="best policy" if record.is_scored_on_training_returns else "best policy, on fresh episodes",
                clip_on=False,
            )
        seed_note = f", median and range of {len(record.seeds)} seeds" if len(record.seeds) > 1 else ""
        format_axes(axes, f"{record.target}, {record.settings.get('algo')}{seed_note}", "return")
    else:
        figure.subplots_adjust(wspace=0.08)
        training_axes, axes = figure.subplots(1, 2, sharey=True)
        for index, record in enumerate(records):
            plot_series(training_axes, record.get_series("return"), _get_run_color(index), record.label, width=1)
            plot_series(axes, record.get_series("score"), _get_run_color(index), record.label, marker="o")
        format_axes(training_axes, "Training episodes", "return")
        format_axes(axes, _describe_score(records).capitalize())
    # Passed explicitly, because Matplotlib would hide a label that starts with an underscore.
    legend = axes.legend(axes.lines, [str(line.get_label()) for line in axes.lines], frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return encode_png(figure)


def render_diagnostics(records: Sequence[RunRecord]) -> bytes | None:
    """Return a chart of up to four metrics, lesson numbers first, or None if the runs logged none of them."""
    lesson_metrics = {
        name for record in records for rows in record.seeds for row in rows[:1] for name in row if LESSON_PREFIX in name
    }
    titles = {
        name: f"Lesson of {name.removeprefix(LESSON_PREFIX)}" for name in sorted(lesson_metrics)[:2]
    } | DIAGNOSTIC_TITLES
    metric_names = [name for name in titles if any(record.get_series(name) for record in records)][:4]
    if not metric_names:
        return None
    figure = Figure((9, 5), dpi=110)
    figure.subplots_adjust(0.09, 0.1, 0.98, 0.94, 0.22, 0.5)
    for subplot_index, name in enumerate(metric_names, 1):
        axes = figure.add_subplot(2, 2, subplot_index)
        for index, record in enumerate(records):
            plot_series(axes, record.get_series(name), _get_run_color(index), record.label, width=1)
        format_axes(axes, titles[name])
    return encode_png(figure)


def plot_series(
    axes: Axes, seeds: list[np.ndarray], color: ColorType, label: str, width: float = 1.6, marker: str = ""
) -> None:
    """Plot one seed's series, or the median and range of several. A seed that stopped early keeps its last value."""
    if not seeds:
        return
    steps, values = max(seeds, key=lambda seed: seed[0, -1])
    if len(seeds) > 1:
        low, values, high = np.quantile([np.interp(steps, *seed) for seed in seeds], [0, 0.5, 1], axis=0)
        axes.fill_between(steps, low, high, color=color, alpha=0.18, linewidth=0)
    axes.plot(steps, values, color=color, linewidth=width, marker=marker, markersize=3.5, label=label)


def format_axes(axes: Axes, title: str, y_label: str = "", x_label: str = "steps") -> None:
    axes.set_title(title, loc="left", fontsize=11, color=FOREGROUND, parse_math=False, y=1.02)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if max(map(abs, axes.get_ylim())) >= 1e5:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _describe_score(records: Sequence[RunRecord]) -> str:
    descriptions = {
        "mean of recent training episodes" if record.is_scored_on_training_returns else "greedy evaluation"
        for record in records
    }
    return descriptions.pop() if len(descriptions) == 1 else "score used for policy selection"


def _get_run_color(index: int) -> ColorType:
    palette = (BLUE, ORANGE, GREEN, RED)
    return palette[index] if index < len(palette) else colormaps["tab10"](4 + (index - len(palette)) % 6)


def encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The report's table shows any name that the font cannot.
        figure.savefig(buffer, format="png")
    return buffer.getvalue()
