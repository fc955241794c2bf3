"""Reads values that each lie whole somewhere in one of several files, such as the members of tars."""

from __future__ import annotations

import io
import math
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from batchwell._native.arrays import Bytes, Rows, Values, offsets_of, part_at
from batchwell._native.hashing import digest
from batchwell.codecs.decoding import UINT8
from batchwell.dataset.column import MOST_SAMPLE_BYTES, Column
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.provenance import OneFile
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.table import Table
from batchwell.dataset.views import Conversion, by_number, concatenate
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.fetching import concurrently
from batchwell.io.store import HEADER_BUFFER_BYTES, File, FileObject, FileSet, Range

BYTES = Field(UINT8, (None,))


class FileGroup:
    """The files of one split, whose rows lie end to end. It is the origin of their columns."""

    row_noun = "row"

    def __init__(self, files: Sequence[File], lengths: Sequence[int]) -> None:
        self.files, self.lengths = FileSet(files), tuple(lengths)
        self.starts = offsets_of(lengths)
        self._in_one_store = len({id(file.store) for file in files}) == 1
        self.files_at_once = max((file.store.files_at_once for file in files), default=1)

    def owners(self, rows: Rows) -> Rows:
        """Return the number of each row's file."""
        return part_at(self.starts, rows)

    def locate(self, row: int) -> str:
        owner = int(self.owners(np.array([row]))[0])
        return f"{self.files[owner].path}, {self.row_noun} {row - self.starts[owner]}"

    def fetch(self, owners: Rows, offsets: Rows, sizes: Rows, context: ReadContext) -> Bytes:
        """Return ranges of the files, end to end."""
        out = context.empty((int(sizes.sum()),), np.uint8)
        if self._in_one_store:
            self.files.read_ranges(offsets, sizes, out, context, owners)
            return out
        starts = np.cumsum(sizes) - sizes
        for owner, places in by_number(owners):
            for start, offset, size in zip(starts[places], offsets[places], sizes[places], strict=True):
                out[start : start + size] = np.frombuffer(self.files[owner].read(offset, size), np.uint8)
        context.bytes_read += len(out)
        return out

    def table(self, columns: dict[str, Column], stems: Column | None = None) -> Table:
        """Return the table of some columns over these files."""
        parts = [OneFile(file.path, length) for file, length in zip(self.files, self.lengths, strict=True)]
        files = concatenate("file", parts, self.paths())
        return Table(columns, shards=self.lengths, files=files, stems=stems)

    def fingerprint(self) -> str:
        return digest(*concurrently(File.fingerprint, self.files, self.files_at_once), self.starts)

    def cache_key(self) -> str:
        return digest(*(file.cache_key() for file in self.files), self.starts)

    def paths(self) -> list[str]:
        return [file.path for file in self.files]

    def close(self) -> None:
        for file in self.files:
            file.close()


class _Span(NamedTuple):
    """A range of a file, which reads as a whole file does."""

    file: File
    offset: int
    size: int

    def read(self, offset: int, size: int) -> bytes:
        return self.file.read(self.offset + offset, size)


class SpanColumn(Column):
    """A column whose values each lie whole in a file of `group`: bytes, or numbers of the field's type and shape."""

    def __init__(self, group: FileGroup, name: str, field: Field) -> None:
        self.field, self._group, self._name = field, group, name
        self.files_at_once = group.files_at_once

    @abstractmethod
    def spans(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return the offset and the size of each row's value."""

    def __len__(self) -> int:
        return int(self._group.starts[-1])

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        offsets, sizes = self.spans(rows)
        if sizes.max() > MOST_SAMPLE_BYTES:
            raise DataError(
                f"{self.locate(int(rows[sizes.argmax()]))}: the value has {sizes.max():,} bytes, over the limit of "
                f"{MOST_SAMPLE_BYTES:,}. Leave the field out with fields=."
            )
        flat = self._group.fetch(self._group.owners(rows), offsets, sizes, context).view(self.field.dtype)
        length, *inner = self.field.shape
        if length is not None:
            return flat.reshape(len(rows), length, *inner)
        steps = flat.reshape(-1, *inner)
        return Ragged.of_lengths(steps, sizes // (flat.itemsize * math.prod(steps.shape[1:]))).samples()

    def open(self, row: int) -> BinaryIO:
        """Open a row's bytes, to read only parts of them."""
        rows = np.array([row])
        (offset,), (size,) = self.spans(rows)
        span = _Span(self._group.files[self._group.owners(rows)[0]], int(offset), int(size))
        return io.BufferedReader(FileObject(cast(File, span)), HEADER_BUFFER_BYTES)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self._group.files.byte_ranges(*self.spans(rows), self._group.owners(rows))

    def fingerprint(self) -> str:
        return digest(self._group.fingerprint(), self._name)

    def cache_key(self) -> str:
        return digest(self._group.cache_key(), self._name, repr(self.field))

    def paths(self) -> list[str]:
        return self._group.paths()

    def locate(self, row: int) -> str:
        return f"{self._group.locate(row)}, {self._name!r}"

    def close(self) -> None:
        self._group.close()


class Parsed(Conversion):
    """A column that is parsed from another, sample by sample. A subclass either passes its `field` or declares it."""

    def __init__(self, base: Column, field: Field | None = None, settings: Hashable = None) -> None:
        super().__init__(base, field or self.field, settings)

    @abstractmethod
    def parse(self, sample: Any) -> object:
        """Return a sample's value, or raise ValueError."""

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        samples = []
        for row, sample in zip(rows.tolist(), self.base.read_rows(rows, context), strict=True):
            try:
                samples.append(self.parse(sample))
            except (ValueError, RecursionError) as error:
                raise DataError(f"{self.locate(row)}: {error}") from None
        is_list = self.field.dtype.kind in "UO" or None in self.field.shape
        return samples if is_list else np.array(samples, self.field.dtype)

    def row_bytes(self) -> int:
        return self.base.row_bytes() if self.field.dtype.kind in "UO" or self.field.shape else Column.row_bytes(self)

    def sizes_on_axis(self, axis: int) -> Rows | None:
        return Column.sizes_on_axis(self, axis)


class Utf8(Parsed):
    """A column of bytes, read as text."""

    field = Field(TEXT, ())

    def parse(self, sample: Any) -> str:
        try:
            return str(sample, "utf-8")
        except UnicodeDecodeError as error:
            raise ValueError(
                f"the text is not UTF-8 ({error.reason} at byte {error.start}). Save it as that."
            ) from None
