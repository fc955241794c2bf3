"""Measures the mean, the standard deviation and the range of each channel, in one streamed pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, ceil_div, offsets_of, part_at
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import Column, Region, Wrapper
from batchwell.dataset.field import Field, channel_axis, summary
from batchwell.dataset.labels import blank_rows
from batchwell.dataset.tiles import sizes_of
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.transforms.clips import Clipping
from batchwell.transforms.pipeline import Pipeline, Stages, parse_stages

# Values are widened to float64 this many at a time.
_PIECE = 1 << 20
_SLAB_BYTES = 8 << 20


class _Figures(NamedTuple):
    """The running statistics of each channel. One that has no values yet has a count and a mean of 0."""

    counts: Array
    mean: Array
    squares: Array  # the sum of squared distances from the mean
    least: Array
    most: Array

    def merged(self, other: _Figures | None) -> _Figures:
        """Merge by Chan's formula, which stays exact when the mean is large beside the spread."""
        if other is None:
            return self
        counts, gap = other.counts + self.counts, self.mean - other.mean
        divisors = np.maximum(counts, 1)
        return _Figures(
            counts,
            other.mean + gap * (self.counts / divisors),
            other.squares + self.squares + gap**2 * (other.counts * self.counts / divisors),
            np.fmin(self.least, other.least),
            np.fmax(self.most, other.most),
        )


def _figures(batch: Array, channel: int | None, skip_nan: bool) -> _Figures:
    planes = batch[None] if channel is None else np.moveaxis(batch, channel + 1, 0)
    values = np.array(planes, np.float64, order="C").reshape(len(planes), -1)
    least, most = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    counts = np.full(len(values), float(values.shape[1]))
    is_skipped: Array | bool = False
    if skip_nan:
        is_skipped = np.isnan(values)
        counts -= np.sum(is_skipped, axis=1)
    with np.errstate(invalid="ignore"):
        np.copyto(values, 0, where=is_skipped)
        mean = values.sum(axis=1) / np.maximum(counts, 1)
        values -= mean[:, None]
        np.copyto(values, 0, where=is_skipped)
    return _Figures(counts, mean, np.einsum("ij,ij->i", values, values), least, most)


class _Slabs(Wrapper):
    """The rows of `base` in slabs along their first axis, for rows too large to read whole."""

    def __init__(self, base: Column, lengths: Rows, steps: int) -> None:
        super().__init__(base, dataclasses.replace(base.field, shape=(None, *base.field.shape[1:])))
        self._lengths, self._steps = lengths, steps
        self._starts = offsets_of(ceil_div(lengths, steps))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        slabs = []
        for slab, row in zip(rows.tolist(), part_at(self._starts, rows), strict=True):
            first = (slab - self._starts[row]) * self._steps
            region = Region(np.array([[first]]), (int(min(self._steps, self._lengths[row] - first)),))
            slabs.append(self.base.read(np.array([row]), context, region)[0])
        return slabs

    def sizes_on_axis(self, axis: int) -> None:
        return None

    def byte_ranges(self, rows: Rows) -> tuple[()]:
        return ()

    def blocks(self, rows: Rows) -> None:
        return None

    def row_bytes(self) -> int:
        return _SLAB_BYTES

    def locate(self, row: int) -> str:
        return self.base.locate(int(part_at(self._starts, row)))


