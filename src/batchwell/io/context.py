"""Holds what the reads of one batch share."""

from __future__ import annotations

import contextlib
import contextvars
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from batchwell._native.arrays import Array, Rows
from batchwell._native.buffers import BufferPool

T = TypeVar("T")

# Starting a thread costs about as much as decoding a tenth of this.
_BYTES_PER_THREAD = 1 << 19


def on_threads(count: int, work: Callable[[int], T]) -> list[T]:
    """Call `work` with each number below `count` at once, the first on this thread."""
    if count == 1:
        return [work(0)]
    with ThreadPoolExecutor(count - 1, "batchwell-decode") as others:
        rest = [others.submit(contextvars.copy_context().run, work, number) for number in range(1, count)]
        return [work(0), *(future.result() for future in rest)]


class ReadContext:
    """Gives the reads of one batch their memory, and counts their bytes.

    `threads` is how many the batch may use by itself.
    """

    def __init__(self, pool: BufferPool | None = None, threads: int = 1) -> None:
        self.pool = pool
        self.threads = threads
        # Columns that are about to be read for the same rows, which may be cheaper together.
        self.companions: Collection[object] = ()
        self.bytes_read = 0
        self.bytes_decoded = 0
        self.decode_seconds = 0.0
        self._shared: dict[Hashable, object] = {}
        self._latest: dict[int, tuple[Rows, object]] = {}

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """Return an uninitialised C-contiguous array that the caller owns."""
        return np.empty(shape, dtype) if self.pool is None else self.pool.empty(shape, dtype)

    def once(self, owner: object, rows: Rows, read: Callable[[], T]) -> T:
        """Call `read` once for these rows of `owner`, however many fields are cut from the result."""
        # The fields of a batch mostly share one array of rows, which then need not be hashed for each.
        latest_rows, result = self._latest.get(id(owner), (None, None))
        if latest_rows is not rows:
            key = (id(owner), rows.tobytes())
            if key not in self._shared:
                self._shared[key] = read()
            result = self._shared[key]
            self._latest[id(owner)] = rows, result
        return cast(T, result)

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        """Count the block's time as decoding rather than reading."""
        before, start = self.decode_seconds, time.perf_counter()
        try:
            yield
        finally:
            self.decode_seconds = before + time.perf_counter() - start

    def threads_for(self, count: int, size: int) -> int:
        """Return how many threads are worth starting for `count` items of `size` bytes in all."""
        return max(1, min(self.threads, count, size // _BYTES_PER_THREAD))

    def spread(self, work: Callable[[int, int], T], count: int, size: int) -> list[T]:
        """Call `work(start, stop)` over parts of `range(count)`, on threads if its `size` in bytes is worth it."""
        parts = self.threads_for(count, size)
        return on_threads(parts, lambda part: work(count * part // parts, count * (part + 1) // parts))

    def add_counts(self, other: ReadContext) -> None:
        """Add the counters of reads made on this batch's behalf."""
        self.bytes_read += other.bytes_read
        self.bytes_decoded += other.bytes_decoded
        self.decode_seconds += other.decode_seconds
