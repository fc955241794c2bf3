"""Reads list files, which have a line for each image, with its path and any labels, and no header."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Doubt
from batchwell.dataset.field import Field
from batchwell.dataset.memory import LabelsWithBlanks, MemoryColumn
from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.api import Location, Request
from batchwell.formats.columns.labels import Classes, folder_labels
from batchwell.formats.layout.names import IMAGE_EXTENSIONS, is_image_name, is_split_name
from batchwell.formats.tables.cells import (
    HEAD_ROWS,
    Cells,
    CellTable,
    NumberedRow,
    NumberReader,
    has_blank_as_minus_one,
    is_numeric,
    label_column,
    table_labels,
)
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.header import first_image_row, table_with_header, table_without_header
from batchwell.formats.tables.source import ListOptions, describe_cells, describe_table, with_choices
from batchwell.formats.tables.text_file import TextFile, is_excel_hint, possible_starts, read_rows

_QUOTED = re.compile(r'"([^"]*)"')
_GAP = r"(?=[\s,;]|$) *(?P<separator>[\t,;]?)"
_AFTER_EXTENSION = re.compile(rf"\.(?i:{'|'.join(sorted(IMAGE_EXTENSIONS))})(?P<gap>){_GAP}")
_WITHOUT_EXTENSION = re.compile(rf'(?:"[^"]*"|[^\t]+(?=\t)|[^\s,;]*)(?P<gap>){_GAP}')


Options = ListOptions


def _parse(line: str) -> tuple[str, str, str]:
    """Return a line's path, the separator after it ("" for spaces), and its labels."""
    # A path may hold spaces, so it runs to its closing quote or its extension, and only failing those to a separator.
    end = (line[:1] != '"' and _AFTER_EXTENSION.search(line)) or _WITHOUT_EXTENSION.match(line)
    assert end is not None
    return line[: end.start("gap")].strip('" '), end["separator"], line[end.end() :].strip()


def recognises(location: Location) -> bool:
    """Tell whether `location` is text whose first line has an image's name."""
    starts = (lines[0].strip() for lines in possible_starts(location))
    return any(line[0] not in "#{[<" and is_image_name(_parse(line)[0]) for line in starts)


def text_file(location: Location, options: ListOptions) -> TextFile:
    """Return the text that lies at `location`, to be read as the options say."""
    if location.path is None or not (location.is_file() if options.encoding else any(possible_starts(location))):
        raise DataError(
            f"{location.value}: this is empty or not a text file. Leave format= out to have the format found."
        )
    return TextFile(location.path, options.encoding, options.separator)


def _is_comment(line: str, name: str, finder: ImageFinder) -> bool:
    return line[:1] == "#" and (line[1:2] == " " or not (is_image_name(name) or finder.has(name)))


def _is_comment_row(cells: list[str], finder: ImageFinder) -> bool:
    """Tell a comment from a row that only starts with its mark, as one with a colour or #N/A does."""
    return cells[0][:1] == "#" and all(_is_comment(cells[0], cell, finder) for cell in cells)


def _parsed_lines(file: TextFile, finder: ImageFinder) -> Iterator[tuple[int, str, str, str]]:
    """Yield the number, path, separator and labels of each line that is neither blank nor a comment."""
    for number, line in enumerate(file.lines(), 1):
        if number == 1 and is_excel_hint(line):
            continue
        name, separator, label = _parse(line.strip())
        if separator:
            label = label.rstrip(separator + " ")
        if (name or label) and not (line[0] == "#" and _is_comment(line, name, finder)):
            yield number, name, separator, label


def _path_first(
    rows: Iterator[tuple[int, str, str, str]], source: str, finder: ImageFinder, *, settled: bool
) -> CellTable:
    """Return the columns `path` and `label` of a list. With `settled`, the user has said that it has no header."""
    paths, labels, lines, separators = [], [], array("q"), set()
    for number, name, separator, label in rows:
        paths.append(name)
        labels.append(label)
        lines.append(number)
        separators.add(separator)
    if not paths:
        raise DataError(f"{source}: the file names no images. Check that this is the list.")
    doubts = []
    if len(paths) > 1 and paths[0].isdigit() and not labels[0] and not paths[1].isdigit():
        is_count = paths[0].lstrip("0") == str(len(paths) - 1)
        if is_count or not finder.has(paths[0]):
            if not is_count and not settled:
                cause = f"line {lines[0]} was left out as a count of {paths[0]}, but {len(paths) - 1:,} rows follow."
                doubts.append(Doubt(cause, [({"header": False}, "reads the rows that follow")], left_out=True))
            del paths[0], labels[0], lines[0]
    separator = min(separators - {""}, default=" ")
    columns = {"path": Cells(source, "path", paths, lines), "label": Cells(source, "label", labels, lines)}
    columns["label"] = _tidied(columns["label"], separator)
    return CellTable(source, columns, separator, tuple(doubts))


