"""Copies boxes out of arrays that are held in tiles. `dataset/tiles.py` says what a tiling is."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import inline, kernel
from batchwell._native.memory_kernels import copy_memory, finish_streaming, last_not_above, prefetch, stream_memory

# A part is what one box has of one tile. Its columns are the tile, and its first byte there and in the result.
# From LENGTHS on come its length on each axis, rows first, and then the tile's stride on each.
TILE, SOURCE, TARGET, LENGTHS = range(4)
# The fewest bytes of a line that are worth writing past the processor's cache.
_SHORTEST_STREAMED = 512
# How far ahead `copy_parts` prefetches.
_PARTS_AHEAD = 8


@inline
def _divide(number: int, size: int) -> int:
    """Return `number // size`. Most boxes lie in one tile, and a division takes longer than the rest of their work."""
    if number < size:
        return 0
    return number if size == 1 else number // size


@kernel
def list_parts(
    boxes: Rows, shape: Rows, row_edges: Rows, sizes: Rows, cell: Rows, first_tiles: Rows, item: int, parts: Rows
) -> int:
    """Fill `parts` as far as it has room, and return how many there are, or -1 if a box is not within its rows.

    Each of `boxes` is a first row and a corner, from which it reaches as far as `shape` says. The rows lie in blocks
    between `row_edges`. A block's rows have the shape in `sizes`, and are cut into tiles of the shape `cell`, which are
    numbered from its entry of `first_tiles`. A value takes `item` bytes.
    """
    rank = len(shape)
    count = 0
    usual_rows = max(1, row_edges[1])
    for box in range(len(boxes)):
        row, stop = boxes[box, 0], boxes[box, 0] + shape[0]
        if row < 0 or stop > row_edges[-1]:
            return -1
        while row < stop:
            block = min(_divide(row, usual_rows), len(row_edges) - 2)
            if not row_edges[block] <= row < row_edges[block + 1]:
                block = last_not_above(row_edges, row)
            rows = min(stop, row_edges[block + 1]) - row
            # Where all blocks have one shape, `sizes` gives it once.
            entry = min(block, len(sizes) - 1)
            tiles = 1
            for axis in range(1, rank):
                corner, side = boxes[box, axis], cell[axis - 1]
                if corner < 0 or corner + shape[axis] > sizes[entry, axis - 1]:
                    return -1
                tiles *= _divide(corner + shape[axis] - 1, side) - _divide(corner, side) + 1
            for index in range(count, min(count + tiles, len(parts))):
                # Taken apart from the last axis on, the part's number within the box gives its tile on each axis.
                rest = index - count
                tile, source, target = first_tiles[block], 0, 0
                tile_stride, source_stride, target_stride = 1, item, item
                for axis in range(rank - 1, 0, -1):
                    corner, side, size = boxes[box, axis], cell[axis - 1], sizes[entry, axis - 1]
                    first = _divide(corner, side)
                    across = _divide(corner + shape[axis] - 1, side) - first + 1
                    further = _divide(rest, across)
                    place, rest = first + rest - further * across, further
                    begin = max(corner, place * side)
                    parts[index, LENGTHS + axis] = min(corner + shape[axis], (place + 1) * side) - begin
                    parts[index, LENGTHS + rank + axis] = source_stride
                    tile += place * tile_stride
                    source += (begin - place * side) * source_stride
                    target += (begin - corner) * target_stride
                    tile_stride *= _divide(size - 1, side) + 1
                    source_stride *= min(side, size - place * side)
                    target_stride *= shape[axis]
                parts[index, TILE], parts[index, LENGTHS], parts[index, LENGTHS + rank] = tile, rows, source_stride
                parts[index, SOURCE] = source + (row - row_edges[block]) * source_stride
                parts[index, TARGET] = target + (box * shape[0] + row - boxes[box, 0]) * target_stride
            count += tiles
            row += rows
    return count


@kernel
def copy_parts(parts: Rows, addresses: Rows, shape: Rows, item: int, out: Bytes, streams: bool) -> None:
    """Copy each part into `out`, from its tile at `addresses[part]`."""
    rank, last = len(shape), len(parts) - 1
    for index in range(len(parts)):
        ahead, following = min(index + _PARTS_AHEAD, last), min(index + 1, last)
        prefetch(addresses[ahead] + parts[ahead, SOURCE])
        # A part is planes of lines, each of `size` bytes that are contiguous on both sides.
        size, planes = parts[index, LENGTHS + rank - 1] * item, 1
        for axis in range(rank - 2):
            planes *= parts[index, LENGTHS + axis]
        lines, source_step = (parts[index, LENGTHS + rank - 2], parts[index, -2]) if rank > 1 else (1, 0)
        target_step = shape[rank - 1] * item
        plane_step = parts[index, -3] if planes > 1 else 0
        for plane in range(planes):
            source = addresses[index] + parts[index, SOURCE]
            target = np.int64(out.ctypes.data) + parts[index, TARGET]
            rest, stride = plane, target_step
            for axis in range(rank - 3, -1, -1):
                stride *= shape[axis + 1]
                further = _divide(rest, parts[index, LENGTHS + axis])
                place, rest = rest - further * parts[index, LENGTHS + axis], further
                source += place * parts[index, LENGTHS + rank + axis]
                target += place * stride
            for _ in range(lines):
                if streams and size >= _SHORTEST_STREAMED:
                    stream_memory(target, source, size, addresses[following] + parts[following, SOURCE])
                else:
                    # The processor does not foresee the jump to the next plane.
                    prefetch(source + plane_step)
                    prefetch(source + plane_step + size - 1)
                    copy_memory(target, source, size)
                source, target = source + source_step, target + target_step
    finish_streaming()
