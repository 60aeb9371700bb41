"""Detects a zero-sum or constant-sum game, in which the mean return over all agents is the same for every policy."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from greenroom.brains.base import RandomBrain
from greenroom.core.spaces import Spaces
from greenroom.environments.base import Environment
from greenroom.environments.probe import step_randomly

MIN_DECISIVE_COUNT = 24
"""Independent rewards cancel in one game or step with a probability of at most 1/2."""
RELATIVE_TOLERANCE = 1e-5
# The budgets of random play are in steps, so that the result does not depend on the machine's speed.
MAX_PROBE_STEPS = 256
MAX_UNBALANCED_STEPS = 32
"""The budget if a step's rewards have a nonzero sum and no game has ended."""
MAX_CONFIRMATION_STEPS = 2048
"""The budget while every game so far is zero-sum, but there are too few of them."""


class ReturnBalance:
    """Accumulates evidence from rewards and returns. A game without rewards is evidence for neither side."""

    def __init__(self, agent_ids: Sequence[Hashable]) -> None:
        self._agent_ids = agent_ids
        self.has_varying_sum = False
        self.reward_groups = [0] * len(agent_ids)
        """For each agent, a number that it shares with the agents whose return has equaled its own in every game."""
        self._decisive_game_count = self._decisive_step_count = 0
        self._do_rewards_cancel = True
        self._first_returns: np.ndarray | None = None

    @property
    def decisive_count(self) -> int:
        """The games that had a winner. In a long game, the steps that had one count while all rewards cancel."""
        return max(self._decisive_game_count, self._decisive_step_count if self._do_rewards_cancel else 0)

    @property
    def is_zero_sum(self) -> bool:
        return not self.has_varying_sum and self.decisive_count >= MIN_DECISIVE_COUNT

    @property
    def step_budget(self) -> int:
        """The number of random steps that the evidence so far justifies."""
        if self.has_varying_sum:
            return 0
        if 0 < self.decisive_count < MIN_DECISIVE_COUNT:
            return MAX_CONFIRMATION_STEPS
        is_unbalanced = not self._do_rewards_cancel and self._first_returns is None
        return MAX_UNBALANCED_STEPS if is_unbalanced else MAX_PROBE_STEPS

    def record_step(self, rewards: Mapping[Hashable, float], final_returns: Mapping[Hashable, float] | None) -> None:
        """`final_returns` is given if the step has ended the game."""
        if self._do_rewards_cancel and (magnitude := sum(map(abs, rewards.values()))):
            self._do_rewards_cancel = abs(sum(rewards.values())) <= RELATIVE_TOLERANCE * magnitude
            self._decisive_step_count += 1
            if self._first_returns is None:
                self._split_groups(rewards)
        if final_returns is not None:
            self._record_game(final_returns)

    def _record_game(self, returns_by_agent: Mapping[Hashable, float]) -> None:
        returns = np.array([returns_by_agent.get(agent_id, 0.0) for agent_id in self._agent_ids])
        first_returns = self._first_returns = returns if self._first_returns is None else self._first_returns
        tolerance = RELATIVE_TOLERANCE * max(np.abs(returns).sum(), np.abs(first_returns).sum())
        self.has_varying_sum |= bool(abs(returns.sum() - first_returns.sum()) > tolerance)
        # With a nonzero sum, a fixed payment to each agent is not a competition.
        baseline = 0 if abs(returns.sum()) <= tolerance else first_returns
        self._decisive_game_count += bool(np.abs(returns - baseline).max() > tolerance)
        self._split_groups(returns_by_agent)

    def _split_groups(self, values: Mapping[Hashable, float]) -> None:
        groups: dict[tuple[int, float], int] = {}
        keys = zip(self.reward_groups, (values.get(agent_id, 0.0) for agent_id in self._agent_ids), strict=True)
        self.reward_groups = [groups.setdefault(key, len(groups)) for key in keys]


def play_random_games(environment: Environment, spaces: Mapping[str, Spaces], balance: ReturnBalance) -> None:
    """Step `environment`, which records its games in `balance`, until their sum varies or the budget is spent."""
    brains = {name: RandomBrain().attach(behavior_spaces) for name, behavior_spaces in spaces.items()}
    turns, step_count = environment.reset(0), 0
    while step_count < balance.step_budget:
        turns, step_count = step_randomly(environment, brains, turns), step_count + 1
