"""No command changes a file that its run did not write, and no way of stopping loses training."""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import (
    NOT_ON_WINDOWS,
    TOY_ENVIRONMENTS_FILE,
    list_checkpoints,
    parse_last_json,
    run_cli,
    train_small_run,
    wait_until,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st
from unity_helpers import create_build, find_free_port

import greenroom
from greenroom import GreenroomError
from greenroom.training.checkpoint import read_checkpoint, write_checkpoint
from greenroom.training.inventory import INVENTORY_NAME

SAVED_RUNS = Path(__file__).parent.with_name("saved_runs")
HARMLESS_NAMES = [
    "notes.txt",
    ".partial-notes",
    "attempts/notes.txt",
    "attempts/.partial-data/notes.txt",
    "checkpoints/best-step-1024.safetensors",
    "checkpoints/step-1024.safetensors",
    "events.out.tfevents.1.other-tool",
    "seed-0/notes.txt",
    "Pick/Pick-best.onnx",
    "run_logs/notes.txt",
]
CONFLICTING_NAMES = [
    "run.json",
    "settings.yaml",
    "configuration.yaml",
    "policy.onnx",
    "curve.png",
    "report.html",
    "study.db",
    "search.html",
    "checkpoints/step-00000000999999.safetensors",
    "seed-1/policy.onnx",
    "run_logs/timers.json",
    "Pick/best.onnx",
]


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_foreign_files(directory, names):
    paths = [Path(directory, name) for name in names if not Path(directory, name).exists()]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"tool": "another"}')
    return {path: path.read_bytes() for path in paths}


def run_command(kind, directory, *flags):
    if kind == "learn":
        config = {"default_settings": {"max_steps": 100, "network_settings": {"hidden_units": 4}}}
        Path("c.yaml").write_text(json.dumps(config))
        location = ["--results-dir", Path(directory).parent, "--run-id", Path(directory).name]
        return run_cli(
            "learn", "c.yaml", *location, "--env", create_build(), "--base-port", find_free_port(), "--no-media", *flags
        )
    small = [f"--set={pair}" for pair in ("steps=1", "hidden=[4]", "evaluation_episodes=2", "final_episodes=2")]
    options = {"train": [], "seeds": ["--seeds", 2], "auto": ["--budget", "30s", "--goal=-1e6"]}[kind]
    name = "auto" if kind == "auto" else "train"
    return run_cli(name, "line", "--out", directory, "--no-media", *small, *options, *flags)


STEPS = st.tuples(
    st.sampled_from(["train", "seeds", "learn", "train", "learn", "auto"]),
    st.sampled_from(["a", "a", "a", ".", "a/seed-0", "a/seed-7", "a/Pick"]),
    st.sampled_from([(), ("--force",), ("--force",), ("--resume",)]),
    st.lists(st.sampled_from(HARMLESS_NAMES), max_size=4),
    st.lists(st.sampled_from(CONFLICTING_NAMES), max_size=1),
)


def check_command_sequence(steps):
    """Track who created each file from the outside: the command that was running when it appeared, or the test."""
    root, owners = Path(tempfile.mkdtemp(dir=".")).absolute() / "runs", {}
    for kind, name, flags, harmless, conflicting in steps:
        directory = root / name
        owners |= dict.fromkeys(write_foreign_files(directory, harmless + conflicting))
        harmless_paths = [directory / file_name for file_name in harmless]
        before, run = read_tree(root), (directory, "train" if kind == "seeds" else kind)
        result = run_command(kind, directory, *flags)
        after = read_tree(root)
        assert result.exit_code in (0, 1) and "Traceback" not in result.output, result.output
        if not any(owners[path] or path not in harmless_paths for path in before):
            assert result.exit_code == (1 if flags == ("--resume",) else 0), result.output
        allowed = {run} if flags else set()
        if flags == ("--resume",) and run[1] == "train":  # A search's winner and one seed can be trained further.
            allowed |= {(directory, "auto"), *([(directory.parent, "train")] if name == "a/seed-0" else [])}
        changed = [path for path in before if after.get(path) != before[path]]
        assert all(owners[path] in allowed for path in changed), (changed, result.output)
        if "--force" in result.stderr:
            assert run in owners.values(), "only a run of the same kind may be replaced"
        owner = next((owners[path] for path in changed), run)
        owners = {path: owners.get(path, owner) for path in after}
    return result


