"""Every format through Pillow, which is also the reference for the faster paths."""

from __future__ import annotations

import contextlib
import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import (
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from batchwell._native.arrays import Array, Bytes
from batchwell.codecs import jpeg
from batchwell.codecs.decoding import BadImageError, Decoding, damaged
from batchwell.codecs.orientation import upright
from batchwell.codecs.signatures import FORMATS, format_of

# Named one by one, because `Image.open` also reaches plugins that run other programs, and has a global size limit.
_READERS: dict[str, type[ImageFile.ImageFile]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
    "GIF": GifImagePlugin.GifImageFile,
}
_MODES: dict[int | None, str] = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_ORIENTATION, _BITS_PER_SAMPLE, _PLANAR_CONFIGURATION = 274, 258, 284
_PNG_DEPTH, _PNG_COLOUR = 24, 25
_PNG_COLOUR_CHANNELS = {2: 3, 4: 2, 6: 4}


def _webp_size(head: bytes) -> tuple[int, int]:
    if head[12:16] == b"VP8X":
        return int.from_bytes(head[27:30], "little") + 1, int.from_bytes(head[24:27], "little") + 1
    if head[12:16] == b"VP8L":
        bits = int.from_bytes(head[21:25], "little")
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    return int.from_bytes(head[28:30], "little") & 0x3FFF, int.from_bytes(head[26:28], "little") & 0x3FFF


def _check_png_chunks(data: memoryview) -> None:
    """Pillow does not check the CRCs of pixel data, so it can return wrong pixels."""
    at, name = 8, b""
    while name != b"IEND":
        length, name = struct.unpack_from(">I4s", data, at) if at + 8 <= len(data) else (0, b"")
        end = at + 8 + length
        if end + 4 > len(data):
            raise damaged("PNG", "it ends before its last chunk")
        if zlib.crc32(data[at + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise damaged("PNG", f"the chunk at byte {at:,} fails its CRC")
        at = end + 4


def _refuse_short_reads(image: Any) -> None:
    """Many programs set Pillow's LOAD_TRUNCATED_IMAGES, under which missing rows would come back blank."""
    stream = image.fp

    def read(size: int) -> bytes:
        piece: bytes = stream.read(size)
        if not piece:
            raise OSError("the data ends before the last row")
        return piece

    image.load_read = read


@contextlib.contextmanager
def _opened(data: Bytes, decoding: Decoding) -> Iterator[ImageFile.ImageFile]:
    """The image with only its header read. Whatever fails within the block becomes a BadImageError."""
    kind = format_of(data)
    if kind is None:
        found = f"it starts with {data[:16].tobytes()!r}" if len(data) else "it is empty"
        raise BadImageError(f"not an image ({', '.join(FORMATS)}): {found}. Replace it or leave it out.")
    try:
        if kind == "WebP":
            # Its reader allocates the canvas on opening.
            decoding.check_pixels(*_webp_size(data[:30].tobytes()))
        elif kind == "PNG":
            _check_png_chunks(data.data)
        with _READERS[kind](io.BytesIO(data.data)) as image:
            decoding.check_pixels(image.height, image.width)
            # These two are known to be whole by now, and read in ways of their own.
            if kind not in ("PNG", "WebP"):
                _refuse_short_reads(image)
            yield image
    except BadImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise BadImageError(f"{error} For {kind}, raise PIL.Image.MAX_IMAGE_PIXELS as well as max_pixels=.") from error
    except Exception as error:
        # Pillow's parsers raise most built-in exceptions, SyntaxError included.
        raise damaged(kind, str(error) or type(error).__name__) from error


def _orientation(image: ImageFile.ImageFile, decoding: Decoding) -> int:
    # Pillow turns a TIFF itself.
    if not decoding.exif or image.format == "TIFF":
        return 1
    try:
        tag = image.getexif().get(_ORIENTATION, 1)
    except (SyntaxError, ValueError, struct.error, UserWarning):
        return 1
    return int(tag) if tag in range(1, 9) else 1


def probe(data: Bytes, decoding: Decoding) -> tuple[int, int, int]:
    """The height and width as stored, and the EXIF orientation that is to be applied."""
    with _opened(data, decoding) as image:
        return image.height, image.width, _orientation(image, decoding)


def _deep_colour(image: ImageFile.ImageFile, data: Bytes) -> Array | None:
    """The values of a 16-bit image with several channels, of which Pillow keeps only 8 bits."""
    if image.format == "PNG" and data[_PNG_DEPTH] == 16 and data[_PNG_COLOUR] in _PNG_COLOUR_CHANNELS:
        import imagecodecs

        # A transparent colour would add a channel.
        pixels: Array = imagecodecs.png_decode(data.tobytes())[..., : _PNG_COLOUR_CHANNELS[int(data[_PNG_COLOUR])]]
        return pixels
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.tag_v2.get(_BITS_PER_SAMPLE, ())[:2] == (16, 16):
        import imagecodecs

        pixels = imagecodecs.tiff_decode(data.tobytes())
        if image.tag_v2.get(_PLANAR_CONFIGURATION) == 2:
            pixels = np.moveaxis(pixels, 0, -1)
        return upright(pixels, image.tag_v2.get(_ORIENTATION, 1))
    return None


def _converted(image: Image.Image, channels: int | None) -> Image.Image:
    mode = _MODES[channels]
    if image.mode.startswith("I;16"):
        # Pillow clips 16-bit grey. The high byte is what it keeps of 16-bit colour.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise BadImageError(
            "the image holds signed, 32-bit or float values, which have no set range to scale to 8 bits. "
            "Open the data with mode='unchanged'."
        )
    if "A" not in mode:
        # It makes no difference to the colours, but Pillow warns of it.
        image.info.pop("transparency", None)
    return image if image.mode == mode else image.convert(mode)


def decode(data: Bytes, decoding: Decoding) -> Array:
    """The first frame, as stored or converted. It may be read-only, strided or of either byte order."""
    with _opened(data, decoding) as image:
        if not decoding.convert and (deep := _deep_colour(image, data)) is not None:
            return deep
        if image.format == "JPEG":
            jpeg.check(data, image.mode == "CMYK")
        image.load()
        pixels = np.asarray(_converted(image, decoding.channels) if decoding.convert else image)
        return np.minimum(pixels.view(np.uint8), 1) if pixels.dtype == bool else pixels


def to_grey(rgb: Array) -> Array:
    return np.asarray(Image.fromarray(rgb).convert("L"))
