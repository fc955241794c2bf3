"""What a loader holds in one process: buffers, kept fields and worker processes."""

from __future__ import annotations

import os
import time
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwell.dataset.values import pick
from batchwell.loader.assembly import Assembler, Job, Result
from batchwell.loader.budget import Budget
from batchwell.loader.handover import make_handover
from batchwell.loader.kept import KeptBlocks, KeptLabels
from batchwell.loader.window import Window
from batchwell.order.schedule import Schedule
from batchwell.storage.buffers import BufferPool
from batchwell.storage.context import ReadContext
from batchwell.transforms.seeding import globals_restored

if TYPE_CHECKING:
    from batchwell.loader.processes import WorkerProcess

# For each field of each batch under way: its result, and one step before it.
_BUFFERS_PER_FIELD = 2


@dataclass(frozen=True)
class Setup:
    """A loader's settings, as far as making batches needs them."""

    assembler: Assembler
    budget: Budget
    workers: int
    processes: bool
    prefetch: int
    to: str
    device: Any
    pin_memory: bool
    pooled: bool = True

    @property
    def in_processes(self) -> bool:
        return self.processes and self.workers > 0


def _stop_all(processes: list[WorkerProcess], owner: int) -> None:
    while processes and os.getpid() == owner:
        processes.pop().stop()


class Engine:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.process = os.getpid()
        self.handover = make_handover(setup.to, setup.device, setup.pin_memory)
        columns, budget = setup.assembler.reader.columns, setup.budget
        self._buffers = _BUFFERS_PER_FIELD * max(2, len(columns)) * (setup.prefetch + 2)
        self._pool = BufferPool(self._buffers) if setup.pooled and self.handover.pools else None
        self._kept: list[KeptBlocks | KeptLabels] = [
            KeptBlocks({name: columns[name] for name in names}, blocks, budget.memory, max(1, setup.workers))
            for blocks, names in budget.kept
        ]
        if budget.labels and not setup.processes:
            self._kept.append(
                KeptLabels({name: columns[name] for name in budget.labels}, setup.assembler.reader.length)
            )
        # Sent batch by batch, so that worker processes do not each hold a copy. Replacing a bad row needs them all.
        sends = setup.in_processes and not setup.assembler.max_errors
        self._sent = {name: column for name, column in columns.items() if sends and column.storage().in_memory}
        self._windowed = {name: columns[name] for name in budget.windowed}
        # Kept across passes: each pass has new threads, and the C allocator would hold a freed load for each.
        self._loads = BufferPool(len(self._windowed))
        self._processes: list[WorkerProcess] = []
        weakref.finalize(self, _stop_all, self._processes, self.process)

    def start_processes(self) -> None:
        """Start the workers, or replace them after one died or was interrupted."""
        setup = self.setup
        if setup.in_processes and not (self._processes and all(p.usable for p in self._processes)):
            from batchwell.loader.processes import start_workers

            self.stop_processes()
            self._processes += start_workers(
                setup.workers, setup.assembler.without(self._sent), self._buffers if self._pool else 0
            )

    def stop_processes(self) -> None:
        _stop_all(self._processes, self.process)

    def window(self, schedule: Schedule | None) -> Window | None:
        if not (schedule and self._windowed):
            return None
        return Window(self._windowed, schedule, self.setup.workers, self._loads)

    def make(self, worker: int, step: int, job: Job, window: Window | None, last: bool) -> Result:
        """Make a step's batch on the calling thread, or through its process."""
        # The other workers have nothing left to start, so the last batch may use their cores.
        started, context = time.perf_counter(), ReadContext(self._pool, max(1, self.setup.workers * last))
        if window:
            job.held.update(window.take(step, job.real, context))
            if job.real < len(job.rows):
                repeats = np.arange(len(job.rows)) % max(1, job.real)
                job.held = {name: pick(values, repeats, context) for name, values in job.held.items()}
        for kept in self._kept:
            job.held.update(kept.take(job.rows, context))
        for name, column in self._sent.items():
            job.held[name] = column.read(job.rows, context)
        holding = max(0.0, time.perf_counter() - started - context.decode_seconds)
        assembler = self.setup.assembler
        if self.setup.in_processes:
            result = self._processes[worker].run(job)
            result.costs.count_reads(context)
        elif self.setup.workers == 0 and assembler.runs_users_code:
            with globals_restored():
                result = assembler(job, context, own_globals=True)
        else:
            result = assembler(job, context, own_globals=False)
        result.costs.read_seconds += holding
        result.batch = self.handover.prepare(result.batch)
        return result
