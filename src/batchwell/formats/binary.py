"""Reads files that have no header, such as streams of tokens, whose type and shape the user gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import DType
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, whole_number
from batchwell.formats.api import Location, Request, option
from batchwell.formats.columns.arrays import ContiguousColumn
from batchwell.formats.layout.array_layout import UNNAMED
from batchwell.formats.layout.signatures import token_format


@dataclass(frozen=True)
class Options:
    """The options of files with no header."""

    dtype: str | None = option("A file with no header: the type of its numbers, as uint16 or >f4.", metavar="TYPE")
    shape: int | Sequence[int] = option("A file with no header: the shape of one row.", default=(), metavar="SIZES")
    offset: int | None = option("A file with no header: the bytes to skip at its start.", metavar="BYTES")


def recognises(location: Location) -> bool:
    """Return False, as nothing in such a file tells. `dtype=` chooses this format."""
    return False


def _number_type(name: str | None) -> DType:
    try:
        if name is not None and (dtype := np.dtype(name)).kind in "biufc":
            return dtype
    except (TypeError, SyntaxError):
        pass
    raise ValueError(f"dtype must be a type of number, such as 'uint16' or '>f4', not {name!r}.")


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the file's rows as one field."""
    file, options = location.file(), request.options
    dtype = _number_type(options.dtype)
    offset = whole_number("offset", 0 if options.offset is None else options.offset)
    if options.offset is None and (name := token_format(file.path)):
        raise DataError(
            f"{file.path}: the file has a header, which dtype= would read as tokens. Leave dtype= out, to open it with "
            f"format={name!r}. To read it as bare numbers regardless, say where they start with offset=."
        )
    sizes = options.shape if isinstance(options.shape, Sequence) else [options.shape]
    shape = tuple(whole_number("each size in shape", size, 1) for size in sizes)
    if "n" in request.axes.get(UNNAMED, "")[1:]:
        raise ValueError(f"{file.path}: the rows of a file with no header come first, so n can only start axes=.")
    row_size = math.prod(shape) * dtype.itemsize
    count, spare = divmod(file.size - offset, row_size)
    if count < 0 or spare:
        content = f"{count:,} rows of {row_size:,} bytes and {spare:,} more"
        if count < 0:
            content = "fewer than offset= skips"
        raise DataError(
            f"{file.path}: its {file.size:,} bytes are {content}, with dtype={str(dtype)!r}, shape={shape} and "
            f"offset={offset}. Correct those or, if the file is truncated, restore it from its source."
        )
    # The name goes into fingerprints and cache keys, which must tell one reading of the file from another.
    column = ContiguousColumn(file, f"{dtype.str} {shape} from byte {offset}", offset, (count, *shape), dtype)
    return Source(file.path, "binary", Table({UNNAMED: column}))
