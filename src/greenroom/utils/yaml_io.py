"""Safe YAML loading with size limits and line numbers, and without the surprising conversions of YAML 1.1."""

import json
import logging
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml

from greenroom.core.errors import GreenroomError
from greenroom.core.types import JsonObject
from greenroom.utils.yaml_input import check_scalar, find_backslash_error, normalize_spaces

MAX_FILE_BYTES = 2**18
MAX_NESTING_DEPTH = 20
MAX_VALUE_COUNT = 100_000
"""Each use of an alias counts in full."""

_SCALAR_TAGS = [f"tag:yaml.org,2002:{name}" for name in ("null", "int", "float", "bool", "timestamp")]

type KeyPath = tuple[str | int, ...]
"""The mapping keys and list indices that lead to a value."""

logger = logging.getLogger(__name__)


class Document(NamedTuple):
    values: JsonObject
    lines: dict[KeyPath, int]
    """The line number of each value, counting from 1."""


class _Loader(yaml.SafeLoader):
    _depth = 0
    name_keys: Collection[str] = ()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """`index` is None for a mapping's key, the key's node for its value, and an int for a list item."""
        if self._depth >= MAX_NESTING_DEPTH:
            raise _create_limit_error(self.peek_event().start_mark)  # type: ignore[no-untyped-call]
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(parent, yaml.MappingNode) and index is None:
            return _retag_as_string(node)
        if isinstance(index, yaml.ScalarNode) and index.value.rpartition(".")[2] in self.name_keys:
            return _retag_as_name(node)
        return node


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _retag_as_string(node: yaml.Node) -> yaml.Node:
    """Keep a scalar such as 1.10, 007 or `no` as it was typed."""
    if isinstance(node, yaml.ScalarNode) and node.tag in _SCALAR_TAGS:
        return yaml.ScalarNode("tag:yaml.org,2002:str", node.value, node.start_mark, node.end_mark)
    return node


