"""Holds what a loader keeps between iterations: its settings, buffers, caches and worker processes."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from batchwell._native.buffers import BufferPool
from batchwell._native.hashing import digest
from batchwell._native.memory_files import has_memory_files
from batchwell.dataset.column import Column
from batchwell.dataset.field import fixed_shape, no_values
from batchwell.dataset.memory import MemoryColumn
from batchwell.loader.batches import BatchBuilder
from batchwell.loader.budget import Budget, cache_limit
from batchwell.loader.cache_memory import CacheMemory, memory_for_workers, memory_of_ranks
from batchwell.loader.placement import Placement, WorkerOptions
from batchwell.loader.prefetch import Pace
from batchwell.loader.ranks import launched_rank
from batchwell.loader.routes import Routes
from batchwell.loader.sample_budget import identity_of, plan_samples
from batchwell.loader.sample_cache import CachedSamples, SamplePlan
from batchwell.order.steps import RankSlice

if TYPE_CHECKING:
    from batchwell.loader.processes import ProcessPool

# For each field of each batch under way: its result, and one step before it.
_BUFFERS_PER_FIELD = 2


@dataclass(frozen=True)
class LoaderConfig:
    """A loader's settings, as far as making batches needs them."""

    builder: BatchBuilder
    budgets: Sequence[Budget]
    memory: int
    workers: WorkerOptions
    to: str
    device: object
    pin_memory: bool
    pooled: bool = True
    # Keeping rows that are cheap to read pays only from the second epoch on.
    keeps_rows: bool = True


def _stored_as(plan: SamplePlan) -> tuple[str, int]:
    return plan.label, plan.size


class Workers:
    """What a loader holds in one process. `builder` is the config's, reading through the caches."""

    def __init__(self, config: LoaderConfig, pools: bool, part: RankSlice) -> None:
        self.config = config
        self.process = os.getpid()
        options = config.workers
        columns = config.builder.reader.columns
        self._buffers = _BUFFERS_PER_FIELD * max(2, len(columns)) * ((options.prefetch or options.count + 2) + 2)
        self.pool = BufferPool(self._buffers) if config.pooled and pools else None
        self.routes = Routes(columns, config.budgets, options.count, part.world_size, config.keeps_rows)
        # Ranks that shard by a sampler of their own share a machine too.
        rank, count = max(launched_rank(), (part.rank, part.world_size), key=lambda place: place[1])
        self._memory_of_ranks = (
            functools.partial(memory_of_ranks, rank=rank) if count > 1 and has_memory_files() else None
        )
        if self._memory_of_ranks:
            self.routes.share(self._memory_of_ranks)
        self._samples: dict[str, CachedSamples] = {}
        self._processes: ProcessPool | None = None
        self._world_size = part.world_size
        self.use(config)

    def use(self, config: LoaderConfig) -> Workers:
        """Take up a config that reads the same columns. The caches stay, as far as they fit its transforms."""
        self.stop_processes()
        self.config = config
        if config.keeps_rows:
            self._cache_samples()
        self.builder = config.builder.with_columns(self.routes.columns | self._samples)
        joins_steps = self.builder.joins_steps and not config.workers.processes
        has_lists = any(fixed_shape(column.field) is None for column in self.builder.reader.columns.values())
        job_bytes = self.routes.job_bytes if joins_steps else 0
        self.pace = Pace(config.workers.count, config.workers.prefetch, job_bytes, has_lists)
        self.placement = Placement(config.workers, config.builder)
        return self

    def _cache_samples(self) -> None:
        config, columns = self.config, self.config.builder.reader.columns
        limit = cache_limit(self._memory_of_ranks is not None)
        plans = plan_samples(
            columns, self.routes.cached, config.builder.pipeline, config.budgets, limit, self._world_size
        )
        if {name: _stored_as(plan) for name, plan in plans.items()} == {
            name: _stored_as(column.plan) for name, column in self._samples.items()
        }:
            for name, plan in plans.items():
                self._samples[name] = self._samples[name].over(self.routes.columns[name], plan)
            return
        if self._memory_of_ranks and plans:
            memory = self._memory_of_ranks(
                digest(*(f"{identity_of(columns[name])} {_stored_as(plan)}" for name, plan in plans.items()))
            )
        else:
            # Memory of its own has larger pages, and so fills faster.
            may_use_processes = config.workers.count and (config.workers.processes or not config.builder.is_thread_safe)
            memory = memory_for_workers() if plans and may_use_processes else CacheMemory()
        self._samples = {name: CachedSamples(self.routes.columns[name], plan, memory) for name, plan in plans.items()}

    def renew_pool(self) -> None:
        """Drop the buffers, which fit jobs of another size."""
        self.pool = self.pool and BufferPool(self._buffers)

    def sent_columns(self, forks: bool) -> dict[str, Column]:
        """Return the columns that are read here and sent batch by batch, so that worker processes hold no copies."""
        return {
            name: self.routes.columns[name]
            for name, column in self.config.builder.reader.columns.items()
            if name in self.routes.cached or name in self.routes.remote or (column.storage().in_memory and not forks)
        }

    def start_processes(self, forks: bool) -> ProcessPool:
        """Return processes for an iteration, which see users' code as it is now unless they are to be persistent."""
        from batchwell.loader.processes import ProcessPool

        builder, options = self.config.builder, self.config.workers
        # Replacing a bad row takes any other row, so then a process needs every field for itself.
        sent = {} if builder.max_errors else self.sent_columns(forks)
        hollow = {name: MemoryColumn(no_values(column.field), column.field) for name, column in sent.items()}
        # A process fills the cache of samples itself, from the columns that it reads or is sent.
        stored = {**builder.reader.columns, **hollow}
        builder = builder.with_columns(
            hollow | {name: column.over(stored[name], column.plan) for name, column in self._samples.items()}
        )
        if self._processes and self._processes.is_alive and self._processes.is_forked == forks:
            if builder.runs_users_code and not options.persistent:
                self._processes.update(builder)
            return self._processes
        self.stop_processes()
        processes = ProcessPool(options.count, builder, self._buffers if self.pool else 0, forks)
        if options.persistent or not forks:
            self._processes = processes
        return processes

    def keeps(self, processes: ProcessPool) -> bool:
        """Tell whether some processes outlast their iteration."""
        return processes is self._processes

    def stop_processes(self) -> None:
        """End the processes that outlast iterations."""
        if self._processes:
            self._processes.stop()
        self._processes = None
