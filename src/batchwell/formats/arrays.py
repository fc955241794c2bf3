"""`batchwell.from_arrays`: a Dataset over values in memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.field import TEXT, Field, shared_shape
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.opening import Naming


def _text(value: Any) -> Any:
    if isinstance(value, list):
        return [_text(item) for item in value]
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def _of_samples(name: str, samples: list[Any]) -> MemoryColumn:
    """A column from samples one by one, whose shapes may vary."""
    if samples and all(isinstance(sample, str | bytes) for sample in samples):
        return MemoryColumn(_text(samples), Field(TEXT, ()))
    arrays = [np.asarray(sample) for sample in samples]
    for row, array in enumerate(arrays):
        texts = {array.dtype.kind in "US", arrays[0].dtype.kind in "US"}
        if array.dtype.hasobject or array.ndim != arrays[0].ndim or len(texts) > 1:
            raise DataError(
                f"The field {name!r}, row {row}: samples must all be text, or all numbers with the same number of "
                f"axes, but this one is {samples[row]!r:.60}."
            )
    shape = shared_shape(array.shape for array in arrays)
    if None not in shape:
        return _of_array(np.array(arrays))
    if arrays[0].dtype.kind in "US":
        return MemoryColumn([_text(array.tolist()) for array in arrays], Field(TEXT, shape))
    dtype = np.result_type(*{array.dtype for array in arrays if array.size})
    return MemoryColumn([array.astype(dtype, copy=False) for array in arrays], Field(dtype, shape))


def _of_array(array: Array) -> MemoryColumn:
    if array.dtype.kind in "UST":
        return MemoryColumn(_text(array.tolist()), Field(TEXT, array.shape[1:]))
    return MemoryColumn(array, Field(array.dtype.newbyteorder("="), array.shape[1:]))


def memory_column(name: str, values: Any, axes: str = "") -> MemoryColumn:
    """A column of an array, which is not copied, or of a list of samples. An "n" in `axes` marks the axis of rows."""
    if isinstance(values, list | tuple):
        return _of_samples(name, list(values))
    if np.ma.is_masked(values):
        raise ValueError(f"The field {name!r} has masked values, which a batch cannot show. Pass its .filled(value).")
    array = np.asarray(values)
    if array.ndim == 0:
        raise TypeError(
            f"The field {name!r} must be an array or a list with a sample for each row, not {values!r:.60}."
        )
    if "n" in axes and len(axes) == array.ndim:
        array = np.moveaxis(array, axes.index("n"), 0)
    return _of_samples(name, array.tolist()) if array.dtype.kind == "O" else _of_array(array)


def from_arrays(
    mapping: Mapping[str, Any], *, axes: Mapping[str, str] | None = None, kinds: Mapping[str, str] | None = None
) -> Dataset:
    """A Dataset over arrays, lists of arrays whose shapes vary, or lists of text. Arrays are not copied."""
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping):
        raise TypeError("from_arrays takes a mapping of field name to array, such as {'x': x, 'y': y}.")
    naming = Naming(None, axes, kinds)
    columns = {name: memory_column(name, values, (axes or {}).get(name, "")) for name, values in mapping.items()}
    return Dataset(naming.apply(Source("<arrays>", "arrays", Table(columns))))
