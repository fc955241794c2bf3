"""Checks that a mask lies as its photograph does once that is turned by its EXIF orientation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.codecs.decoding import TRANSPOSED, Header
from batchwell.codecs.image import EncodedImage
from batchwell.dataset.column import Column, Wrapper
from batchwell.errors import DataError
from batchwell.io.context import ReadContext


def _is_surely_aligned(photo: Header, mask: EncodedImage | Array) -> bool:
    """Tell whether a mask fits a photograph that is turned: by the same tag, or by proportions that tell."""
    if isinstance(mask, EncodedImage):
        (height, width), orientation = mask.size(), mask.header().orientation
    else:
        (height, width), orientation = mask.shape[:2], 1
    upright_height, upright_width = photo.upright_size()
    if np.sign(height - width) != np.sign(upright_height - upright_width):
        return False
    return orientation == photo.orientation or (photo.orientation in TRANSPOSED and photo.height != photo.width)


class _PhotosWithMasks(Wrapper):
    """Images, of which one that EXIF turns is an error unless its masks surely fit. Other rows read no mask."""

    def __init__(self, base: Column, masks: Sequence[Column]) -> None:
        super().__init__(base, base.field)
        self._masks = masks

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        images = self.base.read_rows(rows, context)
        for row, image in zip(rows.tolist(), images, strict=True):
            if isinstance(image, EncodedImage) and image.header().orientation != 1:
                self._check(row, image.header())
        return images

    def _check(self, row: int, photo: Header) -> None:
        for masks in self._masks:
            if not _is_surely_aligned(photo, masks.read(np.array([row]), ReadContext())[0]):
                raise DataError(
                    f"{self.locate(row)}: the image is turned by its EXIF orientation, and its mask "
                    f"({masks.locate(row)}) may not lie the same way. Pass exif=False if the masks were drawn on the "
                    "images as they are stored, or exif=True if they were drawn on the upright images."
                )


def with_photos_checked(columns: Mapping[str, Column], beside: Mapping[str, Column]) -> dict[str, Column]:
    """Return `columns`, with any photographs checked against the masks among `beside`, which has the same rows."""
    masks = [mask for mask in beside.values() if mask.field.kind == "mask"]
    masks = [mask for mask in masks if mask.encoded or len(mask.field.shape) == 2]

    def is_in_doubt(column: Column) -> bool:
        return column.field.kind == "image" and column.decoding is not None and column.decoding.exif_is_default

    return {
        name: _PhotosWithMasks(column, masks) if masks and is_in_doubt(column) else column
        for name, column in columns.items()
    }