def _in_slabs(column: Column) -> Column:
    """Return the column, in slabs if its rows are long sequences or volumes."""
    field = column.field
    tile = column.stored_layout().tile
    size = column.row_bytes()
    # A video is far larger than its file.
    if (size <= 4 * _SLAB_BYTES and field.kind != "video") or tile is None:
        return column
    if (lengths := column.sizes_on_axis(0)) is None or not len(lengths):
        return column
    if field.kind == "video":
        size = int(math.prod(sizes_of(column, axis).mean() for axis in range(len(field.shape))))
    # The first axis of a picture may be its channels, or be resized.
    looks_like_picture = len(field.shape) == 3 and not {1, 3, 4}.isdisjoint(field.shape)
    if field.axes[0] in "chw" if field.axes else looks_like_picture:
        return column
    chunk = (*tile, 1)[0]
    return _Slabs(column, lengths, max(1, int(_SLAB_BYTES * lengths.mean() / size) // chunk) * chunk)


def _leaving_out(name: str, field: Field, test: str) -> str:
    """Spell the call that keeps the rows whose every value passes `test`, in which {} stands for the values."""
    values = f"data.column({name!r})"
    if field.shape:
        return f"data.subset([({test.format('x')}).all() for x in {values}])"
    return f"data.subset({test.format(values)})"


def _measure(name: str, column: Column, transforms: Stages, skip_nan: bool) -> _Figures:
    """Return each channel's figures. A blank, an infinity, or a NaN that is not to be skipped raises DataError."""
    blanks = blank_rows(column)
    if blanks is not None and blanks.any():
        raise DataError(
            f"{column.locate(int(blanks.argmax()))}: {name!r} is blank, which is read as -1 and is no measurement. "
            f"Leave the {int(blanks.sum()):,} such rows out with {_leaving_out(name, column.field, '{} != -1')}"
        )
    is_stage = isinstance(transforms, Mapping) or (
        isinstance(transforms, list) and any(isinstance(item, Mapping) for item in transforms)
    )
    stages: Any = transforms if is_stage or transforms is None else {name: transforms}
    # A clip is taken of a whole row, and decodes only itself.
    has_clip = any(isinstance(step, Clipping) for chain in parse_stages(stages) for step in chain.transforms)
    pieces = column if has_clip else _in_slabs(column)
    pipeline = Pipeline(stages, {name: pieces.field})

    def measure(rows: Rows) -> _Figures | None:
        batch, fields = pipeline.read({name: pieces}, rows)
        values, field = batch[name], fields[name]
        if field.dtype.kind not in "biuf":
            raise ValueError(f"Statistics need real numbers, but {name!r} is {summary(field)}.")
        channel, total = channel_axis(field, name), None
        step = max(1, _PIECE // max(1, values[0].size)) if isinstance(values, np.ndarray) else 1
        for start in range(0, len(values), step):
            piece = np.asarray(values[start : start + step])
            if not piece.size:
                continue
            figures = _figures(piece, channel, skip_nan)
            if not np.isfinite(figures.mean).all():
                wrong = np.isinf(piece) if skip_nan else ~np.isfinite(piece)
                bad = rows[start + wrong.reshape(len(piece), -1).any(axis=1).argmax()]
                raise DataError(
                    f"{pieces.locate(int(bad))}: {name!r} holds NaN or infinity, so it cannot be measured. Pass "
                    "skip_nan=True to pass over NaN, replace the values in a PerBatch, or leave such rows out with "
                    f"{_leaving_out(name, column.field, 'np.isfinite({})')}"
                )
            total = figures.merged(total)
        return total

    total = None
    for _, figures in scan([pieces], measure, f"Measuring {name}"):
        total = figures.merged(total) if figures else total
    if total is None or not total.counts.all():
        content = "no values" if total is None else f"only NaN in channel {int(total.counts.argmin())}"
        raise ValueError(f"The field {name!r} has {content}, so it cannot be measured.")
    return total


def mean_std(name: str, column: Column, transforms: Stages, skip_nan: bool) -> tuple[Array, Array]:
    """Return each channel's mean and standard deviation."""
    figures = _measure(name, column, transforms, skip_nan)
    return figures.mean, np.sqrt(figures.squares / figures.counts)


def min_max(name: str, column: Column, transforms: Stages, skip_nan: bool) -> tuple[Array, Array]:
    """Return each channel's least and greatest value."""
    figures = _measure(name, column, transforms, skip_nan)
    return figures.least, figures.most
