"""Reads Zarr stores of versions 2 and 3, in a folder or a zip. `layout` is the way in."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import dataclass
from typing import Literal

from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.shared.format import Location, Request, VariableOptions, option
from batchwell.formats.shared.names import is_left_by_tools
from batchwell.formats.zarr.metadata import FILE_NAMES
from batchwell.io.archives import ZipStore
from batchwell.io.local import LOCAL, local_file
from batchwell.io.store import Stamp, Store


@dataclass(frozen=True)
class Options(VariableOptions):
    """These are the options of Zarr stores."""

    records: str | None = option("Zarr: the groups that each hold a record, or '/'.", metavar="PATTERN")
    missing: Literal["fill"] | None = option(
        "Zarr: fill, if absent chunks are meant. Patterns: error or drop, for a file with no partner.", metavar="WHAT"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.records, str | None):
            raise TypeError(f"records must be a pattern of group names, such as 'data/*', not {self.records!r}.")


# Listing an archive takes long, and it is described just after it is recognised.
@functools.lru_cache(1)
def _zip_store(path: str, stamp: Stamp) -> ZipStore:
    return ZipStore(local_file(path))


def _top_in_zip(location: Location) -> tuple[ZipStore, str | None]:
    """Return an archive, and the folder in it where a Zarr store starts: its top, or the one folder there."""
    file = location.file()
    store, folder = _zip_store(file.path, file.stamp), file.path
    while True:
        entries = {entry.key.rpartition("/")[2]: entry for entry in store.list(folder)}
        if not entries.keys().isdisjoint(FILE_NAMES):
            return store, folder
        kept = [entry for name, entry in entries.items() if not is_left_by_tools(name)]
        if len(kept) != 1 or not kept[0].is_folder:
            return store, None
        folder = kept[0].key


def recognises(location: Location) -> bool:
    """Tell whether this is the folder of a Zarr array or group, or a zip of one."""
    path = location.path
    if path is None:
        return False
    if not location.is_file():
        return path.suffix == ".zarr" or any(os.path.isfile(path / mark) for mark in FILE_NAMES)
    if path.suffix == ".npz" or not location.starts_with(b"PK\x03\x04"):
        return False
    with contextlib.suppress(DataError):
        if _top_in_zip(location)[1] is not None:
            return True
    _zip_store.cache_clear()
    # A truncated archive has lost its list of members, but should still be reported as one.
    return path.name.endswith(".zarr.zip")


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the store's columns and splits."""
    from batchwell.formats.zarr.layout import describe_store
    from batchwell.formats.zarr.nodes import ZarrTree

    if location.path is None:
        raise TypeError(f"format='zarr' takes a path, not a {type(location.value).__name__}.")
    where = os.path.abspath(location.path)
    found: tuple[Store, str | None] = _top_in_zip(location) if location.is_file() else (LOCAL, where)
    _zip_store.cache_clear()
    tree = ZarrTree(found[0], where, found[1] or where, request.options.missing == "fill")
    return describe_store(tree, request, request.options.records)
