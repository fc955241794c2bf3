"""Runs a loader's batches ahead, on threads or in processes, for one iteration over an epoch at a time."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from batchwell._native.arrays import Values
from batchwell._native.buffers import BufferPool
from batchwell.dataset.column import ranges_of
from batchwell.dataset.field import no_values
from batchwell.dataset.memory import MemoryColumn
from batchwell.errors import DataError
from batchwell.io.fetching import FetchAhead, Traffic, counting
from batchwell.loader.batches import BatchBuilder, Costs, Result
from batchwell.loader.budget import Budget, ahead_bytes
from batchwell.loader.handover import Handover
from batchwell.loader.prefetch import Pace, Prefetcher, Stopped
from batchwell.loader.routes import PlanReader, Routes
from batchwell.order.plan import EpochPlan, PlannedBatch
from batchwell.transforms.transform import BatchContext, globals_restored

if TYPE_CHECKING:
    from batchwell.loader.processes import WorkerProcess

# For each field of each batch under way: its result, and one step before it.
_BUFFERS_PER_FIELD = 2
# An iteration that ends waits this long for workers that may be stuck. It cannot tell a `break` from Ctrl-C.
_PATIENCE_SECONDS = 1.5


@dataclass(frozen=True)
class LoaderConfig:
    """A loader's settings, as far as making batches needs them."""

    builder: BatchBuilder
    budgets: Sequence[Budget]
    memory: int
    workers: int
    processes: bool
    prefetch: int | None
    to: str
    device: object
    pin_memory: bool
    pooled: bool = True
    # Keeping rows that are cheap to read pays only from the second epoch on.
    keeps_rows: bool = True


def _stop_all(processes: list[WorkerProcess], owner: int) -> None:
    while processes and os.getpid() == owner:
        processes.pop().stop()


class Workers:
    """What a loader holds in one process between iterations: its buffers, its caches and its worker processes."""

    def __init__(self, config: LoaderConfig, pools: bool, world_size: int) -> None:
        self.config, self.process = config, os.getpid()
        self._in_processes = config.processes and config.workers > 0
        columns = config.builder.reader.columns
        self._buffers = _BUFFERS_PER_FIELD * max(2, len(columns)) * ((config.prefetch or config.workers + 2) + 2)
        self._pool = BufferPool(self._buffers) if config.pooled and pools else None
        keeps = config.keeps_rows and not self._in_processes
        self.routes = routes = Routes(columns, config.budgets, config.workers, world_size, keeps)
        # What is in memory here is sent batch by batch, so that worker processes do not each hold a copy. So is
        # what is fetched ahead here.
        self._sent = {
            name: column
            for name, column in routes.columns.items()
            if self._in_processes and (name in routes.cached or name in routes.remote or column.storage().in_memory)
        }
        self._processes: list[WorkerProcess] = []
        weakref.finalize(self, _stop_all, self._processes, self.process)
        self.use(config)

    def use(self, config: LoaderConfig) -> Workers:
        """Take up a config that reads the same columns. The cache stays."""
        self.stop_processes()
        self.config, self._builder = config, config.builder.with_columns(self.routes.columns)
        joins = self._builder.joins_steps and config.workers > 0 and not self._in_processes
        self.pace = Pace(config.workers, config.prefetch, self.routes.job_bytes if joins else 0)
        return self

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

    def fetching(self, plan: EpochPlan) -> FetchAhead | None:
        """Return what fetches ahead of one iteration's steps, if any field is remote."""
        remote, size = [self.routes.columns[name] for name in self.routes.remote], ahead_bytes(self.config.memory)
        return FetchAhead(lambda step: ranges_of(remote, plan.batch(step).rows), len(plan), size) if remote else None

    def _read_for_process(self, planned: PlannedBatch, context: BatchContext) -> dict[str, Values]:
        """Return the fields that a worker process does not read by itself."""
        try:
            return {name: column.read(planned.rows, context) for name, column in self._sent.items()}
        except DataError:
            if not self._builder.max_errors:
                raise
            return {}

    def make(
        self,
        plan: EpochPlan,
        reader: PlanReader | None,
        handover: Handover,
        worker: int,
        steps: range,
        results: list[Result],
    ) -> None:
        """Add the batches of `steps` to `results`. They are made on the calling thread, or through its process."""
        started, made = time.perf_counter(), None
        if len(steps) > 1 and not (plan.steps.part.tail == "even" and steps.stop == len(plan)):
            made, reader = self._make_several(plan, reader, steps), None
        size = 0
        for result in made or (self._make_one(plan, reader, worker, step) for step in steps):
            result.batch = handover.prepare(result.batch)
            results.append(result)
            size += result.costs.bytes_delivered if result.costs else 0
        is_whole = steps.stop < len(plan) or self.pace.batch_bytes is None
        if is_whole and self.pace.observe(len(steps), time.perf_counter() - started, size) and self._pool:
            # Its buffers fit jobs of the former size.
            self._pool = BufferPool(self._buffers)

    def _make_several(self, plan: EpochPlan, reader: PlanReader | None, steps: range) -> list[Result] | None:
        """Make several batches as one. Return None after an error, which each step alone then meets in its place."""
        started, (planned, edges) = time.perf_counter(), plan.batches(steps)
        context, costs = BatchContext(planned.key, planned.positions, planned.rows, self._pool), Costs()
        if reader:
            reader.take(steps, planned, context)
            costs.read_seconds = max(0.0, time.perf_counter() - started - context.decode_seconds)
        with contextlib.suppress(Exception):
            return self._builder.build_several(edges, context, costs)
        return None

    def _make_one(self, plan: EpochPlan, reader: PlanReader | None, worker: int, step: int) -> Result:
        planned, workers, started = plan.batch(step), self.config.workers, time.perf_counter()
        if self._builder.max_errors:
            planned = plan.with_spare_rows(planned)
        # The other workers have nothing left to start, so the last batch may use their cores.
        threads = max(1, workers) if step == len(plan) - 1 else self.pace.threads
        own_globals = workers == 0 and self._builder.runs_users_code
        context = BatchContext(planned.key, planned.positions, planned.rows, self._pool, threads, own_globals)
        if reader:
            reader.take(range(step, step + 1), planned, context)
        ready = self._read_for_process(planned, context) if self._sent else {}
        read_seconds = max(0.0, time.perf_counter() - started - context.decode_seconds)
        if self._in_processes:
            result = self._processes[worker].run(planned, ready)
        else:
            with globals_restored() if own_globals else contextlib.nullcontext():
                result = self._builder.build(planned, ready, context)
        assert result.costs is not None
        result.costs.read_seconds += read_seconds
        if self._in_processes:
            result.costs.count_reads(context)
        return result


