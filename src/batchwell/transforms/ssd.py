"""Defines the steps of SSD's augmentation (Liu and others, 2016). They stand in for torchvision's of the same names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import Array, Rows, offsets_of
from batchwell.errors import DataError
from batchwell.transforms import kernels as codes
from batchwell.transforms.arguments import (
    LARGEST,
    LARGEST_SQUARE_SIDE,
    Fill,
    check_limit,
    parse_count,
    parse_fill,
    parse_numbers,
    parse_probability,
    parse_range,
)
from batchwell.transforms.axes import resized
from batchwell.transforms.base import BindSite, EachField, FieldOp
from batchwell.transforms.edits import EditOp
from batchwell.transforms.image import ImageTransform
from batchwell.transforms.pixels import Move, Padded, Padding, moved_by
from batchwell.transforms.transform import Batch, BatchContext, Fields

_CHANNEL_ORDERS = 6
_MOST_ROUNDS, _MOST_TRIALS = 1 << 10, 1 << 10


class RandomPhotometricDistort(ImageTransform):
    """Change brightness, saturation, hue and the order of the channels, each with probability `p`.

    The contrast changes likewise, either before the saturation or after the hue.
    """

    random = changes_values = True

    def __init__(
        self,
        brightness: Sequence[float],
        contrast: Sequence[float],
        saturation: Sequence[float],
        hue: Sequence[float],
        p: float,
    ) -> None:
        self.brightness, self.contrast = parse_range("brightness", brightness), parse_range("contrast", contrast)
        self.saturation, self.hue = parse_range("saturation", saturation), parse_range("hue", hue)
        self.p = parse_probability(p)
        if min(*self.brightness, *self.contrast, *self.saturation) < 0 or max(map(abs, self.hue)) > 0.5:
            raise ValueError("The factors must not be negative, and hue must lie within -0.5..0.5 of a turn.")

    def bind_image(self, site: BindSite) -> FieldOp:
        changes = [codes.BRIGHTNESS, codes.CONTRAST, codes.SATURATION, codes.HUE, codes.PERMUTE_CHANNELS]
        least, most = np.transpose([self.brightness, self.contrast, self.saturation, self.hue, (0, _CHANNEL_ORDERS)])

        def plan(table: Array, context: BatchContext) -> Array:
            count = len(changes)
            chances, amounts, order = np.split(context.uniform(site.stream, 2 * count + 1), [count, 2 * count], axis=1)
            edits = np.empty((len(chances), count, codes.EDIT_SIZE))
            edits[..., 0] = np.where(chances < self.p, changes, codes.IDENTITY)
            edits[..., 1] = least + amounts * (most - least)
            is_contrast_late = order[:, 0] < 0.5
            edits[is_contrast_late, 1:4] = np.roll(edits[is_contrast_late, 1:4], -1, axis=1)
            return edits

        return EditOp(site, plan, warps=False, recolors=True)


@dataclass(frozen=True)
class _Window(Move):
    """A move that shows a window of each image. `windows(sizes, context)` gives their top, left, height and width."""

    windows: Callable[[Rows, BatchContext], Rows]
    padding: Padding | None = None
    crops = varies_size = True

    def apply(self, down: Rows, across: Rows, context: BatchContext) -> None:
        from batchwell.transforms.kernels import pixel_kernels as k

        windows = self.windows(np.stack([down[k.SIZE], across[k.SIZE]], axis=1), context)
        for axis, span in enumerate((down, across)):
            span[k.ORIGIN] += span[k.STEP] * windows[:, axis]
            span[k.SIZE] = windows[:, 2 + axis]


class RandomZoomOut(Padded):
    """With probability `p`, put the image at a random place on a canvas that is larger by a factor in `side_range`."""

    random, padding_mode = True, "constant"

    def __init__(self, fill: Fill | None, side_range: Sequence[float], p: float) -> None:
        self.fill = parse_fill(fill)
        self.side_range = parse_range("side_range", side_range)
        self.p = parse_probability(p)
        check_limit("side_range", self.side_range[1], LARGEST_SQUARE_SIDE)
        if self.side_range[0] < 1:
            raise ValueError(f"side_range must be factors from 1 upwards, not {side_range!r}.")

    def bind_image(self, site: BindSite) -> FieldOp:
        least, most = self.side_range

        def canvases(sizes: Rows, context: BatchContext) -> Rows:
            chances, zooms, places = np.split(context.uniform(site.stream, 4), [1, 2], axis=1)
            zoomed = np.floor(sizes * np.where(chances < self.p, least + zooms * (most - least), 1))
            if (is_huge := zoomed.prod(axis=1) > LARGEST).any():
                raise DataError(
                    f"Field {site.name!r}, row {context.rows[is_huge.argmax()]}: the image would be zoomed out to over "
                    f"{LARGEST:,} pixels. Give a smaller side_range, or resize first."
                )
            return np.hstack([-np.floor((zoomed - sizes) * places), zoomed]).astype(np.int64)

        return moved_by(site.field, resized(site.field, None, None), _Window(canvases, self._padding(site)))


class RandomIoUCrop(ImageTransform):
    """Crop where some box has its centre, and overlaps the crop by at least one of `options`. From 1, that is no crop.

    A box whose centre is cut off loses its area, for SanitizeBoundingBoxes to drop it.
    """

    random = per_plane = takes_complex = True

    def __init__(
        self,
        min_scale: float,
        max_scale: float,
        min_aspect_ratio: float,
        max_aspect_ratio: float,
        options: Sequence[float],
        trials: int,
    ) -> None:
        self.scale = parse_range("the scale", (min_scale, max_scale))
        self.ratio = parse_range("the aspect ratio", (min_aspect_ratio, max_aspect_ratio))
        self.options = parse_numbers("options", options)
        self.trials = parse_count("trials", trials, 1, _MOST_TRIALS)
        if min_scale < 0 or max_scale > 1:
            raise ValueError(f"The scale must be shares of the sides, from 0 to 1, not {self.scale}.")

    def bind_fields(self, fields: Fields, stream: str) -> EachField:
        boxes = [name for name, field in fields.items() if field.kind == "boxes"]
        if len(boxes) != 1:
            raise ValueError(f"RandomIoUCrop needs one field of boxes, but the key {tuple(fields)} has {len(boxes)}.")
        op = super().bind_fields(fields, stream)
        return EachField(fields, op.ops, op.outputs, [functools.partial(self._draw, boxes[0], stream), *op.steps])

    def _draw(self, name: str, stream: str, batch: Batch, sizes: Rows | None, context: BatchContext) -> Rows | None:
        """Leave the batch's windows with `context`, and empty the boxes whose centres lie outside them."""
        from batchwell.transforms.kernels.box_kernels import draw_iou_windows

        if sizes is None:
            raise ValueError(f"To crop by {name!r}, put their image under the same key, as in ('image', {name!r}).")
        boxes = np.concatenate(batch[name], dtype=np.float64)
        edges = offsets_of(list(map(len, batch[name])))
        windows, is_kept = np.hstack([np.zeros_like(sizes), sizes]), np.empty(len(boxes), np.bool_)
        rules = self.scale, self.ratio, np.array(self.options), _MOST_ROUNDS, self.trials
        failed = draw_iou_windows(context.stream_key(stream), context.positions, boxes, edges, *rules, windows, is_kept)
        if failed >= 0:
            raise DataError(
                f"Field {name!r}, row {context.rows[failed]}: RandomIoUCrop finds no crop that overlaps its boxes "
                "enough. Add 1.0 to its sampler_options, which leaves an image whole."
            )
        context.windows[stream] = windows
        choices = np.split(is_kept[:, None], edges[1:-1])
        batch[name] = [np.where(chosen, sample, 0) for sample, chosen in zip(batch[name], choices, strict=True)]
        return sizes

    def bind_image(self, site: BindSite) -> FieldOp:
        def drawn(sizes: Rows, context: BatchContext) -> Rows:
            windows = context.windows[site.stream]
            # The frames of a sample share its window.
            return windows.repeat(len(sizes) // len(windows), axis=0)

        return moved_by(site.field, resized(site.field, None, None), _Window(drawn))
