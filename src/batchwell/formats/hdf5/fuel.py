"""Reads Fuel's layout: sources at the top of the file, a table of splits, and samples of varying shape."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.field import fixed_shape, stack
from batchwell.dataset.rows import Selection, as_array
from batchwell.dataset.table import Table
from batchwell.dataset.views import RowView, unwrap, with_field
from batchwell.errors import DataError, unknown
from batchwell.formats.api import MediaOptions, Request
from batchwell.formats.hdf5.categories import with_categories
from batchwell.formats.hdf5.columns import array_column
from batchwell.formats.hdf5.conventions import dimension_labels, row_scale, with_images
from batchwell.formats.hdf5.files import LIBRARY_ERRORS, Hdf5File, Hdf5Tree, attribute, bytes_of, find, text_of
from batchwell.formats.hdf5.packed import packed_column, with_groups, with_times
from batchwell.formats.hdf5.packed_format import PackedField, read_descriptions
from batchwell.formats.layout.array_layout import Tables
from batchwell.formats.layout.dimensions import axes_of
from batchwell.formats.layout.names import parts_of
from batchwell.formats.layout.row_lists import MOST_LISTED_ROWS, read_row_list
from batchwell.io.context import ReadContext

_COLUMNS = {"split": "SO", "source": "SO", "start": "iu", "stop": "iu"}


@dataclass(frozen=True)
class SplitLine:
    """One line of the split table: the rows of one source that are in one split."""

    split: str
    source: str
    start: int
    stop: int
    indices: h5py.Reference | None  # This list of rows overrides start and stop, unless the reference is null.
    available: bool
    comment: str = "."


def is_fuel(root: h5py.Group) -> bool:
    """Tell whether the file has a split table."""
    table = attribute(root, "split")
    members = (table.dtype.fields or {}) if isinstance(table, np.ndarray) and table.size else {}
    return all(name in members and members[name][0].kind in kinds for name, kinds in _COLUMNS.items())


def read_lines(root: h5py.Group) -> list[SplitLine]:
    """Return the lines of the split table."""
    table = root.attrs["split"].ravel()
    # The earliest files have no index lists.
    names = table.dtype.names
    return [
        SplitLine(
            text_of(row["split"]),
            text_of(row["source"]),
            int(row["start"]),
            int(row["stop"]),
            row["indices"] if "indices" in names else None,
            bool(row["available"]) if "available" in names else True,
        )
        for row in table
    ]


def split_array(lines: Sequence[SplitLine]) -> Array:
    """Return the split table that has these lines, as the value of a file's attribute "split"."""
    rows: list[tuple[Any, ...]] = []
    for line in lines:
        split, source, comment = map(bytes_of, (line.split, line.source, line.comment))
        rows.append((split, source, line.start, line.stop, line.indices or h5py.Reference(), line.available, comment))
    split_type, source_type, comment_type = (f"S{max([1, *(len(row[place]) for row in rows)])}" for place in (0, 1, 6))
    members = {"split": split_type, "source": source_type, "start": np.int64, "stop": np.int64}
    members |= {"indices": h5py.ref_dtype, "available": np.bool_, "comment": comment_type}
    return np.array(rows, list(members.items()))


def source_array(root: h5py.Group, source: str) -> h5py.Dataset:
    """Return the array that the split table calls `source`. Errors do not name the file."""
    array = find(root, parts_of(source))
    if not isinstance(array, h5py.Dataset) or not array.shape:
        raise DataError(
            f"the split table names the source {source!r}, but the file has no such array. Convert it again."
        )
    return array


def rows_of(root: h5py.Group, line: SplitLine) -> Selection:
    """Return the rows that a line takes from its source, in stored order. Errors do not name the file."""
    length = len(source_array(root, line.source))
    if line.indices:
        what = f"the index list of {line.source!r}"
        try:
            array = root[line.indices]
        except LIBRARY_ERRORS:
            array = None
        if not isinstance(array, h5py.Dataset):
            raise DataError(f"{what} is missing; copying nodes to another file breaks references. Convert it again.")
        return read_row_list(array, length, what)
    if not 0 <= line.start <= line.stop <= length:
        raise DataError(
            f"the split table gives {line.source!r} the rows {line.start:,} to {line.stop:,}, but it has {length:,}. "
            "Correct the table, or name the arrays by absolute paths to read every row."
        )
    return range(line.start, line.stop)


_MOST_AXES = 32


def axis_labels(array: h5py.Dataset) -> tuple[str, ...]:
    """Return a label, or "", for the axis of rows and for each axis of a sample."""
    scale = row_scale(array, "shape_labels")
    if scale is None or scale.ndim != 1 or len(scale) > _MOST_AXES:
        return dimension_labels(array)
    return dimension_labels(array) + tuple(map(text_of, scale[()]))


class _Reshaped(Wrapper):
    """Flat samples, given their recorded shapes."""

    def __init__(self, base: Column, shapes: Array) -> None:
        shape = tuple(int(sizes[0]) if len(sizes) and (sizes == sizes[0]).all() else None for sizes in shapes.T)
        super().__init__(base, dataclasses.replace(base.field, shape=shape))
        self._shapes = shapes

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        samples = []
        for row, flat, shape in zip(rows, self.base.read(rows, context), self._shapes[rows].tolist(), strict=True):
            if math.prod(shape) != flat.size or min(shape, default=0) < 0:
                raise DataError(
                    f"{self.locate(int(row))}: the sample has {flat.size:,} values, but its recorded shape is "
                    f"{tuple(shape)}. Convert the file again."
                )
            samples.append(flat.reshape(shape))
        return samples if fixed_shape(self.field) is None else stack(samples, context)

    def sizes_on_axis(self, axis: int) -> Rows:
        return self._shapes[:, axis].astype(np.int64)


