"""Displays training progress: a bar and a sparkline on a terminal, and plain log lines elsewhere."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from greenroom.cli.formatting import format_number
from greenroom.training.results import Progress

STAGE_LABELS = {
    "starting": "Starting the environment and compiling",
    "training": "Training",
    "saving": "Saving and evaluating (a second Ctrl-C stops immediately)",
    "scoring": "Evaluating the exported model on fresh episodes",
    "drawing": "Rendering the learning curve, the GIFs and the report",
}
BAR_WIDTH = 40
LOG_INTERVAL_SECONDS = 10


class ProgressDisplay:
    def __init__(self, console: Console, logs_metrics: bool) -> None:
        self._console, self._logs_metrics = console, logs_metrics
        self._spinner = Spinner("line" if console.options.ascii_only else "dots", style="green")
        self._reset_state()

    def _reset_state(self) -> None:
        self._stage = "starting"
        self._training_progress: Progress | None = None
        self._first_time_and_fraction: tuple[float, float] | None = None
        self._returns_by_column: dict[int, float] = {}
        self._latest_return: float | None = None
        self._last_print_time = time.monotonic()

    def start_run(self, title: str) -> None:
        """Reset the display for the next run."""
        self._reset_state()
        self._print_line(title)

    def show_progress(self, progress: Progress) -> None:
        self._stage = progress.stage
        if progress.stage != "training":
            return
        self._training_progress = progress
        self._first_time_and_fraction = self._first_time_and_fraction or (time.monotonic(), progress.fraction)
        if returns := [row["return"] for row in progress.rows if "return" in row]:
            column = min(int(progress.fraction * BAR_WIDTH), BAR_WIDTH - 1)
            self._latest_return = self._returns_by_column[column] = statistics.mean(returns)
        if self._logs_metrics:
            self._log_metrics(progress, returns)

    def _log_metrics(self, progress: Progress, returns: list[float]) -> None:
        scores = [row["score"] for row in progress.rows if "score" in row]
        evaluation = f"   evaluation {format_number(statistics.mean(scores))}" if scores else ""
        is_line_due = bool(scores) or time.monotonic() - self._last_print_time > LOG_INTERVAL_SECONDS
        if progress.counts_episodes and returns:
            row = progress.rows[0]
            self._print_line(
                f"episode {row['episodes']:>4}   length {row['length']:>4.0f}   "
                f"return {format_number(returns[0]):>7}{evaluation}"
            )
        elif not self._console.is_terminal and is_line_due:
            latest_return = self._latest_return
            training = "" if latest_return is None else f"   training return {format_number(latest_return):>8}"
            self._print_line(f"{progress.fraction:>4.0%}   step {progress.steps:>10,}{training}{evaluation}")

    def _print_line(self, text: str) -> None:
        self._last_print_time = time.monotonic()
        self._console.print(Text(text), soft_wrap=True)

    def __rich__(self) -> RenderableType:
        self._spinner.update(text=STAGE_LABELS[self._stage])
        if (progress := self._training_progress) is None:
            return self._spinner
        table = Table.grid(padding=(0, 2))
        bar = ProgressBar(1, progress.fraction, BAR_WIDTH, complete_style="green", finished_style="green")
        table.add_row("steps", bar, f"{progress.steps:,}  {progress.fraction:.0%}")
        if self._latest_return is not None:
            table.add_row("return", Text(self._format_sparkline(), "blue"), format_number(self._latest_return))
        throughput = f"{progress.steps_per_second or 0:,.0f} steps a second{self._format_remaining_time(progress)}"
        table.add_row("", throughput, f"best evaluation {format_number(progress.best)}")
        return Group(self._spinner, table)

    def _format_sparkline(self) -> str:
        levels = "._-=^" if self._console.options.ascii_only else "▁▂▃▄▅▆▇█"
        returns = dict(self._returns_by_column)  # Copied, because this runs on Rich's refresh thread.
        if not returns:
            return ""
        low, high = min(returns.values()), max(returns.values())
        sparkline, level = "", " "
        for column in range(max(returns) + 1):
            if column in returns:
                level = levels[round((returns[column] - low) / (high - low or 1) * (len(levels) - 1))]
            sparkline += level
        return sparkline

    def _format_remaining_time(self, progress: Progress) -> str:
        start_time, start_fraction = self._first_time_and_fraction or (0, 1)
        if not start_fraction < progress.fraction < 1:
            return ""
        seconds = (time.monotonic() - start_time) * (1 - progress.fraction) / (progress.fraction - start_fraction)
        return f", {seconds:.0f} s left" if seconds < 120 else f", {seconds / 60:.0f} min left"


@contextmanager
def open_progress_display(logs_metrics: bool = True) -> Iterator[ProgressDisplay]:
    console = Console(stderr=True, highlight=False)
    display = ProgressDisplay(console, logs_metrics)
    if not console.is_terminal:
        yield display
        return
    with Live(display, console=console, refresh_per_second=8, transient=True):
        yield display
