"""Works out the fields of records that no metadata describes, from the first of each split."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Bytes, DType, Rows, Values
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field
from batchwell.dataset.table import Table
from batchwell.errors import DataError, unknown
from batchwell.formats.api import Request
from batchwell.formats.columns.records import RecordColumn, Shards, intact_first_rows
from batchwell.formats.columns.spans import BYTES
from batchwell.formats.layout.array_layout import UNNAMED
from batchwell.formats.tfds.columns import SplitRecords, feature_columns, stored_column
from batchwell.formats.tfds.examples import FeatureKeys
from batchwell.formats.tfds.features import STRING, Leaf
from batchwell.formats.tfds.record_kernels import DELIMITED, FLOATS, INTEGERS, STRINGS, read_field
from batchwell.io import index_cache
from batchwell.io.context import ReadContext

_PROBED_RECORDS = 64
_TYPES: dict[int, DType] = {STRINGS: STRING, FLOATS: np.dtype(np.float32), INTEGERS: np.dtype(np.int64)}
_ADVICE = (
    f"The fields are those of the first {_PROBED_RECORDS} records. If records may lack a feature or differ in its "
    "length, name it in varying=; or leave it out with fields=."
)

# For each feature of an Example, the kind of its list, or 0 if it has none, and the number of values.
_Outline = dict[str, tuple[int, int]]


def _fields(message: Bytes) -> Iterator[tuple[int, Bytes]]:
    """Yield the tag and the content of each field of a protocol buffer, or raise ValueError if it is none."""
    content, stop = message.data, 0
    while stop < len(content):
        tag, start, stop = read_field(content, stop, len(content))  # type: ignore[arg-type]
        if stop < 0:
            raise ValueError("a field is malformed")
        yield tag, message[start:stop]


def _fields_among(message: Bytes, numbers: Collection[int]) -> list[tuple[int, Bytes]]:
    """Return the numbers and contents of a message's fields, which must all be messages or strings among `numbers`."""
    parts = list(_fields(message))
    if any(tag & 7 != DELIMITED or tag >> 3 not in numbers for tag, _ in parts):
        raise ValueError("a field is of another message")
    return [(tag >> 3, content) for tag, content in parts]


def _value_count(kind: int, values: Bytes) -> int:
    runs = [content for _, content in _fields(values)]
    if kind == INTEGERS:
        return sum(int(np.count_nonzero(run < 0x80)) for run in runs)
    return len(runs) if kind == STRINGS else sum(map(len, runs)) // 4


def _outline(record: Bytes) -> _Outline:
    """Describe a tf.train.Example. Any other record, such as a SequenceExample, has no features."""
    outline = {}
    try:
        for _, features in _fields_among(record, [1]):
            for _, entry in _fields_among(features, [1]):
                pair = dict(_fields_among(entry, [1, 2]))
                lists = _fields_among(pair.get(2, entry[:0]), _TYPES)
                outline[str(pair[1].data, "utf-8")] = (
                    lists[-1][0] if lists else 0,
                    sum(_value_count(kind, values) for kind, values in lists),
                )
    except (KeyError, ValueError):
        return {}
    return outline


def _first_outlines(shards: Shards) -> list[_Outline]:
    batches = intact_first_rows(shards.read, min(len(shards), _PROBED_RECORDS))
    if len(shards) and not batches:
        shards.read(np.zeros(1, np.int64), ReadContext())
    return [_outline(record) for batch in batches for record in batch.views()]


def _leaf(name: str, outlines: Sequence[_Outline], is_varying: bool) -> Leaf:
    """Return a feature as the records that have it show it. Its first kind counts, and a record of another is bad."""
    kinds, counts = zip(*(outline[name] for outline in outlines if name in outline), strict=True)
    count = counts[0] if len(set(counts)) == 1 and not is_varying else 0
    shape = () if count == 1 else (count or None,)
    return Leaf(name, (), _TYPES[next(filter(None, kinds), STRINGS)], shape, is_inferred=True)


class _WholeRecords(RecordColumn):
    """The bytes of each record."""

    def read_part(self, rows: Rows, context: ReadContext) -> Values:
        return [np.frombuffer(bytearray(view.data), np.uint8) for view in self.shards.read(rows, context).views()]


