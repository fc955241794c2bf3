"""Makes columns of images, from a column of bytes in any format or from a file for each row."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Bytes, Rows, Values, as_bytes
from batchwell.codecs import masks
from batchwell.codecs.decoding import (
    ANY_PAGES,
    MAX_PIXELS,
    UINT8,
    BadImageError,
    Contents,
    Decoding,
    Header,
    Picture,
    image_format,
)
from batchwell.codecs.headers import HEAD_BYTES, read_header
from batchwell.codecs.image import EncodedImage, ImageDecoder, UnreadImage
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field, decoded, summary
from batchwell.dataset.views import Conversion
from batchwell.errors import DataError
from batchwell.formats.api import MediaOptions, Request
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.layout.words import MASK, has_word
from batchwell.io.context import ReadContext
from batchwell.io.fetching import concurrently

# This many of the first rows are looked at, so that a bad first image does not stop the data from opening.
_PROBED_ROWS = 8
# A field is settled from this many headers. Every third is read first: those of the first, middle and last rows.
_SAMPLED_ROWS = 7
# A longer row of fixed size is taken for raw data without being read.
_LONGEST_PADDED_ROW = 1 << 26
# Files with these endings are taken for ordinary pictures until they are read.
_ORDINARY_ENDINGS = (".jpg", ".jpeg", ".jpe", ".jfif", ".bmp")
# This much of a PNG holds its depth and its type of colour.
_PNG_FORM = slice(24, 26)


def is_mask(name: str, request: Request[Any]) -> bool:
    """Tell whether a field is a mask: by `kinds`, or else by its name in the source or the one that it is given."""
    if name in request.kinds:
        return request.kinds[name] == "mask"
    return has_word(name, MASK) or has_word(request.new_names.get(name, name), MASK)


def _decoding(options: MediaOptions) -> Decoding:
    """Return the decoding that the options ask for."""
    return Decoding(
        shape=(None, None, 3) if options.mode in (None, "RGB") else (None, None),
        convert=options.mode != "unchanged",
        exif=options.exif is None or bool(options.exif),
        exif_is_default=options.exif is None,
        fast_jpeg=options.jpeg == "fast",
        max_pixels=int(options.max_pixels or MAX_PIXELS),
        pages=1 if options.mode in (None, "unchanged") else None,
    )


def _files_of(values: Values) -> list[Bytes]:
    """Return each row of a batch as flat bytes."""
    if isinstance(values, np.ndarray):
        return list(as_bytes(values).reshape(len(values), values.nbytes // len(values)))
    return [sample if sample.dtype is UINT8 and sample.ndim == 1 else as_bytes(sample) for sample in values]


def bytes_at(base: Column, row: int) -> Bytes:
    """Read one row of a column of bytes."""
    return _files_of(base.read(np.array([row], np.int64), ReadContext()))[0]


def first_files(base: Column, count: int = _PROBED_ROWS) -> list[Bytes]:
    """Return the first rows, or none if they cannot be read. Reading them later raises again."""
    try:
        return _files_of(base.read(np.arange(min(len(base), count), dtype=np.int64), ReadContext()))
    except DataError:
        return []


def _shape_of(channels: int) -> tuple[int | None, ...]:
    return (None, None) if channels == 1 else (None, None, channels)


class _ImageColumn(Conversion):
    """The rows of a column of bytes as encoded images. Stacks of pages and complex values are decoded at once."""

    def __init__(self, base: Column, decoding: Decoding, kind: str) -> None:
        page_count = None if decoding.pages == ANY_PAGES else decoding.pages
        pages = (page_count,) if decoding.has_page_axis else ()
        axes = "t" * len(pages) + "hwc"[: len(decoding.shape)]
        super().__init__(base, Field(decoding.dtype, pages + decoding.shape, axes, kind), decoding)
        # Whatever takes an encoded image counts on one page of real numbers.
        self.encoded = not pages and decoding.dtype.kind != "c"
        self.decoder = ImageDecoder(decoding) if self.encoded else None
        self.decoding = decoding

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        base, decoding, locate = self.base, self.decoding, self.base.locate
        if isinstance(base, FileBytes):
            images = [
                UnreadImage(base, decoding, row) if data is None else EncodedImage(data, decoding, locate, row)
                for row, data in zip(rows.tolist(), base.read_some(rows, context), strict=True)
            ]
        else:
            files = _files_of(base.read(rows, context))
            images = [EncodedImage(data, decoding, locate, row) for row, data in zip(rows.tolist(), files, strict=True)]
        return images if self.encoded else decoded(images, self.field, context)

    def sizes_on_axis(self, axis: int) -> Rows | None:
        return Column.sizes_on_axis(self, axis)

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self.decoding!r}"


def _first_pictures(base: Column, decoding: Decoding) -> Iterator[Picture]:
    """Yield those of the first rows that decode, or raise the first error if none does."""
    from batchwell.codecs import pillow

    errors, count = [], min(len(base), _PROBED_ROWS)
    known_forms = set()
    for row in range(count):
        try:
            data = bytes_at(base, row)
            form = data[_PNG_FORM].tobytes() if image_format(data) == "PNG" else row
            if form in known_forms:
                continue
            picture = pillow.decode(data, decoding)
        except DataError as error:
            errors.append(error)
        except BadImageError as cause:
            errors.append(DataError(f"{base.locate(row)}: {cause}"))
        else:
            yield picture
            # To decode more masks that are saved in the same way would slow opening, and show nothing new.
            if picture.pixels.any():
                known_forms.add(form)
    if errors and len(errors) == count:
        raise errors[0]


def _as_first_images(base: Column, decoding: Decoding, mode: str | None) -> Decoding:
    """Take the type and the channels from the first image that decodes, or from the first few masks."""
    # Masks with pages are too large to decode several.
    count = 1 if decoding.mask is None or decoding.has_page_axis else None
    pictures = list(itertools.islice(_first_pictures(base, decoding), count))
    if not pictures:
        return dataclasses.replace(decoding, shape=(None, None))
    first, dtype = pictures[0], np.dtype(pictures[0].pixels.dtype.name)
    channels, traits = (first.channels, None) if decoding.mask is None else masks.shared_form(pictures, mode == "L")
    return dataclasses.replace(decoding, shape=_shape_of(channels), dtype=dtype, mask=traits)


def _header_at(base: Column, decoding: Decoding, probed: Sequence[Bytes], row: int) -> Header | None:
    """Return a row's header, or None for a bad file, which raises when it is read."""
    with contextlib.suppress(DataError, BadImageError):
        if not isinstance(base, FileBytes):
            return read_header(probed[row] if row < len(probed) else bytes_at(base, row), decoding)
        if base.ends_with(row, _ORDINARY_ENDINGS):
            return Header(height=0, width=0)
        with base.open(row) as file:
            head = np.frombuffer(file.read(HEAD_BYTES), np.uint8)
            file.seek(0)
            return read_header(head, decoding, file)
    return None


