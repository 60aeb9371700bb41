"""The paths of the files in a run directory."""

from pathlib import Path


class RunLayout:
    def __init__(self, path: Path, is_learn_behavior: bool) -> None:
        """A behavior of a `learn` run has its models where ML-Agents puts them."""
        self.path = path
        self.manifest = path / "run.json"
        self.settings = path / "settings.yaml"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"

        self.policy = path / "policy.onnx"
        self.last = path / "last.onnx"
        if is_learn_behavior or ((path / "best.onnx").is_file() and not self.policy.exists()):
            self.policy = path / "best.onnx"
            self.last = path.parent / f"{path.name}.onnx"

        self.curve = path / "curve.png"
        self.before = path / "before.gif"
        self.after = path / "after.gif"
        self.report = path / "report.html"

        self.study = path / "study.db"
        self.attempts = path / "attempts"
        self.search = path / "search.html"
        self.mlagents = path / "mlagents.yaml"

    @property
    def media(self) -> list[Path]:
        return [self.curve, self.before, self.after, self.report]

    @property
    def search_files(self) -> list[Path]:
        return [self.study, self.study.with_name("study.db-journal"), self.search, self.mlagents]
