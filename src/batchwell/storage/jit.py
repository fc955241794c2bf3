"""Compiles kernels. Importing this imports Numba, so only `*_kernels` modules do, and they load on first use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

F = TypeVar("F", bound=Callable[..., Any])


class _ForgivingCache(FunctionCache):  # type: ignore[misc]
    """A full disk or a damaged cache file costs a compilation, not the run."""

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
    dispatcher = numba.njit(nogil=nogil, error_model="numpy")(function)
    # Numba raises here when neither the package nor the home folder is writable.
    with contextlib.suppress(RuntimeError):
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
    return cast(F, numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True)(function))


if hasattr(os, "register_at_fork"):
    # A child forked in mid-compilation would inherit the lock, held by a thread that it does not have.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
