"""Holds what a loader keeps between iterations: its settings, buffers, caches and worker processes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from batchwell._native.buffers import BufferPool
from batchwell.dataset.column import Column
from batchwell.dataset.field import no_values
from batchwell.dataset.memory import MemoryColumn
from batchwell.loader.batches import BatchBuilder
from batchwell.loader.budget import Budget
from batchwell.loader.placement import Placement, WorkerOptions
from batchwell.loader.prefetch import Pace
from batchwell.loader.routes import Routes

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


class Workers:
    """What a loader holds in one process. `builder` is the config's, reading through the caches."""

    def __init__(self, config: LoaderConfig, pools: bool, world_size: int) -> None:
        self.config, self.process, options = config, os.getpid(), config.workers
        columns = config.builder.reader.columns
        self._buffers = _BUFFERS_PER_FIELD * max(2, len(columns)) * ((options.prefetch or options.count + 2) + 2)
        self.pool = BufferPool(self._buffers) if config.pooled and pools else None
        self.routes = Routes(columns, config.budgets, options.count, world_size, config.keeps_rows)
        self._processes: ProcessPool | None = None
        self.use(config)

    def use(self, config: LoaderConfig) -> Workers:
        """Take up a config that reads the same columns. The cache stays."""
        self.stop_processes()
        self.config, self.builder = config, config.builder.with_columns(self.routes.columns)
        joins_steps = self.builder.joins_steps and not config.workers.processes
        self.pace = Pace(config.workers.count, config.workers.prefetch, self.routes.job_bytes if joins_steps else 0)
        self.placement = Placement(config.workers, config.builder)
        return self

    def renew_pool(self) -> None:
        """Drop the buffers, which fit jobs of another size."""
        self.pool = self.pool and BufferPool(self._buffers)

    def sent_columns(self, forks: bool) -> dict[str, Column]:
        """Return the columns that are read here and sent batch by batch, so that worker processes hold no copies."""
        return {
            name: self.routes.columns[name]
            for name, column in self.config.builder.reader.columns.items()
            if name in self.routes.private or name in self.routes.remote or (column.storage().in_memory and not forks)
        }

    def start_processes(self, forks: bool) -> ProcessPool:
        """Return processes for an iteration, which see users' code as it is now unless they are to be persistent."""
        from batchwell.loader.processes import ProcessPool

        builder, options = self.config.builder, self.config.workers
        # Replacing a bad row takes any other row, so then a process needs every field for itself.
        sent = {} if builder.max_errors else self.sent_columns(forks)
        hollow = {name: MemoryColumn(no_values(column.field), column.field) for name, column in sent.items()}
        if self._processes and self._processes.is_alive and self._processes.is_forked == forks:
            if builder.runs_users_code and not options.persistent:
                self._processes.update(builder.with_columns(hollow))
            return self._processes
        self.stop_processes()
        processes = ProcessPool(options.count, builder.with_columns(hollow), self._buffers if self.pool else 0, forks)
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
