"""Says which rows each of one rank's batches has, for the rest of an epoch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from batchwell._native.arrays import Array, Rows, ceil_div
from batchwell._native.hashing import derive_key
from batchwell._native.shuffles import uniform_at
from batchwell.dataset.rows import as_array
from batchwell.order.steps import Steps

# Substitutes come from a sample of this many rows of the epoch, which is small enough to send to worker processes.
_SPARE_ROWS = 4096
# The rows to come are listed in parts of at most this many rows and steps, and a stretch has at most this many parts.
_PART_ROWS, _PART_STEPS, _MOST_PARTS = 1 << 18, 2048, 256

# The numbers of a `deals.Deal`, for an epoch's start and for each position at which its rest was dealt out anew.
Deals: TypeAlias = tuple[tuple[int, ...], ...]


class PlannedBatch(NamedTuple):
    """All that a batch depends on. The first `real` rows count, and any others only fill the batch."""

    key: int
    positions: Rows
    rows: Rows
    real: int
    # Where the substitute for a bad row is looked for: in each of these in turn.
    spare_rows: Sequence[Rows] = ()

    @property
    def batch_key(self) -> int:
        """A random key for the batch as a whole."""
        return derive_key(self.key, "batch", int(self.positions[0]))


@dataclass(frozen=True)
class EpochPlan:
    """One rank's batches for the rest of an epoch. `key` stands for the seed and the epoch."""

    key: int
    steps: Steps
    rows_at: Callable[[Rows], Rows]
    # Positions whose rows this rank can tell at little cost.
    known_positions: range
    deals: Deals = ()
    # The positions in the stream that those of a step stand for. They differ once the rest was dealt out anew.
    in_stream: Callable[[range], Rows] = as_array
    # As `Epoch.stretches`, given the number of a source and some of this rank's steps.
    block_stretches: Callable[[int, range], Iterator[Array] | None] | None = None
    # The length of each row, if a batch's size depends on its longest.
    lengths: Rows | None = None
    # The plan has every `stride`-th of the steps from `first` on, and numbers those from 0.
    first: int = 0
    stride: int = 1

    @functools.cached_property
    def _chosen(self) -> range:
        return range(self.first, len(self.steps), self.stride)

    def __len__(self) -> int:
        return len(self._chosen)

    def batch(self, step: int) -> PlannedBatch:
        """Return the batch of a step. Padding repeats its rows, at positions past the epoch's end."""
        steps, part, step = self.steps, self.steps.part, self.first + step * self.stride
        positions = self.in_stream(steps.positions(step))
        rows, real = self.rows_at(positions), len(positions)
        size = part.batch_size if part.tail == "pad" else real
        if part.tail == "even" and step == len(steps) - 1:
            size = ceil_div(steps.length - (steps.delivered(step - 1) if step else steps.start), part.world_size)
        if real < size:
            rows = np.resize(rows if real else self.rows_at(as_array(self.known_positions[:1])), size)
            filler = steps.length + part.rank * part.batch_size
            positions = np.concatenate([positions, np.arange(filler + real, filler + size)])
        return PlannedBatch(self.key, positions, rows, real)

    def batches(self, steps: range) -> tuple[PlannedBatch, list[int]]:
        """Return the batches of several steps as one, with no padding, and the edges between them."""
        runs = list(map(self.steps.positions, self._chosen[steps.start : steps.stop]))
        edges = [0, *itertools.accumulate(map(len, runs))]
        if runs[0].step == 1 and runs[-1].stop - runs[0].start == edges[-1]:
            positions = self.in_stream(range(runs[0].start, runs[-1].stop))
        else:
            positions = np.concatenate(list(map(self.in_stream, runs)))
        return PlannedBatch(self.key, positions, self.rows_at(positions), len(positions)), edges

    @functools.cached_property
    def _sampled_rows(self) -> Rows:
        known = self.known_positions
        draws = uniform_at(derive_key(self.key, "spare rows"), np.arange(_SPARE_ROWS))
        return self.rows_at(known.start + known.step * (draws * len(known)).astype(np.int64))

    def with_spare_rows(self, batch: PlannedBatch) -> PlannedBatch:
        """Add the rows that may stand in for a batch's bad ones. All are rows that this epoch's order gives."""
        sampled = self._sampled_rows
        if self.steps.part.batch_size:
            return batch._replace(spare_rows=[sampled])
        # A batch sampler has put rows together for a reason, so the batch's own come first.
        if self.lengths is not None:
            sampled = sampled[self.lengths[sampled] <= self.lengths[batch.rows].max()]
        return batch._replace(spare_rows=[batch.rows, sampled])

    def stretches(self, source: int, source_rows: range, least: int, first_step: int = 0) -> Iterator[Array]:
        """Yield the rows that this rank takes of one source, by their numbers in it, for the cache to look ahead in.

        Unless the stream knows better places to cut, a stretch has at least `least` rows.
        """
        known = self.block_stretches(source, self._chosen) if self.block_stretches and not first_step else None
        if known is not None:
            yield from known
            return
        at_once = min(_PART_STEPS, ceil_div(_PART_ROWS, max(1, len(self.steps.positions(0)))))
        parts: list[Rows] = []
        for start in range(first_step, len(self), at_once):
            rows = self.batches(range(start, min(start + at_once, len(self))))[0].rows
            parts.append(rows[(source_rows.start <= rows) & (rows < source_rows.stop)] - source_rows.start)
            if sum(map(len, parts)) >= least or len(parts) == _MOST_PARTS or start + at_once >= len(self):
                yield np.concatenate(parts)
                parts = []
