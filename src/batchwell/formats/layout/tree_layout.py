"""Decides whether a tree holds arrays of rows, a group for each record, or one record, and makes its source."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from batchwell.dataset.column import Column
from batchwell.dataset.rows import stop_of
from batchwell.dataset.table import Source, Table
from batchwell.dataset.views import with_meaning
from batchwell.formats.layout import meanings, row_lists
from batchwell.formats.layout.anndata import anndata_tables
from batchwell.formats.layout.array_layout import EACH_FILE, WHOLE_FILE, ArrayLayout, Tables
from batchwell.formats.layout.evidence import ArrayInfo, is_description, may_be_field
from batchwell.formats.layout.names import parts_of
from batchwell.formats.layout.outline import outlining
from batchwell.formats.layout.record_groups import Survey, matching_records
from batchwell.formats.layout.record_layout import file_as_record, tables_of_records
from batchwell.formats.layout.refusal import Refusal
from batchwell.formats.layout.tree_reader import TreeReader
from batchwell.formats.layout.words import LABEL


def _has_one_label(reader: TreeReader, survey: Survey, arrays: Sequence[ArrayInfo]) -> bool:
    """Tell whether a scalar or an attribute labels the whole file, as it would one sample."""
    names = [node.path[-1] for node in survey.arrays if node.value.shape == () and not is_description(node.path)]
    if names and not any(may_be_field(array.path) for array in arrays):
        return True
    if reader.request.file_set == "unnamed":
        names += map(str, reader.tree.root.attrs)
    return any(LABEL.fullmatch(name) or name == "y" for name in names)


def _tables_of_arrays(reader: TreeReader, survey: Survey, are_paths: bool) -> Tables:
    """Return the tables of a tree whose arrays hold rows. `are_paths` says that each name in `fields` is a path."""
    wanted = reader.request.fields
    nodes = [node for node in survey.arrays if reader.has_rows(node.value)]
    lists = row_lists.find_row_lists(nodes)
    listed = {node.path for node in lists.values()}
    if len(listed) == len(nodes) or not listed.isdisjoint(map(parts_of, wanted or ())):
        lists, listed = {}, set()
    unread = [*survey.dead_links, *reader.unreadable(survey.arrays)]
    arrays = reader.offsets.applied(reader.described([node for node in nodes if node.path not in listed], unread))
    layout = ArrayLayout(reader.where, arrays, reader.request, reader.along)
    if wanted and are_paths and not layout.has_fields(wanted):
        return {None: reader.at_paths(wanted)}  # one of them is skipped by default
    if not arrays:
        reader.refuse_unread(unread, [])
        cause = "the file holds no arrays of rows. If each group is a record, name them, as with records='*'."
        has_scalars = any(reader.tree.holds_values(node.value) for node in survey.arrays)
        raise Refusal(reader.where, cause, [EACH_FILE] if has_scalars else [])
    if wanted:
        fields = layout.named_fields(wanted)
    else:
        with_rows = layout.arrays_with_rows()
        reader.refuse_foreign(with_rows, offers_others=True)
        fields = layout.default_fields(with_rows, has_one_label=_has_one_label(reader, survey, with_rows))
        reader.refuse_unread(unread, list(next(iter(fields.values()))))
        reader.skipped += layout.skipped
    meaning = meanings.listed_names(reader.tree, nodes) if reader.along != 0 else {}
    tables: Tables = {}
    for split, split_fields in fields.items():
        table = reader.table({name: array for name, array in split_fields.items() if not array.unusable})
        columns = {
            name: with_meaning(table.columns[name], {} if split_fields[name].matrix else meaning)
            for name in table.columns
        }
        tables[split] = dataclasses.replace(table, columns=columns, problem=layout.problems.get(split))
    if None not in tables:
        return tables
    if lists:
        return row_lists.split_by_lists(reader.where, tables[None], lists)
    for array in arrays:
        if row_lists.is_split_column(array.path) and array.shape == (len(tables[None]),) and not array.unusable:
            return row_lists.split_by_column(tables[None], reader.rows_of(array, "split"))
    return tables


def _by_layout(reader: TreeReader) -> Tables:
    """Return the tables of the fields that are not named by absolute paths."""
    if reader.pattern is None and (tables := reader.declared_layout()) is not None:
        reader.is_declared = True
        return tables
    wanted = reader.request.fields or ()
    by_attributes = reader.pattern is None and any(name.startswith("@") for name in wanted)
    if reader.pattern is None and not by_attributes and reader.along in (None, 0, "obs") and reader.is_anndata:
        return anndata_tables(reader)
    records = reader.cached_records([reader.pattern, by_attributes])
    if reader.pattern is not None:
        return tables_of_records(reader, records or matching_records(reader.where, reader.tree, reader.pattern))
    are_paths = bool(wanted) and all(
        reader.tree.is_array(reader.tree.find(path)) or reader.composite_at(path) for path in map(parts_of, wanted)
    )
    if records is None or are_paths or reader.offsets:
        survey = Survey(reader.where, reader.tree, by_attributes)
        if are_paths and not survey.is_complete and not any(map(survey.holds_in_records, map(parts_of, wanted))):
            return {None: reader.at_paths(wanted)}
        if reader.offsets or (records := survey.records()) is None:
            return _tables_of_arrays(reader, survey, are_paths)
    return tables_of_records(reader, records)


def _with_columns(table: Table, plain: Mapping[str, Column]) -> Table:
    """Add plain arrays to a split. Where its rows are numbered in the file, it takes those rows of them."""
    if plain and table.origin is not None:
        end = stop_of(table.origin)
        short = [name for name, column in plain.items() if len(column) < end]
        if short:
            problem = f"this split reaches row {end - 1:,}, which {short[0]!r} lacks. Leave that out of fields=."
            return dataclasses.replace(table, problem=problem)
        plain = Table(plain).take(table.origin).columns
    return table.with_columns({**table.columns, **plain})


def _tables(reader: TreeReader) -> Tables:
    """Return the tables. Fields that are named by absolute paths bypass the layout."""
    wanted = reader.request.fields
    plain = reader.at_paths([name for name in wanted or () if name.startswith("/")])
    if wanted is not None:
        others = tuple(name for name in wanted if name not in plain.columns)
        reader.request = dataclasses.replace(reader.request, fields=others)
    if reader.request.fields == ():
        return {None: plain}
    return {split: _with_columns(table, plain.columns) for split, table in _by_layout(reader).items()}


def describe_tree(reader: TreeReader) -> Source:
    """Return the fields and splits that the request asks for, or that the rules find."""
    with outlining(reader.tree):
        tables = {None: file_as_record(reader)} if reader.pattern == WHOLE_FILE else _tables(reader)
    reader.offsets.require_used([name for table in tables.values() for name in table.columns])
    splits = {name: table for name, table in tables.items() if name is not None}
    return Source(
        reader.where,
        reader.format_name,
        tables.get(None),
        splits,
        skipped=reader.skipped,
        start=reader.start,
        is_declared=reader.is_declared,
    )
