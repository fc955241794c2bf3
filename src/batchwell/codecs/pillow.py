"""Decodes every image format through Pillow, which is also the reference for the faster decoders."""

from __future__ import annotations

import contextlib
import io
import math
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
from batchwell.codecs.decoding import (
    IMAGE_FORMATS,
    MOST_COLOUR_BANDS,
    PNM_GAP,
    BadImageError,
    Decoding,
    Picture,
    damaged_image,
    decode_jpeg,
    image_format,
    needs_unchanged,
)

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
_ORIENTATION = 274
# These are places in a PNG file.
_PNG_DEPTH, _PNG_COLOUR = 24, 25
_PNG_COLOUR_CHANNELS = {2: 3, 4: 2, 6: 4}
# The groups are the kind, the width, the height and, unless it is a bitmap, the largest value.
_PNM_HEADER = re.compile(
    rb"P(?=([1-6]))(?:[14]|([2356]))%b([0-9]{1,10})%b([0-9]{1,10})(?(2)%b([0-9]{1,5}))(?:#[^\r\n]*+)?\s"
    % ((PNM_GAP,) * 3)
)
_PNM_COMMENT = re.compile(rb"#[^\r\n]*")
# A codestream starts with its far corner, its near corner, the number of bands and the first one's type.
_CODESTREAM_START, _CODESTREAM_HEADER = (
    re.compile(rb"(?:\A|jp2c(?:.{8})??)(?=\xff\x4f\xff\x51)", re.DOTALL),
    ">8x4I16xHB",
)
_UNSIGNED_8_BITS = 7


def _webp_size(data: Bytes) -> tuple[int, int]:
    head = data[:30].tobytes()
    if head[12:16] == b"VP8X":
        return int.from_bytes(head[27:30], "little") + 1, int.from_bytes(head[24:27], "little") + 1
    if head[12:16] == b"VP8L":
        bits = int.from_bytes(head[21:25], "little")
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    return int.from_bytes(head[28:30], "little") & 0x3FFF, int.from_bytes(head[26:28], "little") & 0x3FFF


def _pnm_samples(data: Bytes) -> tuple[Array, int, bytes]:
    """Return a PNM's samples as they are stored, the largest that it allows, and whatever follows them.

    Pillow scales the samples one by one in Python, and keeps only 8 bits of colour. A bitmap is True for white.
    """
    header = _PNM_HEADER.match(data.data)
    if header is None or not 0 < (largest := int(header[5] or 1)) < 1 << 16:
        raise ValueError("its header is not valid")
    kind, width, height, body = int(header[1]), int(header[3]), int(header[4]), data[header.end() :]
    shape = (height, width, 3) if kind in (3, 6) else (height, -(-width // 8) if kind == 4 else width)
    count, dtype = math.prod(shape), np.dtype(">u2" if largest > 255 else "u1")
    if kind >= 4:
        samples, rest = np.frombuffer(body.data, dtype, count), body[count * dtype.itemsize :].tobytes()
    else:
        text = _PNM_COMMENT.sub(b"", body.tobytes()).rstrip(b"\0")
        words = re.findall(rb"\S", text) if kind == 1 else text.split()
        samples, rest = np.fromiter(map(int, words), np.uint16, min(count, len(words))), b"".join(words[count:])
        if samples.max(initial=0) > largest:
            raise ValueError(f"it has values over {largest}")
    samples = samples.reshape(shape).astype(dtype.name)
    if kind == 4:
        samples = np.unpackbits(samples, axis=1, count=width)
    return samples == 0 if kind in (1, 4) else samples, largest, rest


def _codestream(data: Bytes, decoding: Decoding, is_whole: bool = True) -> tuple[int, int, int, int]:
    """Check a JPEG 2000, and return its height, its width, its number of bands and the code of their type."""
    start = _CODESTREAM_START.search(data.data)
    if start is None or len(data) < start.end() + struct.calcsize(_CODESTREAM_HEADER):
        raise damaged_image("JPEG2000", "it has no codestream")
    right, bottom, left, top, bands, type_code = struct.unpack_from(_CODESTREAM_HEADER, data.data, start.end())
    decoding.check_pixels(bottom - top, right - left, bands=bands)
    # Under LOAD_TRUNCATED_IMAGES, Pillow would give blank rows.
    if is_whole and b"\xff\xd9" not in data[start.end() :].tobytes():
        raise damaged_image("JPEG2000", "its codestream has no end")
    if decoding.convert and bands > MOST_COLOUR_BANDS:
        raise needs_unchanged(f"the image has {bands:,} bands, which do not convert to colour or grey")
    return bottom - top, right - left, bands, type_code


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
            sound = tiff.decode(data, decoding, leave_to_pillow=False)
            assert sound is not None
            raise needs_unchanged(
                f"the TIFF has {sound.channels:,} band(s) of {sound.pixels.dtype.name}, in a form that Pillow does not "
                "convert to colour or grey"
            ) from error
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
    kind = image_format(data)
    if kind == "TIFF" and not decoding.convert:
        from batchwell.codecs import tiff

        return *tiff.size(file or io.BytesIO(data.data), decoding), 1
    if kind == "JPEG2000":
        return *_codestream(data, decoding, file is None)[:2], 1
    if file is not None and not decoding.exif and kind == "WebP":
        # Its reader would take the whole file.
        height, width = _webp_size(data)
        decoding.check_pixels(height, width)
        return height, width, 1
    with _opened(data, decoding, file) as image:
        return image.height, image.width, _orientation(image, decoding)


def is_image(data: Bytes) -> bool:
    """Tell whether bytes that start like an image go on to make sense as one, which raw data does not."""
    try:
        if image_format(data) == "PNM":
            # Its header is short and could be any text, so the samples must fill the rest, up to any padding.
            samples, _, rest = _pnm_samples(data)
            return samples.size > 0 and not rest.rstrip(b"\0").strip()
        probe(data, Decoding(convert=False, max_pixels=1 << 128))
    except (BadImageError, ValueError, OverflowError):
        return False
    return True


def is_animated(data: Bytes, decoding: Decoding) -> bool:
    """Tell whether an image has several frames."""
    with _opened(data, decoding) as image:
        return bool(getattr(image, "is_animated", False))


def _jpeg2000(data: Bytes, decoding: Decoding) -> Picture | None:
    """Return the stored values of a JPEG 2000 that Pillow would shift, cut to 8 bits or refuse, or else None."""
    *_, bands, type_code = _codestream(data, decoding)
    if decoding.convert or (bands <= MOST_COLOUR_BANDS and type_code == _UNSIGNED_8_BITS):
        return None
    import imagecodecs

    try:
        return Picture(imagecodecs.jpeg2k_decode(data.tobytes(), planar=False))
    except (RuntimeError, ValueError) as error:
        raise damaged_image("JPEG2000", error) from error


def _scaled_pnm(samples: Array, largest: int) -> Image.Image:
    """Stretch a PNM's samples as Pillow does: deep grey to 16 bits, and all else to 8."""
    dtype = np.uint16 if largest > 255 and samples.ndim == 2 else np.uint8
    full = np.iinfo(dtype).max
    return Image.fromarray(
        samples if largest == full else np.rint(samples / largest * full).clip(0, full).astype(dtype)
    )


def _converted(image: Image.Image, channels: int | None) -> Image.Image:
    mode = _MODES[channels]
    if image.mode.startswith("I;16"):
        # Pillow clips 16-bit grey. The high byte is what it keeps of 16-bit colour.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise needs_unchanged(
            "the image holds signed, 32-bit or float values, which have no set range to scale to 8 bits"
        )
    if "A" not in mode:
        # It makes no difference to the colours, but Pillow warns of it.
        image.info.pop("transparency", None)
    return image if image.mode == mode else image.convert(mode)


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
            samples, largest, _ = _pnm_samples(data)
            if decoding.convert:
                return Picture(np.asarray(_converted(_scaled_pnm(samples, largest), decoding.channels)))
            return Picture(samples.view(np.uint8), one_bit=True) if samples.dtype == bool else Picture(samples)
        is_deep_colour = kind == "PNG" and data[_PNG_DEPTH] == 16 and data[_PNG_COLOUR] in _PNG_COLOUR_CHANNELS
        if is_deep_colour and not decoding.convert:
            import imagecodecs

            # Pillow keeps only 8 bits of these. A transparent colour would add a channel.
            return Picture(imagecodecs.png_decode(data.tobytes())[..., : _PNG_COLOUR_CHANNELS[int(data[_PNG_COLOUR])]])
        if kind == "JPEG":
            # Only the check for lost pixels is wanted, so the scale is the smallest.
            decode_jpeg(data, "CMYK" if image.mode == "CMYK" else "GRAY", (1, 1))
        image.load()
        if decoding.convert:
            return Picture(np.asarray(_converted(image, decoding.channels)))
        pixels = np.asarray(image)
        if pixels.dtype == bool:
            return Picture(np.minimum(pixels.view(np.uint8), 1), one_bit=True)
        return Picture(pixels, palette=image.getpalette() if image.mode == "P" else None)


def to_grey(rgb: Array) -> Array:
    """Convert colours to grey with Pillow's weights."""
    return np.asarray(Image.fromarray(rgb).convert("L"))
