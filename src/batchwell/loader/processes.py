"""Starts and drives worker processes. Each of a loader's threads drives one."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import signal
import socket
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from mmap import MAP_PRIVATE

from batchwell._native.arrays import Values
from batchwell._native.hashing import digest
from batchwell._native.interpreters import new_interpreter
from batchwell.loader.batches import BatchBuilder, Result
from batchwell.loader.forking import fork
from batchwell.loader.shared_memory import map_memory, receive, send
from batchwell.loader.worker_process import Job, Reply, pickled_for_workers, serve
from batchwell.order.plan import PlannedBatch

_fork_count = 0


def _count_fork() -> None:
    global _fork_count
    _fork_count += 1


os.register_at_fork(before=_count_fork)
# The kernels that forked workers have had to load. This process loads them before it forks again.
_wanted_kernels: set[bytes] = set()


class CannotSend(TypeError):
    """The data or a transform cannot be pickled."""


def _give_back(given_back: deque[tuple[int, bool]], number: int, forks: int) -> None:
    """Return a buffer to its worker, which may reuse it unless a child that was forked meanwhile may still hold it."""
    given_back.append((number, forks == _fork_count))


class _Forked:
    """A forked process, with the methods of `subprocess.Popen` that are used here."""

    def __init__(self, arguments: tuple[int, int, int, int, int], builder: BatchBuilder) -> None:
        self._process = fork(functools.partial(serve, *arguments, builder=builder))
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int:
        self._process.join()
        return self._process.exitcode or 0


class WorkerProcess:
    """One of `count` processes, which may keep that many `buffers`. It is forked if it is to inherit a `builder`."""

    def __init__(self, number: int, count: int, buffers: int, builder: BatchBuilder | None) -> None:
        self._connection, theirs = socket.socketpair()
        self._connection.setblocking(True)
        with theirs:
            arguments = theirs.fileno(), os.getpid(), buffers, number, count
            self._process = (
                _Forked(arguments, builder)
                if builder
                else new_interpreter(serve.__module__, arguments, pass_fds=arguments[:1])
            )
        self._given_back: deque[tuple[int, bool]] = deque()
        self._lock = threading.Lock()
        # The pickled builder that goes with the next job.
        self.next_builder: bytes | None = None

    @property
    def is_alive(self) -> bool:
        """Whether the process can still take jobs."""
        return self._process.poll() is None

    def _death(self) -> RuntimeError:
        status = self._process.wait()
        how = f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
        return RuntimeError(
            f"A worker process (pid {self._process.pid}) died with {how}. It may have run out of memory, or "
            "crashed in a transform; num_workers=0 runs the same work inline."
        )

    def run(self, planned: PlannedBatch, ready: Mapping[str, Values]) -> Result | BaseException:
        """Return a batch, or the error that making it raised. Raise RuntimeError if the process dies."""
        with self._lock:
            given_back = [self._given_back.popleft() for _ in range(len(self._given_back))]
            job, self.next_builder = Job(planned, ready, given_back, self.next_builder), None
            try:
                send(self._connection, pickle.dumps(job, 5))
                message, descriptors = receive(self._connection)
            except (EOFError, OSError):
                self._process.kill()
                raise self._death() from None
        try:
            reply: Reply = pickle.loads(message)
            if len(descriptors) < len(reply.buffer_sizes):
                raise OSError("Too many open files to take a batch from a worker process. Raise `ulimit -n`.")
            # The mapping is private, so that a forked child does not see what is written to a batch afterwards.
            buffers = {
                number: map_memory(
                    descriptor, size, functools.partial(_give_back, self._given_back, number, _fork_count), MAP_PRIVATE
                )
                for (number, size), descriptor in zip(reply.buffer_sizes, descriptors, strict=True)
            }
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        _wanted_kernels.update(reply.kernels)
        arrays = [buffers[number][start : start + size] for number, start, size in reply.arrays]
        result: Result | BaseException = pickle.loads(reply.pickled, buffers=arrays)
        return result

    def kill(self) -> None:
        """Start to end the process, which holds nothing that needs saving."""
        self._process.kill()

    def wait(self) -> None:
        """Wait for the end of a process that was killed."""
        self._process.wait()
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()


def _stop_all(workers: Sequence[WorkerProcess], owner: int) -> None:
    if os.getpid() == owner:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.wait()


def _pickled(builder: BatchBuilder) -> bytes:
    try:
        return pickled_for_workers(builder, builder.runs_users_code)
    except Exception as error:
        raise CannotSend(f"the data or the transforms cannot be pickled: {error}.") from error


class ProcessPool:
    """A loader's worker processes. They end with `stop()`, or when the pool is dropped.

    Forked ones inherit the builder as it is now, and spawned ones are sent a pickle of it.
    """

    def __init__(self, count: int, builder: BatchBuilder, buffers: int, forks: bool) -> None:
        self.workers, self.is_forked, self._sent_digest = list[WorkerProcess](), forks, ""
        self.stop = weakref.finalize(self, _stop_all, self.workers, os.getpid())
        pickled = None if forks else _pickled(builder)
        if forks and _wanted_kernels:
            from batchwell._native.jit import load_kernel

            while _wanted_kernels:
                load_kernel(_wanted_kernels.pop())
        for number in range(count):
            self.workers.append(WorkerProcess(number, count, buffers, builder if forks else None))
        if pickled:
            self._send(pickled)

    @property
    def is_alive(self) -> bool:
        """Whether all the processes can still take jobs."""
        return self.stop.alive and all(worker.is_alive for worker in self.workers)

    def _send(self, pickled: bytes) -> None:
        if (pickle_digest := digest(pickled)) != self._sent_digest:
            self._sent_digest = pickle_digest
            for worker in self.workers:
                worker.next_builder = pickled

    def update(self, builder: BatchBuilder) -> None:
        """Send spawned processes the builder again if it has changed, as a Dataset may between epochs."""
        self._send(_pickled(builder))
