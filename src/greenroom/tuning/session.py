"""One invocation of `auto`: validates the request, runs or resumes the search, and writes its run directory."""

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping

from greenroom.algorithms.registry import PLAIN_SAC_SETTINGS
from greenroom.brains.model import Model
from greenroom.core.errors import GreenroomError
from greenroom.core.types import JsonObject
from greenroom.distributed.worker import Worker
from greenroom.environments.factory import require_environment
from greenroom.environments.registry import TargetReference
from greenroom.environments.unity.player import FIRST_BUILD_PORT
from greenroom.mlagents.config_writer import create_mlagents_config
from greenroom.mlagents.translation import MLAGENTS_DEFAULTS, MLAGENTS_PPO_DEFAULTS
from greenroom.reporting import media
from greenroom.rollout.episode_runner import Evaluation
from greenroom.training.config import get_algorithm_name, resolve_config
from greenroom.training.config_layers import merge_layers, read_settings_file
from greenroom.training.results import SearchResult
from greenroom.training.run_directory import RunDirectory
from greenroom.tuning.context import SearchConfig, SearchContext, get_attempt_run
from greenroom.tuning.final_check import FinalCheck, evaluate_model_file
from greenroom.tuning.goal import Goal, parse_budget
from greenroom.tuning.page import write_search_page
from greenroom.tuning.request import SearchRequest
from greenroom.tuning.search import Search
from greenroom.tuning.search_space import SearchSpace, convert_to_settings
from greenroom.tuning.study import Study
from greenroom.tuning.trial_runner import UNTRAINED_MODEL_NAME
from greenroom.utils.signals import abandon_after_stop
from greenroom.utils.yaml_io import dump_yaml

DEFAULT_BUDGET = "10m"

log = logging.getLogger(__name__)


