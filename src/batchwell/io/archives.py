"""Reads the members of a zip or a tar in place. Nothing is extracted, so a member's name never meets a file system."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import lzma
import stat
import struct
import warnings
import weakref
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.pickling import attributes_except
from batchwell.errors import DataError, as_data_error
from batchwell.io import tar_index
from batchwell.io.context import ReadContext
from batchwell.io.store import Entry, File, FileObject, FileSet, Range, Stamp, Store

# A deflated member is held whole while it is read. Those that are read in parts are kept, up to as much in all.
MOST_INFLATED_BYTES = 1 << 30
_MOST_MEMBERS_KEPT, _MOST_DEPTH = 256, 256
_GUESSED_HEADER_BYTES, _SMALL_ZIP_BYTES = 512, 1 << 16
_LARGE_BYTES, _MANY_INFLATIONS = 1 << 22, 16
_LOCAL_HEADER = np.dtype([("signature", "S4"), ("rest", "V22"), ("name_size", "<u2"), ("extra_size", "<u2")])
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
# These are the columns of a table of members. A start of 0 has not been looked up yet.
_HEADER, _START, _STORED_SIZE, _SIZE, _METHOD, _CRC = range(6)
_ENCRYPTED, _LINK, _SPECIAL = -1, -2, -3
_UTF8_NAME, _UNICODE_PATH_FIELD = 0x800, 0x7075
# A zip that was to be split over several disks, and fitted on one, has a marker before its first member.
_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK00PK\x03\x04", b"PK\x07\x08PK\x03\x04")
_UNREADABLE = {
    _ENCRYPTED: "encrypted",
    _LINK: "a symbolic link",
    _SPECIAL: "a sparse or special file",
    9: "compressed with Deflate64",
    zipfile.ZIP_BZIP2: "compressed with bzip2",
    zipfile.ZIP_LZMA: "compressed with LZMA",
}


@contextlib.contextmanager
def open_zip(file: File) -> Iterator[zipfile.ZipFile]:
    """Open an archive with zipfile, whose errors become DataError."""

    def message(error: Exception) -> str:
        return (
            f"{file.path}: the archive cannot be read: {error}. It is truncated or damaged; restore it from its source."
        )

    # zipfile makes several small reads for the archive, and several more for each member.
    content = io.BytesIO(file.read(0, file.size)) if file.size <= _SMALL_ZIP_BYTES else FileObject(file)
    with as_data_error(_ZIP_ERRORS, message), zipfile.ZipFile(content) as archive:
        yield archive


def data_offsets(file: File, headers: Rows) -> Rows:
    """Return where the bytes of the members with these header offsets start. Only their own headers can tell."""
    records, size = np.empty(len(headers), _LOCAL_HEADER), _LOCAL_HEADER.itemsize
    if len(headers) == 1:  # This loads no kernel.
        records = np.frombuffer(file.read(headers[0], size), _LOCAL_HEADER)
    else:
        FileSet([file]).read_ranges(headers, np.full(len(headers), size), records.view(np.uint8), ReadContext())
    if len(bad := headers[records["signature"] != b"PK\x03\x04"]):
        raise DataError(f"{file.path}: the member at byte {bad[0]:,} is damaged. Restore the archive from its source.")
    return np.asarray(headers + size + records["name_size"] + records["extra_size"])


def _method(member: zipfile.ZipInfo) -> int:
    if member.flag_bits & 1:
        return _ENCRYPTED
    return _LINK if stat.S_ISLNK(member.external_attr >> 16) else member.compress_type


def _name(member: zipfile.ZipInfo) -> str:
    if member.flag_bits & _UTF8_NAME or (member.filename.isascii() and b"up" not in member.extra):
        return member.filename
    stored = member.orig_filename.encode("cp437")
    extra = member.extra
    at = 0
    with contextlib.suppress(UnicodeError):
        while at + 4 <= len(extra):
            field, size = struct.unpack_from("<HH", extra, at)
            # The field counts only if it has the checksum of the name that it stands for.
            if field == _UNICODE_PATH_FIELD and extra[at + 5 : at + 9] == struct.pack("<I", zlib.crc32(stored)):
                return extra[at + 9 : at + 4 + size].decode()
            at += 4 + size
        # The zip programs of macOS and Linux write UTF-8 without saying so.
        return stored.partition(b"\0")[0].decode()
    return member.filename


def _damaged(key: str) -> DataError:
    return DataError(f"{key}: the member is damaged, or fails its checksum. Restore the archive.")


def inflate(stored: bytes, size: int, crc: int) -> bytes | None:
    """Return the content of a deflated member, or None unless it has this size and checksum."""
    import imagecodecs

    try:
        data = bytes(imagecodecs.deflate_decode(stored, raw=True, out=size + 1)) if stored else b""
    except imagecodecs.DeflateError:
        return None
    return data if len(data) == size and imagecodecs.deflate_crc32(data) == crc else None


def zip_members(file: File) -> tuple[Sequence[str], Rows]:
    """Return the names of a zip's members, and their table."""
    with open_zip(file) as archive:
        members = archive.infolist()
        rows = [(m.header_offset, 0, m.compress_size, m.file_size, _method(m), m.CRC) for m in members]
        return list(map(_name, members)), np.array(rows, np.int64).reshape(-1, 6)


