"""The registry, and the settings checks that algorithms share."""

import subprocess
import sys

import pytest

from greenroom import GreenroomError
from greenroom.algorithms.base import Algorithm
from greenroom.algorithms.registry import get_algorithm_class, list_algorithm_names


@pytest.mark.parametrize("name", list_algorithm_names())
def test_every_registered_name_resolves_to_an_algorithm(name):
    assert issubclass(get_algorithm_class(name), Algorithm)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(GreenroomError, match="Did you mean 'poca'"):
        get_algorithm_class("pocca")


def test_listing_the_algorithms_does_not_import_jax():
    script = "import sys, greenroom.algorithms.registry as r; r.list_algorithm_names(); sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("algo", "name", "value", "prerequisite"),
    [
        ("ppo", "sequence", 8, {"memory": 4}),
        ("sac", "sequence", 8, {"memory": 4}),
        ("ppo", "final_clip", 0.1, {"clip_schedule": "linear"}),
        ("poca", "final_entropy", 0.1, {"entropy_schedule": "cosine"}),
    ],
)
def test_a_setting_without_effect_is_rejected_only_if_the_user_changed_it(algo, name, value, prerequisite):
    settings_class = get_algorithm_class(algo).settings_class
    with pytest.raises(GreenroomError, match=f"{name} = {value} has no effect"):
        settings_class(**{name: value}).check_unused({name})
    settings_class(**{name: value}).check_unused(set())
    settings_class(**{name: value}, **prerequisite).check_unused({name})
    settings_class(**settings_class().model_dump()).check_unused(settings_class.model_fields)
