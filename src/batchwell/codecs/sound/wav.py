"""Reads the header of a WAV file, and its samples if they are plain integers or floats."""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass
from typing import BinaryIO, cast

import numpy as np

from batchwell._native.arrays import Array
from batchwell.codecs.sound.mp3 import read_mp3
from batchwell.codecs.sound.stored import StoredSound, as_signed, damaged_sound

_CHUNK, _FORMAT = struct.Struct("<4sI"), struct.Struct("<HHIIHH")
_FIRST_CHUNK, _MOST_CHUNKS = 12, 1024
_PCM, _FLOAT, _MP3, _EXTENSIBLE = 1, 3, 0x55, 0xFFFE
# An extensible format ends with a GUID, which is the real tag followed by these bytes.
_EXTENSIBLE_BYTES, _GUID_TAIL = 40, bytes.fromhex("000000001000800000aa00389b71")
_TYPES = {(_PCM, 1): "u1", (_PCM, 2): "<i2", (_PCM, 3): "V3", (_PCM, 4): "<i4", (_FLOAT, 4): "<f4", (_FLOAT, 8): "<f8"}
# A program that writes to a pipe cannot go back to fill in the size, and leaves one of these.
_UNKNOWN_SIZES = (0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000)


@dataclass(frozen=True)
class WavSound(StoredSound):
    """Interleaved samples of the type `stored_as`, from the byte `offset` on."""

    offset: int
    stored_as: str

    def read(self, file: BinaryIO, start: int, stop: int) -> Array:
        samples = np.empty((stop - start, self.channels), self.stored_as)
        file.seek(self.offset + start * self.channels * samples.itemsize)
        if cast(io.BufferedIOBase, file).readinto(samples.view(np.uint8).data) < samples.nbytes:
            raise damaged_sound("it has become shorter")
        match self.stored_as:
            case "u1":
                return as_signed(samples)
            case "V3":
                widened = np.zeros(samples.shape, [("low", "u1"), ("high", "V3")])
                widened["high"] = samples
                return widened.view("<i4")
            case "<f8":
                with np.errstate(over="ignore", invalid="ignore"):
                    return samples.astype(np.float32)
        return samples


def _find_chunks(file: BinaryIO) -> tuple[bytes, int, int]:
    """Return the format chunk, and the offset and the declared size of the samples."""
    position, description = _FIRST_CHUNK, b""
    for _ in range(_MOST_CHUNKS):
        file.seek(position)
        if len(head := file.read(_CHUNK.size)) < _CHUNK.size:
            break
        name, size = _CHUNK.unpack(head)
        if name == b"data" and len(description) >= _FORMAT.size:
            return description, position + _CHUNK.size, size
        if name == b"fmt ":
            description = file.read(min(size, _EXTENSIBLE_BYTES))
        position += _CHUNK.size + size + size % 2
    raise damaged_sound("it has no format chunk followed by a data chunk")


def _is_last_chunk_empty(file: BinaryIO, offset: int, left: int) -> bool:
    """Tell a sound of no samples from one whose recorder stopped before it could write their size."""
    file.seek(offset)
    return not left or file.read(4) in (b"LIST", b"id3 ", b"ID3 ")


def read_wav(file: BinaryIO, file_size: int) -> StoredSound | None:
    """Describe a RIFF WAVE file. Return None if it is whole, but its samples need soundfile."""
    description, offset, size = _find_chunks(file)
    left = file_size - offset
    if (size > left and size in _UNKNOWN_SIZES) or (size == 0 and not _is_last_chunk_empty(file, offset, left)):
        size = left
    if size > left:
        raise damaged_sound(f"its header counts {size:,} bytes of samples, but {left:,} follow")
    tag, channels, rate, _, step_bytes, bits = _FORMAT.unpack_from(description)
    if tag == _EXTENSIBLE and description[26:] == _GUID_TAIL:
        tag = int.from_bytes(description[24:26], "little")
    if tag == _MP3:
        # libsndfile would guess its length from the bit rate.
        return read_mp3(file, offset, size)
    width = (bits + 7) // 8
    if (tag, width) not in _TYPES:
        return None
    if step_bytes != channels * width or not channels:
        raise damaged_sound(f"its header puts {channels:,} channel(s) of {bits} bits in {step_bytes:,} bytes")
    return WavSound(rate, channels, size // step_bytes, offset, _TYPES[tag, width])
