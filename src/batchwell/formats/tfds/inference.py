"""Works out the fields of records that no metadata describes, from the first of each split."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Bytes, DType, Rows, Values
from batchwell.dataset.column import Column
from batchwell.dataset.table import Table
from batchwell.errors import DataError, unknown
from batchwell.formats.api import Request
from batchwell.formats.columns.records import RecordColumn, Shards, sound_first_rows
from batchwell.formats.columns.spans import BYTES
from batchwell.formats.layout.array_layout import UNNAMED
from batchwell.formats.tfds.columns import SplitRecords, feature_columns
from batchwell.formats.tfds.examples import FeatureKeys
from batchwell.formats.tfds.metadata import STRING, Leaf
from batchwell.formats.tfds.record_kernels import DELIMITED, FLOATS, INTEGERS, STRINGS, read_field
from batchwell.io.context import ReadContext

_PROBED_RECORDS = 64
_TYPES: dict[int, DType] = {STRINGS: STRING, FLOATS: np.dtype(np.float32), INTEGERS: np.dtype(np.int64)}
_ADVICE = (
    f"The fields are those of the first {_PROBED_RECORDS} records. If records may lack a feature or differ in its "
    "length, name it in varying=; or leave it out with fields=."
)

# For each feature of an Example, the kind of its list, or 0 if it has none, and the number of values.
_Outline = dict[str, tuple[int, int]]


def _parts(message: Bytes) -> Iterator[tuple[int, Bytes]]:
    """Yield the tag and the content of each field of a protocol buffer, or raise ValueError if it is none."""
    stop, content = 0, message.data
    while stop < len(content):
        tag, start, stop = read_field(content, stop, len(content))  # type: ignore[arg-type]
        if stop < 0:
            raise ValueError("a field is malformed")
        yield tag, message[start:stop]


def _only(message: Bytes, numbers: Collection[int]) -> list[tuple[int, Bytes]]:
    """Return the numbers and contents of a message's fields, which must all be messages or strings among `numbers`."""
    parts = list(_parts(message))
    if any(tag & 7 != DELIMITED or tag >> 3 not in numbers for tag, _ in parts):
        raise ValueError("a field is of another message")
    return [(tag >> 3, content) for tag, content in parts]


def _value_count(kind: int, values: Bytes) -> int:
    runs = [content for _, content in _parts(values)]
    if kind == INTEGERS:
        return sum(int(np.count_nonzero(run < 0x80)) for run in runs)
    return len(runs) if kind == STRINGS else sum(map(len, runs)) // 4


def _outline(record: Bytes) -> _Outline:
    """Describe a tf.train.Example. Any other record, such as a SequenceExample, has no features."""
    outline = {}
    try:
        for _, features in _only(record, [1]):
            for _, entry in _only(features, [1]):
                pair = dict(_only(entry, [1, 2]))
                lists = _only(pair.get(2, entry[:0]), _TYPES)
                outline[str(pair[1].data, "utf-8")] = (
                    lists[-1][0] if lists else 0,
                    sum(_value_count(kind, values) for kind, values in lists),
                )
    except (KeyError, ValueError):
        return {}
    return outline


def _first_outlines(shards: Shards) -> list[_Outline]:
    batches = sound_first_rows(shards.read, min(len(shards), _PROBED_RECORDS))
    if len(shards) and not batches:
        shards.read(np.zeros(1, np.int64), ReadContext())
    return [_outline(record) for batch in batches for record in batch.views()]


def _leaf(name: str, outlines: Sequence[_Outline], is_varying: bool) -> Leaf:
    """Return a feature as the records that have it show it. Its first kind counts, and a record of another is bad."""
    kinds, counts = zip(*(outline[name] for outline in outlines if name in outline), strict=True)
    count = counts[0] if len(set(counts)) == 1 and not is_varying else 0
    return Leaf(name, (), _TYPES[next(filter(None, kinds), STRINGS)], () if count == 1 else (count or None,))


class _WholeRecords(RecordColumn):
    """The bytes of each record."""

    def read_part(self, rows: Rows, context: ReadContext) -> Values:
        return [np.frombuffer(bytearray(view.data), np.uint8) for view in self.shards.read(rows, context).views()]


def inferred_tables(
    splits: Mapping[str, Shards], request: Request[Any], varying: Collection[str], parses: bool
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
    every = [outline for some in outlines.values() for outline in some]
    columns: dict[str, dict[str, Column]] = {split: {} for split in outlines}
    if 2 * sum(map(bool, every)) < max(1, len(every)):
        for split in outlines:
            columns[split][UNNAMED] = _WholeRecords(splits[split], BYTES, UNNAMED, splits[split].record_bytes)
    else:
        names = sorted(set().union(*every))
        for argument, given in {"field": request.fields or (), "feature in varying=:": varying}.items():
            for name in set(given).difference(names):
                raise ValueError(f"{next(iter(splits.values())).paths()[0]}: {unknown(argument, name, names)}")
        leaves = [_leaf(name, every, name in varying) for name in names if request.wants(name)]
        keys = FeatureKeys(leaves, set(names).difference(varying), _ADVICE)
        records = {split: SplitRecords(splits[split], keys, splits[split].record_bytes) for split in outlines}
        for leaf in leaves:
            # A test split often has no labels.
            having = {
                split: records[split]
                for split, some in outlines.items()
                if leaf.name in varying or not some or any(leaf.name in outline for outline in some)
            }
            for split, column in feature_columns(leaf, having, request, _PROBED_RECORDS).items():
                columns[split][leaf.name] = column
    tables |= {split: splits[split].table(fields) for split, fields in columns.items()}
    return tables
