"""Presents images of any numeric type to kernels that change them in place."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell._native.arrays import Values
from batchwell.dataset.field import Field


def stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which kernels see values of `dtype`."""
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def real_one(dtype: np.dtype[Any]) -> Any:
    """1, in the narrowest float type that holds every value of `dtype`. It tells kernels what to compute in."""
    return np.promote_types(stored_type(dtype), np.float32).type(1)


class ImageTable:
    """Presents an array or a list of images to kernels, so that one call covers either.

    `rows` has an image's address, channels, height and width. For an array it has only the first image's.
    """

    def __init__(self, values: Values, field: Field) -> None:
        assert field.axes is not None
        self._dtype = field.dtype
        self._is_array = isinstance(values, np.ndarray)
        stored = stored_type(field.dtype)
        self._arrays = [
            np.require(array, stored, ["C", "A", "W"]) for array in ([values] if self._is_array else values)
        ]
        places = [field.axes.find(letter) + self._is_array if letter in field.axes else None for letter in "chw"]
        self.rows = np.array(
            [
                (array.ctypes.data, *(1 if place is None else array.shape[place] for place in places))
                for array in self._arrays
            ],
            np.int64,
        )
        # Tells kernels the type of the values.
        self.like = np.empty(0, stored)
        self.channels_last = field.axes == "hwc"

    def values(self) -> Values:
        """The images as they are now, in the form and type that they came in."""
        arrays = [array.astype(self._dtype, copy=False) for array in self._arrays]
        return arrays[0] if self._is_array else arrays
