"""Decodes samples that are sequences of image files, as the frames of robot episodes often are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, ceil_div, offsets_of, part_at
from batchwell.codecs.encoded import Encoded
from batchwell.dataset.column import Column, Region, Wrapper
from batchwell.dataset.episodes import EpisodeColumn
from batchwell.dataset.field import Field
from batchwell.errors import DataError
from batchwell.formats.api import MediaOptions, Request
from batchwell.formats.columns.images import images_if_encoded, with_size
from batchwell.io.context import ReadContext
from batchwell.io.store import Range

# The first frames of this many episodes tell whether all frames have one size.
_PROBED_EPISODES = 1024


class _FrameBytes(Wrapper):
    """A row for each file of each sequence in `base`. Those of sequence `i` start at row `edges[i]`."""

    def __init__(self, base: Column, edges: Rows) -> None:
        super().__init__(base, Field(base.field.dtype, (None,)))
        self.edges = edges

    def __len__(self) -> int:
        return int(self.edges[-1])

    def _sequences(self, rows: Rows) -> Rows:
        return part_at(self.edges, rows)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        sequences = self._sequences(rows)
        steps = Region((rows - self.edges[sequences])[:, None], (1,))
        return [files[0] for files in self.base.read(sequences, context, steps)]

    def sizes_on_axis(self, axis: int) -> None:
        return None

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self.base.byte_ranges(np.unique(self._sequences(rows)))

    def blocks(self, rows: Rows) -> None:
        return None

    def unwritten_rows(self, rows: Rows) -> Array | None:
        return self.base.unwritten_rows(self._sequences(rows))

    def row_bytes(self) -> int:
        return max(1, self.base.row_bytes() * len(self.base) // len(self))

    def locate(self, row: int) -> str:
        sequence = int(self._sequences(np.array([row]))[0])
        return f"{self.base.locate(sequence)}, step {row - self.edges[sequence]}"


class _Frames(EpisodeColumn):
    """The decoded frames of each row of `stored`, with that column's fingerprint and locations."""

    def __init__(self, images: Column, edges: Rows, stored: Column) -> None:
        super().__init__(images, edges)
        self._stored = stored

    def unwritten_rows(self, rows: Rows) -> Array | None:
        return self._stored.unwritten_rows(rows)

    def fingerprint(self) -> str:
        return self._stored.fingerprint()

    def locate(self, row: int) -> str:
        return self._stored.locate(row)


def _shared_size(images: Column, firsts: Rows) -> tuple[int, ...] | None:
    """Return the height and width that the images at `firsts` share, if they do."""
    sizes = set()
    for row in firsts[:: ceil_div(len(firsts), _PROBED_EPISODES)]:
        # A bad frame raises when it is read.
        with contextlib.suppress(DataError):
            image = images.read(np.array([row]), ReadContext())[0]
            sizes.add(image.size() if isinstance(image, Encoded) else None)
    return sizes.pop() if len(sizes) == 1 else None


def frames_if_encoded(stored: Column, request: Request[MediaOptions], name: str) -> Column | None:
    """Return the frames in a column of bytes with two axes, or None if its steps are not image files."""
    lengths = stored.sizes_on_axis(0)
    if lengths is None or not lengths.any():
        return None
    files = _FrameBytes(stored, offsets_of(lengths))
    images = images_if_encoded(files, request, name)
    if images is files:
        return None
    if size := _shared_size(images, files.edges[:-1][lengths > 0]):
        images = with_size(images, size)
    return _Frames(images, files.edges, stored)
