"""Measures the mean and the standard deviation of each channel, in one streamed pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field, channel_axis, summary
from batchwell.dataset.memory import LabelsWithBlanks
from batchwell.dataset.pipeline import Pipeline, Stages
from batchwell.dataset.rows import as_array
from batchwell.dataset.views import ConcatColumn, unwrap
from batchwell.errors import DataError

# Values are widened to float64 this many at a time.
_PIECE = 1 << 20


class _Moments(NamedTuple):
    size: int
    mean: Array
    squares: Array  # the sum of squared distances from the mean

    def merged(self, other: _Moments) -> _Moments:
        """Merge by Chan's formula, which stays exact when the mean is large beside the spread."""
        if not self.size:
            return other
        size, gap = self.size + other.size, other.mean - self.mean
        return _Moments(
            size,
            self.mean + gap * (other.size / size),
            self.squares + other.squares + gap**2 * (self.size * other.size / size),
        )


_NOTHING = _Moments(0, np.empty(0), np.empty(0))


def _moments(batch: Array, channel: int | None) -> _Moments:
    planes = batch[None] if channel is None else np.moveaxis(batch, channel + 1, 0)
    values = np.array(planes, np.float64, order="C").reshape(len(planes), -1)
    with np.errstate(invalid="ignore"):
        mean = values.mean(axis=1)
        values -= mean[:, None]
    return _Moments(values.shape[1], mean, np.einsum("ij,ij->i", values, values))


def _blanks(column: Column) -> Array | None:
    """Mark the rows in which -1 stands for a blank. Return None if the column cannot have any."""
    base, selection = unwrap(column)
    if isinstance(base, LabelsWithBlanks):
        marks = (np.asarray(base.values) == -1).reshape(len(base), -1).any(axis=1)
    elif isinstance(base, ConcatColumn):
        found = [(part, _blanks(part)) for part in base.parts]
        if all(some is None for _, some in found):
            return None
        marks = np.concatenate([np.zeros(len(part), bool) if some is None else some for part, some in found])
    else:
        return None
    return np.take(marks, as_array(selection))


def _leaving_out(name: str, field: Field, test: str) -> str:
    """Spell the call that keeps the rows whose every value passes `test`, in which {} stands for the values."""
    values = f"data.select({name!r})[:][{name!r}]"
    if field.shape:
        return f"data.subset([({test.format('x')}).all() for x in {values}])"
    return f"data.subset({test.format(values)})"


def mean_std(name: str, column: Column, transforms: Stages) -> tuple[Array, Array]:
    """Return each channel's mean and standard deviation. A blank, NaN or infinity raises DataError."""
    blanks = _blanks(column)
    if blanks is not None and blanks.any():
        raise DataError(
            f"{column.locate(int(blanks.argmax()))}: {name!r} is blank, which is read as -1 and is no measurement. "
            f"Leave the {int(blanks.sum()):,} such rows out with {_leaving_out(name, column.field, '{} != -1')}"
        )
    is_stage = isinstance(transforms, Mapping) or (
        isinstance(transforms, list) and any(isinstance(item, Mapping) for item in transforms)
    )
    stages: Any = transforms if is_stage or transforms is None else {name: transforms}
    pipeline = Pipeline(stages, {name: column.field})

    def measure(rows: Rows) -> _Moments:
        batch, fields = pipeline.read({name: column}, rows)
        values, field = batch[name], fields[name]
        if field.dtype.kind not in "biuf":
            raise ValueError(f"mean_std needs real numbers, but {name!r} is {summary(field)}.")
        channel, total = channel_axis(field, name), _NOTHING
        step = max(1, _PIECE // max(1, values[0].size)) if isinstance(values, np.ndarray) else 1
        for start in range(0, len(values), step):
            piece = np.asarray(values[start : start + step])
            if not piece.size:
                continue
            moments = _moments(piece, channel)
            if not np.isfinite(moments.mean).all():
                bad = rows[start + np.isfinite(piece).reshape(len(piece), -1).all(axis=1).argmin()]
                raise DataError(
                    f"{column.locate(int(bad))}: {name!r} holds NaN or infinity, so it has no mean. "
                    "Replace the values in a PerBatch, or leave such rows out with "
                    f"{_leaving_out(name, column.field, 'np.isfinite({})')}"
                )
            total = total.merged(moments)
        return total

    total = _NOTHING
    for _, moments in scan([column], measure, f"Measuring {name}"):
        total = total.merged(moments) if moments.size else total
    if not total.size:
        raise ValueError(f"The field {name!r} has no values, so it has no mean.")
    return total.mean, np.sqrt(total.squares / total.size)
