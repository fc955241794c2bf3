"""Finds the header among the first rows of a file or sheet, and makes columns of the rows below it."""

from __future__ import annotations

import dataclasses
import itertools
import re
from array import array
from collections.abc import Iterator, Sequence

from batchwell.dataset.doubts import Choice, Doubt, ambiguous
from batchwell.errors import DataError, listing
from batchwell.formats.columns.labels import LABEL_HEADINGS, is_missing
from batchwell.formats.layout.names import is_image_name
from batchwell.formats.tables.cells import (
    HEAD_ROWS,
    Cells,
    CellTable,
    NumberedRow,
    check_headings,
    is_path_heading,
)
from batchwell.formats.tables.finder import ImageFinder, image_columns

# These are too few to wake the garbage collector, which would walk every cell read so far.
_ROWS_AT_ONCE = 64
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+(?:[eE][-+]?[0-9]+)?")


def first_image_row(head: list[NumberedRow], finder: ImageFinder) -> tuple[int, int] | None:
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


def names_images(head: list[NumberedRow], finder: ImageFinder) -> bool:
    """Tell whether the first rows of a file or sheet name any image."""
    return len(head) > 1 and first_image_row(head, finder) is not None


def _looks_like(cell: str, name: str) -> bool:
    """Tell whether `cell` seems to be of the same sort as the image's `name`, and so is no heading."""
    if "/" in cell and "/" in name:
        return True
    digits = re.compile("[0-9]+")
    numbered = digits.search(cell) and digits.search(name)
    return bool(numbered) and (len(cell) == len(name) or digits.sub("", cell) == digits.sub("", name))


def find_header(head: list[NumberedRow], finder: ImageFinder, separator: str | None) -> int | None:
    """Return the header's place in `head`, below any title, or None if there is no header."""
    evidence = first_image_row(head, finder)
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


def _heads_numbers(first: Sequence[str], body: list[NumberedRow]) -> bool:
    """Tell whether a cell of the row `first` is a word above a column of numbers."""
    for place, cell in enumerate(first):
        below = [cells[place] for _, cells in body if place < len(cells) and not is_missing(cells[place])]
        if below and all(map(_NUMBER.fullmatch, below)) and not is_missing(cell) and not _NUMBER.fullmatch(cell):
            return True
    return False


def _is_numbered(cells: Sequence[str]) -> bool:
    """Tell whether `cells` are 0, 1 and so on, as pandas calls columns that have no names."""
    return list(cells) == list(map(str, range(len(cells))))


def _is_surely_header(headings: list[str], body: list[NumberedRow], column: int) -> bool:
    """Tell whether anything sets `headings` apart from the rows below, which name their images in `column`."""
    if any(cell.lower() in LABEL_HEADINGS for cell in headings) or _heads_numbers(headings, body):
        return True
    heading, names = "".join(headings[column : column + 1]), ["".join(row[1][column : column + 1]) for row in body]
    if not heading:
        return _is_numbered(headings[1:]) or not any(
            _NUMBER.fullmatch(cell) or any(cell in cells for _, cells in body) for cell in headings if cell
        )
    if is_path_heading(heading):
        return True
    # The names may have an extension, or a digit, that the heading lacks.
    return any(
        all(re.search(mark, name) for name in names) and not re.search(mark, heading) for mark in ("[.]", "[0-9]")
    )


def _header_doubts(head: list[NumberedRow], index: int, finder: ImageFinder, unit: str) -> tuple[Doubt, ...]:
    """Return the doubt about a header that was found at `index`, if it or the rows above it could be data."""
    (line, headings), body = head[index], head[index + 1 :]
    keep: list[Choice] = [({"header": line}, f"takes {unit} {line} for the header")]
    evidence = first_image_row(body, finder)
    if evidence and not _is_surely_header(headings, body, evidence[1]):
        cause = (
            f"{unit} {line} ({listing(headings, 4)}) was taken for the header, but could be a row whose image is "
            "missing. If it is a row, restore the image or remove the row."
        )
        return (Doubt(cause, keep, left_out=True),)
    width = max(2, sum(map(bool, headings)))
    full = [number for number, cells in head[:index] if sum(map(bool, cells)) >= width and cells[0][:1] != "#"]
    if full:
        cause = (
            f"{unit} {full[0]} is as wide as the table, but lies above the header on {unit} {line}, and is left out."
        )
        return (Doubt(cause, keep, left_out=True),)
    return ()


