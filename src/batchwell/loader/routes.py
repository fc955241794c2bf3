"""Sets up the way by which each field reaches a batch, as a budget has chosen: direct, cached, or through a window."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.buffers import BufferPool
from batchwell.dataset.column import Column, ranges_of
from batchwell.dataset.field import fixed_shape
from batchwell.dataset.views import ConcatColumn, by_number, put_samples
from batchwell.dataset.windows import window_columns
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import Range
from batchwell.loader.budget import Budget, ahead_bytes, rows_to_keep, tiles_to_keep
from batchwell.loader.bundles import Interleaved, RowBundle, interleaved
from batchwell.loader.cache import with_cache
from batchwell.loader.prefetch import JOB_BYTES
from batchwell.loader.shuffle_window import ShuffleWindow, loads_ahead
from batchwell.loader.tile_cache import with_tile_caches
from batchwell.order.plan import EpochPlan, Schedule

_JOBS_IN_MEMORY = 40


class Window(Protocol):
    """A window gives some fields of each step's rows, for one pass."""

    def take(self, steps: range, rows: Rows, context: ReadContext) -> dict[str, Values]: ...
    def close(self, deadline: float) -> None: ...


class _OneWindow:
    """This is the window of one source, with the fields that it holds side by side cut apart again."""

    def __init__(self, window: ShuffleWindow, joined: Mapping[str, Interleaved]) -> None:
        self._window, self._joined, self.close = window, joined, window.close

    def take(self, steps: range, rows: Rows, context: ReadContext) -> dict[str, Values]:
        batch = self._window.take(steps, len(rows), context)
        for key in self._joined.keys() & batch.keys():
            batch |= self._joined[key].apart(np.asarray(batch.pop(key)), context)
        return batch


