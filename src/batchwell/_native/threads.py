"""Says how many threads this process should run, and which calls they must not make at once."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
from pathlib import Path

# This is held around every call of a library that is not safe across threads or a fork. Kernels may be compiled under
# it, but it is never taken under the compiler's lock.
LIBRARY_LOCK = threading.RLock()


@functools.cache
def _container_cores() -> float:
    """Return the CPU quota of the control group, which a container's processor count does not show."""
    for names in (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split())
            if quota > 0:
                return quota / period
    return math.inf


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(cores, _container_cores())))


def core_share() -> int:
    """Return the usable cores, divided among the training processes on this machine."""
    for variable in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if os.environ.get(variable, "").isdecimal():
            return max(1, usable_cores() // max(1, int(os.environ[variable])))
    return usable_cores()
