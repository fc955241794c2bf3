"""Cuts the rows of a dataset into windows, slices or patches, and reads only the steps that each one has."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, TypeAlias, cast

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.hashing import digest
from batchwell._native.pickling import attributes_except
from batchwell.dataset.column import Column, ComputedColumn, Region, Storage
from batchwell.dataset.episodes import axes_with_steps, flat_steps
from batchwell.dataset.field import FILL_MODES, Field, can_hold, fixed_shape, is_text, marks_name, summary
from batchwell.dataset.lineage import Windows
from batchwell.dataset.memory import IndexColumn
from batchwell.dataset.ragged_column import as_sequence
from batchwell.dataset.rows import Selection, look_up
from batchwell.dataset.table import Table
from batchwell.dataset.tiles import BoxRanges, BoxReader, held_tiles, item_bytes, read_boxes, sizes_of
from batchwell.dataset.views import ConcatColumn, RowView, by_number, unwrap
from batchwell.dataset.window_index import Cut, Wanted, WindowIndex, parse_fields, parse_pad
from batchwell.errors import unknown
from batchwell.io.context import ReadContext
from batchwell.io.store import Range

Fill: TypeAlias = str | float
# Where some windows of a batch hang over an end, all are read step by step if their steps are this few or this large.
_FEW_STEPS, _LARGE_STEP_BYTES = 32, 1024
_INT64 = np.dtype(np.int64)


def _folded(places: Rows, sizes: Rows, fill: Fill) -> Rows:
    """Return the real steps that padding shows at `places`, as `np.pad` has them. A number shows the edge at first."""
    if fill == "wrap":
        return places % sizes
    if fill == "reflect":
        period = np.maximum(2 * sizes - 2, 1)
        return np.minimum(places % period, period - places % period)
    return np.minimum(np.maximum(places, 0), sizes - 1)


def _window_axes(field: Field, cuts: Sequence[Cut]) -> str | None:
    """Name the axes of a window: as its source's are, or else with t for the one that is cut, or as a patch's."""
    axes, rank = field.axes, len(field.shape)
    if axes is None and not is_text(field) and any(cut.keeps_axis for cut in cuts):
        if cuts[-1].axis == 0:
            axes = axes_with_steps(dataclasses.replace(field, shape=field.shape[1:]))
        elif len(cuts) == rank <= 3:
            axes = "dhw"[-rank:]
        elif rank in (3, 4) and len(cuts) == rank - 1 == cuts[-1].axis + 1 and field.shape[-1] in (1, 3, 4):
            axes = "dhwc"[-rank:]
    dropped = [cut.axis for cut in cuts if not cut.keeps_axis]
    return "".join(letter for axis, letter in enumerate(axes or "") if axis not in dropped) or None


class _OfWindows(ComputedColumn):
    """A column with a row for each window of `index`."""

    def __init__(self, index: WindowIndex, field: Field, *settings: str | Array) -> None:
        self.index = index
        self.field = field
        self._identity = digest(index.digest(), *settings)

    def __len__(self) -> int:
        return len(self.index)

    def fingerprint(self) -> str:
        return self._identity


class _Anchors(_OfWindows):
    """The field `step`."""

    def __init__(self, index: WindowIndex) -> None:
        axes = len(index.firsts)
        super().__init__(index, Field(_INT64, (axes,) if axes > 1 else ()), "step")

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        anchors = self.index.find(rows, context)[1]
        return (anchors if self.field.shape else anchors[:, 0]).copy()


def _places(cut: Cut, anchors: Rows, sizes: Rows) -> Rows:
    """Return the steps that a cut asks of each window, in a row for each. Some may lie past an end."""
    return np.add.outer(sizes - 1 if cut.anchor is None else anchors[:, cut.anchor], cut.offsets)


def _spelt(cuts: Iterable[Cut]) -> list[str | Array]:
    return [part for cut in cuts for part in (f"{cut.axis} {cut.anchor} {cut.keeps_axis}", cut.offsets)]


class _RealSteps(_OfWindows):
    """Marks the steps of a field that are real, and not padding."""

    def __init__(self, index: WindowIndex, wanted: Wanted) -> None:
        self._cuts = wanted.cuts
        self._lengths = [index.sizes[wanted.source, cut.axis] for cut in wanted.cuts]
        shape = tuple(len(cut.offsets) for cut in wanted.cuts if cut.keeps_axis)
        axes = None
        if letters := _window_axes(wanted.column.field, wanted.cuts):
            dropped = [cut.axis for cut in wanted.cuts if not cut.keeps_axis]
            kept = (cut.axis for cut in wanted.cuts if cut.keeps_axis)
            axes = "".join(letters[axis - sum(other < axis for other in dropped)] for axis in kept) or None
        # As a mask, that of a patch follows the patch's flips and crops.
        field = Field(np.dtype(bool), shape, axes, "mask" if {"h", "w"} <= set(axes or "") else None)
        super().__init__(index, field, "valid", *_spelt(wanted.cuts), *self._lengths)

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        episodes, anchors = self.index.find(rows, context)
        real = np.ones((len(rows), 1), bool)
        for cut, lengths in zip(self._cuts, self._lengths, strict=True):
            places = _places(cut, anchors, sizes := lengths[episodes])
            is_inside = (places >= 0) & (places < sizes[:, None])
            real = (real[:, :, None] & is_inside[:, None]).reshape(len(rows), -1)
        return real.reshape(len(rows), *(size or 0 for size in self.field.shape))


class WindowColumn(_OfWindows):
    """What `cuts` take of `column`, whose rows are the episodes. With no cuts, that is the whole value.

    A window is read as boxes over the `depth` leading axes. They lie in `source`, in the row `origins[episode]`; or,
    if that is `flat`, in the rows from there on, which are then the first axis. Text, and steps whose shapes only
    reading tells, have no `source` and are read from `column`.
    """

    _box_ranges: BoxRanges | None = None

    def __init__(self, index: WindowIndex, wanted: Wanted, fill: Fill = "edge") -> None:
        column, cuts = wanted.column, wanted.cuts
        self.column, self.cuts, self._fill = column, cuts, fill
        whole = column.field
        lengths = {cut.axis: len(cut.offsets) if cut.keeps_axis else 0 for cut in cuts}
        shape = tuple(lengths.get(axis, size) for axis, size in enumerate(whole.shape) if lengths.get(axis) != 0)
        field = dataclasses.replace(whole, shape=shape, axes=_window_axes(whole, cuts))
        super().__init__(index, field, repr(fill), *_spelt(cuts))
        self.encoded, self.decoder = (False, None) if cuts else (column.encoded, column.decoder)
        self.source: Column | None = None
        self._varying = [axis for axis, size in enumerate(whole.shape) if size is None and axis not in lengths]
        is_unknown = list(lengths) == [0] and any(column.sizes_on_axis(axis) is None for axis in self._varying)
        is_cheap = not cuts and (column.encoded or self._varying or column.storage().in_memory)
        is_plain = not (is_text(whole) or whole.dtype.hasobject or is_unknown or is_cheap)
        flat = flat_steps(column) if is_plain and not any(self._varying) and None not in whole.shape[1:] else None
        boxed_axes = [*lengths, *self._varying] if is_plain else lengths
        self.depth = max([*boxed_axes, 0 if flat else -1]) + 1
        known = {cut.axis: index.sizes[wanted.source, cut.axis] for cut in cuts}
        self.sizes = np.empty((len(column), self.depth), np.int64)
        for axis in range(self.depth):
            self.sizes[:, axis] = known[axis] if axis in known else sizes_of(column, axis)
        self.flat = flat is not None
        self.origins: Selection = range(len(column))
        if is_plain and item_bytes(column, self.depth):
            self.source, self.origins = flat or unwrap(column)

    def __getstate__(self) -> dict[str, object]:
        return attributes_except(self, "_reader", "_box_ranges")

    def reading_with(self, reader: BoxReader, ranges: BoxRanges) -> WindowColumn:
        """Return the same windows, with the boxes of `source` taken from `reader`."""
        other = copy.copy(self)
        vars(other).update(_reader=reader, _box_ranges=ranges)
        return other

    @property
    def source_depth(self) -> int:
        """How many axes of the samples of `source` the boxes have."""
        return self.depth - self.flat

    @functools.cached_property
    def _reader(self) -> BoxReader:
        assert self.source is not None
        return held_tiles(self.source, self.source_depth) or functools.partial(read_boxes, self.source)

    @functools.cached_property
    def _are_runs(self) -> list[bool]:
        return [bool((np.diff(cut.offsets) == 1).all()) for cut in self.cuts]

    @functools.cached_property
    def _slides(self) -> bool:
        """Whether a window is a run of small steps, whose padding shows no step from further in."""
        is_run = self.depth == 1 and self._are_runs == [True] and self._fill not in ("reflect", "wrap")
        return is_run and self.fixed_bytes < len(self.cuts[0].offsets) * _LARGE_STEP_BYTES

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        episodes, anchors = self.index.find(rows, context)
        if self.source is None:
            return self._read_samples(episodes, anchors, context) if self.cuts else self.column.read(episodes, context)
        if not self._varying:
            return self._read_alike(episodes, anchors, context)
        samples: list[Any] = [None] * len(rows)
        shapes = np.unique(self.sizes[episodes][:, self._varying], axis=0, return_inverse=True)[1].reshape(-1)
        for _, places in by_number(shapes):
            for place, sample in zip(places, self._read_alike(episodes[places], anchors[places], context), strict=True):
                samples[place] = sample
        return samples

    def _in_source(self, episodes: Rows, corners: Rows, shape: Sequence[int]) -> tuple[Rows, int, Region | None]:
        """Return some boxes of episodes as the starts, the length and the region of runs of `source`."""
        starts = look_up(self.origins, episodes)
        if self.flat:
            return starts + corners[:, 0], shape[0], Region(corners[:, 1:], tuple(shape[1:])) if shape[1:] else None
        return starts, 1, Region(corners, tuple(shape)) if shape else None

    def _boxes(self, episodes: Rows, corners: Rows, shape: Sequence[int], context: ReadContext) -> Array:
        starts, count, region = self._in_source(episodes, corners, shape)
        runs = self._reader(starts, count, context, region)
        return runs if self.flat else runs[:, 0]

    def byte_ranges(self, rows: Rows) -> Iterator[Range]:
        episodes, anchors = self.index.find(rows, ReadContext())
        if self.source is None and not self.cuts:
            yield from self.column.byte_ranges(np.unique(episodes))
        if self._box_ranges is None:
            return
        # Each window lies in the box from its first step to its last, but for padding that wraps around.
        sizes = self.sizes[episodes]
        corners, shapes = np.zeros_like(sizes), sizes.copy()
        for cut in self.cuts:
            lengths = sizes[:, cut.axis]
            anchor = lengths - 1 if cut.anchor is None else anchors[:, cut.anchor]
            first, last = (
                np.clip(anchor + offset, 0, lengths - 1) for offset in (cut.offsets.min(), cut.offsets.max())
            )
            corners[:, cut.axis], shapes[:, cut.axis] = first, last + 1 - first
        for _, places in by_number(np.unique(shapes, axis=0, return_inverse=True)[1].reshape(-1)):
            if sizes[places].all():
                yield from self._box_ranges(
                    *self._in_source(episodes[places], corners[places], shapes[places[0]].tolist())
                )

    def _read_alike(self, episodes: Rows, anchors: Rows, context: ReadContext) -> Array:
        """Read windows whose episodes have the same sizes on the axes that are not cut."""
        sizes = self.sizes[episodes]
        corners, shape = np.zeros_like(sizes), sizes[0].tolist()
        # For each window and axis, whether the steps are one run within the episode.
        whole = np.ones(sizes.shape, bool)
        for cut, is_run in zip(self.cuts, self._are_runs, strict=True):
            axis, count = cut.axis, len(cut.offsets)
            first = (sizes[:, axis] - 1 if cut.anchor is None else anchors[:, cut.anchor]) + cut.offsets[0]
            corners[:, axis], shape[axis] = first, count
            whole[:, axis] = is_run and (first >= 0) & (first + count <= sizes[:, axis])
        rest = [size or 0 for size in self.column.field.shape[self.depth :]]
        if 0 in shape:
            out = np.empty((len(episodes), *shape, *rest), self.field.dtype)
        elif whole.all():
            out = self._boxes(episodes, corners, shape, context)
        elif self._slides and sizes.min() >= shape[0]:
            out = self._slid(episodes, corners, shape, np.flatnonzero(~whole), context)
        elif whole[:, 1:].all() and (shape[0] <= _FEW_STEPS or self.fixed_bytes >= shape[0] * _LARGE_STEP_BYTES):
            out = self._by_steps(episodes, corners, shape, context)
        else:
            out = context.empty((len(episodes), *shape, *rest), self.field.dtype)
            boxed, stepped = whole.all(axis=1), whole[:, 1:].all(axis=1)
            for chosen, read in ((boxed, self._boxes), (stepped & ~boxed, self._by_steps)):
                if chosen.any():
                    out[chosen] = read(episodes[chosen], corners[chosen], shape, context)
            for place in np.flatnonzero(~stepped).tolist():
                out[place] = self._from_around(episodes[place : place + 1], anchors[place : place + 1], context)
        return out.squeeze(tuple(cut.axis + 1 for cut in self.cuts if not cut.keeps_axis))

    def _slid(self, episodes: Rows, corners: Rows, shape: Sequence[int], hanging: Rows, context: ReadContext) -> Array:
        """Slide the windows `hanging` over an end into their episodes, read them all, and slide the steps back."""
        count, sizes, firsts = shape[0], self.sizes[episodes[hanging]], corners[hanging]
        corners[hanging] = slid = np.minimum(np.maximum(firsts, 0), sizes - count)
        out = self._boxes(episodes, corners, shape, context)
        places = firsts + np.arange(count)
        shown = _folded(places, sizes, self._fill)
        padded = out.reshape(-1, *out.shape[2:]).take(shown - slid + hanging[:, None] * count, axis=0)
        if self._fill not in FILL_MODES:
            padded[places != shown] = self._fill
        out[hanging] = padded
        return out

    def _by_steps(self, episodes: Rows, corners: Rows, shape: Sequence[int], context: ReadContext) -> Array:
        """Read each step of the first axis as a box of its own."""
        offsets, sizes = self.cuts[0].offsets, self.sizes[episodes, :1]
        places = corners[:, :1] + (offsets - offsets[0])
        each = corners.repeat(len(offsets), axis=0)
        each[:, 0] = _folded(places, sizes, self._fill).ravel()
        out = self._boxes(episodes.repeat(len(offsets)), each, [1, *shape[1:]], context)
        out = out.reshape(*places.shape, *out.shape[2:])
        if self._fill not in FILL_MODES:
            out[(places < 0) | (places >= sizes)] = self._fill
        return out

    def _from_around(self, episode: Rows, anchor: Rows, context: ReadContext) -> Array:
        """Read the box around one window's real steps, and take the window from that."""
        sizes = self.sizes[episode]
        asked = [_places(cut, anchor, sizes[:, cut.axis])[0] for cut in self.cuts]
        shown = [_folded(places, sizes[:, cut.axis], self._fill) for cut, places in zip(self.cuts, asked, strict=True)]
        corner, shape = np.zeros_like(sizes), sizes[0].tolist()
        for cut, steps in zip(self.cuts, shown, strict=True):
            corner[0, cut.axis], shape[cut.axis] = steps.min(), int(steps.max() - steps.min()) + 1
        if self.source is None:
            window = np.array(self.column.read(episode, context, Region(corner, tuple(shape)))[0], object)
        else:
            window = self._boxes(episode, corner, shape, context)[0]
        for cut, places, steps in zip(self.cuts, asked, shown, strict=True):
            if not np.array_equal(steps, np.arange(steps[0], steps[0] + window.shape[cut.axis])):
                window = window.take(steps - steps.min(), cut.axis)
            if self._fill not in FILL_MODES:
                window[(slice(None),) * cut.axis + (places != steps,)] = self._fill
        return window

    def _read_samples(self, episodes: Rows, anchors: Rows, context: ReadContext) -> Values:
        """Read windows that cannot be copied as boxes."""
        cut, sizes = self.cuts[0], self.sizes[episodes, :1]
        if self.depth > 1:
            dropped = tuple(cut.axis for cut in self.cuts if not cut.keeps_axis)
            alone = (
                self._from_around(episodes[at : at + 1], anchors[at : at + 1], context) for at in range(len(sizes))
            )
            return [window.squeeze(dropped).tolist() for window in alone]
        places = _places(cut, anchors, sizes[:, 0])
        shown = _folded(places, sizes, self._fill)
        # Windows that overlap share the cost of a step, which may be that of decoding it.
        pairs = np.column_stack([episodes.repeat(places.shape[1]), shown.ravel()])
        distinct, which = np.unique(pairs, axis=0, return_inverse=True)
        steps = self.column.read(distinct[:, 0].copy(), context, Region(distinct[:, 1:], (1,)))
        samples: list[Any] = []
        step_numbers = which.reshape(places.shape)
        for episode, numbers, padding in zip(episodes.tolist(), step_numbers, places != shown, strict=True):
            window = as_sequence([steps[at][0] for at in numbers.tolist()], self.column.locate(episode))
            if self._fill not in FILL_MODES and isinstance(window, np.ndarray):
                window[padding] = self._fill
            samples.append(window if cut.keeps_axis else window[0])
        return samples if fixed_shape(self.field) is None else np.stack(samples)

    def row_bytes(self) -> int:
        if self.fixed_bytes or not self.cuts:
            return self.fixed_bytes or self.column.row_bytes()
        shares = [len(cut.offsets) / max(1, self.sizes[:, cut.axis].mean()) for cut in self.cuts]
        return int(self.column.row_bytes() * np.prod(shares))

    def storage(self) -> Storage:
        return (self.column if self.source is None else self.source).storage()

    def fingerprint(self) -> str:
        return digest(self._identity, self.column.fingerprint())

    def cache_key(self) -> str:
        return digest(self._identity, self.column.cache_key())

    def paths(self) -> list[str]:
        return self.column.paths()

    def files_read(self) -> Iterable[str]:
        return self.column.files_read()

    def locate(self, row: int) -> str:
        episodes, anchors = self.index.find(np.array([row]), ReadContext())
        return f"{self.column.locate(int(episodes[0]))}, step {', '.join(map(str, anchors[0]))}"

    def close(self) -> None:
        self.column.close()


