"""Defines the stream, which says which row stands at each position of an epoch, and the two plain ones."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from batchwell._native.arrays import Array, Rows
from batchwell._native.hashing import derive_key
from batchwell._native.shuffles import permutation, shuffled_at

# All that a saved state holds of a stream or a batcher, as plain JSON. The key "kind" says which it is.
Spec: TypeAlias = dict[str, Any]


class Epoch(NamedTuple):
    """One epoch of a stream."""

    rows_at: Callable[[Rows], Rows]
    # A stream that keeps each block's rows close together tells the cache so. Given some of one rank's positions and
    # the number of a source, this yields that source's rows in stretches that each need a block only once.
    stretches: Callable[[range, int], Iterator[Array] | None] | None = None


class Stream(ABC):
    """The rows of every epoch, as a pure function of the seed, the epoch and the position."""

    # What `Loader.stats` calls it.
    mode: str
    # Whether each rank has rows of its own: those at every n-th position. The order then depends on their number.
    by_rank = False
    # Whether it gives its rest to another number of ranks by itself, in `dealt`.
    deals_itself = False
    # Whether all epochs are alike.
    is_fixed = False

    def __init__(self, row_count: int, seed: int) -> None:
        self.row_count, self.seed = row_count, seed
        # The row at which each source starts, and then their total. Only a mix has several.
        self.source_starts = [0, row_count]

    @abstractmethod
    def epoch(self, epoch: int, world_size: int) -> Epoch:
        """Return an epoch that `world_size` ranks begin."""

    def divided(self, sizes: Sequence[int]) -> Stream | None:
        """Return the stream in which each rank has so many turns, or None if all must have equally many."""
        return None

    def dealt(self, epoch: int, start: int, hands: int) -> Stream:
        """Return the stream in which so many take turns from this position of an epoch on."""
        return self

    def spec(self) -> Spec:
        """Return the numbers from which the stream can be made again."""
        return {"kind": self.mode}

    def length(self, epoch: int) -> int:
        """Return how many positions an epoch has, without settling its rows."""
        return self.row_count

    def begin(self, epoch: int) -> int:
        """Settle an epoch's rows, and return its length."""
        return self.length(epoch)

    def rows_digest(self, epoch: int) -> str | None:
        """Return a digest of an epoch's rows, unless the spec settles them."""
        return None


class Stored(Stream):
    """The rows as they are stored."""

    mode, is_fixed = "none", True

    def epoch(self, epoch: int, world_size: int) -> Epoch:
        return Epoch(lambda positions: positions.copy())


class Shuffled(Stream):
    """A shuffle of all the rows. Unless it is `listed` in an array, each position's row is computed alone."""

    mode = "full"

    def __init__(self, row_count: int, seed: int, listed: bool) -> None:
        super().__init__(row_count, seed)
        self.listed = listed

    def epoch(self, epoch: int, world_size: int) -> Epoch:
        key = derive_key(self.seed, epoch, "order")
        if self.listed:
            return Epoch(permutation(key, self.row_count).__getitem__)
        return Epoch(functools.partial(shuffled_at, key, self.row_count))

    def spec(self) -> Spec:
        return {"kind": "full", "listed": self.listed}
