"""The self-play schedule: team changes, opponent swaps, Elo updates and evaluation games."""

from typing import TYPE_CHECKING

import numpy as np

from greenroom.core.turn import Endings, Turn, grow_table, select_agents
from greenroom.rollout.self_play.opponent_pool import EARLY_SNAPSHOT_COUNT, OpponentPool

if TYPE_CHECKING:
    from greenroom.networks.policy import PolicyParams

TRAINING_STEPS_PER_EVALUATION_STEP = 9
NO_TEAM = -1


class League:
    """The state that all behaviors of one environment share: the learning team, and who is being evaluated.

    An Elo rating can rise while strategies cycle, so about a tenth of the steps are spent in evaluation games: each
    learning agent plays one whole episode against a fixed early snapshot.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.behaviors: list[SelfPlayBehavior] = []
        self.learning_team: int | None = None
        self.evaluated_behavior: SelfPlayBehavior | None = None
        self.evaluation_count = 0

    @property
    def opposing_pools(self) -> list[OpponentPool]:
        """The pools of the behaviors that have agents on a team that is not learning."""
        return [behavior.opponent_pool for behavior in self.behaviors if behavior.teams - {self.learning_team}]

    def change_learning_team(self) -> None:
        for behavior in self.behaviors:
            behavior.opponent_pool.state.steps_since_team_change = 0
        teams = sorted({team for behavior in self.behaviors for team in behavior.teams})
        self.learning_team = next((team for team in teams if team > (self.learning_team or 0)), teams[0])
        self.resume_rated_games()

    def start_evaluation(self, evaluated_behavior: "SelfPlayBehavior") -> None:
        self.evaluated_behavior = evaluated_behavior
        self.evaluation_count += 1
        for behavior in self.behaviors:
            behavior.opponent_pool.select_early_opponent(self.evaluation_count)

    def resume_rated_games(self) -> None:
        """End the evaluation, if one is in progress, and sample new opponents."""
        self.evaluated_behavior = None
        for behavior in self.behaviors:
            behavior.opponent_pool.sample_opponent(self.rng)

    def update_ratings(self, learning_pool: OpponentPool, outcome: float) -> None:
        """Apply the Elo update, with K = 1, for a game's `outcome`: 1 for a win, 0.5 for a draw or 0 for a loss."""
        opposing_pools = self.opposing_pools
        opponent_rating = float(np.mean([pool.opponent_rating for pool in opposing_pools]))
        rating_change = outcome - 1 / (1 + 10 ** ((opponent_rating - learning_pool.state.rating) / 400))
        learning_pool.state.rating += rating_change
        # Each behavior of the learning team reports the same game.
        learning_pools = [behavior.opponent_pool for behavior in self.behaviors if self.learning_team in behavior.teams]
        opponent_change = rating_change / len(learning_pools)
        for pool in opposing_pools:
            if pool.opponent_index is not None:
                pool.state.snapshot_ratings[pool.opponent_index] -= opponent_change
            elif not any(pool is other_pool for other_pool in learning_pools):
                pool.state.rating -= opponent_change


