"""Tells the containers of sound apart, and gives any span of a sound at the rate and with the channels asked for."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from batchwell._native.arrays import Array, ceil_div
from batchwell.codecs.lfs import LFS_FIX, LFS_POINTER, LFS_SIGNATURE
from batchwell.codecs.sound import libraries, mp3
from batchwell.codecs.sound.stored import BadSoundError, StoredSound, check_size, damaged_sound
from batchwell.codecs.sound.wav import read_wav

_HEAD_BYTES = 64
_WAV = re.compile(rb"RIFF....WAVE", re.DOTALL)
_FOR_SOUNDFILE = re.compile(
    rb"(RIFF|RIFX|RF64)....WAVE|riff\x2e\x91\xcf\x11|fLaC[\0\x80]\0\0\x22|FORM....AIF[FC]|\.snd\0\0|caff\0\x01"
    rb"|NIST_1A\n|OggS\0\x02.{22}(\x01vorbis|OpusHead)",
    re.DOTALL,
)
_OTHER_SOUNDS = re.compile(rb"ID3[\x02-\x04]\0[\0\x10\x20\x40\x80\xc0][\0-\x7f]{4}|\0\0\0.ftypM4[AB] ", re.DOTALL)


def is_sound(head: bytes) -> bool:
    """Tell whether a file that starts with these bytes, 4,096 if it has so many, is one of sound."""
    return bool(_FOR_SOUNDFILE.match(head) or _OTHER_SOUNDS.match(head)) or mp3.starts_with_frames(head)


def inspect_sound(file: BinaryIO) -> StoredSound:
    """Describe the sound in a file, by its content. Raise BadSoundError if it has none, or is cut short."""
    size = file.seek(0, os.SEEK_END)
    if not size:
        raise damaged_sound("the file is empty")
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    if head.startswith(LFS_SIGNATURE):
        raise BadSoundError(f"this is {LFS_POINTER}. {LFS_FIX}.")
    if _WAV.match(head) and (wav := read_wav(file, size)):
        return wav
    if offset := mp3.tag_size(head):
        file.seek(offset)
        head = file.read(_HEAD_BYTES)
    if _FOR_SOUNDFILE.match(head):
        return libraries.inspect_with_soundfile(file, size)
    is_mp3 = offset or head.startswith(b"\xff")
    return (mp3.read_mp3(file, offset) if is_mp3 else None) or libraries.inspect_with_pyav(file, size)


def _mix(samples: Array, out: Array) -> None:
    """Fill `out` with the samples as floats. If it has one axis, it gets the mean of their channels."""
    scale = 1.0 if samples.dtype.kind == "f" else 2.0 ** (1 - 8 * samples.itemsize)
    if out.ndim > 1:
        with np.errstate(invalid="ignore"):
            np.multiply(samples, scale, out=out, dtype=np.float32)
    elif not samples.flags.c_contiguous:  # FFmpeg's decoders give one channel after another.
        samples.sum(axis=1, dtype=np.float32, out=out)
        out *= scale / samples.shape[1]
    else:
        from batchwell.codecs.sound.sound_kernels import mix_down

        mix_down(samples.reshape(-1), samples.shape[1], scale / samples.shape[1], out)


@dataclass(frozen=True)
class SoundDecoding:
    """What every sound of a field must become: float32 at `rate`, of one axis if `channels` is None."""

    rate: int
    channels: int | None = None
    # Whether a file may have another rate, and whether one of a single channel may be repeated in two.
    resamples: bool = False
    repeats_mono: bool = False

    def length_of(self, sound: StoredSound) -> int:
        """Return how many samples a sound gives. Raise BadSoundError if it does not fit the field."""
        if sound.rate != self.rate and not self.resamples:
            raise BadSoundError(
                f"the sound has {sound.rate:,} samples a second, but others have {self.rate:,}. To give them all one "
                f"rate, open the data with sample_rate={self.rate}."
            )
        if self.channels not in (None, sound.channels) and not (self.repeats_mono and sound.channels == 1):
            raise BadSoundError(
                f"the sound has {sound.channels} channel(s), but the field has {self.channels}. For the mean of each "
                "sound's channels, open the data with channels=1."
            )
        return ceil_div(sound.length * self.rate, sound.rate)

    def _padded(self, sound: StoredSound, file: BinaryIO, span: range) -> Array:
        """Return a span at the file's own rate, with zeros where it lies outside the sound."""
        check_size(len(span), sound.channels)
        out = np.empty(len(span) if self.channels is None else (len(span), self.channels), np.float32)
        start = max(span.start, 0)
        stop = min(span.stop, sound.length)
        out[: start - span.start] = out[stop - span.start :] = 0
        if start < stop:
            _mix(sound.read(file, start, stop), out[start - span.start : stop - span.start])
        return out

    def read(self, sound: StoredSound, file: BinaryIO, start: int, stop: int) -> Array:
        """Return some samples that exist. They are those of the whole sound, after it has been resampled."""
        span = range(start, stop)
        if sound.rate == self.rate or not span:
            return self._padded(sound, file, span)
        from batchwell.codecs.sound.resampling import resampler_for

        check_size(len(span), self.channels or 1)
        try:
            resampler = resampler_for(sound.rate, self.rate)
        except ValueError as error:
            raise BadSoundError(
                f"{sound.rate:,} Hz cannot be resampled to {self.rate:,} Hz, as {error}. Save the file at a usual "
                "rate, or pass another sample_rate=."
            ) from None
        inputs = self._padded(sound, file, resampler.inputs_for(span))
        if inputs.ndim == 1:
            return resampler.resample(inputs, span)
        return np.column_stack([resampler.resample(np.ascontiguousarray(plane), span) for plane in inputs.T])
