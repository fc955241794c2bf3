"""Reads label tables, in which a column names images: CSV, TSV, xlsx (through openpyxl) or a pandas DataFrame."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import itertools
import json
import re
import sys
import warnings
import zipfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.table import Source
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.shared.format import Location, Request, option
from batchwell.formats.shared.labels import Classes
from batchwell.formats.shared.names import is_image_name
from batchwell.formats.tables import list_file
from batchwell.formats.tables.cells import (
    HEAD_ROWS,
    Cells,
    CellTable,
    NumberedRow,
    NumberReader,
    StoredNumber,
    check_headings,
    is_path_heading,
    label_column,
)
from batchwell.formats.tables.source import ImageFinder, ListOptions, describe_cells, image_columns
from batchwell.formats.tables.text_file import MOST_CHARACTERS, find_separator, first_lines, read_rows, too_long_error

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet
    from pandas import DataFrame

# These are too few to wake the garbage collector, which would walk every cell read so far.
_ROWS_AT_ONCE = 64
_FRAME_NAME = "DataFrame"
_MOST_UNPACKED_BYTES = 1 << 29
_MOST_CELLS = 1 << 24
_EXCEL_ROWS = 1 << 20
_MERGED = re.compile(rb'[<:]mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"')


@dataclass(frozen=True)
class Options(ListOptions):
    """These are the options of label tables."""

    sheet: str | int | None = option("Workbooks: the sheet's name, or its number from 1.", metavar="NAME")


def _first_image_row(head: list[NumberedRow], finder: ImageFinder) -> tuple[int, int] | None:
    """Return the place in `head` of the first row that names an image, and the column in which it does."""
    wide = len(head[-1][1]) > 1
    for index, (_, cells) in enumerate(head):
        # A count above the header, or a column called "0", may happen to be an image's stem.
        numbers_count = not any(map(is_path_heading, cells)) and not (wide and not any(cells[1:]) and index == 0)
        found = [c for c, cell in enumerate(cells) if is_image_name(cell)] or [
            c for c, cell in enumerate(cells) if (numbers_count or not cell.isdigit()) and finder.has(cell)
        ]
        if found and not cells[0].startswith("# "):
            return index, found[0]
    return None


def _names_images(head: list[NumberedRow], finder: ImageFinder) -> bool:
    return len(head) > 1 and _first_image_row(head, finder) is not None


def _looks_like(cell: str, name: str) -> bool:
    """Tell whether `cell` seems to be of the same sort as the image's `name`, and so is no heading."""
    if "/" in cell and "/" in name:
        return True
    digits = re.compile("[0-9]+")
    numbered = digits.search(cell) and digits.search(name)
    return bool(numbered) and (len(cell) == len(name) or digits.sub("", cell) == digits.sub("", name))


def _find_header(head: list[NumberedRow], finder: ImageFinder, separator: str | None) -> int | None:
    """Return the header's place in `head`, below any title, or None if there is no header."""
    evidence = _first_image_row(head, finder)
    above = [cells for _, cells in head[: evidence[0] if evidence else None]]
    data = head[evidence[0] if evidence else -1][1]
    least = min(2, sum(map(bool, data)))
    possible = [index for index, cells in enumerate(above) if sum(map(bool, cells)) >= least]
    if not evidence:
        usual = [index for index in possible if any(map(is_path_heading, above[index]))]
        if usual or separator == " " or len(data) == 1:
            return next(iter(usual), None)
    else:
        column = evidence[1]
        usual = [index for index, cells in enumerate(above) if any(map(is_path_heading, cells[column : column + 1]))]
        if usual:
            return usual[-1]
        possible = [i for i in possible if not _looks_like("".join(above[i][column : column + 1]), data[column])]
    possible = [index for index in possible if not above[index][0].startswith("# ")]
    fitting = [index for index in possible if len(above[index]) == len(data)]
    return next(iter(fitting or possible[::-1]), None)


