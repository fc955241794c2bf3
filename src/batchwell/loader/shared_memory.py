"""Passes messages and memory between a loader and its worker processes.

The memory is shared through descriptors and has no name, so a kill leaves nothing behind.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import socket
import struct
import tempfile
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell._native.buffers import BufferPool
from batchwell._native.memory_files import has_memory_files, new_memory_file

MOST_DESCRIPTORS = 32
_LENGTH = struct.Struct("<q")


def send(connection: socket.socket, message: bytes, descriptors: Sequence[int] = ()) -> None:
    header = _LENGTH.pack(len(message))
    sent = socket.send_fds(connection, [header], descriptors) if descriptors else 0
    connection.sendall(header[sent:] + message)


def _fill(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data


def receive(connection: socket.socket) -> tuple[bytearray, list[int]]:
    """Return a message and its descriptors, which the caller closes. Raise EOFError once the other end is gone."""
    start, descriptors, _, _ = socket.recv_fds(connection, _LENGTH.size, MOST_DESCRIPTORS)
    (size,) = _LENGTH.unpack(start + _fill(connection, _LENGTH.size - len(start)))
    return _fill(connection, size), descriptors


# Python's own mmap keeps a descriptor open for each mapping, and the caller may keep any number of batches.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def _unmap(address: int, size: int, afterwards: Callable[[], object]) -> None:
    _libc.munmap(address, size)
    afterwards()


class _Mapping:
    def __init__(self, descriptor: int, size: int, afterwards: Callable[[], object], flags: int, offset: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset)
        if address == -1:
            raise MemoryError(f"Cannot map {size:,} bytes of shared memory: {os.strerror(ctypes.get_errno())}.")
        self.descriptor = descriptor
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}
        weakref.finalize(self, _unmap, address, size, afterwards).atexit = False


def map_memory(
    descriptor: int, size: int, afterwards: Callable[[], object], flags: int = mmap.MAP_SHARED, offset: int = 0
) -> Bytes:
    """Map the memory behind `descriptor`, which may then be closed. `afterwards` runs once nothing refers to it."""
    return np.asarray(_Mapping(descriptor, size, afterwards, flags, offset))


def _anonymous_file() -> int:
    if has_memory_files():
        return new_memory_file("batchwell")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def descriptor_of(buffer: Bytes) -> int:
    assert isinstance(buffer.base, _Mapping)
    return buffer.base.descriptor


class SharedPool(BufferPool):
    """A pool of buffers that another process can map, so that a batch is made where the caller will read it."""

    def _allocate(self, size: int) -> Bytes:
        descriptor = _anonymous_file()
        os.ftruncate(descriptor, size)
        return map_memory(descriptor, size, lambda: os.close(descriptor))

    def holding(self, data: Bytes) -> tuple[Bytes, int] | None:
        """Return the buffer that `data` lies in, and its offset there."""
        address = data.ctypes.data
        for buffer, _ in self._buffers:
            offset = address - buffer.ctypes.data
            if 0 <= offset <= len(buffer) - len(data):
                return buffer, offset
        return None
