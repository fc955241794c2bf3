"""Reads the size, orientation and contents of an image from its header. JPEG and PNG need no Pillow, which is slow."""

from __future__ import annotations

import contextlib
import os
import re
import struct
from typing import BinaryIO

from batchwell._native.arrays import Bytes
from batchwell.codecs.decoding import ORIENTATION_TAG, PNG_CHANNELS, Contents, Decoding, Header

# This much of a file usually holds its header.
HEAD_BYTES = 1 << 16

_JPEG_SEGMENT, _JPEG_FRAME = struct.Struct(">HH"), struct.Struct(">BHHB")
# The markers of baseline, extended and progressive frames.
_USUAL_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)
_METADATA, _SCAN = 0xFFE1, 0xFFDA
_PASSED_OVER = frozenset((0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0))) - {_METADATA}
_MOST_SEGMENTS = 1000
_EXIF_START, _XMP_START = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_HEADER = struct.Struct(">16sIIBBxxB")
_PNG_CHUNK, _SECOND_CHUNK = struct.Struct(">I4s"), 33
_PNG_METADATA = frozenset((b"eXIf", b"tEXt", b"zTXt", b"iTXt"))
_PNG_XMP = b"XML:com.adobe.xmp\0"
_PNG_EXIF_AS_TEXT = re.compile(rb"(?:Raw profile type )?exif\0")
_PNG_ORIENTED = re.compile(rb"eXIf|exif\0|tiff:Orientation")

_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_SHORT = 3
_UNKNOWN = 0


def _exif_orientation(block: memoryview) -> int | None:
    """Return the orientation in an EXIF block, which is laid out as a TIFF file, or None if it has none."""
    block = block[len(_EXIF_START) :] if block[: len(_EXIF_START)] == _EXIF_START else block
    order = "<" if block[:2].tobytes() == b"II" else ">"
    with contextlib.suppress(struct.error):
        (table,) = struct.unpack_from(order + "I", block, 4)
        (count,) = struct.unpack_from(order + "H", block, table)
        entries = block[table + 2 :][: 12 * count]
        for tag, kind, value in struct.iter_unpack(order + "HH4x4s", entries[: len(entries) // 12 * 12]):
            if tag == ORIENTATION_TAG:
                return int(struct.unpack_from(order + ("H" if kind == _SHORT else "I"), value)[0])
    return None


def _orientation(exif: memoryview | None, xmp: memoryview | None) -> int:
    """Return the orientation as Pillow finds it: in EXIF, or else in XMP. An invalid one is ignored."""
    tag = _exif_orientation(exif) if exif else None
    if tag is None and xmp and (match := _XMP_ORIENTATION.search(xmp)):
        tag = int(match[1])
    return tag if tag and tag <= 8 else 1


def _jpeg_header(view: memoryview, reads_orientation: bool) -> Header | None:
    """Return the header of an 8-bit grey or colour JPEG, or None for anything else."""
    offset, bits, height, width, channels = 2, 0, 0, 0, 0
    exif = xmp = None
    try:
        for _ in range(_MOST_SEGMENTS):
            marker, length = _JPEG_SEGMENT.unpack_from(view, offset)
            if marker in _PASSED_OVER:
                pass
            elif marker in _USUAL_FRAMES and not bits:
                bits, height, width, channels = _JPEG_FRAME.unpack_from(view, offset + 4)
            elif marker == _METADATA:
                body = view[offset + 4 : offset + 2 + length]
                if body[: len(_EXIF_START)] == _EXIF_START:
                    exif = exif or body
                elif body[: len(_XMP_START)] == _XMP_START:
                    xmp = body
            else:
                break
            offset += 2 + length
    except struct.error:
        return None
    if marker != _SCAN or bits != 8 or channels not in (1, 3) or not height * width:
        return None
    return Header(height, width, _orientation(exif, xmp) if reads_orientation and (exif or xmp) else 1, channels)


def _png_header(view: memoryview, reads_orientation: bool) -> Header | None:
    """Return the header of a PNG, or None for anything else. Its orientation is unknown if only Pillow can read it."""
    if len(view) < _PNG_HEADER.size:
        return None
    start, width, height, depth, colour, interlaced = _PNG_HEADER.unpack_from(view)
    if start != _PNG_START or colour not in PNG_CHANNELS or not height * width:
        return None
    channels = PNG_CHANNELS[colour]
    contents = Contents("uint16", channels) if depth == 16 else None
    offset, last = _SECOND_CHUNK, len(view) - _PNG_CHUNK.size
    name, has_exif_as_text = b"", False
    exif = xmp = None
    while offset <= last and name != b"IEND":
        length, name = _PNG_CHUNK.unpack_from(view, offset)
        if name in _PNG_METADATA and reads_orientation:
            body = view[offset + 8 : offset + 8 + length]
            if name == b"eXIf":
                exif = body
            elif body[: len(_PNG_XMP)] == _PNG_XMP:
                xmp = body
            elif _PNG_EXIF_AS_TEXT.match(body):
                has_exif_as_text = True
        elif name == b"acTL" and int.from_bytes(view[offset + 8 : offset + 12]) > 1:
            contents = Contents.of_animation()
        offset += length + 12
    orientation = _UNKNOWN if has_exif_as_text and not exif else _orientation(exif, xmp)
    return Header(height, width, orientation, 0, channels if depth == 8 and not interlaced else 0, contents)


def _may_end_with_orientation(file: BinaryIO) -> bool:
    """Tell whether a PNG may have its orientation after its pixels, as some programs write it."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - HEAD_BYTES))
    tail = file.read(HEAD_BYTES)
    file.seek(0)
    return bool(_PNG_ORIENTED.search(tail))


def read_header(data: Bytes, decoding: Decoding, file: BinaryIO | None = None) -> Header:
    """Read the header, and check the size against the limit. With `file`, `data` is only its start."""
    view, reads_orientation = data.data, decoding.exif
    is_jpeg = view[:2].tobytes() == b"\xff\xd8"
    header = _jpeg_header(view, reads_orientation) if is_jpeg else _png_header(view, reads_orientation)
    if header is not None:
        decoding.check_pixels(header.height, header.width)
        is_cut = reads_orientation and not is_jpeg and len(view) >= HEAD_BYTES
        if header.orientation != _UNKNOWN and not (file and is_cut and _may_end_with_orientation(file)):
            return header
    from batchwell.codecs import pillow

    probed = pillow.probe(data, decoding, file)
    return probed if header is None else header._replace(orientation=probed.orientation)
