"""A run directory that was moved, or that holds a file which only an earlier format wrote."""

import json
from pathlib import Path

from greenroom.training.run_directory import RunDirectory


def test_manifest_stores_no_output_path_and_reports_the_current_one():
    run = RunDirectory("original")
    run.path.mkdir()
    seed_result = {"seed": 3, "out": "original/seed-3"}
    run.write_manifest(
        "cartpole", {"out": "original", "seeds": [seed_result], "behaviors": {"red": {"out": "original/red"}}}
    )
    assert "original" not in run.manifest.read_text()
    assert RunDirectory(run.path.rename("moved")).read_manifest()["result"] == {
        "out": "moved",
        "seeds": [{"seed": 3, "out": str(Path("moved/seed-3"))}],
        "behaviors": {"red": {"out": str(Path("moved/red"))}},
    }


def test_clear_removes_the_barracuda_model_of_a_format_2_run():
    path = Path("run")
    path.mkdir()
    (path / "run.json").write_text(json.dumps({"format": 2, "target": "unity", "result": None}))
    for name in ("policy.onnx", "barracuda.onnx", "own.onnx"):
        (path / name).touch()
    RunDirectory(path).clear()
    assert [model.name for model in path.glob("*.onnx")] == ["own.onnx"]
