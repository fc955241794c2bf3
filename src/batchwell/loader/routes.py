"""Sets up the caches that the budgets have chosen, and has those that cannot keep all their rows follow each plan."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from batchwell._native.buffers import BufferPool
from batchwell._native.hashing import digest
from batchwell.dataset.blocks import Blocks, blocks_of, in_runs
from batchwell.dataset.column import Column
from batchwell.dataset.field import pick
from batchwell.dataset.rows import as_array
from batchwell.dataset.views import ConcatColumn, RowView, unwrap
from batchwell.io.context import ReadContext
from batchwell.loader.budget import TOLERABLE_DECODES, Budget, ahead_bytes, tiles_to_keep
from batchwell.loader.bundles import Interleaved, interleaves
from batchwell.loader.cache import OnDemand, array_shape
from batchwell.loader.cache_memory import CacheMemory
from batchwell.loader.cached_columns import BlockColumn, BlockGroup, with_cached_tiles
from batchwell.loader.following import Allowance, Follower, loads_ahead
from batchwell.loader.prefetch import JOB_BYTES, Stopped
from batchwell.loader.sample_budget import identity_of
from batchwell.order.plan import EpochPlan, PlannedBatch

_JOBS_IN_MEMORY = 40
# Rows whose size varies may take this much more than their estimate before the cache makes do with fewer.
_LEEWAY = 1.25
# Where the order allows it, the cache looks at least this many rows ahead.
_LEAST_STRETCH_ROWS = 1 << 18


def _overlapping_views(budget: Budget) -> list[list[str]]:
    """Return the groups of cached fields, of one shape each, that are views of the same stored array."""
    views = defaultdict[int, list[str]](list)
    for name, blocks in budget.kept.items():
        if blocks is not None and array_shape(budget.columns[name]) is not None:
            views[id(unwrap(budget.columns[name])[0])].append(name)
    return [names for names in views.values() if len(names) > 1]


class _SourceRoutes:
    """The caches of one source. `columns` has each field that goes through one."""

    def __init__(self, budget: Budget, rows: range, workers: int, world_size: int, keeps_cheap: bool) -> None:
        self.budget, self.rows, self._workers = budget, rows, workers
        self.groups: dict[BlockGroup, list[str]] = {}
        tiled = budget.tiled + (tiles_to_keep(budget, world_size) if keeps_cheap else [])
        self.columns = with_cached_tiles(budget.columns, tiled, max(1, workers))
        for names in _overlapping_views(budget):
            self._add_shared(names)
        # Fields with the same blocks load together, since they may be cut from the same records.
        alike: dict[str, tuple[Blocks, list[str]]] = {}
        for name, blocks in budget.kept.items():
            if blocks is not None and name not in self.columns:
                alike.setdefault(blocks.digest(), (blocks, []))[1].append(name)
        for blocks, names in alike.values():
            self._add_group(names, blocks, len(rows), (budget.spare or budget.memory // 16) // len(alike), True)
        # A long job would reach across the end of the tiles that fit, and takes memory beside the cache. Only a
        # table's many small fields gain enough to be worth that.
        self.job_bytes = JOB_BYTES if all(source.size <= source.memory for source in budget.tiled) else 0
        if budget.blocks is not None:
            self._add_group(budget.streamed, budget.blocks, budget.room, 0, False)
            is_table = interleaves([budget.columns[name] for name in budget.streamed])
            self.job_bytes = min(self.job_bytes, budget.memory // _JOBS_IN_MEMORY) if is_table else 0

    def _add_shared(self, names: list[str]) -> None:
        """Cache each row of one array once for the fields that view it, such as a step and the next."""
        budget = self.budget
        bases, selections = zip(*(unwrap(budget.columns[name]) for name in names), strict=True)
        rows = np.unique(np.concatenate(list(map(as_array, selections))))
        whole, stored = RowView(bases[0], rows, bases[0].field), budget.kept[names[0]]
        if stored and (blocks := in_runs(whole, names[0], blocks_of(whole), stored.run_rows)):
            kept = OnDemand([whole], blocks, budget.memory, max(1, self._workers))
            shared = BlockColumn(BlockGroup([whole], blocks, Allowance(0, 0, 0, 0, BufferPool(0), None), kept), 0)
            for name, selection in zip(names, selections, strict=True):
                places = np.searchsorted(rows, as_array(selection))
                self.columns[name] = RowView(shared, places, budget.columns[name].field)

    def _add_group(self, names: list[str], blocks: Blocks, room: int, spare: int, is_kept: bool) -> None:
        budget = self.budget
        fields = {name: self.budget.columns[name] for name in names}
        joined = Interleaved(fields) if interleaves(fields.values()) else None
        columns = [joined] if joined else list(fields.values())
        is_remote = any(column.is_remote() for column in columns)
        row_bytes = sum(budget.row_sizes[name] for name in names if array_shape(fields[name]) is None)
        # These are kept: each iteration has new threads, and the C allocator would hold a freed load for each.
        loads = BufferPool((len(fields) + bool(joined)) * max(1, loads_ahead(self._workers, is_remote)))
        # Small rows go by so fast that fresh memory for them would take a tenth of each epoch.
        slots = BufferPool(len(columns)) if joined or is_remote else None
        most_bytes = int(room * row_bytes * _LEEWAY) + spare
        ahead = ahead_bytes(budget.memory) if is_remote else 0
        kept = OnDemand(columns, blocks, budget.memory, max(1, self._workers)) if is_kept else None
        group = BlockGroup(columns, blocks, Allowance(room, most_bytes, ahead, self._workers, loads, slots), kept)
        self.groups[group] = names
        if joined:
            self.columns |= joined.fields_of(BlockColumn(group, 0))
        else:
            self.columns |= {name: BlockColumn(group, number) for number, name in enumerate(names)}


class Routes:
    """A loader's columns, with caches below them. Each source of a mix has its own.

    `keeps_cheap` says whether rows that are cheap to read again may be kept.
    """

    def __init__(
        self, columns: Mapping[str, Column], budgets: Sequence[Budget], workers: int, world_size: int, keeps_cheap: bool
    ) -> None:
        edges = itertools.pairwise(itertools.accumulate((budget.length for budget in budgets), initial=0))
        self.sources = [
            _SourceRoutes(budget, range(*rows), workers, world_size, keeps_cheap)
            for budget, rows in zip(budgets, edges, strict=True)
        ]
        self.columns = dict(columns)
        self.cached = {name for source in self.sources for name in source.columns}
        for name in self.cached:
            parts = [source.columns.get(name, source.budget.columns[name]) for source in self.sources]
            self.columns[name] = parts[0] if len(parts) == 1 else ConcatColumn(parts, columns[name].field)
        self.remote = [name for name, column in columns.items() if column.is_remote()]
        self.job_bytes = min(source.job_bytes for source in self.sources)
        # Only these may come to need a plan.
        self.unsure_groups = [
            (number, group)
            for number, source in enumerate(self.sources)
            for group in source.groups
            if group.kept is None or group.kept.cache.varies
        ]

    def share(self, memory_for: Callable[[str], CacheMemory]) -> None:
        """Have the ranks of this machine fill one copy of the blocks that are kept."""
        groups = [(source, names, group.kept) for source in self.sources for group, names in source.groups.items()]
        labels = {
            kept: digest(*(identity_of(source.budget.columns[name]) for name in names))
            for source, names, kept in groups
            if kept and not kept.cache.varies
        }
        if labels:
            memory = memory_for(digest(*labels.values()))
            for kept, label in labels.items():
                kept.share(memory, label)


class PlanReader:
    """Takes each step's rows from the caches that follow one plan, in the order of the steps."""

    def __init__(self, routes: Routes, plan: EpochPlan) -> None:
        self._routes, self._plan = routes, plan
        self._followers = {
            group: self._follower(source, group, 0) for source, group in routes.unsure_groups if not group.kept
        }
        self._step = 0
        self._is_closed = False
        self._changed = threading.Condition()
        # What the order costs, once that is seen to be much.
        self.warning: str | None = None

    def _follower(self, source: int, group: BlockGroup, first_step: int) -> Follower:
        least = max(group.allowance.room, _LEAST_STRETCH_ROWS)
        stretches = self._plan.stretches(source, self._routes.sources[source].rows, least, first_step)
        return Follower(group.columns, group.blocks, stretches, group.allowance)

    def take(self, steps: range, planned: PlannedBatch, context: ReadContext) -> None:
        """Leave the rows of some steps in the context for their columns, once all earlier steps have taken theirs."""
        with self._changed:
            while not (self._is_closed or self._step == steps.start):
                self._changed.wait(0.05)
            if self._is_closed:
                raise Stopped
            try:
                for source, group in self._routes.unsure_groups:
                    self._take(source, group, steps.start, planned, context)
            except BaseException:
                # The followers may now be out of step with the plan.
                self._is_closed = True
                raise
            finally:
                self._step = steps.stop
                self._changed.notify_all()

    def _take(self, number: int, group: BlockGroup, step: int, planned: PlannedBatch, context: ReadContext) -> None:
        source, rows, real = self._routes.sources[number], planned.rows, planned.real
        if len(self._routes.sources) > 1:
            is_own = (source.rows.start <= rows) & (rows < source.rows.stop)
            rows, real = rows[is_own] - source.rows.start, int(is_own[:real].sum())
        if not real or group.holding(rows, context) or group.kept:
            return
        if group not in self._followers:
            self._followers[group] = self._follower(number, group, step)
        follower = self._followers[group]
        # After damage the columns read just this batch's rows, which tells whether it affects them, and which.
        batches = follower.take(real, context) or []
        if real < len(rows):
            batches = [pick(batch, np.arange(len(rows)) % real, context) for batch in batches]
        group.taken(rows, context).update(enumerate(batches))
        if follower.decodes_per_row > TOLERABLE_DECODES:
            problem, remedies = source.budget.overflow(source.groups[group], group.blocks)
            cost = f"this order decodes {follower.decodes_per_row:,.0f} rows for each that it gives"
            self.warning = self.warning or f"{problem}, so {cost}. {remedies}"

    def close(self, deadline: float) -> None:
        """Turn away the steps still to come, and wait for loads under way until `deadline` on the monotonic clock."""
        self._is_closed = True
        for follower in list(self._followers.values()):
            follower.close(deadline)
