"""Decides whether a file holds arrays of rows, a group for each record or Fuel's layout, and makes its tables."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py

from batchwell._native.arrays import Array
from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Choice, ambiguous
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.rows import as_array
from batchwell.dataset.table import Source, Table
from batchwell.dataset.views import with_field
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.hdf5.columns import array_column, member_columns
from batchwell.formats.hdf5.conventions import (
    axes_of,
    default_row_axis,
    dimension_labels,
    find_row_lists,
    is_matlab_scalar,
    row_lists_beside,
    split_by_lists,
    warn_if_packed,
    with_booleans,
    with_images,
    with_text,
)
from batchwell.formats.hdf5.elements import ElementKind, UnsupportedType, describe_array
from batchwell.formats.hdf5.files import (
    LIBRARY_ERRORS,
    NODE_ERRORS,
    Hdf5File,
    Hdf5Node,
    absolute,
    bytes_of,
    child_names,
    find,
    holds_values,
    parts_of,
    walk,
)
from batchwell.formats.hdf5.fuel import fuel_tables, is_fuel
from batchwell.formats.hdf5.record_columns import (
    AttributeIndexer,
    RecordIndexer,
    attribute_column,
    pack_json,
    record_column,
    unpack_json,
)
from batchwell.formats.hdf5.record_groups import RecordGroups, Survey, SurveyResult, matching_records
from batchwell.formats.shared.array_layout import (
    ArrayInfo,
    ArrayLayout,
    Tables,
    array_infos,
    require_row_axes,
    resolve,
    row_axis,
    short_names,
    source_of_tables,
)
from batchwell.formats.shared.format import ImageOptions, Request
from batchwell.formats.shared.names import NodePath
from batchwell.io import index_cache
from batchwell.io.progress import progress


def describe_file(source: Path | h5py.File, request: Request[ImageOptions], pattern: str | None) -> Source:
    """Return a file's columns and splits. `pattern` names the groups that are records, if the user did."""
    file = Hdf5File(source)
    with file.opened() as root:
        try:
            return source_of_tables(file.name, "hdf5", _LayoutChooser(file, root, request).tables(pattern))
        except NODE_ERRORS as error:
            raise DataError(
                f"{file.name}: the file's structure cannot be read: {error}. It is damaged; restore it from its source."
            ) from error


