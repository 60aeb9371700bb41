"""Findings are silent on runs that are doing well, detect chance performance, and give valid advice."""

import re

import gymnasium
import numpy as np
import pytest
from helpers import train_small_run

from greenroom import Bounds, Branch, Sensor, Spec
from greenroom.core.transition import Episodes
from greenroom.mlagents.name_mapping import get_name_mapping
from greenroom.training.advice import REMEDIES, Advisor
from greenroom.training.config import resolve_config
from greenroom.training.diagnostics import DiagnosticInputs, describe_time_shares, diagnose_run
from greenroom.training.random_baseline import Stall, compare_paired_episodes, compare_training_episodes
from greenroom.training.statistics import TrainingStatistics

SCALES = pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
STALL = Stall(2, 2, has_headroom=True)


def create_statistics(first_returns, last_returns):
    returns = np.concatenate([first_returns, last_returns]).astype(float)
    statistics = TrainingStatistics(steps=10**4, first_returns=list(first_returns))
    statistics.record(Episodes(returns, returns, returns), None, 0)
    return statistics


def create_symptom_inputs(returns, rewards, uses_mlagents_names=False):
    """Every symptom is present: a constant sensor, no entropy, a saturated action, a slow game, a useless critic."""
    statistics = create_statistics(returns, returns)
    statistics.rewards, statistics.constant = rewards, {"0": [1.0]}
    return DiagnosticInputs(
        spec=Spec((Sensor("x", 1),), (Bounds(),), (Branch(2),)),
        statistics=statistics,
        metric_rows=[{"entropy": -9, "explained_variance": 0}],
        final_episodes=Episodes(np.array(returns, float), np.ones(len(returns)), np.full(len(returns), np.nan)),
        is_comparable=True,
        stall=None,
        has_missed_threshold=False,
        advisor=Advisor(resolve_config({}, {}).to_dict(), uses_mlagents_names),
        max_discrete_entropy=0.7,
        ignores_group_rewards=False,
        greedy_actions=np.ones((4, 1)),
        is_entropy_averaged=False,
        is_entropy_tuned=False,
        action_reach=1,
        environment_seconds=10,
        update_seconds=0,
        training_seconds=10,
        steps_per_second=1000,
    )


def diagnose_symptoms(returns, rewards, uses_mlagents_names=False, **changes):
    return diagnose_run(create_symptom_inputs(returns, rewards, uses_mlagents_names)._replace(**changes))


@SCALES
def test_symptoms_are_reported_only_for_a_failed_run(scale):
    assert diagnose_symptoms([4 * scale] * 30, [scale, scale]) == {}
    assert diagnose_symptoms([scale, 2 * scale] * 15, [0, 0]) == {}  # POCA with only group rewards.
    assert len(diagnose_symptoms([scale, 3 * scale] * 15, [0, scale], stall=STALL)) == 6
    assert "no_reward" in diagnose_symptoms([-200 * scale] * 30, [-scale, -scale])


def test_mediocre_run_has_findings_and_any_slow_run_has_a_remedy():
    returns = [1, 3] * 15
    assert "slow_game" in diagnose_symptoms(returns, [0, 1], has_missed_threshold=True)
    episodes = Episodes(np.array(returns), np.ones(30), np.arange(30) < 10)
    assert "constant_sensor" in diagnose_symptoms(returns, [0, 1], final_episodes=episodes)
    inputs = create_symptom_inputs(returns, [0, 1])
    assert "raise workers" in describe_time_shares(inputs)
    assert describe_time_shares(inputs._replace(environment_seconds=5)).endswith("updates 0%")


def test_gain_over_few_first_episodes_is_not_chance():
    first_returns, last_returns = np.tile([-1, -1, -1, -1, 5], 5), np.tile([-1, -1, 5], 200)
    assert compare_training_episodes(create_statistics(first_returns, last_returns)) is None


