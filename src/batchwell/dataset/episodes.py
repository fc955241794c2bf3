"""Joins the flat rows of a dataset into episodes, each of which is then one row with an axis of steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.column import Column
from batchwell.dataset.episode_edges import (
    TimeStep,
    edges_at_gaps,
    edges_of_labels,
    given_edges,
    marked_rows,
    refuse_gaps,
)
from batchwell.dataset.field import Field, channel_axis, is_text
from batchwell.dataset.labels import RowLabels, read_labels
from batchwell.dataset.lineage import Episodes
from batchwell.dataset.ragged_column import RaggedColumn, as_one_ragged
from batchwell.dataset.rows import as_array
from batchwell.dataset.scanning import read_column
from batchwell.dataset.table import Table
from batchwell.dataset.views import ConcatColumn, RowView
from batchwell.errors import DataError, listing, whole_number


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


def _marked_edges(table: Table, by: RowLabels | None, start: int | None, end: int | None) -> Rows:
    """Return the edges of episodes that begin with the value `start`, or close with the value `end`."""
    name = next(iter(table.columns)) if by is None and len(table.columns) == 1 else by
    if not isinstance(name, str) or name not in table.columns:
        raise ValueError(
            f"start and end are looked for in one of the fields {listing(table.columns)}. Name it first, as in "
            "episodes('tokens', end=0)."
        )
    marker = whole_number("end", end, -(2**63)) if start is None else whole_number("start", start, -(2**63))
    firsts = marked_rows(name, table.columns[name], marker) + (start is None)
    # The shards of one folder may be cut anywhere, but no episode runs from one dataset of a `concat` into the next.
    joined = table.datasets
    seams = joined.starts if isinstance(joined, ConcatColumn) else np.array([0, len(table)])
    places = np.searchsorted(firsts, seams := np.unique(seams))
    is_new = firsts[np.minimum(places, len(firsts) - 1)] != seams
    return np.insert(firsts, places[is_new], seams[is_new])


def _refuse_uneven_times(table: Table, where: str) -> None:
    """Refuse to make one episode of rows that lie along a time with gaps: a coordinate, or a sorted field of dates."""
    dates = [
        name for name, column in table.columns.items() if column.field.dtype.kind == "M" and not column.field.shape
    ]
    for name in dates:
        times = read_labels(table, name, "episodes")
        if (times[1:] >= times[:-1]).all():
            refuse_gaps(times, name, where)
            return
    if table.times is not None:
        refuse_gaps(np.asarray(read_column("time", table.times)), str(table.times.meaning["name"]), where)


def _with_times(table: Table) -> Table:
    """Return the table with its coordinate of time as a field, in place of a model calendar's plain seconds."""
    if table.times is None:
        return table
    return table.with_columns({**table.columns, str(table.times.meaning["name"]): table.times})


def episodes(
    table: Table,
    where: str,
    by: RowLabels | None,
    ends: ArrayLike | None,
    start: int | None,
    end: int | None,
    step: TimeStep | None,
    find_seams: Callable[[Table], Array],
) -> Table:
    """Return a table with a row for each episode. `find_seams` marks the rows from 1 on that start another source."""
    ways = {"ends": ends, "start": start, "end": end, "step": step}
    given = [name for name, value in ways.items() if value is not None]
    if len(given) > 1 or (by is not None and ends is not None):
        raise ValueError(f"Episodes are told in one way. Pass one of {' and '.join(['by', *given][-2:])}.")
    if step is not None and by is None:
        raise ValueError("step is that of a field of times. Name it first, as in episodes('time', step='6h').")
    if not len(table):
        raise DataError(f"{where}: there are no rows to make an episode of.")
    if ends is not None:
        edges = given_edges(ends, len(table), where)
    elif start is not None or end is not None:
        edges = _marked_edges(table, by, start, end)
    elif by is not None:
        labels = read_labels(_with_times(table), by, "by")
        seams = find_seams(table) if isinstance(by, str) else None
        edges = edges_of_labels(labels, seams, where) if step is None else edges_at_gaps(labels, step, seams, where)
    else:
        _refuse_uneven_times(table, where)
        edges = np.array([0, len(table)])
    files = table.files and RowView(table.files, np.minimum(edges[:-1], len(table) - 1), table.files.field)
    columns = {name: EpisodeColumn(column, edges) for name, column in table.columns.items()}
    return Table(columns, files=files, lineage=Episodes(table, edges))
