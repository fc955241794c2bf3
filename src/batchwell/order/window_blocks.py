"""Groups windows into blocks that need the same few tiles, in memory that does not grow with the windows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from batchwell._native.arrays import Array, Rows, ceil_div, offsets_of, part_at
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column
from batchwell.dataset.rows import as_array
from batchwell.dataset.tiles import Tiling, held_tiles
from batchwell.dataset.views import ConcatColumn, RowView, by_number
from batchwell.dataset.window_index import ravelled, unravelled
from batchwell.dataset.windows import WindowColumn, window_columns
from batchwell.order.block_streams import BlockMap
from batchwell.order.streams import Spec

# Blocks are small enough for this many to fit. They grow, down to the fewest, while too many tiles lie in two.
_BLOCKS_WANTED, FEWEST_BLOCKS, _TOLERABLE_OVERLAP = 32, 8, 1.15
# A side that no episode reaches, and that any reader of JSON keeps exactly.
_WHOLE = 1 << 52


@dataclass(frozen=True, eq=False)
class TiledSource:
    """A column from which the `users` cut their windows. Of its `size` in bytes, `memory` may be cached."""

    users: Sequence[WindowColumn]
    tiling: Tiling
    # Its tiles were grown to at least this size.
    least_tile_bytes: int
    size: int
    memory: int

    @classmethod
    def of(cls, users: Sequence[WindowColumn], least_tile_bytes: int) -> TiledSource:
        """Return the tiles of the users' source, with memory for all those that their episodes lie in."""
        assert users[0].source is not None
        tiling = Tiling.as_stored(users[0].source, users[0].source_depth, least_tile_bytes)
        marks = np.zeros(len(tiling.row_edges), np.int64)
        for user in users:
            firsts = as_array(user.origins)
            np.add.at(marks, part_at(tiling.row_edges, firsts), 1)
            np.add.at(marks, np.searchsorted(tiling.row_edges, firsts + (user.sizes[:, 0] if user.flat else 1)), -1)
        size = max(1, int(tiling.block_bytes()[np.cumsum(marks[:-1]) > 0].sum()))
        return cls(users, tiling, least_tile_bytes, size, size)


def window_sources(columns: Mapping[str, Column]) -> list[list[WindowColumn]]:
    """Group the columns of windows by the boxes that they read, unless those lie in memory already."""
    groups: dict[tuple[int, int, bool], list[WindowColumn]] = {}
    for user in (user for column in columns.values() for user in window_columns(column)):
        if user.source is not None and held_tiles(user.source, user.source_depth) is None:
            groups.setdefault((id(user.source), user.source_depth, user.flat), []).append(user)
    return list(groups.values())


def field_cut_from(source: TiledSource, columns: Mapping[str, Column]) -> str:
    """Return the first field whose windows are cut from a source."""
    return next(name for name, column in columns.items() if source.users[0] in window_columns(column))


class _WindowBlocks(Protocol):
    """Block `j` has the items from `edges[j]` to `edges[j + 1]`, and its tiles take `shares[j]` of the memory."""

    edges: Rows
    shares: Array

    def rows_of(self, items: Rows) -> Rows: ...
    def blocks_of(self, rows: Rows) -> Rows: ...


class _Footprint:
    """How far some windows of one index reach in the tiles of their source."""

    def __init__(self, source: TiledSource, users: Sequence[WindowColumn]) -> None:
        self.first, tiling = users[0], source.tiling
        rows = int(np.diff(tiling.row_edges).max())
        self.cell = [rows, *tiling.cell.tolist()] if self.first.flat else tiling.cell.tolist()
        self._share = tiling.item * (1 if self.first.flat else rows) / source.memory
        # The anchor's coordinate, and the least and the most offset from it, by axis.
        self.spans: dict[int, tuple[int, int, int]] = {}
        for axis, anchor, offsets, _ in (cut for user in users for cut in user.cuts):
            if anchor is not None:
                _, low, high = self.spans.get(axis, (anchor, _WHOLE, -_WHOLE))
                self.spans[axis] = anchor, min(low, int(offsets.min())), max(high, int(offsets.max()))
        self.extents = self.first.sizes.copy()
        if self.first.flat and 0 in self.spans:
            self.extents[:, 0] = tiling.row_edges[-1]

    def shares(self, sides: Rows, extents: Rows) -> Array:
        """Return the share of memory that a block with `sides` may take, in episodes of `extents`."""
        most = np.full(len(self.cell), _WHOLE)
        for axis, (anchor, low, high) in self.spans.items():
            most[axis] = (ceil_div(sides[anchor] + high - low, self.cell[axis]) + 1) * self.cell[axis]
        shares: Array = np.minimum(extents, most).prod(axis=1, dtype=np.float64) * self._share
        return shares


