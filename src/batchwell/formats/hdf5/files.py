"""Opens HDF5 files with h5py, under one lock and with few handles left open, and finds their groups and arrays."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import traceback
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import h5py

from batchwell._native.threads import LIBRARY_LOCK
from batchwell.errors import DataError, as_data_error
from batchwell.formats.layout.names import NodePath
from batchwell.formats.layout.signatures import family_member, foreign
from batchwell.formats.layout.trees import Tree
from batchwell.io.paths import file_at, on_disk
from batchwell.io.store import File, FileObject
from batchwell.io.urls import absolute, as_path, is_url

# h5py reports damage to a file's structure as any of these.
LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# These are tried in turn: all opens of a file in one process must agree, and some file systems cannot lock at all.
_OPEN_SETTINGS: tuple[dict[str, bool | str], ...] = (
    {},
    {"locking": False},
    {"locking": True},
    {"locking": "best-effort"},
    {"swmr": True},
    {"swmr": True, "locking": False},
)


def _is_held_by_writer(error: OSError) -> bool:
    return error.errno == errno.EAGAIN or "already open for write" in str(error)


def opening_error(path: str, error: OSError) -> DataError:
    """Return the error that says why HDF5 would not open `path`."""
    if _is_held_by_writer(error):
        return DataError(
            f"{path}: a writer holds the file, so its content may be incomplete. Close it in the program that writes "
            "it. If that program crashed, run `h5clear -s` on the file."
        )
    lacks_signature = "signature not found" in str(error)
    if diagnosis := foreign(as_path(path)) if lacks_signature else family_member(as_path(path)):
        return DataError(f"{path}: {diagnosis}")
    if "truncated file" in str(error):
        return DataError(f"{path}: the file is truncated. Copy or download it again. HDF5 says: {error}")
    if lacks_signature:
        return DataError(f"{path}: this is not an HDF5 file. Check the path, or name its format with format=.")
    return DataError(f"{path}: cannot open the file. Check that it is whole and readable. HDF5 says: {error}")


class _OneFile(FileObject):
    """A file object that refuses external links.

    HDF5 would follow a link to another file into this same object, and silently give the wrong array.
    """

    is_open = False

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer)
        if self.is_open and size == len(_SIGNATURE) and bytes(buffer)[:size] == _SIGNATURE:
            raise OSError("a link to another file can be followed only on a disk")
        return size


def _open_with_any_lock(path: str, despite_writer: bool, raw: File | None) -> h5py.File:
    if is_url(path) or on_disk(path) != path:
        try:
            file = h5py.File(content := _OneFile(raw or file_at(path)), "r")
        except OSError as error:
            raise opening_error(path, error) from error
        content.is_open = True
        return file
    errors = []
    for settings in _OPEN_SETTINGS:
        try:
            return h5py.File(path, "r", **settings)
        except OSError as error:
            errors.append(error)
            about_locks = "lock" in str(error).replace(path, "").replace("block", "") or "SWMR read" in str(error)
            if not about_locks or (_is_held_by_writer(error) and not despite_writer):
                break
    raise opening_error(path, errors[-1]) from errors[-1]


def open_for_reading(path: str, *, despite_writer: bool = False, raw: File | None = None) -> h5py.File:
    """Open a file whatever locks it. Pass `despite_writer` if its writer is the user, who handed it over."""
    with reporting_damage(path):
        file = _open_with_any_lock(path, despite_writer, raw)
    # Within one process HDF5 shares the writer's state instead of refusing, and the bytes on disk may lag behind it.
    if file.mode != "r" and not despite_writer:
        file.close()
        raise DataError(
            f"{path}: a writer in this process holds the file, so its content may be incomplete. Close it first, or "
            "pass the open h5py.File instead of the path."
        )
    return file


_MOST_FILES = 8
_MOST_ARRAYS = 16  # of one file
_METADATA_CACHE_BYTES = 1 << 21
_DISK_DRIVERS = ("sec2", "stdio", "windows", "direct")


class _PooledFile:
    """A file that is open for reads through h5py. It closes with its last reference."""

    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self.arrays: OrderedDict[bytes, h5py.h5d.DatasetID] = OrderedDict()
        # By itself this cache grows to 32 MiB of file bytes, which take many times that in memory.
        config = file.id.get_mdc_config()
        config.set_initial_size, config.initial_size = True, _METADATA_CACHE_BYTES
        config.min_size = config.max_size = _METADATA_CACHE_BYTES
        file.id.set_mdc_config(config)


_pool: OrderedDict[int, _PooledFile] = OrderedDict()
_tokens = itertools.count()


def _before_fork() -> None:
    """Leave the child no held lock and no handle, which would keep the file locked for as long as it lives."""
    LIBRARY_LOCK.acquire()
    _pool.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=LIBRARY_LOCK.release, after_in_child=LIBRARY_LOCK.release)


def _path_of(file: h5py.File) -> str | None:
    """Return the path at which the same content can be opened again, if there is one."""
    if not (file.driver in _DISK_DRIVERS or (file.driver == "core" and file.mode == "r")):
        return None
    path: str = os.path.abspath(file.filename)
    try:
        status = os.stat(path)
        has_descriptor = file.driver == "sec2" and os.name == "posix"
        if has_descriptor and not os.path.samestat(status, os.fstat(file.id.get_vfd_handle())):
            return None
    except OSError:
        return None
    return path


class Hdf5File:
    """An HDF5 source: a path, or a file that the user opened and still owns.

    `raw` has the file's bytes. It is None where they may differ from what h5py gives: in memory, or open for writing.
    """

    def __init__(self, source: str | os.PathLike[str] | h5py.File) -> None:
        self._user_file: h5py.File | None = None
        self._path: str | None
        if isinstance(source, h5py.File):
            with LIBRARY_LOCK:
                if not source:
                    raise ValueError("The h5py.File is closed. Pass an open one, or the file's path.")
                self.name: str = source.filename
                self._path = _path_of(source)
                if self._path is None or source.mode != "r" or source.driver == "core" or source.swmr_mode:
                    self._user_file = source
        else:
            self.name = os.fspath(source)
            self._path = absolute(source)
        self.raw = file_at(self._path) if self._path and self._user_file is None else None
        self._identity = uuid.uuid4().hex
        self._linked: dict[str, Hdf5File] = {}
        self._join_pool()

    def _join_pool(self) -> None:
        self._open: h5py.File | None = None
        self._token = next(_tokens)
        # Not under the lock: collection can happen in a thread that holds h5py's own, which must be taken second.
        weakref.finalize(self, _pool.pop, self._token, None).atexit = False

    def __getstate__(self) -> dict[str, object]:
        if self._path is None:
            raise TypeError(
                f"{self.name}: an h5py.File without a path on disk cannot be pickled or sent to another process. "
                "Write it to disk, or copy the data into memory with cache()."
            )
        with LIBRARY_LOCK:
            if self._user_file and self._user_file.mode != "r":
                self._user_file.flush()
        return {**self.__dict__, "_user_file": None, "_open": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        self._join_pool()

    def _check_unchanged(self) -> None:
        if self.raw is None:
            return
        try:
            stamp = self.raw.store.stat(self.raw.path)
        except OSError as error:
            raise DataError(
                f"{self.raw.path}: cannot open the file: {error.strerror}. Check that it is in place and readable."
            ) from error
        if stamp != self.raw.stamp:
            _pool.pop(self._token, None)
            raise self.raw.changed_error()

    def _open_path(self) -> h5py.File:
        if self._path is None:
            raise DataError(f"{self.name}: the h5py.File was closed. Keep it open for as long as its data is read.")
        self._check_unchanged()
        return open_for_reading(self._path, despite_writer=self.raw is None, raw=self.raw)

    @contextlib.contextmanager
    def opened(self) -> Iterator[h5py.File]:
        """Hold the lock and yield the open file. What is taken from it is valid only inside the block."""
        with LIBRARY_LOCK, reporting_damage(self.name):
            if self._user_file or self._open:
                yield self._user_file or self._open
                return
            with self._open_path() as self._open:
                try:
                    yield self._open
                finally:
                    self._open = None
            self._check_unchanged()

    def _pooled(self) -> _PooledFile:
        pooled = _pool.pop(self._token, None) or _PooledFile(self._open_path())
        with contextlib.suppress(KeyError):
            while len(_pool) >= _MOST_FILES:
                _pool.popitem(last=False)
        _pool[self._token] = pooled
        return pooled

    def _array(self, name: bytes, keep: bool) -> h5py.h5d.DatasetID:
        if self._user_file:
            return h5py.h5d.open(self._user_file.id, name)
        if self.raw is None:
            # The user may write to this file again, so it is not held.
            return h5py.h5d.open(self._open_path().id, name)
        pooled = self._pooled()
        array = pooled.arrays.pop(name, None) or h5py.h5d.open(pooled.file.id, name)
        if keep:
            pooled.arrays[name] = array
            if len(pooled.arrays) > _MOST_ARRAYS:
                pooled.arrays.popitem(last=False)
        return array

    @contextlib.contextmanager
    def array(self, name: bytes, where: str, *, keep: bool = True) -> Iterator[h5py.h5d.DatasetID]:
        """Hold the lock and lend an array for one read. h5py's errors become a DataError that starts with `where`."""
        with LIBRARY_LOCK:
            try:
                with reporting(where):
                    yield self._array(name, keep)
            finally:
                self._check_unchanged()

    def holder(self, array: h5py.Dataset) -> Hdf5File:
        """Return the file that `array` is in, which is another one behind an external link."""
        with self.opened() as root:
            if array.id.fileno == root.id.fileno:
                return self
            path = os.path.abspath(array.file.filename)
            if path not in self._linked:
                self._linked[path] = Hdf5File(array.file)
            return self._linked[path]

    def paths(self) -> list[str]:
        return [self._path] if self._path else []

    def fingerprint(self) -> str:
        return self.raw.fingerprint() if self.raw else "open h5py.File"

    def cache_key(self) -> str:
        """Return a key that no other object has if the user holds the file, since nothing then shows a change."""
        return self.raw.cache_key() if self.raw else self._identity

    def close(self) -> None:
        with LIBRARY_LOCK:
            _pool.pop(self._token, None)
        if self.raw:
            self.raw.close()


