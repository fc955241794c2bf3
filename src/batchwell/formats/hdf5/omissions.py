"""Finds what an HDF5 file holds that is not among its fields, or cannot be read, and makes the doubts about it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import h5py
import numpy as np

from batchwell.dataset.doubts import Choice, Doubt
from batchwell.formats.hdf5.conventions import default_row_axis, has_rows
from batchwell.formats.hdf5.elements import Element, UnsupportedType, describe_array
from batchwell.formats.hdf5.files import Hdf5Node, absolute, attribute, bytes_of, find, parts_of, text_of
from batchwell.formats.hdf5.record_groups import RecordGroups
from batchwell.formats.shared.array_layout import Tables
from batchwell.formats.shared.array_samples import FEW_SAMPLES, is_sample_name
from batchwell.formats.shared.left_out import is_metadata, left_out_cause, present_reading, reading_instead
from batchwell.formats.shared.names import NodePath, is_split_name
from batchwell.formats.shared.sparse import (
    COMPRESSED,
    COORDINATES,
    MATLAB,
    SparseMatrix,
    Unreadable,
    sparse_matrices,
    unreadable_note,
)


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


def pandas_stores(file: str, root: h5py.File, arrays: Sequence[Hdf5Node]) -> Iterator[Unreadable]:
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


def find_unreadable(file: str, root: h5py.File, arrays: Sequence[Hdf5Node]) -> list[Unreadable]:
    """Return the sparse matrices and pandas stores that some of `arrays` are parts of."""
    paths = dict.fromkeys(node.path for node in arrays if node.value.shape)
    matrices = (_sparse(file, root, one) for one in sparse_matrices(paths, COMPRESSED, MATLAB, COORDINATES))
    return [*filter(None, matrices), *pandas_stores(file, root, arrays)]


def skipped_members(path: NodePath, element: Element) -> Iterator[str]:
    """Yield the path of each member of a compound array that cannot be read, as it holds references or times."""
    yield from (absolute((*path, name)) for name in element.left_out)
    for name, member in element.members.items():
        yield from skipped_members((*path, name), member)


def cell_arrays(arrays: Sequence[Hdf5Node]) -> list[str]:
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


def _length(array: h5py.Dataset) -> int | None:
    """Return the number of rows that an absolute path alone would give, or None if it would be refused."""
    axis = default_row_axis(array)
    try:
        return None if axis is None or describe_array(array.id).left_out else int(array.shape[axis])
    except UnsupportedType:
        return None


@dataclass(frozen=True)
class Omissions:
    """These are the things that lie beside a file's records or Fuel's sources. The index cache keeps them as JSON."""

    names: list[str]
    lengths: dict[str, int]  # of those that an absolute path reads
    note: str = ""

    @classmethod
    def of(cls, file: str, root: h5py.File, arrays: Sequence[Hdf5Node], others: Sequence[str] = ()) -> Omissions:
        """Return those of `arrays` that hold data, and `others`, which are already names."""
        nodes = [
            node
            for node in arrays
            if has_rows(node.value)
            and not is_metadata(node.path, node.value.shape)
            # robomimic lists the names of records here.
            and not (node.path[:-1] == ("mask",) and h5py.check_string_dtype(node.value.dtype))
        ]
        unreadable = find_unreadable(file, root, arrays)
        parts = {path for one in unreadable for path in one.arrays}
        lengths = {absolute(n.path): rows for n in nodes if n.path not in parts and (rows := _length(n.value))}
        names = [*(absolute(node.path) for node in nodes), *cell_arrays(arrays), *others]
        return cls(names, lengths, unreadable_note(unreadable))

    def doubts(self, tables: Tables, rows: int | None = None) -> list[Doubt]:
        """Return the doubt about these, if any. An array with as many `rows` as there are records can join them."""
        if not self.names:
            return []
        choices = present_reading(tables)
        paired = {path[1:]: path for path, length in self.lengths.items() if length == rows}
        fields = list(next(iter(tables.values())).columns)
        if paired and len(choices) == 1 and paired.keys().isdisjoint(fields):
            choices.append(
                ({"fields": {name: name for name in fields} | paired}, "with those that have a row for each")
            )
        arrays = ((parts_of(path), length) for path, length in self.lengths.items())
        choices += reading_instead(arrays, absolute, None not in tables)
        return [Doubt(left_out_cause(self.names) + self.note, choices, left_out=True)]


def parts_of_one_sample(root: h5py.File, records: RecordGroups, beside: Omissions, tables: Tables) -> Doubt | None:
    """Return a doubt if a few numbered groups share an axis, as the arms or cameras of one recording do."""
    if len(records.paths) > FEW_SAMPLES * len(records.splits) or len(records.paths) < 2 or () in records.arrays:
        return None
    choices: list[Choice] = []
    start = 0
    for split, count in records.splits:
        groups, start = list(map(parts_of, records.paths[start : start + count])), start + count
        nodes = (Hdf5Node(group + path, find(root, group + path)) for group in groups for path in records.arrays)
        arrays = [node for node in nodes if isinstance(node.value, h5py.Dataset) and has_rows(node.value)]
        largest = max(arrays, key=lambda node: math.prod(node.value.shape), default=None)
        length = largest and _length(largest.value)
        inside = [node.path for node in arrays if _length(node.value) == length]
        if not length or length < 2 or count < 2 or not {path[: len(groups[0])] for path in inside} >= set(groups):
            return None
        outside = [parts_of(path) for path, rows in beside.lengths.items() if rows == length != count]
        outside = [path for path in outside if all(part == split for part in path if is_split_name(part))]
        if not outside and is_sample_name(groups[0][-1]):
            return None
        fields = {"/".join(path): absolute(path) for path in inside + outside}
        no_split: dict[str, object] = {} if None in tables else {"split": None}
        choices.append(({"fields": fields, **no_split}, f"{length:,} rows, with each group's arrays as fields"))
    cause = (
        f"each numbered group, such as {records.paths[0]!r}, is read as one row, but their arrays have one length, so "
        "they could be parts of the same rows."
    )
    cause += f" {left_out_cause(beside.names)}{beside.note}" if beside.names else ""
    return Doubt(cause, choices + present_reading(tables), left_out=bool(beside.names))
