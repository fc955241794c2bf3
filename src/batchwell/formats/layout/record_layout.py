"""Makes the tables of a tree that has a group for each record, or that is one record."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from batchwell.dataset.column import Column
from batchwell.dataset.table import Table
from batchwell.errors import DataError, unknown
from batchwell.formats.layout import evidence, row_lists
from batchwell.formats.layout.array_layout import Tables, short_names
from batchwell.formats.layout.names import NodePath, absolute, natural_key, parts_of
from batchwell.formats.layout.record_fields import (
    NAME_ORIGIN,
    RECORD_NAME,
    FieldOrigin,
    OneValue,
    field_origins,
    record_names,
    split_records,
)
from batchwell.formats.layout.record_groups import RecordGroups
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.tree_reader import TreeReader
from batchwell.formats.layout.trees import Node


def _last_number(path: str) -> list[str]:
    return re.findall("[0-9]{1,18}", path.rpartition("/")[2])[-1:]


def _beside_records(reader: TreeReader, records: RecordGroups, paths: Sequence[NodePath]) -> list[str]:
    """Return the arrays beside the records that have a row for each. Refuse to leave out any that may be theirs."""
    nodes = [Node(path, reader.tree.find(path)) for path in paths]
    unread, joined = [*records.unread, *reader.unreadable(nodes)], []
    counts = {len(records.paths), *(count for _, count in records.splits)}
    numbers = [int(number) for path in (records.paths[0], records.paths[-1]) for number in _last_number(path)]
    # Only records that are numbered without gaps are surely in the order of an array's rows.
    are_in_order = len(records.splits) == 1 and len(numbers) == 2 and numbers[1] - numbers[0] + 1 == max(counts)
    names = short_names(records.arrays)
    for node in nodes:
        name = "/".join(node.path)
        if not reader.has_rows(node.value) or not reader.tree.is_own_path(node.path):
            continue
        has_row_each = node.value.shape[0] in counts and not evidence.is_description(node.path)
        if has_row_each and are_in_order and name not in names:
            joined.append(name)
        elif has_row_each or evidence.may_be_field(node.path[-1:]) or node.path[-1:] in records.arrays:
            unread.append(absolute(node.path))
        else:
            reader.skipped.append(absolute(node.path))
    reader.refuse_unread(unread, [*names, *joined])
    return [name for name in joined if reader.request.wants(name)]


def tables_of_records(reader: TreeReader, records: RecordGroups) -> Tables:
    """Return the records' tables, by split."""
    reader.refuse_along()
    has_splits, first = records.splits[0][0] is not None, parts_of(records.paths[0])
    number_lists = {} if has_splits else row_lists.row_lists_beside(reader.tree, first[:-1])
    name_lists = {} if has_splits or number_lists else row_lists.name_lists_beside(reader.tree, first[:-1])
    listed = {node.path for node in (number_lists | name_lists).values()}
    if reader.request.fields is None:
        nodes = (Node(first + path, reader.tree.find(first + path)) for path in records.arrays)
        arrays = [node for node in nodes if reader.tree.is_array(node.value) and reader.has_rows(node.value)]
        reader.refuse_foreign(reader.described(arrays, []), offers_others=False)
    joined = _beside_records(reader, records, [path for path in map(parts_of, records.beside) if path not in listed])
    wanted = reader.request.fields
    if wanted:
        wanted = tuple(name for name in wanted if name not in joined)
    origins = field_origins(reader.where, reader.tree, records, dataclasses.replace(reader.request, fields=wanted))
    names = record_names(records)
    columns = reader.record_columns(
        records, {name: origin for name, origin in origins.items() if origin != NAME_ORIGIN}
    )
    fields = {name: columns.get(name, names) for name in origins}
    table = Table({**fields, **reader.at_paths(joined).columns}, stems=names)
    if "split" in table.columns and not (has_splits or number_lists or name_lists):
        return row_lists.split_by_column(table, table.columns["split"])
    if number_lists:
        return row_lists.split_by_lists(reader.where, table, number_lists)
    if name_lists:
        return row_lists.split_by_names(table, records.paths, name_lists)
    return split_records(records, table)


def _field_of_file(reader: TreeReader, name: str, arrays: Mapping[str, NodePath]) -> Column:
    origin = FieldOrigin.of(name, arrays) or FieldOrigin(parts_of(name))
    node = reader.tree.find(origin.path)
    if origin.attribute is None and node is None and origin.path in arrays.values():
        raise DataError(f"{reader.where}: {name!r} is damaged, or a link that leads nowhere. Restore it.")
    if origin.attribute is None and reader.tree.is_array(node):
        return reader.sample_of(Node(origin.path, node), name)
    if origin.attribute and node is not None and (value := reader.attribute_of(node, origin.attribute)) is not None:
        return reader.in_memory(name, [value])
    owner = name.partition("@")[0] if origin.attribute and node is not None else ""
    attributes = [f"{owner}@{key}" for key in (node if owner else reader.tree.root).attrs]
    raise DataError(f"{reader.where}: it lacks a field. {unknown('field', name, [*arrays, RECORD_NAME, *attributes])}")


def file_as_record(reader: TreeReader) -> Table:
    """Return the file as one row, in which every array is a field, and so is any attribute that is asked for."""
    reader.refuse_along()
    listed: list[NodePath] = []

    def note(group: Node, names: list[str]) -> list[str]:
        listed.extend((*group.path, name) for name in names)
        return names

    nodes = {node.path: node.value for node in reader.tree.walk((), note)}
    paths = [path for path, value in nodes.items() if reader.tree.is_array(value) and reader.tree.holds_values(value)]
    # What is listed but does not open stays a field, so that it is reported and not dropped.
    paths += [path for path in listed if path not in nodes and reader.tree.find(path) is None]
    arrays = short_names(sorted(paths, key=lambda path: natural_key("/".join(path))))
    if not (reader.request.fields or arrays):
        raise DataError(f"{reader.where}: the file holds no arrays. Leave it out of the files to open.")
    stem = OneValue(RECORD_NAME, PurePath(reader.where).stem.removesuffix(".zarr"))
    columns: dict[str, Column] = {}
    errors = []
    for name in reader.request.fields or arrays:
        if "n" in reader.request.axes.get(name, ""):
            raise ValueError(f"{reader.where}: each file is one row, so the axes of {name!r} can have no n.")
        try:
            columns[name] = stem if name == RECORD_NAME and name not in arrays else _field_of_file(reader, name, arrays)
        except DataError as error:
            errors.append(error)
    if errors and columns and not reader.request.fields:
        choice: Choice = {"fields": list(columns)}, "the other arrays"
        raise Refusal(reader.where, str(errors[0]).removeprefix(reader.where).lstrip(":, "), [choice])
    if errors:
        raise errors[0]
    return Table(columns, stems=stem)
