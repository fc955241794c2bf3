"""Says how a field's images are to be decoded, and holds what their decoders share. It imports none of them."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import Array, Bytes, DType

MAX_PIXELS = 100_000_000
UINT8: DType = np.dtype(np.uint8)

# These are strict enough that raw pixels are not taken for a file.
_SIGNATURES = re.compile(
    # The first segment is a table, a frame, application data or a comment.
    rb"(?P<JPEG>\xff\xd8\xff+[\xc0-\xcf\xdb\xdd\xe0-\xef\xfe])"
    rb"|(?P<PNG>\x89PNG\r\n\x1a\n)"
    rb"|(?P<WebP>RIFF....WEBPVP8[ LX])"
    # The second header starts with its own size.
    rb"|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<GIF>GIF8[79]a)",
    re.DOTALL,
)
IMAGE_FORMATS = tuple(_SIGNATURES.groupindex)
# In these EXIF orientations, rows and columns change places, and the rows or the columns are then in reverse.
TRANSPOSED, ROWS_REVERSED, COLUMNS_REVERSED = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)
# After these warnings libjpeg makes up pixels. Its others, such as for stray bytes between segments, are harmless.
_PIXELS_LOST = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


class BadImageError(Exception):
    """This error has a cause and a fix. Whoever knows the file and the row turns it into a DataError."""


def damaged_image(kind: str, cause: object) -> BadImageError:
    """Return the error for a file of the format `kind` that does not decode."""
    return BadImageError(f"the {kind} image is truncated or damaged ({cause}). Restore it from its source.")


@dataclass(frozen=True)
class Decoding:
    """A decoding says what every image of a field must become.

    `shape` is (height, width) or (height, width, channels), where None stands for any size.
    """

    shape: tuple[int | None, ...] = (None, None, 3)
    dtype: DType = UINT8
    # Whether colours are converted to 8 bits and to the channels of `shape`, rather than left as they are stored.
    convert: bool = True
    exif: bool = False
    fast_jpeg: bool = False
    max_pixels: int = MAX_PIXELS

    @property
    def channels(self) -> int | None:
        return self.shape[2] if len(self.shape) == 3 else 1

    def for_any_size(self) -> Decoding:
        """Return the same conversion of colours, whatever an image's height and width and however fast it is."""
        return dataclasses.replace(self, shape=(None, None, *self.shape[2:]), fast_jpeg=False)

    def check_pixels(self, height: int, width: int) -> None:
        """Raise BadImageError if an image of this size is over the limit."""
        if height * width > self.max_pixels:
            raise BadImageError(
                f"the image has {width:,} x {height:,} pixels, over the limit of {self.max_pixels:,}. "
                f"If it is sound, pass max_pixels={height * width} when opening the data."
            )


def image_format(data: Bytes) -> str | None:
    """Return the one of `IMAGE_FORMATS` whose signature `data` starts with, or None."""
    match = _SIGNATURES.match(data.data)
    return match.lastgroup if match else None


def upright(pixels: Array, orientation: int) -> Array:
    """Return a view of the image as its EXIF orientation says that it is to be seen."""
    if orientation in TRANSPOSED:
        pixels = pixels.swapaxes(0, 1)
    if orientation in ROWS_REVERSED:
        pixels = pixels[::-1]
    return pixels[:, ::-1] if orientation in COLUMNS_REVERSED else pixels


def decode_jpeg(data: Bytes, colours: str, least: tuple[int, int], buffer: Bytes | None = None) -> Array | None:
    """Decode with simplejpeg, at the smallest scale that gives the height and width `least`, or in full for zeros.

    Raise BadImageError if pixels are lost, which Pillow passes over in silence. Return None for any other failure.
    """
    import simplejpeg  # type: ignore[import-untyped]

    try:
        pixels: Array = simplejpeg.decode_jpeg(data, colours, False, False, *least, 1, buffer)
    except ValueError as error:
        if any(words in str(error).lower() for words in _PIXELS_LOST):
            raise damaged_image("JPEG", error) from None
        return None
    return pixels
