"""One pass over an epoch, with the threads that it starts and stops."""

from __future__ import annotations

import os
import threading
import weakref

import numpy as np

from batchwell.dataset.rows import as_array
from batchwell.loader.assembly import Job, Result
from batchwell.loader.engine import Engine
from batchwell.loader.prefetch import Prefetcher, Stopped
from batchwell.loader.window import Window
from batchwell.order.orders import Plan
from batchwell.order.steps import Steps

# How long to wait for a worker that may be stuck in a user's function: after an error or Ctrl-C, and otherwise.
HURRIED_SECONDS, _PATIENT_SECONDS = 2.0, 30.0


class _Maker:
    """All that workers refer to. They never hold the Pass, so that dropping it stops them."""

    def __init__(self, engine: Engine, plan: Plan, steps: Steps, key: int, padding: range | None) -> None:
        self._engine, self._plan, self._steps, self._key, self._padding = engine, plan, steps, key, padding
        self.window = engine.window(plan.schedule)

    def __call__(self, worker: int, step: int) -> Result:
        positions = as_array(self._steps.positions(step))
        real = len(positions)
        rows = self._plan.rows_at(positions)
        if self._padding and real < len(self._padding):
            rows = np.resize(rows if real else self._plan.rows_at(np.zeros(1, np.int64)), len(self._padding))
            positions = np.concatenate([positions, as_array(self._padding[real:])])
        job = Job(self._key, positions, rows, real)
        return self._engine.make(worker, step, job, self.window, last=step == len(self._steps) - 1)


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


class Pass:
    """`padding` gives the positions, past the epoch's end, of rows that fill a short batch."""

    def __init__(self, engine: Engine, plan: Plan, steps: Steps, key: int, padding: range | None) -> None:
        setup = engine.setup
        engine.start_processes()
        self._make: _Maker | None = _Maker(engine, plan, steps, key, padding)
        self._prefetcher = Prefetcher(self._make, len(steps), setup.workers, setup.prefetch) if setup.workers else None
        self._step = 0
        self._finalizer = weakref.finalize(
            self, _stop, self._prefetcher, self._make.window, os.getpid(), HURRIED_SECONDS
        )
        if self._prefetcher:
            self._prefetcher.start()

    @property
    def running(self) -> bool:
        return self._finalizer.alive

    def next(self) -> Result:
        prefetcher, make = self._prefetcher, self._make
        if make is None:
            raise Stopped
        self._step += 1
        return prefetcher.next() if prefetcher else make(0, self._step - 1)

    def stop(self, patience: float = _PATIENT_SECONDS) -> None:
        """Stop the workers, and free the window and the batches made ahead."""
        registered = self._finalizer.detach()
        self._make = self._prefetcher = None
        if registered:
            prefetcher, window, owner, _ = registered[2]
            _stop(prefetcher, window, owner, patience)
