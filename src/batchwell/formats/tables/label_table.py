"""Label tables: CSV, TSV, xlsx or a DataFrame, with a column that names images."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchwell.dataset.table import Source
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.shared.cells import Sheet
from batchwell.formats.shared.file_names import is_image_name
from batchwell.formats.shared.format import Location, Request, option
from batchwell.formats.tables import list_file
from batchwell.formats.tables.delimited import find_separator, read_rows
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.frames import is_frame, read_frame
from batchwell.formats.tables.header import HEAD_ROWS, Row, is_path_heading, names_images, read_sheet
from batchwell.formats.tables.options import ListOptions
from batchwell.formats.tables.path_column import image_columns
from batchwell.formats.tables.sheet_source import describe_sheet, table_labels
from batchwell.formats.tables.text_file import first_lines
from batchwell.formats.tables.workbook import is_workbook, read_workbook


@dataclass(frozen=True)
class Options(ListOptions):
    sheet: str | int | None = option("Workbooks: the sheet's name or number.", metavar="NAME")


def recognises(location: Location) -> bool:
    source: Any = location.value
    if is_frame(source) or is_workbook(source):
        return True
    lines = first_lines(source)
    if not lines or lines[0].lstrip()[0] in "{[<":  # JSON, XML and HTML have commas too
        return False
    if len(lines) == 1:  # a header alone gets an error of its own
        return any(map(is_path_heading, re.split("[\t;,|]", lines[0])))
    return find_separator(lines) is not None or any(map(is_image_name, lines[-1].split()))


def _read_text(path: Path, finder: ImageFinder, request: Request) -> Sheet | None:
    separator = find_separator(first_lines(path)) or " "
    with contextlib.closing(read_rows(path, separator)) as rows:
        head = list(itertools.islice(rows, HEAD_ROWS))
        meant = request.options.root is not None or request.options.path_column is not None
        headed = any(is_path_heading(cell) for _, cells in head for cell in cells[: 1 if separator == " " else None])
        if not (meant or headed or names_images(head, finder)):
            raise DataError(
                f"{path}: the content is not recognised. If it is a label table or list file, its images are missing "
                f"under {finder.root}: pass their folder as root=. To force another format, pass format=."
            )
        return read_sheet(itertools.chain(head, rows), str(path), finder, separator)


def _choose_worksheet(path: Path, sheets: dict[str, list[Row]], title: Any, finder: ImageFinder) -> str:
    if title is not None:
        if title not in sheets:
            raise DataError(f"{path}: {unknown('sheet', title, sheets)}")
        return str(title)
    found = [title for title, rows in sheets.items() if names_images(rows[:HEAD_ROWS], finder)]
    if len(found) > 1:
        raise DataError(f"{path}: the sheets {listing(found)} all name images. Choose one, as in sheet={found[0]!r}.")
    if not any(sheets.values()):
        raise DataError(f"{path}: the workbook is empty. Check that this is the file that holds the table.")
    return found[0] if found else max(sheets, key=lambda title: len(sheets[title]))


def _read_worksheet(path: Path, title: Any, finder: ImageFinder) -> Sheet:
    sheets = read_workbook(path)
    title = _choose_worksheet(path, sheets, title, finder)
    source = f"{path}, sheet {title!r}"
    sheet = read_sheet(iter(sheets[title]), source, finder, None)
    if sheet is None:
        raise DataError(f"{source}: there is no header. Add a row of column names above the first image.")
    return sheet


def _name_first_column(sheet: Sheet, finder: ImageFinder) -> Sheet:
    """A first column with no heading is an index that pandas or R wrote: of names, or else of no use."""
    first = sheet.columns.get("")
    if first is None:
        return sheet
    rest = {name: cells for name, cells in sheet.columns.items() if name}
    names_elsewhere = any(image_columns(sheet, finder, excluded=[""]))
    if names_elsewhere and all(map(str.isdigit, first.values)):
        return dataclasses.replace(sheet, columns=rest)
    name = "column_1" if names_elsewhere else "path"
    return dataclasses.replace(sheet, columns={name: dataclasses.replace(first, name=name), **rest})


def describe(location: Location, request: Request) -> Source:
    source: Any = location.value
    workbook = is_workbook(source)
    if request.options.sheet is not None and not workbook:
        raise TypeError("sheet= chooses a sheet of an xlsx workbook, which this table is not. Leave it out.")
    finder = ImageFinder.beside(source, request.options.root)
    if is_frame(source):
        sheet = read_frame(source)
    elif workbook:
        sheet = _read_worksheet(source, request.options.sheet, finder)
    elif found := first_lines(source) and _read_text(source, finder, request):
        sheet = found
    else:
        # Where names have no extension, only the images show that the first line is not a header.
        return list_file.describe(location, request)
    described = describe_sheet(_name_first_column(sheet, finder), finder, request, "table", table_labels)
    return dataclasses.replace(described, name=str(source)) if workbook else described
