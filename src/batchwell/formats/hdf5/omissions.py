"""Finds what an HDF5 file holds that is not among its fields, or cannot be read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import h5py
import numpy as np

from batchwell.formats.hdf5.conventions import default_row_axis
from batchwell.formats.hdf5.elements import Element, UnsupportedType, describe_array
from batchwell.formats.hdf5.files import attribute, bytes_of, find, text_of
from batchwell.formats.layout.left_out import is_metadata
from batchwell.formats.layout.names import NodePath, absolute
from batchwell.formats.layout.sparse import (
    COMPRESSED,
    COORDINATES,
    MATLAB,
    SparseMatrix,
    Unreadable,
    sparse_matrices,
)
from batchwell.formats.layout.trees import Node


def _sparse(file: str, root: h5py.File, matrix: SparseMatrix) -> Unreadable | None:
    group, arrays = find(root, matrix.group), f"h5py.File({file!r})"
    if matrix.parts == MATLAB:
        rows = attribute(group, "MATLAB_sparse")
        shape = None if rows is None else (int(np.ravel(rows)[0]), len(find(root, matrix.path("jc"))) - 1)
        return matrix.unreadable("csc", arrays, repr(shape))
    stated = text_of(attribute(group, "encoding-type") or attribute(group, "h5sparse_format") or "")[:3]
    sizes = attribute(group, "shape"), attribute(group, "h5sparse_shape"), find(root, matrix.path("shape"))
    shapes = [tuple(np.asarray(one).tolist()) for one in sizes if getattr(one, "shape", None) == (2,)]
    own = shapes[0] if shapes else None
    if matrix.parts == COORDINATES:
        return matrix.unreadable("coo", arrays, repr(own)) if own else None
    if stated in ("csr", "csc"):
        return matrix.unreadable(stated, arrays, repr(own))
    if own and matrix.path("barcodes")[-1] in group:
        # 10x Genomics stores genes by cells, column by column, and a sample is a cell.
        return matrix.unreadable("csr", arrays, repr(own[::-1]))
    by_columns = own and own[0] != len(find(root, matrix.path("indptr"))) - 1
    return matrix.unreadable("csc" if by_columns else "csr", arrays, repr(own))


def pandas_stores(file: str, root: h5py.File, arrays: Sequence[Node]) -> Iterator[Unreadable]:
    """Yield each DataFrame or Series, unless it is a table that has every column under its own name."""
    seen: list[NodePath] = []
    for node in arrays:
        store = node.path[:-1]
        if node.path[-1] not in ("table", "axis0", "values") or any(store[: len(one)] == one for one in seen):
            continue
        if attribute(find(root, store), "pandas_type") is None:
            continue
        inside = frozenset(other.path for other in arrays if other.path[: len(store)] == store)
        if len(inside) > 1 or any(name.startswith("values_block_") for name in node.value.dtype.names or ()):
            seen.append(store)
            frame = f"pd.DataFrame(pd.read_hdf({file!r}, {absolute(store)!r}))"
            remedy = f"bw.from_arrays({{str(name): values.to_numpy() for name, values in {frame}.items()}})"
            yield Unreadable(f"the pandas store {absolute(store)!r}", inside, remedy)


def find_unreadable(file: str, root: h5py.File, arrays: Sequence[Node]) -> list[Unreadable]:
    """Return the sparse matrices and pandas stores that some of `arrays` are parts of."""
    paths = dict.fromkeys(node.path for node in arrays if node.value.shape)
    matrices = (_sparse(file, root, one) for one in sparse_matrices(paths, COMPRESSED, MATLAB, COORDINATES))
    return [*filter(None, matrices), *pandas_stores(file, root, arrays)]


def skipped_members(path: NodePath, element: Element) -> Iterator[str]:
    """Yield the path of each member of a compound array that cannot be read, as it holds references or times."""
    yield from (absolute((*path, name)) for name in element.left_out)
    for name, member in element.members.items():
        yield from skipped_members((*path, name), member)


def cell_arrays(arrays: Sequence[Node]) -> list[str]:
    """Return the paths of MATLAB's cell arrays, which unlike other references often are the data."""
    references = (node for node in arrays if node.value.id.get_type().get_class() == h5py.h5t.REFERENCE)
    return [
        absolute(node.path)
        for node in references
        if text_of(attribute(node.value, "MATLAB_class")) == "cell" and not is_metadata(node.path, node.value.shape)
    ]


def is_alias(root: h5py.File, path: NodePath) -> bool:
    """Tell whether a soft link leads to this node, which therefore has another name in the file."""
    links = (bytes_of("/".join(path[:depth])) for depth in range(1, len(path) + 1))
    return any(root.id.links.get_info(link).type == h5py.h5l.TYPE_SOFT for link in links)


def row_count(array: h5py.Dataset) -> int | None:
    """Return the number of rows that an absolute path alone would give, or None if it would be refused."""
    axis = default_row_axis(array)
    try:
        return None if axis is None or describe_array(array.id).left_out else int(array.shape[axis])
    except UnsupportedType:
        return None