@NOT_ON_WINDOWS
@settings(max_examples=5)
@given(st.lists(STEPS, min_size=2, max_size=4))
@example(
    [
        ("seeds", "a", (), HARMLESS_NAMES, []),
        ("train", "a/seed-7", (), [], []),
        ("train", "a/seed-0", ("--force",), [], []),
        ("learn", "a", ("--force",), [], []),
        ("train", "a", ("--force",), [], ["curve.png"]),
    ]
)
@example(
    [
        ("auto", "a", (), HARMLESS_NAMES, []),
        ("train", "a", ("--force",), [], []),
        ("auto", "a", ("--force",), [], []),
    ]
)
@example([("train", "a", (), [], []), ("learn", ".", (), HARMLESS_NAMES, []), ("learn", ".", ("--force",), [], [])])
def test_commands_change_only_the_files_of_their_own_run(steps):
    check_command_sequence(steps)


@pytest.mark.long
@NOT_ON_WINDOWS
@settings(max_examples=80)
@given(st.lists(STEPS, min_size=3, max_size=6))
def test_long_command_sequences_change_only_the_files_of_their_own_run(steps):
    check_command_sequence(steps)


@pytest.mark.parametrize("flags", [[], ["--force"], ["--resume"]])
@pytest.mark.parametrize("subdirectory", ["", "Pick"])
@pytest.mark.parametrize("kind", ["train", "auto"])
def test_learn_run_is_not_replaced_by_another_command(kind, subdirectory, flags):
    shutil.copytree(SAVED_RUNS / "format-2" / "unity", "results/first")
    before = read_tree("results")
    result = run_command(kind, Path("results/first", subdirectory), *flags)
    assert result.exit_code == 1 and "--force" not in result.stderr
    assert read_tree("results") == before


@pytest.mark.parametrize("has_inventory", [True, False])
def test_force_removes_exactly_the_files_of_the_old_run(has_inventory):
    train_small_run("line", steps=1, seeds=2, no_media=False)
    train_small_run("line", "run/seed-7", steps=1)
    for path in [] if has_inventory else Path("run").rglob(INVENTORY_NAME):
        path.unlink()
    foreign = write_foreign_files("run", HARMLESS_NAMES) | read_tree("run/seed-7")
    train_small_run("cartpole", steps=1, force=True)
    train_small_run("cartpole", "expected", steps=1)

    def list_names(directory):
        paths = read_tree(directory).keys() - foreign.keys()
        return sorted(path.relative_to(directory).as_posix().partition("tfevents")[0] for path in paths)

    assert list_names("run") == list_names("expected")
    assert foreign.items() <= read_tree("run").items()


@pytest.mark.parametrize("name", ["run.json", "last.onnx", "after.gif", "checkpoints/step-00000000000000.safetensors"])
def test_conflicting_file_is_named_and_force_is_not_advised(name):
    before = write_foreign_files("run", [name])
    for flags in ([], ["--force"]):
        result = run_cli("train", "line", "--out", "run", *flags)
        assert result.exit_code == 1 and str(Path("run", name)) in result.stderr and "--force" not in result.stderr
    assert read_tree("run") == before


def test_inventory_of_a_deleted_run_claims_nothing():
    train_small_run("line", steps=1)
    for path in filter(Path.is_file, Path("run").glob("[!.]*")):
        path.unlink()
    before = write_foreign_files("run", ["settings.yaml"])
    with pytest.raises(GreenroomError, match="did not write"):
        train_small_run("line", steps=1, force=True)
    assert before.items() <= read_tree("run").items()


def test_inventory_cannot_list_files_outside_the_run():
    train_small_run("line", steps=1)
    before, path = write_foreign_files(".", ["outside.txt"]), Path("run", INVENTORY_NAME)
    inventory = json.loads(path.read_text())
    inventory["files"] += ["../outside.txt", str(Path("outside.txt").absolute())]
    if sys.platform != "win32":
        train_small_run("line", "other", steps=1)
        before |= read_tree("other")
        Path("run/link").symlink_to(Path.cwd())
        Path("run/seed-9").symlink_to(Path("other").absolute())
        inventory["files"] += ["link/outside.txt", "seed-9/"]
    path.write_text(json.dumps(inventory))
    train_small_run("line", steps=1, force=True)
    assert before.items() <= read_tree(".").items()


