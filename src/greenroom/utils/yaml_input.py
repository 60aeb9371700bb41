"""Faults of typed or pasted YAML that are valid syntax, or have a misleading error: invisible characters and paths."""

import re
import unicodedata

import yaml

# Unicode's spaces, format characters and fillers.
_INVISIBLE = (
    r"[\xa0\xad\u034f\u061c\u1680\u180e\u2000-\u200f\u202a-\u202f\u205f-\u206f\u2800\u3000\u3164\ufe00-\ufe0f\ufeff]"
)
_TOKEN_EDGE = re.compile(rf"(?m)(?:^|(?<=[\s:,\[{{=-])){_INVISIBLE}+|{_INVISIBLE}+(?=$|[\s:,\]}}#=])")
# Beside other non-ASCII characters, these are part of the text, as in Japanese, Persian or an emoji.
_INSIDE_ASCII = re.compile(rf"(?<![^\x00-\x7f])({_INVISIBLE})+(?![^\x00-\x7f])")
# The escapes that a path produces by accident. \n, \t and \r are often intended, unless a lowercase word continues.
_ACCIDENTAL_ESCAPE = re.compile(r"\\(?:[0abefvLNP_]|x[0-9]|[nrt][a-z])")
_QUOTED_BACKSLASH = re.compile(r'(?:^|[\s\[{,:])("[^"\n]*\\[^"\n]*")')


def normalize_spaces(text: str) -> str:
    """Around keys and values, replace Unicode spaces by ordinary ones, and remove zero-width characters."""
    return _TOKEN_EDGE.sub(lambda match: " " * sum(unicodedata.category(char) == "Zs" for char in match[0]), text)


def check_scalar(node: yaml.ScalarNode, text: str, is_name: bool) -> None:
    """Raise if `node` of the document `text` is not what it looks like. `is_name` marks a path or an identifier."""
    typed = text[node.start_mark.index : node.end_mark.index]
    if match := _INSIDE_ASCII.search(typed):
        code = f"{ord(match[1]):04X}"
        problem = (
            f"{typed!r:.80} contains the invisible character U+{code} ({unicodedata.name(match[1], '').lower()}). "
            f"Retype it, or if the character is intended, write it as \\u{code} in double quotes"
        )
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    if node.style == '"' and "\\" in (escapes := typed.replace("\\\\", "")):
        is_path = is_name or re.search(r'^"[A-Za-z]:\\|\w\.[a-z]\w*"$', typed)
        if _ACCIDENTAL_ESCAPE.search(escapes) or (is_path and re.search(r"\\[nrt]", escapes)):
            raise yaml.MarkedYAMLError(problem=_describe_backslashes(typed), problem_mark=node.start_mark)


def find_backslash_error(text: str, last_line_index: int) -> tuple[int, str] | None:
    """Return the line index and a description of the first string that backslashes make invalid, if there is one."""
    for index, line in enumerate(text.splitlines()[: last_line_index + 1]):
        for typed in _QUOTED_BACKSLASH.findall(line.partition(" #")[0]):
            try:
                yaml.safe_load(typed)
            except (yaml.YAMLError, ValueError):
                return index, _describe_backslashes(typed)
    return None


def _describe_backslashes(typed: str) -> str:
    single_quoted = typed[1:-1].replace("'", "''")
    return (
        f"the backslashes in {typed} are escape characters, because of the double quotes. "
        f"For a path, use single quotes: '{single_quoted}'. For a line break, write \\u000A"
    )