def first_row_doubts(head: list[NumberedRow], finder: ImageFinder) -> tuple[Doubt, ...]:
    """Return the doubt about a first row that names an image without an extension, if it could be a header."""
    evidence = first_image_row(head[:1], finder)
    if evidence is None or len(head) < 2:
        return ()
    (line, first), body = head[0], head[1:]
    name = first[evidence[1]]
    repeats = any(name in cells[evidence[1] : evidence[1] + 1] for _, cells in body)
    words_below = not any(_NUMBER.fullmatch(cells[-1]) for _, cells in body)
    numbered = _is_numbered(first) and (repeats or words_below)
    if is_image_name(name) or not (is_path_heading(name) or numbered or _heads_numbers(first, body)):
        return ()
    cause = (
        f"line {line} ({listing(first, 4)}) was taken for a row, as there is an image {name!r}, but could be a header."
    )
    return (Doubt(cause, [({"header": line}, "takes it for the header"), ({"header": False}, "takes it for a row")]),)


def _fitted(row: NumberedRow, width: int, least: int, source: str, named_by: str) -> list[str]:
    """Pad or cut a row to `width` cells. Raise DataError if it has fewer than `least`, or if text would be lost."""
    line, cells = row
    if len(cells) < least or any(cells[width:]):
        fix = "Put quotes round cells that hold the separator" if len(cells) > width else "Add the missing cells"
        raise DataError(
            f"{source}, line {line}: this row has {len(cells)} cells, but {named_by} has {least} columns. "
            f"{fix}, or remove the row."
        )
    return (cells + [""] * width)[:width]


def _columns(
    rows: Iterator[NumberedRow], headings: Sequence[str], source: str, separator: str | None, named_by: str
) -> CellTable:
    """Return the table of `rows`. A column with neither a heading nor a value is dropped."""
    names = [heading or (f"column_{place + 1}" if place else "") for place, heading in enumerate(headings)]
    width, least = len(names), max((place + 1 for place, heading in enumerate(headings) if heading), default=1)
    columns: list[list[str]] = [[] for _ in names]
    lines = array("q")
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        lines.extend([line for line, _ in some])
        even = [row[1] if len(row[1]) == width else _fitted(row, width, least, source, named_by) for row in some]
        for column, cells in zip(columns, zip(*even, strict=True), strict=True):
            column += cells
    found, unit = zip(names, headings, columns, strict=True), "line" if separator else "row"
    kept = {name: Cells(source, name, values, lines, unit) for name, heading, values in found if heading or any(values)}
    return CellTable(source, kept, separator)