@pytest.mark.parametrize("name", ["1.10", "007", "1_2", "1e3", "no", "12", "2026-01-02", "0x1F"])
def test_names_in_yaml_stay_as_typed(name):
    Path("c.yaml").write_text(f"""
behaviors:
  {name}: {{max_steps: 1e3}}
checkpoint_settings: {{run_id: {name}, initialize_from: {name}, results_dir: {name}}}
env_settings: {{env_args: [--level, {name}]}}
environment_parameters:
  {name}:
    curriculum:
      - {{name: {name}, value: 1.10, completion_criteria: {{behavior: {name}}}}}
      - {{name: last, value: 2}}
""")
    stdout = run_cli("learn", "c.yaml", "--check").stdout
    Path("printed.yaml").write_text(stdout)
    for path in ("c.yaml", "printed.yaml"):
        config = greenroom.learn(path, "--check").configuration
        lesson = config["environment_parameters"][name]["curriculum"][0]
        names = [config["checkpoint_settings"][key] for key in ("run_id", "initialize_from", "results_dir")]
        names += [*config["behaviors"], config["env_settings"]["env_args"][1]]
        assert [*names, lesson["name"], lesson["completion_criteria"]["behavior"]] == [name] * 7
        assert (config["behaviors"][name]["max_steps"], lesson["value"]["sampler_parameters"]["value"]) == (1000, 1.1)


LONG_RUN = ["train", "CartPole-v1", "--out", "run", "--steps", "1e9", "--no-media", "--json", "--set=hidden=[4]"]


@NOT_ON_WINDOWS
@pytest.mark.parametrize("signal_names", [["SIGHUP", "SIGHUP", "SIGTERM"], ["SIGQUIT"]], ids="-".join)
def test_stop_signal_saves_the_latest_step(start_cli, signal_names):
    process = start_cli(*LONG_RUN)
    wait_until(lambda: len(list_checkpoints()) >= 2)
    for name in signal_names:
        process.send_signal(getattr(signal, name))
    result = parse_last_json(process.communicate(timeout=60)[0])
    assert result["ended"] == "interrupted"
    assert int(list_checkpoints()[-1].stem.removeprefix("step-")) == result["steps"]


@pytest.mark.skipif(sys.platform != "linux", reason="it opens a pseudo-terminal")
def test_closed_terminal_saves(start_cli):
    terminal, device = os.openpty()
    process = start_cli(*LONG_RUN, stdout=device, stderr=device)
    wait_until(lambda: len(list_checkpoints()) >= 2)
    os.close(terminal)
    os.close(device)
    process.send_signal(signal.SIGHUP)
    assert process.wait(60) == 130
    assert greenroom.inspect("run")["ended"] == "interrupted"


def test_closed_pipe_does_not_stop_training(start_cli):
    reader, writer = os.pipe()
    process = start_cli(*LONG_RUN, "--steps", "10k", stdout=writer, stderr=writer)
    os.close(reader)
    os.close(writer)
    assert process.wait(120) == 0
    assert greenroom.inspect("run")["ended"] == "budget"


@pytest.mark.parametrize("error", [BrokenPipeError, KeyboardInterrupt, SystemExit])
def test_exception_from_on_progress_saves(error):
    def raise_at_fifth_update(progress):
        if progress.steps == 5 * 2048:
            raise error

    with pytest.raises(error):
        train_small_run("line", steps=10**9, on_progress=raise_at_fifth_update)
    assert greenroom.load("run/last.onnx").metadata["steps"] == 5 * 2048


def test_resume_keeps_the_model_that_a_stop_returned():
    def interrupt_between_evaluations(progress):
        if progress.steps == 3 * 2048:
            signal.raise_signal(signal.SIGINT)

    options = {"steps": 10**6, "evaluations": 1, "evaluation_episodes": 32}
    with pytest.raises(KeyboardInterrupt):
        train_small_run("cartpole", on_progress=interrupt_between_evaluations, **options)
    returned = Path("run/policy.onnx").read_bytes()
    assert greenroom.load("run").metadata["steps"] == 3 * 2048
    assert train_small_run("cartpole", resume=True, steps=3 * 2048, evaluation_episodes=32).best_step == 3 * 2048
    assert Path("run/policy.onnx").read_bytes() == returned


@pytest.mark.parametrize(
    ("options", "removed"),
    [
        ({}, "/critic/weights"),
        ({}, "/actor_optimizer_state/"),
        ({"curiosity": True}, "/curiosity/"),
        ({"algo": "sac"}, "/replay/"),
        ({"algo": "sac"}, "/target_critics"),
    ],
)
def test_checkpoint_without_an_expected_array_is_an_error(options, removed):
    target = f"{TOY_ENVIRONMENTS_FILE}:EverySense" if options.get("algo") else "line"
    train_small_run(target, steps=1, hidden=[4], **options)
    tensors, metadata = read_checkpoint(list_checkpoints()[-1])
    kept = {name: tensor for name, tensor in tensors.items() if removed not in name}
    assert len(kept) < len(tensors)
    write_checkpoint(list_checkpoints()[-1], kept, metadata)
    before = read_tree("run")
    with pytest.raises(GreenroomError, match=f"{removed}.* is missing"):
        train_small_run(target, resume=True, steps=4096, learning_rate=1e-4)
    assert read_tree("run") == before
