"""The algorithms by the name that `--algo` takes. Importing this module does not import JAX."""

import pkgutil
from typing import TYPE_CHECKING, Any

from greenroom.core.errors import GreenroomError, suggest_name

if TYPE_CHECKING:
    from greenroom.algorithms.base import Algorithm

type AlgorithmClass = type[Algorithm[Any, Any]]

PLAIN_SAC_SETTINGS: dict[str, object] = {
    "batch_norm": False,
    "normalize_returns": False,
    "final_learning_rate_ratio": 0,
    "actor_update_every": 1,
    "background_updates": False,
    "entropy_per_action": -1,
    "n_step": 1,
    "twin_reduction": "min",
}
"""These turn `sac` into the algorithm of Haarnoja et al. (2018), which is also ML-Agents'."""

_algorithms: dict[str, AlgorithmClass | str] = {
    "ppo": "greenroom.algorithms.ppo:PPO",
    "actor-critic": "greenroom.algorithms.actor_critic:ActorCritic",
    "sac": "greenroom.algorithms.sac:SAC",
    "poca": "greenroom.algorithms.poca:POCA",
    "clone": "greenroom.algorithms.behavioral_cloning:BehavioralCloning",
}


def register_algorithm(name: str, algorithm_class: AlgorithmClass | str) -> None:
    """Register an `Algorithm` subclass, or a `module:Class` string that is imported on first use."""
    _algorithms[name] = algorithm_class


def get_algorithm_class(name: str) -> AlgorithmClass:
    if name not in _algorithms:
        raise GreenroomError(
            f"There is no algorithm '{name}'.{suggest_name(name, _algorithms)} "
            f"Expected one of: {', '.join(_algorithms)}."
        )
    entry = _algorithms[name]
    algorithm_class: AlgorithmClass = pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
    return algorithm_class


def list_algorithm_names() -> list[str]:
    return list(_algorithms)
