"""Groups a PettingZoo environment's agents into behaviors and teams."""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from greenroom.core.errors import GreenroomError
from greenroom.core.spaces import Spaces
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.environments.gymnasium.spaces import convert_gymnasium_spaces
from greenroom.environments.pettingzoo.game import ParallelEnv


class Behavior(NamedTuple):
    """The agents of one copy that share a policy, and the team of each."""

    spaces: Spaces
    agent_ids: list[Hashable]
    teams: list[int]


def _get_name_prefix(agent_id: Hashable) -> str:
    return re.sub(r"[_-]?\d+$", "", str(agent_id)) or DEFAULT_BEHAVIOR


def infer_teams_from_names(agent_ids: Iterable[Hashable]) -> dict[str, int]:
    """Number the teams by name prefix: `red_0` and `red_1` form one team, but each `player_N` is a separate team."""
    team_numbers: dict[str, int] = {}
    teams = {}
    for name in map(str, agent_ids):
        prefix = _get_name_prefix(name)
        teams[name] = team_numbers.setdefault(name if prefix == "player" else prefix, len(team_numbers))
    return teams


def _get_space(env: ParallelEnv, role: str, agent_id: Hashable) -> object:
    method = getattr(env, f"{role}_space", None)
    # PettingZoo's default method only reads the dict `observation_spaces` or `action_spaces`.
    is_default = getattr(method, "__module__", None) == "pettingzoo.utils.env"
    if not callable(method) or (is_default and not hasattr(env, f"{role}_spaces")):
        received = "not defined" if is_default or method is None else f"{method!r:.80}"
        raise GreenroomError(
            f"The environment's {role}_space is {received}. Expected a method {role}_space(self, agent)."
        )
    return method(agent_id)


def group_agents_by_behavior(env: ParallelEnv, teams: Mapping[str, int] | None) -> dict[str, Behavior]:
    """Group the agents that have equal spaces. Without `teams`, every agent is on team 0."""
    agent_ids = list(env.possible_agents)
    if not agent_ids:
        raise GreenroomError("The environment's possible_agents is empty. Expected the list of all agent ids.")
    if teams is not None and (
        not isinstance(teams, Mapping)
        or set(teams) != set(map(str, agent_ids))
        or not all(type(team) is int and team >= 0 for team in teams.values())
    ):
        raise GreenroomError(
            f"game.teams must map each agent to a non-negative integer: {', '.join(map(str, agent_ids))}."
        )
    behaviors: dict[str, Behavior] = {}
    for agent_id in agent_ids:
        spaces = convert_gymnasium_spaces(*(_get_space(env, role, agent_id) for role in ("observation", "action")))
        matching_names = (
            name
            for name, behavior in behaviors.items()
            if (behavior.spaces.observation, behavior.spaces.action) == (spaces.observation, spaces.action)
        )
        prefix = _get_name_prefix(agent_id)
        name = next(matching_names, None) or re.sub(r"\W", "_", str(agent_id) if prefix in behaviors else prefix)
        behavior = behaviors.setdefault(name, Behavior(spaces, [], []))
        behavior.agent_ids.append(agent_id)
        behavior.teams.append(0 if teams is None else teams[str(agent_id)])
    return behaviors if len(behaviors) > 1 else {DEFAULT_BEHAVIOR: behaviors.popitem()[1]}
