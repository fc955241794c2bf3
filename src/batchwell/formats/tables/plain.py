"""Reads tables that name no images: tells them from those whose images are missing, and finds headers and types."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Choice, Doubt
from batchwell.dataset.field import Field
from batchwell.dataset.memory import LabelsWithBlanks, MemoryColumn, TextColumn
from batchwell.dataset.table import Source
from batchwell.errors import listing
from batchwell.formats.api import Request
from batchwell.formats.columns.labels import BLANK, LABEL_HEADINGS, Classes, is_missing
from batchwell.formats.layout.names import is_image_name
from batchwell.formats.tables.cells import (
    HEAD_ROWS,
    Cells,
    CellTable,
    NumberedRow,
    NumberReader,
    fitting_marks,
    is_path_heading,
    label_column,
)
from batchwell.formats.tables.finder import ImageFinder, sample_of
from batchwell.formats.tables.header import table_with_header, table_without_header
from batchwell.formats.tables.source import ListOptions, describe_cells
from batchwell.formats.tables.text_file import TextFile
from batchwell.formats.tables.typed import Spelt

# These headings suit a column of images, but as often head something else.
_GENERAL_HEADING = re.compile(r"(# ?)?(id|name|frame|frame[-_. ]?id)s?", re.IGNORECASE)
_TEXT_HEADING = re.compile(r"(.*[-_ /])?(text|caption|sentence|prompt|content|question)s?[0-9]?", re.IGNORECASE)
# A class's name has fewer words than this, and there are not this many classes if most have a single row.
_SENTENCE_WORDS, _MANY_NAMES = 5, 100
_TOTAL = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
_CELLS_AT_ONCE = 1 << 18
_NOT_IN_NUMBERS = str.maketrans("", "", "0123456789+-.eE\n")
# An id with a leading zero, and a whole number that a float would round, need the label rules.
_NOT_PLAIN = re.compile(r"\n[-+]?(?:0[0-9]|[0-9]{16})")


def names_no_images(table: CellTable, finder: ImageFinder, request: Request[ListOptions]) -> bool:
    """Tell whether nothing suggests that a table, of which a few rows are enough, is one of images."""
    options, fields = request.options, request.fields
    wants_images = fields is not None and "image" in fields and "image" not in table.columns
    if options.root is not None or options.path_column is not None or request.kinds or wants_images:
        return False
    text = {
        name.casefold() for name in map(str, [options.text] if isinstance(options.text, str) else options.text or ())
    }
    for place, (name, cells) in enumerate(table.columns.items()):
        sample, is_headed = sample_of(cells), is_path_heading(name)
        has_extension, found = any(map(is_image_name, sample)), list(filter(finder.has, sample))
        if found and (2 * len(found) >= len(sample) or (name.casefold() not in text and (is_headed or has_extension))):
            return False
        if name.casefold() in text:
            continue
        # Without the field `image`, a table of images opens even if they are elsewhere.
        if has_extension or (is_headed and (not _GENERAL_HEADING.fullmatch(name) or fields is not None)):
            return False
        may_be_names = is_headed or (place == 0 and not fitting_marks(sample))
        if sample and may_be_names and (finder.resembling(sample[0]) or finder.roots_with(sample)):
            return False
    return True


def _is_number(cell: str) -> bool:
    return bool(fitting_marks([cell]))


def _table_start(head: list[NumberedRow]) -> int:
    """Return the place of the first row below any title or comments. NumPy writes a header as the last comment."""
    width = max(sum(map(bool, cells)) for _, cells in head)
    for place, ((_, cells), (_, below)) in enumerate(itertools.pairwise(head)):
        # A spreadsheet fills a title's row with blank cells.
        is_title = cells[0] and not any(cells[1:]) and not _is_number(cells[0]) and width > 1
        if not (is_title or cells[0][:1] == below[0][:1] == "#"):
            return place
    return 0


def _is_header(first: list[str], body: list[list[str]]) -> tuple[bool, bool]:
    """Tell whether a table's first row is its header, and whether that is sure."""
    columns = [[row[at] for row in body if row[at : at + 1] and not is_missing(row[at])] for at in range(len(first))]
    above_numbers = [cell for cell, below in zip(first, columns, strict=True) if below and fitting_marks(below)]
    if any(not (_is_number(cell) or is_missing(cell)) for cell in above_numbers):
        return True, True
    words = [(cell, below) for cell, below in zip(first, columns, strict=True) if cell and not _is_number(cell)]
    repeats = any(cell in below for cell, below in words)
    if not any(above_numbers):
        return not repeats, not repeats
    # Columns may be numbered, as pandas does, or be years.
    numbers = [int(cell) for cell in first if re.fullmatch("[0-9]{1,4}", cell)]
    if len(numbers) > 1 and len(numbers) + len(words) == sum(map(bool, first)) and set(np.diff(numbers)) == {1}:
        return not repeats, not first[0] and not repeats
    return False, repeats or not words


