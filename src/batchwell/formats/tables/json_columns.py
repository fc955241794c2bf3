"""Presents JSON files as a shard of a table, whose records are parsed when their rows are read."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell.errors import DataError
from batchwell.formats.columnar.schema import ANY_VALUE, Leaf
from batchwell.formats.columnar.shards import Shard
from batchwell.formats.columnar.values import BadValue, as_text, descend, members, nested, samples_below, whole_samples
from batchwell.formats.columns.labels import is_missing
from batchwell.formats.tables.cell_types import without_missing
from batchwell.formats.tables.json_parsing import (
    parse_as_arrow,
    parse_integer_lists,
    parse_record,
    parse_valid_records,
    repaired,
)
from batchwell.formats.tables.json_types import Summary
from batchwell.formats.tables.records import DROP_FIX, ParsedColumn, Records
from batchwell.io.context import ReadContext

# A sample that is an object of its own takes about this much beside its values.
_OBJECT_BYTES = 64
# pyarrow's parser is the faster one for a batch of at least this size, if at least this share of it is numbers.
_LEAST_ARROW_BYTES, _LEAST_NUMBER_SHARE = 1 << 13, 0.25
_PYTHON_TYPES = {pa.bool_(): (bool,), pa.int64(): (int,)}
_SORTS = {
    str: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "an object",
}


class _Misfit(Exception):
    """Some value does not have its column's type. The argument says what it is not."""


def _checked(values: list[Any], *kinds: type) -> list[Any]:
    """Return values that are all None or of these kinds, or raise _Misfit. Unless it is text, "NA" is None."""
    allowed = {*kinds, type(None)}
    if set(map(type, values)) <= allowed:
        return values
    if str not in kinds:
        values = [None if type(value) is str and is_missing(value) else value for value in values]
    if not set(map(type, values)) <= allowed:
        raise _Misfit(f"is not {_SORTS[kinds[0]]} like that of the first rows")
    return values


def _descend(values: list[Any], leaf: Leaf) -> tuple[list[Rows], list[Any]]:
    """Do `descend` for Python's values."""
    lengths = []
    for step in leaf.steps[1:]:
        if isinstance(step, str):
            values = members(_checked(values, dict), [step])
        else:
            lists = [value or () for value in _checked(values, list)]
            lengths.append(np.fromiter(map(len, lists), np.int64, len(lists)))
            values = list(itertools.chain.from_iterable(lists))
    return lengths, values


