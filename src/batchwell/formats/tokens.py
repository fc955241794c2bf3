"""Reads the token files of llm.c and of Megatron, whose numbers are all little-endian."""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
import re
import struct
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column
from batchwell.dataset.provenance import OneFile
from batchwell.dataset.ragged_column import RaggedColumn
from batchwell.dataset.table import Table, join_tables
from batchwell.errors import DataError
from batchwell.formats.api import Request
from batchwell.formats.columns.arrays import ContiguousColumn
from batchwell.formats.layout.shard_formats import ShardFormat
from batchwell.formats.layout.signatures import LLMC_TYPES, MEGATRON_SIGNATURE, token_format
from batchwell.io import index_cache
from batchwell.io.fetching import concurrently
from batchwell.io.local import LOCAL, pool_limit
from batchwell.io.paths import file_at, is_file, locate
from batchwell.io.store import File

_FIELD = "tokens"
_RESTORE = "Restore it from its source, or tokenise the text again."

_LLMC_HEADER_BYTES, _LLMC_START = 1024, struct.Struct("<8si")

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_MEGATRON_FLOATS = (6, 7)
# Megatron's preprocessing names its files so.
_MEGATRON_NAME = re.compile(r".*_(document|sentence)\.(bin|idx)")
# A local index of more bytes is mapped. A smaller one is not worth a descriptor, and is as quick to check again.
_SMALLEST_MAPPED = 1 << 18
_CHECKED_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class NoOptions:
    """Token files say all that is needed to read them."""


class _TokenFormat(ShardFormat):
    Options = NoOptions
    suffixes = (".bin",)

    @abstractmethod
    def tokens_in(self, path: str) -> Column:
        """Return the rows of one file."""

    def distinct(self, paths: list[str]) -> list[str]:
        """Return one path for each set of tokens that these stand for."""
        return paths

    def open_splits(self, splits: Mapping[str, list[str]], request: Request[NoOptions]) -> Callable[[str], Table]:
        def table_in(path: str) -> Table:
            tokens = self.tokens_in(path)
            tokens.close()
            return Table({_FIELD: tokens}, shards=(len(tokens),), files=OneFile(path, len(tokens)))

        def table_of(split: str) -> Table:
            paths = self.distinct(splits[split])
            return join_tables(list(concurrently(table_in, paths, locate(paths[0])[0].files_at_once)), paths)

        return table_of


class LlmC(_TokenFormat):
    """The shards of llm.c and modded-nanogpt. A row is a token."""

    name = "llmc"

    def is_shard(self, path: str) -> bool:
        return token_format(path) == self.name

    def tokens_in(self, path: str) -> Column:
        file = file_at(path)
        signature, count = _LLMC_START.unpack(file.read(0, min(file.size, _LLMC_START.size)).ljust(_LLMC_START.size))
        if signature not in LLMC_TYPES:
            raise DataError(
                f"{path}: it does not start as llm.c's token files do, with 20240520 and version 1 or 20240801 and "
                "version 7. Open a glob that leaves it out or, if it has no header, pass dtype= in place of format=."
            )
        dtype = np.dtype(LLMC_TYPES[signature])
        if count < 0 or file.size != _LLMC_HEADER_BYTES + count * dtype.itemsize:
            held = max(0, file.size - _LLMC_HEADER_BYTES) // dtype.itemsize
            raise DataError(
                f"{path}, row {max(0, min(held, count)):,}: the header lists {count:,} tokens, but the file's "
                f"{file.size:,} bytes hold {held:,}. It is truncated or damaged. {_RESTORE}"
            )
        return ContiguousColumn(file, _FIELD, _LLMC_HEADER_BYTES, (count,), dtype)


