"""Defines `Clip`, whose operation takes in the scaling before it and the normalisation after it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field
from batchwell.transforms.arguments import parse_values
from batchwell.transforms.base import BindSite, FieldOp, FieldTransform
from batchwell.transforms.image import stored_type
from batchwell.transforms.pixels import Scaling, kernels_take
from batchwell.transforms.transform import BatchContext
from batchwell.transforms.values import axis_of_figures, require_floats, scaling_of

# Shorter stretches of one channel's values do not vectorise, so their figures are spelt out for about this many values.
_SHORTEST_RUN, _VALUES_AT_ONCE = 32, 512


@dataclasses.dataclass(frozen=True, eq=False)
class _ClipOp(FieldOp):
    """Multiplies by `scale`, and then maps and clips by `figures`, whose rows `volume_kernels` describes.

    The figures have one column, or one for each place on the axis `channel`.
    """

    output: Field
    figures: Array
    channel: int | None
    scale: float = 1.0
    leaves_input = True

    def fuse(self, following: FieldOp) -> FieldOp | None:
        scaled = scaling_of(following)
        if scaled is None or following.output is None or following.output.dtype != self.output.dtype:
            return None
        scaling, channel = scaled
        shift, gain, *results = self.figures
        factor = scaling.scale / np.array(scaling.std)
        offset, least, most, nan = ((value * scaling.scale - scaling.mean) / scaling.std for value in results)
        rows = shift, gain * factor, offset, np.minimum(least, most), np.maximum(least, most), nan
        channel = self.channel if channel is None else channel
        return _ClipOp(following.output, np.stack(np.broadcast_arrays(*rows)), channel, self.scale)

    def fuse_after(self, preceding: FieldOp) -> FieldOp | None:
        scaled = scaling_of(preceding)
        if scaled is None or scaled[0] != Scaling(scaled[0].scale) or not kernels_take(self.output.dtype):
            return None
        return dataclasses.replace(self, scale=scaled[0].scale)

    def _clipped(self, batch: Array, context: BatchContext) -> Array:
        from batchwell.transforms.kernels.volume_kernels import clip

        real = stored_type(self.output.dtype)
        source = np.ascontiguousarray(batch, stored_type(batch.dtype))
        out = context.empty(batch.shape, real)
        with np.errstate(over="ignore"):
            figures = self.figures.astype(real)
        run = batch.size if self.channel is None else math.prod(batch.shape[self.channel + 2 :])
        if 0 < run < _SHORTEST_RUN:
            figures = np.tile(figures.repeat(run, axis=1), max(1, _VALUES_AT_ONCE // (run * figures.shape[1])))
            run = 1
        if batch.size:
            clip(source.reshape(-1), real.type(self.scale), np.ascontiguousarray(figures), run, out.reshape(-1))
        return out.astype(self.output.dtype, copy=False)

    def __call__(self, values: Values, context: BatchContext) -> Values:
        if isinstance(values, np.ndarray):
            return self._clipped(values, context)
        samples = [self._clipped(np.asarray(sample)[None], context)[0, ...] for sample in values]
        return samples if None in self.output.shape else np.stack(samples)


class Clip(FieldTransform):
    """Hold floats between `low` and `high`, each of which is one figure, one for each channel, or None for no bound.

    With `to`, that range is then mapped onto `(start, end)`. NaN becomes `nan` in the result, or else stays.
    `Clip(-57, 164, to=(0, 1))` is a window for CT.
    """

    changes_values = True

    def __init__(
        self,
        low: float | Sequence[float] | Array | None,
        high: float | Sequence[float] | Array | None,
        to: Sequence[float] | None = None,
        nan: float | None = None,
    ) -> None:
        arguments = {"low": low, "high": high, "to": to, "nan": nan}
        self.low, self.high, self.to, nans = (
            None if value is None else parse_values(name, value) for name, value in arguments.items()
        )
        self.nan = nans[0] if nans else None
        if nans and len(nans) > 1:
            raise ValueError(f"nan must be one number, not {nan!r}.")
        if self.to and (len(set(self.to)) != 2 or len(self.to) != 2 or not (self.low and self.high)):
            raise ValueError(f"to must be two different numbers, such as (0, 1), and needs both bounds. It is {to!r}.")
        if self.low and self.high and len({len(self.low), len(self.high)} - {1}) > 1:
            raise ValueError(f"low has {len(self.low)} values, but high has {len(self.high)}.")
        if self.low and self.high and not np.less(self.low, self.high).all():
            raise ValueError(f"low must be below high, but they are {low!r} and {high!r}.")

    def bind_field(self, site: BindSite) -> FieldOp:
        require_floats(site.field, "ToFloat(max=1)")
        low = self.low or (-math.inf,)
        high = self.high or (math.inf,)
        channel = axis_of_figures(site, low=low, high=high)
        rows: tuple[object, ...] = 0.0, 1.0, 0.0, low, high
        if self.to:
            start, end = self.to
            rows = low, (end - start) / np.subtract(high, low), start, min(start, end), max(start, end)
        figures = np.broadcast_arrays(*map(np.asarray, rows), math.nan if self.nan is None else self.nan)
        return _ClipOp(dataclasses.replace(site.field, classes=None), np.stack(figures), channel)