def _retag_as_name(node: yaml.Node) -> yaml.Node:
    """Like `_retag_as_string`, also for list items. Null and plain integers convert losslessly, so they stay."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, list(map(_retag_as_string, node.value)), node.start_mark, node.end_mark)
    is_lossless = node.tag.endswith(":null") or (node.tag.endswith(":int") and re.fullmatch(r"0|[1-9]\d*", node.value))
    return node if is_lossless else _retag_as_string(node)


def _construct_decimal_integer(loader: _Loader, node: yaml.Node) -> int | str:
    """YAML 1.1 would read 010 as 8 and 1:30 as 90."""
    text: str = node.value
    digits = text.replace("_", "")
    return int(digits) if re.fullmatch(r"[-+]?\d{1,99}", digits) else text


def _construct_list(loader: _Loader, node: yaml.SequenceNode) -> list[object]:
    return loader.construct_sequence(node, deep=True)


def _reject_tag(loader: _Loader, tag: str, node: yaml.Node) -> NoReturn:
    problem = "tags such as !!python are never run. Replace it with a plain value"
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


_Loader.add_constructor("tag:yaml.org,2002:int", _construct_decimal_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
# ML-Agents writes this tag into its configuration.yaml.
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _construct_list)
# The empty prefix matches every tag that has no constructor.
yaml.add_multi_constructor("", _reject_tag, _Loader)
for _resolver_class in (_Loader, _Dumper):
    # YAML 1.1 would read 3e-4 as a string.
    _resolver_class.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
    )


def read_yaml(
    path: Path, allows_duplicate_keys: bool = False, name_keys: Collection[str] = (), is_user_input: bool = False
) -> Document:
    """Read a file that holds a mapping. `parse_yaml` describes the other parameters."""
    if not path.is_file():
        raise GreenroomError(f"The settings file {path} does not exist. Check its path.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise GreenroomError(f"{path} is over {MAX_FILE_BYTES // 1024} KiB, too large to be a settings file.")
    values, lines = parse_yaml(path.read_bytes(), str(path), allows_duplicate_keys, name_keys, "", is_user_input)
    if values is not None and not isinstance(values, dict):
        raise GreenroomError(f"{path} must hold 'name: value' lines, with a space after each colon.")
    return Document(values or {}, lines)


def parse_yaml(
    content: str | bytes,
    source: str,
    allows_duplicate_keys: bool = False,
    name_keys: Collection[str] = (),
    key: str = "",
    is_user_input: bool = False,
) -> tuple[Any, dict[KeyPath, int]]:
    """Return the parsed value and the line number of each value in it. Messages call the content `source`.

    Keys stay strings as typed, and so do the values of `name_keys`. `key` is the key of `content`, if that is one
    value. With `allows_duplicate_keys`, a duplicate key is a warning instead of an error. `is_user_input` adds the
    checks of `yaml_input`, which a file that Greenroom wrote must not fail.
    """

    def create_error(line_index: int, problem: str) -> GreenroomError:
        return GreenroomError(f"{source}{f', line {line_index + 1}' if isinstance(content, bytes) else ''}: {problem}.")

    def check_node(node: yaml.Node, path: KeyPath) -> None:
        if is_user_input and isinstance(node, yaml.ScalarNode):
            check_scalar(node, text, any(str(part).rpartition(".")[2] in name_keys for part in (key, *path[-2:])))

    try:
        text = content.decode(json.detect_encoding(content)) if isinstance(content, bytes) else content
        loader = _Loader(text := normalize_spaces(text) if is_user_input else text)
        loader.name_keys = name_keys
        try:
            root = loader.get_single_node()
        except (yaml.MarkedYAMLError, ValueError):  # The ValueError is for an escape beyond Unicode's range.
            if backslash_error := find_backslash_error(text, loader.line):
                raise create_error(*backslash_error) from None
            raise
        if root is None:
            return None, {}
        lines = _validate_nodes(root, source, allows_duplicate_keys, check_node)
        return loader.construct_document(_retag_as_name(root) if key.rpartition(".")[2] in name_keys else root), lines
    except yaml.MarkedYAMLError as error:
        line_index = mark.line if (mark := error.problem_mark) else 0
        is_tab = mark and text.startswith("\t", mark.index)
        raise create_error(
            line_index, "YAML allows no tab here; use spaces" if is_tab else str(error.problem)
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise GreenroomError(f"{source} is not readable YAML ({error}). Save it as UTF-8 text.") from None


def dump_yaml(values: Mapping[str, object], compact: bool = True) -> str:
    """Return `values` as YAML. With `compact`, the innermost lists and mappings are written on one line."""
    flow_style = None if compact else False
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=flow_style)


def _validate_nodes(
    root: yaml.Node, source: str, allows_duplicate_keys: bool, check_node: Callable[[yaml.Node, KeyPath], None]
) -> dict[KeyPath, int]:
    """Check the keys and the size limits with aliases expanded, and return the line number of each value."""
    lines: dict[KeyPath, int] = {}
    value_count = 0

    def visit_node(node: yaml.Node, path: KeyPath, line_index: int) -> None:
        nonlocal value_count
        lines[path], value_count = line_index + 1, value_count + 1
        if value_count > MAX_VALUE_COUNT or len(path) > MAX_NESTING_DEPTH:
            raise _create_limit_error(node.start_mark)
        check_node(node, path)
        for index, item in enumerate(node.value) if isinstance(node, yaml.SequenceNode) else ():
            visit_node(item, (*path, index), item.start_mark.line)
        seen_keys = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key cannot be a list or a mapping", problem_mark=key.start_mark)
            check_node(key, ())
            if key.value in seen_keys:
                problem = f"'{key.value}' is given twice"
                if not allows_duplicate_keys:
                    raise yaml.MarkedYAMLError(problem=f"{problem}; keep one", problem_mark=key.start_mark)
                logger.warning("%s, line %d: %s. This value is used.", source, key.start_mark.line + 1, problem)
            seen_keys.add(key.value)
            visit_node(value, (*path, key.value), key.start_mark.line)

    visit_node(root, (), 0)
    return lines


def _create_limit_error(mark: yaml.Mark) -> yaml.MarkedYAMLError:
    problem = f"values are nested more than {MAX_NESTING_DEPTH} deep, or aliases expand to over {MAX_VALUE_COUNT:,}"
    return yaml.MarkedYAMLError(problem=f"{problem} of them", problem_mark=mark)
