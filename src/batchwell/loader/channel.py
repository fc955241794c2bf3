"""Messages, with descriptors, between a loader and one of its worker processes."""

from __future__ import annotations

import socket
import struct
from collections.abc import Sequence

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
    """Raises EOFError once the other end is gone. The caller closes the descriptors."""
    start, descriptors, _, _ = socket.recv_fds(connection, _LENGTH.size, MOST_DESCRIPTORS)
    (size,) = _LENGTH.unpack(start + _fill(connection, _LENGTH.size - len(start)))
    return _fill(connection, size), descriptors
