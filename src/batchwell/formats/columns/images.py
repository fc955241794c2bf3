"""Makes columns of images, from a column of bytes in any format or from a file for each row."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from batchwell._native.arrays import Bytes, Rows, Values, as_bytes
from batchwell.codecs import masks
from batchwell.codecs.decoding import MAX_PIXELS, UINT8, BadImageError, Decoding, Picture, image_format, may_be_animated
from batchwell.codecs.image import HEAD_BYTES, EncodedImage, UnreadImage
from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Choice, Doubt
from batchwell.dataset.field import Field, decoded, summary
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.views import Conversion
from batchwell.errors import DataError
from batchwell.formats.api import ImageOptions, Request
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.io.context import ReadContext

# This many of the first rows are looked at, so that a bad first image does not stop the data from opening.
_PROBED_ROWS = 8
# A longer row of fixed size is taken for raw data without being read.
_LONGEST_PADDED_ROW = 1 << 26
# Files with these endings are not looked into for pages, frames or bands.
_SINGLE_PICTURES = (".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".ppm", ".pgm", ".pbm", ".pnm")
# This much of a PNG holds its depth and its type of colour.
_PNG_FORM = slice(24, 26)


def _decoding(options: ImageOptions) -> Decoding:
    """Return the decoding that the options ask for."""
    return Decoding(
        shape=(None, None, 3) if options.mode in (None, "RGB") else (None, None),
        convert=options.mode != "unchanged",
        exif=options.exif is None or bool(options.exif),
        fast_jpeg=options.jpeg == "fast",
        max_pixels=int(options.max_pixels or MAX_PIXELS),
        pages=1 if options.mode == "unchanged" else None,
    )


def _files_of(values: Values) -> list[Bytes]:
    """Return each row of a batch as flat bytes."""
    if isinstance(values, np.ndarray):
        return list(as_bytes(values).reshape(len(values), values.nbytes // len(values)))
    return [sample if sample.dtype is UINT8 and sample.ndim == 1 else as_bytes(sample) for sample in values]


class _ImageColumn(Conversion):
    """This column gives the rows of a column of bytes as encoded images, or as arrays if they are more than images."""

    def __init__(self, base: Column, decoding: Decoding, kind: str, doubts: Sequence[Doubt]) -> None:
        pages = () if decoding.pages in (None, 1) else (decoding.pages,)
        axes = "t" * len(pages) + "hwc"[: len(decoding.shape)]
        super().__init__(base, Field(decoding.dtype, pages + decoding.shape, axes, kind), decoding)
        # Whatever takes an encoded image counts on one page of real numbers.
        self.encoded = not pages and decoding.dtype.kind != "c"
        self.decoding = decoding if self.encoded else None
        self._decoding, self._found_doubts = decoding, doubts

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        base, decoding, locate = self.base, self._decoding, self.base.locate
        if isinstance(base, FileBytes):
            images = [
                UnreadImage(base, decoding, row) if data is None else EncodedImage(data, decoding, locate, row)
                for row, data in zip(rows.tolist(), base.read_some(rows, context), strict=True)
            ]
        else:
            files = _files_of(base.read(rows, context))
            images = [EncodedImage(data, decoding, locate, row) for row, data in zip(rows.tolist(), files, strict=True)]
        return images if self.encoded else decoded(images, self.field, context)

    def _sizes_on_axis(self, axis: int) -> Rows | None:
        return Column._sizes_on_axis(self, axis)

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self._decoding!r}"

    def _doubts(self) -> Sequence[Doubt]:
        return self._found_doubts


def _first_pictures(base: Column, decoding: Decoding) -> Iterator[tuple[int, Picture]]:
    """Yield those of the first rows that decode, or raise the first error if none does."""
    from batchwell.codecs import pillow

    errors, count = [], min(len(base), _PROBED_ROWS)
    known_forms = set()
    for row in range(count):
        try:
            data = _files_of(base.read(np.array([row], np.int64), ReadContext()))[0]
            form = data[_PNG_FORM].tobytes() if image_format(data) == "PNG" else row
            if form in known_forms:
                continue
            picture = pillow.decode(data, decoding)
        except DataError as error:
            errors.append(error)
        except BadImageError as cause:
            errors.append(DataError(f"{base.locate(row)}: {cause}"))
        else:
            yield row, picture
            # To decode more masks that are saved in the same way would slow opening, and show nothing new.
            if picture.pixels.any():
                known_forms.add(form)
    if errors and len(errors) == count:
        raise errors[0]


def _as_first_images(base: Column, decoding: Decoding, mode: str | None) -> tuple[Decoding, list[Doubt]]:
    """Take the type, the pages and the channels from the first image that decodes, or from the first few masks."""
    pictures = dict(itertools.islice(_first_pictures(base, decoding), 1 if decoding.mask is None else None))
    if not pictures:
        return dataclasses.replace(decoding, shape=(None, None)), []
    first = next(iter(pictures.values()))
    channels, traits, doubts = first.channels, None, []
    if decoding.mask is not None:
        channels, traits = masks.shared_form(list(pictures.values()), mode == "L")
        if mode == "L" and channels > 1:
            row = next(row for row, picture in pictures.items() if masks.as_grey(picture) is None)
            cause = (
                f"the mask {base.locate(row)} has channels that differ. Grey would lose or blend its labels, so "
                "mode='L' is not applied to the masks."
            )
            doubts.append(Doubt(cause, [({"mode": "unchanged"}, "masks, and any images, as they are stored")]))
    return dataclasses.replace(
        decoding,
        shape=(None, None) if channels == 1 else (None, None, channels),
        dtype=np.dtype(first.pixels.dtype.name),
        pages=decoding.pages and first.pages,
        mask=traits,
    ), doubts


def _left_out_of(file: BinaryIO, decoding: Decoding) -> tuple[str, bool] | None:
    """Say what `decoding` leaves out of a file, if anything, and whether mode="unchanged" gives it."""
    head = np.frombuffer(file.read(HEAD_BYTES), np.uint8)
    is_tiff = image_format(head) == "TIFF"
    if not (decoding.pages is None if is_tiff else may_be_animated(head)):
        return None
    from batchwell.codecs import pillow

    file.seek(0)
    if not is_tiff:
        is_animated = pillow.is_animated(np.frombuffer(file.read(), np.uint8), decoding)
        return ("is animated, and only its first frame is read", False) if is_animated else None
    from batchwell.codecs import tiff

    found = tiff.contents(file)
    parts = [f"{found.pages:,} pages, of which only the first is read"] if found.pages > 1 else []
    if found.starts_with_thumbnail:
        parts = ["a thumbnail first, and only that is read"]
    if found.further_bands and decoding.convert:
        parts.append(f"{found.bands:,} bands, of which {found.further_bands:,} are left out")
    if not parts:
        return None
    file.seek(0)
    # This raises for a file that is not cut but refused.
    pillow.probe(head, decoding, file)
    return f"has {', and '.join(parts)}", found.pages_alike


def _left_out(
    base: Column, files: dict[int, Callable[[], contextlib.AbstractContextManager[BinaryIO]]], decoding: Decoding
) -> list[Doubt]:
    """Return one doubt if pages, frames or bands are left out of some rows, each of which has a way to open it."""
    found = {}
    for row, open_file in files.items():
        # A bad file raises when it is read.
        with contextlib.suppress(DataError, BadImageError), open_file() as file:
            if left_out := _left_out_of(file, decoding):
                found[row] = left_out
    if not found:
        return []
    row = min(found)
    choices: list[Choice] = [({"mode": "RGB"}, "one picture of each file, in colour unless it is a mask")]
    if all(comes_whole for _, comes_whole in found.values()):
        choices.insert(0, ({"mode": "unchanged"}, "every page and band, in the stored type"))
    else:
        choices.append(({"decode": False}, "the bytes of each file"))
    return [Doubt(f"the image {base.locate(row)} {found[row][0]}.", choices, left_out=True)]


def _as_declared(field: Field, decoding: Decoding, mode_given: bool, name: str) -> Decoding:
    """Take the type and the shape from the source's declaration, unless the options override it."""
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
    base: Column, request: Request[ImageOptions], name: str, field: Field | None, first_files: Sequence[Bytes] = ()
) -> Column:
    """Do the work of `image_column`. `first_files` has the first rows, if they have been read already."""
    decoding, mode = _decoding(request.options), request.options.mode
    kind = request.kinds.get(name, "image")
    if kind == "mask":
        decoding = dataclasses.replace(decoding, convert=False, fast_jpeg=False, mask=())
    if field is not None:
        return _ImageColumn(base, _as_declared(field, decoding, mode is not None, name), kind, ())
    doubts: list[Doubt] = []
    if not decoding.convert:
        decoding, doubts = _as_first_images(base, decoding, mode)
    if mode in (None, "unchanged"):
        if isinstance(base, FileBytes):
            rows = [row for row in range(min(len(base), _PROBED_ROWS)) if not base.ends_with(row, _SINGLE_PICTURES)]
            doubts += _left_out(base, {row: functools.partial(base.open, row) for row in rows}, decoding)
        else:
            files = enumerate(first_files)
            doubts += _left_out(base, {row: functools.partial(io.BytesIO, data.data) for row, data in files}, decoding)
    return _ImageColumn(base, decoding, kind, doubts)


