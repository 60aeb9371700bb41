"""The paper's external brain."""

import tempfile
from pathlib import Path
from typing import Self

from greenroom.api.models import load
from greenroom.brains.base import Brain
from greenroom.brains.model import Model
from greenroom.core.errors import GreenroomError
from greenroom.core.spaces import Spaces
from greenroom.core.spec import Action
from greenroom.core.turn import Requests
from greenroom.training.results import TrainingResult
from greenroom.utils.atomic_files import write_atomically


class LearningBrain(Brain):
    """A brain that `Academy.train` trains. It acts with the best policy of its run.

    It accepts any setting. Its run directory is `out`, or a temporary directory with the lifetime of the brain.
    """

    def __init__(self, out: str | Path | None = None, **settings: object) -> None:
        self._temporary_directory = None if out else tempfile.TemporaryDirectory()
        self.out = Path(self._temporary_directory.name if self._temporary_directory else str(out))
        self.settings = settings
        self.result: TrainingResult | None = None
        self._model: Model | None = None

    @property
    def model(self) -> Model:
        """The best exported policy so far."""
        if self._model is None:
            raise GreenroomError("This brain has not learned anything yet. Call academy.train(brain) first.")
        return self._model

    def load_result(self, result: TrainingResult) -> None:
        """Store `result`, and reload the best policy from the run directory."""
        self.result, self._model = result, load(self.out)

    def attach(self, spaces: Spaces, environment_name: str = "the environment") -> Self:
        self.model.attach(spaces, environment_name)
        return super().attach(spaces, environment_name)

    def decide(self, requests: Requests) -> Action:
        return self.model.decide(requests)

    def reset_recurrent_state(self, slots: list[int] | None = None) -> None:
        self.model.reset_recurrent_state(slots)

    def save(self, path: str | Path) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(path), self.model.content)
