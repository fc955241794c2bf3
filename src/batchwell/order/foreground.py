"""Defines the sampler that centres patches on the labelled voxels of their masks."""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows, index_type, offsets_of, part_at
from batchwell._native.hashing import derive_key, digest
from batchwell._native.shuffles import uniform_at
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import Column, Region, read_decoded
from batchwell.dataset.field import decoded, summary
from batchwell.dataset.rows import selection_digest
from batchwell.dataset.table import Table
from batchwell.dataset.views import ConcatColumn, RowView, by_number
from batchwell.dataset.window_index import ravelled, unravelled
from batchwell.dataset.windows import WindowColumn
from batchwell.errors import unknown, whole_number
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.order.samplers import Sampler
from batchwell.order.streams import Epoch, Stream

# So many voxels are kept of each class in each mask. Fewer are, down to the least, where all would exceed the total.
_MOST_VOXELS, _LEAST_VOXELS, _TOTAL_VOXELS = 10_000, 16, 1 << 25
# A larger mask is scanned in slabs of about this size, if its file can be read in parts.
_SLAB_BYTES = 64 << 20
_LARGEST_CLASS = 2.0**62
# A sample draws its row, whether it is centred, any window, a class and a voxel.
_DRAWS = 5


class _Voxels(NamedTuple):
    """Mask `m` has the classes from `classes[m]` to `classes[m + 1]`, and class `c` the `places` between its `edges`.

    A place is a flat index over the axes of the mask up to the last that windows cut.
    """

    classes: Rows
    edges: Rows
    places: Array


