"""Fields that a loader reads once and then keeps."""

from __future__ import annotations

import threading
from collections.abc import Mapping

import numpy as np

from batchwell.dataset.blocks import Blocks
from batchwell.dataset.column import PLANNING_BYTES, Column
from batchwell.errors import DataError
from batchwell.loader.budget import LOAD_BYTES
from batchwell.loader.store import Store
from batchwell.order.schedule import merge
from batchwell.storage.buffers import BufferPool
from batchwell.storage.context import ReadContext
from batchwell.storage.types import Rows, Values


class KeptBlocks:
    """The decoded-chunk cache: each block is decoded when one of its rows is first wanted."""

    def __init__(self, columns: Mapping[str, Column], blocks: Blocks, memory: int, threads: int) -> None:
        self._store = Store(columns, len(blocks.rows))
        self._blocks = blocks
        self._missing = np.ones(len(blocks), bool)
        self._complete = False
        row_bytes = PLANNING_BYTES + sum(column.row_bytes() for column in columns.values())
        # A load is held twice for a moment, so a block that is much of the memory is read in parts.
        self._most_rows = max(1, max(memory // 4, LOAD_BYTES) // row_bytes)
        self._load_rows = max(1, min(LOAD_BYTES, memory // 16) // row_bytes)
        self._threads = threads
        self._lock = threading.Lock()

    def take(self, rows: Rows, context: ReadContext) -> dict[str, Values]:
        """Gives nothing if a block is damaged, so that a plain read can tell which rows it affects."""
        if not self._complete and self._missing[self._blocks.holding(rows)].any():
            with self._lock:
                wanted = np.unique(self._blocks.holding(rows))
                try:
                    self._load(wanted[self._missing[wanted]], context)
                except DataError:
                    return {}
                self._complete = not self._missing.any()
        return self._store.get(rows, context)

    def _load(self, blocks: Rows, context: ReadContext) -> None:
        edges = self._blocks.edges
        ends = np.concatenate([[0], np.cumsum(edges[blocks + 1] - edges[blocks])])
        groups = np.searchsorted(ends, merge(ends, self._load_rows))
        pool = BufferPool(len(self._store.columns))
        for group in np.split(blocks, groups[1:-1]) if len(blocks) else ():
            rows = np.concatenate([self._blocks.rows_in(edges[block], edges[block + 1]) for block in group])
            for part in np.split(rows, range(self._most_rows, len(rows), self._most_rows)):
                own = ReadContext(pool, self._threads)
                self._store.put(part, self._store.read(part, own))
                context.absorb(own)
            self._missing[group] = False


class KeptLabels:
    """Rows so small that the call to read one costs more than keeping it."""

    def __init__(self, columns: Mapping[str, Column], length: int) -> None:
        self._store = Store(columns, length)
        self._seen = np.zeros(length, bool)

    def take(self, rows: Rows, context: ReadContext) -> dict[str, Values]:
        if self._seen[rows].all():
            return self._store.get(rows, context)
        try:
            batch = self._store.read(rows, context)
        except DataError:
            return {}
        self._store.put(rows, batch)
        self._seen[rows] = True
        return batch