def _damage_message(where: str, error: Exception) -> str:
    return f"{where}: h5py cannot read it. The file is probably damaged; restore it from its source. HDF5 says: {error}"


@contextlib.contextmanager
def reporting_damage(where: str) -> Iterator[None]:
    """Turn what h5py itself raises into DataError. Errors of the same types about a user's arguments pass."""
    try:
        yield
    except DataError:
        raise
    except LIBRARY_ERRORS as error:
        frames = traceback.walk_tb(error.__traceback__)
        if not any(frame.f_globals.get("__name__", "").startswith("h5py.") for frame, _ in frames):
            raise
        raise DataError(_damage_message(where, error)) from error


def reporting(where: str) -> contextlib.AbstractContextManager[None]:
    """Turn h5py's errors into DataError."""
    return as_data_error(LIBRARY_ERRORS, lambda error: _damage_message(where, error))


@dataclass(frozen=True)
class ArrayLocation:
    """The array that a column reads, its file, and the axis that holds its rows."""

    file: Hdf5File
    path: bytes
    row_axis: int

    @property
    def name(self) -> str:
        return text_of(self.path)

    @property
    def where(self) -> str:
        return f"{self.file.name}, {self.name}"


# h5py raises these for a node that is missing or damaged.
NODE_ERRORS = (KeyError, OSError, RuntimeError)
# Tools keep these nodes for themselves: PyTables' indexes and undo logs, MATLAB's heaps, AnnData's categories.
_HIDDEN = ("_i_", "_p_", "#refs#", "#subsystem#", "__categories")


