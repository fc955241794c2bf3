"""Finds the rows of a table that share data, so that no split parts them.

A table's lineage is a hidden column that every view carries. It is never read. Instead, rows are traced down through
its views to boxes of stored rows, and rows whose boxes overlap share data. Runs of rows are traced whole, so an episode
of a billion steps costs no more than one of ten.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Rows, Values, offsets_of, part_at
from batchwell.dataset.column import Column, ComputedColumn
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.packing import CutDocuments, PackingPlan
from batchwell.dataset.rows import Runs, as_array, look_up, rows_of_runs
from batchwell.dataset.table import Table
from batchwell.dataset.views import ConcatColumn, RowView, by_number
from batchwell.dataset.window_index import WHOLE_AXIS, WindowIndex
from batchwell.io.context import ReadContext


class _Node(ComputedColumn):
    """A part of a lineage. It has the field of a column of paths, so that it can be joined with one."""

    field = Field(TEXT, ())

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        raise NotImplementedError("A lineage is traced, not read.")

    def fingerprint(self) -> str:
        return f"file {self._length}"


class StoredRows(_Node):
    """The rows of whatever `key` names."""

    def __init__(self, key: Hashable, length: int) -> None:
        super().__init__(length)
        self.key = key


class StoredGroups(StoredRows):
    """Rows that were traced before they were written. Each has the number of its group, by episode and by overlap."""

    def __init__(self, key: Hashable, by_episode: Rows, by_overlap: Rows) -> None:
        super().__init__(key, len(by_episode))
        self.by_episode, self.by_overlap = by_episode, by_overlap


class ListedFiles(_Node):
    """A file for each row, from a listing that names none twice. Its paths matter only beside other paths."""

    def __init__(self, paths: Column) -> None:
        super().__init__(len(paths))
        self.files = paths


class Beside(_Node):
    """Rows that each have data from all of `parts`. A column of paths stands for a file for each row."""

    def __init__(self, parts: Sequence[Column]) -> None:
        super().__init__(len(parts[0]))
        # Datasets that are zipped one at a time would otherwise nest, as deep as there are many.
        self.parts: list[Column] = []
        for part in parts:
            self.parts += part.parts if isinstance(part, Beside) else [part]


class Episodes(_Node):
    """Row `i` is the rows of `steps` from `edges[i]` to `edges[i + 1]`."""

    def __init__(self, steps: Table, edges: Rows) -> None:
        super().__init__(len(edges) - 1)
        self.base, self.edges = lineage_of(steps), edges


class Windows(_Node):
    """The windows that `index` cuts from the rows of `episodes`."""

    def __init__(self, episodes: Table, index: WindowIndex) -> None:
        super().__init__(len(index))
        self.base, self.index = lineage_of(episodes), index


class Sequences(_Node):
    """The rows into which `plan` packs those of `documents`."""

    def __init__(self, documents: Table, plan: PackingPlan) -> None:
        super().__init__(plan.row_count)
        self.base, self.plan = lineage_of(documents), plan


def lineage_of(table: Table) -> Column:
    """Return where a table's rows came from."""
    return table.lineage or table.files or StoredRows(uuid.uuid4(), len(table))


class _Boxes(NamedTuple):
    """Box `i` belongs to `owners[i]`, and spans `lows[i]` to `highs[i]`: first rows, then the axes of a sample."""

    owners: Rows
    lows: Rows
    highs: Rows

    @classmethod
    def of_runs(cls, owners: Rows, starts: Rows, stops: Rows) -> _Boxes:
        return cls(owners, starts[:, None], stops[:, None])

    def at(self, places: Rows) -> _Boxes:
        return _Boxes(self.owners[places], self.lows[places], self.highs[places])

    def with_rows(self, starts: Rows, stops: Rows) -> _Boxes:
        lows, highs = np.column_stack([starts, self.lows[:, 1:]]), np.column_stack([stops, self.highs[:, 1:]])
        return _Boxes(self.owners, lows, highs)

    def shifted(self, shifts: Rows | int) -> _Boxes:
        return self.with_rows(self.lows[:, 0] + shifts, self.highs[:, 0] + shifts)

    def with_rank(self, rank: int) -> _Boxes:
        padding = ((0, 0), (0, max(0, rank - self.lows.shape[1])))
        return _Boxes(self.owners, np.pad(self.lows, padding), np.pad(self.highs, padding, constant_values=WHOLE_AXIS))

    def row_by_row(self) -> tuple[_Boxes, Rows]:
        """Return a copy of each box for each of its rows, and those rows."""
        counts = self.highs[:, 0] - self.lows[:, 0]
        return self.at(np.arange(len(counts)).repeat(counts)), rows_of_runs(self.lows[:, 0], counts)

    def cut_at(self, edges: Rows) -> tuple[_Boxes, Rows]:
        """Cut the boxes where their rows cross `edges`. Return the pieces, and the part that each lies in."""
        firsts = part_at(edges, self.lows[:, 0])
        counts = np.searchsorted(edges, self.highs[:, 0]) - firsts
        pieces = self.at(np.arange(len(counts)).repeat(counts))
        parts = rows_of_runs(firsts, counts)
        starts = np.maximum(pieces.lows[:, 0], edges[parts])
        stops = np.minimum(pieces.highs[:, 0], edges[parts + 1])
        filled = np.flatnonzero(starts < stops)
        return pieces.with_rows(starts, stops).at(filled), parts[filled]


