"""Finds the names of category codes, in HDF5's enumerations and AnnData's categoricals, and applies `classes=`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.codes import Coded, coded
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.table import Source, Table
from batchwell.dataset.views import RowView, unwrap
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.columns.labels import BLANK, MOST_CLASSES, Classes, class_indices, parse_classes
from batchwell.formats.hdf5.files import attribute, find, text_of
from batchwell.formats.layout.names import NodePath, parts_of
from batchwell.io.context import ReadContext


def _categories(array: h5py.Dataset, member: NodePath) -> h5py.HLObject:
    """Return AnnData's list of names for these codes, from wherever its versions have kept that."""
    path = parts_of(text_of(array.name))
    if member:
        return find(array.file, ("uns", f"{member[0]}_categories")) if path in (("obs",), ("var",)) else None
    if path[-1:] == ("codes",) and text_of(attribute(array.parent, "encoding-type")) == "categorical":
        names = find(array.parent, ("categories",))
        return find(names, ("values",)) if isinstance(names, h5py.Group) else names
    reference = attribute(array, "categories")
    if not isinstance(reference, h5py.Reference):
        return None
    # Copying a group to another file breaks the reference, but keeps the list beside the codes.
    return find(array.parent, ("__categories", path[-1])) or (array.file[reference] if reference else None)


def with_code_names(column: Column, array: h5py.Dataset, member: NodePath = ()) -> Column:
    """Return `column`, which is `array` or its `member`, with the names of its codes if the file has any."""
    if column.field.dtype.kind not in "iu":
        return column
    stored = array.id.get_type()
    for name in member:
        stored = stored.get_member_type(stored.get_member_index(name.encode("utf-8", "surrogateescape")))
    while stored.get_class() in (h5py.h5t.ARRAY, h5py.h5t.VLEN):
        stored = stored.get_super()
    if stored.get_class() == h5py.h5t.ENUM:
        members = h5py.check_enum_dtype(stored.dtype) or {}
        return Coded(column, {code: text_of(name) for name, code in members.items()}) if members else column
    names = _categories(array, member)
    if isinstance(names, h5py.Dataset) and names.ndim == 1 and 0 < len(names) <= MOST_CLASSES:
        return Coded(column, dict(enumerate(map(text_of, names[()].tolist()))))
    return column


class _Recoded(Wrapper):
    """This gives each of the ascending `codes` its entry in `labels`. A code of -1 with no name stays a blank."""

    def __init__(self, base: Column, codes: list[int], labels: list[int]) -> None:
        super().__init__(base, dataclasses.replace(base.field, dtype=np.dtype(np.int64)))
        self._codes, self._labels = np.array(codes), np.array(labels, np.int64)

    def _labels_of(self, codes: Array, rows: Rows) -> Array:
        places = np.minimum(np.searchsorted(self._codes, codes), len(self._codes) - 1)
        named = self._codes[places] == codes
        if len(strays := np.argwhere(~named & (codes != BLANK))):
            row = int(rows[strays[0][0] if len(rows) > 1 else 0])
            raise DataError(f"{self.locate(row)}: the code {codes[tuple(strays[0])]} has no name. Correct the file.")
        return np.where(named, self._labels[places], BLANK)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values = self.base.read(rows, context)
        if isinstance(values, np.ndarray):
            return self._labels_of(values, rows)
        return [self._labels_of(sample, rows[place : place + 1]) for place, sample in enumerate(values)]

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self._codes.tolist()} {self._labels.tolist()}"


def _names_of(column: Column) -> Mapping[int, str]:
    codes = coded(column)
    return dict(enumerate(column.field.classes or ())) if codes is None else codes.names


def _recoded(where: str, name: str, column: Column, classes: Classes) -> Column:
    def error(text: str, rest: str) -> DataError:
        return DataError(f"{where}: the class {text!r} of the field {name!r} {rest}")

    names, (base, rows) = _names_of(column), unwrap(column)
    labels, _ = class_indices(list(names.values()), classes, error)
    result = Coded(_Recoded(base, list(names), labels), dict(enumerate(classes)), chosen=True)
    return RowView(result, rows, dataclasses.replace(column.field, dtype=result.field.dtype, classes=classes))


def with_classes(source: Source, given: object) -> Source:
    """Return the source with its categories numbered as `given`, the value of `classes=`, lists them."""
    having = list(dict.fromkeys(n for table in source.tables() for n, one in table.columns.items() if _names_of(one)))
    if not having:
        raise ValueError(f"{source.name}: no field has named categories for classes= to number. Leave it out.")
    if not isinstance(given, Mapping):
        if len(having) > 1:
            raise ValueError(
                f"{source.name}: {listing(having)} have classes, so map each field to its own in classes=."
            )
        given = {having[0]: given}
    wanted = {name: parse_classes(classes) for name, classes in given.items()}
    for name in wanted:
        if name not in having:
            raise ValueError(f"{source.name}: {unknown('field with categories in classes=:', name, having)}")

    def recoded(table: Table) -> Table:
        own = {n: _recoded(source.name, n, one, wanted[n]) for n, one in table.columns.items() if n in wanted}
        return table.with_columns({**table.columns, **own})

    return source._with_tables(recoded)