def _sampled_contents(base: Column, decoding: Decoding, probed: Sequence[Bytes]) -> list[Contents | None]:
    """Return what a few files spread over a column hold. None stands for an ordinary picture."""
    span = len(base)
    if not isinstance(base, FileBytes):
        # Each further row might cost a whole block, such as a row group of Parquet.
        is_costly = base.blocks(np.zeros(1, np.int64)) is not None
        probed = probed or first_files(base, _PROBED_ROWS if is_costly else 1)
        # Photographs are not mixed with deeper images.
        if probed and image_format(probed[0]) == "JPEG":
            return [None]
        span = len(probed) if is_costly else span
    rows = np.linspace(0, span - 1, _SAMPLED_ROWS).round().astype(int).tolist() if span else []
    read = functools.partial(_header_at, base, dataclasses.replace(decoding, exif=False), probed)
    sampled: list[Contents | None] = []
    for batch in (set(rows[::3]), set(rows) - set(rows[::3])):
        headers = concurrently(read, sorted(batch), base.files_at_once if isinstance(base, FileBytes) else 1)
        sampled += [header.contents for header in headers if header]
        if sampled and not any(sampled):
            break
    return sampled


def _settled(base: Column, decoding: Decoding, probed: Sequence[Bytes]) -> Decoding:
    """Return a decoding that keeps the depth, bands and pages of most of the sampled files."""
    sampled = _sampled_contents(base, decoding, probed)
    # An animation is an error of its row in any field. Stacks of any length count as one form.
    stills = [contents for contents in sampled if not (contents and contents.is_animated)]
    forms = collections.Counter(contents and contents._replace(pages=min(contents.pages, 2)) for contents in stills)
    usual = max(forms, key=forms.__getitem__, default=None)
    if usual is None:
        return decoding
    lengths = {contents.pages if contents else 1 for contents in stills}
    stack_pages = lengths.pop() if len(lengths) == 1 else ANY_PAGES
    pages = 1 if usual.pages == 1 else stack_pages
    shape = _shape_of(usual.channels)
    dtype = np.dtype(usual.dtype)
    return dataclasses.replace(decoding, shape=shape, dtype=dtype, convert=False, pages=pages)


