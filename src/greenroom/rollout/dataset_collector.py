"""The collector for offline algorithms: every rollout is the same recorded dataset."""

from collections.abc import Mapping

import jax

from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.core.transition import Episodes, Experience
from greenroom.rollout.base import Collector, Learner, Rollout, ShouldStop, WarmUp


class DatasetCollector(Collector):
    def __init__(self, dataset: Experience) -> None:
        self._experience: Experience = jax.device_put(jax.tree.map(lambda column: column[:, None], dataset))

    def collect_rollouts(self, learners: Mapping[str, Learner], should_stop: ShouldStop) -> dict[str, Rollout]:
        step_count = learners[DEFAULT_BEHAVIOR].algorithm.rollout_length
        return {DEFAULT_BEHAVIOR: Rollout(step_count, Episodes.concatenate([]), self._experience)}

    def prepare_warm_up(self, learners: Mapping[str, Learner]) -> WarmUp:
        return WarmUp({DEFAULT_BEHAVIOR: self._experience})