def _fetching_first(
    make: Callable[[int, range, list[Result]], None],
    ahead: FetchAhead,
    traffic: Sequence[Traffic],
    worker: int,
    steps: range,
    results: list[Result],
) -> None:
    with counting(*traffic), ahead.reading(steps):
        make(worker, steps, results)


def _stop(
    prefetcher: Prefetcher[Result] | None, reader: PlanReader | None, ahead: FetchAhead | None, owner: int
) -> None:
    # At exit the threads are past stopping, and the modules that this would need may be gone.
    if sys is None or sys.is_finalizing() or os.getpid() != owner:
        return
    # The garbage collector can end an iteration from a worker, which may hold a lock that the others are waiting for.
    on_worker = threading.current_thread().name.startswith("batchwell-")
    deadline = time.monotonic() + (0 if on_worker else _PATIENCE_SECONDS)
    if ahead:
        ahead.close()
    if reader:
        reader.close(deadline)
    if prefetcher:
        prefetcher.stop(deadline)


class Iteration:
    """One run through a plan. Its threads never refer to it, so that dropping it stops them."""

    def __init__(self, workers: Workers, plan: EpochPlan, handover: Handover, traffic: Sequence[Traffic]) -> None:
        self.reader = PlanReader(workers.routes, plan) if workers.routes.unsure_groups else None
        ahead = workers.fetching(plan)
        workers.start_processes()
        self._make: functools.partial[None] | None = functools.partial(workers.make, plan, self.reader, handover)
        if ahead:
            self._make = functools.partial(_fetching_first, self._make, ahead, traffic)
        self._prefetcher = Prefetcher[Result](self._make, len(plan), workers.pace) if workers.config.workers else None
        self._handover, self._step = handover, 0
        self._finalizer = weakref.finalize(self, _stop, self._prefetcher, self.reader, ahead, os.getpid())
        if self._prefetcher:
            self._prefetcher.ask()

    @property
    def running(self) -> bool:
        return self._finalizer.alive

    def next(self) -> Result:
        """Wait for the next step's result."""
        prefetcher, make = self._prefetcher, self._make
        if prefetcher:
            return prefetcher.next()
        if make is None:
            raise Stopped
        self._step += 1
        results: list[Result] = []
        make(0, range(self._step - 1, self._step), results)
        return results[0]

    def deliver(self, result: Result) -> Any:
        """Return a result's batch in the framework's form, and start the next on its way to the device."""
        batch = self._handover.deliver(result.batch)
        if self._handover.sends_ahead and self._prefetcher and (coming := self._prefetcher.peek()):
            self._handover.send(coming.batch)
        return batch

    def stop(self) -> None:
        """Stop the threads, and free the cache that follows the plan, and the batches that were made ahead."""
        self._make = self._prefetcher = self.reader = None
        self._finalizer()
