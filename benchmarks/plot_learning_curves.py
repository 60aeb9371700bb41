"""Draw docs/images/learning-curves.png from the runs stored by sample_efficiency.py and learning_curves_unity.py."""

import math
from pathlib import Path

import learning_curves_unity
import sample_efficiency
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

IMAGE_PATH = Path(__file__).absolute().parents[1] / "docs" / "images" / "learning-curves.png"
COLORS = {"greenroom": "tab:green", "mlagents": "tab:gray"}
COLUMN_COUNT = 4


def collect_panels():
    """Return, by title, a list of `(trainer, [(step, return), ...])` with one entry for each seed."""
    panels = {}
    for name, case in sample_efficiency.CASES.items():
        if runs := sample_efficiency.find_runs(name, {}).values():
            panels[f"{case.algo.upper()}: {case.target}"] = [("greenroom", run["curve"]) for run in runs]
    for trainer in COLORS:
        for run_name, curve in learning_curves_unity.read_curves(trainer).items():
            points = [(step, reward) for step, _, reward in curve if reward is not None]
            panels.setdefault(f"learn: {run_name.partition('/')[0]}", []).append((trainer, points))
    return panels


def main():
    panels = collect_panels()
    row_count = math.ceil(len(panels) / COLUMN_COUNT)
    figure = Figure(figsize=(3 * COLUMN_COUNT, 2.2 * row_count + 0.5), layout="constrained")
    for index, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, COLUMN_COUNT, index)
        for trainer, points in curves:
            axes.plot([step / 1000 for step, _ in points], [value for _, value in points], color=COLORS[trainer], lw=1)
        axes.set_title(title, fontsize=10)
    figure.supxlabel("Thousands of steps")
    figure.supylabel("Return")
    handles = [Line2D([], [], color=color) for color in COLORS.values()]
    figure.legend(handles, ["Greenroom", "mlagents-learn"], loc="outside upper center", ncols=2)
    figure.savefig(IMAGE_PATH, dpi=80)


if __name__ == "__main__":
    main()