def text_of(value: object) -> str:
    """Return a name or an attribute as text, keeping any bytes that are not UTF-8."""
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def bytes_of(text: str) -> bytes:
    """Undo `text_of`."""
    return text.encode("utf-8", "surrogateescape")


def find(group: h5py.Group, path: NodePath) -> h5py.HLObject:
    """Return the node at `path`, or None if there is none or its link leads nowhere."""
    try:
        return group[bytes_of("/".join(path))] if path else group
    except (*NODE_ERRORS, UnicodeDecodeError):
        return None


def attribute(node: h5py.HLObject, name: str) -> Any:
    """Return an attribute, or None if there is none that h5py can read."""
    try:
        return node.attrs[name] if h5py.h5a.exists(node.id, bytes_of(name)) else None
    except LIBRARY_ERRORS:
        return None


def innermost_type(array: h5py.Dataset, member: NodePath) -> h5py.h5t.TypeID:
    """Return the stored type of the scalars in an array or its `member`, within any array or variable-length type."""
    type_id = array.id.get_type()
    for name in member:
        type_id = type_id.get_member_type(type_id.get_member_index(bytes_of(name)))
    while type_id.get_class() in (h5py.h5t.ARRAY, h5py.h5t.VLEN):
        type_id = type_id.get_super()
    return type_id