def image_column(base: Column, request: Request[ImageOptions], name: str, *, field: Field | None = None) -> Column:
    """Decode a column of bytes as the request's options say. `field` is the type and shape that the source declares."""
    return _images(base, request, name, field) if request.options.decodes else base


def with_size(images: Column, size: tuple[int, int]) -> Column:
    """Return a column of `images_if_encoded` with a fixed height and width. An image of another size is an error."""
    assert isinstance(images, _ImageColumn) and images.decoding
    decoding = dataclasses.replace(images.decoding, shape=size + images.decoding.shape[2:])
    return _ImageColumn(images.base, decoding, images.field.kind or "image", ())


def _holds_bytes(column: Column) -> bool:
    dtype, shape = column.field.dtype, column.field.shape
    if dtype.kind == "V":
        return dtype.names is None and len(shape) <= 1 and column.row_bytes() <= _LONGEST_PADDED_ROW
    return dtype.kind in "iu" and dtype.itemsize == 1 and len(shape) == 1 and (shape[0] or 0) <= _LONGEST_PADDED_ROW


def images_if_encoded(column: Column, request: Request[ImageOptions], name: str) -> Column:
    """Return the images in `column` if its rows are image files, and otherwise `column` itself."""
    if not (request.options.decodes and len(column) and _holds_bytes(column)):
        return column
    try:
        files = _files_of(column.read(np.arange(min(len(column), _PROBED_ROWS), dtype=np.int64), ReadContext()))
    except DataError:
        # Opening does not depend on the rows being sound. Reading them raises again.
        return column
    signed = [data for data in files if image_format(data)]
    if not signed:
        return column
    from batchwell.codecs import pillow

    return _images(column, request, name, None, files) if any(map(pillow.is_image, signed)) else column


def image_files(root: str, names: TextColumn, request: Request[ImageOptions], name: str) -> Column:
    """Return a column of the images at `names`, which are absolute or relative to the absolute path `root`."""
    return image_column(FileBytes(root, names, _decoding(request.options).max_pixels), request, name)
