"""Starts and drives worker processes. Each of a loader's threads drives one."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from mmap import MAP_PRIVATE

import cloudpickle

from batchwell._native.arrays import Values
from batchwell.loader.batches import BatchBuilder, Result
from batchwell.loader.shared_memory import map_memory, receive, send
from batchwell.order.plan import PlannedBatch

# A new interpreter inherits no locks, threads or GPU state as a fork would, and unlike multiprocessing's spawn it does
# not run the user's script again. Ctrl-C is the loader's to handle.
_BOOT = (
    "import json, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = json.loads(sys.argv[1]); "
    "from batchwell.loader.worker_process import serve; serve(*map(int, sys.argv[2:]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

_forks = [0]
os.register_at_fork(before=lambda: _forks.__setitem__(0, _forks[0] + 1))


def _give_back(given_back: deque[tuple[int, bool]], number: int, forks: int) -> None:
    """Return a buffer to its worker, which may reuse it unless a child that was forked meanwhile may still hold it."""
    given_back.append((number, forks == _forks[0]))


class WorkerProcess:
    def __init__(self, buffers: int) -> None:
        self._connection, theirs = socket.socketpair()
        self._connection.setblocking(True)
        with theirs:
            arguments = [json.dumps(list(map(str, sys.path))), str(theirs.fileno()), str(os.getpid()), str(buffers)]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_ONE_THREAD},
            )
        self._given_back: deque[tuple[int, bool]] = deque()
        self._lock = threading.Lock()

    @property
    def usable(self) -> bool:
        return self._process.poll() is None

    def prepare(self, pickled: bytes) -> None:
        # If it is dead already, its first job says so.
        with contextlib.suppress(ConnectionError):
            send(self._connection, pickled)

    def _death(self) -> RuntimeError:
        status = self._process.wait()
        how = f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
        return RuntimeError(
            f"A worker process (pid {self._process.pid}) died with {how}. It may have run out of memory, or "
            "crashed in a transform; num_workers=0 runs the same work inline."
        )

    def run(self, planned: PlannedBatch, ready: Mapping[str, Values]) -> Result:
        with self._lock:
            given_back = [self._given_back.popleft() for _ in range(len(self._given_back))]
            try:
                send(self._connection, pickle.dumps((given_back, planned, ready), 5))
                message, descriptors = receive(self._connection)
            except (EOFError, OSError):
                self._process.kill()
                raise self._death() from None
        try:
            sizes, parts, body = pickle.loads(message)
            if len(descriptors) < len(sizes):
                raise OSError("Too many open files to take a batch from a worker process. Raise `ulimit -n`.")
            forks = _forks[0]
            # The mapping is private, so that a forked child does not see what is written to a batch afterwards.
            buffers = {
                number: map_memory(
                    descriptor, size, functools.partial(_give_back, self._given_back, number, forks), MAP_PRIVATE
                )
                for (number, size), descriptor in zip(sizes, descriptors, strict=True)
            }
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        result: Result | BaseException = pickle.loads(
            body, buffers=[buffers[n][at : at + size] for n, at, size in parts]
        )
        if isinstance(result, BaseException):
            raise result
        return result

    def stop(self) -> None:
        """Kill the process, which holds nothing that needs saving."""
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()


def start_workers(count: int, builder: BatchBuilder, buffers: int) -> list[WorkerProcess]:
    """Start `count` processes, each of which may keep that many `buffers` for reuse."""
    try:
        pickled = cloudpickle.dumps(builder)
    except Exception as error:
        raise TypeError(
            f"processes=True sends the data and the transforms to the workers, but they cannot be pickled: {error}. "
            "Open files and locks lazily, or use threads."
        ) from error
    workers: list[WorkerProcess] = []
    try:
        for _ in range(count):
            workers.append(WorkerProcess(buffers))
        for worker in workers:
            worker.prepare(pickled)
    except BaseException:
        for worker in workers:
            worker.stop()
        raise
    return workers
