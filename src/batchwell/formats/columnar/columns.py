"""Reads one leaf of some shards: value by value where the values lie whole, and otherwise group by group."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import pyarrow as pa

from batchwell._native.arrays import Rows, Values, offsets_of, part_at
from batchwell._native.hashing import digest
from batchwell._native.threads import ProcessLock
from batchwell.dataset.column import Column, Layout, Storage
from batchwell.dataset.field import fixed_shape, size_of
from batchwell.dataset.memory import SAMPLED_ROWS, TextColumn, content_digest
from batchwell.dataset.views import put_samples
from batchwell.errors import DataError
from batchwell.formats.columnar.schema import Leaf
from batchwell.formats.columnar.shards import FileShard, Shard, check_unpacked_size, reporting
from batchwell.formats.columnar.values import BadValue, descend, samples_of, take
from batchwell.formats.columns.spans import BYTES, FileGroup, SpanColumn
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.fetching import concurrently
from batchwell.io.progress import progress
from batchwell.io.store import Range

_Convert: TypeAlias = Callable[[pa.Array, Leaf], Values]

# A sample that is an object of its own takes about this much beside its values.
_OBJECT_BYTES = 128
_PROBED_ROWS = 16

# Workers wait for one of them to build an index, rather than each building it.
_indexing = ProcessLock()


def _picked(piece: pa.Array, places: Rows, are_distinct: bool) -> pa.Array:
    """Return the rows at rising `places`, without a copy if they are consecutive."""
    if are_distinct and places[-1] - places[0] == len(places) - 1:
        return piece.slice(places[0], len(places))
    return take(piece, places)


class _GroupRows(NamedTuple):
    """The rising `rows` that a read wants of one shard's group. They start at `place` among all that it wants."""

    shard: int
    group: int
    first_row: int
    place: int
    rows: Rows
    are_distinct: bool
    # The whole group of the leaves that were read with an earlier column, by their numbers.
    waiting: dict[int, pa.Array]


