"""A batch of tf.train.Example messages, from which each feature's values are taken on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows, as_bytes
from batchwell.errors import DataError
from batchwell.formats.tfds.records.pieces import Records
from batchwell.io.context import ReadContext

# The field numbers of the three kinds of list.
STRINGS, FLOATS, INTEGERS = 1, 2, 3
_KIND_NAMES = {STRINGS: "byte strings", FLOATS: "floats", INTEGERS: "integers"}
# Copying fewer values, or counting the integers in fewer bytes, takes less time than getting the GIL back would.
_MOST_BRIEF_VALUES, _MOST_BRIEF_COUNTED = 1 << 14, 1 << 18
_NO_BYTES = np.empty(0, np.uint8)
_INT64 = np.dtype(np.int64)


class Keys:
    """The names of the features to look for."""

    def __init__(self, names: Iterable[str]) -> None:
        self.numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        encoded = [name.encode("utf-8", "replace") for name in self.numbers]
        self.text = np.frombuffer(b"".join(encoded), np.uint8).copy()
        self.edges = np.cumsum([0, *map(len, encoded)], dtype=np.int64)


class Lists(NamedTuple):
    """Record `i` has `values[edges[i]:edges[i + 1]]`."""

    values: Any
    edges: Rows


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    # A uint64 is stored as the int64 with the same bits.
    limits = np.iinfo(dtype if dtype.kind in "iu" and dtype.itemsize < 8 else _INT64)
    return limits.min, limits.max


class Examples:
    """`locate` says where the record at a place in the batch is stored, for errors."""

    def __init__(self, records: Records, keys: Keys, locate: Callable[[int], str]) -> None:
        from batchwell.formats.tfds.records.example_kernels import find_features

        self._data = records.data
        self._keys = keys
        self._locate = locate
        self._spans = np.empty((len(keys.numbers), len(records.starts), 2), np.int64)
        bad = find_features(*records, keys.text, keys.edges, self._spans)
        if bad >= 0:
            raise DataError(f"{locate(bad)}: the record is not a tf.train.Example. Prepare the dataset again.")

    def __len__(self) -> int:
        return self._spans.shape[1]

    def error(self, place: int, key: str, problem: str) -> DataError:
        return DataError(
            f"{self._locate(place)}: the feature {key!r} {problem}. The record does not match features.json: "
            "prepare the dataset again, or leave the feature out with fields=."
        )

    def numbers(self, key: str, dtype: np.dtype[Any], count: int | None, context: ReadContext) -> Lists:
        """One flat array of the records' numbers. `count` is how many each must have, if that is fixed."""
        if dtype.kind != "f":
            return self._lists(key, INTEGERS, count, dtype, context)
        values, edges = self._lists(key, FLOATS, count, np.dtype(np.float32), context)
        with np.errstate(all="ignore"):
            return Lists(values.astype(dtype, copy=False), edges)

    def strings(self, key: str, count: int | None, context: ReadContext) -> Lists:
        """One list of the records' byte strings, as views of the batch."""
        spans, edges = self._lists(key, STRINGS, count, _INT64, context)
        data: Bytes = self._data
        ends = iter(spans.tolist())
        return Lists([data[start:stop] for start, stop in zip(ends, ends, strict=True)], edges)

    def _lists(self, key: str, kind: int, count: int | None, dtype: np.dtype[Any], context: ReadContext) -> Lists:
        from batchwell.formats.tfds.records import example_kernels as kernels

        spans, edges = self._spans[self._keys.numbers[key]], np.empty(len(self) + 1, np.int64)
        arguments = self._data, spans, kind, -1 if count is None else count, dtype.itemsize, *_limits(dtype), edges
        # Counting first means that no memory is taken on the word of features.json.
        counted = (len(self._data) if count is None else count * len(self)) if kind == INTEGERS else 0
        read = kernels.read_lists if counted > _MOST_BRIEF_COUNTED else kernels.read_short_lists
        status, place = read(*arguments, _NO_BYTES)
        values: Array = np.empty(0, dtype)
        if status == kernels.DONE and edges[-1]:
            values = context.empty((int(edges[-1]) * (2 if kind == STRINGS else 1),), dtype)
            read = kernels.read_lists if edges[-1] > _MOST_BRIEF_VALUES else kernels.read_short_lists
            status, place = read(*arguments, as_bytes(values))
        if status == kernels.DONE:
            return Lists(values, edges)
        if status == kernels.OTHER_COUNT:
            found = edges[place + 1] - edges[place]
            problem = f"has {found:,} values, not {count:,}" if spans[place, 1] else "is missing"
        else:
            problem = {
                kernels.MALFORMED: "is malformed",
                kernels.OTHER_KIND: f"is not a list of {_KIND_NAMES[kind]}",
                kernels.OUT_OF_RANGE: f"has a value that does not fit {dtype}",
            }[status]
        raise self.error(place, key, problem)
