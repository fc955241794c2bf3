"""How each kind of field is laid out in a packed file. docs/packed-files.md describes the format."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from abc import ABC, abstractmethod
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.codecs.chunks import MAX_CHUNK_BYTES
from batchwell.dataset.field import Field, fixed_shape, is_text
from batchwell.formats.hdf5.packed import ARRAY_FOLLOWS, ESCAPE
from batchwell.formats.hdf5.storage.limits import MAX_ITEM_BYTES

# Holds the arrays that are not sources.
SCALES_GROUP = "_batchwell"
# The index entry of a chunk takes as much room as compressing a smaller row could save.
_LEAST_COMPRESSED_ROW = 65
_LABELS = {"h": "height", "w": "width", "c": "channel"}


def _axis_labels(field: Field) -> list[str]:
    return [_LABELS.get(letter, letter) for letter in field.axes] if field.axes else [""] * len(field.shape)


def _storable(dtype: np.dtype[Any]) -> Any:
    return h5py.opaque_dtype(dtype) if dtype.kind in "Mm" else dtype


def _objects(items: list[Any], dtype: np.dtype[Any]) -> Array:
    objects = np.empty(len(items), dtype)
    for place, item in enumerate(items):
        objects[place] = item
    return objects


def _put(array: h5py.Dataset, rows: Rows, values: Array) -> None:
    """Write each stretch of consecutive rows in one call. h5py's indexing is slower, and mishandles ragged values."""
    if not values.size:
        return
    space, rest = array.id.get_space(), array.shape[1:]
    edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
    for start, stop in itertools.pairwise(edges):
        shape = (stop - start, *rest)
        space.select_hyperslab((int(rows[start]), *[0] * len(rest)), shape)
        array.id.write(h5py.h5s.create_simple(shape), space, values[start:stop])


class Store(ABC):
    """One source, filled in any order."""

    # Whether some text had to be escaped.
    escaped = False

    def __init__(self, array: h5py.Dataset, labels: list[str]) -> None:
        self._array = array
        array.attrs["DIMENSION_LABELS"] = np.array(["batch", *labels], h5py.string_dtype())

    @abstractmethod
    def put(self, rows: Rows, values: Values) -> None: ...


class _Fixed(Store):
    def __init__(self, file: h5py.File, name: str, field: Field, length: int, compression: str | None) -> None:
        shape, layout = fixed_shape(field) or (), {}
        row_bytes = math.prod(shape) * field.dtype.itemsize
        if compression and length and _LEAST_COMPRESSED_ROW <= row_bytes <= MAX_CHUNK_BYTES:
            layout = {"chunks": (1, *shape), "compression": compression, "shuffle": field.dtype.itemsize > 1}
        self._dtype = _storable(field.dtype)
        super().__init__(file.create_dataset(name, (length, *shape), self._dtype, **layout), _axis_labels(field))

    def put(self, rows: Rows, values: Values) -> None:
        values = np.ascontiguousarray(values)
        _put(self._array, rows, values.view(self._dtype) if values.dtype.kind in "Mm" else values)


class _Text(Store):
    def __init__(self, file: h5py.File, name: str, field: Field, length: int) -> None:
        varies = None in field.shape
        shape = (length,) if varies else (length, *field.shape)
        super().__init__(file.create_dataset(name, shape, h5py.string_dtype()), [] if varies else _axis_labels(field))

    def _stored(self, item: Any) -> bytes:
        if isinstance(item, str) and "\0" not in item and not item.startswith(ESCAPE):
            with contextlib.suppress(UnicodeEncodeError):
                return item.encode()
        self.escaped = True
        return (ESCAPE + json.dumps(item)).encode()

    def put(self, rows: Rows, values: Values) -> None:
        items, rest = list(values), self._array.shape[1:]
        for _ in rest:
            items = list(itertools.chain.from_iterable(items))
        stored = _objects(list(map(self._stored, items)), self._array.dtype)
        _put(self._array, rows, stored.reshape(len(rows), *rest))


class _Flat(Store):
    """A flat array of any length in each row."""

    def __init__(self, file: h5py.File, name: str, dtype: np.dtype[Any], length: int) -> None:
        super().__init__(file.create_dataset(name, (length,), h5py.vlen_dtype(dtype)), [])

    def put(self, rows: Rows, values: Values) -> None:
        largest = max(sample.nbytes for sample in values)
        if largest > MAX_ITEM_BYTES:
            raise ValueError(
                f"A sample of {self._array.name!r} takes {largest:,} bytes, over the limit of {MAX_ITEM_BYTES:,} for "
                "samples whose sizes vary. Leave it out with subset()."
            )
        _put(self._array, rows, _objects(list(map(np.ascontiguousarray, values)), self._array.dtype))


def _flatten(sample: Any, nesting: list[int], pieces: list[Array]) -> None:
    if isinstance(sample, list):
        nesting.append(len(sample))
        for item in sample:
            _flatten(item, nesting, pieces)
    else:
        nesting += [ARRAY_FOLLOWS, *np.shape(sample)]
        pieces.append(np.ravel(sample))


class _Varying(_Flat):
    def __init__(self, file: h5py.File, name: str, field: Field, length: int) -> None:
        self._dtype, self._rank = _storable(field.dtype), len(field.shape)
        super().__init__(file, name, self._dtype, length)
        self._scales = file.create_group(f"{SCALES_GROUP}/{name}")
        self._shapes = self._scale("shapes", shape=(length, self._rank), dtype=np.int64)
        self._scale("shape_labels", data=np.array([label.encode() for label in _axis_labels(field)], "S"))
        self._nesting: h5py.Dataset | None = None

    def _scale(self, name: str, **content: Any) -> h5py.Dataset:
        scale = self._scales.create_dataset(name, **content)
        scale.make_scale(name)
        self._array.dims[0].attach_scale(scale)
        return scale

    def put(self, rows: Rows, values: Values) -> None:
        samples, nestings = list(values), {}
        for place, sample in enumerate(samples):
            if isinstance(sample, list):
                nesting, pieces = list[int](), [np.empty(0, self._dtype)]
                _flatten(sample, nesting, pieces)
                samples[place] = np.concatenate(pieces).reshape(*[1] * (self._rank - 1), -1)
                nestings[place] = np.array(nesting, np.int64)
        super().put(rows, [sample.reshape(-1).view(self._dtype) for sample in samples])
        _put(self._shapes, rows, np.array([sample.shape for sample in samples], np.int64))
        if nestings:
            if self._nesting is None:
                self._nesting = self._scale("nesting", shape=self._array.shape, dtype=h5py.vlen_dtype(np.int64))
            _put(self._nesting, rows[list(nestings)], _objects(list(nestings.values()), self._nesting.dtype))


def can_store(field: Field) -> bool:
    try:
        return is_text(field) or bool(h5py.h5t.py_create(_storable(field.dtype), logical=True))
    except (TypeError, ValueError):
        return False


def make_store(file: h5py.File, name: str, field: Field, length: int, encoded: bool, compression: str | None) -> Store:
    """With `encoded`, the store takes the bytes of image files."""
    if encoded:
        return _Flat(file, name, np.dtype(np.uint8), length)
    if is_text(field):
        return _Text(file, name, field, length)
    if None in field.shape:
        return _Varying(file, name, field, length)
    return _Fixed(file, name, field, length, compression)
