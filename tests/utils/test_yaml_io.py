import pytest

from greenroom import GreenroomError
from greenroom.utils.yaml_io import dump_yaml, parse_yaml


def test_scalars_are_read_as_typed_and_round_trip():
    values, lines = parse_yaml("rate: 3e-4\nsizes:\n  - 010\n  - 1:30\nname: 1.10\n", "text", name_keys=["name"])
    assert values == {"rate": 0.0003, "sizes": [10, "1:30"], "name": "1.10"}
    assert (lines["name",], lines["sizes", 1]) == (5, 4)
    assert parse_yaml(dump_yaml(values), "text")[0] == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a: 1\na: 2", "line 2: 'a' is given twice"),
        (b"a:\n\tb: 1", "line 2: YAML allows no tab"),
        (b"a: 1\nb: !!python/name:len", "line 2: tags such as !!python are never run"),
        (b"a: !custom 1", "line 1: tags such as"),
        (b"[1]: 2", "a key cannot be a list"),
        (b"a: &loop [*loop]", "nested more than 20 deep"),
    ],
)
def test_invalid_yaml_error_gives_the_line_and_the_cause(text, message):
    with pytest.raises(GreenroomError, match=message):
        parse_yaml(text, "text")
