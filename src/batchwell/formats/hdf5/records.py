"""A group for each record: every array in the groups is a field, and so is any attribute that is asked for."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import h5py

from batchwell._native.arrays import Array
from batchwell.dataset.column import Column
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Table
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.hdf5.columns.records import RecordIndexer, record_column
from batchwell.formats.hdf5.conventions import warn_if_packed
from batchwell.formats.hdf5.encoded_images import with_images
from batchwell.formats.hdf5.nodes import H5PY_ERRORS, bytes_of, find, parts_of
from batchwell.formats.hdf5.record_attributes import AttributeIndexer, attribute_column, pack_json, unpack_json
from batchwell.formats.hdf5.record_groups import Records
from batchwell.formats.hdf5.storage.handles import Hdf5File
from batchwell.formats.shared.ambiguity import ambiguous
from batchwell.formats.shared.array_layout import Tables, resolve, short_names
from batchwell.formats.shared.format import Request
from batchwell.formats.shared.split_names import Parts
from batchwell.io import index_cache
from batchwell.io.progress import progress

# Fewer records are indexed in hundredths of a second.
FEWEST_CACHED_RECORDS = 256
_PROGRESS_STEP = 256

Index = dict[str, Array]


@dataclass(frozen=True)
class _Part:
    """What a field takes from each record: the array at `path`, or an attribute of the node there."""

    path: Parts
    attribute: str | None = None

    @property
    def suffix(self) -> str:
        return "".join(f"/{part}" for part in self.path)


class RecordCache:
    """What is kept across runs for one file and one way of finding its records."""

    def __init__(self, file: Hdf5File, finding: Any) -> None:
        self._raw = file.raw
        self._finding = finding

    def _topic(self, *about: Any) -> str:
        return json.dumps([h5py.version.hdf5_version, self._finding, *about])

    def load(self, *about: Any) -> Index | None:
        return None if self._raw is None else index_cache.load(self._raw, self._topic(*about))

    def save(self, index: Index, *about: Any) -> None:
        if self._raw is not None:
            index_cache.save(self._raw, self._topic(*about), index)

    def load_records(self) -> Records | None:
        kept = self.load()
        if kept is None:
            return None
        paths, splits, arrays = unpack_json(kept["records"])
        return Records(paths, [(name, count) for name, count in splits], [tuple(path) for path in arrays])

    def save_records(self, records: Records) -> None:
        self.save({"records": pack_json([records.paths, records.splits, records.arrays])})


def _parts(where: str, root: h5py.File, records: Records, request: Request) -> dict[str, _Part]:
    names = short_names(records.arrays)
    if request.fields is None and not names:
        node = find(root, parts_of(records.paths[0]))
        if not node.attrs:
            raise DataError(f"{where}: the record {records.paths[0]!r} is empty. Check the pattern in records=.")
        choice = {"fields": [f"@{name}" for name in node.attrs]}, "their attributes"
        raise ambiguous(where, "the records hold no arrays.", [choice])
    parts = {}
    for name in request.fields or names:
        owner, marked, attribute = name.partition("@")
        if (path := resolve(name, names)) is not None:
            parts[name] = _Part(path)
        elif marked:
            parts[name] = _Part(resolve(owner, names) or parts_of(owner), attribute)
        else:
            attributes = [f"@{name}" for name in find(root, parts_of(records.paths[0])).attrs]
            raise ValueError(f"{where}: {unknown('field', name, [*names, *attributes])}")
        if "n" in request.axes.get(name, ""):
            raise ValueError(f"{where}: each record is one row, so the axes of {name!r} can have no n.")
    return parts


class _Indexing:
    """One pass over the records, for all the parts that are not in the cache."""

    def __init__(self, root: h5py.File, records: Records, parts: set[_Part]) -> None:
        self.problems: dict[_Part, str] = {}
        self.reaches_other_files = False
        self._root, self._own_name = root.id, h5py.h5f.get_name(root.id)
        indexers = {part: AttributeIndexer() if part.attribute is not None else RecordIndexer() for part in parts}
        with progress(f"Indexing {root.filename}", len(records.paths)) as advance:
            for start in range(0, len(records.paths), _PROGRESS_STEP):
                paths = records.paths[start : start + _PROGRESS_STEP]
                for part, indexer in indexers.items():
                    if part not in self.problems:
                        self._add(paths, part, indexer)
                advance(len(paths))
        self.indexes = {part: indexer.finish() for part, indexer in indexers.items() if part not in self.problems}
        for part, index in self.indexes.items():
            if part.attribute is None:
                first = h5py.h5d.open(self._root, bytes_of(records.paths[0] + part.suffix))
                self.reaches_other_files |= len(index["files"]) > 1 or h5py.h5f.get_name(first) != self._own_name

    def _add(self, paths: list[str], part: _Part, indexer: Any) -> None:
        suffix = part.suffix
        for path in paths:
            try:
                if part.attribute is None:
                    indexer.add(h5py.h5d.open(self._root, bytes_of(path + suffix)))
                else:
                    node = h5py.h5o.open(self._root, bytes_of(path + suffix))
                    self.reaches_other_files |= h5py.h5f.get_name(node) != self._own_name
                    indexer.add(h5py.HLObject(node).attrs[bytes_of(part.attribute)])
            except (*H5PY_ERRORS, TypeError, ValueError) as error:
                what = repr(path + suffix)
                what = what if part.attribute is None else f"the attribute {part.attribute!r} of {what}"
                cause = f"cannot be used: {error}" if isinstance(error, DataError) else "is missing or damaged"
                self.problems[part] = f"{what} {cause.rstrip('.')}."
                return


def _refusal(where: str, parts: Mapping[str, _Part], problems: Mapping[_Part, str], request: Request) -> DataError:
    failed = [name for name, part in parts.items() if part in problems]
    sound = [name for name in parts if name not in failed]
    cause = f"not every record gives {listing(failed)}: {problems[parts[failed[0]]]}"
    if sound and request.fields is None:
        return ambiguous(where, cause, [({"fields": sound}, "what every record has")])
    return DataError(f"{where}: {cause} Leave that out of fields=, or narrow the records with records=.")


def record_tables(file: Hdf5File, root: h5py.File, records: Records, cache: RecordCache, request: Request) -> Tables:
    parts = _parts(file.name, root, records, request)
    kept = {part: cache.load(part.path, part.attribute) for part in parts.values()}
    indexes = {part: index for part, index in kept.items() if index is not None}
    if len(indexes) < len(kept):
        indexing = _Indexing(root, records, set(kept) - set(indexes))
        indexes |= indexing.indexes
        if len(records.paths) >= FEWEST_CACHED_RECORDS and not indexing.reaches_other_files:
            cache.save_records(records)
            for part, index in indexing.indexes.items():
                cache.save(index, part.path, part.attribute)
        if indexing.problems:
            raise _refusal(file.name, parts, indexing.problems, request)

    columns: dict[str, Column] = {}
    for name, part in parts.items():
        if part.attribute is not None:
            columns[name] = attribute_column(name, indexes[part])
            continue
        suffix = part.suffix
        paths = TextColumn(f"/{path}{suffix}" for path in records.paths)
        warn_if_packed(file.name, paths.at(0), find(root, parts_of(paths.at(0))))
        columns[name] = with_images(record_column(file, indexes[part], paths), request, name)

    table, start = Table(columns), 0
    tables: Tables = {}
    for split, count in records.splits:
        # Each split counts its own rows: the file gives the records no common numbering.
        tables[split] = Table(table.take(range(start, start + count)).columns)
        start += count
    return tables
