"""Seeds EnvPool, which takes a seed only at construction, by replacing each pool with a new one."""

import warnings
from typing import Any

from greenroom.environments.reachability import list_reachable_objects


def find_env_pools(root: object) -> list[Any]:
    return [
        value
        for value in list_reachable_objects(root)
        if any(base.__name__ == "EnvPoolMixin" for base in type(value).__mro__)
    ]


class EnvPoolSeeder:
    """Replaces the pools that are attributes of `root` or of the wrappers that it holds."""

    def __init__(self, root: object) -> None:
        pools = {id(pool): pool for pool in find_env_pools(root)}
        self._references = [
            (attributes, name, value)
            for holder in (list_reachable_objects(root) if pools else ())
            if type(attributes := getattr(holder, "__dict__", None)) is dict
            for name, value in attributes.items()
            if id(value) in pools
        ]
        """The attribute dictionary of a holder, the attribute's name, and the original pool."""
        self._originals = list(pools.values())
        self._replacements: dict[int, Any] = {}

    def seed(self, seed: int) -> None:
        if not self._originals:
            return
        warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
        self.restore()
        for pool in self._originals:
            config = pool.spec.config
            seeds: dict[str, object] = {"seed": seed} | ({"env_seed": []} if hasattr(config, "env_seed") else {})
            replacement = self._replacements[id(pool)] = type(pool)(type(pool.spec)(config._replace(**seeds)))
            vars(replacement).update({name: value for name, value in vars(pool).items() if name.startswith("_render")})
            seed += config.num_envs
        for attributes, name, pool in self._references:
            attributes[name] = self._replacements[id(pool)]

    def restore(self) -> None:
        for attributes, name, pool in self._references:
            attributes[name] = pool
        while self._replacements:
            self._replacements.popitem()[1].close()
