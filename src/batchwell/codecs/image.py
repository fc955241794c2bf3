"""An encoded image, and the choice of its decoder."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from batchwell._native.arrays import Array, Bytes
from batchwell.codecs import jpeg, png
from batchwell.codecs.decoding import UINT8, BadImageError, Decoding
from batchwell.codecs.orientation import COLUMNS_REVERSED, ROWS_REVERSED, TRANSPOSED, upright
from batchwell.errors import DataError
from batchwell.io.context import Encoded, ReadContext

# An encoded byte takes about as long to decode as this many bytes of a compressed chunk, which `spread` counts in.
_WORK_PER_BYTE = 4
# Below this, different scales round to the same size, and the size no longer tells which one the decoder chose.
_SMALLEST_SHRUNK_SIDE = 16
_GUESSED_UNREAD_BYTES = 1 << 20


class _Header(NamedTuple):
    height: int  # as stored
    width: int
    orientation: int
    jpeg: jpeg.Frame | None


class EncodedImage(Encoded):
    """`locate(row)` says where it came from, and is called only for an error or a pickle."""

    __slots__ = ("_header", "_locate", "data", "decoding", "row")

    def __init__(self, data: Bytes, decoding: Decoding, locate: Callable[[int], str], row: int) -> None:
        self.data = data
        self.decoding = decoding
        self._locate = locate
        self.row = row
        self._header: _Header | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodedImage, (self.data, self.decoding, {self.row: self._locate(self.row)}.get, self.row)

    def _error(self, cause: BadImageError) -> DataError:
        return DataError(f"{self._locate(self.row)}: {cause}")

    def _read_header(self, data: Bytes) -> _Header:
        decoding = self.decoding
        frame = jpeg.plain_frame(data)
        shape = frame or png.plain_shape(data)
        if shape is None or decoding.exif:
            from batchwell.codecs import pillow as general

            header = _Header(*general.probe(data, decoding), frame)
            if frame and frame[:2] != header[:2]:
                header = header._replace(jpeg=None)
        else:
            decoding.check_pixels(shape[0], shape[1])
            header = _Header(shape[0], shape[1], 1, frame)
        height, width = header[1::-1] if header.orientation in TRANSPOSED else header[:2]
        if decoding.shape[0] not in (None, height) or decoding.shape[1] not in (None, width):
            raise BadImageError(
                f"the image is {height} high and {width} wide, but the field is declared with the shape "
                f"{decoding.shape}. Correct the declaration or the image."
            )
        return header

    def _known_header(self) -> _Header:
        if self._header is None:
            try:
                self._header = self._read_header(self.data)
            except BadImageError as cause:
                raise self._error(cause) from cause.__cause__
        return self._header

    def size(self) -> tuple[int, int]:
        height, width, orientation, _ = self._known_header()
        return (width, height) if orientation in TRANSPOSED else (height, width)

    def _direct(self, data: Bytes, header: _Header, factor: int) -> Array | None:
        """The stored pixels from a decoder faster than Pillow's, if one applies."""
        decoding, channels = self.decoding, self.decoding.channels
        if decoding.dtype != UINT8 or channels is None:
            return None
        if frame := header.jpeg:
            if channels == frame.channels or (decoding.convert and channels == 3):
                return jpeg.decode(data, frame, channels, factor)
            if decoding.convert and channels == 1 and (rgb := jpeg.decode(data, frame, 3, factor)) is not None:
                from batchwell.codecs import pillow as general

                # The stored luma is not quite Pillow's grey.
                return general.to_grey(rgb)
        elif png.plain_shape(data) == (shape := (header.height, header.width, channels)):
            pixels = np.empty(shape, np.uint8)
            return None if png.decode_into([data], [pixels], not decoding.convert) else pixels
        return None

    def _conformed(self, pixels: Array, header: _Header, factor: int) -> Array:
        """The pixels upright and in the field's form."""
        decoding = self.decoding
        if pixels.shape[:2] != (-(-header.height // factor), -(-header.width // factor)):
            raise BadImageError("the image does not have the size that its header gives. Restore it from its source.")
        if header.orientation != 1:
            pixels = upright(pixels, header.orientation)
        if pixels.ndim != len(decoding.shape) and pixels.shape[2:] in ((), (1,)):
            pixels = pixels[..., None] if pixels.ndim == 2 else pixels[..., 0]
        channels = pixels.shape[2] if pixels.ndim == 3 else 1
        same_type = pixels.dtype == decoding.dtype or pixels.dtype.newbyteorder() == decoding.dtype
        if not same_type or decoding.channels not in (None, channels):
            raise BadImageError(
                f"the image has {channels} channel(s) of {pixels.dtype.name}, but the field has {decoding.channels} of "
                f"{decoding.dtype}. Images and masks that are read unchanged must all be alike: save them so, or open "
                "images with mode='RGB' or mode='L'."
            )
        if pixels.flags.carray and pixels.dtype.isnative:
            return pixels
        return np.array(pixels, decoding.dtype, order="C")

    def _factor(self, header: _Header, most: float) -> int:
        if self.decoding.fast_jpeg and header.jpeg and max(header[:2]) >= _SMALLEST_SHRUNK_SIDE:
            return 8 if most >= 8 else 4 if most >= 4 else 2 if most >= 2 else 1
        return 1

    def jpeg_figures(self, most: float) -> tuple[int, ...] | None:
        """What `jpeg_kernels` needs to know of the file, if they give the same pixels as `shrunk(most)`."""
        header, decoding = self._known_header(), self.decoding
        if not header.jpeg or header.orientation != 1 or decoding.dtype != UINT8:
            return None
        if decoding.channels != header.jpeg.channels and not (decoding.convert and decoding.channels == 3):
            return None
        return self.data.ctypes.data, len(self.data), header.height, header.width, self._factor(header, most)

    def shrunk(self, most: float) -> tuple[Array, tuple[int, int, int]]:
        """Decode, and if the field allows it and that saves work, up to `most` times smaller.

        Also gives `(factor, top, left)`: the image's point (y, x) is at ((y + top) / factor, (x + left) / factor).
        """
        header, data = self._known_header(), self.data
        factor = self._factor(header, most)
        try:
            pixels = self._direct(data, header, factor)
            if pixels is None:
                from batchwell.codecs import pillow as general

                pixels, factor = general.decode(data, self.decoding), 1
            pixels = self._conformed(pixels, header, factor)
        except BadImageError as cause:
            raise self._error(cause) from cause.__cause__
        if factor == 1:
            return pixels, (1, 0, 0)
        # The last stored row and column overhang the image, and turning it may bring them first.
        height, width = self.size()
        top = -height % factor if header.orientation in ROWS_REVERSED else 0
        left = -width % factor if header.orientation in COLUMNS_REVERSED else 0
        return pixels, (factor, top, left)

    def decode(self) -> Array:
        return self.shrunk(1)[0]

    def stored_bytes(self) -> int:
        return len(self.data)

    @classmethod
    def decode_all(cls, images: Sequence[Self], context: ReadContext) -> Array | list[Array]:
        decoding = images[0].decoding
        # Joined datasets may have been opened with different options.
        alike = all(image.decoding is decoding or image.decoding == decoding for image in images)
        shape = [size for size in decoding.shape if size is not None]
        fixed = alike and len(shape) == len(decoding.shape) and shape[0] * shape[1] <= decoding.max_pixels
        if fixed:
            # Before memory is allocated on the word of a declaration.
            images[0].size()
        batch: Any = context.empty((len(images), *shape), decoding.dtype) if fixed else [None] * len(images)
        together = alike and decoding.dtype == UINT8 and not decoding.exif

        def work(start: int, stop: int) -> None:
            places: Sequence[int] = range(start, stop)
            if together:
                places = (_fill_from_pngs if fixed else _list_from_pngs)(images, batch, start, stop)
                places = _fill_from_jpegs(images, batch, places)
            for place in places:
                batch[place] = images[place].decode()

        spread_images(work, images, context)
        context.bytes_decoded += batch.nbytes if fixed else sum(pixels.nbytes for pixels in batch)
        return batch  # type: ignore[no-any-return]


def spread_images(work: Callable[[int, int], Any], images: Sequence[EncodedImage], context: ReadContext) -> list[Any]:
    """`context.spread`, for work that decodes `images`."""
    size = sum(image.stored_bytes() for image in images) if context.threads > 1 else 0
    return context.spread(work, len(images), size * _WORK_PER_BYTE)


def _fill_from_pngs(images: Sequence[EncodedImage], batch: Array, start: int, stop: int) -> Sequence[int]:
    """Decode the plain PNGs among `images[start:stop]` into `batch`, and return the other places."""
    files = [image.data for image in images[start:stop]]
    if not any(map(png.plain_shape, files)):
        return range(start, stop)
    return [start + place for place in png.decode_into(files, batch[start:stop], not images[0].decoding.convert)]


def _list_from_pngs(images: Sequence[EncodedImage], batch: list[Any], start: int, stop: int) -> Sequence[int]:
    """As `_fill_from_pngs`, with an array for each image."""
    decoding = images[0].decoding
    plain, others = [], []
    for place in range(start, stop):
        image = images[place]
        shape = None if isinstance(image, UnreadImage) else png.plain_shape(image.data)
        if shape and shape[2] == decoding.channels:
            batch[place] = np.empty((*image.size(), *shape[2 : len(decoding.shape)]), np.uint8)
            plain.append(place)
        else:
            others.append(place)
    if plain:
        files, outs = [images[place].data for place in plain], [batch[place] for place in plain]
        others += [plain[place] for place in png.decode_into(files, outs, not decoding.convert)]
    return sorted(others)


def _fill_from_jpegs(images: Sequence[EncodedImage], batch: Any, places: Sequence[int]) -> Sequence[int]:
    """Decode the plain JPEGs among `places` into `batch`, an array or a list, and return the other places."""
    files = {place: figures for place in places if (figures := images[place].jpeg_figures(1))}
    if not files:
        return places
    from batchwell.codecs import jpeg_kernels

    if not jpeg_kernels.CAN_DECODE:
        return places
    decoding = images[0].decoding
    channels = decoding.channels or 0
    if isinstance(batch, list):
        for place in files:
            batch[place] = np.empty((*images[place].size(), channels)[: len(decoding.shape)], np.uint8)
    outs, done = np.array([batch[place].ctypes.data for place in files], np.int64), np.empty(len(files), np.bool_)
    table = np.array(list(files.values()), np.int64)
    jpeg_kernels.decode(jpeg_kernels.INTERFACE, table, channels, outs, done)
    finished = set(itertools.compress(files, done))
    return [place for place in places if place not in finished]


class UnreadImage(EncodedImage):
    """A file that is read each time its bytes are needed, so that a batch of large files takes little memory."""

    __slots__ = ("_read",)

    def __init__(
        self, read: Callable[[int], Bytes], decoding: Decoding, locate: Callable[[int], str], row: int
    ) -> None:
        self._read = read
        self.decoding = decoding
        self._locate = locate
        self.row = row
        self._header = None

    @property
    def data(self) -> Bytes:  # type: ignore[override]
        return self._read(self.row)

    def stored_bytes(self) -> int:
        return _GUESSED_UNREAD_BYTES

    def jpeg_figures(self, most: float) -> None:
        """Its bytes have no lasting address."""
