"""Holds decoded frames as the codec left them, until a transform says which of their pixels it needs as RGB."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from batchwell._native.arrays import Array, Bytes, DType
from batchwell.codecs.decoding import UINT8, upright
from batchwell.codecs.encoded import Encoded
from batchwell.codecs.timed import Recording, RecordingDecoder
from batchwell.codecs.video.container import import_av
from batchwell.codecs.video.index import Appearance
from batchwell.io.context import ReadContext

# The top, left, bottom and right of some pixels.
Box: TypeAlias = tuple[int, int, int, int]

# The shares of red and blue in luma, and swscale's name, for the matrices as ITU-T H.273 numbers them.
_BT601 = 0.299, 0.114, "ITU601"
_MATRICES = {
    1: (0.2126, 0.0722, "ITU709"),
    4: (0.3, 0.11, "FCC"),
    7: (0.212, 0.087, "SMPTE240M"),
    9: (0.2627, 0.0593, "BT2020"),
}
_KERNEL_FORMATS = ("yuv420p", "yuvj420p")


def pixel_type(appearance: Appearance) -> tuple[DType, int]:
    """Return the type and the number of channels in which a video's frames are given."""
    return (np.dtype(np.uint16), 1) if appearance.is_depth else (UINT8, 3)


def blank_frames(count: int, appearance: Appearance, context: ReadContext) -> Array:
    """Return memory for some upright frames."""
    dtype, channels = pixel_type(appearance)
    return context.empty((count, *appearance.upright_size(), channels), dtype)


@functools.cache
def _factors(matrix: int, is_full_range: bool) -> tuple[int, ...]:
    """Return the conversion as `yuv_to_rgb` takes it. A video without a tag is taken for BT.601."""
    from batchwell.codecs.video.yuv_kernels import FACTOR_BITS

    red, blue, _ = _MATRICES.get(matrix, _BT601)
    luma, chroma, black = (1, 2, 0) if is_full_range else (255 / 219, 255 / 112, 16)
    in_red, in_blue, green = chroma * (1 - red), chroma * (1 - blue), 1 - red - blue
    factors = luma, in_red, -in_red * red / green, -in_blue * blue / green, in_blue, luma * (128 - black)
    return tuple(round(factor * (1 << FACTOR_BITS)) for factor in factors)


def _planes(frame: Any) -> list[Bytes]:
    return [np.ndarray((plane.height, plane.line_size), UINT8, plane) for plane in frame.planes]


def _by_kernel(frame: Any, appearance: Appearance, out: Array | None = None, box: Box | None = None) -> Array:
    """Convert at least a box of a frame as it is stored, into `out` if the kernel can write there."""
    from batchwell.codecs.video.yuv_kernels import PIXELS_AT_ONCE, yuv_to_rgb

    (height, width), planes = appearance[:2], _planes(frame)
    padding = max(width % 2, PIXELS_AT_ONCE - width)
    if padding:
        planes = [np.pad(plane, ((0, 0), (0, padding))) for plane in planes]
    pixels = np.empty((height, width + padding, 3), UINT8) if out is None or padding else out
    factors = _factors(appearance.matrix, appearance.is_full_range)
    yuv_to_rgb((*planes, pixels.reshape(height, -1)), factors, box or (0, 0, height, width))
    return pixels[:, :width] if padding else pixels


def _by_swscale(frame: Any, appearance: Appearance) -> Array:
    flags = import_av().video.reformatter.Interpolation
    pixels: Array = frame.to_ndarray(
        format="rgb24",
        src_colorspace=_MATRICES.get(appearance.matrix, _BT601)[2],
        src_color_range="JPEG" if appearance.is_full_range else "MPEG",
        dst_color_range="JPEG",
        interpolation=flags.POINT | flags.ACCURATE_RND | flags.FULL_CHR_H_INT,
        threads=1,
    )
    return pixels


def convert_frame(frame: Any, appearance: Appearance, out: Array, box: Box | None = None) -> None:
    """Write a frame into `out`, upright. Given a `box`, the rest may be left unwritten."""
    if appearance.is_depth:
        pixels = _planes(frame)[0].view(">u2" if appearance.pixel_format.endswith("be") else "<u2")[
            :, : appearance.width, None
        ]
    elif appearance.pixel_format in _KERNEL_FORMATS:
        pixels = (
            _by_kernel(frame, appearance, out, box) if appearance.orientation == 1 else _by_kernel(frame, appearance)
        )
    else:
        pixels = _by_swscale(frame, appearance)
    if pixels is not out:
        out[...] = upright(pixels, appearance.orientation)


@dataclass(frozen=True)
class _FrameDecoder(RecordingDecoder):
    def decode(self, samples: Sequence[Any], context: ReadContext) -> list[Array]:
        return [sample.pixels() for sample in samples]


class Frame(Encoded):
    """One frame that is decoded but not yet converted. It lives only within its batch."""

    __slots__ = ("_appearance", "_frame")
    decoder = _FrameDecoder("frame")

    def __init__(self, frame: Any, appearance: Appearance) -> None:
        self._frame, self._appearance = frame, appearance

    def size(self) -> tuple[int, int]:
        return self._appearance.upright_size()

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.size(), pixel_type(self._appearance)[1]

    def pixels(self, box: Box | None = None) -> Array:
        """Return an image of which at least the `box`, or else all, is written."""
        image = np.empty(self.shape, pixel_type(self._appearance)[0])
        convert_frame(self._frame, self._appearance, image, box)
        return image


class Clip(Recording):
    """Some frames that are decoded but not yet converted. It lives only within its batch."""

    __slots__ = ("_appearance", "_frames")
    decoder = RecordingDecoder("clip")

    def __init__(self, frames: Sequence[Any], appearance: Appearance) -> None:
        self._frames, self._appearance = frames, appearance

    def size(self) -> tuple[int, ...]:
        return len(self._frames), *self._appearance.upright_size()

    def frames(self) -> list[Frame]:
        return [Frame(frame, self._appearance) for frame in self._frames]

    def read(self, start: int, stop: int, context: ReadContext) -> Array:
        images = blank_frames(stop - start, self._appearance, context)
        for frame, image in zip(self._frames[start:stop], images, strict=True):
            convert_frame(frame, self._appearance, image)
        return images
