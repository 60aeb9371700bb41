"""The commands and their flags. NumPy, JAX and other slow imports are deferred until a command runs."""

import os
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import greenroom
from greenroom.algorithms.registry import list_algorithm_names
from greenroom.cli.output import Output
from greenroom.cli.setting_flags import SettingsCommand
from greenroom.scenes import BUILT_IN_SCENES

app = typer.Typer(
    help="Train game agents by deep reinforcement learning, and export a model that the game can run.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

TARGET_HELP = f"a built-in scene ({', '.join(BUILT_IN_SCENES)}), a Gymnasium id, file.py:Name, unity or a Unity build"

RayOption = Annotated[str | None, Option(metavar="ADDRESS", help="Distribute the work over this Ray cluster.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object as the last line.")]
OnOption = Annotated[
    str | None, Option(metavar="TARGET", help="The environment. Default: the one the model was trained on.")
]
SeedOption = Annotated[int, Option(metavar="S", help="Random seed of the episodes.")]
TimeScaleOption = Annotated[
    float | None, Option(metavar="X", help="Unity only: the game's time scale; 1 is real time.")
]
OpponentOption = Annotated[
    str | None, Option(metavar="heuristic|random|RUN|FILE.onnx", help="The policy of the other team.")
]
GameOverridesOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Set game.NAME, evaluation_limit or game_timeout. Repeatable."),
]


@app.callback()
def _prepare_command(context: typer.Context) -> None:
    if context.invoked_subcommand not in ("train", "auto", "learn", "reproduce"):
        _restrict_jax_platforms("cpu")


def _restrict_jax_platforms(device: str | None) -> str | None:
    """Hide GPUs from JAX if `device` is "cpu": initializing one takes seconds, and memory that the game needs."""
    if device == "cpu":
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    return device


def _drop_unset_flags(flags: dict[str, str | None]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


DeviceOption = Annotated[
    str | None,
    Option(metavar="cpu|gpu|gpu:N", help="Default: chosen by network size.", callback=_restrict_jax_platforms),
]


@app.command(cls=SettingsCommand)
def train(
    target: Annotated[
        str, Argument(metavar="TARGET", help=f"The environment: {TARGET_HELP}. Or a FILE.demo to clone.")
    ],
    algo: Annotated[
        str | None, Option("--algo", metavar="|".join(list_algorithm_names()), help="The algorithm. Default: ppo.")
    ] = None,
    steps: Annotated[str | None, Option("--steps", metavar="N", help="Total agent steps, such as 300k or 1e6.")] = None,
    agents: Annotated[
        str | None, Option("--agents", metavar="N", help="Number of parallel agents (environments).")
    ] = None,
    seed: Annotated[str | None, Option(metavar="S", help="Random seed. Default: 0.")] = None,
    seeds: Annotated[
        str | None, Option("--seeds", metavar="K", help="Train K seeds and report their score range.")
    ] = None,
    until: Annotated[
        str | None, Option("--until", metavar="SCORE", help="Stop when the mean return reaches SCORE.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings in YAML, like a run's settings.yaml.")] = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Override a setting, or game.NAME. Repeatable."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run directory. Default: runs/TARGET.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    force: Annotated[bool, Option("--force", help="Replace the run in --out.")] = False,
    no_media: Annotated[bool, Option("--no-media", help="Skip the curve, the GIFs and the report.")] = False,
    device: DeviceOption = None,
    ray: RayOption = None,
    json: JsonOption = False,
) -> None:
    """Train a policy, and write a run directory with a report."""
    from greenroom.cli.progress import open_progress_display

    flags = {"algo": algo, "steps": steps, "agents": agents, "seed": seed, "seeds": seeds, "until": until}
    with Output(json) as output:
        with open_progress_display() as display:
            result = greenroom.train(
                target,
                config=config,
                set=overrides or (),
                out=out,
                resume=resume,
                force=force,
                no_media=no_media,
                ray=ray,
                on_progress=display.show_progress,
                **_drop_unset_flags(flags | {"device": device}),
            )
        output.print_training_result(result)


@app.command(cls=SettingsCommand)
def auto(
    target: Annotated[str, Argument(metavar="TARGET", help="A scene, a Gymnasium id, file.py:Name or a Unity build.")],
    goal: Annotated[str | None, Option(metavar="SCORE|RATE%", help="Default: the best within the budget.")] = None,
    budget: Annotated[str | None, Option(metavar="TIME", help="Such as 90s or 2h. Default: 10m.")] = None,
    seed: Annotated[str | None, Option(metavar="S", help="Random seed of the search.")] = None,
    search: Annotated[list[str] | None, Option(metavar="KEY=LOW..HIGH|KEY=[A,B]", help="A range. Repeatable.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings to keep fixed, in YAML.")] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Keep a setting fixed. Repeatable.")
    ] = None,
    no_preset: Annotated[bool, Option("--no-preset", help="Ignore the scene's preset.")] = False,
    device: DeviceOption = None,
    ray: RayOption = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run directory. Default: runs/TARGET-auto.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the search in --out.")] = False,
    force: Annotated[bool, Option("--force", help="Replace the search in --out.")] = False,
    no_media: Annotated[bool, Option("--no-media", help="Skip the winner's curve, GIFs and report.")] = False,
    json: JsonOption = False,
) -> None:
    """Search for hyperparameters that meet a goal, and verify the result. Exits with 3 if none do."""
    with Output(json) as output:
        result = greenroom.auto(
            target,
            goal=goal,
            budget=budget,
            search=search or (),
            config=config,
            set=overrides or (),
            no_preset=no_preset,
            ray=ray,
            out=out,
            resume=resume,
            force=force,
            no_media=no_media,
            on_news=output.print_notice,
            **_drop_unset_flags({"seed": seed, "device": device}),
        )
        output.print_search_result(result)


