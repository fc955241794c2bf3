"""Plans epochs whose batches differ in size, as those of a batch sampler do, so that ranks still step together."""

from __future__ import annotations

import heapq
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.hashing import digest
from batchwell.order.orders import Order
from batchwell.order.plan import Shard, Steps
from batchwell.order.samplers import Sampled


def with_more_batches(edges: Rows, count: int, among: int) -> Rows:
    """Return `edges` with `count` more, by halving the largest of the last `among` batches, or of all if need be."""
    if edges[-1] - edges[0] < len(edges) - 1 + count:
        raise ValueError(
            f"{edges[-1] - edges[0]:,} rows in {len(edges) - 1:,} batches cannot give each rank equally many steps. "
            "Pass drop_last=True to leave the last batches out."
        )
    last = edges[-among - 1 :]
    last = last if last[-1] - last[0] >= len(last) - 1 + count else edges
    heap, added = [(start - stop, start) for start, stop in itertools.pairwise(last.tolist())], []
    heapq.heapify(heap)
    for _ in range(count):
        negated, start = heapq.heappop(heap)
        added.append(middle := start + -negated // 2)
        heapq.heappush(heap, (start - middle, start))
        heapq.heappush(heap, (middle - start + negated, middle))
    return np.sort(np.concatenate([edges, np.array(added, np.int64)]))


def _evened(edges: Rows, shard: Shard) -> Rows:
    """Return the edges of as many batches as the ranks can share."""
    extra = (len(edges) - 1) % shard.world_size
    if not extra or shard.tail == "drop":
        return edges[: len(edges) - extra]
    return with_more_batches(edges, shard.world_size - extra, shard.world_size + extra)


class BatchSteps(Steps):
    """These are the steps over batches that lie between `edges`. In a step, each rank takes the next whole batch."""

    def __init__(self, shard: Shard, edges: Rows, start: int = 0) -> None:
        self.shard, self.length, self.start, self._interleaved = shard, int(edges[-1]), start, False
        whole = _evened(edges, shard)
        at = int(np.searchsorted(whole, start))
        # After a resume on another number of ranks, the batches that are left are shared anew.
        is_step = at % shard.world_size == 0 and start in whole[at : at + 1]
        self._edges = whole[at:] if is_step else _evened(np.append(start, edges[edges > start]), shard)
        self._count = (len(self._edges) - 1) // shard.world_size

    def delivered(self, step: int) -> int:
        return self.length if step == self._count - 1 else int(self._edges[(step + 1) * self.shard.world_size])

    def positions(self, step: int) -> range:
        at = step * self.shard.world_size + self.shard.rank
        return range(*self._edges[at : at + 2].tolist())


class Batched(Order):
    """This order also says where each batch ends."""

    @abstractmethod
    def _edges(self, epoch: int, world_size: int) -> Rows:
        """Return the positions between the epoch's batches."""

    def _steps(self, epoch: int, shard: Shard, start: int) -> Steps:
        return BatchSteps(shard, self._edges(epoch, shard.world_size), start)

    def step_count(self, epoch: int, shard: Shard) -> int:
        return len(self._steps(epoch, shard, 0))


class SampledBatches(Batched, Sampled):
    """This order lists a batch sampler, such as torch's, once for each epoch."""

    mode = "batch_sampler"

    def __init__(self, batches: Any, row_count: int, seed: int) -> None:
        if isinstance(batches, str | type) or not isinstance(batches, Iterable):
            raise TypeError(
                "batch_sampler must be a Buckets, or an iterable of lists of rows such as torch's BatchSampler, "
                f"not {batches!r:.60}."
            )
        # In torch's, it is the sampler inside that knows the epoch and the rank.
        inner = getattr(batches, "sampler", None)
        super().__init__(
            inner if hasattr(inner, "set_epoch") and not hasattr(batches, "set_epoch") else batches,
            None,
            row_count,
            seed,
        )
        self._batches, self._batch_edges = batches, np.zeros(1, np.int64)

    def _list(self, epoch: int) -> Any:
        super()._list(epoch)
        batches = [
            np.asarray(one if hasattr(one, "__array__") or not isinstance(one, Iterable) else list(one))
            for one in self._batches
        ]
        for number, batch in enumerate(batches):
            if batch.ndim != 1 or not batch.size or batch.dtype.kind not in "iu":
                raise TypeError(
                    f"Each batch must be a list of one or more rows, but batch {number} of epoch {epoch} is "
                    f"{batch.tolist()!r:.60}. For a sampler of single rows, pass sampler=."
                )
        self._batch_edges = np.cumsum([0, *map(len, batches)], dtype=np.int64)
        return np.concatenate([np.zeros(0, np.int64), *batches], dtype=np.int64)

    def _edges(self, epoch: int, world_size: int) -> Rows:
        self._rows(epoch)
        return self._batch_edges

    def length(self, epoch: int) -> int:
        return len(self._rows(epoch))

    def step_count(self, epoch: int, shard: Shard) -> int:
        # Listing early would use up random numbers, and miss a `set_epoch` still to come.
        if isinstance(self._batches, Sized) and (self._listed is None or self._listed[0] != epoch):
            whole, extra = divmod(len(self._batches), shard.world_size)
            return whole + bool(extra and shard.tail != "drop")
        return super().step_count(epoch, shard)

    def listing_digest(self, epoch: int, version: int) -> str:
        return digest(super().listing_digest(epoch, version), self._batch_edges)
