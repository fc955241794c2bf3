"""Defines the transform that takes the bytes of image files for images, wherever they were read from."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Literal

import numpy as np

from batchwell._native.arrays import Bytes, as_bytes
from batchwell.codecs.decoding import MAX_PIXELS, UINT8, Decoding
from batchwell.codecs.image import EncodedImage
from batchwell.dataset.collate import OBJECTS
from batchwell.dataset.field import MASK_WORDS, Field, is_text, summary
from batchwell.errors import DataError, unknown, whole_number
from batchwell.transforms.transform import ABSENT, Batch, BatchContext, Fields, Op, Transform

_MODES, _QUALITIES = ("RGB", "L", "mask"), ("exact", "fast")
_MASK_NAME = re.compile(f"(?<![a-z])({MASK_WORDS})(?![a-z])", re.IGNORECASE)


def _may_hold_bytes(field: Field) -> bool:
    """Tell whether samples may be files: as objects such as `bytes`, as flat arrays of bytes, or as opaque values."""
    if field.dtype.kind == "V":
        return field.dtype.names is None
    return field.dtype == OBJECTS.dtype or (field.dtype.name in ("uint8", "int8") and len(field.shape) == 1)


def _file_of(sample: object, name: object, row: int) -> Bytes:
    if isinstance(sample, str):  # `from_arrays` and HDF5 give bytes as text, with escapes for what is not UTF-8
        sample = sample.encode("utf-8", "surrogateescape")
    if isinstance(sample, bytes | bytearray | memoryview):
        return np.frombuffer(sample, np.uint8)
    if isinstance(sample, np.ndarray | np.void) and (sample.dtype.kind == "V" or sample.dtype.itemsize == 1):
        return as_bytes(np.ascontiguousarray(sample))
    raise DataError(f"Field {name!r}, row {row}: Decode needs the bytes of an image file, not {sample!r:.60}.")


def _encoded(name: object, samples: list[object], decoding: Decoding, rows: list[int]) -> list[EncodedImage]:
    def locate(row: int) -> str:
        return f"Field {name!r}, row {row}"

    return [
        EncodedImage(_file_of(sample, name, row), decoding, locate, row)
        for row, sample in zip(rows, samples, strict=True)
    ]


class _DecodeOp(Op):
    """Marks bytes as encoded images. Whichever operation first needs their pixels decodes them, or a part of them."""

    leaves_input = True

    def __init__(self, decodings: Mapping[object, Decoding], outputs: Fields) -> None:
        self._decodings, self.outputs = decodings, outputs

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        rows = context.rows.tolist()
        return batch | {name: _encoded(name, batch[name], self._decodings[name], rows) for name in self._decodings}


class Decode(Transform):
    """Turn the bytes of image files into 8-bit images. A resize or a crop that follows decodes only what it needs.

    `mode` is "RGB", "L" for grey, or "mask" for one channel of labels as they are stored. A field that is named as a
    mask is one, whatever `mode` is. `exif`, `jpeg` and `max_pixels` are as for `open`. Under a key of several fields,
    those that hold bytes are decoded.
    """

    is_fieldwise = works_by_sample = decodes = True

    def __init__(
        self,
        mode: Literal["RGB", "L", "mask"] = "RGB",
        *,
        exif: bool = True,
        jpeg: Literal["exact", "fast"] = "exact",
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        if mode not in _MODES:
            raise ValueError(unknown("mode", mode, _MODES))
        if jpeg not in _QUALITIES:
            raise ValueError(unknown("jpeg", jpeg, _QUALITIES))
        self.mode, self.exif, self.jpeg = mode, bool(exif), jpeg
        self.max_pixels = whole_number("max_pixels", max_pixels, 1)

    def _decoding(self, name: object, field: Field) -> Decoding:
        grey = Decoding((None, None), exif=self.exif, max_pixels=self.max_pixels)
        if self.mode == "mask" or field.kind == "mask" or (field.kind is None and _MASK_NAME.search(str(name))):
            return dataclasses.replace(grey, convert=False, mask=(), pages=1)
        shape = (None, None, 3) if self.mode == "RGB" else grey.shape
        return dataclasses.replace(grey, shape=shape, fast_jpeg=self.jpeg == "fast")

    def bind(self, fields: Fields, stream: str) -> Op:
        known = {name: field for name, field in fields.items() if field is not ABSENT}
        files = {
            name: field
            for name, field in known.items()
            if _may_hold_bytes(field) or (is_text(field) and len(fields) == 1)
        }
        decodings = {name: self._decoding(name, field) for name, field in files.items()}
        if not decodings and len(known) == len(fields):
            name, field = next(iter(fields.items()))
            raise ValueError(
                f"Decode on the field {name!r}: it needs the bytes of image files, but the field is {summary(field)}. "
                "If those are images already, leave Decode out."
            )
        images = {}
        for name, decoding in decodings.items():
            kind = "image" if decoding.mask is None else "mask"
            images[name] = Field(UINT8, decoding.shape, "hwc"[: len(decoding.shape)], kind)
        return _DecodeOp(decodings, {**fields, **images})
