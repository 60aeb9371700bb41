from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import parse_last_json, read_metric_rows, run_cli
from PIL import Image

from greenroom.reproduction import experiments, findings
from greenroom.reproduction.findings import FAILS, HOLDS, PARTLY, UNTESTED, RecipeResult
from greenroom.scenes.cartpole import ARTICLE_PRESET
from greenroom.training import config_layers


@pytest.mark.long
def test_report_with_minimal_budgets(monkeypatch):
    get_recipes = experiments.Experiment.get_recipes
    minimal_settings = {"steps": 1, "evaluation_limit": 20, "game.limit": 20}

    def get_minimal_recipes(experiment, full):
        return {name: settings | minimal_settings for name, settings in get_recipes(experiment, full).items()}

    monkeypatch.setattr(experiments.Experiment, "get_recipes", get_minimal_recipes)
    monkeypatch.setitem(ARTICLE_PRESET, "episodes", 25)
    result = run_cli("reproduce", "--seeds", "2", "--out", "out", "--json")
    assert result.exit_code == 0, result.output
    assert [finding["verdict"] for finding in parse_last_json(result.stdout)["findings"]][:4] == [
        FAILS,
        *[UNTESTED] * 3,
    ]

    page = Path("out/report.html").read_text(encoding="utf-8")
    assert (page.count("data:image/gif"), page.count("data:image/png")) == (14, 9)
    assert "reward_per_step_left" in page
    lengths = [row["length"] for row in read_metric_rows("out/article/seed-0") if "length" in row]
    assert [Image.open(f"out/{end}-ten.gif").n_frames for end in ("first", "last")] == [
        sum(lengths[:10]),
        sum(lengths[-10:]),
    ]
    settings = config_layers.read_settings_file(Path("out/obstacle-beside-paper/settings.yaml"))
    assert (settings["vary"], settings["rollout"] * settings["agents"], settings["game"]["target_beside"]) == (
        {},
        10_240,
        True,
    )
    assert "--force" in run_cli("reproduce", "--out", "out").stderr


def create_result(success_rates=(1,), returns=(0,), steps=1000, **ablation_success_rates):
    curves = {"success_rate": success_rates, "return": returns}
    record = SimpleNamespace(
        get_series=lambda name: [np.array([np.linspace(0, steps, len(curves[name])), curves[name]])]
    )
    return RecipeResult(record, [{"steps": steps, "success_rate": success_rates[-1]}], ablation_success_rates)


@pytest.mark.parametrize(
    ("assess_claim", "verdict"),
    [
        (lambda: findings.assess_convergence(create_result([0, 1, 0.9, 1, 1]), 750), HOLDS),
        (lambda: findings.assess_convergence(create_result([0, 1, 0.9, 1, 1]), 500), FAILS),
        (lambda: findings.assess_convergence(create_result([0, 0.5]), 5000), UNTESTED),
        (lambda: findings.assess_parallel_speedup(create_result([0, 1]), create_result([0, 1]), 100), PARTLY),
        (lambda: findings.assess_parallel_speedup(create_result([0, 1]), create_result([0, 1], steps=10), 100), HOLDS),
        (lambda: findings.assess_car(create_result(returns=[0, 9, 6, 6], ahead=[1], behind=[0.3])), HOLDS),
        (lambda: findings.assess_car(create_result(returns=[0, 9, 9, 9], ahead=[1], behind=[0.3])), PARTLY),
        (lambda: findings.assess_car(create_result(returns=[0, 9, 9, 9], ahead=[1], behind=[1])), FAILS),
        (lambda: findings.assess_obstacle(create_result(blank=[0.2]), 1000), HOLDS),
        (lambda: findings.assess_obstacle(create_result(blank=[1]), 1000), PARTLY),
        (lambda: findings.assess_obstacle(create_result([0], blank=[0]), 1000), FAILS),
        (lambda: findings.assess_obstacle(create_result([0], blank=[0]), 5000), UNTESTED),
    ],
)
def test_verdict_matches_data(assess_claim, verdict):
    assert assess_claim()[0] == verdict
