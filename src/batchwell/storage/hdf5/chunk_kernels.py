"""Reads chunks, decodes them and copies the wanted parts into place. `chunks` describes the tables."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.storage.copy_kernels import copy_memory
from batchwell.storage.hdf5.chunk_index import KEY, OFFSET, SIZE, SKIPPED
from batchwell.storage.hdf5.chunks import (
    CHUNK_BYTES,
    FIRST_JOB,
    FIRST_KEY,
    FIRST_PICK,
    FIRST_STEP,
    LAYOUT,
    RUN_COLUMNS,
    SHAPE,
    SKIP,
    SPAN,
    STOP_STEP,
)
from batchwell.storage.hdf5.filter_kernels import decode_chunk, free_state, new_state
from batchwell.storage.hdf5.sort_kernels import sorted_order
from batchwell.storage.jit import brief_kernel, inline, kernel
from batchwell.storage.read_kernels import read_ranges
from batchwell.storage.types import Bytes, Rows

# The columns of a table of axes, innermost first: lengths in the array, in a chunk and in this chunk, and strides.
_WHOLE, _CHUNK, _FILLED, _SOURCE, _TARGET = range(5)
_MOST_STAGED = 256
# Reading this many bytes that nobody wants costs about as much as another system call.
_GAP_BYTES = 4096


@brief_kernel
def plan_rows(rows: Rows, chunk_rows: int, tiles: int, stride: int, row_size: int, window: int) -> tuple[Rows, Rows]:
    """The runs and picks that read `rows`, which are `stride` bytes apart in each of their `tiles` chunks.

    With a `window`, chunks are unfiltered and a run takes only near rows, of at most that many bytes.
    """
    order = sorted_order(rows)
    picks = np.empty((len(rows), 2), np.int64)
    runs = np.empty((len(rows) + 1, RUN_COLUMNS), np.int64)
    count, block, origin, previous = 0, -1, 0, 0
    for index in range(len(rows)):
        row = rows[order[index]]
        far = window > 0 and ((row - previous - 1) * stride > _GAP_BYTES or (row - origin + 1) * stride > window)
        if far or row // chunk_rows != block:
            block = row // chunk_rows
            origin = row if window else block * chunk_rows
            runs[count, FIRST_JOB], runs[count, FIRST_KEY], runs[count, FIRST_PICK] = (
                count * tiles,
                block * tiles,
                index,
            )
            runs[count, SKIP], runs[count, LAYOUT] = (origin - block * chunk_rows) * stride, 0
            count += 1
        runs[count - 1, SPAN] = (row - origin + 1) * stride if window else 0
        picks[index, 0], picks[index, 1] = (row - origin) * stride, order[index] * row_size
        previous = row
    runs[count, FIRST_JOB], runs[count, FIRST_PICK] = count * tiles, len(rows)
    return runs[: count + 1], picks


@inline
def _lay_out(layout: Rows, row_axis: int, itemsize: int, axes: Rows) -> int:
    """Describe a sample's axes, merging those that are contiguous in both chunk and sample. Returns their number."""
    rank = (len(layout) - SHAPE) // 2
    axes[0, _WHOLE], axes[0, _CHUNK], axes[0, _SOURCE], axes[0, _TARGET] = itemsize, itemsize, 1, 1
    axes[1, _WHOLE], axes[1, _CHUNK], axes[1, _SOURCE], axes[1, _TARGET] = 1, 1, 0, 0
    last, source, target = 0, itemsize, itemsize
    for axis in range(rank - 1, -1, -1):
        whole, chunk = layout[SHAPE + axis], layout[SHAPE + rank + axis]
        if axis != row_axis:
            if axes[last, _WHOLE] != axes[last, _CHUNK] or axes[last, _CHUNK] * axes[last, _SOURCE] != source:
                last += 1
                axes[last, _WHOLE], axes[last, _CHUNK], axes[last, _SOURCE], axes[last, _TARGET] = 1, 1, source, target
            axes[last, _WHOLE] *= whole
            axes[last, _CHUNK] *= chunk
            target *= whole
        source *= chunk
    return max(2, last + 1)


