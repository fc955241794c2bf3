"""Reads any records of some text files: by an index of their offsets, or from the start where they are compressed."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, part_at
from batchwell._native.threads import core_share
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import FileColumn, Layout, Storage
from batchwell.dataset.field import Field, fixed_shape
from batchwell.dataset.table import Table
from batchwell.dataset.views import by_number, put_samples
from batchwell.errors import DataError
from batchwell.formats.columns.spans import FileGroup
from batchwell.formats.tables.splitting import Chunk, Form, chunks_of, form_of
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.fetching import concurrently
from batchwell.io.paths import file_at, outer_store
from batchwell.io.progress import progress
from batchwell.io.store import File, Range

# A read of more text than the first size is parsed in parts of the second, so that a small field takes little memory.
_MOST_BYTES_AT_ONCE, _PART_BYTES = 1 << 27, 1 << 23
_MOST_CURSORS = 4
DROP_FIX = "To leave such rows out, open the data with missing='drop'."


def _spans(chunks: Sequence[tuple[Rows, Rows, Rows]]) -> dict[str, Array]:
    """Return a file's index, from the offsets, sizes and numbers of each chunk's records."""
    offsets, sizes, numbers = (np.concatenate(parts) for parts in zip(np.zeros((3, 0), np.int64), *chunks, strict=True))
    # Rows and lines count in step, except where a line is blank.
    jumps = np.flatnonzero(np.diff(numbers, prepend=-1) != 1)
    return {"offsets": offsets, "sizes": sizes.astype(np.int32), "jumps": jumps, "numbers": numbers[jumps]}


class RecordFile:
    """A file of records. It is read through once, and what that shows is cached.

    Args:
        file: The file.
        encoding: Its encoding, if the user named one.
        summarise: For JSON, this takes the file's form and all its chunks. What it returns becomes `summary`.
    """

    def __init__(
        self, file: File, encoding: str | None, summarise: Callable[[str, Form, Iterator[Chunk]], Any] | None
    ) -> None:
        self.file = file
        self._topic = f"{'JSON records' if summarise else 'lines'} in {encoding}"

        def build() -> dict[str, Array]:
            self.form = form_of(file, encoding, is_json=summarise is not None)
            parts: list[tuple[Rows, Rows, Rows]] = []
            chunks = self._noting_spans(parts)
            summary = summarise(file.path, self.form, chunks) if summarise else sum(1 for _ in chunks)
            spans = _spans(parts)
            index_cache.save(file, f"spans of {self._topic}", self._needed(spans))
            facts = [self.form, len(spans["sizes"]), int(spans["sizes"].sum(dtype=np.int64)), summary]
            return {"facts": np.frombuffer(json.dumps(facts).encode(), np.uint8)}

        # The spans are an entry of their own, so that opening takes no time or memory for each row.
        facts = index_cache.load_or_build(file, self._topic, build)["facts"]
        form, self.length, self.text_bytes, self.summary = json.loads(facts.tobytes())
        self.form = Form(*form)

    def _noting_spans(self, parts: list[tuple[Rows, Rows, Rows]]) -> Iterator[Chunk]:
        for chunk in chunks_of(self.file, self.form):
            parts.append((chunk.offsets, np.fromiter(map(len, chunk.records), np.int64), chunk.numbers))
            yield chunk

    def _needed(self, spans: dict[str, Array]) -> dict[str, Array]:
        return {name: spans[name] for name in ("jumps", "numbers")} if self.form.is_streamed else spans

    def spans(self) -> dict[str, Array]:
        """Return the `offsets` and `sizes` of the records, and the `numbers` of the lines of the rows `jumps`."""

        def build() -> dict[str, Array]:
            parts: list[tuple[Rows, Rows, Rows]] = []
            sum(1 for _ in self._noting_spans(parts))
            return self._needed(_spans(parts))

        return index_cache.load_or_build(self.file, f"spans of {self._topic}", build)


def place_of(form: Form, number: int) -> str:
    """Name a record by its number, for a message."""
    return f"{'item' if form.syntax == 'json list' else 'line'} {number}"


def open_files(
    paths: Sequence[str], encoding: str | None, summarise: Callable[[str, Form, Iterator[Chunk]], Any] | None = None
) -> list[RecordFile]:
    """Open several files at once, with a progress bar."""

    def open_file(path: str) -> RecordFile:
        with contextlib.closing(file_at(path)) as file:
            return RecordFile(file, encoding, summarise)

    files = []
    with progress("Indexing files", len(paths)) as advance:
        for file in concurrently(open_file, paths, max(outer_store(paths[0]).files_at_once, min(2, core_share()))):
            files.append(file)
            advance(1)
    return files


class _Cursor:
    """A place in a streamed file, with the records of the chunk there, which are the rows `start` to `stop`."""

    def __init__(self, owner: int, file: RecordFile) -> None:
        self.owner, self.start, self.stop = owner, 0, 0
        self._chunks = chunks_of(file.file, file.form)
        self._records: list[bytes] = []

    def read(self, rows: Rows, context: ReadContext) -> list[bytes]:
        """Return the records of rising rows, from `start` on."""
        records: list[bytes] = []
        while len(records) < len(rows):
            while rows[len(records)] >= self.stop:
                self._records = next(self._chunks).records
                self.start, self.stop = self.stop, self.stop + len(self._records)
                context.bytes_decoded += sum(map(len, self._records))
            places = rows[len(records) : np.searchsorted(rows, self.stop)] - self.start
            records += map(self._records.__getitem__, places.tolist())
        return records


class Records(FileGroup):
    """The records of some files, end to end.

    A plain file's records are fetched by their offsets, which are loaded when the file is first read. A streamed file
    is decoded from its start by a cursor. The last few cursors stay open, so that reading in order decodes it once.
    """

    def __init__(self, files: Sequence[RecordFile]) -> None:
        super().__init__([file.file for file in files], [file.length for file in files])
        self._record_files = files
        self.is_streamed = np.array([file.form.is_streamed for file in files])
        self.has_blocks = bool(self.is_streamed.any())
        self.record_bytes = math.ceil(sum(file.text_bytes for file in files) / max(1, sum(self.lengths)))
        # Memory is taken only as each file's part is filled.
        length = 0 if self.is_streamed.all() else sum(self.lengths)
        self._offsets, self._sizes = np.empty(length, np.int64), np.empty(length, np.int32)
        self._is_indexed, self._are_all_indexed = self.is_streamed.copy(), False
        self._line_numbers: dict[int, tuple[Rows, Rows]] = {}
        self._idle_cursors: list[_Cursor] = []

    def __reduce__(self) -> tuple[object, ...]:
        return Records, (self._record_files,)

    def _spans(self, rows: Rows, owners: Rows) -> tuple[Rows, Rows]:
        if not self._are_all_indexed:
            for owner in np.unique(owners[~self._is_indexed[owners]]).tolist():
                spans = self._record_files[owner].spans()
                places = slice(*self.starts[owner : owner + 2])
                self._offsets[places], self._sizes[places] = spans["offsets"], spans["sizes"]
                self._is_indexed[owner] = True
            self._are_all_indexed = bool(self._is_indexed.all())
        return self._offsets[rows], self._sizes[rows].astype(np.int64)

    def _read_indexed(self, rows: Rows, owners: Rows, context: ReadContext) -> list[bytes]:
        offsets, sizes = self._spans(rows, owners)
        data = self.fetch(owners, offsets, sizes, context).data
        return [data[start:stop] for start, stop in itertools.pairwise([0, *sizes.cumsum().tolist()])]  # type: ignore[misc]

    def _read_streamed(self, owner: int, rows: Rows, context: ReadContext) -> list[bytes]:
        """Return the records of rising rows of one file, going on from an earlier read if one has not passed them."""
        usable = [cursor for cursor in self._idle_cursors[:] if cursor.owner == owner and cursor.start <= rows[0]]
        try:
            cursor = max(usable, key=lambda cursor: cursor.start)
            self._idle_cursors.remove(cursor)
        except ValueError:  # There is none, or another thread has taken it.
            cursor = _Cursor(owner, self._record_files[owner])
        decoded, file = context.bytes_decoded, self._record_files[owner]
        with context.decoding():
            records = cursor.read(rows, context)
        context.bytes_read += (context.bytes_decoded - decoded) * file.file.size // file.text_bytes
        self._idle_cursors.append(cursor)
        del self._idle_cursors[:-_MOST_CURSORS]
        return records

    def read(self, rows: Rows, context: ReadContext) -> list[bytes]:
        """Return the records of some rows, as bytes or views of bytes."""
        owners = self.owners(rows)
        if not self.has_blocks:
            return self._read_indexed(rows, owners, context)
        records, order = [b""] * len(rows), np.argsort(rows, kind="stable")
        for owner, sorted_places in by_number(owners[order]):
            places = order[sorted_places]
            if self.is_streamed[owner]:
                put_samples(records, places, self._read_streamed(owner, rows[places] - self.starts[owner], context))
            else:
                put_samples(records, places, self._read_indexed(rows[places], owners[places], context))
        return records

    def in_parts(self, rows: Rows) -> list[Rows]:
        """Cut some rows into parts whose records take little memory."""
        return np.array_split(rows, min(len(rows), 1 + len(rows) * self.record_bytes // _PART_BYTES))

    def byte_ranges(self, rows: Rows) -> Iterator[Range]:
        """Yield the stored bytes that reading some rows takes."""
        owners = self.owners(rows)
        is_streamed = self.is_streamed[owners]
        for owner in np.unique(owners[is_streamed]).tolist():
            yield Range(self.files[owner], 0, self.files[owner].size)
        rows, owners = rows[~is_streamed], owners[~is_streamed]
        yield from self.files.byte_ranges(*self._spans(rows, owners), owners)

    def storage(self) -> Storage:
        """Say how the records are stored."""
        streamed = [file for file in self._record_files if file.form.is_streamed]
        if not streamed:
            return Storage("indexed text", neighbours="rows")
        filters = tuple(sorted({file.form.compression or file.form.encoding for file in streamed}))
        rows = sum(file.length for file in streamed) / len(streamed)
        return Storage("whole files", filters=filters, amplification=max(1.0, rows), neighbours="rows")

    def locate(self, row: int) -> str:
        owner = int(self.owners(np.array([row]))[0])
        file = self._record_files[owner]
        if owner not in self._line_numbers:
            spans = file.spans()
            self._line_numbers[owner] = spans["jumps"], spans["numbers"]
        jumps, numbers = self._line_numbers[owner]
        row -= int(self.starts[owner])
        jump = part_at(jumps, row)
        return f"{file.file.path}, {place_of(file.form, int(numbers[jump] + row - jumps[jump]))}"

    def close(self) -> None:
        self._idle_cursors = []
        super().close()


class ParsedColumn(FileColumn):
    """A column whose samples are parsed from `records`, and each take about `row_bytes`. A streamed file is a block."""

    def __init__(self, records: Records, field: Field, name: str, row_bytes: int) -> None:
        super().__init__(records, field, sum(records.lengths), name)
        self.name, self._records, self._row_bytes = name, records, row_bytes

    @abstractmethod
    def parse_rows(self, rows: Rows, context: ReadContext) -> Values:
        """Do `read_rows` for rows whose records fit in memory together."""

    @abstractmethod
    def bad_places(self, rows: Rows, context: ReadContext) -> Iterable[int]:
        """Return the places among `rows` of those for which `parse_rows` would raise."""

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        if len(rows) * self._records.record_bytes <= _MOST_BYTES_AT_ONCE:
            return self.parse_rows(rows, context)
        shape = fixed_shape(self.field)
        out: Values = [None] * len(rows) if shape is None else context.empty((len(rows), *shape), self.field.dtype)
        for places in self._records.in_parts(np.argsort(rows, kind="stable")):
            part_context = ReadContext()
            put_samples(out, places, self.parse_rows(rows[places], part_context))
            context.add_counts(part_context)
        return out

    def blocks(self, rows: Rows) -> Rows | None:
        if not self._records.has_blocks:
            return None
        owners = self._records.owners(rows)
        return np.where(self._records.is_streamed[owners], self._records.starts[owners], rows)

    def stored_layout(self) -> Layout:
        return Layout(None, self._records.has_blocks)

    def byte_ranges(self, rows: Rows) -> Iterator[Range]:
        return self._records.byte_ranges(rows)

    def row_bytes(self) -> int:
        return self.fixed_bytes or self._row_bytes

    def storage(self) -> Storage:
        return self._records.storage()

    def locate(self, row: int) -> str:
        return self._records.locate(row)


def _bad_rows(records: Records, columns: Sequence[ParsedColumn]) -> Rows:
    """Return the rows that some column cannot parse. They are found by one scan, which is cached."""

    def bad_in_run(run: Rows) -> set[int]:
        bad_rows: set[int] = set()
        for rows in records.in_parts(run):
            context = ReadContext()
            bad_rows.update(int(rows[place]) for column in columns for place in column.bad_places(rows, context))
        return bad_rows

    def build() -> bytes:
        runs = scan(columns, bad_in_run, "Finding bad rows")
        return np.array(sorted(row for _, bad_rows in runs for row in bad_rows), np.int64).tobytes()

    name = ["bad rows", records.paths(), [column.name for column in columns]]
    state = [column.cache_key() for column in columns]
    return np.frombuffer(index_cache.load_or_build_bytes(name, state, build), np.int64)


def without_bad_rows(
    table: Table, records: Records, columns: Sequence[ParsedColumn]
) -> tuple[Table, Callable[[int], str], list[str]]:
    """Apply `missing="drop"` to a table that is made from `columns`.

    Returns:
        The table without the rows that cannot be parsed, what locates its rows, and a count of any that were left out.
    """
    bad_rows = _bad_rows(records, columns) if columns else np.zeros(0, np.int64)
    if not len(bad_rows):
        return table, records.locate, []
    first = records.locate(int(bad_rows[0]))
    rows = np.delete(np.arange(sum(records.lengths)), bad_rows)
    if not len(rows):
        raise DataError(f"{first}: neither this row nor any other can be read. Leave missing= out to see why.")
    dropped = f"{len(bad_rows):,} rows are left out, as they cannot be read (first: {first})."
    return table.take(rows), lambda row: records.locate(int(rows[row])), [dropped]
