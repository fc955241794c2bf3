"""Defines the sound as a file stores it, which every container gives in the same way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

import numpy as np

from batchwell._native.arrays import Array

_MOST_RATE, _MOST_CHANNELS = 1 << 22, 1 << 10
# What is decoded at once takes at most 4 GiB as float32.
MOST_VALUES = 1 << 30


class BadSoundError(Exception):
    """A cause and a fix. Whoever knows the file and the row turns it into a DataError."""


def damaged_sound(cause: object) -> BadSoundError:
    """Return the error for a file that does not decode."""
    return BadSoundError(f"the sound is truncated or damaged ({cause}). Restore it from its source.")


def as_signed(samples: Array) -> Array:
    """Return unsigned samples of 8 bits as int16."""
    return (samples.astype(np.int16) - 128) << 8


def check_size(length: int, channels: int) -> None:
    """Refuse to decode more at once than the limit."""
    if length * channels > MOST_VALUES:
        raise BadSoundError(
            f"{length:,} samples of {channels} channel(s) are over the limit of {MOST_VALUES:,} values at once. Take "
            "parts of a WAV, FLAC, Ogg or MP3 file with windows() or RandomClip, or cut the file."
        )


@dataclass(frozen=True)
class StoredSound(ABC):
    """What is known of a file before it is decoded. It holds no descriptor, and threads may share it."""

    # Whether a span costs about its own length to decode, and not that of the whole file.
    seeks: ClassVar[bool] = True

    rate: int
    channels: int
    length: int

    def __post_init__(self) -> None:
        if not (0 < self.rate <= _MOST_RATE and 0 < self.channels <= _MOST_CHANNELS):
            raise damaged_sound(f"its header gives {self.channels:,} channel(s) at {self.rate:,} Hz")

    @abstractmethod
    def read(self, file: BinaryIO, start: int, stop: int) -> Array:
        """Return exactly these samples, of which there are some, as an array of (samples, channels).

        The type is int16, int32 or float32. Integers span their type's whole range.
        """
