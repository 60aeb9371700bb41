"""Collects rollouts from an environment that Python steps, for any number of behaviors."""

import time
from collections.abc import Mapping

from greenroom.core.samplers import Sampler
from greenroom.core.turn import Turn
from greenroom.environments.base import Environment
from greenroom.rollout.base import Collector, Learner, Rollout, ShouldStop, WarmUp
from greenroom.rollout.behavior_collector import BehaviorCollector
from greenroom.rollout.self_play import League
from greenroom.utils.seeding import RandomStream, create_generator, draw_environment_seed


class StepCollector(Collector):
    can_overlap_updates = True

    def __init__(self, environment: Environment, seed: int) -> None:
        self._environment, self._seed = environment, seed
        self.restart(0)

    def restart(self, update_count: int) -> None:
        self._rng = create_generator(RandomStream.ACTIONS, self._seed, update_count)
        self._behaviors: dict[str, BehaviorCollector] = {}
        self._league = League(self._rng)
        self._turns: dict[str, Turn] | None = None

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        self._environment.set_parameters(samplers, self._seed)

    def prepare_warm_up(self, learners: Mapping[str, Learner]) -> WarmUp:
        turns = self._get_current_turns(learners)
        return WarmUp({name: self._behaviors[name].create_blank_experience(turns[name].requests) for name in turns})

    def collect_rollouts(self, learners: Mapping[str, Learner], should_stop: ShouldStop) -> dict[str, Rollout]:
        turns, behaviors = self._get_current_turns(learners), self._behaviors
        while not should_stop():
            # Return before selecting actions, so that no action comes from a policy that is about to change.
            if rollouts := {name: rollout for name in behaviors if (rollout := behaviors[name].pop_rollout())}:
                return rollouts
            actions = {name: behaviors[name].select_actions(turn.requests) for name, turn in turns.items()}
            self._turns = {}  # If the game disconnects in this step, these requests must not be answered again.
            start_time = time.perf_counter()
            turns = self._environment.step(actions)
            step_seconds = time.perf_counter() - start_time
            for learner in learners.values():
                learner.environment_seconds += step_seconds
            self._record_turns(turns, learners)
        return {}

    def _get_current_turns(self, learners: Mapping[str, Learner]) -> dict[str, Turn]:
        if self._turns is not None:
            return self._turns
        return self._record_turns(self._environment.reset(draw_environment_seed(self._rng)), learners)

    def _record_turns(self, turns: dict[str, Turn], learners: Mapping[str, Learner]) -> dict[str, Turn]:
        for name, turn in turns.items():
            if name not in self._behaviors:
                self._behaviors[name] = BehaviorCollector(learners[name], self._rng, self._league)
            self._behaviors[name].record_turn(turn)
        self._turns = turns
        return turns