class Routes:
    """These are the routes of one source's fields.

    `keeps` says whether rows that are cheap to read may be kept, and `joins` whether small fields may be kept together.
    """

    def __init__(
        self, columns: Mapping[str, Column], budget: Budget, workers: int, world_size: int, keeps: bool, joins: bool
    ) -> None:
        rows = rows_to_keep(budget, columns, world_size) if keeps else []
        tiled = budget.tiled + (tiles_to_keep(budget, columns, world_size) if keeps else [])
        self._joined, budget = interleaved(columns, budget) if joins else ({}, budget)
        every = {**columns, **self._joined}
        routed = with_tile_caches(with_cache(every, budget, max(1, workers), rows), tiled, max(1, workers))
        self.columns = {name: routed[name] for name in columns}
        self.bundles = [RowBundle(one, routed[key]) for key, one in self._joined.items() if key in budget.cached]
        self.windowed = {name: every[name] for name in budget.windowed}
        self.in_memory = {name for name, column in self.columns.items() if column.storage().in_memory}
        self.in_memory |= {
            name
            for name, column in columns.items()
            for source in tiled
            if set(source.users) & set(window_columns(column))
        }
        self.remote = {name for name, column in columns.items() if column.is_remote()}
        self._ahead_bytes = ahead_bytes(budget.memory) * bool(self.remote)
        parted = {name for one in self._joined.values() for name in one.columns}
        self._sources = {name: routed[name] for name in (self.remote - parted) | self._joined.keys()}
        # A long job would reach across the end of the tiles that fit, and takes memory beside a window's. Only a
        # table's many small fields gain enough to be worth that.
        tiles_fit = all(source.size <= source.memory for source in budget.tiled)
        self.job_bytes = min(JOB_BYTES, budget.memory // _JOBS_IN_MEMORY) if self.windowed else JOB_BYTES
        self.job_bytes *= tiles_fit and self.windowed.keys() <= self._joined.keys()
        # Kept across passes: each pass has new threads, and the C allocator would hold a freed load for each.
        parts = sum(len(one.columns) for key, one in self._joined.items() if key in self.windowed)
        loads = max(1, loads_ahead(workers, bool(self._ahead_bytes)))
        self._loads, self._workers = BufferPool((len(self.windowed) + parts) * loads), workers
        # Small rows go by so fast that fresh memory for their window would take a tenth of each pass.
        self._slots = BufferPool(len(self.windowed)) if parts or self.remote else None

    def following(self, schedule: Schedule | None) -> Window | None:
        """Return a window that follows a schedule, if any field needs one."""
        if schedule is None or not self.windowed:
            return None
        window = ShuffleWindow(self.windowed, schedule, self._workers, self._loads, self._slots, self._ahead_bytes)
        return _OneWindow(window, self._joined)

    def window(self, plan: EpochPlan) -> Window | None:
        return self.following(plan.schedule)

    def ranges_beside(self, rows: Rows, schedule: Schedule | None) -> Iterable[Range]:
        """Return the remote bytes that a batch needs, but for those that a window on this schedule fetches."""
        names = self._sources.keys() - (self.windowed if schedule else ()) if self.remote else ()
        return ranges_of([self._sources[name] for name in sorted(names)], rows)

    def ranges(self, rows: Rows, plan: EpochPlan) -> Iterable[Range]:
        return self.ranges_beside(rows, plan.schedule)


class _MixedWindow:
    """This gives the fields that some source of a mix reads through a window, for the rows of all the sources."""

    def __init__(self, routes: MixedRoutes, windows: Sequence[Window | None]) -> None:
        self._routes, self._windows = routes, windows
        self._names = {name for part, one in zip(routes.parts, windows, strict=True) if one for name in part.windowed}

    def take(self, steps: range, rows: Rows, context: ReadContext) -> dict[str, Values]:
        starts, parts = self._routes.starts, self._routes.parts
        places = [np.flatnonzero((starts[at] <= rows) & (rows < starts[at + 1])) for at in range(len(parts))]
        taken, errors = [dict[str, Values]() for _ in parts], []
        # Every window must take every step, whatever befalls another.
        for at, window in enumerate(self._windows):
            try:
                taken[at] = window.take(steps, rows[places[at]], context) if window else {}
            except DataError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        batch: dict[str, Values] = {}
        for name in self._names if len(rows) else ():
            whole = self._routes.columns[name]
            shape = None if whole.encoded else fixed_shape(whole.field)
            batch[name] = out = (
                [None] * len(rows) if shape is None else context.empty((len(rows), *shape), whole.field.dtype)
            )
            for at, own in enumerate(places):
                if len(own):
                    values = (
                        taken[at][name]
                        if name in taken[at]
                        else parts[at].columns[name].read(rows[own] - starts[at], context)
                    )
                    put_samples(out, own, values)
        return batch

    def close(self, deadline: float) -> None:
        for window in filter(None, self._windows):
            window.close(deadline)


class MixedRoutes:
    """These are the routes of a mix, each of whose sources has a cache and a window of its own."""

    bundles: Sequence[RowBundle] = ()

    def __init__(
        self, columns: Mapping[str, Column], budget: Budget, workers: int, world_size: int, keeps: bool
    ) -> None:
        self.parts = [Routes(one.columns, one.budget, workers, world_size, keeps, False) for one in budget.sources]
        self.starts = np.cumsum([0, *(one.length for one in budget.sources)])
        shared = self.parts[0].columns
        joined = {
            name: ConcatColumn([part.columns[name] for part in self.parts], columns[name].field) for name in shared
        }
        self.columns: dict[str, Column] = {**columns, **joined}
        self.in_memory = {name for part in self.parts for name in part.in_memory}
        self.remote = {name for part in self.parts for name in part.remote}
        self.job_bytes = min(part.job_bytes for part in self.parts)

    def window(self, plan: EpochPlan) -> Window | None:
        windows = [part.following(one) for part, one in zip(self.parts, plan.source_schedules, strict=False)]
        return _MixedWindow(self, windows) if any(windows) else None

    def ranges(self, rows: Rows, plan: EpochPlan) -> Iterator[Range]:
        for at, places in by_number(np.searchsorted(self.starts, rows, side="right") - 1):
            schedule = plan.source_schedules[at] if plan.source_schedules else None
            yield from self.parts[at].ranges_beside(rows[places] - self.starts[at], schedule)
