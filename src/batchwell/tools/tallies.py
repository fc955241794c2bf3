"""What a check learns from the samples that it can read: values that are not finite, classes, and fingerprints."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field, fixed_shape

# With more values than this, a field with no class list holds measurements or identifiers.
MOST_UNNAMED_CLASSES = 1000


def _count_not_finite(sample: Any) -> Array:
    if isinstance(sample, list):
        return sum(map(_count_not_finite, sample), np.zeros(2, np.int64))
    if sample.dtype.names:
        return _count_not_finite([sample[name] for name in sample.dtype.names])
    if sample.dtype.kind not in "fc":
        return np.zeros(2, np.int64)
    return np.array([np.isnan(sample).sum(), np.isinf(sample).sum()], np.int64)


def count_not_finite(field: Field, values: Values) -> Array:
    """For each sample, how many NaNs and how many infinities it has."""
    counts = np.zeros((len(values), 2), np.int64)
    if field.dtype.kind not in "fc" and not field.dtype.names:
        return counts
    suspects: Any = range(len(values))
    if isinstance(values, np.ndarray) and not field.dtype.names:
        suspects = np.flatnonzero(~np.isfinite(values).all(axis=tuple(range(1, values.ndim))))
    for place in suspects:
        counts[place] = _count_not_finite(values[place])
    return counts


def _numbers(values: Any) -> Array:
    if isinstance(values, list):
        return np.concatenate([np.empty(0, np.int8), *map(_numbers, values)])
    return np.ravel(values)


def count_classes(field: Field, values: Values) -> Counter[int] | None:
    """How often each label or tag occurs. None if these are not labels."""
    shape = fixed_shape(field)
    if field.dtype.kind not in "biuf" or field.kind or sum(size != 1 for size in field.shape) > 1:
        return None
    numbers, width = _numbers(values), None if shape is None else math.prod(shape)
    if width is not None and width > 1:
        could_be_tags = width == len(field.classes) if field.classes else width <= MOST_UNNAMED_CLASSES
        if could_be_tags and ((numbers == 0) | (numbers == 1)).all():
            return Counter(dict(enumerate(np.count_nonzero(numbers.reshape(-1, width), axis=0).tolist())))
    if not field.classes and width != 1:
        return None
    if numbers.dtype.kind == "f":
        numbers = numbers[np.isfinite(numbers)]
        if (numbers != np.floor(numbers)).any():
            return None
    labels, counts = np.unique(numbers, return_counts=True)
    return Counter(dict(zip(map(int, labels.tolist()), counts.tolist(), strict=True)))


def _feed(state: Any, sample: Any) -> None:
    if isinstance(sample, str):
        state.update(f"{len(sample)}:{sample}".encode("utf-8", "surrogatepass"))
    elif isinstance(sample, list):
        state.update(b"[%d" % len(sample))
        for item in sample:
            _feed(state, item)
    elif (sample := np.asarray(sample)).dtype.names:
        # The padding between members holds anything.
        _feed(state, [sample[name] for name in sample.dtype.names])
    elif sample.dtype.hasobject:
        _feed(state, sample.ravel().tolist())
    else:
        state.update(repr(sample.shape).encode())
        state.update(sample.tobytes())


def fingerprints(name: str, values: Values) -> Array:
    """A uint64 for each sample. Those of a row's fields can be added in any order."""
    start, found = hashlib.sha256(), []
    _feed(start, name)
    for sample in values:
        state = start.copy()
        _feed(state, sample)
        found.append(state.digest()[:8])
    return np.frombuffer(b"".join(found), np.uint64)
