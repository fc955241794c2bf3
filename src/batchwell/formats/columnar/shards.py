"""Defines the shard, which is one Parquet or Arrow file, or one table in memory, as its columns see it."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import pyarrow as pa

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.column import Column
from batchwell.errors import DataError, as_data_error
from batchwell.formats.columnar.python_values import PythonValues
from batchwell.formats.columnar.schema import Leaf
from batchwell.formats.columnar.values import are_uneven, descend, holds_nulls
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.store import File

T = TypeVar("T")

# One column of one group of rows may unpack to this much.
MOST_GROUP_BYTES = 1 << 32
MOST_GROUP_ROWS = 1 << 30
# This many of the first values show whether the inner lists of a column form arrays.
_PROBED_VALUES = 1 << 20


def reporting(where: str | Callable[[], str]) -> contextlib.AbstractContextManager[None]:
    """Turn pyarrow's errors, and those of our own indexers, into DataError. A function is only called for one."""
    return as_data_error(
        (pa.ArrowException, OSError, ValueError, IndexError, KeyError, OverflowError, RecursionError),
        lambda error: (
            f"{where() if callable(where) else where}: the file is truncated or damaged "
            f"({' '.join(str(error).split()):.200}). Fetch it again, or wait until it is written."
        ),
    )


def check_unpacked_size(where: str, size: int) -> None:
    """Raise DataError if a column of a group would unpack to more than the limit."""
    if size > MOST_GROUP_BYTES:
        raise DataError(
            f"{where}: this unpacks to {size:,} bytes, over the limit of {MOST_GROUP_BYTES:,} for one column of a "
            "group of rows. Write the file with smaller groups, or leave the field out with fields=."
        )


class Shard(ABC):
    """Rows in groups, each of which is decoded as a whole. A shard is picklable and thread-safe."""

    # What the format calls its groups.
    groups_are: ClassVar[str]
    name: str
    schema: pa.Schema
    # The number of rows in each group.
    lengths: list[int]
    # Whether it is a table in hand that lies in mapped files, and so may be larger than memory.
    is_mapped = False

    @abstractmethod
    def read(self, group: int, leaf: Leaf, context: ReadContext) -> Iterator[pa.Array]:
        """Yield a group's rows of the leaf's column in order, in one piece or several. It may lack other leaves."""

    def read_together(self, group: int, leaves: Iterable[Leaf], context: ReadContext) -> dict[int, pa.Array]:
        """Return a whole group of those leaves that are cheaper to read together, by the leaves' numbers."""
        return {}

    def direct_column(self, leaf: Leaf) -> Column | None:
        """Return the leaf's column, if the shard has a truer or quicker way to it than `read`."""
        return None

    def _scan(
        self, work: Callable[[pa.Array, Leaf], T], leaf: Leaf, groups: Iterable[int] | None = None
    ) -> Iterator[T]:
        with reporting(self.name):
            for group in range(len(self.lengths)) if groups is None else groups:
                yield from (work(piece, leaf) for piece in self.read(group, leaf, ReadContext()))

    def arrays(self, leaf: Leaf) -> Iterator[pa.Array]:
        """Yield all the values of a leaf, without the lists that they lie in."""
        return (array for _, array in self._scan(descend, leaf))

    def has_nulls(self, leaf: Leaf) -> bool:
        """Tell whether a leaf has a null in some row or, if it lies in lists, within the outermost one."""
        return any(self._scan(holds_nulls, leaf))

    def is_uneven(self, leaf: Leaf) -> bool:
        """Tell whether one of the first rows has inner lists that differ in length."""
        count = 0
        for lengths, array in self._scan(descend, leaf):
            if are_uneven(lengths):
                return True
            count += len(array)
            if count > _PROBED_VALUES:
                break
        return False

    def categories(self, leaf: Leaf) -> list[str]:
        """Return the names in the dictionaries of a categorical leaf, in order."""
        dictionaries = (array.dictionary_encode().dictionary for array in self.arrays(leaf))
        return list(dict.fromkeys(name for dictionary in dictionaries for name in dictionary.to_pylist() if name))

    def first_length(self, leaf: Leaf) -> int | None:
        """Return the length of the first innermost list of a leaf, if there is one."""
        return next((int(lengths[-1][0]) for lengths, _ in self._scan(descend, leaf) if len(lengths[-1])), None)

    @abstractmethod
    def stored_bytes(self, leaf: Leaf) -> int:
        """Return about how much a leaf takes once it is unpacked, from metadata alone."""


class FileShard(Shard):
    """A shard in a file."""

    def __init__(self, file: File) -> None:
        self.file, self.name = file, file.path

    def check_lengths(self) -> None:
        """Raise DataError if a group claims a number of rows for which nothing should be planned."""
        for length in self.lengths:
            if not 0 <= length <= MOST_GROUP_ROWS:
                raise DataError(
                    f"{self.name}: a group has {length:,} rows, and the limit is {MOST_GROUP_ROWS:,}. If the file is "
                    "intact, write it with smaller groups."
                )

    def scan_for_nulls(self, leaf: Leaf, groups: Iterable[int] | None = None) -> bool:
        """Do `has_nulls` where the metadata does not tell, by reading the `groups` that may have some, once."""

        def scan() -> dict[str, Array]:
            return {"any": np.array(any(self._scan(holds_nulls, leaf, groups)))}

        return bool(index_cache.load_or_build(self.file, f"nulls of {leaf.steps!r}", scan)["any"])

    def categories(self, leaf: Leaf) -> list[str]:
        build = super().categories
        topic = f"categories of {leaf.name}"
        index = index_cache.load_or_build(self.file, topic, lambda: {"names": np.array(build(leaf), str)})
        return list(index["names"].tolist())

    @abstractmethod
    def codecs(self, leaf: Leaf) -> set[str]:
        """Return the names of the compressions of a leaf."""

    @abstractmethod
    def extent(self, group: int, leaf: Leaf) -> tuple[int, int]:
        """Return where the bytes start and stop that are worth fetching before a group of a leaf is read."""

    @abstractmethod
    def stores_whole(self, leaf: Leaf) -> bool:
        """Tell from metadata whether each row's value lies in the file as it is, so that `spans` can find it."""

    @abstractmethod
    def spans(self, leaf: Leaf) -> Rows:
        """Return a row with the offset of each value, and a row with their sizes. A null has none."""


class MemoryShard(Shard):
    """A table that is in hand. Its groups are its chunks.

    `originals` has the Python values that nested columns were made from, in which a null differs from an absent key.
    """

    groups_are = "memory"

    def __init__(self, name: str, table: pa.Table, is_mapped: bool, originals: Mapping[str, list[Any]]) -> None:
        self._originals = originals
        self.name = name
        self.schema = table.schema
        self.is_mapped = is_mapped
        self._batches = table.to_batches()
        self.lengths = [batch.num_rows for batch in self._batches]

    def direct_column(self, leaf: Leaf) -> Column | None:
        values = self._originals.get(str(leaf.steps[0]))
        return PythonValues(values, leaf) if values is not None and leaf.content == "objects" else None

    def read(self, group: int, leaf: Leaf, context: ReadContext) -> Iterator[pa.Array]:
        yield self._batches[group].column(leaf.steps[0])

    def stored_bytes(self, leaf: Leaf) -> int:
        return sum(batch.column(leaf.steps[0]).nbytes for batch in self._batches)