def test_mask_that_allows_one_action_has_no_findings():
    spec = Spec((Sensor("x", 1),), branches=(Branch(3),))
    assert diagnose_symptoms([0] * 30, [0, 0], spec=spec, max_discrete_entropy=0, greedy_actions=np.ones((4, 0))) == {}


def test_ignored_group_rewards_suggest_poca():
    findings = diagnose_symptoms([0] * 30, [0, 0], uses_mlagents_names=True, ignores_group_rewards=True)
    assert findings["no_reward"].endswith("Set trainer_type to poca in a new run.")


@pytest.mark.parametrize("remedy", REMEDIES.values(), ids=REMEDIES)
def test_advice_names_existing_settings_and_mlagents_keys(remedy):
    assert remedy.setting_name in resolve_config({}, {}).to_dict()
    assert remedy.setting_name in remedy.text
    assert "--" not in remedy.text + remedy.mlagents_text.replace("--num-envs", "").replace("--algo sac", "")
    for key in re.findall(r"[\w.]*_[\w.]*|\w+\.\w+", remedy.mlagents_text):
        assert any(f"{path}.".startswith(f"{key}.") for path in get_name_mapping("ppo").values())


def test_advice_omits_settings_that_are_set_or_absent():
    advisor = Advisor({"curiosity": {"strength": 1}, "memory": None}, uses_mlagents_names=False)
    assert advisor.suggest_remedies("add_curiosity", "raise_entropy") == ""
    assert advisor.suggest_remedies("add_curiosity", "add_memory") == "Set memory to 64 in a new run."


@SCALES
@pytest.mark.parametrize(("probability", "min_rate", "max_rate"), [(0.5, 0.9, 1), (0.7, 0, 0), (1, 0, 0)])
def test_detection_rate_of_chance_performance(probability, min_rate, max_rate, scale):
    rng, detections = np.random.default_rng(0), []
    for _ in range(50):
        first, last, final, random = (
            scale * rng.binomial(4, p, size)
            for p, size in ((0.5, 500), (probability, 500), (probability, 100), (0.5, 100))
        )
        statistics = create_statistics(first, last)
        stalls = compare_paired_episodes(final, random, statistics), compare_training_episodes(statistics)
        detections.append([bool(stall and stall.has_headroom) for stall in stalls])
    assert all(min_rate <= rate <= max_rate for rate in np.mean(detections, axis=0))


@SCALES
def test_optimal_random_play_has_no_headroom(scale):
    noise, constant = scale * np.random.default_rng(0).normal(size=100), np.full(100, 4.0 * scale)
    assert not compare_paired_episodes(noise, noise, create_statistics(noise, noise)).has_headroom
    assert compare_paired_episodes(constant, constant, create_statistics(constant, constant)) is None
    assert compare_training_episodes(create_statistics(constant, constant)) is None


class CoinEnvironment(gymnasium.Env):
    """Rewards a guess of a coin, which `mode` hides, shows, or makes irrelevant."""

    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (2,)), gymnasium.spaces.Discrete(2)

    def __init__(self, mode):
        self._mode = mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._coin = self.np_random.integers(2)
        return np.array([self.np_random.integers(2) if self._mode == "hidden" else self._coin, 3], np.float32), {}

    def step(self, action):
        reward = float(self._mode == "irrelevant" or action == self._coin)
        return self.reset()[0], reward, True, False, {}


@pytest.mark.long
@pytest.mark.parametrize("algo", ["ppo", "sac", "actor-critic"])
def test_only_a_run_at_chance_has_findings(algo):
    for mode in ("hidden", "shown", "irrelevant"):
        options = {"algo": algo, "steps": 4096, "hidden": [8], "learning_rate": 0.01, "final_episodes": 100}
        findings = train_small_run(CoinEnvironment, mode, game={"mode": mode}, **options).findings
        assert "no_better_than_random" in findings if mode == "hidden" else findings == {}
