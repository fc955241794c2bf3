"""Decodes every image format through Pillow, which is also the reference for the faster decoders."""

from __future__ import annotations

import contextlib
import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    ImageFile,
    Jpeg2KImagePlugin,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from batchwell._native.arrays import Array, Bytes
from batchwell.codecs import pnm
from batchwell.codecs.decoding import (
    IMAGE_FORMATS,
    MOST_COLOUR_BANDS,
    ORIENTATION_TAG,
    PNG_CHANNELS,
    BadImageError,
    Contents,
    Decoding,
    Header,
    Picture,
    damaged_image,
    decode_jpeg,
    image_format,
    needs_unchanged,
)
from batchwell.codecs.transparency import over_background

# Named one by one, because `Image.open` also reaches plugins that run other programs, and has a global size limit.
_READERS: dict[str, type[ImageFile.ImageFile]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "AVIF": AvifImagePlugin.AvifImageFile,
    "JPEG2000": Jpeg2KImagePlugin.Jpeg2KImageFile,
    "PNM": PpmImagePlugin.PpmImageFile,
}
_MODES: dict[int | None, str] = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# These bits of a TIFF's tag mark a page as a thumbnail or a mask.
_SUBFILE_TYPE, _NOT_THE_PICTURE = 254, 0b101
# These flags of an extended WebP announce EXIF or XMP, and an animation.
_WEBP_METADATA, _WEBP_ANIMATION = 0b1100, 0b10
# The configuration of an AVIF's codec lies among its first boxes, and has a flag for more than 8 bits.
_AVIF_BOXES = 4096
_DEEP_AVIF = re.compile(rb"\0\0\0.av1C\x81.[\x40-\x7f\xc0-\xff]", re.DOTALL)
# Offsets in a PNG file.
_PNG_DEPTH, _PNG_COLOUR = 24, 25
# A codestream starts with its far corner, its near corner, the number of bands and the first one's type.
_CODESTREAM_START = re.compile(rb"(?:\A|jp2c(?:.{8})??)(?=\xff\x4f\xff\x51)", re.DOTALL)
_CODESTREAM_HEADER = ">8x4I16xHB"
_UNSIGNED_8_BITS, _SIGNED = 7, 0x80
# Only these boxes say that a second or fourth band is alpha, or the black of CMYK.
_BANDS_DEFINED = re.compile(rb"cdef|colr\x01..\0\0\0\x0c", re.DOTALL)


def _webp_size(data: Bytes) -> tuple[int, int]:
    head = data[:30].tobytes()
    if head[12:16] == b"VP8X":
        return int.from_bytes(head[27:30], "little") + 1, int.from_bytes(head[24:27], "little") + 1
    if head[12:16] == b"VP8L":
        bits = int.from_bytes(head[21:25], "little")
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    return int.from_bytes(head[28:30], "little") & 0x3FFF, int.from_bytes(head[26:28], "little") & 0x3FFF


def _webp_start_suffices(data: Bytes, decoding: Decoding) -> bool:
    head = data[:21].tobytes()
    flags = int.from_bytes(head[20:]) if head[12:16] == b"VP8X" else 0
    return not (decoding.exif and flags & _WEBP_METADATA) and not (decoding.keeps_all and flags & _WEBP_ANIMATION)


def _codestream(data: Bytes, decoding: Decoding, is_whole: bool = True) -> Header:
    """Check a JPEG 2000, and return its header."""
    start = _CODESTREAM_START.search(data.data)
    if start is None or len(data) < start.end() + struct.calcsize(_CODESTREAM_HEADER):
        raise damaged_image("JPEG2000", "it has no codestream")
    right, bottom, left, top, bands, type_code = struct.unpack_from(_CODESTREAM_HEADER, data.data, start.end())
    decoding.check_pixels(bottom - top, right - left, bands=bands)
    # Under LOAD_TRUNCATED_IMAGES, Pillow would give blank rows.
    if is_whole and b"\xff\xd9" not in data[start.end() :].tobytes():
        raise damaged_image("JPEG2000", "its codestream has no end")
    if decoding.convert and not decoding.keeps_all and bands > MOST_COLOUR_BANDS:
        raise needs_unchanged(f"the image has {bands:,} bands, which do not convert to colour or grey")
    is_colour = bands in (1, 3) or (bands <= MOST_COLOUR_BANDS and _BANDS_DEFINED.search(data.data, 0, start.end()))
    if is_colour and type_code <= _UNSIGNED_8_BITS and (decoding.convert or type_code == _UNSIGNED_8_BITS):
        return Header(bottom - top, right - left)
    bits = (type_code & ~_SIGNED) + 1
    width = next((width for width in (8, 16) if bits <= width), 32)
    dtype = f"{'int' if type_code & _SIGNED else 'uint'}{width}"
    return Header(bottom - top, right - left, contents=Contents(dtype, bands))


