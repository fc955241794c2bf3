"""Finds the arrays that list the rows of each split, by number or by name, and makes those splits."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column
from batchwell.dataset.field import is_text
from batchwell.dataset.labels import read_labels
from batchwell.dataset.rows import as_array
from batchwell.dataset.table import Table
from batchwell.errors import DataError, unknown
from batchwell.formats.layout.array_layout import Tables
from batchwell.formats.layout.names import NodePath, absolute, in_split_order, is_split_name, parts_of, split_affix
from batchwell.formats.layout.trees import Node, Tree
from batchwell.formats.layout.words import HUB_SPLITS

LIST_GROUPS = ("indices", "splits")
# robomimic keeps its lists of names in "mask".
_NAME_GROUPS = ("mask", *LIST_GROUPS)
_LIST_WORDS = ("idx", "idxs", "id", "ids", "ind", "inds", "index", "indices", "rows", "mask")
# A list is read whole, and a small file can claim any length.
MOST_LISTED_ROWS = 1 << 30


def _is_list(array: Any) -> bool:
    # An empty Python list is stored as floats.
    return bool(array.shape) and (array.size == 0 or (array.size == max(array.shape) and array.dtype.kind in "iub"))


def find_row_lists(arrays: Sequence[Node]) -> dict[str, Node]:
    """Return by split the arrays of a group "indices" or "splits", if all are flat and of integers or booleans."""
    groups: dict[NodePath, list[Node]] = {}
    for node in arrays:
        if len(node.path) > 1 and node.path[-2].lower() in LIST_GROUPS:
            groups.setdefault(node.path[:-1], []).append(node)
    lists: dict[str, Node] = {}
    for nodes in groups.values():
        if all(_is_list(node.value) for node in nodes):
            for node in nodes:
                affix = split_affix(node.path[-1])
                name = affix[1].lower() if affix and affix[0].lower() in _LIST_WORDS else node.path[-1]
                lists["/".join(node.path) if name in lists else name] = node
    return {name: lists[name] for name in in_split_order(lists)}


def row_lists_beside(tree: Tree, parent: NodePath) -> dict[str, Node]:
    """Return the row lists in `parent`, or at the top of the file."""
    places = [(*top, name) for top in dict.fromkeys([parent, ()]) for name in LIST_GROUPS]
    groups = [place for place in places if tree.is_group(tree.find(place))]
    return find_row_lists([node for place in groups for node in tree.arrays(place)])


def read_row_list(array: Any, length: int, what: str, *, integer_masks: bool = False) -> Rows:
    """Return the rows that a list of numbers, or a mask, takes from `length`. Errors start with `what`.

    With `integer_masks`, a 0 or 1 for each row is a mask, and not the first two rows over and over.
    """
    if not _is_list(array) or array.size > MOST_LISTED_ROWS:
        raise DataError(
            f"{what} must be a flat array of at most {MOST_LISTED_ROWS:,} integers, but is {array.dtype} of shape "
            f"{array.shape}. Rewrite it."
        )
    values = np.ravel(array[()])
    is_flags = integer_masks and len(values) == length > 2 and values.min() >= 0 and values.max() <= 1
    if is_flags or values.dtype.kind == "b":
        if len(values) != length:
            raise DataError(f"{what} is a mask of {len(values):,} entries, but there are {length:,} rows. Rewrite it.")
        return np.flatnonzero(values).astype(np.int64)
    outside = np.flatnonzero((values < 0) | (values >= length))
    if len(outside):
        raise DataError(
            f"{what} holds {values[outside[0]]} at position {outside[0]:,}, which is out of range: the rows are "
            f"numbered from 0 to {length - 1:,}. Correct it, or name the arrays by absolute paths to read every row."
        )
    return values.astype(np.int64)


def _without_leaks(tables: Tables) -> Tables:
    """Refuse each split for evaluation that lists rows of the training split."""
    training = next((tables[name] for name in tables if HUB_SPLITS.get(str(name).lower()) == "train"), None)
    if training is None or training.origin is None:
        return tables
    for name, table in tables.items():
        is_for_evaluation = HUB_SPLITS.get(str(name).lower(), "train") != "train"
        if table.origin is None or not is_for_evaluation:
            continue
        shared = np.intersect1d(as_array(training.origin), as_array(table.origin))
        if len(shared):
            problem = (
                f"{len(shared):,} of its rows are in the training split too, such as row {shared[0]}. Correct the "
                "lists, or name the arrays by absolute paths and choose the rows with subset()."
            )
            tables[name] = dataclasses.replace(table, problem=problem)
    return tables


def _listed_splits(table: Table, lists: Mapping[str, Node], rows_in: Callable[[Node], Rows]) -> Tables:
    """Return a table for each list. A bad list fails only its own split, when that is used."""
    tables: Tables = {}
    for name, node in lists.items():
        try:
            tables[name] = table.take(rows_in(node))
        except DataError as error:
            tables[name] = dataclasses.replace(table.take(range(0)), problem=str(error))
    return _without_leaks(tables)


def split_by_lists(where: str, table: Table, lists: Mapping[str, Node]) -> Tables:
    """Return a table for each list of row numbers, or mask."""

    def rows_in(node: Node) -> Rows:
        return read_row_list(node.value, len(table), f"the row list {absolute(node.path)!r}", integer_masks=True)

    table.checked(where)
    return _listed_splits(table, lists, rows_in)


def is_split_column(path: NodePath) -> bool:
    """Tell whether an array is named as the split of each row. AnnData keeps its numbers under "codes"."""
    name = path[-2] if path[-1] == "codes" and len(path) > 1 else path[-1]
    return name.lower() == "split"


def split_by_column(table: Table, column: Column) -> Tables:
    """Return a table for each name in a column of splits, or the whole table if it names none."""
    classes = column.field.classes
    if column.field.shape or table.problem or not (classes or is_text(column.field)):
        return {None: table}
    values = read_labels(Table({"split": column}), "split", "split")
    names = np.array([*classes, ""])[values] if classes else values
    if not any(map(is_split_name, distinct := set(names.tolist()))):
        return {None: table}
    return {name or "other": table.take(np.flatnonzero(names == name)) for name in in_split_order(distinct)}


def name_lists_beside(tree: Tree, parent: NodePath) -> dict[str, Node]:
    """Return by split the flat arrays of text in a group such as "mask", in `parent` or at the top of the file."""
    for place in ((*top, name) for top in dict.fromkeys([parent, ()]) for name in _NAME_GROUPS):
        nodes = list(tree.arrays(place)) if tree.is_group(tree.find(place)) else []
        flat = {"/".join(node.path[len(place) :]): node for node in nodes if len(node.value.shape or ()) == 1}
        if any(node.value.dtype.kind in "OSUT" for node in flat.values()):
            names = [name for name, node in flat.items() if node.value.dtype.kind in "OSUT" or not node.value.size]
            return {name: flat[name] for name in in_split_order(names) if name != "all"}
    return {}


def _named_rows(node: Node, records: Mapping[str, int]) -> Rows:
    what = f"the list of names {absolute(node.path)!r}"
    if node.value.size > 2 * len(records):
        raise DataError(f"{what} has {node.value.size:,} entries, which is more than there are records. Rewrite it.")
    rows = []
    for place, entry in enumerate(node.value[()].tolist()):
        name = entry.decode("utf-8", "surrogateescape") if isinstance(entry, bytes) else str(entry)
        if name.strip(" /") not in records:
            raise DataError(f"{what} is wrong at position {place:,}. {unknown('record', name, records)}")
        rows.append(records[name.strip(" /")])
    return np.sort(np.array(rows, np.int64))


def split_by_names(table: Table, paths: Sequence[str], lists: Mapping[str, Node]) -> Tables:
    """Return `table`, whose rows are the records at `paths`, and those of its rows that each list names, in order."""
    records = {path: row for row, path in enumerate(paths)}
    short = {parts_of(path)[-1]: row for row, path in enumerate(paths)}
    if len(short) == len(paths):
        records |= short
    return {None: table, **_listed_splits(table, lists, lambda node: _named_rows(node, records))}
