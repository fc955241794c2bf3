"""Says how a field's images are to be decoded, and holds what their decoders share. It imports none of them."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from batchwell._native.arrays import Array, Bytes, DType

MAX_PIXELS = 100_000_000
# The stacks of a field may differ in length.
ANY_PAGES = -1
UINT8: DType = np.dtype(np.uint8)

# A mask may have 1 or 255 for white, and may hold a palette's indices or several channels.
MaskTrait: TypeAlias = Literal["bits", "white", "palette", "channels"]
# An image with more bands than this counts towards the limit on pixels once for each.
MOST_COLOUR_BANDS = 4

# This parts the words of a PNM's header.
PNM_GAP = rb"(?:\s|#[^\r\n]*+[\r\n])++"
# These are strict enough that raw pixels are not taken for a file.
_SIGNATURES = re.compile(
    # The first segment is a table, a frame, application data or a comment.
    rb"(?P<JPEG>\xff\xd8\xff+[\xc0-\xcf\xdb\xdd\xe0-\xef\xfe])"
    rb"|(?P<PNG>\x89PNG\r\n\x1a\n)"
    rb"|(?P<WebP>RIFF....WEBPVP8[ LX])"
    # The second header starts with its own size.
    rb"|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<GIF>GIF8[79]a)"
    rb"|(?P<AVIF>\0\0\0.ftyp(?:avi[fs]|m[is]f1(?:....){1,16}?avi[fs]))"
    rb"|(?P<JPEG2000>\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51)"
    rb"|(?P<PNM>P[1-6]%b[0-9]+%b[0-9]+[\s#])" % (PNM_GAP, PNM_GAP),
    re.DOTALL,
)
IMAGE_FORMATS = tuple(_SIGNATURES.groupindex)
# The channels for each of a PNG's types of colour.
PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
ORIENTATION_TAG = 274
# In these EXIF orientations, rows and columns change places, and the rows or the columns are then in reverse.
TRANSPOSED, ROWS_REVERSED, COLUMNS_REVERSED = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)
# After these warnings libjpeg makes up pixels. Its others, such as for stray bytes between segments, are harmless.
_PIXELS_LOST = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


class BadImageError(Exception):
    """A cause and a fix. Whoever knows the file and the row turns it into a DataError."""


def needs_unchanged(cause: str) -> BadImageError:
    """Return the error for a sound file that cannot be converted to 8-bit colour or grey."""
    return BadImageError(f"{cause}. Open the data with mode='unchanged'.")


def damaged_image(kind: str, cause: object) -> BadImageError:
    """Return the error for a file of the format `kind` that does not decode."""
    return BadImageError(f"the {kind} image is truncated or damaged ({cause}). Restore it from its source.")


class Contents(NamedTuple):
    """What a file holds, if that is more than one ordinary 8-bit picture."""

    dtype: str
    channels: int
    pages: int = 1
    is_animated: bool = False

    @classmethod
    def of_animation(cls) -> Contents:
        return cls("uint8", 3, is_animated=True)

    def __str__(self) -> str:
        pages = f"{self.pages:,} pages with " if self.pages > 1 else ""
        return "several frames" if self.is_animated else f"{pages}{self.channels:,} band(s) of {self.dtype}"


class Header(NamedTuple):
    """What is known of an image before it is decoded. The height and width are as stored."""

    height: int
    width: int
    # The EXIF orientation that is still to be applied.
    orientation: int = 1
    # These are 0 unless the file is a plain JPEG or PNG, which has a faster decoder than Pillow's.
    jpeg_channels: int = 0
    png_channels: int = 0
    # It may be left out unless the decoding keeps all.
    contents: Contents | None = None

    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation in TRANSPOSED else (self.height, self.width)


class Picture(NamedTuple):
    """A decoded file. Its pixels may be read-only, strided or of either byte order."""

    # Several pages lie on a leading axis, and several channels on the last.
    pixels: Array
    pages: int = 1
    one_bit: bool = False
    # If the pixels are indices, this has the red, green and blue of each in turn.
    palette: list[int] | None = None

    @property
    def channels(self) -> int:
        return int(self.pixels.shape[-1]) if self.pixels.ndim == 3 + (self.pages > 1) else 1


@dataclass(frozen=True)
class Decoding:
    """What every image of a field must become.

    `shape` is (height, width) or (height, width, channels) for one page, where None stands for any size.
    """

    shape: tuple[int | None, ...] = (None, None, 3)
    dtype: DType = UINT8
    # Whether colours are converted to 8 bits and to the channels of `shape`, rather than left as they are stored.
    convert: bool = True
    exif: bool = True
    fast_jpeg: bool = False
    max_pixels: int = MAX_PIXELS
    # Every file must have this many pages, or ANY_PAGES. With None, the first page or frame of each is read.
    pages: int | None = None
    # For masks, these are the traits that the first ones showed. Other images have None.
    mask: tuple[MaskTrait, ...] | None = None
    # Whether the source states the type and channels, which a packed file may have taken from Pillow's reading.
    is_declared: bool = False
    # Whether images are turned without the user's word, which would also have said how their masks were drawn.
    exif_is_default: bool = dataclasses.field(default=False, compare=False, repr=False)

    @property
    def channels(self) -> int | None:
        return self.shape[2] if len(self.shape) == 3 else 1

    @property
    def keeps_all(self) -> bool:
        """Whether a file is an error if its depth, bands, pages or frames do not fit, and transparency must show."""
        return self.pages is not None

    @property
    def has_page_axis(self) -> bool:
        return self.pages not in (None, 1)

    @property
    def allows_fast_decoders(self) -> bool:
        """Whether a plain JPEG or PNG with the field's channels is sure to need no further check."""
        return self.dtype == UINT8 and self.pages in (None, 1) and "bits" not in (self.mask or ())

    @property
    def takes_any_palette(self) -> bool:
        """Whether a palette image's indices are wanted, whatever its colours."""
        return not self.convert and not {"white", "channels"}.intersection(self.mask or ())

    def for_any_size(self) -> Decoding:
        """Return the same conversion of colours, whatever an image's height and width and however fast it is."""
        shape = (None, None, *self.shape[2:])
        mask = None if self.mask is None else ()
        return dataclasses.replace(self, shape=shape, fast_jpeg=False, mask=mask, is_declared=False)

    def check_pixels(self, height: int, width: int, pages: int = 1, bands: int = 1) -> None:
        """Raise BadImageError if an image of this size is over the limit."""
        planes = pages * (bands if bands > MOST_COLOUR_BANDS else 1)
        if height * width * planes > self.max_pixels:
            each = f" in each of {planes:,} pages or bands" if planes > 1 else ""
            raise BadImageError(
                f"the image has {width:,} x {height:,} pixels{each}, over the limit of {self.max_pixels:,}. "
                f"If that is meant, pass max_pixels={height * width * planes} when opening the data."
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