def table_with_header(
    rows: Iterator[NumberedRow], source: str, finder: ImageFinder | None, separator: str | None, line: int | None
) -> CellTable | None:
    """Return the table in `rows` whose header is on `line`. Without a line it is looked for, and may not be found."""
    unit = "line" if separator else "row"
    rows = itertools.dropwhile(lambda row: row[0] < (line or 0), rows)
    head = list(itertools.islice(rows, HEAD_ROWS))
    if line is not None and (not head or head[0][0] != line):
        raise ambiguous(
            source,
            f"header={line} points at a blank {unit}, or past the end. They are counted from 1, blank ones included.",
            [({"header": None}, "looks for the header")],
        )
    index = 0 if line else find_header(head, finder, separator) if head and finder else None
    if index is None:
        return None
    header_line, headings = head[index]
    body = head[index + 1 :]
    if not body:
        raise DataError(f"{source}, {unit} {header_line}: there are no rows below the header. Add some.")
    headings = [headings[0].removeprefix("# "), *headings[1:]]
    # CelebA's lists and R's tables give the column of names no heading.
    one_short = separator in (" ", "\t") and all(len(cells) == len(headings) + 1 for _, cells in body)
    if one_short and (finder is None or (is_image_name(body[0][1][0]) and not any(map(is_path_heading, headings)))):
        headings.insert(0, "")
    names = [heading or (f"column_{place + 1}" if place else "") for place, heading in enumerate(headings)]
    check_headings(names, f"{source}, {unit} {header_line}")
    table = _columns(itertools.chain(body, rows), headings, source, separator, f"the header on line {header_line}")
    head[index] = header_line, headings
    return (
        table
        if line or finder is None
        else dataclasses.replace(table, doubts=_header_doubts(head, index, finder, unit))
    )


def table_without_header(
    rows: Iterator[NumberedRow],
    source: str,
    finder: ImageFinder | None,
    separator: str | None,
    names: Sequence[str] | None,
) -> CellTable:
    """Return the table in which all of `rows` are data. Its columns have `names`, or else `path` and their numbers.

    There is no `finder` for a table that names no images.
    """
    first = next(rows, None)
    if first is None:
        raise DataError(f"{source}: there are no rows. Check that this holds the table.")
    line, cells = first
    width = max(place + 1 for place, cell in enumerate(cells) if cell)
    numbered = [f"column_{place + 1}" for place in range(width)]
    check_headings(names or numbered, f"{source}, line {line}")
    if names and not width <= len(names) <= len(cells):
        raise ambiguous(
            source,
            f"header= has {len(names)} names, but the first row has {width} cells. Give a name for each.",
            [({"header": [*names[:width], *numbered[len(names) :]]}, "names them from the left")],
        )
    headings = names or [*numbered, *[""] * (len(cells) - width)]
    table = _columns(itertools.chain([first], rows), headings, source, separator, f"line {line}")
    if names or finder is None:
        return table
    columns = {name: column for name, column in table.columns.items() if any(column.values)}
    found, seeming = image_columns(dataclasses.replace(table, columns=columns), finder)
    if len(found or seeming) == 1:
        renamed = {(found or seeming)[0]: "path"}
        if len(columns) == 2 and next(iter(columns)) in renamed:
            renamed[list(columns)[1]] = "label"  # as in a list
        columns = {renamed.get(name, name): column for name, column in columns.items()}
    return CellTable(source, {name: dataclasses.replace(one, name=name) for name, one in columns.items()}, separator)


def name_first_column(table: CellTable, finder: ImageFinder, fields: Sequence[str] | None) -> CellTable:
    """Name or drop a first column with no heading. It is an index that pandas or R wrote, which may hold names."""
    first = table.columns.get("")
    if first is None:
        return table
    rest = {name: cells for name, cells in table.columns.items() if name}
    names_elsewhere = any(image_columns(table, finder, excluded=[""]))
    if names_elsewhere and all(map(str.isdigit, first.values)) and "column_1" not in (fields or ()):
        doubts = table.doubts
        if fields is None and len(first.distinct) < len(first.values):
            kept = ["image", *("path" if name == "image" else name for name in rest)]
            cause = (
                "the first column has no heading and was left out as an index, but its numbers repeat, as labels do."
            )
            choices: list[Choice] = [({"fields": [*kept, "column_1"]}, "reads it"), ({"fields": kept}, "leaves it out")]
            doubts = (*doubts, Doubt(cause, choices, left_out=True))
        return dataclasses.replace(table, columns=rest, doubts=doubts)
    name = "column_1" if names_elsewhere else "path"
    return dataclasses.replace(table, columns={name: dataclasses.replace(first, name=name), **rest})