@app.command("eval")
def evaluate(
    subject: Annotated[str, Argument(metavar="RUN|FILE.onnx", help="A run or a model; with --brain, a target.")],
    on: OnOption = None,
    opponent: OpponentOption = None,
    brain: Annotated[
        str | None, Option(metavar="heuristic|random|file.py:function", help="Evaluate this instead of a model.")
    ] = None,
    episodes: Annotated[int, Option(metavar="N", help="Number of evaluation episodes.")] = 100,
    time_scale: TimeScaleOption = None,
    seed: SeedOption = 0,
    overrides: GameOverridesOption = None,
    json: JsonOption = False,
) -> None:
    """Evaluate an exported model on fresh episodes."""
    with Output(json) as output:
        output.print_evaluation_result(
            greenroom.evaluate(
                subject,
                on=on,
                opponent=opponent,
                brain=brain,
                episodes=episodes,
                time_scale=time_scale,
                seed=seed,
                set=overrides or (),
            )
        )


@app.command()
def play(
    subject: Annotated[str, Argument(metavar="RUN|FILE.onnx|TARGET", help=f"A run, a model, {TARGET_HELP}.")],
    on: OnOption = None,
    opponent: OpponentOption = None,
    brain: Annotated[
        str | None,
        Option(metavar="heuristic|player|random|file.py:function", help="Play with this instead of a model."),
    ] = None,
    agents: Annotated[int | None, Option(metavar="N", help="Number of agents shown, up to 16.")] = None,
    speed: Annotated[float, Option(metavar="X", help="Playback speed; 1 is real time.")] = 1,
    save: Annotated[Path | None, Option(metavar="FILE.gif|FILE.mp4", help="Write a video, with no window.")] = None,
    record: Annotated[Path | None, Option(metavar="FILE.demo", help="Record a demonstration for imitation.")] = None,
    episodes: Annotated[
        int | None,
        Option(metavar="N", help="Episodes per agent. Default: 1 in a video, and unlimited in a window."),
    ] = None,
    time_scale: TimeScaleOption = None,
    seed: SeedOption = 0,
    overrides: GameOverridesOption = None,
    json: JsonOption = False,
) -> None:
    """Watch a model play, in a window or as a video."""
    with Output(json) as output:
        scores = greenroom.play(
            subject,
            on=on,
            opponent=opponent,
            brain=brain,
            save=save,
            record=record,
            episodes=episodes,
            agents=agents,
            speed=speed,
            time_scale=time_scale,
            seed=seed,
            set=overrides or (),
        )
        output.print_play_result(scores, save, record)


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run directories.")],
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="Default: report.html, inside the run if there is only one.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Plot the learning curves of several runs or seeds on one page."""
    with Output(json) as output:
        output.print_report_path(greenroom.report(*runs, out=out))


