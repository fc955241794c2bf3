"""Reads a sheet of an xlsx workbook as a table, through openpyxl."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from batchwell.errors import DataError, listing, unknown
from batchwell.formats.layout.refusal import Refusal
from batchwell.formats.layout.words import is_path_heading
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.header import HeaderFinder
from batchwell.formats.tables.options import TextOptions
from batchwell.formats.tables.part import Part, arrow_array, headed_part
from batchwell.formats.tables.text_bytes import MOST_UNPACKED_BYTES
from batchwell.formats.tables.text_file import HEAD_ROWS
from batchwell.io.paths import open_binary

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

# The values of the rows that are not blank, by their numbers.
_Rows: TypeAlias = dict[int, list[Any]]

_MOST_CELLS, _EXCEL_ROWS = 1 << 24, 1 << 20
_MERGED = re.compile(rb'[<:]mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"')


@contextlib.contextmanager
def _opened(path: Path, *, formulas: bool) -> Iterator[Workbook]:
    try:
        import openpyxl
    except ImportError:
        raise ImportError(f"{path}: reading xlsx needs openpyxl. Run: pip install openpyxl") from None
    # Its warnings are about styles and extensions that it would lose on saving.
    with open_binary(path) as file, warnings.catch_warnings(action="ignore"):
        try:
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MOST_UNPACKED_BYTES:
                raise DataError(
                    f"{path}: the workbook unpacks to over the limit of {MOST_UNPACKED_BYTES:,} bytes. Save it as CSV."
                )
            book = openpyxl.load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)
            with contextlib.closing(book):
                yield book
        except (DataError, MemoryError):
            raise
        except Exception as error:  # openpyxl lets through whatever its parsers raise
            raise DataError(f"{path}: the workbook is damaged ({error!r}). Save it again, or as CSV.") from error


def _cell_rows(sheet: ReadOnlyWorksheet, where: str) -> Iterator[tuple[int, tuple[ReadOnlyCell, ...]]]:
    # Many writers state a wrong size, to which openpyxl would cut the rows.
    sheet.reset_dimensions()
    width, count = 0, 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if cells:
            width, count = max(width, len(cells)), count + 1
        if width * count > _MOST_CELLS or number > _EXCEL_ROWS:
            raise DataError(f"{where}: the sheet is over the limit of {_MOST_CELLS:,} cells. Save it as CSV.")
        yield number, cells


def _value(cell: ReadOnlyCell) -> Any:
    value = cell.value
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and ":" not in cell.number_format:
        return value.date()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    # The format 000 is how a spreadsheet keeps the id 007.
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return value


def _fill_merged(book: Workbook, sheet: ReadOnlyWorksheet, rows: _Rows) -> None:
    """Copy a merged cell down its rows. It is stored only in the first, so the others would pass for blanks."""
    from openpyxl.utils import range_boundaries

    # openpyxl gives merged ranges only when it loads every cell, and then it makes a cell for each that they cover.
    ranges = _MERGED.findall(book._archive.read(sheet._worksheet_path))  # noqa: SLF001
    bottoms: dict[int, int] = {}
    last = max(rows, default=0)
    for left, top, _, bottom in sorted(range_boundaries(text.decode()) for text in ranges):
        if top in rows and top > bottoms.get(left, 0) and left <= len(rows[top]):
            bottoms[left] = bottom
            for number in filter(rows.__contains__, range(top + 1, min(bottom, last) + 1)):
                rows[number][left - 1] = rows[top][left - 1]


def _read_rows(path: Path, book: Workbook, title: str, where: str) -> _Rows:
    rows: _Rows = {}
    valueless: set[str] = set()
    # They are listed first, so that a sheet over the limit is refused before its cells are worked on.
    for number, cells in list(_cell_rows(book[title], where)):
        values = list(map(_value, cells))
        stored = (cell for cell in cells if hasattr(cell, "row"))
        valueless.update(cell.coordinate for cell in stored if cell.value is None and cell.data_type == "n")
        if any(value is not None for value in values):
            rows[number] = values
    if valueless:
        with _opened(path, formulas=True) as formulas:
            for cell in (cell for _, cells in _cell_rows(formulas[title], where) for cell in cells):
                if cell.data_type == "f" and cell.coordinate in valueless:
                    raise DataError(
                        f"{where}, cell {cell.coordinate}: the formula has no stored result. Open the workbook in a "
                        "spreadsheet program, and save it."
                    )
    width = max(map(len, rows.values()), default=0)
    rows = {number: values + [None] * (width - len(values)) for number, values in rows.items()}
    _fill_merged(book, book[title], rows)
    return rows


def _holds_table(sheet: ReadOnlyWorksheet, where: str) -> bool:
    """Tell whether a sheet has more than notes: several rows of several cells, or a heading for images."""
    rows = ([cell.value for cell in cells if cell.value is not None] for _, cells in _cell_rows(sheet, where))
    head = list(itertools.islice(filter(None, rows), HEAD_ROWS))
    return len(head) > 1 and (is_path_heading(str(head[0][0])) or sum(len(values) > 1 for values in head) > 1)


def _choose_sheet(path: Path, book: Workbook, choice: str | int | None) -> str:
    """Return the title of the visible sheet that `choice` stands for or, without one, of the one with a table."""
    titles = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if choice is None:
        tables = [title for title in titles if _holds_table(book[title], str(path))] if len(titles) > 1 else titles
        if len(tables) != 1:
            choices = [({"sheet": title}, "reads this sheet alone") for title in tables or titles]
            raise Refusal(str(path), f"the table could be any of the sheets {listing(tables or titles)}.", choices)
        return str(tables[0])
    text = str(choice)
    numbered = {str(number): title for number, title in enumerate(titles, 1)}
    # Flags give digits as an int and recipes give them as text, so each type falls back on the other's meaning.
    if text in titles and (isinstance(choice, str) or text not in numbered):
        return text
    if text not in numbered:
        raise DataError(f"{path}: {unknown('sheet', choice, titles)}")
    return str(numbered[text])


def read_workbook(path: Path, finder: ImageFinder, options: TextOptions) -> Part:
    """Return the table on the sheet that the options name, or on the only sheet that has one."""
    with _opened(path, formulas=False) as book:
        title = _choose_sheet(path, book, options.sheet)
        where = f"{path}, sheet {title!r}"
        rows = _read_rows(path, book, title, where)
    start = options.header if isinstance(options.header, int) else 0
    head = [
        (number, ["" if value is None else str(value) for value in rows[number]])
        for number in itertools.islice((number for number in rows if number >= start), HEAD_ROWS)
    ]
    header = HeaderFinder(head, finder, where, "row").header(options.header)
    numbers = [number for number in rows if number >= header.first_line]
    columns = list(zip(*(rows[number] for number in numbers), strict=True))
    part = headed_part(where, header, list(map(arrow_array, columns)), lambda row: f"row {numbers[row]}", None)
    for name, values in zip(header.names, columns, strict=True):
        part.fractions[name] = [value for value in values if isinstance(value, float)]
    return part
