"""Reads label tables, in which a column names images: CSV, TSV, xlsx or a pandas DataFrame."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from dataclasses import dataclass

from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.shared.format import Location, Request, option
from batchwell.formats.shared.names import is_image_name
from batchwell.formats.tables import list_file
from batchwell.formats.tables.cells import HEAD_ROWS, is_path_heading
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.frame import is_frame, read_frame
from batchwell.formats.tables.header import first_row_doubts, names_images, table_with_header
from batchwell.formats.tables.source import ListOptions, describe_table
from batchwell.formats.tables.text_file import TextFile, find_separator, possible_starts, read_rows
from batchwell.formats.tables.workbook import is_workbook, read_workbook


@dataclass(frozen=True)
class Options(ListOptions):
    """These are the options of label tables."""

    sheet: str | int | None = option("Workbooks: the sheet's name, or its number from 1.", metavar="NAME")


def _has_columns(lines: list[str]) -> bool:
    if lines[0].lstrip()[0] in "{[<":  # JSON, XML and HTML have commas too
        return False
    if len(lines) == 1:  # a header alone gets an error of its own
        return any(map(is_path_heading, re.split("[\t;,|]", lines[0]))) or _has_image_name(lines[0])
    return find_separator(lines) is not None or _has_image_name(lines[-1])


def _has_image_name(line: str) -> bool:
    return any(map(is_image_name, re.split(r"[^\w.]", line)))


def recognises(location: Location) -> bool:
    """Tell whether `location` is a DataFrame, a workbook, or text in columns."""
    return is_frame(location.value) or is_workbook(location) or any(map(_has_columns, possible_starts(location)))


def _describe_text(file: TextFile, finder: ImageFinder, request: Request[Options]) -> Source:
    options = request.options
    if options.header is not None:
        return list_file.describe_file(file, finder, request)
    separator = file.separator()
    with contextlib.closing(read_rows(file, separator)) as rows:
        head = list(itertools.islice(rows, HEAD_ROWS))
        meant = options.root is not None or options.path_column is not None
        headed = any(is_path_heading(cell) for _, cells in head for cell in cells[: 1 if separator == " " else None])
        if not (meant or headed or names_images(head, finder)):
            raise DataError(
                f"{file.path}: the content is not recognised. If it is a label table or list file, its images are "
                f"missing under {finder.root}: pass their folder as root=, and any unusual separator= or encoding=. "
                "To force another format, pass format=."
            )
        table = table_with_header(itertools.chain(head, rows), str(file.path), finder, separator, None)
    if table is not None:
        return describe_table(table, finder, request)
    # Where names have no extension, only the images show that the first line is not a header.
    source = list_file.describe_file(file, finder, request)
    return dataclasses.replace(source, doubts=(*first_row_doubts(head, finder), *source.doubts))


def _refuse_options(options: Options, names: tuple[str, ...], what: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise TypeError(f"{name}= has no meaning for {what}. Leave it out.")


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the images that a table names, with its columns."""
    path, workbook, options = location.path, is_workbook(location), request.options
    if options.sheet is not None and not workbook:
        raise TypeError("sheet= chooses a sheet of an xlsx workbook, which this table is not. Leave it out.")
    finder = ImageFinder.beside(location, options.root)
    if is_frame(location.value):
        _refuse_options(options, ("encoding", "separator", "header"), "a DataFrame")
        return describe_table(read_frame(location.value), finder, request)
    if path and workbook:
        _refuse_options(options, ("encoding", "separator"), "a workbook")
        table = read_workbook(path, options.sheet, options.header, finder)
        return dataclasses.replace(describe_table(table, finder, request), name=str(path))
    return _describe_text(list_file.text_file(location, options), finder, request)
