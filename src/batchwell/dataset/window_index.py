"""Reads the arguments of `windows`, and numbers the windows in memory that grows only with the episodes."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from batchwell._native.arrays import Rows, offsets_of, part_at
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field, summary
from batchwell.dataset.table import Table
from batchwell.dataset.tiles import sizes_of
from batchwell.errors import DataError, unknown, whole_number
from batchwell.io.context import ReadContext

LAST, ALL, FIT = "last", "all", "fit"
Pad: TypeAlias = int | Literal["all"]
Padding: TypeAlias = tuple[Pad, Pad] | Literal["fit"]
# Past the end of any axis.
WHOLE_AXIS = 1 << 60
_MOST_OFFSETS = 1 << 26
_FORMS = 'Give a range or a list of offsets, one offset, "last" or None; or a tuple of those for a patch.'


class Cut(NamedTuple):
    """The steps at `offsets` on one axis of a field."""

    axis: int
    # They count from this coordinate of the window's anchor, or from the last step if it is None.
    anchor: int | None
    offsets: Rows
    keeps_axis: bool


class Wanted(NamedTuple):
    """One field of the windows: the episodes' column that it is cut from, and how."""

    source: str
    column: Column
    cuts: tuple[Cut, ...]


def unravelled(numbers: Rows, shapes: Rows) -> Rows:
    """Return the coordinates of flat indices, each in its own row of `shapes`."""
    places = np.empty_like(shapes)
    for axis in reversed(range(shapes.shape[1])):
        numbers, places[:, axis] = np.divmod(numbers, shapes[:, axis])
    return places


def ravelled(places: Rows, shapes: Rows) -> Rows:
    """Return the flat indices of coordinates, each in its own row of `shapes`."""
    numbers = places[:, 0]
    for axis in range(1, shapes.shape[1]):
        numbers = numbers * shapes[:, axis] + places[:, axis]
    return numbers


def _is_number(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_listed(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(_is_number, value))


def _cut(name: str, axis: int, anchor: int, given: object) -> Cut:
    if isinstance(given, str) and given == LAST:
        return Cut(axis, None, np.zeros(1, np.int64), False)
    is_range = isinstance(given, range) and len(given) <= _MOST_OFFSETS
    offsets = np.asarray(given if is_range or _is_number(given) or _is_listed(given) or hasattr(given, "dtype") else [])
    if offsets.ndim > 1 or not offsets.size or offsets.dtype.kind not in "iu":
        raise ValueError(f"The offsets of {name!r} cannot be {given!r:.60}. {_FORMS}")
    return Cut(axis, anchor, offsets.astype(np.int64).reshape(-1), offsets.ndim == 1)


def _axes(name: str, column: Column, count: int, along: str | None) -> list[int]:
    """Return the `count` axes of a field that its offsets are for."""
    field = column.field
    if count > len(field.shape):
        fix = "Pass None for its whole value, or join the rows with episodes() first."
        raise ValueError(f"{name!r} has offsets for {count} of its axes, but is {summary(field)}. {fix}")
    if along is None:
        return list(range(count))
    if count > len(along) or any((field.axes or "").count(letter) != 1 for letter in along[:count]):
        raise ValueError(
            f"along={along!r} does not give {count} of the axes of {name!r}, which is {summary(field)}. "
            "Name a field's axes with axes= when opening the data."
        )
    return [(field.axes or "").index(letter) for letter in along[:count]]


def _require_steps(name: str, field: Field, rows_are_times: bool) -> None:
    """Refuse to take the first axis of a field for its steps, if it is known to be something else."""
    letter = (field.axes or "?")[0]
    if letter in "hc" or (rows_are_times and letter != "t"):
        explicit = f"pass along={letter!r}" if field.axes else "give it a letter with axes=, and pass that as along="
        raise ValueError(
            f"{name!r} is {summary(field)}, whose first axis is not time. If each row is one step, join the rows with "
            f"episodes() first. To cut that axis all the same, {explicit}."
        )


def parse_fields(fields: object, table: Table, along: str | None) -> dict[str, Wanted]:
    """Return how each field of the windows is cut."""
    columns = table.columns
    if not isinstance(fields, Mapping) or not fields or not all(isinstance(name, str) for name in fields):
        raise TypeError(f"windows takes a mapping of field to offsets, as in {{'x': range(4)}}, not {fields!r:.60}.")
    if along is not None and not (isinstance(along, str) and len(set(along)) == len(along) > 0):
        raise ValueError(f"along must be the letters of different axes, such as 'hw', not {along!r}.")
    given: dict[str, tuple[str, object]] = {}
    for name, value in fields.items():
        is_pair = isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[0], str)
        source, offsets = value if is_pair and (value[0] != LAST or LAST in columns) else (name, value)
        if source not in columns:
            raise ValueError(unknown("field in windows:", source, columns))
        given[name] = source, offsets
    patches = [
        len(offsets) for _, offsets in given.values() if isinstance(offsets, list | tuple) and not _is_listed(offsets)
    ]
    rank = max([*patches, len(along or "")])
    wanted = {}
    for name, (source, offsets) in given.items():
        # Beside a patch of as many axes, a tuple of numbers is one place in it.
        is_place = isinstance(offsets, tuple) and len(offsets) == rank > 1
        by_axis = offsets if isinstance(offsets, list | tuple) and (is_place or not _is_listed(offsets)) else [offsets]
        axes = [] if offsets is None else _axes(source, columns[source], len(by_axis), along)
        if axes and not rank:
            _require_steps(source, columns[source].field, table.times is not None)
        cuts = (_cut(name, axis, at, by_axis[at]) for at, axis in enumerate(axes) if by_axis[at] is not None)
        wanted[name] = Wanted(source, columns[source], tuple(sorted(cuts, key=lambda cut: cut.axis)))
    return wanted


