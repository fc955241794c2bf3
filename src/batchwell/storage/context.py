"""What the reads of one batch share: memory, threads, counters and intermediate results."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from batchwell.storage.buffers import BufferPool
from batchwell.storage.types import Array, Rows

T = TypeVar("T")

# Starting a thread costs about as much as decoding a tenth of this.
_BYTES_PER_THREAD = 1 << 19


class ReadContext:
    """Made anew for each batch. `threads` is how many this batch may use by itself."""

    def __init__(self, pool: BufferPool | None = None, threads: int = 1) -> None:
        self.pool = pool
        self.threads = threads
        self.bytes_read = 0
        self.bytes_decoded = 0
        self.decode_seconds = 0.0
        self._shared: dict[Hashable, Any] = {}

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """An uninitialised C-contiguous array that the caller owns."""
        return np.empty(shape, dtype) if self.pool is None else self.pool.empty(shape, dtype)

    def once(self, owner: object, rows: Rows, read: Callable[[], T]) -> T:
        """Call `read` once for these rows of `owner`, however many fields are cut from the result."""
        key = (id(owner), rows.tobytes())
        if key not in self._shared:
            self._shared[key] = read()
        return cast(T, self._shared[key])

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        """Count the block's time as decoding rather than reading."""
        before, start = self.decode_seconds, time.perf_counter()
        try:
            yield
        finally:
            self.decode_seconds = before + time.perf_counter() - start

    def spread(self, work: Callable[[int, int], T], count: int, size: int) -> list[T]:
        """Call `work(start, stop)` over parts of `range(count)`, on threads if its `size` in bytes is worth it."""
        parts = min(self.threads, count, size // _BYTES_PER_THREAD)
        if parts <= 1:
            return [work(0, count)]
        cuts = [count * part // parts for part in range(parts + 1)]
        with ThreadPoolExecutor(parts - 1, "batchwell-decode") as others:
            rest = [others.submit(work, cuts[part], cuts[part + 1]) for part in range(1, parts)]
            return [work(0, cuts[1]), *(future.result() for future in rest)]

    def absorb(self, other: ReadContext) -> None:
        """Add the counters of reads made on this batch's behalf."""
        self.bytes_read += other.bytes_read
        self.bytes_decoded += other.bytes_decoded
        self.decode_seconds += other.decode_seconds