def _fitted(row: NumberedRow, width: int, least: int, source: str, header_line: int) -> list[str]:
    """Pad or cut a row to `width` cells. Raise DataError if it has fewer than `least`, or if text would be lost."""
    line, cells = row
    if len(cells) < least or any(cells[width:]):
        fix = "Put quotes round cells that hold the separator" if len(cells) > width else "Add the missing cells"
        raise DataError(
            f"{source}, line {line}: this row has {len(cells)} cells, but the header on line {header_line} has "
            f"{least} columns. {fix}, or remove the row."
        )
    return (cells + [""] * width)[:width]


def _table_from_rows(
    rows: Iterator[NumberedRow], source: str, finder: ImageFinder, separator: str | None
) -> CellTable | None:
    """Return the table in `rows`, or None if it has no header."""
    head = list(itertools.islice(rows, HEAD_ROWS))
    index = _find_header(head, finder, separator) if head else None
    if index is None:
        return None
    unit = "line" if separator else "row"
    header_line, headings = head[index]
    body = head[index + 1 :]
    if not body:
        raise DataError(f"{source}, {unit} {header_line}: there are no rows below the header. Add some.")
    headings = [headings[0].removeprefix("# "), *headings[1:]]
    # CelebA's lists and R's tables give the column of names no heading.
    one_short = separator in (" ", "\t") and all(len(cells) == len(headings) + 1 for _, cells in body)
    if one_short and is_image_name(body[0][1][0]) and not any(map(is_path_heading, headings)):
        headings.insert(0, "")
    names = [heading or (f"column_{place + 1}" if place else "") for place, heading in enumerate(headings)]
    check_headings(names, f"{source}, {unit} {header_line}")

    width, least = len(names), max(place + 1 for place, heading in enumerate(headings) if heading)
    columns: list[list[str]] = [[] for _ in names]
    lines = array("q")
    rows = itertools.chain(body, rows)
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        lines.extend([line for line, _ in some])
        even = [row[1] if len(row[1]) == width else _fitted(row, width, least, source, header_line) for row in some]
        for column, cells in zip(columns, zip(*even, strict=True), strict=True):
            column += cells
    found = zip(names, headings, columns, strict=True)
    kept = {name: Cells(source, name, values, lines, unit) for name, heading, values in found if heading or any(values)}
    return CellTable(source, kept, separator)


def _is_frame(source: object) -> TypeGuard[DataFrame]:
    """Tell whether `source` is a DataFrame, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(source, pandas.DataFrame)


def _cell_text(value: object) -> str:
    """Return a value as a CSV file would hold it, so that one set of rules serves every table. No digit is lost."""
    if value is None:
        return ""
    if isinstance(value, float):
        return StoredNumber(value)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(_cell_text, value))
        return json.dumps(sorted(items) if isinstance(value, set | frozenset) else items, ensure_ascii=False)
    return (value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)).strip()


def _read_frame(frame: DataFrame) -> CellTable:
    """Return a DataFrame's cells. Rows count by position, whatever the index, and a named index is a column."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(level=levels)
    names = [_cell_text(name) for name in frame.columns]
    check_headings(names, _FRAME_NAME)
    filled = frame.notna().to_numpy()
    kept = filled.any(axis=1).tolist()
    rows = list(itertools.compress(range(len(frame)), kept))
    if not rows:
        raise DataError(f"{_FRAME_NAME}: there are no rows. Check the filter that made it.")
    columns = {}
    for place, name in enumerate(names):
        cells = itertools.compress(zip(frame.iloc[:, place].tolist(), filled[:, place].tolist(), strict=True), kept)
        columns[name] = Cells(
            _FRAME_NAME, name, [_cell_text(value) if there else "" for value, there in cells], rows, "row"
        )
    return CellTable(_FRAME_NAME, columns)