@functools.lru_cache(pool_limit() // 2 + 1)
def _mapped(file: File) -> Bytes:
    """Map a local file. Each map holds a descriptor, so only those that were used last are kept."""
    return np.asarray(np.memmap(file.path, np.uint8, "r"))


class _MegatronIndex:
    """An `.idx` file, as the offsets of its documents among the tokens of its `.bin`.

    It lists each sequence's length and first byte, and then each document's first sequence. A large one is looked up
    where it lies, so that the processes of a machine share it, and none holds anything for each document.
    """

    def __init__(self, file: File, tokens_file: File) -> None:
        self.file, self._tokens_file = file, tokens_file
        header = file.read(0, min(file.size, _MEGATRON_HEADER.size)).ljust(_MEGATRON_HEADER.size)
        signature, version, type_code, self._sequence_count, self._edge_count = _MEGATRON_HEADER.unpack(header)
        if (signature, version) != (MEGATRON_SIGNATURE, 1) or type_code not in (*_MEGATRON_TYPES, *_MEGATRON_FLOATS):
            raise DataError(f"{file.path}: it does not start as version 1 of Megatron's index does. {_RESTORE}")
        if type_code in _MEGATRON_FLOATS:
            raise DataError(f"{file.path}: its values are floats, not tokens. Open the .bin alone, with dtype=.")
        size = _MEGATRON_HEADER.size + 12 * self._sequence_count + 8 * self._edge_count
        # A multimodal index ends with a byte for each sequence.
        if file.size not in (size, size + self._sequence_count):
            raise DataError(
                f"{file.path}: it has {file.size:,} bytes, but its {self._sequence_count:,} sequences take {size:,}. "
                f"It is truncated or damaged. {_RESTORE}"
            )
        self.dtype = np.dtype(_MEGATRON_TYPES[type_code])
        self.token_count = tokens_file.size // self.dtype.itemsize
        # `offsets` sets these.
        self._document_count, self._has_sentences = 0, False

    def _arrays(self, content: Bytes) -> tuple[Array, Rows, Rows]:
        """Return the sequences' lengths and first bytes, and the documents' edges among the sequences."""
        count, start = self._sequence_count, _MEGATRON_HEADER.size
        return (
            np.ndarray(count, "<i4", content, start),
            np.ndarray(count, "<i8", content, start + 4 * count),
            np.ndarray(self._edge_count, "<i8", content, start + 12 * count),
        )

    def _error(self, row: int, cause: str) -> DataError:
        return DataError(
            f"{self.file.path}, row {row}: {cause}. One of the pair is truncated or damaged, or they are of different "
            "runs. Restore both from their source, or tokenise the text again."
        )

    def _checked_documents(self, edges: Rows) -> tuple[int, bool]:
        """Return the number of documents, and whether any is other than one sequence."""
        count, has_sentences = self._sequence_count, False
        # A writer that never ends a document lists none, and Megatron then trains on its sequences.
        if len(edges) < 2:
            return count, False
        if edges[0]:
            raise self._error(0, f"the first document starts at sequence {edges[0]:,}")
        for first in range(0, len(edges) - 1, _CHECKED_AT_ONCE):
            part = np.array(edges[first : first + _CHECKED_AT_ONCE + 1])
            is_wrong = (part[1:] < part[:-1]) | (part[1:] > count)
            if is_wrong.any():
                start, stop = part[is_wrong.argmax() :][:2].tolist()
                cause = f"the document has the sequences {start:,} to {stop:,}, of {count:,}"
                raise self._error(first + int(is_wrong.argmax()), cause)
            has_sentences = has_sentences or bool((np.diff(part) != 1).any())
        if edges[-1] < count:  # the last document was never ended
            return len(edges), True
        return len(edges) - 1, has_sentences

    def _check_sequences(self, lengths: Array, starts: Rows, edges: Rows) -> None:
        """Refuse sequences that do not lie end to end and fill the `.bin`."""
        name = os.path.basename(self._tokens_file.path)
        size = self._tokens_file.size
        end = 0

        def error(sequence: int, cause: str) -> DataError:
            row = bisect.bisect(edges, sequence) - 1 if len(edges) > 1 else sequence
            return self._error(max(0, row), cause)

        for first in range(0, len(starts), _CHECKED_AT_ONCE):
            run = slice(first, first + _CHECKED_AT_ONCE)
            sizes = lengths[run].astype(np.int64) * self.dtype.itemsize
            stops = end + np.cumsum(sizes)
            is_wrong = (sizes < 0) | (starts[run] != stops - sizes) | (stops > size)
            if is_wrong.any():
                place = int(is_wrong.argmax())
                start, expected = int(starts[first + place]), int(stops[place] - sizes[place])
                span = f"its tokens are listed at bytes {start:,} to {start + int(sizes[place]):,} of {name}"
                cause = f"which has {size:,}" if start == expected else f"but those before end at {expected:,}"
                raise error(first + place, f"{span}, {cause}")
            end = int(stops[-1])
        if end != size:
            raise error(len(starts) - 1, f"the last document ends at byte {end:,} of {name}, which has {size:,}")

    def _checked(self, content: Bytes) -> dict[str, Array]:
        """Check the whole index, a part at a time, and return what that shows."""
        lengths, starts, edges = self._arrays(content)
        documents = self._checked_documents(edges)
        self._check_sequences(lengths, starts, edges)
        return {"documents": np.array(documents, np.int64)}

    def _content(self) -> Bytes:
        # Reading past the end of a map would end the process.
        with contextlib.suppress(OSError):
            if LOCAL.stat(self.file.path) == self.file.stamp:
                return _mapped(self.file)
        raise self.file.changed_error()

    def offsets(self) -> _MegatronIndex | Rows:
        """Check the index against its `.bin`, and return its offsets. That of a large file is checked only once."""
        file, topic = self.file, f"megatron documents in {self._tokens_file.size} bytes"
        if file.store is LOCAL and file.size >= _SMALLEST_MAPPED:
            facts = index_cache.load_or_build(file, topic, lambda: self._checked(self._content()))
            self._document_count, self._has_sentences = facts["documents"].tolist()
            return self

        def read_whole() -> dict[str, Array]:
            content = np.frombuffer(file.read(0, file.size), np.uint8)
            self._document_count, self._has_sentences = self._checked(content)["documents"].tolist()
            return {"offsets": self._offsets_in(content, np.arange(len(self)))}

        if file.store.reads_by_request:
            return index_cache.load_or_build(file, topic, read_whole)["offsets"]
        return read_whole()["offsets"]

    def _offsets_in(self, content: Bytes, places: Rows) -> Rows:
        _, starts, edges = self._arrays(content)
        count = self._sequence_count
        if not count:
            return np.zeros_like(places)
        if self._has_sentences:
            places = np.where(places < len(edges), edges[np.minimum(places, len(edges) - 1)], count)
        return np.where(places < count, starts[np.minimum(places, count - 1)] // self.dtype.itemsize, self.token_count)

    def __len__(self) -> int:
        return self._document_count + 1

    def __getitem__(self, places: Rows, /) -> Rows:
        return self._offsets_in(self._content(), places)


class _Documents(RaggedColumn):
    """The documents of one pair of files."""

    def __init__(self, index_file: File, tokens_file: File) -> None:
        index, self._index_file = _MegatronIndex(index_file, tokens_file), index_file
        super().__init__(ContiguousColumn(tokens_file, _FIELD, 0, (index.token_count,), index.dtype), index.offsets())

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), self._index_file.fingerprint())

    def cache_key(self) -> str:
        return digest(self.base.cache_key(), self._index_file.cache_key())

    def files_read(self) -> list[str]:
        return [*self.paths(), self._index_file.path]

    def close(self) -> None:
        super().close()
        self._index_file.close()
        _mapped.cache_clear()


class Megatron(_TokenFormat):
    """Pairs of a `.bin` of tokens and its `.idx`. A row is a document."""

    name = "megatron"

    def is_shard(self, path: str) -> bool:
        prefix, suffix = os.path.splitext(path)
        has_index = suffix in (".bin", ".idx") and is_file(prefix + ".idx")
        return (has_index and token_format(prefix + ".idx") == self.name) or bool(_MEGATRON_NAME.fullmatch(path))

    def distinct(self, paths: list[str]) -> list[str]:
        return list(dict.fromkeys(re.sub(r"\.(bin|idx)$", "", path) + ".bin" for path in paths))

    def tokens_in(self, path: str) -> Column:
        index_path = path.removesuffix(".bin") + ".idx"
        if missing := next((name for name in (index_path, path) if not is_file(name)), None):
            raise DataError(
                f"{missing}: the file is missing, and Megatron's tokens take both a .bin and an .idx. Fetch it, or "
                "open a glob that leaves the pair out. A .bin alone opens as bare numbers, with dtype=."
            )
        return _Documents(file_at(index_path), file_at(path))
