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
    parse_sound_records,
    repaired,
)
from batchwell.formats.tables.json_types import Summary
from batchwell.formats.tables.records import RecordColumn, Records
from batchwell.io.context import ReadContext

# A sample that is an object of its own takes about this much beside its values.
_OBJECT_BYTES = 64
# pyarrow's parser is the faster one for a batch of at least this size, if at least this share of it is numbers.
_LEAST_ARROW_BYTES, _LEAST_NUMBER_SHARE = 1 << 13, 0.25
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
    """Return values that are all None or of these kinds. Text such as "NA" becomes None among other kinds."""
    if set(map(type, values)) <= {*kinds, type(None)}:
        return values
    values = [None if type(value) is str and str not in kinds and is_missing(value) else value for value in values]
    if not set(map(type, values)) <= {*kinds, type(None)}:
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
        self.name, self.schema, self.lengths = records.files[0].path, pa.schema(kinds), list(records.lengths)
        self.records, self._text = records, text
        self._row, self._sizes, self._is_sound = summary.row, summary.sizes, summary.is_sound
        self._leaves_in_use: list[Leaf] = []

    def own_column(self, leaf: Leaf) -> JsonColumn:
        self._leaves_in_use.append(leaf)
        takes_any = leaf.name in self._text or self._row.along(leaf.steps)[-1].is_mixed
        return JsonColumn(self, leaf, takes_any, _OBJECT_BYTES + self._sizes.get(str(leaf.steps[0]), 0))

    def read(self, group: int, leaf: Leaf, context: ReadContext) -> Iterator[pa.Array]:
        raise NotImplementedError("Every leaf of JSON has its own column.")

    def stored_bytes(self, leaf: Leaf) -> int:
        return self._sizes.get(str(leaf.steps[0]), 0) * sum(self.lengths)

    def has_nulls(self, leaf: Leaf) -> bool:
        outer_list = next((depth for depth, step in enumerate(leaf.steps) if not isinstance(step, str)), 0)
        return any(place.has_blanks for place in self._row.along(leaf.steps)[outer_list:])

    def is_uneven(self, leaf: Leaf) -> bool:
        inner = self._row.along(leaf.steps)[leaf.steps.index(None) :]
        return any(place.is_uneven or (place.items and place.has_blanks) for place in inner)

    def first_length(self, leaf: Leaf) -> int | None:
        return next(place.first_length for place in reversed(self._row.along(leaf.steps)) if place.items)

    @functools.cached_property
    def _arrow_schema(self) -> pa.Schema | None:
        """The keys in use as pyarrow is to parse them, or None if Python's parser is the better one."""
        places = {key: self._row.members[key] for leaf in self._leaves_in_use for key in map(str, leaf.steps[:1])}
        if not self._is_sound or any(leaf.as_text or leaf.content == "objects" for leaf in self._leaves_in_use):
            return None
        if any(inner.is_mixed or inner.type() == ANY_VALUE for place in places.values() for inner in place.below()):
            return None
        numbered = {str(leaf.steps[0]) for leaf in self._leaves_in_use if leaf.content == "numbers"}
        if sum(self._sizes.get(key, 0) for key in numbered) < _LEAST_NUMBER_SHARE * self.records.record_bytes:
            return None
        return pa.schema({key: place.type() for key, place in places.items()})

    @functools.cached_property
    def _integer_lists(self) -> list[str]:
        """The keys in use, if all of them hold lists of whole numbers."""
        are_all = all(leaf.steps[1:] == (None,) and leaf.type == pa.int64() for leaf in self._leaves_in_use)
        return list(self._arrow_schema.names) if are_all and self._arrow_schema else []

    def objects(self, rows: Rows, records: list[bytes], faults: list[DataError]) -> list[dict[str, Any]]:
        """Parse the records of some rows. One that holds no object gives an empty one, and adds to `faults`."""
        if self._is_sound:
            return parse_sound_records(records)
        objects = []
        for row, record in zip(rows.tolist(), records, strict=True):
            try:
                objects.append(parse_record(repaired(record)))
            except ValueError as error:
                objects.append({})
                faults.append(DataError(f"{self.records.locate(row)}: {error}"))
        return objects

    def parse(self, rows: Rows, context: ReadContext) -> tuple[Any, list[DataError]]:
        """Return some rows as a list of objects, or by key as Arrow arrays or samples, and the faults of bad ones."""
        records, faults = self.records.read(rows, context), list[DataError]()
        with context.decoding():
            if self._integer_lists and (samples := parse_integer_lists(records, self._integer_lists)):
                return samples, faults
            is_long = len(rows) * self.records.record_bytes >= _LEAST_ARROW_BYTES
            columns = is_long and self._arrow_schema and parse_as_arrow(records, self._arrow_schema, "ignore")
            return columns or self.objects(rows, records, faults), faults


