"""What a dataset is, how it is stored and what that costs, from its metadata."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from batchwell.dataset.column import Column, Storage
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.field import Field
from batchwell.dataset.table import Table
from batchwell.errors import DataError
from batchwell.formats.hdf5.columns.stored import storage_of
from batchwell.formats.hdf5.nodes import Node, absolute, child_names, walk
from batchwell.formats.hdf5.storage.opening import LIBRARY_ERRORS, open_for_reading
from batchwell.loader.budget import choose_order, divide_memory
from batchwell.order.orders import BlockShuffled
from batchwell.tools.parts import checked_table

# Planning a shuffle takes memory for every row, and a small file can claim any number.
_MOST_PLANNED_ROWS = 50_000_000
_MOST_NODES = 200
_MOST_CHILDREN = 50


@dataclass(frozen=True)
class FieldFacts:
    """Its storage is that of the split where it is slowest to read."""

    field: Field
    storage: Storage
    row_bytes: int
    # Whether its rows can only be decoded together with others.
    in_blocks: bool
    splits: tuple[str, ...]


@dataclass(frozen=True)
class SplitFacts:
    rows: int
    problem: str | None = None
    # What shuffle=True would pick: "full" or "blocks". None if that is not known.
    shuffle: str | None = None
    # The bytes of decoded chunks that a full shuffle has to keep.
    chunk_bytes: int = 0
    blocks_in_window: float | None = None


@dataclass(frozen=True)
class Facts:
    source: str
    format: str
    splits: dict[str, SplitFacts]
    fields: dict[str, FieldFacts]

    @property
    def amplification(self) -> float:
        """Bytes decoded for each byte of a row that is read alone."""
        sizes = [max(1, facts.row_bytes) for facts in self.fields.values()]
        return float(np.average([facts.storage.amplification for facts in self.fields.values()], weights=sizes))


def _in_blocks(column: Column) -> bool:
    return len(column) > 1 and column.blocks(np.array([0, len(column) - 1])) is not None


def _shuffled(table: Table, memory: int) -> SplitFacts:
    length = len(table)
    chunk_bytes = length * sum(column.row_bytes() for column in table.columns.values() if _in_blocks(column))
    if length > _MOST_PLANNED_ROWS:
        return SplitFacts(length, None, "full" if chunk_bytes <= memory else None, chunk_bytes)
    with warnings.catch_warnings(action="ignore"):  # the advice says the same
        order = choose_order(True, 0, length, divide_memory(table.columns, memory), table.columns)
    mixed = order.blocks_in_window if isinstance(order, BlockShuffled) else None
    return SplitFacts(length, None, order.mode, chunk_bytes, mixed)


def _field_facts(columns: Mapping[str, Column]) -> FieldFacts:
    """`columns` has the field in each split."""
    slowest = max(
        columns.values(), key=lambda one: (one.storage().amplification, bool(one.storage().fallback), len(one))
    )
    return FieldFacts(slowest.field, slowest.storage(), slowest.row_bytes(), _in_blocks(slowest), tuple(columns))


def inspect(datasets: Mapping[str, Dataset], memory: Mapping[str, int]) -> Facts:
    """`memory` has each split's loader's."""
    splits = {}
    fields: dict[str, dict[str, Column]] = {}
    for split, dataset in datasets.items():
        for name, column in dataset._table.columns.items():
            fields.setdefault(name, {})[split] = column
        try:
            splits[split] = _shuffled(checked_table(split, dataset), memory[split])
        except DataError as error:
            splits[split] = SplitFacts(len(dataset), str(error))
    source = next(iter(datasets.values()))._source
    if not fields:
        raise DataError(f"{source.name}: there are no fields to read.")
    return Facts(source.name, source.format, splits, {name: _field_facts(found) for name, found in fields.items()})


@dataclass(frozen=True)
class TreeNode:
    path: str
    # A group has its number of children, and an array the rest.
    children: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    storage: Storage | None = None


def _type_name(array: h5py.Dataset) -> str:
    try:
        dtype = array.dtype
    except LIBRARY_ERRORS:
        return "a type that NumPy lacks"
    if h5py.check_string_dtype(dtype):
        return "text"
    if dtype.names:
        return f"compound of {len(dtype.names)}"
    if (item := h5py.check_vlen_dtype(dtype)) is not None:
        return f"variable-length {item}"
    return "references" if h5py.check_ref_dtype(dtype) else str(dtype)


def _tree_node(node: Node) -> TreeNode:
    path, value = absolute(node.path), node.value
    try:
        if isinstance(value, h5py.Group):
            return TreeNode(path, len(child_names(value)))
        return TreeNode(path, None, value.shape, _type_name(value), storage_of(value.id.get_create_plist()))
    except LIBRARY_ERRORS:
        return TreeNode(path, dtype="unreadable")


def hdf5_tree(path: Path) -> tuple[list[TreeNode], bool]:
    """The top of a file's tree, and whether that is all of it."""
    child_counts = []

    def first_few(group: Node, names: list[str]) -> list[str]:
        child_counts.append(len(names))
        return sorted(names, key=lambda name: (len(name), name))[:_MOST_CHILDREN]

    with open_for_reading(str(path)) as file:
        nodes = list(itertools.islice(walk(file, (), first_few), _MOST_NODES + 1))
        listed = [_tree_node(node) for node in sorted(nodes[:_MOST_NODES], key=lambda node: node.path)]
    return listed, len(nodes) <= _MOST_NODES and max(child_counts) <= _MOST_CHILDREN


def size_text(size: float) -> str:
    """Such as `57.2 MiB`."""
    power = min(4, int(math.log2(max(1, size)) // 10))
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB" if power else f"{size:,.0f} B"
