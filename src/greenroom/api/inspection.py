"""`greenroom.inspect` and `report`: describe targets, models, recordings and runs."""

from pathlib import Path
from typing import TYPE_CHECKING

from greenroom.api.evaluation import Overrides, open_academy
from greenroom.api.models import is_model, load
from greenroom.core.errors import GreenroomError
from greenroom.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from greenroom.api.academy import Academy
    from greenroom.core.spec import Spec
    from greenroom.core.types import JsonObject

RANDOM_EPISODE_COUNT = 5
MAX_RANDOM_EPISODE_STEPS = 1000


def report(*runs: str | Path, out: str | Path | None = None) -> Path:
    """Write one report on `runs`. The default is report.html, inside a single run or in the current directory."""
    from greenroom.reporting import page
    from greenroom.reporting.run_record import RunRecord

    if not runs:
        raise GreenroomError("runs is empty. Specify at least one run directory.")
    run_directories = [behavior_run for run in runs for behavior_run in RunDirectory(run).list_behavior_runs()]
    names = [run.path.resolve().name for run in run_directories]
    labels = [
        name if names.count(name) == 1 else str(run.path) for name, run in zip(names, run_directories, strict=True)
    ]
    default_path = RunDirectory(runs[0]).report if len(runs) == 1 else Path("report.html")
    path = Path(out or default_path)
    page.write_report_page(list(map(RunRecord.read, run_directories, labels)), path)
    return path


def inspect(subject: object, *, set: Overrides = ()) -> "JsonObject":
    """Describe a run, a model file, a recording or a target. A target gets the contract check of training."""
    if isinstance(subject, str | Path) and Path(subject).suffix.lower() == ".demo" and not set:
        return _inspect_recording(Path(subject))
    if not is_model(subject):
        with open_academy(subject, None, None, set) as academy:
            return _inspect_target(academy)
    if set:
        raise GreenroomError("--set applies to a target, not to a run or a model. Remove it.")
    if Path(subject).is_dir():
        return _inspect_run(RunDirectory(subject).get_single_behavior_run())
    return _inspect_model(subject)


def _inspect_recording(path: Path) -> "JsonObject":
    from greenroom.demonstrations import demo_format

    recording = demo_format.read_recording(path)
    description = {
        "kind": "recording",
        "behavior": recording.behavior,
        **_describe_spec(recording.spec),
        "records": len(recording.done),
        "done_records": int(recording.done.sum()),
        "reward_sum": float(recording.rewards.sum()),
        "action_is_in": "the same record" if recording.is_action_in_same_record else "the next record",
    }
    try:
        return description | {"steps": len(recording.to_experience().is_segment_end), "problems": []}
    except GreenroomError as error:
        return description | {"problems": [str(error)]}


def _inspect_model(path: str | Path) -> "JsonObject":
    from greenroom.export.unity_validation import find_unity_problems

    model = load(path)
    return {
        "kind": "model",
        **{key: model.metadata[key] for key in ("target", "game", "steps") if key in model.metadata},
        **_describe_spec(model.spec),
        "bytes": len(model.content),
        "problems": find_unity_problems(model),
    }


def _inspect_run(run_directory: RunDirectory) -> "JsonObject":
    from greenroom.reporting.run_record import RunRecord

    record = RunRecord.read(run_directory)
    description = {
        "kind": "run",
        "target": record.target,
        "ended": "not yet",
        **(record.result or {}),
        "steps": int(max((row.get("step", 0) for rows in record.seeds for row in rows), default=0)),
        "checkpoints": sum(len(run.list_checkpoints()) for run in [run_directory, *run_directory.list_seed_runs()]),
    }
    if run_directory.policy.is_file():
        model_description = _inspect_model(run_directory.policy)
        description |= {key: model_description[key] for key in ("sensors", "actions", "problems")}
    return description | {"out": str(run_directory.path), "settings": record.settings}


def _inspect_target(academy: "Academy") -> "JsonObject":
    from greenroom.api.jax_context import configure_jax_if_used
    from greenroom.brains.base import RandomBrain
    from greenroom.rollout.episode_runner import evaluate_brain
    from greenroom.utils.seeding import RandomStream, create_generator

    factory = academy.factory
    brain, rng = RandomBrain().attach(factory.spaces), create_generator(RandomStream.EVAL)
    episode_limit = min(academy.limit, MAX_RANDOM_EPISODE_STEPS)
    with configure_jax_if_used(factory), academy.watch_for_hangs():
        with factory.create_evaluation_environment(RANDOM_EPISODE_COUNT) as environment:
            evaluation = evaluate_brain(brain, environment, RANDOM_EPISODE_COUNT, rng, episode_limit)
        if factory.heuristic:
            academy.step(academy.heuristic())
        kind_description = factory.describe()
    return {
        "kind": factory.capabilities.description,
        "target": factory.name,
        **_describe_spec(academy.spec),
        **({"behaviors": ", ".join(factory.behavior_names)} if factory.behavior_names else {}),
        "time_limit": factory.capabilities.time_limit,
        "game": factory.parameters,
        **kind_description,
        "random_score": evaluation.mean_return,
        "random_episode_length": float(evaluation.episodes.lengths.mean()),
    }


def _describe_spec(spec: "Spec") -> "JsonObject":
    sensor_shapes = {sensor.name: list(sensor.shape) for sensor in spec.sensors}
    return {"sensors": sensor_shapes, "actions": spec.describe_actions()}
