"""Plans which pieces of which documents lie in each row of `Dataset.sequences`. Only their lengths are needed.

Documents are put in an order, in which each has a position. `CutDocuments` lays them end to end and cuts them evenly,
and `WholeDocuments` fits them into rows. Saved states depend on both plans.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from batchwell._native.arrays import Array, Rows, ceil_div, index_type, offsets_of, part_at
from batchwell._native.hashing import derive_key, digest
from batchwell._native.shuffles import permutation, shuffled_at
from batchwell.dataset.blocks import Blocks, cut_pieces, merge_pieces
from batchwell.dataset.rows import as_array, rows_of_runs
from batchwell.io.context import ReadContext
from batchwell.io.progress import progress

Long: TypeAlias = Literal["split", "cut", "drop"]
# It gives the lengths of some documents.
Lengths: TypeAlias = Callable[[Rows], Rows]

# Blocks are pooled up to this many tokens. A loader's default memory then holds some hundred pools.
_POOL_TOKENS = 1 << 21
_FITTED_TOGETHER = 1024
_PLANNED_AT_ONCE = 1 << 18
# A cut plan notes where at most this many documents start, and finds the others from their lengths.
_MOST_MARKS = 1 << 24


class DocumentOrder:
    """The document at each position: as stored if `seed` is None, and otherwise shuffled.

    Documents that can be read alone are shuffled by position, which takes no memory. Those that lie in `blocks` keep
    to pools of a few blocks, which lie between the positions `pool_edges`.
    """

    def __init__(self, count: int, seed: int | None, blocks: Blocks | None, lengths: Lengths) -> None:
        self.count = count
        self._key = None if seed is None else derive_key(seed, "documents")
        self._listed: Array | None = None
        self.pool_edges: Rows | None = None
        if blocks is None:
            return
        if self._key is None:
            documents, edges = np.arange(count), blocks.run_edges
        else:
            shuffled = permutation(self._key, len(blocks))
            documents = blocks.rows_of(shuffled)
            edges = offsets_of(np.diff(blocks.edges)[shuffled])
        # The 1 keeps a block of empty documents apart from the next.
        tokens = offsets_of(np.add.reduceat(lengths(documents), edges[:-1]) + 1)
        self.pool_edges = edges[np.searchsorted(tokens, merge_pieces(tokens, _POOL_TOKENS))]
        if self._key is not None:
            for start, stop in itertools.pairwise(self.pool_edges.tolist()):
                documents[start:stop] = documents[start + permutation(derive_key(self._key, start), stop - start)]
            self._listed = documents.astype(index_type(count))

    def at(self, positions: Rows) -> Rows:
        """Return the documents at some positions."""
        if self._listed is not None:
            return self._listed[positions].astype(np.int64)
        return positions if self._key is None else shuffled_at(self._key, self.count, positions)


class Pieces(NamedTuple):
    """Piece `j` is `counts[j]` tokens of `documents[j]`, from its token `firsts[j]` on. None is empty.

    Row `i` of those that were asked for has the pieces from `row_edges[i]` to `row_edges[i + 1]`.
    """

    documents: Rows
    firsts: Rows
    counts: Rows
    row_edges: Rows


class PackingPlan(ABC):
    """The pieces of `row_count` rows, each of which has room for `width` tokens."""

    row_count: int
    # Text that differs between plans.
    identity: str

    def __init__(self, order: DocumentOrder, width: int) -> None:
        self.order, self.width = order, width

    @abstractmethod
    def _pieces(self, rows: Rows) -> Pieces: ...

    @abstractmethod
    def _first_positions(self, rows: Rows) -> Rows:
        """Return a position in the pool in which each row starts."""

    def pieces(self, rows: Rows, context: ReadContext) -> Pieces:
        """Return the pieces of some rows. The fields of a batch share the work."""
        return context.once(self, rows, lambda: self._pieces(rows))

    def pools(self, rows: Rows) -> Rows | None:
        """Return the pool of blocks in which each row starts, or None if documents can be read alone."""
        edges = self.order.pool_edges
        return None if edges is None else part_at(edges, self._first_positions(rows))

    def _in_parts(self, edges: Rows) -> Iterator[Rows]:
        """Yield the positions between each two edges, and show the progress."""
        with progress("Packing documents", self.order.count) as advance:
            for start, stop in itertools.pairwise(edges.tolist()):
                yield as_array(range(start, stop))
                advance(stop - start)


class CutDocuments(PackingPlan):
    """Documents end to end, with a row starting every `length` tokens. The plan takes at most 128 MiB."""

    def __init__(self, order: DocumentOrder, lengths: Lengths, length: int, overlap: int) -> None:
        super().__init__(order, length + overlap)
        self._lengths, self._length = lengths, length
        self._step = step = max(1, ceil_div(order.count, _MOST_MARKS))
        # The token at which every `step`-th document starts, and then the total.
        self._marks = np.zeros(ceil_div(order.count, step) + 1, np.int64)
        edges = np.append(np.arange(0, order.count, step * ceil_div(_PLANNED_AT_ONCE, step)), order.count)
        for positions in self._in_parts(edges):
            sums = np.add.reduceat(lengths(order.at(positions)), np.arange(0, len(positions), step))
            self._marks[positions[0] // step + 1 :][: len(sums)] = sums
        np.cumsum(self._marks, out=self._marks)
        self.token_count = int(self._marks[-1])
        self.row_count = max(0, self.token_count - overlap) // length
        self.identity = digest("cut", length, overlap, self._marks)

    def _first_positions(self, rows: Rows) -> Rows:
        return part_at(self._marks, rows * self._length) * self._step

    def _pieces(self, rows: Rows) -> Pieces:
        row_starts, first_positions = rows * self._length, self._first_positions(rows)
        stops = np.minimum(np.searchsorted(self._marks, row_starts + self.width) * self._step, self.order.count)
        candidates = stops - first_positions
        documents = self.order.at(rows_of_runs(first_positions, candidates))
        lengths = self._lengths(documents)
        row_edges = offsets_of(candidates)
        # Where each document starts, counted from the start of its row.
        starts = np.cumsum(lengths) - lengths
        starts += (self._marks[first_positions // self._step] - row_starts - starts[row_edges[:-1]]).repeat(candidates)
        counts = np.minimum(starts + lengths, self.width) - np.maximum(starts, 0)
        kept = np.flatnonzero(counts > 0)
        return Pieces(documents[kept], np.maximum(-starts[kept], 0), counts[kept], np.searchsorted(kept, row_edges))


class WholeDocuments(PackingPlan):
    """Documents fitted into rows, longest first into the tightest gap, within pools of 1,024.

    The plan takes about 12 bytes for each piece, and 16 for each row.
    """

    def __init__(self, order: DocumentOrder, lengths: Lengths, length: int, long: Long) -> None:
        super().__init__(order, length)
        self.lost_tokens = self.long_documents = self.token_count = 0
        block_pools = np.array([0, order.count]) if order.pool_edges is None else order.pool_edges
        pools = cut_pieces(block_pools, _FITTED_TOGETHER)
        parts = []
        for positions in self._in_parts(merge_pieces(pools, _PLANNED_AT_ONCE)):
            documents = order.at(positions)
            pool_numbers = part_at(pools, positions)
            parts.append(self._fitted(documents, lengths(documents), pool_numbers, long))
        self._documents, self._chunks, self._counts, piece_counts, row_pools = map(
            np.concatenate, zip(*parts, strict=True)
        )
        self._row_edges, self._row_positions = offsets_of(piece_counts), pools[row_pools]
        self.row_count = len(piece_counts)
        self.identity = digest("whole", length, self._documents, self._counts, self._row_edges)

    def _fitted(self, documents: Rows, lengths: Rows, pools: Rows, long: Long) -> tuple[Array, ...]:
        """Return each piece's document, place in it and size, row by row; then each row's count of them, and pool."""
        from batchwell._native.packing_kernels import best_fit

        is_long = lengths > self.width
        kept = lengths if long == "split" else np.where(is_long, self.width if long == "cut" else 0, lengths)
        self.token_count += int(lengths.sum())
        self.lost_tokens += int((lengths - kept).sum())
        self.long_documents += int(is_long.sum())
        chunk_counts = ceil_div(kept, self.width)
        owners = np.arange(len(kept)).repeat(chunk_counts)
        chunks = rows_of_runs(np.zeros_like(kept), chunk_counts)
        counts = np.minimum(kept[owners] - chunks * self.width, self.width)
        pools = pools[owners]
        longest_first = np.argsort(pools * self.width - counts, kind="stable")
        pool_edges = np.append(np.flatnonzero(np.diff(pools, prepend=-1)), len(pools))
        rows = best_fit(counts[longest_first], pool_edges, self.width)
        by_row = longest_first[np.argsort(rows, kind="stable")]
        piece_counts = np.bincount(rows)
        return (
            documents[owners[by_row]].astype(index_type(self.order.count)),
            chunks[by_row].astype(np.uint32),
            counts[by_row].astype(index_type(self.width)),
            piece_counts,
            pools[by_row[np.cumsum(piece_counts) - 1]],
        )

    def _first_positions(self, rows: Rows) -> Rows:
        return np.asarray(self._row_positions[rows])

    def _pieces(self, rows: Rows) -> Pieces:
        firsts = self._row_edges[rows]
        piece_counts = self._row_edges[rows + 1] - firsts
        pieces = rows_of_runs(firsts, piece_counts)
        documents, chunks, counts = (
            values[pieces].astype(np.int64) for values in (self._documents, self._chunks, self._counts)
        )
        return Pieces(documents, chunks * self.width, counts, offsets_of(piece_counts))
