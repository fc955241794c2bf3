"""Indexes the records of a file, keeps that index across runs, and makes their tables."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass

import h5py

from batchwell._native.arrays import Array
from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Choice, ambiguous
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Table
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.hdf5.categories import with_code_names
from batchwell.formats.hdf5.conventions import (
    warn_if_packed,
    with_images,
)
from batchwell.formats.hdf5.files import (
    LIBRARY_ERRORS,
    Hdf5File,
    bytes_of,
    find,
    parts_of,
)
from batchwell.formats.hdf5.omissions import Omissions
from batchwell.formats.hdf5.record_columns import (
    AttributeIndexer,
    RecordIndexer,
    attribute_column,
    pack_json,
    record_column,
    unpack_json,
)
from batchwell.formats.hdf5.record_groups import RecordGroups
from batchwell.formats.shared.array_layout import (
    Tables,
    resolve,
    short_names,
)
from batchwell.formats.shared.format import ImageOptions, Request
from batchwell.formats.shared.names import NodePath
from batchwell.io import index_cache
from batchwell.io.progress import progress

# Fewer records are indexed in hundredths of a second.
_FEWEST_CACHED_RECORDS = 256
_RECORDS_PER_UPDATE = 256
_INDEX_VERSION = 4


@dataclass(frozen=True)
class _FieldOrigin:
    """This is what a field takes from each record: the array at `path`, or an attribute of the node there."""

    path: NodePath
    attribute: str | None = None

    @property
    def suffix(self) -> str:
        return "".join(f"/{part}" for part in self.path)


_NAME = _FieldOrigin((), "")


def _record_names(records: RecordGroups) -> Column:
    """Return the field "@", which is each record's path below the group that all of its split share."""
    paths = map(parts_of, records.paths)
    return TextColumn(name for _, count in records.splits for name in short_names(list(itertools.islice(paths, count))))


class RecordCache:
    """This keeps indexes across runs, for one file and one way of finding its records."""

    def __init__(self, file: Hdf5File, finding: object) -> None:
        self._raw = file.raw
        self._finding = finding
        # What lies beside the records is kept with them, since finding it takes a survey of the file.
        self.beside = Omissions([], {})

    def _topic(self, *about: object) -> str:
        return json.dumps([_INDEX_VERSION, h5py.version.hdf5_version, self._finding, *about])

    def load(self, *about: object) -> dict[str, Array] | None:
        return None if self._raw is None else index_cache.load(self._raw, self._topic(*about))

    def save(self, index: dict[str, Array], *about: object) -> None:
        if self._raw is not None:
            index_cache.save(self._raw, self._topic(*about), index)

    def load_records(self) -> RecordGroups | None:
        kept = self.load()
        if kept is None:
            return None
        paths, splits, arrays = unpack_json(kept["records"])
        self.beside = Omissions(*unpack_json(kept["beside"]))
        return RecordGroups(paths, [(name, count) for name, count in splits], [tuple(path) for path in arrays])

    def save_records(self, records: RecordGroups) -> None:
        found = pack_json([records.paths, records.splits, records.arrays])
        self.save({"records": found, "beside": pack_json(dataclasses.astuple(self.beside))})


def _field_origins(
    where: str, root: h5py.File, records: RecordGroups, request: Request[ImageOptions]
) -> dict[str, _FieldOrigin]:
    names = short_names(records.arrays)
    if request.fields is None and not names:
        node = find(root, parts_of(records.paths[0]))
        if not node.attrs:
            raise DataError(f"{where}: the record {records.paths[0]!r} is empty. Check the pattern in records=.")
        choice: Choice = {"fields": [f"@{name}" for name in node.attrs]}, "their attributes"
        raise ambiguous(where, "the records hold no arrays.", [choice])
    origins = {}
    for name in request.fields or names:
        owner, marked, attribute = name.partition("@")
        if (path := resolve(name, names)) is not None:
            origins[name] = _FieldOrigin(path)
        elif marked:
            origins[name] = _FieldOrigin(resolve(owner, names) or parts_of(owner), attribute)
        else:
            attributes = [f"@{name}" for name in find(root, parts_of(records.paths[0])).attrs]
            raise ValueError(f"{where}: {unknown('field', name, [*names, *attributes])}")
        if "n" in request.axes.get(name, ""):
            raise ValueError(f"{where}: each record is one row, so the axes of {name!r} can have no n.")
    return origins


