"""Reads the MDS shards of Mosaic's streaming library, as their `index.json` lists them. Nothing is unpickled.

This module finds the shards, `index` reads their entries, `shards` fetches samples, and `encodings` makes fields of
their columns. Of the formats, this package imports only `api`, `columns` and `layout`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence

from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.api import Location, MediaOptions, Request, paths_of
from batchwell.formats.layout.shard_formats import holds_files, source_of_shards, unclaimed_files
from batchwell.formats.layout.shards import folder_files
from batchwell.formats.layout.signatures import head_of
from batchwell.formats.mds.index import INDEX, ShardEntry, read_index
from batchwell.io.fetching import concurrently
from batchwell.io.paths import folder_in_store, is_file

Options = MediaOptions

# The name of a compressed shard goes on after that of the plain one.
_SHARD = re.compile(r"(.*\.mds)(\.\w+)?")
_INDEX_START = re.compile(rb'\s*\{\s*("version"\s*:\s*[0-9]+\s*,\s*)?"shards"\s*:\s*\[')


def _is_index(path: str) -> bool:
    return os.path.basename(path) == INDEX and is_file(path) and bool(_INDEX_START.match(head_of(path)))


def recognises(location: Location) -> bool:
    """Tell whether this is an index, a shard, or a folder with either."""
    path = str(location.path)
    if not location.is_folder():
        return location.is_file() and (bool(_SHARD.fullmatch(path)) or _is_index(path))
    return any(map(_SHARD.fullmatch, unclaimed_files(path))) or _is_index(os.path.join(path, INDEX))


def _unlisted(path: str) -> DataError:
    return DataError(
        f"{path}: no {INDEX} beside it or above it lists this as a shard, so its writer may not have finished. Fetch "
        "the index, or open a glob that leaves the file out."
    )


def _entry_of(path: str) -> ShardEntry:
    """Return what the nearest index says of a shard."""
    shard = _SHARD.fullmatch(path)
    child = path
    folder = os.path.dirname(path)
    while shard and folder != child:
        if _is_index(index := os.path.join(folder, INDEX)):
            if entry := read_index(index).get(shard[1]):
                return entry
            break
        child, folder = folder, os.path.dirname(folder)
    raise _unlisted(path)


def _entries_in(folder: str) -> list[ShardEntry]:
    """Return the shards of a folder's own index, or else of the highest ones below it."""
    if is_file(index := os.path.join(folder, INDEX)):
        return list(read_index(index).values())
    names = folder_files(folder, despite_images=True).others
    indexed = {os.path.dirname(name) for name in names if os.path.basename(name) == INDEX}

    def is_below_index(name: str) -> bool:
        return bool(parent := os.path.dirname(name)) and (parent in indexed or is_below_index(parent))

    for name in filter(_SHARD.fullmatch, names):
        if not is_below_index(name):
            raise _unlisted(os.path.join(folder, name))
    highest = [name for name in names if os.path.basename(name) == INDEX and not is_below_index(os.path.dirname(name))]
    paths = [os.path.join(folder, name) for name in highest]
    at_once = folder_in_store(folder)[0].files_at_once
    return [entry for index in concurrently(read_index, paths, at_once) for entry in index.values()]


def _entries_at(location: Location, path: str) -> list[ShardEntry]:
    if os.path.basename(path) == INDEX:
        return list(read_index(path).values())
    return _entries_in(path) if holds_files(location) else [_entry_of(path)]


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the samples of a folder, of an index or of one shard."""
    path = str(location.required_path())
    if request.file_set != "alone" and os.path.basename(path) == INDEX:
        raise DataError(
            f"{path}: this index may list the shards of the folders that are opened with it, whose rows would then "
            f"come twice. Open {os.path.dirname(path)!r} alone."
        )
    return describe_together([location], request)


def describe_together(locations: Sequence[Location], request: Request[Options]) -> Source:
    """Return the samples of some shards, each once, in the order given."""
    from batchwell.formats.mds.encodings import sample_columns
    from batchwell.formats.mds.shards import MdsShards

    paths = paths_of(locations)
    entries = {entry.plain.path: entry for listed in map(_entries_at, locations, paths) for entry in listed}

    def open_splits(splits: Mapping[str, list[str]]) -> Callable[[str], Table]:
        def table_of(split: str) -> Table:
            shards = MdsShards([entries[path] for path in splits[split]])
            return shards.table(sample_columns(shards, request))

        return table_of

    return source_of_shards(paths, list(entries), "mds", open_splits)
