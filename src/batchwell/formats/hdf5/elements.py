"""Describes the elements of an HDF5 array, and turns them from their stored form into samples."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import io
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import h5py
import numpy as np
from h5py import h5t

from batchwell._native.arrays import Array, Bytes, DType, Rows, Values
from batchwell._native.buffers import split_rows
from batchwell.dataset.column import Column, Layout, Read, Region
from batchwell.dataset.field import TEXT, Field, size_of
from batchwell.dataset.views import Conversion, starts_of, with_field
from batchwell.errors import DataError
from batchwell.formats.hdf5.files import text_of
from batchwell.formats.hdf5.heap import Heap, HeapReader
from batchwell.io.context import ReadContext


class UnsupportedArray(DataError):
    """This error is for an array that is sound, but cannot be part of a batch."""


def unsupported(where: str, what: object) -> UnsupportedArray:
    """Return the error for an array that holds `what`."""
    return UnsupportedArray(f"{where}: it holds {what}, which cannot be part of a batch. Leave it out with fields=.")


_BITFIELDS = [getattr(h5t, f"STD_B{bits}{order}") for bits in (8, 16, 32, 64) for order in ("LE", "BE")]
# PyTables 3.12 gives a boolean a byte with one bit of precision, which h5py can neither make nor convert.
_BITFIELDS.append(h5t.decode(h5t.STD_B8LE.encode()[:-2] + b"\1\0"))


class ElementKind(enum.Enum):
    """These are the kinds of element that a batch can hold."""

    NUMBER = enum.auto()
    OPAQUE = enum.auto()
    FIXED_TEXT = enum.auto()
    VARIABLE_TEXT = enum.auto()
    SEQUENCE = enum.auto()
    COMPOUND = enum.auto()


class UnsupportedType(Exception):
    """This is raised for a type that no batch can hold. Its message completes "it holds ..."."""


@dataclass(frozen=True)
class Element:
    """This describes one element of an array. An HDF5 array type shows only as the shape of the dtypes."""

    kind: ElementKind
    converted: DType  # what h5py converts it to
    stored: DType | None  # its bytes in the file; None if only HDF5 can make sense of them
    padding: int = h5t.STR_NULLPAD
    item: Element | None = None  # of a sequence
    members: Mapping[str, Element] = dataclasses.field(default_factory=dict, hash=False)
    left_out: tuple[str, ...] = ()  # members whose types are not supported
    names: tuple[str, ...] | None = None  # of an enumeration that counts from 0

    @property
    def on_heap(self) -> bool:
        """Tell whether the element, or a member of it, has a variable length."""
        return bool(self.converted.hasobject)


def _heap_reference(address_size: int) -> DType | None:
    """Return the type of what an array holds in place of a variable-length element."""
    if address_size not in (2, 4, 8):
        return None
    return np.dtype([("length", "<u4"), ("collection", f"<u{address_size}"), ("index", "<u4")])


def _repeated(dtype: DType, shape: tuple[int, ...]) -> DType:
    return np.dtype((dtype.base, (*shape, *dtype.shape)))


def _is_exact(type_id: h5t.TypeID, dtype: DType) -> bool:
    """Tell whether the stored bytes are those of `dtype`. h5py calls even a 12-bit integer at bit 4 an int16."""
    if type_id.get_size() != dtype.itemsize:
        return False
    match type_id.get_class():
        case h5t.INTEGER:
            return bool(type_id.get_precision() == 8 * dtype.itemsize and type_id.get_offset() == 0)
        case h5t.ENUM:
            return _is_exact(type_id.get_super(), dtype)
        case h5t.BITFIELD:
            return type_id in _BITFIELDS
        case h5t.OPAQUE:
            return True
    return bool(type_id == h5t.py_create(dtype))


def _number(type_id: h5t.TypeID, dtype: DType) -> Element:
    labels = h5py.check_enum_dtype(dtype) or {}
    counts_from_zero = labels and sorted(labels.values()) == list(range(len(labels)))
    names = tuple(text_of(name) for name in sorted(labels, key=labels.__getitem__)) if counts_from_zero else None
    return Element(ElementKind.NUMBER, dtype, np.dtype(dtype.str) if _is_exact(type_id, dtype) else None, names=names)


def _compound(type_id: h5t.TypeID, address_size: int) -> Element:
    members, offsets, left_out = {}, {}, []
    exact, growth = True, 0
    # HDF5 reports the offsets in memory, where a variable-length member has another size than in the file.
    for index in sorted(range(type_id.get_nmembers()), key=type_id.get_member_offset):
        name, member_type = text_of(type_id.get_member_name(index)), type_id.get_member_type(index)
        try:
            member = _describe_type(member_type, address_size)
        except UnsupportedType:
            left_out.append(name)
            exact = exact and member_type.get_class() == h5t.TIME
            continue
        members[index], offsets[name] = (name, member), type_id.get_member_offset(index) + growth
        if member.stored is None:
            exact = False
        else:
            growth += member.stored.itemsize - member_type.get_size()
    if not members:
        raise UnsupportedType("a compound type with no member that can be read")
    named = dict(members[index] for index in sorted(members))
    in_memory = {name: type_id.get_member_offset(index) for index, (name, _) in members.items()}
    converted = np.dtype([(name, member.converted) for name, member in named.items()])
    stored = None
    if exact:
        stored = _structure(named, "stored", offsets, type_id.get_size() + growth)
        converted = _structure(named, "converted", in_memory, type_id.get_size())
    return Element(ElementKind.COMPOUND, converted, stored, members=named, left_out=tuple(left_out))


def _structure(members: Mapping[str, Element], form: str, offsets: Mapping[str, int], size: int) -> DType:
    formats = [getattr(member, form) for member in members.values()]
    places = [offsets[name] for name in members]
    return np.dtype({"names": list(members), "formats": formats, "offsets": places, "itemsize": size})


def _sequence(type_id: h5t.TypeID, address_size: int) -> Element:
    item = _describe_type(type_id.get_super(), address_size)
    if item.on_heap or item.left_out:
        raise UnsupportedType("variable-length arrays of variable-length items or of references")
    stored = None if item.stored is None else _heap_reference(address_size)
    return Element(ElementKind.SEQUENCE, h5py.vlen_dtype(item.converted), stored, item=item)


def _describe_type(type_id: h5t.TypeID, address_size: int) -> Element:
    """Describe a type in a file whose addresses have `address_size` bytes."""
    category = type_id.get_class()
    if category == h5t.REFERENCE:
        raise UnsupportedType("references to other objects")
    if category == h5t.VLEN:
        return _sequence(type_id, address_size)
    if category == h5t.ARRAY:
        base, shape = _describe_type(type_id.get_super(), address_size), type_id.get_array_dims()
        stored = None if base.stored is None else _repeated(base.stored, shape)
        return dataclasses.replace(base, converted=_repeated(base.converted, shape), stored=stored)
    try:
        dtype = type_id.dtype
    except (TypeError, ValueError) as error:
        if category != h5t.COMPOUND:
            raise UnsupportedType(f"a type that NumPy has no equivalent of ({error})") from error
        return _compound(type_id, address_size)
    if category == h5t.COMPOUND and dtype.kind != "c":
        return _compound(type_id, address_size)
    if category == h5t.STRING and type_id.is_variable_str():
        return Element(ElementKind.VARIABLE_TEXT, dtype, _heap_reference(address_size))
    if category == h5t.STRING:
        return Element(ElementKind.FIXED_TEXT, dtype, np.dtype(dtype.str), padding=type_id.get_strpad())
    if category == h5t.OPAQUE and dtype.kind not in "Mm":
        opaque = np.dtype(f"V{type_id.get_size()}")
        return Element(ElementKind.OPAQUE, opaque, opaque)
    return _number(type_id, dtype)


def describe_array(array: h5py.h5d.DatasetID) -> Element:
    """Describe an array's element, or raise UnsupportedType if it cannot be part of a batch."""
    return _describe_type(array.get_type(), h5py.h5i.get_file_id(array).get_create_plist().get_sizes()[0])


