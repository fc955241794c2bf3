"""Decides whether a file holds arrays of rows, a group for each record or Fuel's layout, and makes its tables."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import h5py

from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Choice, Doubt, ambiguous
from batchwell.dataset.rows import as_array
from batchwell.dataset.table import Source, Table
from batchwell.dataset.views import with_field
from batchwell.errors import DataError, unknown
from batchwell.formats.hdf5.categories import with_code_names
from batchwell.formats.hdf5.columns import array_column, member_columns
from batchwell.formats.hdf5.conventions import (
    axes_of,
    default_row_axis,
    dimension_labels,
    find_row_lists,
    has_rows,
    row_lists_beside,
    split_by_lists,
    warn_if_packed,
    with_booleans,
    with_images,
    with_text,
)
from batchwell.formats.hdf5.elements import ElementKind, UnsupportedType, describe_array
from batchwell.formats.hdf5.files import (
    NODE_ERRORS,
    Hdf5File,
    Hdf5Node,
    absolute,
    child_names,
    find,
    parts_of,
    walk,
)
from batchwell.formats.hdf5.fuel import beside_sources, fuel_tables, is_fuel
from batchwell.formats.hdf5.omissions import (
    Omissions,
    cell_arrays,
    find_unreadable,
    is_alias,
    pandas_stores,
    parts_of_one_sample,
    skipped_members,
)
from batchwell.formats.hdf5.record_groups import RecordGroups, Survey, SurveyResult, matching_records, rare_arrays
from batchwell.formats.hdf5.record_tables import RecordCache, record_tables
from batchwell.formats.shared.array_layout import (
    ArrayInfo,
    ArrayLayout,
    Tables,
    array_infos,
    require_row_axes,
    row_axis,
    short_names,
    source_of_tables,
)
from batchwell.formats.shared.format import ImageOptions, Request
from batchwell.formats.shared.left_out import present_reading
from batchwell.formats.shared.names import NodePath
from batchwell.formats.shared.sparse import unreadable_note


def describe_file(source: Path | h5py.File, request: Request[ImageOptions], pattern: str | None) -> Source:
    """Return a file's columns and splits. `pattern` names the groups that are records, if the user did."""
    file = Hdf5File(source)
    with file.opened() as root:
        try:
            chooser = _LayoutChooser(file, root, request)
            return source_of_tables(file.name, "hdf5", chooser.tables(pattern), chooser.doubts)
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
        self.doubts: list[Doubt] = []  # These are known once the tables are made.

    def tables(self, pattern: str | None) -> Tables:
        plain = self._arrays.at_paths(self._plain)
        if self._request.fields == ():
            return {None: Table(plain)}
        return {split: _with_columns(table, plain) for split, table in self._by_layout(pattern).items()}

    def _by_layout(self, pattern: str | None) -> Tables:
        wanted = self._request.fields or ()
        if pattern is None and is_fuel(self._root):
            tables = fuel_tables(self._file, self._root, self._request)
            if not wanted:
                self.doubts += Omissions.of(self._file.name, self._root, *beside_sources(self._root)).doubts(tables)
            return tables
        by_attributes = pattern is None and any(name.startswith("@") for name in wanted)
        cache = RecordCache(self._file, [pattern, by_attributes])
        if pattern is not None:
            if (records := cache.load_records()) is None:
                records = matching_records(self._file.name, self._root, pattern)
                cache.beside = Omissions([*records.strangers, *rare_arrays(self._root, records)], {})
            tables = self._of_records(records, cache)
            self.doubts += [] if wanted else cache.beside.doubts(tables)
            return tables
        kept = cache.load_records()
        surveyed = SurveyResult([], kept) if kept else Survey(self._root, by_attributes).result()
        if (surveyed.records or surveyed.doubt) and wanted and all(map(self._is_array_at_top, wanted)):
            in_records = {"/".join(path) for path in surveyed.records.arrays} if surveyed.records else set()
            if in_records.isdisjoint(wanted):
                return {None: Table(self._arrays.at_paths(wanted))}
        if not surveyed.records:
            return self._of_arrays(surveyed)
        if not kept:
            cache.beside = self._beside(surveyed.records, surveyed)
        tables = self._of_records(surveyed.records, cache)
        if not wanted:
            self.doubts += self._doubts_of_records(surveyed.records, cache.beside, tables)
        return tables

    def _beside(self, records: RecordGroups, surveyed: SurveyResult) -> Omissions:
        has_splits = records.splits[0][0] is not None
        lists = {} if has_splits else row_lists_beside(self._root, parts_of(records.paths[0])[:-1])
        listed = {node.path for node in lists.values()}
        arrays = [node for node in surveyed.arrays if node.path not in listed and not is_alias(self._root, node.path)]
        others = [*surveyed.unvisited, *rare_arrays(self._root, records)]
        return Omissions.of(self._file.name, self._root, arrays, others)

    def _doubts_of_records(self, records: RecordGroups, beside: Omissions, tables: Tables) -> list[Doubt]:
        first = parts_of(records.paths[0])
        nodes = (Hdf5Node(first + path, find(self._root, first + path)) for path in records.arrays)
        arrays = [node for node in nodes if isinstance(node.value, h5py.Dataset)]
        stores = list(pandas_stores(self._file.name, self._root, arrays))
        if stores:
            cause = f"each numbered group is read as one row.{unreadable_note(stores)}"
            return [Doubt(cause, present_reading(tables)), *beside.doubts(tables)]
        if parts := parts_of_one_sample(self._root, records, beside, tables):
            return [parts]
        return beside.doubts(tables, len(records.paths) if records.splits[0][0] is None else None)

    def _is_array_at_top(self, name: str) -> bool:
        return isinstance(find(self._root, parts_of(name)), h5py.Dataset)

    def _of_records(self, records: RecordGroups, cache: RecordCache) -> Tables:
        tables = record_tables(self._file, self._root, records, cache, self._request)
        lists = row_lists_beside(self._root, parts_of(records.paths[0])[:-1]) if None in tables else {}
        return split_by_lists(self._file.name, tables[None], lists) if lists else tables

    def _of_arrays(self, surveyed: SurveyResult) -> Tables:
        where, wanted = self._file.name, self._request.fields or ()
        nodes = [node for node in surveyed.arrays if has_rows(node.value)]
        lists = find_row_lists(nodes)
        listed = {node.path for node in lists.values()}
        if len(listed) == len(nodes) or not listed.isdisjoint(map(parts_of, wanted)):
            lists, listed = {}, set()
        skipped = [*surveyed.unvisited, *cell_arrays(surveyed.arrays)]
        infos = [info for node in nodes if node.path not in listed for info in _infos_of(node, skipped)]
        unreadable = find_unreadable(where, self._root, nodes)
        # Absolute paths are the surest to paste, but would lose the row lists.
        layout = ArrayLayout(where, infos, self._request, "/".join if lists else absolute, unreadable)
        if surveyed.doubt and not (wanted and layout.has_fields(wanted)):
            plain = layout.plain_choices()
            first = 1 if surveyed.arrays_first else 0
            raise ambiguous(
                where,
                surveyed.doubt + unreadable_note(unreadable),
                [*plain[:first], *map(self._settled, surveyed.choices), *plain[first:]],
            )
        if wanted and not layout.has_fields(wanted) and all(map(self._is_array_at_top, wanted)):
            return {None: Table(self._arrays.at_paths(wanted))}  # among them is one that is skipped unasked
        if not infos:
            raise DataError(
                f"{where}: the file holds no arrays of rows. Scalars and dimension scales are skipped; if each group "
                "is a record, name the groups with a pattern, such as records='*'."
            )
        tables = layout.tables(self._arrays.column)
        if lists and None in tables:
            tables = split_by_lists(where, tables[None], lists)
        else:
            skipped += map(absolute, sorted(listed))
        for doubt in layout.doubts(tables, skipped):
            self.doubts.append(dataclasses.replace(doubt, choices=list(map(self._settled, doubt.choices))))
        return tables

    def _settled(self, choice: Choice) -> Choice:
        """Add the fields to a choice of `records` that would otherwise warn of what it leaves out."""
        arguments, result = choice
        if self._request.fields is None and isinstance(pattern := arguments.get("records"), str):
            records = matching_records(self._file.name, self._root, pattern)
            if records.strangers or rare_arrays(self._root, records):
                return {**arguments, "fields": list(short_names(records.arrays))}, result
        return choice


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


def _infos_of(node: Hdf5Node, skipped: list[str]) -> list[ArrayInfo]:
    """Describe an array, or each member of a compound one. Those that hold references or times go to `skipped`."""
    array = node.value
    axis = default_row_axis(array)
    try:
        element = describe_array(array.id)
    except UnsupportedType as error:
        return [ArrayInfo(node.path, array.shape, axis, unusable=str(error))]
    if element.kind is not ElementKind.COMPOUND:
        return [ArrayInfo(node.path, array.shape, axis, dtype=element.converted)]
    skipped += skipped_members(node.path, element)
    return array_infos(node.path, array.shape, element.converted, axis)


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
        infos = _infos_of(node, [])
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
        column = with_code_names(with_booleans(column, array, member), array, member)
        labels = dimension_labels(array)
        labels = labels[:axis] + labels[axis + 1 :]
        if len(labels) == len(column.field.shape):
            column = with_field(column, dataclasses.replace(column.field, axes=axes_of(labels)))
        return with_images(column, self._request, name, with_text(column, array))
