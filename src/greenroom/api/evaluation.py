"""`greenroom.evaluate` and `play`: resolve the user's arguments to an academy and its brains."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from greenroom.api.models import is_model, load
from greenroom.core.errors import GreenroomError, suggest_name
from greenroom.training.results import EvaluationResult
from greenroom.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from greenroom.api.academy import Academy
    from greenroom.brains.base import Brain
    from greenroom.brains.model import Model

BRAIN_NAMES = ("heuristic", "player", "random")
UNITY_TASK_ARGUMENTS = ("behavior", "parameters")
"""A model may specify its task, but never the arguments that are passed to the user's executable."""

type Overrides = Mapping[str, object] | Iterable[str]
"""Setting values by name, or `KEY=VALUE` strings as `--set` takes them."""
type BrainSource = str | Brain | Callable[..., object]
"""One of `BRAIN_NAMES`, `file.py:function`, a brain, or a function from an observation to an action."""

log = logging.getLogger(__name__)


def evaluate(
    subject: object,
    *,
    on: object = None,
    brain: BrainSource | None = None,
    opponent: BrainSource | Path | None = None,
    episodes: int = 100,
    time_scale: float | None = None,
    seed: int = 0,
    set: Overrides = (),
) -> EvaluationResult:
    """Evaluate a model's greedy policy on fresh episodes of its training environment, or of `on`.

    With `brain`, `subject` may be a target instead of a model.
    """
    start_time = time.perf_counter()
    path = Path(str(subject))
    if brain is None and not is_model(subject) and not path.exists():
        raise GreenroomError(
            f"{subject} does not exist. Specify a run directory, such as runs/{path.name}, or an .onnx file. "
            "To evaluate a target without a model, add --brain."
        )
    model = load(path) if brain is None or is_model(subject) else None
    with open_academy(subject, on, model, set, time_scale, seed=seed) as academy:
        _set_other_brains(academy, opponent, subject, seed)
        result = academy.evaluate(_resolve_brain(brain, model, academy, seed), episodes)
    return dataclasses.replace(result, seconds=time.perf_counter() - start_time, out=path if model else None)


def play(
    subject: object,
    *,
    on: object = None,
    brain: BrainSource | None = None,
    opponent: BrainSource | Path | None = None,
    save: str | Path | None = None,
    record: str | Path | None = None,
    episodes: int | None = None,
    agents: int | None = None,
    speed: float = 1,
    time_scale: float | None = None,
    seed: int = 0,
    set: Overrides = (),
) -> list[float]:
    """Render episodes of a model, or of a target with another brain, as `Academy.play` does."""
    model = None
    if is_model(subject):
        run_directory = RunDirectory(subject)
        behavior_runs = run_directory.list_behavior_runs()
        # All behaviors of one environment appear in each behavior's video, so the first is sufficient.
        subject = behavior_runs[0].path if len(behavior_runs) > 1 and run_directory.manifest.exists() else subject
        model = load(subject)
    with open_academy(subject, on, model, set, time_scale, default_time_scale=1, seed=seed, agents=agents) as academy:
        _set_other_brains(academy, opponent, subject, seed)
        return academy.play(
            _resolve_brain(brain, model, academy, seed), save=save, record=record, episodes=episodes, speed=speed
        )


