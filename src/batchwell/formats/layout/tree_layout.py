"""Decides whether a tree holds arrays of rows or a group for each record, and makes its tables."""

from __future__ import annotations

import dataclasses
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Choice, Doubt, ambiguous
from batchwell.dataset.rows import as_array
from batchwell.dataset.table import Table
from batchwell.errors import DataError, unknown
from batchwell.formats.api import Request, VariableOptions
from batchwell.formats.layout.array_layout import (
    ArrayInfo,
    Tables,
    require_row_axes,
    row_axis,
    short_names,
)
from batchwell.formats.layout.array_samples import FEW_SAMPLES, is_sample_name
from batchwell.formats.layout.dimensions import DimensionLayout, asked_along
from batchwell.formats.layout.left_out import Omissions, is_metadata, left_out_cause, present_reading
from batchwell.formats.layout.names import NodePath, absolute, is_split_name, parts_of
from batchwell.formats.layout.record_groups import RecordGroups, Survey, SurveyResult, matching_records, rare_arrays
from batchwell.formats.layout.row_lists import (
    find_row_lists,
    name_lists_beside,
    row_lists_beside,
    split_by_lists,
    split_by_names,
)
from batchwell.formats.layout.sparse import Unreadable, unreadable_note
from batchwell.formats.layout.trees import Node, Tree

_MOST_LISTED = 1000


