"""Defines the encoded image, which checks its header against its field and chooses the fastest decoder that applies."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol, TypeVar

import numpy as np

from batchwell._native.arrays import Array, Bytes, ceil_div
from batchwell.codecs import masks
from batchwell.codecs.decoding import (
    ANY_PAGES,
    COLUMNS_REVERSED,
    ROWS_REVERSED,
    TRANSPOSED,
    BadImageError,
    Contents,
    Decoding,
    Header,
    Picture,
    decode_jpeg,
    upright,
)
from batchwell.codecs.encoded import Decoder, Encoded
from batchwell.codecs.headers import HEAD_BYTES, read_header
from batchwell.errors import DataError
from batchwell.io.context import ReadContext

_T = TypeVar("_T")

# An encoded byte takes about as long to decode as this many bytes of a compressed chunk, which `spread` counts in.
_WORK_PER_BYTE = 4
# Below this, different scales round to the same size, and the size no longer tells which one the decoder chose.
_SMALLEST_SHRUNK_SIDE = 16
_GUESSED_UNREAD_BYTES = 1 << 20
_NOT_AS_HEADER = "the image does not have the size that its header gives. Restore it from its source."
_ALL_ALIKE = "Open unlike images on their own, or pass mode='RGB' or mode='L' for one 8-bit picture of each."


def _would_be_cut(contents: Contents) -> BadImageError:
    if contents.is_animated:
        return BadImageError(
            "the image is animated. Pass mode='RGB' or mode='L' for the first frame, or decode=False for the bytes."
        )
    cause = f"the image has {contents}, but its field holds ordinary 8-bit pictures."
    if contents.dtype in ("uint8", "uint16"):
        return BadImageError(f"{cause} {_ALL_ALIKE}")
    return BadImageError(f"{cause} No mode= converts such values, so open unlike images on their own.")


def _checked_header(data: Bytes, decoding: Decoding, file: BinaryIO | None = None) -> Header:
    """Read the header, and check that the image fits its field. With `file`, `data` is only its start."""
    header = read_header(data, decoding, file)
    if header.contents and decoding.keeps_all and (decoding.convert or header.contents.is_animated):
        raise _would_be_cut(header.contents)
    height, width = header.upright_size()
    if decoding.shape[0] not in (None, height) or decoding.shape[1] not in (None, width):
        raise BadImageError(
            f"the image is {height} high and {width} wide, but the field is declared with the shape "
            f"{decoding.shape}. Correct the declaration or the image."
        )
    return header


def _jpeg_pixels(data: Bytes, header: Header, channels: int, factor: int) -> Array | None:
    """Decode a plain JPEG to 1 or 3 channels, `factor` times smaller. Return None to leave it to Pillow."""
    size = ceil_div(header.height, factor), ceil_div(header.width, factor)
    # Given a buffer, the decoder cannot allocate more than the header that was checked asks for.
    buffer = np.empty(size[0] * size[1] * channels, np.uint8)
    pixels = decode_jpeg(data, "RGB" if channels == 3 else "GRAY", size if factor > 1 else (0, 0), buffer)
    return pixels if pixels is not None and pixels.shape == (*size, channels) else None


def _fitted(picture: Picture, decoding: Decoding) -> Array:
    """Return the pixels of a picture that has the field's pages. A mask is brought to the form of the others."""
    if decoding.pages != ANY_PAGES and picture.pages != (decoding.pages or 1):
        raise BadImageError(
            f"the image has {picture.pages:,} page(s), but its field has {decoding.pages:,}. {_ALL_ALIKE}"
        )
    return picture.pixels if decoding.mask is None else masks.conformed(picture, decoding)