def _slabs(masks: Column, row: int, sizes: Rows) -> Iterator[tuple[int, Array]]:
    """Yield the parts of a mask, which has `sizes` on its leading axes, each with its start on the first."""
    rows, context, tile = np.array([row]), ReadContext(), masks.stored_layout().tile
    length = int(sizes[0])
    size = masks.fixed_bytes or math.prod(sizes.tolist()) * masks.field.dtype.itemsize
    if tile is None or size <= _SLAB_BYTES:
        yield 0, read_decoded(masks, rows, context)[0]
        return
    grain = tile[0] if tile else 1
    step = max(1, _SLAB_BYTES * length // size // grain) * grain
    for start in range(0, length, step):
        region = Region(np.array([[start]]), (min(step, length - start),))
        yield start, decoded(masks.read(rows, context, region), masks.field, context)[0]


def _thinned(places: Rows, count: int) -> Rows:
    """Return up to `count` of the places. Each has a fixed draw and the lowest stay, so slabs make no difference."""
    return places if len(places) <= count else np.sort(places[np.argpartition(uniform_at(0, places), count)[:count]])


def _places_by_class(slabs: Iterable[tuple[int, Array]], depth: int, quota: int) -> list[Rows]:
    """Return some places of each class above 0 in one mask, and about `quota` at most in all."""
    kept: dict[int, Rows] = {}
    for start, slab in slabs:
        flat = np.flatnonzero(slab > 0)
        labels = slab.reshape(-1)[flat]
        if labels.dtype.kind not in "iu":
            labels = np.ceil(labels.astype(np.float64).clip(max=_LARGEST_CLASS)).astype(np.int64)
        places = flat // max(1, math.prod(slab.shape[depth:])) + start * math.prod(slab.shape[1:depth])
        for label, at in by_number(labels):
            kept[label] = _thinned(np.concatenate([kept.get(label, places[:0]), places[at]]), _MOST_VOXELS)
    count = max(_LEAST_VOXELS, quota // max(1, len(kept)))
    return [_thinned(kept[label], count) for label in sorted(kept)]


def _scanned(masks: Column, sizes: Rows) -> _Voxels:
    """Read every mask, each of which has a row of `sizes`."""
    quota, depth = _TOTAL_VOXELS // len(masks), sizes.shape[1]
    place_type = index_type(int(sizes.prod(axis=1).max()))

    def of_rows(rows: Rows) -> list[list[Array]]:
        every: Iterable[Iterable[tuple[int, Array]]]
        # Small masks may share a chunk. Of those whose shapes vary, the files' sizes tell little.
        if 0 < masks.fixed_bytes <= _SLAB_BYTES:
            every = ([(0, mask)] for mask in read_decoded(masks, rows, ReadContext()))
        else:
            every = (_slabs(masks, row, sizes[row]) for row in rows.tolist())
        return [[places.astype(place_type) for places in _places_by_class(slabs, depth, quota)] for slabs in every]

    by_row: dict[int, list[Array]] = {}
    for rows, results in scan([masks], of_rows, "Finding the foreground"):
        by_row.update(zip(rows.tolist(), results, strict=True))
    by_mask = [by_row[row] for row in range(len(masks))]
    by_class = [places for classes in by_mask for places in classes]
    classes, edges = (offsets_of(list(map(len, groups))) for groups in (by_mask, by_class))
    return _Voxels(classes, edges, np.concatenate([np.empty(0, place_type), *by_class]))


def _voxels(masks: Column, sizes: Rows) -> _Voxels:
    """Return the result of a scan, from the user's cache folder if the masks have not changed since the last."""
    if not masks.paths():
        return _scanned(masks, sizes)
    name = ["foreground", masks.paths()[0], masks.fingerprint(), sizes.shape[1]]
    state = masks.cache_key()
    if (content := index_cache.load_bytes(name, state)) is not None:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return _Voxels(**arrays)
    voxels, buffer = _scanned(masks, sizes), io.BytesIO()
    np.savez(buffer, **voxels._asdict())
    index_cache.save_bytes(name, state, buffer.getvalue())
    return voxels


def _whole_rows(column: Column, name: str) -> list[tuple[WindowColumn, int]]:
    """Return the rows that a column's windows were cut from, in order, each with the column that cuts it."""
    if isinstance(column, ConcatColumn):
        return [row for part in column.parts for row in _whole_rows(part, name)]
    if isinstance(column, WindowColumn) and any(cut.anchor is not None for cut in column.cuts):
        return [(column, episode) for episode in np.flatnonzero(np.diff(column.index.starts)).tolist()]
    if not isinstance(column, RowView):
        raise ValueError(
            f"Foreground draws patches, but {name!r} is not cut into any. Pass the loader what windows() gives, as in "
            f"windows({{{name!r}: (range(64),) * 3, ...}}). Call map() and cache() before windows()."
        )
    every = _whole_rows(column.base, name)
    starts, chosen, place = _first_windows(every), [], 0
    while place < len(column):
        number = int(part_at(starts, column.selection[place]))
        windows = range(starts[number], starts[number + 1])
        if selection_digest(column.selection[place : place + len(windows)]) != selection_digest(windows):
            raise ValueError(
                f"Foreground needs all the windows of each row, but only some of {column.locate(place)} are here. "
                "Take subsets and holdouts before windows()."
            )
        chosen.append(every[number])
        place += len(windows)
    return chosen


def _first_windows(rows: list[tuple[WindowColumn, int]]) -> Rows:
    """Return the number of each row's first window when they are laid end to end, and then their total."""
    return offsets_of([column.index.counts[episode].prod() for column, episode in rows])


class _Masks:
    """Some rows of the masks that one column cuts into windows, with their foreground."""

    def __init__(self, windows: WindowColumn, episodes: Rows) -> None:
        self._index, self._episodes, self._sizes = windows.index, episodes, windows.sizes[episodes]
        self._cuts = [cut for cut in windows.cuts if cut.anchor is not None]
        self.voxels = _voxels(RowView(windows.column, episodes, windows.column.field), self._sizes)

    def windows(self, episodes: Rows, wants_foreground: Array, draws: Array) -> Rows:
        """Return a window of each episode, counted from its first. `draws` has three for each."""
        masks = np.searchsorted(self._episodes, episodes)
        classes, edges, places = self.voxels
        index, counts = self._index, self._index.counts[episodes]
        windows = _between(np.zeros_like(episodes), counts.prod(axis=1), draws[:, 0])
        centred = np.flatnonzero(wants_foreground & (classes[masks + 1] > classes[masks]))
        episodes, masks, counts = episodes[centred], masks[centred], counts[centred]
        chosen = _between(classes[masks], classes[masks + 1], draws[centred, 1])
        voxels = unravelled(places[_between(edges[chosen], edges[chosen + 1], draws[centred, 2])], self._sizes[masks])
        # On an axis that only other fields are cut on, the window stays where it was drawn.
        anchors = unravelled(windows[centred], counts)
        for cut in self._cuts:
            assert cut.anchor is not None
            middle = (cut.offsets.min() + cut.offsets.max() + 1) // 2
            anchors[:, cut.anchor] = index.nearest(episodes, cut.anchor, voxels[:, cut.axis] - middle)
        windows[centred] = ravelled(anchors, counts)
        return windows


def _between(starts: Rows, stops: Rows, draws: Array) -> Rows:
    numbers: Rows = starts + (draws * (stops - starts)).astype(np.int64)
    return numbers


class _ForegroundStream(Stream):
    """The draws of a `Foreground`. They need no list, so each rank draws only its own positions."""

    mode = "sampler"

    def __init__(self, sampler: Foreground, column: Column, seed: int) -> None:
        super().__init__(len(column), seed)
        rows = _whole_rows(column, sampler.field)
        numbers = {windows: number for number, windows in enumerate(dict(rows))}
        self._length = sampler.num_samples
        self._share = sampler.share
        self._starts = _first_windows(rows)
        self._owners, self._episodes = np.array([(numbers[windows], episode) for windows, episode in rows]).T
        self._masks = [
            _Masks(windows, np.unique(self._episodes[self._owners == number])) for windows, number in numbers.items()
        ]
        self._digest = digest(
            self._length, repr(self._share), *(part for masks in self._masks for part in masks.voxels)
        )

    def length(self, epoch: int) -> int:
        return self._length

    def _drawn_at(self, key: int, positions: Rows) -> Rows:
        draws = uniform_at(key, np.add.outer(positions * _DRAWS, np.arange(_DRAWS)).ravel()).reshape(-1, _DRAWS)
        rows = (draws[:, 0] * len(self._episodes)).astype(np.int64)
        windows = self._starts[rows]
        for number, at in by_number(self._owners[rows]):
            episodes = self._episodes[rows[at]]
            windows[at] += self._masks[number].windows(episodes, draws[at, 1] < self._share, draws[at, 2:])
        return windows

    def epoch(self, epoch: int, world_size: int) -> Epoch:
        return Epoch(functools.partial(self._drawn_at, derive_key(self.seed, epoch, "order")))

    def rows_digest(self, epoch: int) -> str:
        return self._digest


class Foreground(Sampler):
    """Draws `num_samples` windows an epoch, of which a `share` are centred on what the mask `field` labels.

    A draw picks a row evenly. With the chance `share` it then picks one of that row's classes above 0, one of that
    class's voxels, and the window whose centre is nearest. Otherwise, or if the row has no such class, it picks any of
    the row's windows.

    The masks are scanned once, for up to 10,000 voxels of each row and class, which are kept in the cache folder.
    """

    def __init__(self, field: str, num_samples: int, share: float = 0.5) -> None:
        if not isinstance(field, str):
            raise TypeError(f"Foreground takes the name of the field of masks, not {field!r:.60}.")
        if not (isinstance(share, Real) and 0 <= share <= 1):
            raise ValueError(f"share must be a number from 0 to 1, not {share!r}.")
        self.field: str = field
        self.num_samples: int = whole_number("num_samples", num_samples, 1)
        self.share: float = float(share)

    def __len__(self) -> int:
        return self.num_samples

    def stream(self, table: Table | None, row_count: int, seed: int) -> Stream:
        if table is None:
            raise TypeError("Foreground reads the masks of a Batchwell Dataset. For other data, use Weighted.")
        if self.field not in table.columns:
            raise ValueError(unknown("field in Foreground:", self.field, table.columns))
        column = table.columns[self.field]
        if column.field.dtype.kind not in "biuf" or not row_count:
            raise ValueError(
                f"Foreground needs masks of numbers, but {self.field!r} has {row_count:,} of {summary(column.field)}."
            )
        return _ForegroundStream(self, column, seed)