@app.command()
def inspect(
    subject: Annotated[str, Argument(metavar="RUN|FILE.onnx|TARGET", help=f"A run, a model, {TARGET_HELP}.")],
    overrides: GameOverridesOption = None,
    json: JsonOption = False,
) -> None:
    """Describe and check a run, a model, a .demo recording or a game."""
    with Output(json) as output:
        output.print_inspection(greenroom.inspect(subject, set=overrides or ()))


@app.command()
def reproduce(
    seeds: Annotated[int, Option(metavar="K", help="Number of seeds per experiment.")] = 3,
    full: Annotated[bool, Option("--full", help="Train the paper's recipe for its full 5M steps.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="The output directory.")] = Path("runs/reproduce"),
    resume: Annotated[bool, Option("--resume", help="Continue the experiments in --out.")] = False,
    force: Annotated[bool, Option("--force", help="Replace the experiments in --out.")] = False,
    json: JsonOption = False,
) -> None:
    """Run the published experiments, and compare the results."""
    from greenroom.cli.progress import open_progress_display

    with Output(json) as output:
        with open_progress_display(logs_metrics=False) as display:
            result = greenroom.reproduce(
                seeds=seeds,
                full=full,
                out=out,
                resume=resume,
                force=force,
                on_run=display.start_run,
                on_progress=display.show_progress,
            )
        output.print_reproduction_result(result)


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def learn(context: typer.Context) -> None:
    """Train a Unity game, with the flags of mlagents-learn."""
    trainer_arguments = takewhile(lambda argument: argument != "--env-args", context.args)
    with Output("--json" in trainer_arguments) as output:
        output.print_learn_result(greenroom.learn(*context.args, on_summary=output.print_line))


@app.command()
def serve(
    scene: Annotated[str, Argument(metavar="SCENE", help="A built-in scene, or file.py:Name.")],
    mlagents_port: Annotated[int, Option(metavar="N", help="The trainer's port. 5004 is the Editor's.")] = 5004,
    agents: Annotated[int, Option(metavar="N", help="Agents in each training area.")] = 12,
    behavior: Annotated[str | None, Option(metavar="NAME", help="The Behavior Name, or A,B for two teams.")] = None,
    wait: Annotated[float, Option(metavar="SECONDS", help="Timeout for connecting to a trainer.")] = 60,
    overrides: Annotated[list[str] | None, Option("--set", metavar="game.NAME=VALUE", help="Repeatable.")] = None,
    log_file: Annotated[Path | None, Option("-logFile", metavar="FILE", help="Log file, as for a Unity build.")] = None,
    # A trainer passes these to a build. There is no window either way.
    no_graphics: Annotated[bool, Option("-nographics", "-batchmode", hidden=True)] = False,
    json: JsonOption = False,
) -> None:
    """Serve a scene to a trainer over Unity's ML-Agents protocol."""
    with Output(json, log_file) as output:
        step_count = greenroom.serve(
            scene, mlagents_port=mlagents_port, agents=agents, behavior=behavior, wait=wait, set=overrides or ()
        )
        output.print_served_steps(step_count)
