"""Gives each column of MDS shards the values that its encoding stands for."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import math
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Bytes, DType, Rows, Values
from batchwell.codecs.decoding import MAX_PIXELS, UINT8, BadImageError, Decoding
from batchwell.dataset.collate import OBJECTS
from batchwell.dataset.column import OPAQUE, Column, read_decoded
from batchwell.dataset.field import Field, fits, summary
from batchwell.dataset.memory import MemoryColumn
from batchwell.errors import DataError
from batchwell.formats.api import MediaOptions, Request
from batchwell.formats.columns.images import image_column, is_mask
from batchwell.formats.columns.media import media_if_encoded
from batchwell.formats.columns.records import RESTORE, RecordBytes, RecordColumn, intact_first_rows
from batchwell.formats.columns.spans import BYTES, Parsed, Utf8
from batchwell.formats.mds.index import INDEX
from batchwell.formats.mds.shards import MdsShards
from batchwell.io.context import ReadContext

# An array whose column declares no type starts with one of these codes.
_TYPE_CODES = {
    **{bits: f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{bits + 1: f"int{bits}" for bits in (8, 16, 32, 64)},
    **{bits + 2: f"float{bits}" for bits in (16, 32, 64)},
}
_NUMBERS = "|".join(_TYPE_CODES.values())
_ARRAY = re.compile(f"ndarray(?::(?P<type>{_NUMBERS})(?::(?P<shape>[0-9]{{1,10}}(?:,[0-9]{{1,10}}){{0,30}}))?)?")
_IMAGE_LISTS = ("list[jpeg]", "list[png]", "list[pil]", "jpeg_array", "jpegarray")
_PIL_HEADER = struct.Struct("<III")
# The type and the bands of each of Pillow's modes whose bytes are an array. The writer keeps no palette.
_PIL_MODES = {
    **dict.fromkeys(["L", "P"], ("u1", ())),
    **{mode: ("u1", (len(mode),)) for mode in ("LA", "RGB", "RGBA", "CMYK", "HSV", "LAB")},
    "YCbCr": ("u1", (3,)),
    "I;16": ("<u2", ()),
    "I;16B": (">u2", ()),
    "I": ("<i4", ()),
    "F": ("<f4", ()),
}
_PROBED_ROWS = 8
_GUESSED_TEXT_BYTES = 1024


class _Stored(RecordColumn):
    """One column's values: the numbers of a `field` of fixed size, or else bytes."""

    def __init__(self, shards: MdsShards, place: int, field: Field = BYTES, lends: bool = False) -> None:
        """With `lends`, the bytes are views of the batch's samples, for a wrapper that only reads them."""
        name, encoding, _ = shards.columns[place]
        super().__init__(shards, field, f"{name} {encoding}", shards.record_bytes)
        self._mds, self._place, self._name = shards, place, name
        # A small value would keep all of its sample in memory.
        self._lends = lends and 4 * self.row_bytes() > self.record_bytes

    def read_part(self, rows: Rows, context: ReadContext) -> Values:
        data, edges = self._mds.values(rows, context)
        starts, stops = edges[:, self._place], edges[:, self._place + 1]
        if size := self.fixed_bytes:
            # Every run of `size` bytes is a row of this view.
            runs = np.ndarray((len(data) - size + 1, size), np.uint8, data, 0, (1, 1))
            return runs[starts].view(self.field.dtype).reshape(len(rows), *self.field.shape)
        views = RecordBytes(data, starts, stops).views()
        return views if self._lends else [np.frombuffer(bytearray(view.data), np.uint8) for view in views]

    def row_bytes(self) -> int:
        sizes = [column.size for column in self._mds.columns]
        rest = self.record_bytes - sum(filter(None, sizes))
        # Nothing tells how the columns that vary share a sample, and text is seldom the large one.
        is_small = sizes.count(None) > 1 and self._mds.columns[self._place].encoding.startswith(("str", "json"))
        return self.fixed_bytes or max(1, min(rest, _GUESSED_TEXT_BYTES) if is_small else rest)

    def locate(self, row: int) -> str:
        return f"{self.shards.locate(row)}, column {self._name!r}"


class _Decoded(Parsed):
    """The samples that `decode` makes of each value's bytes. It raises ValueError or struct.error for bad ones."""

    def __init__(self, base: Column, field: Field, decode: Callable[[Bytes], object], settings: object = None) -> None:
        super().__init__(base, field)
        self._decode, self._settings = decode, repr(settings)

    def parse(self, sample: Any) -> object:
        try:
            return self._decode(sample)
        except (LookupError, OverflowError, UnicodeError, json.JSONDecodeError, struct.error) as error:
            raise ValueError(f"the value is not as its encoding says ({error}). {RESTORE}") from None

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self._settings}"