def parse_pad(pad: object) -> Padding:
    """Return how many steps may hang over the start and over the end, or else "fit"."""
    if isinstance(pad, str) and pad == FIT:
        return "fit"
    sides = list(pad) if isinstance(pad, list | tuple) else [pad, pad]
    if len(sides) != 2 or any(isinstance(side, str) and side != ALL for side in sides):
        raise ValueError(f'pad must be a number, "all", (before, after) of those, or "fit", not {pad!r}.')
    before, after = (ALL if isinstance(side, str) and side == ALL else whole_number("pad", side) for side in sides)
    return before, after  # type: ignore[return-value]


def _may_differ_by_one(first: Wanted, second: Wanted, anchor: int, is_patch: bool) -> bool:
    """Tell whether two fields are cut along time, on which observations often have a step more than actions."""
    fields = first.column.field, second.column.field
    if "mask" in (field.kind for field in fields) and all(len(field.shape) > 2 for field in fields):
        return False
    letters = {
        field.axes[cut.axis]
        for field, wanted in zip(fields, (first, second), strict=True)
        for cut in wanted.cuts
        if field.axes and cut.anchor == anchor
    }
    return "t" in letters or not (is_patch or letters & set("dhw"))


def _require_in_step(first: tuple[Wanted, Rows], second: tuple[Wanted, Rows], anchor: int, is_patch: bool) -> None:
    """Refuse two fields unless they are equally long or, along time, one has a step more throughout."""
    (wanted, lengths), (other, other_lengths) = first, second
    gaps = other_lengths - lengths
    is_odd = gaps != 0
    if is_odd.any() and _may_differ_by_one(wanted, other, anchor, is_patch):
        is_odd = min((gaps != gap for gap in (0, -1, 1)), key=np.count_nonzero)
    if is_odd.any():
        row = int(is_odd.argmax())
        raise DataError(
            f"{wanted.column.locate(row)}: in episode {row}, {wanted.source!r} has {lengths[row]:,} steps but "
            f"{other.source!r} has {other_lengths[row]:,}, so their windows would be out of step. Lengths disagree in "
            f"{is_odd.sum():,} episodes. Leave those out with subset(), or bring the fields to one length with "
            "cache(transforms=...)."
        )


