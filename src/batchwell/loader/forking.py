"""Forks worker processes where DataLoader would, and makes each one safe from what it shares with its parent."""

from __future__ import annotations

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import socket
import stat
import sys
import warnings
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

# Their threads do not survive a fork, and their next call waits for those threads.
_HANGING_AFTER_FORK = ("polars", "tensorflow")


def can_fork() -> bool:
    """Tell whether this platform forks safely, and the program has not asked for another way to start processes."""
    is_allowed = multiprocessing.get_start_method(allow_none=True) in (None, "fork")
    return sys.platform == "linux" and is_allowed and not multiprocessing.current_process().daemon


def hanging_library() -> str | None:
    """Return the name of a library in use that would hang in a forked process, if its code were called there."""
    if getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)():
        return "jax"
    return next(filter(sys.modules.get, _HANGING_AFTER_FORK), None)


@functools.lru_cache(maxsize=1)
def _openmp_libraries(module_count: int) -> Any:
    """Return the OpenMP libraries that are loaded. Looking is slow, so it is done again only after further imports."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="openmp")


def _unshare(descriptor: int, outputs: set[tuple[int, int]]) -> None:
    """Give a file that may be read a position of its own, and drop a network connection.

    Otherwise the workers would move each other's place in the file, and take each other's replies.
    """
    import fcntl

    status = os.fstat(descriptor)
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if stat.S_ISREG(status.st_mode) and not flags & os.O_WRONLY and (status.st_dev, status.st_ino) not in outputs:
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        replacement = os.open(f"/proc/self/fd/{descriptor}", flags & ~os.O_NOFOLLOW & ~(os.O_TMPFILE | os.O_DIRECTORY))
        os.lseek(replacement, position, os.SEEK_SET)
    elif stat.S_ISSOCK(status.st_mode) and (status.st_dev, status.st_ino) not in outputs:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            if connection.family == socket.AF_UNIX or connection.type != socket.SOCK_STREAM:
                return
        # This end reads as a connection that the server has closed, which clients know how to open again.
        ours, theirs = socket.socketpair()
        theirs.close()
        replacement = ours.detach()
    else:
        return
    os.dup2(replacement, descriptor, os.get_inheritable(descriptor))
    os.close(replacement)


def _in_child(work: Callable[[], None], openmp: Any) -> None:
    # Collecting the parent's garbage would copy its pages, and run its finalizers.
    gc.freeze()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    outputs = {(status.st_dev, status.st_ino) for status in map(os.fstat, (1, 2))}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            _unshare(descriptor, outputs)
    # A team of OpenMP threads that the parent has started is not here, and would be waited for.
    openmp.limit(limits=1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    work()


def fork(work: Callable[[], None]) -> BaseProcess:
    """Start a copy of this process that calls `work`."""
    arguments = work, _openmp_libraries(len(sys.modules))
    process = multiprocessing.get_context("fork").Process(target=_in_child, args=arguments, daemon=True)
    with warnings.catch_warnings():
        # Python and JAX warn of any fork beside threads. The caller has weighed that, and our own locks allow it.
        warnings.filterwarnings("ignore", ".*fork")
        process.start()
    return process
