"""Finds the frames of an MP3 file, so that its length is exact and a span can be decoded alone.

Headers give no reliable length: without a Xing tag, libraries estimate it from the first frame's bit rate.
"""

from __future__ import annotations

import functools
import importlib.util
import re
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows, ceil_div
from batchwell.codecs.sound import libraries
from batchwell.codecs.sound.stored import BadSoundError, StoredSound, check_size, damaged_sound

# The rates for the two bits that tell MPEG-1, MPEG-2 and MPEG-2.5 apart, and the bit rates of the first and the others.
_RATES = {3: (44_100, 48_000, 32_000), 2: (22_050, 24_000, 16_000), 0: (11_025, 12_000, 8_000)}
_KILOBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_LOW_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MONO_MODE = 3
# A frame's audio data may start this far back, among that of earlier frames, which have up to this much of other data.
_RESERVOIR_BYTES, _FRAME_OVERHEAD = 511, 38
# The filters of a frame overlap with those of this many before it.
_OVERLAPPING_FRAMES = 2
_DECODER_DELAY = 529
_TRAILING_TAG = re.compile(rb"\0*(TAG|APETAGEX|LYRICS|\Z)")
_PADDING = re.compile(rb"\0*")


class _Frame(NamedTuple):
    size: int
    rate: int
    samples: int


@functools.cache
def _frame_kinds() -> dict[bytes, _Frame]:
    """Return what the first three bytes of a frame of Layer III say."""
    kinds = {}
    for version, rates in _RATES.items():
        samples, bit_rates = (1152, _KILOBITS) if version == 3 else (576, _LOW_KILOBITS)
        for third in range(0x10, 0xF0):
            if (rate_code := third >> 2 & 3) < len(rates):
                size = samples * 125 * bit_rates[(third >> 4) - 1] // rates[rate_code] + (third >> 1 & 1)
                for has_no_crc in (0, 1):
                    kinds[bytes([0xFF, 0xE2 | version << 3 | has_no_crc, third])] = _Frame(
                        size, rates[rate_code], samples
                    )
    return kinds


def tag_size(head: bytes) -> int:
    """Return the size of the ID3v2 tag that `head` starts with, or 0."""
    if len(head) < 10 or not head.startswith(b"ID3"):
        return 0
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[9:5:-1])) + (20 if head[5] & 0x10 else 10)


def starts_with_frames(head: bytes) -> bool:
    """Tell whether `head` starts with three frames of one rate, which other bytes seldom do by chance."""
    frames, position = list[_Frame](), 0
    while len(frames) < 3 and (frame := _frame_kinds().get(head[position : position + 3])):
        frames.append(frame)
        position += frame.size
    return len(frames) == 3 and len({frame.rate for frame in frames}) == 1


def _after_tags(data: bytes, position: int) -> int:
    while True:
        position = _PADDING.match(data, position).end()  # type: ignore[union-attr]
        if not (size := tag_size(data[position : position + 10])):
            return position
        position += size


class _Tag(NamedTuple):
    """What an encoder wrote in place of a first frame: the count of frames, and the samples that it added."""

    frames: int | None = None
    delay: int = 0
    padding: int = 0


def _encoder_tag(frame: bytes) -> _Tag | None:
    """Return the Xing, Info or VBRI tag that a first frame holds in place of sound."""
    is_mpeg_1, is_mono = frame[1] >> 3 & 3 == 3, frame[3] >> 6 == _MONO_MODE
    tag = frame[4 + ((17 if is_mono else 32) if is_mpeg_1 else (9 if is_mono else 17)) :]
    if not tag.startswith((b"Xing", b"Info")):
        return _Tag() if frame[36:40] == b"VBRI" else None
    # Each flag announces one of: the count of frames, that of bytes, a table for seeking, and the quality.
    flags = int.from_bytes(tag[4:8])
    lame = tag[8 + sum(size for bit, size in enumerate((4, 4, 100, 4)) if flags >> bit & 1) :]
    frames = (int.from_bytes(tag[8:12]) or None) if flags & 1 else None
    if not lame.startswith((b"LAME", b"Lavf", b"Lavc")):
        return _Tag(frames)
    delay, padding = divmod(int.from_bytes(lame[21:24]), 1 << 12)
    return _Tag(frames, delay + _DECODER_DELAY, max(padding - _DECODER_DELAY, 0))


