"""Demonstrations as the target of `train`. There is no game, so a policy is evaluated on held-out transitions."""

from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.fields import validate_value
from greenroom.core.spaces import Spaces
from greenroom.core.types import FloatOrder
from greenroom.demonstrations import demo_format
from greenroom.demonstrations.dataset import load_demonstrations
from greenroom.environments.factory import Capabilities, DatasetTarget
from greenroom.environments.watchdog import GAME_TIMEOUT

HELD_OUT_INTERVAL = 10
"""One episode in this many is held out or, with fewer episodes, that fraction of the steps."""


class DemonstrationTarget(DatasetTarget):
    def __init__(self, name: str, path: Path, arguments: Mapping[str, object]) -> None:
        if unknown_names := arguments.keys() - {"float_order"}:
            raise GreenroomError(f"A recording takes no argument '{min(unknown_names)}', only float_order. Remove it.")
        float_order = validate_value(FloatOrder, "game.float_order", arguments.get("float_order", "auto"))
        self.name, self.arguments, self.parameters = name, dict(arguments), dict(arguments)
        self.capabilities = Capabilities(
            description="recording", evaluation_source="demonstrations", has_own_window=True
        )
        self.spaces = Spaces.from_spec(demo_format.read_recording(demo_format.list_demo_files(path)[0]).spec)
        transitions = load_demonstrations(path, self.spaces.spec, float_order)
        if len(transitions.is_segment_end) < 2:
            raise GreenroomError(f"{path} holds a single step. Record for longer.")
        is_held_out = _select_held_out_rows(np.asarray(transitions.is_segment_end))
        self.training_data = jax.tree.map(lambda column: column[~is_held_out], transitions)
        self.held_out_data = jax.tree.map(lambda column: column[is_held_out], transitions)

    def check_run_settings(self, user_settings: Mapping[str, object]) -> None:
        if user_settings.get("game_timeout", GAME_TIMEOUT) != GAME_TIMEOUT:
            raise GreenroomError(
                f"game_timeout is not supported: {self.name} takes no live steps. Remove that setting."
            )


def _select_held_out_rows(is_segment_end: np.ndarray) -> np.ndarray:
    """Return a boolean mask over the rows."""
    episode_indices, row_count = np.cumsum(is_segment_end) - is_segment_end, len(is_segment_end)
    if episode_indices[-1] >= HELD_OUT_INTERVAL - 1:
        is_held_out: np.ndarray = episode_indices % HELD_OUT_INTERVAL == HELD_OUT_INTERVAL - 1
        return is_held_out
    return np.arange(row_count) >= row_count - max(row_count // HELD_OUT_INTERVAL, 1)
