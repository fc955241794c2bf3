"""Indexes the records of a file, caches that index across runs, and makes their columns."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping

import h5py

from batchwell._native.arrays import Array
from batchwell.dataset.column import Column
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.schema import settled
from batchwell.dataset.views import RowView, concatenate
from batchwell.errors import DataError, listing
from batchwell.formats.api import Request, VariableOptions
from batchwell.formats.columns.cf_decoding import CfEncoding, cf_decoded
from batchwell.formats.columns.json_arrays import pack_json, unpack_json
from batchwell.formats.hdf5.categories import with_categories
from batchwell.formats.hdf5.conventions import cf_encoding_of, with_booleans, with_frames, with_images
from batchwell.formats.hdf5.files import LIBRARY_ERRORS, Hdf5File, bytes_of, find
from batchwell.formats.hdf5.record_columns import attribute_column, record_column
from batchwell.formats.hdf5.record_index import AttributeIndexer, RecordIndexer
from batchwell.formats.layout.names import parts_of
from batchwell.formats.layout.record_fields import FieldOrigin
from batchwell.formats.layout.record_groups import RecordGroups
from batchwell.formats.layout.refusal import Refusal
from batchwell.io import index_cache
from batchwell.io.progress import progress

# Fewer records are indexed in hundredths of a second.
FEWEST_CACHED_RECORDS = 256
_RECORDS_PER_UPDATE = 256
_INDEX_VERSION = 6
_PROBED_RECORDS = 8


class RecordCache:
    """The entries in the index cache for one file, and for the way of finding its records that `search_key` names."""

    def __init__(self, file: Hdf5File, search_key: object) -> None:
        self._raw = file.raw
        self._search_key = search_key

    def _topic(self, *about: object) -> str:
        return json.dumps([_INDEX_VERSION, h5py.version.hdf5_version, self._search_key, *about])

    def load(self, *about: object) -> dict[str, Array] | None:
        return None if self._raw is None else index_cache.load(self._raw, self._topic(*about))

    def save(self, index: dict[str, Array], *about: object) -> None:
        if self._raw is not None:
            index_cache.save(self._raw, self._topic(*about), index)

    def load_records(self) -> RecordGroups | None:
        entry = self.load()
        if entry is None:
            return None
        paths, splits, arrays, beside, unread = unpack_json(entry["records"])
        return RecordGroups(paths, [(name, count) for name, count in splits], list(map(tuple, arrays)), beside, unread)

    def save_records(self, records: RecordGroups) -> None:
        self.save({"records": pack_json(list(vars(records).values()))})


class _Indexing:
    """Visits the records once, to index all the fields whose index is not in the cache."""

    def __init__(self, root: h5py.File, records: RecordGroups, origins: set[FieldOrigin]) -> None:
        self.problems: dict[FieldOrigin, str] = {}
        self.reaches_other_files = False
        self._root, self._file_name = root.id, h5py.h5f.get_name(root.id)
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
                self.reaches_other_files |= len(index["files"]) > 1 or h5py.h5f.get_name(first) != self._file_name

    def _add(self, paths: list[str], origin: FieldOrigin, indexer: RecordIndexer | AttributeIndexer) -> None:
        suffix = origin.suffix
        for path in paths:
            try:
                if origin.attribute is None:
                    indexer.add(h5py.h5d.open(self._root, bytes_of(path + suffix)))
                else:
                    node = h5py.h5o.open(self._root, bytes_of(path + suffix))
                    self.reaches_other_files |= h5py.h5f.get_name(node) != self._file_name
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
    usable = [name for name in origins if name not in failed]
    cause = f"not every record gives {listing(failed)}: {problems[origins[failed[0]]]}"
    if usable and request.fields is None:
        return Refusal(where, cause, [({"fields": usable}, "what every record has")])
    return DataError(f"{where}: {cause} Leave that out of fields=, or narrow the records with records=.")


def _decoded_records(where: str, root: h5py.File, column: Column, paths: TextColumn, unpack: bool | None) -> Column:
    """Decode each record by its own attributes. Unless that is asked for, a few must show that any has some."""

    def encoding_at(row: int) -> CfEncoding:
        return cf_encoding_of(find(root, parts_of(paths.at(row))), column.field.dtype)

    probes = range(0, len(paths), len(paths) // _PROBED_RECORDS + 1)
    if unpack is False or not (unpack or any(encoding_at(row) != CfEncoding(column.field.dtype) for row in probes)):
        return column
    encodings = map(encoding_at, range(len(paths)))
    runs = [(encoding, len(list(same))) for encoding, same in itertools.groupby(encodings)]
    if len(runs) == 1:
        return cf_decoded(column, where, paths.at(0), runs[0][0], unpack)
    parts, places, start = [], [], 0
    for encoding, count in runs:
        run = RowView(column, range(start, start + count), column.field)
        parts.append(cf_decoded(run, where, paths.at(start), encoding, unpack))
        places.append(f"{where}, {paths.at(start)}")
        start += count
    name = parts_of(paths.at(0))[-1]
    return concatenate(name, settled(name, parts, places), places)


def with_record_conventions(
    column: Column, model: h5py.Dataset, request: Request[VariableOptions], name: str
) -> Column:
    """Return whole arrays like `model` as the booleans, categories, images or frames that they stand for, if any."""
    column = with_categories(with_booleans(column, model), model)
    return with_frames(with_images(column, request, name), request, name)


def indexed_columns(
    file: Hdf5File,
    root: h5py.File,
    records: RecordGroups,
    origins: Mapping[str, FieldOrigin],
    cache: RecordCache,
    request: Request[VariableOptions],
) -> dict[str, Column]:
    """Return a column with a row for each record, for each field."""
    cached = {origin: cache.load(origin.path, origin.attribute) for origin in origins.values()}
    indexes = {origin: index for origin, index in cached.items() if index is not None}
    if len(indexes) < len(cached):
        indexing = _Indexing(root, records, set(cached) - set(indexes))
        indexes |= indexing.indexes
        if len(records.paths) >= FEWEST_CACHED_RECORDS and not indexing.reaches_other_files:
            cache.save_records(records)
            for origin, index in indexing.indexes.items():
                cache.save(index, origin.path, origin.attribute)
        if indexing.problems:
            raise _refusal(file.name, origins, indexing.problems, request)

    columns: dict[str, Column] = {}
    for name, origin in origins.items():
        if origin.attribute is not None:
            columns[name] = attribute_column(name, indexes[origin])
            continue
        suffix = origin.suffix
        paths = TextColumn(f"/{path}{suffix}" for path in records.paths)
        first = find(root, parts_of(paths.at(int(indexes[origin]["model"]))))
        column = with_record_conventions(record_column(file, indexes[origin], paths), first, request, name)
        columns[name] = _decoded_records(file.name, root, column, paths, request.options.unpack)
    return columns