class _Indexing:
    """This is one pass over the records, for all the fields whose index is not in the cache."""

    def __init__(self, root: h5py.File, records: RecordGroups, origins: set[_FieldOrigin]) -> None:
        self.problems: dict[_FieldOrigin, str] = {}
        self.reaches_other_files = False
        self._root, self._own_name = root.id, h5py.h5f.get_name(root.id)
        indexers: dict[_FieldOrigin, RecordIndexer | AttributeIndexer] = {
            origin: AttributeIndexer() if origin.attribute is not None else RecordIndexer() for origin in origins
        }
        with progress(f"Indexing {root.filename}", len(records.paths)) as advance:
            for start in range(0, len(records.paths), _RECORDS_PER_UPDATE):
                paths = records.paths[start : start + _RECORDS_PER_UPDATE]
                for origin, indexer in indexers.items():
                    if origin not in self.problems:
                        self._add(paths, origin, indexer)
                advance(len(paths))
        self.indexes = {origin: indexer.finish() for origin, indexer in indexers.items() if origin not in self.problems}
        for origin, index in self.indexes.items():
            if origin.attribute is None:
                first = h5py.h5d.open(self._root, bytes_of(records.paths[0] + origin.suffix))
                self.reaches_other_files |= len(index["files"]) > 1 or h5py.h5f.get_name(first) != self._own_name

    def _add(self, paths: list[str], origin: _FieldOrigin, indexer: RecordIndexer | AttributeIndexer) -> None:
        suffix = origin.suffix
        for path in paths:
            try:
                if origin.attribute is None:
                    indexer.add(h5py.h5d.open(self._root, bytes_of(path + suffix)))
                else:
                    node = h5py.h5o.open(self._root, bytes_of(path + suffix))
                    self.reaches_other_files |= h5py.h5f.get_name(node) != self._own_name
                    indexer.add(h5py.HLObject(node).attrs[bytes_of(origin.attribute)])
            except LIBRARY_ERRORS as error:
                what = repr(path + suffix)
                what = what if origin.attribute is None else f"the attribute {origin.attribute!r} of {what}"
                cause = f"cannot be used: {error}" if isinstance(error, DataError) else "is missing or damaged"
                self.problems[origin] = f"{what} {cause.rstrip('.')}."
                return


def _refusal(
    where: str,
    origins: Mapping[str, _FieldOrigin],
    problems: Mapping[_FieldOrigin, str],
    request: Request[ImageOptions],
) -> DataError:
    failed = [name for name, origin in origins.items() if origin in problems]
    sound = [name for name in origins if name not in failed]
    cause = f"not every record gives {listing(failed)}: {problems[origins[failed[0]]]}"
    if sound and request.fields is None:
        return ambiguous(where, cause, [({"fields": sound}, "what every record has")])
    return DataError(f"{where}: {cause} Leave that out of fields=, or narrow the records with records=.")


def record_tables(
    file: Hdf5File, root: h5py.File, records: RecordGroups, cache: RecordCache, request: Request[ImageOptions]
) -> Tables:
    """Return the records' tables. Every array in the groups is a field, and so is any attribute that is asked for."""
    origins = _field_origins(file.name, root, records, request)
    kept = {origin: cache.load(origin.path, origin.attribute) for origin in origins.values() if origin != _NAME}
    indexes = {origin: index for origin, index in kept.items() if index is not None}
    if len(indexes) < len(kept):
        indexing = _Indexing(root, records, set(kept) - set(indexes))
        indexes |= indexing.indexes
        if len(records.paths) >= _FEWEST_CACHED_RECORDS and not indexing.reaches_other_files:
            cache.save_records(records)
            for origin, index in indexing.indexes.items():
                cache.save(index, origin.path, origin.attribute)
        if indexing.problems:
            raise _refusal(file.name, origins, indexing.problems, request)

    columns: dict[str, Column] = {}
    for name, origin in origins.items():
        if origin.attribute is not None:
            columns[name] = _record_names(records) if origin == _NAME else attribute_column(name, indexes[origin])
            continue
        suffix = origin.suffix
        paths = TextColumn(f"/{path}{suffix}" for path in records.paths)
        first = find(root, parts_of(paths.at(0)))
        warn_if_packed(file.name, paths.at(0), first)
        column = with_code_names(record_column(file, indexes[origin], paths), first)
        columns[name] = with_images(column, request, name)

    table, start = Table(columns), 0
    tables: Tables = {}
    for split, count in records.splits:
        # Each split counts its own rows: the file gives the records no common numbering.
        tables[split] = Table(table.take(range(start, start + count)).columns)
        start += count
    return tables
