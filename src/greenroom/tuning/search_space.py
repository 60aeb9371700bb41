"""The search space: the settings that a search varies, and their distributions."""

import json
from collections.abc import Mapping

import numpy as np
from optuna import Trial
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from greenroom.algorithms.registry import get_algorithm_class, list_algorithm_names
from greenroom.core.errors import GreenroomError
from greenroom.core.spec import Spec
from greenroom.core.types import JsonObject
from greenroom.training.config import RunSettings
from greenroom.training.config_layers import merge_layers
from greenroom.utils.yaml_io import parse_yaml

type Distribution = CategoricalDistribution | FloatDistribution | IntDistribution
"""Categorical choices are JSON strings, because Optuna cannot store lists."""

NOVELTY, NOVELTY_STRENGTH = "novelty", "novelty_strength"
"""Search parameters that are not settings: they select the intrinsic reward (`curiosity`, `rnd` or none)."""

DEFAULT_RANGES: dict[str, object] = {
    "learning_rate": "2e-4..5e-3",
    "discount": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "gae_lambda": [0.8, 0.9, 0.95, 0.98],
    "entropy": "1e-4..5e-2",
    "rollout": [32, 128, 512],
    "epochs": [4, 10],
    "update_every": [1, 4],
    "hidden": [[64, 64], [128, 128]],
    NOVELTY: ["none", "rnd", "curiosity"],
    NOVELTY_STRENGTH: "3e-3..1",
}
INITIAL_TRIAL_BASE: JsonObject = {
    "algo": "ppo",
    "learning_rate": 1e-3,
    "discount": 0.99,
    "gae_lambda": 0.95,
    "entropy": 5e-3,
    "rollout": 128,
    "epochs": 4,
    "update_every": 1,
    "hidden": [64, 64],
    NOVELTY: "none",
}
INITIAL_TRIAL_CHANGES: list[JsonObject] = [
    {NOVELTY: "rnd", NOVELTY_STRENGTH: 0.1},
    {"discount": 0.9},
    {NOVELTY: "curiosity", NOVELTY_STRENGTH: 0.1},
    {"algo": "sac", "hidden": [128, 128]},
]
"""Each fixes a common failure of the defaults. They run first, to warm-start the sampler."""
SLOW_STEPS_PER_SECOND = 4000
"""Below this speed of PPO, SAC takes about a tenth as many steps in the same time, and learns more from them."""


class SearchSpace:
    def __init__(self, spec: Spec, fixed_settings: Mapping[str, object], range_overrides: Mapping[str, object]) -> None:
        """`fixed_settings` are excluded from the search."""
        for name in range_overrides.keys() & fixed_settings.keys():
            raise GreenroomError(f"{name} is both fixed and searched. Pass it to either --set or --search.")
        self._fixed_settings, self._overridden_names = fixed_settings, set(range_overrides)
        ranges = {"algo": _list_supported_algorithms(spec, fixed_settings), **DEFAULT_RANGES}
        excluded_names = {*fixed_settings, *([NOVELTY] if {"curiosity", "rnd"} & fixed_settings.keys() else [])}
        ranges = {name: values for name, values in ranges.items() if name not in excluded_names} | dict(range_overrides)
        # A conditional parameter is sampled after the one that it depends on.
        names = sorted(ranges, key=lambda name: (name != "algo", name == NOVELTY_STRENGTH))
        self.distributions = {name: _parse_distribution(name, ranges[name]) for name in names}

    def suggest_parameters(self, trial: Trial) -> JsonObject:
        parameters: JsonObject = {}
        for name, distribution in self.distributions.items():
            if self._is_active(name, parameters):
                parameters[name] = _suggest_value(trial, name, distribution)
        return parameters

    def list_initial_trials(self, baseline_steps_per_second: float) -> list[JsonObject]:
        """Return parameters for `optuna.Study.enqueue_trial`, without trials that the user's ranges exclude."""
        is_slow = baseline_steps_per_second < SLOW_STEPS_PER_SECOND
        return [
            self._encode_values_in_range(INITIAL_TRIAL_BASE | changes)
            for changes in sorted(INITIAL_TRIAL_CHANGES, key=lambda changes: is_slow and "algo" not in changes)
            if self._is_possible(changes)
        ]

    def list_boundary_parameters(self) -> list[JsonObject]:
        """Return each bound and choice of the user's ranges separately, for validation before the search starts."""
        boundary_values = {name: _list_boundary_values(self.distributions[name]) for name in self._overridden_names}
        default_algorithms = [self._fixed_settings["algo"]] if "algo" in self._fixed_settings else ["ppo", "sac"]
        algorithms = list(map(str, boundary_values.get("algo", default_algorithms)))
        registered = [algorithm for algorithm in algorithms if algorithm in list_algorithm_names()]

        def choose_algorithm(name: str) -> str:
            return next((algorithm for algorithm in registered if _has_setting(algorithm, name)), algorithms[0])

        return [
            {"algo": choose_algorithm(name), name: value}
            for name, values in boundary_values.items()
            for value in values
        ]

    def _is_possible(self, changes: JsonObject) -> bool:
        """A trial of another algorithm needs only that algorithm to be in range."""
        required = {"algo": changes["algo"]} if "algo" in changes else changes
        return len(self._encode_values_in_range(required)) == len(required)

    def _is_active(self, name: str, parameters: Mapping[str, object]) -> bool:
        """Return whether `name` has any effect, with the `parameters` that have been sampled so far."""
        if name == NOVELTY_STRENGTH:
            return parameters.get(NOVELTY, "none") != "none"
        algorithm = str(parameters.get("algo", self._fixed_settings.get("algo", "ppo")))
        # SAC tunes its entropy coefficient itself, and its rollout length only sets the interval between updates.
        if algorithm == "sac" and name in ("entropy", "rollout") and name not in self._overridden_names:
            return False
        return _has_setting(algorithm, "rnd" if name == NOVELTY else name)

    def _encode_values_in_range(self, parameters: JsonObject) -> JsonObject:
        encoded: JsonObject = {}
        for name, value in parameters.items():
            distribution = self.distributions.get(name)
            if isinstance(distribution, CategoricalDistribution):
                if json.dumps(value) in distribution.choices:
                    encoded[name] = json.dumps(value)
            elif distribution is not None and distribution.low <= value <= distribution.high:
                encoded[name] = value
        return encoded


