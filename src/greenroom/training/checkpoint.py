"""Checkpoint files: arrays in safetensors, counters in JSON, and a digest of both. Loading one runs no code."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from greenroom.core.errors import GreenroomError, WriteError
from greenroom.core.types import JsonObject
from greenroom.training import migrations
from greenroom.training.run_directory import RunDirectory
from greenroom.utils.atomic_files import replace_atomically

KEPT_CHECKPOINT_COUNT = 3
REPLAY_PREFIX = "train_state/replay/"

logger = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    tensors: dict[str, np.ndarray]
    metadata: JsonObject


def save_checkpoint(run_directory: RunDirectory, step_count: int, checkpoint: Checkpoint) -> None:
    path = run_directory.checkpoints / f"step-{step_count:014}.safetensors"
    run_directory.inventory.add_files(path)
    run_directory.checkpoints.mkdir(exist_ok=True)
    write_checkpoint(path, *checkpoint)
    run_directory.inventory.remove(run_directory.list_checkpoints()[:-KEPT_CHECKPOINT_COUNT])


def write_checkpoint(path: Path, tensors: dict[str, np.ndarray], metadata: JsonObject) -> None:
    text = json.dumps(metadata | {"format": migrations.RUN_FORMAT})
    header = {"metadata": text, "sha256": _compute_digest(tensors, text)}
    with replace_atomically(path) as temporary_path:
        try:
            # Directly to the file, because a replay buffer may take half of the machine's memory.
            safetensors.numpy.save_file(tensors, temporary_path, header)
        except safetensors.SafetensorError as error:
            raise WriteError.from_path(path, error) from None


def read_checkpoint(path: Path) -> Checkpoint | None:
    """Return the checkpoint in the current format, or None if the file is damaged."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            header = file.metadata()
        text = migrations.get_checkpoint_json(header)
        is_intact = header["sha256"] == _compute_digest(tensors, text)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return None
    return Checkpoint(*migrations.migrate_checkpoint(tensors, json.loads(text))) if is_intact else None


def load_latest_checkpoint(paths: Sequence[Path]) -> Checkpoint | None:
    """Return the last of `paths` that is intact, or None if there are none at all."""
    damaged_paths: list[Path] = []
    for path in reversed(paths):
        if checkpoint := read_checkpoint(path):
            for damaged_path in damaged_paths:
                logger.warning("The checkpoint %s is damaged. Falling back on %s.", damaged_path, path.name)
            return checkpoint
        damaged_paths.append(path)
    if damaged_paths:
        raise GreenroomError(
            f"Every checkpoint in {paths[0].parent} is damaged or is not Greenroom's, so the run cannot be resumed. "
            "Its policy.onnx is unchanged. Start a new run in another directory."
        )
    return None


def rename_damaged_checkpoints(run_directory: RunDirectory, restored_step: int) -> None:
    """Rename the checkpoints after `restored_step`, which failed to load, so that they are not the latest."""
    for path in run_directory.list_checkpoints():
        if int(path.stem.removeprefix("step-")) > restored_step:
            run_directory.inventory.add_files(new_path := path.with_name(f"damaged-{path.name}"))
            path.replace(new_path)
            run_directory.inventory.remove([path])


def copy_without_replay(source: Path, destination: Path) -> None:
    with safetensors.safe_open(source, "numpy") as file:
        names = [name for name in file.keys() if not name.startswith(REPLAY_PREFIX)]  # noqa: SIM118 (not a dict)
        metadata = json.loads(file.metadata()["metadata"])
        write_checkpoint(destination, {name: file.get_tensor(name) for name in names}, metadata)


def _compute_digest(tensors: Mapping[str, np.ndarray], text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.ravel().view(np.uint8).data)
    return digest.hexdigest()