def _tar_members(file: File) -> tuple[Sequence[str], Rows]:
    names, kinds, offsets, sizes = tar_index.tar_members(file)
    methods = np.select([kinds == tar_index.SYMBOLIC_LINK, kinds == tar_index.SPECIAL], [_LINK, _SPECIAL])
    names = [f"{name}/" if kind == tar_index.FOLDER else name for name, kind in zip(names, kinds.tolist(), strict=True)]
    # A member's place stands in for the checksum that a tar lacks.
    return names, np.column_stack([offsets, np.where(methods == 0, offsets, 0), sizes, sizes, methods, offsets])


def open_archive(file: File) -> ArchiveStore | None:
    """List the members of a zip or a plain tar. Return None for any other file."""
    if file.read(0, min(file.size, 8)).startswith(_ZIP_SIGNATURES):
        return ArchiveStore(file, *zip_members(file), has_checksums=True)
    return ArchiveStore(file, *_tar_members(file), has_checksums=False) if tar_index.is_tar(file) else None


class ArchiveStore(Store):
    """The members of an archive. A key is the archive's path, a slash, and the member's name.

    Stored members are read by range, and deflated ones are inflated whole. A zip's member is verified whenever it is
    read whole. Members whose names lead out of the archive are left out, and of two with one name the later counts.
    """

    def __init__(self, file: File, names: Sequence[str], table: Rows, *, has_checksums: bool) -> None:
        self.file = file
        self._files = FileSet([file])
        self._table = table
        self._has_checksums = has_checksums
        # For each reader of a stored member: how far it has come without a gap, and the checksum up to there.
        self._streams = weakref.WeakKeyDictionary[File, tuple[int, int]]()
        self.reads_by_request, self.files_at_once = file.store.reads_by_request, file.store.files_at_once
        self._numbers: dict[str, int] = {}
        self._empty_folders: list[str] = []
        self._inflated: list[tuple[int, bytes]] = []
        self._inflations = Counter[int]()
        for number, name in enumerate(names):
            parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
            if not parts or ".." in parts or len(parts) > _MOST_DEPTH:
                continue
            if name.endswith(("/", "\\")):
                self._empty_folders.append("/".join([file.path, *parts]))
            else:
                self._numbers["/".join([file.path, *parts])] = number
        # A workbook and a PyTorch file are zips too, under any name.
        self.is_document = any(name == "xl/workbook.xml" for name in names) or (
            any(name.endswith("/data.pkl") for name in names[:1]) and any(name.endswith("/version") for name in names)
        )

    def __getstate__(self) -> dict[str, object]:
        return attributes_except(self, "_folders", "_streams", "_inflated")

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _inflated=[], _streams=weakref.WeakKeyDictionary())

    @functools.cached_property
    def _folders(self) -> dict[str, list[str]]:
        folders: dict[str, list[str]] = {self.file.path: []}

        def enter(key: str) -> None:
            while (parent := key.rpartition("/")[0]) not in folders:
                folders[parent], key = [key], parent
            folders[parent].append(key)

        for key in self._numbers:
            enter(key)
        for key in self._empty_folders:
            if key not in folders and key not in self._numbers:
                folders[key] = []
                enter(key)
        return folders

    def has_file(self, key: str) -> bool:
        return key in self._numbers

    def has_folder(self, key: str) -> bool:
        return key in self._folders

    @functools.cached_property
    def _first_of_most_unreadable(self) -> str | None:
        methods = self._table[list(self._numbers.values()), _METHOD]
        bad = np.flatnonzero(~np.isin(methods, (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)))
        return [*self._numbers][bad[0]] if 2 * len(bad) > len(methods) else None

    def check_readable(self) -> None:
        """Raise DataError if most of the members cannot be read, so that this does not wait for the first batch."""
        if self._first_of_most_unreadable:
            self._check(self._first_of_most_unreadable)

    def _number(self, key: str) -> int:
        if key not in self._numbers:
            raise FileNotFoundError(errno.ENOENT, "the archive has no such member", key)
        return self._numbers[key]

    def stat(self, key: str) -> Stamp:
        member = self._table[self._number(key)]
        return Stamp(int(member[_SIZE]), (int(member[_CRC]), *self.file.stamp.version))

    def list(self, prefix: str) -> Iterable[Entry]:
        if prefix not in self._folders:
            raise FileNotFoundError(errno.ENOENT, "the archive has no such folder", prefix)
        return [Entry(key, key in self._folders) for key in self._folders[prefix]]

    def canonical(self, key: str) -> str:
        return self.file.store.canonical(self.file.path) + key[len(self.file.path) :]

    def release(self, file: File) -> None:
        self._inflated = []
        self.file.close()

    def is_compressed(self, key: str) -> bool:
        """Tell whether this is a member of which no part can be read without the rest."""
        return key in self._numbers and bool(self._table[self._numbers[key], _METHOD] != zipfile.ZIP_STORED)

    def _members(self, keys: Sequence[str]) -> Rows:
        """Return the rows of the table for these keys, having checked them and looked up their starts."""
        numbers = np.array([self._numbers[key] for key in keys], np.int64)
        if len(new := np.unique(numbers[self._table[numbers, _START] == 0])):
            for key in {number: key for key, number in zip(keys, numbers.tolist(), strict=True)}.values():
                self._check(key)
            self._table[new, _START] = data_offsets(self.file, self._table[new, _HEADER])
        return self._table[numbers]

    def _check(self, key: str) -> None:
        header, _, stored_size, size, method, _ = self._table[self._numbers[key]].tolist()
        if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            problem = f"is {_UNREADABLE.get(method, f'compressed by the method {method}')}"
        elif method == zipfile.ZIP_DEFLATED and size > MOST_INFLATED_BYTES:
            problem = f"inflates to {size:,} bytes, over the limit of {MOST_INFLATED_BYTES:,}"
        elif header + stored_size > self.file.size or (method == zipfile.ZIP_STORED and size != stored_size):
            raise DataError(f"{key}: the member's recorded size is impossible. Restore the archive from its source.")
        else:
            return
        raise DataError(f"{key}: this member {problem}. Unpack the archive, as with `7z x`, and open what it held.")

    def _count_inflation(self, number: int) -> None:
        self._inflations[number] += 1
        if self._inflations[number] == _MANY_INFLATIONS:
            warnings.warn(
                f"{self.file.path}: its members are deflated and do not fit in {MOST_INFLATED_BYTES >> 20:,} MiB, so "
                "each is inflated again and again. Unpack the archive, or write it with `zip -0`.",
                stacklevel=2,
            )

    def _inflate(self, key: str, member: Rows, offset: int, size: int) -> bytes:
        number, whole = self._numbers[key], int(member[_SIZE])
        if (data := dict(self._inflated).get(number)) is None:
            data = inflate(self.file.read(member[_START], member[_STORED_SIZE]), whole, member[_CRC])
            if data is None:
                raise _damaged(key)
            if size < whole >= _LARGE_BYTES:
                self._count_inflation(number)
            if size < whole:
                kept = [(number, data), *self._inflated][:_MOST_MEMBERS_KEPT]
                totals = np.cumsum([len(inflated) for _, inflated in kept])
                self._inflated = kept[: np.searchsorted(totals, MOST_INFLATED_BYTES, side="right")]
        return data[offset : offset + size]

    def _verify_ranges(self, keys: Sequence[str], members: Rows, offsets: Rows, sizes: Rows, data: Bytes) -> None:
        """Verify each stored member that one of the ranges in `data` covers, or a run of them."""
        from batchwell.io.zip_kernels import checksums

        goes_on = (members[1:, _START] == members[:-1, _START]) & (offsets[1:] == (offsets + sizes)[:-1])
        firsts = np.flatnonzero(np.append(True, ~goes_on))
        is_whole = np.add.reduceat(sizes, firsts) == members[firsts, _SIZE]
        firsts = firsts[is_whole & (members[firsts, _METHOD] == zipfile.ZIP_STORED)]
        actual = checksums(data, (np.cumsum(sizes) - sizes)[firsts], members[firsts, _SIZE])
        if len(damaged := firsts[actual != members[firsts, _CRC]]):
            raise _damaged(keys[damaged[0]])

    def _verify_stream(self, file: File, member: Rows, offset: int, data: bytes) -> None:
        """Extend the checksum of what has been read through `file`, and verify it at the member's end."""
        reached, crc = self._streams.get(file, (0, 0))
        if offset <= reached < offset + len(data):
            reached, crc = offset + len(data), zlib.crc32(memoryview(data)[reached - offset :], crc)
            if reached == member[_SIZE] and crc != member[_CRC]:
                raise _damaged(file.path)
            self._streams[file] = reached, crc

    def _read(self, keys: Sequence[str], members: Rows, offsets: Rows, sizes: Rows, out: Bytes) -> None:
        """Fill `out` with a range of each of the members."""
        starts, deflated = members[:, _START] + offsets, members[:, _METHOD] == zipfile.ZIP_DEFLATED
        if deflated.any():
            edges = np.cumsum(sizes) - sizes
            for place in np.argsort(members[:, _START], kind="stable").tolist():
                offset, size = offsets[place], sizes[place]
                if deflated[place]:
                    data = self._inflate(keys[place], members[place], offset, size)
                else:
                    data = self.file.read(starts[place], size)
                out[edges[place] : edges[place] + size] = np.frombuffer(data, np.uint8)
        else:
            self._files.read_ranges(starts, sizes, out, ReadContext())
        if self._has_checksums and not deflated.all():
            self._verify_ranges(keys, members, offsets, sizes, out)

    def read(self, file: File, offset: int, size: int) -> bytes:
        file.check_within_file(offset, size)
        (member,) = self._members([file.path])
        if member[_METHOD] == zipfile.ZIP_DEFLATED:
            return self._inflate(file.path, member, offset, size)
        data = self.file.read(member[_START] + offset, size)
        if self._has_checksums:
            self._verify_stream(file, member, offset, data)
        return data

    def read_many(self, keys: FileSet, owners: Rows, offsets: Rows, sizes: Rows, out: Bytes) -> None:
        keys.check_within_files(owners, offsets, sizes)
        names = [keys[owner].path for owner in owners.tolist()]
        self._read(names, self._members(names), offsets, sizes, out)

    def whole_file_ranges(self, keys: Sequence[str], most: int) -> Sequence[Range | None]:
        files = (File(self, key) for key in keys if key in self._numbers)
        return [Range(file, 0, file.size) for file in files]

    def range_in_remote_file(self, wanted: Range) -> Range | None:
        header, start, stored_size, _, method, _ = self._table[self._numbers[wanted.file.path]].tolist()
        first, stop = (wanted.start, wanted.stop) if method == zipfile.ZIP_STORED else (0, stored_size)
        # Until the member's own header is read, its length is a guess.
        least, most = (start, start) if start else (header, header + _GUESSED_HEADER_BYTES)
        return self.file.store.range_in_remote_file(Range(self.file, least + first, most + stop))

    def read_whole(self, keys: Sequence[str], out: Bytes) -> Rows:
        sizes = np.zeros(len(keys) + 1, np.int64)
        places = [place for place, key in enumerate(keys) if key in self._numbers]
        with contextlib.suppress(DataError):
            members = self._members(names := [keys[place] for place in places])
            if (member_sizes := members[:, _SIZE].copy()).sum() <= len(out):
                self._read(names, members, np.zeros_like(member_sizes), member_sizes, out[: member_sizes.sum()])
                sizes[1:][places] = member_sizes
                return np.cumsum(sizes)
        return super().read_whole(keys, out)
