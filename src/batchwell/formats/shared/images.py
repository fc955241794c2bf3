"""Columns of encoded images, for every format that holds them."""

from __future__ import annotations

import dataclasses

import numpy as np

from batchwell._native.arrays import Bytes, Rows, Values, as_bytes
from batchwell.codecs.decoding import MAX_PIXELS, UINT8, BadImageError, Decoding
from batchwell.codecs.image import EncodedImage, UnreadImage
from batchwell.codecs.signatures import format_of
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field, summary
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.views import Conversion
from batchwell.errors import DataError
from batchwell.formats.shared.format import ImageOptions, Request
from batchwell.formats.shared.image_files import FileBytes
from batchwell.io.context import ReadContext

# How many of the first rows are looked at, so that a bad first image does not stop the data from opening.
_PROBED_ROWS = 8
# A longer row of fixed size is taken for raw data without being read.
_LONGEST_PADDED_ROW = 1 << 26


def _options(request: Request[ImageOptions]) -> Decoding:
    """Return the decoding that the options ask for."""
    options = request.options
    return Decoding(
        shape=(None, None, 3) if options.mode in (None, "RGB") else (None, None),
        convert=options.mode != "unchanged",
        exif=bool(options.exif),
        fast_jpeg=options.jpeg == "fast",
        max_pixels=int(options.max_pixels or MAX_PIXELS),
    )


def _files_of(values: Values) -> list[Bytes]:
    if isinstance(values, np.ndarray):
        return list(as_bytes(values).reshape(len(values), values.nbytes // len(values)))
    return [sample if sample.dtype is UINT8 and sample.ndim == 1 else as_bytes(sample) for sample in values]


class ImageColumn(Conversion):
    """The images in a column of bytes."""

    decoding: Decoding

    def __init__(self, base: Column, decoding: Decoding, kind: str) -> None:
        super().__init__(base, Field(decoding.dtype, decoding.shape, "hwc"[: len(decoding.shape)], kind), decoding)
        self.encoded = True
        self.decoding = decoding

    def read_rows(self, rows: Rows, context: ReadContext) -> list[EncodedImage]:
        base, decoding, locate = self.base, self.decoding, self.base.locate
        if isinstance(base, FileBytes):
            return [
                UnreadImage(base.read_one, decoding, locate, row)
                if data is None
                else EncodedImage(data, decoding, locate, row)
                for row, data in zip(rows.tolist(), base.read_some(rows, context), strict=True)
            ]
        files = _files_of(base.read(rows, context))
        return [EncodedImage(data, decoding, locate, row) for row, data in zip(rows.tolist(), files, strict=True)]

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self.decoding!r}"


def _as_first_image(base: Column, decoding: Decoding) -> Decoding:
    """Take the type and the channels from the first image that decodes."""
    from batchwell.codecs import pillow as general

    errors = []
    for row in range(min(len(base), _PROBED_ROWS)):
        try:
            pixels = general.decode(_files_of(base.read(np.array([row], np.int64), ReadContext()))[0], decoding)
        except DataError as error:
            errors.append(error)
        except BadImageError as cause:
            errors.append(DataError(f"{base.locate(row)}: {cause}"))
        else:
            return dataclasses.replace(
                decoding, shape=(None, None, *pixels.shape[2:]), dtype=np.dtype(pixels.dtype.name)
            )
    if errors:
        raise errors[0]
    return dataclasses.replace(decoding, shape=(None, None))


def _as_declared(field: Field, decoding: Decoding, mode_given: bool, name: str) -> Decoding:
    if len(field.shape) not in (2, 3) or field.shape[2:] not in ((), (None,), (1,), (2,), (3,), (4,)):
        raise DataError(f"The image {name!r} is declared as {summary(field)}, which no image has. Pass decode=False.")
    height, width = field.shape[:2]
    if decoding.exif and height != width:
        height = width = None
    if mode_given and decoding.convert:
        return dataclasses.replace(decoding, shape=(height, width, *decoding.shape[2:]))
    convert = decoding.convert and field.dtype == UINT8 and field.shape[2:] != (None,)
    return dataclasses.replace(decoding, shape=(height, width, *field.shape[2:]), dtype=field.dtype, convert=convert)


def image_column(base: Column, request: Request, name: str, *, field: Field | None = None) -> Column:
    """Decode a column of bytes as the request's options say. `field` is the type and shape that the source declares."""
    decoding = _options(request)
    if not request.options.decodes:
        return base
    kind = request.kinds.get(name, "image")
    if kind == "mask":
        decoding = dataclasses.replace(decoding, convert=False, fast_jpeg=False)
    if field is not None:
        decoding = _as_declared(field, decoding, request.options.mode is not None, name)
    elif not decoding.convert:
        decoding = _as_first_image(base, decoding)
    return ImageColumn(base, decoding, kind)


def _holds_bytes(column: Column) -> bool:
    dtype, shape = column.field.dtype, column.field.shape
    if dtype.kind == "V":
        return dtype.names is None and len(shape) <= 1 and column.row_bytes() <= _LONGEST_PADDED_ROW
    return dtype.kind in "iu" and dtype.itemsize == 1 and len(shape) == 1 and (shape[0] or 0) <= _LONGEST_PADDED_ROW


def _parses(data: Bytes) -> bool:
    from batchwell.codecs import pillow as general

    try:
        general.probe(data, Decoding(max_pixels=1 << 64))
    except BadImageError:
        return False
    return True


def images_if_encoded(column: Column, request: Request, name: str) -> Column:
    """The images in `column` if its rows are image files, and otherwise `column`."""
    if not (request.options.decodes and len(column) and _holds_bytes(column)):
        return column
    try:
        files = _files_of(column.read(np.arange(min(len(column), _PROBED_ROWS), dtype=np.int64), ReadContext()))
    except DataError:
        # Opening does not depend on the rows being sound. Reading them raises again.
        return column
    # Raw data may start like an image by chance, but its header does not go on to make sense.
    signed = [data for data in files if format_of(data)]
    return image_column(column, request, name) if any(map(_parses, signed)) else column


def image_files(root: str, names: TextColumn, request: Request, name: str) -> Column:
    """The images at `names`, which are absolute or relative to the absolute path `root`."""
    return image_column(FileBytes(root, names, _options(request).max_pixels), request, name)