def convert_to_settings(parameters: JsonObject) -> JsonObject:
    settings = {name: value for name, value in parameters.items() if name not in (NOVELTY, NOVELTY_STRENGTH)}
    if (signal_name := parameters.get(NOVELTY)) is not None:
        settings |= {"curiosity": None, "rnd": None}
        if signal_name != "none":
            settings[signal_name] = {"strength": parameters.get(NOVELTY_STRENGTH, 0.1)}
    return merge_layers(settings)


def _list_supported_algorithms(spec: Spec, fixed_settings: Mapping[str, object]) -> list[str]:
    algorithms = ["ppo", "sac"] if np.isfinite(spec.continuous).all() else ["ppo"]
    supported = [name for name in algorithms if all(_has_setting(name, setting) for setting in fixed_settings)]
    return supported or ["ppo"]


def _has_setting(algorithm_name: str, setting_name: str) -> bool:
    field_name = setting_name.partition(".")[0]
    settings_class = get_algorithm_class(algorithm_name).settings_class
    return field_name in RunSettings.model_fields or field_name in settings_class.model_fields


def _suggest_value(trial: Trial, name: str, distribution: Distribution) -> object:
    if isinstance(distribution, CategoricalDistribution):
        return json.loads(str(trial.suggest_categorical(name, distribution.choices)))
    if isinstance(distribution, IntDistribution):
        return trial.suggest_int(name, distribution.low, distribution.high, log=distribution.log)
    return float(f"{trial.suggest_float(name, distribution.low, distribution.high, log=distribution.log):.3g}")


def _list_boundary_values(distribution: Distribution) -> list[object]:
    if isinstance(distribution, CategoricalDistribution):
        return [json.loads(str(choice)) for choice in distribution.choices]
    return [distribution.low, distribution.high]


def _parse_distribution(name: str, values: object) -> Distribution:
    """A list is categorical. `LOW..HIGH` or a tuple is a range, which is log-uniform if it spans a factor of ten."""
    if name in ("steps", "seed", "seeds", "until") or name.partition(".")[0] == "game":
        raise GreenroomError(f"{name} cannot be searched: it would change what is measured. Remove it from --search.")
    if isinstance(values, list) and values:
        return CategoricalDistribution([json.dumps(value) for value in values])
    if isinstance(values, tuple):
        bounds = list(values)
    else:
        bounds = [parse_yaml(bound, f"--search {name}", is_user_input=True)[0] for bound in str(values).split("..")]
    are_numbers = all(type(bound) in (int, float) for bound in bounds)
    if len(bounds) != 2 or not are_numbers or not -np.inf < bounds[0] < bounds[1] < np.inf:
        raise GreenroomError(
            f"--search {name}={values} is neither a list, as in [4,10], nor a range, as in 1e-4..1e-2."
        )
    low, high = bounds
    is_integer = type(low) is type(high) is int and bounds != [0, 1]
    return (IntDistribution if is_integer else FloatDistribution)(low, high, log=0 < 10 * low <= high)
