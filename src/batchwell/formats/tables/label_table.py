"""Reads tables, in which a column may name images: CSV, TSV, JSON Lines, xlsx or a pandas DataFrame."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.api import Location, Request, option
from batchwell.formats.layout.metadata_files import described_folder
from batchwell.formats.layout.names import is_image_name
from batchwell.formats.tables import list_file
from batchwell.formats.tables.cells import HEAD_ROWS, CellTable, NumberedRow, is_numeric, is_path_heading
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.frame import is_frame, read_frame, read_plain_frame
from batchwell.formats.tables.header import first_row_doubts, names_images, table_with_header
from batchwell.formats.tables.json_lines import is_json_lines, read_json_lines
from batchwell.formats.tables.metadata import describe_folder
from batchwell.formats.tables.plain import describe_plain, labels_or_text, names_no_images, read_numbers, read_plain
from batchwell.formats.tables.source import ListOptions, describe_table
from batchwell.formats.tables.text_file import TextFile, find_separator, possible_starts, read_rows
from batchwell.formats.tables.workbook import is_workbook, read_workbook

_TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")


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
    """Tell whether `location` is a DataFrame, a workbook, text in columns, JSON Lines, or a folder with metadata."""
    if is_frame(location.value) or is_workbook(location) or is_json_lines(location):
        return True
    if location.is_folder():
        return described_folder(str(location.path)) is not None
    is_named = str(location.path).lower().endswith(_TABLE_SUFFIXES)
    return any(is_named or _has_columns(lines) for lines in possible_starts(location))


def _plain_start(
    finder: ImageFinder,
    request: Request[Options],
    separator: str | None,
    rows: Callable[[], Iterator[NumberedRow]],
    source: str,
) -> CellTable | None:
    """Return the first rows of a table, if they show that it names no images."""
    header, is_named = request.options.header, separator is None or source.lower().endswith(_TABLE_SUFFIXES)
    first = header if isinstance(header, int) else 0
    head = list(itertools.islice((row for row in rows() if row[0] >= first), HEAD_ROWS))
    try:
        start = read_plain(iter(head), source, separator, header)
    except DataError:
        if not is_named or not head or names_images(head, finder) or any(map(is_path_heading, head[0][1])):
            return None
        raise
    # Any lines of words would pass for a table, and a list of ids for one of numbers.
    has_numbers = any(map(is_numeric, start.columns.values()))
    # With no numbers beside it, a heading that names an image is the first line of a list.
    if header is None and not (has_numbers and len(start.columns) > 1) and finder.has(next(iter(start.columns))):
        return None
    is_table = is_named or header is not None or (separator != " " and len(start.columns) > 1 and has_numbers)
    is_numbers = all(is_numeric(cells) and not re.match("0[0-9]", cells.values[0]) for cells in start.columns.values())
    return start if (is_table or is_numbers) and names_no_images(start, finder, request) else None


def _as_plain(
    finder: ImageFinder, request: Request[Options], rows: Callable[[], Iterator[NumberedRow]], source: str
) -> CellTable | None:
    """Return the table of a sheet, if it names no images."""
    is_plain = _plain_start(finder, request, None, rows, source) is not None
    return read_plain(rows(), source, None, request.options.header) if is_plain else None


def _describe_text(file: TextFile, finder: ImageFinder, request: Request[Options]) -> Source:
    options = request.options
    start = options.header if isinstance(options.header, int) and options.header else 1
    with contextlib.ExitStack() as stack:
        separator = file.separator(start)

        def all_rows() -> Iterator[NumberedRow]:
            # Only one reader at a time may set the csv module's limit.
            stack.close()
            return stack.enter_context(contextlib.closing(read_rows(file, separator, start)))

        if first_rows := _plain_start(finder, request, separator, all_rows, str(file.path)):
            needs_text = (
                options.text or options.classes or options.multilabel or options.split_column or options.decimal
            )
            plain = None if needs_text else read_numbers(file, separator, first_rows)
            return describe_plain(plain or read_plain(all_rows(), str(file.path), separator, options.header), request)
    if options.header is not None:
        return list_file.describe_file(file, finder, request)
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
    """Return the columns of a table, and any images that it names."""
    path, workbook, options = location.path, is_workbook(location), request.options
    if options.sheet is not None and not workbook:
        raise TypeError("sheet= chooses a sheet of an xlsx workbook, which this table is not. Leave it out.")
    if not workbook and location.is_folder() and (folder := described_folder(str(path))):
        return dataclasses.replace(describe_folder(folder, request), name=str(path))
    finder = ImageFinder.beside(location, options.root)
    if is_frame(location.value):
        _refuse_options(options, ("encoding", "separator", "header"), "a DataFrame")
        if names_no_images(read_plain_frame(location.value.iloc[:HEAD_ROWS]), finder, request):
            return describe_plain(read_plain_frame(location.value), request)
        return describe_table(read_frame(location.value), finder, request)
    if path and workbook:
        _refuse_options(options, ("encoding", "separator"), "a workbook")
        as_plain = functools.partial(_as_plain, finder, request)
        table, is_plain = read_workbook(path, options.sheet, options.header, finder, as_plain)
        source = describe_plain(table, request) if is_plain else describe_table(table, finder, request)
        return dataclasses.replace(source, name=str(path))
    if is_json_lines(location):
        _refuse_options(options, ("separator", "header"), "JSON Lines")
        table = read_json_lines(list_file.text_file(location, options))
        if names_no_images(table, finder, request):
            return describe_plain(table, request)
        return describe_table(table, finder, request, labels_or_text)
    return _describe_text(list_file.text_file(location, options), finder, request)
