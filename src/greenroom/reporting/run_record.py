"""The contents of a run directory that a report shows."""

from dataclasses import dataclass

import numpy as np

from greenroom.core.types import JsonObject
from greenroom.training.config_layers import read_settings_file
from greenroom.training.metrics import read_rows
from greenroom.training.run_directory import RunDirectory

TRAINING_AID_SETTINGS = (
    "reward_on_terminal",
    "reward_on_limit",
    "shaping",
    "vary",
    "curiosity",
    "rnd",
    "gail",
    "cloning",
)


@dataclass(frozen=True)
class RunRecord:
    run_directory: RunDirectory
    label: str
    target: str
    settings: JsonObject
    result: JsonObject | None
    """None while the run is in progress, or if it was killed."""
    seeds: list[list[dict[str, float]]]
    """Each seed's rows of metrics."""

    @staticmethod
    def read(run_directory: RunDirectory, label: str | None = None) -> "RunRecord":
        manifest = run_directory.read_manifest()
        return RunRecord(
            run_directory,
            label or run_directory.path.resolve().name,
            manifest["target"],
            read_settings_file(run_directory.settings),
            manifest.get("result"),
            [read_rows(seed_run.metrics) for seed_run in run_directory.list_seed_runs() or [run_directory]],
        )

    def get_series(self, metric_name: str) -> list[np.ndarray]:
        """Return `[2, rows]`, the steps and the values, for each seed that logged the metric."""
        points_by_seed = [
            [(row["step"], row[metric_name]) for row in rows if metric_name in row and "step" in row]
            for rows in self.seeds
        ]
        return [np.array(points).T for points in points_by_seed if points]

    @property
    def is_scored_on_training_returns(self) -> bool:
        """Whether the score is a mean of training returns, not of greedy evaluation episodes."""
        if self.result and "scored_on" in self.result:
            return "training episodes" in self.result["scored_on"]
        return self.target.partition(":")[0] == "unity"  # An unfinished run records only its target.

    @property
    def aids(self) -> JsonObject:
        """The settings in use that change the rewards or the environment during training only."""
        aids = {
            name: self.settings[name] for name in TRAINING_AID_SETTINGS if self.settings.get(name) not in (None, [], {})
        }
        if self.settings.get("reward_scale", 1) != 1:
            aids["reward_scale"] = self.settings["reward_scale"]
        return aids
