"""Pieces: the ranges of files that one batch needs. A piece is a TFRecord's record, or an ArrayRecord's chunk."""

from __future__ import annotations

from typing import NamedTuple

from batchwell._native.arrays import Bytes, Rows

# The most that a record, or a chunk of them, may take, stored or decoded.
LARGEST_RECORD = 1 << 30
TOO_LARGE = f"it is over the limit of {LARGEST_RECORD >> 30} GiB for a record or a chunk of records"

# The columns of a table of pieces. POSITION is where the piece starts when all are laid end to end, RECORD is the
# number of its first record in the shard, and its wanted records are the entries from FIRST up to LAST of a Plan.
SHARD, OFFSET, SIZE, POSITION, RECORD, FIRST, LAST = range(7)
COLUMNS = 7


class Plan(NamedTuple):
    """The pieces in stored order, and an entry for each row of the batch, also in stored order."""

    pieces: Rows
    slots: Rows  # each entry's place in the batch
    places: Rows  # each entry's place among the records of its piece


class Records(NamedTuple):
    """Record `i` of a batch is `data[starts[i]:stops[i]]`."""

    data: Bytes
    starts: Rows
    stops: Rows


def stored_size(pieces: Rows) -> int:
    return int(pieces[-1, POSITION] + pieces[-1, SIZE] - pieces[0, POSITION])