class SearchSession:
    def __init__(
        self,
        reference: TargetReference,
        request: SearchRequest,
        run_directory: RunDirectory,
        resume: bool,
        no_media: bool,
    ) -> None:
        """A resumed search takes the unset fields of `request` from its study."""
        self._reference, self._run_directory, self._no_media = reference, run_directory, no_media
        self._is_unity = reference.kind.name == "unity"
        self._study = Study(run_directory.study, 0) if resume else None
        self._request = request = self._merge_saved_request(request, self._study) if self._study else request
        self._goal = Goal.parse(request.goal)
        self._budget_seconds = parse_budget(request.budget or DEFAULT_BUDGET)
        self._fixed_settings = fixed_settings = merge_layers(request.fixed or {})
        for name in ("seeds", "until", "episodes"):
            if fixed_settings.get(name) not in (None, 1):
                raise GreenroomError(
                    f"{name} = {fixed_settings[name]} is not supported: auto chooses it. Use --goal and --budget."
                )
        base_settings = self._get_base_settings(get_algorithm_name(fixed_settings))
        self._run_settings = resolve_config(base_settings, fixed_settings).run
        self._factory = require_environment(reference.create_target(self._run_settings.game, self._run_settings.seed))
        try:
            self._check_target()
            self._search_space = SearchSpace(self._factory.spaces.spec, fixed_settings, request.search or {})
            for parameters in self._search_space.list_boundary_parameters():
                resolve_config({}, merge_layers(fixed_settings, convert_to_settings(parameters)))
        except BaseException:
            self.close()
            raise

    def run_search(
        self,
        create_worker: Callable[[], Worker],
        workers: list[Worker],
        start_time: float,
        should_stop: Callable[[], bool],
        on_message: Callable[[str], None],
    ) -> SearchResult:
        run_directory, target_name = self._run_directory, self._reference.name
        study = self._study = self._study or self._create_study()
        run_directory.attempts.mkdir(exist_ok=True)
        context = SearchContext(self._create_search_config(), study, self._factory, start_time)
        if saved_result := study.metadata.get("result"):
            self._check_winner_unchanged()
            saved_result = study.metadata["result"] = self._measure_winner(context, saved_result, should_stop)
            if self._is_complete(saved_result):
                run_directory.write_manifest(target_name, (result := self._decode_result(saved_result)).to_json())
                study.save()
                return result
        study.metadata.update({"request": self._request.to_json(), "target": target_name})
        study.save()

        check = Search(context, self._search_space, create_worker, workers, on_message).run(should_stop)
        trial_count = len(study.candidates)
        previous_result = self._decode_result(saved_result) if saved_result else None
        if previous_result and not check.is_goal_reached and self._is_worse(check, previous_result):
            result = dataclasses.replace(
                previous_result, ended="interrupted" if should_stop() else "budget", trials=trial_count
            )
        else:
            result = self._install_winner(check, trial_count, should_stop())

        result = dataclasses.replace(result, seconds=context.elapsed_seconds)
        run_directory.inventory.add_files(run_directory.search)
        importances = study.compute_importances()
        write_search_page(run_directory.search, target_name, self._goal, study.candidates, importances, result)
        result = dataclasses.replace(result, seconds=context.elapsed_seconds)
        run_directory.write_manifest(target_name, result.to_json())
        study.metadata["result"] = result.to_json() | {"budget": self._budget_seconds, "out": None}
        study.save()
        return result

    def close(self) -> None:
        self._factory.close()
        if self._study:
            self._study.close()

    def _merge_saved_request(self, request: SearchRequest, study: Study) -> SearchRequest:
        target_name, requested = self._reference.name, request.to_json()
        if study.metadata.get("target", target_name) != target_name:
            raise GreenroomError(
                f"{self._run_directory.path} is not a search on {target_name}. Check the target and --out."
            )
        saved = study.metadata.get("request", requested)
        is_changed = {
            "--set or --config": requested["fixed"] not in (None, saved["fixed"]),
            "--search": requested["search"] not in (None, saved["search"]),
            "--no-preset": requested["no_preset"] not in (None, saved["no_preset"]),
            "--goal": request.goal is not None and Goal.parse(request.goal) != Goal.parse(saved["goal"]),
        }
        for flag in filter(is_changed.get, is_changed):
            raise GreenroomError(
                f"Only --budget can change when a search is resumed, but {flag} differs. Restore it or omit it."
            )
        return request.fill_unset(saved)

    def _check_target(self) -> None:
        factory = self._factory
        if self._run_settings.self_play or ("self_play" not in self._fixed_settings and factory.is_zero_sum()):
            factory.assign_teams()
        if factory.behavior_names:
            remedy = "Select one with game.behavior, or use train." if self._is_unity else "Use train."
            raise GreenroomError(
                f"{factory.name} has several behaviors ({', '.join(factory.behavior_names)}), "
                f"and so no single score to maximize. {remedy}"
            )
        self._goal.check_measurable(has_success=factory.capabilities.has_success is not False)

    def _get_base_settings(self, algorithm_name: str) -> Mapping[str, object]:
        if not self._is_unity:
            return {} if self._request.no_preset else self._reference.get_preset(algorithm_name)
        # With ML-Agents' defaults, mlagents.yaml can express the winner's settings exactly.
        defaults = {**MLAGENTS_DEFAULTS, **(MLAGENTS_PPO_DEFAULTS if algorithm_name in ("ppo", "poca") else {})}
        defaults |= PLAIN_SAC_SETTINGS | {"entropy": 0.3} if algorithm_name == "sac" else {}
        return {name: value for name, value in defaults.items() if name != "agents"}

    def _get_worker_settings(self, worker_index: int) -> Mapping[str, object]:
        if not self._is_unity:
            return {} if "workers" in self._fixed_settings else {"workers": 0}  # The search already uses every core.
        arguments = self._run_settings.game
        first_port, ports_per_worker = arguments.get("port") or FIRST_BUILD_PORT, arguments.get("num_envs", 1)
        return {"game.port": first_port + (worker_index + 1) * ports_per_worker}

    def _create_study(self) -> Study:
        run_directory = self._run_directory
        run_directory.clear_search()  # An earlier policy is kept until there is a winner to replace it.
        if not run_directory.manifest.exists():
            run_directory.write_manifest(self._reference.name)
        run_directory.inventory.add_files(*run_directory.search_files[:2])
        return Study(run_directory.study, self._run_settings.seed)

    def _create_search_config(self) -> SearchConfig:
        return SearchConfig(
            goal=self._goal,
            budget_seconds=self._budget_seconds,
            reserved_seconds=min(self._budget_seconds / 30, 60) + (1 if self._no_media else 3),
            seed=self._run_settings.seed,
            fixed_settings=self._fixed_settings,
            get_base_settings=self._get_base_settings,
            get_worker_settings=self._get_worker_settings,
            run_directory=self._run_directory,
        )

    def _check_winner_unchanged(self) -> None:
        if "reached" not in (self._run_directory.read_manifest()["result"] or {}):
            raise GreenroomError(
                f"The winner in {self._run_directory.path} has been trained further, and a search would replace it. "
                "Choose another --out."
            )

    def _measure_winner(
        self, context: SearchContext, saved_result: JsonObject, should_stop: Callable[[], bool]
    ) -> JsonObject:
        """Return `saved_result`, with a new score if the environment has changed it. That never reaches a goal."""
        if not self._run_directory.policy.exists():
            return saved_result
        episodes = evaluate_model_file(context, self._run_directory.policy, should_stop)
        low, high = interval = self._goal.compute_interval(episodes, saved_result["confidence"])
        if low <= saved_result["interval"][1] and saved_result["interval"][0] <= high:
            return saved_result
        log.warning("The saved policy now scores %s to %s.", *map(self._goal.format_objective, interval))
        is_lost = saved_result["reached"] and self._goal.value is not None and low < self._goal.value
        changes = {"reached": False, "ended": "interrupted"} if is_lost else {}  # The search then continues.
        return saved_result | Evaluation(episodes, 0).summarize() | {"interval": interval} | changes

    def _is_complete(self, saved_result: JsonObject) -> bool:
        """Return whether a resumed search has nothing left to do."""
        is_goal_reached, has_larger_budget = saved_result["reached"], self._budget_seconds > saved_result["budget"]
        if saved_result["ended"] == "interrupted" or (has_larger_budget and not is_goal_reached):
            return False
        log.warning("This search has already ended%s.", "" if is_goal_reached else "; a larger --budget continues it")
        return True

    def _is_worse(self, check: FinalCheck, previous_result: SearchResult) -> bool:
        if previous_result.score is None:
            return False
        objective = self._goal.compute_objective(float(check.episodes.returns.mean()), check.episodes.success_rate)
        return objective < self._goal.compute_objective(previous_result.score, previous_result.success_rate)

    def _decode_result(self, saved_result: JsonObject) -> SearchResult:
        fields: JsonObject = {"success_rate": None, "goal": None, **saved_result, "out": self._run_directory.path}
        del fields["budget"]
        return SearchResult(**fields)

    def _install_winner(self, check: FinalCheck, trial_count: int, is_interrupted: bool) -> SearchResult:
        """Copy the winning attempt's run into the search's run directory, and write its reports."""
        run_directory = self._run_directory
        attempt_run = get_attempt_run(run_directory, check.attempt)
        files = attempt_run.read_files()
        files.pop(UNTRAINED_MODEL_NAME, None)
        untrained_model = Model((attempt_run.path / UNTRAINED_MODEL_NAME).read_bytes())
        fields: JsonObject = {
            **json.loads(files["run.json"])["result"],
            **Evaluation(check.episodes, 0).summarize(),
            "out": run_directory.path,
            "scored_on": "fresh episodes",
            "ended": "interrupted" if is_interrupted else "goal" if check.is_goal_reached else "budget",
        }
        run_directory.clear_training()
        run_directory.write_files(files)
        result = SearchResult(
            **fields,
            reached=check.is_goal_reached,
            goal=None if self._goal.value is None else str(self._goal),
            interval=check.interval,
            confidence=check.confidence,
            trial=check.candidate.number,
            trials=trial_count,
            changes=check.candidate.changes,
            repeats=tuple(attempt.objective for attempt in check.candidate.repeats),
        )
        run_directory.write_manifest(self._reference.name, result.to_json())
        if self._is_unity:
            settings = read_settings_file(run_directory.settings)
            mlagents_config = create_mlagents_config(settings, self._factory.parameters["behavior"])
            run_directory.write_file(run_directory.mlagents, dump_yaml(mlagents_config, compact=False).encode())
        if not self._no_media:
            best_model = Model(files["policy.onnx"])
            if not is_interrupted:
                with abandon_after_stop(0):
                    media.write_videos(run_directory, self._factory, untrained_model, best_model, result.best_step)
            media.write_report(run_directory)
        return result
