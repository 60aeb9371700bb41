"""`greenroom.load`: loads a model from a run directory or an ONNX file."""

from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from greenroom.core.errors import GreenroomError
from greenroom.environments.unity.builds import SUFFIXES, find_program, is_executable
from greenroom.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from greenroom.brains.model import Model

MAX_MODEL_BYTES = 2**30


def load(run_or_onnx: str | Path) -> "Model":
    """Load a run's best policy, or a model file. `load(...).act(observation)` returns the greedy action."""
    from greenroom.brains.model import Model

    path = Path(run_or_onnx)
    model_path = RunDirectory(path).get_single_behavior_run().policy if path.is_dir() else path
    if not model_path.is_file():
        raise GreenroomError(
            f"{model_path} does not exist. Specify a directory that `greenroom train` wrote, or an .onnx file."
        )
    if model_path.stat().st_size > MAX_MODEL_BYTES:
        raise GreenroomError(f"{model_path} is over the limit of 1 GiB for a model.")
    if model_path.with_name(f"{model_path.name}.data").is_file():  # PyTorch may store the weights in a separate file.
        import onnx

        return Model(onnx.load(model_path).SerializeToString(), str(model_path))
    return Model(model_path.read_bytes(), str(model_path))


def is_model(subject: object) -> TypeGuard[str | Path]:
    """Return whether `subject` is the path of a run or a model. A directory that only shares a target's name is not."""
    if not isinstance(subject, str | Path):
        return False
    path, run_directory = Path(subject), RunDirectory(subject)
    if (
        path.suffix.lower() == ".onnx"
        or run_directory.list_behavior_runs()[0].manifest.is_file()
        or run_directory.policy.is_file()
    ):
        return True
    if ":" in path.name or path.suffix in (".py", ".demo"):
        return False
    if path.is_file():
        return path.suffix not in SUFFIXES and not is_executable(path)
    return path.parts[:1] == ("runs",) or (path.is_absolute() and find_program(path) is None)
