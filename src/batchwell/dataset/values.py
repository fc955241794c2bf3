"""Works on one field of a batch, whether it is an array or a list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.buffers import gather
from batchwell.dataset.field import Field, fixed_shape
from batchwell.io.context import Encoded, ReadContext


def no_values(field: Field) -> Values:
    shape = fixed_shape(field)
    return [] if shape is None else np.empty((0, *shape), field.dtype)


def owned(sample: Any) -> Any:
    """Return a sample that can be changed without changing `sample`."""
    if isinstance(sample, np.ndarray):
        return np.array(sample, sample.dtype.newbyteorder("="), order="C")
    return [owned(item) for item in sample] if isinstance(sample, list) else sample


def pick(values: Values, rows: Rows, context: ReadContext) -> Values:
    """Copy the samples at `rows`."""
    if isinstance(values, np.ndarray):
        out = context.empty((len(rows), *values.shape[1:]), values.dtype.newbyteorder("="))
        gather(values, rows, out)
        return out
    return [owned(values[row]) for row in rows.tolist()]


def stack(samples: Sequence[Array], context: ReadContext) -> Array:
    """Join samples of one shape and type."""
    return np.stack(samples, out=context.empty((len(samples), *samples[0].shape), samples[0].dtype))


def decoded(values: Values, field: Field, context: ReadContext) -> Values:
    """Decode whichever samples are still `Encoded`."""
    if not isinstance(values, list):
        return values
    places = [place for place, sample in enumerate(values) if isinstance(sample, Encoded)]
    if not places:
        return values
    with context.decoding():
        images = type(values[places[0]]).decode_all([values[place] for place in places], context)
    if len(places) < len(values):
        found = dict(zip(places, images, strict=True))
        images = [found.get(place, sample) for place, sample in enumerate(values)]
    if fixed_shape(field) is None:
        return list(images)
    return images if isinstance(images, np.ndarray) else stack(images, context)


def size_of(values: object) -> int:
    """Count the bytes of data in an array, a list of samples, or any nesting of them."""
    if isinstance(values, np.ndarray):
        return values.nbytes
    if isinstance(values, Encoded):
        return values.data.nbytes
    if isinstance(values, dict):
        values = list(values.values())
    if isinstance(values, list | tuple):
        return sum(map(size_of, values))
    return len(values) if isinstance(values, str | bytes) else 0
