"""Decodes a column that has a list of images in each row, as the chats of vision-language models do."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows, Values
from batchwell.codecs.decoding import Decoding
from batchwell.codecs.encoded import Decoder, Encoded
from batchwell.codecs.image import EncodedImage
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.memory import MemoryColumn
from batchwell.errors import DataError
from batchwell.formats.columns.spans import BYTES
from batchwell.io.context import ReadContext

# The images of this many of the first rows settle how all are decoded.
_PROBED_ROWS = 16


@dataclass(frozen=True)
class _ListDecoder(Decoder):
    """Decodes lists of images. No transform takes one while it is encoded, so none has to fit another field."""

    def decode(self, samples: Sequence[_EncodedList], context: ReadContext) -> list[Any]:
        lists = [sample.images() for sample in samples]
        images = list(itertools.chain.from_iterable(lists))
        arrays = iter(images[0].decoder.decode(images, context) if images else ())
        return [list(itertools.islice(arrays, len(row_images))) for row_images in lists]

    def is_exact(self) -> bool:
        return True


class _EncodedList(Encoded):
    """The files of one row's images, end to end. They stay so in a loader's cache, where pixels would not fit."""

    __slots__ = ("_decoding", "_edges", "_where", "data")

    def __init__(self, files: Sequence[Bytes], decoding: Decoding, where: str) -> None:
        self.data = np.concatenate([np.zeros(0, np.uint8), *files])
        self._edges = [0, *itertools.accumulate(map(len, files))]
        self._decoding = decoding
        self._where = where

    @property
    def decoder(self) -> _ListDecoder:
        return _ListDecoder()

    def size(self) -> tuple[int, ...]:
        return (len(self._edges) - 1,)

    def images(self) -> list[EncodedImage]:
        return [
            EncodedImage(self.data[start:stop], self._decoding, lambda number: f"{self._where}, image {number}", number)
            for number, (start, stop) in enumerate(itertools.pairwise(self._edges))
        ]


class _ImageLists(Wrapper):
    """The rows of a column of lists of files, as lists of images."""

    def __init__(self, base: Column, decoding: Decoding) -> None:
        super().__init__(base, base.field)
        self.encoded, self._decoding = True, decoding

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        lists = zip(self.base.read_rows(rows, context), rows.tolist(), strict=True)
        return [_EncodedList(files, self._decoding, self.locate(row)) for files, row in lists]

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self._decoding!r}"


def image_lists(column: Column, decode: Callable[[Column], Column]) -> Column:
    """Return a column of lists of files as lists of images, or as it is if `decode` makes no images of the first."""
    files: list[Array] = []
    with contextlib.suppress(DataError):
        for start in range(0, min(len(column), _PROBED_ROWS**2), _PROBED_ROWS):
            rows = np.arange(start, min(len(column), start + _PROBED_ROWS))
            if files := list(itertools.chain.from_iterable(column.read(rows, ReadContext()))):
                break
    decoding = getattr(decode(MemoryColumn(files, BYTES)), "decoding", None)
    return column if decoding is None else _ImageLists(column, decoding)