def _data_rows(file: TextFile, separator: str, finder: ImageFinder) -> Iterator[NumberedRow]:
    """Yield the rows of a file without a header, less comments. Among spaces, a path may be several words."""
    with contextlib.closing(read_rows(file, separator)) as every:
        rows = (row for row in every if not _is_comment_row(row[1], finder))
        head = list(itertools.islice(rows, HEAD_ROWS))
        if len(head) > 1 and head[0][1][0].isdigit() and len(head[0][1]) == 1 < len(head[1][1]):
            del head[0]  # the count of the lines
        start = _path_start(head, finder) if separator == " " else None
        for number, cells in itertools.chain(head, rows):
            if start is not None and (stop := _path_stop(cells)) > start + 1:
                cells[start:stop] = [" ".join(cells[start:stop])]
            yield number, cells


def _path_stop(words: list[str]) -> int:
    return next((place + 1 for place, word in enumerate(words) if is_image_name(word)), 0)


def _path_start(head: list[NumberedRow], finder: ImageFinder) -> int | None:
    """Return the word at which the paths start, as the first file that is found shows."""
    for _, words in head:
        stop = _path_stop(words)
        for start in range(min(stop, HEAD_ROWS)):
            if finder.has(" ".join(words[start:stop])):
                return start
    return None


def _starts_with_paths(file: TextFile, finder: ImageFinder) -> bool:
    """Tell whether the lines read as a path and then labels. If no file is found either way, their looks decide."""
    names = [name for _, name, _, _ in itertools.islice(_parsed_lines(file, finder), HEAD_ROWS)]
    found = [name for name in names if finder.has(name)]
    if any(not name.isdigit() for name in found) or not names:
        return True
    head = list(itertools.islice(_data_rows(file, file.separator(), finder), HEAD_ROWS))
    evidence = first_image_row(head, finder)
    if evidence is None:
        return True
    cells, place = head[evidence[0]][1], evidence[1]
    if place == 0:
        return file.separator() != "|"
    # Otherwise the words before it may be the start of a missing file's name.
    return not (finder.has(cells[place]) or cells[0].isdigit() or file.separator() != " ")


def _tidied(labels: Cells, separator: str) -> Cells:
    """Return the labels without quotes, and with a tab between cells."""
    cell = re.compile(rf' *"((?:[^"]|"")*+)" *(?:{separator}|$)|([^{separator}]*+)(?:{separator}|$)')

    def tidy(text: str) -> str:
        if separator == " " or '"' not in text:
            unquoted = text[1:-1] if _QUOTED.fullmatch(text) else text
            return unquoted if separator == " " else unquoted.replace(separator, "\t")
        return "\t".join((quoted.replace('""', '"') or bare).strip() for quoted, bare in cell.findall(text)).rstrip()

    tidied = {text: tidy(text) for text in labels.distinct}
    return labels.with_values(list(map(tidied.__getitem__, labels.values)))


def _parent_name(path: str) -> str:
    name = path.replace("\\", "/").rpartition("/")[0].rpartition("/")[2]
    return "" if name in (".", "..") or is_split_name(name) else name


def _parent_labels(cells: Cells, classes: Classes | None, numbers: NumberReader) -> Column:
    return folder_labels(cells.distinct, cells.codes(), classes, cells.error)


