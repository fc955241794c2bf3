"""Reads a sheet of an xlsx workbook as a table, through openpyxl."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from batchwell.dataset.doubts import Doubt, ambiguous
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.api import Location
from batchwell.formats.tables.cells import HEAD_ROWS, CellTable, NumberedRow, cell_text, is_path_heading
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.header import names_images, table_with_header, table_without_header
from batchwell.formats.tables.text_file import MOST_CHARACTERS, MOST_UNPACKED_BYTES, too_long_error
from batchwell.io.paths import open_binary

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

_MOST_CELLS = 1 << 24
_EXCEL_ROWS = 1 << 20
_MERGED = re.compile(rb'[<:]mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"')


def is_workbook(location: Location) -> bool:
    """Tell whether `location` is an xlsx file."""
    if location.path is None or not location.starts_with(b"PK\3\4"):
        return False
    try:
        with open_binary(location.path) as file, zipfile.ZipFile(file) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        return location.path.suffix.lower() == ".xlsx"


@contextlib.contextmanager
def _opened_workbook(path: Path, *, formulas: bool) -> Iterator[Workbook]:
    try:
        import openpyxl
    except ImportError:
        raise ImportError(f"{path}: reading xlsx needs openpyxl. Run: pip install openpyxl") from None
    # Given a path, openpyxl would go by its extension.
    with open_binary(path) as file, warnings.catch_warnings():
        # Its warnings are about styles and extensions that it would lose on saving.
        warnings.simplefilter("ignore")
        try:
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MOST_UNPACKED_BYTES:
                raise DataError(
                    f"{path}: the workbook unpacks to more than the limit of {MOST_UNPACKED_BYTES:,} bytes. "
                    "Save the table as CSV."
                )
            book = openpyxl.load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)
            with contextlib.closing(book):
                yield book
        except (DataError, MemoryError):
            raise
        except Exception as error:  # openpyxl lets through whatever its parsers raise
            raise DataError(f"{path}: the workbook is damaged ({error!r}). Save it again, or as CSV.") from error


def _numbered_rows(worksheet: ReadOnlyWorksheet, source: str) -> Iterator[tuple[int, tuple[ReadOnlyCell, ...]]]:
    # Many writers state a wrong size, to which openpyxl would cut the rows.
    worksheet.reset_dimensions()
    count = 0
    for number, cells in enumerate(worksheet.iter_rows(), 1):
        count += len(cells)
        if count > _MOST_CELLS or number > _EXCEL_ROWS:
            raise _too_many_cells(source)
        yield number, cells


def _too_many_cells(source: str) -> DataError:
    return DataError(
        f"{source}: the sheet is over the limit of {_MOST_CELLS:,} cells or {_EXCEL_ROWS:,} rows. "
        "Save the table as CSV."
    )


def _worksheet_text(cell: ReadOnlyCell) -> str:
    value = cell.value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    # The format 000 is how a spreadsheet keeps the id 007.
    if type(value) is int and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return cell_text(value)


def _fill_merged(path: Path, worksheet: ReadOnlyWorksheet, rows: list[NumberedRow]) -> None:
    """Copy a merged cell down its rows. It is stored only in the first, so the others would pass for blanks."""
    from openpyxl.utils import range_boundaries

    # openpyxl gives merged ranges only when it loads every cell, and then it makes a cell for each that they cover.
    with zipfile.ZipFile(path) as archive:
        ranges = _MERGED.findall(archive.read(worksheet._worksheet_path))
    numbers = [number for number, _ in rows]
    bottoms: dict[int, int] = {}
    for left, top, _, bottom in sorted(range_boundaries(text.decode()) for text in ranges):
        first, stop = bisect.bisect_left(numbers, top), bisect.bisect_right(numbers, bottom)
        if first < stop and numbers[first] == top > bottoms.get(left, 0) and left <= len(rows[first][1]):
            bottoms[left] = bottom
            for _, cells in rows[first + 1 : stop]:
                cells[left - 1] = rows[first][1][left - 1]


def _worksheet_rows(path: Path, worksheet: ReadOnlyWorksheet, source: str) -> list[NumberedRow]:
    rows = []
    valueless: set[str] = set()
    # They are listed first, so that a sheet over the limit is refused before its cells are worked on.
    for number, cells in list(_numbered_rows(worksheet, source)):
        texts = list(map(_worksheet_text, cells))
        valueless.update(c.coordinate for c in cells if c.value is None and c.data_type == "n" and hasattr(c, "row"))
        if any(texts):
            if max(map(len, texts)) > MOST_CHARACTERS:
                raise too_long_error(f"{source}, row {number}")
            rows.append((number, texts))
    if valueless:
        _refuse_uncomputed(path, worksheet.title, valueless, source)
    width = max((len(cells) for _, cells in rows), default=0)
    if width * len(rows) > _MOST_CELLS:
        raise _too_many_cells(source)
    rows = [(number, cells + [""] * (width - len(cells))) for number, cells in rows]
    _fill_merged(path, worksheet, rows)
    return rows


def _refuse_uncomputed(path: Path, title: str, valueless: set[str], source: str) -> None:
    """Raise DataError for a formula that has not been computed yet, as it would pass for a blank."""
    with _opened_workbook(path, formulas=True) as book:
        for _, cells in _numbered_rows(book[title], source):
            for cell in cells:
                if cell.data_type == "f" and cell.coordinate in valueless:
                    raise DataError(
                        f"{source}, cell {cell.coordinate}: the formula has no stored result. "
                        "Open the workbook in a spreadsheet program, and save it."
                    )


def _read_sheets(path: Path) -> tuple[dict[str, list[NumberedRow]], list[str]]:
    """Return the rows that are not blank of each visible sheet, by title, and the titles of hidden sheets with rows."""
    with _opened_workbook(path, formulas=False) as book:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        hidden = [sheet.title for sheet in book.worksheets if sheet not in sheets and (sheet.max_row or 2) > 1]
        rows = {sheet.title: _worksheet_rows(path, sheet, f"{path}, sheet {sheet.title!r}") for sheet in sheets}
        return rows, hidden


def _choose_worksheet(
    path: Path, sheets: dict[str, list[NumberedRow]], choice: str | int | None, finder: ImageFinder
) -> str:
    """Return the title of the sheet that `choice` stands for or, without one, of the sheet that names images."""
    if choice is not None:
        text, numbered = str(choice), {str(number): title for number, title in enumerate(sheets, 1)}
        # Flags give digits as an int and recipes give them as text, so each type falls back on the other's meaning.
        if text in sheets and (isinstance(choice, str) or text not in numbered):
            return text
        if text not in numbered:
            raise DataError(f"{path}: {unknown('sheet', choice, sheets)}")
        return numbered[text]
    found = [title for title, rows in sheets.items() if names_images(rows[:HEAD_ROWS], finder)]
    if len(found) > 1:
        raise ambiguous(
            str(path),
            f"the sheets {listing(found)} all name images. Choose one, as in sheet={found[0]!r}.",
            [({"sheet": title}, f"has {len(sheets[title]):,} rows") for title in found],
        )
    if not any(sheets.values()):
        raise DataError(f"{path}: the workbook is empty. Check that this is the file that holds the table.")
    return found[0] if found else max(sheets, key=lambda title: len(sheets[title]))


def _holds_table(rows: list[NumberedRow]) -> bool:
    """Tell whether a sheet has more than notes: several rows of several cells, or rows under a heading for images."""
    headed = len(rows) > 1 and any(map(is_path_heading, rows[0][1]))
    return headed or sum(sum(map(bool, cells)) > 1 for _, cells in rows[:HEAD_ROWS]) > 1


def read_workbook(
    path: Path,
    choice: str | int | None,
    header: int | Sequence[str] | None,
    finder: ImageFinder,
    as_plain: Callable[[Callable[[], Iterator[NumberedRow]], str], CellTable | None],
) -> tuple[CellTable, bool]:
    """Return the table on the sheet that `choice` stands for, or else on the one that names images or is the longest.

    Also tell whether it names no images, in which case `as_plain` has read it, from its rows and its name.
    """
    sheets, hidden = _read_sheets(path)
    title = _choose_worksheet(path, sheets, choice, finder)
    source, rows = f"{path}, sheet {title!r}", iter(sheets[title])
    table = plain = as_plain(sheets[title].__iter__, source)
    if plain is None and (header is False or isinstance(header, Sequence)):
        table = table_without_header(rows, source, finder, None, header or None)
    elif plain is None and not isinstance(header, Sequence):
        table = table_with_header(rows, source, finder, None, header)
    if table is None:
        raise ambiguous(
            source,
            "there is no header. Add a row of column names above the first image.",
            [({"header": False}, "reads every row as data")] if sheets[title] else [],
        )
    others = [other for other, rows in sheets.items() if other != title and _holds_table(rows)] + hidden
    if choice is not None or not others:
        return table, plain is not None
    why = "are shorter" if plain else f"name no images under {finder.root}"
    cause = f"the sheets {listing(others)} are left out, as they are hidden or {why}."
    doubt = Doubt(cause, [({"sheet": title}, "reads this sheet alone")], left_out=True)
    return dataclasses.replace(table, doubts=(*table.doubts, doubt)), plain is not None
