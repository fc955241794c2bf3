"""Holds columns whose values are in memory."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, offsets_of
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, ComputedColumn, Layout, Region, Storage
from batchwell.dataset.field import TEXT, Field, pick, shared_shape
from batchwell.dataset.ragged import Ragged
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.paths import shared_folder
from batchwell.io.urls import is_url

SAMPLED_ROWS = 64
# From this many rows on, a run costs less as a slice than row by row.
_LONG_RUN = 64
_DTYPE_AND_SHAPE = operator.attrgetter("dtype", "shape")


def content_digest(values: Values | str) -> str:
    if isinstance(values, np.ndarray):
        return digest(str(values.shape), values)
    return digest(*map(content_digest, values)) if isinstance(values, list) else digest(values)


class MemoryColumn(Column):
    """An array of rows, or a list of samples: arrays whose shapes vary, or text."""

    def __init__(self, values: Values, field: Field) -> None:
        self.values, self.field = values, field

    def __len__(self) -> int:
        return len(self.values)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return pick(self.values, rows, context)

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        return region.crop([self.values[row] for row in rows.tolist()])

    def sizes_on_axis(self, axis: int) -> Rows | None:
        if self.field.shape[axis] is not None:
            return super().sizes_on_axis(axis)
        return np.array([np.shape(sample)[axis] for sample in self.values], np.int64)

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        if region is not None or not isinstance(self.values, np.ndarray) or counts.mean() < _LONG_RUN:
            return super().read_runs(starts, counts, context, region)
        runs = [
            self.values[start : start + count] for start, count in zip(starts.tolist(), counts.tolist(), strict=True)
        ]
        out = context.empty((int(counts.sum()), *self.values.shape[1:]), self.field.dtype)
        return Ragged.of_lengths(np.concatenate(runs, out=out), counts)

    def stored_layout(self) -> Layout:
        return Layout((), False)

    def held_array(self) -> Array | None:
        """Return all the rows if they are in one array, which must not be changed."""
        return self.values if isinstance(self.values, np.ndarray) else None

    def storage(self) -> Storage:
        return Storage("memory", in_memory=True)

    def fingerprint(self) -> str:
        sampled = self.values[:: max(1, len(self) // SAMPLED_ROWS)]
        return digest(len(self), content_digest(sampled))

    def cache_key(self) -> str:
        return digest(repr(self.field), content_digest(self.values))


class LabelsWithBlanks(MemoryColumn):
    """Numbered labels without classes, among which -1 stands for a blank and is no value to do sums with."""


class IndexColumn(ComputedColumn):
    """Each row's own number."""

    field = Field(np.dtype(np.int64), ())

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return rows.copy()

    def fingerprint(self) -> str:
        return f"index {self._length}"


class TextColumn(Column):
    """Text in two flat arrays, where row `i` is the UTF-8 in `data[edges[i]:edges[i + 1]]`.

    Forked workers would each copy a list of strings, just by counting references.
    """

    field = Field(TEXT, ())

    def __init__(self, texts: Iterable[str]) -> None:
        pieces = [text.encode("utf-8", "surrogateescape") for text in texts]
        self.data = b"".join(pieces)
        self.edges = offsets_of(np.fromiter(map(len, pieces), np.int64, len(pieces)))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def at(self, row: int) -> str:
        return self.data[self.edges[row] : self.edges[row + 1]].decode("utf-8", "surrogateescape")

    def read_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        spans = zip(self.edges[rows].tolist(), self.edges[rows + 1].tolist(), strict=True)
        return [self.data[start:stop].decode("utf-8", "surrogateescape") for start, stop in spans]

    def storage(self) -> Storage:
        return Storage("memory", in_memory=True)

    def fingerprint(self) -> str:
        if not (len(self) and (os.path.isabs(self.at(0)) or is_url(self.at(0)))):
            return self.cache_key()
        # The folder that absolute paths share is left out, so that a state still fits data that was moved.
        paths = self.read_rows(np.arange(len(self)), ReadContext())
        start = len(shared_folder(paths))
        return TextColumn(path[start:] for path in paths).cache_key()

    def cache_key(self) -> str:
        return digest(self.data, self.edges)


def _text(value: Any) -> Any:
    if isinstance(value, list):
        return [_text(item) for item in value]
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def _of_samples(name: str, samples: list[Any]) -> MemoryColumn:
    """Make a column from samples one by one, whose shapes may vary."""
    if samples and all(isinstance(sample, str | bytes) for sample in samples):
        return MemoryColumn(_text(samples), Field(TEXT, ()))
    arrays = list(map(np.asarray, samples))
    # Each distinct type and shape is checked once, in the order of its first row.
    forms = dict.fromkeys(map(_DTYPE_AND_SHAPE, arrays))
    for dtype, sizes in forms:
        if dtype.hasobject or len(sizes) != arrays[0].ndim or (dtype.kind in "US") != (arrays[0].dtype.kind in "US"):
            row = operator.indexOf(map(_DTYPE_AND_SHAPE, arrays), (dtype, sizes))
            raise DataError(
                f"The field {name!r}, row {row}: samples must all be text, or all numbers with the same number of "
                f"axes, but this one is {samples[row]!r:.60}."
            )
    shape = shared_shape(sizes for _, sizes in forms)
    if None not in shape:
        return _of_array(np.array(arrays))
    if arrays[0].dtype.kind in "US":
        return MemoryColumn([_text(array.tolist()) for array in arrays], Field(TEXT, shape))
    dtype = np.result_type(*{dtype for dtype, sizes in forms if 0 not in sizes})
    if any(other != dtype for other, _ in forms):
        arrays = [array.astype(dtype, copy=False) for array in arrays]
    return MemoryColumn(arrays, Field(dtype, shape))


def _of_array(array: Array) -> MemoryColumn:
    if array.dtype.kind in "UST":
        return MemoryColumn(_text(array.tolist()), Field(TEXT, array.shape[1:]))
    return MemoryColumn(array, Field(array.dtype.newbyteorder("="), array.shape[1:]))


def memory_column(name: str, values: Any, axes: str = "") -> MemoryColumn:
    """Make a column of a list of samples, or of an array, which is not copied. An "n" in `axes` marks the rows."""
    if isinstance(values, list | tuple):
        return _of_samples(name, list(values))
    if np.ma.is_masked(values):
        raise ValueError(f"The field {name!r} has masked values, which a batch cannot show. Pass its .filled(value).")
    array = np.asarray(values)
    if array.ndim == 0:
        raise TypeError(
            f"The field {name!r} must be an array or a list with a sample for each row, not {values!r:.60}."
        )
    if "n" in axes and len(axes) == array.ndim:
        array = np.moveaxis(array, axes.index("n"), 0)
    return _of_samples(name, array.tolist()) if array.dtype.kind == "O" else _of_array(array)