def _run_around(rows: Rows) -> range | None:
    """Return the shortest run that holds the rows, unless one of them repeats."""
    rows = rows if (rows[1:] > rows[:-1]).all() else np.sort(rows)
    return range(rows[0], rows[-1] + 1) if (rows[1:] > rows[:-1]).all() else None


class _Tracer:
    """Collects the pairs of owners whose boxes overlap.

    With `by_episode`, a window stands for its whole episode. With `is_rough`, a list of distinct rows stands for the
    run around them, which saves sorting them but may add pairs.
    """

    def __init__(self, by_episode: bool, is_rough: bool = False) -> None:
        self._by_episode, self._is_rough = by_episode, is_rough
        self._pairs = [np.empty((2, 0), np.int64)]
        self._stored: list[tuple[Column, _Boxes]] = []

    def trace(self, column: Column, boxes: _Boxes) -> None:
        if not len(boxes.owners):
            return
        if isinstance(column, RowView):
            self._trace_view(column, boxes)
        elif isinstance(column, ConcatColumn):
            pieces, parts = boxes.cut_at(column.starts)
            for part, places in by_number(parts):
                self.trace(column.parts[part], pieces.at(places).shifted(-column.starts[part]))
        elif isinstance(column, Beside):
            for side in column.parts:
                self.trace(side, boxes)
        elif isinstance(column, Episodes):
            has_steps = column.edges[boxes.lows[:, 0]] < column.edges[boxes.highs[:, 0]]
            owners, lows, highs = boxes.at(np.flatnonzero(has_steps)).with_rank(2)
            # Padding shows the nearest step.
            ends = column.edges[highs[:, 0]]
            starts = np.minimum(column.edges[lows[:, 0]] + lows[:, 1], ends - 1)
            stops = np.minimum(column.edges[highs[:, 0] - 1] + highs[:, 1], ends)
            self.trace(column.base, _Boxes(owners, lows[:, 1:], highs[:, 1:]).with_rows(starts, stops))
        elif isinstance(column, Windows):
            boxes, rows = boxes.row_by_row()
            lows, highs = column.index.boxes(rows)
            rank = 1 if self._by_episode else None
            windows = _Boxes(boxes.owners, lows[:, :rank], highs[:, :rank])
            # Once overlapping windows are merged, each step is traced once.
            self.trace(column.base, self._merged(np.zeros_like(rows), windows))
        elif isinstance(column, Sequences):
            self._trace_sequences(column, boxes)
        else:
            self._stored.append((column, boxes))

    def _trace_sequences(self, sequences: Sequences, boxes: _Boxes) -> None:
        if isinstance(sequences.plan, CutDocuments):
            # A document runs on from one row into the next, so every row stands for all of them.
            owners = boxes.owners.repeat(np.minimum(boxes.highs[:, 0] - boxes.lows[:, 0], 2))
            documents = _Boxes.of_runs(owners, np.zeros_like(owners), np.full(len(owners), len(sequences.base)))
        else:
            boxes, rows = boxes.row_by_row()
            pieces = sequences.plan.pieces(rows, ReadContext())
            documents = _Boxes.of_runs(
                boxes.owners.repeat(np.diff(pieces.row_edges)), pieces.documents, pieces.documents + 1
            )
        self.trace(sequences.base, self._merged(np.zeros_like(documents.owners), documents))

    def _trace_view(self, view: RowView, boxes: _Boxes) -> None:
        selection = view.selection
        if isinstance(selection, Runs):
            boxes, runs = boxes.cut_at(selection.edges)
            self.trace(view.base, boxes.shifted(selection.starts[runs] - selection.edges[runs]))
        elif isinstance(selection, range) and selection.step == 1:
            self.trace(view.base, boxes.shifted(selection.start))
        elif self._is_rough and len(boxes.owners) == 1 and (run := _run_around(as_array(selection))):
            self.trace(view.base, boxes.with_rows(np.array([run.start]), np.array([run.stop])))
        else:
            boxes, rows = boxes.row_by_row()
            rows = look_up(selection, rows)
            self.trace(view.base, boxes.with_rows(rows, rows + 1))

    def _in_storage(self, column: Column, boxes: _Boxes, path_columns: int) -> tuple[Rows, _Boxes]:
        """Return a key for the file that holds each box, and the boxes within those files."""
        if isinstance(column, StoredGroups):
            boxes, rows = boxes.row_by_row()
            groups = (column.by_episode if self._by_episode else column.by_overlap)[rows]
            boxes = _Boxes.of_runs(boxes.owners, groups, groups + 1)
        if isinstance(column, StoredRows):
            return np.full(len(boxes.owners), hash(column.key)), boxes
        if isinstance(column, ListedFiles) and path_columns == 1:
            return np.full(len(boxes.owners), id(column)), boxes
        boxes, rows = boxes.row_by_row()
        paths = (column.files if isinstance(column, ListedFiles) else column).read(rows, ReadContext())
        keys = np.fromiter(map(hash, map(os.path.normpath, paths)), np.int64)
        return keys, boxes.with_rows(np.zeros_like(rows), np.ones_like(rows))

    def _merged(self, labels: Rows, boxes: _Boxes) -> _Boxes:
        """Pair the owners of overlapping boxes that have one label, and return a box around each such cluster.

        The axes are taken in turn. That never parts boxes that overlap, and does part the tiles of a grid.
        """
        for lows, highs in zip(boxes.lows.T, boxes.highs.T, strict=True):
            order = np.lexsort((lows, labels))
            sorted_highs = highs[np.lexsort((highs, labels))]
            is_apart = (labels[order[1:]] != labels[order[:-1]]) | (lows[order[1:]] >= sorted_highs[:-1])
            labels = np.empty_like(order)
            labels[order] = offsets_of(is_apart)
        owners, lows, highs = boxes.at(order)
        self._pairs.append(np.array([owners[:-1][~is_apart], owners[1:][~is_apart]]))
        firsts = np.flatnonzero(np.append(True, is_apart))
        return _Boxes(owners[firsts], np.minimum.reduceat(lows, firsts), np.maximum.reduceat(highs, firsts))

    def pairs(self) -> Rows:
        """Return two rows of owners. Each column is an overlap, which may be of an owner with itself."""
        if self._stored:
            path_columns = len({column for column, _ in self._stored if not isinstance(column, StoredRows)})
            keys, parts = zip(*(self._in_storage(*stored, path_columns) for stored in self._stored), strict=True)
            rank = max(boxes.lows.shape[1] for boxes in parts)
            joined = map(np.concatenate, zip(*(boxes.with_rank(rank) for boxes in parts), strict=True))
            self._merged(np.concatenate(keys), _Boxes(*joined))
        return np.concatenate(self._pairs, axis=1)


