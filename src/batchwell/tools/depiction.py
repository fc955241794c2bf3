"""Decides how a field is shown in a preview, and arranges its samples for that."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.field import PICTURE_KINDS, Field
from batchwell.tools.roles import holds_edges

_MOST_WRITTEN_VALUES = 8
_MOST_LINES = 8
# An array this many times longer than wide is a signal, not a picture.
_SIGNAL_ASPECT = 4
# A window shows this many of its frames, and may have this many lines in its plot.
MOST_FRAMES, _MOST_WINDOW_LINES = 5, 16
_SPECTRA, _SPECTRUM_SAMPLES = 256, 512


class Style(enum.Enum):
    """A way to show a field, which fixes the shape of its samples."""

    CAPTION = enum.auto()
    IMAGE = enum.auto()  # samples are (height, width, 1 or 3)
    MASK = enum.auto()  # (height, width) of labels, or (height, width, 3) of colours
    HEAT_MAP = enum.auto()  # (height, width)
    PLOT = enum.auto()  # (lines, time)
    GRAPH = enum.auto()  # (edges, 2)
    BOXES = enum.auto()  # (boxes, 4)
    KEYPOINTS = enum.auto()  # (points, 2), of those that are visible


@dataclass(frozen=True)
class Depiction:
    """One field's samples, arranged for the style in which they are shown."""

    name: str
    style: Style
    samples: Sequence[Any]
    classes: tuple[str, ...] | None = None
    # Each sample has this many frames or slices side by side.
    frames: int = 1


def is_tags(samples: Sequence[Array], classes: Sequence[str] | None) -> bool:
    """Tell whether each sample says of every class if it applies."""
    if not all(isinstance(sample, np.ndarray) and sample.dtype.kind in "biuf" for sample in samples):
        return False
    shapes = {np.squeeze(sample).shape for sample in samples}
    if len(shapes) > 1 or len(shape := shapes.pop()) != 1:
        return False
    values = np.array([sample.ravel() for sample in samples])
    if classes:
        return shape == (len(classes),) and bool(((values >= 0) & (values <= 1)).all())
    # A binary signal has about as many ones as zeros.
    return bool(np.isin(values, (0, 1)).all() and values.sum(axis=1).mean() <= min(_MOST_WRITTEN_VALUES, shape[0] / 2))


def _implied_axes(field: Field, sample: Array) -> str | None:
    """Return the axes of a field that is, or looks like, an image. Other letters than h, w and c are frames.

    Unlike the transforms, which refuse a doubtful shape, a preview guesses, and tells images from signals.
    """
    if field.axes and len(field.axes) == sample.ndim:
        return field.axes if {"h", "w"} <= set(field.axes) else None
    shape = sample.shape
    if len(shape) >= 3:
        # Where both ends could be the channels, the shorter is.
        for axes in ("hwc", "chw") if shape[-1] <= shape[-3] else ("chw", "hwc"):
            sizes = dict(zip(axes, shape[-3:], strict=True))
            channels, side = sizes["c"], min(sizes["h"], sizes["w"])
            if field.kind or (channels in (1, 3, 4) and side > _MOST_LINES / 2) or side > channels > 1:
                return axes.rjust(len(shape), "x")
    if len(shape) >= 2 and field.kind:
        return "hw"
    is_picture = len(shape) == 2 and sample.dtype.kind in "biu" and min(shape) * _SIGNAL_ASPECT > max(shape)
    return "hw" if is_picture else None