class _LayoutChooser:
    """This makes a file's tables by the layout that fits it. Fields named by absolute paths bypass the layout."""

    def __init__(self, file: Hdf5File, root: h5py.File, request: Request[ImageOptions]) -> None:
        self._file, self._root = file, root
        self._arrays = _ArrayColumns(file, root, request)
        self._plain = [name for name in request.fields or () if name.startswith("/")]
        others = None if request.fields is None else tuple(n for n in request.fields if n not in self._plain)
        self._request = dataclasses.replace(request, fields=others)

    def tables(self, pattern: str | None) -> Tables:
        plain = self._arrays.at_paths(self._plain)
        if self._request.fields == ():
            return {None: Table(plain)}
        return {split: _with_columns(table, plain) for split, table in self._by_layout(pattern).items()}

    def _by_layout(self, pattern: str | None) -> Tables:
        wanted = self._request.fields or ()
        if pattern is None and is_fuel(self._root):
            return fuel_tables(self._file, self._root, self._request)
        by_attributes = pattern is None and any(name.startswith("@") for name in wanted)
        cache = _RecordCache(self._file, [pattern, by_attributes])
        if pattern is not None:
            return self._of_records(
                cache.load_records() or matching_records(self._file.name, self._root, pattern), cache
            )
        kept = cache.load_records()
        surveyed = SurveyResult([], kept) if kept else Survey(self._root, by_attributes).result()
        if (surveyed.records or surveyed.doubt) and wanted and all(map(self._is_array_at_top, wanted)):
            in_records = {"/".join(path) for path in surveyed.records.arrays} if surveyed.records else set()
            if in_records.isdisjoint(wanted):
                return {None: Table(self._arrays.at_paths(wanted))}
        return self._of_records(surveyed.records, cache) if surveyed.records else self._of_arrays(surveyed)

    def _is_array_at_top(self, name: str) -> bool:
        return isinstance(find(self._root, parts_of(name)), h5py.Dataset)

    def _of_records(self, records: RecordGroups, cache: _RecordCache) -> Tables:
        tables = _record_tables(self._file, self._root, records, cache, self._request)
        lists = row_lists_beside(self._root, parts_of(records.paths[0])[:-1]) if None in tables else {}
        return split_by_lists(self._file.name, tables[None], lists) if lists else tables

    def _of_arrays(self, surveyed: SurveyResult) -> Tables:
        where, wanted = self._file.name, self._request.fields or ()
        nodes = [node for node in surveyed.arrays if _has_rows(node.value)]
        lists = find_row_lists(nodes)
        listed = {node.path for node in lists.values()}
        if len(listed) == len(nodes) or not listed.isdisjoint(map(parts_of, wanted)):
            lists, listed = {}, set()
        infos = [info for node in nodes if node.path not in listed for info in _infos_of(node)]
        # Absolute paths are the surest to paste, but would lose the row lists.
        layout = ArrayLayout(where, infos, self._request, "/".join if lists else absolute)
        if surveyed.doubt and not (wanted and layout.has_fields(wanted)):
            plain = layout.plain_choices()
            first = 1 if surveyed.arrays_first else 0
            raise ambiguous(where, surveyed.doubt, [*plain[:first], *surveyed.choices, *plain[first:]])
        if wanted and not layout.has_fields(wanted) and all(map(self._is_array_at_top, wanted)):
            return {None: Table(self._arrays.at_paths(wanted))}  # among them is one that is skipped unasked
        if not infos:
            raise DataError(
                f"{where}: the file holds no arrays of rows. Scalars and dimension scales are skipped; if each group "
                "is a record, name the groups with a pattern, such as records='*'."
            )
        tables = layout.tables(self._arrays.column)
        return split_by_lists(where, tables[None], lists) if lists and None in tables else tables


def _with_columns(table: Table, plain: Mapping[str, Column]) -> Table:
    """Add plain arrays to a split. Where its rows are numbered in the file, it takes those rows of them."""
    if plain and table.origin is not None:
        end = int(as_array(table.origin).max(initial=-1)) + 1
        short = [name for name, column in plain.items() if len(column) < end]
        if short:
            problem = f"this split reaches row {end - 1:,}, which {short[0]!r} lacks. Leave that out of fields=."
            return dataclasses.replace(table, problem=problem)
        plain = Table(plain).take(table.origin).columns
    return table.with_columns({**table.columns, **plain})


_MOST_LISTED = 1000


def _infos_of(node: Hdf5Node) -> list[ArrayInfo]:
    """Describe an array, or each member of a compound one except those that hold references or times."""
    array = node.value
    axis = default_row_axis(array)
    try:
        element = describe_array(array.id)
    except UnsupportedType as error:
        return [ArrayInfo(node.path, array.shape, axis, unusable=str(error))]
    if element.kind is not ElementKind.COMPOUND:
        return [ArrayInfo(node.path, array.shape, axis)]
    return array_infos(node.path, array.shape, element.converted, axis)


def _has_rows(array: h5py.Dataset) -> bool:
    return holds_values(array) and array.ndim > 0 and not is_matlab_scalar(array)


