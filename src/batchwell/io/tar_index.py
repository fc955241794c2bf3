"""Lists where the members of a plain tar lie. A tar has no index, so one is built once and kept in the index cache."""

from __future__ import annotations

import contextlib
import os
import tarfile
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.errors import DataError
from batchwell.io import index_cache
from batchwell.io.fetching import concurrently
from batchwell.io.progress import progress
from batchwell.io.store import File, FileObject

REGULAR, FOLDER, HARD_LINK, SYMBOLIC_LINK, SPECIAL = range(5)

_TOPIC = "tar members"
_MAGIC_OFFSET, _MAGIC = 257, b"ustar"
_MOST_HEADER_BYTES = 1 << 20
_MEBIBYTE = 1 << 20


class TarMembers(NamedTuple):
    """The members in stored order. A hard link has the place and the size of the member that it names."""

    names: list[str]
    kinds: Rows
    offsets: Rows
    sizes: Rows


def is_tar(file: File) -> bool:
    """Tell by its first header whether a file is a tar that is not compressed."""
    header = file.read(0, min(file.size, tarfile.BLOCKSIZE))
    # A V7 tar has no signature, only its header's checksum.
    with contextlib.suppress(tarfile.HeaderError):
        return bool(tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape").name)
    return header.startswith(_MAGIC, _MAGIC_OFFSET)


class _Headers(FileObject):
    """Refuses the long read that a damaged or hostile header asks for."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _MOST_HEADER_BYTES:
            raise tarfile.ReadError(f"a header is over the limit of {_MOST_HEADER_BYTES:,} bytes")
        return super().read(size)


def _kind(member: tarfile.TarInfo) -> int:
    if member.isreg() and not member.issparse():
        return REGULAR
    return FOLDER if member.isdir() else HARD_LINK if member.islnk() else SYMBOLIC_LINK if member.issym() else SPECIAL


def _after_zeros(file: File, offset: int) -> int:
    """Return where the first block from `offset` on lies that is not all zeros, or else the file's size."""
    while data := file.read(offset, min(_MEBIBYTE, file.size - offset)):
        if rest := len(data.lstrip(b"\0")):
            return offset + (len(data) - rest) // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE
        offset += len(data)
    return file.size


def _build(file: File, reached: Callable[[int], None]) -> TarMembers:
    names: list[str] = []
    figures, places = array("q"), dict[str, tuple[int, int]]()
    headers, start = _Headers(file), 0
    try:
        # Archives that were joined end to end have zeros between them.
        while start < file.size:
            headers.seek(start)
            with tarfile.open(fileobj=headers, mode="r:", encoding="utf-8") as archive:
                while member := archive.next():
                    kind, place = _kind(member), (member.offset_data, member.size)
                    if member.size < 0 or not start < archive.offset <= file.size or "\0" in member.name:
                        raise tarfile.ReadError(f"the member {member.name!r:.200} does not end within the file")
                    if kind == HARD_LINK:
                        kind = kind if member.linkname in places else SYMBOLIC_LINK
                        place = places.get(member.linkname, place)
                    elif kind == REGULAR and sum(place) > archive.offset:
                        raise tarfile.ReadError(f"the member {member.name!r:.200} has two sizes")
                    if kind in (REGULAR, HARD_LINK):
                        places[member.name] = place
                    names.append(member.name)
                    figures.extend((kind, *place))
                    archive.members.clear()  # type: ignore[attr-defined]
                    reached(start := archive.offset)
            # tarfile takes a damaged or missing header for the end, which would lose the rest without a word.
            end, start = start, _after_zeros(file, start)
            if start < end + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("the next header is cut off or damaged")
    except DataError:
        raise
    except (tarfile.TarError, ValueError, IndexError, OverflowError, OSError, RecursionError) as error:
        raise DataError(
            f"{file.path}: the tar is truncated or damaged at byte {start:,}, after {len(names):,} members ({error}). "
            "Fetch it again, or wait until it is written."
        ) from error
    return TarMembers(names, *np.array(figures, np.int64).reshape(-1, 3).T.copy())


def _members(file: File, advance: Callable[[int], None]) -> TarMembers:
    """Return a file's members from the cache or else from its headers, and advance by its size in MiB."""
    shown = 0

    def reached(offset: int) -> None:
        nonlocal shown
        if (more := offset // _MEBIBYTE - shown) > 0:
            advance(more)
            shown += more

    def build() -> dict[str, Array]:
        members = _build(file, reached)
        names = "".join(name + "\0" for name in members.names).encode("utf-8", "surrogateescape")
        return {"names": np.frombuffer(names, np.uint8), "figures": np.array(members[1:])}

    with contextlib.closing(file):
        kept = index_cache.load_or_build(file, _TOPIC, build)
    reached(file.size)
    return TarMembers(kept["names"].tobytes().decode("utf-8", "surrogateescape").split("\0")[:-1], *kept["figures"])


def for_each_tar(files: Sequence[File], use: Callable[[File, TarMembers], None]) -> None:
    """Call `use` with each file's members in turn, so that the names of all are never in memory together."""
    what = os.path.basename(files[0].path) if len(files) == 1 else f"{len(files):,} tars"
    with progress(f"Indexing {what}, in MiB", sum(file.size // _MEBIBYTE for file in files)) as advance:
        listings = concurrently(lambda file: _members(file, advance), files, files[0].store.files_at_once)
        for file, members in zip(files, listings, strict=True):
            use(file, members)


def tar_members(file: File) -> TarMembers:
    """Return the members of one tar."""
    listings: list[TarMembers] = []
    for_each_tar([file], lambda _, members: listings.append(members))
    return listings[0]
