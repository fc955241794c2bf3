"""Opens a file with h5py, whatever locks it, and says why when that cannot be done."""

from __future__ import annotations

import errno
from typing import Any

import h5py

from batchwell.errors import DataError

# h5py reports damage to a file's structure as any of these.
LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)

# All opens of a file in one process must agree on these, and some file systems cannot lock at all.
_WAYS: tuple[dict[str, Any], ...] = (
    {},
    {"locking": False},
    {"locking": True},
    {"locking": "best-effort"},
    {"swmr": True},
    {"swmr": True, "locking": False},
)


def _held(error: OSError) -> bool:
    return error.errno == errno.EAGAIN or "already open for write" in str(error)


def explain(path: str, error: OSError) -> DataError:
    """Why HDF5 would not open `path`."""
    if _held(error):
        return DataError(
            f"{path}: a writer holds the file, so its content may be incomplete. Close it in the program that writes "
            "it. If that program crashed, run `h5clear -s` on the file."
        )
    if "truncated file" in str(error):
        return DataError(f"{path}: the file is truncated. Copy or download it again. HDF5 says: {error}")
    if "signature not found" in str(error):
        return DataError(f"{path}: this is not an HDF5 file. Check the path, or name its format with format=.")
    return DataError(f"{path}: cannot open the file. Check that it is whole and readable. HDF5 says: {error}")


def _open_somehow(path: str, despite_writer: bool) -> h5py.File:
    errors = []
    for way in _WAYS:
        try:
            return h5py.File(path, "r", **way)
        except OSError as error:
            errors.append(error)
            about_locks = "lock" in str(error).replace(path, "").replace("block", "") or "SWMR read" in str(error)
            if not about_locks or (_held(error) and not despite_writer):
                break
    raise explain(path, errors[-1]) from errors[-1]


def open_for_reading(path: str, *, despite_writer: bool = False) -> h5py.File:
    """`despite_writer` is for a file whose writer is the user, who handed it over."""
    file = _open_somehow(path, despite_writer)
    # Within one process HDF5 shares the writer's state instead of refusing, and the bytes on disk may lag behind it.
    if file.mode != "r" and not despite_writer:
        file.close()
        raise DataError(
            f"{path}: a writer in this process holds the file, so its content may be incomplete. Close it first, or "
            "pass the open h5py.File instead of the path."
        )
    return file