def _check_png_chunks(data: memoryview) -> None:
    """Check every chunk's CRC. Pillow skips those of the pixel data, so it can return wrong pixels."""
    offset, name = 8, b""
    while name != b"IEND":
        length, name = struct.unpack_from(">I4s", data, offset) if offset + 8 <= len(data) else (0, b"")
        end = offset + 8 + length
        if end + 4 > len(data):
            raise damaged_image("PNG", "it ends before its last chunk")
        if zlib.crc32(data[offset + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise damaged_image("PNG", f"the chunk at byte {offset:,} fails its CRC")
        offset = end + 4


def _refuse_short_reads(image: ImageFile.ImageFile, stream: BinaryIO) -> None:
    """Make missing rows an error. Many programs set LOAD_TRUNCATED_IMAGES, under which they would come back blank."""

    def read(size: int) -> bytes:
        piece = stream.read(size)
        if not piece:
            raise OSError("the data ends before the last row")
        return piece

    image.load_read = read  # type: ignore[attr-defined]


def _skip_thumbnails(image: TiffImagePlugin.TiffImageFile) -> None:
    """Go to the first page that is the picture itself, if there is one."""
    try:
        while image.tag_v2.get(_SUBFILE_TYPE, 0) & _NOT_THE_PICTURE:
            image.seek(image.tell() + 1)
    except EOFError:
        image.seek(0)


@contextlib.contextmanager
def _opened(data: Bytes, decoding: Decoding, file: BinaryIO | None = None) -> Iterator[ImageFile.ImageFile]:
    """Give the image with only its header read. Whatever fails within the block becomes a BadImageError."""
    kind = image_format(data)
    if kind is None:
        cause = f"it starts with {data[:16].tobytes()!r}" if len(data) else "it is empty"
        raise BadImageError(f"not an image ({', '.join(IMAGE_FORMATS)}): {cause}. Replace it or leave it out.")
    try:
        if kind == "WebP":
            # Its reader allocates the canvas on opening.
            decoding.check_pixels(*_webp_size(data))
        elif kind == "PNG" and file is None:
            _check_png_chunks(data.data)
        stream = file or io.BytesIO(data.data)
        with _READERS[kind](stream) as image:
            if isinstance(image, TiffImagePlugin.TiffImageFile) and decoding.convert:
                _skip_thumbnails(image)
            decoding.check_pixels(image.height, image.width)
            # These are known to be whole by now, and read in ways of their own.
            if kind not in ("PNG", "WebP", "AVIF", "JPEG2000"):
                _refuse_short_reads(image, stream)
            yield image
    except BadImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise BadImageError(f"{error} For {kind}, raise PIL.Image.MAX_IMAGE_PIXELS as well as max_pixels=.") from error
    except Exception as error:
        if kind == "TIFF" and decoding.convert and file is None:
            from batchwell.codecs import tiff

            # This raises if the file really is damaged.
            picture = tiff.decode(data, decoding, leave_to_pillow=False)
            assert picture is not None
            raise needs_unchanged(
                f"the TIFF has {picture.channels:,} band(s) of {picture.pixels.dtype.name}, in a form that Pillow "
                "does not convert to colour or grey"
            ) from error
        # Pillow's parsers raise most built-in exceptions, SyntaxError included.
        raise damaged_image(kind, str(error) or type(error).__name__) from error


def _orientation(image: ImageFile.ImageFile, decoding: Decoding) -> int:
    # Pillow turns a TIFF itself.
    if not decoding.exif or image.format == "TIFF":
        return 1
    try:
        tag = image.getexif().get(ORIENTATION_TAG, 1)
    except (SyntaxError, ValueError, struct.error, UserWarning):
        return 1
    return int(tag) if tag in range(1, 9) else 1


def _contents(image: ImageFile.ImageFile, head: Bytes) -> Contents | None:
    if getattr(image, "is_animated", False):
        return Contents.of_animation()
    if _is_deep_avif(image, head):
        return Contents("uint16", len(image.getbands()))
    return pnm.contents(head)


def probe(data: Bytes, decoding: Decoding, file: BinaryIO | None = None) -> Header:
    """Return the header. With `file`, `data` is only its start, and no more is read of it than the answer needs."""
    kind = image_format(data)
    if kind == "TIFF" and (decoding.keeps_all or not decoding.convert):
        from batchwell.codecs import tiff

        return tiff.header(file or io.BytesIO(data.data), decoding)
    if kind == "JPEG2000":
        return _codestream(data, decoding, file is None)
    if kind == "WebP" and file and _webp_start_suffices(data, decoding):
        # Its reader would take the whole file.
        height, width = _webp_size(data)
        decoding.check_pixels(height, width)
        return Header(height, width)
    with _opened(data, decoding, file) as image:
        orientation = _orientation(image, decoding)
        contents = _contents(image, data) if decoding.keeps_all else None
        return Header(image.height, image.width, orientation, contents=contents)


def is_image(data: Bytes) -> bool:
    """Tell whether bytes that start like an image go on to make sense as one, which raw data does not."""
    try:
        if image_format(data) == "PNM":
            # Its header is short and could be any text, so the samples must fill the rest, up to any padding.
            samples, _, rest = pnm.read_samples(data)
            return samples.size > 0 and not rest.rstrip(b"\0").strip()
        probe(data, Decoding(convert=False, exif=False, max_pixels=1 << 128))
    except (BadImageError, ValueError, OverflowError):
        return False
    return True


def _jpeg2000(data: Bytes, decoding: Decoding) -> Picture | None:
    """Return the stored values of a JPEG 2000 that Pillow would shift, cut to 8 bits or refuse, or else None."""
    if _codestream(data, decoding).contents is None or decoding.convert:
        return None
    import imagecodecs

    try:
        return Picture(imagecodecs.jpeg2k_decode(data.tobytes(), planar=False))
    except (RuntimeError, ValueError) as error:
        raise damaged_image("JPEG2000", error) from error


def _converted(image: Image.Image, decoding: Decoding) -> Image.Image:
    mode = _MODES[decoding.channels]
    if image.mode.startswith("I;16"):
        # Pillow clips 16-bit grey. The high byte is what it keeps of 16-bit colour.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise needs_unchanged(
            "the image holds signed, 32-bit or float values, which have no set range to scale to 8 bits"
        )
    elif decoding.keeps_all and image.has_transparency_data:
        return over_background(image)
    if "A" not in mode:
        # It makes no difference to the colours, but Pillow warns of it.
        image.info.pop("transparency", None)
    return image if image.mode == mode else image.convert(mode)


def _is_deep_avif(image: ImageFile.ImageFile, head: Bytes) -> bool:
    return image.format == "AVIF" and bool(_DEEP_AVIF.search(head[:_AVIF_BOXES].data))


def _deep_colours(image: ImageFile.ImageFile, data: Bytes, decoding: Decoding) -> Array | None:
    """Return the values of a PNG or an AVIF of which Pillow keeps only 8 bits, or else None."""
    is_png = image.format == "PNG" and data[_PNG_DEPTH] == 16 and data[_PNG_COLOUR] != 0
    # A source may declare the 8 bits that Pillow gives of an AVIF.
    is_avif = _is_deep_avif(image, data) and not (decoding.is_declared and decoding.dtype == np.uint8)
    if not is_png and not is_avif:
        return None
    import imagecodecs

    if is_avif:
        return np.asarray(imagecodecs.avif_decode(data.tobytes(), index=0))
    # A transparent colour would add a channel.
    return np.asarray(imagecodecs.png_decode(data.tobytes())[..., : PNG_CHANNELS[int(data[_PNG_COLOUR])]])


def decode(data: Bytes, decoding: Decoding) -> Picture:
    """Return the first frame, or the pages of a TIFF that `decoding` asks for, as stored or converted."""
    kind = image_format(data)
    if kind == "TIFF" and not decoding.convert:
        from batchwell.codecs import tiff

        picture = tiff.decode(data, decoding)
        fits = picture and picture.pixels.dtype.name == decoding.dtype.name and picture.channels == decoding.channels
        if picture and (fits or not decoding.is_declared):
            return picture
    if kind == "JPEG2000" and (picture := _jpeg2000(data, decoding)) is not None:
        return picture
    with _opened(data, decoding) as image:
        if kind == "PNM":
            samples, largest, _ = pnm.read_samples(data)
            if decoding.convert:
                return Picture(np.asarray(_converted(pnm.scaled(samples, largest), decoding)))
            return Picture(samples.view(np.uint8), one_bit=True) if samples.dtype == bool else Picture(samples)
        if not decoding.convert and (deep := _deep_colours(image, data, decoding)) is not None:
            return Picture(deep)
        if kind == "JPEG":
            # Only the check for lost pixels is wanted, so the scale is the smallest.
            decode_jpeg(data, "CMYK" if image.mode == "CMYK" else "GRAY", (1, 1))
        image.load()
        if decoding.convert:
            return Picture(np.asarray(_converted(image, decoding)))
        pixels = np.asarray(image)
        if pixels.dtype == bool:
            return Picture(np.minimum(pixels.view(np.uint8), 1), one_bit=True)
        return Picture(pixels, palette=image.getpalette() if image.mode == "P" else None)


def to_grey(rgb: Array) -> Array:
    """Convert colours to grey with Pillow's weights."""
    return np.asarray(Image.fromarray(rgb).convert("L"))
