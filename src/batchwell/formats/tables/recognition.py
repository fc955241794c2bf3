"""Tells the kinds of table apart by their names and first lines, without importing pyarrow or pandas."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import sys
import zipfile
from pathlib import Path

from batchwell.formats.api import Location
from batchwell.formats.layout.names import is_media_name
from batchwell.formats.tables.text_bytes import COMPRESSED_SUFFIX, HEAD_BYTES, read_unpacked, text_of_head
from batchwell.formats.tables.text_file import HEAD_ROWS
from batchwell.io.paths import listed_once, open_binary

_JSON_LINES_NAME = re.compile(rf".*\.(jsonl|ndjson){COMPRESSED_SUFFIX}?", re.IGNORECASE | re.DOTALL)
_JSON_NAME = re.compile(rf".*\.json(?P<compression>{COMPRESSED_SUFFIX})?", re.IGNORECASE | re.DOTALL)
_LIST_OF_OBJECTS = re.compile(r'\[\s*\{\s*"')
_KEY_OF_OBJECTS = re.compile(rf'"([^"\\]*)"\s*:\s*(?={_LIST_OF_OBJECTS.pattern})')
_MOST_KEYS_TRIED = 16


def first_lines(location: Location) -> list[str] | None:
    """Return roughly the first lines of a text file that are not blank, or None for anything else."""
    path = location.path
    return listed_once((first_lines, path), lambda: _first_lines(path)) if path and location.is_file() else None


def _first_lines(path: Path) -> list[str] | None:
    head = read_unpacked(path, HEAD_BYTES)
    if (text := text_of_head(head)) is None:
        return None
    lines = [line[0].strip() for line in itertools.islice(re.finditer(r"\S[^\r\n]*", text), HEAD_ROWS + 1)]
    # The last may be cut short.
    return lines[:-1] if len(head) == HEAD_BYTES and len(lines) > 1 and lines[-1][0] not in '{"' else lines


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


def is_json(name: str, lines: list[str]) -> bool:
    """Tell whether a file is JSON Lines or a list of objects, by its name or its first `lines`."""
    if _JSON_LINES_NAME.fullmatch(name) or _LIST_OF_OBJECTS.match("".join(line[:8] for line in lines[:3])):
        return True
    if lines and (json_name := _JSON_NAME.fullmatch(name)):
        is_one_long_row = len(lines) == 1 and lines[0][0] == "{" and json_name["compression"]
        if is_one_long_row or lines[0].startswith(("[", "//", "/*")):
            return True
    with contextlib.suppress(ValueError, RecursionError):
        if lines and isinstance(row := json.loads(lines[0]), dict):
            # A lone object is a row only if it names a file, as a manifest of one line does.
            return lines[1][0] == "{" if lines[1:] else any(map(is_media_name, map(str, row.values())))
    return False


def key_of_rows(name: str, lines: list[str]) -> str | None:
    """Return the first key that holds a list of objects, if a file is one JSON object such as `{"data": [...]}`."""
    head = "".join(lines)
    if not _JSON_NAME.fullmatch(name) or is_json(name, lines):
        return None
    for match in itertools.islice(_KEY_OF_OBJECTS.finditer(head), _MOST_KEYS_TRIED):
        # One brace closes all that is open only at the top level.
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(head[: match.end()] + "0}")
            return match[1]
    return None