@functools.cache
def _mislabels_byte_order() -> bool:
    """Tell whether h5py calls a variable-length array's numbers native without swapping them, as 3.16 does."""
    foreign = np.dtype(np.int16).newbyteorder()
    with h5py.File(io.BytesIO(), "w") as file:
        probe = file.create_dataset("probe", (2,), h5py.vlen_dtype(foreign))
        probe[0] = np.array([1, 2], foreign)
        return bool(probe[0][0] != 1)


def sequence_items(sequence: Array | None, item: Element) -> Array:
    """Return the items of a variable-length array that h5py gave, in their true byte order."""
    dtype = item.converted
    if sequence is None or not sequence.size:
        return np.empty(0, dtype)
    if dtype.names is None and not dtype.base.isnative and _mislabels_byte_order():
        return sequence.view(dtype.base)
    return sequence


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
            values[index] = _items(sequence_items(values[index], element.item), element.item, own=True)


def _items(values: Array, item: Element, *, own: bool = False) -> Values:
    """Return the stored items of variable-length arrays in the form of a sample. With `own`, they are a copy."""
    if item.kind is ElementKind.FIXED_TEXT:
        return list(_texts(_byte_view(values), item.padding))
    values = values.astype(_item_field(item).dtype if item.kind is not ElementKind.OPAQUE else values.dtype, copy=own)
    _tidy(values, item)
    return _byte_view(values) if item.kind is ElementKind.OPAQUE else values


