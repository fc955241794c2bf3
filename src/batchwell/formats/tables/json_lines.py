"""Reads JSON Lines, in which each line is an object and each key a column."""

from __future__ import annotations

import contextlib
import json
from array import array
from collections.abc import Iterator
from typing import Any

from batchwell.errors import DataError
from batchwell.formats.api import Location
from batchwell.formats.tables.cells import CellTable
from batchwell.formats.tables.text_file import TextFile, possible_starts
from batchwell.formats.tables.typed import typed_cells

_SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
# Each row has a cell in every column, so objects whose keys all differ would take the square of their number.
_MOST_COLUMNS = 4096


def is_json_lines(location: Location) -> bool:
    """Tell whether this is a file that is named for JSON Lines, or that starts with two lines of them."""
    if location.path is not None and location.path.name.lower().endswith(_SUFFIXES):
        return location.is_file()
    for lines in possible_starts(location):
        with contextlib.suppress(ValueError, RecursionError):
            return len(lines) > 1 and all(isinstance(json.loads(line), dict) for line in lines[:2])
    return False


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the members of an object under names joined by slashes. A list of objects gives a list for each key."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        keys = dict.fromkeys(key for item in value for key in item)
        value = {key: [item.get(key) for item in value] for key in keys} if len(keys) <= _MOST_COLUMNS else value
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _flattened(f"{name}/{key}" if name else key, member)
    else:
        yield name, value


def read_objects(file: TextFile) -> tuple[dict[str, list[Any]], array[int]]:
    """Return the values under each key, with None where a line lacks it, and the number of each line."""
    columns: dict[str, list[Any]] = {}
    lines = array("q")
    for number, line in enumerate(file.lines(may_hold_replacements=True), 1):
        if not line.strip():
            continue
        try:
            if not isinstance(found := json.loads(line), dict):
                raise ValueError("it is not an object in braces")
            row = dict(_flattened("", found))
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise DataError(
                f"{file.path}, line {number}: the line cannot be read as JSON: {cause}. Write one whole object on each "
                "line. If the file was cut short, fetch it again."
            ) from None
        if not row.keys() <= columns.keys():
            if len(columns.keys() | row.keys()) > _MOST_COLUMNS:
                raise DataError(
                    f"{file.path}, line {number}: there are more keys than the limit of {_MOST_COLUMNS:,}. Keep fewer."
                )
            columns |= {name: [None] * len(lines) for name in row if name not in columns}
        for name, values in columns.items():
            values.append(row.get(name))
        lines.append(number)
    if not columns:
        raise DataError(f"{file.path}: there are no rows. Check that this holds the table.")
    # A null or an empty list stands where other lines have objects, which gave columns of their own.
    parents = {name.rpartition("/")[0] for name in columns}
    kept = {
        name: own for name, own in columns.items() if name not in parents or any(one not in (None, []) for one in own)
    }
    return kept, lines


def read_json_lines(file: TextFile) -> CellTable:
    """Return the table in a file of JSON Lines."""
    (columns, lines), source = read_objects(file), str(file.path)
    return CellTable(source, {name: typed_cells(source, name, own, lines, "line") for name, own in columns.items()})