def with_shapes(where: str, column: Column, array: h5py.Dataset) -> Column:
    """Return `column` with the shapes in its array's dimension scale "shapes", if there is one."""
    scale = row_scale(array, "shapes")
    if scale is None:
        return column
    fits = scale.ndim == 2 and scale.dtype.kind in "iu" and len(scale) == len(array) and scale.shape[1] <= _MOST_AXES
    if not fits or scale.size > MOST_LISTED_ROWS or column.field.shape != (None,):
        raise DataError(
            f"{where}: {text_of(array.name)!r} has a scale 'shapes', so it must hold one flat sample a row, and the "
            f"scale one row of integers for each. They are {array.shape} and {scale.shape}. Convert the file again."
        )
    return _Reshaped(column, scale[()])


def _field_names(packed: Mapping[str, PackedField], lines: Sequence[SplitLine]) -> dict[str, str]:
    """Return each source's field name, in the fields' order."""
    sources = {line.source for line in lines if line.available}
    names = {source: described.name for source, described in packed.items() if source in sources}
    return names | {source: source for source in sorted(sources - set(names))}


def _source_column(
    file: Hdf5File, array: h5py.Dataset, name: str, packed: PackedField | None, request: Request[MediaOptions]
) -> Column:
    """Return every row of one source, as the field `name`."""
    if request.axes.get(name, "").find("n") > 0:
        raise ValueError(f"{file.name}: a Fuel source has its rows on the first axis. Take the n out of its axes.")
    column = with_shapes(file.name, array_column(file, array), array)
    if packed:
        return packed_column(file, array, column, packed, request)
    column = with_categories(column, array)
    labels = axis_labels(array)[1:]
    if len(labels) == len(column.field.shape):
        column = with_field(column, dataclasses.replace(column.field, axes=axes_of(labels)))
    return with_images(column, request, name)


def _are_same_rows(first: Selection, second: Selection) -> bool:
    if isinstance(first, range) and isinstance(second, range):
        return first == second
    return len(first) == len(second) and np.array_equal(as_array(first), as_array(second))


def _split_table(root: h5py.File, lines: Mapping[str, SplitLine], columns: Mapping[str, Column]) -> Table:
    """Return one split's table. `lines` has all its sources, and `columns` the wanted ones, each by field name."""
    distinct: list[Selection] = []
    views: dict[str, Column] = {}
    problem = None
    for name, line in lines.items():
        try:
            rows = rows_of(root, line)
        except DataError as error:
            rows = range(0)
            if name in columns:
                problem = problem or str(error)
        # Sources with the same rows share one array of them.
        shared = next((known for known in distinct if _are_same_rows(rows, known)), None)
        if shared is None:
            shared = rows
            distinct.append(rows)
        if name in columns:
            views[name] = RowView(unwrap(columns[name])[0], shared, columns[name].field)
    return Table(views, origin=distinct[0] if len(distinct) == 1 else None, problem=problem)


def beside_sources(root: h5py.File) -> list[str]:
    """Return the paths of the arrays at the top of the file that the split table does not use."""
    lines, tree = read_lines(root), Hdf5Tree(root)
    others = set(tree.child_names(root)) - {line.source for line in lines if line.available}
    if not others:
        return []
    lists = set()
    for line in lines:
        if line.indices:
            with contextlib.suppress(*LIBRARY_ERRORS):
                lists.add(root[line.indices].id)
    arrays = {name: node for name in sorted(others) if isinstance(node := find(root, (name,)), h5py.Dataset)}
    return [f"/{name}" for name, array in arrays.items() if tree.holds_values(array) and array.id not in lists]


def fuel_tables(file: Hdf5File, root: h5py.File, request: Request[MediaOptions]) -> Tables:
    """Return a table for each split in the split table."""
    lines = read_lines(root)
    packed = read_descriptions(file.name, root)
    names = _field_names(packed, lines)
    for name in request.fields or ():
        if name not in names.values():
            raise ValueError(f"{file.name}: {unknown('field', name, names.values())}")
    columns = {}
    for source, name in names.items():
        if request.wants(name):
            try:
                array = source_array(root, source)
            except DataError as error:
                raise DataError(f"{file.name}: {error}") from None
            columns[source] = _source_column(file, array, name, packed.get(source), request)
    tables, lengths = {}, []
    for split in dict.fromkeys(line.split for line in lines):
        line_of = {line.source: line for line in lines if line.split == split and line.available}
        split_lines = {name: line_of[source] for source, name in names.items() if source in line_of}
        split_columns = {names[source]: column for source, column in columns.items() if source in line_of}
        tables[split] = _split_table(root, split_lines, split_columns)
        lengths.append(max((line.stop - line.start for line in line_of.values()), default=0))
    return dict(with_times(file.name, root, with_groups(file.name, root, tables, lengths), lengths).items())
