"""Trains game agents by deep reinforcement learning and exports a model that the game can run."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from greenroom.api import auto, evaluate, inspect, learn, load, play, report, reproduce, serve, train
    from greenroom.api.academy import Academy
    from greenroom.api.learning_brain import LearningBrain
    from greenroom.brains.base import Brain, HeuristicBrain, RandomBrain
    from greenroom.brains.model import Model
    from greenroom.brains.player import PlayerBrain
    from greenroom.core.errors import GreenroomError
    from greenroom.core.spec import Action, Bounds, Branch, Sensor, Spec
    from greenroom.environments.unity.vector_env import UnityVectorEnv
    from greenroom.scenes.arena import Arena
    from greenroom.scenes.base import Outcome, Scene

__all__ = [
    "Academy",
    "Action",
    "Arena",
    "Bounds",
    "Brain",
    "Branch",
    "GreenroomError",
    "HeuristicBrain",
    "LearningBrain",
    "Model",
    "Outcome",
    "PlayerBrain",
    "RandomBrain",
    "Scene",
    "Sensor",
    "Spec",
    "UnityVectorEnv",
    "auto",
    "evaluate",
    "inspect",
    "learn",
    "load",
    "play",
    "report",
    "reproduce",
    "serve",
    "train",
]

# Imported on first use, in this order, cheapest first: `--help` and `load` must not import JAX.
_EXPORTING_MODULES = (
    "core.errors",
    "api",
    "core.spec",
    "brains.base",
    "brains.player",
    "brains.model",
    "api.academy",
    "scenes.base",
    "scenes.arena",
    "environments.unity.vector_env",
)


def __getattr__(name: str) -> object:
    if name in __all__:
        for module_name in _EXPORTING_MODULES:
            module = importlib.import_module(f"greenroom.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'greenroom' has no attribute '{name}'")
