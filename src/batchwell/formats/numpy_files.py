"""Reads NumPy's .npy and .npz files, in either order and with the rows on any axis. Pickles are never loaded."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.column import Column, Region, Wrapper
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.rows import rows_of_runs
from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.api import Location, MatrixOptions, Request, option
from batchwell.formats.columns.arrays import TextOrMember
from batchwell.formats.columns.npy_arrays import (
    StoredArray,
    arrays_in_archive,
    is_array_member,
    read_header,
    stored_column,
)
from batchwell.formats.columns.npy_header import NPY_MAGIC
from batchwell.formats.layout.array_layout import UNNAMED, array_infos
from batchwell.formats.layout.evidence import ArrayInfo
from batchwell.formats.layout.names import NodePath, is_image_name, parts_of
from batchwell.formats.layout.tree_layout import describe_tree
from batchwell.formats.layout.tree_reader import TreeReader
from batchwell.formats.layout.trees import Group, MemoryTree, Node
from batchwell.io.archives import open_zip
from batchwell.io.context import ReadContext
from batchwell.io.store import FileObject

# `open` remembers the descriptions of many files, for as long as this stays the same.
LIBRARY_VERSION = np.__version__
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Options(MatrixOptions):
    """The options of NumPy files."""

    records: str | None = option("NumPy: '/' if each file is one record, or '*' if each array is.", metavar="PATTERN")
    along: Literal[0] | None = option("NumPy: 0 if the rows lie along each array's first axis.", metavar="DIMENSION")


def recognises(location: Location) -> bool:
    """Tell whether this is a .npy file, or an archive of them."""
    if location.path is None or not location.starts_with(b"PK"):
        return location.starts_with(NPY_MAGIC)
    # A truncated archive has lost its list of members, but should still be reported as one.
    if location.path.suffix.lower() == ".npz":
        return True
    with contextlib.suppress(DataError), open_zip(location.file()) as archive:
        # A zip of images opens as a folder, whatever arrays lie beside them.
        names = archive.namelist()
        return any(map(is_array_member, names)) and not any(map(is_image_name, names))
    return False


class _Array:
    """A stored array as a node of a tree."""

    def __init__(self, stored: StoredArray) -> None:
        self.stored, self.shape, self.dtype = stored, stored.header.shape, stored.header.dtype
        self.size = math.prod(self.shape)
        self.attrs: dict[str, object] = {}

    def __getitem__(self, whole: tuple[()]) -> Any:
        return np.asarray(stored_column(self.stored.as_record(), 0).read(np.zeros(1, np.int64), ReadContext()))[0]


def _tree_of(arrays: Sequence[StoredArray]) -> MemoryTree:
    """Put arrays in groups by the slashes in their names."""
    root = Group()
    # Shorter names come first, so that "x/mean" stays one name beside an array "x".
    for array in sorted(arrays, key=lambda array: array.name.count("/")):
        group = root
        path = list(parts_of(array.name)) or [UNNAMED]
        while len(path) > 1 and isinstance(group.children.setdefault(path[0], Group()), Group):
            group = group.children[path.pop(0)]
        group.children["/".join(path)] = _Array(array)
    return MemoryTree(root)


class _CompressedRuns(Wrapper):
    """A flat, compressed array, from which any number of runs are read in one pass."""

    def __init__(self, base: Column, array: StoredArray) -> None:
        super().__init__(base, base.field)
        self._array = array

    def _stream_runs(self, starts: Rows, runs: list[Array]) -> None:
        """Fill each of `runs` from its start. Two runs are the same or do not overlap, as are the rows of a matrix."""
        header, previous = self._array.header, None
        with self._array.inflated() as stream:
            for place in np.argsort(starts, kind="stable").tolist():
                run = runs[place]
                if len(run) and previous is not None and starts[previous] == starts[place]:
                    run[...] = runs[previous]
                elif len(run):
                    stream.seek(header.size + int(starts[place]) * header.dtype.itemsize)
                    if len(data := stream.read(run.nbytes)) < run.nbytes:
                        raise EOFError(f"the array {self._array.name!r} ends early")
                    run[...], previous = np.frombuffer(data, header.dtype), place
            while stream.read(_PIECE_BYTES):  # only the end of the member brings its checksum
                pass

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        runs = Ragged.of_lengths(context.empty((int(counts.sum()),), self.field.dtype), counts)
        with context.decoding():
            if (whole := self._array.inflated_at_once()) is not None:
                runs.values[...] = whole[rows_of_runs(starts, counts)]
            else:
                self._stream_runs(starts, runs.samples())
        context.bytes_read += self._array.stored_size
        context.bytes_decoded += self._array.header.data_size
        return runs


class _NumpyReader(TreeReader):
    format_name = "numpy"

    def __init__(self, where: str, arrays: Sequence[StoredArray], request: Request[Options]) -> None:
        super().__init__(where, _tree_of(arrays), request)
        # The members of a structured array share what is read for them.
        self._stored: dict[tuple[NodePath, int], Column] = {}

    def describe_array(self, node: Node, unread: list[str]) -> list[ArrayInfo]:
        if node.value.dtype.hasobject:
            return [ArrayInfo(node.path, node.value.shape, unusable="pickled Python objects")]
        return array_infos(node.path, node.value.shape, node.value.dtype)

    def rows_of(self, array: ArrayInfo, name: str) -> Column:
        path, axis = array.array_path, array.row_axis or 0
        if (path, axis) not in self._stored:
            self._stored[path, axis] = self._column(self.tree.find(path).stored, axis)
        return _with_text(self._stored[path, axis], array.member)

    def flat_array(self, path: NodePath) -> Column:
        column = super().flat_array(path)
        stored = self.tree.find(path).stored
        return _CompressedRuns(column, stored) if stored.offset is None else column

    def sample_of(self, node: Node, name: str) -> Column:
        return _with_text(self._column(node.value.stored.as_record(), 0), ())

    def _column(self, array: StoredArray, axis: int) -> Column:
        if array.header.dtype.hasobject:
            raise DataError(f"{self.where}: {array.name!r} holds pickled Python objects. Save it as numbers or text.")
        return stored_column(array, axis)


def _with_text(column: Column, member: NodePath) -> Column:
    return TextOrMember(column, member) if member or column.field.dtype.kind in "US" else column


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the file's columns and splits."""
    file = location.file()
    if location.starts_with(b"PK"):
        arrays = arrays_in_archive(file)
    else:
        header = read_header(file.path, FileObject(file).read, file.size)
        arrays = [StoredArray(file, UNNAMED, header, header.size)]
    return describe_tree(_NumpyReader(file.path, arrays, request))
