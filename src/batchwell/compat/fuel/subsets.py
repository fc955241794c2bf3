"""Applies Fuel's rules for requests, for subsets and for joining splits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeAlias, TypeGuard

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.rows import Selection, as_array, compose

# What a scheme asks a dataset for: one example, or a batch of them.
FuelRequest: TypeAlias = SupportsIndex | slice | Sequence[int] | Array


def is_single(request: Any) -> TypeGuard[SupportsIndex]:
    """Tell whether a request is for one example, and not for a batch."""
    return not isinstance(request, bool) and hasattr(request, "__index__") and np.ndim(request) == 0


def _sliced(request: slice, length: int, out_of_range: type[Exception]) -> range:
    start, step = request.start or 0, request.step or 1
    stop = length if request.stop is None else request.stop
    # Unlike Python's, Fuel's slices are never clipped or empty; but all of an empty set may be asked for.
    is_all_of_empty_set = length == 0 and start == 0 and request.stop is None
    if step < 0 or not (0 <= start < stop <= length or is_all_of_empty_set):
        raise out_of_range(f"{request} must select at least one of the examples 0 to {length - 1:,}, and no others.")
    return range(start, stop, step)


def positions_of(request: object, length: int, out_of_range: type[Exception] = ValueError) -> range | Rows:
    """Return the examples that an integer, a slice or a list asks for."""
    if isinstance(request, slice):
        return _sliced(request, length, out_of_range)
    positions = np.asarray([request] if is_single(request) else request)
    if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise ValueError(f"A request must be an integer, a slice or a flat list of integers, not {request!r:.60}.")
    if not positions.size:
        raise out_of_range("The request is empty. Ask for at least one example.")
    lowest, highest = positions.min(), positions.max()
    if lowest < 0 or highest >= length:
        raise out_of_range(
            f"Example {lowest if lowest < 0 else highest} is out of range: they are numbered from 0 to {length - 1:,}."
        )
    return np.ascontiguousarray(positions, np.int64)


def _compact(rows: Rows) -> Selection:
    """Return rows as a range if they are consecutive."""
    return range(int(rows[0]), int(rows[-1]) + 1) if len(rows) and (np.diff(rows) == 1).all() else rows


def _union_of_ranges(parts: Sequence[Selection]) -> range | None:
    """Return the union, or None unless the parts are ranges that leave no gap."""
    union = range(0)
    for part in sorted(filter(len, parts), key=lambda part: part[0]):
        if not isinstance(part, range) or (union and part.start > union.stop):
            return None
        union = range(union.start if union else part.start, max(union.stop, part.stop))
    return union


def sorted_union(by_source: Sequence[Sequence[Selection]]) -> list[Selection]:
    """Join each source's rows in several splits, with every example once and in the order of the first source's rows.

    Rows at the same place in a split form one example, and they stay together.
    """
    first = by_source[0]
    only_ranges = all(isinstance(part, range) for parts in by_source for part in parts)
    if only_ranges and all(parts == first for parts in by_source):
        union = _union_of_ranges(first)
        if union is not None:
            return [union] * len(by_source)
    rows = np.stack([np.concatenate([as_array(part) for part in parts]) for parts in by_source])
    rows = rows[:, np.lexsort(rows[::-1])]
    is_new_example = np.diff(rows, axis=1, prepend=-1).any(axis=0)
    return [_compact(source_rows[is_new_example]) for source_rows in rows]


def subset_positions(subset: FuelRequest, length: int) -> Selection:
    """Return the examples that a subset asks for, sorted and each once."""
    if not isinstance(subset, slice) and np.asarray(subset).shape == (0,):
        return range(0)
    positions = positions_of(subset, length)
    return positions if isinstance(positions, range) else _compact(np.unique(positions))


@dataclass(frozen=True, eq=False)
class Subset:
    """The rows that a dataset takes from one source."""

    rows: Selection
    original_num_examples: int

    @property
    def num_examples(self) -> int:
        return len(self.rows)

    @property
    def is_empty(self) -> bool:
        return not len(self.rows)

    @property
    def is_list(self) -> bool:
        return isinstance(self.list_or_slice, list)

    @property
    def list_or_slice(self) -> list[int] | slice:
        rows = self.rows
        if isinstance(rows, range) and rows.step == 1 and len(rows):
            return slice(rows.start, rows.stop)
        return self.get_list_representation()

    def get_list_representation(self) -> list[int]:
        return list(as_array(self.rows).tolist())

    def __getitem__(self, request: FuelRequest) -> list[int] | slice:
        """Return the source's rows for a request."""
        rows = compose(self.rows, positions_of(request, len(self.rows)))
        return Subset(rows, self.original_num_examples).list_or_slice
