"""Flags and recipes' keys are made from the formats' declarations, those of plug-ins among them."""

import re
import shlex

import numpy as np
import pytest

import batchwell as bw
from batchwell.cli.arguments import as_flags
from tests.support import COMMAND, run_python


@pytest.fixture
def passed(batchwell, monkeypatch):
    """Returns the arguments that some flags give to `open`."""

    def run(*flags):
        seen = {}

        def record(source, split, **arguments):
            seen.update(arguments)
            return bw.from_arrays({"x": [1]})

        monkeypatch.setattr("batchwell.cli.arguments.open_dataset", record)
        batchwell("check", "a.h5", *flags)
        return seen

    return run


def test_every_argument_of_open_has_a_flag(batchwell):
    with pytest.raises(bw.DataError) as refusal:
        bw.Recipe.load({"data": {"?": 1}})
    keys = set(re.findall(r"'(\w+)'", str(refusal.value)))
    flags = {flag.replace("-", "_") for flag in re.findall(r"(?m)^\W+--([\w-]+)", batchwell("check", "--help").out)}
    assert {"source", *flags} - {"json", "help"} == keys - {"data"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--fields x", {"fields": ["x"]}),
        ("--fields x --fields y,1", {"fields": ["x", "y", "1"]}),
        ("--sheet 2", {"sheet": 2}),
        ("--sheet -2", {"sheet": "-2"}),
        ("--path-column 2 --decimal , --records [a]", {"path_column": "2", "decimal": ",", "records": "[a]"}),
        ("--mode RGB --mode L", {"mode": "L"}),
        ("--classes 1,2", {"classes": ["1", "2"]}),
        ("--exif --no-decode --max-pixels 9", {"exif": True, "decode": False, "max_pixels": 9}),
    ],
)
def test_a_flag_gives_its_value_a_type(passed, flags, expected):
    assert passed(*flags.split()) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fields", ["a", "b c"]),
        ("fields", ["[a", "b,c", "\x1b"]),
        ("fields", {"x": "/x=1", "y": "y"}),
        ("axes", {"x": "hwc"}),
        ("classes", 10),
        ("classes", ["10"]),
        ("classes", {"label": 3}),
        ("classes", {"label": ["a", "b"]}),
        ("multilabel", "tags"),
        ("multilabel", {"tags": ["a", "b"]}),
    ],
)
def test_a_printed_flag_gives_the_same_argument(passed, name, value):
    flag, text = shlex.split(" ".join(as_flags({name: value})))
    assert text.isprintable()
    assert passed(flag, text) == {name: value}


PLUG_IN = """
import dataclasses, pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Optional
import batchwell as bw
from batchwell.ext import Transform, option

@dataclasses.dataclass(frozen=True)
class Options:
    rate: float | None = option("A rate [/s].")
    shift: int | None = option("")
    level: Literal[1, "auto"] | None = option("")
    sizes: Sequence[int] | None = option("")
    limits: Mapping[str, float] | None = option("")
    header: int | bool | None = option("")
    index: pathlib.Path | None = option("")
    mode: int | None = option("Shared with other formats.")
    exif: str | None = option("Shared with other formats.")
    hook: Callable | None = option("Cannot be spelt.")
    split: int | None = option("Taken.")
    json: str | None = option("Taken.")
    no_decode: bool | None = option("Taken.")

def recognises(location):
    return False

def describe(location, request):
    print({name: value for name, value in vars(request.options).items() if value is not None})
    raise SystemExit

class Note(Transform):
    def __init__(self, a, b: Optional[list[str]] = (), c: "Missing | None" = 0, d: bool = False, *rest, **more):
        print(a, b, c, d)

    def bind(self, fields, stream): ...
"""
ENTRY_POINTS = """
[batchwell.formats]
odd = odd
[batchwell.transforms]
Note = odd:Note
ToFloat = odd:Note
NotOne = odd:Options
image = missing:Broken
"""
VALUES = {"rate": 0.5, "shift": -2, "level": 1, "sizes": [3], "limits": {"a": 1.5}, "header": False, "mode": 4}


@pytest.fixture
def python(tmp_path):
    (tmp_path / "odd.py").write_text(PLUG_IN)
    (tmp_path / "odd-1.dist-info").mkdir()
    (tmp_path / "odd-1.dist-info/METADATA").write_text("Name: odd\nVersion: 1\n")
    (tmp_path / "odd-1.dist-info/entry_points.txt").write_text(ENTRY_POINTS)
    np.save(tmp_path / "x.npy", np.arange(3))
    return lambda code, *arguments: run_python(code, *arguments, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})


def test_a_plug_ins_options_are_flags_unless_they_clash(python):
    flags = "--rate .5 --shift -2 --level 1 --sizes 3 --limits a=1.5 --header false --mode 4"
    assert python(COMMAND, "info", "x.npy", "--format", "odd", *flags.split()) == f"{VALUES}\n"
    assert '"ok": true' in python(COMMAND, "check", "x.npy", "--json", "--split", "all[:2]")
    text = python(COMMAND, "info", "--help")
    assert all(words in text for words in ("odd,", "[/s]", "--no-exif"))
    assert not any(words in text for words in ("--hook", "Taken"))


def test_a_plug_ins_options_are_keys_and_its_paths_start_at_the_recipe(python, tmp_path):
    (tmp_path / "sub").mkdir()
    keys = "rate: .5, shift: -2, level: 1, sizes: 3, limits: {a: 1.5}, header: no, mode: 4, index: i"
    (tmp_path / "sub/r.yaml").write_text(f"data: {{source: ../x.npy, format: odd, {keys}}}\ntrain: {{}}")
    printed = python(COMMAND, "info", "sub/r.yaml")
    assert eval(printed, {"PosixPath": str, "WindowsPath": str}) == VALUES | {"index": (tmp_path / "sub/i").as_posix()}


def test_a_plug_ins_transform_is_loaded_only_when_it_is_named(python):
    code = """
        import pytest, batchwell as bw

        def load(transform, **data):
            bw.Recipe.load({"data": {"source": "x.npy", **data}, "train": {"transforms": {"image": [transform]}}})

        load("ToFloat")
        load({"Note": {"a": [1, True, "x"], "b": [1], "c": None, "d": "yes"}})
        with pytest.raises(bw.DataError, match="not a subclass of batchwell.ext.Transform"):
            load("NotOne")
        with pytest.raises(ImportError, match="uninstall the package odd"):
            load("image")
        with pytest.raises(bw.DataError, match="hook cannot be written"):
            load("ToFloat", hook="print")
        load("ToFloat", hook=print)
    """
    assert python(code) == "(1, True, 'x') ('1',) None True\n"