class _HasFeature(RecordColumn):
    """Whether each record has the feature `name`."""

    def __init__(self, shards: Shards, name: str) -> None:
        super().__init__(shards, Field(np.dtype(bool), ()), name, shards.record_bytes)
        self._name = name
        self._records = SplitRecords(shards, FeatureKeys([Leaf(name, ())]), shards.record_bytes)

    def read_part(self, rows: Rows, context: ReadContext) -> Values:
        return self._records.read(rows, context).have(self._name)

    def row_bytes(self) -> int:
        # A scan then takes few records at a time, and so stops soon after the one that it seeks.
        return self.record_bytes


def _search(shards: Shards, name: str) -> list[_Outline]:
    """Return the outline of a record that has a feature, or none if no record does. The result is cached."""
    column = _HasFeature(shards, name)

    def build() -> bytes:
        for rows, has_feature in scan([column], lambda rows: column.read(rows, ReadContext()), f"Looking for {name}"):
            if np.any(has_feature):
                (record,) = shards.read(rows[has_feature][:1], ReadContext()).views()
                return json.dumps([_outline(record)]).encode()
        return b"[]"

    content = index_cache.load_or_build_bytes(["feature", name, shards.paths()], shards.cache_key(), build)
    outlines: list[_Outline] = json.loads(content)
    return outlines


def _names_in(outlines: Iterable[_Outline]) -> set[str]:
    return set().union(*outlines)


def _feature_columns(
    splits: Mapping[str, Shards],
    outlines: Mapping[str, list[_Outline]],
    request: Request[Any],
    varying: Collection[str],
    binary: Collection[str],
) -> dict[str, dict[str, Column]]:
    """Return the columns of each split that has `outlines`, with one type for each feature."""
    all_outlines = [outline for split_outlines in outlines.values() for outline in split_outlines]
    named = {"field": request.fields or (), "feature in varying=:": varying, "feature in binary=:": binary}
    for argument, asked in named.items():
        for name in sorted(set(asked) - _names_in(all_outlines)):
            for split in (split for split in outlines if outlines[split]):
                if late_outlines := _search(splits[split], name):
                    outlines[split].append({name: late_outlines[0][name]})
                    all_outlines.append(outlines[split][-1])
                    break
            else:
                choices = sorted(_names_in(all_outlines))
                raise ValueError(f"{next(iter(splits.values())).paths()[0]}: {unknown(argument, name, choices)}")
    names = sorted(_names_in(all_outlines))
    leaves = [_leaf(name, all_outlines, name in varying) for name in names if request.wants(name)]
    records = {}
    for split, split_outlines in outlines.items():
        # A test split often has no labels.
        split_names = _names_in(split_outlines or all_outlines).union(varying)
        split_leaves = [leaf for leaf in leaves if leaf.name in split_names]
        keys = FeatureKeys(split_leaves, split_names.difference(varying), _ADVICE, is_complete=request.fields is None)
        records[split] = SplitRecords(splits[split], keys, splits[split].record_bytes)
    columns: dict[str, dict[str, Column]] = {split: {} for split in outlines}
    for leaf in leaves:
        having = {split: records[split] for split in records if leaf.name in records[split].keys.numbers}
        if leaf.name in binary:
            leaf_columns = {split: stored_column(having[split], leaf) for split in having}
        else:
            leaf_columns = feature_columns(leaf, having, request, _PROBED_RECORDS)
        for split, column in leaf_columns.items():
            columns[split][leaf.name] = column
    return columns


def inferred_tables(
    splits: Mapping[str, Shards], request: Request[Any], varying: Collection[str], binary: Collection[str], parses: bool
) -> dict[str, Table]:
    """Return each split's table: of features if most of the first records are Examples, and otherwise of bytes."""
    outlines: dict[str, list[_Outline]] = {}
    tables = {}
    for split, shards in splits.items():
        try:
            outlines[split] = _first_outlines(shards) if parses else []
        except DataError as error:
            if len(splits) == 1:
                raise
            tables[split] = Table({}, problem=str(error))
    are_examples = [bool(outline) for split_outlines in outlines.values() for outline in split_outlines]
    if are_examples and 2 * sum(are_examples) >= len(are_examples):
        columns = _feature_columns(splits, outlines, request, varying, binary)
    else:
        columns = {
            split: {UNNAMED: _WholeRecords(splits[split], BYTES, UNNAMED, splits[split].record_bytes)}
            for split in outlines
        }
    return tables | {split: splits[split].table(split_columns) for split, split_columns in columns.items()}
