"""Makes a loader's batches on Ray actors, for training machines that have too few cores.

The training process keeps the order and the state, and calls the actors in turn. A call names all that its batch
depends on, so Ray may repeat it on an actor that it has started again.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import os
import pickle
import socket
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import ray

from batchwell._native.arrays import Bytes
from batchwell._native.buffers import BufferPool
from batchwell.errors import DataError, whole_number
from batchwell.io.context import ReadContext
from batchwell.io.fetching import Traffic
from batchwell.loader import loader as local
from batchwell.loader.batches import Result
from batchwell.loader.engine import Engine
from batchwell.loader.handover import Handover
from batchwell.loader.iteration import Iteration, LocalIteration
from batchwell.loader.placement import WorkerOptions
from batchwell.loader.prefetch import Inbox, Pace, Prefetcher, Stopped
from batchwell.loader.worker_process import pickled_apart, pickled_for_workers, portable
from batchwell.loader.workers import LoaderConfig, Workers
from batchwell.order.listed import Listed
from batchwell.order.plan import EpochPlan

__all__ = ["Loader"]

_log = logging.getLogger("batchwell")

# The retries outlast Ray's wait for a silent node, but end for a batch that crashes its actor every time.
_ACTOR_OPTIONS = {"max_restarts": -1, "max_task_retries": 20, "scheduling_strategy": "DEFAULT"}
_CALLS_PER_ACTOR = 2
_RECEIVING_THREADS = 2
_RECEIVING_BUFFERS = 16
_QUIET_SECONDS = 60


class _Job(NamedTuple):
    """One iteration. `config` and `plan` refer to pickles in Ray's object store."""

    config: Any
    plan: Any
    actors: int


class _Actor:
    """Makes every n-th batch of a plan. What it keeps between calls only saves time."""

    def __init__(self) -> None:
        self._config: Any = None
        self._workers: Workers | None = None
        self._iteration: Iteration | None = None
        self._expected: tuple[_Job, int] | None = None
        self._traffic = Traffic()
        # The requests and bytes that earlier calls have reported.
        self._reported = (0, 0)

    def _begin(self, job: _Job, step: int) -> None:
        if self._iteration:
            self._iteration.stop()
        self._plan: EpochPlan = pickle.loads(ray.get(job.plan))[0]()
        if self._workers is None or job.config != self._config:
            paths, pickled = ray.get(job.config)
            # Otherwise `max_errors` would take this for bad rows, and Zarr for chunks that were never written.
            if missing := [path for path in paths if not os.path.exists(path)]:
                raise DataError(
                    f"{missing[0]}: the Ray node {socket.gethostname()} cannot see this path. Mount the data at the "
                    "same path on every node, or open it by a URL."
                )
            config = pickle.loads(pickled)[0]
            rank_slice = self._plan.steps.part
            # Counted as ranks, the actors of one node share their caches.
            rank_slice = replace(rank_slice, world_size=rank_slice.world_size * job.actors)
            self._workers = self._workers.use(config) if self._workers else Workers(config, True, rank_slice)
            self._config = job.config
        actor_plan = replace(self._plan, first=step, stride=job.actors)
        self._iteration = LocalIteration(self._workers, actor_plan, Handover(), [self._traffic])

    def make(self, job: _Job, step: int) -> tuple[bytes, list[Bytes]]:
        """Return a step's result or error, the order's warning, and the requests and bytes since the last call."""
        try:
            expected, self._expected = self._expected, None
            if expected != (job, step):
                self._begin(job, step)
            assert self._workers is not None
            assert self._iteration is not None
            # Copies of these would otherwise draw the same numbers in every actor.
            if generators := self._workers.config.builder.held_generators:
                generators.seed(self._plan.batch(step).batch_key)
            result, warning = self._iteration.next(), self._iteration.warning
            totals = self._traffic.requests, self._traffic.bytes
            new_traffic = np.subtract(totals, self._reported).tolist()
            self._reported = totals
            if step + job.actors < len(self._plan):
                self._expected = job, step + job.actors
            else:
                self._iteration.stop()
            return pickled_apart((result, warning, new_traffic))
        except Exception as error:
            # Raised here, it would reach the caller wrapped in a class of Ray's.
            return pickled_apart((portable(error), None, (0, 0)))


