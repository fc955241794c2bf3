"""Reads NumPy's .npy and .npz files, in either order and with the rows on any axis. Pickles are never loaded."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

from batchwell.dataset.column import Column
from batchwell.dataset.doubts import ambiguous
from batchwell.dataset.table import Source
from batchwell.errors import DataError, unknown
from batchwell.formats.api import Location, Request, option
from batchwell.formats.columns.arrays import TextOrMember
from batchwell.formats.columns.npy_arrays import (
    MAGIC,
    NpyHeader,
    StoredArray,
    arrays_in_archive,
    is_array_member,
    read_header,
    stored_column,
)
from batchwell.formats.layout.array_layout import (
    UNNAMED,
    ArrayInfo,
    ArrayLayout,
    array_infos,
    resolve,
    short_names,
    source_of_tables,
)
from batchwell.formats.layout.array_samples import matched_tables
from batchwell.formats.layout.file_records import RECORD_NAME, WHOLE_FILE, file_record
from batchwell.formats.layout.names import NodePath, is_image_name
from batchwell.formats.layout.sparse import sparse_in_npz
from batchwell.io.archives import open_zip
from batchwell.io.store import FileObject


@dataclass(frozen=True)
class Options:
    """These are the options of NumPy files."""

    records: str | None = option("NumPy: '/' if each file is one record, or '*' if each array is.", metavar="PATTERN")

    def __post_init__(self) -> None:
        if not isinstance(self.records, str | None):
            raise TypeError(f"records must be '/' or a pattern of array names, such as '*', not {self.records!r}.")


def recognises(location: Location) -> bool:
    """Tell whether this is a .npy file, or an archive of them."""
    if location.path is None or not location.starts_with(b"PK"):
        return location.starts_with(MAGIC)
    with contextlib.suppress(DataError), open_zip(location.file()) as archive:
        # A zip of images opens as a folder, whatever arrays lie beside them.
        names = archive.namelist()
        if any(map(is_array_member, names)) and not any(map(is_image_name, names)):
            return True
    # A truncated archive has lost its list of members, but should still be reported as one.
    return location.path.suffix.lower() == ".npz"


def _infos(path: NodePath, header: NpyHeader) -> list[ArrayInfo]:
    if header.dtype.hasobject:
        return [ArrayInfo(path, header.shape, unusable="pickled Python objects")]
    return array_infos(path, header.shape, header.dtype)


def _as_record(
    where: str, infos: list[ArrayInfo], request: Request[Options], column: Callable[[ArrayInfo, str, int], Column]
) -> Source:
    by_path = {info.path: info for info in infos}
    names = short_names(by_path)

    def named(name: str) -> Column:
        if (path := resolve(name, names)) is None:
            raise DataError(f"{where}: this file lacks a field. {unknown('field', name, [*names, RECORD_NAME])}")
        if unusable := by_path[path].unusable:
            raise DataError(f"{where}: the array {name!r} holds {unusable}. Save it as numbers or text.")
        return column(by_path[path], name, 0)

    return file_record(where, "numpy", list(names), request, named)


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the file's columns and splits."""
    if location.path is None:
        raise TypeError(
            f"format='numpy' takes a path, not a {type(location.value).__name__}. Use batchwell.from_arrays."
        )
    if not location.is_file():
        raise DataError(f"{location.path}: not a file. Pass a .npy or .npz file, or a glob of them.")
    file = location.file()
    if location.starts_with(b"PK"):
        found = arrays_in_archive(file)
    else:
        header = read_header(file.path, FileObject(file).read, file.size)
        found = [StoredArray(file, UNNAMED, header, header.size)]
    if request.options.records:
        found = [array.as_record() for array in found]
    arrays = {tuple(array.name.split("/")): array for array in found if array.header.shape}
    if not arrays:
        cause = "the file holds no arrays of rows. Scalars are skipped, unless each file is one record."
        raise ambiguous(file.path, cause, [({"records": WHOLE_FILE}, "a row for each file")] if found else [])
    infos = [info for path, array in arrays.items() for info in _infos(path, array.header)]

    # The members of a structured array share what is read for them.
    @functools.cache
    def whole(path: NodePath, axis: int) -> Column:
        return stored_column(arrays[path], axis)

    def column(info: ArrayInfo, name: str, axis: int) -> Column:
        stored = whole(info.array_path, axis)
        return TextOrMember(stored, info.member) if info.member or stored.field.dtype.kind in "US" else stored

    def one_row(info: ArrayInfo) -> Column:
        if info.unusable:
            raise DataError(f"{file.path}: {'/'.join(info.path)!r} holds {info.unusable}. Save it as numbers or text.")
        return column(info, UNNAMED, 0)

    if request.options.records == WHOLE_FILE:
        return _as_record(file.path, infos, request, column)
    if pattern := request.options.records:
        by_path = {info.path: info for info in infos}
        tables = matched_tables(file.path, by_path, pattern, request.fields, lambda path: one_row(by_path[path]))
        return source_of_tables(file.path, "numpy", tables)
    sparse = sparse_in_npz(file.path, {tuple(array.name.split("/")): array for array in found})
    return ArrayLayout(file.path, infos, request, unreadable=sparse).source("numpy", column)
