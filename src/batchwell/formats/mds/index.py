"""Reads an `index.json`, which lists shards with their files, their lengths and their columns."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from batchwell.errors import DataError
from batchwell.io.paths import is_within, listed_once, read_small
from batchwell.io.urls import normalised

INDEX = "index.json"
# The name of each of Mosaic's compressions in imagecodecs.
CODECS = {"br": "brotli", "bz2": "bz2", "gz": "gzip", "snappy": "snappy", "zstd": "zstd"}

_LARGEST_INDEX = 1 << 30
# Offsets within a shard have 32 bits.
_LARGEST_SHARD = 1 << 32


class ListedFile(NamedTuple):
    """A shard's file, with its size and its digests by algorithm."""

    path: str
    size: int
    hashes: dict[str, str]


class StoredColumn(NamedTuple):
    """One column of a shard. Its `size` is None if each sample says how many bytes it takes."""

    name: str
    encoding: str
    size: int | None


class ShardEntry(NamedTuple):
    """What an index says of one shard. One that has a `codec` may lie there `compressed`, `plain` or both."""

    length: int
    columns: tuple[StoredColumn, ...]
    plain: ListedFile
    compressed: ListedFile | None
    codec: str | None


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value <= _LARGEST_SHARD:
        raise ValueError(f"{value!r:.40} is not a count of at most {_LARGEST_SHARD:,}")
    return value


def _text(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"{value!r:.40} is not a name")
    return value


def _listed_file(folder: str, listed: dict[str, Any]) -> ListedFile:
    path = os.path.join(folder, _text(listed["basename"]))
    if not is_within(folder, path):
        raise ValueError(f"the shard {listed['basename']!r} lies outside the index's folder")
    return ListedFile(normalised(path), _count(listed["bytes"]), dict(listed.get("hashes") or {}))


def _entry(folder: str, shard: dict[str, Any]) -> ShardEntry:
    names, encodings, sizes = shard["column_names"], shard["column_encodings"], shard["column_sizes"]
    columns = tuple(
        StoredColumn(_text(name), _text(encoding), None if size is None else _count(size))
        for name, encoding, size in zip(names, encodings, sizes, strict=True)
    )
    if not columns or len(set(names)) < len(names):
        raise ValueError("a shard has no columns, or two of one name")
    # A level may follow the name, as in "zstd:7".
    compression = (shard.get("compression") or "").partition(":")[0]
    if compression and compression not in CODECS:
        raise ValueError(f"the compression {compression!r} is unknown")
    compressed = _listed_file(folder, shard["zip_data"]) if compression else None
    plain = _listed_file(folder, shard["raw_data"])
    if 4 * (_count(shard["samples"]) + 2) > plain.size:
        raise ValueError(f"{shard['samples']:,} samples do not fit in a shard of {plain.size:,} bytes")
    return ShardEntry(shard["samples"], columns, plain, compressed, CODECS.get(compression))


def _read(path: str) -> dict[str, ShardEntry]:
    text = read_small(path, _LARGEST_INDEX)
    try:
        index = json.loads(text)
        other_kinds = {(index["version"], shard["format"]) for shard in index["shards"]} - {(2, "mds")}
        entries = [] if other_kinds else [_entry(os.path.dirname(path), shard) for shard in index["shards"]]
        by_path = {entry.plain.path: entry for entry in entries}
        if len(by_path) < len(entries):
            raise ValueError("it lists a shard twice")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DataError(f"{path}: cannot read the index: {cause}. Restore the file from its source.") from error
    if other_kinds:
        version, kind = other_kinds.pop()
        raise DataError(
            f"{path}: it lists shards of the format {kind!r} in version {version!r}, and only version 2 of 'mds' is "
            "read. Write them again with MDSWriter."
        )
    return by_path


def read_index(path: str) -> dict[str, ShardEntry]:
    """Return the shards that an index lists, in order, by the paths of their plain files."""
    return listed_once((read_index, path), lambda: _read(path))