def _cancel(replies: Sequence[Any]) -> None:
    """Give up some calls. Ray would otherwise run them, or report that it retries them once their actors are killed."""
    if ray.is_initialized():
        for reply in replies:
            ray.cancel(reply)


class _Receiver:
    """A `Maker` that keeps `ahead` calls under way, and copies their batches out of Ray's read-only memory."""

    def __init__(
        self, calls: Iterator[Any], ahead: int, pool: BufferPool | None, handover: Handover, traffic: Sequence[Traffic]
    ) -> None:
        self._calls = enumerate(calls)
        self._ahead = ahead
        self._handover = handover
        self._traffic = traffic
        self._context = ReadContext(pool)
        self._lock = threading.Lock()
        # Ray's reference to the reply, for each step that has been called for but not yet awaited.
        self._replies: dict[int, Any] = {}
        self._called = 0
        self.inbox = Inbox()
        self.warning: str | None = None

    def _wait_for(self, step: int) -> Any:
        # An actor is quick only if its calls come in order.
        with self._lock:
            new_calls = max(0, step + self._ahead - self._called)
            self._replies.update(itertools.islice(self._calls, new_calls))
            self._called += new_calls
            reply = self._replies.pop(step)
        warn_at = time.monotonic() + _QUIET_SECONDS
        while not (self.inbox.is_closed or ray.wait([reply], timeout=0.25)[0]):
            if time.monotonic() > warn_at:
                _log.warning("Still waiting for a Ray actor. `ray status` shows if the cluster has room for them all.")
                warn_at = math.inf
        if self.inbox.is_closed:
            _cancel([reply])
            raise Stopped
        return ray.get(reply)

    def __call__(self, worker: int, steps: range, results: list[Result]) -> None:
        for step in steps:
            pickled, arrays = self._wait_for(step)
            copies = [self._context.empty(array.shape, array.dtype) for array in arrays]
            for copy, array in zip(copies, arrays, strict=True):
                copy[:] = array
            result, warning, new_traffic = pickle.loads(pickled, buffers=copies)
            if isinstance(result, BaseException):
                raise result
            for traffic in self._traffic:
                traffic.add(*new_traffic)
            result.batch = self._handover.prepare(result.batch)
            self.warning = self.warning or warning
            results.append(result)

    def stop(self, prefetcher: Prefetcher[Result], deadline: float) -> None:
        prefetcher.stop(deadline)
        _cancel(list(self._replies.values()))


def _pickled(value: object, runs_users_code: bool = False) -> bytes:
    try:
        return pickled_for_workers(value, runs_users_code)
    except Exception as error:
        raise TypeError(f"The data or the transforms cannot be pickled for Ray's actors: {error}.") from error


def _threads(config: LoaderConfig) -> int:
    """Return the threads of each actor, or 0 if it works inline."""
    is_safe = config.builder.is_thread_safe and not config.builder.held_generators
    return config.workers.count if is_safe and config.workers.count > 1 else 0


def _put_config(config: LoaderConfig) -> Any:
    """Store the local paths that a config reads, and the config as an actor uses it."""
    paths = {path for column in config.builder.reader.columns.values() for path in column.paths()}
    config = replace(config, workers=WorkerOptions(_threads(config), True, False, False, None), device=None)
    return ray.put((sorted(filter(os.path.exists, paths)), _pickled(config, config.builder.runs_users_code)))


