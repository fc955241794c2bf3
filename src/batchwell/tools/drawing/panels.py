"""Draws one field of each sample: an image, a mask, a heat map or a plot."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from batchwell._native.arrays import Array
from batchwell.tools.drawing.views import Style, View

HEIGHT = 160
GREY = (110, 110, 110)
_PALETTE = np.array(
    [
        (230, 25, 75), (0, 130, 200), (60, 180, 75), (245, 130, 48), (145, 30, 180), (0, 190, 190),
        (240, 50, 230), (170, 110, 40), (210, 200, 0), (0, 0, 160), (128, 0, 0), (250, 150, 180),
    ],
    np.uint8,
)  # fmt: skip
# From low to high, and rising in lightness.
_HEAT = np.array([(30, 10, 70), (60, 80, 140), (30, 145, 140), (95, 200, 100), (250, 230, 40)])
_NOT_FINITE = (255, 0, 255)
_MASK_OPACITY = 0.5
# Grey bytes that all stay below this would show as black.
_DARK = 32
_ROUNDING = 0.02
_RANGE_VALUES = 1 << 16
# Lines are drawn this many times too large, and smoothed by shrinking.
_OVERSAMPLING = 2


def _extent(samples: Sequence[Array], tail: float = 0.0) -> tuple[float, float]:
    """The range of the finite values, less `tail` percent at each end."""
    thinned = [sample.flat[:: sample.size // _RANGE_VALUES | 1 if tail else 1] for sample in samples]
    values = np.concatenate(thinned).astype(np.float64)
    values = values[np.isfinite(values)].clip(-1e300, 1e300)
    if not values.size:
        return 0.0, 1.0
    low, high = np.percentile(values, (tail, 100 - tail)).tolist()
    return (low, high) if low < high else (float(values.min()), float(values.max()))


def _image_range(samples: Sequence[Array]) -> tuple[float, float]:
    """The values that are black and white. They are the same for all samples, so that brightness can be compared."""
    low, high = _extent(samples, 0.1)
    if samples[0].dtype == np.uint8:
        return 0, high if samples[0].shape[2] == 1 and 0 < high < _DARK else 255
    return (0, 1) if low >= -_ROUNDING and high <= 1 + _ROUNDING and high > 1 / _DARK else (low, high)


def _shares(values: Array, low: float, high: float) -> Array:
    """From 0 at `low` to 1 at `high`."""
    finite = np.nan_to_num(values.astype(np.float64), nan=low).clip(low, high)
    return (finite - low) / (high - low) if high > low else np.full(values.shape, 0.5)


def _pixels(image: Array, low: float, high: float) -> Array:
    if image.dtype != np.uint8 or high != 255:
        bad = ~np.isfinite(image).all(axis=2, keepdims=True)
        image = np.where(bad, _NOT_FINITE, np.rint(255 * _shares(image, low, high))).astype(np.uint8)
    return np.broadcast_to(image, (*image.shape[:2], 3))


def _heat(matrix: Array, low: float, high: float) -> Array:
    shares, stops = _shares(matrix, low, high), np.linspace(0, 1, len(_HEAT))
    colours = np.stack([np.interp(shares, stops, channel) for channel in _HEAT.T], axis=2)
    return np.where(np.isfinite(matrix)[..., None], colours, _NOT_FINITE).astype(np.uint8)


def _scaled(pixels: Array, size: tuple[int, int], smooth: bool = True) -> Image.Image:
    """Enlarged pixels stay square, so that the picture shows no detail that the data lacks."""
    image = Image.fromarray(np.ascontiguousarray(pixels))
    smaller = (min(size[0], image.width), min(size[1], image.height))
    return (image.resize(smaller, Image.Resampling.BOX) if smooth else image).resize(size, Image.Resampling.NEAREST)


def _fitted(shape: tuple[int, ...], width: int) -> tuple[int, int]:
    scale = min(width / shape[1], HEIGHT / shape[0])
    return max(1, round(shape[1] * scale)), max(1, round(shape[0] * scale))


def with_mask(picture: Image.Image, mask: Array, opacity: float = _MASK_OPACITY) -> Image.Image:
    """Each label has its own colour. Label 0, or black, lets the picture through."""
    colours = mask if mask.ndim == 3 else _PALETTE[(mask - 1) % len(_PALETTE)]
    covered = np.atleast_3d(mask).any(axis=2)
    alpha = _scaled(np.where(covered, 255 * opacity, 0).astype(np.uint8), picture.size, smooth=False)
    return Image.composite(_scaled(colours, picture.size, smooth=False), picture, alpha)


def _plot(lines: Array, width: int) -> Image.Image:
    """Several lines lie one above the other, each on its own scale."""
    size = (width * _OVERSAMPLING, HEIGHT * _OVERSAMPLING)
    picture = Image.new("RGB", size, (247, 247, 247))
    draw, (low, high) = ImageDraw.Draw(picture), _extent([lines])
    lane, margin = 0.9 * size[1] / len(lines), 3 * _OVERSAMPLING
    starts = np.unique(np.linspace(0, lines.shape[1], size[0], endpoint=False).astype(np.int64))
    xs = np.linspace(0, size[0] - 1, len(starts))
    for number, line in enumerate(lines):
        for x in xs[np.logical_or.reduceat(~np.isfinite(line), starts)].tolist():
            draw.line([x, number * lane, x, (number + 1) * lane], _NOT_FINITE, _OVERSAMPLING)
        # Both extremes of each pixel's stretch are drawn, so that no spike is lost.
        heights = (number + 1) * lane - margin - _shares(line, *_extent([line])) * (lane - 2 * margin)
        ys = np.stack([np.minimum.reduceat(heights, starts), np.maximum.reduceat(heights, starts)], axis=1)
        points = np.stack([np.repeat(xs, 2), ys.ravel()], axis=1)
        draw.line(points.ravel().tolist(), tuple(_PALETTE[(number + 1) % len(_PALETTE)].tolist()), _OVERSAMPLING)
    picture = picture.reduce(_OVERSAMPLING)
    scale = f"{low:.3g} to {high:.3g}, {lines.shape[1]:,} steps"
    ImageDraw.Draw(picture).text((3, HEIGHT - 14), scale, GREY, ImageFont.load_default(10))
    return picture


def draw_panels(view: View) -> list[Image.Image]:
    """A picture of each sample, at most HEIGHT high."""
    samples = view.samples
    if view.style is Style.PLOT:
        return [_plot(lines, 3 * HEIGHT // 2) for lines in samples]
    aspect = float(np.median([sample.shape[1] / sample.shape[0] for sample in samples]))
    width = round(HEIGHT * min(max(aspect, 1), 1.5))
    if view.style is Style.HEAT_MAP:
        extent = _extent(samples, 0.1)
        return [_scaled(_heat(matrix, *extent), (width, HEIGHT)) for matrix in samples]
    if view.style is Style.MASK:
        return [with_mask(Image.new("RGB", _fitted(mask.shape, width)), mask, 1.0) for mask in samples]
    extent = _image_range(samples)
    return [_scaled(_pixels(image, *extent), _fitted(image.shape, width)) for image in samples]
