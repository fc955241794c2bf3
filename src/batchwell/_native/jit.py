"""Compiles kernels. Importing this imports Numba, so only `*_kernels` modules do, and they load on first use."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from batchwell._native import cold_start
from batchwell._native.compiler import Compiler, register_helper
from batchwell._native.hashing import code_digest, digest
from batchwell._native.threads import LIBRARY_LOCK

F = TypeVar("F", bound=Callable[..., Any])

# A kernel can take a constant from any of our sources, so all of them count.
_BUILD = digest(numba.__version__, llvmlite.__version__, code_digest())
# The kernels that this process has loaded, each as `load_kernel` takes it.
loaded_kernels: list[bytes] = []


class _CodeFiles:
    """The machine code of one kernel, in a file for each set of argument types.

    Numba numbers its files and lists them in an index, so an interrupted write can leave the index pointing at other
    code. Here a file's name says what it holds, and there is no index.
    """

    def __init__(self, folder: str, function: Callable[..., Any]) -> None:
        self._folder = Path(folder)
        self._kernel = f"{function.__module__}.{function.__qualname__}.{sys.implementation.cache_tag}"

    def _path(self, key: object) -> Path:
        # Numba's key has the argument types and the processor.
        variant = digest(repr((key, numba.config.BOUNDSCHECK)))
        return self._folder / f"{self._kernel}.{_BUILD}.{variant}.nbc"

    def load(self, key: object) -> object:
        path = self._path(key)
        checksum, _, code = path.read_bytes().partition(b"\n")
        return pickle.loads(code) if checksum == digest(path.name, code).encode() else None

    def save(self, key: object, compiled: object) -> None:
        path, code = self._path(key), serialize.dumps(compiled)
        for other in self._folder.glob(f"{self._kernel}.*.nbc"):
            if _BUILD not in other.name:
                other.unlink(missing_ok=True)
        # A write that is cut short, or that races with another, fails the checksum.
        path.write_bytes(digest(path.name, code).encode() + b"\n" + code)


class _ChosenFolder(CompileResultCacheImpl._locator_classes[0]):  # type: ignore[misc]
    """Finds NUMBA_CACHE_DIR. Numba passes over one that is read-only, as that of a container image may be."""

    def ensure_cache_path(self) -> None:
        if not os.path.isdir(self.get_cache_path()):
            super().ensure_cache_path()


class _Folders(CompileResultCacheImpl):  # type: ignore[misc]
    """Numba's search for a cache folder, with `_ChosenFolder` as its first step."""

    _locator_classes = (_ChosenFolder, *CompileResultCacheImpl._locator_classes[1:])


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """A cache for which a full disk or a damaged file costs a compilation, and not the run."""

    _impl_class = _Folders

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CodeFiles(self.cache_path, function)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with contextlib.suppress(Exception):
            loaded_kernels.append(pickle.dumps((self._py_func.__module__, self._py_func.__qualname__, sig)))
            if (compiled := super().load_overload(sig, target_context)) is not None:
                return compiled
        # Other processes can help only by way of this cache.
        while cold_start.before_compiling and os.access(self.cache_path, os.W_OK):
            with contextlib.suppress(IndexError):
                cold_start.before_compiling.pop()()
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(sig, data)


class _Dispatcher(CPUDispatcher):  # type: ignore[misc]
    """Waits for a kernel that a helper process is compiling, and then finds it in the cache."""

    def compile(self, sig: Any) -> Any:
        with global_compiler_lock, cold_start.turn_at(f"{self.py_func.__module__}.{self.py_func.__qualname__}"):
            return super().compile(sig)


def load_kernel(description: bytes) -> None:
    """Load a kernel that another process has used, so that processes which are forked from this one need not."""
    module, name, signature = pickle.loads(description)
    if dispatcher := getattr(importlib.import_module(module), name, None):
        dispatcher.compile(signature)


def _compiled(function: F, *, nogil: bool) -> F:
    # `njit` would obey NUMBA_DISABLE_JIT, which people set to debug their own functions.
    options = {"nopython": True, "nogil": nogil, "error_model": "numpy", "no_cfunc_wrapper": True, "boundscheck": None}
    dispatcher = _Dispatcher(function, targetoptions=options, pipeline_class=Compiler)
    # Numba raises here when neither the package nor the home folder is writable.
    with contextlib.suppress(RuntimeError, OSError):
        dispatcher._cache = _KernelCache(function)
    return cast(F, dispatcher)


def kernel(function: F) -> F:
    """Compile a serial function that runs without the GIL. It has no bounds checks."""
    return _compiled(function, nogil=True)


def brief_kernel(function: F) -> F:
    """Compile a function that keeps the GIL: taking it back from a busy thread costs more than microseconds of work."""
    return _compiled(function, nogil=False)


def inline(function: F) -> F:
    """Compile a helper that only kernels call, into each caller."""
    register_helper(function, "alwaysinline")
    return function


def subroutine(function: F) -> F:
    """Compile a long helper that only kernels call, and keep it a function. A kernel would be optimised twice."""
    register_helper(function, "noinline")
    return function


def unrolled(function: F) -> F:
    """Compile a helper as `inline` does, and unroll its loops. That pays for short ones that cannot vectorise."""
    register_helper(function, "alwaysinline", unroll=True)
    return function


if hasattr(os, "register_at_fork"):
    # A child forked in mid-compilation would inherit the lock, held by a thread that it does not have. Hooks run last
    # first, so the library lock is taken before the compiler's, as it is everywhere else.
    for _lock in (global_compiler_lock, LIBRARY_LOCK):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