class EncodedImage(Encoded):
    """The bytes of an image file. `locate(row)` says where they came from, for an error or a pickle."""

    __slots__ = ("_header", "_locate", "data", "decoding", "row")

    def __init__(self, data: Bytes, decoding: Decoding, locate: Callable[[int], str], row: int) -> None:
        self.data = data
        self.decoding = decoding
        self._locate = locate
        self.row = row
        self._header: Header | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return EncodedImage, (self.data, self.decoding, self._lone_locate(), self.row)

    def _lone_locate(self) -> Callable[[int], str]:
        """Return a `locate` that knows this row alone, and so refers to no column or batch."""
        return {self.row: self._locate(self.row)}.__getitem__

    def detached(self) -> EncodedImage:
        return EncodedImage(self.data.copy(), self.decoding, self._lone_locate(), self.row)

    @property
    def decoder(self) -> ImageDecoder:
        return ImageDecoder(self.decoding)

    def error(self, cause: BadImageError | str) -> DataError:
        """Return an error that names the image's file and row."""
        return DataError(f"{self._locate(self.row)}: {cause}")

    def header(self) -> Header:
        """Return the header, or raise DataError if the image does not fit its field."""
        if self._header is None:
            try:
                self._header = _checked_header(self.data, self.decoding)
            except BadImageError as cause:
                raise self.error(cause) from cause.__cause__
        return self._header

    def size(self) -> tuple[int, int]:
        return self.header().upright_size()

    def _without_pillow(self, header: Header, factor: int) -> Array | None:
        """Return the stored pixels from a decoder that is faster than Pillow's, or None if none applies."""
        data, decoding, channels = self.data, self.decoding, self.decoding.channels
        if not decoding.allows_fast_decoders or channels is None:
            return None
        if header.jpeg_channels:
            if channels == header.jpeg_channels or (decoding.convert and channels == 3):
                return _jpeg_pixels(data, header, channels, factor)
            if decoding.convert and channels == 1 and (rgb := _jpeg_pixels(data, header, 3, factor)) is not None:
                from batchwell.codecs import pillow

                # The stored luma is not quite Pillow's grey.
                return pillow.to_grey(rgb)
        elif header.png_channels == channels:
            from batchwell.codecs import png_kernels

            pixels = np.empty((header.height, header.width, channels), np.uint8)
            return None if png_kernels.decode_into([data], [pixels], decoding.takes_any_palette) else pixels
        return None

    def _conformed(self, pixels: Array, header: Header, factor: int, pages: int) -> Array:
        """Return the pixels upright and in the field's form."""
        decoding = self.decoding
        # Only a TIFF has pages, and it is upright already.
        leading = int(pages > 1)
        if pixels.shape[leading : leading + 2] != (ceil_div(header.height, factor), ceil_div(header.width, factor)):
            raise BadImageError(_NOT_AS_HEADER)
        if header.orientation != 1:
            pixels = upright(pixels, header.orientation)
        bands = pixels.shape[leading + 2 :]
        if len(bands) != len(decoding.shape) - 2 and bands in ((), (1,)):
            pixels = pixels[..., 0] if bands else pixels[..., None]
        channels = bands[0] if bands else 1
        same_type = pixels.dtype == decoding.dtype or pixels.dtype.newbyteorder() == decoding.dtype
        if not same_type or decoding.channels not in (None, channels):
            fix = _ALL_ALIKE if decoding.mask is None else "Save this mask as the first one is saved."
            raise BadImageError(
                f"the image has {channels} channel(s) of {pixels.dtype.name}, but the field has {decoding.channels} of "
                f"{decoding.dtype}. {fix}"
            )
        if decoding.has_page_axis and not leading:
            pixels = pixels[None]
        if pixels.flags.carray and pixels.dtype.isnative:
            return pixels
        return np.array(pixels, decoding.dtype, order="C")

    def _factor(self, header: Header, most: float) -> int:
        """Return by how much the decoder is to shrink the image, which is at most `most`."""
        if self.decoding.fast_jpeg and header.jpeg_channels and max(header[:2]) >= _SMALLEST_SHRUNK_SIDE:
            for factor in (8, 4, 2):
                if most >= factor:
                    return factor
        return 1

    def jpeg_figures(self, most: float) -> tuple[int, ...] | None:
        """Return the figures for `jpeg_kernels.table_of`, or None unless the kernels give what `shrunk(most)` does."""
        header, decoding = self.header(), self.decoding
        if not header.jpeg_channels or not decoding.allows_fast_decoders:
            return None
        if decoding.channels != header.jpeg_channels and not (decoding.convert and decoding.channels == 3):
            return None
        return len(self.data), header.height, header.width, self._factor(header, most), header.orientation

    def shrunk(self, most: float) -> tuple[Array, tuple[int, int, int]]:
        """Decode the image, up to `most` times smaller if the field allows it and that saves work.

        Also return `(factor, top, left)`: the image's point (y, x) is at ((y + top) / factor, (x + left) / factor).
        """
        header = self.header()
        factor, pages = self._factor(header, most), 1
        try:
            pixels = self._without_pillow(header, factor)
            if pixels is None:
                from batchwell.codecs import pillow

                picture = pillow.decode(self.data, self.decoding)
                pixels = _fitted(picture, self.decoding)
                factor = 1
                pages = picture.pages
            pixels = self._conformed(pixels, header, factor, pages)
        except BadImageError as cause:
            raise self.error(cause) from cause.__cause__
        if factor == 1:
            return pixels, (1, 0, 0)
        # The last stored row and column overhang the image, and turning it may bring them first.
        height, width = self.size()
        top = -height % factor if header.orientation in ROWS_REVERSED else 0
        left = -width % factor if header.orientation in COLUMNS_REVERSED else 0
        return pixels, (factor, top, left)

    def decode(self) -> Array:
        """Decode the image at its full size."""
        return self.shrunk(1)[0]

    def stored_bytes(self) -> int:
        """Return about how large the file is."""
        return len(self.data)