class JsonShard(Shard):
    """The JSON files of one split.

    Args:
        records: Their records.
        summary: What the files of all the splits have shown.
        kinds: The type of each key that these files have.
        text: The keys whose values are read as text, whatever they are.
    """

    groups_are = "files"

    def __init__(
        self, records: Records, summary: Summary, kinds: Mapping[str, pa.DataType], text: Collection[str]
    ) -> None:
        self.name = records.files[0].path
        self.schema = pa.schema(kinds)
        self.lengths = list(records.lengths)
        self.records, self._text = records, text
        self._row, self._sizes, self._is_valid = summary.row, summary.sizes, summary.is_valid
        self._leaves_in_use: list[Leaf] = []

    def direct_column(self, leaf: Leaf) -> JsonColumn:
        self._leaves_in_use.append(leaf)
        return self._column(leaf)

    def columns_in_use(self) -> list[JsonColumn]:
        """Return a column for each leaf that a field has been made from."""
        return list(map(self._column, self._leaves_in_use))

    def _column(self, leaf: Leaf) -> JsonColumn:
        takes_any = leaf.name in self._text or self._row.along(leaf.steps)[-1].is_mixed
        return JsonColumn(self, leaf, takes_any, _OBJECT_BYTES + self._sizes.get(str(leaf.steps[0]), 0))

    def read(self, group: int, leaf: Leaf, context: ReadContext) -> Iterator[pa.Array]:
        raise NotImplementedError("Every leaf of JSON has its own column.")

    def stored_bytes(self, leaf: Leaf) -> int:
        return self._sizes.get(str(leaf.steps[0]), 0) * sum(self.lengths)

    def has_nulls(self, leaf: Leaf) -> bool:
        outer_list = next((depth for depth, step in enumerate(leaf.steps) if not isinstance(step, str)), 0)
        return any(node.has_blanks for node in self._row.along(leaf.steps)[outer_list:])

    def is_uneven(self, leaf: Leaf) -> bool:
        inner = self._row.along(leaf.steps)[leaf.steps.index(None) :]
        return any(node.is_uneven or (node.items and node.has_blanks) for node in inner)

    def first_length(self, leaf: Leaf) -> int | None:
        return next(node.first_length for node in reversed(self._row.along(leaf.steps)) if node.items)

    @functools.cached_property
    def _arrow_schema(self) -> pa.Schema | None:
        """The keys in use as pyarrow is to parse them, or None if Python's parser is the better one."""
        nodes = {key: self._row.members[key] for leaf in self._leaves_in_use for key in map(str, leaf.steps[:1])}
        if not self._is_valid or any(leaf.as_text or leaf.content == "objects" for leaf in self._leaves_in_use):
            return None
        if any(inner.is_mixed or inner.type() == ANY_VALUE for node in nodes.values() for inner in node.below()):
            return None
        numbered = {str(leaf.steps[0]) for leaf in self._leaves_in_use if leaf.content == "numbers"}
        if sum(self._sizes.get(key, 0) for key in numbered) < _LEAST_NUMBER_SHARE * self.records.record_bytes:
            return None
        return pa.schema({key: node.type() for key, node in nodes.items()})

    @functools.cached_property
    def _integer_lists(self) -> list[str]:
        """The keys in use, if all of them hold lists of whole numbers."""
        are_all = all(leaf.steps[1:] == (None,) and leaf.type == pa.int64() for leaf in self._leaves_in_use)
        return list(self._arrow_schema.names) if are_all and self._arrow_schema else []

    def _objects(self, records: list[bytes]) -> tuple[list[dict[str, Any]], dict[int, str]]:
        """Parse records with Python's parser. One that holds no object gives an empty one, and a fault."""
        if self._is_valid:
            return parse_valid_records(records), {}
        objects, faults = [], {}
        for place, record in enumerate(records):
            try:
                objects.append(parse_record(repaired(record)))
            except ValueError as error:
                objects.append({})
                faults[place] = str(error)
        return objects, faults

    def _parse(self, rows: Rows, context: ReadContext) -> tuple[Any, dict[int, str]]:
        records = self.records.read(rows, context)
        with context.decoding():
            if self._integer_lists and (samples := parse_integer_lists(records, self._integer_lists)):
                return samples, {}
            is_long = len(rows) * self.records.record_bytes >= _LEAST_ARROW_BYTES
            if is_long and self._arrow_schema and (columns := parse_as_arrow(records, self._arrow_schema, "ignore")):
                return columns, {}
            return self._objects(records)

    def parse(self, rows: Rows, context: ReadContext) -> tuple[Any, dict[int, str]]:
        """Parse some rows, once for all the columns of a batch.

        Returns:
            A list of objects, or a dict of Arrow arrays or of samples by key; and each bad line's fault by its place.
        """
        return context.once(self, rows, lambda: self._parse(rows, context))


