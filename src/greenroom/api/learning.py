"""`greenroom.learn` and `greenroom.serve`: the trainer's and the game's side of Unity's protocol."""

import dataclasses
import importlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from greenroom.core.errors import GreenroomError
from greenroom.core.types import JsonObject
from greenroom.training.results import TrainingResult


@dataclass(frozen=True)
class LearnResult:
    configuration: JsonObject
    """Resolved, in the structure of configuration.yaml."""
    ended: Literal["checked", "finished", "interrupted", "game stopped"] = "checked"
    out: Path | None = None
    seconds: float = 0
    behaviors: dict[str, TrainingResult] = field(default_factory=dict)
    """Empty after inference, which saves nothing."""

    def to_json(self) -> JsonObject:
        if self.ended == "checked":
            return self.configuration
        behaviors = {name: result.to_json() for name, result in self.behaviors.items()}
        return {"out": str(self.out), "seconds": self.seconds, "ended": self.ended, "behaviors": behaviors}


def learn(*argv: str | Path, on_summary: Callable[[str], None] = lambda line: None) -> LearnResult:
    """Do what `mlagents-learn` does with these arguments: `learn("config.yaml", "--run-id", "first")`.

    Ctrl-C saves and exports, and the result's `ended` is then "interrupted".
    """
    start_time = time.perf_counter()
    from greenroom.mlagents.flags import parse_arguments

    request = parse_arguments([str(argument) for argument in argv])
    result = LearnResult(request.configuration.model_dump(mode="json"))
    if request.check:
        return result

    from greenroom.mlagents.session import LearnSession
    from greenroom.utils.signals import handle_stop_signals

    with ExitStack() as resources:
        if request.configuration.debug:
            logger = logging.getLogger("greenroom")
            resources.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.DEBUG)
        session = LearnSession(request, on_summary, resources)
        if not request.no_media:
            importlib.import_module("greenroom.reporting.page")  # While the game loads.
        session.prepare()
        should_stop = resources.enter_context(handle_stop_signals())
        is_game_stopped = session.train(should_stop)
        behaviors = session.finish()
        if behaviors and not request.no_media:
            from greenroom.api.inspection import report

            report(session.results.path, out=session.results.report)
    return dataclasses.replace(
        result,
        ended="interrupted" if should_stop() else "game stopped" if is_game_stopped else "finished",
        out=session.results.path,
        seconds=time.perf_counter() - start_time,
        behaviors=behaviors,
    )


def serve(
    scene: object,
    *,
    mlagents_port: int = 5004,
    agents: int = 12,
    behavior: str | None = None,
    wait: float = 60,
    set: Mapping[str, object] | Iterable[str] = (),
) -> int:
    """Run a scene as a Unity game for the trainer on `mlagents_port`. Return the number of steps that it took."""
    from greenroom.api.evaluation import open_academy
    from greenroom.environments.registry import find_target
    from greenroom.scenes.factory import SceneFactory
    from greenroom.scenes.serving import SceneServer
    from greenroom.utils.xla import configure_jax

    if not 1 <= mlagents_port < 2**16 or not 1 <= agents <= 2**16 or not wait > 0:
        raise GreenroomError("mlagents_port and agents must each be from 1 to 65,535, and wait must be above 0.")
    if (reference := find_target(scene)).kind.name != "scene":
        raise GreenroomError(f"{reference.name} is not a scene, and only a scene can be served.")
    with configure_jax():
        target = open_academy(reference, None, None, set).target
        assert isinstance(target, SceneFactory)
        server = SceneServer(target.scene, behavior or reference.directory_name, agents)
        server.serve(mlagents_port, wait)
    return server.step_count