def _written_labels(cells: Cells, classes: Classes | None, numbers: NumberReader) -> Column:
    """Return the column of labels, where each is a name, a number, or several numbers that make a vector."""
    if classes is None and all(map(is_image_name, cells.distinct)):
        raise cells.error(
            cells.distinct[0],
            "names a second image, not a class. Read it with kinds={'label': 'mask'} or kinds={'label': 'image'}, or "
            "keep the name with text='label'.",
        )
    several = next((text for text in cells.distinct if len(text.split()) > 1), None)
    if several is not None and is_numeric(cells.with_values(several.split())):
        return _vectors(cells, len(several.split()), classes, numbers)
    if several is not None and "\t" in several:
        error = cells.error(several, "is several cells, not all numbers. Add a first line that names the columns.")
        width = max(text.count("\t") for text in cells.distinct) + 2
        names = ["path", *(f"column_{place + 1}" for place in range(1, width))]
        raise with_choices(error, [({"header": names}, "gives a field for each column")])
    return label_column(cells, None if classes else numbers.read(cells, ids=False), classes)


def _vectors(cells: Cells, width: int, classes: Classes | None, numbers: NumberReader) -> Column:
    words: list[str] = []
    for text in cells.distinct:
        found = text.split()
        if len(found) != width or "\t\t" in text:
            raise cells.error(
                text,
                f"does not have {width} numbers, as other lines do. Correct it, or pass multilabel='label' if the "
                "numbers are tags.",
            )
        words += found
    if classes is not None and len(classes) != width:
        raise DataError(
            f"{cells.source}: each line has {width} numbers, but classes= has {len(classes):,}. Match them."
        )
    codes = cells.codes()
    lines = np.asarray(cells.lines)[np.unique(codes, return_index=True)[1]]
    flat = dataclasses.replace(cells, values=words, lines=np.repeat(lines, width).data)
    values = numbers.read(flat, ids=False)
    if values is None:
        word = next(word for word in flat.distinct if not is_numeric(flat.with_values([word, "0"])))
        raise flat.error(word, "is not a number like the others. Correct it, or pass multilabel='label' for tags.")
    kind = LabelsWithBlanks if has_blank_as_minus_one(flat, values) else MemoryColumn
    return kind(values[flat.codes()].reshape(-1, width)[codes], Field(values.dtype, (width,), classes=classes))


def _describe_paths(table: CellTable, finder: ImageFinder, request: Request[ListOptions]) -> Source:
    """Return the images in a list, with their paths, and labels from the lines or else from the images' folders."""
    paths, labels = table.columns.values()
    read_labels = _written_labels
    if not any(labels.distinct):
        read_labels = _parent_labels
        labels = labels.with_values(list(map(_parent_name, paths.values)))
    columns = {"path": paths, "label": labels} if any(labels.distinct) else {"path": paths}
    if request.options.path_column is None:
        request = request.with_options(path_column="path")
    return describe_cells(dataclasses.replace(table, columns=columns), finder, request, "list", read_labels)


def describe_file(file: TextFile, finder: ImageFinder, request: Request[ListOptions]) -> Source:
    """Return the images in a text file that has no header, or whose header the options give."""
    header, source = request.options.header, str(file.path)
    if isinstance(header, int) and header:
        separator = file.separator(header)
        with contextlib.closing(read_rows(file, separator, header)) as below:
            table = table_with_header(below, source, finder, separator, header)
        assert table is not None
        return describe_table(table, finder, request)
    names, settled = header if isinstance(header, Sequence) else None, header is not None
    if not names and request.options.separator is None and _starts_with_paths(file, finder):
        return _describe_paths(
            _path_first(_parsed_lines(file, finder), source, finder, settled=settled), finder, request
        )
    separator = file.separator()
    rows = _data_rows(file, separator, finder)
    head = list(itertools.islice(rows, HEAD_ROWS))
    rows = itertools.chain(head, rows)
    if names or (first_image_row(head, finder) or (0, 0))[1]:
        table = table_without_header(rows, source, finder, separator, names)
        return describe_cells(table, finder, request, "list", table_labels)
    gap = " " if separator == " " else "\t"
    parsed = ((number, cells[0], gap, gap.join(cells[1:]).rstrip()) for number, cells in rows)
    table = _path_first(parsed, source, finder, settled=settled)
    return _describe_paths(dataclasses.replace(table, separator=separator), finder, request)


def describe(location: Location, request: Request[ListOptions]) -> Source:
    """Return the images that a list names, with its other columns."""
    file = text_file(location, request.options)
    return describe_file(file, ImageFinder.beside(location, request.options.root), request)
