"""Fetches a remote file's metadata level by level, before HDF5 asks for it one piece at a time under its lock.

This follows the pointers of the structures that HDF5 writes by default. It only decides what is fetched early, so
whatever it does not understand costs time and nothing else.
"""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from batchwell.io.fetching import fetch
from batchwell.io.store import File, Range

_MOST_BYTES, _MOST_LEVELS = 128 << 20, 64
# This holds most object headers, and the tail of an array that a spot check reads.
_PIECE_BYTES = 4096
# Where a level has more arrays than this, they are records, of which only one is checked.
_MOST_CHECKED = 16
_UNDEFINED = 2**64 - 1
_LINK, _LAYOUT, _CONTINUATION, _SYMBOL_TABLE = 0x06, 0x08, 0x10, 0x11
_CONTIGUOUS, _CHUNKED = 1, 2
_GROUP_NODE_BYTES, _CHILDREN = 544, 64


class _Piece(NamedTuple):
    """Some bytes at an address. `leads_to` finds the pieces that they point at, and is None if they are data."""

    address: int
    size: int
    leads_to: Callable[[bytes, int], Iterator[_Piece]] | None


def _number(data: bytes, start: int, size: int = 8) -> int:
    return int.from_bytes(data[start : start + size], "little")


def _nothing(data: bytes, address: int) -> Iterator[_Piece]:
    yield from ()


def _header_at(address: int) -> _Piece:
    return _Piece(address, _PIECE_BYTES, _header)


def _chunk_node_at(address: int, rank: int) -> _Piece:
    key = 8 + 8 * rank
    return _Piece(address, 24 + _CHILDREN * (key + 8) + key, functools.partial(_chunk_node, rank))


def _chunk_node(rank: int, data: bytes, address: int) -> Iterator[_Piece]:
    level, count, _, right = struct.unpack_from("<BHQQ", data, 5)
    if not data.startswith(b"TREE"):
        return
    keys = [24 + child * (16 + 8 * rank) for child in range(min(count, _CHILDREN))]
    if level:
        yield from (_chunk_node_at(_number(data, key + 8 + 8 * rank), rank) for key in keys)
    elif keys and right == _UNDEFINED:
        yield _Piece(_number(data, keys[-1] + 8 + 8 * rank), min(_number(data, keys[-1], 4), 1 << 22), None)


def _group_node(data: bytes, address: int) -> Iterator[_Piece]:
    count = min(_number(data, 6, 2), _CHILDREN)
    if data.startswith(b"TREE"):
        yield from (_Piece(_number(data, 32 + 16 * child), _GROUP_NODE_BYTES, _group_node) for child in range(count))
    elif data.startswith(b"SNOD"):
        yield from (_header_at(_number(data, 16 + 40 * child)) for child in range(count))


def _names(data: bytes, address: int) -> Iterator[_Piece]:
    if data.startswith(b"HEAP"):
        yield _Piece(_number(data, 24), _number(data, 8), _nothing)


def _message(kind: int, body: bytes, flags: int | None) -> Iterator[_Piece]:
    if kind == _CONTINUATION:
        signature_size = 0 if flags is None else 4
        yield _Piece(_number(body, 0), _number(body, 8), lambda data, _: _messages(data[signature_size:], flags))
    elif kind == _SYMBOL_TABLE:
        yield _Piece(_number(body, 0), _GROUP_NODE_BYTES, _group_node)
        yield _Piece(_number(body, 8), 512, _names)
    elif kind == _LINK and not body[1] & 8:
        # A hard link. Its flags tell whether a creation order and a character set come before the name's length.
        start = 2 + (8 if body[1] & 4 else 0) + (1 if body[1] & 16 else 0)
        width = 1 << (body[1] & 3)
        yield _header_at(_number(body, start + width + _number(body, start, width)))
    elif kind == _LAYOUT and body[0] >= 3 and body[1] == _CONTIGUOUS:
        size = min(_number(body, 10), _PIECE_BYTES)
        yield _Piece(_number(body, 2) + _number(body, 10) - size, size, None)
    elif kind == _LAYOUT and body[0] == 3 and body[1] == _CHUNKED:
        yield _chunk_node_at(_number(body, 3), body[2])


def _messages(data: bytes, flags: int | None) -> Iterator[_Piece]:
    """Follow the messages of an object header. Only the second version of a header has `flags`."""
    if flags is None:
        prefix = struct.Struct("<HH4x")
    elif flags & 4:  # each message has a creation order
        prefix = struct.Struct("<BH3x")
    else:
        prefix = struct.Struct("<BHx")
    position = 0
    while position + prefix.size <= len(data):
        kind, size = prefix.unpack_from(data, position)
        position += prefix.size + size
        if position <= len(data):
            yield from _message(kind, data[position - size : position], flags)


def _header(data: bytes, address: int) -> Iterator[_Piece]:
    if data.startswith(b"OHDR"):
        flags: int | None = data[5]
        # The flags tell whether times and limits on attributes come before the size of the messages.
        size_start = 6 + (16 if data[5] & 32 else 0) + (4 if data[5] & 16 else 0)
        width = 1 << (data[5] & 3)
        start, size = size_start + width, _number(data, size_start, width)
    elif data[0] == 1:
        flags, start, size = None, 16, _number(data, 8, 4)
    else:
        return
    if start + size <= len(data):
        yield from _messages(data[start : start + size], flags)
    else:
        yield _Piece(address + start, size + 4, lambda rest, _: _messages(rest[:size], flags))


def _superblock(data: bytes, address: int) -> Iterator[_Piece]:
    version = data[8]
    widths = data[13:15] if version < 2 else data[9:11]  # of addresses and of lengths
    if data.startswith(b"\x89HDF") and widths == b"\x08\x08":
        root_address_at = {0: 64, 1: 68}.get(version, 36)
        yield _header_at(_number(data, root_address_at))


@contextlib.contextmanager
def metadata_ahead(file: File | None) -> Iterator[None]:
    """Hold a remote file's groups, headers and trees of chunks in memory during the block."""
    held, seen, spare_bytes = [], set[int](), _MOST_BYTES
    pieces = [_Piece(0, 96, _superblock)] if file and file.store.reads_by_request else []
    for _ in range(_MOST_LEVELS):
        if file is None or not pieces:
            break
        checks_data = sum(piece.leads_to is None for piece in pieces) <= _MOST_CHECKED
        level = []
        for address, size, leads_to in pieces:
            size = min(size, file.size - address)
            if 0 < size <= spare_bytes and address not in seen and (leads_to or checks_data):
                level.append(_Piece(address, size, leads_to))
                seen.add(address)
                spare_bytes -= size
        held.append(fetch(Range(file, piece.address, piece.address + piece.size) for piece in level))
        pieces = []
        for address, size, leads_to in level:
            data = file.read(address, size)
            if leads_to:
                with contextlib.suppress(IndexError, struct.error):
                    pieces += leads_to(data, address)
    yield
