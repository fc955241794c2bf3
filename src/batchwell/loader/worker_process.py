"""Serves a loader from within a worker process."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from batchwell._native.arrays import Bytes, Values, ceil_div
from batchwell._native.buffers import SMALLEST_POOLED
from batchwell._native.secrets import sending_to_workers
from batchwell.loader.batches import BatchBuilder
from batchwell.loader.foreign import worker_place
from batchwell.loader.shared_memory import MOST_DESCRIPTORS, SharedPool, descriptor_of, receive, send
from batchwell.order.plan import PlannedBatch
from batchwell.transforms.transform import BatchContext

# Each costs a descriptor here. Past this the caller is keeping batches, and the oldest becomes its own for good.
_MOST_LENT = 32
_ALIGNMENT = 64


class Job(NamedTuple):
    """What a loader asks of a worker: a batch, of which some fields are `ready`."""

    planned: PlannedBatch
    ready: Mapping[str, Values]
    # The buffers that the caller has done with, by number, and whether each may be used again.
    given_back: list[tuple[int, bool]]
    # A pickled builder, to use from now on.
    builder: bytes | None


class Reply(NamedTuple):
    """A pickled result or error. Its large arrays lie in shared buffers, whose descriptors come with it."""

    pickled: bytes
    # Each buffer's number and size, and each array's buffer, start and size.
    buffer_sizes: list[tuple[int, int]]
    arrays: list[tuple[int, int, int]]
    # The kernels that the worker has loaded since its last reply.
    kernels: list[bytes]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles tensors as arrays, which can then go through shared memory."""

    def __init__(self, file: io.BytesIO, stays_inside: Callable[[pickle.PickleBuffer], bool]) -> None:
        super().__init__(file, 5, stays_inside)
        self._torch = sys.modules.get("torch")

    def reducer_override(self, value: Any) -> Any:
        if self._torch and type(value) is self._torch.Tensor:
            # NumPy refuses other devices, layouts and types.
            with contextlib.suppress(RuntimeError, TypeError):
                return _as_tensor, (value.contiguous().numpy(),)
        # A forked worker has the script's own classes, of which cloudpickle would send the loader copies.
        if isinstance(value, type) and getattr(sys.modules["__main__"], value.__name__, None) is value:
            return NotImplemented
        return super().reducer_override(value)


def _as_tensor(array: object) -> object:
    import torch

    return torch.from_numpy(array)


def pickled_for_workers(value: object, runs_users_code: bool) -> bytes:
    """Return a pickle, with any secrets, of a pair whose first item is `value`."""
    # Code that imports torch only when it is called would miss the seeding of its first batch.
    torch = sys.modules.get("torch") if runs_users_code else None
    with sending_to_workers():
        return bytes(cloudpickle.dumps((value, torch)))


def pickled_apart(value: object) -> tuple[bytes, list[Bytes]]:
    """Return a pickle without its large arrays, and the bytes of those, which `pickle.loads` takes as `buffers`."""
    arrays, pickled = list[Bytes](), io.BytesIO()

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        data = np.frombuffer(buffer.raw(), np.uint8)
        if len(data) >= SMALLEST_POOLED:
            arrays.append(data)
        return len(data) < SMALLEST_POOLED

    _Pickler(pickled, stays_inside).dump(value)
    return pickled.getvalue(), arrays


def _take_loaded_kernels() -> list[bytes]:
    jit = sys.modules.get("batchwell._native.jit")
    return [jit.loaded_kernels.pop() for _ in range(len(jit.loaded_kernels))] if jit else []


class _Lender:
    """Hands large arrays over in shared memory, which it does not reuse until the loader gives it back."""

    def __init__(self, buffers: int) -> None:
        self.pool = SharedPool(min(max(buffers, 2), 2 * _MOST_LENT))
        self._most_lent = _MOST_LENT if buffers else 0
        self._lent: dict[int, Bytes] = {}
        self._numbers = itertools.count()

    def give_back(self, returned: list[tuple[int, bool]]) -> None:
        for number, is_reusable in returned:
            buffer = self._lent.pop(number, None)
            if buffer is not None and not is_reusable:
                self.pool.forget(buffer)

    def _share(self, arrays: list[Bytes]) -> list[tuple[Bytes, int]]:
        """Return where each array is in shared memory. Those that were made elsewhere are copied into one buffer."""
        places = [self.pool.holding(array) for array in arrays]
        if len({id(place[0]) for place in places if place}) >= MOST_DESCRIPTORS:
            places = [None] * len(arrays)
        copied = [number for number, place in enumerate(places) if place is None]
        sizes = [ceil_div(len(arrays[number]), _ALIGNMENT) * _ALIGNMENT for number in copied]
        buffer = self.pool.empty((sum(sizes),), np.uint8)
        for number, start in zip(copied, itertools.accumulate(sizes, initial=0), strict=False):
            copy = buffer[start : start + len(arrays[number])]
            copy[:] = arrays[number]
            places[number] = self.pool.holding(copy)
        return list(filter(None, places))

    def send(self, connection: socket.socket, value: object) -> None:
        pickled, arrays = pickled_apart(value)
        places = self._share(arrays) if arrays else []
        lent = {id(buffer): (next(self._numbers), buffer) for buffer, _ in places}
        parts = [
            (lent[id(buffer)][0], start, len(array)) for (buffer, start), array in zip(places, arrays, strict=True)
        ]
        sizes = [(number, len(buffer)) for number, buffer in lent.values()]
        reply = Reply(pickled, sizes, parts, _take_loaded_kernels())
        send(connection, pickle.dumps(reply), [descriptor_of(buffer) for _, buffer in lent.values()])
        self._lent.update(lent.values())
        while len(self._lent) > self._most_lent:
            self.pool.forget(self._lent.pop(next(iter(self._lent))))


def portable(error: BaseException) -> BaseException:
    """Return the error with its traceback as a note, or a stand-in if it would not survive pickling."""
    note = "In a worker process:\n" + "".join(traceback.format_tb(error.__traceback__))
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error


def _exit_with(parent: int) -> None:
    """End this process once the parent is gone. The socket tells that only to an idle worker."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _flush_output() -> None:
    """Write out what users' code has printed, since a worker ends by being killed."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def serve(
    descriptor: int, parent: int, buffers: int, number: int, count: int, builder: BatchBuilder | None = None
) -> None:
    """Make batches for the loader at the other end of a socket. A spawned worker is sent its builder."""
    worker_place[:] = number, count
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["BATCHWELL_QUIET"] = "1"
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    lender, pickled = _Lender(buffers), None
    _take_loaded_kernels()
    with socket.socket(fileno=descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        connection.setblocking(True)
        while True:
            message = receive(connection)[0]
            try:
                planned, ready, given_back, next_builder = pickle.loads(message)
                lender.give_back(given_back)
                if pickled := next_builder or pickled:
                    builder, pickled = pickle.loads(pickled)[0], None
                assert builder is not None
                builder.held_generators.seed(planned.batch_key)
                result = builder.build(
                    planned, ready, BatchContext(planned.key, planned.positions, planned.rows, lender.pool)
                )
                _flush_output()
                lender.send(connection, result)
                del result, ready
            except BaseException as error:
                lender.send(connection, portable(error))
