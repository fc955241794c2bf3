"""Decodes every image format through Pillow, which is also the reference for the faster decoders."""

from __future__ import annotations

import contextlib
import io
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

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
from batchwell.codecs.decoding import (
    IMAGE_FORMATS,
    BadImageError,
    Decoding,
    damaged_image,
    decode_jpeg,
    image_format,
    upright,
)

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
# These are TIFF tags.
_ORIENTATION, _BITS_PER_SAMPLE, _PLANAR_CONFIGURATION = 274, 258, 284
# These are places in a PNG file.
_PNG_DEPTH, _PNG_COLOUR = 24, 25
_PNG_COLOUR_CHANNELS = {2: 3, 4: 2, 6: 4}


def _webp_size(data: Bytes) -> tuple[int, int]:
    head = data[:30].tobytes()
    if head[12:16] == b"VP8X":
        return int.from_bytes(head[27:30], "little") + 1, int.from_bytes(head[24:27], "little") + 1
    if head[12:16] == b"VP8L":
        bits = int.from_bytes(head[21:25], "little")
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    return int.from_bytes(head[28:30], "little") & 0x3FFF, int.from_bytes(head[26:28], "little") & 0x3FFF


def _check_png_chunks(data: memoryview) -> None:
    """Check every chunk's CRC. Pillow skips those of the pixel data, so it can return wrong pixels."""
    at, name = 8, b""
    while name != b"IEND":
        length, name = struct.unpack_from(">I4s", data, at) if at + 8 <= len(data) else (0, b"")
        end = at + 8 + length
        if end + 4 > len(data):
            raise damaged_image("PNG", "it ends before its last chunk")
        if zlib.crc32(data[at + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise damaged_image("PNG", f"the chunk at byte {at:,} fails its CRC")
        at = end + 4


def _refuse_short_reads(image: ImageFile.ImageFile, stream: BinaryIO) -> None:
    """Make missing rows an error. Many programs set LOAD_TRUNCATED_IMAGES, under which they would come back blank."""

    def read(size: int) -> bytes:
        piece = stream.read(size)
        if not piece:
            raise OSError("the data ends before the last row")
        return piece

    image.load_read = read  # type: ignore[attr-defined]


@contextlib.contextmanager
def _opened(data: Bytes, decoding: Decoding, file: BinaryIO | None = None) -> Iterator[ImageFile.ImageFile]:
    """Give the image with only its header read. Whatever fails within the block becomes a BadImageError."""
    kind = image_format(data)
    if kind is None:
        found = f"it starts with {data[:16].tobytes()!r}" if len(data) else "it is empty"
        raise BadImageError(f"not an image ({', '.join(IMAGE_FORMATS)}): {found}. Replace it or leave it out.")
    try:
        if kind == "WebP":
            # Its reader allocates the canvas on opening.
            decoding.check_pixels(*_webp_size(data))
        elif kind == "PNG" and file is None:
            _check_png_chunks(data.data)
        stream = file or io.BytesIO(data.data)
        with _READERS[kind](stream) as image:
            decoding.check_pixels(image.height, image.width)
            # These two are known to be whole by now, and read in ways of their own.
            if kind not in ("PNG", "WebP"):
                _refuse_short_reads(image, stream)
            yield image
    except BadImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise BadImageError(f"{error} For {kind}, raise PIL.Image.MAX_IMAGE_PIXELS as well as max_pixels=.") from error
    except Exception as error:
        # Pillow's parsers raise most built-in exceptions, SyntaxError included.
        raise damaged_image(kind, str(error) or type(error).__name__) from error


def _orientation(image: ImageFile.ImageFile, decoding: Decoding) -> int:
    # Pillow turns a TIFF itself.
    if not decoding.exif or image.format == "TIFF":
        return 1
    try:
        tag = image.getexif().get(_ORIENTATION, 1)
    except (SyntaxError, ValueError, struct.error, UserWarning):
        return 1
    return int(tag) if tag in range(1, 9) else 1


def probe(data: Bytes, decoding: Decoding, file: BinaryIO | None = None) -> tuple[int, int, int]:
    """Return the height and width as stored, and the EXIF orientation that is to be applied.

    With `file`, `data` is only its start, and no more is read of it than the answer needs.
    """
    if file is not None and not decoding.exif and image_format(data) == "WebP":
        # Its reader would take the whole file.
        height, width = _webp_size(data)
        decoding.check_pixels(height, width)
        return height, width, 1
    with _opened(data, decoding, file) as image:
        return image.height, image.width, _orientation(image, decoding)


def _deep_colour(image: ImageFile.ImageFile, data: Bytes) -> Array | None:
    """Return the values of a 16-bit image with several channels, of which Pillow keeps only 8 bits, or else None."""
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
    """Return the first frame, as stored or converted. It may be read-only, strided or of either byte order."""
    with _opened(data, decoding) as image:
        if not decoding.convert and (deep := _deep_colour(image, data)) is not None:
            return deep
        if image.format == "JPEG":
            # Only the check for lost pixels is wanted, so the scale is the smallest.
            decode_jpeg(data, "CMYK" if image.mode == "CMYK" else "GRAY", (1, 1))
        image.load()
        pixels = np.asarray(_converted(image, decoding.channels) if decoding.convert else image)
        return np.minimum(pixels.view(np.uint8), 1) if pixels.dtype == bool else pixels


def to_grey(rgb: Array) -> Array:
    """Convert colours to grey with Pillow's weights."""
    return np.asarray(Image.fromarray(rgb).convert("L"))
