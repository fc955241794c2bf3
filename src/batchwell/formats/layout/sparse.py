"""Recognises the arrays that together are a sparse matrix, and so are not its rows."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from batchwell.formats.layout.names import NodePath

# The last part of each form is its mark. Coordinates could be any three columns, unless a shape lies beside them.
_FORMS = (
    ("data", "indices", "indptr"),
    ("data", "ir", "jc"),
    ("data", "shape", "row", "col"),
    ("data", "shape", "coords"),
    ("data", "shape", "offsets"),
)


def sparse_matrices(paths: Collection[NodePath]) -> Iterator[tuple[str, set[NodePath]]]:
    """Yield the name and the arrays of each sparse matrix. Their names may have a prefix, as in "adj_indptr"."""
    for path in paths:
        for parts in _FORMS:
            if path[-1].endswith(parts[-1]):
                group, prefix = path[:-1], path[-1].removesuffix(parts[-1])
                arrays = {(*group, prefix + part) for part in parts}
                if all(array in paths for array in arrays):
                    yield "/".join([*group, prefix]).strip("/_.") or "/", {*arrays, (*group, f"{prefix}shape")}
