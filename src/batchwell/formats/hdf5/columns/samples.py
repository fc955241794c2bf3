"""Turns stored elements into samples: members of compounds, bytes, text and variable-length arrays."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows, Values
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.values import size_of
from batchwell.dataset.views import Conversion, with_field
from batchwell.errors import DataError
from batchwell.formats.hdf5.storage.elements import Element, Kind
from batchwell.formats.hdf5.storage.h5py_reader import sequence_items
from batchwell.formats.hdf5.storage.heap import Heap
from batchwell.io.context import ReadContext

_BYTE = np.dtype(np.uint8)
_SAMPLED_ROWS = 16
_OBJECT_BYTES = 64
# Rows are read alone while decoding their references costs no more than this many times their own size.
_TOLERABLE_OVERHEAD = 8


def _bytes_of(values: Array) -> Bytes:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(*values.shape, values.dtype.itemsize)


def _unpadded(data: bytes, padding: int) -> bytes:
    if padding == h5py.h5t.STR_NULLTERM:
        return data.partition(b"\0")[0]
    return (data.rstrip(b" ") if padding == h5py.h5t.STR_SPACEPAD else data).rstrip(b"\0")


def _nested(items: list[Any], shape: tuple[int, ...]) -> Any:
    if len(shape) <= 1:
        return items if shape else items[0]
    size = math.prod(shape[1:])
    return [_nested(items[index * size : (index + 1) * size], shape[1:]) for index in range(shape[0])]


def _strings(values: Bytes, padding: int) -> Iterator[bytes]:
    data, size = values.tobytes(), values.shape[-1]
    return (_unpadded(data[start : start + size], padding) for start in range(0, len(data), size))


def _texts(values: Bytes, padding: int) -> Any:
    texts = [string.decode("utf-8", "surrogateescape") for string in _strings(values, padding)]
    return _nested(texts, values.shape[:-1])


def _tidy(values: Array, element: Element) -> None:
    """Make the members of a structured array what h5py means them to be, in place."""
    for name, member in element.members.items():
        _tidy(values[name], member)
    if element.kind is Kind.FIXED_TEXT and element.padding != h5py.h5t.STR_NULLPAD:
        values[...] = np.array(list(_strings(_bytes_of(values), element.padding)), values.dtype).reshape(values.shape)
    if element.item is not None:
        for index in np.ndindex(values.shape):
            values[index] = _items(sequence_items(values[index], element.item), element.item, copy=True)


def _items(values: Array, item: Element, *, copy: bool = False) -> Any:
    """The stored items of variable-length arrays, in the form of a sample."""
    if item.kind is Kind.FIXED_TEXT:
        return _texts(_bytes_of(values), item.padding)
    values = values.astype(_item_field(item).dtype if item.kind is not Kind.OPAQUE else values.dtype, copy=copy)
    _tidy(values, item)
    return _bytes_of(values) if item.kind is Kind.OPAQUE else values


def _item_field(item: Element) -> Field:
    dtype = item.converted if item.stored is None else item.stored
    if item.kind is Kind.OPAQUE:
        return Field(_BYTE, (*dtype.shape, dtype.base.itemsize))
    return Field(TEXT if item.kind is Kind.FIXED_TEXT else dtype.base.newbyteorder("="), dtype.shape)


class _ElementBytes(Conversion):
    """Opaque or text elements, as bytes along a last axis."""

    def __init__(self, base: Column) -> None:
        super().__init__(base, Field(_BYTE, (*base.field.shape, base.field.dtype.itemsize)))

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        return _bytes_of(np.asarray(self.base.read(rows, context)))


class _FixedText(Conversion):
    def __init__(self, base: Column, padding: int) -> None:
        super().__init__(base, Field(TEXT, base.field.shape[:-1]), padding)
        self._padding = padding

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values = self.base.read(rows, context)
        if isinstance(values, list):
            return [_texts(sample, self._padding) for sample in values]
        return list(_texts(values, self._padding))

    def row_bytes(self) -> int:
        return self.base.row_bytes() + _OBJECT_BYTES * math.prod(size or 1 for size in self.field.shape)


class _Structured(Wrapper):
    def __init__(self, base: Column, element: Element) -> None:
        super().__init__(base, base.field)
        self._element = element

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values = self.base.read(rows, context)
        for part in values if isinstance(values, list) else [values]:
            _tidy(part, self._element)
        return values


class _Variable(Wrapper):
    """Variable-length text or arrays. Where a row holds several, its sample is nested lists of them."""

    def __init__(self, base: Column, item: Element | None) -> None:
        field = Field(TEXT, base.field.shape)
        if item is not None:
            own = _item_field(item)
            field = Field(own.dtype, (*base.field.shape, None, *own.shape))
        super().__init__(base, field)
        self._item = item

    @abstractmethod
    def _resolve(self, elements: Array, owners: Rows, context: ReadContext) -> list[Any]:
        """What each of the flat `elements` stands for. `owners` has the row of each."""

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values = self.base.read(rows, context)
        if isinstance(values, np.ndarray) and values.ndim == 1:
            return self._resolve(values, rows, context)
        counts = [sample.size for sample in values]
        flat = np.concatenate([sample.reshape(-1) for sample in values])
        items = iter(self._resolve(flat, np.repeat(rows, counts), context))
        return [_nested(list(itertools.islice(items, sample.size)), sample.shape) for sample in values]

    @functools.cached_property
    def _typical_bytes(self) -> int:
        rows = np.unique(np.linspace(0, len(self) - 1, min(len(self), _SAMPLED_ROWS), dtype=np.int64))
        with contextlib.suppress(DataError):
            return size_of(self.read(rows, ReadContext())) // len(rows) if len(rows) else 0
        return 0

    def row_bytes(self) -> int:
        return self._typical_bytes + _OBJECT_BYTES

    def blocks(self, rows: Rows) -> Rows | None:
        # Filters apply only to the references. A chunk of those is little beside, say, one encoded image.
        blocks = self.base.blocks(rows)
        overhead = self.base.storage().amplification * self.base.row_bytes()
        return None if blocks is None or overhead <= _TOLERABLE_OVERHEAD * self._typical_bytes else blocks


class _FromHeap(_Variable):
    def __init__(self, base: Column, item: Element | None, heap: Heap) -> None:
        super().__init__(base, item)
        self._heap = heap

    def _resolve(self, elements: Array, owners: Rows, context: ReadContext) -> list[Any]:
        dtype = _BYTE if self._item is None or self._item.stored is None else self._item.stored
        data, edges = self._heap.read(elements, dtype.itemsize, context, lambda at: self.locate(int(owners[at])))
        spans = itertools.pairwise((edges // dtype.itemsize).tolist())
        if self._item is None:
            text = data.tobytes()
            return [text[start:stop].partition(b"\0")[0].decode("utf-8", "surrogateescape") for start, stop in spans]
        items = _items(data.view(dtype.base).reshape(-1, *dtype.shape), self._item)
        return [items[start:stop] for start, stop in spans]


class _FromObjects(_Variable):
    def _resolve(self, elements: Array, owners: Rows, context: ReadContext) -> list[Any]:
        if self._item is None:
            return [(text or b"").decode("utf-8", "surrogateescape") for text in elements.tolist()]
        return [_items(sequence_items(one, self._item), self._item, copy=True) for one in elements.tolist()]


def sample_column(base: Column, element: Element, heap: Heap | None) -> Column:
    """The samples that the elements in `base` stand for. Text and opaque ones may already be bytes."""
    if element.kind is Kind.COMPOUND:
        return _Structured(base, element)
    if element.kind is Kind.NUMBER:
        return with_field(base, dataclasses.replace(base.field, classes=element.names))
    if element.on_heap:
        if base.field.dtype.hasobject or heap is None:
            return _FromObjects(base, element.item)
        return _FromHeap(base, element.item, heap)
    data = base if base.field.dtype == _BYTE else _ElementBytes(base)
    return data if element.kind is Kind.OPAQUE else _FixedText(data, element.padding)


def raw_bytes_column(column: Column) -> Column | None:
    """For a column of fixed-size strings: the same rows as bytes, with their padding. Else None."""
    return column.base if isinstance(column, _FixedText) else None
