"""The features of a split's records as columns. One read of the records serves them all."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.field import TEXT, Field, fixed_shape, sample_bytes
from batchwell.formats.tfds.features import STRING, Leaf
from batchwell.formats.tfds.items import Items
from batchwell.formats.tfds.records.examples import Examples, Keys
from batchwell.formats.tfds.records.shards import Shards
from batchwell.io.context import ReadContext

# A small field of more records than this, such as every label of a dataset, is read a part at a time.
_MOST_AT_ONCE = 256 << 20
_PART_BYTES = 32 << 20
_GUESSED_LIST_BYTES = 1024


class SplitRecords:
    """The records of a split. `record_bytes` is about how large one is."""

    def __init__(self, shards: Shards, keys: Keys, record_bytes: int) -> None:
        self.shards = shards
        self.record_bytes = record_bytes
        self._keys = keys
        self._cache_key: str | None = None

    def read(self, rows: Rows, context: ReadContext) -> Examples:
        shards, keys = self.shards, self._keys
        return context.once(
            self, rows, lambda: Examples(shards.read(rows, context), keys, lambda place: shards.locate(rows[place]))
        )

    def fingerprint(self) -> str:
        """Looks inside the first and the last shard only, as there may be thousands."""
        files = self.shards.files
        sizes = np.array([self.shards.lengths, [file.size for file in files]], np.int64)
        return digest(sizes, *(file.fingerprint() for file in files[:1] + files[-1:]))

    def cache_key(self) -> str:
        if self._cache_key is None:
            self._cache_key = digest(repr(self.shards.lengths), *(file.cache_key() for file in self.shards.files))
        return self._cache_key


def _field(leaf: Leaf) -> Field:
    if leaf.encoding == "image":
        return Field(np.dtype(np.uint8), (*leaf.lengths, None))
    if leaf.dtype == STRING:
        return Field(np.dtype(np.uint8), (*leaf.lengths, *leaf.shape, None))
    return Field(leaf.dtype, leaf.lengths + leaf.shape, classes=leaf.classes)


class FeatureColumn(Column):
    """A leaf as it is stored: images are the bytes of their files."""

    def __init__(self, records: SplitRecords, leaf: Leaf) -> None:
        self.field = _field(leaf)
        self._records = records
        self._shards = records.shards
        self._leaf = leaf

    def __len__(self) -> int:
        return len(self._shards)

    def _items(self, rows: Rows, context: ReadContext) -> Items:
        return Items(self._leaf, self._records.read(rows, context), context)

    def _read(self, rows: Rows, context: ReadContext) -> Values:
        return self._items(rows, context).read()

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        record_bytes = self._records.record_bytes
        if len(rows) * record_bytes <= _MOST_AT_ONCE or 4 * self.row_bytes() > record_bytes:
            return self._read(rows, context)
        shape, step = fixed_shape(self.field), max(1, _PART_BYTES // record_bytes)
        values: Any = np.empty(len(rows), object) if shape is None else np.empty((len(rows), *shape), self.field.dtype)
        for places in np.split(np.argsort(rows, kind="stable"), range(step, len(rows), step)):
            # Its own context, so that nothing keeps the part's records.
            own = ReadContext()
            part = self._read(rows[places], own)
            values[places] = np.fromiter(part, object, len(part)) if shape is None else part
            context.absorb(own)
        batch: Values = values.tolist() if shape is None else values
        return batch

    def blocks(self, rows: Rows) -> Rows | None:
        return self._shards.blocks(rows)

    def row_bytes(self) -> int:
        size, record_bytes = sample_bytes(self.field), self._records.record_bytes
        if size is not None:
            return size
        is_list = self._leaf.dtype == TEXT or (self._leaf.encoding == "none" and self._leaf.dtype != STRING)
        return min(record_bytes, _GUESSED_LIST_BYTES) if is_list else record_bytes

    def storage(self) -> Storage:
        shards = self._shards
        group = shards.largest_group
        return Storage(
            shards.layout,
            (group,) if group > 1 else None,
            shards.filters(),
            shards.fallback(),
            float(group),
            library="array-record",
        )

    def fingerprint(self) -> str:
        return digest(self._records.fingerprint(), self._leaf.name)

    def cache_key(self) -> str:
        return digest(type(self).__name__, self._records.cache_key(), repr(self._leaf))

    def paths(self) -> list[str]:
        return [file.path for file in self._shards.files]

    def files_read(self) -> Iterable[str]:
        yield from self.paths()
        for folder in {Path(path).parent for path in self.paths()}:
            yield from map(str, [*folder.glob("*.json"), *folder.glob("*.labels.txt")])

    def locate(self, row: int) -> str:
        return f"{self._shards.locate(row)}, feature {self._leaf.name!r}"

    def close(self) -> None:
        self._shards.close()