class TreeLayout(ABC):
    """This makes a source's tables by the layout that fits it. Fields named by absolute paths bypass the layout.

    A format's subclass says what its arrays are, and makes their columns.
    """

    def __init__(self, where: str, tree: Tree, request: Request[VariableOptions]) -> None:
        self._where, self._tree = where, tree
        self._plain = [name for name in request.fields or () if name.startswith("/")]
        others = None if request.fields is None else tuple(n for n in request.fields if n not in self._plain)
        self._request = dataclasses.replace(request, fields=others)
        self.doubts: list[Doubt] = []  # These are known once the tables are made.

    @abstractmethod
    def _infos(self, node: Node, skipped: list[str]) -> list[ArrayInfo]:
        """Describe an array, or each member of a compound one. Members that cannot be read go to `skipped`."""

    @abstractmethod
    def _column(self, info: ArrayInfo, name: str, axis: int) -> Column:
        """Return an array or a member as the field `name`, with its rows along `axis`."""

    @abstractmethod
    def _record_tables(self, records: RecordGroups, beside: Omissions) -> Tables:
        """Return the records' tables. `beside` is for a format that keeps its survey of the source."""

    @abstractmethod
    def _unreadable(self, arrays: Sequence[Node]) -> list[Unreadable]:
        """Return the sparse matrices, and the like, that some of `arrays` are parts of."""

    @abstractmethod
    def _row_count(self, array: Any) -> int | None:
        """Return the number of rows that an absolute path alone would give, or None if it would be refused."""

    def _kept(self, finding: object) -> tuple[RecordGroups | None, Omissions]:
        """Return the records that an earlier run found in the same way, if any, and what lay beside them."""
        return None, Omissions([], {})

    def _has_rows(self, array: Any) -> bool:
        """Tell whether an array could be a field: it is data, and no scalar."""
        return self._tree.holds_values(array) and bool(array.shape)

    def _is_alias(self, path: NodePath) -> bool:
        """Tell whether the node at `path` has another name in the source."""
        return False

    def _unusable(self, arrays: Sequence[Node]) -> list[str]:
        """Return the paths of those of `arrays` that may be data, although they have no rows to read."""
        return []

    def _omissions(self, arrays: Sequence[Node], others: Sequence[str] = ()) -> Omissions:
        """Return those of `arrays` that hold data, and `others`, which are already names."""
        nodes = [node for node in arrays if self._has_rows(node.value) and not is_metadata(node.path, node.value.shape)]
        unreadable = self._unreadable(arrays)
        parts = {path for one in unreadable for path in one.arrays}
        lengths = {absolute(n.path): rows for n in nodes if n.path not in parts and (rows := self._row_count(n.value))}
        names = [*(absolute(node.path) for node in nodes), *self._unusable(arrays), *others]
        return Omissions(names, lengths, unreadable_note(unreadable))

    def tables(self, pattern: str | None) -> Tables:
        """Return the tables. `pattern` names the groups that are records, if the user did."""
        plain = self._at_paths(self._plain)
        if self._request.fields == ():
            return {None: Table(plain)}
        return {split: _with_columns(table, plain) for split, table in self._by_layout(pattern).items()}

    def _by_layout(self, pattern: str | None) -> Tables:
        wanted = self._request.fields or ()
        by_attributes = pattern is None and any(name.startswith("@") for name in wanted)
        kept, beside = self._kept([pattern, by_attributes])
        if pattern is not None:
            if (records := kept) is None:
                records = matching_records(self._where, self._tree, pattern)
                beside = Omissions([*records.strangers, *rare_arrays(self._tree, records)], {})
            tables = self._of_records(records, beside)
            self.doubts += [] if wanted else beside.doubts(tables)
            return tables
        surveyed = SurveyResult([], kept) if kept else Survey(self._tree, by_attributes).result()
        if (surveyed.records or surveyed.doubt) and wanted and all(map(self._is_array_at_top, wanted)):
            in_records = {"/".join(path) for path in surveyed.records.arrays} if surveyed.records else set()
            if in_records.isdisjoint(wanted):
                return {None: Table(self._at_paths(wanted))}
        if not surveyed.records:
            return self._of_arrays(surveyed)
        if not kept:
            beside = self._beside(surveyed.records, surveyed)
        tables = self._of_records(surveyed.records, beside)
        if not wanted:
            self.doubts += self._doubts_of_records(surveyed.records, beside, tables)
        return tables

    def _beside(self, records: RecordGroups, surveyed: SurveyResult) -> Omissions:
        has_splits = records.splits[0][0] is not None
        parent = parts_of(records.paths[0])[:-1]
        lists = {} if has_splits else row_lists_beside(self._tree, parent) or name_lists_beside(self._tree, parent)
        listed = {node.path for node in lists.values()}
        arrays = [node for node in surveyed.arrays if node.path not in listed and not self._is_alias(node.path)]
        others = [*surveyed.unvisited, *rare_arrays(self._tree, records)]
        return self._omissions(arrays, others)

    def _doubts_of_records(self, records: RecordGroups, beside: Omissions, tables: Tables) -> list[Doubt]:
        if parts := self._parts_of_one_sample(records, beside, tables):
            return [parts]
        return beside.doubts(tables, len(records.paths) if records.splits[0][0] is None else None)

    def _is_array_at_top(self, name: str) -> bool:
        return self._tree.is_array(self._tree.find(parts_of(name)))

    def _of_records(self, records: RecordGroups, beside: Omissions) -> Tables:
        self._request.options.check_without_rows(self._where)
        tables = self._record_tables(records, beside)
        if None not in tables:
            return tables
        parent = parts_of(records.paths[0])[:-1]
        if lists := row_lists_beside(self._tree, parent):
            return split_by_lists(self._where, tables[None], lists)
        lists = name_lists_beside(self._tree, parent)
        return split_by_names(tables[None], records.paths, lists) if lists else tables

    def _of_arrays(self, surveyed: SurveyResult) -> Tables:
        where, wanted = self._where, self._request.fields or ()
        nodes = [node for node in surveyed.arrays if self._has_rows(node.value)]
        lists = find_row_lists(nodes)
        listed = {node.path for node in lists.values()}
        if len(listed) == len(nodes) or not listed.isdisjoint(map(parts_of, wanted)):
            lists, listed = {}, set()
        skipped = [*surveyed.unvisited, *self._unusable(surveyed.arrays)]
        infos = [info for node in nodes if node.path not in listed for info in self._infos(node, skipped)]
        unreadable = self._unreadable(nodes)
        # Absolute paths are the surest to paste, but would lose the row lists.
        layout = DimensionLayout(where, infos, self._request, "/".join if lists else absolute, unreadable)
        if surveyed.doubt and not (wanted and layout.has_fields(wanted)):
            plain = layout.plain_choices()
            first = 1 if surveyed.arrays_first else 0
            raise ambiguous(
                where,
                surveyed.doubt + unreadable_note(unreadable),
                [*plain[:first], *map(self._settled, surveyed.choices), *plain[first:]],
            )
        if wanted and not layout.has_fields(wanted) and all(map(self._is_array_at_top, wanted)):
            return {None: Table(self._at_paths(wanted))}  # among them is one that is skipped unasked
        if not infos:
            raise DataError(
                f"{where}: the file holds no arrays of rows. Scalars and dimension scales are skipped; if each group "
                "is a record, name the groups with a pattern, such as records='*'."
            )
        tables = layout.tables(self._column)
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
            records = matching_records(self._where, self._tree, pattern)
            if records.strangers or rare_arrays(self._tree, records):
                return {**arguments, "fields": list(short_names(records.arrays))}, result
        return choice

    def _at_paths(self, names: Sequence[str]) -> dict[str, Column]:
        """Return the columns that paths from the top of the file name."""
        infos = {name: self._info_at(name) for name in names}
        infos = infos and asked_along(self._where, infos, self._request, self.doubts)
        require_row_axes(self._where, infos, self._request)
        return {
            name: self._column(info, name, row_axis(self._where, name, info, self._request))
            for name, info in infos.items()
        }

    def _info_at(self, name: str) -> ArrayInfo:
        where, path = self._where, parts_of(name)
        depth = next(depth for depth in range(len(path), -1, -1) if self._tree.find(path[:depth]) is not None)
        node = Node(path[:depth], self._tree.find(path[:depth]))
        if not self._tree.is_array(node.value):
            group = node if self._tree.is_group(node.value) else Node((), self._tree.root)
            if depth < len(path) and path[depth] in self._tree.child_names(group.value):
                raise DataError(
                    f"{where}: {absolute(path[: depth + 1])!r} is a link that leads nowhere, or is damaged. "
                    "Restore the node or the file that it names."
                )
            inside = self._tree.arrays(group.path)
            nearest = [absolute(below.path) for below in itertools.islice(inside, _MOST_LISTED)]
            raise ValueError(f"{where}: {unknown('array', name, nearest)}")
        if not node.value.shape:
            raise DataError(
                f"{where}: {absolute(node.path)!r} is a scalar, so it has no rows. Leave it out of fields=."
            )
        infos = self._infos(node, [])
        for info in infos:
            if "/".join(info.path) == "/".join(path):
                return info
        if depth == len(path):
            return ArrayInfo(path, node.value.shape, infos[0].row_axis if infos else 0)
        raise ValueError(f"{where}: {unknown('member', name, (absolute(info.path) for info in infos))}")

    def _parts_of_one_sample(self, records: RecordGroups, beside: Omissions, tables: Tables) -> Doubt | None:
        """Return a doubt if a few numbered groups share an axis, as the arms or cameras of one recording do."""
        if len(records.paths) > FEW_SAMPLES * len(records.splits) or len(records.paths) < 2 or () in records.arrays:
            return None
        choices: list[Choice] = []
        start = 0
        for split, count in records.splits:
            groups, start = list(map(parts_of, records.paths[start : start + count])), start + count
            nodes = (Node(group + path, self._tree.find(group + path)) for group in groups for path in records.arrays)
            arrays = [node for node in nodes if self._tree.is_array(node.value) and self._has_rows(node.value)]
            largest = max(arrays, key=lambda node: math.prod(node.value.shape), default=None)
            length = largest and self._row_count(largest.value)
            inside = [node.path for node in arrays if self._row_count(node.value) == length]
            if not length or length < 2 or count < 2 or not {path[: len(groups[0])] for path in inside} >= set(groups):
                return None
            outside = [parts_of(path) for path, rows in beside.lengths.items() if rows == length != count]
            outside = [path for path in outside if all(part == split for part in path if is_split_name(part))]
            if not outside and is_sample_name(groups[0][-1]):
                return None
            fields = {"/".join(path): absolute(path) for path in inside + outside}
            no_split: dict[str, object] = {} if None in tables else {"split": None}
            choices.append(({"fields": fields, **no_split}, f"{length:,} rows, with each group's arrays as fields"))
        cause = (
            f"each numbered group, such as {records.paths[0]!r}, is read as one row, but their arrays have one "
            "length, so they could be parts of the same rows."
        )
        cause += f" {left_out_cause(beside.names)}{beside.note}" if beside.names else ""
        return Doubt(cause, choices + present_reading(tables), left_out=bool(beside.names))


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
