"""Sees to it that a mask lies as its image does, where each file records an orientation of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.codecs.decoding import TRANSPOSED, Header
from batchwell.codecs.image import EncodedImage
from batchwell.dataset.column import Column, Wrapper
from batchwell.errors import DataError
from batchwell.formats.api import Request
from batchwell.formats.columns.array_files import ArrayFiles
from batchwell.formats.columns.images import is_mask
from batchwell.formats.layout.words import LABEL, has_word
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


def with_masks_aligned(columns: Mapping[str, Column], request: Request[Any]) -> dict[str, Column]:
    """Return the columns of a table, with NIfTI masks in their image's orientation and turned photographs checked."""
    masks = [
        column
        for name, column in columns.items()
        if request.kinds.get(name, column.field.kind) == "mask" and (column.encoded or len(column.field.shape) == 2)
    ]
    aligned = dict(columns)
    for name, column in columns.items():
        # Whoever passes `exif` has said how the masks were drawn.
        if (
            masks
            and column.field.kind == "image"
            and column.decoding
            and getattr(request.options, "exif", None) is None
        ):
            aligned[name] = _PhotosWithMasks(column, masks)
    volumes = {name: column for name, column in columns.items() if isinstance(column, ArrayFiles) and column.is_nifti}
    # A volume of labels is a mask, unless `kinds` says otherwise.
    labels = [
        name for name in volumes if is_mask(name, request) or (name not in request.kinds and has_word(name, LABEL))
    ]
    if images := [column for name, column in volumes.items() if name not in labels]:
        aligned |= {name: volumes[name].on_grid_of(images[0]) for name in labels}
    return aligned