class SelfPlayBehavior:
    """Splits one behavior's agents into the learning team and its opponents. Every table is indexed by slot."""

    def __init__(self, opponent_pool: OpponentPool, league: League) -> None:
        self.opponent_pool, self._league = opponent_pool, league
        self.teams: set[int] = set()
        self._team_ids, self._group_ids = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self._is_playing, self._is_evaluated = np.zeros(0, bool), np.zeros(0, bool)
        self._learning_team: int | None = None
        self._steps_since_swap = self._steps_until_evaluation = self._evaluation_step_count = 0
        self._unstarted_evaluation_games = 0
        league.behaviors.append(self)
        if league.learning_team is None:
            league.learning_team = opponent_pool.state.learning_team

    def is_learning(self, slots: np.ndarray) -> np.ndarray:
        is_on_learning_team: np.ndarray = self._team_ids[slots] == self._learning_team
        return is_on_learning_team

    def record_turn(self, turn: Turn, params: "PolicyParams") -> tuple[Turn, np.ndarray]:
        """Return the learning team's part of `turn`, and a mask by slot of who was on that team at its endings.

        `params` is the current policy, which is added to the opponent pool if a snapshot is due.
        """
        league, (endings, requests, abandoned) = self._league, turn
        team_ids = np.zeros(len(requests.slots), np.int64) if requests.teams is None else requests.teams
        self.teams.update(np.unique(team_ids).tolist())
        self._grow_tables(np.array([*turn.vacated_slots, *requests.slots.tolist()], np.intp))
        if league.learning_team is None:
            league.learning_team = min(self.teams, default=None)
        if abandoned is not None:
            self._unstarted_evaluation_games += int(self._is_evaluated[abandoned].sum())
            self._is_playing[abandoned] = self._is_evaluated[abandoned] = False
        if self._learning_team != league.learning_team:
            self._learning_team = self.opponent_pool.state.learning_team = league.learning_team
            abandoned, self._is_evaluated[:] = np.arange(len(self._team_ids)), False
        was_learning = self._team_ids == self._learning_team
        if endings is not None:
            self._is_playing[endings.slots] = False
            draw_reward = self._find_draw_reward(endings)
            endings = select_agents(endings, was_learning[endings.slots])
            self._record_outcomes(endings, draw_reward)
        is_episode_start = ~self._is_playing[requests.slots]
        self._team_ids[requests.slots], self._is_playing[requests.slots] = team_ids, True
        self._group_ids[requests.slots] = 0 if requests.groups is None else requests.groups
        is_learning = team_ids == self._learning_team
        learning_steps = int(is_learning.sum())
        if league.evaluated_behavior is self:
            self._advance_evaluation(requests.slots[is_learning & is_episode_start], learning_steps)
        else:
            self._start_evaluation_if_due(learning_steps)
        self._advance_schedule(learning_steps, len(team_ids) - learning_steps, params)
        return Turn(endings, select_agents(requests, is_learning), abandoned), was_learning

    def _sum_by_group(self, endings: Endings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the ids of the groups in `endings`, each agent's index into them, and each group's final reward."""
        group_ids = self._group_ids[endings.slots]
        final_rewards = endings.rewards + (0 if endings.group_rewards is None else endings.group_rewards)
        # An agent without a group is the only known member of its team in its game.
        unique_ids, indices = np.unique(np.where(group_ids == 0, -1 - endings.slots, group_ids), return_inverse=True)
        return unique_ids, indices, np.bincount(indices, final_rewards)

    def _find_draw_reward(self, endings: Endings) -> float:
        """Return 0, or the groups' mean reward if several teams end and none is negative, as when a loss pays 0."""
        *_, rewards = self._sum_by_group(endings)
        has_opponents = len(np.unique(self._team_ids[endings.slots])) > 1
        return float(rewards.mean()) if has_opponents and rewards.min() >= 0 else 0

    def _record_outcomes(self, endings: Endings, draw_reward: float) -> None:
        """Update win rates and ratings once for each game, from its group's final reward relative to `draw_reward`."""
        league, (game_ids, games, rewards) = self._league, self._sum_by_group(endings)
        outcomes = np.where(np.isclose(rewards, draw_reward, atol=0), 0.5, rewards > draw_reward)
        is_game_over = ~np.isin(game_ids, self._group_ids[self._is_playing])
        is_evaluated = (np.bincount(games, self._is_evaluated[endings.slots]) > 0) & is_game_over
        self._is_evaluated[endings.slots] = False
        is_terminal = np.bincount(games, ~endings.terminal) == 0
        is_rated = is_game_over & is_terminal & (league.evaluated_behavior is None) & bool(league.opposing_pools)
        for metric_name, mask in (("early_win_rate", is_evaluated), ("win_rate", is_rated)):
            if mask.any():
                self.opponent_pool.wins_by_metric.setdefault(metric_name, []).extend((outcomes[mask] == 1).tolist())
        for outcome in outcomes[is_rated].tolist():
            league.update_ratings(self.opponent_pool, outcome)

    def _start_evaluation_if_due(self, learning_steps: int) -> None:
        self._steps_until_evaluation -= learning_steps
        if (
            learning_steps
            and self._steps_until_evaluation <= 0
            and len(self.opponent_pool.early_snapshots) == EARLY_SNAPSHOT_COUNT
            and self._league.evaluated_behavior is None
            and self._league.opposing_pools
        ):
            self._unstarted_evaluation_games = int((self._is_playing & (self._team_ids == self._learning_team)).sum())
            self._evaluation_step_count = 0
            self._league.start_evaluation(self)

    def _advance_evaluation(self, starting_slots: np.ndarray, learning_steps: int) -> None:
        evaluated_slots = starting_slots[: self._unstarted_evaluation_games]
        self._is_evaluated[evaluated_slots] = True
        self._unstarted_evaluation_games -= len(evaluated_slots)
        self._evaluation_step_count += learning_steps
        is_complete = not (self._unstarted_evaluation_games or self._is_evaluated.any())
        # An episode may never end, and must not block the league indefinitely.
        if is_complete or self._evaluation_step_count > self.opponent_pool.settings.team_change:
            self._steps_until_evaluation = TRAINING_STEPS_PER_EVALUATION_STEP * self._evaluation_step_count
            self._is_evaluated[:] = False
            self._league.resume_rated_games()

    def _advance_schedule(self, learning_steps: int, opponent_steps: int, params: "PolicyParams") -> None:
        """Take a snapshot, swap the opponent and change the learning team, each when it is due."""
        pool, league = self.opponent_pool, self._league
        state, settings = pool.state, pool.settings
        state.steps_since_snapshot += learning_steps
        state.steps_since_team_change += learning_steps
        self._steps_since_swap += opponent_steps
        if state.steps_since_snapshot >= settings.save_steps:
            pool.add_snapshot(params)
        if self._steps_since_swap >= settings.swap_steps and league.evaluated_behavior is None:
            self._steps_since_swap = 0
            pool.sample_opponent(league.rng)
        is_team_change_due = learning_steps and state.steps_since_team_change >= settings.team_change
        if is_team_change_due and league.evaluated_behavior is not self:
            league.change_learning_team()

    def _grow_tables(self, slots: np.ndarray) -> None:
        self._team_ids = grow_table(self._team_ids, slots, NO_TEAM)
        self._group_ids = grow_table(self._group_ids, slots)
        self._is_playing = grow_table(self._is_playing, slots)
        self._is_evaluated = grow_table(self._is_evaluated, slots)
