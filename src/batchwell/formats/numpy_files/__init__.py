"""NumPy's .npy and .npz files. Pickled arrays are never loaded."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchwell.dataset.column import Column
from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.numpy_files.columns import part_column, whole_column
from batchwell.formats.numpy_files.header import MAGIC, Header
from batchwell.formats.numpy_files.streams import array_in_file, arrays_in_archive, is_array_member, member_names
from batchwell.formats.shared.array_layout import UNNAMED, ArrayInfo, ArrayLayout, entries_for, source_of_tables
from batchwell.formats.shared.format import Location, Request
from batchwell.formats.shared.split_names import Parts
from batchwell.io.local import local_file


@dataclass(frozen=True)
class Options:
    """NumPy files have no options."""


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(MAGIC))


def recognises(location: Location) -> bool:
    source: Any = location.value
    if not isinstance(source, Path) or not source.is_file():
        return False
    start = _start(source)
    if start.startswith(b"PK"):
        with contextlib.suppress(DataError):
            if any(map(is_array_member, member_names(local_file(source)))):
                return True
        # A truncated archive has lost its list of members, but should still be reported as one.
        return source.suffix.lower() == ".npz"
    return start == MAGIC


def _entries(path: Parts, header: Header) -> list[ArrayInfo]:
    if header.dtype.hasobject:
        return [ArrayInfo(path, header.shape, unusable="pickled Python objects")]
    return entries_for(path, header.shape, header.dtype)


def describe(location: Location, request: Request) -> Source:
    source: Any = location.value
    if not isinstance(source, Path):
        raise TypeError(f"format='numpy' takes a path, not a {type(source).__name__}. Use batchwell.from_arrays.")
    if not source.is_file():
        raise DataError(f"{source}: not a file. Pass a .npy or .npz file, or a glob of them.")
    file = local_file(source)
    found = arrays_in_archive(file) if _start(source).startswith(b"PK") else [array_in_file(file, UNNAMED)]
    arrays = {tuple(array.name.split("/")): array for array in found if array.header.shape}
    if not arrays:
        raise DataError(f"{file.path}: the file holds no arrays of rows. Scalars are skipped; save arrays instead.")
    entries = [entry for path, array in arrays.items() for entry in _entries(path, array.header)]

    # The members of a structured array share what is read for them.
    @functools.cache
    def whole(path: Parts, axis: int) -> Column:
        return whole_column(arrays[path], axis)

    def column(entry: ArrayInfo, name: str, axis: int) -> Column:
        return part_column(whole(entry.array_path, axis), entry.member)

    return source_of_tables(file.path, "numpy", ArrayLayout(file.path, entries, request).tables(column))
