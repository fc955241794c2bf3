"""Fuel's split table: the root attribute that says which rows of which sources form each split."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from batchwell.dataset.rows import Selection
from batchwell.errors import DataError
from batchwell.formats.hdf5.nodes import H5PY_ERRORS, attribute, find, parts_of, text_of
from batchwell.formats.hdf5.row_lists import read_rows

_COLUMNS = {"split": "SO", "source": "SO", "start": "iu", "stop": "iu"}


@dataclass(frozen=True)
class Line:
    """One source in one split."""

    split: str
    source: str
    start: int
    stop: int
    indices: Any  # a reference to a list of rows, which overrides start and stop unless it is null
    available: bool


def is_fuel(root: h5py.Group) -> bool:
    table = attribute(root, "split")
    members = (table.dtype.fields or {}) if isinstance(table, np.ndarray) and table.size else {}
    return all(name in members and members[name][0].kind in kinds for name, kinds in _COLUMNS.items())


def read_lines(root: h5py.Group) -> list[Line]:
    table = root.attrs["split"].ravel()
    # The earliest files have no index lists.
    names = table.dtype.names
    return [
        Line(
            text_of(row["split"]),
            text_of(row["source"]),
            int(row["start"]),
            int(row["stop"]),
            row["indices"] if "indices" in names else None,
            bool(row["available"]) if "available" in names else True,
        )
        for row in table
    ]


def source_array(root: h5py.Group, source: str) -> h5py.Dataset:
    """Errors do not name the file."""
    array = find(root, parts_of(source))
    if not isinstance(array, h5py.Dataset) or not array.shape:
        raise DataError(
            f"the split table names the source {source!r}, but the file has no such array. Convert it again."
        )
    return array


def rows_of(root: h5py.Group, line: Line) -> Selection:
    """The rows of the line's source, in stored order. Errors do not name the file."""
    length = len(source_array(root, line.source))
    if line.indices:
        what = f"the index list of {line.source!r}"
        try:
            array = root[line.indices]
        except (*H5PY_ERRORS, TypeError, ValueError):
            array = None
        if not isinstance(array, h5py.Dataset):
            raise DataError(f"{what} is missing; copying nodes to another file breaks references. Convert it again.")
        return read_rows(array, length, what)
    if not 0 <= line.start <= line.stop <= length:
        raise DataError(
            f"the split table gives {line.source!r} the rows {line.start:,} to {line.stop:,}, but it has {length:,}. "
            "Correct the table, or name the arrays by absolute paths to read every row."
        )
    return range(line.start, line.stop)
