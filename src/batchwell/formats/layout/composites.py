"""Makes one field of the arrays that hold it between them: a sparse matrix, a categorical, or values with a mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.column import Column
from batchwell.dataset.csr import CsrMatrix
from batchwell.dataset.field import is_text
from batchwell.dataset.matrices import ColumnNames, column_names
from batchwell.dataset.nullable import Nullable
from batchwell.dataset.schema import as_labels
from batchwell.dataset.sparse import sparse_column
from batchwell.errors import DataError
from batchwell.formats.layout.absent import has_gaps
from batchwell.formats.layout.names import NodePath, absolute, parts_of
from batchwell.formats.layout.sparse import SparseLayout
from batchwell.formats.layout.trees import Tree, as_text

# Names and offsets are read whole while opening, and a small file can claim any number.
_MOST_NAMES, _MOST_ROWS = 1 << 24, 1 << 30
_DAMAGED = "The file is damaged or unfinished; restore it from its source."
# AnnData's `encoding-type` of the groups that are a column of a table, with the array that has a value for each row.
_TABLE_COLUMNS = {
    "categorical": "codes",
    "nullable-integer": "values",
    "nullable-boolean": "values",
    "nullable-string-array": "values",
}

# Gives the column of the flat array at a path.
FlatReader: TypeAlias = Callable[[NodePath], Column]


def _texts(values: Array) -> tuple[str, ...]:
    items = values.tolist()
    if set(map(type, items)) == {bytes}:
        names = ColumnNames(b"\0".join([*items, b""]).decode("utf-8", "surrogateescape"))
        if len(names) == len(items):
            return names
    return column_names([as_text(item) for item in items])


def names_at(where: str, tree: Tree, path: NodePath) -> tuple[str, ...] | None:
    """Return as text a list of names, or the index of one of AnnData's tables. Return None if there is neither."""
    node = tree.find(path)
    if tree.is_group(node) and (index := tree.text(node, "_index")):
        node = tree.below(node, parts_of(index))
    if tree.is_group(node) and tree.text(node, "encoding-type") == "categorical":
        categories = names_at(where, tree, (*path, *parts_of(index), "categories"))
        codes = tree.below(node, ("codes",))
        if categories is None or not tree.is_array(codes) or len(codes.shape or ()) != 1 or codes.size > _MOST_NAMES:
            return None
        by_code = dict(enumerate(categories))
        return column_names([by_code.get(code, "") for code in codes[()].tolist()])
    if tree.is_group(node):
        node = tree.below(node, ("values",))
    if not tree.is_array(node) or len(node.shape or ()) != 1:
        return None
    if node.size > _MOST_NAMES:
        raise DataError(
            f"{where}: {absolute(path)!r} has {node.size:,} names, over the limit of {_MOST_NAMES:,}. Leave the field "
            "that it describes out of fields=."
        )
    values = np.asarray(node[()])
    # Before version 0.7, a table was a compound array that starts with its index.
    return _texts(values[values.dtype.names[0]] if values.dtype.names else values)


def matrix_column(where: str, tree: Tree, layout: SparseLayout, flat: FlatReader, fills_gaps: bool) -> Column:
    """Return the rows of a matrix that `is_by_rows`. With `fills_gaps`, a chunk that is absent is no error."""
    assert layout.shape is not None
    height, width = layout.shape
    where = f"{where}, {absolute(layout.path)}"
    if height > _MOST_ROWS:
        raise DataError(f"{where}: it has {height:,} rows, over the limit of {_MOST_ROWS:,}. Save it as several files.")
    shapes = {part: tree.find(layout.part(part)).shape for part in layout.parts}
    if shapes["indptr"] != (height + 1,) or any(len(shape or ()) != 1 for shape in shapes.values()):
        raise DataError(
            f"{where}: a matrix of {height:,} rows needs three flat arrays, with {height + 1:,} offsets in 'indptr', "
            f"but their shapes are {shapes}. {_DAMAGED}"
        )
    values, indices, offsets = (flat(layout.part(part)) for part in ("data", "indices", "indptr"))
    refuses_gaps = not fills_gaps and (has_gaps(values) or has_gaps(indices))
    if offsets.field.dtype.kind not in "iu" or offsets.field.shape:
        raise DataError(f"{where}: 'indptr' must hold whole numbers, not {offsets.field.dtype}. {_DAMAGED}")
    matrix = CsrMatrix(where, values, indices, np.asarray(tree.find(layout.part("indptr"))[()]), width, refuses_gaps)
    # Without their first chunk the offsets still rise, but give one row the entries of all those before it.
    if has_gaps(offsets) and (row := int(np.searchsorted(matrix.offsets, 1)) - 1) < height:
        is_absent = offsets.unwritten_rows(np.array([row]))
        if matrix.offsets[row + 1] > width and is_absent is not None and is_absent.any():
            raise DataError(f"{where}, row {row}: the offsets up to it have no stored chunk. {_DAMAGED}")
    return sparse_column(matrix)


def values_of_table_column(tree: Tree, path: NodePath) -> NodePath | None:
    """If a group is a categorical or a nullable column, return the path of its array that has the rows."""
    group = tree.find(path)
    name = _TABLE_COLUMNS.get(tree.text(group, "encoding-type")) if tree.is_group(group) else None
    if name is None:
        return None
    values = tree.below(group, (name,))
    return (*path, name) if tree.is_array(values) and len(values.shape or ()) == 1 else None


def table_column(where: str, tree: Tree, values_path: NodePath, flat: FlatReader) -> Column:
    """Return a categorical as labels, or a nullable column with its blanks, given `values_of_table_column`."""
    path, values = values_path[:-1], flat(values_path)
    kind = values.field.dtype.kind if not values.field.shape else ""
    if values_path[-1] == "codes":
        classes = names_at(where, tree, (*path, "categories"))
        if classes is None or kind not in ("i", "u"):
            raise DataError(f"{where}: {absolute(path)!r} lacks its categories, or whole codes for them. {_DAMAGED}")
        return as_labels(values, tuple(classes))
    mask = tree.find((*path, "mask"))
    has_mask = tree.is_array(mask) and mask.shape == (len(values),) and mask.dtype.kind in "biu"
    if not has_mask or not (is_text(values.field) or kind in ("b", "i", "u", "f")):
        raise DataError(f"{where}: {absolute(path)!r} needs a value and a mark in 'mask' for each row. {_DAMAGED}")
    return Nullable(values, flat((*path, "mask")))