def _item_field(item: Element) -> Field:
    dtype = item.converted if item.stored is None else item.stored
    if item.kind is ElementKind.OPAQUE:
        return Field(_BYTE, (*dtype.shape, dtype.base.itemsize))
    return Field(TEXT if item.kind is ElementKind.FIXED_TEXT else dtype.base.newbyteorder("="), dtype.shape)


class _ElementBytes(Conversion):
    """This gives opaque or text elements as bytes along a last axis."""

    def __init__(self, base: Column) -> None:
        super().__init__(base, Field(_BYTE, (*base.field.shape, base.field.dtype.itemsize)))

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        return _byte_view(np.asarray(self.base.read(rows, context)))


class _FixedText(Conversion):
    """This gives padded bytes as text."""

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
    """This gives compound elements whole, with their text and sequences as h5py means them."""

    def __init__(self, base: Column, element: Element) -> None:
        super().__init__(base, base.field, element)
        self._element = element

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values = self.base.read(rows, context)
        for part in values if isinstance(values, list) else [values]:
            _tidy(part, self._element)
        return values


class _Variable(Conversion):
    """This gives variable-length text or arrays. Where a row holds several, its sample is nested lists of them."""

    def __init__(self, base: Column, item: Element | None) -> None:
        field = Field(TEXT, base.field.shape)
        if item is not None:
            own = _item_field(item)
            field = Field(own.dtype, (*base.field.shape, None, *own.shape))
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
    """This follows heap references. Rows from `_starts[i]` on belong to the reader's heap `i`."""

    def __init__(self, base: Column, item: Element | None, heap: Heap) -> None:
        super().__init__(base, item)
        self.heap_reader, self._starts = HeapReader([heap]), starts_of([base])

    def _resolve(self, elements: Array, rows: Rows, context: ReadContext) -> Sequence[object]:
        dtype = _BYTE if self._item is None or self._item.stored is None else self._item.stored
        owners = split_rows(self._starts, rows, self._starts[:-1])[0]
        data, starts = self.heap_reader.read(
            elements, owners, dtype.itemsize, context, lambda at: self.locate(int(rows[at]))
        )
        spans = zip((starts // dtype.itemsize).tolist(), elements["length"].tolist(), strict=True)
        if self._item is None:
            text = data.tobytes()
            return [text[at : at + size].partition(b"\0")[0].decode("utf-8", "surrogateescape") for at, size in spans]
        items = _items(data.view(dtype.base).reshape(-1, *dtype.shape), self._item)
        return [items[at : at + size] for at, size in spans]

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
    """This converts the Python objects that h5py gives."""

    def _resolve(self, elements: Array, rows: Rows, context: ReadContext) -> Sequence[object]:
        if self._item is None:
            return [(text or b"").decode("utf-8", "surrogateescape") for text in elements.tolist()]
        return [_items(sequence_items(one, self._item), self._item, own=True) for one in elements.tolist()]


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
