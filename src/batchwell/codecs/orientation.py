"""The eight EXIF orientations."""

from __future__ import annotations

from batchwell._native.arrays import Array

# Those whose rows and columns change places, and those whose rows or columns are then in reverse.
TRANSPOSED = (5, 6, 7, 8)
ROWS_REVERSED = (3, 4, 7, 8)
COLUMNS_REVERSED = (2, 3, 6, 7)


def upright(pixels: Array, orientation: int) -> Array:
    """A view of the image as it is meant to be seen."""
    if orientation in TRANSPOSED:
        pixels = pixels.swapaxes(0, 1)
    if orientation in ROWS_REVERSED:
        pixels = pixels[::-1]
    return pixels[:, ::-1] if orientation in COLUMNS_REVERSED else pixels
