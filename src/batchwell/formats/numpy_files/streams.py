"""The bytes of one .npy file: on disk as they are, or compressed in an archive."""

from __future__ import annotations

import contextlib
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from batchwell.errors import DataError
from batchwell.formats.numpy_files.header import Header, read_header
from batchwell.io.store import File

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    OverflowError,
)


class _Cursor:
    """A File as the file object that zipfile wants."""

    def __init__(self, file: File, position: int = 0) -> None:
        self._file, self._position = file, position

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("a position lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        data = self._file.read(self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data


@contextlib.contextmanager
def _archive(file: File) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(_Cursor(file)) as archive:
            yield archive
    except DataError:
        raise
    except _ZIP_ERRORS as error:
        raise DataError(f"{file.path}: the archive cannot be read: {error}. Restore it from its source.") from error


@dataclass(frozen=True)
class StoredArray:
    file: File
    name: str
    header: Header
    offset: int | None  # of the first value in the file; None if the array is compressed
    member: str = ""  # its name in the archive
    stored_size: int = 0  # of that member, compressed

    @contextlib.contextmanager
    def inflated(self) -> Iterator[IO[bytes]]:
        """The values of a compressed array. Its checksum is verified when the last byte is read."""
        with _archive(self.file) as archive, archive.open(self.member) as stream:
            stream.read(self.header.size)
            yield stream


def array_in_file(file: File, name: str) -> StoredArray:
    header = read_header(file.path, _Cursor(file).read, file.size)
    return StoredArray(file, name, header, header.size)


def _data_offset(file: File, member: zipfile.ZipInfo) -> int:
    _, name_size, extra_size = _LOCAL_HEADER.unpack(file.read(member.header_offset, _LOCAL_HEADER.size))
    return int(member.header_offset + _LOCAL_HEADER.size + name_size + extra_size)


def member_names(file: File) -> list[str]:
    with _archive(file) as archive:
        return archive.namelist()


def is_array_member(name: str) -> bool:
    return name.endswith(".npy") and not name.startswith("__MACOSX/")


def arrays_in_archive(file: File) -> list[StoredArray]:
    arrays = []
    with _archive(file) as archive:
        for name in dict.fromkeys(filter(is_array_member, archive.namelist())):
            member, short = archive.getinfo(name), name.removesuffix(".npy")
            plain = member.compress_type == zipfile.ZIP_STORED
            with archive.open(member) as stream:
                size = min(member.file_size, member.compress_size, file.size) if plain else member.file_size
                header = read_header(f"{file.path}, array {short!r}", stream.read, size)
            offset = _data_offset(file, member) + header.size if plain else None
            arrays.append(StoredArray(file, short, header, offset, name, member.compress_size))
    return arrays
