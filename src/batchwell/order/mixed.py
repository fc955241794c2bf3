"""Streams a mix: which source stands at each position, and which of its rows.

Positions are counted on through the epochs, so that the number of a source's draw follows from the position alone.
"""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.mix import MOST_DENOMINATOR, MixParts
from batchwell.dataset.views import by_number
from batchwell.order.block_streams import BlockShuffled
from batchwell.order.deals import Deal, dealt_hands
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


def tree_of(shares: Sequence[Fraction]) -> MixNode | int:
    """Return the tree over the sources that have a share."""
    return _tree([(number, share) for number, share in enumerate(shares) if share])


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


class _Cycle:
    """Each of a source's rows once, whose positions the `deals` have given to one set of ranks after another."""

    def __init__(self, stream: Stream, number: int, deals: Sequence[Deal]) -> None:
        size, count = stream.row_count, deals[0].ranks
        self._epoch, self._deal = stream.epoch(number, count), deals[-1]
        is_dealt_anew = stream.by_rank and len(deals) > 1
        runs = [range(hand, size, count) for hand in range(count)]
        self._hands = dealt_hands(runs, size, deals) if is_dealt_anew else None

    def rows_at(self, positions: Rows) -> Rows:
        return self._epoch.rows_at(self._deal.positions_at(self._hands, positions) if self._hands else positions)

    def stretches(self, positions: range) -> Iterator[Array]:
        assert self._epoch.stretches is not None
        for run in self._deal.runs_at(self._hands, positions) if self._hands else [positions]:
            yield from self._epoch.stretches(run, 0) or ()


class _SourceStream:
    """One source's rows without end. `deals` says from which of its draws on how many ranks have taken turns."""

    def __init__(self, stream: Stream, deals: Sequence[Deal]) -> None:
        self._size = size = stream.row_count

        @functools.lru_cache(_KEPT_CYCLES)
        def cycle(number: int) -> _Cycle:
            starts = [Deal(deal.start - number * size, deal.ranks) for deal in deals]
            first = [deal for deal in starts if deal.start <= 0][-1]
            return _Cycle(stream, number, [Deal(0, first.ranks), *(deal for deal in starts if 0 < deal.start < size)])

        self._cycle = cycle

    def rows_at(self, draws: Rows) -> Rows:
        cycles, positions = np.divmod(draws, self._size)
        for cycle, places in by_number(cycles):
            positions[places] = self._cycle(cycle).rows_at(positions[places])
        return positions

    def stretches(self, draws: range) -> Iterator[Array]:
        while draws:
            cycle, first = divmod(draws.start, self._size)
            positions = range(first, self._size, draws.step)[: len(draws)]
            yield from self._cycle(cycle).stretches(positions)
            draws = draws[len(positions) :]


class _Span(NamedTuple):
    """The positions from `start` on, up to the next change of the shares or of the number of `hands` that take turns.

    In one turn, all the hands draw from the same source. `drawn` counts each source's draws before the span.
    """

    start: int
    tree: MixNode | int
    hands: int
    drawn: Sequence[int]
    sources: Sequence[_SourceStream]

    def drawn_before(self, stop: int) -> list[int]:
        """Count each source's draws before a position."""
        turns, extra_hands = divmod(stop - self.start, self.hands)
        drawn = list(self.drawn)
        for source, (before, after) in _counts(self.tree, np.array([turns, turns + 1])).items():
            drawn[source] += int(before) * self.hands + int(after - before) * extra_hands
        return drawn

    def stretches(self, positions: range, source: int) -> Iterator[Array]:
        """Do the work of `Epoch.stretches` for some turns of one hand."""
        turn, hand = divmod(positions.start - self.start, self.hands)
        if (
            positions
            and (counts := _counts(self.tree, np.array([turn, turn + len(positions)])).get(source)) is not None
        ):
            first, stop = (self.drawn[source] + int(count) * self.hands for count in counts)
            yield from self.sources[source].stretches(range(first + hand, stop, self.hands))