def steps_decoded_per_step(source: TiledSource) -> float:
    """Estimate how many steps are decoded for each one of a window, when windows come in a random order."""
    footprint = _Footprint(source, [user for user in source.users if user.index is source.users[0].index])
    ratio = 1.0 if footprint.first.flat else float(np.diff(source.tiling.row_edges).max())
    for axis, (_, low, high) in footprint.spans.items():
        ratio *= min(high - low + footprint.cell[axis], int(footprint.extents[:, axis].max())) / (high - low + 1)
    return ratio * (1 - source.memory / source.size)


def _choose_sides(footprints: Sequence[_Footprint], strides: Rows) -> Rows:
    """Return how many steps a block has on each axis of anchors, in whole tiles of the first source."""
    lead, chosen, overlap = footprints[0], None, math.inf
    largest = [footprint.extents.max(axis=0, keepdims=True) for footprint in footprints]
    for power in itertools.count(-40):
        sides, new_overlap = np.full(len(strides), _WHOLE), 1.0
        for axis, (anchor, low, high) in lead.spans.items():
            cell = lead.cell[axis]
            side = math.ceil(max(2 ** (power / 3) * max(high - low, cell), strides[anchor]) / cell) * cell
            if side < largest[0][0, axis]:
                sides[anchor], new_overlap = side, new_overlap * (1 + ceil_div(high - low, cell) * cell / side)
        share = max(footprint.shares(sides, extents)[0] for footprint, extents in zip(footprints, largest, strict=True))
        if chosen is not None and share * (FEWEST_BLOCKS if overlap > _TOLERABLE_OVERLAP else _BLOCKS_WANTED) > 1:
            return chosen
        chosen, overlap = sides, new_overlap
        if (sides == _WHOLE).all():
            break
    return sides


class _OfIndex:
    """Blocks of the windows that start in one box of tiles. What one episode has of it is a piece."""

    def __init__(self, column: WindowColumn, sources: Sequence[TiledSource], sides: Rows | None) -> None:
        self._index = index = column.index
        sources = [source for source in sources if any(user.index is index for user in source.users)]
        footprints = [_Footprint(source, [user for user in source.users if user.index is index]) for source in sources]
        count = len(index.counts)
        self.sides = _choose_sides(footprints, index.strides) if sides is None else sides
        lead, origins = footprints[0], as_array(footprints[0].first.origins)
        # Where each episode's first window starts in the stored array.
        self._origins = np.zeros_like(index.counts)
        for axis, (anchor, low, _) in lead.spans.items():
            self._origins[:, anchor] = index.firsts[anchor] + low + (origins if lead.first.flat and not axis else 0)
        if lead.first.flat:
            together = np.zeros(count, np.int64) if 0 in lead.spans else np.arange(count)
        else:
            together = np.searchsorted(sources[0].tiling.row_edges, origins, side="right")
        self._first_cells = self._cells(np.arange(count), np.zeros_like(index.counts))
        self._grids = (self._cells(np.arange(count), index.counts - 1) - self._first_cells + 1) * (index.counts > 0)
        self._first_pieces = offsets_of(self._grids.prod(axis=1))
        episodes = np.repeat(np.arange(count), np.diff(self._first_pieces))
        within = unravelled(np.arange(len(episodes)) - self._first_pieces[episodes], self._grids[episodes])
        cells = within + self._first_cells[episodes]
        starts = cells * self.sides - self._origins[episodes]
        lows = ceil_div(starts, index.strides)
        highs = ceil_div(starts + self.sides, index.strides)
        lows, highs = lows * (within > 0), np.minimum(highs, index.counts[episodes])
        self._blocks = np.unique(np.column_stack([together[episodes], cells]), axis=0, return_inverse=True)[1].ravel()
        order = np.argsort(self._blocks, kind="stable")
        self._episodes, self._lows, self._shapes = episodes[order], lows[order], (highs - lows)[order]
        self._starts = offsets_of(self._shapes.prod(axis=1))
        firsts = np.flatnonzero(np.diff(self._blocks[order], prepend=-1))
        self.edges = self._starts[np.append(firsts, len(order))]
        shares = np.max([footprint.shares(self.sides, footprint.extents) for footprint in footprints], axis=0)
        self.shares = np.maximum.reduceat(shares[self._episodes], firsts)

    def _cells(self, episodes: Rows, places: Rows) -> Rows:
        cells: Rows = np.maximum(self._origins[episodes] + places * self._index.strides, 0) // self.sides
        return cells

    def rows_of(self, items: Rows) -> Rows:
        pieces = part_at(self._starts, items)
        places = unravelled(items - self._starts[pieces], self._shapes[pieces]) + self._lows[pieces]
        episodes = self._episodes[pieces]
        rows: Rows = self._index.starts[episodes] + ravelled(places, self._index.counts[episodes])
        return rows

    def blocks_of(self, rows: Rows) -> Rows:
        episodes, places = self._index.places(rows)
        within = self._cells(episodes, places) - self._first_cells[episodes]
        pieces: Rows = self._first_pieces[episodes] + ravelled(within, self._grids[episodes])
        return self._blocks[pieces]


