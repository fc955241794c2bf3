"""Turns an HDF5 array's elements from their stored form into samples: text, sequences, compounds and opaque bytes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, cast

import h5py
import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows, Values
from batchwell._native.buffers import split_rows
from batchwell.dataset.column import Column, Layout, Read, Region
from batchwell.dataset.field import TEXT, Field, size_of
from batchwell.dataset.views import Conversion, starts_of, with_field
from batchwell.errors import DataError
from batchwell.formats.hdf5.elements import (
    Element,
    ElementKind,
    sequence_items,
)
from batchwell.formats.hdf5.files import text_of
from batchwell.formats.hdf5.heap import Heap, HeapReader
from batchwell.io.context import ReadContext

_BYTE = np.dtype(np.uint8)
_SAMPLED_ROWS = 16
_OBJECT_BYTES = 64
# Rows are read alone while decoding their references costs no more than this many times their own size.
_TOLERABLE_OVERHEAD = 8


def _byte_view(values: Array) -> Bytes:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(*values.shape, values.dtype.itemsize)


def _unpadded(data: bytes, padding: int) -> bytes:
    if padding == h5py.h5t.STR_NULLTERM:
        return data.partition(b"\0")[0]
    return (data.rstrip(b" ") if padding == h5py.h5t.STR_SPACEPAD else data).rstrip(b"\0")


def _nested(items: Sequence[object], shape: tuple[int, ...]) -> Any:
    if len(shape) <= 1:
        return items if shape else items[0]
    size = math.prod(shape[1:])
    return [_nested(items[index * size : (index + 1) * size], shape[1:]) for index in range(shape[0])]


def _strings(values: Bytes, padding: int) -> Iterator[bytes]:
    data, size = values.tobytes(), values.shape[-1]
    return (_unpadded(data[start : start + size], padding) for start in range(0, len(data), size))


def _texts(values: Bytes, padding: int) -> Any:
    texts = [text_of(string) for string in _strings(values, padding)]
    return _nested(texts, values.shape[:-1])


def _tidy(values: Array, element: Element) -> None:
    """Make the members of a structured array what h5py means them to be, in place."""
    for name, member in element.members.items():
        _tidy(values[name], member)
    if element.kind is ElementKind.FIXED_TEXT and element.padding != h5py.h5t.STR_NULLPAD:
        values[...] = np.array(list(_strings(_byte_view(values), element.padding)), values.dtype).reshape(values.shape)
    if element.item is not None:
        for index in np.ndindex(values.shape):
            values[index] = _items(sequence_items(values[index], element.item), element.item, copies=True)


def _items(values: Array, item: Element, *, copies: bool = False) -> Values:
    """Return the stored items of variable-length arrays in the form of a sample. With `copies`, they are a copy."""
    if item.kind is ElementKind.FIXED_TEXT:
        return list(_texts(_byte_view(values), item.padding))
    values = values.astype(
        _item_field(item).dtype if item.kind is not ElementKind.OPAQUE else values.dtype, copy=copies
    )
    _tidy(values, item)
    return _byte_view(values) if item.kind is ElementKind.OPAQUE else values


def _item_field(item: Element) -> Field:
    dtype = item.converted if item.stored is None else item.stored
    if item.kind is ElementKind.OPAQUE:
        return Field(_BYTE, (*dtype.shape, dtype.base.itemsize))
    return Field(TEXT if item.kind is ElementKind.FIXED_TEXT else dtype.base.newbyteorder("="), dtype.shape)


class _ElementBytes(Conversion):
    """Opaque or text elements, as bytes along a last axis."""

    def __init__(self, base: Column) -> None:
        super().__init__(base, Field(_BYTE, (*base.field.shape, base.field.dtype.itemsize)))

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        return _byte_view(np.asarray(self.base.read(rows, context)))


class _FixedText(Conversion):
    """Padded bytes, read as text."""

    def __init__(self, base: Column, padding: int) -> None:
        super().__init__(base, Field(TEXT, base.field.shape[:-1]), padding)
        self._padding = padding

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.read_region(rows, context, None)

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        values = self.base.read(rows, context, region)
        if isinstance(values, list):
            return [_texts(sample, self._padding) for sample in values]
        return list(_texts(values, self._padding))

    def row_bytes(self) -> int:
        return self.base.row_bytes() + _OBJECT_BYTES * math.prod(size or 1 for size in self.field.shape)


class _Structured(Conversion):
    """Whole compound elements, with their text and sequences as h5py means them."""

    def __init__(self, base: Column, element: Element) -> None:
        super().__init__(base, base.field, element)
        self._element = element

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values = self.base.read(rows, context)
        for part in values if isinstance(values, list) else [values]:
            _tidy(part, self._element)
        return values


class _Variable(Conversion):
    """Variable-length text or arrays. Where a row holds several, its sample is nested lists of them."""

    def __init__(self, base: Column, item: Element | None) -> None:
        field = Field(TEXT, base.field.shape)
        if item is not None:
            item_field = _item_field(item)
            field = Field(item_field.dtype, (*base.field.shape, None, *item_field.shape))
        super().__init__(base, field, item)
        self._item = item

    @abstractmethod
    def _resolve(self, elements: Array, rows: Rows, context: ReadContext) -> Sequence[object]:
        """Return what each of the flat `elements` stands for. `rows` has the row of each."""

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.read_region(rows, context, None)

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        if region is not None and len(region.shape) > len(self.base.field.shape):
            return super().read_region(rows, context, region)
        values = self.base.read(rows, context, region)
        if isinstance(values, np.ndarray) and values.ndim == 1:
            return list(self._resolve(values, rows, context))
        counts = [sample.size for sample in values]
        flat = np.concatenate([sample.reshape(-1) for sample in values])
        items = iter(self._resolve(flat, np.repeat(rows, counts), context))
        return [_nested(list(itertools.islice(items, sample.size)), sample.shape) for sample in values]

    def stored_layout(self) -> Layout:
        layout = self.base.stored_layout()
        return layout if self.base.field.shape else layout._replace(tile=None)

    @functools.cached_property
    def _typical_bytes(self) -> int:
        if not len(self):
            return 0
        rows = np.unique(np.linspace(0, len(self) - 1, min(len(self), _SAMPLED_ROWS), dtype=np.int64))
        with contextlib.suppress(DataError):
            return size_of(self.read(rows, ReadContext())) // len(rows)
        return 0

    def row_bytes(self) -> int:
        return self._typical_bytes + _OBJECT_BYTES

    def blocks(self, rows: Rows) -> Rows | None:
        # Filters apply only to the references. A chunk of those is little beside, say, one encoded image.
        blocks = self.base.blocks(rows)
        overhead = self.base.storage().amplification * self.base.row_bytes()
        return None if blocks is None or overhead <= _TOLERABLE_OVERHEAD * self._typical_bytes else blocks


class _FromHeap(_Variable):
    """Variable-length elements from their heap references. Rows from `_starts[i]` on are in the reader's heap `i`."""

    def __init__(self, base: Column, item: Element | None, heap: Heap) -> None:
        super().__init__(base, item)
        self.heap_reader = HeapReader([heap])
        self._starts = starts_of([base])

    def _resolve(self, elements: Array, rows: Rows, context: ReadContext) -> Sequence[object]:
        dtype = _BYTE if self._item is None or self._item.stored is None else self._item.stored
        owners = split_rows(self._starts, rows, self._starts[:-1])[0]
        data, starts = self.heap_reader.read(
            elements, owners, dtype.itemsize, context, lambda place: self.locate(int(rows[place]))
        )
        spans = zip((starts // dtype.itemsize).tolist(), elements["length"].tolist(), strict=True)
        if self._item is None:
            text = data.tobytes()
            return [
                text[start : start + size].partition(b"\0")[0].decode("utf-8", "surrogateescape")
                for start, size in spans
            ]
        items = _items(data.view(dtype.base).reshape(-1, *dtype.shape), self._item)
        return [items[start : start + size] for start, size in spans]

    def sizes_on_axis(self, axis: int) -> Rows | None:
        if axis or self.base.field.shape or not len(self):
            return super().sizes_on_axis(axis)
        return np.asarray(self.base.read(np.arange(len(self)), ReadContext()))["length"].astype(np.int64)

    def merge(self, parts: Sequence[Column]) -> Read:
        merged: _FromHeap = copy.copy(self)
        merged.heap_reader = HeapReader(part.heap_reader.heaps[0] for part in cast("Sequence[_FromHeap]", parts))
        merged._starts = starts_of(parts)
        return Conversion.merge(merged, parts)


class _FromObjects(_Variable):
    """Variable-length elements from the Python objects that h5py gives."""

    def _resolve(self, elements: Array, rows: Rows, context: ReadContext) -> Sequence[object]:
        if self._item is None:
            return [(text or b"").decode("utf-8", "surrogateescape") for text in elements.tolist()]
        return [_items(sequence_items(sequence, self._item), self._item, copies=True) for sequence in elements.tolist()]


def sample_column(base: Column, element: Element, heap: Heap | None) -> Column:
    """Return the samples that the elements in `base` stand for. Text and opaque ones may already be bytes."""
    if element.kind is ElementKind.COMPOUND:
        return _Structured(base, element)
    if element.kind is ElementKind.NUMBER:
        return with_field(base, dataclasses.replace(base.field, classes=element.names))
    if element.on_heap:
        if base.field.dtype.hasobject or heap is None:
            return _FromObjects(base, element.item)
        return _FromHeap(base, element.item, heap)
    data = base if base.field.dtype == _BYTE else _ElementBytes(base)
    return data if element.kind is ElementKind.OPAQUE else _FixedText(data, element.padding)


def raw_bytes_column(column: Column) -> Column | None:
    """Return a column of fixed-size strings as bytes, with their padding. Return None for any other column."""
    return column.base if isinstance(column, _FixedText) else None
