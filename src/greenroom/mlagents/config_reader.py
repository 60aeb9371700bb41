"""Reads an ML-Agents configuration by the rules of its trainer. An error is reported with its line and its key."""

import logging
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from greenroom.core.errors import GreenroomError, find_misspelled_name
from greenroom.core.fields import describe_validation_problem
from greenroom.core.types import JsonObject
from greenroom.mlagents import config
from greenroom.mlagents.config import BehaviorConfig, Configuration, EnvironmentParameter, Lesson, SamplerConfig
from greenroom.mlagents.legacy_config import check_not_legacy
from greenroom.mlagents.name_mapping import get_name_mapping
from greenroom.utils.yaml_io import Document, read_yaml

type KeyPath = tuple[str | int, ...]
"""The keys and list indices that lead to a value."""
type FlagsBySection = Mapping[str, Mapping[str, object]]

NAME_KEYS = (
    "run_id", "initialize_from", "results_dir", "env_path", "env_args", "init_path", "demo_path", "behavior", "name",
)  # fmt: skip
"""Keys whose values stay strings even if they look like numbers."""

log = logging.getLogger(__name__)


def read_configuration(path: Path | None, flags: FlagsBySection, debug: bool, deterministic: bool) -> Configuration:
    """`flags` holds the values from the command line, which override the file's."""
    values, line_numbers = read_configuration_file(path) if path else ({}, {})
    return _ConfigParser(path, line_numbers, flags, deterministic).parse_configuration(dict(values), debug)


def read_configuration_file(path: Path) -> Document:
    """Raise if the file has an old layout, or holds the settings of `train`."""
    document = read_yaml(path, allows_duplicate_keys=True, name_keys=NAME_KEYS, is_user_input=True)
    if (values := document.values) and not values.keys() & Configuration.model_fields.keys():
        from greenroom.training.config import index_settings_by_algorithm

        indices = index_settings_by_algorithm().values()
        own_names = {setting.name for index in indices for setting in index.values()}
        if sum(key.partition(".")[0] in own_names for key in values) > len(values) / 2:
            raise GreenroomError(
                f"{path} holds Greenroom's settings, but learn expects an ML-Agents configuration, with behaviors. "
                f"Train with it by: greenroom train TARGET --config {path}"
            )
    check_not_legacy(values, path)
    return document


