"""What PyTables, MATLAB and netCDF mean by an array, beyond its type and shape."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.field import TEXT, Field
from batchwell.errors import DataError
from batchwell.formats.hdf5.nodes import attribute, bytes_of, text_of
from batchwell.formats.shared.split_names import Parts
from batchwell.io.context import ReadContext

_AXIS_LETTERS = {"channel": "c", "channels": "c", "height": "h", "width": "w"}


def _word(array: h5py.Dataset, name: str) -> str:
    value = attribute(array, name)
    return "" if value is None else text_of(value[0] if np.shape(value) == (1,) else value)


def default_row_axis(array: h5py.Dataset) -> int | None:
    """The axis along which a PyTables EArray grows, else the first. None for MATLAB, where it could be any."""
    if _word(array, "MATLAB_class"):
        return None
    growing = attribute(array, "EXTDIM")
    return int(growing) if isinstance(growing, np.integer) and 0 < growing < array.ndim else 0


def is_matlab_scalar(array: h5py.Dataset) -> bool:
    """MATLAB stores a number as 1 x 1, and a string or an empty array as a vector of codes."""
    kind = _word(array, "MATLAB_class")
    return bool(kind) and (array.size == 1 or kind == "char" or "MATLAB_empty" in array.attrs)


class _Booleans(Wrapper):
    def __init__(self, base: Column) -> None:
        super().__init__(base, dataclasses.replace(base.field, dtype=np.dtype(bool)))

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values = self.base.read(rows, context)
        return values != 0 if isinstance(values, np.ndarray) else [sample != 0 for sample in values]


class _Text(Wrapper):
    """Text that is stored as a sequence of codes for each row."""

    def __init__(self, base: Column, decode: Callable[[Array], str]) -> None:
        super().__init__(base, Field(TEXT, ()))
        self._decode = decode

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        texts = []
        for row, codes in zip(rows.tolist(), self.base.read(rows, context), strict=True):
            try:
                texts.append(self._decode(codes))
            except UnicodeDecodeError as error:
                raise DataError(
                    f"{self.locate(row)}: the text is damaged: {error.reason}. Restore the file."
                ) from error
        return texts


def _from_bytes(codes: Array) -> str:
    return text_of(codes.tobytes())


def _from_code_points(codes: Array) -> str:
    return codes.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")


def is_boolean(array: h5py.Dataset, member: Parts) -> bool:
    if _word(array, "MATLAB_class") == "logical":
        return True
    kind = array.id.get_type()
    for name in member:
        kind = kind.get_member_type(kind.get_member_index(bytes_of(name)))
    while kind.get_class() in (h5py.h5t.ARRAY, h5py.h5t.VLEN):
        kind = kind.get_super()
    return kind.get_class() == h5py.h5t.BITFIELD and _word(array, "CLASS").endswith(("ARRAY", "TABLE"))


def with_booleans(column: Column, array: h5py.Dataset, member: Parts = ()) -> Column:
    """PyTables and MATLAB store booleans as bytes."""
    return _Booleans(column) if column.field.dtype == np.uint8 and is_boolean(array, member) else column


def with_text(column: Column, array: h5py.Dataset) -> Column:
    """PyTables stores a VLArray of strings as codes. One of Python objects stays as its bytes, never unpickled."""
    decode = {"vlstring": _from_bytes, "vlunicode": _from_code_points}.get(_word(array, "PSEUDOATOM"))
    return _Text(column, decode) if decode and column.field.shape == (None,) else column


def dimension_labels(array: h5py.Dataset) -> tuple[str, ...]:
    """A label for each axis, or "". HDF5 can crash on labels that are not text, so their type is checked first."""
    name = "DIMENSION_LABELS"
    is_text = name in array.attrs and array.attrs.get_id(name).get_type().get_class() == h5py.h5t.STRING
    labels: Any = attribute(array, name) if is_text else None
    return tuple(map(text_of, labels)) if np.shape(labels) == (array.ndim,) else ("",) * array.ndim


def axes_of(labels: tuple[str, ...]) -> str | None:
    """The letters for a sample's axis labels. None unless each axis has a label, and some letter a meaning."""
    letters = "".join(_AXIS_LETTERS.get(label.lower(), "x") for label in labels)
    meant = letters.replace("x", "")
    return letters if all(labels) and meant and len(set(meant)) == len(meant) else None


def warn_if_packed(where: str, path: str, array: h5py.Dataset) -> None:
    """netCDF's readers apply these attributes, so users expect other values than the stored ones."""
    found = [
        f"{name}={np.ravel(value)[0]}"
        for name, neutral in (("scale_factor", 1), ("add_offset", 0))
        if (value := attribute(array, name)) is not None and np.size(value) and np.ravel(value)[0] != neutral
    ]
    if _word(array, "_Unsigned").lower() == "true" and array.dtype.kind == "i":
        found.append("_Unsigned=true")
    if found:
        warnings.warn(
            f"{where}: the array {path!r} holds packed values ({', '.join(found)}), which are read as stored. Unpack "
            "them in a transform: view them as unsigned if so marked, multiply by scale_factor, and add add_offset.",
            stacklevel=2,
        )