@dataclass(frozen=True)
class ImageDecoder:
    """The `Decoder` of a field of images."""

    decoding: Decoding

    def decode(self, images: Sequence[EncodedImage], context: ReadContext) -> Array | list[Array]:
        decoding = images[0].decoding
        # Joined datasets may have been opened with different options.
        alike = [image.decoding for image in images].count(decoding) == len(images)
        shape = [size for size in decoding.shape if size is not None]
        fixed = alike and len(shape) == len(decoding.shape) and shape[0] * shape[1] <= decoding.max_pixels
        if fixed:
            # This checks the declared shape before memory is allocated for it.
            images[0].size()
        batch = context.empty((len(images), *shape), decoding.dtype) if fixed else [np.empty(0)] * len(images)
        together = alike and decoding.allows_fast_decoders

        def work(start: int, stop: int) -> None:
            places = range(start, stop)
            left = _fill_from_jpegs(images, batch, _fill_from_pngs(images, batch, places)) if together else places
            for place in left:
                batch[place] = images[place].decode()

        spread_images(work, images, context)
        context.bytes_decoded += sum(pixels.nbytes for pixels in batch) if isinstance(batch, list) else batch.nbytes
        return batch

    def is_exact(self) -> bool:
        return not self.decoding.fast_jpeg

    def for_any_size(self) -> ImageDecoder:
        return ImageDecoder(self.decoding.for_any_size())

    def must_fit(self, kind: str | None, other_kind: str | None) -> bool:
        return (kind, other_kind) == ("image", "mask") and self.decoding.exif_is_default

    def check_fit(self, image: object, read_other: Callable[[], Any], locate_other: Callable[[], str]) -> None:
        if not isinstance(image, EncodedImage) or image.header().orientation == 1:
            return
        if not _is_surely_aligned(image.header(), read_other()):
            raise image.error(
                f"the image is turned by its EXIF orientation, and its mask ({locate_other()}) may not lie the same "
                "way. Pass exif=False if the masks were drawn on the images as they are stored, or exif=True if they "
                "were drawn on the upright images."
            )


def _is_surely_aligned(photo: Header, mask: EncodedImage | Array) -> bool:
    """Tell whether a mask fits a photograph that is turned: by the same tag, or by proportions that tell."""
    if isinstance(mask, EncodedImage):
        height, width = mask.size()
        orientation = mask.header().orientation
    else:
        (height, width), orientation = mask.shape[:2], 1
    upright_height, upright_width = photo.upright_size()
    if np.sign(height - width) != np.sign(upright_height - upright_width):
        return False
    return orientation == photo.orientation or (photo.orientation in TRANSPOSED and photo.height != photo.width)


def image_decoding(decoder: Decoder | None) -> Decoding | None:
    """Return how a column's samples are decoded, if its decoder is one of images."""
    return decoder.decoding if isinstance(decoder, ImageDecoder) else None


class ImageFiles(Protocol):
    """Files by row. Each method that reads raises DataError if it cannot."""

    def open(self, row: int) -> contextlib.AbstractContextManager[BinaryIO]: ...
    def read_one(self, row: int) -> Bytes: ...
    def locate(self, row: int) -> str: ...


