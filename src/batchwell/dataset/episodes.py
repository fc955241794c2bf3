"""Joins the flat rows of a dataset into episodes, each of which is then one row with an axis of steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import MOST_SAMPLE_BYTES, Column, Layout, Region, Wrapper, joined_if_alike, too_large
from batchwell.dataset.field import Field, channel_axis, decoded, fixed_shape, is_text
from batchwell.dataset.labels import RowLabels, read_labels
from batchwell.dataset.lineage import Episodes
from batchwell.dataset.rows import as_array, rows_of_runs
from batchwell.dataset.table import Table
from batchwell.dataset.views import ConcatColumn, RowView, shared_concat, starts_of, unwrap
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import Range

# Listing more steps than this would take more memory than fetching them ahead is worth.
_MOST_STEPS_AHEAD = 1 << 22


def axes_with_steps(step: Field) -> str | None:
    """Return the axes of a sequence of such steps, if they are named or their shape leaves no doubt."""
    if step.axes is not None or len(step.shape) < 3:
        return "t" + (step.axes or ("", "c", "hw")[len(step.shape)])
    try:
        return "tchw" if channel_axis(step, "") == 0 else "thwc"
    except ValueError:
        return None


def as_sequence(steps: Values, where: str) -> Array | list[object]:
    """Return the steps of one sample as one array, or as a list if they are text."""
    joined = steps if isinstance(steps, np.ndarray) else joined_if_alike(list(steps))
    if isinstance(joined, list) and isinstance(joined[0], np.ndarray):
        other = next(place for place, step in enumerate(joined) if step.shape != joined[0].shape)
        raise DataError(
            f"{where}: the steps do not form one array, as the first has the shape {joined[0].shape} and step {other} "
            f"after it {joined[other].shape}. Resize them first, with cache(transforms=...)."
        )
    return joined


class EpisodeColumn(Wrapper):
    """Row `i` is the rows of `base` from `edges[i]` to `edges[i + 1]`."""

    def __init__(self, base: Column, edges: Rows) -> None:
        self.edges, self._lengths = edges, np.diff(edges)
        step, length = base.field, int(self._lengths[0]) if len(set(self._lengths.tolist())) == 1 else None
        axes = None if is_text(step) else axes_with_steps(step)
        super().__init__(base, dataclasses.replace(step, shape=(length, *step.shape), axes=axes))
        self.encoded, self.decoder = False, None

    def __len__(self) -> int:
        return len(self._lengths)

    def _read(self, rows: Rows, firsts: Rows, counts: Rows, context: ReadContext, region: Region | None) -> list[Any]:
        """Read `counts[i]` steps of each episode, from its step `firsts[i]` on."""
        field, starts = self.base.field, self.edges[rows] + firsts
        nothing = np.empty((0, *(size or 0 for size in field.shape)), field.dtype)
        if not counts.any():
            return [nothing] * len(rows)
        if fixed_shape(field) is not None:
            return self.base.read_runs(starts, counts, context, region).samples()
        steps = self.base.read(rows_of_runs(starts, counts), context, region and region.repeated(counts))
        steps, edges = decoded(steps, field, context), [0, *np.cumsum(counts).tolist()]
        return [
            as_sequence(steps[start:stop], self.locate(row)) if start < stop else nothing
            for row, start, stop in zip(rows.tolist(), edges, edges[1:], strict=False)
        ]

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        lengths = self._lengths[rows]
        if (size := int(lengths.max()) * self.base.fixed_bytes) > MOST_SAMPLE_BYTES:
            raise too_large(self.locate(int(rows[lengths.argmax()])), size)
        if fixed_shape(self.field) is not None:
            return self.base.read_runs(self.edges[rows], lengths, context).stacked()
        return self._read(rows, np.zeros_like(rows), lengths, context, None)

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        firsts, counts = region.corners[:, 0], np.full(len(rows), region.shape[0])
        if (firsts + counts > self._lengths[rows]).any():
            raise IndexError(f"A region of shape {region.shape} lies outside its episode.")
        within = Region(region.corners[:, 1:], region.shape[1:]) if len(region.shape) > 1 else None
        if fixed_shape(self.base.field) is not None:
            return self.base.read_runs(self.edges[rows] + firsts, counts, context, within).stacked()
        return joined_if_alike(self._read(rows, firsts, counts, context, within))

    def sizes_on_axis(self, axis: int) -> Rows | None:
        return Column.sizes_on_axis(self, axis) if axis else self._lengths

    def stored_layout(self) -> Layout:
        tile, has_blocks = self.base.stored_layout()
        return Layout((1, *([size or 1 << 62 for size in self.base.field.shape] if tile is None else tile)), has_blocks)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        if not self._lengths[rows].any() or int(self._lengths[rows].sum()) > _MOST_STEPS_AHEAD:
            return ()
        return self.base.byte_ranges(rows_of_runs(self.edges[rows], self._lengths[rows]))

    def blocks(self, rows: Rows) -> Rows | None:
        return self.base.blocks(self.edges[rows])

    def unwritten_rows(self, rows: Rows) -> Array | None:
        return self.base.unwritten_rows(self.edges[rows + 1] - 1)

    def row_bytes(self) -> int:
        return max(self.base.row_bytes(), self.base.fixed_bytes) * int(self.edges[-1]) // len(self)

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), "episodes", self.edges)

    def cache_key(self) -> str:
        return digest(self.base.cache_key(), "episodes", self.edges)

    def locate(self, row: int) -> str:
        return f"{self.base.locate(int(self.edges[row]))} on (episode {row})"


def flat_steps(column: Column) -> tuple[Column, Rows] | None:
    """If `column` has episodes of flat rows, return those rows, and the one at which each episode starts."""
    base, selection = unwrap(column)
    if isinstance(base, EpisodeColumn):
        return base.base, base.edges[as_array(selection)]
    parts = list(map(flat_steps, base.parts)) if isinstance(base, ConcatColumn) else [None]
    flat_parts = [part for part in parts if part]
    if len(flat_parts) < len(parts) or len({steps.field for steps, _ in flat_parts}) > 1:
        return None
    flats: Sequence[Column] = [steps for steps, _ in flat_parts]
    offsets = starts_of(flats)[:-1]
    firsts = np.concatenate([starts + offset for (_, starts), offset in zip(flat_parts, offsets, strict=True)])
    return shared_concat(flats), firsts[as_array(selection)]


def _given_ends(ends: ArrayLike, length: int, where: str) -> Rows:
    given = np.asarray(ends)
    if given.ndim != 1 or not given.size or given.dtype.kind not in "iu":
        fix = " For flags, pass np.flatnonzero(flags) + 1." if given.dtype.kind in "bf" else ""
        raise TypeError(f"ends must be whole numbers, each the row after an episode's last, not {ends!r:.60}.{fix}")
    edges = np.concatenate([[0], given.astype(np.int64)])
    if len(wrong := np.flatnonzero((np.diff(edges) <= 0) | (edges[1:] > length))):
        episode, end = int(wrong[0]), int(given[wrong[0]])
        cause = f"past the {length:,} rows" if end > length else f"which is not after its start at {edges[episode]:,}"
        raise DataError(
            f"{where}: episode {episode} ends at {end:,}, {cause}. ends must rise, each the row after an episode's "
            "last, and count through all the files. For lengths, pass np.cumsum(lengths)."
        )
    if edges[-1] < length:
        raise DataError(
            f"{where}: the last {length - edges[-1]:,} rows lie after the end of the last episode. If ends has each "
            "episode's last row, add 1 to each; for lengths, pass np.cumsum(lengths). If those rows are an unfinished "
            f"episode, add {length} to ends, or leave them out with subset(slice({edges[-1]}))."
        )
    return edges


def _refuse_returning(labels: Array, firsts: Rows, parts: Rows, where: str) -> None:
    """Refuse a label that starts two runs in one part, since the runs may be one episode or two."""
    first_rows: dict[tuple[object, ...], int] = {}
    for row, part, label in zip(firsts.tolist(), parts.tolist(), labels[firsts].tolist(), strict=True):
        if (earlier := first_rows.setdefault((part, *label), row)) != row:
            raise DataError(
                f"{where}, row {row}: the episode {', '.join(map(repr, label))} of row {earlier} comes back after "
                "another. If its rows are one series, sort them first, with subset(np.argsort(values, kind='stable')). "
                "If each run is an episode, pass ends=; or, if each file counts its own, open the files one by one "
                "and join them with batchwell.concat."
            )


def episodes(table: Table, where: str, by: RowLabels | None, ends: ArrayLike | None, seams: Array | None) -> Table:
    """Return a table with a row for each episode. `seams` marks the rows from 1 on that start another source."""
    if by is not None and ends is not None:
        raise ValueError("Episodes are told either by a field or by their ends. Pass one of by and ends.")
    if not len(table):
        raise DataError(f"{where}: there are no rows to make an episode of.")
    edges = np.array([0, len(table)]) if ends is None else _given_ends(ends, len(table), where)
    if by is not None:
        labels = read_labels(table, by, "by").reshape(len(table), -1)
        if labels.dtype.kind == "f" and np.isnan(labels).any():
            row = int(np.isnan(labels).any(axis=1).argmax())
            raise DataError(f"{where}, row {row}: the episode is NaN. Fill it in, or leave the row out with subset().")
        is_first = (labels[1:] != labels[:-1]).any(axis=1)
        edges = np.flatnonzero(np.concatenate([[True], is_first if seams is None else is_first | seams, [True]]))
        parts = np.searchsorted([] if seams is None else np.flatnonzero(seams), edges[:-1])
        _refuse_returning(labels, edges[:-1], parts, where)
    files = table.files and RowView(table.files, edges[:-1], table.files.field)
    columns = {name: EpisodeColumn(column, edges) for name, column in table.columns.items()}
    return Table(columns, files=files, lineage=Episodes(table, edges))