class _ConfigParser:
    def __init__(
        self, path: Path | None, line_numbers: Mapping[KeyPath, int], flags: FlagsBySection, deterministic: bool
    ) -> None:
        self._path = path
        self._line_numbers = line_numbers
        self._flags = flags
        self._deterministic = deterministic
        self._trainer_type = "ppo"
        """Of the behavior that is being parsed."""

    def parse_configuration(self, values: JsonObject, debug: bool) -> Configuration:
        for section_name, flags in self._flags.items():
            values[section_name] = self._get_section(values, section_name) | dict(flags)
        defaults = None
        if values.get("default_settings") is not None or self._path is None:
            defaults = self._parse_behavior(values.get("default_settings") or {}, None, ("default_settings",))
        behaviors = self._get_section(values, "behaviors")
        parameters = self._get_section(values, "environment_parameters")
        values["default_settings"] = defaults
        values["behaviors"] = {
            str(name): self._parse_behavior(behavior, defaults, ("behaviors", str(name)))
            for name, behavior in behaviors.items()
        }
        values["environment_parameters"] = {
            str(name): self._parse_parameter(str(name), parameter) for name, parameter in parameters.items()
        } or None
        if debug:
            values["debug"] = True
        configuration = self._validate_section(Configuration, values, ())
        if configuration.env_settings.num_envs > 1 and configuration.env_settings.env_path is None:
            raise self._create_error(
                ("env_settings", "num_envs"), "is above 1, which needs a build. Name one with --env"
            )
        checkpoint_settings = self._resolve_start_mode(configuration.checkpoint_settings)
        return configuration.model_copy(update={"checkpoint_settings": checkpoint_settings})

    def _resolve_start_mode(self, settings: config.CheckpointSettings) -> config.CheckpointSettings:
        """A flag overrides the file. At the same level `resume` takes precedence, since it loses no data."""
        if settings.load_model:
            log.warning("load_model is deprecated. Use --resume.")
        if settings.train_model:
            log.warning("train_model is deprecated. Training is the default.")
        flag_names = self._flags.get("checkpoint_settings", {}).keys()
        is_overridden = bool({"initialize_from", "force"} & flag_names) and not {"resume", "load_model"} & flag_names
        if not (settings.resume or settings.load_model) or is_overridden:
            return settings.model_copy(update={"resume": False})
        if settings.initialize_from or settings.force:
            log.warning("The run is resumed, so initialize_from and force do not apply.")
        return settings.model_copy(update={"resume": True, "initialize_from": None, "force": False})

    def _parse_behavior(self, node: object, defaults: BehaviorConfig | None, key_path: KeyPath) -> BehaviorConfig:
        values = self._require_mapping(node, key_path)
        if "framework" in values:
            log.warning("%s is obsolete, and has no effect.", self._describe_location((*key_path, "framework")))
            del values["framework"]
        if "hyperparameters" in values and "trainer_type" not in values and defaults is None:
            raise self._create_error(
                (*key_path, "hyperparameters"), "needs a trainer_type beside it, such as 'trainer_type: ppo'"
            )
        values = _merge_recursively(defaults.model_dump() if defaults else {}, values)
        self._trainer_type = str(values.get("trainer_type", "ppo"))
        if self._deterministic:
            values = _merge_recursively(values, {"network_settings": {"deterministic": True}})
        behavior = self._validate_section(BehaviorConfig, values, key_path)
        hyperparameters: config.Hyperparameters = self._validate_section(
            config.HYPERPARAMETERS[behavior.trainer_type],
            values.get("hyperparameters") or {},
            (*key_path, "hyperparameters"),
        )
        if (memory := behavior.network_settings.memory) and memory.sequence_length > hyperparameters.batch_size:
            raise self._create_error(
                (*key_path, "network_settings", "memory", "sequence_length"), "must not exceed batch_size"
            )
        changes: dict[str, object] = {"hyperparameters": hyperparameters}
        if behavior.even_checkpoints:
            changes["checkpoint_interval"] = max(behavior.max_steps // max(behavior.keep_checkpoints, 1), 1)
        return behavior.model_copy(update=changes)

    def _parse_parameter(self, name: str, node: object) -> EnvironmentParameter:
        key_path: KeyPath = ("environment_parameters", name)
        if not isinstance(node, Mapping) or "curriculum" not in node:
            return EnvironmentParameter(curriculum=[Lesson(name=name, value=self._parse_sampler(node, key_path))])
        key_path += ("curriculum",)
        if not isinstance(lesson_nodes := node["curriculum"], list) or not lesson_nodes:
            raise self._create_error(key_path, "must be a list of lessons, each starting with a dash")
        lessons = []
        for index, lesson_node in enumerate(lesson_nodes):
            lesson_path = (*key_path, index)
            values = self._require_mapping(lesson_node, lesson_path)
            if "value" in values:
                values["value"] = self._parse_sampler(values["value"], (*lesson_path, "value"))
            lessons.append(lesson := self._validate_section(Lesson, values, lesson_path))
            if lesson.completion_criteria is None and index < len(lesson_nodes) - 1:
                raise self._create_error(lesson_path, "has no completion_criteria, so it can never end")
        if lessons[-1].completion_criteria:
            location = self._describe_location((*lesson_path, "completion_criteria"))
            log.warning("%s has no effect, since no lesson follows.", location)
        return EnvironmentParameter(curriculum=lessons)

    def _parse_sampler(self, node: object, key_path: KeyPath) -> SamplerConfig:
        if not isinstance(node, Mapping):
            constant = self._validate_section(config.Constant, {"value": node}, key_path)
            return SamplerConfig(sampler_type="constant", sampler_parameters=constant)
        sampler = self._validate_section(SamplerConfig, node, key_path)
        parameters = self._validate_section(
            config.SAMPLERS[sampler.sampler_type], sampler.sampler_parameters, (*key_path, "sampler_parameters")
        )
        return sampler.model_copy(update={"sampler_parameters": parameters})

    def _validate_section[Model: BaseModel](self, section_class: type[Model], node: object, key_path: KeyPath) -> Model:
        values = self._require_mapping(node, key_path)
        try:
            section = section_class.model_validate(values)
        except ValidationError as error:
            raise self._convert_validation_error(error, section_class, key_path) from None
        self._warn_about_unknown_keys(section, values, key_path)
        return section

    def _convert_validation_error(
        self, error: ValidationError, section_class: type[BaseModel], key_path: KeyPath
    ) -> GreenroomError:
        problem = error.errors()[0]
        error_path = (*key_path, *problem["loc"])
        if problem["type"] in ("extra_forbidden", "invalid_key"):
            hint = self._suggest_key(error_path, _get_nested_class(section_class, problem["loc"][:-1]).model_fields)
            message = f"is not a setting.{hint or ' Check its spelling and its indentation.'}"
        elif problem["type"] == "missing":
            message = "is missing"
        elif isinstance(problem["input"], dict):
            message = describe_validation_problem(problem)
        else:
            message = f"= {problem['input']!s:.60} {describe_validation_problem(problem)}"
        return self._create_error(error_path, message)

    def _warn_about_unknown_keys(self, section: BaseModel, values: JsonObject, key_path: KeyPath) -> None:
        for key in section.model_extra or ():
            location = self._describe_location((*key_path, key))
            hint = self._suggest_key((*key_path, key), type(section).model_fields)
            log.warning("%s is not a setting, and has no effect (as in ML-Agents).%s", location, hint)
        for key, value in section:
            if isinstance(value, BaseModel) and isinstance(values.get(key), Mapping):
                self._warn_about_unknown_keys(value, values[key], (*key_path, key))

    def _suggest_key(self, key_path: KeyPath, valid_keys: Iterable[str]) -> str:
        """Return a sentence, with a leading space, for a typo, a wrong section or another library's name, or ""."""
        key, intended = str(key_path[-1]), find_misspelled_name(str(key_path[-1]), valid_keys)
        if key_path[0] in ("behaviors", "default_settings") and self._trainer_type in config.HYPERPARAMETERS:
            from greenroom.training.config import index_settings_by_algorithm
            from greenroom.training.setting_names import find_setting

            behavior_path = ".".join(map(str, key_path[2 if key_path[0] == "behaviors" else 1 :]))
            setting = find_setting(behavior_path, index_settings_by_algorithm()[self._trainer_type])
            mapping = get_name_mapping(self._trainer_type)
            paths = [
                path
                for name, path in mapping.items()
                if setting and name.removesuffix(".width").removesuffix(".depth") == setting.name
            ]
            if paths := [path for path in paths if path.endswith(f".{key}")] or paths:
                return f" In a behavior, use {' and '.join(paths)}."
        return f" Did you mean '{intended}'?" if intended else ""

    def _get_section(self, values: JsonObject, name: str) -> JsonObject:
        return self._require_mapping(values.get(name) or {}, (name,))

    def _require_mapping(self, node: object, key_path: KeyPath) -> JsonObject:
        """Return a shallow copy."""
        if not isinstance(node, Mapping):
            raise self._create_error(key_path, "must have settings indented beneath it, as 'name: value'")
        return dict(node)

    def _describe_location(self, key_path: KeyPath) -> str:
        """Return the flag, or the file, line and key, that a value comes from."""
        if len(key_path) > 1 and key_path[1] in self._flags.get(str(key_path[0]), ()):
            return f"--{str(key_path[1]).replace('_', '-')}"
        default_path = ("default_settings", *key_path[2:])
        is_inherited = len(key_path) > 2 and key_path not in self._line_numbers and default_path in self._line_numbers
        source_path = default_path if is_inherited else key_path
        while source_path and source_path not in self._line_numbers:
            source_path = source_path[:-1]
        return f"{self._path}, line {self._line_numbers.get(source_path, 1)}: {'.'.join(map(str, key_path))}"

    def _create_error(self, key_path: KeyPath, message: str) -> GreenroomError:
        period = "" if message.endswith((".", "?")) else "."
        return GreenroomError(f"{self._describe_location(key_path)} {message}{period}")


def _merge_recursively(base: JsonObject, overrides: JsonObject) -> JsonObject:
    merged = base | overrides
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge_recursively(base[key], value)
    return merged


def _get_nested_class(section_class: type[BaseModel], key_path: KeyPath) -> type[BaseModel]:
    """Return the class of the section at `key_path`, without the `| None` of an optional one."""
    for key in key_path:
        annotation = section_class.model_fields[str(key)].annotation
        section_class = typing.cast("type[BaseModel]", (typing.get_args(annotation) or (annotation,))[0])
    return section_class
