"""`greenroom auto`: the scheduling rules, the stored format, and complete searches."""

from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optuna
import pytest
from helpers import NOT_ON_WINDOWS, parse_last_json
from probes import TwoOrFive
from unity_helpers import create_build, find_free_port

import greenroom
from greenroom import GreenroomError
from greenroom.core.transition import Episodes
from greenroom.distributed.worker import NodeLostError
from greenroom.mlagents import translation
from greenroom.mlagents.flags import parse_arguments
from greenroom.scenes.pendulum import Pendulum
from greenroom.training import config_layers
from greenroom.training.config import resolve_config
from greenroom.training.run_directory import RunDirectory
from greenroom.tuning import plan
from greenroom.tuning.context import SearchContext
from greenroom.tuning.goal import Goal, parse_budget
from greenroom.tuning.scheduler import Scheduler, TrainingJob
from greenroom.tuning.search_space import SearchSpace, convert_to_settings
from greenroom.tuning.study import Attempt, Candidate, Study

BANDIT = f"{Path(__file__).parent.with_name('probes.py')}:TwoOrFive"
SMALL_SEARCH_ARGUMENTS = [
    "--set",
    "hidden=[4]",
    "--set",
    "rollout=32",
    "--set",
    "epochs=2",
    "--set",
    "curiosity=null",
    "--no-media",
    "--json",
]


def create_episodes(returns):
    return Episodes(np.array(returns, float), np.ones(len(returns)), np.array(returns, float))


def test_confidence_intervals_match_closed_forms():
    assert Goal.parse("95%").compute_interval(create_episodes([1] * 100))[0] == pytest.approx(0.025 ** (1 / 100))
    assert Goal.parse(0).compute_interval(create_episodes([1, 2, 3])) == pytest.approx(
        (2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), abs=1e-3
    )


def test_budget_units():
    assert [parse_budget(text) for text in ("90", "10m", "1h 30m", "0.5H")] == [90, 600, 5400, 1800]


def create_candidate(number, objective, meets_goal=False, repeats=()):
    attempts = [Attempt(0, value, value >= 10, 1, 5) for value in repeats]
    return Candidate(
        number, {}, "finished", objective, None, Attempt(0, objective, meets_goal, 1, 5), attempts, len(repeats), 1, 5
    )


def test_plan_runs_baseline_then_trials_then_finalist_repeats():
    goal, weak, strong, third = Goal(10), create_candidate(0, 1), create_candidate(1, 3), create_candidate(2, 0)
    assert plan.choose_next_job([Candidate(0, {})], goal, 100, 5, 2) == "wait"
    assert plan.choose_next_job([weak, strong, third], goal, 100, 5, 2) == "trial"
    assert plan.choose_next_job([weak, strong, third], goal, 20, 5, 2) is strong
    assert plan.choose_next_job([weak, strong, third], goal, 4, 5, 2) == "done"
    assert plan.choose_next_job([weak, passing := create_candidate(1, 11, True)], goal, 100, 5, 2) is passing


def test_outlier_trial_loses_to_higher_median_of_repeats():
    outlier, consistent = create_candidate(0, 9.5, repeats=[1, 2, 9, 1]), create_candidate(1, 6, repeats=[5, 7, 6, 5])
    assert plan.find_best_attempt([outlier, consistent]) == (consistent, consistent.repeats[1])
    assert plan.find_attempt_to_check([create_candidate(0, 11, True, [11, 2, 2, 2])], Goal(10)) is None
    assert plan.find_attempt_to_check([create_candidate(0, 11, True, [11, 12, 2, 2])], Goal(10))[1].objective == 12


def test_candidate_round_trips_under_released_storage_keys():
    candidate = create_candidate(0, 11, True, [12])
    with closing(Study(Path("study.db"), 0)) as study:
        study.save(candidate)
        attributes = study.optuna.user_attrs
    assert attributes.keys() == {"0", "facts"}
    assert " ".join(attributes["0"]) == "number changes state merit error first repeats planned steps seconds"
    assert " ".join(attributes["0"]["first"]) == "seed merit passes steps seconds is_checked"
    with closing(Study(Path("study.db"), 0)) as study:
        assert study.candidates == [candidate]


@pytest.mark.parametrize(("error_class", "is_rescheduled"), [(NodeLostError, True), (GreenroomError, False)])
def test_failed_repeat_penalizes_candidate_unless_node_was_lost(error_class, is_rescheduled):
    config = SimpleNamespace(goal=Goal(10), run_directory=RunDirectory("run"))
    with closing(Study(Path("study.db"), 0)) as study:
        study.candidates += [create_candidate(0, 1), candidate := create_candidate(1, 11, True)]
        candidate.started_repeat_count = 1
        scheduler = Scheduler(SearchContext(config, study, None, 0), None, 1)
        scheduler.record_result(TrainingJob(candidate, None), None, error_class("A worker was lost."))
    outcome = candidate.started_repeat_count, candidate.objective, candidate.first_attempt.meets_goal
    assert outcome == ((0, 11, True) if is_rescheduled else (1, 1, False))


