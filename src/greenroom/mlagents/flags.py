"""The flags of mlagents-learn, derived from the settings that they override.

This is argparse, like the original, because scripts rely on its abbreviations and on `--env-args` taking the rest.
"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn, get_args

from greenroom.core.errors import GreenroomError, suggest_name
from greenroom.core.types import FloatOrder, JsonObject
from greenroom.mlagents import config
from greenroom.mlagents.config_reader import read_configuration, read_configuration_file

SECTIONS: dict[str, type[config.Section]] = {
    "checkpoint_settings": config.CheckpointSettings,
    "env_settings": config.EnvSettings,
    "engine_settings": config.EngineSettings,
    "torch_settings": config.TorchSettings,
}
FLAG_NAMES = {"env_path": "env", "load_model": "load", "train_model": "train", "device": "torch-device"}
"""The flags that are not named after their setting."""

log = logging.getLogger(__name__)


class LearnRequest(NamedTuple):
    configuration: config.Configuration
    check: bool
    until: float | None
    no_media: bool
    float_order: FloatOrder
    ray: str | None
    uses_tuned_sac: bool
    demo_float_order: FloatOrder


class _Parser(argparse.ArgumentParser):
    def error(self, message: str, hint: str = "") -> NoReturn:
        raise GreenroomError(f"{message}.{hint or ' See greenroom learn --help.'}")

    def parse_with_suggestions(self, argv: Sequence[str]) -> argparse.Namespace:
        arguments, unknown_arguments = self.parse_known_args(argv)
        if unknown_arguments:
            flag = unknown_arguments[0].partition("=")[0]
            hint = suggest_name(flag, self._option_string_actions) if flag.startswith("-") else ""
            self.error(f"unrecognized arguments: {' '.join(unknown_arguments)}", hint)
        return arguments


def parse_arguments(argv: Sequence[str]) -> LearnRequest:
    arguments = _create_parser().parse_with_suggestions(argv)
    if arguments.torch or arguments.tensorflow:
        log.warning("--torch and --tensorflow are obsolete, and have no effect.")
    for path in filter(None, (arguments.curriculum, arguments.sampler)):
        for file in sorted(path.glob("*.json")) if path.is_dir() else [path]:
            read_configuration_file(file)  # Raises with the conversion.
        raise GreenroomError(
            f"--curriculum and --sampler were removed in ML-Agents Release 3. Move the content of {path} to "
            "environment_parameters in the trainer file."
        )
    flags_by_section = {
        section_name: {name: getattr(arguments, name) for name in section_class.model_fields if name in arguments}
        for section_name, section_class in SECTIONS.items()
    }
    configuration = read_configuration(arguments.config, flags_by_section, arguments.debug, arguments.deterministic)
    return LearnRequest(
        configuration,
        arguments.check,
        arguments.until,
        arguments.no_media,
        arguments.float_order,
        arguments.ray,
        arguments.algo == "sac",
        arguments.demo_float_order,
    )


def _create_parser() -> _Parser:
    parser = _Parser("greenroom learn", "%(prog)s [CONFIG.yaml] [FLAGS]", "Train a Unity game, as mlagents-learn does.")
    parser.add_argument("config", nargs="?", type=Path, metavar="CONFIG.yaml", help="An ML-Agents trainer file.")
    for flag, help_text in {
        "--check": "Print the resolved configuration without starting a game.",
        "--no-media": "Skip the report page.",
        "--json": "Print one JSON object as the last line.",
        "--deterministic": "Use greedy actions, also in training.",
        "--debug": "Enable debug logging.",
        "--torch": argparse.SUPPRESS,
        "--tensorflow": argparse.SUPPRESS,
    }.items():
        parser.add_argument(flag, action="store_true", help=help_text)
    parser.add_argument(
        "--until", type=float, metavar="SCORE", help="Stop a behavior once its recent episodes have this mean return."
    )
    parser.add_argument(
        "--float-order", choices=get_args(FloatOrder), default="auto", help="The axis order of uncompressed images."
    )
    for flag in ("--curriculum", "--sampler"):
        parser.add_argument(flag, type=Path, help=argparse.SUPPRESS)
    parser.add_argument(
        "--demo-float-order", choices=get_args(FloatOrder), default="auto", help="The same, in .demo files."
    )
    parser.add_argument(
        "--algo",
        choices=["sac"],
        help="Use Greenroom's SAC in place of the file's trainer, hyperparameters and layers.",
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="Run the builds on this Ray cluster.")
    for section_name, section_class in SECTIONS.items():
        group = parser.add_argument_group(section_name)
        for name, field in section_class.model_fields.items():
            options: JsonObject = {"action": "store_true"} if field.annotation is bool else {"metavar": "VALUE"}
            if name == "env_args":
                options["nargs"] = argparse.REMAINDER
            default_text = f" By default {field.default}." if field.default not in (None, False) else ""
            flag = "--" + FLAG_NAMES.get(name, name.replace("_", "-"))
            help_text = f"{field.description}{default_text}"
            group.add_argument(flag, dest=name, default=argparse.SUPPRESS, help=help_text, **options)
    return parser
