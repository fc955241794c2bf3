"""Plans which chunks a batch needs, and decodes them into place once they are fetched."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import brief_kernel, inline, kernel
from batchwell._native.memory_kernels import copy_memory, last_not_above, sorted_order
from batchwell.codecs import chunk_tables as t
from batchwell.codecs.filter_kernels import decode_chunk, free_state, new_state

# The columns of a table of axes, innermost first: lengths in the array, in a chunk and in this chunk, and strides.
_WHOLE, _CHUNK, _FILLED, _SOURCE, _TARGET = range(5)
# Reading this many bytes that nobody wants costs about as much as another system call.
_GAP_BYTES = 4096


@brief_kernel
def plan_rows(rows: Rows, chunk_rows: int, tiles: int, stride: int, row_size: int, window: int) -> tuple[Rows, Rows]:
    """Return the runs and picks that read `rows`, which are `stride` bytes apart in each of their `tiles` chunks.

    With a `window`, chunks are unfiltered and a run takes only near rows, of at most that many bytes.
    """
    order = sorted_order(rows)
    picks = np.empty((len(rows), 2), np.int64)
    runs = np.empty((len(rows) + 1, t.RUN_COLUMNS), np.int64)
    count, block, origin, previous = 0, -1, 0, 0
    for index in range(len(rows)):
        row = rows[order[index]]
        far = window > 0 and ((row - previous - 1) * stride > _GAP_BYTES or (row - origin + 1) * stride > window)
        if far or row // chunk_rows != block:
            block = row // chunk_rows
            origin = row if window else block * chunk_rows
            runs[count, t.FIRST_KEY], runs[count, t.KEY_COUNT], runs[count, t.FIRST_PICK] = block * tiles, tiles, index
            runs[count, t.SKIP], runs[count, t.LAYOUT] = (origin - block * chunk_rows) * stride, 0
            count += 1
        runs[count - 1, t.SPAN] = (row - origin + 1) * stride if window else 0
        picks[index, 0], picks[index, 1] = (row - origin) * stride, order[index] * row_size
        previous = row
    runs[count, t.FIRST_PICK] = len(rows)
    return runs[: count + 1], picks


@brief_kernel
def plan_ranges(starts: Rows, sizes: Rows, chunk_bytes: int, in_part: bool) -> tuple[Rows, Rows]:
    """Return the runs and picks that read ranges of bytes, where the chunks end to end are the array's bytes.

    With `in_part`, chunks are unfiltered and each pick is fetched alone.
    """
    most = 2 * len(starts) + sizes.sum() // chunk_bytes
    # A piece is what one chunk has of a range.
    firsts = np.empty(most, np.int64)
    targets = np.empty(most + 1, np.int64)
    count = 0
    target = 0
    for index in range(len(starts)):
        first, stop = starts[index], starts[index] + sizes[index]
        while first < stop:
            size = min(stop - first, chunk_bytes - first % chunk_bytes)
            firsts[count], targets[count] = first, target
            first, target, count = first + size, target + size, count + 1
    targets[count] = target
    order = sorted_order(firsts[:count])
    picks = np.empty((count, 3), np.int64)
    runs, run_count = np.zeros((count + 1, t.RUN_COLUMNS), np.int64), 0
    for index in range(count):
        piece = order[index]
        key = firsts[piece] // chunk_bytes
        offset = firsts[piece] % chunk_bytes
        size = targets[piece + 1] - targets[piece]
        if in_part or not run_count or key != runs[run_count - 1, t.FIRST_KEY]:
            runs[run_count, t.FIRST_KEY], runs[run_count, t.KEY_COUNT], runs[run_count, t.FIRST_PICK] = key, 1, index
            if in_part:
                runs[run_count, t.SKIP], runs[run_count, t.SPAN], offset = offset, size, 0
            run_count += 1
        picks[index, 0], picks[index, 1], picks[index, 2] = offset, targets[piece], size
    runs[run_count, t.FIRST_PICK] = count
    return runs[: run_count + 1], picks


@brief_kernel
def plan_wholes(first_keys: Rows, counts: Rows, layouts: Rows, starts: Rows) -> tuple[Rows, Rows]:
    """Return the runs and picks that read whole arrays, each to its byte of `starts` in the result."""
    runs = np.zeros((len(starts) + 1, t.RUN_COLUMNS), np.int64)
    picks = np.zeros((len(starts), 2), np.int64)
    for run in range(len(starts)):
        runs[run, t.FIRST_KEY], runs[run, t.KEY_COUNT], runs[run, t.LAYOUT] = first_keys[run], counts[run], layouts[run]
        runs[run + 1, t.FIRST_PICK], picks[run, 1] = run + 1, starts[run]
    return runs, picks


@inline
def _lay_out(layout: Rows, row_axis: int, itemsize: int, axes: Rows) -> int:
    """Describe a sample's axes, merging those that are contiguous in both chunk and sample. Return their number."""
    rank = (len(layout) - t.SHAPE) // 2
    axes[0, _WHOLE], axes[0, _CHUNK], axes[0, _SOURCE], axes[0, _TARGET] = itemsize, itemsize, 1, 1
    axes[1, _WHOLE], axes[1, _CHUNK], axes[1, _SOURCE], axes[1, _TARGET] = 1, 1, 0, 0
    last, source, target = 0, itemsize, itemsize
    for axis in range(rank - 1, -1, -1):
        whole, chunk = layout[t.SHAPE + axis], layout[t.SHAPE + rank + axis]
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
    chunk: int, tile: int, layout: Rows, row_axis: int, itemsize: int, picks: Rows, out: int, axes: Rows
) -> None:
    if picks.shape[1] == 3:
        for pick in range(len(picks)):
            copy_memory(out + picks[pick, 1], chunk + picks[pick, 0], picks[pick, 2])
        return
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
def _entries_below(table: Rows, key: int) -> int:
    """Return how many of the written chunks have a lower key."""
    if key < len(table) and table[key, t.KEY] == key:
        return key
    return last_not_above(table[:, t.KEY], key - 1) + 1