class _OfView:
    """The blocks of some rows of other blocks. Like the view itself, they list each row."""

    def __init__(self, whole: _WindowBlocks, rows: Rows) -> None:
        used, self._blocks, counts = np.unique(whole.blocks_of(rows), return_inverse=True, return_counts=True)
        self.edges, self.shares = offsets_of(counts), whole.shares[used]
        self._rows = np.argsort(self._blocks, kind="stable")

    def rows_of(self, items: Rows) -> Rows:
        return self._rows[items]

    def blocks_of(self, rows: Rows) -> Rows:
        return self._blocks[rows]


class _OfParts:
    """The blocks of several columns, end to end."""

    def __init__(self, parts: Sequence[_WindowBlocks]) -> None:
        self._parts = parts
        self._starts = offsets_of([part.edges[-1] for part in parts])
        self._first_blocks = offsets_of([len(part.shares) for part in parts])
        ends = (part.edges[1:] + start for part, start in zip(parts, self._starts, strict=False))
        self.edges = np.concatenate([[0], *ends])
        self.shares = np.concatenate([part.shares for part in parts])

    def _by_part(self, numbers: Rows, method: str, shifts: Rows) -> Rows:
        results = np.empty_like(numbers)
        for part, at in by_number(part_at(self._starts, numbers)):
            results[at] = getattr(self._parts[part], method)(numbers[at] - self._starts[part]) + shifts[part]
        return results

    def rows_of(self, items: Rows) -> Rows:
        return self._by_part(items, "rows_of", self._starts)

    def blocks_of(self, rows: Rows) -> Rows:
        return self._by_part(rows, "blocks_of", self._first_blocks)


class _Free:
    """Rows that need no tiles cached, in blocks that are small enough to mix with others."""

    _ROWS = 1024

    def __init__(self, length: int) -> None:
        self.edges = np.append(np.arange(0, length, self._ROWS), length)
        self.shares = np.full(len(self.edges) - 1, 1 / _BLOCKS_WANTED**2)

    def rows_of(self, items: Rows) -> Rows:
        return items

    def blocks_of(self, rows: Rows) -> Rows:
        return rows // self._ROWS


def window_blocks(columns: Mapping[str, Column], sources: Sequence[TiledSource], sides: Iterable[Any] = ()) -> BlockMap:
    """Return the blocks of some fields' windows, for the sources that do not fit in memory, the costliest first.

    `sides` has the blocks' sizes from a saved state. Without it they are chosen.
    """
    given_sides, used_sides = iter(sides), list[list[int]]()

    def of_column(column: Column) -> _WindowBlocks:
        if isinstance(column, RowView):
            whole = of_column(column.base)
            is_all = isinstance(column.selection, range) and column.selection == range(len(column.base))
            return whole if is_all else _OfView(whole, as_array(column.selection))
        if isinstance(column, ConcatColumn):
            return _OfParts(list(map(of_column, column.parts)))
        if not (isinstance(column, WindowColumn) and id(column.index) in indexes):
            return _Free(len(column))
        given = next(given_sides, None)
        blocks = _OfIndex(column, sources, None if given is None else np.maximum(np.array(given, np.int64), 1))
        used_sides.append(blocks.sides.tolist())
        return blocks

    indexes = {id(user.index) for source in sources for user in source.users}
    blocks = of_column(columns[field_cut_from(sources[0], columns)])
    numbers = {id(users[0]): number for number, users in enumerate(window_sources(columns))}
    spec = {
        "fields": [name for name, column in columns.items() if window_columns(column)],
        "sources": [[numbers[id(source.users[0])], source.least_tile_bytes, source.memory] for source in sources],
        "sides": used_sides,
        "digest": digest(blocks.edges, blocks.shares),
    }
    return BlockMap(blocks.edges, blocks.rows_of, spec, blocks.shares)


def saved_window_blocks(columns: Mapping[str, Column], spec: Spec) -> BlockMap:
    """Return the blocks that have this spec."""
    columns = {name: columns[name] for name in spec["fields"]}
    groups = window_sources(columns)
    sources = [replace(TiledSource.of(groups[number], least), memory=size) for number, least, size in spec["sources"]]
    return window_blocks(columns, sources, spec["sides"])
