"""Says how many threads and how much memory this process may use, and which calls its threads must not make at once."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from batchwell._native.arrays import ceil_div

T = TypeVar("T")
R = TypeVar("R")

# This is held around every call of a library that is not safe across threads or a fork. Kernels may be compiled under
# it, but it is never taken under the compiler's lock.
LIBRARY_LOCK = threading.RLock()


class ProcessLock:
    """A global, re-entrant lock that a forked child finds free, whichever of its parent's threads held it."""

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()


_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_USUAL_DEVICES_PER_NODE = 8


def number_in(variable: str) -> int | None:
    """Return the number that an environment variable starts with. SLURM writes lists such as "8(x3),4"."""
    digits = re.match("[0-9]+", os.environ.get(variable, ""))
    return int(digits[0]) if digits else None


def in_srun() -> bool:
    """Tell whether srun started this process. A batch script has SLURM's counts too, but is a single process."""
    return "SLURM_STEP_NUM_TASKS" in os.environ


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the numbers in the files `names`, for this process's control group and for each above it that has them.

    The `controller` is that of cgroup v1, or "" for v2.
    """
    lines: list[str] = []
    with contextlib.suppress(OSError):
        lines = _OWN_CGROUPS.read_text().splitlines()
    for line in [*lines, f"0:{controller}:/"]:
        _, controllers, path = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in [group, *group.parents]:
            with contextlib.suppress(OSError, ValueError):
                texts = [(_CGROUPS / controller / folder / name).read_text() for name in names]
                yield [int(word) for word in " ".join(texts).split()]


@functools.cache
def cpu_quota() -> float:
    """Return the cores that control groups allow, which a container's processor count does not show."""
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((quota / period for quota, period in quotas if quota > 0), default=math.inf)


def local_ranks() -> int:
    """Return how many training processes were launched on this machine."""
    # These are torchrun's, Open MPI's, and MPICH's or Intel MPI's.
    for variable in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"):
        if count := number_in(variable):
            return count
    if in_srun() and (number_in("SLURM_STEP_NUM_TASKS") or 1) > 1:
        return number_in("SLURM_STEP_TASKS_PER_NODE") or 1
    world_size = number_in("WORLD_SIZE") or 1
    if world_size == 1:
        return 1
    # Lightning's launcher gives only the total.
    if tasks := number_in("SLURM_NTASKS_PER_NODE"):
        return tasks
    if nodes := number_in("SLURM_NNODES") or number_in("NNODES"):
        guess = ceil_div(world_size, nodes)
    else:
        # One machine has no more ranks than devices.
        devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1
        guess = min(world_size, devices if devices > 1 else _USUAL_DEVICES_PER_NODE)
    return max(guess, (number_in("LOCAL_RANK") or 0) + 1)


def _affinity(process: int) -> int:
    if hasattr(os, "sched_getaffinity"):
        with contextlib.suppress(OSError):
            return len(os.sched_getaffinity(process))
    return os.cpu_count() or 1


def core_share() -> int:
    """Return this process's part of the cores that the training processes on this machine have between them."""
    process_cores = _affinity(0)
    # A launcher that binds each rank to cores of its own has divided them already, and has all of them itself.
    job_cores = number_in("SLURM_CPUS_ON_NODE") or max(process_cores, _affinity(os.getppid()))
    share = math.ceil(min(job_cores, cpu_quota())) // local_ranks()
    return max(1, min(process_cores, share))


def map_on_cores(work: Callable[[T], R], items: Sequence[T], is_worth_threads: bool) -> list[R]:
    """Return `work` of each item, in order. It should release the GIL, as calls of pyarrow do."""
    if not is_worth_threads or (cores := min(core_share(), len(items))) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(cores, "batchwell-open") as pool:
        return list(pool.map(work, items))


@functools.cache
def _machine_memory() -> float:
    group_limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    limits: list[float] = [limit for (limit,) in group_limits]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits, default=math.inf)


def memory_share() -> float:
    """Return this process's part of the machine's memory, or of its container's."""
    share = _machine_memory() / local_ranks()
    with contextlib.suppress(ImportError):
        import resource

        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            soft_limit, _ = resource.getrlimit(kind)
            if soft_limit != resource.RLIM_INFINITY:
                share = min(share, soft_limit)
    return share
