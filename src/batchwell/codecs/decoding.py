"""What a field asks of its decoders."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_PIXELS = 100_000_000
UINT8: np.dtype[Any] = np.dtype(np.uint8)


class BadImageError(Exception):
    """The cause and the fix. Whoever knows the file and the row turns it into a DataError."""


def damaged(kind: str, cause: object) -> BadImageError:
    return BadImageError(f"the {kind} image is truncated or damaged ({cause}). Restore it from its source.")


@dataclass(frozen=True)
class Decoding:
    """Every image must decode to `dtype` and `shape`: (height, width) or (height, width, channels), None for any."""

    shape: tuple[int | None, ...] = (None, None, 3)
    dtype: np.dtype[Any] = UINT8
    # Whether colours are converted to 8 bits and to the channels of `shape`, rather than left as they are stored.
    convert: bool = True
    exif: bool = False
    fast_jpeg: bool = False
    max_pixels: int = MAX_PIXELS

    @property
    def channels(self) -> int | None:
        return self.shape[2] if len(self.shape) == 3 else 1

    def for_any_size(self) -> Decoding:
        """Return the same conversion of colours, whatever an image's height and width and however fast it is."""
        return dataclasses.replace(self, shape=(None, None, *self.shape[2:]), fast_jpeg=False)

    def check_pixels(self, height: int, width: int) -> None:
        if height * width > self.max_pixels:
            raise BadImageError(
                f"the image has {width:,} x {height:,} pixels, over the limit of {self.max_pixels:,}. "
                f"If it is sound, pass max_pixels={height * width} when opening the data."
            )
