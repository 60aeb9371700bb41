"""Applies Greenroom's JAX configuration without importing JAX for environments that do not use it."""

import sys
from contextlib import AbstractContextManager, nullcontext

from greenroom.environments.factory import EnvironmentFactory, Target


def configure_jax_if_used(target: Target | None = None) -> AbstractContextManager[object]:
    """Return `xla.configure_jax()` if JAX is already imported or `target` has a JAX form, or else a no-op context."""
    if "jax" in sys.modules or (isinstance(target, EnvironmentFactory) and target.create_jax_environment() is not None):
        from greenroom.utils import xla

        return xla.configure_jax()
    return nullcontext()
