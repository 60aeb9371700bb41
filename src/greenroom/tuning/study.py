"""The state of a search, stored in the run directory's study.db so that a killed search can be resumed."""

import dataclasses
import statistics
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypedDict

import optuna
import sqlalchemy
from optuna.trial import TrialState

from greenroom.core.errors import GreenroomError, WriteError
from greenroom.core.types import JsonObject

optuna.logging.set_verbosity(optuna.logging.ERROR)

MIN_OBJECTIVES_FOR_IMPORTANCE = 5

_METADATA_KEY = "facts"
_STORED_KEYS = {
    "objective": "merit",
    "meets_goal": "passes",
    "failed_final_check": "is_checked",
    "first_attempt": "first",
    "started_repeat_count": "planned",
}
"""The key in study.db of each field of `Attempt` and `Candidate` that is not stored under its name."""
_FIELD_NAMES = {key: name for name, key in _STORED_KEYS.items()}


@dataclass
class Attempt:
    """One training run of a candidate on one seed, evaluated on validation episodes."""

    seed: int
    objective: float
    meets_goal: bool
    """The lower bound of its confidence interval meets the goal."""
    steps: int
    seconds: float
    failed_final_check: bool = False


@dataclass
class Candidate:
    """One set of hyperparameters: an Optuna trial, and its repeats on fresh seeds."""

    number: int
    changes: JsonObject
    """The settings that differ from the defaults."""
    state: Literal["running", "finished", "pruned", "failed", "stopped"] = "running"
    objective: float | None = None
    """That of `first_attempt`, or else of the best evaluation during training."""
    error: str | None = None
    first_attempt: Attempt | None = None
    repeats: list[Attempt] = field(default_factory=list)
    started_repeat_count: int = 0
    steps: int = 0
    """The step budget of a repeat."""
    seconds: float = 0
    """The expected duration of a repeat."""

    @property
    def median_objective(self) -> float:
        return statistics.median(attempt.objective for attempt in self.repeats)


class StudyMetadata(TypedDict, total=False):
    """The names are keys in study.db."""

    target: str
    request: JsonObject
    result: JsonObject
    spent: float
    """Elapsed seconds, including those before a resume."""
    checks: int
    """The number of final checks so far."""
    seeds: int
    """The number of seeds allocated so far."""


@contextmanager
def convert_storage_errors(path: Path) -> Iterator[None]:
    """Raise WriteError for a disk failure, which Optuna reports as invalid data."""
    try:
        yield
    except (optuna.exceptions.StorageInternalError, sqlalchemy.exc.OperationalError) as error:
        raise WriteError.from_path(path, getattr(error.__cause__, "orig", error.__cause__)) from None


class Study:
    def __init__(self, path: Path, seed: int) -> None:
        try:
            with convert_storage_errors(path):
                self._open_storage(path, seed)
        except (sqlalchemy.exc.SQLAlchemyError, RuntimeError) as error:
            raise GreenroomError(f"{path} is damaged ({type(error).__name__}). Start again with --force.") from None

    def _open_storage(self, path: Path, seed: int) -> None:
        url = sqlalchemy.URL.create("sqlite", database=str(path.absolute())).render_as_string()
        self._storage = optuna.storages.RDBStorage(url)
        self.optuna = optuna.create_study(
            storage=self._storage,
            study_name="auto",
            direction="maximize",
            load_if_exists=True,
            pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=2),
        )
        trials, attributes = self.optuna.trials, self.optuna.user_attrs
        with warnings.catch_warnings(action="ignore"):
            self.optuna.sampler = optuna.samplers.TPESampler(
                n_startup_trials=8, seed=(seed + len(trials)) % 2**32, constant_liar=True
            )
        self.metadata: StudyMetadata = attributes.get(_METADATA_KEY, {})
        self.candidates = [_decode_candidate(stored) for key, stored in attributes.items() if key.isdigit()]
        self.candidates.sort(key=lambda candidate: candidate.number)
        for trial in trials:
            if trial.state == TrialState.RUNNING:
                self.optuna.tell(trial.number, state=TrialState.FAIL)

    def save(self, candidate: Candidate | None = None) -> None:
        """Store the metadata, and `candidate` if there is one."""
        if candidate is not None:
            self.optuna.set_user_attr(str(candidate.number), dataclasses.asdict(candidate, dict_factory=_encode_fields))
        self.optuna.set_user_attr(_METADATA_KEY, self.metadata)

    def compute_importances(self) -> dict[str, float]:
        """Return the PED-ANOVA importance of each varied setting. Pruned trials count with their last objective."""
        objectives = {candidate.number: candidate.objective for candidate in self.candidates}
        completed_study = optuna.create_study(direction="maximize")
        completed_study.add_trials(
            optuna.create_trial(params=trial.params, distributions=trial.distributions, value=objectives[trial.number])
            for trial in self.optuna.trials
            if trial.params and objectives.get(trial.number) is not None
        )
        trials = completed_study.trials
        if len({trial.value for trial in trials}) < MIN_OBJECTIVES_FOR_IMPORTANCE:
            return {}
        with warnings.catch_warnings(action="ignore"):
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
            importances = optuna.importance.get_param_importances(completed_study, evaluator=evaluator)
        return {
            name: importance
            for name, importance in importances.items()
            if len({trial.params[name] for trial in trials if name in trial.params}) > 1
        }

    def close(self) -> None:
        self._storage.remove_session()
        self._storage.engine.dispose()


def _encode_fields(fields: list[tuple[str, object]]) -> dict[str, object]:
    return {_STORED_KEYS.get(name, name): value for name, value in fields}


def _decode_fields(stored: JsonObject) -> JsonObject:
    return {_FIELD_NAMES.get(key, key): value for key, value in stored.items()}


def _decode_candidate(stored: JsonObject) -> Candidate:
    """Attempts that were running when the search was killed are discarded."""
    fields = _decode_fields(stored)
    fields["first_attempt"] = fields["first_attempt"] and Attempt(**_decode_fields(fields["first_attempt"]))
    fields["repeats"] = [Attempt(**_decode_fields(attempt)) for attempt in fields["repeats"]]
    fields["started_repeat_count"] = len(fields["repeats"])
    if fields["state"] == "running":
        fields["state"] = "stopped"
    return Candidate(**fields)
