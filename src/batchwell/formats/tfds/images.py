"""Image features: single ones, which decode as any other format's do, and float32 ones and sequences of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows, Values
from batchwell.dataset.column import Column, read_decoded
from batchwell.dataset.field import Field, sample_bytes
from batchwell.dataset.memory import MemoryColumn
from batchwell.formats.shared.format import Request
from batchwell.formats.shared.images import image_column
from batchwell.formats.tfds.columns import FeatureColumn, SplitRecords
from batchwell.formats.tfds.features import Leaf
from batchwell.formats.tfds.items import place_of
from batchwell.formats.tfds.records.examples import Lists
from batchwell.io.context import ReadContext

_UINT8 = np.dtype(np.uint8)


class _FileViews(FeatureColumn):
    """One image file a row, not copied out of the batch's records: a decoder only reads it."""

    def _read(self, rows: Rows, context: ReadContext) -> Values:
        views: list[Bytes] = self._items(rows, context).strings().values
        return views


class _Files(MemoryColumn):
    """The image files of one batch, a row each."""

    def __init__(self, files: list[Bytes], locate: Callable[[int], str]) -> None:
        super().__init__(files, Field(_UINT8, (None,)))
        self._locate = locate

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return [self.values[row] for row in rows.tolist()]

    def locate(self, row: int) -> str:
        return self._locate(row)


class _DecodedImages(FeatureColumn):
    """Images that need more work after decoding. A float32 one is stored as the RGBA image of its bytes."""

    def __init__(self, records: SplitRecords, leaf: Leaf, request: Request) -> None:
        super().__init__(records, leaf)
        self._stored = Field(leaf.dtype, leaf.shape)
        self._request = request
        self._floats = leaf.dtype.kind == "f"
        if self._floats:
            self._stored = Field(_UINT8, (*leaf.shape[:2], 4))
            self._request = request.with_options(mode="unchanged", exif=False)
        image = self._decoder(_Files([], self.locate)).field
        if self._floats:
            image = Field(leaf.dtype, leaf.shape, "hwc"[: len(leaf.shape)], image.kind)
        axes = "t" * len(leaf.lengths) + (image.axes or "")
        self.field = Field(image.dtype, leaf.lengths + image.shape, axes, None if leaf.lengths else image.kind)

    def _decoder(self, files: Column) -> Column:
        return image_column(files, self._request, self._leaf.name, field=self._stored)

    def _as_floats(self, pixels: Array) -> Array:
        floats = pixels.view(np.float32)
        return floats if len(self._leaf.shape) == 3 else floats[..., 0]

    def _read(self, rows: Rows, context: ReadContext) -> Values:
        items = self._items(rows, context)
        files, edges = items.strings()
        decoder = self._decoder(_Files(files, lambda item: self.locate(rows[place_of(item, edges)])))
        images = read_decoded(decoder, np.arange(len(files), dtype=np.int64), context)
        if self._floats:
            images = self._as_floats(images) if isinstance(images, np.ndarray) else list(map(self._as_floats, images))
        return items.nest(Lists(images, edges))

    def row_bytes(self) -> int:
        # Where the size is unknown: image files are commonly a tenth of their pixels.
        return sample_bytes(self.field) or 10 * self._records.record_bytes

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self._request.options} {self._request.kinds.get(self._leaf.name)}"


def image_feature(records: SplitRecords, leaf: Leaf, request: Request) -> Column:
    if not request.options.decodes:
        return image_column(FeatureColumn(records, leaf), request, leaf.name)
    request = dataclasses.replace(request, kinds={leaf.name: request.kinds.get(leaf.name, leaf.kind or "image")})
    if leaf.encoding != "image":
        return image_column(_FileViews(records, leaf), request, leaf.name)
    if leaf.lengths or leaf.dtype.kind == "f":
        return _DecodedImages(records, leaf, request)
    return image_column(_FileViews(records, leaf), request, leaf.name, field=Field(leaf.dtype, leaf.shape))
