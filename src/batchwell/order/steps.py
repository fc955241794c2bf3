"""Cuts an epoch's positions into steps, and each step among the ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Tail = Literal["keep", "drop", "pad"]


@dataclass(frozen=True)
class Sharding:
    batch_size: int
    rank: int = 0
    world_size: int = 1
    tail: Tail = "keep"
    # Whether rank r takes positions r, r + world_size, ... rather than a run of each step.
    interleaved: bool = False


class Steps:
    """The steps from position `start` of an epoch of `length`. Every position appears once, and ranks step together."""

    def __init__(self, sharding: Sharding, length: int, start: int = 0) -> None:
        self.sharding, self._length, self.start = sharding, length, start
        ranks = sharding.world_size
        self._stride = sharding.batch_size * ranks
        full, tail = divmod(length - start, self._stride)
        self._count = full + bool(tail and sharding.tail != "drop")
        self._last_start = start + (self._count - 1) * self._stride
        if sharding.tail == "keep" and ranks > 1 and 0 < tail < 2 * ranks:
            if full:
                # Batch statistics need two rows, so the last two steps share their rows evenly.
                each = (self._stride + tail) // ranks
                self._last_start += -(-each // 2) * ranks - self._stride
            if length - self._last_start < ranks:
                raise ValueError(
                    f"{length - start:,} rows in batches of {sharding.batch_size} cannot give each of {ranks} ranks "
                    "equally many steps. Pass pad_last=True to fill the last step, or drop_last=True to leave it out."
                )

    def __len__(self) -> int:
        return self._count

    def _first(self, step: int) -> int:
        return self._last_start if step == self._count - 1 else self.start + step * self._stride

    def delivered(self, step: int) -> int:
        """How many of the epoch's positions are behind all ranks after `step`."""
        return self._length if step == self._count - 1 else self._first(step + 1)

    def positions(self, step: int) -> range:
        """This rank's positions. Empty only in a last step that is to be padded."""
        first = self._first(step)
        stop = min(self.delivered(step), first + self._stride)
        rank, ranks = self.sharding.rank, self.sharding.world_size
        if self.sharding.interleaved:
            return range(first + rank, stop, ranks)
        each, extra = divmod(stop - first, ranks)
        first += rank * each + min(rank, extra)
        return range(first, first + each + (rank < extra))
