"""Cuts an epoch into steps and each step among the ranks, and says which rows each batch has."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.hashing import derive_key
from batchwell.dataset.rows import Selection, as_array, look_up

# Substitutes come from a sample of this many rows of the epoch, which is small enough to send to worker processes.
_SPARE_ROWS = 4096
# Small blocks are loaded together, as this share of the rows that fit in memory.
LOADS_IN_ROOM = 48
# With "even", the last step is padded just enough to be equal on all ranks, and its padding comes after all its rows.
Tail = Literal["keep", "drop", "pad", "even"]


def uniform_at(key: int, positions: Rows) -> Array:
    """Return a draw from 0 up to 1 for each position, which depends only on it and on `key`."""
    from batchwell._native.random_kernels import fill_uniform

    draws = np.empty((len(positions), 1))
    fill_uniform(key, positions, draws)
    return draws[:, 0]


@dataclass(frozen=True)
class Shard:
    """A shard is one rank's part of every step. `tail` says what becomes of a short last step."""

    batch_size: int
    rank: int = 0
    world_size: int = 1
    tail: Tail = "keep"


class Steps:
    """These are the steps from position `start` of an epoch of `length`. Ranks step together.

    A rank takes a run of each step's positions or, if they are `interleaved`, takes turns with the others.
    """

    def __init__(self, shard: Shard, length: int, start: int = 0, interleaved: bool = False) -> None:
        self.shard, self.length, self.start, self._interleaved = shard, length, start, interleaved
        ranks = shard.world_size
        self._stride = shard.batch_size * ranks
        full, tail = divmod(length - start, self._stride)
        self._count = full + bool(tail and shard.tail != "drop")
        self._last_start = start + (self._count - 1) * self._stride
        if shard.tail == "keep" and ranks > 1 and 0 < tail < 2 * ranks:
            if full:
                # Batch statistics need two rows, so the last two steps share their rows evenly.
                each = (self._stride + tail) // ranks
                self._last_start += -(-each // 2) * ranks - self._stride
            if length - self._last_start < ranks:
                raise ValueError(
                    f"{length - start:,} rows in batches of {shard.batch_size} cannot give each of {ranks} ranks "
                    "equally many steps. Pass pad_last=True to fill the last step, or drop_last=True to leave it out."
                )

    def __len__(self) -> int:
        return self._count

    def any_positions(self, key: int, count: int) -> Rows:
        """Draw positions from all over the epoch, of which this rank can tell the rows."""
        rank, ranks = (self.shard.rank, self.shard.world_size) if self._interleaved else (0, 1)
        return rank + ranks * (uniform_at(key, np.arange(count)) * len(range(rank, self.length, ranks))).astype(
            np.int64
        )

    def _first(self, step: int) -> int:
        return self._last_start if step == self._count - 1 else self.start + step * self._stride

    def delivered(self, step: int) -> int:
        """Return how many of the epoch's positions are behind all ranks after `step`."""
        return self.length if step == self._count - 1 else self._first(step + 1)

    def positions(self, step: int) -> range:
        """Return this rank's positions, of which it has none only in a last step that is to be padded."""
        rank, ranks = self.shard.rank, self.shard.world_size
        if step < self._count - 2 and not self._interleaved:
            first = self.start + step * self._stride + rank * self.shard.batch_size
            return range(first, first + self.shard.batch_size)
        first = self._first(step)
        stop = min(self.delivered(step), first + self._stride)
        if self._interleaved:
            return range(first + rank, stop, ranks)
        each, extra = divmod(stop - first, ranks)
        if self.shard.tail == "even":
            each += bool(extra)
            return range(first, stop)[rank * each : (rank + 1) * each]
        first += rank * each + min(rank, extra)
        return range(first, first + each + (rank < extra))


@dataclass(frozen=True)
class Schedule:
    """A schedule says when one rank reads its rows, for blocks that do not all fit in memory.

    A turn is a place in the sequence of rows that the rank delivers. Load `j` reads the rows of the turns
    `turns[edges[j]:edges[j + 1]]`. If each load is made only when a turn needs it or a later one, no more than
    `capacity` rows are ever waiting.
    """

    rows: Array  # by turn
    turns: Array
    edges: Rows
    capacity: int
    first_turn: int = 0  # earlier ones were delivered before a resume


def index_type(count: int) -> type[np.signedinteger[Any]]:
    """Return the narrowest type for a schedule, which for small rows would otherwise rival the window itself."""
    return np.int32 if count < 2**31 else np.int64


def cut_pieces(edges: Rows, longest: int) -> Rows:
    """Add edges so that no piece is longer than `longest`."""
    long = np.flatnonzero(np.diff(edges) > longest)
    if not len(long):
        return edges
    return np.sort(np.concatenate([edges, *(np.arange(edges[at] + longest, edges[at + 1], longest) for at in long)]))


def merge_pieces(edges: Rows, longest: int) -> Rows:
    """Drop edges, to join neighbouring pieces while they stay within `longest`."""
    kept = [0]
    while kept[-1] < len(edges) - 1:
        reach = int(np.searchsorted(edges, edges[kept[-1]] + longest, side="right")) - 1
        kept.append(max(reach, kept[-1] + 1))
    return edges[kept]


class PlannedBatch(NamedTuple):
    """This is all that a batch depends on. The first `real` rows count, and any others only fill the batch."""

    key: int
    positions: Rows
    rows: Rows
    real: int
    # Where the substitute for a bad row is looked for: in each of these in turn.
    spare_rows: Sequence[Rows] = ()


@dataclass(frozen=True)
class EpochPlan:
    """A plan gives one rank's batches for the rest of an epoch. `key` stands for the seed and the epoch."""

    key: int
    steps: Steps
    # The row at position `p` is `rows[p // spacing]`. With a spacing, only this rank's positions are known.
    # A function gives the rows at positions, so that a rank works out only its own.
    rows: Selection | Callable[[Rows], Rows]
    spacing: int = 1
    schedule: Schedule | None = None
    # A mix has one for each of its sources instead, over the turns and rows of that source.
    source_schedules: Sequence[Schedule | None] = ()
    # The length of each row, if a batch's size depends on its longest.
    lengths: Rows | None = None

    def __len__(self) -> int:
        return len(self.steps)

    def rows_at(self, positions: Rows) -> Rows:
        """Return the row at each of this rank's positions."""
        if callable(self.rows):
            return self.rows(positions)
        rows = look_up(self.rows, positions if self.spacing == 1 else positions // self.spacing)
        return rows.astype(np.int64, copy=False)

    @functools.cached_property
    def _sampled_rows(self) -> Rows:
        return self.rows_at(self.steps.any_positions(derive_key(self.key, "spare rows"), _SPARE_ROWS))

    def with_spare_rows(self, batch: PlannedBatch) -> PlannedBatch:
        """Add the rows that may stand in for a batch's bad ones. All are rows that this epoch's order gives."""
        sampled = self._sampled_rows
        if self.steps.shard.batch_size:
            return batch._replace(spare_rows=[sampled])
        # A batch sampler has put rows together for a reason, so the batch's own come first.
        if self.lengths is not None:
            sampled = sampled[self.lengths[sampled] <= self.lengths[batch.rows].max()]
        return batch._replace(spare_rows=[batch.rows, sampled])

    def batch(self, step: int) -> PlannedBatch:
        """Return the batch of a step. Padding repeats its rows, at positions past the epoch's end."""
        shard, positions = self.steps.shard, as_array(self.steps.positions(step))
        rows, real = self.rows_at(positions), len(positions)
        size = shard.batch_size if shard.tail == "pad" else real
        if shard.tail == "even" and step == len(self) - 1:
            size = -(-(self.steps.length - self.steps._first(step)) // shard.world_size)
        if real < size:
            rows = np.resize(rows if real else self.rows_at(np.zeros(1, np.int64)), size)
            filler = self.steps.length + shard.rank * shard.batch_size
            positions = np.concatenate([positions, np.arange(filler + real, filler + size)])
        return PlannedBatch(self.key, positions, rows, real)

    def batches(self, steps: range) -> tuple[PlannedBatch, list[int]]:
        """Return the batches of several steps as one, with no padding, and the edges between them."""
        own = list(map(self.steps.positions, steps))
        edges = [0, *itertools.accumulate(map(len, own))]
        if own[-1].stop - own[0].start == edges[-1] and own[0].step == 1:
            own = [range(own[0].start, own[-1].stop)]
        positions = as_array(own[0]) if len(own) == 1 else np.concatenate(list(map(as_array, own)))
        return PlannedBatch(self.key, positions, self.rows_at(positions), len(positions)), edges
