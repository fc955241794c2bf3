"""What a worker process runs."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import socket
import threading
import time
import traceback
from typing import Any

import cloudpickle
import numpy as np

from batchwell.loader import channel
from batchwell.loader.shared_memory import SharedPool, descriptor_of
from batchwell.storage.buffers import SMALLEST_POOLED
from batchwell.storage.context import ReadContext
from batchwell.storage.types import Bytes

# Each costs a descriptor here. Past this the caller is keeping batches, and the oldest becomes its own for good.
_MOST_LENT = 32
_ALIGNMENT = 64


class _Lender:
    """Hands large arrays over in shared memory, which it does not reuse until the loader gives it back."""

    def __init__(self, buffers: int) -> None:
        self.pool = SharedPool(min(max(buffers, 2), 2 * _MOST_LENT))
        self._most_lent = _MOST_LENT if buffers else 0
        self._lent: dict[int, Bytes] = {}
        self._numbers = itertools.count()

    def give_back(self, numbers: list[int]) -> None:
        for number in numbers:
            self._lent.pop(number, None)

    def _share(self, arrays: list[Bytes]) -> list[tuple[Bytes, int]]:
        """Where each array is in shared memory. Those that were made elsewhere are copied into one buffer."""
        places = [self.pool.holding(array) for array in arrays]
        if len({id(place[0]) for place in places if place}) >= channel.MOST_DESCRIPTORS:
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

    def send(self, connection: socket.socket, value: Any) -> None:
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
        channel.send(connection, pickle.dumps((sizes, parts, body)), [descriptor_of(b) for _, b in buffers.values()])
        self._lent.update(buffers.values())
        while len(self._lent) > self._most_lent:
            self.pool.forget(self._lent.pop(next(iter(self._lent))))


def _portable(error: BaseException) -> BaseException:
    """The error with its traceback as a note, or a stand-in if it would not survive pickling."""
    note = "In a worker process:\n" + "".join(traceback.format_tb(error.__traceback__))
    try:
        copy: BaseException = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(note)
    return copy


def _exit_with(parent: int) -> None:
    """The socket tells an idle worker that the parent is gone; this also ends a busy one."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def serve(descriptor: int, parent: int, buffers: int) -> None:
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    lender, assembler = _Lender(buffers), None
    with socket.socket(fileno=descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        connection.setblocking(True)
        recipe = channel.receive(connection)[0]
        while True:
            message = channel.receive(connection)[0]
            try:
                if assembler is None:
                    assembler, recipe = pickle.loads(recipe), bytearray()
                given_back, job = pickle.loads(message)
                lender.give_back(given_back)
                lender.send(connection, assembler(job, ReadContext(lender.pool), own_globals=True))
            except BaseException as error:
                lender.send(connection, _portable(error))
