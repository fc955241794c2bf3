"""Reads pieces from many files at once, without a descriptor for each of them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

import numpy as np

from batchwell.storage.context import ReadContext
from batchwell.storage.files import SourceFile, pool_limit
from batchwell.storage.records.pieces import OFFSET, POSITION, SHARD, SIZE, stored_size
from batchwell.storage.types import Bytes, Rows

# So many files stay open in the pool, since opening is slow on network disks. Of more, the kernel opens one at a time:
# in the pool they would evict each other, and Python gives up the GIL for every open and close.
_MOST_LENT = 128


class FileSet:
    def __init__(self, files: Sequence[SourceFile]) -> None:
        self.files = tuple(files)
        paths = [os.fsencode(file.path) + b"\0" for file in files]
        self._paths = np.frombuffer(b"".join(paths), np.uint8).copy()
        self._path_starts = np.cumsum([0, *map(len, paths)], dtype=np.int64)
        stamps = [[number % 2**64 for number in file.stamp] for file in files]
        self._stamps = np.array(stamps, np.uint64).reshape(-1, 3).view(np.int64)

    def fetch(self, pieces: Rows, context: ReadContext) -> Bytes:
        """The pieces, end to end."""
        out = context.empty((stored_size(pieces),), np.uint8)
        done = self._fetch_at_once(pieces, out)
        context.bytes_read += stored_size(pieces[:done]) if done else 0
        # File by file serves platforms without the kernel's calls, and finds out why the kernel stopped.
        while done < len(pieces):
            shard = pieces[done, SHARD]
            own = pieces[done : np.searchsorted(pieces[:, SHARD], shard, "right")]
            start = own[0, POSITION] - pieces[0, POSITION]
            part = out[start : start + stored_size(own)]
            self.files[shard].read_ranges(own[:, OFFSET].copy(), own[:, SIZE].copy(), part, context)
            done += len(own)
        return out

    def _fetch_at_once(self, pieces: Rows, out: Bytes) -> int:
        from batchwell.storage import read_kernels
        from batchwell.storage.records import fetch_kernels

        lend = len(self.files) <= min(_MOST_LENT, pool_limit() // 2)
        if not (read_kernels.CAN_READ if lend else fetch_kernels.CAN_OPEN):
            return 0
        lent = np.empty(len(self.files) if lend else 0, np.int64)
        with contextlib.ExitStack() as stack:
            for shard in set(pieces[:, SHARD].tolist()) if lend else ():
                lent[shard] = stack.enter_context(self.files[shard].descriptor())
            return fetch_kernels.fetch_pieces(
                pieces, lent, self._paths, self._path_starts, self._stamps, out, read_kernels.CAN_ADVISE
            )
