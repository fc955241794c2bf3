"""Joins the flat rows of a dataset into episodes, each of which is then one row with an axis of steps."""

from __future__ import annotations

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field, channel_axis, is_text
from batchwell.dataset.labels import RowLabels, read_labels
from batchwell.dataset.lineage import Episodes
from batchwell.dataset.ragged_column import RaggedColumn, as_one_ragged
from batchwell.dataset.rows import as_array
from batchwell.dataset.table import Table
from batchwell.dataset.views import RowView
from batchwell.errors import DataError


def axes_with_steps(step: Field) -> str | None:
    """Return the axes of a sequence of such steps, if they are named or their shape leaves no doubt."""
    if step.axes is not None or len(step.shape) < 3:
        return "t" + (step.axes or ("", "c", "hw")[len(step.shape)])
    try:
        return "tchw" if channel_axis(step, "") == 0 else "thwc"
    except ValueError:
        return None


class EpisodeColumn(RaggedColumn):
    """Episodes of the rows of `base`. If all are equally long, a batch of them is one array."""

    def __init__(self, base: Column, edges: Rows) -> None:
        step, lengths = base.field, np.diff(edges)
        length = int(lengths[0]) if len(lengths) and lengths.min() == lengths.max() else None
        axes = None if is_text(step) else axes_with_steps(step)
        super().__init__(base, edges, dataclasses.replace(step, shape=(length, *step.shape), axes=axes))

    def locate(self, row: int) -> str:
        first_step = min(int(self.offsets[np.array([row])][0]), len(self.base) - 1)
        return f"{self.base.locate(first_step)} on (episode {row})"


def flat_steps(column: Column) -> tuple[Column, Rows] | None:
    """If the rows of `column` are runs of flat rows, return those, and the one at which each run starts."""
    flat = as_one_ragged(column)
    return flat and (flat[0].base, flat[0].offsets[as_array(flat[1])])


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