@dataclass(frozen=True)
class Mp3Sound(StoredSound):
    """Frames of `frame_samples` each, from the bytes `starts` to `stops`. The first `delay` samples are dropped."""

    frame_samples: int
    starts: Rows
    stops: Rows
    delay: int

    def _whole(self, file: BinaryIO) -> Array:
        check_size(self.length, self.channels)
        samples = libraries.read_with_soundfile(file, 0, self.length + 1)
        if samples.shape != (self.length, self.channels):
            raise BadSoundError(
                f"the MP3 file has {self.length:,} samples, but soundfile reads {len(samples):,}. Install PyAV, which "
                "reads it exactly: pip install 'batchwell[video]'"
            )
        return samples

    def read(self, file: BinaryIO, start: int, stop: int) -> Array:
        if not has_pyav():
            return self._whole(file)[start:stop]
        first = max((start + self.delay) // self.frame_samples - _OVERLAPPING_FRAMES, 0)
        end, reservoir = ceil_div(stop + self.delay, self.frame_samples), 0
        while first and reservoir < _RESERVOIR_BYTES:
            first -= 1
            reservoir += max(int(self.stops[first] - self.starts[first]) - _FRAME_OVERHEAD, 1)
        # Tags lie between the frames of files that were joined.
        gaps = first + np.flatnonzero(self.starts[first + 1 : end] != self.stops[first : end - 1])
        runs = []
        for run_start, run_stop in zip(self.starts[[first, *gaps + 1]], self.stops[[*gaps, end - 1]], strict=True):
            file.seek(run_start)
            runs.append(file.read(run_stop - run_start))
        samples = libraries.decode_mp3_frames(b"".join(runs), self.rate, self.channels)
        if len(samples) != (end - first) * self.frame_samples:
            raise damaged_sound("some of its frames do not decode")
        return samples[start + self.delay - first * self.frame_samples :][: stop - start]


@functools.cache
def has_pyav() -> bool:
    """Tell whether PyAV is installed. Without it, soundfile decodes each MP3 whole."""
    return importlib.util.find_spec("av") is not None


def _walk(data: bytes, position: int) -> tuple[list[int], list[int], int]:
    """Return where each frame starts and stops, and where the first thing lies that is no frame and no ID3v2 tag."""
    kinds, starts, stops = _frame_kinds(), [], []
    while True:
        while frame := kinds.get(data[position : position + 3]):
            starts.append(position)
            stops.append(position := position + frame.size)
        if position >= len(data) or (following := _after_tags(data, position)) == position:
            return starts, stops, position
        position = following


def read_mp3(file: BinaryIO, offset: int, size: int = -1) -> Mp3Sound | None:
    """Describe a file that has frames of Layer III in the `size` bytes from `offset` on. Return None for any other."""
    file.seek(offset)
    data = file.read(size)
    starts, stops, end = _walk(data, 0)
    if not starts:
        return None
    if stops[-1] > len(data):
        raise damaged_sound("its last frame is cut short")
    first_frame = data[starts[0] : stops[0]]
    if tag := _encoder_tag(first_frame):
        del starts[0], stops[0]
    frames, delay, padding = tag or _Tag()
    # Some encoders count the frame of the tag.
    if (frames or 0) > len(starts) + 1:
        raise damaged_sound(f"its header counts {frames:,} frames, but {len(starts):,} follow it")
    if frames != len(starts):
        padding = 0
        if not _TRAILING_TAG.match(data, min(end, len(data))):
            raise damaged_sound(f"no frame starts at byte {offset + end:,}")
    if starts:
        first_frame = data[starts[0] : stops[0]]
    kind = _frame_kinds()[first_frame[:3]]
    channels = 1 if first_frame[3] >> 6 == _MONO_MODE else 2
    length = max(len(starts) * kind.samples - delay - padding, 0)
    return Mp3Sound(kind.rate, channels, length, kind.samples, np.add(starts, offset), np.add(stops, offset), delay)