class UnreadImage(EncodedImage):
    """An image whose file is read only as it is decoded, so that a batch of very large files takes little memory."""

    __slots__ = ("_files",)

    def __init__(self, files: ImageFiles, decoding: Decoding, row: int) -> None:
        self._files, self._locate = files, files.locate
        self.decoding, self.row = decoding, row
        self._header = None

    @property
    def data(self) -> Bytes:  # type: ignore[override]
        return self._files.read_one(self.row)

    def header(self) -> Header:
        if self._header is None:
            # If this fails, the whole file says what is wrong with it.
            with contextlib.suppress(BadImageError), self._files.open(self.row) as file:
                head = np.frombuffer(file.read(HEAD_BYTES), np.uint8)
                file.seek(0)
                self._header = _checked_header(head, self.decoding, file)
        return super().header()

    def jpeg_figures(self, most: float) -> None:
        """Return None, since the bytes have no lasting address."""

    def shrunk(self, most: float) -> tuple[Array, tuple[int, int, int]]:
        image = EncodedImage(self.data, self.decoding, self._locate, self.row)
        # A kernel trusts the size that was given, and the file may have been replaced since.
        if self._header is not None and image.size() != self.size():
            raise self.error(BadImageError(_NOT_AS_HEADER))
        return image.shrunk(most)

    def stored_bytes(self) -> int:
        return _GUESSED_UNREAD_BYTES


def spread_images(work: Callable[[int, int], _T], images: Sequence[EncodedImage], context: ReadContext) -> list[_T]:
    """Do `context.spread` for work that decodes `images`."""
    size = sum(image.stored_bytes() for image in images) if context.threads > 1 else 0
    return context.spread(work, len(images), size * _WORK_PER_BYTE)


def _allocate(images: Sequence[EncodedImage], batch: list[Array], place: int) -> Array:
    """Put an array for the pixels of the image at `place` into `batch`, and return it."""
    decoding = images[place].decoding
    batch[place] = np.empty((*images[place].size(), decoding.channels or 0)[: len(decoding.shape)], np.uint8)
    return batch[place]


def _fill_from_pngs(images: Sequence[EncodedImage], batch: Array | list[Array], places: range) -> Sequence[int]:
    """Decode the plain PNGs among `places` into `batch`, and return the other places."""
    decoding = images[0].decoding
    plain = (
        place
        for place in places
        if type(images[place]) is not UnreadImage and images[place].header().png_channels == decoding.channels
    )
    if (first := next(plain, None)) is None:
        return places
    from batchwell.codecs import png_kernels

    outs: Array | list[Array]
    if isinstance(batch, list):
        tried = [place for place in (first, *plain) if images[place].header().orientation == 1]
        outs = [_allocate(images, batch, place) for place in tried]
        leaves_tagged = False
    else:
        # The kernel checks the headers of a fixed shape, in far less time.
        tried, outs, leaves_tagged = list(places), batch[places.start : places.stop], decoding.exif
    files = [images[place].data for place in tried]
    left = png_kernels.decode_into(files, outs, decoding.takes_any_palette, leaves_tagged) if files else []
    return sorted(set(places).difference(tried).union(tried[index] for index in left))


def _fill_from_jpegs(
    images: Sequence[EncodedImage], batch: Array | list[Array], places: Sequence[int]
) -> Sequence[int]:
    """Decode the plain JPEGs among `places` into `batch`, and return the other places."""
    files = {place: figures for place in places if (figures := images[place].jpeg_figures(1))}
    if not files:
        return places
    from batchwell.codecs import jpeg_kernels

    if not jpeg_kernels.CAN_DECODE:
        return places
    outs = [_allocate(images, batch, place) if isinstance(batch, list) else batch[place] for place in files]
    addresses = np.array([out.ctypes.data for out in outs], np.int64)
    done = np.empty(len(files), np.bool_)
    table = jpeg_kernels.table_of([images[place].data for place in files], list(files.values()))
    jpeg_kernels.decode(jpeg_kernels.INTERFACE, table, images[0].decoding.channels or 0, addresses, done)
    finished = set(itertools.compress(files, done))
    return [place for place in places if place not in finished]