def window_columns(column: Column) -> list[WindowColumn]:
    """Return the columns of windows of which `column` is a view or a join."""
    base = unwrap(column)[0]
    if isinstance(base, ConcatColumn):
        return [windows for part in base.parts for windows in window_columns(part)]
    return [base] if isinstance(base, WindowColumn) else []


def with_window_columns(column: Column, change: Callable[[WindowColumn], Column]) -> Column:
    """Return the same view or join, of what `change` makes of each column of windows in it."""
    if not window_columns(column):
        return column
    if isinstance(column, RowView):
        return RowView(with_window_columns(column.base, change), column.selection, column.field)
    if isinstance(column, ConcatColumn):
        return ConcatColumn([with_window_columns(part, change) for part in column.parts], column.field)
    return change(cast(WindowColumn, column))


def _fill_of(name: str, wanted: Wanted, given: Fill | Mapping[str, Fill]) -> Fill:
    fill = given.get(name, given.get(wanted.source, "edge")) if isinstance(given, Mapping) else given
    if not isinstance(fill, Number | np.bool_):
        if not isinstance(fill, str) or fill not in FILL_MODES:
            raise ValueError(unknown("fill, which is a number or a word:", fill, FILL_MODES))
        return fill
    if not can_hold(wanted.column.field.dtype, fill):
        raise ValueError(
            f"{name!r} is {summary(wanted.column.field)}, which cannot hold fill={fill}. "
            f"Give each field its own, as in fill={{{name!r}: 'edge', ...}}."
        )
    return fill


