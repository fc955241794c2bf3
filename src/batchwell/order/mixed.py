"""Streams a mix: which source stands at each position, and which of its rows.

Positions are counted on through the epochs, so that the number of a source's draw follows from the position alone.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.mix import MOST_DENOMINATOR
from batchwell.dataset.views import by_number
from batchwell.order.block_streams import BlockShuffled
from batchwell.order.streams import Epoch, Spec, Stream

# The cache looks ahead into the next cycle of a source while workers are still in the last.
_KEPT_CYCLES = 3


class MixNode(NamedTuple):
    """Sends `share` of its turns to `first` and the rest to `second`, as evenly as whole turns allow.

    Each is the number of a source, or another node.
    """

    share: Fraction
    first: MixNode | int
    second: MixNode | int

    def firsts(self, turns: Rows) -> Rows:
        """Return how many of the turns before each of these went to `first`."""
        numerator, denominator = self.share.as_integer_ratio()
        return turns // denominator * numerator + (turns % denominator * numerator + denominator // 2) // denominator


def _tree(shares: Sequence[tuple[int, Fraction]]) -> MixNode | int:
    """Return a balanced tree over some sources, in which each level moves a source's count by less than one."""
    if len(shares) == 1:
        return shares[0][0]
    first, second = shares[: len(shares) // 2], shares[len(shares) // 2 :]
    first_share = Fraction(sum(share for _, share in first) / sum(share for _, share in shares))
    return MixNode(first_share.limit_denominator(MOST_DENOMINATOR), _tree(first), _tree(second))


def _draws(node: MixNode | int, turns: Rows, places: Rows) -> Iterator[tuple[int, Rows, Rows]]:
    """Yield each source that has some of the turns, with their places and the number of its draw at each."""
    if not len(turns):
        return
    if isinstance(node, int):
        yield node, places, turns
        return
    before = node.firsts(turns)
    goes_first = node.firsts(turns + 1) > before
    yield from _draws(node.first, before[goes_first], places[goes_first])
    yield from _draws(node.second, (turns - before)[~goes_first], places[~goes_first])


def _counts(node: MixNode | int, turns: Rows) -> dict[int, Rows]:
    """Return how many draws each source has had before each of the turns."""
    if isinstance(node, int):
        return {node: turns}
    return _counts(node.first, node.firsts(turns)) | _counts(node.second, turns - node.firsts(turns))


class _SourceStream:
    """One source's rows without end. Each cycle through them is another epoch of its own stream."""

    def __init__(self, stream: Stream, world_size: int) -> None:
        self._size = stream.row_count
        self._cycle = functools.lru_cache(_KEPT_CYCLES)(functools.partial(stream.epoch, world_size=world_size))

    def rows_at(self, draws: Rows) -> Rows:
        cycles, positions = np.divmod(draws, self._size)
        for cycle, places in by_number(cycles):
            positions[places] = self._cycle(cycle).rows_at(positions[places])
        return positions

    def stretches(self, draws: range) -> Iterator[Array]:
        while draws:
            cycle, first = divmod(draws.start, self._size)
            positions, stretches = range(first, self._size, draws.step)[: len(draws)], self._cycle(cycle).stretches
            assert stretches is not None
            yield from stretches(positions, 0) or ()
            draws = draws[len(positions) :]


class Mixed(Stream):
    """Draws from `sources` in these `shares`, each by its own stream. Their rows are numbered end to end.

    If some source is shuffled by rank, the ranks take turns, and each holds the shares within its own rows.
    """

    def __init__(self, sources: Sequence[Stream], shares: Sequence[Fraction], length: int, seed: int) -> None:
        self.sources, self._length, self._shares = sources, length, shares
        starts = list(itertools.accumulate((source.row_count for source in sources), initial=0))
        super().__init__(starts[-1], seed)
        self.source_starts = starts
        self.tree = _tree([(number, share) for number, share in enumerate(shares) if share])
        drawn = [source for source, share in zip(sources, shares, strict=True) if share]
        self.by_rank = any(source.by_rank for source in drawn)
        self.mode = "blocks" if any(source.mode == "blocks" for source in drawn) else "full"

    def length(self, epoch: int) -> int:
        return self._length

    def epoch(self, epoch: int, world_size: int) -> Epoch:
        before, ranks = epoch * self._length, world_size if self.by_rank else 1
        sources = [_SourceStream(source, ranks) for source in self.sources]

        def rows_at(positions: Rows) -> Rows:
            turns, lanes = np.divmod(before + positions, ranks)
            rows = np.empty(len(positions), np.int64)
            for source, places, draws in _draws(self.tree, turns, np.arange(len(positions))):
                rows[places] = self.source_starts[source] + sources[source].rows_at(draws * ranks + lanes[places])
            return rows

        def stretches(positions: range, source: int) -> Iterator[Array] | None:
            turn, lane = divmod(before + positions.start, ranks)
            counts = _counts(self.tree, np.array([turn, turn + len(positions)]))
            if source not in counts or not isinstance(self.sources[source], BlockShuffled):
                return None
            first, stop = counts[source].tolist()
            return sources[source].stretches(range(first * ranks + lane, stop * ranks, ranks))

        return Epoch(rows_at, stretches)

    def spec(self) -> Spec:
        sources = [source.spec() for source in self.sources]
        return {"kind": "mix", "length": self._length, "shares": list(map(float, self._shares)), "sources": sources}
