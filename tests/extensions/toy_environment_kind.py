"""An environment kind defined outside the package: contextual bandits, named `bandit:ARMS`, such as `bandit:3`."""

import numpy as np

from greenroom import Branch, Sensor, Spec
from greenroom.core.spaces import Spaces
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.core.turn import Endings, Requests, Turn
from greenroom.environments.base import Environment
from greenroom.environments.factory import Capabilities, EnvironmentFactory
from greenroom.environments.registry import EnvironmentKind, TargetReference, register_environment_kind


class BanditEnvironment(Environment):
    """Each episode has one step. The observation is one-hot, and choosing its index earns a reward of 1."""

    def __init__(self, spec, agent_count):
        self.specs, self.agent_count = {DEFAULT_BEHAVIOR: spec}, agent_count
        self._arm_count, self._slots = spec.branches[0].size, np.arange(agent_count)

    def reset(self, seed, once=False):
        self._rng = np.random.default_rng(seed)
        return {DEFAULT_BEHAVIOR: Turn(None, self._sample_requests())}

    def step(self, actions):
        rewards = (actions[DEFAULT_BEHAVIOR].discrete[:, 0] == self._best_arms).astype(float)
        endings = Endings(self._slots, self._observations, rewards, np.ones(self.agent_count, bool), rewards)
        return {DEFAULT_BEHAVIOR: Turn(endings, self._sample_requests())}

    def _sample_requests(self):
        self._best_arms = self._rng.integers(self._arm_count, size=self.agent_count)
        self._observations = (np.eye(self._arm_count, dtype=np.float32)[self._best_arms],)
        masks = np.ones((self.agent_count, self._arm_count), bool)
        return Requests(self._slots, self._observations, np.zeros(self.agent_count), masks)


class BanditFactory(EnvironmentFactory):
    capabilities = Capabilities(description="contextual bandit", time_limit=1, has_success=True)

    def __init__(self, name, arm_count):
        self.name, self.arguments, self.parameters = name, {}, {}
        self.spaces = Spaces.from_spec(Spec(sensors=[Sensor("context", arm_count)], branches=[Branch(arm_count)]))

    def create_environment(self, agent_count, worker_count=0, is_rendered=False):
        return BanditEnvironment(self.spaces.spec, agent_count)


class BanditKind(EnvironmentKind):
    name = "bandit"

    def matches_path(self, path):
        return path.startswith("bandit:")

    def resolve_string(self, text):
        return TargetReference(text, int(text.removeprefix("bandit:")), self)

    def create_target(self, reference, arguments, seed, create_worker):
        return BanditFactory(reference.name, reference.source)


register_environment_kind(BanditKind())
