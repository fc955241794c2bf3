"""Makes cells of values that have types already, as those of JSON and of a DataFrame do."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, DType
from batchwell.dataset.field import TEXT, Field, shared_shape
from batchwell.dataset.memory import LabelsWithBlanks, MemoryColumn, memory_column
from batchwell.formats.columns.labels import BLANK
from batchwell.formats.tables.cells import Cells, cell_text


class Spelt(Sequence[str]):
    """These are values that become text only if they are asked for, which those of a typed column seldom are."""

    def __init__(self, values: Sequence[Any] | Array, there: Array) -> None:
        self._values, self._there = values, there

    def __len__(self) -> int:
        return len(self._there)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return [self[row] for row in range(len(self))[rows]]
        return cell_text(self._values[rows]) if self._there[rows] else ""

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


def with_blanks(present: Array, there: Array) -> MemoryColumn | None:
    """Return numbers or truths in their own type, or None if it has no value to spare for their blanks."""
    dtype: DType = present.dtype
    if there.all():
        return MemoryColumn(present, Field(dtype, ()))
    if dtype.kind == "u" and dtype.itemsize < 8:
        dtype = np.promote_types(dtype, np.int8)
    if dtype.kind != "f" and (dtype.kind != "i" or (present < 0).any()):
        return None
    values = np.full(len(there), np.nan if dtype.kind == "f" else BLANK, dtype)
    values[there] = present
    return (MemoryColumn if dtype.kind == "f" else LabelsWithBlanks)(values, Field(dtype, ()))


def _as_json(values: Sequence[Any]) -> MemoryColumn:
    def spelt(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    texts = ["" if value is None else json.dumps(value, ensure_ascii=False, default=spelt) for value in values]
    return MemoryColumn(texts, Field(TEXT, ()))


def _lists(name: str, values: Sequence[Any]) -> MemoryColumn:
    """Return lists of numbers as arrays, and lists of text as they are. Any others are spelt as JSON."""
    lists: list[Any] = [[] if value is None else value for value in values]
    if any(map(len, lists)) and all(isinstance(item, str) for own in lists for item in own):
        return MemoryColumn([list(own) for own in lists], Field(TEXT, shared_shape((len(own),) for own in lists)))
    with contextlib.suppress(ValueError, OverflowError):
        arrays = list(map(np.asarray, lists))
        inner = next((array.shape[1:] for array in arrays if len(array)), ())
        if all(array.dtype.kind in "biuf" for array in arrays):
            return memory_column(name, [array if len(array) else array.reshape(0, *inner) for array in arrays])
    return _as_json(values)


def typed_cells(source: str, name: str, values: Sequence[Any], lines: Sequence[int | str], unit: str) -> Cells:
    """Return the cells of Python's values, in which None is a blank. Text stays just as it is."""
    kinds = set(map(type, values)) - {type(None)}
    there = np.fromiter((value is not None for value in values), bool, len(values))
    typed = None
    if kinds and kinds <= {list, tuple, np.ndarray}:
        typed = _lists(name, values)
    elif dict in kinds:
        typed = _as_json(values)
    elif kinds in ({int}, {float}, {bool}):
        with contextlib.suppress(OverflowError):
            typed = with_blanks(np.array([value for value in values if value is not None], kinds.pop()), there)
    if typed is not None:
        return Cells(source, name, Spelt(values, there), lines, unit, typed)
    return Cells(source, name, [one if isinstance(one, str) else cell_text(one) for one in values], lines, unit)