@inline
def _scatter(
    chunk: Any, tile: int, layout: Rows, row_axis: int, itemsize: int, picks: Rows, out: int, axes: Rows
) -> None:
    rank = _lay_out(layout, row_axis, itemsize, axes)
    lines = 1
    for axis in range(rank):
        across = (axes[axis, _WHOLE] + axes[axis, _CHUNK] - 1) // axes[axis, _CHUNK]
        start = tile % across * axes[axis, _CHUNK]
        tile //= across
        axes[axis, _FILLED] = min(axes[axis, _CHUNK], axes[axis, _WHOLE] - start)
        out += start * axes[axis, _TARGET]
        if axis >= 2:
            lines *= axes[axis, _FILLED]
    size, count, source_step, target_step = axes[0, _FILLED], axes[1, _FILLED], axes[1, _SOURCE], axes[1, _TARGET]
    for line in range(lines):
        line_source, line_target, rest = chunk, out, line
        for axis in range(2, rank):
            line_source += rest % axes[axis, _FILLED] * axes[axis, _SOURCE]
            line_target += rest % axes[axis, _FILLED] * axes[axis, _TARGET]
            rest //= axes[axis, _FILLED]
        for pick in range(len(picks)):
            source, target = line_source + picks[pick, 0], line_target + picks[pick, 1]
            for _ in range(count):
                # A constant size compiles to one move instead of a call.
                if size == 1:
                    copy_memory(target, source, 1)
                elif size == 2:
                    copy_memory(target, source, 2)
                elif size == 4:
                    copy_memory(target, source, 4)
                elif size == 8:
                    copy_memory(target, source, 8)
                else:
                    copy_memory(target, source, size)
                source += source_step
                target += target_step


@kernel
def scatter_chunk(chunk: int, tile: int, layout: Rows, row_axis: int, itemsize: int, picks: Rows, out: int) -> None:
    """Copy the picks of the decoded chunk at one address into the result at another."""
    _scatter(chunk, tile, layout, row_axis, itemsize, picks, out, np.empty((len(layout), 5), np.int64))


@inline
def _find(table: Rows, key: int) -> int:
    """The chunk's place in the table, or -1 if it was never written."""
    if key < len(table) and table[key, KEY] == key:
        return key
    low, high = 0, len(table)
    while low < high:
        middle = (low + high) // 2
        if table[middle, KEY] < key:
            low = middle + 1
        else:
            high = middle
    return low if low < len(table) and table[low, KEY] == key else -1


@kernel
def read_chunks(
    descriptor: int,
    runs: Rows,
    picks: Rows,
    share: tuple[int, int, int, int],
    table: Rows,
    layouts: Rows,
    steps: Rows,
    row_axis: int,
    itemsize: int,
    room: int,
    memory: Bytes,
    out: int,
    advise: bool,
) -> tuple[int, int, int]:
    """Do a share of the jobs. Returns the first that is not done, and the bytes read and decoded.

    Stripes of jobs are dealt out to lanes. `share` is the jobs in a stripe, the number of lanes, and a range of them.

    `memory` is twice `room` for the filters, then space for stored bytes. Many chunks are fetched into that at once,
    so that neighbours merge into one read and a cold disk sees the requests together.
    """
    staging, state, axes = memory[2 * room :], new_state(), np.empty((layouts.shape[1], 5), np.int64)
    staged = np.empty((5, _MOST_STAGED), np.int64)
    offsets, sizes, jobs, owners, entries = staged[0], staged[1], staged[2], staged[3], staged[4]
    run: Any = 0
    stripe, lanes, low, high = share
    job = read = decoded = 0
    stop = runs[len(runs) - 1, FIRST_JOB]
    while job < stop:
        count = filled = 0
        while job < stop and count < _MOST_STAGED:
            while runs[run + 1, FIRST_JOB] <= job:
                run += 1
            entry = _find(table, runs[run, FIRST_KEY] + job - runs[run, FIRST_JOB])
            if entry >= 0 and low <= job // stripe % lanes < high:
                size = runs[run, SPAN] if runs[run, SPAN] else table[entry, SIZE]
                if not 0 < size <= len(staging) - filled or runs[run, SKIP] + size > table[entry, SIZE]:
                    if count == 0:
                        stop = job
                    break
                offsets[count], sizes[count] = table[entry, OFFSET] + runs[run, SKIP], size
                jobs[count], owners[count], entries[count] = job, run, entry
                count += 1
                filled += size
            job += 1
        if read_ranges(descriptor, offsets[:count], sizes[:count], staging, advise) >= 0:
            job = jobs[0]
            break
        read += filled
        stored = 2 * room
        for index in range(count):
            owner, at = owners[index], stored
            layout = layouts[runs[owner, LAYOUT]]
            if not runs[owner, SPAN]:
                own_steps, skipped = steps[layout[FIRST_STEP] : layout[STOP_STEP]], table[entries[index], SKIPPED]
                at, size = decode_chunk(memory, stored, sizes[index], room, own_steps, skipped, state)
                if size != layout[CHUNK_BYTES]:
                    job = stop = jobs[index]
                    break
                decoded += size if len(own_steps) else 0
            own_picks = picks[runs[owner, FIRST_PICK] : runs[owner + 1, FIRST_PICK]]
            tile = jobs[index] - runs[owner, FIRST_JOB]
            _scatter(np.int64(memory.ctypes.data) + at, tile, layout, row_axis, itemsize, own_picks, out, axes)
            stored += sizes[index]
    free_state(state)
    return job, read, decoded
