"""Type aliases for values whose types the user's environment defines."""

from collections.abc import Callable
from typing import Any

import gymnasium

type UserValue = Any
"""An observation, an action, an info entry, or an environment of a type that is not yet known."""
type GymEnv = gymnasium.Env[UserValue, UserValue]
type GymVectorEnv = gymnasium.vector.VectorEnv[UserValue, UserValue, UserValue]
type GymSpace = gymnasium.Space[UserValue]
type Info = dict[str, UserValue]
type Constructor = Callable[[bool], UserValue]
"""Takes `is_rendered` and returns a Gymnasium, vector or PettingZoo environment."""