class GroupColumn(Column):
    """A column that decodes the groups that hold the rows asked for. `leaves` has its leaf in each shard."""

    def __init__(self, shards: Sequence[Shard], leaves: Sequence[Leaf], files: FileGroup | None) -> None:
        self.field, self.shards, self.leaves, self._files = leaves[0].field, shards, leaves, files
        self._starts = offsets_of([length for shard in shards for length in shard.lengths])
        self._first_groups = [0, *itertools.accumulate(len(shard.lengths) for shard in shards)]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _plan(self, rows: Rows, context: ReadContext) -> tuple[Rows | None, list[_GroupRows]]:
        """Return the order that sorts the rows, unless they rise already, and the sorted rows of each group.

        A call of pyarrow costs more than decoding a small column, so those of the context's companions are read here.
        """
        order = None if (rows[1:] > rows[:-1]).all() else np.argsort(rows, kind="stable")
        ordered = rows if order is None else rows[order]
        are_distinct = order is None or bool((ordered[1:] > ordered[:-1]).all())
        edges, parts = ordered.searchsorted(self._starts), []
        siblings = [
            other for other in context.companions if isinstance(other, GroupColumn) and other.shards is self.shards
        ]
        for group in np.flatnonzero(edges[1:] != edges[:-1]).tolist():
            owner = bisect.bisect(self._first_groups, group) - 1
            start, stop = edges[group : group + 2].tolist()
            local_group, first_row = group - self._first_groups[owner], int(self._starts[group])
            shard, waiting = self.shards[owner], {}
            if len(siblings) > 1 and stop - start == shard.lengths[local_group]:
                # Damage is reported when its column is read alone.
                with contextlib.suppress(DataError), reporting(shard.name):
                    waiting = shard.read_together(local_group, [other.leaves[owner] for other in siblings], context)
            parts.append(_GroupRows(owner, local_group, first_row, start, ordered[start:stop], are_distinct, waiting))
        return order, parts

    def _decode(self, part: _GroupRows, convert: _Convert, context: ReadContext) -> Iterator[Values]:
        """Yield the samples of some of a group's rows, piece by piece."""
        shard, leaf, rows = self.shards[part.shard], self.leaves[part.shard], part.rows
        start, done, size = part.first_row, 0, 0
        is_whole_group = part.are_distinct and len(rows) == shard.lengths[part.group]
        waiting = part.waiting.pop(leaf.number, None)
        for piece in shard.read(part.group, leaf, context) if waiting is None else [waiting]:
            end = start + len(piece)
            stop = done + len(piece) if is_whole_group else int(rows.searchsorted(end))
            if stop > len(rows):
                raise ValueError("a column has more rows than its group")
            if stop > done:
                if not is_whole_group:
                    piece = _picked(piece, rows[done:stop] - start, part.are_distinct)
                try:
                    samples = convert(piece, leaf)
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

    def _read_into(self, out: Any, rows: Rows, convert: _Convert, context: ReadContext) -> None:
        def work(first: int, last: int) -> None:
            with reporting(lambda: f"{self.locate(int(part.rows[0]))}, or near it"):
                for part in parts[first:last]:
                    start = part.place
                    for samples in self._decode(part, convert, context):
                        stop = start + len(samples)
                        if order is None:
                            out[start:stop] = samples
                        elif isinstance(out, np.ndarray):
                            out[order[start:stop]] = samples
                        else:
                            put_samples(out, order[start:stop], samples)
                        start = stop

        with context.decoding():
            # The columns of the same shards have the same groups, and so share a plan.
            order, parts = context.once(self.shards, rows, lambda: self._plan(rows, context))
            context.spread(work, len(parts), len(parts) * self._group_bytes if context.threads > 1 else 0)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        shape = fixed_shape(self.field)
        out: Values = [None] * len(rows) if shape is None else context.empty((len(rows), *shape), self.field.dtype)
        self._read_into(out, rows, samples_of, context)
        return out

    def read_coded(self, rows: Rows, context: ReadContext) -> tuple[list[str], Rows] | None:
        if self.field != TextColumn.field or self.leaves[0].as_text:
            return None
        texts: list[str] = []
        codes = context.empty((len(rows),), np.int64)
        appending = threading.Lock()

        def codes_of(piece: pa.Array, leaf: Leaf) -> Rows:
            encoded = descend(piece, leaf)[1].cast(pa.large_string()).dictionary_encode("encode")
            with appending:
                piece_codes: Rows = encoded.indices.to_numpy() + np.int64(len(texts))
                texts.extend(text or "" for text in encoded.dictionary.to_pylist())
            return piece_codes

        self._read_into(codes, rows, codes_of, context)
        return texts, codes

    def byte_ranges(self, rows: Rows) -> Iterator[Range]:
        if self._files is None:
            return
        for group in np.unique(part_at(self._starts, rows)).tolist():
            owner = bisect.bisect(self._first_groups, group) - 1
            shard = cast(FileShard, self.shards[owner])
            yield Range(shard.file, *shard.extent(group - self._first_groups[owner], self.leaves[owner]))

    @functools.cached_property
    def _stored_bytes(self) -> int:
        return sum(shard.stored_bytes(leaf) for shard, leaf in zip(self.shards, self.leaves, strict=True))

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
        return part_at(self._starts, rows)

    def block_edges(self) -> Rows | None:
        # An empty group is no block.
        return np.array(list(dict.fromkeys(self._starts.tolist()))) if self._files and len(self) else None

    def stored_layout(self) -> Layout:
        return Layout(None, self._files is not None)

    @functools.cached_property
    def _storage(self) -> Storage:
        if self._files is None:
            return Storage("memory", in_memory=True)
        pairs = zip(cast("Sequence[FileShard]", self.shards), self.leaves, strict=True)
        codecs = sorted({codec for shard, leaf in pairs for codec in shard.codecs(leaf)})
        rows = max(1.0, len(self) / max(1, len(self._starts) - 1))
        return Storage(self.shards[0].groups_are, filters=tuple(codecs), amplification=rows, neighbours="rows")

    def storage(self) -> Storage:
        return self._storage

    def fingerprint(self) -> str:
        if self._files:
            return digest(self._files.fingerprint(), self.leaves[0].name)
        rows = np.arange(0, len(self), max(1, len(self) // SAMPLED_ROWS))
        with contextlib.suppress(DataError):
            return digest(len(self), content_digest(self.read_rows(rows, ReadContext()) if len(rows) else []))
        return digest(len(self), self.leaves[0].name)

    def cache_key(self) -> str:
        if self._files:
            return digest(self._files.cache_key(), *map(repr, dict.fromkeys(self.leaves)))
        groups = (np.arange(start, stop) for start, stop in itertools.pairwise(self._starts) if start < stop)
        return digest(repr(self.field), *(content_digest(self.read_rows(rows, ReadContext())) for rows in groups))

    def paths(self) -> list[str]:
        return self._files.paths() if self._files else []

    def locate(self, row: int) -> str:
        where = self._files.locate(row) if self._files else f"{self.shards[0].name}, row {row}"
        return f"{where}, {self.leaves[0].name!r}"

    def close(self) -> None:
        if self._files:
            self._files.close()


class ArrowText(TextColumn):
    """Text in memory, copied from Arrow's buffers in one piece. A null is empty."""

    def __init__(self, arrays: Iterable[pa.Array]) -> None:
        texts = (array.cast(pa.large_string()) for array in arrays)
        pieces = [text.fill_null("") if text.null_count else text for text in texts]
        _, offsets, data = (joined := pa.concat_arrays([pa.array([], pa.large_string()), *pieces])).buffers()
        self.data = data.to_pybytes()
        self.edges = np.frombuffer(offsets, np.int64, len(joined) + 1)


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
            with _indexing.lock:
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