def _put_plan(engine: Engine, plan: EpochPlan) -> Any:
    """Store a function that gives the plan. A user's sampler stays here, and only its rows are sent."""
    if isinstance(engine.order.stream, Listed):
        return ray.put(_pickled(functools.partial(replace, replace(plan, block_stretches=None))))
    arguments = engine.cursor.epoch, plan.steps.part, plan.steps.start, plan.deals
    return ray.put(_pickled(functools.partial(engine.order.plan, *arguments)))


def _kill(handles: list[Any], owner_pid: int) -> None:
    # Once Ray has shut down the actors are gone, and a call would start it again.
    while handles and os.getpid() == owner_pid and ray.is_initialized():
        with contextlib.suppress(Exception):
            ray.kill(handles.pop())


class _Actors:
    """The `Cluster` of a loader. Its actors start with the first iteration, and end with `close` or with the loader."""

    def __init__(self, readers: int, options: Mapping[str, Any]) -> None:
        self.readers = readers
        self._options = options
        self._pool = BufferPool(_RECEIVING_BUFFERS)
        self._handles: list[Any] = []
        # The latest config, and Ray's reference to its pickle.
        self._sent: tuple[LoaderConfig, Any] | None = None
        weakref.finalize(self, _kill, self._handles, os.getpid()).atexit = False

    def __reduce__(self) -> tuple[object, ...]:
        return _Actors, (self.readers, self._options)

    def iterate(self, engine: Engine, plan: EpochPlan, handover: Handover, traffic: Sequence[Traffic]) -> Iteration:
        if not ray.is_initialized():
            raise RuntimeError("This process is not connected to Ray. Call ray.init() before using the loader.")
        config = engine.config
        # As in worker processes, users' code is seen as it is at the start of each epoch.
        may_have_changed = config.builder.runs_users_code and not config.workers.persistent
        if self._sent is None or self._sent[0] is not config or may_have_changed:
            self._sent = config, _put_config(config)
        job = _Job(self._sent[1], _put_plan(engine, plan), self.readers)
        if not self._handles:
            actor = ray.remote(**{**_ACTOR_OPTIONS, "num_cpus": max(1, _threads(config)), **self._options})(_Actor)
            self._handles += [actor.remote() for _ in range(self.readers)]
        calls = (
            handle.make.remote(job, step) for step, handle in zip(range(len(plan)), itertools.cycle(self._handles))
        )
        ahead = config.workers.prefetch or _CALLS_PER_ACTOR * self.readers
        pool = self._pool if config.pooled and handover.pools else None
        receiver = _Receiver(calls, ahead, pool, handover, traffic)
        iteration = Iteration(receiver, len(plan), Pace(_RECEIVING_THREADS, _RECEIVING_THREADS, 0), handover)
        iteration.start_threads()
        return iteration

    def close(self) -> None:
        _kill(self._handles, os.getpid())
        self._handles.clear()
        self._sent = None
        self._pool = BufferPool(_RECEIVING_BUFFERS)


class Loader(local.Loader):
    """A `batchwell.Loader` whose batches are made by Ray actors, anywhere in the cluster.

    Unless it shuffles in blocks, it gives the batches of a local loader. Its states are interchangeable with a local
    loader's. If an actor or its node dies, Ray starts another, and the batches are unchanged.

    Args:
        actors: How many actors work for this loader, and so for this rank.
        actor_options: Ray's options for each actor, such as `{"resources": {"loading": 1}}` to choose its nodes.
        num_workers: The threads of each actor, for which it reserves as many CPUs.
        arguments: Those of `batchwell.Loader`. Each actor has `memory` for itself.
    """

    def __init__(
        self,
        data: Any = None,
        batch_size: int | None = None,
        shuffle: bool | Literal["full", "blocks"] = False,
        *,
        actors: int,
        actor_options: Mapping[str, Any] | None = None,
        num_workers: int = 1,
        **arguments: Any,
    ) -> None:
        cluster = _Actors(whole_number("actors", actors, 1), dict(actor_options or {}))
        super().__init__(data, batch_size, shuffle, num_workers=num_workers or 1, **arguments)
        local.engine_of(self).cluster = cluster
