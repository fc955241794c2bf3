"""The protocol between formats, which describe stored data, and everything that reads it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from batchwell.dataset.field import Field, sample_bytes
from batchwell.storage.context import ReadContext
from batchwell.storage.types import Rows, Values

_GUESSED_ROW_BYTES = 1024
# Planning a read takes about this much memory for each row, which matters where rows are small.
PLANNING_BYTES = 128


@dataclass(frozen=True)
class Storage:
    """How a column is stored, for people to read."""

    layout: str  # such as "contiguous", "chunked", "image files"
    chunks: tuple[int, ...] | None = None
    filters: tuple[str, ...] = ()
    fallback: str | None = None  # why a general library reads it, when the direct path does not
    amplification: float = 1.0  # bytes decoded for each byte of one row read alone
    in_memory: bool = False


class Column(ABC):
    """One field of every row. Immutable, picklable, and safe across threads and fork."""

    field: Field
    # Whether `read` may give `Encoded` samples.
    encoded = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Rows, context: ReadContext) -> Values:
        """Read a batch. `rows` is C-contiguous, in range and not empty, in any order and with any repeats.

        The result is the caller's to change: a C-contiguous, native-endian array if the field has a fixed shape, else
        a list of such arrays, of text, or of `Encoded`. Each block is decoded once a call, in little more memory than
        the result takes. Bad data raises DataError, naming the file and the row.
        """

    def blocks(self, rows: Rows) -> Rows | None:
        """A number for each row, equal for rows that can only be decoded together. None if rows can be read alone."""
        return None

    def row_bytes(self) -> int:
        """About how much memory one row of `read`'s result takes."""
        size = sample_bytes(self.field)
        return _GUESSED_ROW_BYTES if size is None else size

    @abstractmethod
    def storage(self) -> Storage:
        """From metadata alone."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Cheap text that tells this data from other data, and is the same for a copy in another place.

        Saved loader states hold a digest of it, so what a column returns may never change between releases.
        """

    @abstractmethod
    def cache_key(self) -> str:
        """Text that differs whenever the values might: after a change of file, of content or of options."""

    def paths(self) -> list[str]:
        """The files that this column reads."""
        return []

    def locate(self, row: int) -> str:
        """Where a row is stored, to start an error message with."""
        return ", ".join([*self.paths()[:1], f"row {row}"])

    def close(self) -> None:  # noqa: B027 (most columns hold nothing)
        """Release descriptors and handles. A later read takes them again."""


class Wrapper(Column):
    """A column made from another one, to which it leaves whatever it does not override."""

    def __init__(self, base: Column, field: Field) -> None:
        self.base = base
        self.field = field
        self.encoded = base.encoded

    def __len__(self) -> int:
        return len(self.base)

    def read(self, rows: Rows, context: ReadContext) -> Values:
        return self.base.read(rows, context)

    def blocks(self, rows: Rows) -> Rows | None:
        return self.base.blocks(rows)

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

    def locate(self, row: int) -> str:
        return self.base.locate(row)

    def close(self) -> None:
        self.base.close()
