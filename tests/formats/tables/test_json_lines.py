"""A long file of JSON Lines goes through pyarrow, and must mean what it means to Python's parser."""

import json

import pytest

import batchwell as bw
from batchwell.formats.tables import objects

USUAL = {
    "n": 1,
    "x": 0.5,
    "day": "2020-01-01",
    "none": None,
    "turns": [{"at": "2020-01-01", "p": 0.25}],
    "box": {"w": 2},
}
COUNT = 2000


def outcome(path):
    try:
        data = bw.open(path)
        return dict(data.fields), repr(data[[0, COUNT - 1, -2, -1]]), len(data)
    except bw.DataError as error:
        return str(error)


def write(path, last_lines, line_end="\n"):
    path.write_bytes(line_end.join([*[json.dumps(USUAL)] * COUNT, last_lines, json.dumps(USUAL)]).encode())
    return path


@pytest.mark.parametrize(
    "lines",
    [
        "",
        "{}",
        "null",
        '  {"n": 2} ',
        '{"n": 2.5}',
        '{"n": "?"}',
        '{"n": true}',
        '{"n": 2, "n": 3}',
        '{"n": 9223372036854775808}',
        '{"x": 3}',
        '{"x": "1.5"}',
        '{"x": 9007199254740993}',
        '{"x": NaN}',
        '{"x": Inf}',
        '{"x": 1e999}',
        '{"x": 0.1234567890123456789}',
        '{"day": 5}',
        '{"day": "soon"}',
        '\n\n{"day": "2020-13-45"}',
        '{"none": 4}',
        '{"new": 4}',
        '{"box": null, "turns": [null]}',
        '{"box": {"w": 1, "h": 2}}',
        '{"turns": [{"p": 9007199254740993}]}',
        r'{"turns": [{"at": "\ud83d\ude00"}]}',
        r'{"turns": [{"at": "\ud83d"}]}',
        r'{"turns": [{"at": "\ude00"}]}',
        '{"n": 2} {"n": 3}',
        '{"n":\n2}',
        '{"n":\r2}',
        '{"box":\n{"w": 2}}\n{"n": 2}{"n": 3}',
        '{"n": 2,}',
    ],
)
def test_a_late_line_means_the_same_to_both_parsers(tmp_path, monkeypatch, lines):
    path = write(tmp_path / "rows.jsonl", lines)
    either = outcome(path)
    monkeypatch.setattr(objects, "_HEAD_BYTES", path.stat().st_size)
    assert either == outcome(path)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_python_parses_only_the_first_of_lines_that_are_alike(tmp_path, monkeypatch, line_end):
    path, parsed, loads = write(tmp_path / "rows.jsonl", '{"n": 7}', line_end), [], json.loads
    monkeypatch.setattr(json, "loads", lambda text, **options: parsed.append(text) or loads(text, **options))
    assert bw.open(path)[-2]["n"] == 7
    assert len(parsed) < COUNT / 2
