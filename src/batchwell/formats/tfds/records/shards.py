"""The files of one split, read by record number."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell.errors import DataError
from batchwell.formats.tfds.records.pieces import (
    COLUMNS,
    LARGEST_RECORD,
    OFFSET,
    RECORD,
    SHARD,
    SIZE,
    TOO_LARGE,
    Plan,
    Records,
    stored_size,
)
from batchwell.io.context import ReadContext
from batchwell.io.progress import progress
from batchwell.io.store import File, FileSet

RESTORE = "Restore the shard from its source, or prepare the dataset again."

# Workers that start together need the same shards: one indexes them, under one progress bar, while the others wait.
_indexing = [threading.Lock()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _indexing.__setitem__(0, threading.Lock()))


def wrong_length(file: File, found: str, expected: int) -> DataError:
    return DataError(
        f"{file.path}: the shard holds {found}, but dataset_info.json lists {expected:,}. "
        f"It is truncated, or belongs to another version of the dataset. {RESTORE}"
    )


class Shards(ABC):
    """Files of `lengths` records each, stored `groups` to a piece. Picklable, and safe across threads and fork.

    A shard's index, the edges of its pieces, is loaded when it is first needed.
    """

    layout: str

    def __init__(self, files: Sequence[File], lengths: Sequence[int], groups: Sequence[int]) -> None:
        self.files = FileSet(files)
        self.lengths = tuple(lengths)
        self.largest_group = max(groups, default=1)
        self.stored_bytes = sum(file.size for file in files)
        self._groups = np.array(groups, np.int64)
        self._first_rows = np.cumsum([0, *lengths], dtype=np.int64)
        counts = (-(-length // group) + 1 for length, group in zip(lengths, groups, strict=True))
        self._edge_starts = np.cumsum([0, *counts], dtype=np.int64)
        self._start_index()

    def _start_index(self) -> None:
        # The pages of shards that are never read are never touched.
        self._edges = np.empty(self._edge_starts[-1], np.int64)
        self._first_edges = np.full(len(self.files), -1, np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_edges", "_first_edges")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_index()

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    @abstractmethod
    def _read_edges(self, shard: int) -> Rows:
        """Where each piece of a shard starts and the last one stops: rising, and within the file."""

    @abstractmethod
    def _read_plan(self, plan: Plan, context: ReadContext) -> Records: ...

    def index(self, shards: Iterable[int]) -> None:
        with _indexing[0]:
            missing = [shard for shard in shards if self._first_edges[shard] < 0]
            if not missing:
                return
            with progress(f"Indexing {os.path.basename(self.files[missing[0]].path)}", len(missing)) as advance:
                for shard in missing:
                    start, stop = self._edge_starts[shard : shard + 2]
                    self._edges[start:stop] = self._read_edges(shard)
                    self._first_edges[shard] = start
                    self.files[shard].close()
                    advance(1)

    def read(self, rows: Rows, context: ReadContext) -> Records:
        """The records at `rows`, checked against the file's checksums. Repeated rows share their bytes."""
        from batchwell.formats.tfds.records.plan_kernels import plan_pieces

        pieces = np.empty((len(rows), COLUMNS), np.int64)
        slots, places = np.empty((2, len(rows)), np.int64)
        arguments = rows, self._first_rows, self._groups, self._first_edges, self._edges, pieces, slots, places
        count, largest = plan_pieces(*arguments)
        if not count:
            if rows.min() < 0 or rows.max() >= len(self):
                raise IndexError(f"A row is outside the {len(self):,} records.")
            self.index(np.unique(self._shard_of(rows)).tolist())
            count, largest = plan_pieces(*arguments)
        if largest > LARGEST_RECORD:
            raise self._damaged(pieces[pieces[:count, SIZE].argmax()], TOO_LARGE)
        return self._read_plan(Plan(pieces[:count], slots, places), context)

    def _fetch(self, pieces: Rows, context: ReadContext) -> Bytes:
        """Return the pieces, end to end."""
        out = context.empty((stored_size(pieces),), np.uint8)
        self.files.read_ranges(pieces[:, OFFSET].copy(), pieces[:, SIZE].copy(), out, context, pieces[:, SHARD].copy())
        return out

    def _damaged(self, piece: Rows, cause: str) -> DataError:
        shard, record = piece[SHARD], piece[RECORD]
        last = min(record + self._groups[shard], self.lengths[shard]) - 1
        which = f"record {record}" if last == record else f"records {record} to {last}"
        return DataError(f"{self.files[shard].path}, {which}: {cause}. {RESTORE}")

    def _shard_of(self, rows: Any) -> Any:
        return np.searchsorted(self._first_rows, rows, "right") - 1

    def blocks(self, rows: Rows) -> Rows | None:
        """The first row of each row's piece, or None if each row has its own."""
        if self.largest_group == 1:
            return None
        shards = self._shard_of(rows)
        return np.asarray(rows - (rows - self._first_rows[shards]) % self._groups[shards])

    def filters(self) -> tuple[str, ...]:
        return ()

    def fallback(self) -> str | None:
        """Why a general library reads the records, if one does."""
        return None

    def locate(self, row: int) -> str:
        shard = self._shard_of(row)
        return f"{self.files[shard].path}, record {row - self._first_rows[shard]}"

    def close(self) -> None:
        for file in self.files:
            file.close()
