"""Reads HDF5 files in any layout. `layouts` is the way in, and `columns` says how one array is read."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import h5py

from batchwell.dataset.table import Source
from batchwell.formats.api import FieldLabelOptions, Location, Request, TreeNode, VariableOptions, option
from batchwell.formats.layout.file_records import WHOLE_FILE
from batchwell.io.urls import is_url

# Describing a file is slow, so `open` remembers the descriptions of many, for as long as this stays the same.
_LIBRARY = h5py.__version__, h5py.version.hdf5_version


@dataclass(frozen=True)
class Options(FieldLabelOptions, VariableOptions):
    """The options of HDF5 files."""

    records: str | None = option(
        "The HDF5 or Zarr groups that each hold a record, as 'data/*'; or '/' if each file or store is one.",
        metavar="PATTERN",
    )
    missing: Literal["error", "fill", "drop"] | None = option(
        "HDF5 and Zarr: error, fill or drop, for rows that have no stored chunk.", metavar="WHAT"
    )


def recognises(location: Location) -> bool:
    """Tell whether this is an HDF5 file, by path or open."""
    if location.path is None:
        return isinstance(location.value, h5py.File)
    return bool(h5py.is_hdf5(location.path)) if location.path.is_file() else location.starts_with(b"\x89HDF\r\n")


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the file's columns and splits."""
    # Every source is shown to this format first, so the rest of it loads only for HDF5 files.
    from batchwell.formats.hdf5.categories import with_classes
    from batchwell.formats.hdf5.file_records import describe_record
    from batchwell.formats.hdf5.layouts import describe_file
    from batchwell.formats.hdf5.metadata_ahead import metadata_ahead
    from batchwell.formats.layout.absent import without_absent_rows

    source, pattern = location.value, request.options.records
    if not isinstance(source, Path | h5py.File):
        raise TypeError(f"format='hdf5' takes a path or an open h5py.File, not a {type(source).__name__}.")
    if not isinstance(pattern, str | None):
        raise TypeError(f"records must be a pattern of group names, such as 'data/*', not {pattern!r}.")
    with metadata_ahead(location.file() if is_url(source) and location.is_file() else None):
        found = describe_record(source, request) if pattern == WHOLE_FILE else describe_file(source, request, pattern)
    found = without_absent_rows(found, request.options.missing)
    return found if request.options.classes is None else with_classes(found, request.options.classes)


def outline(location: Location) -> tuple[list[TreeNode], bool]:
    """Return the top of the file's tree, and whether that is all of it."""
    from batchwell.formats.hdf5.tree import list_tree

    return list_tree(str(location.path))