def child_names(group: h5py.Group) -> list[str]:
    """List a group's children in no set order, without opening them."""
    names: list[bytes] = []
    group.id.links.iterate(names.append, order=h5py.h5.ITER_NATIVE)
    return [name for name in map(text_of, names) if not name.startswith(_HIDDEN)]


def holds_values(array: h5py.Dataset) -> bool:
    """Tell whether an array is data: not a dimension scale, references to other nodes, or without a dataspace."""
    if array.shape is None or array.id.get_type().get_class() == h5py.h5t.REFERENCE:
        return False
    return text_of(attribute(array, "CLASS")) != "DIMENSION_SCALE"


class Hdf5Tree(Tree):
    """The groups and arrays of an open HDF5 file."""

    def __init__(self, root: h5py.Group) -> None:
        super().__init__(root)
        self._recent: dict[NodePath, h5py.HLObject] = {}
        if root.file.driver == "fileobj":
            self.dead_end += ", or to another file, which can be followed only on a disk"

    def below(self, group: h5py.Group, path: NodePath) -> h5py.HLObject:
        return find(group, path)

    def find(self, path: NodePath) -> h5py.HLObject:
        # The layout rules ask for the same few nodes many times, and h5py is slow to open one.
        if path not in self._recent:
            if len(self._recent) >= _MOST_ARRAYS:
                self._recent.clear()
            self._recent[path] = find(self.root, path)
        return self._recent[path]

    def child_names(self, group: h5py.Group) -> list[str]:
        return child_names(group)

    def is_array(self, value: object) -> bool:
        return isinstance(value, h5py.Dataset)

    def is_group(self, value: object) -> bool:
        return isinstance(value, h5py.Group)

    def holds_values(self, array: h5py.Dataset) -> bool:
        return holds_values(array)

    def identity(self, group: h5py.Group) -> int:
        return hash(group.id)

    def attribute(self, value: h5py.HLObject, name: str) -> Any:
        return attribute(value, name)

    def text(self, value: h5py.HLObject, name: str) -> str:
        text = attribute(value, name)
        return text_of(text) if isinstance(text, str | bytes) else ""

    def has(self, path: NodePath) -> bool:
        return bytes_of("/".join(path)) in self.root.id

    def child_count(self, path: str) -> int:
        try:
            return int(h5py.h5g.open(self.root.id, bytes_of(path)).get_num_objs())
        except LIBRARY_ERRORS:
            return 0  # Indexing reports it.

    def is_hard_link(self, group: h5py.Group, name: str) -> bool:
        return bool(group.id.links.get_info(bytes_of(name)).type == h5py.h5l.TYPE_HARD)