@brief_kernel
def list_jobs(runs: Rows, table: Rows, owners: Rows, file_sizes: Rows) -> tuple[Rows, int]:
    """Return the jobs of the chunks that were written, and the first that does not fit its file, or -1."""
    spans, count = np.empty((len(runs) - 1, 2), np.int64), 0
    for run in range(len(spans)):
        spans[run, 0] = _entries_below(table, runs[run, t.FIRST_KEY])
        spans[run, 1] = _entries_below(table, runs[run, t.FIRST_KEY] + runs[run, t.KEY_COUNT])
        count += spans[run, 1] - spans[run, 0]
    jobs, job = np.empty((t.JOB_ROWS, count), np.int64), 0
    for run in range(len(spans)):
        skip, span = runs[run, t.SKIP], runs[run, t.SPAN]
        for entry in range(spans[run, 0], spans[run, 1]):
            file = owners[entry] if len(owners) else 0
            offset = table[entry, t.OFFSET]
            size = table[entry, t.SIZE]
            jobs[t.JOB_FILE, job], jobs[t.JOB_RUN, job], jobs[t.JOB_ENTRY, job] = file, run, entry
            jobs[t.JOB_OFFSET, job], jobs[t.JOB_SIZE, job] = offset + skip, span if span else size
            if not (offset >= 0 and skip + span <= size <= file_sizes[file] - offset):
                return jobs, job
            job += 1
    return jobs, -1


@brief_kernel
def cut_rounds(sizes: Rows, most_jobs: int, most_bytes: int) -> Rows:
    """Cut jobs into rounds of at least one. Return each round's first job, the job after its last, and its bytes."""
    rounds, count = np.empty((len(sizes), 3), np.int64), 0
    for job in range(len(sizes)):
        if not count or job - rounds[count - 1, 0] == most_jobs or rounds[count - 1, 2] + sizes[job] > most_bytes:
            rounds[count, 0], rounds[count, 2] = job, 0
            count += 1
        rounds[count - 1, 1] = job + 1
        rounds[count - 1, 2] += sizes[job]
    return rounds[:count]


@kernel
def decode_jobs(
    jobs: Rows,
    start: int,
    stop: int,
    runs: Rows,
    picks: Rows,
    table: Rows,
    layouts: Rows,
    codecs: Rows,
    row_axis: int,
    itemsize: int,
    room: int,
    memory: Bytes,
    out: int,
    native: bool,
) -> tuple[int, int, int, int]:
    """Decode jobs into the result at `out`, until one fails.

    `memory` is twice `room` for the codecs to work in, and then the stored bytes of the jobs, end to end.

    Returns:
        The first job that is not done, the bytes decoded, and that job's size and codec from `decode_chunk`.
    """
    state = new_state(native)
    axes = np.empty((layouts.shape[1], 5), np.int64)
    stored, decoded, job, size, number = 2 * room, 0, start, 0, 0
    while job < stop:
        run, entry, offset = jobs[t.JOB_RUN, job], jobs[t.JOB_ENTRY, job], stored
        layout = layouts[runs[run, t.LAYOUT]]
        if not runs[run, t.SPAN]:
            applied, skipped = codecs[layout[t.FIRST_CODEC] : layout[t.STOP_CODEC]], table[entry, t.SKIPPED]
            offset, size, number = decode_chunk(memory, stored, jobs[t.JOB_SIZE, job], room, applied, skipped, state)
            if size != layout[t.CHUNK_BYTES]:
                break
            decoded += size if len(applied) else 0
        run_picks = picks[runs[run, t.FIRST_PICK] : runs[run + 1, t.FIRST_PICK]]
        tile = table[entry, t.KEY] - runs[run, t.FIRST_KEY]
        _scatter(int(np.int64(memory.ctypes.data)) + offset, tile, layout, row_axis, itemsize, run_picks, out, axes)
        stored += jobs[t.JOB_SIZE, job]
        job += 1
    free_state(state)
    return job, decoded, size, number
