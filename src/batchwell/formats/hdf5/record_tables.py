"""Indexes the records of a file, keeps that index across runs, and makes their tables."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Mapping

import h5py

from batchwell._native.arrays import Array
from batchwell.dataset.column import Column
from batchwell.dataset.doubts import ambiguous
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.views import RowView, concatenate
from batchwell.errors import DataError, listing
from batchwell.formats.api import Request, VariableOptions
from batchwell.formats.columns.cf_decoding import with_packing
from batchwell.formats.hdf5.categories import with_code_names
from batchwell.formats.hdf5.conventions import packing_of, with_frames, with_images
from batchwell.formats.hdf5.files import LIBRARY_ERRORS, Hdf5File, Hdf5Tree, bytes_of, find
from batchwell.formats.hdf5.record_columns import attribute_column, record_column
from batchwell.formats.hdf5.record_index import AttributeIndexer, RecordIndexer, pack_json, unpack_json
from batchwell.formats.layout.array_layout import (
    Tables,
)
from batchwell.formats.layout.left_out import Omissions
from batchwell.formats.layout.names import parts_of
from batchwell.formats.layout.record_fields import OWN_NAME, FieldOrigin, field_origins, record_names, split_records
from batchwell.formats.layout.record_groups import RecordGroups
from batchwell.io import index_cache
from batchwell.io.progress import progress

# Fewer records are indexed in hundredths of a second.
_FEWEST_CACHED_RECORDS = 256
_RECORDS_PER_UPDATE = 256
_INDEX_VERSION = 5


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


class _Indexing:
    """This is one pass over the records, for all the fields whose index is not in the cache."""

    def __init__(self, root: h5py.File, records: RecordGroups, origins: set[FieldOrigin]) -> None:
        self.problems: dict[FieldOrigin, str] = {}
        self.reaches_other_files = False
        self._root, self._own_name = root.id, h5py.h5f.get_name(root.id)
        indexers: dict[FieldOrigin, RecordIndexer | AttributeIndexer] = {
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

    def _add(self, paths: list[str], origin: FieldOrigin, indexer: RecordIndexer | AttributeIndexer) -> None:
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
    origins: Mapping[str, FieldOrigin],
    problems: Mapping[FieldOrigin, str],
    request: Request[VariableOptions],
) -> DataError:
    failed = [name for name, origin in origins.items() if origin in problems]
    sound = [name for name in origins if name not in failed]
    cause = f"not every record gives {listing(failed)}: {problems[origins[failed[0]]]}"
    if sound and request.fields is None:
        return ambiguous(where, cause, [({"fields": sound}, "what every record has")])
    return DataError(f"{where}: {cause} Leave that out of fields=, or narrow the records with records=.")


def _with_packings(where: str, root: h5py.File, column: Column, paths: TextColumn, unpack: bool | None) -> Column:
    """Unpack each record by its own attributes. Unless that is asked for, only the first is looked at."""
    rows = range(len(paths) if unpack else 1)
    packings = (packing_of(find(root, parts_of(paths.at(row))), column.field.dtype) for row in rows)
    runs = [(packing, len(list(same))) for packing, same in itertools.groupby(packings)]
    if len(runs) == 1:
        return with_packing(column, where, paths.at(0), runs[0][0], unpack)
    parts, places, start = [], [], 0
    for packing, count in runs:
        own = RowView(column, range(start, start + count), column.field)
        parts.append(with_packing(own, where, paths.at(start), packing, unpack))
        places.append(f"{where}, {paths.at(start)}")
        start += count
    return concatenate(parts_of(paths.at(0))[-1], parts, places)


def record_tables(
    file: Hdf5File, root: h5py.File, records: RecordGroups, cache: RecordCache, request: Request[VariableOptions]
) -> Tables:
    """Return the records' tables. Every array in the groups is a field, and so is any attribute that is asked for."""
    origins = field_origins(file.name, Hdf5Tree(root), records, request)
    kept = {origin: cache.load(origin.path, origin.attribute) for origin in origins.values() if origin != OWN_NAME}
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
            columns[name] = record_names(records) if origin == OWN_NAME else attribute_column(name, indexes[origin])
            continue
        suffix = origin.suffix
        paths = TextColumn(f"/{path}{suffix}" for path in records.paths)
        first = find(root, parts_of(paths.at(0)))
        column = with_code_names(record_column(file, indexes[origin], paths), first)
        column = with_frames(with_images(column, request, name), request, name)
        columns[name] = _with_packings(file.name, root, column, paths, request.options.unpack)

    return split_records(records, columns)
