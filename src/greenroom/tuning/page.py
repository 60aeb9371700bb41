"""Writes search.html: the trials of a search and the importance of each hyperparameter."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from greenroom.reporting import curves, page
from greenroom.scenes.canvas import BLUE, GREEN, LIGHT_GRAY, ORANGE
from greenroom.training.results import SearchResult
from greenroom.tuning.goal import Goal
from greenroom.tuning.study import Candidate


def write_search_page(
    path: Path,
    target_name: str,
    goal: Goal,
    candidates: Sequence[Candidate],
    importances: Mapping[str, float],
    result: SearchResult,
) -> None:
    page.write_page(
        "search.html",
        path,
        target=target_name,
        goal=goal,
        candidates=candidates,
        setting_names=list(dict.fromkeys(name for candidate in candidates for name in candidate.changes)),
        importances=importances,
        chart=_render_chart(goal, candidates, importances),
        result=result,
    )


def _render_chart(goal: Goal, candidates: Sequence[Candidate], importances: Mapping[str, float]) -> bytes:
    figure = Figure((9, 3.8), dpi=110)
    figure.subplots_adjust(0.09, 0.14, 0.98, 0.9, wspace=0.55)
    width_ratios = [2, 1] if importances else [2]
    panels = figure.subplots(1, len(width_ratios), squeeze=False, width_ratios=width_ratios)[0]
    _plot_trials(panels[0], goal, candidates)
    if importances:
        _plot_importances(panels[1], importances)
    return curves.encode_png(figure)


def _plot_trials(axes: Axes, goal: Goal, candidates: Sequence[Candidate]) -> None:
    scored = [candidate for candidate in candidates if candidate.objective is not None]
    pruned = [(candidate.number, candidate.objective) for candidate in scored if candidate.state == "pruned"]
    finished = [(candidate.number, candidate.objective) for candidate in scored if candidate.first_attempt]
    repeats = [(candidate.number + 0.2, attempt.objective) for candidate in candidates for attempt in candidate.repeats]
    series = (("pruned", LIGHT_GRAY, pruned), ("finished", BLUE, finished), ("on a fresh seed", ORANGE, repeats))
    for label, color, points in series:
        if points:
            axes.plot(*zip(*points, strict=True), "o", color=color, markersize=6, label=label)
    if goal.value is not None:
        axes.axhline(goal.value, color=GREEN, linestyle="--", linewidth=1, label="goal")
    curves.format_axes(axes, "Trials", "success rate" if goal.is_success_rate else "score")
    axes.set(xlabel="trial", xlim=(-0.7, candidates[-1].number + 0.9))
    axes.legend(
        frameon=False,
        fontsize=9,
        ncols=4,
        loc="lower right",
        bbox_to_anchor=(1.02, 1),
        columnspacing=1,
        handletextpad=0.2,
    )


def _plot_importances(axes: Axes, importances: Mapping[str, float]) -> None:
    labels = [name.replace("$", "") for name in importances]  # Matplotlib would parse "$" as math text.
    axes.barh(labels[::-1], list(importances.values())[::-1], color=BLUE)
    axes.set_title("Importance", loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
