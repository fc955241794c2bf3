"""Defines the column, which stands between the formats that describe stored data and everything that reads it."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values
from batchwell._native.hashing import digest
from batchwell.codecs.encoded import Decoder
from batchwell.dataset.box_reads import read_boxes_of_samples
from batchwell.dataset.field import Field, decoded, no_values, sample_bytes
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.rows import rows_of_runs
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import FileSet, Range
from batchwell.io.urls import is_url

_GUESSED_ROW_BYTES = 1024
# Planning a read takes about this much memory for each row, which matters where rows are small.
PLANNING_BYTES = 128
MOST_SAMPLE_BYTES = 1 << 32
_CROPPED_BYTES = 64 << 20
# The `meaning` of bytes that may hold anything, unlike numbers that are stored as uint8.
OPAQUE = {"contents": "bytes of no stated type"}


def too_large(where: str, size: int) -> DataError:
    """Return the error for a sample that no memory should be set aside for."""
    return DataError(
        f"{where}: one row takes {size:,} bytes, over the limit of {MOST_SAMPLE_BYTES:,}. Cut it with windows(). "
        "If the rows lie along another axis, say so with axes=; or leave the field out with fields=."
    )


def joined_if_alike(samples: list[Any]) -> Values:
    """Return samples as one array if they are arrays of one shape."""
    alike = len({getattr(sample, "shape", None) for sample in samples}) == 1 and isinstance(samples[0], np.ndarray)
    return np.stack(samples) if alike else samples


@dataclass(frozen=True)
class Storage:
    """How a column is stored.

    Reports show all of it. The loader also budgets by `chunks`, `in_memory` and, at a URL, the last two.
    """

    layout: str  # such as "contiguous", "chunked" or "image files"
    chunks: tuple[int, ...] | None = None
    filters: tuple[str, ...] = ()
    fallback: str | None = None  # why `library` reads the column, when the direct path does not
    amplification: float = 1.0  # the bytes decoded for each byte of one row that is read alone
    in_memory: bool = False
    library: str | None = None
    # What lies beside a row: the column's next "rows", "any" of the file's fields, or "none" if each is a file.
    neighbours: Literal["rows", "any", "none"] = "any"
    compression: float = 1.0  # how many times smaller the rows are stored, where the metadata tells


class Layout(NamedTuple):
    """In what pieces a column can be read."""

    # The least box of a sample that can be read alone, with 1 on the axes left out. None means the whole sample.
    tile: tuple[int, ...] | None
    # Whether `Column.blocks` might give anything but None. This spares asking about every row.
    has_blocks: bool


@dataclass(frozen=True)
class Region:
    """A box of `shape` on the leading axes of each sample. That of row `i` starts at `corners[i]`."""

    corners: Rows
    shape: tuple[int, ...]

    def check(self, shape: Sequence[int | None]) -> None:
        """Raise IndexError unless the boxes lie within a sample of `shape`, as far as its sizes are known."""
        ends = (self.corners.max(axis=0, initial=0) + self.shape).tolist()
        beyond = any(size is not None and end > size for end, size in zip(ends, shape, strict=False))
        if beyond or len(ends) > len(shape) or self.corners.min(initial=0) < 0 or min(self.shape, default=0) < 1:
            raise IndexError(f"A region of shape {self.shape} lies outside a sample of shape {tuple(shape)}.")

    def crop(self, samples: Values) -> Values:
        """Cut the boxes from whole samples. They form one array if their shapes agree."""
        boxes = []
        for place, (sample, corner) in enumerate(zip(samples, self.corners, strict=True)):
            array = np.asarray(sample)
            self.at(np.array([place])).check(array.shape)
            box = array[tuple(map(slice, corner, corner + self.shape))]
            boxes.append(box.tolist() if box.dtype.kind == "U" else np.array(box, box.dtype.newbyteorder("=")))
        return joined_if_alike(boxes)

    def at(self, places: Rows) -> Region:
        """Return the region of some of the rows."""
        return Region(self.corners[places], self.shape)

    def repeated(self, counts: Rows) -> Region:
        """Return the region for runs of `counts` rows, where each run has one of these boxes."""
        return Region(self.corners.repeat(counts, axis=0), self.shape)

    def check_each(self, shapes: Rows) -> None:
        """Raise IndexError unless each box lies within its sample. `shapes` has a row for each, or one for all."""
        if (self.corners + self.shape > shapes[:, : len(self.shape)]).any():
            raise IndexError(f"A region of shape {self.shape} lies outside its sample.")

    def fetch(
        self, files: FileSet, owners: Rows | None, starts: Rows, shapes: Rows, dtype: DType, context: ReadContext
    ) -> Values:
        """Read the boxes from C-ordered samples of `shapes`, which lie at the bytes `starts` of the files `owners`."""
        self.check_each(shapes)
        return read_boxes_of_samples(files, owners, starts, shapes, self.corners, self.shape, dtype, context)


# `Column.read`, or what reads several columns as if they were one.
Read: TypeAlias = Callable[[Rows, ReadContext, Region | None], Values]
# The same for `Column.read_runs`, of whole rows.
ReadRuns: TypeAlias = Callable[[Rows, Rows, ReadContext], Ragged]


class Column(ABC):
    """One field of every row. It is immutable, picklable, and safe across threads and fork."""

    field: Field
    # Whether `read` may give `Encoded` samples.
    encoded = False
    # What decodes the samples, if all are encoded and all are decoded alike.
    decoder: Decoder | None = None
    # What the values mean beyond their Field, such as their units. Parts of one field must agree on it.
    meaning: Mapping[str, Hashable] = MappingProxyType({})

    @abstractmethod
    def __len__(self) -> int: ...

    def read(self, rows: Rows, context: ReadContext, region: Region | None = None) -> Values:
        """Read a batch of samples, or a region of each. Subclasses define `read_rows`, and may add `read_region`."""
        if region is None:
            self.check_size(rows)
            return self.read_rows(rows, context)
        region.check(self.field.shape)
        return self.read_region(rows, context, region)

    @abstractmethod
    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        """Read whole samples. `rows` is C-contiguous, in range and not empty, in any order and with any repeats.

        The result is the caller's to change: a C-contiguous, native-endian array if the field has a fixed shape, and
        otherwise a list of such arrays, of text, or of `Encoded`. Each block is decoded once a call, in little more
        memory than the result takes. Bad data raises DataError, which names the file and the row.
        """

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        """Read a part of each sample. A column overrides this if it can fetch less than whole samples."""
        distinct, which = np.unique(rows, return_inverse=True)
        boxes: list[Any] = [None] * len(rows)
        # Many regions may be cut from one row, and a few rows may be as much as memory holds.
        for first in range(0, len(distinct), count := max(1, _CROPPED_BYTES // max(1, self.row_bytes()))):
            samples = decoded(self.read(distinct[first : first + count], context), self.field, context)
            places = np.flatnonzero((first <= which) & (which < first + count))
            cropped = region.at(places).crop([samples[at - first] for at in which[places].tolist()])
            for place, box in zip(places.tolist(), cropped, strict=True):
                boxes[place] = box
        return joined_if_alike(boxes)

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        """Read `counts[i]` consecutive rows from each `starts[i]`, decoded, into one buffer.

        The rows, or their boxes of `region`, must have one shape. `region` has a corner for each run. Some runs may be
        empty, but not all. A column overrides this if a run costs less than its rows.
        """
        values = self.read(rows_of_runs(starts, counts), context, region and region.repeated(counts))
        return Ragged.of_lengths(np.asarray(decoded(values, self.field, context) if self.encoded else values), counts)

    def read_coded(self, rows: Rows, context: ReadContext) -> tuple[list[str], Rows] | None:
        """Read text as some strings and each row's place among them, or return None if that saves nothing."""
        return None

    def sizes_on_axis(self, axis: int) -> Rows | None:
        """Return each sample's size on an axis, or None if only reading the samples tells."""
        size = self.field.shape[axis]
        return None if size is None else np.broadcast_to(np.int64(size), len(self))

    def stored_layout(self) -> Layout:
        """Say in what pieces the column can be read."""
        return Layout(None, len(self) > 0 and self.blocks(np.zeros(1, np.int64)) is not None)

    def check_size(self, rows: Rows | Sequence[int] = (0,)) -> None:
        """Raise DataError, for the first of `rows`, if a sample is too large to be read whole."""
        if self.fixed_bytes > MOST_SAMPLE_BYTES:
            raise too_large(self.locate(int(rows[0])), self.fixed_bytes)

    @functools.cached_property
    def fixed_bytes(self) -> int:
        """The size of a sample, or 0 if that varies."""
        return sample_bytes(self.field) or 0

    def blocks(self, rows: Rows) -> Rows | None:
        """Number the rows, alike where they can only be decoded together. Return None if each can be read alone."""
        return None

    def block_edges(self) -> Rows | None:
        """Return the rising edges of the blocks, if each is one run of rows and that is known without `blocks`."""
        return None

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        """Return the stored bytes that reading the rows takes, as far as is known, to be fetched ahead."""
        return ()

    def is_remote(self) -> bool:
        """Tell whether reading any row takes a request."""
        return any(map(is_url, self.paths())) and not self.storage().in_memory

    def unwritten_rows(self, rows: Rows) -> Array | None:
        """Mark the rows that the file's writer never wrote, from metadata alone. Return None if there are none."""
        return None

    def row_bytes(self) -> int:
        """Return about how much memory one row of a batch takes."""
        size = sample_bytes(self.field)
        return _GUESSED_ROW_BYTES if size is None else size

    def merge_key(self) -> Hashable | None:
        """Return what columns must share for `merge` to take them, or None if this one is read only by itself."""
        return None

    def merge(self, parts: Sequence[Column]) -> Read:
        """Return one reader for `parts` end to end, so that a batch over many files costs little more than over one."""
        raise NotImplementedError(f"{type(self).__name__} has a merge_key, so it must define merge.")

    def merge_runs(self, parts: Sequence[Column]) -> ReadRuns | None:
        """Do as `merge` does for runs that each lie within one part, if that is cheaper than a read of each part."""
        return None

    @abstractmethod
    def storage(self) -> Storage:
        """Say how the column is stored, from metadata alone."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return cheap text that tells this data from other data, and is the same for a copy in another place.

        Saved loader states hold a digest of it.
        """

    @abstractmethod
    def cache_key(self) -> str:
        """Return text that differs whenever the values might: after a change of file, of content or of options."""

    def paths(self) -> list[str]:
        """Return the files or folders that this column reads."""
        return []

    def files_read(self) -> Iterable[str]:
        """Return every file that the column depends on, of which there may be one for each row."""
        return self.paths()

    def locate(self, row: int) -> str:
        """Say where a row is stored, to start an error message with."""
        return ", ".join([*self.paths()[:1], f"row {row}"])

    def close(self) -> None:  # noqa: B027 (most columns hold nothing)
        """Release descriptors and handles. A later read takes them again."""


