"""The paper's framework as Python objects: an Academy runs an environment, and Brains choose its agents' actions."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from greenroom.api.jax_context import configure_jax_if_used
from greenroom.api.learning_brain import LearningBrain
from greenroom.api.models import load
from greenroom.api.training import train
from greenroom.brains.base import Brain, Ensemble, HeuristicBrain
from greenroom.brains.player import PlayerBrain
from greenroom.core.errors import GreenroomError
from greenroom.core.fields import Count, Integer, Positive, validate_value
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.core.turn import Turn
from greenroom.core.types import JsonObject
from greenroom.environments.base import Environment
from greenroom.environments.factory import DEFAULT_EPISODE_LIMIT, EnvironmentFactory, require_environment
from greenroom.environments.randomness import release_generators
from greenroom.environments.registry import find_target
from greenroom.environments.watchdog import GAME_TIMEOUT, watch_for_hangs
from greenroom.rollout.episode_runner import evaluate_brain
from greenroom.training.results import EvaluationResult, TrainingResult
from greenroom.training.run_directory import RunDirectory
from greenroom.utils.seeding import RandomStream, create_generator, draw_environment_seed

EpisodeCount = Annotated[Count, Field(le=10**6)]
type Brains = Brain | Sequence[Brain]
"""One brain for all agents, or several, to which the agents are assigned round-robin."""


class Academy:
    """Steps and resets one environment, with any brain. `target` is anything that `greenroom.train` accepts."""

    def __init__(
        self,
        target: object,
        *,
        agents: int | None = None,
        seed: int = 0,
        game: Mapping[str, object] | None = None,
        evaluation_limit: int | None = None,
        opponent: Brain | None = None,
        game_timeout: float | None = None,
    ) -> None:
        self._agent_count: int | None = validate_value(Annotated[Count, Field(le=2**16)] | None, "agents", agents)
        self._seed: int = validate_value(Annotated[Integer, Field(ge=0)], "seed", seed)
        self._evaluation_limit: int | None = validate_value(Count | None, "evaluation_limit", evaluation_limit)
        self._reference, self._arguments = find_target(target), dict(game or {})
        timeout_type = Annotated[Positive, Field(le=10**6)] | None
        self._game_timeout: float | None = validate_value(timeout_type, "game_timeout", game_timeout)
        with configure_jax_if_used(), self.watch_for_hangs():
            self.target = self._reference.create_target(self._arguments, self._seed)
        if game_timeout is not None:
            with ExitStack() as on_error:
                on_error.callback(self.target.close)
                self.target.check_run_settings({"game_timeout": self._game_timeout})
                on_error.pop_all()
        self.spec = self.target.spaces.spec
        self.limit = self._evaluation_limit or self.target.capabilities.time_limit or DEFAULT_EPISODE_LIMIT
        self._environment: Environment | None = None
        self._turn: Turn | None = None
        self._reset_rng = create_generator(RandomStream.RESETS, self._seed)
        if opponent is not None:
            self.set_opponent(opponent)

    @property
    def factory(self) -> EnvironmentFactory:
        """The target. Raises if it is a recording, which can only be trained on."""
        return require_environment(self.target)

    def watch_for_hangs(self) -> AbstractContextManager[None]:
        """Raise a GreenroomError if, within the block, one step or reset of the environment lasts `game_timeout`."""
        return watch_for_hangs(self._game_timeout or GAME_TIMEOUT)

    def set_opponent(self, opponent: Brain) -> None:
        """Set the brain that controls the other teams."""
        with self.watch_for_hangs():
            self.target.assign_teams()
        if self.target.team_count in (None, 1):
            raise GreenroomError(
                f"{self.target.name} is not a scene or a PettingZoo game with teams, so it takes no opponent."
            )
        self.factory.opponent = opponent

    def heuristic(self) -> HeuristicBrain:
        """Return the scene's scripted policy."""
        if self.factory.heuristic is None:
            raise GreenroomError(
                f"{self.target.name} has no heuristic. Write a function from an observation to an action, "
                "and pass it as --brain file.py:function or HeuristicBrain(function)."
            )
        return HeuristicBrain(self.factory.heuristic)

    def reset(self) -> Turn:
        """Start a new episode for every agent."""
        with configure_jax_if_used(self.target):
            self._environment = self._environment or self.factory.create_environment(self._agent_count or 1)
            turns = self._environment.reset(draw_environment_seed(self._reset_rng))
        release_generators()
        self._turn = self._first_turn = turns[DEFAULT_BEHAVIOR]
        return self._turn

    def step(self, brains: Brains) -> Turn:
        """Choose an action for each agent that requests one, and step the environment. Ended episodes are reset."""
        turn = self._turn or self.reset()
        assert self._environment is not None
        brain = self._attach_brains(brains)
        is_first_step = turn is self._first_turn
        if is_first_step:
            brain.reset_recurrent_state(None)
        # The settings affect compilation, which the first step does. Applying them takes about as long as a step.
        with configure_jax_if_used(self.target) if is_first_step else nullcontext():
            self._turn = self._environment.step({DEFAULT_BEHAVIOR: brain.decide_turn(turn)})[DEFAULT_BEHAVIOR]
        release_generators()
        return self._turn

    def train(self, brain: LearningBrain, steps: int | str | None = None, **options: Any) -> TrainingResult:
        """Train `brain` for `steps` additional steps. `options` are passed to `greenroom.train`."""
        if not isinstance(brain, LearningBrain):
            raise GreenroomError(f"Only a LearningBrain can be trained, but brain is a {type(brain).__name__}.")
        starts_process = self._reference.kind.starts_process
        if starts_process:
            self.close()  # Training starts its own process.
        result = train(self._reference, out=brain.out, **self._merge_training_options(brain, steps, options))
        brain.load_result(result)
        if starts_process:
            self.target = self._reference.create_target(self._arguments, self._seed)
        return result

    def evaluate(self, brain: Brain, episodes: int = 100) -> EvaluationResult:
        """Evaluate `brain` on fresh episodes, with the environment's unshaped rewards."""
        start_time = time.perf_counter()
        episode_count = validate_value(EpisodeCount, "episodes", episodes)
        brain, factory = self._attach_brains(brain), self.factory
        if any(isinstance(member, PlayerBrain) for member in _list_members(brain)):
            raise GreenroomError("A player needs a window. Use play, which returns each episode's score.")
        agent_count = min(episode_count, factory.capabilities.max_evaluation_agents)
        estimated_step_count = episode_count * min(self.limit, 200)
        worker_count = factory.choose_worker_count(None, agent_count, estimated_step_count)
        rng = create_generator(RandomStream.EVAL, self._seed)
        with (
            configure_jax_if_used(self.target),
            self.watch_for_hangs(),
            factory.create_evaluation_environment(episode_count, worker_count) as environment,
        ):
            evaluation = evaluate_brain(brain, environment, episode_count, rng, self.limit)
        return EvaluationResult(
            **evaluation.summarize(),
            steps=int(evaluation.episodes.lengths.sum()),
            seconds=time.perf_counter() - start_time,
            out=None,
        )

    def play(
        self,
        brains: Brains,
        *,
        save: str | Path | None = None,
        record: str | Path | None = None,
        episodes: int | None = None,
        speed: float = 1,
    ) -> list[float]:
        """Render `episodes` episodes for each agent, and return the scores of those that finished.

        `save` writes a GIF or an MP4, and `record` writes a `.demo` file. With neither, or with a `PlayerBrain`, it
        plays in a window until that is closed.
        """
        from greenroom.api.playback import PlaybackOptions, run_playback

        options = PlaybackOptions(
            video_path=None if save is None else Path(save),
            recording_path=None if record is None else Path(record),
            behavior_name=self.target.parameters.get("behavior") or self._reference.directory_name,
            agent_count=self._agent_count,
            episode_count=validate_value(EpisodeCount | None, "episodes", episodes),
            episode_limit=self.limit,
            speed=speed,
            seed=self._seed,
        )
        options.check_supported(self.factory)
        brain = self._attach_brains(brains)
        with configure_jax_if_used(self.target), self.watch_for_hangs():
            return run_playback(self.factory, brain, _list_members(brain), options)

    def close(self) -> None:
        if self._environment is not None:
            self._environment.close()
        self._environment = self._turn = None
        self.target.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _merge_training_options(self, brain: LearningBrain, steps: int | str | None, options: JsonObject) -> JsonObject:
        """Return the keywords for `train`: this academy's, overridden by the brain's, overridden by `options`."""
        defaults = {
            "agents": self._agent_count,
            "seed": self._seed,
            "evaluation_limit": self._evaluation_limit,
            "game_timeout": self._game_timeout,
        }
        merged: JsonObject = {name: value for name, value in defaults.items() if value is not None}
        merged |= brain.settings | options
        merged["game"] = {**self._arguments, **merged.get("game", {})}
        merged.setdefault("no_media", True)
        if brain.result is not None:
            merged |= {"resume": True, "force": False}
        if merged.get("resume"):
            merged.setdefault("until", None)  # An earlier call's `until` does not apply to this call.
        if steps is not None:
            trained_steps = load(RunDirectory(brain.out).last).metadata["steps"] if merged.get("resume") else 0
            merged["steps"] = validate_value(Count, "steps", steps) + trained_steps
            merged.setdefault("episodes", None)
        return merged

    def _attach_brains(self, brains: Brains) -> Brain:
        values = list(brains) if isinstance(brains, list | tuple) else [brains]
        members = [value for value in values if isinstance(value, Brain)]
        if not members or len(members) < len(values):
            raise GreenroomError(f"{brains!r:.80} is not a brain. Wrap a function as HeuristicBrain(function).")
        brain = members[0] if len(members) == 1 else Ensemble(members)
        for member in _list_members(brain):
            if isinstance(member, PlayerBrain):
                member.environment_keys = self.target.capabilities.key_bindings
        return brain.attach(self.target.spaces, self.target.name)


def _list_members(brain: Brain) -> Sequence[Brain]:
    return brain.brains if isinstance(brain, Ensemble) else [brain]
