"""Reads HDF5 files in any layout, and writes packed files.

`layouts` presents a file to the layout rules. `columns` reads one array, straight from the file's bytes where it can
and otherwise through `h5py_reader`. The `record_*` modules read files with a group for each sample, and `fuel` and the
`packed*` modules Fuel's layout and our additions to it. The package imports `formats.columns`, `formats.layout` and
the core, but no other format.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import h5py

from batchwell.dataset.table import Source
from batchwell.formats.api import FieldLabelOptions, Location, MatrixOptions, Request, VariableOptions, option
from batchwell.io.paths import outer_store

# Describing a file is slow, so `open` remembers the descriptions of many, for as long as this stays the same.
LIBRARY_VERSION = h5py.__version__, h5py.version.hdf5_version


@dataclass(frozen=True)
class Options(MatrixOptions, FieldLabelOptions, VariableOptions):
    """The options of HDF5 files."""

    records: str | None = option(
        "The HDF5 or Zarr groups that each hold a record, as 'data/*'; or '/' if each file or store is one.",
        metavar="PATTERN",
    )
    missing: Literal["error", "fill", "drop"] | None = option(
        "HDF5 and Zarr: error, fill or drop, for rows that have no stored chunk; fill for absent columns.",
        metavar="WHAT",
    )


def recognises(location: Location) -> bool:
    """Tell whether this is an HDF5 file, by path or open."""
    if location.path is None:
        return isinstance(location.value, h5py.File)
    return bool(h5py.is_hdf5(location.path)) if location.path.is_file() else location.starts_with(b"\x89HDF\r\n")


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the file's columns and splits."""
    # Every source is shown to this format first, so the rest of it loads only for HDF5 files.
    from batchwell.formats.columns.categories import with_categories_in_order
    from batchwell.formats.hdf5.layouts import describe_file
    from batchwell.formats.hdf5.metadata_ahead import metadata_ahead
    from batchwell.formats.layout.absent import without_absent_rows

    source = location.value
    if not isinstance(source, Path | h5py.File):
        raise TypeError(f"format='hdf5' takes a path or an open h5py.File, not a {type(source).__name__}.")
    with metadata_ahead(location.file() if outer_store(source).reads_by_request and location.is_file() else None):
        described = without_absent_rows(describe_file(source, request), request.options.missing)
    return with_categories_in_order(described, request.options.classes)
