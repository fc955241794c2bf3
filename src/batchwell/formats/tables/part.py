"""Defines the part, which is one file, sheet or DataFrame as Arrow arrays, and makes one of rows or Python's values."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell._native.arrays import Rows
from batchwell.formats.columnar.schema import ANY_VALUE
from batchwell.formats.columnar.values import as_text
from batchwell.formats.columns.labels import is_missing
from batchwell.formats.tables.header import Header

# From this many rows on, several columns are worked on at once.
THREADED_ROWS = 1 << 14
_TOTAL = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)


@dataclass(frozen=True)
class Part:
    """Columns of equal length, in which a null is a blank. Their text may still spell numbers and dates."""

    name: str
    columns: dict[str, pa.Array]
    # Says where a row came from, as in "line 7".
    place: Callable[[int], str]
    # What text may stand for: "cells" for any type, "list" for numbers and vectors, "dates", or only "text".
    spelling: Literal["cells", "list", "dates", "text"]
    separator: str | None = None
    # The columns that are no candidates for being the label beside the images' names, such as an index.
    incidental: frozenset[str] = frozenset()
    # The fractions that each column of a workbook stores as numbers. Among text, their point is still a decimal point.
    fractions: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # Python's values for each column of lists or objects, from which such a value is read whole.
    originals: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def locate(self, row: int) -> str:
        return f"{self.name}, {self.place(row)}"

    def take(self, rows: Rows) -> Part:
        columns = {name: cells.take(rows) for name, cells in self.columns.items()}
        place = self.place
        originals = {name: [values[row] for row in rows.tolist()] for name, values in self.originals.items()}
        return dataclasses.replace(self, columns=columns, originals=originals, place=lambda row: place(int(rows[row])))


def headed_part(
    name: str, header: Header, arrays: Sequence[pa.Array], place: Callable[[int], str], separator: str | None
) -> Part:
    """Return the part below a header, without empty columns that have no heading, repeats of the header, or totals."""
    columns = {
        column: cells
        for column, heading, cells in zip(header.names, header.headings, arrays, strict=True)
        if heading or cells.null_count < len(cells)
    }
    has_index = any(header.headings) and not header.headings[0]
    part = Part(name, columns, place, "cells", separator, frozenset(header.names[:1] if has_index else ()))
    headed = [(heading, cells) for heading, cells in zip(header.headings, arrays, strict=True) if heading]
    if len(headed) > 1 and all(pa.types.is_string(cells.type) for _, cells in headed):
        # Files that were joined end to end have a header at each start.
        repeats = pc.equal(headed[0][1], headed[0][0])
        for heading, cells in headed[1:]:
            if repeats.true_count:
                repeats = pc.and_(repeats, pc.equal(cells, heading))
        if repeats.true_count:
            part = part.take(np.flatnonzero(~repeats.fill_null(False).to_numpy(zero_copy_only=False)))
    return part.take(np.arange(len(part) - 1)) if _ends_with_totals(part) else part


def _ends_with_totals(part: Part) -> bool:
    """Tell whether the last row is called a total, and holds the sum or the mean of some column."""
    last = (cells[-1].as_py() for cells in part.columns.values())
    if len(part) < 3 or not _TOTAL.fullmatch(str(next(filter(None, last), ""))):
        return False
    for cells in part.columns.values():
        # Without their marks, whole numbers add up however they are grouped.
        for marks in ("[,\\s]", "[.,\\s]"):
            digits = pc.replace_substring_regex(cells.cast(pa.string()), marks, "")
            if digits[-1].is_valid and pc.all(pc.match_substring_regex(digits, r"^-?\d+(\.\d+)?$")).as_py():
                *values, total = digits.drop_null().cast(pa.float64()).to_pylist()
                if values and np.isclose(total, [np.sum(values), np.mean(values)], rtol=1e-3).any():
                    return True
    return False


def shown(cell: str | None) -> str:
    """Quote a cell for a message."""
    return f"{cell!r:.200}" if cell else "a blank cell"


def is_string(kind: pa.DataType) -> bool:
    """Tell whether a column holds text, in any of Arrow's forms."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def leaf_names(name: str, kind: pa.DataType) -> list[str]:
    """Return the names of the fields that a column gives, as in "objects/bbox" for a member of a struct."""
    if pa.types.is_struct(kind) and kind.num_fields:
        return [leaf for member in kind for leaf in leaf_names(f"{name}/{member.name}", member.type)]
    return leaf_names(name, kind.field(0).type) if kind.num_fields else [name]


def _family(kind: type) -> type:
    """Return one type for all those that may share a column. pyarrow would read a number among dates as a date."""
    if issubclass(kind, int | float | np.number) and kind is not bool:
        return float
    return list if issubclass(kind, list | tuple | set | np.ndarray) else kind


def any_values(length: int) -> pa.Array:
    """Return what stands in a table for a column whose values share no type."""
    return pa.array([{}] * length, ANY_VALUE)


def arrow_array(values: Sequence[Any], *, keeps_text: bool = False) -> pa.Array:
    """Return Python's values, in which None is a blank, in the type that they share.

    Single values that share none become text. Nested ones get ANY_VALUE, and so have to be read from `originals`.
    Unless it `keeps_text`, text such as "NA" is a blank among values of another type.
    """
    families = set(map(_family, set(map(type, values)) - {type(None)}))
    if not keeps_text and len(families) > 1 and all(is_missing(value) for value in values if isinstance(value, str)):
        values = [None if isinstance(value, str) else value for value in values]
        families.discard(str)
    if len(families) == 1:
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    if families & {list, dict}:
        return any_values(len(values))
    return pa.array(map(as_text, values), pa.string()) if families else pa.nulls(len(values))
