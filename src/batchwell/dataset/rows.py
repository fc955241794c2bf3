"""Checks the rows that users ask for, and composes one selection of rows with another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.hashing import digest

# A range takes no memory, however many rows it selects.
Selection: TypeAlias = range | Rows


def as_array(selection: Selection) -> Rows:
    if isinstance(selection, range):
        return np.arange(selection.start, selection.stop, selection.step, dtype=np.int64)
    return selection


def look_up(selection: Selection, rows: Rows) -> Rows:
    """Return `selection[rows]`."""
    if not isinstance(selection, range):
        return selection[rows]
    return rows + selection.start if selection.step == 1 else rows * selection.step + selection.start


def compose(outer: Selection, inner: Selection) -> Selection:
    """Return `outer[inner]`."""
    if isinstance(outer, range) and isinstance(inner, range):
        return range(
            outer.start + inner.start * outer.step, outer.start + inner.stop * outer.step, outer.step * inner.step
        )
    return look_up(outer, as_array(inner))


def join(selections: Sequence[Selection]) -> Selection:
    return selections[0] if len(selections) == 1 else np.concatenate([as_array(part) for part in selections])


def selection_digest(selection: Selection) -> str:
    """Return text that is equal for equal rows, whether a range or an array holds them."""
    if len(selection) == 0:
        return "none"
    first, step = int(selection[0]), int(selection[1] - selection[0]) if len(selection) > 1 else 1
    if isinstance(selection, range) or (np.diff(selection) == step).all():
        return f"{len(selection)} from {first} by {step}"
    return digest(selection)


def parse_rows(rows: object, length: int) -> Selection:
    """Check a slice, list, array or mask of rows, and count negative rows from the end."""
    if isinstance(rows, slice):
        return range(length)[rows]
    given = np.asarray(rows)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iub"):
        found = repr(rows) if given.ndim == 0 else f"{given.dtype} of shape {given.shape}"
        raise TypeError(f"Rows must be a slice, or a flat list or array of integers or booleans, not {found}.")
    if given.dtype.kind == "b":
        if len(given) != length:
            raise IndexError(f"The mask has {len(given):,} entries, but the dataset has {length:,} rows.")
        return np.flatnonzero(given).astype(np.int64, copy=False)
    if given.size == 0:
        return np.empty(0, np.int64)
    lowest, highest = int(given.min()), int(given.max())
    if lowest < -length or highest >= length:
        raise out_of_range(highest if highest >= length else lowest, length)
    found_rows = given.astype(np.int64)
    if lowest < 0:
        found_rows[found_rows < 0] += length
    return found_rows


def out_of_range(row: int, length: int) -> IndexError:
    return IndexError(f"Row {row} is out of range: the dataset has {length:,} rows.")
