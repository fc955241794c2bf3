"""Reads one leaf of some shards: value by value where the values lie whole, and otherwise group by group."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Layout, Storage
from batchwell.dataset.field import fixed_shape, size_of
from batchwell.dataset.memory import SAMPLED_ROWS, TextColumn, content_digest
from batchwell.dataset.views import put_samples
from batchwell.errors import DataError
from batchwell.formats.columnar.schema import Leaf
from batchwell.formats.columnar.shards import FileShard, Shard, check_unpacked_size, reporting
from batchwell.formats.columnar.values import BadValue, samples_of, take
from batchwell.formats.columns.spans import BYTES, FileGroup, SpanColumn
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.fetching import concurrently
from batchwell.io.progress import progress
from batchwell.io.store import Range

# A sample that is an object of its own takes about this much beside its values.
_OBJECT_BYTES = 128
_PROBED_ROWS = 16

# Workers wait for one of them to build an index, rather than each building it.
_indexing = threading.RLock()


def _after_fork() -> None:
    global _indexing
    _indexing = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _picked(piece: pa.Array, places: Rows, are_distinct: bool) -> pa.Array:
    """Return the rows at rising `places`, without a copy if they are consecutive."""
    if are_distinct and places[-1] - places[0] == len(places) - 1:
        return piece.slice(places[0], len(places))
    return take(piece, places)


class GroupColumn(Column):
    """A column that decodes the groups that hold the rows asked for. `leaves` has its leaf in each shard."""

    def __init__(self, shards: Sequence[Shard], leaves: Sequence[Leaf], files: FileGroup | None) -> None:
        self.field, self._shards, self._leaves, self._files = leaves[0].field, shards, leaves, files
        self._starts = np.cumsum([0, *(length for shard in shards for length in shard.lengths)], dtype=np.int64)
        self._first_groups = [0, *itertools.accumulate(len(shard.lengths) for shard in shards)]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _decode(self, group: int, rows: Rows, are_distinct: bool, context: ReadContext) -> Iterator[Values]:
        """Yield the samples of some of a group's rows, which are in rising order, piece by piece."""
        owner = bisect.bisect(self._first_groups, group) - 1
        shard, leaf, local_group = self._shards[owner], self._leaves[owner], group - self._first_groups[owner]
        start, done, size = int(self._starts[group]), 0, 0
        is_whole_group = are_distinct and len(rows) == shard.lengths[local_group]
        with reporting(lambda: f"{self.locate(int(rows[0]))}, or near it"):
            for piece in shard.read(local_group, leaf, context):
                end = start + len(piece)
                stop = done + len(piece) if is_whole_group else int(rows.searchsorted(end))
                if stop > len(rows):
                    raise ValueError("a column has more rows than its group")
                if stop > done:
                    if not is_whole_group:
                        piece = _picked(piece, rows[done:stop] - start, are_distinct)
                    try:
                        samples = samples_of(piece, leaf)
                    except BadValue as error:
                        raise DataError(f"{self.locate(int(rows[done + error.place]))}: {error}") from None
                    if isinstance(samples, list) and self._files:
                        size += piece.nbytes
                        check_unpacked_size(f"{shard.name}, {leaf.name!r}", size)
                    yield samples
                start, done = end, stop
                if done == len(rows):
                    return
            raise ValueError("a column has fewer rows than its group")

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        order = None if (rows[1:] > rows[:-1]).all() else np.argsort(rows, kind="stable")
        ordered = rows if order is None else rows[order]
        shape = fixed_shape(self.field)
        out: Any = [None] * len(rows) if shape is None else context.empty((len(rows), *shape), self.field.dtype)
        are_distinct = order is None or bool((ordered[1:] > ordered[:-1]).all())
        edges = ordered.searchsorted(self._starts)
        groups = np.flatnonzero(edges[1:] != edges[:-1]).tolist()

        def work(first: int, last: int) -> None:
            for group in groups[first:last]:
                start = int(edges[group])
                for samples in self._decode(group, ordered[start : edges[group + 1]], are_distinct, context):
                    stop = start + len(samples)
                    if order is None:
                        out[start:stop] = samples
                    elif shape is not None:
                        out[order[start:stop]] = samples
                    else:
                        put_samples(out, order[start:stop], samples)
                    start = stop

        with context.decoding():
            context.spread(work, len(groups), len(groups) * self._group_bytes if context.threads > 1 else 0)
        return cast(Values, out)

    def byte_ranges(self, rows: Rows) -> Iterator[Range]:
        if self._files is None:
            return
        for group in np.unique(np.searchsorted(self._starts, rows, side="right") - 1).tolist():
            owner = bisect.bisect(self._first_groups, group) - 1
            shard = cast(FileShard, self._shards[owner])
            yield Range(shard.file, *shard.extent(group - self._first_groups[owner], self._leaves[owner]))

    @functools.cached_property
    def _stored_bytes(self) -> int:
        return sum(shard.stored_bytes(leaf) for shard, leaf in zip(self._shards, self._leaves, strict=True))

    @property
    def _group_bytes(self) -> int:
        return self._stored_bytes // max(1, len(self._starts) - 1) if self._files else 0

    @functools.cached_property
    def _row_bytes(self) -> int:
        # Values that a dictionary holds once take more than the file says.
        probed = 0
        with contextlib.suppress(DataError):
            count = min(len(self), _PROBED_ROWS)
            probed = size_of(self.read_rows(np.arange(count), ReadContext())) // count if count else 0
        return _OBJECT_BYTES + max(probed, self._stored_bytes // max(1, len(self)))

    def row_bytes(self) -> int:
        return self._row_bytes if fixed_shape(self.field) is None else super().row_bytes()

    def blocks(self, rows: Rows) -> Rows | None:
        if self._files is None:
            return None
        if len(rows) > len(self._starts) and (rows[1:] >= rows[:-1]).all():
            # A loader asks about every row in turn, and this takes a search for each group instead.
            return np.arange(len(self._starts) - 1).repeat(np.diff(rows.searchsorted(self._starts)))
        return np.searchsorted(self._starts, rows, side="right") - 1

    def stored_layout(self) -> Layout:
        return Layout(None, self._files is not None)

    @functools.cached_property
    def _storage(self) -> Storage:
        if self._files is None:
            return Storage("memory", in_memory=True)
        pairs = zip(cast("Sequence[FileShard]", self._shards), self._leaves, strict=True)
        codecs = sorted({codec for shard, leaf in pairs for codec in shard.codecs(leaf)})
        rows = max(1.0, len(self) / max(1, len(self._starts) - 1))
        return Storage(self._shards[0].groups_are, filters=tuple(codecs), amplification=rows, neighbours="rows")

    def storage(self) -> Storage:
        return self._storage

    def fingerprint(self) -> str:
        if self._files:
            return digest(self._files.fingerprint(), self._leaves[0].name)
        rows = np.arange(0, len(self), max(1, len(self) // SAMPLED_ROWS))
        with contextlib.suppress(DataError):
            return digest(len(self), content_digest(self.read_rows(rows, ReadContext()) if len(rows) else []))
        return digest(len(self), self._leaves[0].name)

    def cache_key(self) -> str:
        if self._files:
            return digest(self._files.cache_key(), *map(repr, dict.fromkeys(self._leaves)))
        groups = (np.arange(start, stop) for start, stop in itertools.pairwise(self._starts) if start < stop)
        return digest(repr(self.field), *(content_digest(self.read_rows(rows, ReadContext())) for rows in groups))

    def paths(self) -> list[str]:
        return self._files.paths() if self._files else []

    def locate(self, row: int) -> str:
        where = self._files.locate(row) if self._files else f"{self._shards[0].name}, row {row}"
        return f"{where}, {self._leaves[0].name!r}"

    def close(self) -> None:
        if self._files:
            self._files.close()


class ArrowText(TextColumn):
    """Text in memory, copied from Arrow's buffers in one piece. A null is empty."""

    def __init__(self, arrays: Iterable[pa.Array]) -> None:
        pieces = [array.cast(pa.large_string()).fill_null("") for array in arrays]
        _, offsets, data = (joined := pa.concat_arrays([pa.array([], pa.large_string()), *pieces])).buffers()
        self.data, self.edges = data.to_pybytes(), np.frombuffer(offsets, np.int64, len(joined) + 1)


class WholeValues(SpanColumn):
    """A column that reads each value alone. A file's values are found when it is first read, or in the index cache."""

    def __init__(self, shards: Sequence[FileShard], leaves: Sequence[Leaf], files: FileGroup) -> None:
        super().__init__(files, leaves[0].name, leaves[0].field if leaves[0].content == "numbers" else BYTES)
        self._shards, self._leaves = shards, leaves
        # Each row's offset and size, which are filled in file by file.
        self._spans: Rows | None = None
        self._indexed = np.zeros(len(self._shards), bool)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_spans": None, "_indexed": np.zeros(len(self._shards), bool)}

    def _spans_of(self, owner: int) -> Rows:
        shard, leaf = self._shards[owner], self._leaves[owner]
        topic = f"spans of {leaf.steps!r}"
        with reporting(f"{shard.name}, {leaf.name!r}"):
            return index_cache.load_or_build(shard.file, topic, lambda: {"spans": shard.spans(leaf)})["spans"]

    def _index(self, owners: Rows) -> Rows:
        """Return the spans of all the rows, of which at least those in these files are known."""
        if self._spans is None or not self._indexed[owners].all():
            with _indexing:
                missing = np.unique(owners[~self._indexed[owners]]).tolist()
                if self._spans is None:
                    self._spans = np.empty((2, len(self)), np.int64)
                with progress(f"Indexing {self._name}", len(missing)) as advance:
                    indexes = concurrently(self._spans_of, missing, self._group.files_at_once)
                    for owner, spans in zip(missing, indexes, strict=True):
                        self._spans[:, slice(*self._group.starts[owner : owner + 2])] = spans
                        self._indexed[owner] = True
                        advance(1)
        return self._spans

    def spans(self, rows: Rows) -> tuple[Rows, Rows]:
        offsets, sizes = self._index(self._group.owners(rows))
        return offsets[rows], sizes[rows]

    def sizes_on_axis(self, axis: int) -> Rows | None:
        if self.field.shape[axis] is not None:
            return super().sizes_on_axis(axis)
        inner = int(np.prod([size or 1 for size in self.field.shape])) * self.field.dtype.itemsize
        sizes: Rows = self._index(np.arange(len(self._shards)))[1] // inner
        return sizes

    @functools.cached_property
    def _row_bytes(self) -> int:
        stored = sum(shard.stored_bytes(leaf) for shard, leaf in zip(self._shards, self._leaves, strict=True))
        return max(1, stored // max(1, len(self)))

    def row_bytes(self) -> int:
        return self._row_bytes if fixed_shape(self.field) is None else super().row_bytes()

    def storage(self) -> Storage:
        return Storage("whole values")
