"""Recognises the arrays that together are one sparse matrix, which cannot be read, and spells the way round."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from batchwell.formats.layout.names import NodePath


@dataclass(frozen=True)
class Unreadable:
    """This is something whose `arrays` are not its rows. `remedy` is Python that opens it by way of another library."""

    what: str
    arrays: frozenset[NodePath]
    remedy: str


@dataclass(frozen=True)
class SparseMatrix:
    """A sparse matrix is the arrays of `group` that are called `prefix` and then one of `parts`."""

    group: NodePath
    prefix: str
    parts: tuple[str, ...]  # in the order in which SciPy takes them

    def path(self, part: str) -> NodePath:
        return (*self.group, self.prefix + part)

    def unreadable(self, kind: str, arrays: str, shape: str) -> Unreadable:
        """Describe the matrix. `arrays` is Python for the open file, and `shape` for the matrix's shape."""
        first, *others = (f"{arrays}[{'/'.join(self.path(part))!r}][()]" for part in self.parts)
        rest = f"({', '.join(others)})" if kind == "coo" else ", ".join(others)
        return self.loaded_by(f"scipy.sparse.{kind}_matrix(({first}, {rest}), shape={shape})")

    def loaded_by(self, code: str) -> Unreadable:
        """Describe the matrix that the Python in `code` loads."""
        name = "/".join([*self.group, self.prefix]).strip("/_.")
        return Unreadable(
            f"the sparse matrix {name!r}" if name else "the file's sparse matrix",
            frozenset(map(self.path, (*self.parts, "shape"))),
            f"bw.from_arrays({{'x': {code}.toarray()}})",
        )


COMPRESSED, MATLAB, COORDINATES = ("data", "indices", "indptr"), ("data", "ir", "jc"), ("data", "row", "col")


def sparse_matrices(paths: Collection[NodePath], *forms: tuple[str, ...]) -> Iterator[SparseMatrix]:
    """Yield each set of arrays that is named as one of `forms`, with any prefix, such as "adj_indptr"."""
    for path in paths:
        for parts in forms:
            if path[-1].endswith(parts[-1]):
                matrix = SparseMatrix(path[:-1], path[-1].removesuffix(parts[-1]), parts)
                if all(matrix.path(part) in paths for part in parts):
                    yield matrix


def sparse_in_npz(file: str, paths: Collection[NodePath]) -> list[Unreadable]:
    """Return the matrix that scipy.sparse.save_npz wrote, or those whose parts were saved one by one."""
    found, arrays = [], f"np.load({file!r})"
    for matrix in sparse_matrices(paths, COMPRESSED, COORDINATES, ("data", "coords"), ("data", "offsets")):
        has_shape = matrix.path("shape") in paths
        if has_shape and matrix.path("format") == ("format",) and ("format",) in paths:
            found.append(matrix.loaded_by(f"scipy.sparse.load_npz({file!r})"))
        elif matrix.parts == COMPRESSED or (has_shape and matrix.parts == COORDINATES):
            shape = f"tuple({arrays}[{'/'.join(matrix.path('shape'))!r}])" if has_shape else "None"
            found.append(matrix.unreadable("csr" if matrix.parts == COMPRESSED else "coo", arrays, shape))
    return found


def unreadable_note(found: Collection[Unreadable]) -> str:
    """Return sentences that name what cannot be read, and the way round for the first. They start with a space."""
    if not found:
        return ""
    first, *others = found
    more = f", nor {', '.join(other.what for other in others[:3])}" if others else ""
    more += f" and {len(others) - 3:,} more" if len(others) > 3 else ""
    return (
        f" Batchwell cannot read {first.what}{more}: the arrays stored there are not its rows and columns. "
        f"To load it into memory, use `{first.remedy}`."
    )