def windows(
    table: Table,
    fields: object,
    stride: int | Sequence[int],
    pad: object,
    fill: Fill | Mapping[str, Fill],
    cover: bool,
    along: str | None,
) -> Table:
    """Return a table with a row for each window."""
    wanted = parse_fields(fields, table, along)
    sides = parse_pad(pad)
    if isinstance(fill, Mapping):
        for name in fill:
            if name not in {*wanted, *(field.source for field in wanted.values())}:
                raise ValueError(unknown("field in fill:", name, wanted))
    anchored = {name: field for name, field in wanted.items() if any(cut.anchor is not None for cut in field.cuts)}
    fills = {name: _fill_of(name, field, fill) for name, field in anchored.items()}
    if isinstance(fill, Mapping) and sides != (0, 0) and set(fills.values()) != {"edge"}:
        for name, field in anchored.items():
            if field.column.field.kind == "mask" and name not in fill and field.source not in fill:
                raise ValueError(f"Padding the mask {name!r} needs a fill of its own, as in fill={{{name!r}: 0, ...}}.")
    index = WindowIndex(wanted, stride, sides, cover)

    def whole(column: Column) -> Column:
        return WindowColumn(index, Wanted("", column, ()))

    columns: dict[str, Column] = {
        name: WindowColumn(index, field, fills.get(name, "edge")) for name, field in wanted.items()
    }
    added: dict[str, Column] = {"episode": whole(IndexColumn(len(table))), "step": _Anchors(index)}
    added |= {marks_name(name): _RealSteps(index, field) for name, field in anchored.items() if sides != (0, 0)}
    for name in added.keys() & columns.keys():
        raise ValueError(
            f"windows adds the field {name!r}. Give yours another name, as in {{'my_{name}': ({name!r}, offsets)}}."
        )
    episodes = whole(IndexColumn(len(table)) if table.episodes is None else table.episodes)
    files = table.files and whole(table.files)
    return Table(columns | added, files=files, episodes=episodes, lineage=Windows(table, index))
