"""Verifies the checksum of an uncompressed array in a .npz file, whose rows are read by range."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import cast

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows, Values, as_bytes, part_at
from batchwell.dataset.column import Column, Read, Region, Wrapper
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.views import starts_of
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import Range

# A larger array is not read a second time for its checksum, since a loader would stall.
_MOST_REREAD_BYTES = 2 << 30
_PIECE_BYTES = 1 << 20


def _crc32(data: bytes | Bytes, before: int) -> int:
    import imagecodecs

    # Several times as fast as zlib's.
    return imagecodecs.deflate_crc32(data, value=before)  # type: ignore[arg-type]


class VerifiedColumn(Wrapper):
    """The rows of a zip member, whose CRC-32 is verified by the read that brings the rows read up to its length.

    A read of all the rows in order is verified as it is. Otherwise a local member is read once more.

    Args:
        base: The member's rows.
        name: The array's name, for messages.
        member: Where the member lies, with its header.
        crc: The checksum that the archive has for it.
        header_crc: That of the bytes before the values, or None if the rows are not simply the bytes that follow.
    """

    def __init__(self, base: Column, name: str, member: Range, crc: int, header_crc: int | None) -> None:
        super().__init__(base, base.field)
        self._name, self._member, self._crc, self._header_crc = name, member, crc, header_crc
        self._rows_read = 0
        self._is_intact: bool | None = None

    def _crc_of_member(self) -> int:
        crc, (file, start, stop) = 0, self._member
        for offset in range(start, stop, _PIECE_BYTES):
            crc = _crc32(file.read(offset, min(_PIECE_BYTES, stop - offset)), crc)
        return crc

    def verify(self, values: Array) -> None:
        """Take the checksum from all the values in order, where that spares reading them again."""
        if self._is_intact is None and self._header_crc is not None:
            self._is_intact = _crc32(as_bytes(values), self._header_crc) == self._crc

    def count_read(self, rows: int) -> None:
        """Count rows as read, and verify the checksum once they add up to the whole array."""
        self._rows_read += rows
        if self._is_intact is None and self._rows_read >= len(self):
            file, start, stop = self._member
            if stop - start <= _MOST_REREAD_BYTES and not file.store.reads_by_request:
                self._is_intact = self._crc_of_member() == self._crc
        if self._is_intact is False:
            raise DataError(
                f"{self._member.file.path}: the array {self._name!r} fails its checksum. Restore it from its source."
            )

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values = self.base.read_rows(rows, context)
        if len(rows) == len(self) and (len(rows) == 1 or (np.diff(rows) == 1).all()):
            self.verify(cast(Array, values))
        self.count_read(len(rows))
        return values

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        self.count_read(len(rows))
        return self.base.read_region(rows, context, region)

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        self.count_read(int(counts.sum()))
        return self.base.read_runs(starts, counts, context, region)

    def merge_key(self) -> Hashable | None:
        key = self.base.merge_key()
        return None if key is None else (VerifiedColumn, key)

    def merge(self, parts: Sequence[Column]) -> Read:
        arrays = cast("Sequence[VerifiedColumn]", parts)
        starts = starts_of(parts)
        read_unverified = self.base.merge([array.base for array in arrays])
        unread, is_pending = np.diff(starts), np.ones(len(arrays), bool)

        def read(rows: Rows, context: ReadContext, region: Region | None) -> Values:
            values = read_unverified(rows, context, region)
            if is_pending.any():
                owners = part_at(starts, rows)
                np.subtract.at(unread, owners, 1)
                places = np.flatnonzero((unread[owners] <= 0) & is_pending[owners]).tolist()
                for owner, place in dict(zip(owners[places].tolist(), places, strict=True)).items():
                    if (length := len(arrays[owner])) == 1 and region is None:
                        arrays[owner].verify(np.asarray(values[place : place + 1]))
                    arrays[owner].count_read(length)
                    is_pending[owner] = False
            return values

        return read