def _as_declared(field: Field, decoding: Decoding, options: MediaOptions, name: str) -> Decoding:
    """Take the type and the shape from the source's declaration, unless the options override it."""
    mode_given = options.mode is not None
    # A declaration describes images as they are stored, which is how TFDS gives them.
    decoding = dataclasses.replace(decoding, exif=bool(options.exif))
    # Only a TIFF or a JPEG 2000 that is read unchanged has more channels.
    is_usual = field.shape[2:] in ((), (None,), (1,), (2,), (3,), (4,))
    if len(field.shape) not in (2, 3) or not (is_usual or mode_given):
        raise DataError(f"The image {name!r} is declared as {summary(field)}, which no image has. Pass decode=False.")
    height, width = field.shape[:2]
    if decoding.exif and height != width:
        height = width = None
    if mode_given and decoding.convert:
        return dataclasses.replace(decoding, shape=(height, width, *decoding.shape[2:]))
    convert = decoding.convert and field.dtype == UINT8 and field.shape[2:] != (None,)
    shape = (height, width, *field.shape[2:])
    return dataclasses.replace(decoding, shape=shape, dtype=field.dtype, convert=convert, pages=None, is_declared=True)


def _images(
    base: Column, request: Request[MediaOptions], name: str, field: Field | None, probed: Sequence[Bytes] = ()
) -> Column:
    """Do the work of `image_column`. `probed` has the first rows, if they have been read already."""
    decoding, mode = _decoding(request.options), request.options.mode
    kind = "mask" if is_mask(name, request) else request.kinds.get(name, "image")
    if kind == "mask":
        decoding = dataclasses.replace(decoding, fast_jpeg=False)
        # A mere name does not change the values that a source declares.
        if field is None or name in request.kinds:
            decoding = dataclasses.replace(decoding, convert=False, mask=())
    if field is not None:
        return _ImageColumn(base, _as_declared(field, decoding, request.options, name), kind)
    is_as_stored = not decoding.convert
    if decoding.keeps_all and len(base):
        decoding = _settled(base, decoding, probed)
    return _ImageColumn(base, _as_first_images(base, decoding, mode) if is_as_stored else decoding, kind)


def image_column(base: Column, request: Request[MediaOptions], name: str, *, field: Field | None = None) -> Column:
    """Decode a column of bytes as the request's options say. `field` is the type and shape that the source declares."""
    return _images(base, request, name, field) if request.options.decodes else base


def with_size(images: Column, size: tuple[int, ...]) -> Column:
    """Return a column of `images_if_encoded` with a fixed height and width. An image of another size is an error."""
    assert isinstance(images, _ImageColumn)
    decoding = dataclasses.replace(images.decoding, shape=size + images.decoding.shape[2:])
    return _ImageColumn(images.base, decoding, images.field.kind or "image")


def may_be_decoded(column: Column, request: Request[MediaOptions]) -> bool:
    """Tell whether each row of a column could be a file, and the request wants files decoded."""
    if not (request.options.decodes and len(column)):
        return False
    dtype, shape = column.field.dtype, column.field.shape
    if dtype.kind == "V":
        return dtype.names is None and len(shape) <= 1 and column.row_bytes() <= _LONGEST_PADDED_ROW
    return dtype.kind in "iu" and dtype.itemsize == 1 and len(shape) == 1 and (shape[0] or 0) <= _LONGEST_PADDED_ROW


def images_if_encoded(column: Column, request: Request[MediaOptions], name: str) -> Column:
    """Return the images in `column` if its rows are image files, and otherwise `column` itself."""
    return images_if_signed(column, request, name, first_files(column)) if may_be_decoded(column, request) else column


def images_if_signed(column: Column, request: Request[MediaOptions], name: str, files: Sequence[Bytes]) -> Column:
    """Do `images_if_encoded` for a column of bytes, given its first rows."""
    signed = [data for data in files if image_format(data)]
    if not signed:
        return column
    from batchwell.codecs import pillow

    return _images(column, request, name, None, files) if any(map(pillow.is_image, signed)) else column