class JsonColumn(ParsedColumn):
    """One leaf of JSON records.

    Args:
        shard: The files.
        leaf: What is read from each record.
        takes_any: Whether a leaf of text spells the values that are not text, rather than refusing them.
        row_bytes: About how much memory a sample takes.
        is_lenient: Whether a bad row gives a blank rather than an error.
    """

    def __init__(self, shard: JsonShard, leaf: Leaf, takes_any: bool, row_bytes: int, is_lenient: bool = False) -> None:
        super().__init__(shard.records, leaf.field, leaf.name, row_bytes)
        self._shard, self._leaf, self._takes_any, self._is_lenient = shard, leaf, takes_any, is_lenient
        self._is_text = leaf.content == "text" and not (leaf.as_text or leaf.classes)

    def with_blanks_for_faults(self) -> JsonColumn:
        """Return the column with a blank for each bad row, so that its labels can be listed despite one."""
        return JsonColumn(self._shard, self._leaf, self._takes_any, self._row_bytes, is_lenient=True)

    def _samples_in_arrow(self, lengths: list[Rows], array: pa.Array) -> Values:
        """Return the samples in the leaf's values, of which dates are still text."""
        if types.is_temporal(self._leaf.type):
            try:
                array = without_missing(array).cast(self._leaf.type)
            except pa.ArrowInvalid:
                raise _Misfit("is not a date like that of the first rows") from None
        return samples_below(lengths, array, self._leaf)

    def _samples_of(self, cells: list[Any]) -> Values:
        """Return the samples in Python's values of the leaf's key, or raise _Misfit or BadValue."""
        leaf = self._leaf
        if leaf.content == "objects" or leaf.as_text:
            return whole_samples(members(cells, leaf.steps[1:]), leaf)
        lengths, values = _descend(cells, leaf)
        if self._is_text:
            if set(map(type, values)) != {str}:
                values = [as_text(value) or "" for value in (values if self._takes_any else _checked(values, str))]
            return nested(values, lengths)
        if types.is_temporal(leaf.type):
            return self._samples_in_arrow(lengths, pa.array(_checked(values, str), pa.string()))
        values = _checked(values, *_PYTHON_TYPES.get(leaf.type, (float, int)))
        try:
            array = pa.array(values, pa.float64() if types.is_null(leaf.type) else leaf.type)
        except (pa.ArrowInvalid, OverflowError):
            raise _Misfit("has a number that is too large to keep its value") from None
        return samples_below(lengths, array, leaf)

    def _misfits(self, cells: list[Any]) -> Iterator[tuple[int, str]]:
        """Yield the place of each cell that gives no sample, with the cause and a fix."""
        for place, cell in enumerate(cells):
            try:
                self._samples_of([cell])
            except _Misfit as misfit:
                fix = f"Correct it, or pass text={self._leaf.steps[0]!r} to read all the key's values as text."
                yield place, f"the value {cell!r:.60} {misfit}. {fix}"
            except BadValue as error:
                yield place, str(error)

    def _samples(self, parsed: Any) -> tuple[Values, dict[int, str]]:
        """Return the samples in what the shard has parsed, or else none and the fault of each misfit by its place."""
        key, is_by_key = self._leaf.steps[0], isinstance(parsed, dict)
        if is_by_key and isinstance(parsed[key], list):
            return list(parsed[key]), {}
        cells: Any = parsed[key] if is_by_key else list(map(dict.get, parsed, itertools.repeat(key)))
        try:
            return self._samples_in_arrow(*descend(cells, self._leaf)) if is_by_key else self._samples_of(cells), {}
        except (_Misfit, BadValue):
            cells = cells.to_pylist() if is_by_key else cells
        misfits = dict(self._misfits(cells))
        if not self._is_lenient and misfits:
            return [], misfits
        return self._samples_of([None if place in misfits else cell for place, cell in enumerate(cells)]), {}

    def bad_places(self, rows: Rows, context: ReadContext) -> list[int]:
        parsed, faults = self._shard.parse(rows, context)
        return [*faults, *self._samples(parsed)[1]]

    def parse_rows(self, rows: Rows, context: ReadContext) -> Values:
        parsed, faults = self._shard.parse(rows, context)
        if faults and not self._is_lenient:
            place = min(faults)
            raise DataError(f"{self._records.locate(int(rows[place]))}: {faults[place]} {DROP_FIX}")
        samples, misfits = self._samples(parsed)
        if misfits:
            place = min(misfits)
            raise DataError(f"{self.locate(int(rows[place]))}: {misfits[place]} {DROP_FIX}")
        # An array may be a view of Arrow's memory, which cannot be changed.
        return samples.copy() if isinstance(samples, np.ndarray) else samples

    def cache_key(self) -> str:
        return digest(super().cache_key(), repr(self._leaf), self._takes_any)

    def locate(self, row: int) -> str:
        return f"{super().locate(row)}, {self._leaf.name!r}"