class ComputedColumn(Column):
    """A column that works its values out, so its fingerprint tells all that they depend on."""

    def storage(self) -> Storage:
        return Storage("computed", in_memory=True)

    def cache_key(self) -> str:
        return self.fingerprint()


class Origin(Protocol):
    """The file, or the group of files, that some columns lie in."""

    def fingerprint(self) -> str: ...
    def cache_key(self) -> str: ...
    def paths(self) -> list[str]: ...
    def close(self) -> None: ...


class FileColumn(Column):
    """A column of `length` rows in a file, where `names` tell it from the file's other columns."""

    def __init__(self, origin: Origin, field: Field, length: int, *names: str | int) -> None:
        self.field = field
        self._origin, self._length, self._names = origin, length, names

    def __len__(self) -> int:
        return self._length

    def storage(self) -> Storage:
        return Storage("file")

    def fingerprint(self) -> str:
        return digest(self._origin.fingerprint(), *self._names)

    def cache_key(self) -> str:
        return digest(self._origin.cache_key(), repr(self.field), *self._names)

    def paths(self) -> list[str]:
        return self._origin.paths()

    def close(self) -> None:
        self._origin.close()


class Wrapper(Column):
    """A column that is made from another, to which it leaves whatever it does not override."""

    def __init__(self, base: Column, field: Field) -> None:
        self.base, self.field = base, field
        self.encoded, self.decoder = base.encoded, base.decoder
        if base.meaning:
            self.meaning = base.meaning

    def __len__(self) -> int:
        return len(self.base)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.base.read_rows(rows, context)

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        if type(self).read_rows is Wrapper.read_rows:
            return self.base.read_region(rows, context, region)
        return super().read_region(rows, context, region)

    def sizes_on_axis(self, axis: int) -> Rows | None:
        # A wrapper that does not keep the leading axes of `base` must override this.
        is_inherited = self.field.shape[axis] is None and self.base.field.shape[axis : axis + 1] == (None,)
        return self.base.sizes_on_axis(axis) if is_inherited else super().sizes_on_axis(axis)

    def stored_layout(self) -> Layout:
        kind, layout = type(self), self.base.stored_layout()
        crops_whole_rows = kind.read_rows is not Wrapper.read_rows and kind.read_region is Wrapper.read_region
        return layout._replace(tile=None) if crops_whole_rows else layout

    def blocks(self, rows: Rows) -> Rows | None:
        return self.base.blocks(rows)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self.base.byte_ranges(rows)

    def unwritten_rows(self, rows: Rows) -> Array | None:
        return self.base.unwritten_rows(rows)

    def row_bytes(self) -> int:
        return self.base.row_bytes()

    def storage(self) -> Storage:
        return self.base.storage()

    def fingerprint(self) -> str:
        return self.base.fingerprint()

    def cache_key(self) -> str:
        return f"{type(self).__name__}({self.base.cache_key()}, {self.field!r})"

    def paths(self) -> list[str]:
        return self.base.paths()

    def files_read(self) -> Iterable[str]:
        return self.base.files_read()

    def locate(self, row: int) -> str:
        return self.base.locate(row)

    def close(self) -> None:
        self.base.close()


def ranges_of(columns: Iterable[Column], rows: Rows) -> Iterator[Range]:
    """Yield the stored bytes that reading some rows of several columns takes."""
    if len(rows):
        for column in columns:
            yield from column.byte_ranges(rows)


def read_decoded(column: Column, rows: Rows, context: ReadContext) -> Values:
    """Read any number of rows, with their images decoded."""
    if len(rows) == 0:
        return no_values(column.field)
    values = column.read(rows, context)
    return decoded(values, column.field, context) if column.encoded else values
