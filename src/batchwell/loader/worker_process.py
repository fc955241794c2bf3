"""Serves a loader from within a worker process."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import socket
import threading
import time
import traceback

import cloudpickle
import numpy as np

from batchwell._native.arrays import Bytes
from batchwell._native.buffers import SMALLEST_POOLED
from batchwell.loader.shared_memory import MOST_DESCRIPTORS, SharedPool, descriptor_of, receive, send
from batchwell.transforms.transform import BatchContext

# Each costs a descriptor here. Past this the caller is keeping batches, and the oldest becomes its own for good.
_MOST_LENT = 32
_ALIGNMENT = 64


class _Lender:
    """A lender hands large arrays over in shared memory, which it does not reuse until the loader gives it back."""

    def __init__(self, buffers: int) -> None:
        self.pool = SharedPool(min(max(buffers, 2), 2 * _MOST_LENT))
        self._most_lent = _MOST_LENT if buffers else 0
        self._lent: dict[int, Bytes] = {}
        self._numbers = itertools.count()

    def give_back(self, returned: list[tuple[int, bool]]) -> None:
        for number, reusable in returned:
            buffer = self._lent.pop(number, None)
            if buffer is not None and not reusable:
                self.pool.forget(buffer)

    def _share(self, arrays: list[Bytes]) -> list[tuple[Bytes, int]]:
        """Return where each array is in shared memory. Those that were made elsewhere are copied into one buffer."""
        places = [self.pool.holding(array) for array in arrays]
        if len({id(place[0]) for place in places if place}) >= MOST_DESCRIPTORS:
            places = [None] * len(arrays)
        room = [0 if place else -(-len(a) // _ALIGNMENT) * _ALIGNMENT for a, place in zip(arrays, places, strict=True)]
        spill = self.pool.empty((sum(room),), np.uint8)
        found = []
        for array, place, start in zip(arrays, places, itertools.accumulate(room, initial=0), strict=False):
            if place is None:
                spill[start : start + len(array)] = array
                place = self.pool.holding(spill[start : start + len(array)])
            assert place is not None
            found.append(place)
        return found

    def send(self, connection: socket.socket, value: object) -> None:
        arrays: list[Bytes] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            data = np.frombuffer(buffer.raw(), np.uint8)
            if len(data) >= SMALLEST_POOLED:
                arrays.append(data)
            return len(data) < SMALLEST_POOLED

        body = cloudpickle.dumps(value, 5, buffer_callback=stays_inside)
        places = self._share(arrays)
        buffers = {id(buffer): (next(self._numbers), buffer) for buffer, _ in places}
        parts = [(buffers[id(buffer)][0], at, len(array)) for (buffer, at), array in zip(places, arrays, strict=True)]
        sizes = [(number, len(buffer)) for number, buffer in buffers.values()]
        send(connection, pickle.dumps((sizes, parts, body)), [descriptor_of(b) for _, b in buffers.values()])
        self._lent.update(buffers.values())
        while len(self._lent) > self._most_lent:
            self.pool.forget(self._lent.pop(next(iter(self._lent))))


def _portable(error: BaseException) -> BaseException:
    """Return the error with its traceback as a note, or a stand-in if it would not survive pickling."""
    note = "In a worker process:\n" + "".join(traceback.format_tb(error.__traceback__))
    try:
        copy: BaseException = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(note)
    return copy


def _exit_with(parent: int) -> None:
    """End this process once the parent is gone. The socket tells that only to an idle worker."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def serve(descriptor: int, parent: int, buffers: int) -> None:
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    lender, builder = _Lender(buffers), None
    with socket.socket(fileno=descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        connection.setblocking(True)
        pickled = receive(connection)[0]
        while True:
            message = receive(connection)[0]
            try:
                if builder is None:
                    builder, pickled = pickle.loads(pickled), bytearray()
                given_back, planned, ready = pickle.loads(message)
                lender.give_back(given_back)
                context = BatchContext(planned.key, planned.positions, planned.rows, lender.pool, own_globals=True)
                lender.send(connection, builder.build(planned, ready, context))
                del context, ready
            except BaseException as error:
                lender.send(connection, _portable(error))
