"""Reads Zarr stores of versions 2 and 3, in a folder or an archive.

`nodes` finds the arrays and `metadata` parses each one's. `chunk_files` finds its chunks, `columns` and `decoding` read
them, and `layout` presents the store to the layout rules. The package imports `formats.columns`, `formats.layout` and
the core, but no other format.
"""

from __future__ import annotations

import contextlib
import importlib.util
from dataclasses import dataclass
from typing import Literal

from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.api import FieldLabelOptions, Location, MatrixOptions, Request, VariableOptions, option
from batchwell.formats.layout.names import is_left_by_tools
from batchwell.formats.zarr.metadata import FILE_NAMES
from batchwell.io import paths


@dataclass(frozen=True)
class Options(MatrixOptions, FieldLabelOptions, VariableOptions):
    """The options of Zarr stores."""

    records: str | None = option("Zarr: the groups that each hold a record, or '/'.", metavar="PATTERN")
    missing: Literal["error", "fill", "drop"] | None = option(
        "HDF5 and Zarr: error, fill or drop, for rows that have no stored chunk; fill for absent columns.",
        metavar="WHAT",
    )


def _top_in_archive(path: str) -> str | None:
    """Return the folder of an archive where a Zarr store starts: its top, or the one folder there."""
    store, folder = paths.folder_in_store(path)
    while True:
        entries = {entry.key.rpartition("/")[2]: entry for entry in store.list(folder)}
        if not entries.keys().isdisjoint(FILE_NAMES):
            return folder
        contents = [entry for name, entry in entries.items() if not is_left_by_tools(name)]
        if len(contents) != 1 or not contents[0].is_folder:
            return None
        folder = contents[0].key


def recognises(location: Location) -> bool:
    """Tell whether this is the folder of a Zarr array or group, or an archive of one."""
    path = location.path
    if path is None:
        return False
    if not location.is_file():
        return path.suffix == ".zarr" or any(paths.is_file(path / mark) for mark in FILE_NAMES)
    with contextlib.suppress(DataError):
        if location.is_folder() and _top_in_archive(str(path)) is not None:
            return True
    # A truncated archive has lost its list of members, but should still be reported as one.
    return path.name.endswith(".zarr.zip")


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the store's columns and splits."""
    from batchwell.formats.columns.categories import with_categories_in_order
    from batchwell.formats.layout.absent import without_absent_rows
    from batchwell.formats.layout.outline import outlining
    from batchwell.formats.zarr.layout import describe_store
    from batchwell.formats.zarr.nodes import ZarrTree

    path = location.required_path()
    if not location.is_folder():
        raise DataError(f"{path}: this is neither a folder nor an archive, as a Zarr store is. Check the path.")
    if importlib.util.find_spec("zarr") is None:
        raise ImportError(f"{path}: Zarr needs zarr-python. Install it with: pip install 'batchwell[zarr]'")
    store, where = paths.folder_in_store(path)
    top = _top_in_archive(where) if location.is_file() else None
    tree = ZarrTree(store, where, top or where)
    source = describe_store(tree, request)
    # If the chosen fields are beside the main one, their absent chunks are the fill value.
    if request.fields is None or not tree.has_larger_unread_array():
        with outlining(tree):
            source = without_absent_rows(source, request.options.missing)
    return with_categories_in_order(source, request.options.classes)