@pytest.mark.parametrize(("steps_per_second", "expected_index"), [(500, 0), (50_000, 3)])
def test_sac_is_tried_first_on_a_slow_game(steps_per_second, expected_index):
    trials = SearchSpace(Pendulum().spec, {"hidden": [8]}, {}).list_initial_trials(steps_per_second)
    assert [trial["algo"] for trial in trials].index('"sac"') == expected_index


def test_suggestions_resolve_and_respect_user_ranges():
    space = SearchSpace(Pendulum().spec, {"discount": 0.5}, {"minibatch": "16..64", "learning_rate": [0.25]})
    study, algorithms = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)), set()
    for _ in range(30):
        parameters = space.suggest_parameters(study.ask())
        settings = resolve_config({}, convert_to_settings(parameters))
        assert (
            "discount" not in parameters
            and settings.algorithm.learning_rate == 0.25
            and 16 <= settings.algorithm.minibatch <= 64
        )
        algorithms.add(settings.run.algo)
    assert algorithms == {"ppo", "sac"}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"goal": "100%"}, "never fails"),
        ({"goal": "95%"}, "does not say which episodes succeed"),
        ({"budget": "soon"}, "as in 90s"),
        ({"search": ["epocs=[1,2]"]}, "Did you mean 'epochs'"),
        ({"search": ["discount=0.5..2"]}, "less than or equal to 1"),
        ({"search": ["epochs=4"]}, "neither a list"),
        ({"resume": True}, "no search to resume"),
    ],
)
def test_invalid_request_writes_nothing(options, expected_message):
    with pytest.raises(GreenroomError, match=expected_message):
        greenroom.auto(TwoOrFive, out="run", **options)
    assert not Path("run").exists()


def test_sufficient_defaults_end_search_and_settings_reproduce_policy():
    result = greenroom.auto(BANDIT, goal=4.9, budget="5m", out="run", hidden=[4])
    assert (result.reached, result.trials, result.repeats, result.interval) == (True, 1, (5,) * 4, (5, 5))
    assert "Reached" in Path("run/search.html").read_text(encoding="utf-8") and Path("run/after.gif").exists()
    assert greenroom.auto(BANDIT, out="run", resume=True).seconds == result.seconds
    greenroom.train(BANDIT, config="run/settings.yaml", out="again", no_media=True)
    assert Path("again/policy.onnx").read_bytes() == Path("run/policy.onnx").read_bytes()


@pytest.mark.long
def test_killed_search_resumes_records_divergence_and_exits_3_on_unreachable_goal(start_cli):
    arguments = [
        "auto",
        BANDIT,
        "--goal",
        6,
        "--out",
        "run",
        "--search",
        "learning_rate=[1e30,0.01]",
        *SMALL_SEARCH_ARGUMENTS,
    ]
    first = start_cli(*arguments, "--budget", "60s")
    assert "trial 0 finished" in first.stderr.readline()
    elapsed_seconds = int(next(line for line in first.stderr if "NaN" in line).split()[0])
    first.kill()
    first.communicate()
    resumed = start_cli(
        "auto", BANDIT, "--out", "run", "--resume", "--budget", f"{elapsed_seconds + 8}s", "--json", "--no-media"
    )
    stdout, stderr = resumed.communicate()
    result = parse_last_json(stdout)
    assert (resumed.returncode, result["reached"], result["score"]) == (3, False, 5), stderr
    assert "trial 0 finished" not in stderr and "NaN" in Path("run/search.html").read_text(encoding="utf-8")
    assert greenroom.load("run").act([0]) == 1
    assert not list(Path("run/attempts").glob(".partial*"))


@NOT_ON_WINDOWS
@pytest.mark.long
def test_search_on_unity_build_writes_equivalent_mlagents_config():
    result = greenroom.auto(
        create_build(),
        goal=1.5,
        budget="5m",
        out="run",
        no_media=True,
        hidden=[8, 8],
        steps=2000,
        rollout=64,
        game={"port": find_free_port()},
        learning_rate=0.01,
    )
    assert (result.reached, result.scored_on) == (True, "fresh episodes")
    behavior = parse_arguments(["run/mlagents.yaml"]).configuration.behaviors["Pick"]
    translated = resolve_config(translation.translate_behavior_config(behavior, 0, None), {}).resolve(None)
    saved = resolve_config({}, config_layers.read_settings_file(Path("run/settings.yaml")))
    assert translated.steps_per_update == saved.steps_per_update
    differing = {name for name, value in saved.to_dict().items() if translated.to_dict()[name] != value}
    assert differing <= {"agents", "rollout", "horizon", "seed", "game", "image_encoder"}
