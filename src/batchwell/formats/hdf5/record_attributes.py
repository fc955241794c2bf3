"""An attribute of every record, gathered into a column in memory."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.column import Column
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError
from batchwell.formats.arrays import memory_column
from batchwell.formats.hdf5.nodes import text_of


def pack_json(value: Any) -> Array:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def unpack_json(packed: Array) -> Any:
    return json.loads(packed.tobytes())


class AttributeIndexer:
    """Collects one value for each record."""

    def __init__(self) -> None:
        self._values: list[Array] = []

    def add(self, value: Any) -> None:
        """Errors name neither the file nor the record."""
        array = np.asarray(value)
        if array.dtype.kind in "OSU" and all(isinstance(item, str | bytes) for item in array.flat):
            array = np.array([text_of(item) for item in array.flat], object).reshape(array.shape)
        elif array.dtype.kind not in "biufc":
            raise DataError(f"is neither text nor numbers, but {value!r:.60}")
        first = self._values[0] if self._values else array
        if (array.dtype.hasobject, array.ndim) != (first.dtype.hasobject, first.ndim):
            raise DataError(f"is {array.tolist()!r:.60}, but the first record's is {first.tolist()!r:.60}")
        self._values.append(array)

    def finish(self) -> dict[str, Array]:
        if self._values[0].dtype.hasobject:
            return {"text": pack_json([value.tolist() for value in self._values])}
        dtype = np.result_type(*{value.dtype for value in self._values})
        shapes = np.array([value.shape for value in self._values], np.int64)
        return {"flat": np.concatenate([value.ravel() for value in self._values], dtype=dtype), "shapes": shapes}


def attribute_column(name: str, index: dict[str, Array]) -> Column:
    if "text" in index:
        texts = unpack_json(index["text"])
        return (
            TextColumn(texts) if isinstance(texts[0], str) else memory_column(name, [np.array(t, str) for t in texts])
        )
    flat, shapes = index["flat"], index["shapes"]
    if (shapes == shapes[0]).all():
        return memory_column(name, flat.reshape(len(shapes), *shapes[0]))
    pieces = np.split(flat, np.cumsum(shapes.prod(axis=1))[:-1])
    return memory_column(name, [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)])
