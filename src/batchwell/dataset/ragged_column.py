"""Cuts a flat column into rows that vary in length."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, offsets_of, part_at
from batchwell._native.hashing import digest
from batchwell.dataset.column import (
    MOST_SAMPLE_BYTES,
    Column,
    Layout,
    Read,
    Region,
    Wrapper,
    joined_if_alike,
    too_large,
)
from batchwell.dataset.field import Field, decoded, fixed_shape
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.rows import Selection, compose, join, look_up, rows_of_runs
from batchwell.dataset.views import ConcatColumn, by_number, shared_concat, starts_of, unwrap
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import Range

# Listing more values than this would take more memory than fetching them ahead is worth.
_MOST_VALUES_AHEAD = 1 << 22
_DAMAGED = "The file is damaged or unfinished; restore it from its source."


class Offsets(Protocol):
    """Where each row starts, and then where the last one ends. It is an array, or reads like one and holds less."""

    def __len__(self) -> int: ...
    def __getitem__(self, places: Rows, /) -> Rows: ...


def checked_offsets(offsets: Array, value_count: int, where: str, fix: str = _DAMAGED) -> Rows:
    """Return stored offsets as int64. Raise DataError unless they run from 0 to `value_count`, and never fall."""
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not len(offsets):
        raise DataError(f"{where}: offsets must be a list of whole numbers, not {offsets.dtype} {offsets.shape}.")
    if offsets[0] != 0:
        raise DataError(f"{where}, row 0: it starts at {offsets[0]:,}, but offsets must start at 0. {fix}")
    is_wrong = (offsets[1:] < offsets[:-1]) | (offsets[1:] > value_count)
    if is_wrong.any():
        row = int(is_wrong.argmax())
        start, stop = offsets[row : row + 2].tolist()
        cause = f"before its start at {start:,}" if stop < start else f"past the {value_count:,} values"
        raise DataError(f"{where}, row {row}: it ends at {stop:,}, which is {cause}. {fix}")
    if offsets[-1] != value_count:
        raise DataError(
            f"{where}, row {max(0, len(offsets) - 2)}: the last row ends at {offsets[-1]:,}, but there are "
            f"{value_count:,} values. {fix}"
        )
    return offsets.astype(np.int64, copy=False)


def as_sequence(steps: Values, where: str) -> Array | list[object]:
    """Return the steps of one sample as one array, or as a list if they are text."""
    joined = steps if isinstance(steps, np.ndarray) else joined_if_alike(list(steps))
    if isinstance(joined, list) and isinstance(joined[0], np.ndarray):
        other = next(place for place, step in enumerate(joined) if step.shape != joined[0].shape)
        raise DataError(
            f"{where}: the steps do not form one array, as the first has the shape {joined[0].shape} and step {other} "
            f"after it {joined[other].shape}. Resize them first, with cache(transforms=...)."
        )
    return joined


def _no_values(field: Field) -> Array:
    return np.empty((0, *(size or 0 for size in field.shape)), field.dtype)


class RaggedColumn(Wrapper):
    """Row `i` is the rows of `base` from `offsets[i]` to `offsets[i + 1]`, and may be empty.

    The offsets must have been checked. A subclass whose offsets are no array defines `fingerprint` and `cache_key`.
    None changes the values, since readers go straight to `base`; a wrapper around this column may.
    """

    def __init__(self, base: Column, offsets: Offsets, field: Field | None = None) -> None:
        axes = base.field.axes and f"t{base.field.axes}"
        super().__init__(base, field or dataclasses.replace(base.field, shape=(None, *base.field.shape), axes=axes))
        self.offsets, self.encoded, self.decoder = offsets, False, None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def spans(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return where each row starts in `base`, and its length."""
        starts = self.offsets[rows]
        return starts, self.offsets[rows + 1] - starts

    def read_spans(self, starts: Rows, counts: Rows, context: ReadContext) -> Ragged:
        """Read runs of `base`, whose rows must have one shape. Any of the runs may be empty."""
        if not counts.any():
            return Ragged.of_lengths(_no_values(self.base.field), counts)
        return self.base.read_runs(starts, counts, context)

    def checked_spans(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return the spans of rows that are to be read whole, or raise DataError if one is too large for that."""
        starts, lengths = self.spans(rows)
        if (size := int(lengths.max()) * self.base.fixed_bytes) > MOST_SAMPLE_BYTES:
            raise too_large(self.locate(int(rows[lengths.argmax()])), size)
        return starts, lengths

    def _unlike_steps(
        self, rows: Rows, starts: Rows, counts: Rows, context: ReadContext, region: Region | None
    ) -> list[Any]:
        """Read runs of text, or of arrays whose shape only reading tells."""
        nothing = _no_values(self.base.field)
        if not counts.any():
            return [nothing] * len(rows)
        steps = self.base.read(rows_of_runs(starts, counts), context, region and region.repeated(counts))
        steps = decoded(steps, self.base.field, context)
        edges = [0, *np.cumsum(counts).tolist()]
        return [
            as_sequence(steps[start:stop], self.locate(row)) if start < stop else nothing
            for row, start, stop in zip(rows.tolist(), edges, edges[1:], strict=False)
        ]

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        starts, lengths = self.checked_spans(rows)
        if fixed_shape(self.base.field) is None:
            return self._unlike_steps(rows, starts, lengths, context, None)
        runs = self.read_spans(starts, lengths, context)
        return runs.samples() if fixed_shape(self.field) is None else runs.stacked()

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        starts, lengths = self.spans(rows)
        firsts = region.corners[:, 0]
        counts = np.full(len(rows), region.shape[0])
        if (firsts + counts > lengths).any():
            raise IndexError(f"A region of shape {region.shape} lies outside its row.")
        within = Region(region.corners[:, 1:], region.shape[1:]) if len(region.shape) > 1 else None
        if fixed_shape(self.base.field) is not None:
            return self.base.read_runs(starts + firsts, counts, context, within).stacked()
        return joined_if_alike(self._unlike_steps(rows, starts + firsts, counts, context, within))

    def sizes_on_axis(self, axis: int) -> Rows | None:
        return Column.sizes_on_axis(self, axis) if axis else np.diff(self.offsets[np.arange(len(self) + 1)])

    def stored_layout(self) -> Layout:
        tile, has_blocks = self.base.stored_layout()
        return Layout((1, *([size or 1 << 62 for size in self.base.field.shape] if tile is None else tile)), has_blocks)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self.ranges_of_spans(*self.spans(rows))

    def ranges_of_spans(self, starts: Rows, counts: Rows) -> Iterable[Range]:
        """Return the stored bytes that `read_spans` takes."""
        is_worth_listing = 0 < int(counts.sum()) <= _MOST_VALUES_AHEAD
        return self.base.byte_ranges(rows_of_runs(starts, counts)) if is_worth_listing else ()

    def _values_at(self, places: Rows) -> Rows:
        """Return the nearest rows of `base` that exist. An empty row at either end has none of its own."""
        return np.clip(places, 0, len(self.base) - 1)

    def blocks(self, rows: Rows) -> Rows | None:
        return self.base.blocks(self._values_at(self.offsets[rows])) if len(self.base) else None

    def unwritten_rows(self, rows: Rows) -> Array | None:
        return self.base.unwritten_rows(self._values_at(self.offsets[rows + 1] - 1)) if len(self.base) else None

    def row_bytes(self) -> int:
        return max(self.base.row_bytes(), self.base.fixed_bytes) * len(self.base) // max(1, len(self))

    def merge_key(self) -> Hashable | None:
        return None if fixed_shape(self.base.field) is None else (RaggedColumn, self.field.shape, self.base.field)

    def merge(self, parts: Sequence[Column]) -> Read:
        joined = as_one_ragged(ConcatColumn(parts, self.field))
        assert joined is not None
        return lambda rows, context, region: joined[0].read(look_up(joined[1], rows), context, region)

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), "episodes", np.asarray(self.offsets))

    def cache_key(self) -> str:
        return digest(self.base.cache_key(), "episodes", np.asarray(self.offsets))

    def locate(self, row: int) -> str:
        return ", ".join([*self.paths()[:1], f"row {row}"])


class _JoinedOffsets:
    """The offsets of several columns end to end, where they are too many to copy."""

    def __init__(self, parts: Sequence[Offsets], shifts: Rows) -> None:
        self._parts = parts
        self._shifts = shifts
        self._starts = offsets_of(list(map(len, parts)))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, places: Rows, /) -> Rows:
        offsets = np.empty(len(places), np.int64)
        for part, at in by_number(part_at(self._starts, places)):
            offsets[at] = self._parts[part][places[at] - self._starts[part]] + self._shifts[part]
        return offsets


class _JoinedRagged(RaggedColumn):
    """Several ragged columns over their joined values. After each lies a row that is no part's, and is never read."""

    def __init__(self, parts: Sequence[RaggedColumn], field: Field) -> None:
        values, offsets = [part.base for part in parts], [part.offsets for part in parts]
        self._parts, self.part_starts = parts, offsets_of(list(map(len, offsets)))
        shifts = starts_of(values)[:-1]
        if all(isinstance(part, np.ndarray) for part in offsets):
            joined: Offsets = np.concatenate([part + shift for part, shift in zip(offsets, shifts, strict=True)])
        else:
            joined = _JoinedOffsets(offsets, shifts)
        super().__init__(shared_concat(values), joined, field)

    def locate(self, row: int) -> str:
        part = int(part_at(self.part_starts, row))
        return self._parts[part].locate(row - int(self.part_starts[part]))


def as_one_ragged(column: Column) -> tuple[RaggedColumn, Selection] | None:
    """If `column` is a view or a join of ragged columns, return one that has all its rows, and which those are."""
    base, selection = unwrap(column)
    if isinstance(base, RaggedColumn):
        return base, selection
    if not isinstance(base, ConcatColumn):
        return None
    parts = list(filter(None, map(as_one_ragged, base.parts)))
    if len(parts) < len(base.parts) or len({ragged.base.field for ragged, _ in parts}) > 1:
        return None
    joined = _JoinedRagged([ragged for ragged, _ in parts], base.field)
    starts = joined.part_starts.tolist()
    chosen = [compose(range(*starts[part : part + 2]), rows) for part, (_, rows) in enumerate(parts)]
    return joined, compose(join(chosen), selection)
