"""Runs a loader's batches ahead, on threads or in processes, for one pass over an epoch at a time."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from batchwell._native.arrays import Values
from batchwell._native.buffers import BufferPool
from batchwell.dataset.field import no_values, pick
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.transform import BatchContext, globals_restored
from batchwell.errors import DataError
from batchwell.loader.batches import BatchBuilder, Result
from batchwell.loader.budget import Budget
from batchwell.loader.cache import with_cache
from batchwell.loader.handover import make_handover
from batchwell.loader.prefetch import Prefetcher, Stopped
from batchwell.loader.window import Window
from batchwell.order.plan import EpochPlan, PlannedBatch

if TYPE_CHECKING:
    from batchwell.loader.processes import WorkerProcess

# For each field of each batch under way: its result, and one step before it.
_BUFFERS_PER_FIELD = 2
# How long to wait for a worker that may be stuck in a user's function: after an error or Ctrl-C, and otherwise.
HURRIED_SECONDS, _PATIENT_SECONDS = 2.0, 30.0


@dataclass(frozen=True)
class LoaderConfig:
    """These are a loader's settings, as far as making batches needs them."""

    builder: BatchBuilder
    budget: Budget
    workers: int
    processes: bool
    prefetch: int
    to: str
    device: object
    pin_memory: bool
    pooled: bool = True


def _stop_all(processes: list[WorkerProcess], owner: int) -> None:
    while processes and os.getpid() == owner:
        processes.pop().stop()


class Workers:
    """This is what a loader holds in one process between passes: its buffers, its cache and its worker processes."""

    def __init__(self, config: LoaderConfig) -> None:
        self.config, self.process = config, os.getpid()
        self.handover = make_handover(config.to, config.device, config.pin_memory)
        self._in_processes = config.processes and config.workers > 0
        columns = config.builder.reader.columns
        self._buffers = _BUFFERS_PER_FIELD * max(2, len(columns)) * (config.prefetch + 2)
        self._pool = BufferPool(self._buffers) if config.pooled and self.handover.pools else None
        routed = with_cache(columns, config.budget, max(1, config.workers), small_rows=not self._in_processes)
        self._builder = config.builder.with_columns(routed)
        self._windowed = {name: columns[name] for name in config.budget.windowed}
        # What is in memory here is sent batch by batch, so that worker processes do not each hold a copy.
        self._sent = {
            name: column for name, column in routed.items() if self._in_processes and column.storage().in_memory
        }
        # Kept across passes: each pass has new threads, and the C allocator would hold a freed load for each.
        self._loads = BufferPool(len(self._windowed))
        self._processes: list[WorkerProcess] = []
        weakref.finalize(self, _stop_all, self._processes, self.process)

    def start_processes(self) -> None:
        """Start the worker processes, or replace them after one died or was interrupted."""
        if self._in_processes and not (self._processes and all(process.usable for process in self._processes)):
            from batchwell.loader.processes import start_workers

            self.stop_processes()
            # Replacing a bad row takes any other row, so then a process needs every field for itself.
            sent = {} if self.config.builder.max_errors else self._sent
            hollow = {name: MemoryColumn(no_values(column.field), column.field) for name, column in sent.items()}
            buffers = self._buffers if self._pool else 0
            self._processes += start_workers(self.config.workers, self.config.builder.with_columns(hollow), buffers)

    def stop_processes(self) -> None:
        _stop_all(self._processes, self.process)

    def window(self, plan: EpochPlan) -> Window | None:
        """Return a window for one pass, if any field needs one."""
        if plan.schedule is None or not self._windowed:
            return None
        return Window(self._windowed, plan.schedule, self.config.workers, self._loads)

    def _ready(
        self, window: Window | None, step: int, planned: PlannedBatch, context: BatchContext
    ) -> dict[str, Values]:
        """Return the fields that the builder does not read by itself."""
        ready: dict[str, Values] = {}
        # After damage, the builder reads just this batch's rows, which tells whether it affects them, and which.
        with contextlib.suppress(DataError):
            ready = window.take(step, planned.real, context) if window else {}
        if planned.real < len(planned.rows):
            repeats = np.arange(len(planned.rows)) % max(1, planned.real)
            ready = {name: pick(values, repeats, context) for name, values in ready.items()}
        with contextlib.suppress(*[DataError] * bool(self._builder.max_errors)):
            ready |= {name: column.read(planned.rows, context) for name, column in self._sent.items()}
        return ready

    def make(self, plan: EpochPlan, window: Window | None, worker: int, step: int) -> Result:
        """Make a step's batch on the calling thread, or through its process."""
        planned, workers, started = plan.batch(step), self.config.workers, time.perf_counter()
        # The other workers have nothing left to start, so the last batch may use their cores.
        threads = max(1, workers) if step == len(plan) - 1 else 1
        own_globals = workers == 0 and self._builder.runs_users_code
        context = BatchContext(planned.key, planned.positions, planned.rows, self._pool, threads, own_globals)
        ready = self._ready(window, step, planned, context) if window or self._sent else {}
        read_seconds = max(0.0, time.perf_counter() - started - context.decode_seconds)
        if self._in_processes:
            result = self._processes[worker].run(planned, ready)
            result.costs.count_reads(context)
        elif own_globals:
            with globals_restored():
                result = self._builder.build(planned, ready, context)
        else:
            result = self._builder.build(planned, ready, context)
        result.costs.read_seconds += read_seconds
        result.batch = self.handover.prepare(result.batch)
        return result


def _stop(prefetcher: Prefetcher[Result] | None, window: Window | None, owner: int, patience: float) -> None:
    if os.getpid() != owner:
        return
    # The garbage collector can end a pass from a worker, which may hold a lock that the others are waiting for.
    if threading.current_thread().name.startswith("batchwell-"):
        patience = 0
    if window:
        window.close(wait=patience > HURRIED_SECONDS)
    if prefetcher:
        prefetcher.stop(patience)


class EpochIterator:
    """This is one pass over a plan. Its threads never refer to it, so that dropping it stops them."""

    def __init__(self, workers: Workers, plan: EpochPlan) -> None:
        config, window = workers.config, workers.window(plan)
        workers.start_processes()
        self._make: functools.partial[Result] | None = functools.partial(workers.make, plan, window)
        self._prefetcher = (
            Prefetcher(self._make, len(plan), config.workers, config.prefetch) if config.workers else None
        )
        self._step = 0
        self._finalizer = weakref.finalize(self, _stop, self._prefetcher, window, os.getpid(), HURRIED_SECONDS)
        if self._prefetcher:
            self._prefetcher.start()

    @property
    def running(self) -> bool:
        return self._finalizer.alive

    def next(self) -> Result:
        """Wait for the next step's result."""
        prefetcher, make = self._prefetcher, self._make
        if make is None:
            raise Stopped
        self._step += 1
        return prefetcher.next() if prefetcher else make(0, self._step - 1)

    def stop(self, patience: float = _PATIENT_SECONDS) -> None:
        """Stop the threads, and free the window and the batches that were made ahead."""
        registered = self._finalizer.detach()
        self._make = self._prefetcher = None
        if registered:
            prefetcher, window, owner, _ = registered[2]
            _stop(prefetcher, window, owner, patience)
