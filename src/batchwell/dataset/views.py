"""Selects, converts and joins the rows of other columns."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import math
import re
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, ceil_div, offsets_of, part_at
from batchwell._native.buffers import scatter, split_rows
from batchwell._native.hashing import digest
from batchwell._native.pickling import attributes_except
from batchwell.dataset.column import Column, Layout, Read, ReadRuns, Region, Storage, Wrapper
from batchwell.dataset.field import MASK_WORDS, Field, fixed_shape, shared_shape, summary
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.rows import (
    Selection,
    are_consecutive,
    as_array,
    compose,
    join,
    look_up,
    selection_digest,
)
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.fetching import FILES_AT_ONCE, concurrently
from batchwell.io.store import Range

# From this many rows on, a run costs less as a range of its own file than as rows of all the files.
_LONG_RUN = 256


def starts_of(parts: Sequence[Column]) -> Rows:
    """Return the row at which each part starts when they are laid end to end, and then their total."""
    return offsets_of(list(map(len, parts)))


class RowView(Wrapper):
    """Some rows of `base`, possibly under another description."""

    def __init__(self, base: Column, selection: Selection, field: Field) -> None:
        super().__init__(base, field)
        self.selection = selection

    def __len__(self) -> int:
        return len(self.selection)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.base.read_rows(look_up(self.selection, rows), context)

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        return self.base.read_region(look_up(self.selection, rows), context, region)

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        if are_consecutive(self.selection, starts, counts):
            return self.base.read_runs(
                look_up(self.selection, np.minimum(starts, len(self) - 1)), counts, context, region
            )
        return super().read_runs(starts, counts, context, region)

    def sizes_on_axis(self, axis: int) -> Rows | None:
        if self.field.shape[axis] is not None:
            return Column.sizes_on_axis(self, axis)
        sizes = self.base.sizes_on_axis(axis)
        return None if sizes is None else sizes[as_array(self.selection)]

    def blocks(self, rows: Rows) -> Rows | None:
        return self.base.blocks(look_up(self.selection, rows))

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self.base.byte_ranges(look_up(self.selection, rows))

    def unwritten_rows(self, rows: Rows) -> Array | None:
        return self.base.unwritten_rows(look_up(self.selection, rows))

    def merge_key(self) -> Hashable | None:
        key = self.base.merge_key()
        return None if key is None else (RowView, key)

    def merge(self, parts: Sequence[Column]) -> Read:
        bases, selections = zip(*map(unwrap, parts), strict=True)
        whole, starts = shared_concat(bases), starts_of(parts)
        if not all(isinstance(selection, range) and selection.step == 1 for selection in selections):
            spans = itertools.starmap(range, itertools.pairwise(whole.starts.tolist()))
            return RowView(whole, join(list(map(compose, spans, selections))), whole.field).read
        shifts = whole.starts[:-1] + [selection.start for selection in selections] - starts[:-1]
        if not shifts.any():
            return whole.read
        return lambda rows, context, region: whole.read(split_rows(starts, rows, shifts)[1], context, region)

    def merge_runs(self, parts: Sequence[Column]) -> ReadRuns | None:
        bases, selections = zip(*map(unwrap, parts), strict=True)
        if not all(isinstance(selection, range) and selection.step == 1 for selection in selections):
            return None
        whole, starts = shared_concat(bases), starts_of(parts)
        shifts = whole.starts[:-1] + [selection.start for selection in selections] - starts[:-1]
        return lambda firsts, counts, context: whole.read_runs(split_rows(starts, firsts, shifts)[1], counts, context)

    def locate(self, row: int) -> str:
        return self.base.locate(int(self.selection[row]))

    def fingerprint(self) -> str:
        rows = selection_digest(self.selection)
        if rows == selection_digest(range(len(self.base))):
            return self.base.fingerprint()
        return digest(self.base.fingerprint(), rows)

    def cache_key(self) -> str:
        return digest(super().cache_key(), selection_digest(self.selection))


def unwrap(column: Column) -> tuple[Column, Selection]:
    """Return the column that holds the values, and which of its rows these are."""
    return (column.base, column.selection) if isinstance(column, RowView) else (column, range(len(column)))


def with_field(column: Column, field: Field) -> Column:
    """Return the same values with other axes, kind or classes."""
    return column if field == column.field else RowView(*unwrap(column), field)


def as_named(name: str, column: Column) -> Column:
    """Take arrays of two or more axes for masks if they are called that. An "attention_mask" is not."""
    field = column.field
    is_mask = field.kind is None and len(field.shape) > 1 and re.fullmatch(MASK_WORDS, name.rpartition("/")[2], re.I)
    return with_field(column, dataclasses.replace(field, kind="mask")) if is_mask else column


class Conversion(Wrapper):
    """Makes its samples from those of `base` and from its `settings`, and from nothing else.

    One conversion can therefore serve the same field of many files.
    """

    def __init__(self, base: Column, field: Field, settings: Hashable = None) -> None:
        super().__init__(base, field)
        self._settings = settings

    def merge_key(self) -> Hashable | None:
        key = self.base.merge_key()
        return None if key is None else (type(self), self.field.dtype, self.field.shape, self._settings, key)

    def merge(self, parts: Sequence[Column]) -> Read:
        merged = copy.copy(self)
        merged.base = shared_concat([part.base for part in parts if isinstance(part, Wrapper)])
        return merged.read


class _WithMeaning(Conversion):
    """The same values, with more said about what they mean."""

    def __init__(self, base: Column, meaning: Mapping[str, Hashable]) -> None:
        super().__init__(base, base.field)
        self.meaning = {**base.meaning, **meaning}

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        return self.base.read_runs(starts, counts, context, region)

    def cache_key(self) -> str:
        return self.base.cache_key()


def with_meaning(column: Column, meaning: Mapping[str, Hashable]) -> Column:
    """Return `column` with facts on which its parts must agree, as in `{"units": "K"}`. Messages show them."""
    return _WithMeaning(column, meaning) if meaning else column


class AsList(Conversion):
    """Gives samples of one shape as a list, as if their first axis varied. A lone row gains that axis."""

    def __init__(self, base: Column) -> None:
        shape = base.field.shape
        super().__init__(base, dataclasses.replace(base.field, shape=(None, *shape[len(shape) > 1 :]), axes=None))

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return [np.atleast_2d(sample) for sample in self.base.read_rows(rows, context)]


class Member(Conversion):
    """One member of a column of structured elements. All the members of a column share one read."""

    def __init__(self, base: Column, path: tuple[str, ...]) -> None:
        dtype, shape = base.field.dtype, base.field.shape
        for name in path:
            dtype, shape = dtype[name].base, shape + dtype[name].shape
        super().__init__(base, Field(dtype, shape), path)
        self._path = path

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self._of(context.once(self.base, rows, lambda: self.base.read_rows(rows, context)), context)

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        if len(region.shape) > len(self.base.field.shape):
            return super().read_region(rows, context, region)
        return self._of(self.base.read_region(rows, context, region), context)

    def _of(self, elements: Values, context: ReadContext) -> Array:
        values = np.asarray(elements)
        for name in self._path:
            values = values[name]
        out = context.empty(values.shape, values.dtype)
        out[...] = values
        return out

    def row_bytes(self) -> int:
        return Column.row_bytes(self)

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), *self._path)

    def cache_key(self) -> str:
        return digest(self.base.cache_key(), *self._path)


class _Readers(NamedTuple):
    """Part `i` is read by `reads[of_part[i]]`, for which its rows have numbers that are higher by `shifts[i]`."""

    reads: list[Read]
    of_part: Rows
    shifts: Rows


def by_number(numbers: Rows) -> Iterator[tuple[int, Rows]]:
    """Yield each distinct number with its places."""
    order = np.argsort(numbers, kind="stable")
    edges = [*np.flatnonzero(np.diff(numbers[order], prepend=-1)).tolist(), len(numbers)]
    for start, stop in itertools.pairwise(edges):
        yield int(numbers[order[start]]), order[start:stop]


def put_samples(out: Values, places: Rows, values: Values) -> None:
    """Put the samples of one part at their places in a batch, which is an array or a list."""
    if isinstance(out, np.ndarray):
        scatter(out, places, np.asarray(values))
        return
    for place, sample in zip(places.tolist(), values, strict=True):
        out[place] = sample


class ConcatColumn(Column):
    """The rows of several columns, end to end. Parts that are stored alike are read in one call."""

    def __init__(self, parts: Sequence[Column], field: Field) -> None:
        self.parts = tuple(parts)
        self.field = field
        self.starts = starts_of(parts)
        self.encoded = any(part.encoded for part in parts)
        decoders = {part.decoder and part.decoder.for_any_size() for part in parts}
        self.decoder = decoders.pop() if len(decoders) == 1 else None
        self.meaning = dict(parts[0].meaning)

    def __getstate__(self) -> dict[str, object]:
        return attributes_except(self, "_readers", "_read_merged_runs")

    def __len__(self) -> int:
        return int(self.starts[-1])

    @functools.cached_property
    def _readers(self) -> _Readers:
        groups: dict[Hashable, list[int]] = {}
        for number, part in enumerate(self.parts):
            key = part.merge_key()
            groups.setdefault(number if key is None else (key,), []).append(number)
        readers = _Readers([], *np.empty((2, len(self.parts)), np.int64))
        for numbers in groups.values():
            parts = [self.parts[number] for number in numbers]
            readers.of_part[numbers] = len(readers.reads)
            readers.shifts[numbers] = starts_of(parts)[:-1] - self.starts[numbers]
            readers.reads.append(parts[0].read if len(parts) == 1 else parts[0].merge(parts))
        return readers

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.read_region(rows, context, None)

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        reads, of_part, shifts = self._readers
        if len(reads) == 1:
            return reads[0](rows, context, region)
        field = self.field
        if region is not None:
            field = dataclasses.replace(field, shape=region.shape + field.shape[len(region.shape) :])
        shape = fixed_shape(field)
        parts, shifted_rows = split_rows(self.starts, rows, shifts)
        groups = list(by_number(of_part[parts]))
        pieces = ((at, reads[number](shifted_rows[at], context, region and region.at(at))) for number, at in groups)
        if shape is None or self.encoded:
            samples: list[Any] = [None] * len(rows)
            for places, values in pieces:
                put_samples(samples, places, values)
            return samples if shape is None or not all(type(s) is np.ndarray for s in samples) else np.stack(samples)
        if len(groups) == 1:
            return next(pieces)[1]
        out = context.empty((len(rows), *shape), field.dtype)
        for places, values in pieces:
            put_samples(out, places, values)
        return out

    @functools.cached_property
    def _read_merged_runs(self) -> ReadRuns | None:
        keys = {part.merge_key() for part in self.parts}
        return self.parts[0].merge_runs(self.parts) if len(keys) == 1 and None not in keys else None

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        parts = part_at(self.starts[:-1], starts)
        is_crossing = starts + counts > self.starts[parts + 1]
        if region is None and self._read_merged_runs and not is_crossing.any():
            # An empty run may start after the last row.
            return self._read_merged_runs(np.minimum(starts, len(self) - 1), counts, context)
        if counts.mean() < _LONG_RUN:
            return super().read_runs(starts, counts, context, region)
        # A run that crosses into the next part is read row by row.
        parts[is_crossing] = len(self.parts)
        runs: list[Any] = [None] * len(starts)
        filled = np.flatnonzero(counts)
        for part, at in by_number(parts[filled]):
            read = self.parts[part].read_runs if part < len(self.parts) else super().read_runs
            first = self.starts[part] if part < len(self.parts) else 0
            places = filled[at]
            batch = read(starts[places] - first, counts[places], context, region and region.at(places))
            put_samples(runs, places, batch.samples())
        out = context.empty((int(counts.sum()), *batch.values.shape[1:]), batch.values.dtype)
        return Ragged.of_lengths(np.concatenate([run for run in runs if run is not None], out=out), counts)

    def sizes_on_axis(self, axis: int) -> Rows | None:
        if self.field.shape[axis] is not None:
            return super().sizes_on_axis(axis)
        known = [sizes for part in self.parts if (sizes := part.sizes_on_axis(axis)) is not None]
        return np.concatenate(known) if len(known) == len(self.parts) else None

    def stored_layout(self) -> Layout:
        layouts = [part.stored_layout() for part in self.parts]
        tiles = [layout.tile for layout in layouts if layout.tile is not None]
        tile = max(tiles, key=math.prod) if len(tiles) == len(self.parts) else None
        return Layout(tile, any(layout.has_blocks for layout in layouts))

    def blocks(self, rows: Rows) -> Rows | None:
        # Loaders ask this as they are made, before any kernel need be loaded.
        parts = part_at(self.starts, rows)
        numbers, grouped = rows - self.starts[parts], False
        for part, places in by_number(parts):
            part_blocks = self.parts[part].blocks(numbers[places])
            if part_blocks is not None:
                numbers[places], grouped = part_blocks, True
        return numbers * len(self.parts) + parts if grouped else None

    def byte_ranges(self, rows: Rows) -> Iterator[Range]:
        for part, places in by_number(part_at(self.starts, rows)):
            yield from self.parts[part].byte_ranges(rows[places] - self.starts[part])

    def unwritten_rows(self, rows: Rows) -> Array | None:
        parts = part_at(self.starts, rows)
        marks = np.zeros(len(rows), bool)
        for part, places in by_number(parts):
            if (part_marks := self.parts[part].unwritten_rows(rows[places] - self.starts[part])) is not None:
                marks[places] = part_marks
        return marks if marks.any() else None

    def row_bytes(self) -> int:
        return ceil_div(sum(part.row_bytes() * len(part) for part in self.parts), max(1, len(self)))

    def storage(self) -> Storage:
        """Describe the part that is slowest to read."""
        described = [part.storage() for part in self.parts]
        return max(described, key=lambda part: (part.amplification, part.fallback is not None, not part.in_memory))

    def fingerprint(self) -> str:
        at_once = FILES_AT_ONCE if self.is_remote() else 1
        return digest(*concurrently(lambda part: part.fingerprint(), self.parts, at_once))

    def cache_key(self) -> str:
        return digest(*(part.cache_key() for part in self.parts))

    def paths(self) -> list[str]:
        return list(dict.fromkeys(path for part in self.parts for path in part.paths()))

    def files_read(self) -> Iterable[str]:
        return (path for part in self.parts for path in part.files_read())

    def locate(self, row: int) -> str:
        part = int(part_at(self.starts, row))
        return self.parts[part].locate(row - int(self.starts[part]))

    def close(self) -> None:
        for part in self.parts:
            part.close()


# Each value holds its parts, so the numbers in its key cannot come to mean other columns.
_concats: weakref.WeakValueDictionary[tuple[int, ...], ConcatColumn] = weakref.WeakValueDictionary()


def shared_concat(parts: Sequence[Column]) -> ConcatColumn:
    """Join columns of one type. Fields that are cut from the same ones go on sharing their reads."""
    field = dataclasses.replace(parts[0].field, shape=shared_shape(part.field.shape for part in parts))
    return _concats.setdefault(tuple(map(id, parts)), ConcatColumn(parts, field))


def require_same_sample_rate(name: str, first: Field, second: Field, where: str, first_place: str = "before") -> None:
    """Raise DataError if either field holds sounds, and the second, which is at `where`, has another rate."""
    if first.rate != second.rate and "audio" in (first.kind, second.kind):
        expected, actual = (f"{field.rate:,.0f}" if field.rate else "an unknown number of" for field in (first, second))
        raise DataError(
            f"{where}: {name!r} has {actual} samples a second, but {expected} samples {first_place}. Open each with "
            f"the same sample_rate={first.rate or second.rate:g}."
        )


def _shared_field(name: str, first: Field, second: Field, where: str) -> Field:
    """Return the field that describes the samples of both."""
    problem = None
    if first.dtype != second.dtype or len(first.shape) != len(second.shape):
        problem = f"is {summary(second)}, but {summary(first)} before. "
        is_audio = first.kind == second.kind == "audio" and first.dtype == second.dtype
        problem += "Open each with the same channels=" if is_audio else "Leave it out with fields= or select()"
    elif len({first.axes, second.axes} - {None}) > 1 or len({first.kind, second.kind} - {None}) > 1:
        problem = f"is {summary(second)}, but {summary(first)} before. Open each with the same axes= and kinds="
    if problem:
        raise DataError(f"{where}: the field {name!r} {problem}.")
    require_same_sample_rate(name, first, second, where)
    shape = shared_shape([first.shape, second.shape])
    orders = {first.flip_idx, second.flip_idx} - {None}
    flip_idx = () if len(orders) > 1 else next(iter(orders), None)
    axes, kind = first.axes or second.axes, first.kind or second.kind
    rate = first.rate if first.rate == second.rate else None
    return dataclasses.replace(first, shape=shape, axes=axes, kind=kind, flip_idx=flip_idx, rate=rate)


def concatenate(name: str, columns: Sequence[Column], places: Sequence[str]) -> Column:
    """Join the columns of the field `name`, whose classes must be settled. `places` names each, for errors."""
    field = columns[0].field
    for column, where in zip(columns[1:], places[1:], strict=True):
        field = _shared_field(name, field, column.field, where)
    bases, selections = zip(*map(unwrap, columns), strict=True)
    if all(base is bases[0] for base in bases):
        return RowView(bases[0], join(selections), field)
    # Datasets that are added one at a time would otherwise nest, as deep as there are many.
    nested = (
        column.parts if type(column) is ConcatColumn and column.field == field else [column] for column in columns
    )
    return ConcatColumn(list(itertools.chain.from_iterable(nested)), field)