def _spelt_integer(data: Bytes) -> np.int64:
    return np.int64(int(data.tobytes()))


def _spelt_float(data: Bytes) -> float:
    return float(data.tobytes())


def _json(data: Bytes) -> object:
    return json.loads(data.tobytes())


def _array(dtype: DType | None, field: Field | None, data: Bytes) -> Array:
    """Return an array that starts with its shape, and before that with its type unless `dtype` is declared."""
    content, start = data.data, 0
    if dtype is None:
        dtype, start = np.dtype(_TYPE_CODES[content[0]]), 1
    rank, width = divmod(content[start], 4)
    shape = struct.unpack_from(f"<{rank}{'BHIQ'[width]}", content, start + 1)
    values = content[start + 1 + (rank << width) :]
    if len(values) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(values):,} bytes do not make the shape {shape} of {dtype}. {RESTORE}")
    if field and (dtype != field.dtype or rank != len(field.shape)):
        raise ValueError(f"the array is {dtype} {shape}, but the first is {summary(field)}. Write them alike.")
    return np.ndarray(shape, dtype, bytearray(values))


def _pil_parts(data: Bytes) -> tuple[str, tuple[int, int], Bytes]:
    """Return the mode, the width and height, and the raw pixels of an image that is stored as Pillow holds it."""
    width, height, mode_size = _PIL_HEADER.unpack_from(data.data)
    pixel_start = _PIL_HEADER.size + mode_size
    mode = data[_PIL_HEADER.size : pixel_start].tobytes().decode("ascii")
    pixels = data[pixel_start:]
    dtype, bands = ("u1", ()) if mode == "1" else _PIL_MODES[mode]
    row_bytes = (width + 7) // 8 if mode == "1" else width * math.prod(bands) * np.dtype(dtype).itemsize
    if len(pixels) != height * row_bytes:
        raise ValueError(f"{len(pixels):,} bytes do not make a {width:,} x {height:,} image of {mode}. {RESTORE}")
    return mode, (width, height), pixels


