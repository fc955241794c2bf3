"""Finds where each variable of a netCDF-3 file lies. SciPy parses the header, and no value is read."""

from __future__ import annotations

import dataclasses
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.io import netcdf_file

from batchwell._native.arrays import DType, ceil_div
from batchwell.errors import DataError
from batchwell.io.store import File, FileObject

_MOST_HEADER_BYTES, _BUFFER_BYTES = 1 << 26, 1 << 16
# NumPy's arrays have 64 axes at most, of which rows and boxes take some.
_MOST_AXES = 32
# Each variable, or its part of a record, is padded to a multiple of this. Its stated size stops at the largest.
_ALIGNMENT, _LARGEST_STATED_SIZE = 4, 2**32 - 1
# A file that was written as a stream has this in place of its number of records.
_STREAMED = -1


@dataclass(frozen=True)
class Variable:
    """An array whose first value is at the byte `offset`. Its `strides` are those of C order, but between records."""

    name: str
    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: DType
    attrs: dict[str, Any]
    offset: int
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """The byte after its last value."""
        reach = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + self.dtype.itemsize


class _Entry(NamedTuple):
    """What SciPy reads of a variable. The length of the dimension of records is None."""

    name: str
    dimensions: tuple[str, ...]
    shape: tuple[int | None, ...]
    attrs: dict[str, Any]
    typecode: str
    itemsize: int
    dtype: str
    offset: int
    stated_size: int

    @property
    def has_records(self) -> bool:
        return self.shape[:1] == (None,)

    @property
    def stored_size(self) -> int:
        """The bytes of its values, or of one record of them, without padding."""
        return math.prod(length or 1 for length in self.shape) * self.itemsize


class _HeaderStream(io.BufferedReader):
    """Refuses the reads of a damaged header, which SciPy would take for ones of the whole file or of nothing."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _MOST_HEADER_BYTES - self.tell():
            raise ValueError(f"it states a length of {size}")
        if len(data := super().read(size)) < size:
            raise ValueError("the file ends within it")
        return data


class _Header(netcdf_file):  # type: ignore[misc]
    """SciPy's parser, stopped short of the values, which it would read or map whole.

    It keeps what it finds in `__dict__`, since SciPy takes an assignment for an attribute of the file.
    """

    def _read_gatt_array(self) -> None:
        # SciPy would let an attribute called "variables" or "fp" replace its own.
        self.__dict__["attrs"] = self._read_att_array()

    def _read_var_array(self) -> None:
        if self._unpack_int() not in (0, 11):  # the tags for no list, and for one of variables
            raise ValueError("it has no list of variables")
        entries = [_Entry(*self._read_var()) for _ in range(self._unpack_int())]
        self.__dict__.update(entries=entries, record_count=self._recs, size=self.fp.tell())


def _name(text: str) -> str:
    """Undo SciPy's reading of a name as Latin-1. The format has UTF-8, but SciPy's own files do not."""
    try:
        return text.encode("latin1").decode()
    except UnicodeDecodeError:
        return text


def _attribute(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.astype(value.dtype.newbyteorder("="))


def _attributes(stored: dict[str, Any]) -> dict[str, Any]:
    return {_name(name): _attribute(value) for name, value in stored.items()}


def _padded(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


def _check(entry: _Entry, header: _Header) -> None:
    """Raise ValueError unless what the header says of a variable agrees with itself."""
    fixed_lengths = entry.shape[1:] if entry.has_records else entry.shape
    if len(entry.shape) > _MOST_AXES or any((length or 0) <= 0 for length in fixed_lengths):
        raise ValueError(f"{entry.name!r} has the shape {entry.shape}")
    if entry.has_records and not header.record_count:
        return
    sizes = {min(size, _LARGEST_STATED_SIZE) for size in (entry.stored_size, _padded(entry.stored_size))}
    if entry.stated_size % 2**32 not in sizes or entry.offset < header.size:
        raise ValueError(f"the size or the place of {entry.name!r} does not fit its shape")


def _placed(entries: Sequence[_Entry], record_count: int, file_size: int) -> list[Variable]:
    """Work out each variable's strides. A record has a part of each variable that has records, one after another."""
    in_records = [entry for entry in entries if entry.has_records]
    # A lone variable's records are not padded.
    record_size = sum(_padded(entry.stored_size) if len(in_records) > 1 else entry.stored_size for entry in in_records)
    if record_count == _STREAMED and in_records:
        record_count = max(0, file_size - int(in_records[0].offset)) // record_size
    if record_count < 0 and in_records:
        raise ValueError(f"it has {record_count:,} records")
    variables = []
    for entry in entries:
        shape = tuple(record_count if length is None else length for length in entry.shape)
        strides = [math.prod(shape[axis + 1 :]) * entry.itemsize for axis in range(len(shape))]
        if entry.has_records:
            strides[0] = record_size
        dtype = np.dtype("S1" if entry.typecode == "c" else entry.dtype)
        dimensions = tuple(map(_name, entry.dimensions))
        attrs = _attributes(entry.attrs)
        variable = Variable(_name(entry.name), dimensions, shape, dtype, attrs, int(entry.offset), tuple(strides))
        variables.append(variable)
    return variables


def _with_text(variable: Variable, variables: Sequence[Variable]) -> Variable:
    """Join the characters of a variable along its last dimension if, as xarray asks, that serves nothing else."""
    if variable.dtype.kind != "S" or not variable.size or variable.strides[-1:] != (1,):
        return variable
    dimension = variable.dimensions[-1]
    for other in variables:
        is_text = other.dtype.kind == "S" and other.dimensions[-1:] == (dimension,)
        if other.name == dimension or (dimension in other.dimensions and not is_text):
            return variable
    leading = {name: getattr(variable, name)[:-1] for name in ("dimensions", "shape", "strides")}
    return dataclasses.replace(variable, dtype=np.dtype(f"S{variable.shape[-1]}"), **leading)


def read_header(file: File) -> tuple[dict[str, Any], list[Variable]]:
    """Return a file's attributes and its variables, each of which lies within the file."""
    try:
        with _HeaderStream(FileObject(file), _BUFFER_BYTES) as stream:
            if stream.peek(4)[:4] not in (b"CDF\x01", b"CDF\x02"):
                raise DataError(f"{file.path}: this is not a classic netCDF-3 file. Leave format= out.")
            header = _Header(stream, mmap=False)
        for entry in header.entries:
            _check(entry, header)
        variables = _placed(header.entries, header.record_count, file.size)
    except DataError:
        raise
    except (ValueError, KeyError, IndexError) as error:
        cause = str(error) if isinstance(error, ValueError) else "it names a type or a dimension that does not exist"
        raise DataError(f"{file.path}: the netCDF header is damaged: {cause}. Restore it from its source.") from error
    for variable in variables:
        if (variable.size and variable.end > file.size) or max(variable.strides, default=0) >= 2**63:
            raise DataError(
                f"{file.path}: the variable {variable.name!r} ends at byte {variable.end:,}, but the file has "
                f"{file.size:,}. It is truncated; restore it from its source."
            )
    return _attributes(header.attrs), [_with_text(variable, variables) for variable in variables]
