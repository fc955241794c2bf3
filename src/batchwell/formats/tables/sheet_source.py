"""From the cells of a table or list to its fields and splits."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.shared.cells import Cells, Sheet
from batchwell.formats.shared.format import Request
from batchwell.formats.shared.images import image_files
from batchwell.formats.shared.labels import Classes, label_column
from batchwell.formats.shared.numbers import NumberReader
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.multilabel import flag_column, tag_column
from batchwell.formats.tables.options import TableOptions
from batchwell.formats.tables.path_column import find_path_column

# Makes a field of a column that is not text, tags or files.
LabelReader = Callable[[Cells, Classes | None, NumberReader], Column]


def table_labels(cells: Cells, classes: Classes | None, numbers: NumberReader) -> Column:
    return label_column(cells, None if classes else numbers.read(cells, ids=True), classes)


def _with_slashes(cells: Cells) -> Cells:
    return cells.with_values([text.replace("\\", "/") for text in cells.values])


def _splits(table: Table, cells: Cells) -> dict[str, Table]:
    if "" in cells.distinct:
        raise cells.error("", "names no split. Fill it in, or remove the row.")
    codes = cells.codes()
    rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return {name: table.take(some) for name, some in zip(cells.distinct, rows, strict=True)}


def describe_sheet(
    sheet: Sheet, finder: ImageFinder, request: Request, format_name: str, read_labels: LabelReader
) -> Source:
    options = TableOptions(sheet, request)
    numbers = NumberReader(sheet, request.options.decimal)
    path_column = options.path_column
    if path_column is None:
        others = {*options.files, *options.tags, options.split_column or ""}
        path_column = find_path_column(sheet, finder, others)
    classes = options.classes(path_column)
    paths = _with_slashes(sheet.columns[path_column])

    def field(name: str, cells: Cells) -> Column:
        if name == path_column:
            return TextColumn(paths.values)
        if name in options.files:
            return image_files(finder.root, finder.files(_with_slashes(cells)), request, name)
        if name in options.text:
            return TextColumn(cells.values)
        if name in options.tags:
            return tag_column(cells, classes.get(name))
        return read_labels(cells, classes.get(name), numbers)

    names = {name: "path" if name == path_column == "image" else name for name in sheet.columns}
    offered = ["image", *names.values(), *options.flags]
    clashes = [name for name in ("image", "path") if offered.count(name) > 1]
    if clashes:
        raise DataError(
            f"{sheet.source}: the column {clashes[0]!r} has the name of a field that is made from the images' column, "
            f"{path_column!r}. Rename it, or pass path_column={clashes[0]!r} if it names the images."
        )
    # A name in fields= that is not here is reported with all the choices, so they must all be made.
    everything = request.fields is None or not set(request.fields) <= set(offered)
    columns = {}
    if everything or request.wants("image"):
        columns["image"] = image_files(finder.root, finder.files(paths), request, "image")
    for name, cells in sheet.columns.items():
        if everything or request.wants(names[name]):
            columns[names[name]] = field(name, cells)
    for name, members in options.flags.items():
        columns[name] = flag_column([sheet.columns[member] for member in members])
    if options.split_column is None:
        return Source(sheet.source, format_name, Table(columns))
    return Source(sheet.source, format_name, splits=_splits(Table(columns), sheet.columns[options.split_column]))
