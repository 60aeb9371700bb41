"""The examples in the docs run, and their tables match the code."""

import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
from helpers import NOT_ON_WINDOWS, parse_last_json, run_cli, train_small_run
from PIL import Image
from unity_helpers import create_build, find_free_port

import greenroom
from greenroom.cli.output import NOT_REACHED
from greenroom.environments.gymnasium.construction import BOX2D_INSTALL_ADVICE
from greenroom.environments.registry import find_target
from greenroom.environments.unity import factory as unity_factory
from greenroom.mlagents import session
from greenroom.scenes import BUILT_IN_SCENES
from greenroom.utils.process_tuning import PROCESS_TUNINGS
from greenroom.utils.xla import XLA_TUNINGS

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
README = "../README.md"
ALL_PAGES = [README, "../CHANGELOG.md", *sorted(path.name for path in DOCS_DIRECTORY.glob("*.md"))]
START_PAGES = ["start-gymnasium.md", "start-unity.md"]
SLOW_PAGES = [README, "commands.md", "unity.md", "networks.md", "teams.md", "imitation.md", "auto.md"]
SMALL_BUDGET_FLAGS = {
    "train": "--steps 2048 --set final_episodes=4 --set evaluation_limit=50",
    "eval": "--episodes 2",
    "auto": "--budget 10s --set steps=2048 --no-media",
}
BUILD_PATH = "Builds/Game"


def read_page(name):
    return (DOCS_DIRECTORY / name).read_text(encoding="utf-8")


def find_code_blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", read_page(name), re.DOTALL)


def parse_commands(text):
    return [shlex.split(line, comments=True) for line in re.findall(r"(?:^|&& )greenroom (.*)", text, re.MULTILINE)]


def find_page_commands(name):
    return parse_commands("".join(find_code_blocks(name, "sh")))


def is_runnable(arguments):
    """`serve` is started along with `learn`, `reproduce` has its own tests, and the others need a person."""
    return arguments[0] not in ("serve", "reproduce") and not {"player", "unity"} & set(arguments)


def run_page_command(arguments, start_cli, port):
    command = arguments[0]
    if command == "learn" and not {"--env", "--check"} & set(arguments):
        start_cli("serve", "car", "--mlagents-port", port)
    budget_flags = "" if "--steps 20k" in shlex.join(arguments) else SMALL_BUDGET_FLAGS.get(command, "")
    port_flags = ["--base-port", port] if "--env" in arguments else []
    result = run_cli(*arguments, *budget_flags.split(), *port_flags)
    # Only a search can miss its goal, and with this budget it may.
    assert result.exit_code in ((0, NOT_REACHED) if command == "auto" else (0,)), (arguments, result.output)


def run_page_examples(name, start_cli, monkeypatch):
    """Run a page's code blocks in order, with small budgets. A served scene replaces the Editor and the build."""
    Path(BUILD_PATH).parent.mkdir()
    create_build(BUILD_PATH, "-m greenroom serve car")
    port = find_free_port()
    monkeypatch.setattr(session, "EDITOR_PORT", port)
    monkeypatch.setattr(unity_factory, "FIRST_BUILD_PORT", port)
    executed_commands = []
    for preceding_text, language, code in re.findall(r"(.*?)^```(\w+)\n(.*?)^```", read_page(name), re.S | re.M):
        if file_match := re.search(r"[Ss]ave this as `(.*?)`", preceding_text):
            Path(file_match[1]).write_text(code.replace("150000", "500"))
        elif language == "python":
            exec(code, {})
        elif language == "sh":
            for arguments in filter(is_runnable, parse_commands(code)):
                run_page_command(arguments, start_cli, port)
                executed_commands.append(arguments)
    assert executed_commands
    assert executed_commands == list(filter(is_runnable, find_page_commands(name)))


def assert_documented_outputs_exist(name):
    paths = re.findall(r"`((?:runs|results)/[^`]+\.(?:onnx|html))`", read_page(name))
    assert any(path.endswith(".onnx") for path in paths)
    assert [path for path in paths if not Path(path).is_file()] == []


@NOT_ON_WINDOWS
@pytest.mark.parametrize("name", START_PAGES)
def test_start_page_commands_write_the_documented_files(name, start_cli, monkeypatch):
    run_page_examples(name, start_cli, monkeypatch)
    assert_documented_outputs_exist(name)


