"""Tells the kinds of table apart, without importing pyarrow."""

from __future__ import annotations

import contextlib
import json
import re
import sys
import zipfile

from batchwell.formats.api import Location
from batchwell.formats.layout.names import IMAGE_EXTENSIONS
from batchwell.io.paths import open_binary

DELIMITED_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
_GAP = r"(?P<gap>)(?=[\s,;]|$) *+(?P<separator>[\t,;]?)"
_AFTER_EXTENSION = re.compile(rf"\.(?i:{'|'.join(sorted(IMAGE_EXTENSIONS))}){_GAP}")
_WITHOUT_EXTENSION = re.compile(rf'(?:"[^"]*"|[^\t]+(?=\t)|[^\s,;]*){_GAP}')


def is_frame(value: object) -> bool:
    """Tell whether `value` is a DataFrame, without importing pandas."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def is_workbook(location: Location) -> bool:
    """Tell whether `location` is an xlsx file."""
    if location.path is None or not location.starts_with(b"PK\3\4"):
        return False
    try:
        with open_binary(location.path) as file, zipfile.ZipFile(file) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        return location.path.suffix.lower() == ".xlsx"


def is_json_lines(name: str, lines: list[str]) -> bool:
    """Tell whether a file is named for JSON Lines, or starts with two lines of them."""
    if name.lower().endswith(_JSON_SUFFIXES):
        return True
    with contextlib.suppress(ValueError, RecursionError):
        return len(lines) > 1 and all(isinstance(json.loads(line), dict) for line in lines[:2])
    return False


def split_line(line: str) -> tuple[str, str, str]:
    """Return a line's path, the separator after it ("" for spaces), and its labels."""
    # A path may hold spaces, so it runs to its closing quote or its extension, and only failing those to a separator.
    end = (line[:1] != '"' and _AFTER_EXTENSION.search(line)) or _WITHOUT_EXTENSION.match(line)
    assert end is not None
    return line[: end.start("gap")].strip('" '), end["separator"], line[end.end() :].strip()
