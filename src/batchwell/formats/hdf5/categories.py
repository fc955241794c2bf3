"""Finds the names of category codes, in HDF5's enumerations and AnnData's categoricals."""

from __future__ import annotations

import h5py

from batchwell.dataset.column import Column
from batchwell.dataset.schema import with_code_names
from batchwell.formats.columns.labels import MOST_CLASSES
from batchwell.formats.hdf5.files import attribute, find, innermost_type, text_of
from batchwell.formats.layout.names import NodePath, parts_of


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


def with_categories(column: Column, array: h5py.Dataset, member: NodePath = ()) -> Column:
    """Return `column`, which is `array` or its `member`, with the names of its codes if the file has any."""
    if column.field.dtype.kind not in "iu":
        return column
    stored = innermost_type(array, member)
    if stored.get_class() == h5py.h5t.ENUM:
        members = h5py.check_enum_dtype(stored.dtype) or {}
        return with_code_names(column, {code: text_of(name) for name, code in members.items()}) if members else column
    names = _categories(array, member)
    if isinstance(names, h5py.Dataset) and names.ndim == 1 and 0 < len(names) <= MOST_CLASSES:
        return with_code_names(column, dict(enumerate(map(text_of, names[()].tolist()))))
    return column
