"""Names the types of arrays that every layer uses, and holds the small sums and views that all of them need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Bytes: TypeAlias = NDArray[np.uint8]
Rows: TypeAlias = NDArray[np.int64]
# One field of a batch: an array, or a list of arrays (shapes vary), of text, or of images still to be decoded.
Values: TypeAlias = Array | list[Any]


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: Rows, divisor: int | Rows) -> Rows: ...
def ceil_div(dividend: Any, divisor: Any) -> Any:
    """Divide whole numbers, and round up."""
    return -(-dividend // divisor)


def offsets_of(lengths: Array | Sequence[int]) -> Rows:
    """Return where each part starts when parts of these lengths lie end to end, and then where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


@overload
def part_at(offsets: Array | Sequence[int], places: int | np.integer[Any]) -> np.int64: ...
@overload
def part_at(offsets: Array | Sequence[int], places: Array) -> Rows: ...
def part_at(offsets: Any, places: Any) -> Any:
    """Return the number of the part that holds each place, given the rising `offsets` at which the parts start."""
    return np.searchsorted(offsets, places, side="right") - 1


def index_type(count: int) -> type[np.signedinteger[Any]]:
    """Return a narrow type for numbers up to `count`. Arrays of them can otherwise rival small rows in size."""
    return np.int32 if count < 2**31 else np.int64


def as_bytes(array: Array) -> Bytes:
    """View the memory of a C-contiguous array as flat bytes."""
    return array.reshape(-1).view(np.uint8)


def made_native(values: Array) -> Array:
    """Return `values` in native byte order. Their memory is reused, unless they are structured."""
    native = values.dtype.newbyteorder("=")
    if values.dtype == native:
        return values
    return values.astype(native) if values.dtype.names else values.byteswap(inplace=True).view(native)
