"""Reads list files, which have a line for each image, with its path and then any labels."""

from __future__ import annotations

import dataclasses
import re
from array import array
from pathlib import Path

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.field import Field
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.shared.format import Location, Request
from batchwell.formats.shared.labels import Classes, folder_labels
from batchwell.formats.shared.names import IMAGE_EXTENSIONS, is_image_name, is_split_name
from batchwell.formats.tables.cells import Cells, CellTable, NumberReader, is_numeric, label_column
from batchwell.formats.tables.source import ImageFinder, ListOptions, describe_cells
from batchwell.formats.tables.text_file import first_lines, read_lines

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
    """Tell whether `location` is text whose first line starts with an image's name."""
    lines = first_lines(location)
    return bool(lines) and lines[0].lstrip()[0] not in "#{[<" and is_image_name(_parse(lines[0].strip())[0])


def _read(path: Path) -> CellTable:
    paths, labels, lines, separators = [], [], array("q"), set()
    for number, line in enumerate(read_lines(path), 1):
        name, separator, label = _parse(line.strip())
        if separator:
            separators.add(separator)
            label = label.rstrip(separator + " ")
        is_comment = line[:1] == "#" and (line[1:2] == " " or not is_image_name(name))
        if (name or label) and not is_comment:
            paths.append(name)
            labels.append(label)
            lines.append(number)
    if len(paths) > 1 and paths[0].isdigit() and not labels[0] and not paths[1].isdigit():
        del paths[0], labels[0], lines[0]  # the count of the lines
    if not paths:
        raise DataError(f"{path}: the file names no images. Check that this is the list.")
    separator = min(separators, default=" ")
    columns = {"path": Cells(str(path), "path", paths, lines), "label": Cells(str(path), "label", labels, lines)}
    columns["label"] = _tidied(columns["label"], separator)
    return CellTable(str(path), columns, separator)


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
        raise cells.error(several, "is several cells, not all numbers. Add a first line that names the columns.")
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
    return MemoryColumn(values[flat.codes()].reshape(-1, width)[codes], Field(values.dtype, (width,), classes=classes))


def describe(location: Location, request: Request[ListOptions]) -> Source:
    """Return the images in a list, with their paths, and labels from the lines or else from the images' folders."""
    if location.path is None or not first_lines(location):
        raise DataError(
            f"{location.value}: this is empty or not a text file. Leave format= out to have the format found."
        )
    finder = ImageFinder.beside(location, request.options.root)
    table = _read(location.path)
    paths, labels = table.columns.values()
    read_labels = _written_labels
    if not any(labels.distinct):
        read_labels = _parent_labels
        labels = labels.with_values(list(map(_parent_name, paths.values)))
    columns = {"path": paths, "label": labels} if any(labels.distinct) else {"path": paths}
    if request.options.path_column is None:
        request = request.with_options(path_column="path")
    return describe_cells(dataclasses.replace(table, columns=columns), finder, request, "list", read_labels)