def _find_header(head: list[NumberedRow], unit: str) -> tuple[int, bool, tuple[Doubt, ...]]:
    """Return the line at which the table starts, whether that is a header, and any doubt of it."""
    (line, first), *body = head[_table_start(head) :]
    is_header, is_sure = _is_header(first, [cells for _, cells in body])
    taken, other = ("the header", "a row") if is_header else ("a row", "the header")
    cause = f"{unit} {line} ({listing(first, 4)}) was taken for {taken}, but could be {other}."
    choices: list[Choice] = [({"header": line}, "takes it for the header"), ({"header": False}, "takes it for a row")]
    return line, is_header, () if is_sure else (Doubt(cause, choices),)


def read_plain(
    rows: Iterator[NumberedRow], source: str, separator: str | None, header: int | Sequence[str] | None
) -> CellTable:
    """Return the table in `rows`. If `header` does not say where its header is, the types of the cells tell."""
    head = list(itertools.islice(rows, HEAD_ROWS))
    rows, doubts = itertools.chain(head, rows), tuple[Doubt, ...]()
    if is_guessed := header is None and bool(head):
        line, has_header, doubts = _find_header(head, "line" if separator else "row")
        rows, header = itertools.dropwhile(lambda row: row[0] < line, rows), has_header and line
    if isinstance(header, int) and header:
        table = table_with_header(rows, source, None, separator, header)
        assert table is not None
    else:
        table = table_without_header(rows, source, None, separator, header or None)
    first = next(iter(table.columns.values()))
    if is_guessed and _TOTAL.fullmatch(first.values[-1]) and first.values.count(first.values[-1]) == 1:
        cause = f"{first.line(-1)} starts with {first.shown(-1)}, and is read as a sample. Remove it if it only sums."
        doubts = (*doubts, Doubt(cause, [({"header": header}, "reads every row, as now")]))
    return dataclasses.replace(table, doubts=doubts)


def _plain_numbers(cells: Cells, is_point_sure: bool = False) -> Array | None:
    """Return a column of numbers as programs write them, many times faster than the label rules do, or else None."""
    joined = "\n" + "\n".join(cells.values)
    if joined.translate(_NOT_IN_NUMBERS) or _NOT_PLAIN.search(joined) or joined.count("\n") != len(cells.values):
        return None
    has_blanks = "\n\n" in joined + "\n"
    is_doubtful = "." in joined and not is_point_sure and fitting_marks(sample_of(cells)) != ["."]
    if is_doubtful or (has_blanks and _is_label(cells)) or not joined.strip():
        return None
    with contextlib.suppress(ValueError):
        if not has_blanks and not any(mark in joined for mark in ".eE"):
            return np.fromiter(map(int, cells.values), np.int64, len(cells.values))
        texts = (text or "nan" for text in cells.values) if has_blanks else cells.values
        values = np.fromiter(map(float, texts), np.float64, len(cells.values))
        return None if np.isinf(values).any() else values
    return None


