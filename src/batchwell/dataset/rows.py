"""Checks the rows that users ask for, and composes one selection of rows with another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from batchwell._native.arrays import Rows, offsets_of, part_at
from batchwell._native.hashing import digest

# Runs that are shorter than this on average cost less as an array of rows.
_SHORTEST_RUN = 1024


class Runs:
    """Several runs of consecutive rows. Run `i` starts at the row `starts[i]`, and at the place `edges[i]`."""

    def __init__(self, starts: Rows, lengths: Rows) -> None:
        self.starts, self.edges = starts, offsets_of(lengths)

    def __len__(self) -> int:
        return int(self.edges[-1])

    def __getitem__(self, places: Any) -> Any:
        if isinstance(places, slice):
            return compose(self, range(len(self))[places])
        runs = self.run_at(places)
        return places - self.edges[runs] + self.starts[runs]

    def run_at(self, places: Rows) -> Rows:
        """Return the number of the run at each place."""
        return part_at(self.edges, places)

    def between(self, start: int, stop: int) -> Selection:
        """Return the rows at the places from `start` to `stop`."""
        edges = np.clip(self.edges, start, max(start, stop))
        return _of_runs(self.starts + edges[:-1] - self.edges[:-1], np.diff(edges))


# A range and runs take no memory, however many rows they select.
Selection: TypeAlias = range | Runs | Rows


def rows_of_runs(starts: Rows, lengths: Rows) -> Rows:
    """Return `lengths[i]` consecutive rows from each `starts[i]`, end to end."""
    rows: Rows = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
    return rows


def _of_runs(starts: Rows, lengths: Rows) -> Selection:
    """Return runs of rows in the form that costs least."""
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    if len(starts) and (starts[1:] == (starts + lengths)[:-1]).all():
        return range(int(starts[0]), int(starts[-1] + lengths[-1]))
    return Runs(starts, lengths) if lengths.sum() > _SHORTEST_RUN * len(starts) else rows_of_runs(starts, lengths)


def _as_runs(selection: Selection) -> Runs | None:
    if isinstance(selection, range) and selection.step == 1:
        return Runs(np.array([selection.start]), np.array([len(selection)]))
    return selection if isinstance(selection, Runs) else None


def as_array(selection: Selection) -> Rows:
    """List the rows of a selection."""
    if isinstance(selection, range):
        return np.arange(selection.start, selection.stop, selection.step, dtype=np.int64)
    return rows_of_runs(selection.starts, np.diff(selection.edges)) if isinstance(selection, Runs) else selection


def look_up(selection: Selection, rows: Rows) -> Rows:
    """Return `selection[rows]`."""
    if not isinstance(selection, range):
        return selection[rows]
    return rows + selection.start if selection.step == 1 else rows * selection.step + selection.start


def stop_of(selection: Selection) -> int:
    """Return the row after the highest one."""
    if isinstance(selection, Runs):
        return int((selection.starts + np.diff(selection.edges)).max())
    highest = [*selection[:1], *selection[-1:]] if isinstance(selection, range) else selection
    return int(np.max(highest, initial=-1)) + 1


def are_consecutive(selection: Selection, starts: Rows, counts: Rows) -> bool:
    """Tell, without looking at each, whether `counts[i]` places from each `starts[i]` have consecutive rows."""
    if isinstance(selection, Runs):
        return bool((selection.run_at(starts) >= selection.run_at(starts + counts - 1)).all())
    return (isinstance(selection, range) and selection.step == 1) or int(counts.max()) == 1


def compose(outer: Selection, inner: Selection) -> Selection:
    """Return `outer[inner]`."""
    if isinstance(outer, range) and isinstance(inner, range):
        return range(
            outer.start + inner.start * outer.step, outer.start + inner.stop * outer.step, outer.step * inner.step
        )
    outer_runs, inner_runs = _as_runs(outer), _as_runs(inner)
    if outer_runs is None or inner_runs is None:
        return look_up(outer, as_array(inner))
    spans = zip(inner_runs.starts.tolist(), np.diff(inner_runs.edges).tolist(), strict=True)
    return join([outer_runs.between(start, start + length) for start, length in spans])


def join(selections: Sequence[Selection]) -> Selection:
    """Return several selections end to end."""
    if len(selections) == 1:
        return selections[0]
    # A few listed rows beside long runs are runs of one.
    listed = sum(len(part) for part in selections if not isinstance(part, range | Runs))
    if sum(map(len, selections)) <= _SHORTEST_RUN * (listed + len(selections)):
        return np.concatenate([as_array(part) for part in selections])
    parts = [_as_runs(part) or Runs(as_array(part), np.ones(len(part), np.int64)) for part in selections]
    starts, lengths = zip(*((part.starts, np.diff(part.edges)) for part in parts), strict=True)
    return _of_runs(np.concatenate(starts), np.concatenate(lengths))


def selection_digest(selection: Selection) -> str:
    """Return text that is equal for equal rows, whether a range or an array holds them."""
    if len(selection) == 0:
        return "none"
    if isinstance(selection, Runs):
        return digest(selection.starts, selection.edges)
    first = int(selection[0])
    step = int(selection[1] - selection[0]) if len(selection) > 1 else 1
    if isinstance(selection, range) or (np.diff(selection) == step).all():
        return f"{len(selection)} from {first} by {step}"
    return digest(selection)


def parse_rows(rows: object, length: int) -> range | Rows:
    """Check a slice, range, list, array or mask of rows, and count negative rows from the end."""
    if isinstance(rows, slice):
        return range(length)[rows]
    if isinstance(rows, range) and rows:
        first, last = parse_rows([rows[0], rows[-1]], length)
        # One that passes from negative rows to others is two runs, and is listed.
        if last - first == rows[-1] - rows[0]:
            return range(first, last + (1 if rows.step > 0 else -1), rows.step)
    given = np.asarray(rows)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iub"):
        described = repr(rows) if given.ndim == 0 else f"{given.dtype} of shape {given.shape}"
        raise TypeError(f"Rows must be a slice, or a flat list or array of integers or booleans, not {described}.")
    if given.dtype.kind == "b":
        if len(given) != length:
            raise IndexError(f"The mask has {len(given):,} entries, but the dataset has {length:,} rows.")
        return np.flatnonzero(given).astype(np.int64, copy=False)
    if given.size == 0:
        return np.empty(0, np.int64)
    lowest, highest = int(given.min()), int(given.max())
    if lowest < -length or highest >= length:
        raise out_of_range(highest if highest >= length else lowest, length)
    indices = given.astype(np.int64)
    if lowest < 0:
        indices[indices < 0] += length
    return indices


def out_of_range(row: int, length: int) -> IndexError:
    return IndexError(f"Row {row} is out of range: the dataset has {length:,} rows.")
