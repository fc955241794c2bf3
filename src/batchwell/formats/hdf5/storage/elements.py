"""What one element of an HDF5 array is, and whether NumPy can take its stored bytes as they are."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from h5py import h5t

_BITFIELDS = [getattr(h5t, f"STD_B{bits}{order}") for bits in (8, 16, 32, 64) for order in ("LE", "BE")]


class Kind(enum.Enum):
    NUMBER = enum.auto()
    OPAQUE = enum.auto()
    FIXED_TEXT = enum.auto()
    VARIABLE_TEXT = enum.auto()
    SEQUENCE = enum.auto()
    COMPOUND = enum.auto()


class UnsupportedType(Exception):
    """The message completes "it holds ..."."""


@dataclass(frozen=True)
class Element:
    """An array type shows only as the shape of the dtypes."""

    kind: Kind
    converted: np.dtype[Any]  # what h5py converts it to
    stored: np.dtype[Any] | None  # its bytes in the file; None if only HDF5 can make sense of them
    padding: int = h5t.STR_NULLPAD
    item: Element | None = None  # of a sequence
    members: Mapping[str, Element] = dataclasses.field(default_factory=dict)
    left_out: tuple[str, ...] = ()  # members whose types are not supported
    names: tuple[str, ...] | None = None  # of an enumeration that counts from 0

    @property
    def on_heap(self) -> bool:
        return bool(self.converted.hasobject)


def heap_reference(address_size: int) -> np.dtype[Any] | None:
    """What an array holds in place of a variable-length element."""
    if address_size not in (2, 4, 8):
        return None
    return np.dtype([("length", "<u4"), ("collection", f"<u{address_size}"), ("index", "<u4")])


def _repeated(dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.dtype[Any]:
    return np.dtype((dtype.base, (*shape, *dtype.shape)))


def _is_exact(type_id: h5t.TypeID, dtype: np.dtype[Any]) -> bool:
    """Equal dtypes do not mean equal bytes: h5py calls a 12-bit integer at bit 4 an int16."""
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


def _number(type_id: h5t.TypeID, dtype: np.dtype[Any]) -> Element:
    labels = h5py.check_enum_dtype(dtype) or {}
    counts_from_zero = labels and sorted(labels.values()) == list(range(len(labels)))
    names = tuple(_text(name) for name in sorted(labels, key=labels.__getitem__)) if counts_from_zero else None
    return Element(Kind.NUMBER, dtype, np.dtype(dtype.str) if _is_exact(type_id, dtype) else None, names=names)


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode("utf-8", "surrogateescape")


def _compound(type_id: h5t.TypeID, address_size: int) -> Element:
    members, offsets, left_out = {}, {}, []
    exact, growth = True, 0
    # HDF5 reports the offsets in memory, where a variable-length member has another size than in the file.
    for index in sorted(range(type_id.get_nmembers()), key=type_id.get_member_offset):
        name, member_type = _text(type_id.get_member_name(index)), type_id.get_member_type(index)
        try:
            member = describe_type(member_type, address_size)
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
    return Element(Kind.COMPOUND, converted, stored, members=named, left_out=tuple(left_out))


def _structure(members: Mapping[str, Element], form: str, offsets: Mapping[str, int], size: int) -> np.dtype[Any]:
    formats = [getattr(member, form) for member in members.values()]
    places = [offsets[name] for name in members]
    return np.dtype({"names": list(members), "formats": formats, "offsets": places, "itemsize": size})


def _sequence(type_id: h5t.TypeID, address_size: int) -> Element:
    item = describe_type(type_id.get_super(), address_size)
    if item.on_heap or item.left_out:
        raise UnsupportedType("variable-length arrays of variable-length items or of references")
    stored = None if item.stored is None else heap_reference(address_size)
    return Element(Kind.SEQUENCE, h5py.vlen_dtype(item.converted), stored, item=item)


def describe_type(type_id: h5t.TypeID, address_size: int) -> Element:
    """`address_size` is the file's. Raises UnsupportedType for what cannot be part of a batch."""
    category = type_id.get_class()
    if category == h5t.REFERENCE:
        raise UnsupportedType("references to other objects")
    if category == h5t.VLEN:
        return _sequence(type_id, address_size)
    if category == h5t.ARRAY:
        base, shape = describe_type(type_id.get_super(), address_size), type_id.get_array_dims()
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
        return Element(Kind.VARIABLE_TEXT, dtype, heap_reference(address_size))
    if category == h5t.STRING:
        return Element(Kind.FIXED_TEXT, dtype, np.dtype(dtype.str), padding=type_id.get_strpad())
    if category == h5t.OPAQUE and dtype.kind not in "Mm":
        opaque = np.dtype(f"V{type_id.get_size()}")
        return Element(Kind.OPAQUE, opaque, opaque)
    return _number(type_id, dtype)


def describe_array(array: h5py.h5d.DatasetID) -> Element:
    return describe_type(array.get_type(), h5py.h5i.get_file_id(array).get_create_plist().get_sizes()[0])