class _ArrayColumns:
    """This makes the columns of one open file's arrays of rows."""

    def __init__(self, file: Hdf5File, root: h5py.File, request: Request[ImageOptions]) -> None:
        self._file, self._root, self._request = file, root, request
        # Members share what is read for them, so each compound array is described once.
        self._compounds: dict[tuple[NodePath, int], dict[str, Column]] = {}

    def at_paths(self, names: Sequence[str]) -> dict[str, Column]:
        """Return the columns that paths from the top of the file name."""
        infos = {name: self._info_at(name) for name in names}
        require_row_axes(self._file.name, infos, self._request)
        return {
            name: self.column(info, name, row_axis(self._file.name, name, info, self._request))
            for name, info in infos.items()
        }

    def _info_at(self, name: str) -> ArrayInfo:
        where, path = self._file.name, parts_of(name)
        depth = next(depth for depth in range(len(path), -1, -1) if find(self._root, path[:depth]) is not None)
        node = Hdf5Node(path[:depth], find(self._root, path[:depth]))
        if not isinstance(node.value, h5py.Dataset):
            group = node if isinstance(node.value, h5py.Group) else Hdf5Node((), self._root)
            if depth < len(path) and path[depth] in child_names(group.value):
                raise DataError(
                    f"{where}: {absolute(path[: depth + 1])!r} is a link that leads nowhere, or is damaged. "
                    "Restore the node or the file that it names."
                )
            inside = (below for below in walk(self._root, group.path) if isinstance(below.value, h5py.Dataset))
            nearest = [absolute(below.path) for below in itertools.islice(inside, _MOST_LISTED)]
            raise ValueError(f"{where}: {unknown('array', name, nearest)}")
        if not node.value.shape:
            raise DataError(
                f"{where}: {absolute(node.path)!r} is a scalar, so it has no rows. Leave it out of fields=."
            )
        infos = _infos_of(node)
        for info in infos:
            if "/".join(info.path) == "/".join(path):
                return info
        if depth == len(path):
            return ArrayInfo(path, node.value.shape, default_row_axis(node.value))
        raise ValueError(f"{where}: {unknown('member', name, (absolute(info.path) for info in infos))}")

    def column(self, info: ArrayInfo, name: str, axis: int) -> Column:
        """Return an array or a member as the field `name`, with its rows along `axis`."""
        path, member = info.array_path, info.member
        array = find(self._root, path)
        if member:
            if (path, axis) not in self._compounds:
                self._compounds[path, axis] = member_columns(self._file, array, axis)
            column = self._compounds[path, axis]["/".join(member)]
        else:
            column = array_column(self._file, array, axis)
        warn_if_packed(self._file.name, absolute(path), array)
        column = with_booleans(column, array, member)
        labels = dimension_labels(array)
        labels = labels[:axis] + labels[axis + 1 :]
        if len(labels) == len(column.field.shape):
            column = with_field(column, dataclasses.replace(column.field, axes=axes_of(labels)))
        return with_images(column, self._request, name, with_text(column, array))


# Fewer records are indexed in hundredths of a second.
_FEWEST_CACHED_RECORDS = 256
_RECORDS_PER_UPDATE = 256
_INDEX_VERSION = 3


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


class _RecordCache:
    """This keeps indexes across runs, for one file and one way of finding its records."""

    def __init__(self, file: Hdf5File, finding: object) -> None:
        self._raw = file.raw
        self._finding = finding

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
        return RecordGroups(paths, [(name, count) for name, count in splits], [tuple(path) for path in arrays])

    def save_records(self, records: RecordGroups) -> None:
        self.save({"records": pack_json([records.paths, records.splits, records.arrays])})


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


def _record_tables(
    file: Hdf5File, root: h5py.File, records: RecordGroups, cache: _RecordCache, request: Request[ImageOptions]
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
        warn_if_packed(file.name, paths.at(0), find(root, parts_of(paths.at(0))))
        columns[name] = with_images(record_column(file, indexes[origin], paths), request, name)

    table, start = Table(columns), 0
    tables: Tables = {}
    for split, count in records.splits:
        # Each split counts its own rows: the file gives the records no common numbering.
        tables[split] = Table(table.take(range(start, start + count)).columns)
        start += count
    return tables
