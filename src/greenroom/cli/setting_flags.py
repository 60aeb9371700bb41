"""Explains an unknown flag that names a setting, such as `--gamma` or `--learning-rate`."""

from itertools import pairwise
from typing import Any

from typer import TyperException
from typer.core import TyperCommand

from greenroom.algorithms.registry import list_algorithm_names
from greenroom.core.errors import find_misspelled_name


class SettingsCommand(TyperCommand):
    """A command that takes `--set`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [word for argument in args for word in argument.split("=")]
        try:
            return super().parse_args(ctx, args)
        except TyperException as error:
            if not hasattr(error, "possibilities"):  # Typer does not export NoSuchOption, which alone has this.
                raise
            flag = vars(error)["option_name"]
            algorithm_names = (value for key, value in pairwise(words) if key.lstrip("-") == "algo")
            algorithm_name = next((name for name in algorithm_names if name in list_algorithm_names()), "ppo")
            hint = _explain_flag(flag, algorithm_name, [name for param in self.params for name in param.opts])
            error.message, error.possibilities = f"{error.message}.{hint}", None
            raise


def _explain_flag(flag: str, algorithm_name: str, flags: list[str]) -> str:
    from greenroom.training.config import index_settings_by_algorithm
    from greenroom.training.setting_names import explain_name, find_setting

    name, indices = flag.lstrip("-"), index_settings_by_algorithm()
    if setting := find_setting(name, indices[algorithm_name]):
        usage = f"--{setting.name} VALUE" if f"--{setting.name}" in flags else f"--set {setting.name}=VALUE"
        return f" Use {usage}: {setting.description}"
    is_setting = any(find_setting(name, index) for index in indices.values())
    if not is_setting and (intended := find_misspelled_name(flag, flags)):
        return f" Did you mean '{intended}'?"
    hint = explain_name(name, algorithm_name, indices)
    return f"{hint} Settings are given as --set NAME=VALUE." if hint else ""