def open_academy(
    subject: object,
    on: object,
    model: "Model | None",
    overrides: Overrides,
    time_scale: float | None = None,
    default_time_scale: float = 20,
    *,
    seed: int = 0,
    agents: int | None = None,
) -> "Academy":
    """Create an academy for `subject`, or for `model`. A model's training environment keeps its recorded arguments."""
    from greenroom.api.academy import Academy
    from greenroom.environments.registry import find_recorded_target, find_target
    from greenroom.training.config_layers import merge_layers, parse_overrides

    if model is None and on is not None:
        raise GreenroomError(f"--on selects the environment for a model, but {subject} is a target, so leave --on out.")
    metadata = model.metadata if model else {}
    if model and on is None:
        reference = find_recorded_target(metadata.get("target"), model.name)
    else:
        reference = find_target(on if model else subject)
    is_training_target = reference.is_recorded_as(metadata.get("target"))
    recorded = {key: metadata.get(key) for key in ("game", "evaluation_limit")} if is_training_target else {}
    if reference.kind.name == "unity":
        task = {key: value for key, value in (recorded.get("game") or {}).items() if key in UNITY_TASK_ARGUMENTS}
        recorded["game"] = task | {"time_scale": default_time_scale}
    elif time_scale is not None:
        raise GreenroomError("--time-scale is for Unity games. To change the playback speed of others, use --speed.")
    time_scale_override = {} if time_scale is None else {"game.time_scale": time_scale}
    settings = merge_layers(recorded, parse_overrides(overrides), time_scale_override)
    arguments, evaluation_limit = dict(settings.pop("game", {})), settings.pop("evaluation_limit", None)
    game_timeout = settings.pop("game_timeout", None)
    if settings:
        raise GreenroomError(
            f"'{next(iter(settings))}' cannot be set here. Expected game.NAME, evaluation_limit or game_timeout."
        )
    academy = Academy(
        reference,
        agents=agents,
        seed=seed,
        game=arguments,
        evaluation_limit=evaluation_limit,
        game_timeout=game_timeout,
    )
    if not is_training_target:
        with academy.watch_for_hangs():
            if academy.target.is_zero_sum():
                academy.target.assign_teams()
        behavior_name = (metadata.get("game") or {}).get("behavior")
        if behavior_name in academy.target.behavior_names and "behavior" not in arguments:
            academy.target = academy.target.select_behavior(behavior_name)
            academy.spec = academy.target.spaces.spec
    return academy


def _set_other_brains(academy: "Academy", opponent: BrainSource | Path | None, subject: object, seed: int) -> None:
    """Set the opponent, and load the other behaviors' models from the directories next to that of `subject`."""
    if opponent is not None:
        academy.set_opponent(
            load(opponent) if is_model(opponent) else _resolve_brain(opponent, None, academy, seed + 1)
        )
    if academy.target.behavior_names and is_model(subject):
        path = Path(subject)
        parent_run = (path if path.is_dir() else path.parent).absolute().parent
        for name in academy.target.behavior_names:
            if RunDirectory(parent_run / name).policy.is_file():
                academy.factory.behavior_brains[name] = load(parent_run / name)


def _resolve_brain(source: object, model: "Model | None", academy: "Academy", seed: int) -> "Brain":
    """Return the brain that `source` specifies. The default is `model`, then the heuristic, then a random brain."""
    from greenroom.brains.base import Brain, HeuristicBrain, RandomBrain
    from greenroom.brains.player import PlayerBrain

    match source:
        case None:
            if model and not model.is_greedy:
                log.warning(
                    "%s comes from an older trainer and has no greedy outputs, so its actions are sampled.", model.name
                )
            return model or (academy.heuristic() if academy.factory.heuristic else RandomBrain(seed))
        case "heuristic":
            return academy.heuristic()
        case "player":
            return PlayerBrain()
        case "random":
            return RandomBrain(seed)
        case str():
            source = _load_brain_source(source)
    if isinstance(source, Brain):
        return source
    if not callable(source):
        raise GreenroomError(f"A heuristic is a function that takes an observation, and {source!r:.80} is not.")
    return HeuristicBrain(source)


def _load_brain_source(import_string: str) -> object:
    from greenroom.environments.importing import load_object_from_file

    filename, _, object_name = import_string.rpartition(":")
    if not filename.endswith(".py"):
        raise GreenroomError(
            f"There is no brain '{import_string}'.{suggest_name(import_string, BRAIN_NAMES)} "
            f"Expected one of: {', '.join(BRAIN_NAMES)}, file.py:function."
        )
    return load_object_from_file(Path(filename), object_name)
