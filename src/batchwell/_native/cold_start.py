"""Lets other processes compile kernels beside this one. It does not import Numba."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

# Each of these is called, and removed, when this process next has to compile a kernel that it can save.
before_compiling: list[Callable[[], None]] = []
# While processes compile side by side, this has a folder of theirs, with a lock for each kernel.
lock_folders: list[Path] = []


@contextlib.contextmanager
def turn_at(kernel: str) -> Iterator[None]:
    """Wait until none of those processes is compiling a kernel, and keep them from it during the block."""
    with contextlib.ExitStack() as stack:
        if lock_folders:
            import fcntl

            # Another thread may empty the list meanwhile, or remove the folder.
            with contextlib.suppress(IndexError, OSError):
                lock_file = stack.enter_context((lock_folders[0] / kernel).open("ab"))
                fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield
