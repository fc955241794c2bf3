"""Grey and colour JPEGs through simplejpeg, which gives Pillow's pixels without Pillow's copies."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Bytes
from batchwell.codecs.decoding import damaged

_SEGMENT = struct.Struct(">HH")
_FRAME = struct.Struct(">BHHB")
# Baseline, extended and progressive.
_USUAL_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)
_PASSED_OVER = frozenset((0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)))
_MOST_SEGMENTS = 1000
# After these warnings libjpeg makes up pixels. Its others, such as for stray bytes between segments, are harmless.
_PIXELS_LOST = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


class Frame(NamedTuple):
    height: int
    width: int
    channels: int


def plain_frame(data: Bytes) -> Frame | None:
    """The frame header of an 8-bit grey or colour JPEG. None for anything else."""
    view = data.data
    if view[:2].tobytes() != b"\xff\xd8":
        return None
    at = 2
    try:
        for _ in range(_MOST_SEGMENTS):
            marker, length = _SEGMENT.unpack_from(view, at)
            if marker in _USUAL_FRAMES:
                bits, height, width, channels = _FRAME.unpack_from(view, at + 4)
                return Frame(height, width, channels) if bits == 8 and channels in (1, 3) and height * width else None
            if marker not in _PASSED_OVER:
                break
            at += 2 + length
    except struct.error:
        pass
    return None


def _decode(data: Bytes, colours: str, least_height: int, least_width: int, buffer: Bytes | None) -> Array | None:
    import simplejpeg  # type: ignore[import-untyped]

    try:
        pixels: Array = simplejpeg.decode_jpeg(data, colours, False, False, least_height, least_width, 1, buffer)
    except ValueError as error:
        if any(words in str(error).lower() for words in _PIXELS_LOST):
            raise damaged("JPEG", error) from None
        return None
    return pixels


def decode(data: Bytes, frame: Frame, channels: int, shrink: int) -> Array | None:
    """Decode to 1 or 3 channels, `shrink` (1, 2, 4 or 8) times smaller. None leaves the image to Pillow."""
    height, width = -(-frame.height // shrink), -(-frame.width // shrink)
    least = (height, width) if shrink > 1 else (0, 0)
    # Given a buffer, the decoder cannot allocate more than the header that was checked asks for.
    pixels = _decode(data, "RGB" if channels == 3 else "GRAY", *least, np.empty(height * width * channels, np.uint8))
    return pixels if pixels is not None and pixels.shape == (height, width, channels) else None


def check(data: Bytes, cmyk: bool) -> None:
    """Raise if pixels are lost, which Pillow passes over in silence. Decodes at the smallest scale."""
    _decode(data, "CMYK" if cmyk else "GRAY", 1, 1, None)