class WindowIndex:
    """Gives each window's episode and anchor. Windows are in order of episode, and then of anchor.

    On each axis, episode `e` has `counts[e]` anchors. They go from `firsts` by `strides`, and none passes `lasts[e]`.
    So the one anchor of an axis that is padded to fit is its `lasts`, which lies before `firsts`.
    """

    def __init__(
        self, wanted: Mapping[str, Wanted], stride: int | Sequence[int], padding: Padding, cover: bool
    ) -> None:
        pad = (0, 0) if isinstance(padding, str) else padding
        cuts = [(field, cut) for field in wanted.values() for cut in field.cuts]
        anchors = sorted({cut.anchor for _, cut in cuts if cut.anchor is not None})
        if not anchors or anchors[-1] >= len(anchors):
            raise ValueError("Some field needs offsets on each axis, such as range(4) or 0, to place the windows by.")
        strides = list(stride) if isinstance(stride, list | tuple) else [stride] * len(anchors)
        if len(strides) != len(anchors):
            raise ValueError(f"stride must be a number, or one for each of the {len(anchors)} axes, not {stride!r}.")
        self.strides = np.array([whole_number("stride", step, 1) for step in strides])
        columns = {(field.source, cut.axis): field.column for field, cut in cuts}
        self.sizes = {(source, axis): sizes_of(column, axis) for (source, axis), column in columns.items()}
        firsts, lasts, column = [], [], cuts[0][0].column
        # For each anchor, the axis that it lies on, and the lowest and highest offset from it.
        self._reaches: list[tuple[int, int, int]] = []
        for anchor in anchors:
            on_axis = [(field, cut, self.sizes[field.source, cut.axis]) for field, cut in cuts if cut.anchor == anchor]
            offsets = np.concatenate([cut.offsets for _, cut, _ in on_axis])
            low, high = int(offsets.min()), int(offsets.max())
            if any(isinstance(side, int) and side > high - low for side in pad):
                raise ValueError(
                    f"pad={pad} would give windows with no real step, as they span {high - low + 1}. "
                    f"Pass at most {high - low}, or 'all'."
                )
            firsts.append(-low - pad[0] if isinstance(pad[0], int) else 0)
            ends = [
                sizes - 1 - (cut.offsets.max() - pad[1] if isinstance(pad[1], int) else 0) for _, cut, sizes in on_axis
            ]
            lasts.append(np.minimum.reduce(ends))
            self._reaches.append((on_axis[0][1].axis, low, high))
            for first, second in itertools.combinations([(field, sizes) for field, _, sizes in on_axis], 2):
                _require_in_step(first, second, anchor, len(anchors) > 1)
        self.firsts = np.array(firsts)
        self.lasts = np.column_stack(lasts)
        spans = self.lasts - self.firsts
        rounding = self.strides - 1 if cover else 0
        self.counts = np.where(spans < 0, 0, (spans + rounding) // self.strides + 1)
        if padding == FIT:
            self.counts[spans < 0] = 1
            self.lasts = np.where(spans < 0, self.firsts - -spans // 2, self.lasts)
        self.counts[np.minimum.reduce(list(self.sizes.values())) == 0] = 0
        self.starts = offsets_of(self.counts.prod(axis=1))
        self._require_windows(column, {name: sizes for (name, _), sizes in reversed(self.sizes.items())})

    def _require_windows(self, column: Column, lengths: Mapping[str, Rows]) -> None:
        short = np.flatnonzero(np.diff(self.starts) == 0)
        if not len(short):
            if not len(self):
                raise DataError("There are no rows to cut windows from.")
            return
        row = int(short[0])
        steps = min(int(sizes[row]) for sizes in lengths.values())
        cause = f"{column.locate(row)}: episode {row} has {steps:,} steps, which is too short for a window"
        fix = "Use nearer offsets, or let windows hang over the ends with pad=, as in pad='fit'."
        if not len(self):
            raise DataError(f"{cause}, and so is every other. {fix}")
        warnings.warn(f"{cause}. {len(short):,} of {len(self.counts):,} episodes give none. {fix}", stacklevel=5)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def digest(self) -> str:
        return digest(self.firsts, self.strides, self.lasts, self.counts)

    def places(self, windows: Rows) -> tuple[Rows, Rows]:
        """Return each window's episode, and the number of its anchor on each axis."""
        episodes = part_at(self.starts, windows)
        rest = windows - self.starts[episodes]
        places = np.empty((len(windows), len(self.firsts)), np.int64)
        for axis in range(len(self.firsts) - 1, 0, -1):
            rest, places[:, axis] = np.divmod(rest, self.counts[episodes, axis])
        places[:, 0] = rest
        return episodes, places

    def nearest(self, episodes: Rows, axis: int, coordinates: Rows) -> Rows:
        """Return the number of each episode's anchor that lies nearest to a coordinate, on one axis of anchors."""
        first, stride, last = self.firsts[axis], self.strides[axis], self.counts[episodes, axis] - 1
        before = np.clip((coordinates - first) // stride, 0, last)
        after = np.minimum(before + 1, last)
        low, high = (np.minimum(first + number * stride, self.lasts[episodes, axis]) for number in (before, after))
        numbers: Rows = np.where(high - coordinates < coordinates - low, after, before)
        return numbers

    def find(self, windows: Rows, context: ReadContext) -> tuple[Rows, Rows]:
        """Return each window's episode and anchor. The fields of a batch share both arrays."""

        def anchored() -> tuple[Rows, Rows]:
            episodes, places = self.places(windows)
            return episodes, np.minimum(places * self.strides + self.firsts, self.lasts[episodes])

        return context.once(self, windows, anchored)

    def boxes(self, windows: Rows) -> tuple[Rows, Rows]:
        """Return the start and the stop of a box around each window: among the episodes, and then on their axes."""
        episodes, anchors = self.find(windows, ReadContext())
        shape = len(windows), max(self._reaches)[0] + 2
        starts = np.zeros(shape, np.int64)
        stops = np.full(shape, WHOLE_AXIS)
        starts[:, 0], stops[:, 0] = episodes, episodes + 1
        for places, (axis, low, high) in zip(anchors.T, self._reaches, strict=True):
            starts[:, axis + 1], stops[:, axis + 1] = np.maximum(places + low, 0), np.maximum(places + high, 0) + 1
        return starts, stops
