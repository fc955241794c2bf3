"""Fuel's samples of varying shape: stored flat, with the shapes in a dimension scale."""

from __future__ import annotations

import dataclasses
import math

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.field import fixed_shape
from batchwell.dataset.values import stack
from batchwell.errors import DataError
from batchwell.formats.hdf5.conventions import dimension_labels
from batchwell.formats.hdf5.nodes import H5PY_ERRORS, attribute, text_of
from batchwell.formats.hdf5.row_lists import MOST_LISTED_ROWS
from batchwell.io.context import ReadContext

_MOST_AXES = 32


def row_scale(array: h5py.Dataset, name: str) -> h5py.Dataset | None:
    """The dimension scale called `name` on the axis of rows. Its own path may be anything."""
    attached = attribute(array, "DIMENSION_LIST")
    for reference in np.ravel(attached[0]) if isinstance(attached, np.ndarray) and attached.ndim == 1 else ():
        try:
            scale = array.file[reference]
        except (*H5PY_ERRORS, TypeError, ValueError) as error:
            raise DataError(
                f"{array.file.filename}: a dimension scale of {text_of(array.name)!r} is missing, so the shapes of its "
                "samples are unknown. Convert the file again."
            ) from error
        if isinstance(scale, h5py.Dataset) and text_of(attribute(scale, "NAME")) == name:
            return scale
    return None


def axis_labels(array: h5py.Dataset) -> tuple[str, ...]:
    """A label, or "", for the axis of rows and for each axis of a sample."""
    scale = row_scale(array, "shape_labels")
    usable = scale is not None and scale.ndim == 1 and len(scale) <= _MOST_AXES
    return dimension_labels(array) + (tuple(map(text_of, scale[()])) if usable and scale is not None else ())


class _Reshaped(Wrapper):
    def __init__(self, base: Column, shapes: Array) -> None:
        shape = tuple(int(sizes[0]) if len(sizes) and (sizes == sizes[0]).all() else None for sizes in shapes.T)
        super().__init__(base, dataclasses.replace(base.field, shape=shape))
        self._shapes = shapes

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        samples = []
        for row, flat, shape in zip(rows, self.base.read(rows, context), self._shapes[rows].tolist(), strict=True):
            if math.prod(shape) != flat.size or min(shape, default=0) < 0:
                raise DataError(
                    f"{self.locate(int(row))}: the sample has {flat.size:,} values, but its recorded shape is "
                    f"{tuple(shape)}. Convert the file again."
                )
            samples.append(flat.reshape(shape))
        return samples if fixed_shape(self.field) is None else stack(samples, context)


def with_shapes(where: str, column: Column, array: h5py.Dataset) -> Column:
    scale = row_scale(array, "shapes")
    if scale is None:
        return column
    fits = scale.ndim == 2 and scale.dtype.kind in "iu" and len(scale) == len(array) and scale.shape[1] <= _MOST_AXES
    if not fits or scale.size > MOST_LISTED_ROWS or column.field.shape != (None,):
        raise DataError(
            f"{where}: {text_of(array.name)!r} has a scale 'shapes', so it must hold one flat sample a row, and the "
            f"scale one row of integers for each. They are {array.shape} and {scale.shape}. Convert the file again."
        )
    return _Reshaped(column, scale[()])