def _is_workbook(location: Location) -> bool:
    if location.path is None or not location.starts_with(b"PK\3\4"):
        return False
    try:
        with zipfile.ZipFile(location.path) as archive:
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
    with path.open("rb") as file, warnings.catch_warnings():
        # Its warnings are about styles and extensions that it would lose on saving.
        warnings.simplefilter("ignore")
        try:
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > _MOST_UNPACKED_BYTES:
                raise DataError(
                    f"{path}: the workbook unpacks to more than the limit of {_MOST_UNPACKED_BYTES:,} bytes. "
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
    return _cell_text(value)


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


def _read_workbook(path: Path) -> dict[str, list[NumberedRow]]:
    """Return the rows that are not blank of each visible sheet, by title."""
    with _opened_workbook(path, formulas=False) as book:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        return {sheet.title: _worksheet_rows(path, sheet, f"{path}, sheet {sheet.title!r}") for sheet in sheets}


def _read_text(path: Path, lines: list[str], finder: ImageFinder, request: Request[Options]) -> CellTable | None:
    separator = find_separator(lines) or " "
    with contextlib.closing(read_rows(path, separator)) as rows:
        head = list(itertools.islice(rows, HEAD_ROWS))
        meant = request.options.root is not None or request.options.path_column is not None
        headed = any(is_path_heading(cell) for _, cells in head for cell in cells[: 1 if separator == " " else None])
        if not (meant or headed or _names_images(head, finder)):
            raise DataError(
                f"{path}: the content is not recognised. If it is a label table or list file, its images are missing "
                f"under {finder.root}: pass their folder as root=. To force another format, pass format=."
            )
        return _table_from_rows(itertools.chain(head, rows), str(path), finder, separator)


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
    found = [title for title, rows in sheets.items() if _names_images(rows[:HEAD_ROWS], finder)]
    if len(found) > 1:
        raise DataError(f"{path}: the sheets {listing(found)} all name images. Choose one, as in sheet={found[0]!r}.")
    if not any(sheets.values()):
        raise DataError(f"{path}: the workbook is empty. Check that this is the file that holds the table.")
    return found[0] if found else max(sheets, key=lambda title: len(sheets[title]))


def _read_worksheet(path: Path, choice: str | int | None, finder: ImageFinder) -> CellTable:
    sheets = _read_workbook(path)
    title = _choose_worksheet(path, sheets, choice, finder)
    source = f"{path}, sheet {title!r}"
    table = _table_from_rows(iter(sheets[title]), source, finder, None)
    if table is None:
        raise DataError(f"{source}: there is no header. Add a row of column names above the first image.")
    return table


def _name_first_column(table: CellTable, finder: ImageFinder) -> CellTable:
    """Name or drop a first column with no heading. It is an index that pandas or R wrote, which may hold names."""
    first = table.columns.get("")
    if first is None:
        return table
    rest = {name: cells for name, cells in table.columns.items() if name}
    names_elsewhere = any(image_columns(table, finder, excluded=[""]))
    if names_elsewhere and all(map(str.isdigit, first.values)):
        return dataclasses.replace(table, columns=rest)
    name = "column_1" if names_elsewhere else "path"
    return dataclasses.replace(table, columns={name: dataclasses.replace(first, name=name), **rest})


def _labels(cells: Cells, classes: Classes | None, numbers: NumberReader) -> Column:
    return label_column(cells, None if classes else numbers.read(cells, ids=True), classes)


def recognises(location: Location) -> bool:
    """Tell whether `location` is a DataFrame, a workbook, or text in columns."""
    if _is_frame(location.value) or _is_workbook(location):
        return True
    lines = first_lines(location)
    if not lines or lines[0].lstrip()[0] in "{[<":  # JSON, XML and HTML have commas too
        return False
    if len(lines) == 1:  # a header alone gets an error of its own
        return any(map(is_path_heading, re.split("[\t;,|]", lines[0])))
    return find_separator(lines) is not None or any(map(is_image_name, lines[-1].split()))


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the images that a table names, with its columns."""
    path, workbook = location.path, _is_workbook(location)
    if request.options.sheet is not None and not workbook:
        raise TypeError("sheet= chooses a sheet of an xlsx workbook, which this table is not. Leave it out.")
    finder = ImageFinder.beside(location, request.options.root)
    if _is_frame(location.value):
        table = _read_frame(location.value)
    elif path and workbook:
        table = _read_worksheet(path, request.options.sheet, finder)
    elif path and (lines := first_lines(location)) and (found := _read_text(path, lines, finder, request)):
        table = found
    else:
        # Where names have no extension, only the images show that the first line is not a header.
        return list_file.describe(location, request)
    described = describe_cells(_name_first_column(table, finder), finder, request, "table", _labels)
    return dataclasses.replace(described, name=str(path)) if workbook else described