@NOT_ON_WINDOWS
@pytest.mark.long
@pytest.mark.parametrize("name", SLOW_PAGES)
def test_page_commands_run(name, start_cli, monkeypatch):
    if "LunarLander" in "".join(find_code_blocks(name, "sh")):
        pytest.importorskip("Box2D")
    Path("config.yaml").write_text("default_settings: {max_steps: 500}")
    Path("rules.py").write_text("def push(observation):\n    return 2 * (observation[1] > 0)\n")
    for target in {"commands.md": ["cartpole", "car"], "unity.md": ["car"]}.get(name, []):
        train_small_run(target, f"runs/{target}", steps=1)
    if name == "unity.md":
        shutil.copytree("runs/car", "results/first/Ball")
        for model_name in ("Ball.onnx", "Ball/best.onnx"):
            shutil.copy("runs/car/policy.onnx", f"results/first/{model_name}")
    if name == "imitation.md":
        greenroom.play("car", record="car.demo", episodes=2)
    run_page_examples(name, start_cli, monkeypatch)
    if name == README:
        assert_documented_outputs_exist(name)


@pytest.mark.parametrize("name", START_PAGES + SLOW_PAGES)
def test_documented_flags_exist(name):
    commands = find_page_commands(name)
    assert commands
    for command, *arguments in commands:
        result = run_cli(command, "--help")
        assert result.exit_code == 0, result.output
        flags = [argument for argument in arguments if argument.startswith("--")]
        assert [flag for flag in flags if not re.search(f"{flag}\\b", result.output)] == []


@pytest.mark.parametrize("name", ALL_PAGES, ids=lambda name: Path(name).name)
def test_links_resolve(name):
    path = DOCS_DIRECTORY / name
    for relative_path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", read_page(name)):
        linked_path = path.parent / relative_path if relative_path else path
        assert linked_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(linked_path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_readme_commands_use_the_required_python_version():
    python_version = read_page("../.python-version").strip()
    assert tomllib.loads(read_page("../pyproject.toml"))["project"]["requires-python"] == f">={python_version}"
    for block in find_code_blocks(README, "sh")[:2]:
        assert block.startswith(f"python{python_version} -m venv .venv && . .venv/bin/activate && pip install ")
        assert len(block.splitlines()) == 1


def test_documented_extras_are_declared():
    declared_extras = tomllib.loads(read_page("../pyproject.toml"))["project"]["optional-dependencies"]
    text = "".join(map(read_page, ALL_PAGES))
    documented_extras = {extra for extras in re.findall(r'"\.\[(.*?)\]"', text) for extra in extras.split(",")}
    assert "test" in documented_extras
    assert documented_extras <= set(declared_extras)


def test_box2d_error_gives_the_documented_install_command():
    assert BOX2D_INSTALL_ADVICE.rpartition(": ")[2] + "\n" in find_code_blocks("gymnasium.md", "sh")


@pytest.mark.long
def test_tutorial_scene_trains_and_renders():
    code = "\n".join(find_code_blocks("scene-tutorial.md", "python"))
    assert len(code.splitlines()) < 45
    Path("catch.py").write_text(code)
    results = []
    for arguments in find_page_commands("scene-tutorial.md"):
        result = run_cli(*arguments, "--json")
        assert result.exit_code == 0, result.output
        results.append(parse_last_json(result.stdout))
    inspection, training_result, _, curriculum_result = results
    assert inspection["draws"]
    assert inspection["random_score"] < 0.9 <= min(training_result["success_rate"], curriculum_result["success_rate"])
    assert Image.open("catch.gif").n_frames > 20


def test_python_examples_run():
    namespace = {}
    for block in find_code_blocks("python.md", "python"):
        exec(block, namespace)
    assert Path("driver.onnx").is_file()


def test_settings_page_is_up_to_date():
    assert read_page("settings.md") == runpy.run_path(DOCS_DIRECTORY / "write_settings.py")["format_page"]()


def test_speed_page_lists_every_tuning():
    assert [name for name in [*XLA_TUNINGS, *PROCESS_TUNINGS] if f"`{name}`" not in read_page("speed.md")] == []


@pytest.mark.long
@pytest.mark.parametrize("block_index", range(3))
def test_training_aid_examples_train(block_index):
    Path("aids.yaml").write_text(find_code_blocks("aids.md", "yaml")[block_index])
    assert train_small_run("car-obstacle", config="aids.yaml", steps=1).steps == 2048


@pytest.mark.parametrize("name", BUILT_IN_SCENES)
def test_scenes_page_lists_every_parameter(name):
    text = read_page("scenes.md")
    undocumented_parameters = [
        parameter
        for parameter in find_target(name).source().get_parameters()
        if f"`{re.sub('^m(in|ax)_', '', parameter)}`" not in text and f"`{parameter}`" not in text
    ]
    assert undocumented_parameters == []


def test_custom_encoder_example_runs():
    exec(find_code_blocks("networks.md", "python")[0], {})
    assert Path("runs/own/policy.onnx").is_file()