def read_numbers(file: TextFile, separator: str, start: CellTable) -> CellTable | None:
    """Return the whole of a table that begins as `start` does, if it has nothing but such numbers, or else None.

    This never holds a cell as text, which would take ten times the memory.
    """
    firsts = [_plain_numbers(cells, is_point_sure=True) for cells in start.columns.values()]
    if separator == ";" or any(values is None for values in firsts):
        return None
    dtype = np.dtype([("", values.dtype) for values in firsts if values is not None])
    lines, parts = itertools.islice(file.lines(), int(next(iter(start.columns.values())).lines[0]) - 1, None), []
    while some := list(itertools.islice(lines, max(1, _CELLS_AT_ONCE // len(firsts)))):
        joined = "\n" + "".join(some).replace(separator, "\n")
        if joined.translate(_NOT_IN_NUMBERS) or _NOT_PLAIN.search(joined):
            return None
        try:
            # Older versions of NumPy only warn of a fraction among whole numbers.
            with warnings.catch_warnings(action="error"):
                parts += (
                    [np.loadtxt(some, dtype, None, separator.strip(" ") or None, ndmin=1)] if joined.strip() else []
                )
        except (ValueError, Warning):
            return None
    columns, count = {}, sum(map(len, parts))
    for (name, cells), member in zip(start.columns.items(), dtype.names or (), strict=True):
        values = np.concatenate([part[member] for part in parts])
        if np.isinf(values).any():
            return None
        spelt, typed = Spelt(values, np.broadcast_to(True, count)), MemoryColumn(values, Field(values.dtype, ()))
        columns[name] = dataclasses.replace(cells, values=spelt, lines=range(count), unit="row", typed=typed)
    return dataclasses.replace(start, columns=columns)


def _is_label(cells: Cells) -> bool:
    return cells.name.lower() in LABEL_HEADINGS


def labels_or_text(cells: Cells, classes: Classes | None, numbers: NumberReader) -> Column:
    """Return a column by the label rules, unless it has a type of its own, or is text: sentences or ids."""
    if classes is not None:
        return label_column(cells, None, classes)
    if cells.typed is not None:
        return cells.typed
    sample, may_be_text = sample_of(cells), not _is_label(cells)
    has_sentences = any(len(text.split()) >= _SENTENCE_WORDS for text in sample)
    if (
        may_be_text
        and (has_sentences or _TEXT_HEADING.fullmatch(cells.name))
        and not (sample and fitting_marks(sample))
    ):
        return TextColumn(cells.values)
    values = numbers.read(cells, ids=True)
    if may_be_text and values is None and len(cells.distinct) > max(_MANY_NAMES, len(cells.values) // 2):
        return TextColumn(cells.values)
    return label_column(cells, values, None)


def _measurements(cells: Cells, classes: Classes | None, numbers: NumberReader) -> Column:
    """Do `labels_or_text`, but give NaN for a blank among whole numbers that are not labels."""
    if classes is None and cells.typed is None and (values := _plain_numbers(cells)) is not None:
        return MemoryColumn(values, Field(values.dtype, ()))
    column = labels_or_text(cells, classes, numbers)
    if not isinstance(column, LabelsWithBlanks) or column.field.classes or _is_label(cells):
        return column
    values = np.asarray(column.values)
    if values.max() > 1 << 53:
        raise cells.error(
            cells.values[int(values.argmax())],
            f"is too large to keep its value beside a blank. Pass text=[{cells.name!r}].",
        )
    return MemoryColumn(np.where(values == BLANK, np.nan, values), Field(np.dtype(np.float64), ()))


def describe_plain(table: CellTable, request: Request[ListOptions]) -> Source:
    """Return a field for each column. A first one with no heading is left out if it only counts the rows."""
    columns = dict(table.columns)
    if (first := columns.pop("", None)) is not None:
        is_index = any(list(first.values) == list(map(str, range(n, n + len(first.values)))) for n in (0, 1))
        if not (is_index and columns) or "column_1" in (request.fields or ()):
            columns = {"column_1": dataclasses.replace(first, name="column_1"), **columns}
    return describe_cells(dataclasses.replace(table, columns=columns), None, request, "table", _measurements)