class Mixed(Stream):
    """Draws from `sources` in the shares of each of a mix's phases. Their rows are numbered end to end.

    If some source is shuffled by rank, the ranks take turns, and each holds the shares within its own rows. A source's
    cycle outlasts an epoch, so the stream keeps all its `deals`: each position from which another number took turns.
    """

    deals_itself = True

    def __init__(self, sources: Sequence[Stream], mix: MixParts, seed: int, deals: Sequence[Deal] = ()) -> None:
        self.sources, self.deals = sources, deals
        self._names, self.phases, self._length = mix.names, mix.phases, mix.length
        starts = list(itertools.accumulate((source.row_count for source in sources), initial=0))
        super().__init__(starts[-1], seed)
        self.source_starts = starts
        drawn = [source for source, share in zip(sources, mix.shares, strict=True) if share]
        self.by_rank = any(source.by_rank for source in drawn)
        self.mode = "blocks" if any(source.mode == "blocks" for source in drawn) else "full"

    def length(self, epoch: int) -> int:
        return self._length

    def dealt(self, epoch: int, start: int, hands: int) -> Stream:
        position = epoch * self._length + start
        deals = [deal for deal in self.deals if deal.start < position] or [Deal(0, hands)]
        deals += [Deal(position, hands)] if deals[-1].ranks != hands else []
        if deals == list(self.deals):
            return self
        stream = copy.copy(self)
        stream.deals = deals
        return stream

    def _spans(self, deals: Sequence[Deal]) -> list[_Span]:
        trees = {phase.start: tree_of(phase.shares) for phase in self.phases}
        hands = {deal.start: deal.ranks for deal in deals}
        spans = list[_Span]()
        source_deals = [list[Deal]() for _ in self.sources]
        for start in sorted(trees.keys() | hands.keys()):
            span = spans[-1] if spans else _Span(0, 0, 1, [0] * len(self.sources), ())
            span = span._replace(start=start, tree=trees.get(start, span.tree), drawn=span.drawn_before(start))
            if start in hands:
                counts = zip(source_deals, span.drawn, strict=True)
                source_deals = [[*earlier, Deal(count, hands[start])] for earlier, count in counts]
                span = span._replace(hands=hands[start], sources=list(map(_SourceStream, self.sources, source_deals)))
            spans.append(span)
        return spans

    def epoch(self, epoch: int, world_size: int) -> Epoch:
        before, spans = epoch * self._length, self._spans(self.deals or [Deal(0, world_size if self.by_rank else 1)])
        starts = np.array([span.start for span in spans])

        def rows_at(positions: Rows) -> Rows:
            rows = np.empty(len(positions), np.int64)
            numbers = np.searchsorted(starts, before + positions, "right")
            for number, in_span in by_number(numbers - 1):
                span = spans[number]
                turns, hands = np.divmod(before - span.start + positions[in_span], span.hands)
                for source, places, counts in _draws(span.tree, turns, np.arange(len(turns))):
                    draws = span.drawn[source] + counts * span.hands + hands[places]
                    rows[in_span[places]] = self.source_starts[source] + span.sources[source].rows_at(draws)
            return rows

        def stretches(positions: range, source: int) -> Iterator[Array] | None:
            if not isinstance(self.sources[source], BlockShuffled):
                return None
            run = range(before + positions.start, before + positions.stop, positions.step)
            edges = [*(bisect.bisect_left(run, span.start) for span in spans), len(run)]
            parts = zip(spans, itertools.pairwise(edges), strict=True)
            return itertools.chain.from_iterable(span.stretches(run[slice(*part)], source) for span, part in parts)

        return Epoch(rows_at, stretches)

    def spec(self) -> Spec:
        return {
            "kind": "mix",
            "length": self._length,
            "names": list(self._names),
            "phases": [[phase.start, list(map(float, phase.shares))] for phase in self.phases],
            "deals": [[deal.start, deal.ranks] for deal in self.deals],
            "sources": [source.spec() for source in self.sources],
        }
