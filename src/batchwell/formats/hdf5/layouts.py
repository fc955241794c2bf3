"""Decides which layout a file has."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py

from batchwell.dataset.column import Column
from batchwell.dataset.rows import as_array
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.hdf5.arrays import Arrays, entries_of, has_rows
from batchwell.formats.hdf5.fuel import fuel_tables
from batchwell.formats.hdf5.fuel_table import is_fuel
from batchwell.formats.hdf5.nodes import H5PY_ERRORS, absolute, find, parts_of
from batchwell.formats.hdf5.record_groups import Records, matching_records
from batchwell.formats.hdf5.records import RecordCache, record_tables
from batchwell.formats.hdf5.row_lists import find_row_lists, row_lists_beside, split_by_lists
from batchwell.formats.hdf5.storage.handles import Hdf5File
from batchwell.formats.hdf5.survey import Findings, Survey
from batchwell.formats.shared.ambiguity import ambiguous
from batchwell.formats.shared.array_layout import ArrayLayout, Tables, source_of_tables
from batchwell.formats.shared.format import Request


def _check_arguments(source: Any, request: Request) -> None:
    if not isinstance(source, Path | h5py.File):
        raise TypeError(f"format='hdf5' takes a path or an open h5py.File, not a {type(source).__name__}.")
    pattern = request.options.records
    if pattern is not None and not isinstance(pattern, str):
        raise TypeError(f"records must be a pattern of group names, such as 'data/*', not {pattern!r}.")


def describe_file(source: Any, request: Request) -> Source:
    _check_arguments(source, request)
    file = Hdf5File(source)
    with file.opened() as root:
        try:
            return source_of_tables(file.name, "hdf5", _Layouts(file, root, request).tables())
        except H5PY_ERRORS as error:
            raise DataError(
                f"{file.name}: the file's structure cannot be read: {error}. It is damaged; restore it from its source."
            ) from error


class _Layouts:
    def __init__(self, file: Hdf5File, root: h5py.File, request: Request) -> None:
        self._file, self._root = file, root
        self._arrays = Arrays(file, root, request)
        self._plain = [name for name in request.fields or () if name.startswith("/")]
        others = None if request.fields is None else tuple(n for n in request.fields if n not in self._plain)
        self._request = dataclasses.replace(request, fields=others)

    def tables(self) -> Tables:
        plain = self._arrays.at_paths(self._plain)
        if self._request.fields == ():
            return {None: Table(plain)}
        return {split: _with_columns(table, plain) for split, table in self._by_layout().items()}

    def _by_layout(self) -> Tables:
        pattern, wanted = self._request.options.records, self._request.fields or ()
        if pattern is None and is_fuel(self._root):
            return fuel_tables(self._file, self._root, self._request)
        by_attributes = pattern is None and any(name.startswith("@") for name in wanted)
        cache = RecordCache(self._file, [pattern, by_attributes])
        if pattern is not None:
            return self._of_records(
                cache.load_records() or matching_records(self._file.name, self._root, pattern), cache
            )
        kept = cache.load_records()
        findings = Findings([], kept) if kept else Survey(self._root, by_attributes).findings()
        if (findings.records or findings.doubt) and wanted and all(map(self._is_array_at_top, wanted)):
            in_records = {"/".join(path) for path in findings.records.arrays} if findings.records else set()
            if in_records.isdisjoint(wanted):
                return {None: Table(self._arrays.at_paths(wanted))}
        return self._of_records(findings.records, cache) if findings.records else self._of_arrays(findings)

    def _is_array_at_top(self, name: str) -> bool:
        return isinstance(find(self._root, parts_of(name)), h5py.Dataset)

    def _of_records(self, records: Records, cache: RecordCache) -> Tables:
        tables = record_tables(self._file, self._root, records, cache, self._request)
        lists = row_lists_beside(self._root, parts_of(records.paths[0])[:-1]) if None in tables else {}
        return split_by_lists(self._file.name, tables[None], lists) if lists else tables

    def _of_arrays(self, findings: Findings) -> Tables:
        where, wanted = self._file.name, self._request.fields or ()
        nodes = [node for node in findings.arrays if has_rows(node.value)]
        lists = find_row_lists(nodes)
        listed = {node.path for node in lists.values()}
        if len(listed) == len(nodes) or not listed.isdisjoint(map(parts_of, wanted)):
            lists, listed = {}, set()
        entries = [entry for node in nodes if node.path not in listed for entry in entries_of(node)]
        # Absolute paths are the surest to paste, but would lose the row lists.
        layout = ArrayLayout(where, entries, self._request, "/".join if lists else absolute)
        if findings.doubt and not (wanted and layout.has_fields(wanted)):
            plain = layout.plain_choices()
            first = 1 if findings.arrays_first else 0
            raise ambiguous(where, findings.doubt, [*plain[:first], *findings.choices, *plain[first:]])
        if wanted and not layout.has_fields(wanted) and all(map(self._is_array_at_top, wanted)):
            return {None: Table(self._arrays.at_paths(wanted))}  # among them is one that is skipped unasked
        if not entries:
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