def _overlaps(tables: Sequence[Table], tracer: _Tracer) -> Rows:
    """Return the pairs of tables that overlap, as `_Tracer.pairs` does."""
    for number, table in enumerate(tables):
        if len(table):
            tracer.trace(lineage_of(table), _Boxes.of_runs(*np.array([[number], [0], [len(table)]])))
    return tracer.pairs()


def share_data(first: Table, second: Table, *, by_episode: bool = False) -> bool:
    """Tell whether two tables have a file, a stored row or a step in common; or with `by_episode`, an episode."""
    left, right = _overlaps([first, second], _Tracer(by_episode))
    return bool((left != right).any())


def _lowest_linked(pairs: Rows, count: int) -> Rows:
    """Return for each of `count` numbers the lowest that a chain of pairs leads to, by union-find."""
    roots = np.arange(count)
    while (pairs[0] != pairs[1]).any():
        np.minimum.at(roots, pairs.max(axis=0), pairs.min(axis=0))
        while (roots[roots] != roots).any():
            roots = roots[roots]
        pairs = roots[pairs]
    return roots


def sharing_groups(table: Table, given: Rows | None = None, *, by_episode: bool = False) -> Rows | None:
    """Number the rows from 0, alike where they share data or a number in `given`. Return `given` if none share any.

    With `by_episode`, the windows of an episode count as sharing it, even if they do not overlap.
    """
    # Tracing all the rows as one run settles the usual case without listing them.
    if table.episodes is None and not _overlaps([table], _Tracer(by_episode, is_rough=True)).size:
        return given
    rows, tracer = np.arange(len(table)), _Tracer(by_episode)
    owners = rows if given is None else given
    tracer.trace(lineage_of(table), _Boxes.of_runs(owners, rows, rows + 1))
    pairs = tracer.pairs()
    if (pairs[0] == pairs[1]).all():
        return given
    return np.unique(_lowest_linked(pairs, len(table))[owners], return_inverse=True)[1]