def _as_hwc(sample: Array, axes: str, depth: int | None = None) -> Array:
    """Return the slice at `depth`, or else the middle slice or frame, with the axes height, width and channels."""
    index: list[slice | int] = []
    for letter, size in zip(axes, sample.shape, strict=True):
        if letter in "hwc":
            index.append(slice(None))
        else:
            index.append(depth if letter == "d" and depth is not None else size // 2)
    remaining = [letter for letter in axes if letter in "hwc"]
    image = sample[tuple(index)].transpose([remaining.index(letter) for letter in "hwc" if letter in remaining])
    return image if image.ndim == 3 else image[..., None]


def _views(sample: Array, axes: str, place: Mapping[str, int]) -> list[Array]:
    """Return some frames of a window, the three slices of a volume that meet at `place`, or else one image."""
    if axes.count("d") == 1:
        turns = {"d": "dhw", "h": "hdw", "w": "hwd"}
        return [
            _as_hwc(sample, axes.translate(str.maketrans("dhw", turn)), place.get(across))
            for across, turn in turns.items()
        ]
    if axes.count("t") == 1:
        axis = axes.index("t")
        steps = np.linspace(0, sample.shape[axis] - 1, min(sample.shape[axis], MOST_FRAMES)).round().astype(int)
        return [_as_hwc(sample.take(step, axis), axes.replace("t", "")) for step in steps]
    return [_as_hwc(sample, axes)]


def _strip(views: Sequence[Array]) -> Array:
    """Put images side by side, with a dark gap between them."""
    if len(views) == 1:
        return views[0]
    height, gap = max(map(len, views)), 1 + views[0].shape[1] // 32
    finite = [view[np.isfinite(view)] for view in views]
    dark = min((values.min() for values in finite if values.size), default=0)
    padded = [np.pad(view, ((0, height - len(view)), (0, gap), (0, 0)), constant_values=dark) for view in views]
    return np.concatenate(padded, axis=1)[:, :-gap]


def _as_mask(image: Array) -> Array:
    channels = image.shape[2]
    if channels == 1:
        labels: Array = np.rint(np.nan_to_num(image[..., 0].astype(np.float64)).clip(-1, 2**31)).astype(np.int64)
        # A binary mask may have been scaled with its image.
        return labels if labels.any() else (image[..., 0] > 0).astype(np.int64)
    if channels in (3, 4) and image.dtype == np.uint8 and image.max() > 1:
        return image[..., :3]
    return np.where(image.max(axis=2) > 0, image.argmax(axis=2) + 1, 0)


def _as_matrix(sample: Array, turned: bool) -> Array:
    while sample.ndim > 2:
        sample = sample[len(sample) // 2]
    return np.atleast_2d(sample.T if turned else sample)


def _spectrogram(sound: Array) -> Array:
    """Return the logarithm of the power in evenly spaced pieces of a sound, with the highest frequency on top."""
    mono = sound.reshape(len(sound), -1).mean(axis=1)
    pieces = np.lib.stride_tricks.sliding_window_view(np.pad(mono, _SPECTRUM_SAMPLES // 2), _SPECTRUM_SAMPLES)
    chosen = pieces[np.linspace(0, len(pieces) - 1, _SPECTRA).astype(int)]
    power = np.abs(np.fft.rfft(chosen * np.hanning(_SPECTRUM_SAMPLES))) ** 2
    logarithms: Array = np.log10(np.maximum(power, power.max() * 1e-8 + 1e-20))
    return logarithms.T[::-1]


def _depict_signal(name: str, samples: list[Array]) -> Depiction:
    largest = np.max([sample.shape for sample in samples], axis=0)
    long_axes = [axis for axis, size in enumerate(largest) if size > 1]
    samples = [sample.reshape([sample.shape[axis] for axis in long_axes]) for sample in samples]
    height, width = [1, *largest[long_axes]][-2:]
    # Time runs along the longer axis.
    is_signal = max(height, width) >= _SIGNAL_ASPECT * min(height, width)
    matrices = [_as_matrix(sample, is_signal and height > width) for sample in samples]
    return Depiction(name, Style.PLOT if is_signal and min(height, width) <= _MOST_LINES else Style.HEAT_MAP, matrices)


def _is_image_list(sample: object) -> bool:
    return isinstance(sample, list) and all(
        isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim in (2, 3) and image.size
        for image in sample
    )


def _depict_image_lists(name: str, samples: Sequence[list[Array]]) -> Depiction:
    """Show the first images of each list side by side. An empty list is one white pixel."""
    blank = np.full((1, 1), 255, np.uint8)
    lists = [[np.atleast_3d(image) for image in images[:MOST_FRAMES] or [blank]] for images in samples]
    strips = [_strip([image[..., [0, 1, 2] if image.shape[2] >= 3 else [0] * 3] for image in row]) for row in lists]
    return Depiction(name, Style.IMAGE, strips, frames=max(map(len, lists)))


def depict(
    name: str, field: Field, samples: Sequence[Any], places: Sequence[Mapping[str, int]] | None = None
) -> Depiction:
    """Decide how a field is shown, from its description and its samples. Volumes are sliced at their `places`."""
    caption = Depiction(name, Style.CAPTION, samples, field.classes)
    if all(map(_is_image_list, samples)) and any(samples):
        return _depict_image_lists(name, samples)
    numeric = all(isinstance(sample, np.ndarray) and sample.dtype.kind in "biufc" for sample in samples)
    if not numeric or len({sample.ndim for sample in samples}) > 1:
        return caption
    if field.kind == "boxes":
        return Depiction(name, Style.BOXES, samples)
    if holds_edges(name, field) and all(sample.ndim == 2 and 2 in sample.shape for sample in samples):
        are_rows = all(sample.shape[1] == 2 for sample in samples)
        return Depiction(name, Style.GRAPH, [sample if are_rows else sample.T for sample in samples])
    if field.kind == "keypoints":
        tables = [sample.reshape(-1, sample.shape[-1]) for sample in samples]
        return Depiction(name, Style.KEYPOINTS, [points[points[:, 2:].all(axis=1), :2] for points in tables])
    if name.endswith("_valid") and samples[0].dtype == bool and samples[0].ndim:
        return Depiction(name, Style.CAPTION, [f"{sample.sum():,} of {sample.size:,}" for sample in samples])
    largest = max(samples, key=np.size)
    is_image = field.kind in PICTURE_KINDS and largest.ndim >= 2 and largest.size > 0
    are_labels = is_tags(samples, field.classes) or (field.classes and np.squeeze(largest).ndim <= 1)
    if not is_image and (largest.size <= _MOST_WRITTEN_VALUES or are_labels):
        return caption
    # An empty sample is drawn as one blank value.
    blank = np.zeros((1,) * largest.ndim, largest.dtype)
    arrays = [sample if sample.size else blank for sample in samples]
    if largest.dtype.kind == "c":
        arrays = list(map(np.abs, arrays))
    if field.kind == "audio" and field.axes in ("t", "tc"):
        return Depiction(name, Style.HEAT_MAP, list(map(_spectrogram, arrays)))
    if field.axes in ("t", "tc", "ct") and len(field.axes) == largest.ndim:
        lines = [_as_matrix(sample, field.axes == "tc") for sample in arrays]
        return Depiction(name, Style.PLOT if max(map(len, lines)) <= _MOST_WINDOW_LINES else Style.HEAT_MAP, lines)
    axes = _implied_axes(field, largest)
    if axes is None:
        return _depict_signal(name, arrays)
    views = [_views(sample, axes, place) for sample, place in zip(arrays, places or [{}] * len(arrays), strict=True)]
    images = list(map(_strip, views))
    frames = max(map(len, views))
    if field.kind == "mask":
        return Depiction(name, Style.MASK, list(map(_as_mask, images)), frames=frames)
    images = [image[..., : 3 if image.shape[2] >= 3 else 1] for image in images]
    return Depiction(name, Style.IMAGE, images, frames=frames)
