"""Reads boxes out of arrays that lie uncompressed in files.

A box is many short lines, and a call for each would cost more than its bytes do. So lines that lie close together are
read as one span, gaps and all, into scratch memory that stays in the processor's cache, and a kernel cuts them out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from batchwell._native.arrays import Bytes, DType, Rows, Values, as_bytes, made_native
from batchwell.io.context import ReadContext
from batchwell.io.store import FileSet

# A read call costs about as much as copying this many bytes. It is less than a page, so a disk reads no more.
_WIDEST_GAP = 2048
# Boxes are read in groups of about this many bytes. One that would need more than the most is read line by line.
_SCRATCH_BYTES, _MOST_SCRATCH_BYTES = 1 << 22, 1 << 25
# The numbers that describe one span take this much memory.
_SPAN_BYTES = 24


def c_strides(shapes: Rows, item: int) -> Rows:
    """Return the strides of C-ordered arrays, each of which has a row of `shapes`."""
    strides = np.full_like(shapes, item)
    strides[:, :-1] *= shapes[:, :0:-1].cumprod(axis=1)[:, ::-1]
    return strides


def _spanned_axes(strides: Rows, shape: Sequence[int], item: int) -> tuple[int, Rows]:
    """Return the first of the axes that one span covers, and the size of a span for each row of `strides`."""
    depth, sizes = len(shape), np.full(len(strides), item)
    while depth:
        steps, wider = strides[:, depth - 1], sizes + strides[:, depth - 1] * (shape[depth - 1] - 1)
        gap = (steps - sizes).max() if shape[depth - 1] > 1 else 0
        if gap > _WIDEST_GAP or (gap and wider.max() * math.prod(shape[: depth - 1]) > _MOST_SCRATCH_BYTES):
            break
        depth, sizes = depth - 1, wider
    return depth, sizes


def _cut(spans: Bytes, sizes: Rows, strides: Rows, shape: Sequence[int], depth: int, item: int, out: Bytes) -> None:
    """Copy boxes into `out` from their `spans`, which lie end to end and have the `sizes` of their boxes."""
    from batchwell._native.tile_kernels import LENGTHS, SOURCE, TARGET, copy_parts

    # The kernel copies lines of whole items, so the axes that have no gaps become one item.
    rank = len(shape)
    while shape[rank - 1] == 1 or (strides[:, rank - 1] == item).all():
        rank, item = rank - 1, item * shape[rank - 1]
    lengths = np.array([*shape[:rank], 1])
    box_bytes = sizes * math.prod(shape[:depth])
    parts = np.zeros((len(sizes), LENGTHS + 2 * len(lengths)), np.int64)
    parts[:, SOURCE], parts[:, TARGET] = box_bytes.cumsum() - box_bytes, np.arange(0, len(out), len(out) // len(sizes))
    parts[:, LENGTHS : LENGTHS + len(lengths)] = lengths
    steps = parts[:, LENGTHS + len(lengths) :]
    steps[:, depth:rank] = strides[:, depth:rank]
    for axis in range(depth):
        steps[:, axis] = sizes * math.prod(shape[axis + 1 : depth])
    copy_parts(parts, np.full(len(sizes), spans.ctypes.data), lengths, item, out, False)


def read_strided(
    files: FileSet,
    owners: Rows | None,
    starts: Rows,
    strides: Rows,
    shape: Sequence[int],
    dtype: DType,
    context: ReadContext,
) -> Values:
    """Read a box of `shape` from each of the bytes `starts` of the files `owners`, as one array.

    `strides` has a row for each box, or one for all. They are those of a C-ordered array, or larger.
    """
    out = context.empty((len(starts), *shape), dtype)
    if not out.size:
        return made_native(out)
    depth, sizes = _spanned_axes(strides, shape, dtype.itemsize)
    spans_per_box = math.prod(shape[:depth])
    largest = int(sizes.max())
    has_gaps = largest * spans_per_box > out[:1].nbytes
    scratch_per_box = spans_per_box * largest if has_gaps else 0
    count = max(1, _SCRATCH_BYTES // (spans_per_box * _SPAN_BYTES + scratch_per_box))
    scratch = context.empty((min(count, len(starts)) * scratch_per_box,), np.uint8)
    if len(strides) == 1:
        strides = strides.repeat(len(starts), axis=0)
        sizes = sizes.repeat(len(starts))
    for first in range(0, len(starts), count):
        group = slice(first, first + count)
        offsets, target = starts[group, None], as_bytes(out[group])
        for axis, length in enumerate(shape[:depth]):
            steps = strides[group, axis, None, None] * np.arange(length)
            offsets = (offsets[:, :, None] + steps).reshape(len(offsets), -1)
        spans = scratch[: spans_per_box * sizes[group].sum()] if has_gaps else target
        span_owners = None if owners is None else owners[group].repeat(spans_per_box)
        files.read_ranges(offsets.ravel(), sizes[group].repeat(spans_per_box), spans, context, span_owners)
        if len(spans) > len(target):
            _cut(spans, sizes[group], strides[group], shape, depth, dtype.itemsize, target)
        elif has_gaps:
            target[:] = spans
    return made_native(out)


def read_boxes_of_samples(
    files: FileSet,
    owners: Rows | None,
    starts: Rows,
    shapes: Rows,
    corners: Rows,
    box: tuple[int, ...],
    dtype: DType,
    context: ReadContext,
) -> Values:
    """Read a `box` from each of some C-ordered samples. They form one array if the axes that it lacks agree.

    `shapes` has a row for each sample, or one for all. Each box must lie within its sample.
    """
    strides, rests = c_strides(shapes, dtype.itemsize), shapes[:, len(box) :]
    starts = starts + (corners * strides[:, : len(box)]).sum(axis=1)
    if (rests == rests[0]).all():
        return read_strided(files, owners, starts, strides, (*box, *rests[0].tolist()), dtype, context)
    boxes = [np.empty(0)] * len(starts)
    distinct, which = np.unique(rests, axis=0, return_inverse=True)
    for number, rest in enumerate(distinct.tolist()):
        at = np.flatnonzero(which.ravel() == number)
        alike = read_strided(
            files, owners if owners is None else owners[at], starts[at], strides[at], (*box, *rest), dtype, context
        )
        for place, values in zip(at.tolist(), alike, strict=True):
            boxes[place] = values
    return boxes
