"""Compiles kernels. Importing this imports Numba, so only `*_kernels` modules do, and they load on first use."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

from batchwell.storage.hdf5.lock import LOCK

F = TypeVar("F", bound=Callable[..., Any])


_IMPORT = re.compile(r"^from batchwell\.([\w.]+) import (\w*)", re.MULTILINE)


@functools.cache
def _sources_digest(path: Path) -> bytes:
    """Of a module, and of those from which a kernel in it may take helpers and constants."""
    source = path.read_bytes()
    digest = hashlib.sha256(source)
    for module, name in _IMPORT.findall(source.decode()) if path.stem.endswith("_kernels") else ():
        place = Path(__file__).parent.parent.joinpath(*module.split("."))
        imported = (place / name if place.is_dir() else place).with_suffix(".py")
        if imported.is_file():
            digest.update(_sources_digest(imported))
    return digest.digest()


class _ForgivingCache(FunctionCache):  # type: ignore[misc]
    """A full disk or a damaged cache file costs a compilation, not the run."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Numba looks only at the kernel's own file, and would run stale code after an upgrade that changed a helper.
        self._cache_file._source_stamp = _sources_digest(Path(function.__code__.co_filename))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(sig, data)


def _compiled(function: F, *, nogil: bool) -> F:
    dispatcher = numba.njit(nogil=nogil, error_model="numpy", no_cfunc_wrapper=True)(function)
    # Numba raises here when neither the package nor the home folder is writable.
    with contextlib.suppress(RuntimeError, OSError):
        dispatcher._cache = _ForgivingCache(function)
    return cast(F, dispatcher)


def kernel(function: F) -> F:
    """Compile a serial function that runs without the GIL. It has no bounds checks."""
    return _compiled(function, nogil=True)


def brief_kernel(function: F) -> F:
    """Compile a function that keeps the GIL: taking it back from a busy thread costs more than microseconds of work."""
    return _compiled(function, nogil=False)


def inline(function: F) -> F:
    """Compile a helper that only kernels call, into each caller."""
    return cast(
        F, numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
    )


if hasattr(os, "register_at_fork"):
    # A child forked in mid-compilation would inherit the lock, held by a thread that it does not have. Hooks run last
    # first, so h5py's lock is taken before the compiler's, as it is everywhere else.
    for _lock in (global_compiler_lock, LOCK):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
