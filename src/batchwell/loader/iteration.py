"""Runs one plan: makes its batches ahead, in the place that was chosen for it, and gives them in order."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

from batchwell._native.arrays import Values
from batchwell.dataset.column import Column, ranges_of
from batchwell.errors import DataError
from batchwell.io.fetching import FetchAhead, Traffic, counting
from batchwell.loader.batches import Costs, Result
from batchwell.loader.budget import ahead_bytes
from batchwell.loader.handover import Handover
from batchwell.loader.placement import Place
from batchwell.loader.prefetch import Inbox, Pace, Prefetcher, Stopped
from batchwell.loader.routes import PlanReader
from batchwell.loader.workers import Workers
from batchwell.order.plan import EpochPlan, PlannedBatch
from batchwell.transforms.transform import BatchContext

if TYPE_CHECKING:
    from batchwell.loader.processes import ProcessPool

# An iteration that ends waits this long for workers that may be stuck. It cannot tell a `break` from Ctrl-C.
_PATIENCE_SECONDS = 1.5


class Maker(Protocol):
    """Gives the batches of one plan to the workers of a `Prefetcher`."""

    inbox: Inbox

    @property
    def warning(self) -> str | None:
        """What the order costs, once that is seen to be much."""

    def __call__(self, worker: int, steps: range, results: list[Result]) -> None:
        """Add the batches of `steps` to `results`."""

    def stop(self, prefetcher: Prefetcher[Result], deadline: float) -> None:
        """Stop all work, waiting for what is under way until `deadline` on the monotonic clock."""


class _Maker:
    """Makes the batches of some steps, on the calling thread or through its process."""

    def __init__(self, workers: Workers, plan: EpochPlan, handover: Handover, traffic: Sequence[Traffic]) -> None:
        self._workers, self._plan, self._handover, self._traffic = workers, plan, handover, traffic
        self._builder, self._pace, self._placement = workers.builder, workers.pace, workers.placement
        self.reader = PlanReader(workers.routes, plan) if workers.routes.unsure_groups else None
        self._remote = remote = [workers.builder.reader.columns[name] for name in workers.routes.remote]
        size = ahead_bytes(workers.config.memory)
        self._ahead = (
            FetchAhead(lambda step: ranges_of(remote, plan.batch(step).rows), len(plan), size) if remote else None
        )
        self.inbox, self.on_threads = Inbox(), False
        self._processes: ProcessPool | None = None
        self._sent: Mapping[str, Column] = {}

    @property
    def warning(self) -> str | None:
        return self.reader.warning if self.reader else None

    def start_processes(self, forks: bool) -> None:
        """Make the remaining batches in worker processes."""
        self._processes, self._sent = self._workers.start_processes(forks), self._workers.sent_columns(forks)
        # Remote rows are sent as they are stored, whether or not their samples are cached.
        self._remote[:] = [self._sent[name] for name in self._workers.routes.remote]

    def __call__(self, worker: int, steps: range, results: list[Result]) -> None:
        if self._ahead:
            with counting(*self._traffic), self._ahead.reading(steps):
                self._make(worker, steps, results)
        else:
            self._make(worker, steps, results)

    def _make(self, worker: int, steps: range, results: list[Result]) -> None:
        started = time.perf_counter()
        plan = self._plan
        reader = self.reader
        joined = None
        if len(steps) > 1 and not (plan.steps.part.tail == "even" and steps.stop == len(plan)):
            joined, reader = self._make_several(steps), None
        size = 0
        for result in joined or (self._make_one(reader, worker, step) for step in steps):
            result.batch = self._handover.prepare(result.batch)
            results.append(result)
            size += result.costs.bytes_delivered if result.costs else 0
        seconds = time.perf_counter() - started
        self._placement.observe(len(steps), seconds - results[0].waited_seconds, results[0].users_seconds)
        is_whole = steps.stop < len(plan) or self._pace.batch_bytes is None
        if is_whole and self._pace.observe(len(steps), results[0].samples, seconds, size):
            self._workers.renew_pool()

    def _make_several(self, steps: range) -> list[Result] | None:
        """Make several batches as one. Return None after an error, which each step alone then meets in its place."""
        started = time.perf_counter()
        planned, edges = self._plan.batches(steps)
        context = BatchContext(planned.key, planned.positions, planned.rows, self._workers.pool)
        costs = Costs()
        if self.reader:
            self.reader.take(steps, planned, context)
            costs.read_seconds = max(0.0, time.perf_counter() - started - context.decode_seconds)
        with contextlib.suppress(Exception):
            return self._builder.build_several(edges, context, costs)
        return None

    def _make_one(self, reader: PlanReader | None, worker: int, step: int) -> Result:
        planned = self._plan.batch(step)
        started = time.perf_counter()
        if self._builder.max_errors:
            planned = self._plan.with_spare_rows(planned)
        # Where the other workers have nothing to start, a batch may use their cores.
        is_alone = step == len(self._plan) - 1 or not self.on_threads
        threads = max(1, self._pace.workers) if is_alone else self._pace.threads
        context = BatchContext(planned.key, planned.positions, planned.rows, self._workers.pool, threads)
        if reader:
            reader.take(range(step, step + 1), planned, context)
        ready = self._read_for_process(planned, context) if self._sent else {}
        read_seconds = max(0.0, time.perf_counter() - started - context.decode_seconds)
        if self._processes:
            result = self._make_in_process(self._processes, worker, planned, ready, context)
        else:
            context.call_alone = self.inbox.call if self.on_threads else None
            result = self._builder.build(planned, ready, context)
        assert result.costs is not None
        result.costs.read_seconds += read_seconds
        return result

    def _read_for_process(self, planned: PlannedBatch, context: BatchContext) -> dict[str, Values]:
        """Return the fields that a worker process does not read by itself."""
        try:
            return {name: column.read(planned.rows, context) for name, column in self._sent.items()}
        except DataError:
            if not self._builder.max_errors:
                raise
            return {}

    def _make_in_process(
        self,
        processes: ProcessPool,
        worker: int,
        planned: PlannedBatch,
        ready: Mapping[str, Values],
        context: BatchContext,
    ) -> Result:
        failure = None
        if self._placement.can_send:
            outcome = processes.workers[worker].run(planned, ready)
            if isinstance(outcome, Result):
                assert outcome.costs is not None
                outcome.costs.count_reads(context)
                return outcome
            if (
                self._placement.options.processes
                or isinstance(outcome, DataError)
                or not isinstance(outcome, Exception)
            ):
                raise outcome
            failure = f"there it raised {type(outcome).__name__}: {outcome}"
        # The code may fail only in another process, as one that uses CUDA does. A true error is raised again here.
        result = self.inbox.call(lambda: self._builder.build(planned, ready, context))
        if failure:
            self._placement.keep_in_process(failure)
        return result

    def stop(self, prefetcher: Prefetcher[Result], deadline: float) -> None:
        if self._ahead:
            self._ahead.close()
        if self.reader:
            self.reader.close(deadline)
        prefetcher.stop(deadline)
        if self._processes and not (self._workers.keeps(self._processes) and self._placement.can_send):
            self._processes.stop()


def _stop(maker: Maker, prefetcher: Prefetcher[Result], owner: int) -> None:
    # At exit the threads are past stopping, and the modules that this would need may be gone.
    if sys is None or sys.is_finalizing() or os.getpid() != owner:
        return
    # The garbage collector can end an iteration from a worker, which may hold a lock that the others are waiting for.
    on_worker = threading.current_thread().name.startswith("batchwell-")
    maker.stop(prefetcher, time.monotonic() + (0 if on_worker else _PATIENCE_SECONDS))


class Iteration:
    """One run through a plan. Its threads never refer to it, so that dropping it stops them."""

    place: Place = "inline"

    def __init__(self, maker: Maker, step_count: int, pace: Pace, handover: Handover) -> None:
        prefetcher = Prefetcher(maker, step_count, pace, maker.inbox)
        self._work: tuple[Maker, Prefetcher[Result]] | None = maker, prefetcher
        self._handover, self._finalizer = handover, weakref.finalize(self, _stop, maker, prefetcher, os.getpid())

    def start_threads(self) -> None:
        """Have the maker called ahead, on threads."""
        if self._work:
            self._work[1].start_threads()

    @property
    def running(self) -> bool:
        """Whether it has not been stopped."""
        return self._finalizer.alive

    @property
    def warning(self) -> str | None:
        """What the order costs, once that is seen to be much."""
        return self._work[0].warning if self._work else None

    def take(self) -> deque[Result]:
        """Wait for the next step's result, and return all that are due. The caller removes each as it uses it."""
        if not (work := self._work):
            raise Stopped
        return work[1].take()

    def next(self) -> Result:
        """Wait for the next step's result."""
        return self.take().popleft()

    def deliver(self, result: Result) -> Any:
        """Return a result's batch in the framework's form, and start the next on its way to the device."""
        batch = self._handover.deliver(result.batch)
        if self._handover.sends_ahead and self._work and (coming := self._work[1].peek()):
            self._handover.send(coming.batch)
        return batch

    def stop(self) -> None:
        """Stop the workers, and free the cache that follows the plan, and the batches that were made ahead."""
        self._work = None
        self._finalizer()


class LocalIteration(Iteration):
    """An iteration whose batches are made on this machine."""

    def __init__(self, workers: Workers, plan: EpochPlan, handover: Handover, traffic: Sequence[Traffic]) -> None:
        maker = _Maker(workers, plan, handover, traffic)
        super().__init__(maker, len(plan), workers.pace, handover)
        self._placement, self._step_count = workers.placement, len(plan)
        self.place = self._start(maker, len(plan))

    def _start(self, maker: _Maker, steps: int) -> Place:
        place = self._placement.choose(steps)
        if place in ("forked", "spawned"):
            from batchwell.loader.processes import CannotSend

            try:
                maker.start_processes(place == "forked")
            except CannotSend as error:
                if self._placement.options.processes:
                    raise TypeError(f"processes=True cannot be used, since {error} Leave it out.") from error
                self._placement.keep_in_process(str(error))
                return self._start(maker, steps)
        if place not in ("trial", "inline"):
            maker.on_threads = True
            self.start_threads()
        return place

    def take(self) -> deque[Result]:
        results = super().take()
        if self.place == "trial" and (work := self._work):
            self.place = self._start(cast(_Maker, work[0]), self._step_count - len(results))
        return results