class JsonColumn(RecordColumn):
    """One leaf of JSON records. All the columns of a batch share one parse.

    If it `takes_any` value, a leaf of text spells those that are not text.
    """

    def __init__(self, shard: JsonShard, leaf: Leaf, takes_any: bool, row_bytes: int, is_lenient: bool = False) -> None:
        super().__init__(shard.records, leaf.field, leaf.name, row_bytes)
        self._shard, self._leaf, self._takes_any, self._is_lenient = shard, leaf, takes_any, is_lenient
        self._is_text = leaf.content == "text" and not (leaf.as_text or leaf.classes)

    def with_blanks_for_faults(self) -> JsonColumn:
        """Return the column with a blank for each bad row, so that its labels can be listed despite one."""
        return JsonColumn(self._shard, self._leaf, self._takes_any, self._row_bytes, is_lenient=True)

    def _of_arrow(self, lengths: list[Rows], array: pa.Array) -> Values:
        if types.is_temporal(self._leaf.type):
            try:
                array = without_missing(array).cast(self._leaf.type)
            except pa.ArrowInvalid:
                raise _Misfit("is not a date like that of the first rows") from None
        return samples_below(lengths, array, self._leaf)

    def _of_python(self, cells: list[Any]) -> Values:
        leaf = self._leaf
        if leaf.content == "objects" or leaf.as_text:
            return whole_samples(members(cells, leaf.steps[1:]), leaf)
        lengths, values = _descend(cells, leaf)
        if self._is_text:
            if set(map(type, values)) != {str}:
                values = [as_text(value) or "" for value in (values if self._takes_any else _checked(values, str))]
            return nested(values, lengths)
        if types.is_temporal(leaf.type):
            return self._of_arrow(lengths, pa.array(_checked(values, str), pa.string()))
        kinds = (bool,) if types.is_boolean(leaf.type) else (int,) if types.is_integer(leaf.type) else (float, int)
        try:
            array = pa.array(_checked(values, *kinds), pa.float64() if types.is_null(leaf.type) else leaf.type)
        except (pa.ArrowInvalid, OverflowError):
            raise _Misfit("has a number that is too large to keep its value") from None
        return samples_below(lengths, array, leaf)

    def _misfits(self, cells: list[Any]) -> Iterator[tuple[int, _Misfit]]:
        for place, cell in enumerate(cells):
            try:
                self._of_python([cell])
            except _Misfit as misfit:
                yield place, misfit

    def _samples(self, rows: Rows, parsed: Any) -> Values:
        key = self._leaf.steps[0]
        is_arrow = isinstance(parsed, dict)
        if is_arrow and isinstance(parsed[key], list):
            return list(parsed[key])
        cells: Any = parsed[key] if is_arrow else list(map(dict.get, parsed, itertools.repeat(key)))
        try:
            return self._of_arrow(*descend(cells, self._leaf)) if is_arrow else self._of_python(cells)
        except _Misfit:
            cells = cells.to_pylist() if is_arrow else cells
        for place, misfit in self._misfits(cells):
            if not self._is_lenient:
                raise DataError(
                    f"{self.locate(int(rows[place]))}: the value {cells[place]!r:.60} {misfit}. Correct it, name the "
                    "field in text=, or pass max_errors to the loader."
                )
            cells[place] = None
        return self._of_python(cells)

    def parse_rows(self, rows: Rows, context: ReadContext) -> Values:
        parsed, faults = context.once(self._shard, rows, lambda: self._shard.parse(rows, context))
        if faults and not self._is_lenient:
            raise DataError(*faults[0].args)
        try:
            samples = self._samples(rows, parsed)
        except BadValue as error:
            raise DataError(f"{self.locate(int(rows[error.place]))}: {error}") from None
        # An array may be a view of Arrow's memory, which cannot be changed.
        return samples.copy() if isinstance(samples, np.ndarray) else samples

    def cache_key(self) -> str:
        return digest(super().cache_key(), repr(self._leaf), self._takes_any)

    def locate(self, row: int) -> str:
        return f"{super().locate(row)}, {self._leaf.name!r}"
