"""From rows of cells to named columns: finds the header below any title, and checks the rows against it."""

from __future__ import annotations

import itertools
import re
from array import array
from collections.abc import Iterator

from batchwell.errors import DataError
from batchwell.formats.shared.cells import Cells, Sheet, check_headings
from batchwell.formats.shared.file_names import is_image_name
from batchwell.formats.tables.finder import ImageFinder

# The line or row number, and the cells.
Row = tuple[int, list[str]]

# The header lies within this many rows that are not blank.
HEAD_ROWS = 50

# Too few to wake the garbage collector, which would walk every cell read so far.
_ROWS_AT_ONCE = 64
_THING = "image|img|file|photo|picture|pic|frame"
_PATH_HEADING = re.compile(
    rf"(?:# ?)?(?:(?:(?:{_THING})s?[-_. ]?){{1,2}}(?:name|id|path)?|(?:rel(?:ative)?|full)?[-_ ]?path|f?name|id)s?",
    re.IGNORECASE,
)


def is_path_heading(cell: str) -> bool:
    """Whether `cell` is a usual name for a column of images, such as "image_name", "Filename" or "id"."""
    return _PATH_HEADING.fullmatch(cell.strip()) is not None


def _first_image_row(head: list[Row], finder: ImageFinder) -> tuple[int, int] | None:
    """The place in `head` of the first row that names an image, and the column in which it does."""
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


def names_images(head: list[Row], finder: ImageFinder) -> bool:
    return len(head) > 1 and _first_image_row(head, finder) is not None


def _looks_like(cell: str, name: str) -> bool:
    """Whether `cell` seems to be of the same sort as the image's `name`, and so no heading."""
    if "/" in cell and "/" in name:
        return True
    digits = re.compile("[0-9]+")
    numbered = digits.search(cell) and digits.search(name)
    return bool(numbered) and (len(cell) == len(name) or digits.sub("", cell) == digits.sub("", name))


def _find_header(head: list[Row], finder: ImageFinder, separator: str | None) -> int | None:
    """The header's place in `head`."""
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


def _fitted(row: Row, width: int, least: int, source: str, header_line: int) -> list[str]:
    """The cells of a row that has not `width` of them."""
    line, cells = row
    if len(cells) < least or any(cells[width:]):
        fix = "Put quotes round cells that hold the separator" if len(cells) > width else "Add the missing cells"
        raise DataError(
            f"{source}, line {line}: this row has {len(cells)} cells, but the header on line {header_line} has "
            f"{least} columns. {fix}, or remove the row."
        )
    return (cells + [""] * width)[:width]


def read_sheet(rows: Iterator[Row], source: str, finder: ImageFinder, separator: str | None) -> Sheet | None:
    """The table in `rows`. None if it has no header."""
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
    return Sheet(source, kept, separator)
