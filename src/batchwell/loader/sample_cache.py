"""Keeps each sample of a field as it is after decoding, and after the leading transforms that draw nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.buffers import gather, scatter
from batchwell.codecs.encoded import Encoded
from batchwell.dataset.column import Column, Storage, Wrapper, ranges_of
from batchwell.dataset.field import Field, decoded, fixed_shape, pick, sample_bytes
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import Range
from batchwell.loader.cache_memory import CacheMemory
from batchwell.transforms.prefixes import Prefix

_ALIGNMENT = 64
# The table of where samples lie takes at most this share of their memory.
_TABLE_SHARE = 8
# Images are decoded for the cache about this many pixels at a time, so that their buffers are used again.
_PIXELS_AT_ONCE = 1 << 20


class SamplePlan(NamedTuple):
    """How one field is cached. `label` differs whenever its samples might."""

    label: str
    prefix: Prefix
    length: int
    is_encoded: bool
    # The most bytes that it may take.
    size: int


class _FixedSamples:
    """Samples of one shape, each in the slot of its row. Where not all fit, those of the first rows are kept."""

    def __init__(self, field: Field, plan: SamplePlan, memory: CacheMemory) -> None:
        count = min(plan.length, plan.size // ((sample_bytes(field) or 0) + 1))
        self.slots = memory.zeros(f"{plan.label} slots", (count, *(fixed_shape(field) or ())), field.dtype)
        # The last mark is never set, and stands for all the rows that have no slot.
        self._is_held = memory.zeros(f"{plan.label} marks", (count + 1,), bool)
        self._length = plan.length

    def holds(self, rows: Rows) -> Array:
        return self._is_held.take(rows, mode="clip")

    def holds_all(self) -> bool:
        return len(self.slots) == self._length and bool(self._is_held[:-1].all())

    def has_room(self, rows: Rows) -> Array:
        return rows < len(self.slots)

    def put(self, rows: Rows, samples: Values) -> None:
        if not (fit := self.has_room(rows)).all():
            rows, samples = rows[fit], np.asarray(samples)[fit]
        scatter(self.slots, rows, np.asarray(samples))
        self._is_held[rows] = True

    def views(self, rows: Rows) -> list[Array]:
        return [self.slots[row] for row in rows.tolist()]


class _VaryingSamples:
    """Samples whose shapes vary, end to end in the order of their arrival, until the memory is full."""

    def __init__(self, field: Field, plan: SamplePlan, memory: CacheMemory) -> None:
        self._dtype, self._memory, entry_bytes = field.dtype, memory, 8 * (1 + len(field.shape))
        self._count = min(plan.length, plan.size // _TABLE_SHARE // entry_bytes)
        # Each row has its sample's start, or 0 if it is not held, and its shape. The last stands for all later rows.
        self._table = memory.zeros(f"{plan.label} table", (self._count + 1, 1 + len(field.shape)), np.int64)
        self._data = memory.zeros(f"{plan.label} data", (max(0, plan.size - self._table.nbytes),), np.uint8)
        self._used = memory.zeros(f"{plan.label} used", (1,), np.int64)

    def holds(self, rows: Rows) -> Array:
        held: Array = self._table[np.minimum(rows, self._count), 0] > 0
        return held

    def holds_all(self) -> bool:
        return False

    def has_room(self, rows: Rows) -> Array:
        return rows < (self._count if self._used[0] < len(self._data) else 0)

    def put(self, rows: Rows, samples: Values) -> None:
        is_wanted = self.has_room(rows) & ~self.holds(rows)
        arrivals = {row: samples[place] for place, row in enumerate(rows.tolist()) if is_wanted[place]}
        # A sample that is ragged in itself is a list of arrays, and is read each time.
        arrivals = {row: sample for row, sample in arrivals.items() if isinstance(sample, np.ndarray)}
        sizes = [sample.nbytes + -sample.nbytes % _ALIGNMENT for sample in arrivals.values()]
        with self._memory.locked():
            start = max(_ALIGNMENT, int(self._used[0]))
            self._used[0] = start + sum(sizes)
        for (row, sample), size in zip(arrivals.items(), sizes, strict=True):
            if start + size <= len(self._data):
                np.ndarray(sample.shape, self._dtype, self._data, start)[...] = sample
                # Others take the sample for held as soon as it has a start, so that is written last.
                self._table[row, 1:] = sample.shape
                self._table[row, 0] = start
            start += size

    def views(self, rows: Rows) -> list[Array]:
        return [np.ndarray(shape, self._dtype, self._data, start) for start, *shape in self._table[rows].tolist()]


def _in_groups(places: Iterable[int], samples: Sequence[Any]) -> Iterator[list[int]]:
    """Yield the places of samples that decode alike for every use, in groups that take little memory."""
    group, pixels = list[int](), 0
    for place in places:
        if isinstance(sample := samples[place], Encoded) and sample.decoder.is_exact():
            group.append(place)
            if (pixels := pixels + math.prod(sample.size())) >= _PIXELS_AT_ONCE:
                yield group
                group, pixels = [], 0
    if group:
        yield group


class CachedSamples(Wrapper):
    """A column whose samples have been through the plan's prefix, and are kept once they have been read.

    Any number of threads and processes may fill it. Two that make the same sample write the same bytes.
    """

    def __init__(self, base: Column, plan: SamplePlan, memory: CacheMemory) -> None:
        super().__init__(base, plan.prefix.output)
        self.plan, self._memory, self._is_complete, self._rows_since_look = plan, memory, False, 0
        self.encoded = plan.is_encoded and not plan.prefix.length
        kind = _VaryingSamples if fixed_shape(self.field) is None else _FixedSamples
        self._samples: _VaryingSamples | _FixedSamples = kind(self.field, plan, memory)

    def __reduce__(self) -> tuple[object, ...]:
        # A worker that cannot share the memory does not take as much again.
        return CachedSamples, (
            self.base,
            self.plan if self._memory.is_shared else self.plan._replace(size=0),
            self._memory,
        )

    def over(self, base: Column, plan: SamplePlan) -> CachedSamples:
        """Return a column with the same cache, given another way to its rows and a plan that stores them alike."""
        other = object.__new__(CachedSamples)
        vars(other).update(vars(self), base=base, plan=plan)
        return other

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self._batch(rows, lambda places: self.base.read_rows(rows[places], context), context)

    def from_stored(self, rows: Rows, stored: Values, context: ReadContext) -> Values:
        """Return a batch, given the values that the base column has for its rows."""
        return self._batch(rows, lambda places: pick(stored, places, context), context)

    def _batch(self, rows: Rows, read: Callable[[Rows], Values], context: ReadContext) -> Values:
        if self._is_complete:
            return self._held(rows, context)
        is_held = self._samples.holds(rows)
        if len(missing := np.flatnonzero(~is_held)):
            fresh = self._made(rows[missing], read(missing), context)
        self._look_if_complete(len(rows))
        if not len(missing) or len(missing) == len(rows):
            return fresh if len(missing) else self._held(rows, context)
        held = np.flatnonzero(is_held)
        if isinstance(fresh, np.ndarray) and isinstance(self._samples, _FixedSamples):
            out = context.empty((len(rows), *fresh.shape[1:]), fresh.dtype)
            scatter(out, missing, fresh)
            scatter(out, held, np.asarray(self._held(rows[held], context)))
            return out
        by_place = dict(zip([*missing.tolist(), *held.tolist()], [*fresh, *self._lent(rows[held])], strict=True))
        return [by_place[place] for place in range(len(rows))]

    def _look_if_complete(self, count: int) -> None:
        # The count only says when it is worth looking, so a race does no harm.
        self._rows_since_look += count
        if self._rows_since_look > self.plan.length // 16:
            self._is_complete, self._rows_since_look = self._samples.holds_all(), 0

    def _lent(self, rows: Rows) -> list[Array]:
        views = self._samples.views(rows)
        return views if self.plan.prefix.is_left_unchanged else [view.copy() for view in views]

    def _held(self, rows: Rows, context: ReadContext) -> Values:
        if not isinstance(self._samples, _FixedSamples):
            return self._lent(rows)
        out = context.empty((len(rows), *self._samples.slots.shape[1:]), self.field.dtype)
        gather(self._samples.slots, rows, out)
        return out

    def _made(self, rows: Rows, stored: Values, context: ReadContext) -> Values:
        """Return the samples of rows that are not held, and keep those that there is room for."""
        if self.encoded and isinstance(stored, list):
            return self._decoded_where_kept(rows, stored, context)
        samples = self.plan.prefix.apply(stored, rows, context)
        self._samples.put(rows, samples)
        return samples

    def _decoded_where_kept(self, rows: Rows, samples: list[Any], context: ReadContext) -> Values:
        """Decode the samples that can be kept. The others stay encoded, so that a crop decodes only its part."""
        # Damage may lie outside that part, so it is left for the transform to meet.
        with contextlib.suppress(DataError):
            has_room = self._samples.has_room(rows)
            if isinstance(self._samples, _FixedSamples) and has_room.all() and self._are_exact(samples):
                self._samples.put(rows, batch := decoded(samples, self.field, context))
                return batch
            for places in _in_groups(np.flatnonzero(has_room).tolist(), samples):
                if not self._samples.has_room(group_rows := rows[places]).any():
                    break
                images = decoded([samples[place] for place in places], self.field, context)
                self._samples.put(group_rows, images)
                lends = self.plan.prefix.is_left_unchanged and self._samples.holds(group_rows).all()
                for place, image in zip(places, self._lent(group_rows) if lends else images, strict=True):
                    samples[place] = image
        return samples

    @staticmethod
    def _are_exact(samples: Sequence[Any]) -> bool:
        return all(sample.decoder.is_exact() for sample in samples if isinstance(sample, Encoded))

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return ranges_of([self.base], rows[~self._samples.holds(rows)])

    def storage(self) -> Storage:
        return dataclasses.replace(self.base.storage(), in_memory=True)

    def held_array(self) -> Array | None:
        """Return all the rows if they are in one array, which must not be changed."""
        return self._samples.slots if self._is_complete and isinstance(self._samples, _FixedSamples) else None
