"""Recognises the arrays that together are a sparse matrix, and works out whether it is stored by rows."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.formats.layout.names import NodePath
from batchwell.formats.layout.trees import Tree, as_text

_COMPRESSED = ("data", "indices", "indptr")
# The last part of each form is its mark. Coordinates could be any three columns, unless a shape lies beside them.
_FORMS = (
    _COMPRESSED,
    ("data", "ir", "jc"),
    ("data", "shape", "row", "col"),
    ("data", "shape", "coords"),
    ("data", "shape", "offsets"),
)
# What 10x Genomics keeps of each gene in versions 3 and 2 of its files. The first of each identifies the gene.
_TENX_GENES = (("features", "id"), ("genes",))
_TENX_DESCRIPTIONS = ("features", "genes", "gene_names")


@dataclass(frozen=True)
class SparseLayout:
    """A sparse matrix whose arrays lie in `group`, under names that start with `prefix`, as in "adj_indptr"."""

    group: NodePath
    prefix: str
    parts: tuple[str, ...]
    # The rows and the columns, if the file tells them.
    shape: tuple[int, int] | None
    # SciPy's name for the way in which it is stored, such as "csr", if that is known.
    format: str | None
    # The array that names the columns of a 10x file.
    gene_ids: NodePath | None = None

    @property
    def path(self) -> NodePath:
        """The path by which the matrix is a field."""
        if name := self.prefix.strip("_."):
            return (*self.group, name)
        return (*self.group, "X") if self.gene_ids else self.group or ("data",)

    def part(self, name: str) -> NodePath:
        """Return the path of one of its arrays."""
        return (*self.group, self.prefix + name)

    def holds(self, path: NodePath) -> bool:
        """Tell whether an array is one of the matrix's, or describes its columns."""
        if self.gene_ids and any(path[: len(self.group) + 1] == (*self.group, name) for name in _TENX_DESCRIPTIONS):
            return True
        return path in map(self.part, (*self.parts, "shape"))

    @property
    def is_by_rows(self) -> bool:
        """Whether each row is a run of its arrays, so that it can be read."""
        return self.format == "csr" and self.shape is not None and self.parts == _COMPRESSED


def _small_array(tree: Tree, path: NodePath) -> Any:
    array = tree.find(path)
    return array[()] if tree.is_array(array) and array.shape in ((), (1,), (2,)) else None


def _shape(value: Any) -> tuple[int, int] | None:
    sizes = np.asarray(value, object).tolist()
    is_valid = isinstance(sizes, list) and len(sizes) == 2 and all(type(size) is int and size >= 0 for size in sizes)
    return (sizes[0], sizes[1]) if is_valid else None


def _described(tree: Tree, group: NodePath, prefix: str, parts: tuple[str, ...]) -> SparseLayout:
    """Return the layout of a matrix, from whatever AnnData, h5sparse, SciPy or 10x Genomics say beside its arrays."""
    node, shape, stored_as = tree.find(group), None, ""
    if not prefix:
        shape = _shape(tree.attribute(node, "shape")) or _shape(tree.attribute(node, "h5sparse_shape"))
        stored_as = tree.text(node, "encoding-type").removesuffix("_matrix") or tree.text(node, "h5sparse_format")
    shape = shape or _shape(_small_array(tree, (*group, f"{prefix}shape")))
    if not stored_as and (word := _small_array(tree, (*group, f"{prefix}format"))) is not None:
        stored_as = as_text(np.ravel(word)[0])
    if stored_as or parts != _COMPRESSED or shape is None:
        return SparseLayout(group, prefix, parts, shape, stored_as or None)
    if not prefix and tree.has((*group, "barcodes")):
        # It is CSC with a column for each cell, which is CSR with a row for each.
        gene_ids = next(((*group, *path) for path in _TENX_GENES if tree.has((*group, *path))), None)
        return SparseLayout(group, prefix, parts, shape[::-1], "csr", gene_ids)
    # Where nothing names the format, the number of offsets tells it, unless the matrix is square.
    offsets = tree.find((*group, f"{prefix}indptr")).shape
    formats = [name for name, size in zip(("csr", "csc"), shape, strict=True) if offsets == (size + 1,)]
    return SparseLayout(group, prefix, parts, shape, formats[0] if len(formats) == 1 else None)


def sparse_matrices(tree: Tree, paths: Collection[NodePath]) -> Iterator[SparseLayout]:
    """Yield the sparse matrices among the arrays at `paths`."""
    for path in paths:
        for parts in _FORMS:
            if path[-1].endswith(parts[-1]):
                group, prefix = path[:-1], path[-1].removesuffix(parts[-1])
                if all((*group, prefix + part) in paths for part in parts):
                    yield _described(tree, group, prefix, parts)


def matrix_in_group(tree: Tree, group: NodePath) -> SparseLayout | None:
    """Return the matrix that a group is, if it is one."""
    has_parts = all(tree.is_array(tree.find((*group, part))) for part in _COMPRESSED)
    return _described(tree, group, "", _COMPRESSED) if has_parts else None


def how_to_convert(matrix: SparseLayout, where: str, format_name: str, is_anndata: bool) -> str:
    """Say why a matrix cannot be read by rows, with the line that converts it if its writer is known."""
    name, path = "/".join(matrix.path), matrix.path
    stored_as = f"in the format {matrix.format.upper():.20}" if matrix.format not in (None, "csr") else None
    unknown = "whose shape and format the file does not tell"
    cause = f"{name!r} is a sparse matrix {stored_as or unknown}, so it cannot be read by rows."
    if format_name == "numpy" and stored_as and not (matrix.group or matrix.prefix):
        return f"{cause} Convert it: `scipy.sparse.save_npz('csr.npz', scipy.sparse.load_npz({where!r}).tocsr())`."
    is_whole_slot = len(path) == (1 if path[0] == "X" else 2)  # as are X, raw/X and layers/counts
    if not (is_anndata and stored_as and is_whole_slot):
        return f"{cause} Load it with SciPy or the library that wrote it, and pass it to batchwell.from_arrays."
    store = f"zarr.open_group(zarr.storage.ZipStore({where!r}), mode='r')" if where.endswith(".zip") else repr(where)
    read = f"anndata.read_h5ad({where!r})" if format_name == "hdf5" else f"anndata.read_zarr({store})"
    if path[0] == "raw":
        change = "raw = a.raw.to_adata(); raw.X = raw.X.tocsr(); a.raw = raw"
    else:
        target = "a.X" if path[0] == "X" else f"a.{path[0]}[{path[1]!r}]"
        change = f"{target} = {target}.tocsr()"
    return f"{cause} Convert it: `a = {read}; {change}; a.write_h5ad('csr.h5ad')`."
