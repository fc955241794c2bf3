"""Describes the elements of an HDF5 array: their kind, their bytes in the file, and what h5py converts them to."""

from __future__ import annotations

import dataclasses
import enum
import functools
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from h5py import h5t

from batchwell._native.arrays import Array, DType
from batchwell.errors import DataError
from batchwell.formats.hdf5.files import text_of


class UnsupportedArray(DataError):
    """An array is valid, but cannot be part of a batch."""


def unsupported(where: str, what: object) -> UnsupportedArray:
    """Return the error for an array that holds `what`."""
    return UnsupportedArray(f"{where}: it holds {what}, which cannot be part of a batch. Leave it out with fields=.")


_BITFIELDS = [getattr(h5t, f"STD_B{bits}{order}") for bits in (8, 16, 32, 64) for order in ("LE", "BE")]
# PyTables 3.12 gives a boolean a byte with one bit of precision, which h5py can neither make nor convert.
_BITFIELDS.append(h5t.decode(h5t.STD_B8LE.encode()[:-2] + b"\1\0"))


class ElementKind(enum.Enum):
    """The kinds of element that a batch can hold."""

    NUMBER = enum.auto()
    OPAQUE = enum.auto()
    FIXED_TEXT = enum.auto()
    VARIABLE_TEXT = enum.auto()
    SEQUENCE = enum.auto()
    COMPOUND = enum.auto()


class UnsupportedType(Exception):
    """No batch can hold this type. The message completes "it holds ..."."""


@dataclass(frozen=True)
class Element:
    """One element of an array. An HDF5 array type shows only as the shape of the dtypes."""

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
    is_exact, growth = True, 0
    # HDF5 reports the offsets in memory, where a variable-length member has another size than in the file.
    for index in sorted(range(type_id.get_nmembers()), key=type_id.get_member_offset):
        name = text_of(type_id.get_member_name(index))
        member_type = type_id.get_member_type(index)
        try:
            member = _describe_type(member_type, address_size)
        except UnsupportedType:
            left_out.append(name)
            is_exact = is_exact and member_type.get_class() == h5t.TIME
            continue
        members[index], offsets[name] = (name, member), type_id.get_member_offset(index) + growth
        if member.stored is None:
            is_exact = False
        else:
            growth += member.stored.itemsize - member_type.get_size()
    if not members:
        raise UnsupportedType("a compound type with no member that can be read")
    by_name = dict(members[index] for index in sorted(members))
    memory_offsets = {name: type_id.get_member_offset(index) for index, (name, _) in members.items()}
    converted = np.dtype([(name, member.converted) for name, member in by_name.items()])
    stored = None
    if is_exact:
        stored_types = {name: member.stored for name, member in by_name.items()}
        converted_types = {name: member.converted for name, member in by_name.items()}
        stored = _structure(stored_types, offsets, type_id.get_size() + growth)
        converted = _structure(converted_types, memory_offsets, type_id.get_size())
    return Element(ElementKind.COMPOUND, converted, stored, members=by_name, left_out=tuple(left_out))


def _structure(types: Mapping[str, DType | None], offsets: Mapping[str, int], size: int) -> DType:
    places = [offsets[name] for name in types]
    formats: list[Any] = list(types.values())
    return np.dtype({"names": list(types), "formats": formats, "offsets": places, "itemsize": size})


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
        base = _describe_type(type_id.get_super(), address_size)
        shape = type_id.get_array_dims()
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
