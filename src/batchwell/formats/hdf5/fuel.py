"""Fuel's layout: sources at the top of the file, and a table of splits."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import h5py
import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.rows import Selection, as_array
from batchwell.dataset.table import Table
from batchwell.dataset.views import RowView, unwrap, with_field
from batchwell.errors import DataError, unknown
from batchwell.formats.hdf5.columns import array_column
from batchwell.formats.hdf5.conventions import axes_of
from batchwell.formats.hdf5.encoded_images import with_images
from batchwell.formats.hdf5.fuel_shapes import axis_labels, with_shapes
from batchwell.formats.hdf5.fuel_table import Line, read_lines, rows_of, source_array
from batchwell.formats.hdf5.packed import Description, packed_column, read_descriptions
from batchwell.formats.hdf5.storage.handles import Hdf5File
from batchwell.formats.shared.array_layout import Tables
from batchwell.formats.shared.format import Request


def _field_names(packed: Mapping[str, Description], lines: Sequence[Line]) -> dict[str, str]:
    """Each source's field name, in the fields' order."""
    sources = {line.source for line in lines if line.available}
    names = {source: described.name for source, described in packed.items() if source in sources}
    return names | {source: source for source in sorted(sources - set(names))}


def _source_column(
    file: Hdf5File, array: h5py.Dataset, name: str, packed: Description | None, request: Request
) -> Column:
    """Every row of one source, as the field `name`."""
    if request.axes.get(name, "").find("n") > 0:
        raise ValueError(f"{file.name}: a Fuel source has its rows on the first axis. Take the n out of its axes.")
    column = with_shapes(file.name, array_column(file, array), array)
    if packed:
        return packed_column(file, array, column, packed, request)
    labels = axis_labels(array)[1:]
    if len(labels) == len(column.field.shape):
        column = with_field(column, dataclasses.replace(column.field, axes=axes_of(labels)))
    return with_images(column, request, name)


def _same(one: Selection, other: Selection) -> bool:
    if isinstance(one, range) and isinstance(other, range):
        return one == other
    return len(one) == len(other) and np.array_equal(as_array(one), as_array(other))


def _split_table(root: h5py.File, lines: Mapping[str, Line], columns: Mapping[str, Column]) -> Table:
    """`lines` has every source of the split, and `columns` the wanted ones, each by field name."""
    distinct: list[Selection] = []
    taken: dict[str, Column] = {}
    problem = None
    for name, line in lines.items():
        try:
            rows = rows_of(root, line)
        except DataError as error:
            rows = range(0)
            if name in columns:
                problem = problem or str(error)
        # Sources with the same rows share one array of them.
        distinct += [] if any(_same(rows, known) for known in distinct) else [rows]
        if name in columns:
            shared = next(known for known in distinct if _same(rows, known))
            taken[name] = RowView(unwrap(columns[name])[0], shared, columns[name].field)
    return Table(taken, origin=distinct[0] if len(distinct) == 1 else None, problem=problem)


def fuel_tables(file: Hdf5File, root: h5py.File, request: Request) -> Tables:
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
    tables: Tables = {}
    for split in dict.fromkeys(line.split for line in lines):
        own = {line.source: line for line in lines if line.split == split and line.available}
        wanted = {names[s]: column for s, column in columns.items() if s in own}
        tables[split] = _split_table(root, {names[s]: own[s] for s in names if s in own}, wanted)
    return tables