def _pil_pixels(wanted: str | None, max_pixels: int, field: Field | None, data: Bytes) -> Array:
    """Return an image in the mode that is `wanted`, or with None as it is stored."""
    mode, (width, height), pixels = _pil_parts(data)
    try:
        Decoding(max_pixels=max_pixels).check_pixels(height, width)
    except BadImageError as error:
        raise ValueError(error) from None
    if mode == "1":
        bits = np.unpackbits(pixels.reshape(height, (width + 7) // 8), axis=1, count=width)
        mode = "L"
        pixels = (bits * np.uint8(255) if wanted else bits).ravel()
    dtype, bands = _PIL_MODES[mode]
    array = pixels.view(dtype).reshape(height, width, *bands)
    if wanted not in (None, mode):
        if array.dtype != UINT8:
            raise ValueError(f"the image is of the mode {mode}, which has over 8 bits. Pass mode='unchanged'.")
        from PIL import Image

        from batchwell.codecs.transparency import over_background

        image = Image.frombytes(mode.replace("P", "L"), (width, height), pixels.tobytes())
        array = np.asarray((over_background(image) if mode in ("LA", "RGBA") else image).convert(wanted))
    array = np.array(array, array.dtype.newbyteorder("="))
    if field and (array.dtype != field.dtype or not fits(array.shape, field)):
        raise ValueError(f"the image is of the mode {mode}, but the first is {summary(field)}. Write them alike.")
    return array


def _first(base: Column, decode: Callable[[Bytes], Any]) -> Any:
    """Return the first of a column's values that decodes, or raise the error of its first row."""
    if not len(base):
        raise DataError(
            f"{base.paths()[0]}: there is no sample to tell the type of a column. Leave it out with fields=."
        )
    column = _Decoded(base, OBJECTS, decode)
    if batches := intact_first_rows(column.read, min(len(base), _PROBED_ROWS)):
        return batches[0][0]
    return column.read(np.zeros(1, np.int64), ReadContext())[0]


def _pil_column(base: Column, request: Request[MediaOptions], name: str) -> Column:
    """Return ordinary pictures as RGB, and masks and deeper images as the first is stored, unless a mode is given."""
    mode = request.options.mode
    max_pixels = request.options.max_pixels or MAX_PIXELS
    kind = "mask" if is_mask(name, request) else "image"
    first = _first(base, functools.partial(_pil_pixels, None, max_pixels, None))
    is_as_stored = kind == "mask" or mode == "unchanged" or (mode is None and first.dtype != UINT8)
    wanted = None if is_as_stored else mode or "RGB"
    dtype, bands = (first.dtype, first.shape[2:]) if wanted is None else (UINT8, _PIL_MODES[wanted][1])
    field = Field(dtype, (None, None, *bands), "hwc"[: 2 + len(bands)], kind)
    return _Decoded(base, field, functools.partial(_pil_pixels, wanted, max_pixels, field), wanted)


def _image_list(encoding: str, options: MediaOptions, data: Bytes) -> list[Array]:
    """Return the images of a value that has their count, the size of each, and the images."""
    # A "list" starts with four spare bytes.
    start = 4 if encoding.startswith("list") else 0
    (count,) = struct.unpack_from("<I", data.data, start)
    edges = list(itertools.accumulate([start + 4 + 4 * count, *struct.unpack_from(f"<{count}I", data.data, start + 4)]))
    if edges[-1] != len(data):
        raise ValueError(f"the sizes of its {count:,} images do not add up to its own. {RESTORE}")
    files = MemoryColumn([data[first:stop] for first, stop in itertools.pairwise(edges)], BYTES)
    if encoding == "list[pil]":
        return [_pil_pixels(options.mode, options.max_pixels or MAX_PIXELS, None, file) for file in files.values]
    return list(read_decoded(image_column(files, Request(options), "image"), np.arange(count), ReadContext()))


def _image_lists(base: Column, encoding: str, request: Request[MediaOptions], name: str) -> Column:
    if request.options.mode == "unchanged" or is_mask(name, request):
        raise DataError(
            f"{base.paths()[0]}: the column {name!r} has a list of images in each row, which can only be read as RGB "
            f"or grey pictures. Pass mode='RGB' and kinds={{{name!r}: 'image'}}, or leave it out with fields=."
        )
    options = dataclasses.replace(request.options, mode=request.options.mode or "RGB")
    bands = _PIL_MODES[str(options.mode)][1]
    field = Field(UINT8, (None, None, None, *bands), "thwc"[: 3 + len(bands)])
    if encoding != "list[pil]" and not options.decodes:
        field = Field(UINT8, (None, None))
    return _Decoded(base, field, functools.partial(_image_list, encoding, options), options)


def _fixed_field(encoding: str) -> Field | None:
    """Return the field of an encoding whose values all take the same bytes."""
    if encoding == "int" or encoding in _TYPE_CODES.values():
        return Field(np.dtype("int64" if encoding == "int" else encoding), ())
    array = _ARRAY.fullmatch(encoding)
    if array and array["shape"]:
        return Field(np.dtype(array["type"]), tuple(map(int, array["shape"].split(","))))
    return None


def _column(shards: MdsShards, place: int, request: Request[MediaOptions]) -> Column:
    """Return the column at `place` among those of the shards, as its encoding says."""
    name, encoding, size = shards.columns[place]
    lent = _Stored(shards, place, lends=True)
    if field := _fixed_field(encoding):
        column = _Stored(shards, place, field)
        if not size or size != column.fixed_bytes:
            raise DataError(
                f"{lent.paths()[0]}: {INDEX} gives the {encoding} column {name!r} the size {size}. {RESTORE}"
            )
        return column
    if array := _ARRAY.fullmatch(encoding):
        dtype = np.dtype(array["type"]) if array["type"] else None
        first = _first(lent, functools.partial(_array, dtype, None))
        field = Field(first.dtype, (None,) * first.ndim)
        return _Decoded(lent, field, functools.partial(_array, dtype, field))
    if encoding in _IMAGE_LISTS:
        return _image_lists(lent, encoding, request, name)
    stored = _Stored(shards, place)
    stored.meaning = OPAQUE
    match encoding:
        case "str" | "str_decimal":
            return Utf8(lent)
        case "str_int":
            return _Decoded(lent, Field(np.dtype(np.int64), ()), _spelt_integer)
        case "str_float":
            return _Decoded(lent, Field(np.dtype(np.float64), ()), _spelt_float)
        case "json":
            return _Decoded(lent, OBJECTS, _json)
        case "pil":
            return _pil_column(lent, request, name)
        case "jpeg" | "png":
            return image_column(lent, request, name) if request.options.decodes else stored
        case "bytes":
            return media_if_encoded(stored, request, name)
    # A pickle is never loaded, and an encoding of the writer's own cannot be.
    return stored


def sample_columns(shards: MdsShards, request: Request[MediaOptions]) -> dict[str, Column]:
    """Return the columns by name. Those that are not asked for are left as bytes, which takes no read."""
    return {
        column.name: _column(shards, place, request) if request.wants(column.name) else _Stored(shards, place)
        for place, column in enumerate(shards.columns)
    }
