"""Tells a uint8 grid of cell codes from a camera image, which have the same Gymnasium space."""

import copy
from collections.abc import Iterator
from itertools import islice

import numpy as np

from greenroom.brains.base import RandomBrain
from greenroom.brains.model import Model
from greenroom.core.space_tree import iterate_leaves
from greenroom.core.spaces import Spaces
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.core.types import HostObservations
from greenroom.environments.base import Environment
from greenroom.training.checkpoint import read_checkpoint
from greenroom.training.run_directory import RunDirectory

MAX_GRID_RANGE = 63
"""The largest difference between two values of a grid. Divided by 255, they are too close to learn from quickly."""
MAX_PROBE_STEPS = 32


def resolve_grids(spaces: Spaces, environment: Environment, resumed_run: RunDirectory | None = None) -> Spaces:
    """Return the spaces of the policy: `spaces` with each uint8 image marked as a grid or not.

    A resumed run keeps the marks that it was trained with. They affect only the network and the model's inputs.
    """
    observation_space = copy.deepcopy(spaces.observation)
    images = {index: leaf for index, (_, leaf) in enumerate(iterate_leaves(observation_space)) if "image" in leaf}
    if not images:
        return spaces
    if resumed_run and (model := _load_saved_model(resumed_run)):
        grid_indices = {index for index, sensor in enumerate(model.spec.sensors) if sensor.is_grid}
    else:
        grid_indices = {index for index, leaf in images.items() if leaf.get("grid")}
        grid_indices |= _find_narrow_sensors(spaces, environment, images.keys() - grid_indices)
    for index, leaf in images.items():
        leaf["grid"] = index in grid_indices
    return Spaces(observation_space, spaces.action)


def _load_saved_model(run_directory: RunDirectory) -> Model | None:
    paths = [path for run in (run_directory, *run_directory.list_seed_runs()) for path in run.list_checkpoints()]
    checkpoint = next(filter(None, map(read_checkpoint, reversed(paths))), None)
    return Model(checkpoint.tensors["best_model"].tobytes()) if checkpoint else None


def _find_narrow_sensors(spaces: Spaces, environment: Environment, sensor_indices: set[int]) -> set[int]:
    """Return the sensors whose values in random play vary, but by no more than `MAX_GRID_RANGE`."""
    ranges = dict.fromkeys(sensor_indices, (255, 0))
    for observations in islice(_play_randomly(spaces, environment), MAX_PROBE_STEPS if ranges else 0):
        for index, (low, high) in ranges.items():
            ranges[index] = (
                int(np.min(observations[index], initial=low)),
                int(np.max(observations[index], initial=high)),
            )
        if all(high - low > MAX_GRID_RANGE for low, high in ranges.values()):
            break
    return {index for index, (low, high) in ranges.items() if 0 < high - low <= MAX_GRID_RANGE}


def _play_randomly(spaces: Spaces, environment: Environment) -> Iterator[HostObservations]:
    brain, turns = RandomBrain().attach(spaces), environment.reset(0)
    while True:
        requests = turns[DEFAULT_BEHAVIOR].requests
        yield requests.observations
        turns = environment.step({DEFAULT_BEHAVIOR: brain.decide(requests)})
