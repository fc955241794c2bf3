"""Checks the pages of an Ogg file. libsndfile passes over a bad one, which moves all the later samples forward."""

from __future__ import annotations

import struct
import zlib
from typing import BinaryIO

from batchwell.codecs.sound.stored import BadSoundError, damaged_sound

# The signature with the version, the flags, the time, the stream, the number, the CRC, and the count of segments.
_PAGE = struct.Struct("<5sBqIIIB")
_SIGNATURE = b"OggS\0"
_LAST_PAGE_FLAG = 4
_CRC = slice(22, 26)
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def _crc(page: bytearray) -> int:
    """Return Ogg's CRC, which is zlib's with the bits in the other order and nothing inverted."""
    reversed_crc = zlib.crc32(page.translate(_BITS_REVERSED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(reversed_crc.to_bytes(4, "little").translate(_BITS_REVERSED), "big")


def check_pages(file: BinaryIO) -> None:
    """Raise BadSoundError unless the file is one stream whose pages are all there and intact."""
    file.seek(0)
    flags, count, first_stream = 0, 0, None
    while not flags & _LAST_PAGE_FLAG:
        page = bytearray(file.read(_PAGE.size))
        if len(page) < _PAGE.size or not page.startswith(_SIGNATURE):
            raise damaged_sound(f"its page {count:,} is missing")
        _, flags, _, stream, number, crc, segment_count = _PAGE.unpack(page)
        segments = file.read(segment_count)
        page += segments + file.read(sum(segments))
        page[_CRC] = bytes(4)
        if _crc(page) != crc:
            raise damaged_sound(f"its page {count:,} fails its checksum")
        if count == 0:
            first_stream = stream
        if stream != first_stream:
            break
        if number != count:
            raise damaged_sound(f"its page {count:,} is missing")
        count += 1
    if stream != first_stream or file.read(len(_SIGNATURE)) == _SIGNATURE:
        raise BadSoundError("the Ogg file holds several streams, of which only one would be read. Save each by itself.")
