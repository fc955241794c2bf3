"""Rows of cells from an Excel workbook (xlsx), through openpyxl."""

from __future__ import annotations

import bisect
import contextlib
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchwell.errors import DataError
from batchwell.formats.tables.frames import cell_text
from batchwell.formats.tables.header import Row
from batchwell.formats.tables.text_file import MOST_CHARACTERS, too_long

MOST_UNPACKED_BYTES = 1 << 29
MOST_CELLS = 1 << 24
_EXCEL_ROWS = 1 << 20
_MERGED = re.compile(rb'[<:]mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"')


def is_workbook(source: object) -> bool:
    if not isinstance(source, Path) or not source.is_file():
        return False
    with source.open("rb") as file:
        if file.read(4) != b"PK\3\4":
            return False
        try:
            return "xl/workbook.xml" in zipfile.ZipFile(file).namelist()
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
            return source.suffix.lower() == ".xlsx"


@contextlib.contextmanager
def _opened(path: Path, *, formulas: bool) -> Iterator[Any]:
    try:
        import openpyxl
    except ImportError:
        raise ImportError(f"{path}: reading xlsx needs openpyxl. Run: pip install openpyxl") from None
    # Given a path, openpyxl would go by its extension.
    with path.open("rb") as file, warnings.catch_warnings():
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


def _numbered_rows(sheet: Any, source: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
    # Many writers state a wrong size, to which openpyxl would cut the rows.
    sheet.reset_dimensions()
    count = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        count += len(cells)
        if count > MOST_CELLS or number > _EXCEL_ROWS:
            raise _too_large(source)
        yield number, cells


def _too_large(source: str) -> DataError:
    return DataError(
        f"{source}: the sheet is over the limit of {MOST_CELLS:,} cells or {_EXCEL_ROWS:,} rows. Save the table as CSV."
    )


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    # The format 000 is how a spreadsheet keeps the id 007.
    if type(value) is int and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return cell_text(value)


def _fill_merged(path: Path, sheet: Any, rows: list[Row]) -> None:
    """A cell merged down several rows is stored only in the first, so the others would pass for blanks."""
    from openpyxl.utils import range_boundaries

    # openpyxl gives merged ranges only when it loads every cell, and then it makes a cell for each that they cover.
    with zipfile.ZipFile(path) as archive:
        ranges = _MERGED.findall(archive.read(sheet._worksheet_path))
    numbers = [number for number, _ in rows]
    bottoms: dict[int, int] = {}
    for left, top, _, bottom in sorted(range_boundaries(text.decode()) for text in ranges):
        first, stop = bisect.bisect_left(numbers, top), bisect.bisect_right(numbers, bottom)
        if first < stop and numbers[first] == top > bottoms.get(left, 0) and left <= len(rows[first][1]):
            bottoms[left] = bottom
            for _, cells in rows[first + 1 : stop]:
                cells[left - 1] = rows[first][1][left - 1]


def _read(path: Path, sheet: Any, source: str) -> list[Row]:
    rows = []
    valueless: set[str] = set()
    # Listed first, so that a sheet over the limit is refused before its cells are worked on.
    for number, cells in list(_numbered_rows(sheet, source)):
        texts = list(map(_text, cells))
        valueless.update(c.coordinate for c in cells if c.value is None and c.data_type == "n" and hasattr(c, "row"))
        if any(texts):
            if max(map(len, texts)) > MOST_CHARACTERS:
                raise too_long(f"{source}, row {number}")
            rows.append((number, texts))
    if valueless:
        _refuse_uncomputed(path, sheet.title, valueless, source)
    width = max((len(cells) for _, cells in rows), default=0)
    if width * len(rows) > MOST_CELLS:
        raise _too_large(source)
    rows = [(number, cells + [""] * (width - len(cells))) for number, cells in rows]
    _fill_merged(path, sheet, rows)
    return rows


def _refuse_uncomputed(path: Path, title: str, valueless: set[str], source: str) -> None:
    """A formula that no spreadsheet program has yet computed would pass for a blank."""
    with _opened(path, formulas=True) as book:
        for _, cells in _numbered_rows(book[title], source):
            for cell in cells:
                if cell.data_type == "f" and cell.coordinate in valueless:
                    raise DataError(
                        f"{source}, cell {cell.coordinate}: the formula has no stored result. "
                        "Open the workbook in a spreadsheet program, and save it."
                    )


def read_workbook(path: Path) -> dict[str, list[Row]]:
    """The rows that are not blank of each visible sheet, by title."""
    with _opened(path, formulas=False) as book:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        return {sheet.title: _read(path, sheet, f"{path}, sheet {sheet.title!r}") for sheet in sheets}
